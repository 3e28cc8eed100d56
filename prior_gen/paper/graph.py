"""A random DAG whose last node is the risk (paper, section 3.1), and the mechanisms on its nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from survpfn.prior_gen.sampler import standardize_columns

CATEGORICAL_PROBABILITY, MAX_LEVELS, MAX_LATENT_NODES = 0.15, 6, 3
ACTIVATIONS: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    np.tanh,
    np.sin,
    np.abs,
    np.positive,
    lambda x: np.maximum(x, 0),
    lambda x: np.maximum(x, 0.1 * x),
    lambda x: x * (1 + np.tanh(x / 2)) / 2,
    lambda x: np.exp(-x * x),
)


@dataclass(frozen=True)
class CausalGraph:
    """A DAG with its nodes in topological order."""

    edges: np.ndarray  # (nodes, nodes): edges[child, parent]
    values: np.ndarray  # (nodes, rows): standardized, or level codes for a categorical node
    is_categorical: np.ndarray  # (nodes,)
    observed_indices: np.ndarray  # (columns,): the nodes that become covariates, in column order


def sample_graph(rng: np.random.Generator, row_count: int, column_count: int) -> CausalGraph:
    """Return a graph of `column_count` observed nodes, up to `MAX_LATENT_NODES` latent ones, and the risk."""
    node_count = column_count + int(rng.integers(MAX_LATENT_NODES + 1)) + 1
    edges = _sample_edges(rng, node_count)
    is_categorical = rng.random(node_count) < CATEGORICAL_PROBABILITY
    is_categorical[-1] = False
    tree_probability = rng.uniform(0, 0.3)
    signals = rng.standard_normal((node_count, row_count), np.float32)
    values = np.empty_like(signals)
    for node in range(node_count):
        if edges[node].any():
            apply_mechanism = apply_random_trees if rng.random() < tree_probability else apply_random_mlp
            signals[node] *= 0.05 * 12 ** rng.random()  # the node's exogenous noise
            signals[node] += standardize_columns(apply_mechanism(rng, signals[edges[node]]))
        values[node] = standardize_columns(signals[node])
        if is_categorical[node]:
            values[node] = _discretize_values(rng, values[node])
        signals[node] = standardize_columns(values[node])
    return CausalGraph(edges, values, is_categorical, _sample_observed_indices(rng, edges, column_count))


def find_risk_ancestors(edges: np.ndarray) -> np.ndarray:
    """Return the indices of the last node's ancestors."""
    is_ancestor = edges[-1].copy()
    for node in reversed(range(len(edges))):
        if is_ancestor[node]:
            is_ancestor |= edges[node]
    return np.flatnonzero(is_ancestor)


def apply_random_mlp(rng: np.random.Generator, parents: np.ndarray) -> np.ndarray:
    """Map `parents` (parents, rows) to (rows,) through 0 to 3 hidden layers of width 8 to 128."""
    widths = [len(parents), *[int(rng.integers(8, 129))] * int(rng.integers(4))]
    activation, x = ACTIVATIONS[rng.integers(len(ACTIVATIONS))], parents
    for input_width, output_width in pairwise(widths):
        weights = rng.standard_normal((output_width, input_width), np.float32) / input_width**0.5
        x = activation(weights @ x + 0.5 * rng.standard_normal((output_width, 1), np.float32))
    return rng.standard_normal(len(x), np.float32) @ x


def apply_random_trees(rng: np.random.Generator, parents: np.ndarray) -> np.ndarray:
    """Map `parents` (parents, rows) to (rows,) by a sum of random trees: observed thresholds and Gaussian leaves."""
    parent_count, row_count = parents.shape
    tree_count, depth = rng.integers(1, 9), rng.integers(1, 5)
    tree, row = np.arange(tree_count)[:, None], np.arange(row_count)
    leaf = np.zeros((tree_count, row_count), int)
    for level in range(depth):
        feature = rng.integers(parent_count, size=(tree_count, 2**level))
        threshold = parents[feature, rng.integers(row_count, size=feature.shape)]
        leaf = 2 * leaf + (parents[feature[tree, leaf], row] > threshold[tree, leaf])
    return rng.standard_normal((tree_count, 2**depth), np.float32)[tree, leaf].sum(0)


def _sample_edges(rng: np.random.Generator, node_count: int) -> np.ndarray:
    mean_parent_count = rng.lognormal(0.5, 0.8)
    edges = np.tril(rng.random((node_count, node_count)) < 2 * mean_parent_count / (node_count - 1), -1)
    if not edges[-1].any():
        edges[-1, rng.integers(node_count - 1)] = True
    return edges


def _discretize_values(rng: np.random.Generator, values: np.ndarray) -> np.ndarray:
    """Return level codes: `values` cut at random quantiles, with the codes randomly permuted."""
    level_count = rng.integers(2, MAX_LEVELS + 1)
    cumulative_probabilities = np.cumsum(rng.dirichlet(np.full(level_count, 3.0)))[:-1]
    cut_points = np.sort(values)[(cumulative_probabilities * (len(values) - 1)).astype(int)]
    return rng.permutation(level_count)[np.searchsorted(cut_points, values)]


def _sample_observed_indices(rng: np.random.Generator, edges: np.ndarray, column_count: int) -> np.ndarray:
    """Return `column_count` node indices, at least one of which is an ancestor of the risk."""
    ancestor = rng.choice(find_risk_ancestors(edges))
    other_nodes = rng.permutation(np.delete(np.arange(len(edges) - 1), ancestor))
    return rng.permutation(np.append(other_nodes[: column_count - 1], ancestor))
