"""A survival forest on scikit-learn's regression trees: as accurate as a log-rank forest, and faster.

A log-rank statistic is a sum of martingale residuals, so trees that split on those residuals find nearly the same
splits. Residuals at several times let a tree also detect time-varying effects.
"""

from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.tree import DecisionTreeRegressor

from survpfn.data.cohort.cohort import Cohort
from survpfn.eval.metrics import IPCWScorer
from survpfn.stats.curves import CumulativeHazard
from survpfn.stats.follow_up import get_case_weights
from survpfn.stats.kaplan_meier import StepFunction, estimate_cumulative_hazard
from survpfn.stats.time_grid import compute_expected_events_by_period, compute_period_ends, compute_period_overlap

MAX_SMALL_COHORT_ROWS, MAX_ROWS_PER_TREE = 1000, 4000  # as in `trees.TunedForest`
QUANTILE_PERIOD_COUNT, EQUAL_WIDTH_PERIOD_COUNT, RESIDUAL_TIME_COUNT = 16, 6, 3
# Trees are grown once, and pruned to the minimum node size with the best out-of-bag concordance.
SMALL_NODE_SIZES, LARGE_NODE_SIZES = (3, 12, 30), (8, 25, 70)
MAX_HAZARD_INCREMENT = 2.0  # if the whole last risk set has events, the increment is infinite
MAX_TUNING_CASES = 500  # enough to select among three node sizes


