"""A case-cohort sample of Weibull event times, with the cumulative hazard RATE * t^SHAPE * exp(risk)."""

from dataclasses import replace

import numpy as np

from survpfn.benchmarks.simulations.covariates import RiskFunction, sample_covariates
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome

TIMES = np.array([1.0, 2.0, 4.0])
FULL_COHORT_SIZE, SUBCOHORT_FRACTION = 6000, 1 / 8
RATE, SHAPE = 0.02, 1.2  # about one subject in eight has the event


def select_case_cohort_sample(cohort: Cohort, subcohort_mask: np.ndarray) -> Cohort:
    """Return all cases with weight 1, and the subcohort's non-cases weighted by their inverse sampling fraction."""
    case_mask = cohort.outcome.event > 0
    weight = np.where(case_mask, 1, (~case_mask).sum() / (subcohort_mask & ~case_mask).sum())
    return replace(cohort, outcome=replace(cohort.outcome, weight=weight))[np.flatnonzero(case_mask | subcohort_mask)]


def simulate_case_cohort(rng: np.random.Generator, compute_risk: RiskFunction, size: int = FULL_COHORT_SIZE) -> Cohort:
    """Return the case-cohort sample of a full cohort of `size` subjects."""
    x = sample_covariates(rng, size)
    event_time = rng.exponential(np.exp(-compute_risk(x)) / RATE) ** (1 / SHAPE)
    censoring_time = rng.uniform(2, 6, size)
    outcome = Outcome(
        np.zeros(size), np.minimum(event_time, censoring_time), (event_time <= censoring_time).astype(int)
    )
    return select_case_cohort_sample(Cohort.from_data(x, outcome), rng.random(size) < SUBCOHORT_FRACTION)
