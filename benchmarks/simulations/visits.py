"""Repeated visits with a marker that increases linearly in time. The hazard is RATE * exp(risk)."""

import numpy as np
import pandas as pd
from scipy.integrate import cumulative_trapezoid

from survpfn.benchmarks.simulations.covariates import SUBJECT_COUNT, RiskFunction, sample_covariates
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.model.designs.visits.rows import to_start_stop_rows

TIME_GRID = np.linspace(0, 6, 121)  # follow-up ends at its last point
RATE, DRIFT = 0.1, 0.3  # the marker `a` increases by DRIFT per year
LANDMARK, HORIZON_OFFSETS = 2.0, np.array([1.0, 2.0, 3.0])  # predictions are for LANDMARK + HORIZON_OFFSETS


def compute_true_hazard(initial_x: pd.DataFrame, compute_risk: RiskFunction) -> np.ndarray:
    """Return the cumulative hazard (subjects, `TIME_GRID`), given the covariates at time 0.

    With a linear risk function, the landmark Cox model is correctly specified.
    """
    hazards = [RATE * np.exp(compute_risk(initial_x.assign(a=initial_x.a + DRIFT * time))) for time in TIME_GRID]
    return cumulative_trapezoid(np.stack(hazards, 1), TIME_GRID, initial=0)


def simulate_visits(
    rng: np.random.Generator, compute_risk: RiskFunction, size: int = SUBJECT_COUNT
) -> tuple[Cohort, np.ndarray]:
    """Return a cohort with one row per visit, and the true cumulative hazard (subjects, `TIME_GRID`).

    Visits are about a year apart. The noise column `c` is redrawn at each one.
    """
    initial_x = sample_covariates(rng, size)
    initial_x["a"] -= DRIFT * LANDMARK
    hazard = compute_true_hazard(initial_x, compute_risk)
    death_time = np.array([np.interp(rng.exponential(), curve, TIME_GRID, right=np.inf) for curve in hazard])
    exit_time = np.minimum(death_time, rng.uniform(2, 8, size).clip(max=TIME_GRID[-1]))
    scheduled_times = np.cumsum(np.column_stack([np.zeros(size), rng.uniform(0.5, 1.5, (size, 12))]), 1)
    subject, visit_index = np.nonzero(scheduled_times < exit_time[:, None])
    visit_time, x = scheduled_times[subject, visit_index], initial_x.iloc[subject].reset_index(drop=True)
    x = x.assign(a=x.a + DRIFT * visit_time, c=rng.normal(size=len(x)))
    outcome = Outcome(visit_time, exit_time[subject], (death_time <= exit_time).astype(int)[subject])
    return Cohort(x, to_start_stop_rows(outcome, subject), subject), hazard
