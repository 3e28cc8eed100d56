"""The survival outcome of each row, and its validation."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.blocks import convert_arrow_columns

MAX_CAUSES = 10
MAX_MAGNITUDE = 1e100  # of a time or a weight, and of its reciprocal
# Arguments of `fit` and `score` that y may contain as columns.
METADATA_COLUMNS = ("entry", "sample_weight", "subject", "frequency_weight")
# In a column whose name matches, "yes" or 1 may denote censoring and not the event.
CENSORING_NAME_PATTERN = re.compile(r"cens|cnsr|csr")
INVERTED_EVENT_NAME_PATTERN = re.compile(
    rf"{CENSORING_NAME_PATTERN.pattern}|alive|living|survived|survivor|free|^surv(ival)?$"
)
SKSURV_EVENT_NAMES = ("cens", "censor", "censor_d")  # in scikit-survival's datasets, where True is the event


@dataclass(frozen=True)
class Outcome:
    """Each row is at risk over (entry, time]. `event` is then the cause of its event, or 0 if it is censored."""

    entry: np.ndarray
    time: np.ndarray
    event: np.ndarray
    weight: np.ndarray | None = None  # case weights; None means 1 for every row

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: np.ndarray) -> Self:
        weight = None if self.weight is None else self.weight[rows]
        return type(self)(self.entry[rows], self.time[rows], self.event[rows], weight)

    @property
    def causes(self) -> list[int]:
        return np.unique(self.event[self.event > 0]).tolist()

    @property
    def is_left_truncated(self) -> bool:
        return bool(self.entry.any())

    @property
    def ever_at_risk(self) -> np.ndarray:
        """Whether each row's risk interval is non-empty. An event at time 0 counts as occurring just after 0."""
        return (self.entry < self.time) | (self.entry == 0)

    def select_cause(self, cause: int) -> Self:
        """Return the cause-specific outcome, in which the other causes are censored."""
        return replace(self, event=(self.event == cause).astype(int))

    def find_continuation_codes(self, codes: np.ndarray) -> list[int]:
        """Return the entry of `codes` for each row that enters at the exit time of a censored row with that code."""
        censored_mask = (self.event == 0) & (self.time > 0)
        exits = Counter(zip(codes[censored_mask].tolist(), self.time[censored_mask].tolist(), strict=True))
        entries = Counter(zip(codes.tolist(), self.entry.tolist(), strict=True))
        return [code for code, _ in (exits & entries).elements()]

    def to_records(self) -> np.ndarray:
        """Return scikit-survival's (event, time) record array. The event is an integer only with competing risks."""
        return self._build_records()

    def to_records_with_metadata(self) -> np.ndarray:
        """Return the records with any `entry` and `sample_weight` fields, so that no fit or score can omit them."""
        metadata = {"entry": self.entry} if self.is_left_truncated else {}
        return self._build_records(**metadata, **({} if self.weight is None else {"sample_weight": self.weight}))

    def _build_records(self, **metadata: np.ndarray) -> np.ndarray:
        event = self.event if self.event.max(initial=0) > 1 else self.event > 0
        fields = {"event": event, "time": self.time} | metadata
        y = np.empty(len(self), [(name, event.dtype if name == "event" else float) for name in fields])
        for name, values in fields.items():
            y[name] = values
        return y

    @classmethod
    def parse(cls, y: Any, entry: Any = None, weight: Any = None, subject: np.ndarray | None = None) -> Outcome:
        """Validate an outcome.

        Parameters
        ----------
        y : record array, DataFrame, Arrow table, dict or Outcome
            (event, time) records, or the columns "event" and "time". It may also contain "entry" and "sample_weight".
        entry, weight : array-like of shape (rows,), optional
            Entry times and case weights.
        subject : ndarray of shape (rows,), optional
            Subject codes. With them, a visit may have `entry >= time`, provided that an earlier visit of its subject
            has the same outcome.

        Returns
        -------
        Outcome
        """
        entry, weight = get_outcome_metadata(y, "entry", entry), get_outcome_metadata(y, "sample_weight", weight)
        event, time = (y.event, y.time) if isinstance(y, Outcome) else _parse_event_and_time(y)
        _require_events(event, "event")
        entry = np.zeros(len(time)) if entry is None else validate_nonnegative_array(entry, "entry", len(time))
        never_at_risk = ~cls(entry, time, event).ever_at_risk
        if subject is not None and len(subject) == len(time):
            never_at_risk = pd.Series(never_at_risk).groupby([subject, time, event]).transform("all").to_numpy()
        _raise_if_invalid(never_at_risk, entry, "entry", "is not before that row's time. Correct or drop it.")
        if weight is not None:
            weight = validate_nonnegative_array(weight, "sample_weight", len(time))
            if not weight[event > 0].any():
                raise InputError("Every event has a sample_weight of zero. At least one must have a positive weight.")
        return cls(entry, time, event, weight)


