"""The confidence interval of an effect that is reported only because its z statistic exceeded a threshold."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_ndtr

SEARCH_MARGIN = 40  # standard errors; brackets the bounds at any level


def compute_selective_bounds(z: float, threshold: float, level: float) -> tuple[float, float]:
    """Return the bounds on the mean of a unit normal `z`, given that abs(z) exceeds `threshold`.

    They invert the truncated normal distribution (Lee, Sun, Sun and Taylor, 2016). Far above `threshold` they are the
    usual bounds, and near it they include 0.
    """
    if z < 0:
        lower, upper = compute_selective_bounds(-z, threshold, level)
        return -upper, -lower

    def compute_excess_probability(mean: float, tail_probability: float) -> float:
        log_selection_probability = np.logaddexp(log_ndtr(mean - threshold), log_ndtr(-mean - threshold))
        return float(np.exp(log_ndtr(mean - z) - log_selection_probability)) - tail_probability

    lower, upper = (
        brentq(compute_excess_probability, -SEARCH_MARGIN, z + SEARCH_MARGIN, args=(tail_probability,))
        for tail_probability in ((1 - level) / 2, (1 + level) / 2)
    )
    return lower, upper
