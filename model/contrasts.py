"""The two values of each column that a hazard ratio compares.

Model files store one correction per contrast, so a change in the contrasts or their order needs a new format version.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from survpfn.data.schema import Column, Schema

ROUND_STEPS = np.array([1, 2, 5, 10])


@dataclass(frozen=True)
class ColumnContrast:
    column: Column
    level: str | float
    reference: str | float
    encoded_indices: np.ndarray  # of the encoded columns that it sets
    values: np.ndarray  # (encoded_indices, 2): for `level`, then for `reference`


def iterate_contrasts(schema: Schema) -> Iterator[ColumnContrast]:
    """Yield a round step of each numeric column, and each factor level against the most frequent or lowest one."""
    first_indices = np.searchsorted(schema.variable_indices, np.arange(len(schema.names) + 1))
    for index, column in enumerate(schema.describe_columns()):
        encoded_indices = np.arange(*first_indices[index : index + 2])
        if column.levels:
            values = encode_levels(schema, index, list(column.levels))
            for code, level in enumerate(column.levels[1:], 1):
                yield ColumnContrast(column, level, column.levels[0], encoded_indices, values[:, [code, 0]])
        elif (
            pair := _choose_contrast_values(column, schema.interquartile_range[index], schema.scale[index])
        ) is not None:
            high, low = pair
            values = (pair[None] - schema.centre[index]) / schema.scale[index]
            yield ColumnContrast(column, high, low, encoded_indices, values)


def _choose_contrast_values(column: Column, spread: float, scale: float) -> np.ndarray | None:
    """Return two round values around the typical one, about an interquartile range apart; the higher first."""
    low, high, typical = np.array([column.low, column.high, column.midhinge], float)
    if low >= high:  # only its missingness varies
        return None
    target_step = min(spread or scale, high - low)
    steps = ROUND_STEPS * 10 ** np.floor(np.log10(target_step))
    step = min(max(steps[np.abs(np.log(steps / target_step)).argmin()], column.is_integer), high - low)
    resolution = max(min(step / 2, 10 ** np.floor(np.log10(step))), column.is_integer)
    start = np.clip(np.round((typical - step / 2) / resolution) * resolution, low, high - step)
    return np.array([start + step, start])


def encode_levels(schema: Schema, variable_index: int, levels: list[str]) -> np.ndarray:
    """Return the encoding (the factor's encoded columns, levels)."""
    factor = schema.factors[variable_index - len(schema.numeric_names)]
    values = np.zeros((factor.width, len(levels)), np.float32)
    factor.encode(pd.Series(levels, dtype=object), values)
    return values
