"""The entry point: search the network's strongest columns for terms, blend the two fits, and build the posterior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy.special import expit

from survpfn.data.outcome import Outcome
from survpfn.model.additive_cox.progress import ProgressCallback
from survpfn.model.additive_cox.terms.blend import fit_blend
from survpfn.model.additive_cox.terms.likelihood import ProfileLikelihood
from survpfn.model.additive_cox.terms.posterior import TermPosterior
from survpfn.model.additive_cox.terms.search import MIN_SCREENING_EVIDENCE, TermSearch, TermSearchResult
from survpfn.model.additive_cox.terms.term import HINGE_KINDS, FunctionKind, Term, get_coefficient_counts
from survpfn.model.additive_cox.time_transform import GRID_STEPS, MAX_KNOTS, MIN_EVENTS_PER_KNOT, NelsonAalenTransform
from survpfn.model.threads import run_in_parallel, split_into_tiles
from survpfn.stats.follow_up import get_min_risk_set_size

MIN_EVENTS = 20  # with fewer, no term's evidence could exceed its cost
MIN_COLUMNS, MAX_COLUMNS, EVENTS_PER_COLUMN = 12, 32, 150  # set the number of columns searched
# Tuned on SurvSet. In a small cohort the network's degrees of freedom are discounted by this fraction, since
# pretraining has chosen them well. The discount decays by a factor of e per DF_DISCOUNT_EVENTS events.
DF_DISCOUNT, DF_DISCOUNT_EVENTS = 0.5, 1000
PRIOR_SELECTION_DF = 2.0  # tuned on SurvSet: the degrees of freedom that the network spends on choosing its priors
MAX_NETWORK_WEIGHT = 0.98  # above this weight, and without corrections, the terms are dropped
# Tuned on simulations: the variance of the nonlinear effects that a small cohort suggests but cannot establish, without
# and with selected terms. It decays by a factor of e per MISSPECIFICATION_DECAY_EVENTS events.
MISSPECIFICATION_VARIANCE, MISSPECIFICATION_VARIANCE_WITH_TERMS, MISSPECIFICATION_DECAY_EVENTS = 0.61, 0.32, 105
# The probability of such effects is logistic in the best screening evidence, with this midpoint and slope per nat.
EVIDENCE_MIDPOINT, EVIDENCE_SLOPE = -1.0, 2.0
# Factors on the terms' variance, tuned on simulations. Rejected candidates cover only the alternatives that the search
# visited, and a curve, a hinge or a window only approximates the true effect.
SELECTION_INFLATION, APPROXIMATION_INFLATION = 1.15, 0.5
APPROXIMATION_DECAY_WEIGHT = 0.05  # the second decays over this network weight: the network's variance includes misfit


@dataclass(frozen=True)
class NetworkFit:
    """The network's in-sample fit to the same cohort."""

    # Maps row indices and times to the log cumulative hazard between consecutive times: (times - 1, rows).
    predict_log_increments: Callable[[np.ndarray, np.ndarray], np.ndarray]
    effect_sizes: np.ndarray  # (columns,)
    degrees_of_freedom: float


def refine_network_fit(
    x: np.ndarray, is_ordered: np.ndarray, outcome: Outcome, network_fit: NetworkFit, report_progress: ProgressCallback
) -> tuple[TermPosterior | None, float]:
    """Search for explicit terms, and blend them with the network's fit.

    Parameters
    ----------
    x : ndarray of shape (columns, rows)
    is_ordered : ndarray of bool, shape (columns,)
        False for the columns of level codes, which have no order and are not searched.
    outcome : Outcome
    network_fit : NetworkFit
    report_progress : ProgressCallback

    Returns
    -------
    posterior : TermPosterior or None
        None if the terms add nothing to the network's fit.
    misspecification_variance : float
        The variance of the log hazard due to effects that neither fit has detected.
    """
    likelihood = ProfileLikelihood(outcome)
    event_count = likelihood.event_counts.sum()
    if event_count < MIN_EVENTS:
        return None, 0.0
    column_count = min(MIN_COLUMNS + int(event_count / EVENTS_PER_COLUMN), MAX_COLUMNS)
    ranked = np.argsort(-network_fit.effect_sizes, kind="stable")
    columns = ranked[is_ordered[ranked]][:column_count]
    if not len(columns):
        return None, 0.0
    search = TermSearch(_take_submatrix(x, columns, likelihood.order), likelihood, len(x))
    best_screening_evidence, search_result = search.find_terms(report_progress)
    del search  # holds a copy of the searched columns
    posterior = _build_posterior(columns, likelihood, search_result, network_fit) if search_result else None
    if posterior:  # a term must also pass the screening, where it competes with linear effects that it later replaces
        screening_margin = max(best_screening_evidence - MIN_SCREENING_EVIDENCE, 0)
        posterior = replace(posterior, margins=np.minimum(posterior.margins, screening_margin))
    variance = MISSPECIFICATION_VARIANCE_WITH_TERMS if posterior else MISSPECIFICATION_VARIANCE
    probability = expit(EVIDENCE_SLOPE * (best_screening_evidence - EVIDENCE_MIDPOINT))
    return posterior, float(probability * variance * np.exp(-event_count / MISSPECIFICATION_DECAY_EVENTS))


