"""Recurrent events with a gamma frailty, and death as the terminal event."""

import numpy as np
import pandas as pd
from scipy.special import gamma, gammainc

from survpfn.benchmarks.simulations.covariates import SUBJECT_COUNT, RiskFunction, sample_covariates

TIMES = np.array([0.5, 1.0, 2.0])
RATE, SHAPE = 0.8, 1.3  # a survivor's mean count is RATE * t^SHAPE * exp(risk)
DISPERSION = 0.8  # the variance of the frailty


def compute_death_rate(x: pd.DataFrame) -> np.ndarray:
    return 0.2 * np.exp(0.5 * x.b.to_numpy())


def simulate_recurrent_events(
    rng: np.random.Generator, compute_risk: RiskFunction, size: int = SUBJECT_COUNT
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `x` and `y`, with one row per recurrence (event 1) and one per end of follow-up (0, or 2 for death)."""
    x = sample_covariates(rng, size)
    death_time, censoring_time = rng.exponential(1 / compute_death_rate(x)), rng.uniform(0.5, 3, size)
    exit_time, frailty = np.minimum(death_time, censoring_time), rng.gamma(1 / DISPERSION, DISPERSION, size)
    subject = np.repeat(np.arange(size), rng.poisson(frailty * RATE * exit_time**SHAPE * np.exp(compute_risk(x))))
    event_time = exit_time[subject] * rng.random(len(subject)) ** (1 / SHAPE)
    recurrences = pd.DataFrame({"subject": subject, "time": event_time, "event": 1})
    exits = pd.DataFrame({"subject": np.arange(size), "time": exit_time, "event": 2 * (death_time < censoring_time)})
    y = pd.concat([recurrences, exits]).sort_values(["subject", "time"], ignore_index=True)
    return x.iloc[y.subject].reset_index(drop=True), y


def compute_true_mean_count(x: pd.DataFrame, compute_risk: RiskFunction, times: np.ndarray) -> np.ndarray:
    """Return the marginal mean count (rows, times): the integral of the event rate times the survival."""
    hazard, hazard_ratio = compute_death_rate(x)[:, None], np.exp(compute_risk(x))[:, None]
    return RATE * hazard_ratio * gamma(SHAPE + 1) * gammainc(SHAPE, hazard * times) / hazard**SHAPE