def get_outcome_metadata(y: Any, name: str, argument: Any) -> Any:
    """Return the column `name` (one of `METADATA_COLUMNS`) of `y`, or else `argument`, which may be None."""
    if isinstance(y, Outcome):
        column = {"entry": y.entry if y.is_left_truncated or argument is None else None, "sample_weight": y.weight}.get(
            name
        )
    else:
        column = _get_field(y, name) if name in get_field_names(y) else None
    if column is not None and argument is not None and not np.array_equal(column, argument):
        raise InputError(f"The column {name!r} of y differs from the {name}= argument. Pass only one of them.")
    return argument if column is None else column


def encode_subjects(subject: Any, row_count: int) -> np.ndarray:
    """Return integer codes for the `subject` labels, numbered from 0 in order of first appearance."""
    if isinstance(subject, pd.Series):
        subject = _get_field(subject.to_frame("subject"), "subject")
    if np.ndim(subject) != 1 or len(subject) != row_count:
        raise InputError(
            f"subject must hold one label for each of the {row_count} rows, got shape {np.shape(subject)}."
        )
    labels = np.asarray(subject, object)
    codes = pd.factorize(labels)[0]
    _raise_if_invalid(codes < 0, labels, "subject", "is missing. Fill it in or drop the row.")
    return codes


def to_outcome_frame(y: Any) -> pd.DataFrame:
    """Convert records, a dict of columns, or a pandas, Polars or Arrow table to a pandas DataFrame."""
    try:
        return convert_arrow_columns(y.to_pandas() if hasattr(y, "to_pandas") else pd.DataFrame(y))
    except ValueError as error:
        raise InputError(f"y must be a table of columns with equal lengths, got {type(y).__name__}: {error}") from None


def get_field_names(y: Any) -> list[Any]:
    """Return the field or column names of `y`, or an empty list if it has none."""
    raise_if_lazy(y, "y")
    if _is_table(y):
        return list(y.column_names if hasattr(type(y), "column_names") else getattr(y, "columns", y))
    return list(getattr(getattr(y, "dtype", None), "names", None) or ())


def raise_if_lazy(table: Any, name: str) -> None:
    """Reject a Polars LazyFrame, whose query would otherwise be executed again in every call."""
    if hasattr(type(table), "collect"):
        raise InputError(f"{name} must be a table in memory, got a {type(table).__name__}. Pass {name}.collect().")


def _is_table(y: Any) -> bool:
    return isinstance(y, Mapping) or hasattr(y, "columns")


def _get_field(y: Any, name: str) -> Any:
    return convert_arrow_columns(y[[name]])[name] if isinstance(y, pd.DataFrame) else y[name]


