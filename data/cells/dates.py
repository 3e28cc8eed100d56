"""Parsing of dates in international formats."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time

import numpy as np
import pandas as pd
from dateutil import parser

TIME_OF_DAY = r"(?:[ T,:]+(\d{1,2}:\d\d.*))?"
YEAR_FIRST_PATTERN = re.compile(rf"(\d{{4}})[-/.](\d\d?)[-/.](\d\d?){TIME_OF_DAY}")
COMPACT_PATTERN = re.compile(rf"((?:1[89]|2\d|99)\d\d)(\d\d)(\d\d){TIME_OF_DAY}")
YEAR_LAST_PATTERN = re.compile(rf"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{{4}}|\d\d){TIME_OF_DAY}")
MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
NAMED_MONTH_PATTERN = re.compile(
    rf"(?:(\d\d?)(?:st|nd|rd|th|\.)?[- /]?({MONTH_NAME})|({MONTH_NAME})[- ](\d\d?)(?:st|nd|rd|th)?\b)"
    rf",?[- /]?(\d{{4}}|\d\d){TIME_OF_DAY}",
    re.IGNORECASE,
)
DATE_ORDERS = ("dmy", "mdy")


def parse_candidates(text: str, allow_compact: bool = False) -> dict[str, datetime]:
    """Return the date in `text` for each of `DATE_ORDERS` under which it is valid.

    "01/02/2024" gives two different dates, and "2024-02-01" the same date for both orders. `allow_compact` accepts
    20240201, which is a number unless the column is known to contain dates.
    """
    if match := YEAR_FIRST_PATTERN.fullmatch(text) or (allow_compact and COMPACT_PATTERN.fullmatch(text)):
        fields_by_order = dict.fromkeys(DATE_ORDERS, match.groups())
    elif match := NAMED_MONTH_PATTERN.fullmatch(text):
        month_number = parser.parserinfo().month((match[2] or match[3]).rstrip("."))
        fields_by_order = dict.fromkeys(DATE_ORDERS, (match[5], str(month_number), match[1] or match[4], match[6]))
    elif match := YEAR_LAST_PATTERN.fullmatch(text):
        first, _, second, year, time_text = match.groups()
        fields_by_order = {"dmy": (year, second, first, time_text), "mdy": (year, first, second, time_text)}
    else:
        return {}
    candidates = {}
    for order, (year, month, day, time_text) in fields_by_order.items():
        with suppress(ValueError, OverflowError):
            timestamp = _add_time_of_day(datetime(_expand_year(year), int(month), int(day)), time_text)
            candidates[order] = timestamp.astimezone(UTC).replace(tzinfo=None) if timestamp.tzinfo else timestamp
    return candidates


def parse_compact_dates(values: np.ndarray) -> np.ndarray | None:
    """Return `values` as datetime64 if every non-missing one is a valid YYYYMMDD number, and otherwise None."""
    observed = values[~np.isnan(values)]
    if len(observed) and observed.min() > 1900_00_00 and observed.max() < 2200_00_00:
        with suppress(ValueError, TypeError):
            return pd.to_datetime(pd.array(values).astype("Int64").astype("string"), format="%Y%m%d").to_numpy()
    return None


def _add_time_of_day(midnight: datetime, time_text: str | None) -> datetime:
    with suppress(ValueError):  # 50 times faster than dateutil, which is needed for formats such as "8:30 pm"
        return datetime.combine(midnight, time.fromisoformat(time_text or "00:00"))
    return parser.parse(str(time_text), default=midnight)


def _expand_year(year: str) -> int:
    """Return the four-digit year. Two digits denote the latest matching year that is not in the future."""
    current_year = datetime.now(UTC).year
    return int(year) if len(year) == 4 else current_year - (current_year - int(year)) % 100
