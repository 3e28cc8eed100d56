"""The search for explicit terms. Each round proposes candidates, selects by evidence, refits and moves cut points."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit

from survpfn.model.additive_cox.progress import ProgressCallback
from survpfn.model.additive_cox.terms.candidates import BinnedColumn, CandidateGenerator, ScoredTerm
from survpfn.model.additive_cox.terms.cut_points import (
    compute_cut_point_intervals,
    optimize_candidate_cut_points,
    optimize_cut_points_and_edges,
    propose_step_alternatives,
)
from survpfn.model.additive_cox.terms.derivatives import CoefficientDerivatives
from survpfn.model.additive_cox.terms.fit import TermFit, fit_terms
from survpfn.model.additive_cox.terms.likelihood import ProfileLikelihood
from survpfn.model.additive_cox.terms.selection import MAX_PRIOR_VARIANCE, TermSelection
from survpfn.model.additive_cox.terms.term import (
    STEP_KINDS,
    ColumnFunction,
    FunctionKind,
    Term,
    TermEvaluator,
    compute_activity_mask,
    get_coefficient_counts,
)
from survpfn.model.threads import map_in_parallel
from survpfn.stats.scale import CovariateScale

MAX_ROUNDS, MAX_COEFFICIENTS = 12, 160  # keep the search linear in rows
MIN_SCREENING_EVIDENCE = 1.5  # nats; screening omits about this much of a term's Occam factor
ROUND_PROGRESS_FRACTION = 0.25  # of the remaining work, for the progress bar
MIN_ROUND_GAIN = 1.0  # nats
TOP_CANDIDATE_COUNT = 3  # candidates overall, and among pure steps, whose cut points are optimised before selection
# Linear terms alone are blended in past any of these: the event count, the variance of the log hazard ratio, or the
# chi-square of a skewed column.
MIN_LINEAR_BLEND_EVENTS, MIN_LINEAR_BLEND_VARIANCE, MIN_LINEAR_BLEND_CHI_SQUARE = 2000, 4.0, 50.0
# The search's degrees of freedom per nat of a selected term's cost, tuned on simulations and SurvSet. The first part is
# halved at BASE_DF_EVENTS events. The second decays by a factor of e per MARGIN_DECAY nats of the term's margin.
BASE_DF_PER_NAT, BASE_DF_EVENTS = 0.5, 1000
BORDERLINE_DF_PER_NAT, MARGIN_DECAY = 2.0, 6.0
MIN_INCLUSION_PROBABILITY, MAX_REJECTED_CANDIDATES = 0.02, 12  # limits on the rejected terms that intervals include


@dataclass(frozen=True)
class TermSearchResult:
    fit: TermFit
    scales: list[CovariateScale]  # per searched column
    is_selected: np.ndarray  # (terms,); the others are rejected candidates, kept for the intervals
    costs: np.ndarray  # (terms,); 0 unless selected
    margins: np.ndarray  # (terms,): log Bayes factor minus cost, at least 0; 0 unless selected

    @property
    def degrees_of_freedom(self) -> float:
        """The fit's degrees of freedom plus the search's. Selection bias is largest for a term with a small margin."""
        base_df_per_nat = BASE_DF_PER_NAT / (1 + (self.fit.derivatives.block_events.sum() / BASE_DF_EVENTS) ** 2)
        df_per_nat = base_df_per_nat + BORDERLINE_DF_PER_NAT * np.exp(-self.margins / MARGIN_DECAY)
        return self.fit.degrees_of_freedom + float(self.costs @ df_per_nat)


class TermSearch:
    """Forward-backward search on one cohort.

    Parameters
    ----------
    x : ndarray of shape (columns, rows)
        Columns by descending effect size, and rows in `likelihood.order`.
    likelihood : ProfileLikelihood
    total_column_count : int
        The number of columns from which those of `x` were chosen.
    """

    def __init__(self, x: np.ndarray, likelihood: ProfileLikelihood, total_column_count: int) -> None:
        self.likelihood, weight = likelihood, likelihood.compute_null_weights()
        self.columns = list(map_in_parallel(partial(BinnedColumn.from_values, weight=weight), list(x)))
        self.evaluator = TermEvaluator(x, [column.scale for column in self.columns])
        intercept = Term((), *likelihood.full_window.tolist())
        self.generator = CandidateGenerator(self.columns, self.evaluator, weight, intercept, total_column_count)

    def find_terms(self, report_progress: ProgressCallback) -> tuple[float, TermSearchResult | None]:
        """Run the search.

        Returns
        -------
        best_screening_evidence : float
            The score, in nats, of the best candidate against the initial linear model.
        result : TermSearchResult or None
            None if only linear terms are needed, and the network fits those equally well.
        """
        if not (linear_terms := self.generator.linear_terms):
            return -np.inf, None
        fit = self._fit_terms(linear_terms, np.full(len(linear_terms), MAX_PRIOR_VARIANCE), np.zeros(len(linear_terms)))
        keep_linear_fit = self._may_outperform_network(fit)
        screened = self.generator.screen_terms(fit)
        best_screening_evidence = screened[0][0] if screened else -np.inf
        if best_screening_evidence < MIN_SCREENING_EVIDENCE and not keep_linear_fit:
            return best_screening_evidence, None
        screened = screened if best_screening_evidence >= MIN_SCREENING_EVIDENCE else []
        earlier_candidates: list[Term] = []
        for round_index in range(MAX_ROUNDS):
            report_progress(ROUND_PROGRESS_FRACTION * (1 - ROUND_PROGRESS_FRACTION) ** round_index)
            top_candidates = self._optimize_top_candidates(screened, fit)
            pool = self._build_pool(fit, top_candidates, [term for _, term in screened], earlier_candidates)
            earlier_candidates += top_candidates
            selection = self._select_terms(fit, pool)
            selected = [term for term, variance in zip(pool, selection.variances, strict=True) if variance > 0]
            is_too_large = get_coefficient_counts(selected).sum() > MAX_COEFFICIENTS
            if set(selected) <= set(fit.terms) or round_index == MAX_ROUNDS - 1 or is_too_large:
                break
            if (improved_fit := self._try_selection(fit, pool, selection)) is None:
                selection, selected = selection.with_variances(_pad_zeros(fit.prior_variances, len(pool))), fit.terms
                break
            fit = improved_fit
            screened = self.generator.screen_terms(fit)
        if set(selected) <= set(linear_terms) and not keep_linear_fit:
            return best_screening_evidence, None
        costs = self._compute_costs(pool, fit)
        log_bayes_factors, best_variances = selection.compute_log_bayes_factors()
        log_odds = log_bayes_factors - costs
        cost_and_margin = dict(zip(pool, np.c_[costs, log_odds.clip(0)], strict=True))
        fit = self._add_rejected_candidates(fit, pool, selection, expit(log_odds), best_variances)
        is_selected = np.array([term in selected for term in fit.terms], bool)
        per_term = [cost_and_margin[term] if term in selected else (0, 0) for term in fit.terms]
        costs, margins = np.reshape(per_term, (-1, 2)).T
        return best_screening_evidence, TermSearchResult(fit, list(self.evaluator.scales), is_selected, costs, margins)

    def _build_pool(
        self, fit: TermFit, top_candidates: list[Term], screened: list[Term], earlier_candidates: list[Term]
    ) -> list[Term]:
        """Return `fit.terms`, followed by every candidate that may join or replace them."""
        neighbors = self.generator.list_neighbor_terms(screened, fit)
        neighbors += propose_step_alternatives(fit, self.evaluator, self.columns)
        candidates = map(
            self.generator.canonicalize_step, [*top_candidates, *screened, *earlier_candidates, *neighbors]
        )
        return [term for term in dict.fromkeys([*fit.terms, *candidates]) if not self.generator.is_redundant(term)]

    def _may_outperform_network(self, linear_fit: TermFit) -> bool:
        """Return whether `linear_fit` may predict better than the network.

        The network's time bins lose resolution that matters with many events or extreme hazard ratios, and its linear
        function of a skewed column is in the value, not the rank.
        """
        if self.likelihood.event_counts.sum() >= MIN_LINEAR_BLEND_EVENTS:
            return True
        coefficients = linear_fit.coefficients
        is_skewed = [self.columns[term.functions[0].column].scale.uses_normal_scores for term in linear_fit.terms]
        chi_squares = coefficients**2 / linear_fit.covariance.diagonal()
        weight = linear_fit.row_derivatives.information.sum(0)
        variance = np.cov(coefficients @ linear_fit.values, aweights=weight, ddof=0)
        return bool(
            variance > MIN_LINEAR_BLEND_VARIANCE or (chi_squares[is_skewed] > MIN_LINEAR_BLEND_CHI_SQUARE).any()
        )

    def _optimize_top_candidates(self, screened: list[ScoredTerm], fit: TermFit) -> list[Term]:
        """Return the best candidates overall and the best products of steps, with optimised cut points."""
        promising = [term for score, term in screened if score > 0]
        step_terms = [term for term in promising if all(function.kind in STEP_KINDS for function in term.functions)]
        return [
            optimize_candidate_cut_points(term, fit, self.evaluator, self.columns)
            for term in dict.fromkeys(promising[:TOP_CANDIDATE_COUNT] + step_terms[:TOP_CANDIDATE_COUNT])
        ]

    def _fit_terms(self, terms: Sequence[Term], variances: np.ndarray, *initial_coefficients: np.ndarray) -> TermFit:
        return fit_terms(self.likelihood, self.evaluator, terms, variances, initial_coefficients)

    def _refit_pool(self, fit: TermFit, pool: Sequence[Term], variances: np.ndarray, mean: np.ndarray) -> TermFit:
        """Fit the terms of `pool` with positive `variances`, starting from `mean` or from `fit.coefficients`.

        `pool` must start with `fit.terms`.
        """
        is_kept = np.repeat(variances > 0, get_coefficient_counts(pool))
        previous = _pad_zeros(fit.coefficients, len(mean))
        terms = [term for term, variance in zip(pool, variances, strict=True) if variance > 0]
        return self._fit_terms(terms, variances[variances > 0], mean[is_kept], previous[is_kept])

    def _try_selection(self, fit: TermFit, pool: list[Term], selection: TermSelection) -> TermFit | None:
        """Return the exact fit of `selection` with optimised cut points, or None if it gains under MIN_ROUND_GAIN."""
        new_fit = self._refit_pool(fit, pool, selection.variances, selection.mean)
        terms = optimize_cut_points_and_edges(new_fit, self.likelihood, self.evaluator, self.columns)
        if terms != new_fit.terms and len(set(terms)) == len(terms):
            variances, coefficients = new_fit.prior_variances, new_fit.coefficients
            del new_fit  # several times the size of the data
            new_fit = self._fit_terms(terms, variances, coefficients)
        is_better = self._compute_log_posterior(new_fit) >= self._compute_log_posterior(fit) + MIN_ROUND_GAIN
        return new_fit if is_better else None

    def _select_terms(self, fit: TermFit, pool: list[Term]) -> TermSelection:
        """Return the better of two greedy selections: one from no terms, and one from `fit.terms`.

        The restart is needed because terms selected earlier can block a better one.
        """
        derivatives, costs = fit.derivatives, self._compute_costs(pool, fit)
        if len(pool) > len(fit.terms):
            is_active = compute_activity_mask(pool, fit.block_edges)
            derivatives = CoefficientDerivatives.from_rows(
                partial(self.evaluator, pool), is_active, fit.row_derivatives
            )
        score, information = derivatives.score, derivatives.information
        linear_coefficient = score + information @ _pad_zeros(fit.coefficients, len(score))
        selections = [TermSelection(information, linear_coefficient, get_coefficient_counts(pool), np.zeros(len(pool)))]
        if fit.terms != self.generator.linear_terms:
            selections.append(selections[0].with_variances(_pad_zeros(fit.prior_variances, len(pool))))
        for selection in selections:
            selection.optimize_variances(costs)
        return max(selections, key=lambda selection: selection.compute_log_posterior(costs))

    def _compute_costs(self, terms: Sequence[Term], fit: TermFit) -> np.ndarray:
        """Return the costs of `terms`, which start with `fit.terms`. An earlier fitted term's edges count as shared."""
        costs: list[float] = []
        edges: set[int] = set()
        for index, term in enumerate(terms):
            costs.append(self.generator.compute_cost(term, edges))
            edges.update(term.window if index < len(fit.terms) else ())
        return np.array(costs)

    def _compute_log_posterior(self, fit: TermFit) -> float:
        return fit.log_evidence - float(self._compute_costs(fit.terms, fit).sum())

    def _add_rejected_candidates(
        self,
        fit: TermFit,
        pool: list[Term],
        selection: TermSelection,
        probabilities: np.ndarray,
        best_variances: np.ndarray,
    ) -> TermFit:
        """Refit with nearly selected terms and cut points under narrow priors, so that intervals allow for them.

        `probabilities` are the inclusion probabilities of the terms in `pool`, and `best_variances` their prior
        variances if included.
        """
        probabilities = probabilities * (selection.variances == 0)
        is_linear = np.array([term in self.generator.linear_terms for term in pool])
        rank = np.argsort(np.argsort(-probabilities * ~is_linear, kind="stable"))
        probabilities *= is_linear | ((probabilities > MIN_INCLUSION_PROBABILITY) & (rank < MAX_REJECTED_CANDIDATES))
        sampling_variances = np.minimum(1 / selection.compute_leave_one_out_statistics()[1], 1)
        variances = selection.variances + probabilities * (best_variances + sampling_variances)

        bands, band_variances = [], []
        intervals = compute_cut_point_intervals(fit, self.evaluator, self.columns)
        for term, coefficient in zip(pool, selection.mean[selection.offsets], strict=True):
            for index, (column, kind, cut_point, _) in enumerate(term.functions):
                low, high = intervals.get((column, cut_point), (0, 0)) if kind in STEP_KINDS else (0, 0)
                if low < high and coefficient and term.coefficient_count == 1:
                    band = ColumnFunction(column, FunctionKind.BAND, (low + high) / 2, (high - low) / 2)
                    bands.append(term.replace_function(index, band))
                    band_variances.append(
                        coefficient**2 / 4
                    )  # a row in the band is on either side with probability 1/2
        mean = _pad_zeros(selection.mean, len(selection.mean) + len(bands))
        return self._refit_pool(fit, pool + bands, np.append(variances, band_variances), mean)


def _pad_zeros(values: np.ndarray, length: int) -> np.ndarray:
    return np.append(values, np.zeros(length - len(values)))
