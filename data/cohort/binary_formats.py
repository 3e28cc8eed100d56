"""File formats with typed cells: Excel, Parquet, Stata, SPSS, SAS and R."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.blocks import convert_arrow_columns
from survpfn.data.cells.text import format_list, normalize_cell_text
from survpfn.data.cohort.header import (
    HEADER_SEARCH_ROWS,
    MAX_EXTRA_ROWS,
    SAMPLED_ROWS,
    Grid,
    Header,
    find_header,
    remove_footer,
)
from survpfn.data.cohort.source import FileSource
from survpfn.data.cohort.table import RawTable
from survpfn.data.limits import MAX_CELLS

type SizeCheck = Callable[[int, int], None]  # raises InputError for a row count and a column count
PYREADSTAT_READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
# pyreadstat recognizes only the most common variant of each of these display formats.
DATE_FORMAT_PATTERN = re.compile(r"%-?t?d|DATE\d|YYMMDD|MMDDYY|DDMMYY|(E|B|IS)8601DA|WORDDAT|WEEKDAT|MONYY|NLDATE")
DATETIME_FORMAT_PATTERN = re.compile(r"%-?t[cC]|DATETIME|DATEAMPM|(E|B|IS)8601DT|NLDATM")
R_UNITS_PER_DAY = {"secs": 86_400, "mins": 1440, "hours": 24, "days": 1, "weeks": 1 / 7}


def read_excel(source: FileSource, expected_names: Sequence[str]) -> RawTable:
    """Read the sheet with most of `expected_names`. Empty rows and columns take no memory, however many there are."""
    with pd.ExcelFile(source.get_seekable()) as file:
        grids = {name: _read_sheet_head(file, name) for name in file.sheet_names}
        sheet_name = _select_table(source, {name: grid for name, grid in grids.items() if any(grid)}, expected_names)
        grid = grids[sheet_name]
        header_index = find_header(grid, expected_names)[0]
        header = Header.from_grid(source.path, grid, header_index, grid[header_index])
        numbered_rows = enumerate(_iter_sheet_rows(file, sheet_name), 1)
        rows = {number: row for number, row in islice(numbered_rows, header.first_data_index, None) if row}
        is_1904 = getattr(file.book, "datemode", 0) or getattr(file.book, "epoch", pd.Timestamp(0)).year == 1904
    names = {index: name for index, name in enumerate(header.names) if name}
    column_indices = sorted(set(names).union(*rows.values()))
    if len(rows) * len(column_indices) > MAX_CELLS:
        raise InputError(
            f"{source.path} has {len(rows):,} rows and {len(column_indices):,} columns. "
            f"The limit is {MAX_CELLS:,} cells."
        )
    body = pd.DataFrame(
        [[row.get(index, "") for index in column_indices] for row in rows.values()], list(rows), column_indices, object
    )
    header = replace(header, names=[names.get(index, "") for index in column_indices])
    cells, footer_notes = remove_footer(header.label_rows(body))
    epoch = pd.Timestamp("1904-01-01" if is_1904 else "1899-12-30")
    return RawTable(source.path, cells, excel_epoch=epoch, notes=(*header.notes, *footer_notes))


def _read_sheet_head(file: pd.ExcelFile, sheet_name: str) -> Grid:
    """Return the rows that `Header.from_grid` may inspect, with "" for an empty cell."""
    rows = islice(_iter_sheet_rows(file, sheet_name), HEADER_SEARCH_ROWS + MAX_EXTRA_ROWS + SAMPLED_ROWS)
    return [[row.get(index, "") for index in range(max(row, default=-1) + 1)] for row in rows]


def _iter_sheet_rows(file: pd.ExcelFile, sheet_name: str) -> Iterator[dict[int, Any]]:
    """Yield each row's non-blank values by column index.

    For .xlsx this bypasses `pandas.read_excel`, which allocates the whole rectangle up to the last cell, blank or not.
    """
    if file.engine == "openpyxl":
        sheet = file.book[sheet_name]
        sheet.reset_dimensions()  # the declared dimensions may be wrong, and every row would be padded to them
        rows = (map(_convert_openpyxl_cell, row) for row in sheet.rows)
    else:
        rows = pd.read_excel(file, sheet_name, header=None, dtype=object, na_filter=False).to_numpy()
    for row in rows:
        yield {index: value for index, value in enumerate(row) if not isinstance(value, str) or value.strip()}


def _convert_openpyxl_cell(cell: Any) -> Any:
    """Return the value as `pandas.read_excel` does: "" if empty, NaN for a formula error, and an int if integral."""
    if cell.value is None:
        return ""
    if cell.data_type == "e":
        return np.nan
    is_exact_integer = isinstance(cell.value, float) and cell.value.is_integer() and abs(cell.value) < 2**63
    return int(cell.value) if is_exact_integer else cell.value


def read_parquet(source: FileSource, check_table_size: SizeCheck) -> RawTable:
    """Read a Parquet file, or a directory of them. The size is checked from the metadata first."""
    from pyarrow import default_memory_pool, parquet, system_memory_pool

    if source.path.is_dir():
        dataset = _open_parquet_directory(source)
        check_table_size(dataset.count_rows(), len(dataset.schema))
        arrow_table = dataset.to_table()
    else:
        with parquet.ParquetFile(source.get_seekable(), pre_buffer=False) as file:
            check_table_size(file.metadata.num_rows, file.metadata.num_columns)
            arrow_table = file.read()
    # Arrow's default pool would retain the memory of two more copies.
    table = arrow_table.to_pandas(memory_pool=system_memory_pool(), self_destruct=True)
    default_memory_pool().release_unused()
    return RawTable(source.path, _normalize_frame(table))


def read_parquet_chunks(source: FileSource, get_chunk_row_count: Callable[[int], int]) -> Iterator[pd.DataFrame]:
    """Yield chunks of at most `get_chunk_row_count(column_count)` rows."""
    from pyarrow import Table

    row_offset = 0
    for batch in _iter_parquet_batches(source, get_chunk_row_count):
        yield _normalize_frame(Table.from_batches([batch]).to_pandas(), row_offset)
        row_offset += len(batch)


def _iter_parquet_batches(source: FileSource, get_chunk_row_count: Callable[[int], int]) -> Iterator[Any]:
    from pyarrow import parquet

    if source.path.is_dir():
        dataset = _open_parquet_directory(source)
        for fragment in dataset.get_fragments():  # one file at a time, to bound the read-ahead
            batch_size = get_chunk_row_count(len(dataset.schema))
            yield from fragment.to_batches(dataset.schema, batch_size=batch_size, batch_readahead=0, use_threads=False)
        return
    with parquet.ParquetFile(source.get_seekable(), buffer_size=2**16, pre_buffer=False) as file:
        for batch in file.iter_batches(get_chunk_row_count(file.metadata.num_columns), use_threads=False):
            yield batch.replace_schema_metadata(file.schema_arrow.metadata)


def _open_parquet_directory(source: FileSource) -> Any:
    from pyarrow import dataset

    partitioning = dataset.HivePartitioning.discover(infer_dictionary=True)
    return dataset.dataset(source.path, format="parquet", partitioning=partitioning)


def read_with_pyreadstat(source: FileSource, check_table_size: SizeCheck) -> RawTable:
    """Read a Stata, SPSS or SAS file with its value labels. The size is checked from the metadata first."""
    import pyreadstat

    def read_file(encoding: str | None) -> RawTable:
        read_format = getattr(pyreadstat, PYREADSTAT_READERS[source.suffix])
        metadata = read_format(source.get_seekable(), metadataonly=True, encoding=encoding)[1]
        check_table_size(metadata.number_rows or 0, metadata.number_columns)
        display_formats = set(filter(None, metadata.original_variable_types.values()))
        table, metadata = read_format(
            source.get_seekable(),
            encoding=encoding,
            extra_date_formats=list(filter(DATE_FORMAT_PATTERN.match, display_formats)),
            extra_datetime_formats=list(filter(DATETIME_FORMAT_PATTERN.match, display_formats)),
        )
        value_labels = {normalize_cell_text(name): labels for name, labels in metadata.variable_value_labels.items()}
        return RawTable(source.path, _normalize_frame(table), value_labels=value_labels)

    try:
        return read_file(None)
    except UnicodeDecodeError:  # older versions of these formats do not record their encoding
        return read_file("windows-1252")


def read_r(source: FileSource, expected_names: Sequence[str]) -> RawTable:
    """Read the R data frame with most of `expected_names`."""
    import rdata

    constructors = {
        **rdata.conversion.DEFAULT_CLASS_MAP,
        "Date": lambda days, _: _convert_r_timestamps(days, 86_400),
        "POSIXct": lambda seconds, _: _convert_r_timestamps(seconds, 1),
        "difftime": lambda values, attributes: _convert_r_floats(values) / R_UNITS_PER_DAY[str(attributes["units"][0])],
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Missing constructor")  # a tibble is read as its base class, data.frame
        read_format = rdata.read_rds if source.suffix == ".rds" else rdata.read_rda
        content = read_format(source.get_seekable(), constructor_dict=constructors, default_encoding="utf-8")
    objects = content if isinstance(content, Mapping) else {"": content}
    tables = {str(name): table for name, table in objects.items() if isinstance(table, pd.DataFrame)}
    if not tables:
        raise InputError(f"{source.path} holds no data frame. Convert its table with as.data.frame, and save that.")
    grids = {name: [list(table.columns)] for name, table in tables.items()}
    table = tables[_select_table(source, grids, expected_names)]
    has_row_names = not (isinstance(table.index, pd.RangeIndex) or table.index.dtype.kind in "iu")
    return RawTable(source.path, _normalize_frame(table.rename_axis("row names") if has_row_names else table))


def _convert_r_floats(values: np.ndarray) -> np.ndarray:
    return np.ma.filled(np.ma.asarray(values, float), np.nan)


def _convert_r_timestamps(values: np.ndarray, seconds_per_unit: int) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # NaN becomes NaT
        return (_convert_r_floats(values) * seconds_per_unit).astype("timedelta64[s]") + np.datetime64(0, "s")


def _select_table(source: FileSource, grids: Mapping[str, Grid], expected_names: Sequence[str]) -> str:
    """Return the name of the sheet or R object that --sheet selects, or else the one with most of `expected_names`."""
    scores = {
        name: find_header(grid, expected_names)[1] for name, grid in grids.items() if source.table_name in (None, name)
    }
    best_names = [name for name in scores if scores[name] == max(scores.values())]
    if len(best_names) == 1:
        return best_names[0]
    if not grids:
        raise InputError(f"{source.path} is empty.")
    choices = format_list(map(repr, grids))
    if source.table_name:
        raise InputError(f"--sheet is {source.table_name!r}, but the tables in {source.path} are {choices}.")
    raise InputError(f"Cannot tell which sheet of {source.path} to read, among {choices}. Name it with --sheet.")


def _normalize_frame(table: pd.DataFrame, row_offset: int = 0) -> pd.DataFrame:
    """Return `table` with a named index as columns, normalized column names, and row numbers from `row_offset` + 1."""
    table = convert_arrow_columns(table.reset_index() if any(table.index.names) else table)
    table.index = pd.RangeIndex(row_offset + 1, row_offset + len(table) + 1)
    table.columns = [normalize_cell_text(name) for name in table.columns]
    return table
