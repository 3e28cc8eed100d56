"""Inference of a column's kind, and parsing of its cells. Files and DataFrames use the same rules."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pandas.api import types

from survpfn.common.errors import InputError
from survpfn.data.cells import dates, numbers
from survpfn.data.cells.dialect import Dialect, ParsedKind
from survpfn.data.cells.text import (
    NUMERIC_MISSING_MARKERS,
    get_level_key,
    is_case_sensitive,
    is_missing,
    normalize_cell_text,
    normalize_cell_texts,
)

Kind = Literal["number", "boolean", "date", "duration", "ordered", "factor"]
CATEGORICAL_KINDS = ("ordered", "factor")
KIND_BY_INFERRED_DTYPE: dict[str, Kind] = {
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal", "empty"), "number"),
    **dict.fromkeys(("datetime64", "datetime", "date", "period"), "date"),
    **dict.fromkeys(("timedelta64", "timedelta"), "duration"),
    "boolean": "boolean",
}
KIND_BY_NUMERIC_DTYPE: dict[str, Kind] = {"b": "boolean", "i": "number", "u": "number", "f": "number"}
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
MIN_DISTINCT_NUMBERS = 8  # fewer distinct numbers, mixed with other text, may be labels such as 1, 2, 3, 4a
MIN_ROWS_PER_LABEL = 3  # among numbers, text that occurs in fewer rows is treated as a typo
MAX_SAMPLED_TEXTS = 500  # if no distinct text in a sample of this size is a number or a date, the rest are not parsed
DAY = pd.Timedelta(days=1)
DATA_FRAME_DIALECT = Dialect()


def parse_column(values: pd.Series, kind: Kind | None = None, dialect: Dialect = DATA_FRAME_DIALECT) -> pd.Series:
    """Return `values` with a float, boolean, datetime, timedelta or category dtype.

    `kind` is the required kind. If it is None, the kind is inferred from the cells.
    """
    stored_kind = _get_stored_kind(values)
    if kind in CATEGORICAL_KINDS or (kind is None and stored_kind in CATEGORICAL_KINDS):
        return to_categorical(values)
    if stored_kind is None or stored_kind in CATEGORICAL_KINDS or (kind == "date" and stored_kind == "number"):
        return _parse_cells(DistinctCells.from_column(values), kind, dialect)
    if kind and (kind == "date") != (stored_kind == "date"):
        if values.isna().all():
            return parse_column(values.astype(object).where(values.notna(), None), kind, dialect)
        raise InputError(
            f"{dialect.describe_column(str(values.name))} was a {kind} when fitting, but now holds a {stored_kind}."
        )
    if stored_kind == "date":
        timestamps = values.dt.to_timestamp() if isinstance(values.dtype, pd.PeriodDtype) else values
        if timestamps.dtype.kind != "M":  # parsed as text, because pandas may reject a year such as 9999
            return _parse_cells(DistinctCells.from_column(timestamps), "date", dialect)
        return timestamps.dt.tz_convert(None) if timestamps.dt.tz else timestamps
    if stored_kind == "duration":
        return pd.to_timedelta(values)
    if stored_kind == "boolean":
        return values.astype("boolean")
    return pd.Series(values.to_numpy(float, na_value=np.nan), values.index, name=values.name)


def infer_kind(values: pd.Series) -> Kind:
    return _get_stored_kind(values) or _get_stored_kind(parse_column(values)) or "factor"


def infer_kinds(table: pd.DataFrame) -> dict[str, Kind]:
    dtypes = zip(table.columns, table.dtypes, strict=True)
    return {name: KIND_BY_NUMERIC_DTYPE.get(dtype.kind) or infer_kind(table[name]) for name, dtype in dtypes}


def to_float_array(values: pd.Series, kind: Kind, dialect: Dialect = DATA_FRAME_DIALECT) -> np.ndarray:
    """Parse `values` as `kind` and return them in float64: dates as days since 1970, and durations as days."""
    values = parse_column(values, kind, dialect)
    if values.dtype.kind == "M":
        return (values.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    return (values / DAY if values.dtype.kind == "m" else values).to_numpy(float, na_value=np.nan)


def to_categorical(values: pd.Series) -> pd.Series:
    """Return `values` as a categorical. Spellings with one key form one level, labelled by the most frequent one."""
    if isinstance(values.dtype, pd.CategoricalDtype) and values.dtype.ordered:
        return values
    cells = DistinctCells.from_column(values)
    keep_case, row_counts = is_case_sensitive(cells.texts), Counter[str]()
    for text, count in zip(cells.texts, cells.counts.tolist(), strict=True):
        row_counts[text] += count
    key_by_text = {text: get_level_key(text, keep_case) for text in row_counts if text}
    label_by_key = {key_by_text[text]: text for text in sorted(key_by_text, key=lambda text: (row_counts[text], text))}
    code_by_key = {key: code for code, key in enumerate(sorted(label_by_key))}
    codes = np.array([code_by_key[key_by_text[text]] if text else -1 for text in cells.texts], int)
    return cells.expand_to_rows(
        pd.Categorical.from_codes(codes, pd.Index([label_by_key[key] for key in code_by_key], object))
    )


def get_level_codes(values: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each row's level index (-1 if missing), and the canonical key of each level."""
    categorical = to_categorical(values).cat
    labels = [normalize_cell_text(label) for label in categorical.categories]
    keep_case = is_case_sensitive(labels)
    return categorical.codes.to_numpy(int), [get_level_key(label, keep_case) for label in labels]


