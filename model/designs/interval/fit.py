"""Interval censoring, by Newton iterations over the core model.

Each iteration fits the core model to counting-process rows whose likelihood has, at the current fit, the same gradient
and curvature in each row's log hazard ratio as the interval likelihood. So both have the same optimum, and a wide
interval contributes little information. Plain EM would count it as one exact event.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.designs.censoring_intervals import Intervals
from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.model.designs.base import require_counting_process
from survpfn.model.designs.interval.baseline import (
    QUANTILE_BINS,
    UNIFORM_BINS,
    BaselineUncertainty,
    IntervalLikelihood,
    SmoothBaseline,
    build_examination_grid,
)
from survpfn.model.fitted import FittedHazardModel
from survpfn.model.support import TimeSupport
from survpfn.model.weights import RecipeNetwork
from survpfn.stats.time_grid import compute_cell_overlap

MAX_ITERATIONS = 6
CONVERGENCE_TOLERANCE = 0.03  # the root mean square change in log hazard ratios at which the iterations stop
QUADRATURE_POINTS = 3  # the number of times among which an interval-censored event is divided
GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 are a low-discrepancy sequence
MAX_ROWS, MAX_CELLS = 500_000, 30_000_000  # each row becomes up to QUADRATURE_POINTS + 2 working rows


def fit_interval_censored(network: RecipeNetwork, table: pd.DataFrame, y: Any, entry: Any = None) -> FittedHazardModel:
    """Return the model for `y` with the columns `lower` and `upper`, including its baseline uncertainty."""
    require_counting_process(network, "interval-censored")
    intervals = Intervals.parse(y, entry)
    schema = Schema.fit(table, intervals.follow_up)
    if len(table) > MAX_ROWS or len(table) * len(schema.variable_indices) > MAX_CELLS:
        raise InputError(
            f"With interval censoring the limits are {MAX_ROWS:,} rows and {MAX_CELLS:,} cells; the cohort has "
            f"{len(table):,} rows and {len(schema.variable_indices):,} columns. Sample the rows or select columns."
        )
    x = schema.encode(table)
    # A canonical order makes the result invariant to the order of the input rows.
    order = np.lexsort((np.nansum(np.abs(x), 0, float), intervals.entry, intervals.lower, intervals.upper))
    table, x, intervals = table[schema.names].iloc[order], x[:, order], intervals[order]
    edges = build_examination_grid(intervals, QUANTILE_BINS, UNIFORM_BINS)
    likelihood, ratios = IntervalLikelihood.from_intervals(intervals, edges), np.ones((len(table), len(edges) - 1))
    for _ in range(MAX_ITERATIONS):
        baseline = SmoothBaseline.fit(likelihood.scale_hazards(ratios), edges)
        hazards = ratios * baseline.hazards
        rows, working_outcome = build_working_rows(intervals, edges, hazards)
        fitted = FittedHazardModel.fit(network, table.iloc[rows], working_outcome, schema)
        previous_ratios, ratios = ratios, _predict_hazard_ratios(fitted, x, edges)
        if np.average(np.log(ratios / previous_ratios) ** 2, weights=hazards) < CONVERGENCE_TOLERANCE**2:
            break
    events = np.histogram(working_outcome.time, edges, weights=working_outcome.event * working_outcome.weight)[0]
    exact_covariance = np.diag(1 / np.maximum(events, 1))
    uncertainty = BaselineUncertainty(edges, baseline.hazards, baseline.covariance - exact_covariance)
    return replace(fitted, support=TimeSupport.from_outcome(intervals.follow_up), baseline_uncertainty=uncertainty)


def build_working_rows(intervals: Intervals, edges: np.ndarray, hazards: np.ndarray) -> tuple[np.ndarray, Outcome]:
    """Return the source row indices and the counting-process rows, at the current `hazards` (rows, bins).

    With u a row's cumulative hazard inside its interval, log(1 - exp(-u)) has the gradient s = u / (exp(u) - 1) in the
    log hazard ratio, and the curvature d - s, where d = (u / 2 / sinh(u / 2))^2. So has the likelihood of d events and
    an exposure of d - s, if both are uniform over u. As u tends to 0 that is one event at the midpoint.
    """
    entry, lower, upper = intervals.entry, intervals.lower, intervals.upper
    observed_rows = np.flatnonzero((lower > entry) | intervals.is_exact)
    censored_rows = np.flatnonzero(intervals.has_event & ~intervals.is_exact)
    interval_hazards = compute_cell_overlap(edges, lower[censored_rows], upper[censored_rows]) * hazards[censored_rows]
    u = np.clip(interval_hazards.sum(1), 1e-6, 30)
    events = (u / 2 / np.sinh(u / 2)) ** 2
    exposure_weight = (events - u / np.expm1(u)) / u
    parts: list[tuple[Any, ...]] = [
        (observed_rows, entry[observed_rows], lower[observed_rows], intervals.is_exact[observed_rows], 1.0),
        (censored_rows, lower[censored_rows], upper[censored_rows], 0, exposure_weight),
    ]
    cumulative, offset = np.cumsum(interval_hazards, 1), (np.arange(len(censored_rows)) * GOLDEN_RATIO + 0.5) % 1
    for point in range(QUADRATURE_POINTS):
        target = (point + offset) / QUADRATURE_POINTS * cumulative[:, -1]
        bins = np.argmax(cumulative >= target[:, None], 1)
        index = np.arange(len(censored_rows)), bins
        low, high = np.maximum(edges[bins], lower[censored_rows]), np.minimum(edges[bins + 1], upper[censored_rows])
        event_time = high - (high - low) * (cumulative[index] - target) / interval_hazards[index]
        parts.append((censored_rows, np.nextafter(event_time, 0), event_time, 1, events / QUADRATURE_POINTS))
    rows, start, time, event, weight = map(
        np.concatenate, zip(*(np.broadcast_arrays(*part) for part in parts), strict=True)
    )
    return rows, Outcome(start, time, event.astype(int), weight)


def _predict_hazard_ratios(fitted: FittedHazardModel, x: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return ratios (rows, bins) to each bin's geometric mean. A bin of zero hazard gets the row's overall ratio."""
    cumulative = fitted.predict_curves(x, edges[0]).compute_cumulative_hazards(edges)[0]
    log_hazards = np.log(np.diff(cumulative).clip(0) + 1e-6 * cumulative[:, -1:] + 1e-300)
    return np.exp(log_hazards - log_hazards.mean(0))
