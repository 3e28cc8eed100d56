"""Repeated visits: one row per visit, each repeating its subject's outcome, converted to start-stop rows."""

from dataclasses import replace
from typing import Any, override

import numpy as np
import pandas as pd

from survpfn.data.cohort.cohort import Cohort
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.follow_up import TimeScale, validate_missing_times
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.cohort.outcomes import ObservedOutcome, add_case_weights, read_event_times
from survpfn.data.cohort.status import EventStatus
from survpfn.data.cohort.subjects import find_consecutive_rows, read_subject_codes
from survpfn.data.designs.reader import DesignReader, RowSelection

# Visit values 1, 2, 3, ... that span less than this fraction of the median follow-up are sequence numbers, not times.
MIN_FOLLOW_UP_FRACTION = 0.1


class VisitsReader(DesignReader):
    multiple_rows_per_subject = True
    unsupported_options = ("entry",)

    @override
    def read_outcome(
        self, scale: TimeScale, options: CohortOptions, reference_status: EventStatus | None
    ) -> ObservedOutcome:
        # One row may hold the outcome for all of its subject's rows, so missing times are validated per subject later.
        observed = read_event_times(scale, options, reference_status, validate_missing=False)
        return add_case_weights(scale.reader, options, observed)

    @override
    def select_rows(
        self, scale: TimeScale, options: CohortOptions, observed: ObservedOutcome, subject_column: str | None
    ) -> RowSelection:
        """End each row at the subject's next visit, and retain the rows whose interval overlaps follow-up."""
        reader = scale.reader
        visit_column, subject = (
            reader.table.require_column(str(options.visit)),
            read_subject_codes(reader, str(options.id)),
        )
        visit_time = scale.read_times(visit_column, validation_mask=False)
        time, event = _broadcast_subject_outcome(scale, options, observed, subject)
        next_visit_time = _find_next_visit_times(reader, visit_column, visit_time, subject, time)
        ends_at_visit = next_visit_time < time
        outcome = replace(
            observed.outcome,
            entry=visit_time.clip(0),
            time=np.where(ends_at_visit, next_visit_time, time),
            event=np.where(ends_at_visit & (event > 0), 0, event),
        )
        # The last visit at or before time 0 supplies the baseline covariates.
        rows = np.flatnonzero((next_visit_time > 0) & ~((visit_time >= time) & (visit_time > 0)))
        reason = "are visits from after follow-up, or are superseded before it begins"
        return RowSelection(rows, replace(observed, outcome=outcome)[rows], reason)

    @override
    def get_fit_arguments(self, cohort: Cohort, options: CohortOptions) -> dict[str, Any]:
        weight = cohort.outcome.weight
        arguments = {"entry": cohort.entry, "subject": cohort.subject}
        return arguments if weight is None else arguments | {"sample_weight": weight}

    @override
    def describe_outcome(self, observed: ObservedOutcome, event_column: str) -> list[str]:
        return observed.format_event_counts(event_column, "competing events")


def _broadcast_subject_outcome(
    scale: TimeScale, options: CohortOptions, observed: ObservedOutcome, subject: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the exit time and the event code of each row's subject. Raise if a subject's rows disagree."""

    def broadcast_values(column: str, values: np.ndarray) -> np.ndarray:
        first_values: np.ndarray = pd.Series(values).groupby(subject).transform("first").to_numpy()
        scale.reader.raise_if_invalid(
            scale.reader.table.require_column(column),
            np.abs(values - first_values) > 0,
            "differs from the same subject's other rows",
            "With --visit, each row must repeat its subject's outcome. For start-stop rows, use --entry instead.",
        )
        return first_values

    outcome = observed.outcome
    time = broadcast_values(options.exit_column, outcome.time)
    event = broadcast_values(str(options.event or options.visit), np.where(outcome.event < 0, np.nan, outcome.event))
    event = np.nan_to_num(event, nan=-1).astype(int)
    is_first_row = np.isin(np.arange(len(event)), np.unique(subject, return_index=True)[1])
    validate_missing_times(scale, options, time, replace(observed.status, event=np.where(is_first_row, event, -1)))
    return time, event


def _find_next_visit_times(
    reader: ColumnReader, column: str, visit_time: np.ndarray, subject: np.ndarray, exit_time: np.ndarray
) -> np.ndarray:
    """Validate `visit_time`, and return for each row the time of its subject's next visit, or infinity."""
    reader.raise_if_invalid(
        column, np.isnan(visit_time), "is a missing time", "Fill in each visit's time, or drop the row."
    )
    earlier, later = find_consecutive_rows(subject, visit_time)
    is_duplicate = np.isin(np.arange(len(visit_time)), later[visit_time[earlier] == visit_time[later]])
    reader.raise_if_invalid(
        column, is_duplicate, "is the time of another visit of the same subject", "Merge the two rows."
    )
    gaps = visit_time[later] - visit_time[earlier]
    if len(gaps) and (gaps == 1).all() and visit_time.max() < MIN_FOLLOW_UP_FRACTION * np.nanmedian(exit_time):
        hint = "--visit expects each visit's time, in the unit of the follow-up time."
        reader.raise_if_invalid(column, visit_time == visit_time.max(), "seems to number the visits", hint)
    next_visit_time = np.full(len(visit_time), np.inf)
    next_visit_time[earlier] = visit_time[later]
    return next_visit_time


READER = VisitsReader()
