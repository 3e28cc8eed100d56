"""A table's schema as fitted: the columns that are used, and their numeric encoding."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api import types

from survpfn.common.errors import InputError
from survpfn.common.formats import Record
from survpfn.data.blocks import convert_arrow_columns, get_dtype_kinds, iter_block_slices, read_block
from survpfn.data.cells.text import format_list, normalize_cell_text
from survpfn.data.factor import UNSEEN_CODE, Factor
from survpfn.data.limits import MAX_RELATIVE_DISTANCE, check_size, find_extreme_values, get_sentinel_mask
from survpfn.data.outcome import Outcome, raise_if_lazy
from survpfn.data.variables import (
    CATEGORICAL_KINDS,
    KIND_BY_NUMERIC_DTYPE,
    Kind,
    infer_kind,
    parse_column,
    to_categorical,
    to_float_array,
)

MAX_ENCODED = 1e6  # far beyond any cohort's encoded values, and still finite in float32 when squared
STORED_ARRAYS = ("centre", "scale", "low", "high", "whole", "spread")  # keys in model files, in Schema's field order
MISSING_VALUE_HINT = "Correct it, or leave it missing if it is a code for a missing value."


def to_covariate_frame(x: Any) -> pd.DataFrame:
    """Convert `x` to a DataFrame with unique string column names. The columns of an array are named by their index.

    `x` is a pandas, Polars or Arrow table, a dense or sparse matrix, a dict of columns, or a dict of scalars (one row).
    """
    table = convert_arrow_columns(x if isinstance(x, pd.DataFrame) else _convert_to_pandas(x))
    if table.columns.inferred_type != "string":
        table = table.set_axis([str(name) for name in table.columns], axis=1)
    if not table.columns.is_unique:
        raise InputError(f"Column {table.columns[table.columns.duplicated()][0]!r} appears twice. Rename or drop one.")
    return table


def _convert_to_pandas(x: Any) -> pd.DataFrame:
    raise_if_lazy(x, "X")
    if isinstance(x, Mapping) and not hasattr(x, "toarray"):  # a sparse DOK matrix is a Mapping too
        try:
            return pd.DataFrame(dict(x) if any(map(types.is_list_like, x.values())) else [x])
        except (TypeError, ValueError) as error:
            raise InputError(
                f"X is a dict, so its values must be columns of equal length or scalars: {error}"
            ) from None
    matrix = x.toarray() if hasattr(x, "toarray") else x.to_pandas() if hasattr(x, "to_pandas") else x
    if isinstance(matrix, pd.Series):
        raise InputError(
            "X must be a table of rows and columns, got a Series, which could be either. "
            "Pass X.to_frame() for one column, or table.iloc[[i]] for one row."
        )
    if (axis_count := np.ndim(matrix)) != 2:
        raise InputError(f"X must be a table of rows and columns, got {type(x).__name__} with {axis_count} axes.")
    return pd.DataFrame(matrix, columns=getattr(matrix, "columns", None), copy=False)


@dataclass(frozen=True)
class Column:
    """The values that a model expects in one column. Dates are in days since 1970, and durations in days."""

    name: str
    kind: Kind
    levels: tuple[str, ...] = ()  # in their declared order if they have one, and otherwise by decreasing frequency
    low: float | None = None  # the cohort's range, rounded outwards
    high: float | None = None
    midhinge: float | None = None  # the mean of the lower and upper quartiles
    is_integer: bool = False  # whether all of the cohort's values were integers


@dataclass(frozen=True)
class Schema:
    """Every array has one entry per numeric column. The encoded value is (value - centre) / scale."""

    numeric_names: list[str]
    kinds: list[Kind]
    centre: np.ndarray
    scale: np.ndarray
    low: np.ndarray  # the cohort's range, rounded outwards
    high: np.ndarray
    is_integer: np.ndarray
    interquartile_range: np.ndarray  # rounded to 4 bits, so that the quartiles cannot be recovered from it and `centre`
    factors: list[Factor]

    @classmethod
    def fit(cls, table: pd.DataFrame, outcome: Outcome, level_numbers: bool = False) -> Self:
        """Infer the schema of `table`, omitting constant columns.

        `level_numbers` encodes every factor as one column of level codes, as the paper does, instead of one-hot.
        """
        check_size(len(table), table.shape[1])
        kinds, factors, parsed_columns = {}, [], {}
        for name, dtype in zip(table.columns, table.dtypes, strict=True):
            if dtype.kind in KIND_BY_NUMERIC_DTYPE:
                kinds[name] = KIND_BY_NUMERIC_DTYPE[dtype.kind]
            elif (kind := infer_kind(values := parse_column(table[name]))) not in CATEGORICAL_KINDS:
                kinds[name], parsed_columns[name] = kind, values
            elif factor := Factor.fit(values, outcome, level_numbers):
                factors.append(factor)
        observed_count, is_integer, low, lower_quartile, upper_quartile, high = _summarize_columns(
            table, kinds, parsed_columns
        )
        is_used = (low < high) | ((observed_count > 0) & (observed_count < len(table)))
        low, high, centre = low[is_used], high[is_used], (lower_quartile / 2 + upper_quartile / 2)[is_used]
        half_range = np.where(low < high, high / 2 - low / 2, 1)
        step = 10 ** np.maximum(np.floor(np.log10(half_range + 5e-324)) - 1, -300)
        with np.errstate(over="ignore"):  # a bound that is rounded to infinity is harmless: no value exceeds it
            low = np.minimum(np.floor(low / step + 1e-9) * step, low)
            high = np.maximum(np.ceil(high / step - 1e-9) * step, high)
        mantissa, exponent = np.frexp((upper_quartile / 2 - lower_quartile / 2)[is_used])
        interquartile_range = np.ldexp(np.floor(16 * mantissa) / 8, exponent.clip(max=1022))
        names = [name for name, used in zip(kinds, is_used, strict=True) if used]
        used_kinds, is_integer = [kinds[name] for name in names], is_integer[is_used] > 0
        schema = cls(names, used_kinds, centre, 10 * step, low, high, is_integer, interquartile_range, factors)
        check_size(len(table), len(schema.variable_indices), int(schema.level_counts.sum()))
        return schema

    def to_record(self) -> tuple[Record, dict[str, np.ndarray]]:
        """Return the JSON record and the arrays that a model file stores."""
        record = {
            "numbers": self.numeric_names,
            "kinds": self.kinds,
            "factors": [asdict(factor) for factor in self.factors],
        }
        arrays = (self.centre, self.scale, self.low, self.high, self.is_integer, self.interquartile_range)
        return record, dict(zip(STORED_ARRAYS, arrays, strict=True))

    @classmethod
    def from_record(cls, record: Record, arrays: Mapping[str, np.ndarray]) -> Self:
        factors = [Factor(**factor) for factor in record["factors"]]
        centre, scale, low, high, is_integer, interquartile_range = (arrays[key] for key in STORED_ARRAYS)
        return cls(
            record["numbers"], record["kinds"], centre, scale, low, high, is_integer, interquartile_range, factors
        )

    @property
    def names(self) -> list[str]:
        return self.numeric_names + [factor.name for factor in self.factors]

    @cached_property
    def variable_indices(self) -> np.ndarray:
        """For each encoded column, the index of its variable in `names`. An empty schema has one zero column."""
        widths = [1] * len(self.numeric_names) + [factor.width for factor in self.factors] or [1]
        return np.repeat(np.arange(len(widths)), widths)

    @cached_property
    def level_counts(self) -> np.ndarray:
        """For each encoded column, the number of levels if it holds the codes of a large unordered factor, else 0."""
        counts = [0] * len(self.numeric_names) + [factor.level_count for factor in self.factors] or [0]
        return np.array(counts)[self.variable_indices]

    def describe_columns(self) -> list[Column]:
        """Return one `Column` for each of `names`."""
        statistics = (values.tolist() for values in (self.low, self.high, self.centre, self.is_integer))
        numeric_columns = [
            Column(name, kind, (), *values)
            for name, kind, *values in zip(self.numeric_names, self.kinds, *statistics, strict=True)
        ]
        return numeric_columns + [
            Column(factor.name, "ordered" if factor.form == "ordered" else "factor", tuple(factor.levels))
            for factor in self.factors
        ]

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """Return `table` as a float32 array (encoded columns, rows). Centring in float64 preserves the precision."""
        encoded, start = np.zeros((len(self.variable_indices), len(table)), np.float32), len(self.numeric_names)
        for column_slice, block in self.read_numeric_blocks(table):
            with np.errstate(over="ignore"):
                block -= self.centre[column_slice, None]
                block /= self.scale[column_slice, None]
            encoded[column_slice] = np.clip(block, -MAX_ENCODED, MAX_ENCODED, out=block)
        for factor in self.factors:
            factor.encode(table[factor.name], encoded[start : start + factor.width])
            start += factor.width
        return encoded

    def find_unseen_levels(self, table: pd.DataFrame) -> dict[str, dict[str, float]]:
        """Return, by column, each level that was absent or rare in the cohort, with its fraction of `table`'s rows."""
        self._require_columns(table)
        fractions = {}
        for factor in self.factors:
            values = table[factor.name]
            if (unseen_mask := factor.get_codes(values) == UNSEEN_CODE).any():
                counts = to_categorical(values[unseen_mask].astype(object)).value_counts()
                fractions[factor.name] = {str(level): count / len(table) for level, count in counts.items()}
        return fractions

    def describe_out_of_range_values(self, table: pd.DataFrame) -> list[list[str]]:
        """Return, for each row, one message per value outside the cohort's range or levels."""
        messages: list[list[str]] = [[] for _ in range(len(table))]
        for column_slice, block in self.read_numeric_blocks(table):
            names, low, high = (
                self.numeric_names[column_slice],
                self.low[column_slice, None],
                self.high[column_slice, None],
            )
            for side, out_of_range_mask in (("below", block < low), ("above", block > high)):
                for column_index, row_index in zip(*np.nonzero(out_of_range_mask), strict=True):
                    messages[row_index].append(f"{names[column_index]} is {side} the cohort's range")
        for factor in self.factors:
            row_indices = np.flatnonzero(factor.get_codes(table[factor.name]) == UNSEEN_CODE)
            for row_index, cell in zip(row_indices, table[factor.name].iloc[row_indices], strict=True):
                messages[row_index].append(f"{factor.name} has the unseen or rare level {normalize_cell_text(cell)!r}")
        return messages

    def read_numeric_blocks(self, table: pd.DataFrame) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of `numeric_names`, each with a new float64 array (columns, rows) of its values."""
        self._require_columns(table)
        magnitudes = np.maximum(-self.low, self.high)[:, None]
        for column_slice, block in _read_blocks(table, dict(zip(self.numeric_names, self.kinds, strict=True)), {}):
            message = f"is the size of Stata's or SPSS's missing value, far outside the cohort. {MISSING_VALUE_HINT}"
            sentinel_mask = get_sentinel_mask(block, magnitudes[column_slice])
            _raise_if_invalid(sentinel_mask, block, self.numeric_names[column_slice], table.index, message)
            yield column_slice, block

    def _require_columns(self, table: pd.DataFrame) -> None:
        present_names = set(table.columns.tolist())
        if absent_names := [repr(name) for name in self.names if name not in present_names]:
            raise InputError(
                f"The model needs the absent column(s) {format_list(absent_names, 5)}. Add them; values may be missing."
            )


def _read_blocks(
    table: pd.DataFrame, kinds: dict[str, Kind], parsed_columns: dict[str, pd.Series]
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield slices of the columns in `kinds`, each with a new float64 array (columns, rows) of its values.

    Columns with a numeric dtype are read in one call per block, which matters for wide tables.
    """
    names, column_indices = list(kinds), table.columns.get_indexer(list(kinds))
    is_numeric = np.isin(get_dtype_kinds(table)[column_indices], list(KIND_BY_NUMERIC_DTYPE))
    is_numeric &= np.array(list(kinds.values()), str) != "date"
    for column_slice in iter_block_slices(len(names), len(table)):
        block_names, numeric_mask = names[column_slice], is_numeric[column_slice]
        block = np.empty((len(block_names), len(table)))
        block[numeric_mask] = read_block(table, column_indices[column_slice][numeric_mask])
        for index in np.flatnonzero(~numeric_mask):
            name = block_names[index]
            block[index] = to_float_array(parsed_columns[name] if name in parsed_columns else table[name], kinds[name])
        block[np.isnan(block)] = np.nan  # R's NA is a signalling NaN, on which arithmetic warns
        message = "is infinite. Correct it or leave it missing."
        _raise_if_invalid(np.isinf(block), block, block_names, table.index, message)
        yield column_slice, block


