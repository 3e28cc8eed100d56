"""Read a file's time and date columns as numbers on one time scale."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.stats import fisher_exact

from survpfn.common.errors import InputError
from survpfn.data.cells.text import format_list
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.options import CohortOptions, format_cli_option, format_option_name
from survpfn.data.cohort.status import EventStatus
from survpfn.data.cohort.subjects import find_covering_condition, read_subject_codes
from survpfn.data.outcome import Outcome
from survpfn.data.variables import DAY, Kind, parse_column

# Missing times are rejected if their fraction is this much higher under one status, at this significance level.
MAX_MISSING_FRACTION_DIFFERENCE, SIGNIFICANCE_LEVEL = 0.05, 1e-3
MAX_SEARCHED_COLUMNS = 500
RELATIVE_TIME_TOLERANCE = 1e-13  # R and spreadsheets write 15 significant digits
ALL_NINES_CODES = [10**digits - 1 for digits in range(3, 10)]
LAST_CONTACT_KEYWORDS = ("last", "follow", "censor", "contact", "seen")


@dataclass(frozen=True)
class TimeScale:
    """Reads times as plain numbers, or as days since `origin`, each row's date in the --start column."""

    reader: ColumnReader
    origin: pd.Series | None

    @classmethod
    def from_start_column(
        cls, reader: ColumnReader, start_column: str | None, subject_column: str | None = None
    ) -> Self:
        """Read the origin. A start date in exactly one of a subject's rows, as in REDCap, applies to all of them."""
        origin = reader.read_column(reader.table.require_column(start_column), "date") if start_column else None
        if origin is not None and subject_column and origin.hasnans:
            by_subject = origin.groupby(read_subject_codes(reader, subject_column))
            origin = origin.fillna(by_subject.transform("first").where(by_subject.transform("count") == 1))
        return cls(reader, origin)

    @property
    def _column_kind(self) -> Kind:
        return "number" if self.origin is None else "date"

    def read_times(self, column: str, validation_mask: np.ndarray | bool = True) -> np.ndarray:
        """Return the times in `column`, NaN where missing. Raise for an invalid time in `validation_mask`."""
        reader = self.reader
        column = reader.table.require_column(column)
        times = self._subtract_origin(reader.read_column(column, self._column_kind, is_time=True))
        if self.origin is not None:
            reader.raise_if_invalid(
                column, (times < 0) & validation_mask, f"is before the date in {self.origin.name!r}"
            )
            return times
        reader.raise_if_invalid(column, (times < 0) & validation_mask, "is negative")
        if (code := _find_all_nines_code(times)) and column not in reader.kept_columns:
            hint = (
                f"{reader.get_missing_value_hint(column, [code])} If it is a real time, pass "
                f"{format_cli_option('keep', column)}."
            )
            message = "is far above all other times, like a code for a missing value"
            reader.raise_if_invalid(column, (times == int(code)) & validation_mask, message, hint)
        return times

    def read_column_or_constant(self, argument: str, field_name: str, validation_mask: np.ndarray) -> np.ndarray:
        """Return the times for the option `field_name`, whose `argument` is a column or one value for all rows."""
        table = self.reader.table
        if table.find_column(argument) or not any(map(str.isdigit, argument)):
            return self.read_times(argument, validation_mask)
        try:
            values = parse_column(pd.Series(argument, table.cells.index), self._column_kind, self.reader)
        except InputError:
            expected = "a number" if self.origin is None else "a date such as 2024-12-31"
            raise InputError(
                f"{format_option_name(field_name)} must be a column or {expected}, got {argument!r}."
            ) from None
        times = self._subtract_origin(values)
        if (is_negative := (times < 0) & validation_mask).any():
            raise InputError(
                f"{format_option_name(field_name)} is {argument!r}, which is before the start of follow-up in rows "
                f"{format_list(table.cells.index[is_negative])}. Pass a later value."
            )
        return times

    def _subtract_origin(self, values: pd.Series) -> np.ndarray:
        if self.origin is None:
            return values.to_numpy(float)
        # A date without a time of day gives 0, not a negative time, if the origin is later on the same day.
        is_same_day = values == self.origin.dt.normalize()
        return ((values - self.origin) / DAY).mask(is_same_day, 0).to_numpy(float)


def _find_all_nines_code(times: np.ndarray) -> str | None:
    """Return the maximum of `times` as text, if it is a code such as 9999 and over twice every other time."""
    max_time = np.nanmax(times, initial=0)
    is_code = max_time in ALL_NINES_CODES and max_time > 2 * times[times < max_time].max(initial=0) > 0
    return f"{max_time:.0f}" if is_code else None


def read_exit_times(scale: TimeScale, options: CohortOptions, event: np.ndarray) -> np.ndarray:
    """Return each row's exit time. Censored rows take theirs from --time-if-censored or --end-if-censored, if set."""
    time = scale.read_times(options.exit_column)
    if not (argument := getattr(options, options.censoring_time_field)):
        return time
    uses_censoring_time = (event == 0) | ((event > 1) & np.isnan(time))
    censoring_time = scale.read_column_or_constant(str(argument), options.censoring_time_field, uses_censoring_time)
    return np.where(uses_censoring_time & ~np.isnan(censoring_time), censoring_time, time)


