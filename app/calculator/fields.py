"""The form field of each model column, and the parsing of its text."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Self
from urllib.parse import quote

import numpy as np
import pandas as pd

from survpfn.app.calculator.levels import sort_levels
from survpfn.common.errors import InputError
from survpfn.data.cells import numbers
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.cohort.table import RawTable
from survpfn.data.schema import Column
from survpfn.data.variables import BOOLEAN_VALUES

EPOCH = date(1970, 1, 1)
# A separator that could also be a decimal comma or a thousands separator: "2,5", "1,826", "1 826".
AMBIGUOUS_SEPARATOR_PATTERN = re.compile(r"(?<![\d.])([\d.]*+(,\d[\d.]*)+|[1-9]\d{0,2}( \d{3})+(?!\d))")


@dataclass(frozen=True)
class FormField:
    key: str  # the input's name; with a position instead, a page left open from another model would mix up columns
    label: str
    hint: str = ""
    levels: tuple[str, ...] = ()  # the options of a <select>; empty for a text input
    input_mode: str = "text"
    is_required: bool = False

    @classmethod
    def from_column(cls, column: Column) -> Self:
        key = get_field_key(column.name)
        if column.kind == "boolean":
            return cls(key, column.name, levels=("false", "true"))
        if column.low is None or column.high is None:
            levels = column.levels if column.kind == "ordered" else sort_levels(column.levels)
            return cls(key, column.name, levels=tuple(levels))
        if _is_binary(column):
            return cls(key, column.name, levels=("0", "1"))
        if column.kind == "date":
            low, high = (np.datetime64(math.floor(days), "D") for days in (column.low, column.high))
            return cls(key, column.name, f"YYYY-MM-DD. Cohort: {low} to {high}")
        unit = " days" if column.kind == "duration" else ""
        hint = f"Cohort: {format_number(column.low)} to {format_number(column.high)}{unit}"
        # A phone's decimal keypad has no minus sign.
        return cls(key, column.name, hint, input_mode="decimal" if column.low >= 0 else "text")


def get_field_key(column_name: str) -> str:
    return f"patient.{quote(column_name, safe='')}"


def format_number(value: float) -> str:
    return f"{value:.8g}"


def split_times(text: str) -> list[str]:
    """Return the items of a list of times. A separator that could be part of one number is an error."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    if match := AMBIGUOUS_SEPARATOR_PATTERN.search(text):
        single_times = " or ".join(map(format_number, dict.fromkeys(numbers.parse_candidates(match[0]).values())))
        items = re.findall(r"[^ ,]+", match[0])
        readings = [f"{single_times} for one time"] * bool(single_times)
        readings += [f"{'; '.join(items)} for {len(items)} times"] * (len(items) > 1)
        raise InputError(f'"{match[0]}" is ambiguous. Enter {", or ".join(readings)}.')
    return re.findall(r"[^ ,;]+", text)


def find_coded_missing_columns(columns: Sequence[Column], texts: Mapping[str, str], options: CohortOptions) -> set[str]:
    """Return the names of the `columns` whose text is one of the codes in `options.missing`, as in a file."""
    if not options.missing:
        return set()
    cells: dict[str, object] = {column.name: texts.get(column.name, "") for column in columns}
    for column in columns:
        if column.kind in ("number", "duration"):
            with suppress(InputError):  # a code need not be a number
                cells[column.name] = parse_number(texts.get(column.name, ""))
    reader = ColumnReader(RawTable(Path(), pd.DataFrame([cells])), options)
    return {name for name in cells if texts.get(name) and reader.read_cells(name).isna().item()}


def parse_value(column: Column, text: str) -> object:
    """Return `text` as a value of `column`, or a missing value if it is empty.

    This is stricter than reading a file's cell: "6 months" or "<5" in a numeric field is an input error.
    """
    if column.levels:
        return text or None  # the schema matches it to a level
    if column.kind == "date":
        try:
            return pd.Timestamp(date.fromisoformat(text) if text else None)
        except ValueError:
            raise InputError("Enter a date as YYYY-MM-DD.") from None
    if column.kind == "boolean" and text:
        if (value := {**BOOLEAN_VALUES, "0": 0.0, "1": 1.0}.get(text.casefold())) is None:
            raise InputError("Choose true or false.")
        return value
    if _is_binary(column) and text in BOOLEAN_VALUES:  # JSON's true and false
        return BOOLEAN_VALUES[text]
    return parse_number(text) if text else np.nan


def parse_number(text: str) -> float:
    """Return `text` as a finite number. A comma that could be a decimal mark or a thousands separator is an error."""
    candidates = numbers.parse_candidates(text)
    if not candidates or not all(map(math.isfinite, candidates.values())):
        raise InputError("Enter a number, without a unit.")
    if "," in text and len(set(candidates.values())) > 1:
        raise InputError(f"This could be {' or '.join(map(format_number, candidates.values()))}. Enter one of those.")
    return next(iter(candidates.values()))


def get_range_note(column: Column, value: object) -> str | None:
    """Return a note if `value` is outside the training range of `column`."""
    if column.low is None or column.high is None or pd.isna(value):
        return None
    number = (value.date() - EPOCH).days if isinstance(value, pd.Timestamp) else value
    side = "Below" if number < column.low else "Above" if number > column.high else None  # type: ignore[operator]
    return side and f"{side} the cohort's range."


def _is_binary(column: Column) -> bool:
    return column.is_integer and (column.low, column.high) == (0, 1)
