"""Newton's method for the coefficients of a given set of terms, under Gaussian priors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from survpfn.model.additive_cox.terms.derivatives import CoefficientDerivatives, RowDerivatives
from survpfn.model.additive_cox.terms.likelihood import BaselineProfile, ProfileLikelihood
from survpfn.model.additive_cox.terms.term import Term, TermEvaluator, compute_activity_mask, get_coefficient_counts

MAX_NEWTON_STEPS, MAX_STEP_HALVINGS = 15, 12
CONVERGENCE_TOLERANCE = 0.05  # on the predicted gain of a further step, in nats


@dataclass(frozen=True)
class TermFit:
    """The posterior mode for `terms`, with the likelihood's derivatives there."""

    terms: list[Term]
    prior_variances: np.ndarray  # (terms,)
    coefficients: np.ndarray
    covariance: np.ndarray  # (coefficients, coefficients)
    values: np.ndarray  # (coefficients, rows)
    block_edges: np.ndarray  # as time indices; they include every window's edges
    profile: BaselineProfile
    row_derivatives: RowDerivatives
    derivatives: CoefficientDerivatives

    @property
    def prior_precisions(self) -> np.ndarray:
        """(coefficients,)."""
        return np.repeat(1 / self.prior_variances, get_coefficient_counts(self.terms))

    @property
    def degrees_of_freedom(self) -> float:
        """The effective degrees of freedom of all coefficients."""
        return float((1 - self.covariance.diagonal() * self.prior_precisions).sum())

    @property
    def log_evidence(self) -> float:
        """The Laplace approximation to the log marginal likelihood."""
        log_determinant = np.linalg.slogdet(self.covariance * self.prior_precisions)[1]
        penalty = self.prior_precisions @ self.coefficients**2
        return float(self.profile.log_likelihoods.sum() + (log_determinant - penalty) / 2)

    def compute_segment_log_ratios(self, edges: np.ndarray) -> np.ndarray:
        """Return the log hazard ratios (segments, rows). No window may start or stop inside a segment of `edges`."""
        return compute_log_ratios(self.coefficients, compute_activity_mask(self.terms, edges), self.values)


def compute_log_ratios(coefficients: np.ndarray, is_active: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return (segments, rows), from `is_active` (coefficients, segments) and `values` (coefficients, rows)."""
    return (coefficients * is_active.T).astype(np.float32) @ values


def fit_terms(
    likelihood: ProfileLikelihood,
    evaluator: TermEvaluator,
    terms: Sequence[Term],
    prior_variances: np.ndarray,
    initial_coefficients: Sequence[np.ndarray],
) -> TermFit:
    """Find the posterior mode, starting from the best of the vectors in `initial_coefficients`."""
    edges = np.unique([*likelihood.full_window, *(edge for term in terms for edge in term.window)])
    block_edges = np.union1d(likelihood.block_edges, edges)
    values, precisions = (
        evaluator.evaluate_all_rows(terms),
        np.repeat(1 / prior_variances, get_coefficient_counts(terms)),
    )
    segment_mask, block_mask = compute_activity_mask(terms, edges), compute_activity_mask(terms, block_edges)

    def evaluate_objective(coefficients: np.ndarray) -> tuple[float, np.ndarray, BaselineProfile]:
        log_ratios = compute_log_ratios(coefficients, segment_mask, values)
        profile = likelihood.profile_baseline(lambda segment, rows: log_ratios[segment, rows], edges)
        return profile.log_likelihoods.sum() - precisions @ coefficients**2 / 2, coefficients, profile

    objective, coefficients, profile = max(map(evaluate_objective, initial_coefficients), key=lambda trial: trial[0])
    for remaining_steps in reversed(range(MAX_NEWTON_STEPS)):
        row_derivatives = None  # free the previous arrays before allocating the next
        row_derivatives = likelihood.compute_row_derivatives(profile, block_edges)
        derivatives = CoefficientDerivatives.from_rows(lambda rows: values[:, rows], block_mask, row_derivatives)
        covariance = np.linalg.inv(derivatives.information + np.diag(precisions))
        gradient = derivatives.score - precisions * coefficients
        step = covariance @ gradient
        if gradient @ step / 2 < CONVERGENCE_TOLERANCE or not remaining_steps:
            break
        trials = (evaluate_objective(coefficients + step / 2**halvings) for halvings in range(MAX_STEP_HALVINGS))
        if (accepted := next((trial for trial in trials if trial[0] > objective), None)) is None:
            break
        objective, coefficients, profile = accepted
    assert row_derivatives is not None
    return TermFit(
        list(terms),
        prior_variances,
        coefficients,
        covariance,
        values,
        block_edges,
        profile,
        row_derivatives,
        derivatives,
    )
