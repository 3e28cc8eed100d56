"""Restricted cubic splines (Harrell 2015, section 2.4.5): cubic between the knots, and linear beyond them."""

import numpy as np

KNOT_QUANTILES = {3: (0.1, 0.5, 0.9), 4: (0.05, 0.35, 0.65, 0.95)}  # Harrell's, by knot count


def select_spline_knots(values: np.ndarray, knot_count: int) -> np.ndarray:
    """Return `knot_count` knots at quantiles of `values`, or fewer if some quantiles are tied."""
    return np.unique(np.quantile(values, KNOT_QUANTILES[knot_count]))


def build_spline_basis(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return the nonlinear basis functions: (rows, knots - 2). Fewer than three `knots` give no columns."""
    if len(knots) < 3:
        return np.empty((len(values), 0))
    truncated = np.maximum(values[:, None] - knots, 0)
    cubes = truncated * truncated * truncated
    knot_ratio = (knots[-1] - knots[:-2]) / (knots[-1] - knots[-2])
    return cubes[:, :-2] - cubes[:, -2:-1] * knot_ratio + cubes[:, -1:] * (knot_ratio - 1)


def compute_cloglog(probability: np.ndarray) -> np.ndarray:
    """Return log(-log(1 - probability)), the scale on which a hazard ratio is a shift."""
    return np.log(-np.log1p(-np.clip(probability, 1e-6, 1 - 1e-6)))


def build_calibration_basis(values: np.ndarray) -> np.ndarray:
    """Return a standardised three-knot spline basis: (rows, 2), or the linear term alone if knots coincide."""
    linear = (values - values.mean()) / (values.std() + 1e-9)
    nonlinear = build_spline_basis(linear, select_spline_knots(linear, 3))
    return np.column_stack([linear, (nonlinear - nonlinear.mean(0)) / nonlinear.std(0)])
