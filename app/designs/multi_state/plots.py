"""The plot of predicted state probabilities."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from survpfn.common.figures import LEGEND_LINE_LENGTH, create_panels, wrap_labels
from survpfn.model.designs.multi_state import MultiStateSurvPFN

CURVE_POINTS = 200


def plot_states(
    model: MultiStateSurvPFN, X: Any, state: Any = None, given: float | None = None, entered: Any = None
) -> Figure:
    """Plot the probability of each state, averaged over the rows, as stacked areas.

    Parameters
    ----------
    model : MultiStateSurvPFN
        A fitted model.
    X : table of shape (rows, columns)
    state : label or array of shape (rows,), optional
        The state at `given`. The default is `model.initial_state_`.
    given : float, optional
        The start time. The default is `model.start_`.
    entered : float or array of shape (rows,), optional
        The time of entry into `state`. The default is `given`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    times = np.linspace(*model.supported_range(given), CURVE_POINTS)
    probabilities = model.predict_state_probabilities(X, times, state, given, entered=entered)
    figure, (axes,) = create_panels(size=(6.5, 4))
    layers = axes.stackplot(times, [values.mean(0) for values in probabilities.values()], alpha=0.8)
    axes.set(xlabel="Time", ylabel="Probability", xlim=times[[0, -1]], ylim=(0, 1))
    labels = wrap_labels(reversed(probabilities), LEGEND_LINE_LENGTH)
    axes.legend(layers[::-1], labels, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
