"""Interval-censored Weibull event times, with the cumulative hazard RATE * t^SHAPE * exp(risk)."""

import numpy as np
import pandas as pd

from survpfn.benchmarks.simulations.covariates import SUBJECT_COUNT, RiskFunction, sample_covariates

TIMES = np.array([0.5, 1.0, 2.0])
RATE, SHAPE, MAX_VISIT_TIME = 0.4, 1.5, 3.0


def simulate_interval_censoring(
    rng: np.random.Generator, compute_risk: RiskFunction, visit_count: int, size: int = SUBJECT_COUNT
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `x` and `y` (lower, upper), from uniform visit times. A `visit_count` of 1 gives current status data."""
    x = sample_covariates(rng, size)
    event_time = rng.exponential(1 / (RATE * np.exp(compute_risk(x))))[:, None] ** (1 / SHAPE)
    visit_times = rng.uniform(0, MAX_VISIT_TIME, (size, visit_count))
    event_free = visit_times < event_time
    lower, upper = np.where(event_free, visit_times, 0).max(1), np.where(event_free, np.inf, visit_times).min(1)
    return x, pd.DataFrame({"lower": lower, "upper": upper})


def compute_true_survival(x: pd.DataFrame, compute_risk: RiskFunction, times: np.ndarray) -> np.ndarray:
    """Return the true survival (rows, times)."""
    return np.exp(-RATE * np.exp(compute_risk(x))[:, None] * times**SHAPE)
