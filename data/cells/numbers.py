"""Parsing of numbers in international formats, with optional units and detection limits."""

import re
from typing import NamedTuple

NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{thousands} '\u2019]\d{{3}})+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"
    )
    for decimal, thousands in (".,", ",.")
}
CURRENCY_OR_PERCENT_PATTERN = re.compile(r"^(-?)[$\u20ac\u00a3] ?| ?[%$\u20ac\u00a3]$")
FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {ord("\N{MINUS SIGN}"): ord("-")}
# A unit requires a space before it, except for a few units that cannot be confused with a label or a typo.
QUANTITY_PATTERN = re.compile(
    r"(?P<bound>[<>\u2264\u2265]?)=? ?(?P<number>.*?\d ?%?)(?P<plus> (?:or|and) (?:older|more|over|above)|\+?)"
    r"(?P<unit> [^\W\d_][\w/^]*(?: [^\W\d_]+)*|y|yrs?|years?|d|days?|[cm]m|[km]g|[^\W\d_]+/[^\W\d_]+)?",
    re.IGNORECASE,
)
TIMEDELTA_PATTERN = re.compile(r"(-?\d+) days?,? \+?(\d\d?):(\d\d):(\d\d(?:\.\d+)?)")  # as Python prints a duration


class Quantity(NamedTuple):
    candidates: dict[str, float]  # the value by decimal mark; empty if the text is not a number
    limit_sign: int = 0  # -1 for "<0.5", 1 for ">89" or "90+", and 0 for an exact value
    unit: str = ""


def parse_candidates(text: str) -> dict[str, float]:
    """Return the number in `text` for each decimal mark under which it is valid.

    "1,234" gives two different values, and "12" the same value for both marks.
    """
    text = CURRENCY_OR_PERCENT_PATTERN.sub(lambda match: match[1] or "", text.translate(FULL_WIDTH_TO_ASCII))
    return {
        decimal: float(re.sub(rf"[^-+\deE{decimal}]", "", text).replace(",", "."))
        for decimal, pattern in NUMBER_PATTERNS.items()
        if pattern.fullmatch(text)
    }


def create_exact_quantity(value: float, unit: str = "") -> Quantity:
    return Quantity(dict.fromkeys(NUMBER_PATTERNS, value), 0, unit)


def parse_quantity(text: str) -> Quantity:
    """Parse a number that may have a unit or be a detection limit."""
    if candidates := parse_candidates(text):
        return Quantity(candidates)
    if match := TIMEDELTA_PATTERN.fullmatch(text):
        days, hours, minutes, seconds = map(float, match.groups())
        return create_exact_quantity(days + (hours + (minutes + seconds / 60) / 60) / 24, "day")
    if not (match := QUANTITY_PATTERN.fullmatch(text.translate(FULL_WIDTH_TO_ASCII))):
        return Quantity({})
    limit_sign = -1 if match["bound"] in ("<", "\u2264") else int(bool(match["bound"] or match["plus"]))
    unit = (match["unit"] or "").strip().lower().removesuffix("s")
    return Quantity(parse_candidates(match["number"].strip()), limit_sign, unit)