@dataclass(frozen=True)
class DistinctCells:
    """A factorized column, so that each distinct cell is parsed once."""

    column: pd.Series
    codes: np.ndarray  # each row's index into the next two fields
    values: list[Any]  # the distinct values; the last is None, for missing cells
    texts: list[str]  # their normalized text; empty for a missing-value marker

    @classmethod
    def from_column(cls, column: pd.Series) -> Self:
        try:
            codes, distinct = pd.factorize(column)
        except TypeError:
            raise InputError(f"Column {column.name!r} holds lists or other containers. Flatten or drop it.") from None
        values = distinct.tolist()
        texts = [text if text[-1:].isdigit() or not is_missing(text) else "" for text in normalize_cell_texts(values)]
        return cls(column, np.where(codes < 0, len(values), codes), [*values, None], [*texts, ""])

    @property
    def counts(self) -> np.ndarray:
        """The row count of each distinct value."""
        return np.bincount(self.codes, minlength=len(self.values))

    def expand_to_rows(self, values: Any) -> pd.Series:
        """Return a Series with one value per row, from an array with one value per distinct cell."""
        return pd.Series(values[self.codes], self.column.index, values.dtype, self.column.name)

    def build_error(self, dialect: Dialect, invalid_mask: np.ndarray, message: str, hint: str) -> InputError:
        """Return the error for the rows of the distinct values in `invalid_mask`."""
        return dialect.build_cell_error(self.column, invalid_mask[self.codes], message, hint)


