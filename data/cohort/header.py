"""Separation of a sheet's or text file's data rows from its titles, header, repeated headers and footer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.blocks import get_text_mask
from survpfn.data.cells import dates, numbers
from survpfn.data.cells.text import (
    NUMERIC_MISSING_MARKERS,
    casefold_cell_text,
    format_list,
    is_missing,
    normalize_cell_text,
    normalize_cell_texts,
)
from survpfn.data.cohort.table import raise_if_duplicate_names

type Grid = Sequence[Sequence[Any]]
HEADER_SEARCH_ROWS = 200
SAMPLED_ROWS, SAMPLED_COLUMNS = 30, 200  # compared with a row to decide whether it is data
MAX_EXTRA_ROWS = 6  # of subheaders below the header, and of totals and footnotes below the data
# Three or more words, a comment or footnote mark, or only symbols, such as a rule or an end-of-file character.
FOOTNOTE_PATTERN = re.compile(r"\S+ \S+ |[#*(]|[\W_]+$")
SUMMARY_LABEL_PATTERN = re.compile(r"(grand |sub)?totals?|sum(me)?|gesamt|mean|average|median|overall")


def find_header(grid: Grid, expected_names: Sequence[str]) -> tuple[int, float]:
    """Return the index of the row with most of `expected_names`, and their count (less 0.5 for a # comment).

    If no row has any, return the row with the most non-empty cells, and 0.
    """
    expected_keys, scores = set(map(casefold_cell_text, expected_names)), []
    for row in grid[:HEADER_SEARCH_ROWS]:
        match_count = len(expected_keys.intersection(map(casefold_cell_text, row)))
        scores.append(match_count - 0.5 * (match_count and _is_comment(row)))
        if expected_keys and scores[-1] == len(expected_keys):
            break
    if any(scores):
        return int(np.argmax(scores)), max(scores)
    cell_counts = [sum(cell != "" for cell in row) * (not _is_comment(row)) for row in grid[:HEADER_SEARCH_ROWS]]
    return int(np.argmax(cell_counts)), 0


@dataclass(frozen=True)
class Header:
    path: Path
    names: list[str]  # empty for an unnamed column
    row_index: int  # zero-based
    subheader_count: int  # rows below it that contain units or alternative names
    repeated_rows: set[int] = field(default_factory=set)  # the numbers of those that `label_rows` has skipped

    @classmethod
    def from_grid(cls, path: Path, grid: Grid, row_index: int, names: Sequence[Any]) -> Self:
        """Return the header at `row_index`. Subheaders are the next rows with only text in the numeric columns."""
        rows = [row[:SAMPLED_COLUMNS] for row in grid[row_index + 1 : row_index + 1 + MAX_EXTRA_ROWS + SAMPLED_ROWS]]
        classes = np.array(list(zip_longest(*(map(_classify_cell, row) for row in rows), fillvalue="")), ndmin=2).T
        numeric_mask = (classes == "value").sum(0) > (classes[MAX_EXTRA_ROWS:] == "text").sum(0)

        def is_subheader(row_classes: np.ndarray) -> bool:
            text_count = (row_classes[numeric_mask] == "text").sum()
            has_value = "value" in row_classes[numeric_mask]
            return not has_value and (text_count > 1 or text_count == (row_classes != "").sum())

        subheader_count = len(list(takewhile(is_subheader, classes[:MAX_EXTRA_ROWS]))) if numeric_mask.any() else 0
        raise_if_duplicate_names(path, names := normalize_cell_texts(list(names)))
        return cls(path, names, row_index, subheader_count)

    @property
    def first_data_index(self) -> int:
        return self.row_index + 1 + self.subheader_count

    @property
    def notes(self) -> list[str]:
        row_numbers = format_list(range(self.row_index + 2, self.first_data_index + 1))
        notes = [f"Taken for part of the header, and skipped: rows {row_numbers}."] * bool(self.subheader_count)
        if self.repeated_rows:
            notes.append(f"Repeats of the header, and skipped: rows {format_list(sorted(self.repeated_rows))}.")
        return notes

    def label_rows(self, body: pd.DataFrame) -> pd.DataFrame:
        """Return `body` with the header's names, and without empty rows, repeated headers and empty unnamed columns.

        `body` has one column per entry of `names`, then any excess columns. Each is labelled by its index in the file.
        It may be modified in place.
        """
        width = len(self.names)
        if (overflow_mask := _get_nonempty_mask(body.iloc[:, width:]).any(1)).any():
            raise InputError(
                f"{self.path}, row {format_list(body.index[overflow_mask])} has more cells than the header. "
                "Look for an unquoted separator in it, or a missing column name."
            )
        for index in body.columns[width:]:
            del body[index]  # in a wide table, this is much faster than slicing
        first_cells = body.iloc[:, 0]
        if (candidate_mask := (first_cells.isna() | first_cells.isin(["", " "])).to_numpy()).any():
            candidates = body.iloc[candidate_mask]
            if (empty_mask := ~_get_nonempty_mask(candidates).any(1)).any():
                body = body.drop(candidates.index[empty_mask])
        if len(repeated_rows := self._find_repeated_headers(body)):
            self.repeated_rows.update(repeated_rows)
            body = body.drop(repeated_rows)
        body.columns = [
            name or f"unnamed column {index + 1}" for index, name in zip(body.columns, self.names, strict=True)
        ]
        unnamed_columns = body.iloc[:, [index for index, name in enumerate(self.names) if not name]]
        for name in unnamed_columns.columns[~_get_nonempty_mask(unnamed_columns).any(0)]:
            del body[name]
        return body

    def _find_repeated_headers(self, body: pd.DataFrame) -> pd.Index:
        """Return the labels of the rows that repeat the header, as paginated and concatenated exports do."""
        rows, names = body.iloc[:, :SAMPLED_COLUMNS], self.names[:SAMPLED_COLUMNS]
        if not (text_mask := get_text_mask(rows)).any():
            return rows.index[:0]
        # Numeric columns come first: they usually exclude every row without a scan of the text columns.
        for index in np.argsort(text_mask, kind="stable"):
            cells, name = rows.iloc[:, index], names[index]
            if text_mask[index] or not name:
                rows = rows[cells.isin([cell for cell in cells.unique() if _is_header_cell(cell, name)]).to_numpy()]
            else:
                rows = rows[cells.isin(list(numbers.parse_candidates(name).values())).to_numpy() | is_missing(name)]
            if not len(rows):
                break
        return rows.index


def remove_footer(cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return `cells` without trailing totals and footnotes, and a note that lists the removed rows."""
    sample, stop = cells.iloc[:, :SAMPLED_COLUMNS], len(cells)
    while stop > max(len(cells) - MAX_EXTRA_ROWS, 0) and _is_footer(sample.iloc[stop - 1], sample.iloc[: stop - 1]):
        stop -= 1
    if stop == len(cells):
        return cells, []
    return cells.iloc[:stop], [f"Taken for totals or footnotes, and skipped: rows {format_list(cells.index[stop:])}."]


def _is_footer(row: pd.Series, previous_rows: pd.DataFrame) -> bool:
    """Return whether `row` is a footnote, a labelled summary, or has the column sums of `previous_rows`."""
    texts = {name: text for name, text in row.map(casefold_cell_text).items() if text}
    name, text = next(iter(texts.items()), (row.index[0], ""))
    if len(texts) == 1 < len(row) - 1 and name == row.index[0] and FOOTNOTE_PATTERN.match(text):
        return True
    if SUMMARY_LABEL_PATTERN.fullmatch(text.rstrip(":")) and not (previous_rows[name] == row[name]).any():
        return len(texts) < len(row) or previous_rows[name].is_unique  # otherwise a rare level: "total" gastrectomy
    if len(previous_rows) <= SAMPLED_ROWS or len(texts) == len(row):
        return False
    sum_count = 0
    for name in texts:
        if isinstance(row[name], int | float | np.number):
            values = pd.to_numeric(previous_rows[name], errors="coerce").to_numpy(float)
            with np.errstate(all="ignore"):  # the column may contain codes near the largest float
                sum_count += abs(np.nansum(values) - row[name]) < 1e-6 and (values > 0).sum() > 10
    return sum_count > 1


def _get_nonempty_mask(cells: pd.DataFrame) -> np.ndarray:
    """Return (rows, columns): whether each cell is neither missing nor whitespace."""
    mask = cells.notna().to_numpy(bool, copy=True)
    for index in np.flatnonzero(get_text_mask(cells)):
        column = cells.iloc[:, index]
        mask[:, index] &= ~column.isin([cell for cell in column.unique() if not normalize_cell_text(cell)]).to_numpy()
    return mask


def _is_header_cell(cell: Any, name: str) -> bool:
    """Concatenating files leaves a byte order mark before each header, which also prevents its unquoting."""
    text = normalize_cell_text(cell)
    return (text[1:].strip('"') if text.startswith("\ufeff") else text) == name


def _is_comment(row: Sequence[Any]) -> bool:
    return len(row) > 0 and normalize_cell_text(row[0]).startswith("#")


def _classify_cell(cell: Any) -> Literal["", "value", "text"]:
    """Return "" for a missing cell, "value" for a number or a date, and otherwise "text"."""
    text = normalize_cell_text(cell)
    if is_missing(text) or text.casefold() in NUMERIC_MISSING_MARKERS:
        return ""
    return "value" if numbers.parse_quantity(text).candidates or dates.parse_candidates(text) else "text"
