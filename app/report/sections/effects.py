"""Partial dependence of the predicted risk on each of the most important covariates."""

from collections.abc import Iterable
from typing import Any, Literal, TypedDict

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from survpfn.app.report.formatting import PANEL_LINE_LENGTH, create_panel_grid, format_number, format_time
from survpfn.app.report.sections.base import Report, ReportContext, ReportSection, TableRow
from survpfn.app.report.sections.importance import ImportanceSection
from survpfn.app.report.sections.table_one import is_continuous
from survpfn.common.figures import count_label_lines, wrap_label, wrap_labels
from survpfn.data.factor import MIN_ROWS_PER_LEVEL
from survpfn.stats.follow_up import get_case_weights

MAX_COVARIATES, MAX_LEVELS = 6, 8
LEVEL_FONT_SIZE, LEVEL_LINE_INCHES = 9, 0.16
MAX_SAMPLE_ROWS = 200  # over which the predictions are averaged
GRID_QUANTILES = np.linspace(0.03, 0.97, 20)

TEMPLATE = """\
{% if effects %}<p>Mean predicted risk when every row is given one value of a covariate. \
<strong>These are associations, shrunk towards
zero for prediction. They are not treatment effects, and do not say what changing a covariate would do.</strong></p>
{{ embed_figure("effects", "Partial dependence of the risk by " ~ format_time(horizon) ~ " on the leading covariates. "
  ~ "A categorical covariate shows up to " ~ max_effect_levels ~ " of its most frequent levels") }}{% endif %}
"""


class PartialDependence(TypedDict):
    name: str
    kind: Literal["number", "date", "factor"]
    values: list[float] | list[str]
    risk: list[float]  # the mean predicted risk by the horizon when every row has that value


class EffectsSection(ReportSection[list[PartialDependence]]):
    key = "effects"
    template = TEMPLATE
    table_names = figure_names = (key,)

    def compute_result(self, context: ReportContext) -> list[PartialDependence]:
        if not (predictor := context.final_predictor):
            return []
        cohort, start, horizon = context.plan.training.cohort, context.assessment.start, context.assessment.horizon
        rows = cohort.select_at_landmark(start)[0] if cohort.has_visits else np.arange(len(cohort))
        weights = get_case_weights(cohort.outcome)
        sample_rows = np.random.default_rng(0).permutation(rows[weights[rows] > 0])[:MAX_SAMPLE_ROWS]
        sample, sample_weights, results = predictor.with_history(cohort).iloc[sample_rows], weights[sample_rows], []
        for name in [record["name"] for record in context.get_result(ImportanceSection())][:MAX_COVARIATES]:
            column = cohort.x[name].iloc[rows].dropna()
            if len(values := _select_grid_values(column)) < 2:
                continue
            copies = pd.concat([sample] * len(values))
            copies[name] = pd.Series(values).repeat(len(sample)).array
            risks = predictor.predict(copies, np.array([horizon]), start)[1].reshape(len(values), -1)
            risk = (risks @ sample_weights / sample_weights.sum()).tolist()
            if column.dtype.kind == "f":
                results.append(PartialDependence(name=name, kind="number", values=values, risk=risk))
            elif column.dtype.kind == "M":
                dates = [f"{value:%Y-%m-%d}" for value in values]
                results.append(PartialDependence(name=name, kind="date", values=dates, risk=risk))
            else:
                results.append(PartialDependence(name=name, kind="factor", values=list(map(str, values)), risk=risk))
        return results

    def build_tables(self, report: Report) -> list[Iterable[TableRow]]:
        rows = [
            {"name": result["name"], "value": value, "risk": risk}
            for result in report[self.key]
            for value, risk in zip(result["values"], result["risk"], strict=True)
        ]
        return [rows]

    def build_figures(self, report: Report) -> list[Figure]:
        return [plot_effects(report)]

    def get_template_variables(self, report: Report) -> dict[str, Any]:
        return {"max_effect_levels": MAX_LEVELS}


def plot_effects(report: Report) -> Figure:
    """Plot the mean predicted risk at each value of the most important covariates (partial dependence).

    Parameters
    ----------
    report : dict
        The result of `validate`, or the content of its JSON file.

    Returns
    -------
    matplotlib.figure.Figure
    """
    results: list[PartialDependence] = report["effects"]
    level_labels = [_format_level_labels(result) for result in results]
    line_count = max((len(labels) * (1 + count_label_lines(labels)) for labels in level_labels), default=0)
    figure, axes = create_panel_grid(max(len(results), 1), (3.2, max(3, 1.3 + LEVEL_LINE_INCHES * line_count)))
    risk_limits = 0, 1.1 * max((max(result["risk"]) for result in results), default=1)
    risk_label = wrap_label(f"Mean risk by {format_time(report['horizon'], report['unit'])}", PANEL_LINE_LENGTH)
    titles = wrap_labels((result["name"] for result in results), PANEL_LINE_LENGTH)
    for panel, result, labels, title in zip(axes, results, level_labels, titles, strict=False):
        panel.set_title(title, size="medium", weight="bold")
        if labels:
            _plot_levels(panel, labels, result["risk"])
            panel.set(xlabel=risk_label, xlim=risk_limits)
        else:
            is_date = result["kind"] == "date"
            panel.plot(pd.to_datetime(result["values"]) if is_date else result["values"], result["risk"], ".-")
            panel.tick_params("x", rotation=30 * is_date)
            panel.set(xlabel="Date" if is_date else "Value", ylabel=risk_label, ylim=risk_limits)
    return figure


def _format_level_labels(result: PartialDependence) -> list[str]:
    """Return a label per value of a categorical or binary covariate, and no labels for one that is drawn as a curve."""
    if result["kind"] != "factor" and len(result["values"]) > 2:
        return []
    names = [value if isinstance(value, str) else format_number(value) for value in result["values"]]
    return wrap_labels(names, PANEL_LINE_LENGTH)


def _plot_levels(panel: Any, labels: list[str], risks: list[float]) -> None:
    """Draw one horizontal line per level, under its label, which can then use the full width of `panel`."""
    positions = range(len(labels))
    panel.hlines(positions, 0, risks)
    panel.plot(risks, positions, "o")
    for position, label in enumerate(labels):
        panel.annotate(label, (0, position), (3, 4), textcoords="offset points", va="bottom", size=LEVEL_FONT_SIZE)
    panel.set(yticks=[], ylim=(len(labels) - 0.6, -0.9))


def _select_grid_values(column: pd.Series) -> list:
    """Return the quantiles of a continuous `column`, or the most frequent levels of any other."""
    if not is_continuous(column):
        counts = column.value_counts().head(MAX_LEVELS)
        return counts.index[counts >= MIN_ROWS_PER_LEVEL].sort_values().tolist()
    grid = column.quantile(GRID_QUANTILES, interpolation="nearest")
    if grid.nunique() == 1:  # nearly all rows have one value, such as a dose of 0
        grid = pd.concat([grid, column[column != grid.iloc[0]].quantile(GRID_QUANTILES, interpolation="nearest")])
    return grid.drop_duplicates().sort_values().tolist()
