"""Candidate generation: approximate score tests of every function of every binned column, times a few parent terms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from survpfn.model.additive_cox.terms.fit import TermFit
from survpfn.model.additive_cox.terms.term import (
    HINGE_KINDS,
    MAX_FUNCTIONS_PER_TERM,
    OPPOSITE_KIND,
    STEP_KINDS,
    ColumnFunction,
    FunctionKind,
    Term,
    TermEvaluator,
    compute_activity_mask,
)
from survpfn.model.threads import run_in_parallel
from survpfn.stats.scale import CovariateScale, EmpiricalDistribution, argsort_float32

CUT_QUANTILES = ndtr(np.linspace(-2.75, 2.75, 23))
MAX_CUT_POINTS = len(CUT_QUANTILES)
MIN_CONTINUOUS_CUT_POINTS = 6
MISSING_BIN = MAX_CUT_POINTS + 1
BIN_COUNT = MISSING_BIN + 1

# Costs are minus log prior odds, in nats. Each is about the log of the number of alternatives searched.
LINEAR_COST, TERM_COST, SMOOTH_COST, NEW_EDGE_COST, SHARED_EDGE_COST = 2.0, 2.0, 1.0, 3.5, 0.5
CUT_COST_FACTOR = 0.75  # on the log count of cut points, since neighbouring ones are correlated
SEED_COLUMNS = 4  # the strongest columns, used as parents in case an interaction has no main effects
MAX_PARENTS, MAX_PRODUCT_CANDIDATES, MAX_WINDOW_CANDIDATES, MAX_CURVE_CANDIDATES = 32, 24, 6, 3
LINEAR_PROJECTION_FACTOR = 0.98  # below 1, so that a function collinear with the linear term keeps some information
TIE_BREAK_COST = 0.01  # nats; far above rounding error

# The entries of a column's function table: three functions without a cut point, then each step and hinge at each one.
LINEAR_ENTRY, RAW_LINEAR_ENTRY, MISSING_ENTRY, FIRST_CUT_ENTRY = range(4)
ENTRY_KINDS = [FunctionKind.LINEAR, FunctionKind.RAW_LINEAR, FunctionKind.MISSING] + [
    kind for kind in STEP_KINDS + HINGE_KINDS for _ in range(MAX_CUT_POINTS)
]
FIRST_HINGE_ENTRY = FIRST_CUT_ENTRY + 2 * MAX_CUT_POINTS
ENTRY_FAMILIES = [slice(0, FIRST_CUT_ENTRY), slice(FIRST_CUT_ENTRY, FIRST_HINGE_ENTRY), slice(FIRST_HINGE_ENTRY, None)]

type ScoredTerm = tuple[float, Term]  # the score is the approximate log evidence minus the cost, in nats


@dataclass(frozen=True)
class BinnedColumn:
    """One column of the cohort, binned at its grid of cut points."""

    scale: CovariateScale
    cut_points: np.ndarray  # each is the midpoint of two consecutive distinct values
    x: np.ndarray  # (rows,)
    bin_index: np.ndarray  # (rows,): the number of cut points below the value, or MISSING_BIN
    bin_offsets: np.ndarray  # (cut points + 2,), into `order`

    @classmethod
    def from_values(cls, x: np.ndarray, weight: np.ndarray) -> Self:
        """Bin `x` at its weighted CUT_QUANTILES. Both arrays are (rows,). A row with weight 0 counts as missing."""
        order = argsort_float32(x)[: len(x) - np.count_nonzero(np.isnan(x))]
        order = order if weight.all() else order[weight[order] > 0]
        distribution = EmpiricalDistribution.from_sorted_values(x[order], weight[order])
        values = distribution.values
        above = np.searchsorted(
            distribution.mid_ranks, CUT_QUANTILES.clip(distribution.tail_probability, 1 - distribution.tail_probability)
        )
        above = np.unique(above.clip(1, len(values) - 1)) if len(values) > 1 else above[:0]
        bin_index = np.full(len(x), MISSING_BIN, np.int8)
        bin_offsets = np.concatenate([[0], distribution.first_indices[above], [len(order)]])
        bin_index[order] = np.repeat(np.arange(len(above) + 1, dtype=np.int8), np.diff(bin_offsets))
        cut_points = ((values[above - 1] + values[above]) / 2).astype(np.float32)
        return cls(CovariateScale.from_distribution(distribution), cut_points, x, bin_index, bin_offsets)

    @cached_property
    def order(self) -> np.ndarray:
        """The indices of the non-missing rows, by ascending value. Lazy, since few columns ever get a step."""
        order = argsort_float32(self.x)
        return order[self.bin_index[order] != MISSING_BIN].astype(np.int32)

    @property
    def is_binary(self) -> bool:
        return len(self.cut_points) < 2

    @property
    def is_continuous(self) -> bool:
        return len(self.cut_points) >= MIN_CONTINUOUS_CUT_POINTS

    def get_rows_near(self, cut_point: float) -> np.ndarray:
        """Return the rows, by ascending value, of the bins that touch `cut_point` and one more bin on either side."""
        low = np.searchsorted(self.cut_points, cut_point, "left") - 1
        high = np.searchsorted(self.cut_points, cut_point, "right") + 2
        return self.order[slice(*self.bin_offsets[np.clip([low, high], 0, len(self.cut_points) + 1)])]


class CandidateGenerator:
    """Proposes terms. Every function is tabulated on its column's bins, so that one pass over the rows tests them all.

    Parameters
    ----------
    columns : sequence of BinnedColumn
        In descending order of effect size.
    evaluator : TermEvaluator
    weight : ndarray of shape (rows,)
    intercept : Term
        The term with no functions, active at all times.
    total_column_count : int
        The number of columns from which `columns` were chosen. That choice used the outcome, so costs include it.
    """

    def __init__(
        self,
        columns: Sequence[BinnedColumn],
        evaluator: TermEvaluator,
        weight: np.ndarray,
        intercept: Term,
        total_column_count: int,
    ) -> None:
        self.columns, self.evaluator, self.intercept = columns, evaluator, intercept
        self.column_cost = float(np.log(total_column_count + 1))
        self.linear_cost = LINEAR_COST + float(np.log(total_column_count / len(columns)))
        self.linear_terms = [
            self._build_main_effect(index, FunctionKind.LINEAR)
            for index, column in enumerate(columns)
            if len(column.cut_points)
        ]
        self.bin_indices = np.ascontiguousarray(np.stack([column.bin_index for column in columns]).T)
        # Shifted slightly towards the mean, since one cut point lies at the median itself.
        self.medians = [0.999 * column.scale.median + 0.001 * column.scale.mean for column in columns]
        self.table = np.zeros((len(columns), len(ENTRY_KINDS), BIN_COUNT), np.float32)
        self.table[:, MISSING_ENTRY, MISSING_BIN] = 1
        self.entry_costs = np.full(self.table.shape[:2], np.inf, np.float32)
        run_in_parallel(partial(self._tabulate_column, weight=weight), range(len(columns)))

    def compute_cost(self, term: Term, existing_edges: set[int]) -> float:
        """Return minus the log prior odds of `term`. A window edge is cheaper if it is among `existing_edges`."""
        inner_edges = [edge for edge in term.window if edge not in self.intercept.window]
        if term.is_linear and not inner_edges:
            return self.linear_cost
        window_cost = sum(SHARED_EDGE_COST if edge in existing_edges else NEW_EDGE_COST for edge in inner_edges)
        function_cost = sum(self._compute_function_cost(function.column, function.kind) for function in term.functions)
        column_count = len({function.column for function in term.functions})
        return TERM_COST + window_cost + function_cost + self.column_cost * column_count

    def screen_terms(self, fit: TermFit) -> list[ScoredTerm]:
        """Return promising additions to `fit`, by descending score."""
        edges = set(fit.profile.edges.tolist())
        scored = self._screen_products(fit, edges) + self._screen_windows(fit, edges)
        return sorted(
            ((score, term) for score, term in scored if term not in self.linear_terms and not self.is_redundant(term)),
            reverse=True,
        )

    def list_neighbor_terms(self, screened: list[Term], fit: TermFit) -> list[Term]:
        """Return further candidates for an exact test.

        They are the linear and log main effects, smooth versions of `screened` and `fit.terms`, and the parents and
        step reversals of `fit.terms`.
        """
        parents = [parent for parent in self._list_parents(fit.terms, for_screening=False) if parent.functions]
        skewed = [
            index
            for index, column in enumerate(self.columns)
            if column.scale.uses_normal_scores and column.is_continuous
        ]
        log_terms = [self._build_main_effect(index, FunctionKind.LOG) for index in skewed[:SEED_COLUMNS]]
        reversals = [
            term.with_functions(*steps)
            for term in fit.terms
            if all(function.kind in STEP_KINDS for function in term.functions)
            for steps in product(*([step._replace(kind=kind) for kind in STEP_KINDS] for step in term.functions))
        ]
        return [*self.linear_terms, *log_terms, *self._list_smooth_versions(screened, fit.terms), *parents, *reversals]

    def canonicalize_step(self, term: Term) -> Term:
        """Orient a single-step `term` towards its rarer side, and return any other term unchanged.

        Both sides give the same model, and fixing one makes the search invariant to the column's sign.
        """
        if len(term.functions) != 1 or (step := term.functions[0]).kind not in STEP_KINDS:
            return term
        kind = FunctionKind.STEP_ABOVE if step.cut_point > self.medians[step.column] else FunctionKind.STEP_BELOW
        return term.with_functions(step._replace(kind=kind))

    def is_redundant(self, term: Term) -> bool:
        """Return whether `term` uses a binary column twice, or only restates a binary column's linear term."""
        binary = [
            function
            for function in term.functions
            if self.columns[function.column].is_binary and function.kind != FunctionKind.MISSING
        ]
        return len({function.column for function in binary}) < len(binary) or (
            term.functions == (*binary[:1],) and not term.is_linear
        )

    def _build_main_effect(self, column_index: int, kind: FunctionKind, cut_point: float = 0) -> Term:
        return self.intercept.with_functions(ColumnFunction(column_index, kind, cut_point))

    def _compute_function_cost(self, column_index: int, kind: FunctionKind) -> float:
        if kind in OPPOSITE_KIND:
            return CUT_COST_FACTOR * math.log1p(len(self.columns[column_index].cut_points))
        return SMOOTH_COST if kind == FunctionKind.SMOOTH else 0

    def _tabulate_column(self, column_index: int, weight: np.ndarray) -> None:
        """Fill one column's `table` with each function's mean per bin, and its `entry_costs` (inf if inapplicable)."""
        column = self.columns[column_index]
        bin_index, cut_count = column.bin_index.astype(np.intp), len(column.cut_points)
        table, costs = self.table[column_index], self.entry_costs[column_index]
        bin_weight = np.bincount(bin_index, weight, BIN_COUNT) + 1e-30

        def compute_bin_means(kind: FunctionKind) -> np.ndarray:
            values = self.evaluator([self._build_main_effect(column_index, kind)])[0]
            return np.bincount(bin_index, weight * values, BIN_COUNT) / bin_weight

        table[LINEAR_ENTRY] = compute_bin_means(FunctionKind.LINEAR)
        costs[LINEAR_ENTRY] = np.inf if column.is_binary else 0
        costs[MISSING_ENTRY] = 0 if bin_weight[MISSING_BIN] > 1 else np.inf
        if column.scale.uses_normal_scores:
            table[RAW_LINEAR_ENTRY], costs[RAW_LINEAR_ENTRY] = compute_bin_means(FunctionKind.RAW_LINEAR), 0
        cut_table = table[FIRST_CUT_ENTRY:].reshape(4, MAX_CUT_POINTS, BIN_COUNT)
        cut_costs = costs[FIRST_CUT_ENTRY:].reshape(4, MAX_CUT_POINTS)
        is_above = np.arange(cut_count + 1) > np.arange(cut_count)[:, None]
        distance = table[LINEAR_ENTRY, : cut_count + 1] - column.scale.to_linear_scale(column.cut_points)[:, None]
        cut_table[:, :cut_count, : cut_count + 1] = is_above, ~is_above, distance * is_above, -distance * ~is_above
        kind_count = 4 if column.is_continuous else 2  # hinges need a continuous column
        cut_costs[:kind_count, :cut_count] = self._compute_function_cost(column_index, FunctionKind.STEP_ABOVE)
        # Both sides of a cut point score the same in this test, so break the tie towards the rarer side.
        is_high = column.cut_points > self.medians[column_index]
        cut_costs[:, :cut_count][np.array([~is_high, is_high, ~is_high, is_high])] += TIE_BREAK_COST

    def _decode_entry(self, column_index: int, entry: int) -> ColumnFunction:
        cut_points = self.columns[column_index].cut_points
        cut_point = cut_points[(entry - FIRST_CUT_ENTRY) % MAX_CUT_POINTS] if entry >= FIRST_CUT_ENTRY else 0
        return ColumnFunction(column_index, ENTRY_KINDS[entry], float(cut_point))

    def _list_parents(self, terms: Sequence[Term], for_screening: bool = True) -> list[Term]:
        """Return the terms that a new function may multiply: `terms`, each with one function dropped or reversed.

        With `for_screening`, terms of maximal order are left out, and functions of the seed columns are added.
        """
        parents = [self.intercept]
        for term in reversed([term for term in terms if not term.is_linear or term.window != self.intercept.window]):
            if term.is_linear and (column := self.columns[term.functions[0].column]).is_binary:
                # As a step, so that products with other steps are conjunctions.
                step = ColumnFunction(term.functions[0].column, FunctionKind.STEP_ABOVE, float(column.cut_points[0]))
                term = term.with_functions(step)
            for index, function in enumerate(term.functions):
                parents.append(term.drop_function(index))
                if function.kind in OPPOSITE_KIND:
                    parents.append(term.replace_function(index, function._replace(kind=OPPOSITE_KIND[function.kind])))
            parents.append(term)
        parents = [
            parent
            for parent in dict.fromkeys(parents)
            if parent.coefficient_count == 1 and (len(parent.functions) < MAX_FUNCTIONS_PER_TERM or not for_screening)
        ][:MAX_PARENTS]
        for index, column in enumerate(self.columns[:SEED_COLUMNS] if for_screening else ()):
            if len(column.cut_points):
                median_cut = float(column.cut_points[np.abs(column.cut_points - column.scale.median).argmin()])
                parents += [self._build_main_effect(index, kind, median_cut) for kind in STEP_KINDS]
                if not column.is_binary:
                    parents.append(self._build_main_effect(index, FunctionKind.LINEAR))
        return list(dict.fromkeys(parents))

    def _screen_products(self, fit: TermFit, edges: set[int]) -> list[ScoredTerm]:
        """Return the best products of a parent and a tabulated function."""
        parents = self._list_parents(fit.terms)
        windows = list(dict.fromkeys(parent.with_functions() for parent in parents))
        is_active = compute_activity_mask(windows, fit.block_edges)
        window_indices = [windows.index(parent.with_functions()) for parent in parents]

        def compute_histograms(rows: slice) -> list[np.ndarray]:
            values = self.evaluator(parents, rows)
            weighted = np.stack(fit.row_derivatives.sum_over_windows(is_active, rows))[:, window_indices]
            weighted *= values
            weighted[1] *= values
            return [_encode_one_hot(self.bin_indices[rows]) @ weighted.reshape(-1, values.shape[1]).T]

        histograms = fit.row_derivatives.sum_over_tiles(compute_histograms)[0].astype(np.float32)
        # Both are (columns, bins, parents).
        bin_scores, bin_weights = np.split(histograms.reshape(len(self.columns), BIN_COUNT, -1), 2, 2)
        total = bin_weights.sum(1, keepdims=True) + 1e-9
        sums = self.table @ bin_weights
        score = self.table @ bin_scores - sums * (bin_scores.sum(1, keepdims=True) / total)
        information = self.table**2 @ bin_weights - sums * sums / total
        # With the intercept as the parent, project out the column's linear term, which the model has already.
        centered_linear = self.table[:, LINEAR_ENTRY] - sums[:, :1, 0] / total[..., 0]
        covariance = (self.table @ (centered_linear * bin_weights[..., 0])[..., None])[:, 1:, 0]
        information[:, 1:, 0] -= LINEAR_PROJECTION_FACTOR * covariance**2 / (information[:, :1, 0].clip(0) + 1e-3)
        log_odds = _approximate_log_evidence(score, information) - self.entry_costs[..., None]
        log_odds -= np.array([self.compute_cost(parent, edges) + self.column_cost for parent in parents], np.float32)
        entries = np.stack([log_odds[:, family].argmax(1) + family.start for family in ENTRY_FAMILIES], 1)
        log_odds = np.take_along_axis(log_odds, entries, 1)
        top = np.unravel_index(np.argsort(-log_odds, None)[:MAX_PRODUCT_CANDIDATES], log_odds.shape)
        return [
            (value, parents[parent].with_functions(*parents[parent].functions, self._decode_entry(column, entry)))
            for value, entry, column, _, parent in np.array([log_odds[top], entries[top], *top], object).T.tolist()
            if value > -np.inf
        ]

    def _screen_windows(self, fit: TermFit, edges: set[int]) -> list[ScoredTerm]:
        """Return linear and fitted terms, each restricted to the window where its effect differs most from the rest."""
        fitted = [self.intercept.with_functions(*term.functions) for term in fit.terms if term.coefficient_count == 1]
        terms, block_edges = list(dict.fromkeys(self.linear_terms + fitted)), fit.block_edges

        def compute_tile_sums(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            values, weights = self.evaluator(terms, rows), fit.row_derivatives.get_tile_information(rows)
            sums = fit.row_derivatives.compute_block_sums(values, rows)
            squares = np.zeros((len(terms), len(block_edges) - 1))
            squares[:, : len(weights)] = np.square(values, out=values) @ weights.T
            return sums, squares

        (block_scores, sums), squares = fit.row_derivatives.sum_over_tiles(compute_tile_sums)
        block_information = squares - sums**2 / fit.derivatives.block_events
        cumulative = np.zeros((2, len(terms), len(block_edges)))
        cumulative[..., 1:] = np.cumsum([block_scores, block_information.clip(0)], 2)
        starts, stops = np.triu_indices(len(block_edges), 1)
        score, information = cumulative[..., stops] - cumulative[..., starts]
        fraction = information / (cumulative[1, :, -1:] + 1e-9)
        edge_costs = np.where(np.isin(block_edges, list(edges)), SHARED_EDGE_COST, NEW_EDGE_COST)
        edge_costs[[0, -1]] = 0
        log_odds = _approximate_log_evidence(score - fraction * cumulative[0, :, -1:], information * (1 - fraction))
        log_odds -= edge_costs[starts] + edge_costs[stops]
        scored = []
        for term, term_log_odds, best in zip(terms, log_odds, log_odds.argmax(1).tolist(), strict=True):
            cost = max(self.compute_cost(term, edges), TERM_COST + self.column_cost)
            windowed = Term(term.functions, int(block_edges[starts[best]]), int(block_edges[stops[best]]))
            scored.append((float(term_log_odds[best]) - cost, windowed))
        scored = sorted(scored, reverse=True)[:MAX_WINDOW_CANDIDATES]
        # The complement of a window at either end of follow-up is an equally simple candidate.
        end = self.intercept.stop
        return scored + [
            (value, Term(term.functions, *((term.stop, end) if term.start == 0 else (0, term.start))))
            for value, term in scored
            if (term.start == 0) != (term.stop == end)
        ]

    def _list_smooth_versions(self, screened: Sequence[Term], fitted: Sequence[Term]) -> list[Term]:
        """Return the best `screened` and latest `fitted` terms, with a smooth curve or surface substituted."""

        def get_continuous_columns(term: Term) -> set[int]:
            return {function.column for function in term.functions if self.columns[function.column].is_continuous}

        def list_curves(term: Term) -> list[Term]:
            columns = sorted(get_continuous_columns(term))
            return [_substitute_smooth(term, {column}) for column in columns if term.coefficient_count == 1]

        def list_surfaces(term: Term) -> list[Term]:
            columns = get_continuous_columns(term)
            return [_substitute_smooth(term, columns)] if len(columns) == 2 else []

        versions: list[Term] = []
        for list_versions, limit in ((list_curves, MAX_CURVE_CANDIDATES), (list_surfaces, 1)):
            for terms in (screened[: 2 * limit], fitted[::-1]):
                new = (smooth for term in terms for smooth in list_versions(term) if smooth not in [*versions, *fitted])
                versions += list(dict.fromkeys(new))[:limit]
        return versions


def _substitute_smooth(term: Term, columns: set[int]) -> Term:
    """Replace the functions of `columns` in `term` with one SMOOTH function per column."""
    kept = [function for function in term.functions if function.column not in columns]
    return term.with_functions(*kept, *(ColumnFunction(column, FunctionKind.SMOOTH) for column in columns))


def _approximate_log_evidence(score: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Return the log Bayes factor under a N(0, 1) prior, without its Occam factor."""
    return score * score / (2 * information.clip(0) + 2)


def _encode_one_hot(bin_indices: np.ndarray) -> sparse.csc_array:
    """Encode `bin_indices` (rows, columns) as a matrix (columns * BIN_COUNT, rows)."""
    row_count, column_count = bin_indices.shape
    indptr = np.arange(0, bin_indices.size + 1, column_count, dtype=np.int32)
    indices = (bin_indices + BIN_COUNT * np.arange(column_count, dtype=np.int32)).ravel()
    data = np.ones(bin_indices.size, np.float32)
    return sparse.csc_array((data, indices, indptr), (column_count * BIN_COUNT, row_count))
