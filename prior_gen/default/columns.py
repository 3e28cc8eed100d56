"""Observed columns from causal nodes: continuous, rounded, binary and one-hot, with missing values."""

from dataclasses import dataclass

import numpy as np

from survpfn.prior_gen.sampler import BatchSampler, approximate_normal_cdf, gather_columns, standardize_columns

EXACT_COX_PROBABILITY = 0.25
WIDE_COLUMN_THRESHOLD = 128  # tables with more columns are mostly assays, with few binary or categorical variables


@dataclass(frozen=True)
class SampledColumns:
    x: np.ndarray  # (tasks, columns, rows): the observed values
    risk_features: np.ndarray  # (tasks, columns, rows): the transform of each column that enters the risk score
    variable: np.ndarray  # (tasks, columns): the index of each column's variable
    is_one_hot: np.ndarray  # (tasks, columns, 1): the column indicates one level of a factor
    is_binary: np.ndarray  # (tasks, columns, 1)
    effect_scale: np.ndarray  # (tasks, columns, 1)
    is_exact_cox: np.ndarray  # (tasks, 1, 1): a linear Cox model of `x` is correctly specified


def sample_columns(sampler: BatchSampler, nodes: np.ndarray, column_count: int) -> SampledColumns:
    """Return `column_count` columns that observe a random subset of `nodes` (tasks, nodes, rows)."""
    is_narrow = column_count <= WIDE_COLUMN_THRESHOLD
    is_clinical = sampler.bernoulli(1.0 if is_narrow else 0.3)
    factor_probability = is_clinical * min(1.0, WIDE_COLUMN_THRESHOLD / 4 / column_count)
    variable, is_one_hot = _sample_factor_layout(sampler, column_count, factor_probability)
    node_order = sampler.random(nodes.shape[1])[..., 0].argsort(1)
    latent = gather_columns(nodes, gather_columns(node_order, variable))
    binary_fraction = is_clinical * sampler.bernoulli(0.85) * sampler.random() ** 0.8
    is_binary = sampler.bernoulli(binary_fraction, column_count) & ~is_one_hot
    is_discrete = is_one_hot | is_binary

    is_exact_cox = sampler.bernoulli(EXACT_COX_PROBABILITY * is_narrow)
    x = _transform_marginals(sampler, latent, ~(is_discrete | (is_exact_cox & sampler.bernoulli(0.6)))[..., 0])
    binary_mask, one_hot_mask = is_binary[..., 0], is_one_hot[..., 0]
    x[binary_mask] = latent[binary_mask] > (sampler.uniform(0.5, 1.7) * sampler.normal(column_count))[binary_mask]
    lower, upper = _sample_level_quantiles(sampler, variable, is_one_hot)
    quantile = approximate_normal_cdf(latent[one_hot_mask])
    x[one_hot_mask] = (quantile >= lower[one_hot_mask]) & (quantile < upper[one_hot_mask])

    risk_features = np.clip(standardize_columns(x), -5, 5)
    # Partly undo the standardization: the hazard ratio of an indicator need not grow as its prevalence falls.
    risk_features *= np.where(is_discrete, (2 * x.std(2, keepdims=True)) ** sampler.uniform(0.3, 1), 1)
    uses_latent = (sampler.bernoulli(0.6, column_count) & ~is_discrete & ~is_exact_cox)[..., 0]
    risk_features[uses_latent] = latent[uses_latent]
    _insert_missing_values(sampler, x, risk_features, nodes, ~is_one_hot)
    effect_scale = _sample_effect_scales(sampler, variable, is_one_hot)
    return SampledColumns(x, risk_features, variable, is_one_hot, is_binary, effect_scale, is_exact_cox)


