"""Decision curves (Vickers and Elkin 2006): each model's net benefit as a function of the treatment threshold."""

from collections.abc import Iterable
from typing import TypedDict

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from survpfn.app.report.assessment import SURVPFN_NAME
from survpfn.app.report.first_event import KAPLAN_MEIER
from survpfn.app.report.formatting import format_time, plot_model_lines
from survpfn.app.report.sections.base import Report, ReportContext, ReportSection, TableRow
from survpfn.common.errors import InputError
from survpfn.common.figures import create_panels, escape_mathtext, move_legend_below

THRESHOLD_COUNT = 40
MAX_THRESHOLD_QUANTILE = 0.97  # of SurvPFN's risks; a higher threshold would treat almost nobody
MAX_THRESHOLD_BOUNDS = (0.02, 0.95)

TEMPLATE = """
{% if decision_curves %}<h2>Decision curves</h2>
<p>The net benefit of acting on everyone whose predicted risk reaches a threshold. \
A model helps at the thresholds where it lies above both treating all and treating none.</p>
{{ embed_figure("decision_curves", "Net benefit by threshold") }}{% endif %}
"""


class DecisionCurves(TypedDict):
    time: float
    thresholds: list[float]
    net_benefit: dict[str, list[float]]  # by model, at each threshold


class DecisionCurvesSection(ReportSection[DecisionCurves | None]):
    key = "decision_curves"
    template = TEMPLATE
    table_names = figure_names = (key,)

    def compute_result(self, context: ReportContext) -> DecisionCurves | None:
        if not (assessment := context.first_event):
            return None
        subjects, horizon = assessment.evaluable_subjects, assessment.horizon
        models = [model for model in assessment.predictions if model != KAPLAN_MEIER]
        risks = {model: assessment.get_time_predictions(model)[0, subjects, -1] for model in models}
        risks["Treat all"], scorer = np.ones(len(subjects)), assessment.get_scorer(subjects)
        max_threshold = np.clip(np.quantile(risks[SURVPFN_NAME], MAX_THRESHOLD_QUANTILE), *MAX_THRESHOLD_BOUNDS)
        thresholds = np.linspace(0, max_threshold, THRESHOLD_COUNT + 1)[1:]
        net_benefit = {
            model: scorer.compute_net_benefit(risk, horizon, thresholds).tolist() for model, risk in risks.items()
        }
        return DecisionCurves(time=horizon, thresholds=thresholds.tolist(), net_benefit=net_benefit)

    def build_tables(self, report: Report) -> list[Iterable[TableRow]]:
        result: DecisionCurves = report[self.key]
        rows = [
            {"time": result["time"], "model": model, "threshold": threshold, "net_benefit": value}
            for model, values in result["net_benefit"].items()
            for threshold, value in zip(result["thresholds"], values, strict=True)
        ]
        return [rows]

    def build_figures(self, report: Report) -> list[Figure]:
        return [plot_decision_curves(report)]


def plot_decision_curves(report: Report) -> Figure:
    """Plot each model's net benefit against the risk threshold for treatment.

    Parameters
    ----------
    report : dict
        The result of `validate`, or the content of its JSON file. It must be a report on the risk of a first event.

    Returns
    -------
    matplotlib.figure.Figure
    """
    if not (result := report["decision_curves"]):
        raise InputError(
            "`report` has no decision curves. Expected a report on the risk of a first event with exact event times."
        )
    figure, (panel,) = create_panels(size=(7, 3.6))
    plot_model_lines(panel, {model: (result["thresholds"], values) for model, values in result["net_benefit"].items()})
    panel.axhline(0, color="black", linewidth=1, label="Treat none")
    max_benefit = max(0.01, *(max(values) for values in result["net_benefit"].values()))
    xlabel = escape_mathtext(f"Threshold on risk by {format_time(result['time'], report['unit'])}")
    panel.set(xlabel=xlabel, ylabel="Net benefit", ylim=(-0.15 * max_benefit, 1.1 * max_benefit))
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    panel.legend(frameon=False)
    move_legend_below(figure)
    return figure
