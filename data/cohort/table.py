"""A file's unparsed cells, with lookup of columns and inference of the file's decimal mark and date order."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.blocks import get_text_mask
from survpfn.data.cells import dates, numbers
from survpfn.data.cells.dialect import ParsedKind
from survpfn.data.cells.text import casefold_cell_text, format_list
from survpfn.data.variables import DistinctCells

LOCALE_SAMPLE_ROWS, LOCALE_SAMPLE_COLUMNS = 5000, 500


@dataclass(frozen=True)
class RawTable:
    path: Path
    cells: pd.DataFrame  # indexed by each row's one-based number in the file
    default_decimal: str | None = "."  # the file format's decimal mark, used unless the numbers indicate another
    value_labels: dict[str, dict[Any, str]] = field(default_factory=dict)
    excel_epoch: pd.Timestamp | None = None
    notes: tuple[str, ...] = ()  # messages about skipped rows
    get_other_chunks: Callable[[], Iterable[pd.DataFrame]] = list  # more rows of the file, for `infer_locale_formats`

    def __getitem__(self, rows: np.ndarray) -> Self:
        text_cells, get_other_chunks = self.cells.loc[:, get_text_mask(self.cells)], self.get_other_chunks
        return replace(
            self, cells=self.cells.iloc[rows], get_other_chunks=lambda: chain(get_other_chunks(), [text_cells])
        )

    def find_column(self, name: str) -> str | None:
        """Return the name of the column that matches `name`, ignoring case and spacing, or None."""
        if name in self.cells.columns:
            return name
        matches = self._names_by_key.get(casefold_cell_text(name), [])
        if len(matches) > 1:
            raise InputError(f"{name!r} matches each of the columns {matches} in {self.path}. Spell it exactly.")
        return matches[0] if matches else None

    def require_column(self, name: str) -> str:
        """Return the result of `find_column`, or raise `InputError` if no column matches."""
        if match := self.find_column(name):
            return match
        suggestions = get_close_matches(name, self.cells.columns, 1)
        hint = (
            f"Did you mean {suggestions[0]!r}?"
            if suggestions
            else f"Choose from: {format_list(self.cells.columns, 30)}."
        )
        raise InputError(f"{self.path} has no column {name!r}. {hint}")

    def infer_locale_formats(self, kind: ParsedKind) -> set[str]:
        """Return the decimal marks or date orders of the first chunk that has unambiguous cells of `kind`."""
        chunks = chain(self.get_other_chunks(), [self.cells])
        return next(filter(None, (detect_locale_formats(chunk, kind) for chunk in chunks)), set())

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.cells.columns:
            names.setdefault(casefold_cell_text(name), []).append(name)
        return names


def raise_if_duplicate_names(path: Path, names: Iterable[str]) -> None:
    if duplicates := [repr(name) for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise InputError(f"{path} has two columns named {format_list(duplicates)}. Rename one.")


def detect_locale_formats(cells: pd.DataFrame, kind: ParsedKind) -> set[str]:
    """Return the decimal marks or date orders of the unambiguous cells in text columns that mostly contain `kind`."""
    parse_text: Callable[[str], dict[str, Any]] = (
        numbers.parse_candidates if kind == "number" else dates.parse_candidates
    )
    locale_formats = set()
    for index in np.flatnonzero(get_text_mask(cells))[:LOCALE_SAMPLE_COLUMNS]:
        column = cells.iloc[:, index]
        texts = DistinctCells.from_column(column if kind == "date" else column.iloc[:LOCALE_SAMPLE_ROWS]).texts
        candidates = [parse_text(text) for text in texts[:LOCALE_SAMPLE_ROWS] if text]
        if 2 * sum(map(bool, candidates)) > len(candidates):
            locale_formats |= {next(iter(candidate)) for candidate in candidates if len(candidate) == 1}
    return locale_formats