def _sample_factor_layout(
    sampler: BatchSampler, column_count: int, probability_scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's variable index (tasks, columns), and whether it is one-hot (tasks, columns, 1)."""
    level_counts = np.where(
        sampler.bernoulli(0.08, column_count),
        sampler.log_uniform(6, 80, column_count),
        3 + 1.2 * sampler.exponential(column_count),
    ).astype(int)
    factor_probability = probability_scale * sampler.bernoulli(0.7) * sampler.uniform(0, 0.45)
    is_factor = sampler.bernoulli(factor_probability, column_count) & (level_counts < column_count)
    end_indices = np.cumsum(np.where(is_factor, level_counts, 1)[..., 0], axis=1)
    variable = np.stack([np.searchsorted(ends, np.arange(column_count), side="right") for ends in end_indices])
    return variable, gather_columns(is_factor, variable)


def _sample_level_quantiles(
    sampler: BatchSampler, variable: np.ndarray, is_one_hot: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper quantile (tasks, columns, 1) of its node that each factor level covers."""
    mass = np.exp(sampler.normal(variable.shape[1]) * sampler.uniform(0.2, 1.3)).astype(float) * is_one_hot
    cumulative_mass = np.cumsum(mass, axis=1)
    start_indices, end_indices = (
        np.stack([np.searchsorted(indices, indices, side) for indices in variable]) for side in ("left", "right")
    )
    offset = gather_columns(cumulative_mass - mass, start_indices)
    factor_mass = gather_columns(cumulative_mass, end_indices - 1) - offset + 1e-9
    return (cumulative_mass - mass - offset) / factor_mass, (cumulative_mass - offset) / factor_mass + 1e-6


def _transform_marginals(sampler: BatchSampler, latent: np.ndarray, eligible_mask: np.ndarray) -> np.ndarray:
    """Return `latent` with some columns in `eligible_mask` skewed, uniform, cut at a detection limit, or rounded."""
    x, column_count = latent.copy(), latent.shape[1]

    def sample_mask(probability: float | np.ndarray) -> np.ndarray:
        return sampler.bernoulli(probability, column_count)[..., 0] & eligible_mask

    is_skewed, is_uniform = sample_mask(sampler.uniform(0, 0.8)), sample_mask(0.12)
    is_floored, is_rounded = sample_mask(0.1), sample_mask(0.25)
    x[is_skewed] = standardize_columns(np.exp(latent[is_skewed] * sampler.uniform(0.2, 1.4, column_count)[is_skewed]))
    x[is_uniform] = 3.5 * approximate_normal_cdf(latent[is_uniform]) - 1.75
    x[is_floored] = np.maximum(x[is_floored], sampler.uniform(-0.8, 0.5, column_count)[is_floored])
    x[is_rounded] = np.round(x[is_rounded] * sampler.log_uniform(0.7, 5, column_count)[is_rounded])
    return x


def _insert_missing_values(
    sampler: BatchSampler, x: np.ndarray, risk_features: np.ndarray, nodes: np.ndarray, eligible_mask: np.ndarray
) -> None:
    """Set values of `x` to NaN in place, completely at random or depending on one node per task.

    In some columns missingness is informative: `risk_features` takes a constant value where `x` is missing.
    """
    column_count = x.shape[1]
    task_has_missing = sampler.bernoulli(0.3)
    has_missing = (task_has_missing & sampler.bernoulli(sampler.uniform(0.1, 1), column_count) & eligible_mask)[..., 0]
    cause = gather_columns(nodes, sampler.categorical(np.ones_like(nodes[..., :1]), 1))[np.nonzero(has_missing)[0], 0]
    coefficient = (2 * sampler.bernoulli(0.5, column_count)).astype(np.float32)[has_missing]
    propensity = cause * coefficient + sampler.rng.standard_normal(cause.shape, np.float32)
    missing_rate = sampler.log_uniform(0.01, 0.6, column_count)[has_missing]
    is_missing = approximate_normal_cdf(propensity / np.sqrt(1 + coefficient**2)) < missing_rate
    x[has_missing] = np.where(is_missing, np.nan, x[has_missing])
    is_informative = is_missing & sampler.bernoulli(0.3, column_count)[has_missing]
    missing_effect = sampler.normal(column_count)[has_missing]
    risk_features[has_missing] = np.where(is_informative, missing_effect, risk_features[has_missing])


def _sample_effect_scales(sampler: BatchSampler, variable: np.ndarray, is_one_hot: np.ndarray) -> np.ndarray:
    """Return the scale (tasks, columns, 1) of each column's effect: dense or sparse, and equal within a factor."""
    column_count = variable.shape[1]
    density = np.where(sampler.bernoulli(0.6), 1, sampler.log_uniform(min(0.5, 2 / column_count), 1))
    magnitude = np.exp(sampler.normal(column_count) * sampler.uniform(0.1, 1.3))
    scale = magnitude * (sampler.bernoulli(density, column_count) + 0.02)
    factor_multiplier = np.where(is_one_hot, gather_columns(sampler.uniform(0, 1.2, column_count), variable), 1)
    return (gather_columns(scale, variable) * factor_multiplier).astype(np.float32)
