"""Locate the split of a temporal validation on each subject's own time scale."""

import re

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cohort.assemble import CohortFile

DAYS_PER_UNIT = {"hour": 1 / 24, "day": 1.0, "week": 7.0, "month": 365.25 / 12, "quarter": 365.25 / 4, "year": 365.25}
CALENDAR_YEAR_RANGE = (1800, 2200)


def compute_split_times(source: CohortFile, values: pd.Series, test: np.ndarray, unit: str | None) -> np.ndarray | None:
    """Return each row's follow-up time at which the first subject of the `test` rows enters.

    `values` is the --temporal column, and `unit` the unit of the follow-up times. Return None if there is no calendar:
    no --start date, and `values` are numbers of no known unit.
    """
    options = source.options

    def get_subject_minimum(row_values: np.ndarray) -> np.ndarray:
        return pd.Series(row_values).groupby(source.cohort.subject).transform("min").to_numpy()

    first_entry, calendar_days = get_subject_minimum(source.entry), _convert_to_days(values)
    if options.start:
        origin = _convert_dates(source.read_column(options.start, "date"))
        entry_days = _convert_dates(values) if values.dtype.kind == "M" else origin + source.entry
        return entry_days[test].min() - origin
    if calendar_days is None:
        return None
    if (days_per_unit := _parse_unit(unit or options.exit_column)) is None:
        raise InputError(
            f"--temporal {values.name!r} censors the training outcomes at the split, which requires the unit of "
            f"{options.exit_column!r}. Pass --unit with one of {', '.join(f'{name}s' for name in DAYS_PER_UNIT)}."
        )
    return first_entry + (calendar_days[test].min() - get_subject_minimum(calendar_days)) / days_per_unit


def _convert_to_days(values: pd.Series) -> np.ndarray | None:
    """Return dates, calendar years, or numbers whose column name has a unit, in days. Return None for other numbers."""
    if values.dtype.kind == "M":
        return _convert_dates(values)
    days_per_unit = _parse_unit(str(values.name))
    if days_per_unit is None and values.between(*CALENDAR_YEAR_RANGE).all():
        days_per_unit = DAYS_PER_UNIT["year"]
    return None if days_per_unit is None else values.to_numpy(float) * days_per_unit


def _convert_dates(dates: pd.Series) -> np.ndarray:
    return ((dates - pd.Timestamp(0, tz=dates.dt.tz)) / pd.Timedelta(days=1)).to_numpy(float)


def _parse_unit(name: str) -> float | None:
    """Return the days per unit if exactly one unit is a word of `name`, such as "tenure_months"."""
    words = {word.lower().removesuffix("s") for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)}
    units = words & DAYS_PER_UNIT.keys()
    return DAYS_PER_UNIT[units.pop()] if len(units) == 1 else None
