"""One patient's risk attributions, formatted for the waterfall plot and the calculator."""

from typing import NamedTuple

import pandas as pd

from survpfn.data.cells.text import is_missing, normalize_cell_text

MAX_BARS = 12


class AttributionBar(NamedTuple):
    label: str
    value_text: str  # the patient's value of the column
    attribution: float


def build_attribution_bars(attributions: pd.Series, patient: pd.Series) -> list[AttributionBar]:
    """Return at most `MAX_BARS` bars by descending magnitude. The smallest are pooled, which preserves the sum."""
    ranked = attributions.sort_values(key=abs, ascending=False, kind="stable")
    bar_count = len(ranked) if len(ranked) <= MAX_BARS else MAX_BARS - 1
    largest, pooled = ranked.iloc[:bar_count], ranked.iloc[bar_count:]
    bars = [AttributionBar(str(name), _format_value(patient[name]), value) for name, value in largest.items()]
    if len(pooled):
        bars.append(AttributionBar(f"{len(pooled)} other columns", "", pooled.sum()))
    return bars


def format_percent(probability: float) -> str:
    """Return `probability` as a percentage that is never rounded to 0% or 100%."""
    return "<0.1%" if probability < 0.001 else ">99.9%" if probability > 0.999 else f"{probability:.1%}"


def format_percentage_points(attribution: float) -> str:
    """Return a risk difference in signed percentage points."""
    return f"{100 * attribution:+.1f}".replace("-", "\N{MINUS SIGN}") if round(attribution, 3) else "0.0"


def _format_value(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else normalize_cell_text(value).removesuffix("T00:00:00")
    return "not known" if pd.isna(value) or is_missing(text) else text
