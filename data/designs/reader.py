"""The interface through which `data.cohort` reads the design-specific parts of a cohort file."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from survpfn.common.errors import InputError
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.follow_up import TimeScale
from survpfn.data.cohort.options import CohortOptions, format_option_name
from survpfn.data.cohort.outcomes import ObservedOutcome
from survpfn.data.cohort.status import EventStatus
from survpfn.data.designs.study_design import DESIGN_OPTIONS
from survpfn.data.outcome import Outcome


@dataclass(frozen=True)
class RowSelection:
    """The rows of a file that a design retains."""

    row_indices: np.ndarray  # positions in the table; these rows supply the covariates
    observed: ObservedOutcome  # one entry per retained row
    exclusion_reason: str  # completes "12 rows ..." in the findings and in the report's flow table
    layout_columns: Sequence[str] = ()  # these only distinguished the merged rows, so they are not covariates


class DesignReader(Protocol):
    """Reads one study design. Subclass it to inherit the defaults, which describe one row per subject.

    Callers outside a `designs/` directory branch on the attributes, never on the design itself.
    """

    multiple_rows_per_subject: bool = False  # by design, so that --id is required; see also `Cohort.has_visits`
    multiple_events_per_subject: bool = False  # the estimator then takes covariates from each subject's first row
    unsupported_options: tuple[str, ...] = ()  # fields of `CohortOptions`

    def validate_options(self, options: CohortOptions) -> None:
        """Raise `InputError` unless `options` specify exactly one outcome of this design."""
        design_option = next((format_option_name(name) for name in DESIGN_OPTIONS if getattr(options, name)), "")
        if conflicts := [format_option_name(name) for name in self.unsupported_options if getattr(options, name)]:
            raise InputError(f"{design_option} with {' or '.join(conflicts)} is not supported. Remove one of them.")
        if options.terminal_event and not options.recurrent:
            raise InputError("--terminal-event requires --recurrent. For a first event, use --competing.")
        if self.multiple_rows_per_subject and not options.id:
            raise InputError(f"{design_option} reads several rows per subject, so it requires --id COL.")
        self.validate_outcome_options(options)

    def validate_outcome_options(self, options: CohortOptions) -> None:
        """Raise `InputError` unless `options` name every outcome column that this design needs."""
        options.validate_time_options()

    @abstractmethod
    def read_outcome(
        self, scale: TimeScale, options: CohortOptions, reference_status: EventStatus | None
    ) -> ObservedOutcome:
        """Return the outcome of every row of `scale.reader.table`.

        `reference_status` is the event coding of another cohort, whose labels have the same meaning in this file.
        """

    def select_rows(
        self, scale: TimeScale, options: CohortOptions, observed: ObservedOutcome, subject_column: str | None
    ) -> RowSelection | None:
        """Return the rows to retain with their final outcomes, or None to retain all of `observed` unchanged."""
        return None

    def validate_subjects(
        self, reader: ColumnReader, options: CohortOptions, first_column: str, has_outcome: np.ndarray, outcome: Outcome
    ) -> None:
        """Raise `InputError` if the rows in `has_outcome` repeat subjects in a way that no identifier reveals."""
        return

    def validate_unused_columns(
        self,
        reader: ColumnReader,
        options: CohortOptions,
        cohort: Cohort,
        observed: ObservedOutcome,
        has_outcome: np.ndarray,
        exempt_columns: Collection[str | None],
    ) -> None:
        """Raise `InputError` if a column outside `exempt_columns` is a part of the outcome that no option names.

        `cohort` and `observed` contain the rows of `reader.table` in the mask `has_outcome`.
        """
        return

    def split_rows(self, observed: ObservedOutcome, subject: np.ndarray) -> tuple[np.ndarray, ObservedOutcome]:
        """Return the estimator's rows: ascending indices into `observed`, each at least once, and their outcomes."""
        return np.arange(len(subject)), observed

    @abstractmethod
    def get_fit_arguments(self, cohort: Cohort, options: CohortOptions) -> dict[str, Any]:
        """Return the keyword arguments that the design's estimator needs in `fit`, besides `X` and `y`."""

    @abstractmethod
    def describe_outcome(self, observed: ObservedOutcome, event_column: str) -> list[str]:
        """Return the event counts of `observed` as phrases, such as "47 events (status = 1)"."""

    def describe_subjects(self, cohort: Cohort) -> list[str]:
        """Return a finding with the subject count, if subjects have several rows."""
        if self.multiple_rows_per_subject or cohort.has_visits:
            return [f"{cohort.subject.max() + 1} subjects."]
        return []
