"""Write the report: one self-contained HTML page, its numbers as JSON, and optionally its figures and tables."""

import base64
import json
import re
from itertools import count
from os import PathLike
from pathlib import Path
from threading import Lock

import matplotlib
import pandas as pd
from jinja2 import DictLoader, Environment, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text
from matplotlib.typing import RcKeyType

from survpfn.app.outputs import write_table
from survpfn.app.report.formatting import format_time
from survpfn.app.report.sections.base import Report, ReportSection
from survpfn.app.report.sections.registry import SECTIONS
from survpfn.common.atomic import write_atomically
from survpfn.common.figures import escape_unprintable, move_legend_below, render_figure, stack_panels

PRINT_FORMATS, PRINT_DPI = ("pdf", "png"), 300
# The page holds each figure twice: as exported, and in one column that a phone 390 px wide displays without scaling.
WIDE_SVG, NARROW_SVG, NARROW_WIDTH_INCHES = "svg", "narrow.svg", 3.7
PANEL_PADDING_INCHES = 0.1  # separates a title from the axis label of the panel above
# Users' text is escaped, so only the templates can match. A table inside a figure has the figure's number.
CAPTION_START = re.compile(
    r"(?P<figure><figure\b.*?<figcaption>)|(?P<table><table\b[^>]*>)\s*(?P<caption><caption>)?", re.DOTALL
)
# 42 selects TrueType: journals reject the default, Type 3. SVG text is left to the browser's fonts.
FONT_SETTINGS: dict[RcKeyType, int | str] = {"pdf.fonttype": 42, "svg.fonttype": "none"}
FALLBACK_FONT = "Last Resort High-Efficiency"  # ships with matplotlib, and has a placeholder for every character
# rc_context saves and restores global settings, so overlapping calls would leave FONT_SETTINGS in effect.
_RENDER_LOCK = Lock()

type FileKey = tuple[str, str]  # the name of a table or figure, and the file format


def list_export_paths(path: Path, export_directory: Path) -> dict[FileKey, Path]:
    """Return the path of every file that an export of the page `path` may write."""
    keys = [(name, "csv") for section in SECTIONS.values() for name in section.table_names]
    figure_names = [name for section in SECTIONS.values() for name in section.figure_names]
    keys += [(name, suffix) for name in figure_names for suffix in PRINT_FORMATS]
    return {
        (name, suffix): export_directory / f"{path.stem}-{name.replace('_', '-')}.{suffix}" for name, suffix in keys
    }


def write_report(report: Report, path: str | PathLike[str], export: str | PathLike[str] | None = None) -> None:
    """Write a validation report as an HTML page, and its numbers as JSON.

    Parameters
    ----------
    report : dict
        The result of `validate`, or the content of its JSON file.
    path : str or path-like
        The page's path. The JSON file has the same path with the suffix `.json`.
    export : str or path-like, optional
        A directory that receives each figure as PDF and as PNG at 300 dpi, and each table as CSV. Their names begin
        with the stem of `path`.
    """
    path = Path(path)
    sections = [section for key, section in SECTIONS.items() if report.get(key)]
    images = _render_figures(report, sections, (WIDE_SVG, *PRINT_FORMATS) if export else (WIDE_SVG,))
    page = _render_page(report, images)
    write_atomically(path.with_suffix(".json"), json.dumps(report, indent=1, allow_nan=False))
    write_atomically(path, page)
    if not export:
        return
    tables = {
        (name, "csv"): table
        for section in sections
        for name, table in zip(section.table_names, section.build_tables(report), strict=True)
    }
    for key, file in list_export_paths(path, Path(export)).items():
        if key in tables:
            write_table(pd.DataFrame(tables[key]), file)
        elif key in images:
            write_atomically(file, images[key])
        else:
            file.unlink(missing_ok=True)  # a stale file from an earlier run would be mistaken for this run's


def _render_figures(report: Report, sections: list[ReportSection], formats: tuple[str, ...]) -> dict[FileKey, bytes]:
    images: dict[FileKey, bytes] = {}
    with _RENDER_LOCK, matplotlib.rc_context(FONT_SETTINGS):
        for section in sections:
            for name, figure in zip(section.figure_names, section.build_figures(report), strict=True):
                move_legend_below(figure)
                _freeze_layout(figure)
                images |= {(name, suffix): render_figure(figure, suffix, PRINT_DPI) for suffix in formats}
                stack_panels(figure, NARROW_WIDTH_INCHES)
                _freeze_layout(figure)
                images[name, NARROW_SVG] = render_figure(figure, "svg")
    return images


def _freeze_layout(figure: Figure) -> None:
    """Compute the layout once; otherwise saving would recompute it for each format, and draw the figure twice."""
    _add_fallback_font(figure)
    ConstrainedLayoutEngine(h_pad=PANEL_PADDING_INCHES).execute(figure)
    figure.set_layout_engine(None)


def _add_fallback_font(figure: Figure) -> None:
    """Name `FALLBACK_FONT` in each label with characters that its font lacks. Matplotlib warns if that is implicit."""
    for label in figure.findobj(Text):
        if not (text := label.get_text()).isascii():
            font = get_font(findfont(label.get_fontproperties()))
            if not all(font.get_char_index(ord(character)) for character in text):
                label.set_fontfamily([*label.get_fontfamily(), FALLBACK_FONT])
                label.set_fontweight("normal")  # the only weight of FALLBACK_FONT; another is logged as missing


def _render_page(report: Report, images: dict[FileKey, bytes]) -> str:
    """Return the HTML page. Figures are embedded as images, so that their content cannot act as markup."""
    layout = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    loader = DictLoader({key: section.template for key, section in SECTIONS.items()})
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    variables = {
        "section_keys": list(SECTIONS),
        "encode_figure": lambda name, is_narrow: _encode_svg(images[name, NARROW_SVG if is_narrow else WIDE_SVG]),
        "format_fixed": _format_fixed,
        "format_time": lambda time: format_time(time, report["unit"]),
    }
    for section in SECTIONS.values():
        variables |= section.get_template_variables(report)
    return escape_unprintable(_number_captions(environment.from_string(layout).render(report | variables)))


def _format_fixed(value: float, spec: str) -> str:
    """Return `value` in the printf-style `spec`, such as "%+.3f", and never as a negative zero."""
    return format(value, spec.removeprefix("%").replace(".", "z."))


def _encode_svg(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def _number_captions(page: str) -> str:
    """Return `page` with its figures and its tables each numbered from 1, including tables without a caption."""
    figure_numbers, table_numbers = count(1), count(1)

    def insert_number(match: re.Match[str]) -> str:
        if match["figure"]:
            return f"{match['figure']}<b>Figure {next(figure_numbers)}.</b> "
        closing_tag = "" if match["caption"] else "</caption>"
        return f"{match['table']}<caption><b>Table {next(table_numbers)}.</b> {closing_tag}"

    return CAPTION_START.sub(insert_number, page)
