"""Parse a file's columns into typed values. The other columns resolve an ambiguous number or date format."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_object_dtype

from survpfn.common.errors import InputError
from survpfn.data.blocks import get_dtype_kinds, insert_columns, iter_block_slices, read_block
from survpfn.data.cells import numbers
from survpfn.data.cells.dialect import Dialect, ParsedKind
from survpfn.data.cells.text import casefold_cell_text, format_list, get_level_key, is_missing, normalize_cell_text
from survpfn.data.cohort.options import CohortOptions, format_cli_option
from survpfn.data.cohort.table import RawTable
from survpfn.data.variables import CATEGORICAL_KINDS, DAY, DistinctCells, Kind, parse_column, to_categorical

NONRESPONSE_LABELS = ("refused", "don't know", "do not know", "no answer", "prefer not to answer", "not asked")
MIN_EXCEL_SERIAL, MAX_EXCEL_SERIAL = 5_000, 80_000  # 1913 to 2119; smaller numbers are more likely years or counts
MIN_PLACEHOLDER_GAP_YEARS = 10  # the minimum distance from a placeholder date to every real date
# Fewer dates than MIN_DATES_FOR_RANGE do not establish their range, so the minimum distance is then a lifetime.
MIN_DATES_FOR_RANGE, LIFETIME_YEARS = 10, 100
MAX_SUGGESTED_CODES = 5


class ColumnReader(Dialect):
    """Parses the columns of one file. `table` may be replaced by other rows of it; resolved formats persist."""

    digit_text_is_categorical = False

    def __init__(self, table: RawTable, options: CohortOptions) -> None:
        self.table = table
        self.kept_columns = set(map(table.find_column, options.keep))
        self.missing_codes: dict[str | None, list[str]] = {}  # by column; the key None applies to all columns
        for argument in options.missing:
            name, code = _split_missing_argument(argument, table)
            self.missing_codes.setdefault(name, []).append(code)
        self.masked_counts: dict[str, int] = {}  # the number of cells that matched `missing_codes`, by column
        self._declared_formats = {"number": options.decimal, "date": options.dates}
        self._resolved_formats: dict[
            tuple[str | None, ParsedKind], str | None
        ] = {}  # the column None is the whole file

    def read_cells(self, name: str, is_time: bool = False) -> pd.Series:
        """Return the stored cells with the --missing codes masked.

        With `is_time`, file-wide codes that are plausible times do not apply: a follow-up of 9 days is not the code 9.
        """
        cells = self.table.cells[name]
        file_codes = [code for code in self.missing_codes.get(None, ()) if not (is_time and _is_plausible_time(code))]
        if codes := file_codes + self.missing_codes.get(name, []):
            is_code = self.match_values(name, codes)
            if is_code.any():
                self.masked_counts[name] = int(is_code.sum())
                return (cells.astype(object) if cells.dtype.kind == "b" else cells).mask(is_code)
        return cells

    def match_values(self, name: str, values: Sequence[str]) -> np.ndarray:
        """Return the mask of the cells that equal one of `values` by text, by numeric value or by value label."""
        column, keys = self.table.cells[name], {get_level_key(normalize_cell_text(value)) for value in values}
        value_labels = self.table.value_labels.get(name, {})
        codes = _parse_numeric_codes(values) | {
            code for code, label in value_labels.items() if get_level_key(label) in keys
        }
        if column.dtype.kind in "iuf":
            return (column.isin(codes) | (column.isna() & ("" in keys))).to_numpy(bool)
        cells = DistinctCells.from_column(column)
        return np.array([get_level_key(normalize_cell_text(cell)) in keys or cell in codes for cell in cells.values])[
            cells.codes
        ]

    def match_conditions(self, conditions: Sequence[str]) -> np.ndarray:
        """Return the mask of the rows that satisfy the COL=VALUE `conditions`: OR within a column, AND across them."""
        allowed_values: dict[str, list[str]] = {}
        for name, _, value in (condition.partition("=") for condition in conditions):
            allowed_values.setdefault(self.table.require_column(name), []).append(value)
        masks = (self.match_values(name, values) for name, values in allowed_values.items())
        return np.all([np.ones(len(self.table.cells), bool), *masks], 0)

    def read_labels(self, name: str) -> pd.Series:
        """Return the cells, with each code that has a value label replaced by that label."""
        cells, labels = self.read_cells(name), self.table.value_labels.get(name)
        return cells.map(lambda code: labels.get(code, code)).astype(object) if labels else cells

    def read_levels(self, name: str) -> pd.Series:
        """Return the column as a categorical, with one level for all spellings of a label."""
        return to_categorical(self.read_labels(name))

    def read_text(self, name: str) -> pd.Series:
        """Return the cells as unparsed text, so that identifiers keep their leading zeros. A missing cell is ""."""
        column = self.table.cells[name]
        if column.dtype.kind in "iu" and not column.hasnans:
            return column.astype(str)
        cells = DistinctCells.from_column(column)
        return cells.expand_to_rows(np.array(cells.texts, object))

    def read_column(self, name: str, kind: Kind | None = None, is_time: bool = False) -> pd.Series:
        """Return the column parsed as `kind`, which by default is inferred from the cells. Durations are in days."""
        if kind in CATEGORICAL_KINDS:
            return self.read_levels(name)
        cells = self.read_cells(name, is_time)
        if labels := self.table.value_labels.get(name):
            distinct_values = pd.Series(cells.dropna().unique())
            if kind is None and (distinct_values.isin(labels).mean() > 0.5 or cells.dtype.kind not in "iuf"):
                return self.read_levels(name)
            cells = self._mask_nonresponse_codes(cells, labels)
        # Only the object dtype can mix serial numbers with dates or text.
        if self.table.excel_epoch and kind in (None, "date") and is_object_dtype(cells):
            cells = _convert_excel_serials(cells, self.table.excel_epoch, is_date_column=bool(kind))
        values = parse_column(cells, kind, self)
        if values.dtype.kind == "f" and (is_infinite := np.isinf(values.to_numpy())).any():
            hint = self.get_missing_value_hint(name, _format_distinct_cells(cells[is_infinite]))
            raise self.build_cell_error(cells, is_infinite, "is infinite", hint)
        if values.dtype.kind == "M" and (is_placeholder := _find_placeholder_dates(values)).any():
            hint = self.get_missing_value_hint(name, _format_distinct_cells(cells[is_placeholder]))
            if is_time:
                hint += " If it means still active, add --end-if-censored with the date of the last follow-up."
            raise self.build_cell_error(cells, is_placeholder, "is a placeholder, not a real date", hint)
        return values / DAY if values.dtype.kind == "m" else values

    def is_plain_numeric(self, names: pd.Index) -> np.ndarray:
        """Return the mask of the `names` that can be read in blocks: numeric, with no value labels or column codes."""
        cells = self.table.cells
        numeric_columns = cells.columns[np.isin(get_dtype_kinds(cells), list("iuf"))]
        return names.isin(numeric_columns) & ~names.isin([*self.table.value_labels, *filter(None, self.missing_codes)])

    def iterate_numeric_blocks(self, names: pd.Index) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of the plain numeric `names` with their values (columns, rows), --missing codes as NaN."""
        cells, codes = self.table.cells, list(_parse_numeric_codes(self.missing_codes.get(None, ())))
        column_indices = cells.columns.get_indexer(names)
        for column_slice in iter_block_slices(len(names), len(cells)):
            block = read_block(cells, column_indices[column_slice])
            if codes and (is_code := np.isin(block, codes)).any():
                counts = zip(names[column_slice], is_code.sum(1), strict=True)
                self.masked_counts |= {name: int(count) for name, count in counts if count}
                block = np.where(is_code, np.nan, block)
            yield column_slice, block

    def read_numeric_columns(self, names: pd.Index) -> pd.DataFrame:
        """Return the plain numeric columns `names` as floats, backed by one array."""
        values = np.empty((len(names), len(self.table.cells)))
        for column_slice, block in self.iterate_numeric_blocks(names):
            values[column_slice] = block
        return pd.DataFrame(values.T, self.table.cells.index, names, copy=False)

    def consolidate_numeric_columns(self, names: pd.Index, other_names: pd.Index) -> pd.DataFrame:
        """Replace the plain numeric `names` and `other_names` in `table` by their parsed values, and return `names`.

        The result shares memory with `table`, so that a wide file is stored only once.
        """
        cells, numeric = self.table.cells, self.read_numeric_columns(names.append(other_names))
        remaining = cells.drop(columns=numeric.columns)
        cells = insert_columns(numeric, dict(remaining.items()), numeric.columns.append(remaining.columns))
        self.table = replace(self.table, cells=cells)
        return numeric.iloc[:, : len(names)]

    def raise_if_invalid(
        self, name: str, is_invalid: np.ndarray, message: str, hint: str = "Correct it or drop the row."
    ) -> None:
        """Raise an `InputError` that quotes the cells of the column `name` in the mask `is_invalid`, if any."""
        if is_invalid.any():
            raise self.build_cell_error(self.table.cells[name], is_invalid, message, hint)

    def build_undeclared_code_error(self, name: str, is_code: np.ndarray) -> InputError:
        """Return the error for cells that resemble a missing-value code which --missing does not declare."""
        cells = self.table.cells[name].map(normalize_cell_text)
        hint = self.get_missing_value_hint(name, _format_distinct_cells(cells[is_code]))
        hint += f" If it is a real value, pass {format_cli_option('keep', name)}."
        return self.build_cell_error(
            cells, is_code, "is far outside the column's range, like a code for a missing value", hint
        )

    def resolve_locale_format(self, name: str, kind: ParsedKind, inferred: str | None) -> str | None:
        resolved = self._declared_formats[kind] or self._resolved_formats.get((name, kind)) or inferred
        self._resolved_formats[name, kind] = resolved
        return resolved

    def get_default_locale_format(self, name: str, kind: ParsedKind, example: str) -> str | None:
        if (None, kind) not in self._resolved_formats:
            file_formats = self.table.infer_locale_formats(kind)
            self._resolved_formats[None, kind] = file_formats.pop() if len(file_formats) == 1 else None
        default_format = self.table.default_decimal if kind == "number" and "," not in example else None
        return self.resolve_locale_format(name, kind, self._resolved_formats[None, kind] or default_format)

    def get_ambiguity_hint(self, kind: ParsedKind) -> str:
        if kind == "number":
            return "Specify the decimal mark with --decimal . or --decimal ,"
        return "Specify the date order with --dates dmy or --dates mdy."

    def get_missing_value_hint(self, name: str, texts: Sequence[str]) -> str:
        if len(texts) > MAX_SUGGESTED_CODES:
            return "Correct them, or empty those cells."
        codes = (f"{name}={text}" for text in texts)
        return f"Correct it, or if it means that the value is unknown, pass {format_cli_option('missing', *codes)}."

    def get_categorical_hint(self, name: str) -> str:
        return f"If the column contains labels, pass {format_cli_option('categorical', name)}."

    def describe_column(self, name: str) -> str:
        return f"{self.table.path}, column {name!r}"

    def _mask_nonresponse_codes(self, cells: pd.Series, labels: dict[Any, str]) -> pd.Series:
        """Mask the codes whose value label means missing, and raise for any other labelled code far out of range.

        In a partly labelled numeric column, a label marks either an end of the scale or a code that is no measurement.
        """
        nonresponse_codes = [
            code
            for code, label in labels.items()
            if is_missing(label) or casefold_cell_text(label) in NONRESPONSE_LABELS
        ]
        cells = cells.mask(cells.isin(nonresponse_codes))
        is_labelled = cells.isin(labels)
        measurements = cells[~is_labelled].dropna()
        if cells.dtype.kind in "iuf" and measurements.nunique() > 1:
            low, high = measurements.min(), measurements.max()
            is_outlier = (cells > 2 * high - low + 1) | (cells < 2 * low - high - 1) | ((cells < 0) & (low >= 0))
            if (is_code := (is_labelled & is_outlier).to_numpy()).any():
                code_labels = format_list(map(labels.get, cells[is_code].unique()))
                message = f"is far outside the column's range, and has the value label {code_labels}"
                hint = self.get_missing_value_hint(str(cells.name), _format_distinct_cells(cells[is_code]))
                raise self.build_cell_error(cells, is_code, message, hint)
        return cells


