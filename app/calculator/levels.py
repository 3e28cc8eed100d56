"""The display order of a factor's levels, for files such as CSV that cannot declare one."""

import math
import re
from collections.abc import Sequence

ORDINAL_SCALES = (
    ("none", "very low", "low", "normal", "medium", "intermediate", "moderate", "high", "very high"),
    ("no", "none", "absent", "normal", "minimal", "slight", "mild", "moderate", "marked", "severe", "very severe"),
    ("very poor", "poor", "fair", "average", "good", "very good", "excellent"),
    ("well", "moderate", "moderately", "poor", "poorly", "undifferentiated"),
    ("never", "former", "ex", "past", "current"),
    ("never", "rarely", "sometimes", "often", "always"),
    ("none", "light", "moderate", "heavy"),
    ("small", "medium", "large"),
    ("underweight", "normal", "overweight", "obese"),
)
ROMAN_NUMERALS = ("I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X", "XI", "XII")
ROMAN_PATTERN = re.compile(rf"\b({'|'.join(ROMAN_NUMERALS)})(?=[A-Ca-c]?\d?\b)")
NUMBER_PATTERN = re.compile(r"((?:(?<![\w%)\]])-)?\d+(?:\.\d+)?)")  # the hyphen in "20-50" is not a sign
BOUND_PATTERN = re.compile(
    r"(?:(?P<upper><=?|\u2264|up to|under|below|less than|at most)|>=?|\u2265|over|above|more than|at least) ?(?=-?\d)"
)


def sort_levels(levels: Sequence[str]) -> list[str]:
    """Return `levels` in the order of a common ordinal scale, then by the numbers in them, then alphabetically."""
    ranks = max((_get_scale_ranks(levels, scale) for scale in ORDINAL_SCALES), key=len)
    if 2 * len(ranks) <= len(levels):
        ranks = {}
    # A single match, such as the X among F, M and X, is a letter.
    has_numerals = sum(bool(ROMAN_PATTERN.search(level)) for level in levels) > 1
    return sorted(
        levels, key=lambda level: (level not in ranks, ranks.get(level, 0), _get_natural_key(level, has_numerals))
    )


def _get_scale_ranks(levels: Sequence[str], scale: Sequence[str]) -> dict[str, int]:
    """Return the index in `scale` of each level that starts with one of its terms."""
    pattern = re.compile(rf"({'|'.join(scale)})\b")
    matches = {level: pattern.match(level.casefold().replace("_", " ")) for level in levels}
    return {level: scale.index(match[1]) for level, match in matches.items() if match}


def _get_natural_key(level: str, has_numerals: bool) -> list[str | float]:
    """Return alternating texts and numbers. "<20" sorts before "20-50", and ">50" after "50"."""
    if has_numerals:
        level = ROMAN_PATTERN.sub(lambda match: str(ROMAN_NUMERALS.index(match[1]) + 1), level)
    text = level.casefold().lstrip("([")
    if text.startswith("-inf"):  # the first interval of pandas.cut
        return ["", -math.inf]
    bound = BOUND_PATTERN.search(text)
    prefix, *parts = NUMBER_PATTERN.split(BOUND_PATTERN.sub("", text))
    key: list[str | float] = [prefix.strip(), *(part if index % 2 else float(part) for index, part in enumerate(parts))]
    if parts:
        key.insert(2, 0 if bound is None else -1 if bound["upper"] else 1)
    return key
