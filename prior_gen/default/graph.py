"""The structural causal model whose nodes become covariates."""

import math

import numpy as np

from survpfn.prior_gen.sampler import BatchSampler, standardize_columns

LAYER_COUNT = 4
MIN_COLUMNS_FOR_LATENT_FACTORS, MAX_LATENT_FACTORS = 8, 120


def apply_random_nonlinearity(sampler: BatchSampler, x: np.ndarray) -> np.ndarray:
    """Return a standardized random hinge, sigmoid, quadratic or sine function of each column of `x`."""
    column_count = x.shape[1]
    function_index = np.digitize(sampler.random(column_count)[..., 0], [0.35, 0.6, 0.8])
    is_hinge, is_sigmoid, is_quadratic, is_sine = (function_index == index for index in range(4))
    y = x - 0.8 * sampler.normal(column_count)
    y[is_hinge] = np.maximum(y[is_hinge] * sampler.rademacher(column_count)[is_hinge], 0)
    y[is_sigmoid] = np.tanh(y[is_sigmoid] * sampler.log_uniform(0.7, 8, column_count)[is_sigmoid])
    y[is_quadratic] = np.clip(y[is_quadratic], -3, 3) ** 2
    y[is_sine] = np.sin(y[is_sine] * sampler.log_uniform(0.5, 2.5, column_count)[is_sine])
    return standardize_columns(y)


def sample_causal_nodes(sampler: BatchSampler, row_count: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return node values (tasks, nodes, rows), and each node's weight as a parent (tasks, nodes, 1).

    The weights are log-normal, so a few hub nodes have many children, as common causes and co-expressed genes do.
    """
    layer_width = max(3, math.ceil(0.35 * column_count) + 1)
    node_count = LAYER_COUNT * layer_width
    nodes = sampler.normal(node_count, row_count)
    roots = nodes[:, :layer_width]
    is_bimodal = sampler.bernoulli(0.1, layer_width)[..., 0]
    roots[is_bimodal] = standardize_columns(
        roots[is_bimodal] + 2.5 * (sampler.rng.random(roots[is_bimodal].shape) < 0.3)
    )
    parent_weights = np.exp(sampler.normal(node_count) * sampler.uniform(0.3, 3))
    correlation_logit, nonlinear_fraction = 1.2 * sampler.normal(), sampler.random() ** 2
    fan_in = sampler.log_uniform(1, 5)
    for layer_start in range(layer_width, node_count, layer_width):
        candidate_weights = parent_weights[:, :layer_start]
        parent_probability = (candidate_weights / candidate_weights.sum(1, keepdims=True)).mT
        edges = sampler.bernoulli(parent_probability * fan_in, layer_width, layer_start) + 0.3 * parent_probability
        signal = standardize_columns((sampler.normal(layer_width, layer_start) * edges) @ nodes[:, :layer_start])
        is_nonlinear = sampler.bernoulli(nonlinear_fraction, layer_width)
        signal = np.where(is_nonlinear, apply_random_nonlinearity(sampler, signal), signal)
        correlation = 1 / (1 + np.exp(-correlation_logit - 1.2 * sampler.normal(layer_width)))
        layer = nodes[:, layer_start : layer_start + layer_width]  # a view, which so far holds only noise
        layer *= np.sqrt(1 - correlation**2)
        layer += correlation * signal
    if column_count >= MIN_COLUMNS_FOR_LATENT_FACTORS:
        _add_latent_factors(sampler, nodes, parent_weights, 0.85 if column_count > 100 else 0.3)
    return np.clip(nodes, -6, 6, out=nodes), parent_weights


def _add_latent_factors(
    sampler: BatchSampler, nodes: np.ndarray, parent_weights: np.ndarray, probability: float
) -> None:
    """With `probability` per task, make the first `nodes` latent factors of all others, as in genes and lab panels.

    Modifies `nodes` and `parent_weights` in place. Factor scales decay as a power law, and the factors become the nodes
    most likely to affect risk. In some tasks, that likelihood does not depend on the factor's scale.
    """
    factor_count = min(MAX_LATENT_FACTORS, nodes.shape[1] // 4)
    has_factors, other_count = sampler.bernoulli(probability), nodes.shape[1] - factor_count
    factor_scale = np.arange(1, factor_count + 1, dtype=np.float32) ** -sampler.uniform(0.3, 0.7)
    shape = other_count, factor_count
    loadings = sampler.normal(*shape) * np.abs(sampler.normal(*shape)) ** sampler.random() * factor_scale
    common_component = standardize_columns(loadings @ nodes[:, :factor_count])
    communality = has_factors / (1 + np.exp(-sampler.uniform(-1, 1.3) - 0.8 * sampler.normal(other_count)))
    other_nodes = nodes[:, factor_count:]
    other_nodes[:] = np.sqrt(communality) * common_component + np.sqrt(1 - communality) * other_nodes
    total_weight = parent_weights.sum(1, keepdims=True)
    parent_weights[:, :factor_count] += has_factors * total_weight * 4 * factor_scale.mT ** sampler.uniform(0, 2)
