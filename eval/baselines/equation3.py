"""The bias that the paper's native loss (Equation 3) gives a correctly specified model, without any network."""

from typing import Self

import numpy as np

from survpfn.data.cohort.cohort import Cohort
from survpfn.data.tasks import MIN_CENSORING_SURVIVAL
from survpfn.eval.baselines.proportional import Cox
from survpfn.stats.curves import TINY, CumulativeHazard
from survpfn.stats.kaplan_meier import estimate_censoring_curve


def compute_equation3_optimum(survival: np.ndarray, censoring_survival: np.ndarray) -> np.ndarray:
    """Return the survival curves (rows, times) that minimize the expected loss.

    `survival` (rows, times) is the true survival, and `censoring_survival` (times,) is G. A weighted likelihood is
    maximized by the weighted Kaplan-Meier curve. The weights 1 / G compensate for the censored events, but the
    censored rows also stay in the risk sets, so the denominator of each hazard is too large.
    """
    left_limit = np.append(1, censoring_survival[:-1])  # G(t-): at a tie, events precede censoring
    observed_probability = np.append(left_limit, censoring_survival[-1])
    weighted_fraction = observed_probability / np.maximum(observed_probability, MIN_CENSORING_SURVIVAL)
    event_mass = -np.diff(survival, prepend=1) * weighted_fraction[:-1]
    exit_mass = event_mass + survival * (left_limit - censoring_survival)
    at_risk_mass = np.cumsum(exit_mass[:, ::-1], 1)[:, ::-1] + survival[:, -1:] * weighted_fraction[-1]
    return np.cumprod(1 - event_mass / np.maximum(at_risk_mass, TINY), 1)


class CoxUnderEquation3:
    """A `HazardModel` that predicts the optimum of Equation 3, taking the curves of `Cox` as the true ones."""

    def fit(self, x: np.ndarray, cohort: Cohort) -> Self:
        outcome = cohort.outcome
        self.cox = Cox().fit(x, cohort)
        self.censoring_survival = estimate_censoring_curve(outcome.time, outcome.event, outcome.entry)
        return self

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, CumulativeHazard]:
        (risk, hazard), knots = self.cox.predict(x), self.censoring_survival.times
        survival = compute_equation3_optimum(np.exp(-hazard(knots)), self.censoring_survival(knots))
        biased_hazard = np.pad(-np.log(np.maximum(survival, TINY)), ((0, 0), (1, 0)))
        return risk, lambda times: biased_hazard[:, np.searchsorted(knots, times, "right")]
