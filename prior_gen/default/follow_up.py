"""Event, entry and censoring times. Entry and censoring are independent of the event time given the columns."""

from dataclasses import dataclass

import numpy as np

from survpfn.data.tasks import GRID_SIZE
from survpfn.prior_gen.sampler import BatchSampler, approximate_normal_cdf, gather_columns, standardize_columns

GRID_TIMES = np.arange(1, GRID_SIZE + 1, dtype=np.float32) / GRID_SIZE  # the end of each step of constant hazard


@dataclass(frozen=True)
class SampledTimes:
    entry: np.ndarray  # (tasks, rows)
    true_time: np.ndarray  # (tasks, rows)
    censoring_time: np.ndarray  # (tasks, rows)
    is_recordable: np.ndarray  # (tasks, GRID_SIZE): the grid time is a multiple of the task's time resolution


def sample_follow_up(
    sampler: BatchSampler, cumulative_hazard: np.ndarray, x: np.ndarray, left_truncated: bool
) -> SampledTimes:
    """Sample times, given `cumulative_hazard` (tasks, GRID_SIZE, rows) and the observed `x` (tasks, columns, rows)."""
    row_count = x.shape[2]
    covariates = np.clip(standardize_columns(np.where(np.isnan(x), 0, x)), -3, 3)
    censoring_score = standardize_columns(sampler.normal(1, x.shape[1]) ** 3 @ covariates) * sampler.bernoulli(0.35)
    correlation = sampler.random() * censoring_score.any(2, keepdims=True)
    enrollment_quantile = approximate_normal_cdf(
        correlation * censoring_score + np.sqrt(1 - correlation**2) * sampler.normal(1, row_count)
    )
    accrual_period = sampler.bernoulli(0.8) * sampler.random()
    administrative_time = 1 - accrual_period * enrollment_quantile ** sampler.log_uniform(0.4, 2.5)
    dropout_rate = sampler.spike_and_slab(0.7, 0.05, 3) * np.exp(0.6 * sampler.random() * censoring_score)
    dropout_time = (sampler.exponential(1, row_count) / (dropout_rate + 1e-9)) ** sampler.log_uniform(0.5, 1.5)
    censoring_time, entry = np.minimum(administrative_time, dropout_time), np.zeros_like(administrative_time)
    if left_truncated:
        entry = _sample_entry_times(sampler, covariates, enrollment_quantile)
        follow_up_scale = np.where(sampler.bernoulli(0.6), sampler.log_uniform(0.05, 1), 1)
        censoring_time = np.minimum(entry + censoring_time * follow_up_scale, 1)

    # Some studies record times at a low resolution, which produces ties.
    tick_count = np.where(sampler.bernoulli(0.4), 2 ** np.floor(sampler.uniform(3, 11)), 2**20)
    true_time = _sample_event_times(sampler, cumulative_hazard)
    true_time, censoring_time = (np.ceil(time * tick_count) / tick_count for time in (true_time, censoring_time))
    entry = np.floor(entry * tick_count) / tick_count
    return SampledTimes(entry[:, 0], true_time[:, 0], censoring_time[:, 0], (GRID_TIMES * tick_count % 1 == 0)[:, 0])


def _sample_event_times(sampler: BatchSampler, cumulative_hazard: np.ndarray) -> np.ndarray:
    """Return event times (tasks, 1, rows) by inverse transform sampling; infinite if after the end of the study."""
    hazard_at_event = sampler.exponential(1, cumulative_hazard.shape[2])
    step = (cumulative_hazard < hazard_at_event).sum(1, keepdims=True, dtype=np.int8)
    lower = np.take_along_axis(cumulative_hazard, np.maximum(step - 1, 0), 1) * (step > 0)
    upper = np.take_along_axis(cumulative_hazard, np.minimum(step, GRID_SIZE - 1), 1)
    return np.where(step < GRID_SIZE, (step + (hazard_at_event - lower) / (upper - lower + 1e-20)) / GRID_SIZE, np.inf)


def _sample_entry_times(sampler: BatchSampler, covariates: np.ndarray, enrollment_quantile: np.ndarray) -> np.ndarray:
    """Return entry times (tasks, 1, rows).

    One column may determine which rows enter late (a treatment that starts mid-study) or when they enter (age).
    """
    row_count = covariates.shape[2]
    cause = gather_columns(covariates, sampler.categorical(covariates.std(2, keepdims=True), 1)) * sampler.rademacher()
    cause = standardize_columns(cause + sampler.bernoulli(0.4) * sampler.random() * sampler.normal(1, row_count))
    starts_treatment = (cause > 0) | sampler.bernoulli(sampler.bernoulli(0.5) * sampler.uniform(0, 0.85), 1, row_count)
    enters_late = np.where(
        sampler.bernoulli(0.45), starts_treatment, sampler.bernoulli(sampler.uniform(0.3, 1.5), 1, row_count)
    )
    entry_quantile = np.where(sampler.bernoulli(0.3), enrollment_quantile, sampler.random(1, row_count))
    entry_quantile = np.where(sampler.bernoulli(0.15), approximate_normal_cdf(cause), entry_quantile)
    return (enters_late * sampler.uniform(0.2, 1) * entry_quantile) ** sampler.log_uniform(0.7, 2.5)
