"""The start times, evaluation times and options of a prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from survpfn.common.errors import InputError, UnsupportedTimeWarning
from survpfn.model.process_state import emit_warning
from survpfn.model.support import TimeSupport, validate_times

SCALAR_OUTPUTS = ("risk", "median", "rmst")  # one value per row


@dataclass(frozen=True)
class PredictionQuery:
    """Every array is (rows, ...), or (1, ...) if all rows have the same values. Times are on the cohort's scale."""

    start: np.ndarray  # (rows or 1, 1), as are the next three
    end: np.ndarray  # of the cohort's follow-up from `start`
    is_supported: np.ndarray  # False where the risk set at the requested start was empty
    horizon: np.ndarray
    times: np.ndarray  # (rows or 1, times)
    has_explicit_start: bool
    level: float
    cause: int | None

    @classmethod
    def parse(
        cls,
        support: TimeSupport,
        row_count: int,
        times: Any = (),
        given: Any = None,
        horizon: Any = None,
        level: float = 0.9,
        cause: int | None = None,
        elapsed: bool = False,
    ) -> Self:
        """Validate the arguments of a `predict_*` method, for a table of `row_count` rows."""
        if not 0 < level < 1:
            raise InputError(f"level is {level}; it must be between 0 and 1, such as 0.9.")
        if np.ndim(given) == 0:
            support.get_supported_range(given)  # an unsupported scalar start raises; a per-row one gives NaN in its row
        requested_start = _parse_row_times(support.start if given is None else given, row_count, "given")
        is_supported = ~np.isnan(support.get_follow_up_ends(requested_start))
        start = np.where(is_supported, requested_start, support.start)
        end, origin = support.get_follow_up_ends(start), requested_start if elapsed else 0
        times = np.atleast_2d(validate_times(times, max_ndim=2))
        if len(times) not in (1, row_count):
            raise InputError(f"times has {len(times)} rows but X has {row_count}. Pass one list, or one for each row.")
        horizon = end if horizon is None else _parse_row_times(horizon, row_count, "horizon") + origin
        if given is not None and (before_start := is_supported & (horizon < start)).any():
            row = int(before_start.argmax())
            horizon, start = np.broadcast_arrays(horizon, start)
            raise InputError(
                f"Row {row}: " * (len(before_start) > 1) + f"The horizon {horizon[row, 0]:g} is before the start "
                f"{start[row, 0]:g}. Both count from time 0, so choose a later horizon."
            )
        return cls(start, end, is_supported, horizon, times + origin, given is not None, level, cause)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        per_row = {name: value[rows] for name, value in vars(self).items() if np.ndim(value) and len(value) > 1}
        return replace(self, **per_row)

    @property
    def is_shared(self) -> bool:
        """Whether all rows have the same start, times and horizon."""
        return len(self.start) == len(self.end) == len(self.times) == len(self.horizon) == 1

    @property
    def clipped_times(self) -> np.ndarray:
        """`times`, clipped to the end of follow-up."""
        return np.minimum(self.times, self.end)

    def mask_unsupported(self, predictions: dict[str, np.ndarray], extrapolate: bool) -> dict[str, np.ndarray]:
        """Return `predictions` with NaN at unsupported times, and warn once. Scalar outputs lose their time axis."""
        masked, checked_times = {}, self.start
        for name, values in predictions.items():
            is_scalar = name in SCALAR_OUTPUTS
            times = self.horizon if name == "rmst" else self.start if is_scalar or extrapolate else self.times
            if not (support_mask := self._get_support_mask(times)).all():
                values, checked_times = np.where(support_mask, values, np.nan), times
            masked[name] = values[..., 0] if is_scalar else values
        self._warn_if_unsupported(checked_times)
        return masked

    def create_empty_outputs(self, outputs: Sequence[str], cause_count: int) -> dict[str, np.ndarray]:
        """Return the predictions for a table of zero rows."""
        shape, leading_axes = (0, self.times.shape[1]), {"interval": (2,), "incidence": (cause_count,)}
        return {name: np.empty(0 if name in SCALAR_OUTPUTS else leading_axes.get(name, ()) + shape) for name in outputs}

    def _get_support_mask(self, times: np.ndarray) -> np.ndarray:
        # Survival up to an explicit start is 1 by conditioning; before the default start it is unknown.
        is_after_start = (times >= self.start) | (times == 0) | self.has_explicit_start
        return self.is_supported & (times <= self.end) & is_after_start

    def _warn_if_unsupported(self, times: np.ndarray) -> None:
        if not self.is_supported.all():
            count, first_row = np.count_nonzero(~self.is_supported), self.is_supported.argmin()
            message = (
                f"Nobody in the cohort was at risk at the start of {count} row(s), the first of them row {first_row}. "
                "Their predictions are NaN."
            )
        elif (outside := ~self._get_support_mask(times)).any():
            start, end, time = (
                np.broadcast_to(values, outside.shape)[outside][0] for values in (self.start, self.end, times)
            )
            message = (
                f"The cohort supports times from {start:g} to {end:g}. Predictions at {time:g} "
                "and any other time outside that range are NaN."
            )
        else:
            return
        emit_warning(message, UnsupportedTimeWarning)


def _parse_row_times(values: Any, row_count: int, name: str) -> np.ndarray:
    """Return the argument `name` as (rows or 1, 1)."""
    column = validate_times(values, name)[:, None]
    if len(column) not in (1, row_count):
        raise InputError(f"{name} has {len(column)} values but X has {row_count} rows. Pass one, or one for each row.")
    return column
