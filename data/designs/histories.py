"""The time order of each subject's rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError


@dataclass(frozen=True)
class Histories:
    """Row indices that link each subject's rows in order of time."""

    subject: np.ndarray  # (rows,): an integer code from 0
    previous: np.ndarray  # (rows,): the index of the subject's previous row, or -1
    first: np.ndarray  # (subjects,): the index of the first row
    last: np.ndarray  # (subjects,): the index of the last row
    row_labels: pd.Index  # for error messages

    @classmethod
    def from_sort_keys(cls, subject: np.ndarray, row_labels: pd.Index, *sort_keys: np.ndarray) -> Self:
        """Order each subject's rows by `sort_keys`, the first being primary. Without keys, keep the row order."""
        order = np.lexsort((*sort_keys[::-1], subject))
        is_first = np.append(True, np.diff(subject[order]) != 0)
        previous = np.empty(len(order), int)
        previous[order] = np.where(is_first, -1, np.roll(order, 1))
        return cls(subject, previous, order[is_first], order[np.roll(is_first, -1)], row_labels)

    def raise_if_inconsistent(self, conflicts_with_previous: np.ndarray, message: str) -> None:
        """Raise for the first row in the mask `conflicts_with_previous` that has a previous row."""
        if (is_invalid := conflicts_with_previous & (self.previous >= 0)).any():
            row = is_invalid.argmax()
            previous_label, label = self.row_labels[self.previous[row]], self.row_labels[row]
            raise InputError(f"Rows {previous_label} and {label} have the same subject, {message}")

    def find_time_varying_columns(self, table: pd.DataFrame) -> list[str]:
        """Return the columns of `table` with a non-missing value that differs from that in the subject's first row."""
        baseline = table.iloc[self.first[self.subject]].set_axis(table.index)
        return table.columns[(table.notna() & ~table.eq(baseline).fillna(False).astype(bool)).any()].tolist()
