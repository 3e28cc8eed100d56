"""Limits on a cohort's size, which keep a fit and its table within 16 GiB, and on the values of a covariate."""

from collections.abc import Iterator

import numpy as np

from survpfn.common.errors import InputError

MAX_COLUMNS, MAX_ROWS, MAX_CELLS = 1_000_000, 5_000_000, 300_000_000
MAX_SHORT_SIDE = 12_000  # of min(rows, columns): several square matrices of this size must fit in memory

# Stata stores missing values from 1.7e38 (float) or 8.988e307 (double) upwards, and SPSS as -1.797e308.
MIN_SENTINEL_MAGNITUDE = 1e38
# Covariates are encoded in float32, with 7 significant digits. A value that is this many times the range of the other
# values away from them determines the column's scale, at which the model can no longer resolve their differences.
MAX_RELATIVE_DISTANCE = 1e7
MIN_EXTREME_DISTANCE = 500  # exempts columns whose other values are rounding errors or tiny probabilities
CENTRAL_FRACTION = 0.75  # of a column's distinct values, whose range is the unit of MAX_RELATIVE_DISTANCE


def check_size(row_count: int, column_count: int, level_count: int = 0) -> None:
    """Raise `InputError` if a table exceeds a size limit.

    `level_count` is the number of levels in factors that are encoded as one column. They add no cells, but count as
    columns for `MAX_SHORT_SIDE`.
    """
    if (
        row_count > MAX_ROWS
        or column_count > MAX_COLUMNS
        or row_count * column_count > MAX_CELLS
        or min(row_count, column_count + level_count) > MAX_SHORT_SIDE
    ):
        level_text = f" and {level_count:,} levels of large factors" if level_count else ""
        raise InputError(
            f"The cohort has {row_count:,} rows and {column_count:,} columns{level_text}. The limits are "
            f"{MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns, {MAX_CELLS:,} cells, and {MAX_SHORT_SIDE:,} for the smaller "
            "of rows and columns, where each level of a factor counts as a column. Sample the rows or select columns."
        )


def get_sentinel_mask(values: np.ndarray, reference_magnitude: np.ndarray | float) -> np.ndarray:
    """Return which `values` are as large as Stata's and SPSS's missing values, and far above `reference_magnitude`."""
    is_ordinary_scale = reference_magnitude < MIN_SENTINEL_MAGNITUDE / MAX_RELATIVE_DISTANCE
    return (np.abs(values) >= MIN_SENTINEL_MAGNITUDE) & is_ordinary_scale


def find_extreme_values(sorted_block: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index of each column that has values extreme enough to remove its effect, and those values.

    `sorted_block` is (columns, rows), with each column in ascending order and NaN last.
    """
    with np.errstate(all="ignore"):
        gaps = np.diff(sorted_block, axis=1)
        min_gap = gaps.min(1, where=gaps > 0, initial=np.inf)
        low, high = np.fmin.reduce(sorted_block, 1, initial=np.inf), np.fmax.reduce(sorted_block, 1, initial=-np.inf)
        # A necessary condition, which excludes nearly all columns of a wide table without a loop.
        is_candidate = high - low > np.maximum(MAX_RELATIVE_DISTANCE * min_gap, MIN_EXTREME_DISTANCE)
    is_candidate |= np.maximum(-low, high) >= MIN_SENTINEL_MAGNITUDE
    for index in np.flatnonzero(is_candidate):
        values = sorted_block[index, np.append(True, gaps[index] > 0)]
        if len(extreme_values := values[_get_extreme_mask(values)]):
            yield int(index), extreme_values


def _get_extreme_mask(values: np.ndarray) -> np.ndarray:
    """Return which of the distinct, sorted `values` are extreme. Frequencies are ignored: a code may fill most rows."""
    magnitudes = np.abs(values)
    if len(ordinary_magnitudes := magnitudes[magnitudes < MIN_SENTINEL_MAGNITUDE]):
        mask = get_sentinel_mask(values, ordinary_magnitudes.max())
    else:
        mask = np.zeros(len(values), bool)
    remaining = values[~mask]
    if (central_count := int(CENTRAL_FRACTION * len(remaining))) < 2:
        return mask
    with np.errstate(all="ignore"):
        ranges = remaining[central_count - 1 :] - remaining[: 1 - central_count]
        start = ranges.argmin()
        max_distance = max(MAX_RELATIVE_DISTANCE * ranges[start], MIN_EXTREME_DISTANCE)
        low, high = remaining[start] - max_distance, remaining[start + central_count - 1] + max_distance
    return mask | (values < low) | (values > high)
