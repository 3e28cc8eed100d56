"""Local optimisation of cut points and window edges, from the search grid to the maximum of the likelihood."""

from collections.abc import Sequence
from itertools import combinations, pairwise, product

import numpy as np

from survpfn.model.additive_cox.terms.candidates import BinnedColumn
from survpfn.model.additive_cox.terms.fit import TermFit, compute_log_ratios
from survpfn.model.additive_cox.terms.likelihood import MAX_LOG_RATIO, ProfileLikelihood
from survpfn.model.additive_cox.terms.term import (
    CURVE_BASIS_SIZE,
    STEP_KINDS,
    ColumnFunction,
    FunctionKind,
    Term,
    TermEvaluator,
    compute_activity_mask,
    get_coefficient_counts,
)

type Split = tuple[int, float]  # a column index and a cut point

MIN_GAIN = 0.5  # nats that moving a cut point or an edge must gain
MAX_EDGE_SHIFT = 2  # blocks per round
MAX_RULE_SPLITS = 4
LIKELIHOOD_INTERVAL_DROP = 2.0  # nats below the maximum


def optimize_cut_points_and_edges(
    fit: TermFit, likelihood: ProfileLikelihood, evaluator: TermEvaluator, columns: Sequence[BinnedColumn]
) -> list[Term]:
    """Return `fit.terms` with optimised cut points and window edges. Terms that share one move together."""
    new_cut_points = {}
    for split in _list_splits(fit.terms, columns):
        cut_points, gains = _compute_cut_point_gains(fit, evaluator, columns, split)
        if gains.max(initial=0) > MIN_GAIN:
            new_cut_points[split] = float(cut_points[gains.argmax()])
    inner_edges = enumerate(fit.profile.edges[1:-1], 1)
    new_edges = {int(edge): _optimize_edge(fit, likelihood, index) for index, edge in inner_edges}
    terms = [_replace_cut_points(term, new_cut_points) for term in fit.terms]
    return [Term(functions, new_edges.get(start, start), new_edges.get(stop, stop)) for functions, start, stop in terms]


def optimize_candidate_cut_points(
    term: Term, fit: TermFit, evaluator: TermEvaluator, columns: Sequence[BinnedColumn]
) -> Term:
    """Return the candidate `term` with each cut point at the maximum of its score statistic.

    With its cut point on the grid, a true step could lose to a smooth candidate.
    """
    if not _list_splits([term], columns):
        return term
    score, weight = fit.row_derivatives.sum_over_windows(compute_activity_mask([term], fit.block_edges)[0])
    weight += np.maximum(score, -weight) / 2  # the mean of expected and observed events, as strong effects need
    for index, step in enumerate(term.functions):
        if step.kind in STEP_KINDS and (column := columns[step.column]).is_continuous:
            parent, x = evaluator([term.drop_function(index)])[0], evaluator.x[step.column]
            is_above = step.kind == FunctionKind.STEP_ABOVE
            rows = _filter_informative_rows(column.get_rows_near(step.cut_point), parent * weight)
            rows = rows[:: -1 if is_above else 1]
            if len(rows) < 2:
                continue
            is_beyond = x > x[rows[0]] if is_above else x < x[rows[0]]
            scores, sums, squares = (
                values @ is_beyond + np.cumsum(values[rows], dtype=float)[:-1]
                for values in (score * parent, weight * parent, weight * parent**2)
            )
            midpoints, is_valid = _compute_midpoints(x[rows])
            if (chi_square := is_valid * scores**2 / (np.abs(squares - sums**2 / weight.sum()) + 1)).any():
                functions = list(term.functions)
                functions[index] = step._replace(cut_point=float(midpoints[chi_square.argmax()]))
                term = term._replace(functions=tuple(functions))  # left unsorted, so that `index` stays valid
    return term.with_functions(*term.functions)


def propose_step_alternatives(fit: TermFit, evaluator: TermEvaluator, columns: Sequence[BinnedColumn]) -> list[Term]:
    """Return step candidates that compete with the fitted smooth curves, which can mask a true step.

    A curve that approximates a step leaves residuals whose cumulative sum peaks at the step. The candidates are those
    steps, and the pairwise products among them and the fitted steps.
    """
    alternatives = []
    for term in (term for term in fit.terms if term.coefficient_count == CURVE_BASIS_SIZE):
        index = [function.kind for function in term.functions].index(FunctionKind.SMOOTH)
        column = term.functions[index].column
        score = fit.row_derivatives.sum_over_windows(compute_activity_mask([term], fit.block_edges)[0])[0]
        score *= evaluator([term.drop_function(index)])[0]
        rows = _filter_informative_rows(columns[column].order, score)
        midpoints, is_valid = _compute_midpoints(evaluator.x[column, rows])
        if is_valid.any():
            cut_point = float(midpoints[np.argmax(np.abs(np.cumsum(score[rows], dtype=float))[:-1] * is_valid)])
            alternatives += [term.replace_function(index, ColumnFunction(column, k, cut_point)) for k in STEP_KINDS]
    if not alternatives:
        return []
    split_by_bin = {
        (column, np.searchsorted(columns[column].cut_points, cut_point)): (column, cut_point)
        for column, cut_point in _list_splits(alternatives + fit.terms, columns)
    }
    intercept = Term((), *fit.block_edges[[0, -1]].tolist())
    return alternatives + [
        intercept.with_functions(
            *(ColumnFunction(column, kind, cut_point) for (column, cut_point), kind in zip(pair, kinds, strict=True))
        )
        for pair in combinations(sorted(list(split_by_bin.values())[:MAX_RULE_SPLITS]), 2)
        for kinds in (product(STEP_KINDS, STEP_KINDS) if pair[0][0] != pair[1][0] else [STEP_KINDS])
    ]


