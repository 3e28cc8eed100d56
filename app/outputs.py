"""Write result tables atomically and in chunks, so that a spreadsheet never evaluates their text as a formula."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from survpfn.common.atomic import open_atomically
from survpfn.common.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
FORMULA_PATTERN, SIGNED_NUMBER_PATTERN = r"^[=+\-@\t\r]", r"^[-+]\d+(\.\d+)?$"
MAX_SHEET_ROWS = 2**20 - 1  # Excel's limit, minus the header row


def write_table(table: pd.DataFrame | Iterable[pd.DataFrame], path: Path) -> int:
    """Write a table, or an iterable of its chunks, in the format of the suffix of `path`. Return the row count."""
    chunks, suffix = iter([table] if isinstance(table, pd.DataFrame) else table), path.suffix.lower()
    with open_atomically(path) as file:
        if suffix == ".xlsx":
            return _write_workbook(chunks, file)
        if suffix == ".parquet":
            return _write_parquet(chunks, file)
        return _write_delimited(chunks, file, "\t" if suffix == ".tsv" else ",")


def _write_delimited(chunks: Iterator[pd.DataFrame], file: BinaryIO, separator: str) -> int:
    # Arrow's CSV writer quotes every string, and the csv module is three times slower.
    row_count, first_chunk = 0, next(chunks)
    file.write(f"{separator.join(_format_cells(pd.Series(first_chunk.columns), separator).to_pylist())}\n".encode())
    for chunk in chain([first_chunk], chunks):
        cells = (_format_cells(column, separator) for _, column in chunk.items())
        lines = pc.binary_join_element_wise(*cells, separator, null_handling="replace").to_pylist()
        file.write("\n".join([*lines, ""]).encode())
        row_count += len(chunk)
    return row_count


def _format_cells(column: pd.Series, separator: str) -> pa.Array:
    """Return `column` as delimited-text cells: escaped, quoted where necessary, and null where missing."""
    if column.dtype.kind in "fi":  # predictions have float32 precision
        return pa.array(column.astype("float32") if column.dtype.kind == "f" else column).cast(pa.string())
    text = pa.array(column.astype("string"), pa.string())
    # A leading apostrophe stops a spreadsheet from evaluating text such as =1+1.
    has_formula_prefix = pc.match_substring_regex(text, FORMULA_PATTERN)
    is_formula = pc.and_not(has_formula_prefix, pc.match_substring_regex(text, SIGNED_NUMBER_PATTERN))
    text = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, f'["\r\n{separator}]'), quoted, text)


def _write_parquet(chunks: Iterator[pd.DataFrame], file: BinaryIO) -> int:
    from pyarrow.parquet import ParquetWriter

    row_count, first_chunk = 0, next(chunks)
    # Inference would fail for a text column that is entirely missing in the first chunk.
    schema = pa.schema(
        (name, pa.from_numpy_dtype(dtype) if dtype.kind in "fi" else pa.string())
        for name, dtype in first_chunk.dtypes.items()
    )
    with ParquetWriter(file, schema) as writer:
        for chunk in chain([first_chunk], chunks):
            writer.write_table(pa.Table.from_pandas(chunk, schema, preserve_index=False))
            row_count += len(chunk)
    return row_count


def _write_workbook(chunks: Iterator[pd.DataFrame], file: BinaryIO) -> int:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    row_count, buffered_chunks = 0, []
    for chunk in chunks:
        buffered_chunks.append(chunk)
        row_count += len(chunk)
        if row_count > MAX_SHEET_ROWS:
            raise InputError(
                f"An Excel sheet holds {MAX_SHEET_ROWS:,} rows, but the table has at least {row_count:,}. "
                "Write a .csv or .parquet file instead."
            )
    table = pd.concat(buffered_chunks).replace(ILLEGAL_CHARACTERS_RE, "", regex=True)
    table = table.rename(columns=lambda name: ILLEGAL_CHARACTERS_RE.sub("", name))
    with pd.ExcelWriter(file, engine="openpyxl") as writer:
        table.to_excel(writer, sheet_name="predictions", index=False)
        for row in writer.sheets["predictions"].iter_rows():
            for cell in row:
                if isinstance(cell.value, str):
                    cell.data_type = "s"  # a string, even if it starts with "="
    return row_count
