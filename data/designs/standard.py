"""The standard design: right-censored times, with optional competing causes, delayed entry and start-stop rows."""

from typing import Any, override

import numpy as np

from survpfn.data.cohort.cohort import Cohort
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.follow_up import TimeScale
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.cohort.outcomes import ObservedOutcome, add_case_weights, read_event_times
from survpfn.data.cohort.status import EventStatus
from survpfn.data.cohort.subjects import (
    find_baseline_and_outcome_rows,
    find_distinct_subject_rows,
    raise_if_undeclared_subjects,
)
from survpfn.data.designs.reader import DesignReader, RowSelection
from survpfn.data.outcome import Outcome


class StandardReader(DesignReader):
    @override
    def read_outcome(
        self, scale: TimeScale, options: CohortOptions, reference_status: EventStatus | None
    ) -> ObservedOutcome:
        return add_case_weights(scale.reader, options, read_event_times(scale, options, reference_status))

    @override
    def select_rows(
        self, scale: TimeScale, options: CohortOptions, observed: ObservedOutcome, subject_column: str | None
    ) -> RowSelection | None:
        """Merge a subject's baseline row with its outcome row, if the file separates them, or with its duplicates."""
        if options.id and not options.entry and (rows := find_distinct_subject_rows(scale.reader, options)) is not None:
            return RowSelection(
                rows, observed[rows], f"repeat an earlier row of their {subject_column!r}, and are merged with it"
            )
        if not subject_column or options.entry or observed.has_outcome.all():
            return None
        if not (row_pairs := find_baseline_and_outcome_rows(scale.reader, subject_column, observed.has_outcome)):
            return None
        baseline_rows, outcome_rows = row_pairs
        reason = f"are later rows of a {subject_column!r}: they give its outcome, and its first row the covariates"
        return RowSelection(baseline_rows, observed[outcome_rows], reason)

    @override
    def validate_subjects(
        self, reader: ColumnReader, options: CohortOptions, first_column: str, has_outcome: np.ndarray, outcome: Outcome
    ) -> None:
        if not options.entry and not options.id:
            raise_if_undeclared_subjects(reader, options, first_column, has_outcome, outcome)

    @override
    def get_fit_arguments(self, cohort: Cohort, options: CohortOptions) -> dict[str, Any]:
        arguments = {"entry": cohort.entry} if options.entry else {}
        if cohort.has_visits:
            arguments["subject"] = cohort.subject
        if cohort.outcome.weight is not None:
            arguments["sample_weight"] = cohort.outcome.weight
        return arguments

    @override
    def describe_outcome(self, observed: ObservedOutcome, event_column: str) -> list[str]:
        return observed.format_event_counts(event_column, "competing events")

    @override
    def describe_subjects(self, cohort: Cohort) -> list[str]:
        return [f"Start-stop rows: {finding}" for finding in super().describe_subjects(cohort)]


READER = StandardReader()
