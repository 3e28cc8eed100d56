"""The table of hazard ratios and selected terms.

Each ratio compares two typical patients who differ in one column. Its log is the mean of their log hazard ratio over
the cohort's events up to a horizon. Under non-proportional hazards, a Cox model estimates nearly the same mean.
The shrunk predictions give a first estimate, which `survpfn.model.debiasing` corrects.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri
from sklearn.utils import gen_batches

from survpfn.common.errors import InputError
from survpfn.data.schema import Schema
from survpfn.model.contrasts import ColumnContrast, encode_levels, iterate_contrasts
from survpfn.model.debiasing import MAX_PARAMETERS, MIN_EVENTS_PER_PARAMETER
from survpfn.model.fitted import FittedHazardModel
from survpfn.model.interpretation.explain import get_typical_value
from survpfn.model.interpretation.selective_inference import compute_selective_bounds
from survpfn.model.interpretation.term_descriptions import TermDescriber, format_value
from survpfn.model.recipe import Posterior, SelectedTerm
from survpfn.model.support import validate_times
from survpfn.stats.curves import TINY

COLUMNS = ["cause", "kind", "column", "level", "reference", "hazard_ratio", "lower", "upper", "description"]
COLUMNS += ["shrunk", "rows", "events"]
HORIZON_NOTE = "Each hazard ratio is an average over the cohort's events up to time {horizon:g}."
NOTE = "These are associations, given the other columns. They do not say what changing a value would do."
SHRINKAGE_NOTE = (
    "A ratio that is marked as shrunk may be biased, and its interval too narrow. The correction needs "
    f"{MIN_EVENTS_PER_PARAMETER} events per parameter, at most {MAX_PARAMETERS} parameters, and events at both values "
    "of a column that the others do not determine. A recalibrated model has none, nor has one saved by release 0.4 or "
    "earlier until it is fitted again."
)
# Each ratio costs two predictions that read every column, so this bounds reported columns * encoded columns.
MAX_COLUMN_PRODUCT = 2**20
MIN_REPORTED_COLUMNS = 20


@torch.inference_mode()
def build_effects_table(
    fitted: FittedHazardModel, level: float, horizon: float | None, to_cohort_times: Callable[[np.ndarray], np.ndarray]
) -> pd.DataFrame:
    """Return the result of `SurvPFN.effects`. `to_cohort_times` maps the times of `fitted` to the cohort's scale."""
    if not 0 < level < 1:
        raise InputError(f"level is {level}; it must be between 0 and 1, such as 0.95.")
    horizon, end = _resolve_horizon(fitted, horizon, to_cohort_times)
    schema, describer = fitted.schema, TermDescriber(fitted.schema, to_cohort_times)
    max_columns = max(MIN_REPORTED_COLUMNS, MAX_COLUMN_PRODUCT // len(schema.variable_indices))
    names = set(fitted.select_strongest_columns(max_columns))
    contrasts = {index: item for index, item in enumerate(iterate_contrasts(schema)) if item.column.name in names}
    typical_row = _encode_typical_row(schema)
    rows = []
    for cause, posterior in zip(fitted.causes, fitted.posteriors, strict=True):
        estimate_ratios = partial(_estimate_log_ratios, fitted, posterior, typical_row, list(contrasts.values()))
        log_ratios, variances = estimate_ratios(end)
        terms, is_shrunk = posterior.get_selected_terms(), np.ones(len(contrasts), bool)
        if correction := fitted.ratio_corrections.get(cause):
            term_columns = {name for term in terms for name in describer.get_column_names(term)}
            has_term = np.array([contrast.column.name in term_columns for contrast in contrasts.values()], bool)
            overall, _ = estimate_ratios(np.inf)
            corrected, variances = correction.correct_estimates(list(contrasts), overall, variances, has_term)
            log_ratios, is_shrunk = corrected + (log_ratios - overall), correction.is_shrunk[list(contrasts)]
        for contrast, *estimate in zip(contrasts.values(), log_ratios, variances**0.5, is_shrunk.tolist(), strict=True):
            rows.append((cause, *_build_ratio_row(level, contrast, *estimate)))
        for term, counts in zip(terms, fitted.term_counts.get(cause, np.full((len(terms), 2), np.nan)), strict=True):
            rows.append((cause, *_build_term_row(describer, term, counts, level)))
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"shrunk": bool, "rows": float, "events": float})
    notes = [HORIZON_NOTE.format(horizon=horizon), NOTE]
    if (table["shrunk"] & (table["kind"] == "ratio")).any():
        notes.append(SHRINKAGE_NOTE)
    table.attrs = {"note": " ".join(notes), "level": level, "horizon": horizon}
    return table


def _build_ratio_row(
    level: float, contrast: ColumnContrast, log_ratio: float, standard_error: float, is_shrunk: bool
) -> tuple[Any, ...]:
    """Return the values of `COLUMNS` after "cause"."""
    column = contrast.column
    high, low = (
        value if isinstance(value, str) else format_value(column, value)
        for value in (contrast.level, contrast.reference)
    )
    description = f"{column.name} = {high}, against {low}, is associated with {np.exp(log_ratio):.3g} times the hazard."
    description += " This ratio is shrunk." * is_shrunk
    estimates = np.exp([log_ratio, *_compute_wald_bounds(log_ratio, standard_error, level)]).tolist()
    return "ratio", column.name, high, low, *estimates, description, is_shrunk, np.nan, np.nan