def _get_stored_kind(values: pd.Series) -> Kind | None:
    """Return the kind that follows from the type of `values`, or None for text, which must be parsed."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return "ordered" if values.dtype.ordered else "factor"
    inferred_dtype = types.infer_dtype(values, skipna=True)
    if inferred_dtype == "complex":
        raise InputError(f"Column {values.name!r} holds complex numbers. Convert it or drop it.")
    return KIND_BY_INFERRED_DTYPE.get(inferred_dtype)


def _parse_cells(cells: DistinctCells, kind: Kind | None, dialect: Dialect) -> pd.Series:
    """Parse `cells` as `kind`. If it is None, try booleans, numbers, dates and category labels in that order."""
    lowercase_texts = [text.casefold() for text in cells.texts]
    observed_mask = np.array([bool(text) and text not in NUMERIC_MISSING_MARKERS for text in lowercase_texts])
    if kind != "date" and any(lowercase_texts) and set(lowercase_texts) <= {"", *BOOLEAN_VALUES}:
        return cells.expand_to_rows(pd.array([BOOLEAN_VALUES.get(text) for text in lowercase_texts], "boolean"))
    sample = cells.texts[:: len(cells.texts) // MAX_SAMPLED_TEXTS + 1]
    if kind != "date" and (kind or any(numbers.parse_quantity(text).candidates for text in sample)):
        parsed = _parse_numbers(cells, observed_mask, kind is not None, dialect)
        if parsed is not None:
            return parsed
    if kind or any(map(dates.parse_candidates, sample)):
        candidates = [dates.parse_candidates(text, allow_compact=bool(kind)) for text in cells.texts]
        parsable_mask = np.array([bool(candidate) for candidate in candidates])
        if kind or _is_mostly_parsable(parsable_mask, cells.counts * observed_mask, dialect):
            _raise_if_unparsable(cells, observed_mask & ~parsable_mask, "date", dialect, may_be_labels=not kind)
            return cells.expand_to_rows(
                np.array(_select_candidates(cells, candidates, "date", dialect), "datetime64[us]")
            )
    return to_categorical(cells.column)


def _parse_numbers(
    cells: DistinctCells, observed_mask: np.ndarray, required: bool, dialect: Dialect
) -> pd.Series | None:
    """Return `cells` as floats, or None if numbers are not `required` and the cells are category labels."""
    quantities = [
        numbers.create_exact_quantity(float(cell))
        if text and isinstance(cell, int | float)
        else numbers.parse_quantity(text)
        for cell, text in zip(cells.values, cells.texts, strict=True)
    ]
    unit_counts = Counter(quantity.unit for quantity in quantities if quantity.candidates)
    unit = max(sorted(unit_counts), key=unit_counts.__getitem__, default="")
    parsable_mask = np.array([bool(quantity.candidates) and quantity.unit in ("", unit) for quantity in quantities])
    limit_signs = np.array([quantity.limit_sign for quantity in quantities]) * parsable_mask
    exact_mask = parsable_mask & (limit_signs == 0)
    if not required:
        has_few_numbers = exact_mask.sum() < MIN_DISTINCT_NUMBERS and not _are_values_mostly_unique(
            cells.counts[exact_mask], cells.counts[observed_mask & ~exact_mask]
        )
        if has_few_numbers and (unit or limit_signs.any()):  # "10 mg" or "20 mg"; 0, 1, 2 or "3+"
            return None
        if _are_numeric_labels(cells, observed_mask, has_few_numbers, dialect):
            return None
        if not _is_mostly_parsable(parsable_mask, cells.counts * observed_mask, dialect):
            return None
    _raise_if_unparsable(cells, observed_mask & ~parsable_mask, "number", dialect, may_be_labels=not required)
    candidates = [
        quantity.candidates if is_parsable else {}
        for quantity, is_parsable in zip(quantities, parsable_mask, strict=True)
    ]
    values = np.array(_select_candidates(cells, candidates, "number", dialect), float)
    # A detection limit at an end of the range is a tie there. Inside the range, the rank of its rows is unknown.
    low, high = values[exact_mask].min(initial=np.inf), values[exact_mask].max(initial=-np.inf)
    if (interior_mask := ((limit_signs < 0) & (values > low)) | ((limit_signs > 0) & (values < high))).any():
        hint = "Replace it with a number, such as the limit itself."
        raise cells.build_error(dialect, interior_mask, "is a limit, but other rows have exact values beyond it", hint)
    return cells.expand_to_rows(values)


def _are_numeric_labels(
    cells: DistinctCells, observed_mask: np.ndarray, has_few_numbers: bool, dialect: Dialect
) -> bool:
    """Return whether `cells` are codes that pandas would have read as numbers, so the user converted them to text."""
    is_all_text = bool(observed_mask[:-1].all()) and all(isinstance(cell, str) for cell in cells.values[:-1])
    return (
        dialect.digit_text_is_categorical
        and is_all_text
        and (has_few_numbers or all(map(str.isdigit, cells.texts[:-1])))
    )


def _is_mostly_parsable(parsable_mask: np.ndarray, counts: np.ndarray, dialect: Dialect) -> bool:
    """Return whether the unparsable cells are typos among numbers or dates, and not levels such as 1, 2, 3, 4a."""
    label_counts = counts[~parsable_mask & (counts > 0)]
    is_majority = counts[parsable_mask].sum() > label_counts.sum()
    if _are_values_mostly_unique(counts[parsable_mask], label_counts):
        return True
    if parsable_mask.sum() >= MIN_DISTINCT_NUMBERS:
        return bool(is_majority or parsable_mask.sum() > MIN_DISTINCT_NUMBERS * len(label_counts))
    are_typos = not dialect.digit_text_is_categorical and label_counts.max(initial=0) < MIN_ROWS_PER_LABEL
    return bool(is_majority and (are_typos or not len(label_counts)))


def _are_values_mostly_unique(value_counts: np.ndarray, label_counts: np.ndarray) -> bool:
    """Return whether a factor would drop the parsed values as rare levels, and model only the few labels.

    The arguments are the row counts of each distinct parsed value and of each other text.
    """
    return (
        len(label_counts) > 0
        and len(value_counts) > 2 * len(label_counts) + 2
        and value_counts.mean() < MIN_ROWS_PER_LABEL <= label_counts.min()
    )


def _raise_if_unparsable(
    cells: DistinctCells, invalid_mask: np.ndarray, kind: ParsedKind, dialect: Dialect, may_be_labels: bool
) -> None:
    if not invalid_mask.any():
        return
    name, texts = str(cells.column.name), [cells.texts[index] for index in np.flatnonzero(invalid_mask)]
    # Text such as ">89" or "6 months" is a measurement, so neither a missing value nor a level is suggested.
    is_numeric = all(numbers.parse_quantity(text).candidates for text in texts)
    is_measurement = is_numeric and kind == "number"
    hint = (
        "Use the unit and format of the other rows." if is_measurement else dialect.get_missing_value_hint(name, texts)
    )
    hint += " If it is Excel's number for a date, format the cell as a date." * (is_numeric and not is_measurement)
    is_typo = cells.counts[invalid_mask].sum() < MIN_ROWS_PER_LABEL and (~invalid_mask).sum() > 2 * MIN_DISTINCT_NUMBERS
    hint += f" {dialect.get_categorical_hint(name)}" * (may_be_labels and not is_measurement and not is_typo)
    raise cells.build_error(dialect, invalid_mask, f"is not a {kind}" + " like the others" * is_measurement, hint)


def _select_candidates(
    cells: DistinctCells, candidates: list[dict[str, Any]], kind: ParsedKind, dialect: Dialect
) -> list[Any]:
    """Return each distinct cell's candidate under the column's decimal mark or date order; None if it has none."""
    name = str(cells.column.name)
    format_counts = Counter(next(iter(candidate)) for candidate in candidates if len(candidate) == 1)
    inferred_format = max(sorted(format_counts), key=format_counts.__getitem__, default=None)
    locale_format = dialect.resolve_locale_format(name, kind, inferred_format)
    ambiguous_mask = np.array([len(set(candidate.values())) > 1 for candidate in candidates])
    if locale_format is None and ambiguous_mask.any():
        locale_format = dialect.get_default_locale_format(name, kind, cells.texts[ambiguous_mask.argmax()])
        if locale_format is None:
            raise cells.build_error(
                dialect, ambiguous_mask, "can be read in two ways", dialect.get_ambiguity_hint(kind)
            )
    conflict_mask = np.array([bool(candidate) and locale_format not in candidate for candidate in candidates])
    if locale_format and conflict_mask.any():
        hint = f"Use the {'decimal mark' if kind == 'number' else 'date order'} {locale_format!r} in every row."
        raise cells.build_error(dialect, conflict_mask, f"is spelled unlike the other {kind}s", hint)
    return [candidate[locale_format or next(iter(candidate))] if candidate else None for candidate in candidates]
