"""Detection of numeric missing-value codes such as -999, which would otherwise be modelled as measurements."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.blocks import get_dtype_kinds, get_text_mask, iter_block_slices, read_block
from survpfn.data.cohort.leakage_screening import LEADING_COLUMN_COUNT
from survpfn.data.limits import find_extreme_values
from survpfn.data.schema import Schema
from survpfn.data.variables import parse_column

REPEATED_NINES = [10**digit_count - 1 for digit_count in range(2, 10)]
# With the related codes for "refused" and "not asked", such as 97, 98, 777 and 888.
MULTI_DIGIT_CODES = [
    code
    for nines in REPEATED_NINES
    for code in (nines, nines - 1, nines - 2, nines // 9 * 8, nines // 9 * 7, nines + 0.9, nines + 0.99)
]
CONVENTIONAL_CODES = np.array([9, -1, -7, -8, -9, *MULTI_DIGIT_CODES, *(-code for code in MULTI_DIGIT_CODES)])
MIN_UNAMBIGUOUS_MAGNITUDE = 999  # a code of this magnitude is reported even if it occurs in only one row
MIN_REFERENCE_VALUES = 10  # fewer values do not determine a column's range
MIN_LOWER_BOUND_FOR_MINUS_ONE = 5  # if the other values start below this, -1 may be a valid value
MAX_NARROW_COLUMNS = 2 * LEADING_COLUMN_COUNT
KEPT_COLUMNS_KEY = "survpfn_kept_columns"  # in `DataFrame.attrs`: the names that were passed to `read_cohort(keep=)`


def find_missing_codes(x: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of each column that contains a likely missing-value code, and the mask of its rows with one.

    A code is a conventional value far outside the column's range, or any value that `find_extreme_values` reports.
    """
    column_indices = np.flatnonzero(get_dtype_kinds(x) == "f")
    is_wide = len(column_indices) > MAX_NARROW_COLUMNS
    for column_slice in iter_block_slices(len(column_indices), len(x)):
        block = read_block(x, column_indices[column_slice])
        extreme_values = dict(find_extreme_values(np.sort(block, 1)))
        for index in sorted({*_find_candidate_columns(block), *extreme_values}):
            extreme_mask = np.isin(block[index], extreme_values.get(index, ()))
            code_mask = extreme_mask | _get_conventional_code_mask(
                np.where(extreme_mask, np.nan, block[index]), is_wide
            )
            if code_mask.any():
                yield x.columns[column_indices[column_slice][index]], code_mask


def reject_missing_codes(table: pd.DataFrame) -> None:
    """Raise `InputError` if an estimator's training table has a conventional code. `Schema.fit` rejects extremes."""
    kinds, kept_names = get_dtype_kinds(table), set(table.attrs.get(KEPT_COLUMNS_KEY, ()))
    column_indices = np.flatnonzero(np.isin(kinds, ["f", "i", "u"]))
    blocks = (
        (table.columns[column_indices[column_slice]], read_block(table, column_indices[column_slice]))
        for column_slice in iter_block_slices(len(column_indices), len(table))
    )
    parsed_columns = (parse_column(table[name]) for name in table.columns[get_text_mask(table)])
    text_blocks = [([values.name], values.to_numpy()[None]) for values in parsed_columns if values.dtype.kind == "f"]
    is_wide = len(column_indices) + len(text_blocks) > MAX_NARROW_COLUMNS
    for names, block in chain(blocks, text_blocks):
        for index in _find_candidate_columns(block):
            if names[index] not in kept_names:
                code_mask = _get_conventional_code_mask(block[index], is_wide)
                _raise_if_coded(code_mask, block[index], names[index], table.index, "column's")


def reject_missing_codes_in_new_rows(table: pd.DataFrame, schema: Schema) -> None:
    """Raise `InputError` if `table` has a conventional code far outside the range of the cohort of `schema`."""
    kept_names, is_wide = set(table.attrs.get(KEPT_COLUMNS_KEY, ())), len(schema.kinds) > MAX_NARROW_COLUMNS
    for column_slice, block in schema.read_numeric_blocks(table):
        for index in _find_candidate_columns(block):
            column = column_slice.start + index
            if schema.kinds[column] != "number" or (name := schema.numeric_names[column]) in kept_names:
                continue
            code_mask = _get_conventional_code_mask(block[index], is_wide, (schema.low[column], schema.high[column]))
            _raise_if_coded(code_mask, block[index], name, table.index, "cohort's")


def _raise_if_coded(code_mask: np.ndarray, values: np.ndarray, name: str, row_labels: pd.Index, owner: str) -> None:
    if code_mask.any():
        row = code_mask.argmax()
        codes = ", ".join(f"{code:.12g}" for code in np.unique(values[code_mask]))
        raise InputError(
            f"Column {name!r}, row {row_labels[row]}: {values[row]:.12g} is far outside the {owner} range, like a code "
            f"for a missing value. Replace {codes} with NaN in this column. If it is a real value, pass "
            "check_missing_codes=False to the estimator or to its set_params."
        )


def _find_candidate_columns(block: np.ndarray) -> list[int]:
    """Return the indices of the columns of `block` (columns, rows) whose minimum or maximum is a conventional code."""
    with np.errstate(invalid="ignore"):  # R's NA is a signalling NaN
        ends = [np.fmin.reduce(block, 1, initial=np.inf), np.fmax.reduce(block, 1, initial=-np.inf)]
    return np.flatnonzero(np.isin(ends, CONVENTIONAL_CODES).any(0)).tolist()


def _get_conventional_code_mask(
    values: np.ndarray, is_wide: bool, value_range: tuple[float, float] | None = None
) -> np.ndarray:
    """Return which `values` are conventional codes far outside `value_range`, by default the range of the others.

    In a wide table, such as gene counts, some outliers equal a code by chance, so only long codes count if `is_wide`.
    """
    conventional_mask = np.isin(values, CONVENTIONAL_CODES)
    if value_range is None:
        reference = values[~conventional_mask & ~np.isnan(values)]
        value_range = (reference.min(), reference.max()) if len(reference) >= MIN_REFERENCE_VALUES else (0, 0)
    low, high = value_range
    if low == high:
        return np.zeros(len(values), bool)
    codes, counts = np.unique(values[conventional_mask], return_counts=True)
    is_outlier = (codes > 2 * high - low + 1) | (codes < 2 * low - high - 1)
    min_lower_bounds = np.where(codes == -1, MIN_LOWER_BOUND_FOR_MINUS_ONE, 0)
    is_outlier |= (codes < 0) & (low >= min_lower_bounds) & ((low > 0) | (-1 not in codes))
    is_long, is_repeated = np.abs(codes) >= MIN_UNAMBIGUOUS_MAGNITUDE, counts > 1
    is_unambiguous = is_long & (is_repeated | (codes < 0)) if is_wide else is_long | is_repeated | (codes < -9)
    return np.isin(values, codes[is_outlier & (is_outlier & is_unambiguous).any()])
