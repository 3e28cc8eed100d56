"""The regressors of a Cox model with a main effect for every column."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.stats.follow_up import get_case_weights
from survpfn.stats.scale import MAX_SKEWNESS

LOG_SHIFT = 0.25  # of the mean distance from the origin; a contrast that starts there would rest on a few rows


@dataclass(frozen=True)
class MainEffectDesign:
    """Columns are indices of encoded columns. A missing value sets its column's indicator and no other regressor."""

    linear_columns: np.ndarray
    means: np.ndarray  # (linear columns, 1)
    scales: np.ndarray  # (linear columns, 1): the standard deviation, or the range of a binary column
    is_skewed: np.ndarray  # (linear columns,): whether the column also enters on the log scale
    log_origins: np.ndarray  # (linear columns, 1): the end of a skewed column's short tail, and otherwise NaN
    incomplete_columns: np.ndarray
    level_counts: dict[int, int]  # columns of level codes, which enter as one indicator per level
    omitted_columns: list[int]  # the codes of large factors, where their levels are too many

    @classmethod
    def fit(cls, x: np.ndarray, schema: Schema, outcome: Outcome, max_parameters: int) -> Self | None:
        """Return the design for `x` (encoded columns, rows), or None if it needs over `max_parameters`.

        To fit the limit, the log scales are omitted first. Then ordered factors become linear, and large factors are
        omitted.
        """
        if len(x) > 2 * max_parameters:  # a factor's indicators have at most one redundant column per parameter
            return None
        first_columns = np.searchsorted(schema.variable_indices, np.arange(len(schema.names))).tolist()
        factors = dict(zip(first_columns[len(schema.numeric_names) :], schema.factors, strict=True))
        level_counts = {
            column: factor.level_count or len(factor.levels)
            for column, factor in factors.items()
            if factor.form in ("ordered", "coded")
        }
        incomplete_columns = np.flatnonzero(np.isnan(x.max(1)))
        redundant_count = sum(factor.width > 1 for factor in schema.factors)
        parameter_count = len(x) + len(incomplete_columns) - redundant_count
        expanded_count = parameter_count + sum(count - 2 for count in level_counts.values())
        omitted_columns = []
        if expanded_count > max_parameters:
            level_counts, omitted_columns = {}, np.flatnonzero(schema.level_counts).tolist()
            expanded_count = parameter_count - len(omitted_columns)
        if expanded_count > max_parameters or len(omitted_columns) == len(x):
            return None

        weight = get_case_weights(outcome)
        linear_columns = np.setdiff1d(np.arange(len(x)), [*level_counts, *omitted_columns])
        probabilities = (weight / weight.sum()).astype(np.float32)
        summaries = np.array([_summarize_column(x[column], probabilities) for column in linear_columns], np.float32)
        means, scales, log_origins = summaries.reshape(-1, 3).T[..., None]
        is_skewed = ~np.isnan(log_origins[:, 0]) & (linear_columns < len(schema.numeric_names))
        is_skewed &= expanded_count + is_skewed.sum() <= max_parameters
        return cls(
            linear_columns, means, scales, is_skewed, log_origins, incomplete_columns, level_counts, omitted_columns
        )

    @property
    def parameter_count(self) -> int:
        column_count = len(self.linear_columns) + len(self.incomplete_columns) + int(self.is_skewed.sum())
        return column_count + sum(self.level_counts.values())

    def evaluate_regressors(self, x: np.ndarray) -> np.ndarray:
        """Return the regressors (parameters, rows) of `x` (encoded columns, rows)."""
        linear, origins = x[self.linear_columns], self.log_origins[self.is_skewed]
        relative_distances = (linear[self.is_skewed] - origins) / (self.means[self.is_skewed] - origins)
        values = np.vstack(
            [
                (linear - self.means) / self.scales,
                np.isnan(x[self.incomplete_columns]),
                np.log(relative_distances.clip(0) + LOG_SHIFT),
                *(x[column] == np.arange(count)[:, None] for column, count in self.level_counts.items()),
            ],
            dtype=np.float32,
        )
        if len(self.incomplete_columns):
            values[np.isnan(values)] = 0
        return values


def _summarize_column(values: np.ndarray, probabilities: np.ndarray) -> tuple[float, float, float]:
    """Return the mean, the scale and the log origin of the observed `values`."""
    if np.isnan(values.max()):
        is_observed = ~np.isnan(values)
        if not (total := probabilities @ is_observed):
            return 0, 1, np.nan
        values, probabilities = values[is_observed], probabilities[is_observed] / total
    low, high, mean = values.min(), values.max(), float(probabilities @ values)
    centered = values - mean
    squares = centered * centered * probabilities
    if not (std := float(squares.sum()) ** 0.5) or ((values == low) | (values == high)).all():
        return mean, high - low or 1, np.nan
    skewness = float(squares @ centered) / std**3
    return mean, std, np.nan if abs(skewness) <= MAX_SKEWNESS else low if skewness > 0 else high
