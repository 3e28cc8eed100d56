"""Matplotlib figures that need no display and no pyplot state."""

import io
import math
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from survpfn.common.atomic import write_atomically
from survpfn.common.errors import InputError

# The Okabe-Ito palette, which is distinguishable under color vision deficiency.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#7F7F7F", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# Control characters other than tab and line feed, surrogates and two noncharacters. XML forbids most of them.
UNPRINTABLE_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
MAX_LABEL_LINES = 4
AXIS_LABEL_CHARACTERS_PER_INCH = 10  # of the figure's width, which includes the margin of the y axis
LEGEND_LINE_LENGTH, LEGEND_FONT_SIZE = 36, 9
# At `LEGEND_FONT_SIZE`: the width of a handle with its padding, the width of a character, and the height of a row.
LEGEND_HANDLE_INCHES, LEGEND_CHARACTER_INCHES, LEGEND_ROW_INCHES = 0.6, 0.07, 0.2


def create_panels(rows: int = 1, columns: int = 1, size: tuple[float, float] = (4.2, 3.2)) -> tuple[Figure, list[Any]]:
    """Return a figure and its axes in row-major order. `size` is the (width, height) of one panel in inches."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_prop_cycle(color=COLORS)
    return figure, axes


def escape_unprintable(text: str) -> str:
    """Return `text` with each `UNPRINTABLE_CHARACTER` as its Python escape sequence."""
    return UNPRINTABLE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_mathtext(text: object) -> str:
    """Return `text` as a literal label: "$" would start mathtext, and a control character would invalidate an SVG."""
    return escape_unprintable(str(text).replace("\t", " ")).replace("$", r"\$")


def wrap_label(text: object, line_length: int) -> str:
    """Return `text` as a literal label, in lines of at most `line_length` characters.

    Beyond `MAX_LABEL_LINES`, the middle is elided, because related names tend to differ at one of their ends.
    """
    label = escape_unprintable(str(text))
    if any(unicodedata.east_asian_width(character) in "WF" for character in label):
        line_length //= 2
    lines = textwrap.wrap(label, line_length)
    if len(lines) > MAX_LABEL_LINES:
        lines = [*lines[: MAX_LABEL_LINES - 1], "\N{HORIZONTAL ELLIPSIS}" + label[1 - line_length :]]
    return escape_mathtext("\n".join(lines))


def wrap_labels(texts: Iterable[object], line_length: int) -> list[str]:
    """Return `wrap_label` of each of `texts`. Distinct texts that would get the same label are numbered."""
    names = list(map(str, texts))
    labels = {name: wrap_label(name, line_length) for name in names}
    counts = Counter(labels.values())
    return [labels[name] + f" ({index})" * (counts[labels[name]] > 1) for index, name in enumerate(names, 1)]


def count_label_lines(labels: Iterable[str]) -> int:
    """Return the number of lines of the tallest of `labels`."""
    return 1 + max((label.count("\n") for label in labels), default=0)


def move_legend_below(figure: Figure) -> None:
    """Merge the legends of `figure` into one below its panels, where it covers no data.

    The first call adds the legend's height to the figure. The number of columns depends on the figure's width.
    """
    legends = [*figure.legends, *(legend for panel in figure.axes if (legend := panel.get_legend()))]
    handles = {
        text.get_text(): handle
        for legend in legends
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True)
        if handle is not None
    }
    if not handles:
        return
    had_figure_legend = bool(figure.legends)
    for legend in legends:
        legend.remove()
    # Sizes are estimated, because measuring a text warns about missing glyphs before a caller can set a fallback font.
    line_length = max(len(line) for label in handles for line in label.split("\n"))
    max_column_count = int(figure.get_figwidth() / (LEGEND_HANDLE_INCHES + line_length * LEGEND_CHARACTER_INCHES))
    row_count = math.ceil(len(handles) / max(max_column_count, 1))
    figure.legend(
        list(handles.values()),
        list(handles),
        loc="outside lower center",
        ncols=math.ceil(len(handles) / row_count),
        frameon=False,
        fontsize=LEGEND_FONT_SIZE,
    )
    if not had_figure_legend:
        figure.set_figheight(figure.get_figheight() + row_count * count_label_lines(handles) * LEGEND_ROW_INCHES)


def stack_panels(figure: Figure, width: float) -> None:
    """Rearrange the panels of `figure` in one column that is `width` inches wide, for a narrow screen."""
    panels = figure.axes
    specs = [spec for panel in panels if (spec := panel.get_subplotspec())]
    row_count, column_count = specs[0].get_geometry()[:2] if len(specs) == len(panels) > 0 else (1, 1)
    if column_count > 1:
        grid, y_label = figure.add_gridspec(len(panels), 1), ""
        for index, panel in enumerate(panels):
            panel.set_subplotspec(grid[index])
            if len(panel.get_yticks()):  # in a grid, a row's first panel may carry the label for all of them
                y_label = panel.get_ylabel() or y_label
                panel.set_ylabel(y_label)
        figure.set_figheight(figure.get_figheight() * len(panels) / row_count)
    for panel in panels:
        lines = panel.get_xlabel().split("\n")
        panel.set_xlabel("\n".join(textwrap.fill(line, int(width * AXIS_LABEL_CHARACTERS_PER_INCH)) for line in lines))
    figure.set_figwidth(width)
    move_legend_below(figure)


def plot_curves(
    times: np.ndarray,
    curves: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray] | None,
    labels: Sequence[str],
    y_label: str,
    y_max: float | None = None,
) -> Figure:
    """Return a line plot of `curves` (rows, times), with bands between the (lower, upper) `bounds` if given."""
    figure, (axes,) = create_panels(size=(6, 4))
    lines = axes.plot(times, curves.T)
    if bounds:
        for line, lower, upper in zip(lines, *bounds, strict=True):
            axes.fill_between(times, lower, upper, color=line.get_color(), alpha=0.15, linewidth=0)
    if len(labels):
        axes.legend(lines, wrap_labels(labels, LEGEND_LINE_LENGTH))
        move_legend_below(figure)
    axes.set(xlabel="Time", ylabel=y_label, ylim=(0, y_max))
    return figure


def render_figure(figure: Figure, image_format: str, dpi: int = 120) -> bytes:
    """Return `figure` encoded in `image_format`, such as "png"."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=dpi)
    return buffer.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Cannot write a figure to {path}. End its name in .png, .svg or .pdf.")
    write_atomically(path, render_figure(figure, path.suffix[1:].lower()))
