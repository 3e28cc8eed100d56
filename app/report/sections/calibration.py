"""Predicted against observed values at each time: overall, by quintile, and as smooth curves."""

from collections.abc import Iterable, Iterator
from typing import TypedDict

import numpy as np
from matplotlib.figure import Figure

from survpfn.app.report.assessment import SURVPFN_NAME
from survpfn.app.report.first_event import KAPLAN_MEIER, FirstEventAssessment
from survpfn.app.report.formatting import PANELS_PER_ROW, create_panel_grid, format_time, plot_model_lines
from survpfn.app.report.resampling import INTERVAL_QUANTILES
from survpfn.app.report.sections.base import Report, ReportContext, ReportSection, TableRow
from survpfn.common.figures import COLORS, escape_mathtext, move_legend_below
from survpfn.stats.calibration import EventTable

QUANTILE_GROUP_COUNT = 5
QUINTILE_LABEL = f"{SURVPFN_NAME}, by fifths"
TRIMMED_FRACTION = 0.02  # of the predictions in each tail, where the spline is unstable

TEMPLATE = """
<h2>Calibration</h2>
<p>On the diagonal, predictions come true as often as they say.\
{% if calibration[0].band %} The band is the 95% interval of SurvPFN's curve.{% endif %}</p>
{% macro format_quantity(value) -%}
{{ "%.3g"|format(value) if axis == "Mean count" else "%.1f%%"|format(100 * value) }}
{%- endmacro -%}
<ul>{% for result in calibration if result.observed is not none %}<li>\
{% if calibration|map(attribute="quantity")|unique|list|length > 1 %}{{ result.quantity }} at{% else %}By{% endif %} \
{{ format_time(result.time) }}: SurvPFN predicted {{ format_quantity(result.mean_predicted) }} on average, \
and {{ format_quantity(result.observed) }} was observed.</li>{% endfor %}</ul>
{{ embed_figure("calibration", "Observed against predicted") }}
{% set calibration_scores = scores|rejectattr("differences")|list -%}
{% if calibration_scores %}<p>O/E is observed over expected risk: above 1, risks are too low. \
A slope below 1 means that they are too extreme.
The ICI is their mean distance from the smooth curve; E50 is the median distance, and E90 the 90th percentile.
A constant prediction has an excellent O/E and ICI, \
so never read these alone.</p>
{{ render_score_table(calibration_scores, "Calibration of each model.") }}{% endif %}
"""


class CalibrationPoints(TypedDict):
    predicted: list[float]
    observed: list[float]


class ConfidenceBand(TypedDict):
    low: list[float]
    high: list[float]


class CalibrationResult(TypedDict):
    time: float
    quantity: str
    mean_predicted: float
    observed: float | None
    groups: CalibrationPoints
    curves: dict[str, CalibrationPoints]  # by model
    band: ConfidenceBand | None  # of SurvPFN's curve


class CalibrationSection(ReportSection[list[CalibrationResult]]):
    key = "calibration"
    template = TEMPLATE
    table_names = figure_names = (key,)

    def compute_result(self, context: ReportContext) -> list[CalibrationResult]:
        assessment, results = context.assessment, []
        for time_index, time in enumerate(assessment.times.tolist()):
            subjects = assessment.select_evaluable(assessment.all_subjects, time)
            curves, band = (
                _fit_smooth_curves(context.first_event, subjects, time_index, context.bootstrap_weights)
                if context.first_event
                else ({}, None)
            )
            for quantity_index, quantity in enumerate(assessment.quantities):
                predicted = assessment.get_time_predictions(SURVPFN_NAME)[quantity_index, :, time_index]
                groups = [subjects, *assessment.split_by_quantile(subjects, predicted, QUANTILE_GROUP_COUNT)]
                means = np.array([assessment.compute_mean(group, predicted) for group in groups])
                observed = np.array(
                    [assessment.estimate_observed(g, np.array([time]))[quantity_index, 0] for g in groups]
                )
                defined = np.flatnonzero(np.isfinite(observed[1:])) + 1
                results.append(
                    CalibrationResult(
                        time=time,
                        quantity=quantity,
                        mean_predicted=float(means[0]),
                        observed=float(observed[0]) if np.isfinite(observed[0]) else None,
                        groups=CalibrationPoints(
                            predicted=means[defined].tolist(), observed=observed[defined].tolist()
                        ),
                        curves=curves,
                        band=band,
                    )
                )
        return results

    def build_tables(self, report: Report) -> list[Iterable[TableRow]]:
        return [_iterate_rows(report[self.key])]

    def build_figures(self, report: Report) -> list[Figure]:
        return [plot_calibration(report)]


