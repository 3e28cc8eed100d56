"""A categorical column as fitted: the mapping from cells to levels, and from levels to encoded columns."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cells import numbers
from survpfn.data.cells.text import get_level_key, is_case_sensitive, normalize_cell_text
from survpfn.data.outcome import Outcome
from survpfn.data.variables import BOOLEAN_VALUES, DistinctCells

# Rarer levels are not modelled or stored, so identifier columns add no parameters and no label identifies a patient.
MIN_ROWS_PER_LEVEL = 3
MAX_LEVELS = 2_000
MIN_CODED_LEVELS = 40  # tuned: from this count, a random effect pools levels better than the pretrained priors do
MISSING_CODE, UNSEEN_CODE = -1, -2


@dataclass(frozen=True)
class Factor:
    """The field names are keys in model files."""

    name: str
    levels: list[str]  # in the user's spelling
    has_missing: bool  # whether the cohort had missing values, which then form an additional level
    form: Literal["indicators", "flag", "ordered", "coded"]  # the last three are one column of level codes
    keeps_case: bool = False  # True for genotypes, even if only omitted rare levels had mixed case

    @classmethod
    def fit(cls, values: pd.Series, outcome: Outcome, level_numbers: bool) -> Self | None:
        """Return the factor for the categorical `values`, or None if they are constant or all levels are rare.

        `level_numbers` forces one column of level codes.
        """
        name, labels = str(values.name), [normalize_cell_text(level) for level in values.cat.categories]
        missing_count, *counts = _count_episodes(values.cat.codes.to_numpy(int) + 1, len(labels) + 1, outcome).tolist()
        if np.count_nonzero([missing_count, *counts]) < 2:
            return None
        if values.cat.ordered:
            return cls(name, labels, False, "ordered")
        order = np.argsort(np.negative(counts), kind="stable")
        levels = [labels[index] for index in order if counts[index] >= MIN_ROWS_PER_LEVEL]
        if len(levels) > MAX_LEVELS:
            raise InputError(
                f"Column {name!r} has {len(levels):,} levels; the limit is {MAX_LEVELS:,}. Group them or drop it."
            )
        if not levels:
            return None
        has_missing, keeps_case = missing_count > 0, is_case_sensitive(labels)
        if level_numbers:
            return cls(name, levels, has_missing, "ordered", keeps_case)
        if len(levels) >= MIN_CODED_LEVELS:
            return cls(name, levels, has_missing, "coded", keeps_case)
        return cls(name, levels, has_missing, "flag" if len(levels) == len(labels) == 2 else "indicators", keeps_case)

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return len(self.levels) + self.has_missing if self.form == "indicators" else 1

    @property
    def level_count(self) -> int:
        """The number of level codes if `form` is "coded", with missing as the last level, and otherwise 0."""
        return len(self.levels) + self.has_missing if self.form == "coded" else 0

    def get_codes(self, values: pd.Series) -> np.ndarray:
        """Return each row's index in `levels`, `MISSING_CODE`, or `UNSEEN_CODE` if no level matches."""
        cells = DistinctCells.from_column(values)
        codes = [self._match_level(cell, text) for cell, text in zip(cells.values, cells.texts, strict=True)]
        return np.array(codes)[cells.codes]

    def encode(self, values: pd.Series, out: np.ndarray) -> None:
        """Write the encoding of `values` to `out`, a zero-filled array (width, rows)."""
        codes = self.get_codes(values)
        if self.form == "coded" and self.has_missing:
            codes = np.where(codes == MISSING_CODE, len(self.levels), codes)
        if self.form != "indicators":
            out[0] = np.where(codes < 0, np.nan, codes)
            return
        row_indices = np.flatnonzero(codes >= (MISSING_CODE if self.has_missing else 0))
        out[codes[row_indices], row_indices] = 1  # MISSING_CODE indexes the last column

    def _match_level(self, cell: object, text: str) -> int:
        """Return the code of `cell`, matched by exact spelling, then by canonical key, then by numeric value.

        The order matters, because a stored model may have levels that differ only in case, or one named "unknown".
        """
        spelling = cell if isinstance(cell, str) else normalize_cell_text(cell)
        if cell is not None and spelling in self._code_by_spelling:
            return self._code_by_spelling[spelling]
        if (
            code := self._code_by_key.get(get_level_key(normalize_cell_text(cell), self._is_case_sensitive))
        ) is not None:
            return code
        return self._code_by_value.get(_parse_numeric_label(text), UNSEEN_CODE) if text else MISSING_CODE

    @cached_property
    def _is_case_sensitive(self) -> bool:
        return self.keeps_case or is_case_sensitive(self.levels)

    @cached_property
    def _code_by_spelling(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self.levels)}

    @cached_property
    def _code_by_key(self) -> dict[str, int]:
        keys = [get_level_key(normalize_cell_text(level), self._is_case_sensitive) for level in self.levels]
        return {key: code for code, key in reversed(list(enumerate(keys))) if key}

    @cached_property
    def _code_by_value(self) -> dict[float | None, int]:
        """Needed because pandas reads the label 01 as 1, and a file may contain True where a DataFrame contains 1."""
        values = [_parse_numeric_label(level) for level in self.levels]
        counts = Counter(values)
        return {value: code for code, value in enumerate(values) if value is not None and counts[value] == 1}


def _parse_numeric_label(text: str) -> float | None:
    return next(iter(numbers.parse_candidates(text).values()), BOOLEAN_VALUES.get(text.casefold()))


def _count_episodes(codes: np.ndarray, level_count: int, outcome: Outcome) -> np.ndarray:
    """Return the row count per level, excluding start-stop rows that continue a censored row of the same level."""
    continuation_codes = np.array(outcome.find_continuation_codes(codes) if outcome.is_left_truncated else [], int)
    return np.bincount(codes, minlength=level_count) - np.bincount(continuation_codes, minlength=level_count)
