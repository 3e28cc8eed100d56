"""The times that a cohort supports: the intervals in which its risk set is not empty."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from survpfn.common.errors import InputError
from survpfn.data.outcome import Outcome
from survpfn.stats.follow_up import get_min_risk_set_size


def validate_times(times: Any, name: str = "times", max_ndim: int = 1) -> np.ndarray:
    """Return the argument `name` as finite, non-negative floats, with 1 to `max_ndim` axes."""
    try:
        is_real = np.asarray(times).dtype.kind not in "mMc"  # NumPy would convert dates to nanoseconds
        values = np.atleast_1d(np.asarray(times if is_real else np.nan, float))
    except TypeError, ValueError:
        values = np.array([np.nan])
    invalid = ~(np.isfinite(values) & (values >= 0))
    if values.ndim > max_ndim or invalid.any():
        actual = repr(times)
        if values.size > 1 and invalid.any():
            actual = f"{values[invalid][0]} at position {np.argwhere(invalid)[0, 0]}"
        raise InputError(f"{name} must be finite and not negative, in the cohort's time unit; got {actual}.")
    return values


@dataclass(frozen=True)
class TimeSupport:
    spans: np.ndarray  # (intervals, 2): disjoint and sorted
    start: float  # the default start of curves: 0, or under left truncation the first time with a large risk set
    max_duration: float = np.inf  # the longest follow-up from any start, for a model that counts time from the start

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> Self:
        if not outcome.is_left_truncated:
            return cls(np.array([[0, outcome.time.max()]]), 0.0)
        order = np.argsort(outcome.entry, kind="stable")
        entry, latest_exit = outcome.entry[order], np.maximum.accumulate(outcome.time[order])
        breaks = np.flatnonzero(entry[1:] > latest_exit[:-1])
        spans = np.stack([entry[np.append(0, breaks + 1)], latest_exit[np.append(breaks, -1)]], 1)
        at_risk_counts = np.searchsorted(entry, entry, "right") - np.searchsorted(np.sort(outcome.time), entry, "right")
        is_large_enough = at_risk_counts >= get_min_risk_set_size(at_risk_counts.max())
        return cls(spans, float(entry[is_large_enough.argmax()]))

    def get_follow_up_ends(self, starts: np.ndarray) -> np.ndarray:
        """Return the end of follow-up from each of `starts`; NaN where the risk set is empty."""
        span_index = np.searchsorted(self.spans[:, 0], starts, "right") - 1
        end = self.spans[span_index, 1]
        return np.where((span_index >= 0) & (starts <= end), np.minimum(end, starts + self.max_duration), np.nan)

    def get_supported_range(self, given: float | None) -> tuple[float, float]:
        """Return the conditioning time (`given`, by default `start`) and the end of follow-up from it."""
        start = validate_times(self.start if given is None else given, "given")
        if start.size != 1:
            raise InputError(f"given has {start.size} values, but here it must be one time.")
        if np.isnan(end := self.get_follow_up_ends(start)):
            low, high = self.get_supported_range(None)
            raise InputError(f"Nobody was at risk at time {start[0]:g}. Choose a start from {low:g} to {high:g}.")
        return start.item(), end.item()
