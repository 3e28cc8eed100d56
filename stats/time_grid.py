"""Partitions of follow-up time: grids of cells, and periods with equal event counts."""

import numpy as np

from survpfn.stats.kaplan_meier import StepFunction

RELATIVE_TIME_TOLERANCE = 1e-9  # an interval of this relative width represents a single point in time


def build_time_grid(
    times: np.ndarray, start: float, end: float, quantile_cell_count: int, uniform_cell_count: int
) -> np.ndarray:
    """Return cell edges at quantiles of `times`, with cells wider than (end - start) / `uniform_cell_count` split.

    Each quantile is the mean of three adjacent times, so a heavily tied time is an edge and an individual
    patient's time is not.
    """
    times = np.sort(times)
    quantile_indices = np.linspace(0, len(times) - 1, quantile_cell_count + 1)[1:-1].astype(int)
    low, centre, high = times.take(quantile_indices + np.arange(-1, 2)[:, None], mode="clip")
    edges = np.unique(np.concatenate([[start, end], centre + (low - centre + (high - centre)) / 3]))
    split_counts = (
        np.ceil(np.diff(edges) / (end - start) * uniform_cell_count * (1 - RELATIVE_TIME_TOLERANCE)).astype(int).clip(1)
    )
    return np.interp(np.arange(split_counts.sum() + 1), np.append([0], split_counts.cumsum()), edges)


def compute_cell_overlap(edges: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the fraction of each cell that lies between `start` and `end`: (..., cells)."""
    low, high = np.maximum(start[..., None], edges[:-1]), np.minimum(end[..., None], edges[1:])
    return np.maximum(high - low, 0) / np.diff(edges)


def is_instantaneous(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return whether each interval (start, end] is narrow enough to represent a single point in time."""
    return end - start <= 2 * RELATIVE_TIME_TOLERANCE * end


def compute_mean_survival(start_hazard: np.ndarray, end_hazard: np.ndarray) -> np.ndarray:
    """Return the mean of exp(-H) for a cumulative hazard H that is linear from `start_hazard` to `end_hazard`."""
    increment = np.maximum(np.abs(end_hazard - start_hazard), 1e-300)
    return np.exp(-np.minimum(start_hazard, end_hazard)) * -np.expm1(-increment) / increment


def compute_period_ends(event_times: np.ndarray, period_count: int) -> np.ndarray:
    """Return the end times of up to `period_count` periods with about equal event counts."""
    return np.unique(np.quantile(event_times, np.linspace(0, 1, period_count + 1)[1:], method="inverted_cdf"))


def compute_expected_events_by_period(
    entry: np.ndarray, time: np.ndarray, event_mask: np.ndarray, cumulative_hazard: StepFunction, end_times: np.ndarray
) -> np.ndarray:
    """Return the part of `cumulative_hazard` that each row accrues in each period: (rows, periods).

    A row with an event accrues half of the increment at its event time, which approximates Efron's tie correction.
    """
    entry_hazard = cumulative_hazard(entry) * (entry > 0)
    exit_hazard = cumulative_hazard(time)
    exit_hazard = np.where(event_mask, (exit_hazard + cumulative_hazard.evaluate_left_limit(time)) / 2, exit_hazard)
    return compute_period_overlap(entry_hazard, exit_hazard, cumulative_hazard(end_times))


def compute_period_overlap(start: np.ndarray, stop: np.ndarray | float, ends: np.ndarray) -> np.ndarray:
    """Return the length of each interval (start, stop] within each period: (rows, periods). Periods begin at 0."""
    return np.diff(np.clip(np.append([0], ends), start[:, None], np.asarray(stop)[..., None]))
