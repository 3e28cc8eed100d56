"""The empirical distribution of a covariate, and the transforms on which it enters a model linearly.

The transforms are invariant to the covariate's unit and offset, and equivariant to its sign.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

# Equally spaced normal scores resolve the tails as well as the centre.
QUANTILE_LEVELS = ndtr(np.linspace(-3.5, 3.5, 113))
MIN_TAIL_WEIGHT = 3  # beyond the outermost quantiles, so that neither discloses a single patient's value
MAX_SKEWNESS, MAX_KURTOSIS = 1.0, 5.0  # above these, a linear term in the raw value would depend on a few rows
EXTRAPOLATION_FRACTION = 0.25  # of the range: transforms are constant further than this beyond the outermost quantiles
INT32_MAX = np.iinfo(np.int32).max


def argsort_float32(values: np.ndarray) -> np.ndarray:
    """Return `argsort` of float32 `values` along the last axis, over twice as fast as NumPy does.

    Each value's bits and its index are packed into one int64 key, and the keys are sorted.
    """
    bits = values.astype(np.float32, casting="safe", copy=False).view(np.int32)
    monotonic_bits = bits ^ ((bits >> 31) & INT32_MAX)  # a negative float decreases as its bits increase
    monotonic_bits[np.isnan(values)] = INT32_MAX
    keys = np.left_shift(monotonic_bits, 32, dtype=np.int64, order="C")
    keys |= np.arange(values.shape[-1])
    keys.sort()
    keys &= INT32_MAX
    return keys


@dataclass(frozen=True)
class EmpiricalDistribution:
    """The sorted distinct values of a covariate, each with its fraction of the total weight."""

    values: np.ndarray
    probabilities: np.ndarray
    first_indices: np.ndarray  # the index of each value's first occurrence among the sorted rows
    tail_probability: float  # MIN_TAIL_WEIGHT as a fraction of the total weight

    @classmethod
    def from_sorted_values(cls, sorted_values: np.ndarray, weight: np.ndarray) -> Self:
        """Return the distribution of `sorted_values` (rows,), which holds no NaN, under `weight` (rows,)."""
        if not len(sorted_values):
            sorted_values, weight = np.zeros(1), np.ones(1)
        is_first = np.append([True], sorted_values[1:] > sorted_values[:-1])
        first_indices, total_weight = np.flatnonzero(is_first), weight.sum()
        mass, duplicate_indices = weight[first_indices], np.flatnonzero(~is_first)
        if len(duplicate_indices) > len(first_indices):
            mass = np.add.reduceat(weight, first_indices)
        else:  # reduceat is slow for many short runs
            np.add.at(mass, duplicate_indices - np.arange(1, len(duplicate_indices) + 1), weight[duplicate_indices])
        tail_probability = min(MIN_TAIL_WEIGHT / total_weight, 0.25)
        return cls(sorted_values[first_indices].astype(float), mass / total_weight, first_indices, tail_probability)

    @cached_property
    def mid_ranks(self) -> np.ndarray:
        """P(X < value) + P(X = value) / 2 for each value."""
        return np.cumsum(self.probabilities) - self.probabilities / 2


@dataclass(frozen=True)
class CovariateScale:
    """The quantiles and moments of a covariate, which define its transforms."""

    quantiles: np.ndarray
    normal_scores: np.ndarray  # at the quantiles
    mean: float
    spread: float  # the standard deviation, or half the range of a binary covariate
    uses_normal_scores: bool  # whether the linear term uses the normal score, as it does for a skewed covariate

    @classmethod
    def from_distribution(cls, distribution: EmpiricalDistribution) -> Self:
        """Return the scale of a covariate with this `distribution`."""
        values, probabilities, ranks = distribution.values, distribution.probabilities, distribution.mid_ranks
        mean = float(probabilities @ values)
        if len(values) <= 2:  # the effect of a binary covariate does not shrink with its prevalence
            half_range = float(values[-1] - values[0]) / 2
            quantiles = np.interp(QUANTILE_LEVELS, ranks, values)
            return cls(quantiles, ndtri(QUANTILE_LEVELS), mean, half_range or 1.0, False)
        levels = QUANTILE_LEVELS.clip(
            max(distribution.tail_probability, ranks[0]), min(1 - distribution.tail_probability, ranks[-1])
        )
        centred = values - mean
        squares = probabilities * centred * centred
        spread = float(np.sqrt(squares.sum()))
        skewness, kurtosis = squares @ centred / spread**3, squares @ (centred * centred) / spread**4
        uses_normal_scores = bool(abs(skewness) > MAX_SKEWNESS or kurtosis > MAX_KURTOSIS)
        return cls(np.interp(levels, ranks, values), ndtri(levels), mean, spread, uses_normal_scores)

    @property
    def median(self) -> float:
        return self.quantiles[len(self.quantiles) // 2]

    @cached_property
    def is_binary(self) -> bool:
        """Whether the covariate is binary. The `spread` of any other is well below half its range."""
        return not self.uses_normal_scores and bool(
            np.isclose(2 * self.spread, self.quantiles[-1] - self.quantiles[0], 1e-3, 0)
        )

    def standardize_values(self, x: np.ndarray) -> np.ndarray:
        """Return (x - mean) / spread, with `x` clipped to the extrapolation range."""
        low, high = float(self.quantiles[0]), float(self.quantiles[-1])
        margin = EXTRAPOLATION_FRACTION * (high - low)
        values = x.clip(low - margin, high + margin) - self.mean
        values /= self.spread
        return values

    def to_linear_scale(self, x: np.ndarray) -> np.ndarray:
        """Return the linear term of `x`: its normal score if `uses_normal_scores`, else its standardised value."""
        return (
            np.interp(x, self.quantiles, self.normal_scores).astype(np.float32)
            if self.uses_normal_scores
            else self.standardize_values(x)
        )

    def from_linear_scale(self, linear_values: np.ndarray) -> np.ndarray:
        """Return the inverse of `to_linear_scale`, clipped to the outermost quantiles."""
        return np.interp(linear_values, self.to_linear_scale(self.quantiles), self.quantiles)

    def to_log_scale(self, x: np.ndarray) -> np.ndarray:
        """Return the log distance of `x` from a point just beyond the short tail, which is 0 at the median.

        For a right-skewed laboratory value, that point approximates the value's zero.
        """
        sign = 1 if self.mean > self.median else -1
        signed_quantiles = (sign * self.quantiles[::sign]).astype(np.float32)
        quantile_distances = signed_quantiles - signed_quantiles[0]
        offset = quantile_distances[quantile_distances > 0][:4].max(initial=1e-30)
        distance = (sign * x - signed_quantiles[0]).clip(0, (1 + EXTRAPOLATION_FRACTION) * quantile_distances[-1])
        return np.log((distance + offset) / (quantile_distances[len(quantile_distances) // 2] + offset))


def serialize_scales(scales: list[CovariateScale]) -> dict[str, np.ndarray]:
    """Return `scales` as arrays, under the keys that model files store."""
    return {
        "quantiles": np.array([scale.quantiles for scale in scales]),
        "normal_scores": np.array([scale.normal_scores for scale in scales]),
        "moments": np.array([(scale.mean, scale.spread, scale.uses_normal_scores) for scale in scales]),
    }


def deserialize_scales(arrays: dict[str, np.ndarray]) -> list[CovariateScale]:
    """Return the scales that `serialize_scales` turned into `arrays`."""
    records = zip(arrays["quantiles"], arrays["normal_scores"], arrays["moments"].tolist(), strict=True)
    return [
        CovariateScale(quantiles, normal_scores, mean, spread, bool(uses_normal_scores))
        for quantiles, normal_scores, (mean, spread, uses_normal_scores) in records
    ]