def _build_term_row(describer: TermDescriber, term: SelectedTerm, counts: np.ndarray, level: float) -> tuple[Any, ...]:
    """Return the values of `COLUMNS` after "cause". `counts` holds the term's rows and events, or NaN."""
    description = describer.describe_term(term)
    if not np.isnan(counts).any():
        description += " It applies to {:,.0f} rows with {:,.0f} events.".format(*counts)
    bounds = _compute_wald_bounds(term.log_ratio, term.standard_error, level)
    if np.isfinite(z := term.log_ratio / term.standard_error):
        if np.isnan(term.selection_margin):
            description += " Its interval does not allow for its selection."
        else:  # the log Bayes factor is about z^2 / 2, so the margin gives the least z that would have been selected
            threshold = np.sqrt(max(z**2 - 2 * term.selection_margin, 0))
            lower, upper = term.standard_error * np.array(compute_selective_bounds(z, threshold, level))
            # Just above the threshold, which is approximate, the conditional interval would exclude the estimate.
            bounds = np.array([min(bounds[0], lower), max(bounds[1], upper)])
    labels = describer.classify_term(term), " and ".join(describer.get_column_names(term)), "", ""
    return *labels, *np.exp([term.log_ratio, *bounds]).tolist(), description, True, *counts


def _compute_wald_bounds(log_ratio: float, standard_error: float, level: float) -> np.ndarray:
    return log_ratio + ndtri((1 + level) / 2) * standard_error * np.array([-1, 1])


def _resolve_horizon(
    fitted: FittedHazardModel, horizon: float | None, to_cohort_times: Callable[[np.ndarray], np.ndarray]
) -> tuple[float, float]:
    """Return `horizon` on the cohort's time scale and on that of `fitted`. The default is the end of follow-up."""
    knots = np.union1d(fitted.knots, fitted.support.spans)
    knots = knots[knots <= fitted.support.spans[-1, 1]]
    cohort_times = to_cohort_times(knots)
    if horizon is None:
        return float(cohort_times[-1]), float(knots[-1])
    values = validate_times(horizon, "horizon")
    first_time = to_cohort_times(np.array(max(posterior.typical_times[0] for posterior in fitted.posteriors)))
    if values.size != 1 or not first_time <= values.item() <= cohort_times[-1]:
        raise InputError(
            f"horizon is {horizon}; it must be one time between the first events, at {first_time:g}, and the end of "
            f"follow-up, at {cohort_times[-1]:g}."
        )
    return values.item(), float(np.interp(values.item(), cohort_times, knots))


def _estimate_log_ratios(
    fitted: FittedHazardModel,
    posterior: Posterior,
    typical_row: np.ndarray,
    contrasts: list[ColumnContrast],
    end: float,
) -> np.ndarray:
    """Return the shrunk log ratios, averaged over the events up to `end`, and their variances: (2, contrasts)."""
    estimates = np.empty((2, len(contrasts)))
    if not contrasts:
        return estimates
    edges = np.concatenate([[0], posterior.typical_times, fitted.support.spans[-1, 1:]])
    # A posterior that stores no event counts has equally many events between its typical times.
    event_counts = np.ravel(posterior.to_tensors().get("uncertainty/bucket_events", np.ones(len(edges) - 1)))
    # Tied events give several equal edges, whose intervals are merged.
    stops, interval_index = np.unique(edges[1:], return_inverse=True)
    edges = np.append(0, np.nextafter(stops, np.inf))
    clipped_edges = np.minimum(edges, np.nextafter(end, np.inf))
    typical_hazard = posterior.predict_cumulative_hazard(fitted.network, typical_row[:, None])
    included_fractions = np.diff(typical_hazard(clipped_edges))[0] / np.maximum(np.diff(typical_hazard(edges))[0], TINY)
    weights = np.bincount(interval_index, event_counts) * included_fractions
    window = 0, min(clipped_edges[-1], np.nextafter(posterior.typical_times[-1], np.inf))
    batch_size = max(1, fitted.recipe.cells_per_chunk // len(typical_row))
    for batch_slice in gen_batches(len(contrasts), batch_size):
        batch = contrasts[batch_slice]
        paired_rows = np.tile(typical_row[:, None], (2, 1, len(batch)))
        for row, contrast in enumerate(batch):
            paired_rows[:, contrast.encoded_indices, row] = contrast.values.T
        log_hazards = [
            np.log(np.diff(posterior.predict_cumulative_hazard(fitted.network, x)(clipped_edges)).clip(TINY))
            for x in paired_rows
        ]
        variances = posterior.compute_log_ratio_variance(paired_rows[0], paired_rows[1], *window)
        log_ratios = (log_hazards[0] - log_hazards[1]) @ weights / weights.sum()
        estimates[:, batch_slice] = log_ratios, variances
    return estimates


def _encode_typical_row(schema: Schema) -> np.ndarray:
    numeric_values = np.where(schema.is_integer, schema.centre.round() - schema.centre, 0) / schema.scale
    factors = list(enumerate(schema.describe_columns()))[len(numeric_values) :]
    factor_values = [encode_levels(schema, index, [get_typical_value(column)])[:, 0] for index, column in factors]
    row = np.concatenate([numeric_values, *factor_values]).astype(np.float32)
    return np.pad(row, (0, len(schema.variable_indices) - len(row)))
