"""Multiple imputation at prediction, for columns that were rarely missing in the cohort.

For a column that was often missing, the fit has estimated the effect of missingness. For the others, the curve is the
mean over imputations given the row's other columns: from a multivariate normal model of the columns' linear basis
functions, and for binary columns and factors from the level probabilities of that linear model. See docs/terms.md.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import pandas as pd
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.special import ndtri

from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.model.missing.covariance import regularize_covariance
from survpfn.model.threads import map_in_parallel, split_into_tiles
from survpfn.stats.follow_up import get_case_weights
from survpfn.stats.kaplan_meier import estimate_nelson_aalen
from survpfn.stats.scale import (
    CovariateScale,
    EmpiricalDistribution,
    argsort_float32,
    deserialize_scales,
    serialize_scales,
)

IMPUTATION_COUNT = 32
MAX_MISSING_FRACTION = 0.01  # above it, the fit has estimated the effect of missingness
LOG_RANK_THRESHOLD = 4.0  # above it, even rare missingness is informative and keeps its estimated effect
MAX_STRONG_COLUMNS, ROWS_PER_STRONG_COLUMN, MIN_STRONG_COLUMNS = 48, 6, 12
# Weak columns matter together, as when a panel of correlated markers is missing.
MAX_COLUMNS = 1024  # bounds the stored covariance at 8 MB
NEGLIGIBLE_EFFECT = 0.01  # the largest standard deviation that the omitted columns can add to the log hazard
ROWS_PER_PAIRWISE_COLUMN = 50  # with this many rows each, weak columns get pairwise covariances too
# With more missing variables, imputations use a Cholesky factor, which is far cheaper than the symmetric square root.
MAX_SYMMETRIC_ROOT_VARIABLES = MAX_STRONG_COLUMNS + MIN_STRONG_COLUMNS
RIDGE = 1e-5  # relative to each variance; a factor's indicators are collinear


@dataclass(frozen=True)
class Imputer:
    columns: np.ndarray  # indices of encoded columns: the strongest, their best proxies, and then the weak ones
    variable: np.ndarray  # per column, as are the next two
    is_imputed: np.ndarray
    scales: list[CovariateScale]
    mean: np.ndarray  # of the linear basis functions
    covariance: np.ndarray
    relative_variances: np.ndarray  # per column: the variance of the imputations' mean / the variance between them
    is_left_truncated: bool  # if so, the cohort's rows represent those at risk at any start, not only at time 0

    @classmethod
    def fit(cls, x: np.ndarray, schema: Schema, outcome: Outcome, effect_sizes: np.ndarray) -> Self:
        """`x` is (encoded columns, rows), and `effect_sizes` is (encoded columns,)."""
        variable = schema.variable_indices
        widths = np.bincount(variable, np.where(schema.level_counts > 0, np.inf, 1))  # level codes are not numbers
        strong_columns = _select_strong_columns(x, variable, widths, effect_sizes)
        columns = np.append(strong_columns, _select_weak_columns(variable, widths, effect_sizes, strong_columns))
        x, variable = _mask_unknown_levels(x[columns], variable[columns]), variable[columns]
        strong_count = len(strong_columns)
        weight, is_left_truncated = _compute_subject_weights(x[:strong_count], outcome)
        effective_size = weight.sum() ** 2 / (weight @ weight)
        weight = weight * (effective_size / weight.sum())
        is_uniform = bool(np.ptp(weight) == 0)
        scales = list(
            map_in_parallel(
                lambda values: CovariateScale.from_distribution(_build_distribution(values, weight, is_uniform)),
                list(x),
            )
        )
        mean, extended_covariance, missing_fractions = _compute_moments(
            x, scales, weight / effective_size, strong_count
        )
        pairwise_count = max(strong_count, int(effective_size / ROWS_PER_PAIRWISE_COLUMN))
        is_pairwise = np.isin(variable, variable[:pairwise_count])
        covariance = regularize_covariance(
            extended_covariance[: len(x), : len(x)],
            np.where(is_pairwise, -1, variable),
            effective_size,
            max(1, int(effective_size / ROWS_PER_STRONG_COLUMN)),
        )
        strong_terms = np.r_[:strong_count, len(x) : len(extended_covariance)]
        nonlinear_r2 = _compute_nonlinear_r2(extended_covariance[np.ix_(strong_terms, strong_terms)], effective_size)
        columns_per_row = is_pairwise.sum() / effective_size
        relative_variances = np.pad(nonlinear_r2, (0, len(x) - strong_count)) + columns_per_row
        # Shrinkage suppresses the spurious correlations of a small cohort.
        covariance = covariance + np.diag(covariance.diagonal() * columns_per_row)
        is_imputed = missing_fractions < MAX_MISSING_FRACTION
        if (rarely_missing := is_imputed & (missing_fractions > 0)).any():
            is_imputed[rarely_missing] = ~_detect_informative_missingness(np.isnan(x[rarely_missing]), outcome)
        return cls(columns, variable, is_imputed, scales, mean, covariance, relative_variances, is_left_truncated)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a model file stores."""
        return serialize_scales(self.scales) | {
            "columns": np.stack([self.columns, self.variable, self.is_imputed]),
            "centre": self.mean,
            "covariance": self.covariance,
            "doubts": self.relative_variances,
            "from_start": np.array(self.is_left_truncated),
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        columns, variable, is_imputed = arrays["columns"]
        moments = arrays["centre"], arrays["covariance"], arrays["doubts"]
        return cls(columns, variable, is_imputed > 0, deserialize_scales(arrays), *moments, bool(arrays["from_start"]))

    def find_incomplete_rows(self, x: np.ndarray) -> np.ndarray:
        """Return the indices of the rows of `x` (encoded columns, rows) that lack an imputed column."""
        return np.flatnonzero(np.isnan(self._select_values(x)[self.is_imputed]).any(0))

    def impute_rows(self, x: np.ndarray) -> np.ndarray:
        """Return consecutive completed copies of each row of `x`: (encoded columns, rows * IMPUTATION_COUNT)."""
        values = self._select_values(x)
        linear_basis = np.array(
            [scale.to_linear_scale(column) for scale, column in zip(self.scales, values, strict=True)]
        )
        centered = linear_basis - self.mean[:, None]
        completed = np.repeat(x[..., None], IMPUTATION_COUNT, 2)
        is_binary = np.array([scale.is_binary for scale in self.scales], bool)
        is_discrete = is_binary | (np.bincount(self.variable)[self.variable] > 1)
        linear_imputations = np.empty((*values.shape, IMPUTATION_COUNT))
        patterns, row_patterns = np.unique(np.isnan(values), axis=1, return_inverse=True)
        for pattern_index, missing_mask in enumerate(patterns.T):
            rows, targets = (
                np.flatnonzero(row_patterns == pattern_index),
                np.flatnonzero(missing_mask & self.is_imputed),
            )
            means, noise = self._condition_on_observed(centered[:, rows], missing_mask)
            linear_imputations[np.ix_(targets, rows)] = means[..., None] + noise[:, None]
            _, uniforms = _generate_stratified_points(len(targets))
            for variable in np.unique(self.variable[targets[is_discrete[targets]]]):
                members = np.flatnonzero(self.variable[targets] == variable)
                scales = [self.scales[target] for target in targets[members]]
                index = np.ix_(self.columns[targets[members]], rows)
                completed[index] = _sample_levels(scales, means[members], uniforms[members[0]])
        is_numeric_target = np.isnan(values) & (self.is_imputed & ~is_discrete)[:, None]
        for target in np.flatnonzero(is_numeric_target.any(1)):
            row_mask, scale = is_numeric_target[target], self.scales[target]
            completed[self.columns[target], row_mask] = scale.from_linear_scale(linear_imputations[target, row_mask])
        return completed.reshape(len(x), -1)

    def _condition_on_observed(self, centered: np.ndarray, missing_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the missing imputed columns' means (targets, rows) and deviations (targets, IMPUTATION_COUNT).

        In terms of the precision matrix, the cost is cubic only in the number of missing columns.
        """
        is_target, missing_rows = self.is_imputed[missing_mask], self._precision[missing_mask]
        precision = missing_rows.compress(missing_mask, 1)
        factor = cholesky(precision, check_finite=False)
        shifts = cho_solve((factor, False), missing_rows @ np.where(missing_mask[:, None], 0, centered))
        means = (self.mean[missing_mask, None] - shifts)[is_target]
        if len(np.unique(self.variable[missing_mask])) > MAX_SYMMETRIC_ROOT_VARIABLES:
            return means, solve_triangular(factor, _generate_stratified_points(len(factor))[0])[is_target]
        eigenvalues, eigenvectors = np.linalg.eigh(np.linalg.inv(precision)[np.ix_(is_target, is_target)])
        normals, _ = _generate_stratified_points(len(means))
        return means, (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T @ normals

    def get_relative_variance(self, x: np.ndarray) -> np.ndarray:
        """Return, for each row of `x`, the largest `relative_variances` entry of its missing imputed columns, or 0."""
        return (np.isnan(self._select_values(x)) * (self.is_imputed * self.relative_variances)[:, None]).max(0)

    @cached_property
    def _precision(self) -> np.ndarray:
        return np.linalg.inv(self.covariance)

    def _select_values(self, x: np.ndarray) -> np.ndarray:
        return _mask_unknown_levels(x[self.columns], self.variable)


def _detect_informative_missingness(missing_mask: np.ndarray, outcome: Outcome) -> np.ndarray:
    """Return, for each column of `missing_mask` (columns, rows), whether its log-rank statistic is significant."""
    weight, hazard = (
        get_case_weights(outcome),
        estimate_nelson_aalen(outcome.time, outcome.event, outcome.entry, outcome.weight),
    )
    observed = missing_mask @ (weight * (outcome.event > 0))
    expected = missing_mask @ (weight * (hazard(outcome.time) - hazard(outcome.entry) * (outcome.entry > 0)))
    return (observed - expected) ** 2 > LOG_RANK_THRESHOLD * np.maximum(expected, 1)


def _compute_moments(
    x: np.ndarray, scales: list[CovariateScale], weights: np.ndarray, square_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the linear basis functions' means, the covariance of them and their squares, and the missing fractions.

    `weights` (rows,) sums to 1. Only the first `square_count` columns are squared.
    """
    column_count = len(x)

    def sum_tile(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        tile_weights, missing_mask = weights[rows].astype(np.float32), np.isnan(x[:, rows])
        values = np.ones((column_count + square_count + 1, len(tile_weights)), np.float32)
        for column, scale in enumerate(scales):
            values[column] = scale.to_linear_scale(x[column, rows])
        values[:column_count][missing_mask] = 0
        np.square(values[:square_count], out=values[column_count:-1])
        values *= np.sqrt(tile_weights)
        return values @ values.T, missing_mask @ tile_weights

    tile_sums = map_in_parallel(sum_tile, split_into_tiles(len(weights)))
    sums, missing_fractions = (np.sum(parts, 0, dtype=float) for parts in zip(*tile_sums, strict=True))
    means = sums[-1, :-1]
    covariance = sums[:-1, :-1] - np.outer(means, means)
    return means[:column_count], covariance + np.diag(RIDGE * sums.diagonal()[:-1] + 1e-9), missing_fractions


def _compute_nonlinear_r2(extended_covariance: np.ndarray, effective_size: float) -> np.ndarray:
    """Return each column's adjusted partial R^2 on the other columns' squares, given their linear basis functions."""
    column_count = len(extended_covariance) // 2
    linear_precision = np.linalg.inv(extended_covariance[:column_count, :column_count])
    full_precision = np.linalg.inv(extended_covariance)
    linear, square = np.arange(column_count), np.arange(column_count) + column_count
    # Marginalizing a column's square out of the precision matrix leaves the regression on the other squares.
    precision = full_precision[linear, linear] - full_precision[linear, square] ** 2 / full_precision[square, square]
    return (1 - linear_precision.diagonal() / precision - column_count / effective_size).clip(0, 1)


def _select_strong_columns(
    x: np.ndarray, variable: np.ndarray, widths: np.ndarray, effect_sizes: np.ndarray
) -> np.ndarray:
    """Return the encoded columns of the strongest variables, and of their proxies.

    `widths` has each variable's number of columns. The count is limited by the number of rows, since more pairwise
    covariances would disclose them.
    """
    max_columns = int(np.clip(x.shape[1] // ROWS_PER_STRONG_COLUMN, MIN_STRONG_COLUMNS, MAX_STRONG_COLUMNS))
    ranked = np.argsort(-np.bincount(variable, effect_sizes), kind="stable")
    ranked = ranked[widths[ranked] <= max_columns]
    selected = ranked[np.cumsum(widths[ranked]) <= max_columns]
    if len(selected) < len(ranked):
        strong_mask = np.isin(variable, selected[:MIN_STRONG_COLUMNS])
        unselected_mask = np.isin(variable, ranked[len(selected) :])
        correlations = _compute_squared_correlations(x, strong_mask)[:, unselected_mask]
        selected = np.append(selected, np.unique(variable[unselected_mask][correlations.argmax(1)]))
    return _get_encoded_columns(variable, selected)


def _select_weak_columns(
    variable: np.ndarray, widths: np.ndarray, effect_sizes: np.ndarray, strong_columns: np.ndarray
) -> np.ndarray:
    """Return the other encoded columns by decreasing effect, until the rest are negligible even if collinear."""
    effects = np.sqrt(np.bincount(variable, effect_sizes))
    ranked = np.argsort(-effects, kind="stable")
    ranked = ranked[np.isfinite(widths[ranked]) & ~np.isin(ranked, variable[strong_columns])]
    is_relevant = np.cumsum(effects[ranked][::-1])[::-1] > NEGLIGIBLE_EFFECT
    is_within_limit = np.cumsum(widths[ranked]) <= MAX_COLUMNS - len(strong_columns)
    return _get_encoded_columns(variable, ranked[is_relevant & is_within_limit])


def _get_encoded_columns(variable: np.ndarray, selected: np.ndarray) -> np.ndarray:
    """Return the columns of the `selected` variables, in that order. `variable` (encoded columns,) is ascending."""
    starts, stops = np.searchsorted(variable, selected), np.searchsorted(variable, selected, "right")
    return np.concatenate([np.zeros(0, int), *map(np.arange, starts, stops, strict=True)])


def _compute_squared_correlations(x: np.ndarray, strong_mask: np.ndarray) -> np.ndarray:
    """Return the squared correlations (strong columns, columns), up to a factor per strong column."""
    sums, squares, products = np.zeros(len(x)), np.zeros(len(x)), np.zeros((strong_mask.sum(), len(x)))
    for rows in split_into_tiles(x.shape[1]):
        values = np.nan_to_num(x[:, rows])
        sums += values.sum(1)
        squares += np.einsum("cr,cr->c", values, values)
        products += values[strong_mask] @ values.T
    return (products - np.outer(sums[strong_mask], sums) / x.shape[1]) ** 2 / (squares - sums**2 / x.shape[1] + 1e-12)


def _mask_unknown_levels(x: np.ndarray, variable: np.ndarray) -> np.ndarray:
    """Set a factor's indicators in `x` to NaN, in place, in the rows where all are 0. Return `x`."""
    for variable_index in np.flatnonzero(np.bincount(variable) > 1):
        indicators = np.flatnonzero(variable == variable_index)
        x[np.ix_(indicators, ~x[indicators].any(0))] = np.nan
    return x


def _compute_subject_weights(x: np.ndarray, outcome: Outcome) -> tuple[np.ndarray, bool]:
    """Return case weights in which the segments of a split row count once, and whether any row is left-truncated."""
    weight = get_case_weights(outcome).astype(float)
    if not outcome.is_left_truncated or not len(x):
        return weight, outcome.is_left_truncated
    codes = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(x.T), index=False))[0]
    continuation_counts = np.bincount(np.array(outcome.find_continuation_codes(codes), int), minlength=codes.max() + 1)
    is_left_truncated = bool(continuation_counts.sum() < np.count_nonzero(outcome.entry))
    return weight * (1 - continuation_counts / np.bincount(codes))[codes], is_left_truncated


def _build_distribution(values: np.ndarray, weight: np.ndarray, is_uniform: bool) -> EmpiricalDistribution:
    observed_count = len(values) - np.count_nonzero(np.isnan(values))
    if is_uniform:  # sort is several times faster than argsort
        return EmpiricalDistribution.from_sorted_values(np.sort(values)[:observed_count], weight[:observed_count])
    order = argsort_float32(values)[:observed_count]
    order = order[weight[order] > 0]
    return EmpiricalDistribution.from_sorted_values(values[order], weight[order])


def _sample_levels(scales: list[CovariateScale], means: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Return imputations (columns, rows, IMPUTATION_COUNT) of a binary column or of a factor's indicators.

    `means` (columns, rows) holds the conditional means of their linear basis functions.
    """
    midpoint, half_range = np.array(
        [[(scale.quantiles[0] + scale.quantiles[-1]) / 2, scale.spread] for scale in scales]
    ).T[..., None]
    expected = np.array([scale.mean + scale.spread * mean for scale, mean in zip(scales, means, strict=True)])
    probabilities = ((expected - midpoint) / (2 * half_range) + 0.5).clip(1e-6, 1)
    cdf = np.cumsum(probabilities / probabilities.sum(0) if len(scales) > 1 else probabilities, 0)[..., None]
    is_set = np.diff(uniforms < cdf, axis=0, prepend=False)
    return midpoint[..., None] + half_range[..., None] * (2.0 * is_set - 1)


@lru_cache(64)
def _generate_stratified_points(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return normal and uniform points (dimensions, IMPUTATION_COUNT) that form a Latin hypercube."""
    from scipy.stats import qmc  # slow to import, and only incomplete rows need it

    ranks = qmc.Sobol(dimensions, seed=0).random(IMPUTATION_COUNT).argsort(0).argsort(0).T
    uniforms = (ranks + 0.5) / IMPUTATION_COUNT
    # Each stratum's mean, which keeps more of the tails than its median.
    density = np.exp(-(ndtri(np.arange(IMPUTATION_COUNT + 1) / IMPUTATION_COUNT) ** 2) / 2)
    normals = -np.diff(density)
    return (normals / normals.std())[ranks], uniforms
