"""The outcome of each row of a file, and the reading steps that several study designs share."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.covariates import raise_combined_errors
from survpfn.data.cohort.follow_up import (
    TimeScale,
    merge_rounding_errors,
    read_entry_times,
    read_exit_times,
    validate_missing_status,
    validate_missing_times,
)
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.cohort.status import EventStatus, read_status
from survpfn.data.cohort.subjects import find_consecutive_rows, read_subject_codes
from survpfn.data.outcome import Outcome


@dataclass(frozen=True)
class ObservedOutcome:
    """One entry per row of the file. A missing time is NaN, and a missing event code is -1."""

    outcome: Outcome  # if there is a `target`, a right-censored approximation for the folds and the audit
    status: EventStatus
    target: pd.DataFrame | None = None  # the estimator's `y`, for a design whose `y` is not `outcome`

    def __getitem__(self, rows: np.ndarray) -> Self:
        status = replace(self.status, event=self.status.event[rows])
        return type(self)(self.outcome[rows], status, None if self.target is None else self.target.iloc[rows])

    @property
    def has_outcome(self) -> np.ndarray:
        """The mask of the rows with an event code, an entry time and an exit time."""
        return (self.outcome.event >= 0) & ~np.isnan(self.outcome.time + self.outcome.entry)

    def format_count(self, code: int, noun: str, event_column: str) -> str:
        """Return the number of rows with the event `code` as a phrase, such as "47 events (status = dead)"."""
        labels = f" ({event_column} = {self.status.format_label(code)})" if self.status.labels[code] else ""
        return f"{(self.outcome.event == code).sum()} {noun}{labels}"

    def format_event_counts(self, event_column: str, other_event_noun: str) -> list[str]:
        """Return one phrase for the event of interest, and one for each event code above 1."""
        other_codes = [code for code in self.status.labels if code > 1]
        return [
            self.format_count(1, "events", event_column),
            *(self.format_count(code, other_event_noun, event_column) for code in other_codes),
        ]


def read_event_times(
    scale: TimeScale,
    options: CohortOptions,
    reference_status: EventStatus | None,
    validate_missing: bool = True,
    allow_zero_duration: bool = False,
) -> ObservedOutcome:
    """Return each row's entry time, exit time and event code.

    With `validate_missing`, raise if excluding the rows with a missing time or status would bias the curves.
    """
    try:
        status = _read_or_infer_status(scale, options, reference_status)
    except InputError as status_error:
        try:
            scale.read_times(options.exit_column)
        except InputError as time_error:
            raise_combined_errors([status_error, time_error])
        raise
    time = read_exit_times(scale, options, status.event)
    if validate_missing:
        validate_missing_times(scale, options, time, status)
        if options.event:
            validate_missing_status(scale, options, time, status)
    entry = read_entry_times(scale, options, time, allow_zero_duration)
    return ObservedOutcome(merge_rounding_errors(Outcome(entry, time, status.event)), status)


def _read_or_infer_status(
    scale: TimeScale, options: CohortOptions, reference_status: EventStatus | None
) -> EventStatus:
    """Read the --event column. Without one, a row has the event if its exit time is present."""
    if options.event:
        return read_status(scale.reader, options, reference_status)
    has_event = ~np.isnan(scale.read_times(options.exit_column))
    return EventStatus(has_event.astype(int), {0: ["empty"], 1: ["filled in"]})


def add_case_weights(reader: ColumnReader, options: CohortOptions, observed: ObservedOutcome) -> ObservedOutcome:
    """Return `observed` with the weights of the --case-weight column, if there is one."""
    if not options.case_weight:
        return observed
    column = reader.table.require_column(options.case_weight)
    weight = reader.read_column(column, "number", is_time=True).to_numpy(float)
    reader.raise_if_invalid(column, weight < 0, "is a negative weight")
    is_missing = np.isnan(weight) & observed.has_outcome
    reader.raise_if_invalid(column, is_missing, "is a missing weight", "Fill it in, or drop the row.")
    return replace(observed, outcome=replace(observed.outcome, weight=weight))


def infer_entry_times(reader: ColumnReader, options: CohortOptions, outcome: Outcome) -> Outcome:
    """Return `outcome` with each row entering at the exit time of its subject's previous row, unless --entry is set."""
    if options.entry:
        return outcome
    earlier, later = find_consecutive_rows(read_subject_codes(reader, str(options.id)), outcome.time)
    resembles_gap_time = np.zeros(len(outcome), bool)
    resembles_gap_time[earlier] = (earlier > later) & (outcome.event[earlier] == 0) & (outcome.time[later] > 0)
    reader.raise_if_invalid(
        reader.table.require_column(options.exit_column),
        resembles_gap_time,
        "is a censoring time, but a previous row of the same subject has a later time",
        "Times must be measured from the start of follow-up, not from the previous row.",
    )
    entry = np.zeros(len(outcome))
    entry[later] = outcome.time[earlier]
    return replace(outcome, entry=entry)
