"""What the adapters build an output table from: the rows' start, column names by time, and per-row notes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from survpfn.app.prediction.request import PredictionRequest
from survpfn.common.errors import InputError
from survpfn.data.cells.text import format_list

type RowNotes = list[list[str]]  # the messages of each row's `notes` cell
type OutputColumns = dict[str, np.ndarray]


@dataclass(frozen=True)
class PredictionStart:
    """What predictions are conditional on. Each field is a scalar for all rows or an array of shape (rows,)."""

    time: float | np.ndarray
    state: object = None  # multi-state: the state at `time`
    state_entry_time: float | np.ndarray | None = None  # multi-state: when `state` was entered; NaN means at `time`

    def select_row(self, index: int) -> Self:
        """Return the start of the row at position `index`, with scalar fields."""
        values: tuple[Any, ...] = self.time, self.state, self.state_entry_time
        return type(self)(*(value[index] if np.ndim(value) else value for value in values))


def split_curves_by_time(curves: OutputColumns, request: PredictionRequest, start: PredictionStart) -> OutputColumns:
    """Return a column `NAME_TIME` per requested time of each (rows, times) curve, NaN before the row's start."""
    earliest_time = get_earliest_time(request, start)
    return {
        f"{name}_{format_time_suffix(request, time)}": np.where(time < earliest_time, np.nan, column)
        for name, values in curves.items()
        for time, column in zip(request.times, values.T, strict=True)
    }


def get_earliest_time(request: PredictionRequest, start: PredictionStart) -> float | np.ndarray:
    """Return the earliest predictable time, on the scale of `request.times`."""
    return 0 if request.elapsed else start.time


def format_time_suffix(request: PredictionRequest, time: float) -> str:
    """Return the suffix of an output column for `time`, such as "365" or "within_365"."""
    return "within_" * request.elapsed + f"{time:.10g}"


def append_notes(notes: RowNotes, mask: np.ndarray, template: str, values: np.ndarray) -> None:
    """Append `template`, formatted with the row's entry of `values`, to the notes of each row in `mask`."""
    for row, value in zip(np.flatnonzero(mask).tolist(), values[mask].tolist(), strict=True):
        notes[row].append(template.format(value))


def resolve_row_times(time_or_column: float | str, extra: pd.DataFrame) -> float | np.ndarray:
    """Return a time unchanged, or the named column of `extra` with NaN for missing values."""
    if not isinstance(time_or_column, str):
        return time_or_column
    times = extra[time_or_column]
    raise_if_any_row(times < 0, f"Column {time_or_column!r} has a negative time", "Correct it or leave it empty.")
    return times.to_numpy(float, na_value=np.nan)


def raise_if_any_row(is_invalid: pd.Series, message: str, hint: str) -> None:
    """Raise `InputError` with the index labels of the rows where `is_invalid` is true, if there are any."""
    if is_invalid.any():
        raise InputError(f"{message} in row(s) {format_list(is_invalid.index[is_invalid])}. {hint}")