def _split_missing_argument(argument: str, table: RawTable) -> tuple[str | None, str]:
    """Return the column (None for all) and the code of a --missing argument. Either may contain "="."""
    splits = [(argument[:index], argument[index + 1 :]) for index, character in enumerate(argument) if character == "="]
    for name, code in splits:
        if column := name and table.find_column(name):
            return column, code
    if not splits or splits[0][0] in ("<", ">"):  # a code such as "<=5"
        return None, argument
    return splits[0][0] or None, splits[0][1]


def _parse_numeric_codes(texts: Sequence[str]) -> set[float]:
    """Return the values of the `texts` that are numbers, preferring the decimal point where a text is ambiguous."""
    values = {value for text in texts for value in list(numbers.parse_candidates(text).values())[:1]}
    return values | {float(text) for text in texts if casefold_cell_text(text) in ("inf", "-inf")}


def _format_distinct_cells(cells: pd.Series) -> list[str]:
    return [normalize_cell_text(cell).removesuffix("T00:00:00") for cell in cells.unique()]


def _is_plausible_time(code: str) -> bool:
    """Return whether `code` is a number in [0, 999)."""
    return 0 <= numbers.parse_candidates(code).get(".", -1) < 999


def _convert_excel_serials(cells: pd.Series, epoch: pd.Timestamp, is_date_column: bool) -> pd.Series:
    """Convert day counts since `epoch` to dates, if `is_date_column` or any cell is a date.

    A spreadsheet stores a date as such a count, which is read as a number if the cell has lost its format.
    """
    if not (is_date_column or any(hasattr(cell, "year") for cell in cells)):
        return cells
    converted = [
        epoch + cell * DAY if isinstance(cell, int | float) and MIN_EXCEL_SERIAL < cell < MAX_EXCEL_SERIAL else cell
        for cell in cells
    ]
    return pd.Series(converted, cells.index, object, cells.name)


def _find_placeholder_dates(values: pd.Series) -> np.ndarray:
    """Return the mask of dates such as 1900-01-01 and 9999-12-31.

    A placeholder is far from all other dates, and is either at a year boundary or a repeated minimum or maximum.
    """
    year, day = values.dt.year.to_numpy(float), values.dt.day_of_year.to_numpy(float)
    is_candidate, is_impossible = (day == 1) | (day >= 364), (year > 2500) | (year < 1000)
    for is_extreme in (values == values.min(), values == values.max()):
        is_candidate |= is_extreme.to_numpy() & (is_extreme.sum() > 1)
    real_years = year[~is_candidate & ~is_impossible & ~np.isnan(year)]
    if not len(real_years):
        return is_impossible
    min_gap = MIN_PLACEHOLDER_GAP_YEARS if len(real_years) >= MIN_DATES_FOR_RANGE else LIFETIME_YEARS
    # Spreadsheets and databases have their epoch in 1900, which can be close to real dates of birth.
    gap = np.where(np.isin(year, (1899, 1900)), 1, max(np.ptp(real_years), min_gap))
    return is_impossible | (is_candidate & ((year < real_years.min() - gap) | (year > real_years.max() + gap)))
