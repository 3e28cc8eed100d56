"""Survival, cumulative incidence, median and restricted mean from piecewise-constant cause-specific hazards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

type CumulativeHazard = Callable[[np.ndarray], np.ndarray]  # times -> (rows, times)
TINY = 1e-300  # replaces a zero denominator
MAX_EVENT_PROBABILITY = 1 - 1e-6  # keeps a cumulative hazard finite
CELLS_PER_CHUNK = 2**16  # rows times grid steps: few enough to fit in the CPU cache


@dataclass(frozen=True)
class HazardCurves:
    """The curves of a batch of rows, conditional on no event by `start`.

    `start`, `end` and `horizon` are scalars or have shape (rows,). `times` has shape (times,) or (rows, times).
    """

    by_cause: Sequence[CumulativeHazard]
    knots: np.ndarray  # every time at which some hazard changes
    start: float | np.ndarray

    def compute_cumulative_hazards(self, times: np.ndarray) -> np.ndarray:
        """Return the cumulative hazards from `start` to `times`: (causes, rows, times)."""
        start, times = _to_column_vector(self.start), np.atleast_2d(times)
        grid = np.union1d(start, times)
        hazards = np.stack([hazard(grid) for hazard in self.by_cause])
        increments = _gather_at_times(hazards, grid, times) - _gather_at_times(hazards, grid, start)
        return np.maximum(increments, 0) * (times > start)

    def compute_survival(self, times: np.ndarray) -> np.ndarray:
        """Return the probability of no event of any cause by `times`: (rows, times)."""
        return np.exp(-self.compute_cumulative_hazards(times).sum(0))

    def compute_incidence(self, times: np.ndarray) -> np.ndarray:
        """Return the Aalen-Johansen cumulative incidence: (causes, rows, times).

        Each decrement of survival is split in proportion to the hazards, so incidences and survival sum to 1.
        """
        if len(self.by_cause) == 1:
            return 1 - self.compute_survival(times)[None]
        unique_times = np.unique(times)
        grid = np.union1d(self._build_grid(times.max(initial=0)), unique_times)
        incidence = np.zeros((len(self.by_cause), len(self._total_hazard_at_start), len(unique_times)))
        time_index_by_step, step_count = np.searchsorted(unique_times, grid[1:]), self._steps_per_chunk
        for offset in range(0, len(grid) - 1 if len(unique_times) else 0, step_count):
            hazards = self.compute_cumulative_hazards(grid[offset : offset + step_count + 1])
            increments, survival = np.maximum(np.diff(hazards), 0), np.exp(-hazards.sum(0))
            increments *= np.maximum(-np.diff(survival), 0) / np.maximum(increments.sum(0), TINY)
            time_indices, first_steps = np.unique(time_index_by_step[offset : offset + step_count], return_index=True)
            in_range = time_indices < len(unique_times)  # false only for a `start` after all of `times`
            incidence[..., time_indices[in_range]] += np.add.reduceat(increments, first_steps, 2)[..., in_range]
        return np.minimum(_gather_at_times(np.cumsum(incidence, 2), unique_times, np.atleast_2d(times)), 1)

    def compute_median(self, end: float | np.ndarray) -> np.ndarray:
        """Return the median survival time: (rows,), infinite where survival at `end` exceeds 0.5."""
        median = np.full(len(self._total_hazard_at_start), np.inf)
        for times, hazard in self._iterate_chunks(end):
            rows = np.flatnonzero((hazard[:, -1] >= np.log(2)) & np.isinf(median))
            index = np.argmax(hazard[rows] >= np.log(2), 1)
            low, high = hazard[rows, index - 1], hazard[rows, index]
            median[rows] = times[index] - (high - np.log(2)) / (high - low) * (times[index] - times[index - 1])
        return np.where(median <= np.ravel(end), median, np.inf)

    def compute_restricted_mean(self, horizon: float | np.ndarray) -> np.ndarray:
        """Return the integral of survival from `start` to `horizon`: (rows,)."""
        area = np.zeros(len(self._total_hazard_at_start))
        for times, hazard in self._iterate_chunks(horizon):
            in_window = (times[:-1] >= _to_column_vector(self.start)) & (times[1:] <= _to_column_vector(horizon))
            widths = np.diff(times) * in_window
            log_ratio = np.minimum(hazard[:, :-1] - hazard[:, 1:], -TINY)  # of survival, across each step
            area += np.einsum("rt,rt,rt->r", np.exp(-hazard[:, :-1]), np.expm1(log_ratio) / log_ratio, widths)
        return area

    def adjust_for_ties(self, tie_times: np.ndarray) -> HazardCurves:
        """Return curves whose causes have additive event probabilities at the sorted `tie_times`.

        These are the times at which the cumulative hazards of several causes jump.
        """
        if not len(tie_times):
            return self
        limits = np.column_stack([np.nextafter(tie_times, -np.inf).clip(0), np.nextafter(tie_times, np.inf)]).ravel()
        jumps = np.stack([np.diff(hazard(limits))[:, ::2].clip(0) for hazard in self.by_cause])
        corrections = np.pad(np.cumsum(adjust_tied_jumps(jumps) - jumps, 2), ((0, 0), (0, 0), (1, 0)))

        def add_correction(hazard: CumulativeHazard, correction: np.ndarray) -> CumulativeHazard:
            return lambda times: hazard(times) + correction[:, np.searchsorted(tie_times, times, "right") * (times > 0)]

        return replace(self, by_cause=list(map(add_correction, self.by_cause, corrections, strict=False)))

    def _iterate_chunks(self, end: float | np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield chunks of the grid, each with the all-cause cumulative hazard from `start`: (rows, times)."""
        grid, step_count = self._build_grid(end), self._steps_per_chunk
        for offset in range(0, len(grid) - 1, step_count):
            times = grid[offset : offset + step_count + 1]
            hazard = self._sum_hazards(times) - self._total_hazard_at_start
            yield times, hazard if np.size(self.start) == 1 else hazard * (times > _to_column_vector(self.start))

    @property
    def _steps_per_chunk(self) -> int:
        return max(CELLS_PER_CHUNK // len(self._total_hazard_at_start), 1)

    @cached_property
    def _total_hazard_at_start(self) -> np.ndarray:
        """The all-cause cumulative hazard at `start`: (rows, 1)."""
        unique_starts = np.unique(self.start)
        return _gather_at_times(self._sum_hazards(unique_starts)[None], unique_starts, _to_column_vector(self.start))[0]

    def _sum_hazards(self, times: np.ndarray) -> np.ndarray:
        return reduce(np.add, (hazard(times) for hazard in self.by_cause))

    def _build_grid(self, end: float | np.ndarray) -> np.ndarray:
        """Return the knots between the earliest `start` and the latest `end`, with every `start` and `end`."""
        min_start = np.min(self.start)
        points = np.concatenate([self.knots, np.ravel(self.start), np.ravel(end)])
        return np.unique(np.clip(points, min_start, max(np.max(end), min_start)))


def adjust_tied_jumps(jumps: np.ndarray) -> np.ndarray:
    """Return simultaneous cumulative-hazard `jumps` (causes, ...), rescaled so that their probabilities add.

    Each cause was fitted separately, so its jump gives its event probability p = 1 - exp(-jump). Aalen-Johansen
    survival falls by the factor 1 - sum(p), whereas the unadjusted jumps would give prod(1 - p).
    """
    probabilities = -np.expm1(-jumps)
    total = probabilities.sum(0).clip(TINY)
    return probabilities / total * np.maximum(-np.log1p(-total.clip(max=MAX_EVENT_PROBABILITY)), jumps.sum(0))


def _to_column_vector(values: float | np.ndarray) -> np.ndarray:
    return np.reshape(values, (-1, 1))


def _gather_at_times(values: np.ndarray, grid: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return `values` (causes, rows, grid) at `times` (rows or 1, times), all of which are in `grid`."""
    indices = np.searchsorted(grid, times)
    return values[..., indices[0]] if len(indices) == 1 else np.take_along_axis(values, indices[None], 2)
