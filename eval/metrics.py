"""Scores of predicted event probabilities under censoring, left truncation, competing risks and case weights.

All assume that entry and censoring are independent of the event within each stratum of the censoring weights.
`bootstrap_weights` (rows, resamples) is the number of times that each row is drawn in each bootstrap resample. The
default is a single resample that draws each row once.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from survpfn.data.outcome import Outcome
from survpfn.stats.censoring import CensoringWeights, divide_or_default
from survpfn.stats.concordance import RISK_TIE_TOLERANCE, compute_concordance
from survpfn.stats.cox import PartialLikelihood
from survpfn.stats.follow_up import get_case_weights
from survpfn.stats.splines import build_calibration_basis, compute_cloglog


@dataclass(frozen=True)
class IPCWScorer:
    """Scores predictions of `cause` against `outcome`, with inverse probability of censoring weights (IPCW)."""

    outcome: Outcome
    weights: CensoringWeights
    cause: int = 1

    @classmethod
    def from_train_censoring(cls, train: Outcome, test: Outcome, cause: int = 1) -> Self:
        """Weight `test` by the censoring curve of `train`, evaluated at each event time, as scikit-survival does."""
        return cls(test, CensoringWeights.from_training_set(train, test), cause)

    @classmethod
    def from_test_censoring(cls, outcome: Outcome, cause: int = 1, stratum: np.ndarray | None = None) -> Self:
        """Estimate the weights from `outcome`, in which every time must exceed the predictions' conditioning time."""
        return cls(outcome, CensoringWeights.estimate(outcome, stratum), cause)

    @classmethod
    def from_equal_weights(cls, outcome: Outcome) -> Self:
        """Set every censoring weight to 1, so that `compute_concordance` returns Harrell's C."""
        return cls(outcome, CensoringWeights.create_uniform(len(outcome)))

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the scorer of `rows`, without estimating the weights again."""
        return replace(self, outcome=self.outcome[rows], weights=self.weights[rows])

    def compute_status_weights(self, time: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's censoring weight as a case and as a control at `time`: two arrays (rows,).

        Both are 0 where the status is unknown. A row with an earlier competing event is a control.
        """
        outcome, exit_weight = self.outcome, self.weights.exit_weights
        event_mask = (outcome.time <= time) & (outcome.event > 0)
        case_mask = event_mask & (outcome.event == self.cause)
        at_risk_mask = (outcome.entry <= time) & (outcome.time > time)
        control_weight = (
            at_risk_mask * self.weights.compute_weights_after(time) + (event_mask & ~case_mask) * exit_weight
        )
        return case_mask * exit_weight, control_weight

    def compute_weighted_mean(self, values: np.ndarray, bootstrap_weights: np.ndarray | None = None) -> np.ndarray:
        """Return the case-weighted mean (..., resamples) of `values` (..., rows)."""
        weight, bootstrap_weights = get_case_weights(self.outcome), self._resolve_bootstrap_weights(bootstrap_weights)
        return divide_or_default(values * weight @ bootstrap_weights, weight @ bootstrap_weights)

    def compute_brier_score(
        self, incidence: np.ndarray, times: np.ndarray, bootstrap_weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the Brier score (times, resamples) of `incidence` (rows, times), as in Graf et al. 1999."""
        weights = np.array([self.compute_status_weights(time) for time in times])
        return self.compute_weighted_mean(
            weights[:, 0] * (1 - incidence.T) ** 2 + weights[:, 1] * incidence.T**2, bootstrap_weights
        )

    def compute_integrated_brier_score(
        self, incidence: np.ndarray, times: np.ndarray, bootstrap_weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the trapezoidal mean (resamples,) of the Brier score over `times`."""
        return np.trapezoid(self.compute_brier_score(incidence, times, bootstrap_weights), times, axis=0) / (
            times[-1] - times[0]
        )

    def compute_concordance(
        self,
        risk: np.ndarray,
        horizon: float,
        bootstrap_weights: np.ndarray | None = None,
        max_cases: int | None = None,
    ) -> np.ndarray:
        """Compute Uno's C (Uno et al. 2011). A row with a competing event is a control (Wolbers et al. 2014).

        Parameters
        ----------
        risk : ndarray of shape (rows,) or (models, rows)
            Higher values predict earlier events.
        horizon : float
            Only events before this time are cases.
        bootstrap_weights : ndarray of shape (rows, resamples), optional
        max_cases : int, optional
            Subsample the cases at a fixed stride to at most this many.

        Returns
        -------
        ndarray of shape (resamples,) or (models, resamples)
            NaN where no pair is comparable.
        """
        outcome, exit_weight = self.outcome, self.weights.exit_weights
        cases = np.flatnonzero((outcome.event == self.cause) & (outcome.time < horizon) & (exit_weight > 0))
        cases = cases[:: -(-len(cases) // max_cases) or 1] if max_cases else cases
        bootstrap_weights = self._resolve_bootstrap_weights(bootstrap_weights)
        get_row_weights = self.weights.compute_weights_before if self.weights.is_stratified else None
        return compute_concordance(outcome, risk, cases, exit_weight, bootstrap_weights, get_row_weights)

    def compute_auc(
        self, incidence: np.ndarray, time: float, bootstrap_weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the cumulative/dynamic area under the ROC curve (resamples,) of `incidence` (rows,) at `time`."""
        draws = self._resolve_bootstrap_weights(bootstrap_weights)
        case_weight, control_weight = np.array(self.compute_status_weights(time)) * get_case_weights(self.outcome)
        cases, controls = np.flatnonzero(case_weight), np.flatnonzero(control_weight)
        controls = controls[np.argsort(incidence[controls])]
        cumulative_weight = np.zeros((len(controls) + 1, draws.shape[1]))
        np.cumsum(control_weight[controls, None] * draws[controls], 0, out=cumulative_weight[1:])
        control_risk, case_risk = incidence[controls], incidence[cases]
        weight_below = cumulative_weight[np.searchsorted(control_risk, case_risk - RISK_TIE_TOLERANCE)]
        weight_below_or_tied = cumulative_weight[np.searchsorted(control_risk, case_risk + RISK_TIE_TOLERANCE, "right")]
        concordant_weight = case_weight[cases] @ (draws[cases] * (weight_below + weight_below_or_tied)) / 2
        return divide_or_default(concordant_weight, case_weight @ draws * cumulative_weight[-1])

    def compute_net_benefit(self, incidence: np.ndarray, time: float, thresholds: np.ndarray) -> np.ndarray:
        """Return TP - FP * p / (1 - p) per row (thresholds,), treating rows with `incidence` >= each threshold p."""
        case_weight, control_weight = self.compute_status_weights(time)
        benefit = case_weight - (thresholds / (1 - thresholds))[:, None] * control_weight
        return self.compute_weighted_mean((incidence >= thresholds[:, None]) * benefit)[:, 0]

    def compute_cox_spline_ici(self, incidence: np.ndarray, time: float) -> float:
        """Return the mean of |observed - `incidence`| at `time`, with observed risks from a Cox spline smoother.

        This is the integrated calibration index of Austin et al. 2020, stored in the benchmark's column `ici`. It
        assumes proportional hazards over the whole follow-up and uses no censoring weights, unlike the report's ICI
        in `survpfn.stats.calibration`.
        """
        return float(np.abs(self._smooth_incidence(incidence, time) - np.clip(incidence, 1e-6, 1 - 1e-6)).mean())

    def _smooth_incidence(self, incidence: np.ndarray, time: float) -> np.ndarray:
        """Return the incidence (rows,) at `time` from cause-specific Cox models on a spline of cloglog(`incidence`)."""
        basis = build_calibration_basis(compute_cloglog(incidence))
        causes = sorted({self.cause, *self.outcome.causes})
        grid = np.unique(np.append(0, self.outcome.time[(self.outcome.time <= time) & (self.outcome.event > 0)]))
        grid = grid[np.linspace(0, len(grid) - 1, 2 if len(causes) == 1 else 100).astype(int)]
        hazard_increments = []
        for cause in causes:
            likelihood = PartialLikelihood(self.outcome.select_cause(cause))
            risk = basis @ likelihood.fit_coefficients(basis, ridge=0.01)
            risk = np.maximum(risk - risk.max(), -200)
            hazard_increments.append(
                np.exp(risk)[:, None] * np.diff(likelihood.estimate_baseline_hazard(risk)(grid), prepend=0)
            )
        total_increment = np.sum(hazard_increments, 0)
        event_probability = -np.diff(np.exp(-np.cumsum(total_increment, 1)), prepend=1)
        return (
            event_probability * divide_or_default(hazard_increments[causes.index(self.cause)], total_increment, 0)
        ).sum(1)

    def _resolve_bootstrap_weights(self, bootstrap_weights: np.ndarray | None) -> np.ndarray:
        return np.ones((len(self.outcome), 1)) if bootstrap_weights is None else bootstrap_weights
