"""Risk scores as random functions of the columns and of the latent nodes."""

from dataclasses import dataclass

import numpy as np

from survpfn.prior_gen.default.columns import SampledColumns
from survpfn.prior_gen.default.graph import apply_random_nonlinearity
from survpfn.prior_gen.sampler import BatchSampler, gather_columns, standardize_columns

RARE_PREVALENCE = 0.1


@dataclass(frozen=True)
class RiskScores:
    """Each field has shape (tasks, 1, rows)."""

    main: np.ndarray  # standardized
    time_varying: np.ndarray  # standardized; its coefficient changes with time
    rare_indicators: np.ndarray  # the sum of the log hazard ratios of rare binary values and factor levels


def sample_risk_scores(
    sampler: BatchSampler, nodes: np.ndarray, parent_weights: np.ndarray, columns: SampledColumns
) -> RiskScores:
    """Sample a linear score of `columns` and, unless the task is exactly Cox, latent and nonlinear components."""
    features, effect_scale = columns.risk_features, columns.effect_scale
    column_count = features.shape[1]

    def project_randomly(x: np.ndarray, scale: np.ndarray, count: int = 1) -> np.ndarray:
        return standardize_columns((scale.mT * sampler.normal(count, x.shape[1])) @ x)

    def combine_terms(terms: np.ndarray) -> np.ndarray:
        """Sum `terms` with heavy-tailed weights, each the product of two normal variables."""
        return project_randomly(terms, sampler.normal(terms.shape[1]))

    def sample_features(count: int, weights: np.ndarray = effect_scale) -> np.ndarray:
        return gather_columns(features, sampler.categorical(weights, count))

    def sample_threshold_conditions() -> np.ndarray:
        return sample_features(8) * sampler.rademacher(8) > 0.6 * sampler.normal(8)

    is_continuous = ~(columns.is_one_hot | columns.is_binary)
    rules = sample_threshold_conditions() & sample_threshold_conditions()
    rules &= sample_threshold_conditions() | sampler.bernoulli(0.6, 8)
    latent_scale = sampler.spike_and_slab(*((0.6, 0.2, 2.5) if column_count <= 100 else (0.85, 0.7, 6)))
    latent = latent_scale * project_randomly(nodes, parent_weights ** sampler.uniform(0.3, 1))
    additive = sampler.spike_and_slab(0.7, 0.15, 1.5) * project_randomly(
        apply_random_nonlinearity(sampler, features), effect_scale * is_continuous * sampler.normal(column_count)
    )
    products = sampler.spike_and_slab(0.5, 0.1, 1.0) * combine_terms(
        np.clip(sample_features(6) * sample_features(6), -6, 6)
    )
    rule_effects = sampler.spike_and_slab(0.3, 0.15, 2.0) * combine_terms(rules.astype(np.float32))
    ridge_functions = sampler.spike_and_slab(0.25, 0.15, 2.0) * combine_terms(
        apply_random_nonlinearity(sampler, project_randomly(features, effect_scale, 6))
    )
    # An interaction of two columns that need not have main effects.
    uniform_weights = np.ones_like(effect_scale)
    pure_interaction = sampler.spike_and_slab(0.06, 0.5, 5.0) * standardize_columns(
        np.tanh(2 * sample_features(1, uniform_weights) * sample_features(1, uniform_weights))
    )
    nonlinear = latent + additive + products + rule_effects + ridge_functions + pure_interaction
    linear = project_randomly(features, effect_scale)
    risk = np.clip(standardize_columns(linear + ~columns.is_exact_cox * nonlinear), -5, 5)
    is_skewed = sampler.bernoulli(0.35) & ~columns.is_exact_cox
    risk = standardize_columns(risk + is_skewed * sampler.normal() * 0.35 * np.sqrt(1 + risk**2))
    # A time-varying effect most often belongs to a single column, and especially to a binary one such as a treatment.
    single_feature = sample_features(1, (effect_scale + 0.3) * (1 + 2 * columns.is_binary))
    time_varying = np.where(
        sampler.bernoulli(0.7), standardize_columns(single_feature), project_randomly(features, effect_scale)
    )
    return RiskScores(risk, time_varying, _sample_rare_indicator_effects(sampler, columns.x, ~is_continuous))


def _sample_rare_indicator_effects(sampler: BatchSampler, x: np.ndarray, is_discrete: np.ndarray) -> np.ndarray:
    """Return log hazard ratios (tasks, 1, rows) of a few rare indicators: large in any task, and mostly positive."""
    column_count, indicators = x.shape[1], np.nan_to_num(x) * is_discrete
    prevalence = indicators.mean(2, keepdims=True)
    is_rare = is_discrete & (np.minimum(prevalence, 1 - prevalence) < RARE_PREVALENCE)
    effect_probability = sampler.bernoulli(0.85) * np.minimum(0.65, 1.5 / (is_rare.sum(1, keepdims=True) + 1e-9))
    has_effect = is_rare & sampler.bernoulli(effect_probability, column_count)
    log_ratio = has_effect * sampler.log_uniform(0.6, 2.5, column_count) * np.sign(sampler.normal(column_count) + 0.7)
    return log_ratio.mT @ np.abs(indicators - prevalence.round())