def _summarize_columns(table: pd.DataFrame, kinds: dict[str, Kind], parsed_columns: dict[str, pd.Series]) -> np.ndarray:
    """Return (6, columns): the non-missing count, whether all are integers, the minimum, quartiles and maximum.

    Raise `InputError` for a value so extreme that it would remove its column's effect.
    """
    names, summaries = list(kinds), [np.empty((6, 0))]
    for column_slice, block in _read_blocks(table, kinds, parsed_columns):
        block.sort(1)
        for index, extreme_values in find_extreme_values(block):
            name = names[column_slice][index]
            values = to_float_array(table[name], kinds[name])[None]
            message = (
                f"is over {MAX_RELATIVE_DISTANCE:.0e} times the range of most other values away from them, which would "
                f"remove the column's effect. {MISSING_VALUE_HINT} If it is correct, log-transform the column."
            )
            _raise_if_invalid(np.isin(values, extreme_values), values, [name], table.index, message)
        observed_count = np.count_nonzero(~np.isnan(block), axis=1)
        quantile_indices = (np.maximum(observed_count - 1, 0)[:, None] * np.array([0, 0.25, 0.75, 1])).astype(int)
        is_integer = ~(np.floor(block) < block).any(1)
        summaries.append(np.vstack([observed_count, is_integer, np.take_along_axis(block, quantile_indices, 1).T]))
    return np.hstack(summaries)


def _raise_if_invalid(
    invalid_mask: np.ndarray, block: np.ndarray, names: list[str], row_labels: pd.Index, message: str
) -> None:
    """Raise `InputError` for the first cell of `block` (columns, rows) that is in `invalid_mask`."""
    if invalid_mask.any():
        column_index, row_index = np.argwhere(invalid_mask)[0]
        value = block[column_index, row_index]
        raise InputError(f"Column {names[column_index]!r}, row {row_labels[row_index]}: {value} {message}")