def compute_cut_point_intervals(
    fit: TermFit, evaluator: TermEvaluator, columns: Sequence[BinnedColumn]
) -> dict[Split, tuple[float, float]]:
    """Return, for each split of a continuous column, the range of cut points within LIKELIHOOD_INTERVAL_DROP."""
    intervals = {}
    for split in _list_splits(fit.terms, columns):
        cut_points, gains = _compute_cut_point_gains(fit, evaluator, columns, split)
        plausible = np.concatenate([cut_points[gains >= gains.max(initial=0) - LIKELIHOOD_INTERVAL_DROP], [split[1]]])
        intervals[split] = float(plausible.min()), float(plausible.max())
    return intervals


def _list_splits(terms: Sequence[Term], columns: Sequence[BinnedColumn]) -> list[Split]:
    """Return the distinct splits of the steps in continuous columns."""
    steps = (function for term in terms for function in term.functions if function.kind in STEP_KINDS)
    return list(dict.fromkeys((step.column, step.cut_point) for step in steps if columns[step.column].is_continuous))


def _replace_cut_points(term: Term, new_cut_points: dict[Split, float]) -> Term:
    def replace_cut_point(function: ColumnFunction) -> ColumnFunction:
        split = function.column, function.cut_point
        if function.kind in STEP_KINDS and split in new_cut_points:
            return function._replace(cut_point=new_cut_points[split])
        return function

    return term.with_functions(*map(replace_cut_point, term.functions))


def _compute_cut_point_gains(
    fit: TermFit, evaluator: TermEvaluator, columns: Sequence[BinnedColumn], split: Split
) -> tuple[np.ndarray, np.ndarray]:
    """Return cut points near `split`, and the log-likelihood gain at each with all other parameters fixed."""
    column, cut_point = split
    rows, edges = columns[column].get_rows_near(cut_point), fit.profile.edges
    is_affected = np.array([_replace_cut_points(term, {split: np.inf}) != term for term in fit.terms])
    terms = [term for term, affected in zip(fit.terms, is_affected, strict=True) if affected]
    if_above, if_below = (
        evaluator([_replace_cut_points(term, {split: limit}) for term in terms], rows) for limit in (-np.inf, np.inf)
    )
    coefficients = fit.coefficients[np.repeat(is_affected, get_coefficient_counts(fit.terms))]
    x = evaluator.x[column, rows]
    is_below = x < cut_point
    # The change in each row's log hazard ratio, and then in its log likelihood, if it moved to the other side.
    value_change = np.where(is_below, if_above - if_below, if_below - if_above)
    change = compute_log_ratios(coefficients, compute_activity_mask(terms, edges), value_change)
    segment_mask = compute_activity_mask([Term((), *window) for window in pairwise(edges)], fit.block_edges)
    score, weight = fit.row_derivatives.sum_over_windows(segment_mask, rows)
    row_gains = ((score + weight) * change - weight * np.expm1(change.clip(max=MAX_LOG_RATIO))).sum(0, dtype=float)
    gains = np.cumsum(np.where(is_below, -row_gains, row_gains)) + row_gains[is_below].sum()
    informative = np.flatnonzero(row_gains)
    midpoints, is_valid = _compute_midpoints(x[informative])
    return midpoints[is_valid], gains[informative[:-1]][is_valid]


def _filter_informative_rows(rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Drop the `rows` with zero `weight`. The likelihood is flat across them, so rounding would pick the cut point."""
    return rows[weight[rows] != 0]


def _compute_midpoints(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the midpoints of consecutive sorted `values`, and whether each lies strictly between its two values."""
    midpoints = values[:-1] / 2 + values[1:] / 2
    return midpoints, (midpoints != values[:-1]) & (midpoints != values[1:])


def _optimize_edge(fit: TermFit, likelihood: ProfileLikelihood, edge_index: int) -> int:
    """Return the best time index for `fit.profile.edges[edge_index]`.

    It moves at most MAX_EDGE_SHIFT blocks, and at most halfway to a neighbouring edge.
    """
    previous_edge, edge, next_edge = fit.profile.edges[edge_index - 1 : edge_index + 2]
    block_edges = fit.block_edges
    block = int(np.searchsorted(block_edges, edge))
    low = max(block_edges[max(block - MAX_EDGE_SHIFT, 0)], (previous_edge + edge) // 2 + 1)
    high = min(block_edges[min(block + MAX_EDGE_SHIFT, len(block_edges) - 1)], (edge + next_edge) // 2)
    if low >= high:
        return int(edge)

    def compute_log_likelihoods(log_ratios: np.ndarray) -> np.ndarray:
        profile = likelihood.profile_baseline(lambda _, rows: log_ratios[rows], np.array([low, high]))
        return profile.log_likelihoods[low:high]

    early, late = map(
        compute_log_likelihoods, fit.compute_segment_log_ratios(np.array([previous_edge, edge, next_edge]))
    )
    gains = np.concatenate([[0], np.cumsum(early - late)])
    return int(low + gains.argmax() if gains.max() > gains[edge - low] + MIN_GAIN else edge)
