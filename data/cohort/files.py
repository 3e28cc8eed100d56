"""Reading any supported file as a `RawTable`, whole or in chunks."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from survpfn.common.errors import InputError
from survpfn.data.cohort import binary_formats
from survpfn.data.cohort.delimited import DelimitedFile
from survpfn.data.cohort.header import HEADER_SEARCH_ROWS, remove_footer
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.cohort.source import DECOMPRESSORS, MAX_IN_MEMORY_BYTES, FileSource
from survpfn.data.cohort.table import RawTable, raise_if_duplicate_names
from survpfn.data.limits import check_size

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat")
EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xls")
R_SUFFIXES = (".rds", ".rdata", ".rda")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, *EXCEL_SUFFIXES, ".parquet", *binary_formats.PYREADSTAT_READERS, *R_SUFFIXES)
SUFFIXES = (*TABLE_SUFFIXES, *DECOMPRESSORS, ".zip")
CELLS_PER_CHUNK = 2**21
# pandas has an overhead per column and chunk, so a wide file needs few chunks. Parsing takes about 40 bytes per cell.
MIN_ROWS_PER_CHUNK, MAX_CHUNKS = 100, 8
PROGRESS_DELAY = 2  # seconds before the progress bar appears

logger = logging.getLogger(__name__)


class _ReadProgressBar(tqdm):
    """Avoids tqdm's default multiprocessing lock, whose creation fixes the process's start method."""

    monitor_interval = 0  # no background thread


_ReadProgressBar.set_lock(threading.RLock())


def read_table(path: Path, options: CohortOptions, expected_names: Sequence[str]) -> RawTable:
    """Read a whole file. `expected_names` are column names that identify the header row and the sheet."""

    def check_table_size(row_count: int, column_count: int) -> None:
        non_covariate_count = len(expected_names) + len(options.drop) + 1  # 1 for an identifier
        check_size(row_count, max(column_count - non_covariate_count, 1))

    with _translate_read_errors(path):
        source = _resolve_source(path, options)
        if source.suffix not in TEXT_SUFFIXES:
            return _validate_table(_read_binary_file(source, expected_names, check_table_size))
        file = DelimitedFile.from_source(source, expected_names)
        line_count = 0
        try:
            for line_count in file.count_lines():
                check_table_size(line_count - HEADER_SEARCH_ROWS, len(file.header.names))
        except InputError as error:
            raise InputError(f"{path} is too large, counting no further than line {line_count:,}. {error}") from None
        chunks = _read_text_chunks(file, options, (), line_count)
        cells, footer_notes = remove_footer(_concatenate_with_progress(chunks, line_count))
        notes = (*file.header.notes, *footer_notes)
        return _validate_table(
            RawTable(path, cells, file.default_decimal, notes=notes, get_other_chunks=lambda: [file.head])
        )


def read_chunks(
    path: Path, options: CohortOptions, expected_names: Sequence[str], text_names: Sequence[str]
) -> Iterator[RawTable]:
    """Read a file with no row limit: text and Parquet in chunks, and other formats as one chunk.

    The columns in `text_names` contain labels, and are not parsed as numbers.
    """
    with _translate_read_errors(path):
        source = _resolve_source(path, options)
        if source.suffix in TEXT_SUFFIXES:
            file = DelimitedFile.from_source(source, expected_names)
            head_chunks, decimal, notes = [file.head], file.default_decimal, list[str]()
        elif source.suffix == ".parquet":
            file, head_chunks, decimal, notes = None, [], ".", []
        else:
            yield _validate_table(_read_binary_file(source, expected_names, lambda row_count, column_count: None))
            return

        def read_nonempty_chunks() -> Iterator[pd.DataFrame]:
            if file:
                return filter(len, _read_text_chunks(file, options, text_names))
            return filter(len, binary_formats.read_parquet_chunks(source, _get_chunk_row_count))

        row_count = 0
        for chunk, next_chunk in pairwise(chain(read_nonempty_chunks(), [None])):
            cells, footer_notes = remove_footer(chunk) if file and next_chunk is None else (chunk, [])
            notes += footer_notes
            if cells is not None and len(cells):
                row_count += len(cells)
                yield _validate_table(
                    RawTable(path, cells, decimal, get_other_chunks=lambda: chain(head_chunks, read_nonempty_chunks()))
                )
        if not row_count:
            raise InputError(f"{path} has no rows below its header.")
        for note in (*(file.header.notes if file else ()), *notes):
            logger.warning("%s: %s", path, note)


def _resolve_source(path: Path, options: CohortOptions) -> FileSource:
    byte_count, source = path.stat().st_size, FileSource.from_path(path, TABLE_SUFFIXES, options.sheet)
    if source.suffix not in TABLE_SUFFIXES:
        raise InputError(f"{path} has the unsupported extension {source.suffix!r}. Expected {', '.join(SUFFIXES)}.")
    if source.suffix in (*EXCEL_SUFFIXES, *R_SUFFIXES) and byte_count > MAX_IN_MEMORY_BYTES:
        raise InputError(f"{path} has {byte_count:,} bytes, over the limit of 2 GiB. Save it as CSV or Parquet.")
    return source


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Convert a parser's exception to an `InputError` that names `path`."""
    try:
        yield
    except InputError, FileNotFoundError, PermissionError, IsADirectoryError, MemoryError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read {path}: {error}. Save it with the UTF-8 encoding.") from None
    except Exception as error:  # each library raises different exceptions for a corrupt file
        raise InputError(f"Cannot read {path}: {str(error).strip()}. Correct it or save it again.") from None


def _read_binary_file(
    source: FileSource, expected_names: Sequence[str], check_table_size: binary_formats.SizeCheck
) -> RawTable:
    if source.suffix in EXCEL_SUFFIXES:
        return binary_formats.read_excel(source, expected_names)
    if source.suffix in R_SUFFIXES:
        return binary_formats.read_r(source, expected_names)
    if source.suffix == ".parquet":
        return binary_formats.read_parquet(source, check_table_size)
    return binary_formats.read_with_pyreadstat(source, check_table_size)


def _read_text_chunks(
    file: DelimitedFile, options: CohortOptions, text_names: Sequence[str], line_count: int = 0
) -> Iterator[pd.DataFrame]:
    text_names = [*text_names, *options.categorical, *filter(None, (options.id, options.group))]
    return file.read_chunks(
        max(_get_chunk_row_count(file.width), line_count // MAX_CHUNKS), text_names, options.decimal
    )


def _get_chunk_row_count(column_count: int) -> int:
    return max(CELLS_PER_CHUNK // column_count, MIN_ROWS_PER_CHUNK)


def _concatenate_with_progress(chunks: Iterator[pd.DataFrame], line_count: int) -> pd.DataFrame:
    nonempty_chunks = []  # an empty chunk would affect the dtypes of the result
    with _ReadProgressBar(
        desc="Reading", total=line_count, unit=" rows", unit_scale=True, delay=PROGRESS_DELAY, leave=False, disable=None
    ) as progress:
        for chunk in filter(len, chunks):
            nonempty_chunks.append(chunk)
            progress.update(len(chunk))
    if len(nonempty_chunks) < 2:
        return nonempty_chunks[0] if nonempty_chunks else pd.DataFrame()
    return pd.concat(nonempty_chunks)


def _validate_table(table: RawTable) -> RawTable:
    if not len(table.cells):
        raise InputError(f"{table.path} has no rows below its header.")
    if not table.cells.columns.is_unique:
        raise_if_duplicate_names(table.path, table.cells.columns)
    return table