def plot_calibration(report: Report) -> Figure:
    """Plot observed against predicted values, with one panel for each time and quantity.

    Parameters
    ----------
    report : dict
        The result of `validate`, or the content of its JSON file.

    Returns
    -------
    matplotlib.figure.Figure
    """
    results: list[CalibrationResult] = report["calibration"]
    axis_label, has_several_quantities = report["axis"].lower(), len({result["quantity"] for result in results}) > 1
    figure, axes = create_panel_grid(len(results), (3.2, 3.2))
    for panel, result in zip(axes, results, strict=True):
        curves, quintiles = result["curves"], result["groups"]
        plot_model_lines(panel, {model: (curve["predicted"], curve["observed"]) for model, curve in curves.items()})
        if band := result["band"]:
            panel.fill_between(
                curves[SURVPFN_NAME]["predicted"], band["low"], band["high"], color=COLORS[0], alpha=0.15, lw=0
            )
        panel.plot(
            quintiles["predicted"], quintiles["observed"], "o", color=COLORS[0], label=QUINTILE_LABEL, clip_on=False
        )
        limit = max(panel.get_xlim()[1], panel.get_ylim()[1])
        limit = min(limit, 1.1 * max(1 / 1.1, *quintiles["predicted"], *quintiles["observed"], 0))
        panel.axline((0, 0), slope=1, color="0.6", linewidth=0.8, zorder=0)
        time_label = format_time(result["time"], report["unit"])
        title = f"{result['quantity']} at {time_label}" if has_several_quantities else f"By {time_label}"
        panel.set(title=escape_mathtext(title), xlabel=f"Predicted {axis_label}", xlim=(0, limit), ylim=(0, limit))
    for panel in axes[::PANELS_PER_ROW]:
        panel.set(ylabel=f"Observed {axis_label}")
    axes[0].legend(frameon=False, fontsize=8)
    move_legend_below(figure)
    return figure


def _fit_smooth_curves(
    assessment: FirstEventAssessment, subjects: np.ndarray, time_index: int, bootstrap_weights: np.ndarray
) -> tuple[dict[str, CalibrationPoints], ConfidenceBand]:
    """Return each model's smooth calibration curve, and the bootstrap band of SurvPFN's."""
    scorer, time, curves = assessment.get_scorer(subjects), assessment.times[time_index], {}
    bootstrap_table, sample_table = (
        EventTable(scorer.outcome, scorer.weights, 1, time, weights)
        for weights in (bootstrap_weights[subjects], bootstrap_weights[subjects, :1])
    )
    for model in (model for model in assessment.predictions if model != KAPLAN_MEIER):
        table = bootstrap_table if model == SURVPFN_NAME else sample_table
        risk = assessment.get_time_predictions(model)[0, subjects, time_index]
        if model != SURVPFN_NAME and np.isnan(risk).all():  # a --predicted-risk column refers to the horizon only
            continue
        fit = table.fit_calibration(risk)
        cumulative = np.cumsum(fit.group_fractions[0])
        is_central = (cumulative > TRIMMED_FRACTION) & (cumulative - fit.group_fractions[0] < 1 - TRIMMED_FRACTION)
        curves[model] = CalibrationPoints(
            predicted=fit.predicted[is_central].tolist(), observed=fit.smoothed[0, is_central].tolist()
        )
        if model == SURVPFN_NAME:
            low, high = np.quantile(fit.smoothed[1:, is_central], INTERVAL_QUANTILES, axis=0).tolist()
    return curves, ConfidenceBand(low=low, high=high)


def _iterate_rows(results: list[CalibrationResult]) -> Iterator[TableRow]:
    for result in results:
        for name, points in {QUINTILE_LABEL: result["groups"], **result["curves"]}.items():
            labels = {"time": result["time"], "quantity": result["quantity"], "curve": name}
            for predicted, observed in zip(points["predicted"], points["observed"], strict=True):
                yield labels | {"predicted": predicted, "observed": observed}
