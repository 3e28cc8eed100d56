"""Cox regression with a ridge penalty, Breslow's ties, left truncation and case weights."""

import numpy as np
from scipy import sparse

from survpfn.stats.follow_up import OutcomeArrays, get_case_weights
from survpfn.stats.kaplan_meier import StepFunction

MAX_NEWTON_STEPS, MAX_STEP_HALVINGS = 60, 30
MIN_LOG_HAZARD_RATIO = -200  # relative to the largest, so that exp() does not underflow


class PartialLikelihood:
    """The partial likelihood of an outcome, for events of any cause. `risk` (rows,) is the log hazard ratio."""

    def __init__(self, outcome: OutcomeArrays) -> None:
        self.event_mask = outcome.event > 0
        self.weight = get_case_weights(outcome)
        self.event_times, time_index = np.unique(outcome.time[self.event_mask], return_inverse=True)
        self.event_counts = np.bincount(time_index, self.weight[self.event_mask])
        # Row i belongs to the risk sets with indices in [start_index[i], stop_index[i]).
        self.start_index = np.searchsorted(self.event_times, outcome.entry, "right") * (outcome.entry > 0)
        self.stop_index = np.searchsorted(self.event_times, outcome.time, "right")
        row_indices = np.arange(len(outcome.time))
        signed_weights = np.append(self.weight, -self.weight)
        coordinates = np.append(self.stop_index, self.start_index), np.append(row_indices, row_indices)
        shape = len(self.event_times) + 1, len(row_indices)
        self._risk_set_differences = sparse.csr_array((signed_weights, coordinates), shape)[:0:-1]

    def __call__(self, risk: np.ndarray) -> float:
        """Return the log partial likelihood."""
        risk = risk - risk.max()
        denominators = self._compute_denominators(np.exp(risk))
        return float(self.weight[self.event_mask] @ risk[self.event_mask] - self.event_counts @ np.log(denominators))

    def estimate_baseline_hazard(self, risk: np.ndarray) -> StepFunction:
        """Return Breslow's estimate of the cumulative hazard at a `risk` of zero."""
        increments = self.event_counts / self._compute_denominators(np.exp(risk))
        return StepFunction(self.event_times, np.append([0], np.cumsum(increments)))

    def compute_expected_events(self, risk: np.ndarray) -> np.ndarray:
        """Return each row's expected number of events: (rows,)."""
        baseline_hazard = self.estimate_baseline_hazard(risk).values
        return np.exp(risk) * (baseline_hazard[self.stop_index] - baseline_hazard[self.start_index])

    def compute_derivatives(self, x: np.ndarray, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the score (columns,) and the observed information (columns, columns) for `x` (rows, columns)."""
        risk = x @ coefficients
        risk = np.maximum(risk - risk.max(), MIN_LOG_HAZARD_RATIO)
        expected_events, hazard_ratio = self.weight * self.compute_expected_events(risk), np.exp(risk)
        mean_factors = np.sqrt(self.event_counts) / self._compute_denominators(hazard_ratio)
        scaled_means = self._sum_over_risk_sets(x * hazard_ratio[:, None]) * mean_factors[:, None]
        scaled_x = x * np.sqrt(np.maximum(expected_events, 0))[:, None]
        score = x.T @ (self.weight * self.event_mask - expected_events)
        return score, scaled_x.T @ scaled_x - scaled_means.T @ scaled_means

    def fit_coefficients(
        self, x: np.ndarray, ridge: float, initial_coefficients: np.ndarray | None = None, tolerance: float = 1e-7
    ) -> np.ndarray:
        """Return the coefficients that maximise log likelihood - `ridge` / 2 * |coefficients|**2.

        Newton's method with step halving stops after the first step that gains at most `tolerance`.
        """
        coefficients = np.zeros(x.shape[1]) if initial_coefficients is None else initial_coefficients
        objective = self(x @ coefficients) - ridge / 2 * coefficients @ coefficients
        for _ in range(MAX_NEWTON_STEPS):
            score, information = self.compute_derivatives(x, coefficients)
            information[np.diag_indices_from(information)] += ridge
            step = np.linalg.solve(information, score - ridge * coefficients)
            for step_size in 0.5 ** np.arange(MAX_STEP_HALVINGS):
                candidate = coefficients + step_size * step
                gain = self(x @ candidate) - ridge / 2 * candidate @ candidate - objective
                if gain >= 0:
                    coefficients, objective = candidate, objective + gain
                    break
            if not gain > tolerance:
                break
        return coefficients

    def _sum_over_risk_sets(self, values: np.ndarray) -> np.ndarray:
        """Return the weighted sum of `values` per risk set. The reverse cumulative sum keeps small late sets exact."""
        return np.cumsum(self._risk_set_differences @ values, axis=0)[::-1]

    def _compute_denominators(self, hazard_ratio: np.ndarray) -> np.ndarray:
        return np.maximum(self._sum_over_risk_sets(hazard_ratio), 1e-300)
