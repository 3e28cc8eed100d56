"""Observed and predicted curves for the tertiles of the held-out predictions."""

from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from survpfn.app.report.assessment import SURVPFN_NAME
from survpfn.app.report.formatting import PANEL_LINE_LENGTH, create_panel_grid, format_number
from survpfn.app.report.sections.base import Report, ReportContext, ReportSection, TableRow
from survpfn.common.figures import COLORS, move_legend_below, wrap_label, wrap_labels
from survpfn.data.outcome import Outcome
from survpfn.stats.kaplan_meier import count_at_risk

TERTILE_NAMES = ("low", "middle", "high")
TERTILE_COLOURS = (COLORS[2], COLORS[0], COLORS[1])
CURVE_POINT_COUNT, MAX_TICK_INTERVALS = 300, 6
START_TICK_DIGITS = 3

TEMPLATE = """
<h2>Risk groups</h2>
<p>Thirds of the held-out predictions for {{ format_time(horizon) }}. \
Solid lines are what was observed; dashed lines are the mean prediction.\
{% if risk_groups.groups|map(attribute="quantity")|unique|list|length > 1 %} \
Each panel divides the subjects anew, by their predicted probability of that state.{% endif %}</p>
{{ embed_figure("risk_groups", observed_curve_name ~ " and mean predictions, by third of the predictions"
  ~ (", from " ~ format_time(cohort.start) if cohort.start else "")) }}
"""


class RiskGroup(TypedDict):
    quantity: str
    name: str
    times: list[float]  # up to the end of the group's follow-up
    observed: list[float]  # at `times`
    predicted: list[float]  # on the grid
    at_risk: list[int]  # at the ticks; empty for a study design without a single risk set


class RiskGroups(TypedDict):
    ticks: list[float]
    grid: list[float]
    groups: list[RiskGroup]


