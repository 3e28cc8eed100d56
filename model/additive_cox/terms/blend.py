"""Blending the network's fit and the terms' fit into one log hazard ratio:

    weight * network + (1 - weight) * terms + corrections to single terms

The weight maximises the log likelihood minus each fit's degrees of freedom, which estimates the out-of-sample log
likelihood (Mallows' criterion). Corrections let a term keep its full effect where the network is otherwise better.
"""

from dataclasses import dataclass

import numpy as np

from survpfn.model.additive_cox.terms.derivatives import CoefficientDerivatives, RowDerivatives
from survpfn.model.additive_cox.terms.fit import TermFit, compute_log_ratios
from survpfn.model.additive_cox.terms.likelihood import BaselineProfile, ProfileLikelihood
from survpfn.model.additive_cox.terms.search import TermSearchResult
from survpfn.model.additive_cox.terms.selection import TermSelection
from survpfn.model.additive_cox.terms.term import compute_activity_mask, get_coefficient_counts

WEIGHT_PRIOR_MEAN, WEIGHT_PRIOR_VARIANCE = 0.8, 0.1  # decisive where the two fits hardly differ; tuned on SurvSet
CORRECTION_COST = 12.0  # nats; on SurvSet, cheaper corrections fit noise
# The network cannot resolve a window with under this fraction of the events. Such a term always gets a correction if
# its selection margin exceeds this many nats.
SHORT_WINDOW_FRACTION, MIN_SHORT_WINDOW_MARGIN = 0.25, 3.0
MAX_NEWTON_STEPS, MAX_STEP_HALVINGS = 6, 8
CONVERGENCE_TOLERANCE = 0.2  # nats


@dataclass(frozen=True)
class BlendFit:
    network_weight: float  # in [0, 1]
    corrections: np.ndarray  # (coefficients,)
    profile: BaselineProfile


def fit_blend(
    likelihood: ProfileLikelihood,
    search_result: TermSearchResult,
    network_log_ratios: np.ndarray,
    excess_degrees_of_freedom: float,
) -> BlendFit:
    """Fit the network's weight and the corrections.

    Parameters
    ----------
    likelihood : ProfileLikelihood
    search_result : TermSearchResult
    network_log_ratios : ndarray of shape (blocks, rows)
        Overwritten.
    excess_degrees_of_freedom : float
        The network's degrees of freedom minus those of the terms.
    """
    fit, event_counts = search_result.fit, likelihood.event_counts
    blend_likelihood = _BlendLikelihood(likelihood, fit, network_log_ratios)
    # The parameter vector is the network's weight, followed by the corrections.
    coefficient_counts = np.concatenate([[1], get_coefficient_counts(fit.terms)])
    costs = np.concatenate([[0], np.where(search_result.is_selected, CORRECTION_COST, np.inf)])
    weight_slope = WEIGHT_PRIOR_MEAN / WEIGHT_PRIOR_VARIANCE - excess_degrees_of_freedom
    max_short_events = SHORT_WINDOW_FRACTION * event_counts.sum()
    is_short = np.array([event_counts[term.start : term.stop].sum() < max_short_events for term in fit.terms], bool)
    is_always_corrected = is_short & (search_result.margins > MIN_SHORT_WINDOW_MARGIN)
    variances = np.concatenate([[WEIGHT_PRIOR_VARIANCE], is_always_corrected * fit.prior_variances])
    is_fixed = variances > 0

    def compute_objective(parameters: np.ndarray, profile: BaselineProfile) -> float:
        prior_variance = np.repeat(variances, coefficient_counts)
        penalty = (parameters[prior_variance > 0] ** 2 / prior_variance[prior_variance > 0]).sum() / 2
        return profile.log_likelihoods.sum() + weight_slope * parameters[0] - penalty

    # The quadratic approximation at weight 0 can be poor near weight 1, so start at the prior mean if that is better.
    terms_only, prior_mean = (np.concatenate([[w], np.zeros(len(fit.coefficients))]) for w in (0, WEIGHT_PRIOR_MEAN))
    starts = [(terms_only, fit.profile), (prior_mean, blend_likelihood.profile_baseline(prior_mean))]
    parameters, profile = max(starts, key=lambda start: compute_objective(*start))
    del starts  # a profile is as large as the data
    for _ in range(MAX_NEWTON_STEPS):
        score, information = blend_likelihood.compute_derivatives(profile)
        linear_coefficient = score + information @ parameters
        linear_coefficient[0] += weight_slope
        selection = TermSelection(information, linear_coefficient, coefficient_counts, variances)
        selection.optimize_variances(costs, is_fixed)
        variances, target = selection.variances, selection.mean
        # If the weight is outside [0, 1], condition the corrections on the weight being at the bound.
        slopes = selection.covariance[0] / selection.covariance[0, 0]
        target[variances.repeat(coefficient_counts) > 0] += slopes * (target[0].clip(0, 1) - target[0])
        objective, gain = compute_objective(parameters, profile), 0.0
        for halvings in range(MAX_STEP_HALVINGS if np.abs(target - parameters).max() > 1e-9 else 0):
            trial = parameters + (target - parameters) / 2**halvings
            trial_profile = blend_likelihood.profile_baseline(trial)
            if (gain := compute_objective(trial, trial_profile) - objective) > -CONVERGENCE_TOLERANCE:
                parameters, profile = trial, trial_profile
                break
        if gain < CONVERGENCE_TOLERANCE:
            break
    return BlendFit(float(parameters[0].clip(0, 1)), parameters[1:], profile)


