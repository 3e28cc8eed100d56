"""Frequency weights: a count per row of the identical units that it stands for, applied by repeating the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.designs.censoring_intervals import Intervals
from survpfn.data.limits import MAX_CELLS, MAX_ROWS
from survpfn.data.outcome import (
    Outcome,
    get_field_names,
    get_outcome_metadata,
    to_outcome_frame,
    validate_nonnegative_array,
)


@dataclass(frozen=True)
class RowExpansion:
    """The rows of a table after each has been repeated as often as its frequency weight says."""

    source_rows: np.ndarray  # (expanded rows,): ascending indices into the original table
    subject: np.ndarray  # (expanded rows,): integer codes from 0; each copy of a subject has its own

    @classmethod
    def from_counts(
        cls,
        frequency_weight: Any,
        subject: np.ndarray | None = None,
        column_count: int = 1,
        describe_cell: Callable[[int], str] = "Column 'frequency_weight', row {}".format,
    ) -> Self:
        """Validate the counts and expand them.

        Parameters
        ----------
        frequency_weight : array-like of shape (rows,)
            Whole numbers from 0, constant within a subject. A count of 0 drops the row.
        subject : ndarray of shape (rows,), optional
            Subject labels without missing values. By default, each row is a separate subject.
        column_count : int, default=1
            The number of covariates, for the limit on the cells of the expanded table.
        describe_cell : callable, optional
            Maps a row index to the location with which an error message starts.
        """
        values = validate_nonnegative_array(frequency_weight, "frequency_weight")
        subject_codes = np.arange(len(values)) if subject is None else pd.factorize(subject)[0]
        first_rows = np.unique(subject_codes, return_index=True)[1]
        _check_counts(values, values[first_rows][subject_codes], column_count, describe_cell)
        counts = values.astype(np.int64)
        source_rows = np.repeat(np.arange(len(counts)), counts)
        copy_indices = np.arange(len(source_rows)) - (np.cumsum(counts) - counts)[source_rows]
        subject_offsets = np.cumsum(counts[first_rows]) - counts[first_rows]
        return cls(source_rows, subject_offsets[subject_codes[source_rows]] + copy_indices)

    @classmethod
    def parse(
        cls, table: pd.DataFrame, y: Any, frequency_weight: Any, subject: np.ndarray | None = None
    ) -> Self | None:
        """Expand an estimator's argument `frequency_weight`, or that column of `y`. Return None without either.

        Validate `y` first, so that its errors name the caller's rows. `subject` has one code per row of `y`.
        """
        if (counts := get_outcome_metadata(y, "frequency_weight", frequency_weight)) is None:
            return None
        if subject is not None and len(subject) != len(table):
            raise InputError(f"X has {len(table)} rows but y has {len(subject)}.")
        return cls.from_counts(
            validate_nonnegative_array(counts, "frequency_weight", len(table)), subject, table.shape[1]
        )

    def repeat_values(self, values: Any) -> np.ndarray | None:
        """Return the expansion of an optional argument with one number per row, such as `entry`."""
        return None if values is None else np.asarray(values, float)[self.source_rows]

    def repeat_outcome(self, y: Any) -> Any:
        """Return the expansion of `y`, without the columns "frequency_weight" and "subject", which no longer apply."""
        if isinstance(y, Outcome | Intervals):
            return y[self.source_rows]
        names = [name for name in get_field_names(y) if name not in ("frequency_weight", "subject")]
        if isinstance(y, np.ndarray):
            return y[names][self.source_rows]
        return to_outcome_frame(y)[names].iloc[self.source_rows]


def _check_counts(
    counts: np.ndarray, subject_counts: np.ndarray, column_count: int, describe_cell: Callable[[int], str]
) -> None:
    """`subject_counts` is, for each row, the count in its subject's first row."""
    if (is_fractional := counts % 1 != 0).any():
        row = int(is_fractional.argmax())
        raise InputError(
            f"{describe_cell(row)}: {counts[row]} is not a whole number. A frequency weight counts identical units; "
            "pass other weights as sampling weights."
        )
    if (is_inconsistent := counts != subject_counts).any():
        row = int(is_inconsistent.argmax())
        raise InputError(
            f"{describe_cell(row)}: {counts[row]:g} differs from the {subject_counts[row]:g} in that subject's first "
            "row. A frequency weight counts identical subjects, so give all rows of a subject the same count."
        )
    if not counts.any():
        raise InputError("Every frequency weight is 0, so no row remains. At least one count must be positive.")
    max_rows = min(MAX_ROWS, MAX_CELLS // max(column_count, 1))
    if counts.sum() > max_rows:
        row = int(counts.argmax())
        raise InputError(
            f"{describe_cell(row)}: {counts[row]:,.0f} is the largest of frequency weights that sum to "
            f"{counts.sum():,.0f} rows; the limit for this table is {max_rows:,}. Check that the column counts units, "
            "or take a random sample of the units."
        )