class RiskGroupsSection(ReportSection[RiskGroups]):
    key = "risk_groups"
    template = TEMPLATE
    table_names = figure_names = (key,)

    def compute_result(self, context: ReportContext) -> RiskGroups:
        assessment, first_event, groups = context.assessment, context.first_event, []
        subjects, start, horizon = assessment.evaluable_subjects, assessment.start, assessment.horizon
        times = np.linspace(start, horizon, CURVE_POINT_COUNT)
        ticks = np.array(MaxNLocator(MAX_TICK_INTERVALS, steps=[1, 2, 5, 10]).tick_values(start, horizon))
        ticks = np.union1d(start, ticks[(ticks > times[CURVE_POINT_COUNT // 7]) & (ticks <= horizon)])
        for index, quantity in enumerate(assessment.quantities):
            predicted = assessment.get_time_predictions(SURVPFN_NAME)[index, :, -1]
            tertiles = assessment.split_by_quantile(subjects, predicted, len(TERTILE_NAMES))
            for name, tertile in zip(TERTILE_NAMES, tertiles, strict=False):
                observed = assessment.estimate_observed(tertile, times)[index]
                is_defined = np.isfinite(observed)
                groups.append(
                    RiskGroup(
                        quantity=quantity,
                        name=name,
                        times=times[is_defined].tolist(),
                        observed=observed[is_defined].tolist(),
                        predicted=assessment.compute_mean(
                            tertile, assessment.get_grid_predictions(SURVPFN_NAME)[index]
                        ).tolist(),
                        at_risk=_count_at_risk_after(first_event.outcome[tertile], ticks) if first_event else [],
                    )
                )
        return RiskGroups(ticks=ticks.tolist(), grid=assessment.grid.tolist(), groups=groups)

    def build_tables(self, report: Report) -> list[Iterable[TableRow]]:
        return [_iterate_rows(report[self.key])]

    def build_figures(self, report: Report) -> list[Figure]:
        return [plot_risk_groups(report)]

    def get_template_variables(self, report: Report) -> dict[str, Any]:
        if not report[self.key]["groups"][0]["at_risk"]:
            name = "Nonparametric estimates"
        elif report["cohort"]["competing"]:
            name = "Aalen-Johansen estimates of cumulative incidence"
        else:
            name = "Kaplan-Meier estimates of survival"
        return {"observed_curve_name": name}


def plot_risk_groups(report: Report) -> Figure:
    """Plot observed and predicted curves for the tertiles of the predictions, with the numbers at risk.

    Parameters
    ----------
    report : dict
        The result of `validate`, or the content of its JSON file.

    Returns
    -------
    matplotlib.figure.Figure
    """
    result: RiskGroups = report["risk_groups"]
    groups, xlabel = result["groups"], f"Time ({report['unit']})" if report["unit"] else "Time"
    xlabel = wrap_label(xlabel, PANEL_LINE_LENGTH)
    if not groups[0]["at_risk"]:
        quantities = list(dict.fromkeys(group["quantity"] for group in groups))
        figure, axes = create_panel_grid(len(quantities), (3.2, 3.2) if len(quantities) > 1 else (7, 3.8))
        for panel, quantity, title in zip(axes, quantities, wrap_labels(quantities, PANEL_LINE_LENGTH), strict=True):
            quantity_groups = [group for group in groups if group["quantity"] == quantity]
            _plot_tertiles(panel, result["grid"], quantity_groups, report["horizon"], as_survival=False)
            panel.set(xlabel=xlabel, ylabel=report["axis"], title=title * (len(quantities) > 1))
        _add_legend(figure)
        return figure
    figure, has_competing_risks = Figure(figsize=(7, 4.4), layout="constrained"), report["cohort"]["competing"]
    curve_panel, table_panel = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    _plot_tertiles(curve_panel, result["grid"], groups, report["horizon"], as_survival=not has_competing_risks)
    ylabel = "Cumulative incidence" if has_competing_risks else "Survival"
    curve_panel.set(ylabel=ylabel, xlabel=xlabel)
    # The default formatter would give every tick the decimals of the start time, which need not be round.
    start, *ticks = result["ticks"]
    curve_panel.set_xticks(
        result["ticks"], [format_number(start, START_TICK_DIGITS), *(f"{tick:.10g}" for tick in ticks)]
    )
    curve_panel.tick_params(labelbottom=True)
    curve_panel.spines[["top", "right"]].set_visible(False)
    _add_legend(figure)
    for row, (group, colour) in enumerate(zip(groups, TERTILE_COLOURS, strict=False)):
        for tick, count in zip(result["ticks"], group["at_risk"], strict=True):
            table_panel.text(tick, row, count, color=colour, ha="center", va="center", size=9)
    names = [group["name"] for group in groups]
    table_panel.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5), frame_on=False)
    table_panel.set_title("Numbers at risk", loc="left", size=10)
    table_panel.tick_params(length=0, pad=12, labelbottom=False)
    return figure


def _add_legend(figure: Figure) -> None:
    """Add a legend of the colours and line styles, so that an exported figure needs no other text."""
    panel = figure.axes[0]
    panel.plot([], [], color="black", label="observed")
    panel.plot([], [], "--", color="black", linewidth=1, label="predicted")
    panel.legend()
    move_legend_below(figure)


def _plot_tertiles(panel: Any, grid: list[float], groups: list[RiskGroup], horizon: float, as_survival: bool) -> None:
    """Draw each group's curves up to `horizon` on `panel`, as one minus their values if `as_survival`."""
    times = np.unique(np.minimum(grid, horizon))  # with interval censoring, `grid` covers all follow-up
    for group, colour in zip(groups, TERTILE_COLOURS, strict=False):
        observed, predicted = (
            np.abs(as_survival - np.array(values)) for values in (group["observed"], group["predicted"])
        )
        panel.step(group["times"], observed, where="post", color=colour, label=f"{group['name']} third")
        panel.plot(times, np.interp(times, grid, predicted), "--", color=colour, linewidth=1)


def _count_at_risk_after(outcome: Outcome, times: np.ndarray) -> list[int]:
    """Return the number at risk just after each positive time, and at time 0 itself."""
    return count_at_risk(outcome.entry, outcome.time, np.nextafter(times, np.inf) * (times > 0)).tolist()


def _iterate_rows(result: RiskGroups) -> Iterator[TableRow]:
    for group in result["groups"]:
        curves: dict[str, tuple[list[float], list[Any]]] = {
            "observed": (group["times"], group["observed"]),
            "predicted": (result["grid"], group["predicted"]),
            "at risk": (result["ticks"], group["at_risk"]),
        }
        for name, (times, values) in curves.items():
            labels = {"quantity": group["quantity"], "third": group["name"], "curve": name}
            for time, value in zip(times, values, strict=False):
                yield labels | {"time": time, "value": value}
