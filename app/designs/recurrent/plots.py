"""The plot of predicted mean event counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from survpfn.common.figures import plot_curves
from survpfn.model.designs.recurrent import RecurrentSurvPFN

CURVE_POINTS = 200


def plot_mean_count(
    model: RecurrentSurvPFN, X: Any, labels: Sequence[str] = (), level: float | None = 0.9, given: float | None = None
) -> Figure:
    """Plot each row's expected number of events over the supported time range.

    Parameters
    ----------
    model : RecurrentSurvPFN
        A fitted model.
    X : table of shape (rows, columns)
    labels : sequence of str, optional
        One legend entry per row.
    level : float or None, default 0.9
        The level of the pointwise intervals. None omits them.
    given : float, optional
        The time from which events are counted. The default is `model.start_`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    times = np.linspace(*model.supported_range(given), CURVE_POINTS)
    bounds = None if level is None else model.predict_mean_count_interval(X, times, level, given)
    return plot_curves(times, model.predict_mean_count(X, times, given), bounds, labels, "Expected number of events")
