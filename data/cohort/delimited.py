"""Delimited text files. The layout is inferred from the first lines, and pandas parses the rest."""

import importlib.util
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, zip_longest
from types import ModuleType
from typing import IO, Self

import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cells.text import casefold_cell_text, is_missing
from survpfn.data.cohort.covariates import has_identifier_name
from survpfn.data.cohort.header import HEADER_SEARCH_ROWS, SAMPLED_COLUMNS, Header, find_header
from survpfn.data.cohort.source import FileSource
from survpfn.data.cohort.table import detect_locale_formats

SEPARATORS = "\t;|, "  # the first wins a tie; the comma comes late because it may be a decimal mark
BLOCK_BYTES, ENCODING_SAMPLE_BYTES, MAX_LINE_LENGTH = 2**20, 2**24, 2**26
MIN_HEAD_LINES = 20  # sampled even if they exceed BLOCK_BYTES
DISABLED_DECIMAL = "\x1f"  # as pandas' decimal mark, it leaves every fractional number as text
DEFAULT_MISSING_MARKERS = ("", "NA", "NaN", "nan", ".")
DECIMAL_POINT_PATTERN = re.compile(r"-?\d+\.\d+")
ZERO_PADDED_PATTERN = re.compile(r"0\d+")


@dataclass(frozen=True)
class DelimitedFile:
    source: FileSource
    encoding: str | None
    separator: str
    header: Header
    head: pd.DataFrame  # the first data rows and columns, as text
    width: int  # the largest cell count of the header and those rows

    @classmethod
    def from_source(cls, source: FileSource, expected_names: Sequence[str]) -> Self:
        """Infer the encoding, the separator and the header, which is the row with most of `expected_names`."""
        encoding = _detect_encoding(source)
        with io.TextIOWrapper(source.open(), encoding) as file:
            lines = _read_first_lines(file, source)
        separator, grid, header_index = _detect_separator(lines, expected_names)
        names = grid[header_index]
        rows = [row for row in grid[header_index + 1 : -1] or grid[header_index + 1 :] if row]
        # R writes no header cell for its row names. Unquoted decimal commas would also add one cell per row.
        has_extra_cell = all(len(row) == len(names) + 1 for row in rows) and any(row[-1] for row in rows)
        has_row_names = has_extra_cell and len({row[0] for row in rows}) == len(rows)
        if has_row_names and (separator != "," or lines[0][0] == '"' or _starts_with_row_numbers(names, rows)):
            names = ["row names", *names]
        header = Header.from_grid(source.path, grid, header_index, names)
        columns = zip_longest(*(row[:SAMPLED_COLUMNS] for row in grid[header.first_data_index :]), fillvalue="")
        head = pd.DataFrame(list(columns), dtype=object).T
        return cls(source, encoding, separator, header, head, max(len(names), *map(len, grid[header_index:])))

    @property
    def default_decimal(self) -> str | None:
        return None if self.separator == ";" else "."

    def count_lines(self) -> Iterator[int]:
        """Yield the running count of LF, CRLF or CR line ends, which is much faster than parsing."""
        with self.source.open() as file:
            line_count = 0
            while block := file.read(BLOCK_BYTES):
                yield (line_count := line_count + max(block.count(b"\n"), block.count(b"\r")))

    def read_chunks(self, row_count: int, text_names: Collection[str], decimal: str | None) -> Iterator[pd.DataFrame]:
        """Yield chunks of `row_count` lines. Columns of plain numbers are parsed, unless they are in `text_names`."""
        if not decimal:
            marks = detect_locale_formats(self.head, "number")
            decimal = marks.pop() if len(marks) == 1 else None if marks else self.default_decimal
        text_keys = set(map(casefold_cell_text, text_names))
        text_indices = {
            index
            for index, name in enumerate(self.header.names)
            if casefold_cell_text(name) in text_keys or has_identifier_name(name)
        }
        text_indices |= {index for index, cells in self.head.items() if any(map(ZERO_PADDED_PATTERN.fullmatch, cells))}
        markers = list({*DEFAULT_MISSING_MARKERS, *filter(is_missing, pd.unique(self.head.to_numpy().ravel()))})
        column_indices = range(self.width + 1)  # one extra, because pandas silently truncates a chunk's first row
        # The first column keeps its markers as text, so that a row of markers differs from an empty row.
        markers_by_index = {index: markers if index else [""] for index in column_indices}
        with io.TextIOWrapper(self.source.open(), self.encoding) as file:
            for chunk in pd.read_csv(
                file,
                sep=r"\s+" if self.separator == " " else self.separator,
                decimal=DISABLED_DECIMAL if decimal in (None, self.separator) else decimal,
                header=None,
                names=column_indices,
                index_col=False,
                skiprows=self.header.first_data_index,
                skip_blank_lines=False,
                skipinitialspace=True,
                converters=dict.fromkeys(text_indices, str),  # `dtype` would slow down every other column
                na_values=markers_by_index,
                keep_default_na=False,
                chunksize=row_count,
                low_memory=False,
            ):
                chunk.index += self.header.first_data_index + 1
                yield self.header.label_rows(chunk)


def _starts_with_row_numbers(names: list[str], rows: list[list[str]]) -> bool:
    """Return whether `rows` start with increasing integers that `names` omits, and have points as decimal marks."""
    if has_identifier_name(names[0]) or not all(row[0].isdecimal() for row in rows):
        return False
    is_increasing = all(int(row[0]) < int(next_row[0]) for row, next_row in pairwise(rows))
    return is_increasing and any(DECIMAL_POINT_PATTERN.fullmatch(cell) for row in rows for cell in row)


def _detect_encoding(source: FileSource) -> str | None:
    from bs4.dammit import UnicodeDammit  # slow to import

    with source.open() as file:
        sample = file.read(ENCODING_SAMPLE_BYTES) + file.readline(MAX_LINE_LENGTH)
    sample += bytes(len(sample) % 2)  # the sample must end on a character boundary, in UTF-16 too
    return UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252"]).original_encoding


def _read_first_lines(file: IO[str], source: FileSource) -> list[str]:
    lines, total_length = list[str](), 0
    while len(lines) < (HEADER_SEARCH_ROWS if total_length < BLOCK_BYTES else MIN_HEAD_LINES):
        if not (line := file.readline(MAX_LINE_LENGTH)):
            break
        if len(line) == MAX_LINE_LENGTH:
            raise InputError(f"{source.path}, line {len(lines) + 1} is longer than the limit of 64 MiB.")
        lines.append(line.lstrip("\ufeff"))
        total_length += len(line)
    if not any(map(str.strip, lines)):
        raise InputError(f"{source.path} is empty.")
    return lines


@cache
def _load_private_csv_module() -> ModuleType:
    """Return a separate instance of `_csv`, because `field_size_limit` applies to every user of a module instance."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_LINE_LENGTH)
    return module


def _detect_separator(lines: list[str], expected_names: Sequence[str]) -> tuple[str, list[list[str]], int]:
    """Return the separator, `lines` split by it, and the header's row index.

    The separator is the one that yields most of `expected_names`, and in a tie the most rows of equal width.
    """
    candidates = []
    for separator in SEPARATORS:
        if separator == SEPARATORS[0] or any(separator in line for line in lines):
            stripped_lines = [line.strip(" \n") + "\n" for line in lines] if separator == " " else lines
            grid = list(_load_private_csv_module().reader(stripped_lines, delimiter=separator, skipinitialspace=True))
            header_index, match_count = find_header(grid, expected_names)
            equal_width_count = max(Counter(len(row) for row in grid if len(row) > 1).values(), default=0)
            score = (match_count, min(equal_width_count, 1) if separator == " " else equal_width_count)
            candidates.append((score, (separator, grid, header_index)))
    return max(candidates, key=lambda candidate: candidate[0])[1]
