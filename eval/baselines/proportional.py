"""Kaplan-Meier, and ridge-penalized Cox regression with two methods of selecting the penalty."""

from typing import Self

import numpy as np

from survpfn.data.cohort.cohort import Cohort
from survpfn.eval.folds import create_cross_validation_splits, map_splits, select_on_holdout
from survpfn.stats.cox import PartialLikelihood
from survpfn.stats.curves import CumulativeHazard
from survpfn.stats.kaplan_meier import estimate_cumulative_hazard

PATH_TOLERANCE = 0.01  # in log likelihood; after a Newton step that gains this much, about its square remains
MAX_LOG_HAZARD_RATIO = 200  # keeps exp() and the risk-set sums finite and nonzero


class KaplanMeier:
    """The `HazardModel` that ignores the covariates."""

    def fit(self, x: np.ndarray, cohort: Cohort) -> Self:
        outcome = cohort.outcome
        self.hazard = estimate_cumulative_hazard(outcome.time, outcome.event, outcome.entry, outcome.weight)
        return self

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, CumulativeHazard]:
        return np.zeros(len(x)), lambda times: np.tile(self.hazard(times), (len(x), 1))


class ProportionalHazards:
    """A `HazardModel` H(t | x) = H0(t) exp(risk(x)) with Breslow's H0. Subclasses define the risk model."""

    def fit(self, x: np.ndarray, cohort: Cohort) -> Self:
        self.fit_risk_model(x, cohort)
        risk = self.predict_risk(x)
        self.max_risk = risk.max()
        relative_risk = np.maximum(risk - self.max_risk, -MAX_LOG_HAZARD_RATIO)
        self.baseline_hazard = PartialLikelihood(cohort.outcome).estimate_baseline_hazard(relative_risk)
        return self

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, CumulativeHazard]:
        risk = self.predict_risk(x)
        hazard_ratio = np.exp(np.minimum(risk - self.max_risk, MAX_LOG_HAZARD_RATIO))
        return risk, lambda times: hazard_ratio[:, None] * self.baseline_hazard(times)

    def fit_risk_model(self, x: np.ndarray, cohort: Cohort) -> None:
        """Fit the parameters of `predict_risk` to `x` (rows, features) and `cohort.outcome`."""
        raise NotImplementedError

    def predict_risk(self, x: np.ndarray) -> np.ndarray:
        """Return the log hazard ratio (rows,), up to an additive constant."""
        raise NotImplementedError


class Cox(ProportionalHazards):
    """Ridge Cox tuned on the paper's grid (B.1), whose penalties are per row, as in lifelines."""

    def fit_risk_model(self, x: np.ndarray, cohort: Cohort) -> None:
        # A ridge solution lies in the row space of `x`, which for a wide table has the lower dimension.
        row_basis = np.linalg.qr(x.T).Q if x.shape[1] > len(x) else np.eye(x.shape[1])
        x = x @ row_basis
        self.coefficients = row_basis @ PartialLikelihood(cohort.outcome).fit_coefficients(
            x, self.select_penalty(x, cohort)
        )

    def select_penalty(self, x: np.ndarray, cohort: Cohort) -> float:
        """Return `penalty` in the objective log partial likelihood - penalty / 2 * |coefficients|^2."""

        def fit_predict_risk(row_penalty: float, train: np.ndarray, test: np.ndarray) -> np.ndarray:
            return x[test] @ PartialLikelihood(cohort.outcome[train]).fit_coefficients(
                x[train], row_penalty * len(train)
            )

        return select_on_holdout([1e-6, 1e-3, 1e-1], cohort, fit_predict_risk) * len(x)

    def predict_risk(self, x: np.ndarray) -> np.ndarray:
        return x @ self.coefficients


class RidgeCox(Cox):
    """Ridge Cox with the penalty that maximizes the 5-fold cross-validated partial likelihood."""

    def select_penalty(self, x: np.ndarray, cohort: Cohort) -> float:
        penalties, full_likelihood = np.geomspace(1e5, 0.1, 13), PartialLikelihood(cohort.outcome)

        def score_penalties(train: np.ndarray, _test: np.ndarray) -> np.ndarray:
            """Return the log likelihood of all rows minus that of `train`, for each penalty, with warm starts."""
            train_likelihood, coefficients = PartialLikelihood(cohort.outcome[train]), None
            scores = np.empty(len(penalties))
            for index, penalty in enumerate(penalties):
                coefficients = train_likelihood.fit_coefficients(x[train], penalty, coefficients, PATH_TOLERANCE)
                scores[index] = full_likelihood(x @ coefficients) - train_likelihood(x[train] @ coefficients)
            return scores

        return float(
            penalties[np.nanargmax(sum(map_splits(score_penalties, create_cross_validation_splits(cohort, seed=0))))]
        )