def _take_submatrix(x: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `x[columns][:, rows]` without an intermediate copy."""
    result = np.empty((len(columns), len(rows)), x.dtype)
    run_in_parallel(lambda index: x[columns[index]].take(rows, 0, result[index], "clip"), range(len(columns)))
    return result


def _build_posterior(
    columns: np.ndarray, likelihood: ProfileLikelihood, search_result: TermSearchResult, network_fit: NetworkFit
) -> TermPosterior | None:
    """Blend the two fits. Return None if the network alone is as good."""
    fit = search_result.fit
    edge_times = _compute_edge_times(likelihood, fit.block_edges)
    row_count, first_rows = len(likelihood.order), likelihood.find_first_at_risk_index(fit.block_edges[:-1])
    network_log_ratios = np.zeros((len(edge_times) - 1, row_count), np.float32)

    def fill_tile(rows: slice) -> None:
        if block_count := np.count_nonzero(first_rows < rows.stop):  # these rows have all exited before later blocks
            times = edge_times[: block_count + 1]
            network_log_ratios[:block_count, rows] = network_fit.predict_log_increments(likelihood.order[rows], times)

    run_in_parallel(fill_tile, split_into_tiles(row_count))
    network_means = np.vecdot(network_log_ratios, fit.row_derivatives.information) / fit.derivatives.block_events
    for block, first_row in enumerate(first_rows):
        network_log_ratios[block, first_row:] -= network_means[block]
    df_factor = 1 - DF_DISCOUNT * np.exp(-likelihood.event_counts.sum() / DF_DISCOUNT_EVENTS)
    excess_df = df_factor * network_fit.degrees_of_freedom + PRIOR_SELECTION_DF - search_result.degrees_of_freedom
    blend = fit_blend(likelihood, search_result, network_log_ratios, excess_df)
    if blend.network_weight > MAX_NETWORK_WEIGHT and not blend.corrections.any():
        return None

    baseline, edge_hazards = _build_anonymized_baseline(likelihood, blend.profile.increments, fit.block_edges)
    is_approximate = any(
        term.window != tuple(likelihood.full_window)
        or {FunctionKind.SMOOTH, *HINGE_KINDS} & {function.kind for function in term.functions}
        for term in compress(fit.terms, search_result.is_selected)
    )
    decay = np.exp(-blend.network_weight / APPROXIMATION_DECAY_WEIGHT)
    inflation = SELECTION_INFLATION + is_approximate * APPROXIMATION_INFLATION * decay
    counts = get_coefficient_counts(fit.terms)
    term_weight = np.where(blend.corrections != 0, 1, 1 - blend.network_weight)
    return TermPosterior(
        columns=columns,
        scales=search_result.scales,
        terms=[Term(term.functions, *np.searchsorted(fit.block_edges, term.window).tolist()) for term in fit.terms],
        is_selected=search_result.is_selected,
        estimates=np.stack([fit.coefficients, np.sqrt(fit.covariance.diagonal())])[:, np.cumsum(counts) - counts],
        margins=search_result.margins.astype(float),
        coefficients=(1 - blend.network_weight) * fit.coefficients + blend.corrections,
        network_weight=blend.network_weight,
        network_means=network_means,
        edge_times=edge_times,
        baseline=baseline,
        edge_hazards=edge_hazards,
        covariance=inflation * fit.covariance * term_weight * term_weight[:, None],
        block_means=fit.derivatives.block_means,
        block_events=fit.derivatives.block_events / inflation,
    )


def _compute_edge_times(likelihood: ProfileLikelihood, edges: np.ndarray) -> np.ndarray:
    """Convert `edges` from time indices to times, each midway between the event times on either side."""
    times, time_range = likelihood.event_times, likelihood.time_range
    return np.concatenate([time_range[:1], times[:-1] / 2 + times[1:] / 2, time_range[1:]])[edges]


def _build_anonymized_baseline(
    likelihood: ProfileLikelihood, increments: np.ndarray, block_edges: np.ndarray
) -> tuple[NelsonAalenTransform, np.ndarray]:
    """Return the cumulative baseline hazard, with knots that reveal no patient's time, and its values at `block_edges`.

    It is exact at the block edges and at large ties. `increments` is (event times,).
    """
    if likelihood.is_left_truncated:
        risk_set_size = likelihood.compute_risk_set_sizes()
        max_future_size = np.maximum.accumulate(risk_set_size[::-1])[::-1]
        increments = increments * np.minimum(risk_set_size / get_min_risk_set_size(max_future_size), 1)
    hazard, cumulative_events = np.concatenate([[0], np.cumsum(increments)]), np.cumsum(likelihood.tie_counts)
    spacing = max(MIN_EVENTS_PER_KNOT, cumulative_events[-1] / MAX_KNOTS)
    quantile_edges = np.searchsorted(cumulative_events, np.arange(spacing, cumulative_events[-1], spacing)) + 1
    edges = np.union1d(block_edges, quantile_edges)
    ties = np.flatnonzero(likelihood.tie_counts >= max(MIN_EVENTS_PER_KNOT, spacing / 4))
    # Late increments are few and large, and a uniform grid preserves their position.
    grid = np.linspace(*likelihood.time_range, GRID_STEPS + 1)[1:-1]
    grid_hazard = hazard[np.searchsorted(likelihood.event_times, grid * (1 + 1e-9))]
    knots = np.concatenate([_compute_edge_times(likelihood, edges), likelihood.event_times[ties].repeat(2), grid])
    values = np.concatenate([hazard[edges], hazard[ties], hazard[ties + 1], grid_hazard])
    return NelsonAalenTransform(np.sort(knots), np.sort(values)), hazard[block_edges]