def read_entry_times(
    scale: TimeScale, options: CohortOptions, exit_time: np.ndarray, allow_zero_duration: bool = False
) -> np.ndarray:
    """Return the --entry column, or zeros. Raise for an entry that is not before its row's `exit_time`."""
    if not options.entry:
        return np.zeros(len(exit_time))
    entry, table = scale.read_times(options.entry), scale.reader.table
    is_invalid = (entry > exit_time) if allow_zero_duration else (entry >= exit_time) & (entry > 0)
    message = f"is not before that row's {table.require_column(options.exit_column)!r}"
    scale.reader.raise_if_invalid(table.require_column(options.entry), is_invalid, message)
    return entry


def merge_rounding_errors(outcome: Outcome) -> Outcome:
    """Return `outcome` with entry and exit times that differ only by floating-point error made equal."""
    if not outcome.is_left_truncated:
        return outcome
    times, indices = np.unique(np.append(outcome.entry, outcome.time), return_inverse=True)
    is_distinct = np.append(True, ~(np.diff(times) <= RELATIVE_TIME_TOLERANCE * times[1:]))
    entry, time = times[is_distinct][np.cumsum(is_distinct) - 1][indices].reshape(2, -1)
    return replace(outcome, entry=entry, time=time)


def validate_missing_times(scale: TimeScale, options: CohortOptions, time: np.ndarray, status: EventStatus) -> None:
    """Raise if missing values of `time` depend on the status, since excluding those rows would bias every curve."""
    table = scale.reader.table
    column, is_missing = table.require_column(options.exit_column), np.isnan(time)
    is_censored, is_zero = status.event == 0, time == 0
    censored_mostly_zero = is_zero[is_censored].sum() > is_censored.sum() / 2
    if censored_mostly_zero and is_zero[~is_censored].sum() <= (~is_censored).sum() / 4:
        is_missing |= is_censored & is_zero  # zeros stand for empty cells
    if not is_missing.any() or column in scale.reader.kept_columns:
        return
    for code in status.labels:
        code_missing = is_missing[status.event == code]
        other_missing = is_missing[(status.event != code) & (status.event >= 0)]
        if not len(code_missing) or not len(other_missing):
            continue
        if code_missing.mean() - other_missing.mean() < MAX_MISSING_FRACTION_DIFFERENCE:
            continue
        contingency_table = [[mask.sum(), (~mask).sum()] for mask in (code_missing, other_missing)]
        if code_missing.all() or fisher_exact(contingency_table).pvalue < SIGNIFICANCE_LEVEL:
            hint = _suggest_row_filter(scale.reader, options, is_missing) or "Fill in their times."
            if code != 1 and not getattr(options, options.censoring_time_field):
                candidate = _find_censoring_time_column(scale, is_missing & (status.event == code), status.event == 1)
                example = format_cli_option(options.censoring_time_field, candidate or "COL")
                hint = f"Name the column with their last follow-up, such as {example}."
            raise InputError(
                f"{table.path}: {code_missing.sum():,} of the {len(code_missing):,} rows with the status "
                f"{status.format_label(code)!r} have no time in {column!r}, against {other_missing.sum():,} of the "
                "other "
                f"{len(other_missing):,}. Excluding them would bias every curve. {hint} To exclude them anyway, pass "
                f"{format_cli_option('keep', column)}."
            )


def validate_missing_status(scale: TimeScale, options: CohortOptions, time: np.ndarray, status: EventStatus) -> None:
    """Raise if only events have a status, since excluding the other rows would remove all censored rows."""
    table, lacks_status = scale.reader.table, (status.event < 0) & ~np.isnan(time)
    column = table.require_column(str(options.event))
    if lacks_status.any() and 0 not in status.event and column not in scale.reader.kept_columns:
        raise InputError(
            f"{table.path}: no row is censored, and {lacks_status.sum():,} rows have a time but no status in "
            f"{column!r}. If that means censored, pass {format_cli_option('censored_is', '')}. To exclude them, pass "
            f"{format_cli_option('keep', column)}."
        )


def _suggest_row_filter(reader: ColumnReader, options: CohortOptions, is_missing: np.ndarray) -> str | None:
    """Return advice on --where, if one of its values retains every subject and no row in the mask `is_missing`."""
    if not options.id:
        return None
    subject = read_subject_codes(reader, options.id)
    if not np.isin(subject[is_missing], subject[~is_missing]).all():
        return None
    for name in reader.table.cells.columns[:MAX_SEARCHED_COLUMNS]:
        texts = reader.read_text(name)
        if condition := find_covering_condition(texts.mask(texts.isin(["", *texts[is_missing].unique()])), subject):
            return (
                f"Other rows of those subjects have a time. Select them with {format_cli_option('where', condition)}."
            )
    return "Other rows of those subjects have a time. Select one row per subject with --where COL=VALUE."


def _find_censoring_time_column(scale: TimeScale, lacks_time: np.ndarray, has_event: np.ndarray) -> str | None:
    """Return a column with times in the rows `lacks_time` that is named like a last contact or is empty for events."""
    scores = {}
    for name in scale.reader.table.cells.columns[:MAX_SEARCHED_COLUMNS]:
        try:
            has_time = scale.read_times(name, validation_mask=False) > 0
        except InputError:
            continue
        name_matches = any(keyword in name.casefold() for keyword in LAST_CONTACT_KEYWORDS)
        if (coverage := has_time[lacks_time].mean()) > 0.5:
            scores[name] = name_matches + coverage - has_time[has_event].sum() / max(has_event.sum(), 1)
    best_column = max(scores, key=scores.__getitem__, default=None)
    return best_column if best_column and scores[best_column] > 0.5 else None
