"""The options of a prediction, shared by `predict`, `validate` and the calculator, and their defaults."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from survpfn.common.errors import InputError

logger = logging.getLogger(__name__)

type RangeGetter = Callable[[float | None], tuple[float, float]]  # given -> (start time, end of follow-up)


@dataclass(frozen=True)
class PredictionRequest:
    """The times and outputs to predict. `resolve_defaults` fills in the fields that depend on the cohort."""

    times: tuple[float, ...] = ()
    given: float | str | None = None  # the conditioning time, or the name of a column with one per row
    elapsed: bool = False  # whether `times` and `horizon` count from `given` instead of from 0
    horizon: float | None = None  # of the restricted mean survival time
    level: float = 0.9
    explain: bool = False
    state: str | None = None  # multi-state: the state at `given`, or the name of a column with one per row
    entered: float | str | None = None  # multi-state: the entry time into `state`, or a column name
    last_time: float = np.inf  # the last of `times` within follow-up; set by `resolve_defaults`

    def __post_init__(self) -> None:
        object.__setattr__(self, "times", tuple(sorted(set(self.times))))
        if not 0 < self.level < 1:
            raise InputError(f"--level is {self.level}; it must be between 0 and 1, such as 0.9.")
        if self.horizon is not None and not 0 < self.horizon < np.inf:
            raise InputError(f"--horizon is {self.horizon}; it must be a positive time.")
        for option, time in (("--given", self.given), ("--entered", self.entered)):
            if isinstance(time, float) and not 0 <= time < np.inf:
                raise InputError(f"{option} is {time:g}; it must be a finite, non-negative time or a column name.")
        if self.given_column and not self.times:
            raise InputError(
                f"--given {self.given!r} sets a start time per row, so there are no default prediction times. "
                "Pass --within for times counted from each start, or --at for times counted from 0."
            )

    @property
    def given_column(self) -> str | None:
        """The column that holds each row's start time, or None if all rows share one."""
        return self.given if isinstance(self.given, str) else None

    def resolve_defaults(self, get_supported_range: RangeGetter, event_times: np.ndarray) -> Self:
        """Return a copy with `times`, `given`, `horizon` and `last_time` set. Default times follow `event_times`."""
        if isinstance(self.given, str):
            return replace(self, horizon=self.horizon or self.times[-1], last_time=self.times[-1])
        start, end = get_supported_range(self.given)
        origin = start if self.elapsed else 0
        times = self.times or tuple((choose_default_times(event_times, start, end) - origin).tolist())
        hint = "Times count from 0; --within counts them from the start."
        if times[0] + origin < start:
            raise InputError(f"Curves start at time {start:g}, so --at {times[0]:g} is too early. {hint}")
        if self.horizon is not None and self.horizon + origin <= start:
            raise InputError(f"Curves start at time {start:g}, so --horizon {self.horizon:g} is too early. {hint}")
        if times[-1] + origin > end:
            logger.warning("Follow-up ends at %g, and nothing is predicted past that.", end)
        last_time = max((time for time in times if time + origin <= end), default=end - origin)
        return replace(self, times=times, given=start, horizon=self.horizon or last_time, last_time=last_time)


def choose_default_times(event_times: np.ndarray, start: float, end: float) -> np.ndarray:
    """Return the distinct quartiles of the `event_times` in (`start`, `end`], or `end` if there are none.

    Each is rounded down at the second significant digit of its distance from `start`.
    """
    in_range = event_times[(event_times > start) & (event_times <= end)]
    times = np.quantile(in_range, [0.25, 0.5, 0.75]) if len(in_range) else np.array([end])
    resolution = 10 ** (np.floor(np.log10(np.maximum(times - start, 1e-300))) - 1)
    rounded = [float(f"{time:.10g}") for time in np.floor(times / resolution) * resolution]
    return np.unique(np.clip(rounded, start, end))
