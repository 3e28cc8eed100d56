"""Normalization of cell text, and recognition of missing-value markers."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

MISSING_MARKERS = frozenset(
    {"", ".", "?", "--", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "#n/a", "#null!", "\\n", "missing"}
    | {"unknown", "not available", "not applicable", "not reported", "not evaluated", "not done", "not recorded"}
    | {"blank(s)", "discrepancy", "not specified", "not assessed", "not tested", "not measured", "not known"}
)
# Missing only in numeric and date columns: elsewhere they may be levels ("none" as a treatment, "-" as a test result).
NUMERIC_MISSING_MARKERS = frozenset({"none", "-", "\N{EN DASH}", "\N{EM DASH}", "nd", "unk", "#div/0!", "#value!"})
EMPTY_DATE_MASK_PATTERN = re.compile(r"[ _]*([/.-])[ _]*\1[ _:]*")  # an unfilled input field, such as "__/__/____"
GENOTYPE_PATTERN = re.compile(r"([A-HJ-Z])(?!\1)(?i:\1)")  # excludes Ii, which is stage II in title case
WORD_BOUNDARY_PATTERN = re.compile(r"[\W_]+|(?<=[a-z\d])(?=[A-Z])")
REDUNDANT_SUFFIX_PATTERN = re.compile(r"(?<=\d)([.,]0+|[ tT]00:00:00)$|\.$")
MIN_SCIENTIFIC_MAGNITUDE = 1e21  # longer than any 64-bit identifier


def normalize_cell_text(cell: object) -> str:
    """Return `cell` as NFC text with single spaces: "" for a missing value, and "3" for 3.0."""
    if isinstance(cell, str):
        if cell.isascii() and cell.isalnum():
            return cell
        return " ".join(unicodedata.normalize("NFC", cell).replace("\0", " ").split())  # NUL pads fixed-width text
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, float | np.floating) and cell.is_integer():
        value = float(cell)
        return str(int(value) if abs(value) < MIN_SCIENTIFIC_MAGNITUDE else value)
    return cell.isoformat() if isinstance(cell, date) else str(cell)


def normalize_cell_texts(cells: list[Any]) -> list[str]:
    """Apply `normalize_cell_text` to `cells`, with a fast path for normalized text such as a column of identifiers."""
    with suppress(TypeError):  # a cell is not a string
        if (concatenated := "".join(cells)).isascii() and concatenated.isprintable() and " " not in concatenated:
            return cells
    return list(map(normalize_cell_text, cells))


def casefold_cell_text(cell: object) -> str:
    return normalize_cell_text(cell).casefold()


def normalize_column_name(name: str) -> str:
    """Return `name` as lower-case words separated by spaces: "OS.time" and "osTime" give "os time"."""
    return WORD_BOUNDARY_PATTERN.sub(" ", name).strip().casefold()


def is_missing(text: str) -> bool:
    """Return whether `text` is a missing-value marker, ignoring brackets and a spreadsheet's escaping apostrophe."""
    text = text.casefold().lstrip("'")
    return (
        text.strip("[]()") in MISSING_MARKERS
        or text in MISSING_MARKERS
        or bool(EMPTY_DATE_MASK_PATTERN.fullmatch(text))
    )


def is_case_sensitive(texts: Iterable[str]) -> bool:
    """Return whether `texts` include a genotype such as Aa, the only kind of label whose case is significant."""
    return any(map(GENOTYPE_PATTERN.fullmatch, texts))


def get_level_key(text: str, keep_case: bool = False) -> str:
    """Return the canonical key that is common to all spellings of one category level."""
    text = unicodedata.normalize("NFKC", text)
    text = REDUNDANT_SUFFIX_PATTERN.sub("", text) if text.count(".") < 2 or text.endswith(".") else text
    return text if keep_case else text.casefold()


def format_list(items: Iterable[object], max_count: int = 20) -> str:
    """Return the first `max_count` of `items` separated by commas, followed by the number omitted."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:max_count]) + f" and {len(texts) - max_count:,} more" * (len(texts) > max_count)