def _parse_event_and_time(y: Any) -> tuple[np.ndarray, np.ndarray]:
    if y is None:
        raise InputError("The estimator requires y to be passed, but the target y is None. Pass (event, time) records.")
    all_names = get_field_names(y)
    if _is_table(y):
        names = [name for name in ("event", "time") if name in all_names]
    else:
        names = [name for name in all_names if name not in METADATA_COLUMNS]
    if len(names) != 2 or np.ndim(_get_field(y, names[0])) != 1:
        raise InputError(
            "y must be a record array of (event, time), as made by sksurv.util.Surv.from_arrays(event, time), or a "
            f"DataFrame with the columns 'event' and 'time'. Got {type(y).__name__} with the fields {all_names}."
        )
    event_name, time_name = names
    event, time = _get_field(y, event_name), _get_field(y, time_name)
    if np.asarray(time).dtype == bool or event_name.lower() == "time":
        raise InputError(f"y has the fields {tuple(names)}. The event must come first and the time second.")
    _check_event_name(event_name, np.asarray(event).dtype)
    event = validate_nonnegative_array(event, event_name)
    time = validate_nonnegative_array(time, time_name, len(event))
    _raise_if_invalid(event % 1 != 0, event, event_name, "is no event code. Use 0 for censored and 1 for an event.")
    _check_event_codes(np.unique(event), event_name)
    return event.astype(int), time


def _check_event_name(name: str, dtype: np.dtype) -> None:
    if not INVERTED_EVENT_NAME_PATTERN.search(name.casefold()):
        return
    hint = f"Its name is ambiguous. Call the field 'event', and fill it with `{name} == 0` if 1 means censored."
    if name not in SKSURV_EVENT_NAMES or dtype.kind != "b":
        raise InputError(f"y's field {name!r} would be read with 1 as the event. {hint}")
    warnings.warn(f"y's field {name!r} is read with True as the event. {hint}", stacklevel=5)


def validate_nonnegative_array(values: Any, name: str, row_count: int | None = None) -> np.ndarray:
    """Return `values` as a float64 vector, after checking that they are finite, non-negative and `row_count` long."""
    try:
        if (array := np.asarray(values)).dtype.kind in "mMc" or array.ndim != 1:
            raise TypeError
        floats = values.to_numpy(float, na_value=np.nan) if isinstance(values, pd.Series) else array.astype(float)
    except TypeError, ValueError, NotImplementedError:
        dtype = getattr(values, "dtype", type(values).__name__)
        hint = ", such as with .dt.days" * str(dtype).startswith(("timedelta", "duration"))
        raise InputError(
            f"Column {name!r} must hold one plain number per row, got {dtype}. Convert it first{hint}."
        ) from None
    if row_count is not None and len(floats) != row_count:
        raise InputError(f"{name} has {len(floats)} rows but y has {row_count}.")
    _raise_if_invalid(np.isnan(floats), floats, name, "is missing. Fill it in or drop the row.")
    _raise_if_invalid(np.isinf(floats), floats, name, "is infinite. Correct it or drop the row.")
    _raise_if_invalid(floats < 0, floats, name, "is negative. Correct it or drop the row.")
    extreme_mask = (floats > MAX_MAGNITUDE) | ((floats > 0) & (floats < 1 / MAX_MAGNITUDE))
    _raise_if_invalid(extreme_mask, floats, name, "is too extreme to compute with. Correct it or change the unit.")
    return floats


def _raise_if_invalid(invalid_mask: np.ndarray, values: np.ndarray, name: str, message: str) -> None:
    if invalid_mask.any():
        row_index, invalid_count = int(invalid_mask.argmax()), int(invalid_mask.sum())
        summary = f" There are {invalid_count:,} such rows." * (invalid_count > 1)
        raise InputError(f"Column {name!r}, row {row_index}: {values[row_index]} {message}{summary}")


def _require_events(codes: np.ndarray, name: str) -> None:
    if not codes.any():
        raise InputError(f"Column {name!r} has no events: no value is above 0. Check its coding.")


def _check_event_codes(codes: np.ndarray, name: str) -> None:
    """`codes` are the distinct values of the event column, in ascending order."""
    _require_events(codes, name)
    if codes[0] > 0 and codes[-1] == 2:
        raise InputError(
            f"Column {name!r} is coded 1/2, with no 0. If 2 is the event, pass `{name} == 2`. "
            "If these are two causes and no row is censored, number them 1 and 3."
        )
    if np.count_nonzero(codes) > MAX_CAUSES or codes[-1] > 2**31:
        raise InputError(
            f"Column {name!r} has {len(codes)} codes, up to {codes[-1]:g}; at most {MAX_CAUSES} causes are "
            "supported. Are event and time swapped?"
        )
