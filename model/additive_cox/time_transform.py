"""The time transform (1): a time maps to the cohort's Nelson-Aalen cumulative hazard.

In transformed time the cohort's average hazard is 1, so time units cancel and a log hazard ratio of zero gives the
marginal survival curve. A row is at risk over (entry, time]; an event at time 0 counts as just after 0.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import digamma

from survpfn.stats.follow_up import get_min_risk_set_size
from survpfn.stats.kaplan_meier import count_at_risk

MIN_EVENTS_PER_KNOT = 3  # privacy: a stored time is never one patient's, nor the mean of two
MAX_KNOTS = 256  # knots derived from event times; keeps a model file small
GRID_STEPS = 127  # prime, so that the uniform grid seldom coincides with a recorded time
MIN_TOTAL_HAZARD = 1e-9  # keeps the transformed range positive for a cohort without events


@dataclass(frozen=True)
class NelsonAalenTransform:
    """A monotone piecewise-linear map from time to cumulative hazard.

    It is linear between events, jumps at tied events, and is constant after the last follow-up time.
    """

    knots: np.ndarray  # times, sorted; a jump has two equal knots
    cumulative_hazard: np.ndarray  # at each knot

    @classmethod
    def fit(cls, entry: np.ndarray, time: np.ndarray, event: np.ndarray, weight: np.ndarray | None = None) -> Self:
        """Estimate the transform from one cohort.

        Parameters
        ----------
        entry, time : ndarray of shape (rows,)
            Start and end of each row's risk interval.
        event : ndarray of bool, shape (rows,)
            True if the interval ends in an event.
        weight : ndarray of shape (rows,), optional
            Frequency weights, which may be fractional.
        """
        if weight is not None:
            entry, time, event, weight = (values[weight > 0] for values in (entry, time, event, weight))
        event_times, time_index = np.unique(time[event], return_inverse=True)
        event_counts = np.bincount(time_index, None if weight is None else weight[event])
        risk_set_size = np.maximum(count_at_risk(entry, time, event_times, weight), event_counts).astype(float)
        if entry.any():
            max_future_size = np.maximum.accumulate(risk_set_size[::-1])[::-1]
            risk_set_size = np.maximum(risk_set_size, get_min_risk_set_size(max_future_size))
        # Tied events leave the risk set one by one; the transform passes through the midpoint of each increment.
        single = np.minimum(event_counts, 1)
        hazard = np.cumsum(np.concatenate([[0], _compute_increments(risk_set_size, event_counts)]))
        first_midpoint = hazard[:-1] + _compute_increments(risk_set_size, single) / 2
        last_increment = _compute_increments(risk_set_size - event_counts + single, single)
        last_midpoint = np.where(event_counts > 1, hazard[1:] - last_increment / 2, first_midpoint)
        midpoints = np.stack([first_midpoint, last_midpoint], 1).ravel()
        return cls(
            np.concatenate([[entry.min()], event_times.repeat(2), [time.max()]]).astype(float),
            np.concatenate([[0], midpoints, [hazard[-1] + MIN_TOTAL_HAZARD]]),
        )

    @property
    def total_hazard(self) -> float:
        """The cumulative hazard at the end of follow-up."""
        return float(self.cumulative_hazard[-1])

    @property
    def breakpoints(self) -> np.ndarray:
        """The times between which the transform is linear, including the floats on both sides of each jump."""
        ties = self.knots[1:][np.diff(self.knots) == 0]
        return np.unique(np.concatenate([self.knots, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)]).clip(0))

    def __call__(self, times: np.ndarray) -> np.ndarray:
        """Return the cumulative hazard at `times`, in the same shape."""
        return np.where(times > self.knots[0], np.interp(times, self.knots, self.cumulative_hazard), 0)

    def inverse_transform(self, cumulative_hazard: np.ndarray) -> np.ndarray:
        """Return the times at which the transform reaches `cumulative_hazard`, in the same shape."""
        return np.interp(cumulative_hazard, self.cumulative_hazard, self.knots)

    def get_exit_bounds(self, time: np.ndarray, event: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's earliest and latest transformed exit time: 2 x (rows,). They differ for tied events."""
        unique_times, inverse = np.unique(time, return_inverse=True)  # sorted lookups are far faster
        latest = np.interp(unique_times, self.knots, self.cumulative_hazard)[inverse]
        earliest = self.cumulative_hazard[1:].take(np.searchsorted(self.knots[1:], unique_times), mode="clip")[inverse]
        return np.where(event, earliest, latest), latest

    def to_event_fraction(self, cumulative_hazard: np.ndarray) -> np.ndarray:
        """Return (1 - exp(-H)) / (1 - exp(-H_total)), the scale on which a network's `borders` are defined."""
        return np.expm1(-cumulative_hazard) / np.expm1(-self.total_hazard)

    def compute_bin_edges(self, borders: np.ndarray) -> np.ndarray:
        """Return the bin edges in transformed time, from `borders` (bins + 1,) as fractions of event probability."""
        return np.concatenate(
            [-np.log1p(borders[:-1].astype(float) * np.expm1(-self.total_hazard)), [self.total_hazard]]
        )

    def anonymize_knots(self, event_times: np.ndarray) -> Self:
        """Return an approximation of this transform whose knots reveal no individual's entry in `event_times`.

        The knots are ties of several events, means of several consecutive events, and a uniform grid, which preserves
        the position of the large late increments.
        """
        group_size = max(MIN_EVENTS_PER_KNOT, -(-len(event_times) // MAX_KNOTS))
        unique_times, counts = np.unique(event_times, return_counts=True)
        ties = unique_times[counts >= group_size]
        remaining = unique_times[counts < group_size].repeat(counts[counts < group_size])
        group_means = remaining[: len(remaining) // group_size * group_size].reshape(-1, group_size).mean(1)
        grid = np.linspace(self.knots[0], self.knots[-1], GRID_STEPS + 1)
        continuous_knots = np.append(group_means, grid[1:-1])
        # A knot equal to an event time would reveal it, and rounding would decide its side of the jump.
        next_event = unique_times[np.searchsorted(unique_times[:-1], continuous_knots * (1 - 1e-9))]
        continuous_knots = continuous_knots[~np.isclose(continuous_knots, next_event, 1e-9, 0)]
        earliest, latest = self.get_exit_bounds(ties, np.ones(len(ties), bool))
        knots = np.concatenate([self.knots[[0, -1]], ties, ties, continuous_knots])
        cumulative_hazard = np.concatenate([[0, self.total_hazard], earliest, latest, self(continuous_knots)])
        return type(self)(np.sort(knots), np.sort(cumulative_hazard))


def _compute_increments(risk_set_size: np.ndarray, event_counts: np.ndarray) -> np.ndarray:
    """Return 1/n + 1/(n - 1) + ..., one term per event. The digamma function extends it to fractional counts."""
    return np.maximum(digamma(risk_set_size + 1) - digamma(risk_set_size - event_counts + 1), 0)


def build_integrator(rate: np.ndarray, edges: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return the integral of a piecewise-constant `rate` (rows or 1, bins) as a function of its upper limit.

    The integral starts at `edges[0]`. The function maps limits (points,) or (rows, points) to (rows or 1, points).
    """
    integral_at_edges = np.pad(np.cumsum(rate * np.diff(edges), 1), ((0, 0), (1, 0)))

    def integrate_to(points: np.ndarray) -> np.ndarray:
        bin_index = np.searchsorted(edges[1:-1], points, "right")
        index = (slice(None) if bin_index.ndim == 1 else np.arange(len(rate))[:, None], bin_index)
        return integral_at_edges[index] + rate[index] * (points - edges[bin_index])

    return integrate_to
