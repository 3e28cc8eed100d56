"""Plots of a time to a first event: survival, cumulative incidence and risk attributions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from survpfn.app.models import get_cause_names
from survpfn.app.prediction.explanation import build_attribution_bars, format_percent, format_percentage_points
from survpfn.common.errors import InputError
from survpfn.common.figures import (
    COLORS,
    LEGEND_LINE_LENGTH,
    count_label_lines,
    create_panels,
    escape_mathtext,
    move_legend_below,
    plot_curves,
    wrap_labels,
)
from survpfn.data.schema import to_covariate_frame
from survpfn.model.estimator import SurvPFN
from survpfn.model.interpretation.explain import compute_risk_attributions

DECREASE_COLOR, INCREASE_COLOR, _, TOTAL_COLOR = COLORS[:4]
LABEL_LINE_LENGTH = 40
CURVE_POINTS = 300


def plot_survival(
    model: SurvPFN, X: Any, labels: Sequence[str] = (), level: float | None = 0.9, given: float | None = None
) -> Figure:
    """Plot each row's survival curve over the supported time range.

    Parameters
    ----------
    model : SurvPFN
        A fitted model.
    X : table of shape (rows, columns)
    labels : sequence of str, optional
        One legend entry per row.
    level : float or None, default 0.9
        The level of the pointwise intervals. None omits them.
    given : float, optional
        The time up to which the rows are known to be event-free. The default is `model.start_`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    times = np.linspace(*model.supported_range(given), CURVE_POINTS)
    bounds = None if level is None else model.predict_survival_interval(X, times, level, given)
    return plot_curves(times, model.predict_survival(X, times, given), bounds, labels, "Survival", y_max=1.02)


def plot_incidence(model: SurvPFN, X: Any, given: float | None = None) -> Figure:
    """Plot the cumulative incidence of each cause, averaged over the rows, as stacked areas.

    Parameters
    ----------
    model : SurvPFN
        A fitted model.
    X : table of shape (rows, columns)
    given : float, optional
        The time up to which the rows are known to be event-free. The default is `model.start_`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    times = np.linspace(*model.supported_range(given), CURVE_POINTS)
    incidence = model.predict_cumulative_incidence(X, times, given)
    figure, (axes,) = create_panels(size=(6, 4))
    labels = wrap_labels((_format_cause(model, cause) for cause in incidence), LEGEND_LINE_LENGTH)
    layers = axes.stackplot(times, [values.mean(0) for values in incidence.values()])
    axes.set(xlabel="Time", ylabel="Cumulative incidence", ylim=(0, 1))
    axes.legend(layers, labels)
    move_legend_below(figure)
    return figure


def plot_explanation(
    model: SurvPFN, X: Any, time: float, cause: int | None = None, given: float | None = None
) -> Figure:
    """Plot the attributions of `SurvPFN.explain` as a waterfall from a typical patient's risk to one patient's.

    Parameters
    ----------
    model : SurvPFN
        A fitted model.
    X : table of shape (1, columns)
    time : float
        The time by which the risk is explained.
    cause : int, optional
        An event code. The default is any event.
    given : float, optional
        The time up to which the patient is known to be event-free. The default is `model.start_`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    if len(table := to_covariate_frame(X)) != 1:
        raise InputError(f"An explanation is drawn for one patient, but X has {len(table)} rows. Pass X[:1], say.")
    attributions, baseline = compute_risk_attributions(model, X, time, cause, given)
    if np.isnan(baseline.item()):
        raise InputError(
            f"Cannot plot the risk by time={time:g}: the cohort has no follow-up there. "
            "Choose a time within model.supported_range(given)."
        )
    x_label = f"Risk of {_format_cause(model, cause)}" if cause and len(model.causes_) > 1 else "Risk"
    x_label += f" by time {time:g}" + (f", if event-free at {given:g}" if given else "")
    return _plot_waterfall(attributions.iloc[0], baseline.item(), table.iloc[0], x_label)


def _format_cause(model: SurvPFN, cause: int) -> str:
    name = get_cause_names(model)[model.causes_.index(cause)]
    return f"cause {name}" if name.isdigit() else name


def _plot_waterfall(attributions: pd.Series, baseline: float, patient: pd.Series, x_label: str) -> Figure:
    bars = build_attribution_bars(attributions, patient)
    steps = np.array([bar.attribution for bar in bars])
    cumulative_risk = baseline + np.append(0, steps.cumsum())
    names = [f"{bar.label} = {bar.value_text}" if bar.value_text else bar.label for bar in bars]
    labels = wrap_labels(names, LABEL_LINE_LENGTH)
    y_positions = np.arange(len(bars) + 2)
    figure, (axes,) = create_panels(size=(7, 1 + (0.14 + 0.16 * count_label_lines(labels)) * len(y_positions)))
    patches = axes.barh(
        y_positions,
        [baseline, *steps, cumulative_risk[-1]],
        left=[0, *cumulative_risk[:-1], 0],
        height=0.6,
        color=[TOTAL_COLOR, *(INCREASE_COLOR if step > 0 else DECREASE_COLOR for step in steps), TOTAL_COLOR],
    )
    axes.vlines(cumulative_risk, y_positions[:-1], y_positions[1:], color=TOTAL_COLOR, linewidth=0.6, zorder=0)
    annotations = [format_percent(baseline), *map(format_percentage_points, steps), format_percent(cumulative_risk[-1])]
    for patch, text in zip(patches, annotations, strict=True):
        right_edge = max(patch.get_x(), patch.get_x() + patch.get_width())
        axes.annotate(text, (right_edge, patch.get_center()[1]), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(y_positions, ["A typical patient", *labels, "This patient"])
    axes.set(xlabel=escape_mathtext(x_label), ylim=(y_positions[-1] + 0.6, -0.6))
    axes.set_xlim(min(0, cumulative_risk.min()), 1.15 * max(cumulative_risk.max(), 0.01))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure
