"""Product-limit estimators with left truncation and case weights. A row is at risk over (entry, time]."""

from dataclasses import dataclass

import numpy as np

ROUNDING_TOLERANCE = 1e-12  # the relative rounding error of a sum of weights


@dataclass(frozen=True)
class StepFunction:
    """A right-continuous step function: `values[0]` before `times[0]`, and `values[i + 1]` from `times[i]` on."""

    times: np.ndarray
    values: np.ndarray

    def __call__(self, times: np.ndarray | float) -> np.ndarray:
        return self.values[np.searchsorted(self.times, times, side="right")]

    def evaluate_left_limit(self, times: np.ndarray | float) -> np.ndarray:
        """Return the left limit of the function at each of `times`."""
        return self.values[np.searchsorted(self.times, times, side="left")]


def count_at_risk(
    entry: np.ndarray | None, time: np.ndarray, query_times: np.ndarray, weight: np.ndarray | None = None
) -> np.ndarray:
    """Return the number of rows at risk at each of `query_times`, or their total `weight` if it is given.

    A row with an `entry` of 0 is at risk of an event at time 0.
    """
    entry = np.full(len(time), -1) if entry is None else np.where(entry > 0, entry, -1)
    row_counts = np.searchsorted(np.sort(entry), query_times) - np.searchsorted(np.sort(time), query_times)
    if weight is None:
        return row_counts
    total_weight = _sum_tail_weights(time, weight, query_times) - _sum_tail_weights(entry, weight, query_times)
    return np.maximum(total_weight, 0) * (row_counts > 0)  # an empty risk set must have a weight of exactly 0


def estimate_kaplan_meier(
    time: np.ndarray, event: np.ndarray, entry: np.ndarray | None = None, weight: np.ndarray | None = None
) -> StepFunction:
    """Return the Kaplan-Meier estimate of the probability of no event of any cause."""
    event_times, hazard = _estimate_discrete_hazard(time, event > 0, entry, weight)
    return StepFunction(event_times, np.append([1], np.cumprod(1 - hazard)))


def estimate_cumulative_hazard(
    time: np.ndarray, event: np.ndarray, entry: np.ndarray | None = None, weight: np.ndarray | None = None
) -> StepFunction:
    """Return minus the log of the Kaplan-Meier estimate.

    Every increment is finite, so that a risk set that empties early leaves later conditional survival defined.
    """
    event_times, hazard = _estimate_discrete_hazard(time, event > 0, entry, weight)
    return StepFunction(event_times, np.append([0], np.cumsum(-np.log1p(-np.minimum(hazard, 1 - ROUNDING_TOLERANCE)))))


def estimate_nelson_aalen(
    time: np.ndarray, event: np.ndarray, entry: np.ndarray | None = None, weight: np.ndarray | None = None
) -> StepFunction:
    """Return the Nelson-Aalen estimate of the all-cause cumulative hazard."""
    event_times, hazard = _estimate_discrete_hazard(time, event > 0, entry, weight)
    return StepFunction(event_times, np.append([0], np.cumsum(hazard)))


def estimate_censoring_curve(
    time: np.ndarray, event: np.ndarray, entry: np.ndarray | None = None, weight: np.ndarray | None = None
) -> StepFunction:
    """Return the probability of being uncensored. At a tied time, events leave the risk set before censorings."""
    unique_times, time_index = np.unique(time, return_inverse=True)
    row_weight = 1 if weight is None else weight
    risk_set_size = count_at_risk(entry, time, unique_times, weight) - np.bincount(time_index, row_weight * (event > 0))
    hazard = _compute_fraction(np.bincount(time_index, row_weight * (event == 0)), risk_set_size)
    return StepFunction(unique_times, np.append([1], np.cumprod(1 - hazard)))


def estimate_median_follow_up(time: np.ndarray, event: np.ndarray, weight: np.ndarray | None = None) -> float:
    """Return the reverse Kaplan-Meier median (Schemper and Smith 1996), or infinity if the curve stays above 0.5."""
    curve = estimate_kaplan_meier(time, event == 0, weight=weight)
    return float(curve.times[curve.values[1:] <= 0.5 + ROUNDING_TOLERANCE].min(initial=np.inf))


def _estimate_discrete_hazard(
    time: np.ndarray, event_mask: np.ndarray, entry: np.ndarray | None, weight: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct event times, and the fraction of the risk set that has an event at each."""
    event_times, time_index = np.unique(time[event_mask], return_inverse=True)
    event_counts = np.bincount(time_index, None if weight is None else weight[event_mask])
    return event_times, _compute_fraction(event_counts, count_at_risk(entry, time, event_times, weight))


def _compute_fraction(part: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Return `part / total`: exactly 1 where they differ by rounding only, and 0 where both are 0."""
    is_complete = part >= total * (1 - ROUNDING_TOLERANCE)
    return np.where(is_complete, part > 0, part / np.where(is_complete, 1, total))


def _sum_tail_weights(values: np.ndarray, weight: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the total `weight` of `values >= threshold`. The reverse cumulative sum keeps small totals exact."""
    order = np.argsort(values)
    return np.append(np.cumsum(weight[order][::-1])[::-1], [0])[np.searchsorted(values[order], thresholds)]