class _BlendLikelihood:
    """The likelihood as a function of the network's weight, followed by the corrections."""

    def __init__(self, likelihood: ProfileLikelihood, fit: TermFit, network_log_ratios: np.ndarray) -> None:
        self.likelihood, self.fit = likelihood, fit
        self.is_active = compute_activity_mask(fit.terms, fit.profile.edges)
        self.block_segment = np.searchsorted(fit.profile.edges, fit.block_edges[:-1], "right") - 1
        self.difference = network_log_ratios  # becomes network minus terms, in place: (blocks, rows)
        term_log_ratios = fit.compute_segment_log_ratios(fit.profile.edges)
        first_rows = likelihood.find_first_at_risk_index(fit.block_edges[:-1])
        for difference, segment, first_row in zip(self.difference, self.block_segment, first_rows, strict=True):
            difference[first_row:] -= term_log_ratios[segment, first_row:]

    def profile_baseline(self, parameters: np.ndarray) -> BaselineProfile:
        term_log_ratios = compute_log_ratios(self.fit.coefficients + parameters[1:], self.is_active, self.fit.values)
        weight = np.float32(parameters[0])
        return self.likelihood.profile_baseline(
            lambda block, rows: (
                term_log_ratios[self.block_segment[block], rows] + weight * self.difference[block, rows]
            ),
            self.fit.block_edges,
        )

    def compute_derivatives(self, profile: BaselineProfile) -> tuple[np.ndarray, np.ndarray]:
        """Return the score (parameters,) and the information (parameters, parameters) at `profile`."""
        fit = self.fit
        if profile is fit.profile:
            return self._prepend_weight_derivatives(fit.derivatives, fit.row_derivatives)
        row_derivatives = self.likelihood.compute_row_derivatives(profile, fit.block_edges)
        block_mask = self.is_active[:, self.block_segment]
        derivatives = CoefficientDerivatives.from_rows(lambda rows: fit.values[:, rows], block_mask, row_derivatives)
        return self._prepend_weight_derivatives(derivatives, row_derivatives)

    def _prepend_weight_derivatives(
        self, derivatives: CoefficientDerivatives, row_derivatives: RowDerivatives
    ) -> tuple[np.ndarray, np.ndarray]:
        """Extend the terms' `derivatives` with those for the weight, whose covariate is `difference`."""
        segment_mask = (self.block_segment == np.arange(self.is_active.shape[1])[:, None]).astype(np.float32)
        means = (np.vecdot(row_derivatives.information, self.difference) / derivatives.block_events).astype(np.float32)

        def compute_tile_sums(rows: slice) -> tuple[np.ndarray, ...]:
            weights = row_derivatives.get_tile_information(rows)
            centered = self.difference[: len(weights), rows] - means[: len(weights), None]
            weighted = weights * centered
            at_exit = np.take_along_axis(centered, row_derivatives.exit_block[None, rows], 0)[0]
            segment_sums = segment_mask[:, : len(weights)] @ weighted
            score = row_derivatives.observed[rows] @ at_exit - segment_sums.sum()
            return score, np.vdot(weighted, centered), self.fit.values[:, rows] @ segment_sums.T

        score, weight_information, cross_information = row_derivatives.sum_over_tiles(compute_tile_sums)
        information = np.pad(derivatives.information, (1, 0))
        information[0] = information[:, 0] = np.append(weight_information, (cross_information * self.is_active).sum(1))
        return np.append(score, derivatives.score), information