class ResidualForest:
    """A `HazardModel` in which each node's observed / expected events per period scale the marginal hazard."""

    def fit(self, x: np.ndarray, cohort: Cohort) -> Self:
        outcome, x = cohort.outcome, np.ascontiguousarray(x, np.float32)
        hazard = estimate_cumulative_hazard(outcome.time, outcome.event, outcome.entry, outcome.weight)
        self.hazard = StepFunction(
            hazard.times, np.append(0, np.cumsum(np.minimum(np.diff(hazard.values), MAX_HAZARD_INCREMENT)))
        )
        # Periods end at event-time quantiles, and also at equal time steps, which subdivide a long tail.
        equal_width_times = np.linspace(hazard.times[0], hazard.times[-1], EQUAL_WIDTH_PERIOD_COUNT + 1)[1:]
        equal_width_indices = np.searchsorted(hazard.times, equal_width_times)
        event_times = outcome.time[outcome.event > 0]
        end_times = np.union1d(
            compute_period_ends(event_times, QUANTILE_PERIOD_COUNT), hazard.times[equal_width_indices]
        )
        self.period_end_hazards, self.left_truncated = self.hazard(end_times), outcome.is_left_truncated
        exit_period = np.searchsorted(end_times, outcome.time)
        observed = (exit_period[:, None] == np.arange(len(end_times))) * (outcome.event > 0)[:, None]
        expected = compute_expected_events_by_period(
            outcome.entry, outcome.time, outcome.event > 0, self.hazard, end_times
        )
        residual_periods = np.searchsorted(end_times, compute_period_ends(event_times, RESIDUAL_TIME_COUNT))
        # The risk score is the mean cumulative hazard at the event times.
        self.event_fractions = observed.sum(0) / len(event_times)
        residuals = np.ascontiguousarray(np.cumsum(observed - expected, 1)[:, residual_periods])
        event_counts = np.hstack([observed, expected])

        _, subject = np.unique(cohort.subject, return_inverse=True)
        subject_count, rng = subject.max() + 1, np.random.RandomState(0)
        sample_size = int(np.ceil(subject_count * min(1, MAX_ROWS_PER_TREE / len(x))))
        tree_count, node_sizes = (200, SMALL_NODE_SIZES) if len(x) <= MAX_SMALL_COHORT_ROWS else (100, LARGE_NODE_SIZES)
        self.trees: list[Any] = []
        tree_bootstrap_weights = []
        with config_context(skip_parameter_validation=True):  # validation takes longer than fitting a small tree
            for _ in range(tree_count):
                sampled_subjects = rng.randint(subject_count, size=sample_size)
                bootstrap_weights = np.bincount(sampled_subjects, minlength=subject_count)[subject]
                in_bag_rows = np.flatnonzero(bootstrap_weights)
                weight = bootstrap_weights[in_bag_rows] * get_case_weights(outcome)[in_bag_rows]
                regressor = DecisionTreeRegressor(min_samples_leaf=node_sizes[0], max_features="sqrt", random_state=rng)
                tree = regressor.fit(x[in_bag_rows], residuals[in_bag_rows], weight + 1e-12, check_input=False).tree_
                self.trees.append(tree)
                tree_bootstrap_weights.append(bootstrap_weights.astype(np.uint8))
        self.node_offsets = np.cumsum([0] + [tree.node_count for tree in self.trees])
        leaves, bootstrap_weights = self._find_leaves(x), np.transpose(tree_bootstrap_weights)
        node_means = self._compute_node_means(leaves, bootstrap_weights, get_case_weights(outcome), event_counts)
        self.node_values = node_means if self.left_truncated else np.exp(-self._compute_hazard_from_counts(node_means))

        out_of_bag_mask, scorer = bootstrap_weights == 0, IPCWScorer.from_equal_weights(outcome)

        def compute_out_of_bag_concordance(node_map: np.ndarray) -> float:
            risk = self._aggregate_hazards(node_map[leaves], out_of_bag_mask) @ self.event_fractions
            return float(np.nan_to_num(scorer.compute_concordance(risk, np.inf, None, MAX_TUNING_CASES)[0]))

        self.node_map = max(map(self._prune_trees, node_sizes), key=compute_out_of_bag_concordance)
        return self

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, CumulativeHazard]:
        nodes = self.node_map[self._find_leaves(np.ascontiguousarray(x, np.float32))]
        hazards = self._aggregate_hazards(nodes, np.ones(nodes.shape, bool))
        hazard_ratios = np.maximum(np.diff(hazards, prepend=0), 0) / self._baseline_increments

        def compute_cumulative_hazard(times: np.ndarray) -> np.ndarray:
            exposure = compute_period_overlap(np.zeros(len(times)), self.hazard(times), self.period_end_hazards)
            return hazard_ratios @ exposure.T

        return hazards @ self.event_fractions, compute_cumulative_hazard

    @property
    def _baseline_increments(self) -> np.ndarray:
        return np.maximum(np.diff(self.period_end_hazards, prepend=0), 1e-12)

    def _compute_hazard_from_counts(self, node_means: np.ndarray) -> np.ndarray:
        observed, expected = np.hsplit(node_means, 2)
        return np.cumsum(observed / (expected + 1e-9) * self._baseline_increments, 1)

    def _aggregate_hazards(self, nodes: np.ndarray, tree_mask: np.ndarray) -> np.ndarray:
        """Return the cumulative hazard (rows, periods), given `nodes` and `tree_mask`, both (rows, trees).

        The nodes' survival curves are averaged. With left truncation a node's risk set is often empty, which does
        not imply a hazard of 0, so the nodes' event counts are pooled instead.
        """
        tree_counts = tree_mask.sum(1)
        membership = sparse.csr_array(
            (np.ones(tree_counts.sum()), nodes[tree_mask], np.append(0, np.cumsum(tree_counts))),
            (len(nodes), len(self.node_values)),
        )
        mean = membership @ self.node_values / np.maximum(tree_counts, 1)[:, None]
        return self._compute_hazard_from_counts(mean) if self.left_truncated else -np.log(np.maximum(mean, 1e-9))

    def _compute_node_means(
        self, leaves: np.ndarray, bootstrap_weights: np.ndarray, weight: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Return the in-bag weighted mean of `values` (rows, columns) in each node, accumulated from the leaves up."""
        rows, trees = np.nonzero(bootstrap_weights)
        membership = sparse.coo_array(
            (bootstrap_weights[rows, trees] * weight[rows], (leaves[rows, trees], rows)),
            (self.node_offsets[-1], len(values)),
        )
        totals, (parents, left, right) = membership @ values, self._internal_nodes
        levels = [np.flatnonzero(np.isin(parents, self.node_offsets))]
        internal_index = np.full(len(totals), -1)
        internal_index[parents] = np.arange(len(parents))
        while len(next_level := np.setdiff1d(internal_index[np.append(left[levels[-1]], right[levels[-1]])], -1)):
            levels.append(next_level)
        for level in reversed(levels):
            totals[parents[level]] = totals[left[level]] + totals[right[level]]
        return totals / np.concatenate([tree.weighted_n_node_samples for tree in self.trees])[:, None]

    @cached_property
    def _internal_nodes(self) -> np.ndarray:
        """The forest-wide indices (3, internal nodes) of each internal node, its left child and its right child."""
        left, right = np.hstack([(tree.children_left, tree.children_right) for tree in self.trees])
        parents = np.flatnonzero(left >= 0)
        offsets = np.repeat(self.node_offsets[:-1], np.diff(self.node_offsets))[parents]
        return np.stack([parents, offsets + left[parents], offsets + right[parents]])

    def _find_leaves(self, x: np.ndarray) -> np.ndarray:
        return np.column_stack([tree.apply(x) for tree in self.trees]) + self.node_offsets[:-1]

    def _prune_trees(self, min_node_size: int) -> np.ndarray:
        """Return, for each node, itself or its nearest ancestor with at least `min_node_size` rows."""
        node_map, (parents, *child_arrays) = np.arange(self.node_offsets[-1]), self._internal_nodes
        small_mask = np.concatenate([tree.n_node_samples for tree in self.trees]) < min_node_size
        for children in child_arrays:
            node_map[children[small_mask[children]]] = parents[small_mask[children]]
        while (node_map != node_map[node_map]).any():
            node_map = node_map[node_map]
        return node_map
