"""Gompertz mortality with age as the time scale, so that each row is left-truncated at its entry age."""

import numpy as np

from survpfn.benchmarks.simulations.covariates import SUBJECT_COUNT, RiskFunction, sample_covariates
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome

YEARS = np.array([5.0, 10.0])  # prediction times after entry
ENTRY_AGE_RANGE = (50, 75)
RATE_AT_60, GOMPERTZ_SLOPE = 0.02, 0.08  # the hazard is RATE_AT_60 * exp(GOMPERTZ_SLOPE * (age - 60) + risk)


def compute_baseline_hazard(age: np.ndarray) -> np.ndarray:
    """Return the cumulative baseline hazard at `age`, up to an additive constant."""
    return RATE_AT_60 / GOMPERTZ_SLOPE * np.exp(GOMPERTZ_SLOPE * (age - 60))


def simulate_age_scale_cohort(
    rng: np.random.Generator, compute_risk: RiskFunction, size: int = SUBJECT_COUNT
) -> Cohort:
    x, entry = sample_covariates(rng, size), rng.uniform(*ENTRY_AGE_RANGE, size)
    hazard_at_death = rng.exponential(np.exp(-compute_risk(x)))
    death_age = entry + np.log1p(hazard_at_death / compute_baseline_hazard(entry)) / GOMPERTZ_SLOPE
    censoring_age = entry + rng.uniform(5, 15, size)
    return Cohort.from_data(
        x, Outcome(entry, np.minimum(death_age, censoring_age), (death_age <= censoring_age).astype(int))
    )
