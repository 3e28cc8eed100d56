"""Formatting that the report's sections have in common: numbers, times, panel grids and line styles."""

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from survpfn.app.report.assessment import SURVPFN_NAME
from survpfn.common.figures import LEGEND_LINE_LENGTH, create_panels, wrap_labels

SIGNIFICANT_DIGITS = 4
PANELS_PER_ROW = 3
PANEL_LINE_LENGTH = 28  # characters of a label that fit across a small panel
MAX_TICK_INTERVALS = 5  # per axis of a small panel
BASELINE_LINE_STYLES = ("--", "-.", (0, (1, 1)), (0, (5, 1, 1, 1, 1, 1)))  # distinguishable in greyscale


def format_number(value: float, significant_digits: int = SIGNIFICANT_DIGITS) -> str:
    """Return `value` to `significant_digits`, with all its integer digits, and an exponent only at extreme sizes."""
    if value and not 1e-5 < abs(value) < 1e12:
        return f"{value:.{significant_digits}g}"
    digit_count = max(significant_digits, len(f"{abs(value):.0f}"))
    return np.format_float_positional(value, digit_count, fractional=False, trim="-")


def format_time(time: float, unit: str | None) -> str:
    """Return, for example, "365 days", or "time 365" if `unit` is None."""
    return f"{time:.7g} {unit}" if unit else f"time {time:.7g}"


def create_panel_grid(panel_count: int, panel_size: tuple[float, float]) -> tuple[Figure, list[Any]]:
    """Return a figure and its `panel_count` axes in rows of `PANELS_PER_ROW`. `panel_size` is in inches."""
    figure, axes = create_panels(-(-panel_count // PANELS_PER_ROW), min(panel_count, PANELS_PER_ROW), panel_size)
    for panel in axes[panel_count:]:
        panel.remove()
    for panel in axes[:panel_count]:
        panel.locator_params(nbins=MAX_TICK_INTERVALS)
    return figure, axes[:panel_count]


def plot_model_lines(panel: Any, lines: dict[str, tuple[list[float], list[float]]]) -> None:
    """Draw each model's (x, y) on `panel`: solid for SurvPFN, and dashed for the baseline models."""
    line_styles = cycle(BASELINE_LINE_STYLES)
    for (name, (x, y)), label in zip(lines.items(), wrap_labels(lines, LEGEND_LINE_LENGTH), strict=True):
        style = (
            {"linewidth": 2, "zorder": 3}
            if name == SURVPFN_NAME
            else {"linewidth": 1.2, "linestyle": next(line_styles)}
        )
        panel.plot(x, y, label=label, **style)
