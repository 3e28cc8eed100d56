"""Greedy selection of terms and of their prior variances, by marginal likelihood.

It works on one quadratic approximation to the log likelihood, so its cost does not depend on the row count.
"""

import numpy as np

MAX_PRIOR_VARIANCE = 50.0  # keeps the coefficient of a level without events finite
SMOOTH_VARIANCE_GRID = np.geomspace(1e-5, 1e3, 33)  # prior variances tried for a smooth term, whose features are small
MAX_MOVES = 40
MIN_MOVE_GAIN = 0.25  # nats; hysteresis, so that no term is added and dropped for ever


class TermSelection:
    """A subset of candidate terms, for the log likelihood `linear_coefficient @ b - b @ information @ b / 2`.

    Parameters
    ----------
    information : ndarray of shape (coefficients, coefficients)
    linear_coefficient : ndarray of shape (coefficients,)
    coefficient_counts : ndarray of shape (terms,)
    variances : ndarray of shape (terms,)
        Initial prior variances. A term is selected if its variance is positive.
    """

    def __init__(
        self,
        information: np.ndarray,
        linear_coefficient: np.ndarray,
        coefficient_counts: np.ndarray,
        variances: np.ndarray,
    ) -> None:
        self.information, self.linear_coefficient = information, linear_coefficient
        self.coefficient_counts, self.variances = coefficient_counts, variances.copy()
        self.offsets = np.cumsum(coefficient_counts) - coefficient_counts  # of each term's first coefficient
        by_size = {size: np.flatnonzero(coefficient_counts == size) for size in set(coefficient_counts.tolist()) - {1}}
        # For each size of smooth term, the term indices (terms,) and their coefficient indices (terms, size).
        self.smooth_batches = [(terms, self.offsets[terms, None] + np.arange(size)) for size, terms in by_size.items()]
        self._update_posterior()

    def with_variances(self, variances: np.ndarray) -> TermSelection:
        """Return a new selection on the same likelihood."""
        return TermSelection(self.information, self.linear_coefficient, self.coefficient_counts, variances)

    def optimize_variances(self, costs: np.ndarray, is_fixed: np.ndarray | None = None) -> None:
        """Add or drop one term at a time, except where `is_fixed`. `costs` (terms,) are minus the log prior odds."""
        is_fixed = np.zeros(len(costs), bool) if is_fixed is None else is_fixed
        for _ in range(MAX_MOVES):
            log_bayes_factors, best_variances = self.compute_log_bayes_factors()
            is_selected, log_odds = self.variances > 0, log_bayes_factors - costs
            gains = np.where(is_selected, -log_odds, log_odds)
            gains[is_fixed], best_variances[is_fixed] = 0, self.variances[is_fixed]
            # Collinear terms would all drop their variances at once, so each may only halve its scale.
            self.variances = np.maximum(best_variances, self.variances / 4) * is_selected
            best = gains.argmax()
            if gains[best] > MIN_MOVE_GAIN:
                self.variances[best] = 0 if is_selected[best] else best_variances[best]
            self._update_posterior()
            if gains[best] <= MIN_MOVE_GAIN:
                return

    def compute_log_posterior(self, costs: np.ndarray) -> float:
        """Return the log marginal likelihood minus the selected terms' `costs`, up to a constant."""
        variances = np.repeat(self.variances, self.coefficient_counts)
        log_determinant = np.linalg.slogdet(self.covariance / variances[variances > 0])[1]
        return float((self.linear_coefficient @ self.mean + log_determinant) / 2 - costs[self.variances > 0].sum())

    def compute_log_bayes_factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each term's maximal log Bayes factor given the other terms, and the maximising prior variance."""
        score, information = self.compute_leave_one_out_statistics()
        variances = ((score**2 - information) / information**2).clip(0, MAX_PRIOR_VARIANCE)
        log_factors = _compute_log_bayes_factor(score, information, variances)
        for terms, indices in self.smooth_batches:
            scores = self.residual_score[indices]
            explained = self.cross_information[indices] @ self.projection[indices].mT
            matrices = self.information[indices[:, :, None], indices[:, None]] - explained
            for i in np.flatnonzero(self.variances[terms]):
                precision = np.linalg.inv(self.covariance[np.ix_(*[self.selected_index[indices[i]]] * 2)])
                scores[i] = precision @ self.mean[indices[i]]
                matrices[i] = precision - np.eye(len(precision)) / self.variances[terms[i]]
            eigenvalues, eigenvectors = np.linalg.eigh(matrices)
            rotated = (scores[:, None] @ eigenvectors)[:, 0]
            on_grid = _compute_log_bayes_factor(rotated, eigenvalues.clip(0), SMOOTH_VARIANCE_GRID[:, None, None]).sum(
                2
            )
            log_factors[terms], variances[terms] = on_grid.max(0).clip(0), SMOOTH_VARIANCE_GRID[on_grid.argmax(0)]
        return log_factors, variances

    def compute_leave_one_out_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the score and information of each term's first coefficient at 0, given the other terms."""
        offsets, selected = self.offsets, np.flatnonzero(self.variances > 0)
        score = self.residual_score[offsets]
        explained = (self.cross_information[offsets] * self.projection[offsets]).sum(1)
        information = self.information.diagonal()[offsets] - explained
        precision = 1 / self.covariance.diagonal()[self.selected_index[offsets[selected]]]
        score[selected] = precision * self.mean[offsets[selected]]
        information[selected] = precision - 1 / self.variances[selected]
        return score, information.clip(1e-6)

    def _update_posterior(self) -> None:
        """Recompute the posterior `mean` of all coefficients, and the `covariance` of the selected ones."""
        variances = np.repeat(self.variances, self.coefficient_counts)
        selected = np.flatnonzero(variances)
        self.selected_index = np.cumsum(variances > 0) - 1  # from coefficient index to index in `covariance`
        self.cross_information = self.information[:, selected]
        self.covariance = np.linalg.inv(self.cross_information[selected] + np.diag(1 / variances[selected]))
        self.projection = self.cross_information @ self.covariance
        self.mean = np.zeros(len(variances))
        self.mean[selected] = self.covariance @ self.linear_coefficient[selected]
        self.residual_score = self.linear_coefficient - self.cross_information @ self.mean[selected]


def _compute_log_bayes_factor(score: np.ndarray, information: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return the log Bayes factor of a N(0, `variance`) prior against a coefficient of 0."""
    return (score**2 * variance / (1 + variance * information) - np.log1p(variance * information)) / 2
