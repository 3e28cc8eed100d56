"""A cohort's explicit terms, blended with the network's fit: prediction, variance, description and storage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from survpfn.model.additive_cox.posterior import MAX_BASELINE_VARIANCE
from survpfn.model.additive_cox.terms.fit import compute_log_ratios
from survpfn.model.additive_cox.terms.likelihood import MAX_LOG_RATIO
from survpfn.model.additive_cox.terms.term import (
    ColumnFunction,
    FunctionKind,
    Term,
    TermEvaluator,
    compute_activity_mask,
)
from survpfn.model.additive_cox.time_transform import NelsonAalenTransform, build_integrator
from survpfn.model.recipe import INDICATOR_FORMS, ComponentForm, SelectedTerm, TermComponent
from survpfn.stats.curves import TINY, CumulativeHazard
from survpfn.stats.scale import CovariateScale, deserialize_scales, serialize_scales

ERROR_CORRELATION = 0.85  # between the two fits, which share their rows but not their misspecification

# Keys are in users' model files, and never change. Values are fields of TermPosterior.
STORED_NAMES = {
    "columns": "columns",
    "admitted": "is_selected",
    "estimates": "estimates",
    "margins": "margins",
    "coefficients": "coefficients",
    "network_share": "network_weight",
    "network_centre": "network_means",
    "block_times": "edge_times",
    "block_edges": "edge_hazards",
    "block_means": "block_means",
    "block_events": "block_events",
    "covariance": "covariance",
}

REPORTED_FORMS: dict[FunctionKind, ComponentForm] = {
    FunctionKind.LINEAR: "line",
    FunctionKind.RAW_LINEAR: "line",
    FunctionKind.LOG: "curve",
    FunctionKind.SMOOTH: "curve",
    FunctionKind.STEP_ABOVE: "above",
    FunctionKind.STEP_BELOW: "below",
    FunctionKind.HINGE_ABOVE: "bend",
    FunctionKind.HINGE_BELOW: "bend",
    FunctionKind.MISSING: "missing",
}


@dataclass(frozen=True)
class TermPosterior:
    """Methods take encoded covariates `x` (columns, rows)."""

    columns: np.ndarray  # the index in `x` of each column that the terms refer to
    scales: list[CovariateScale]  # per entry of `columns`
    terms: list[Term]  # their windows are block indices
    is_selected: np.ndarray  # (terms,); the others are rejected candidates, kept for the intervals
    estimates: np.ndarray  # (2, terms): each term's first coefficient before blending, and its standard error
    margins: np.ndarray  # (terms,): nats above the search's thresholds; NaN in a migrated model file
    coefficients: np.ndarray  # after blending
    network_weight: float
    network_means: np.ndarray  # (blocks,), subtracted from the network's log hazard
    edge_times: np.ndarray  # (blocks + 1,)
    baseline: NelsonAalenTransform  # the cumulative baseline hazard
    edge_hazards: np.ndarray  # (blocks + 1,), its values at `edge_times`
    covariance: np.ndarray  # (coefficients, coefficients)
    block_means: np.ndarray  # (coefficients, blocks)
    block_events: np.ndarray  # (blocks,)

    def build_cumulative_hazard(
        self, x: np.ndarray, predict_network_log_increments: Callable[[np.ndarray], np.ndarray]
    ) -> CumulativeHazard:
        """Return a function from times, (times,) or (rows, times), to blended cumulative hazards (rows, times).

        `predict_network_log_increments` maps times to the network's log cumulative hazard between consecutive ones:
        (times - 1, rows).
        """
        log_ratios = compute_log_ratios(self.coefficients, self._is_active, self._evaluate_terms(x)).astype(float)
        if self.network_weight:
            network_log_ratios = predict_network_log_increments(self.edge_times) - self.network_means[:, None]
            log_ratios += self.network_weight * network_log_ratios
        integrate_to = build_integrator(np.exp(log_ratios.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)).T, self.edge_hazards)
        return lambda times: integrate_to(self.baseline(times))

    def compute_log_hazard_variance(self, x: np.ndarray, start: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the terms' contribution to the variance of the log cumulative hazard: (rows, times).

        `start` is (rows or 1, 1), and `times` is (rows or 1, times).
        """
        variances = [
            self._propagate_covariance(gradient)
            + (1 - self.network_weight) ** 2 * np.minimum(baseline_variance, MAX_BASELINE_VARIANCE)
            for gradient, baseline_variance in self._iterate_gradients(x, start, times)
        ]
        return np.stack(variances, 1)

    def compute_log_ratio_variance(self, x: np.ndarray, reference: np.ndarray, start: float, end: float) -> np.ndarray:
        """Return the terms' contribution to the variance of the log ratio of `x` to `reference`: (rows,)."""
        gradient, reference_gradient = (
            next(self._iterate_gradients(table, np.array([[start]]), np.array([[end]])))[0] for table in (x, reference)
        )
        return self._propagate_covariance(gradient - reference_gradient)

    def blend_variances(self, network_variance: np.ndarray, term_variance: np.ndarray) -> np.ndarray:
        """Return the variance of the blend. `term_variance` includes the terms' weight; `network_variance` does not."""
        network_std, term_std = self.network_weight * np.sqrt(network_variance), np.sqrt(term_variance.clip(0))
        return network_std**2 + term_std**2 + 2 * ERROR_CORRELATION * network_std * term_std

    def describe_selected_terms(self) -> list[SelectedTerm]:
        """Return the selected terms, except time-constant linear ones, which the table of hazard ratios covers."""
        descriptions = []
        per_term = zip(self.terms, self.is_selected, self.estimates.T, self.margins.tolist(), strict=True)
        for term, is_selected, estimate, margin in per_term:
            is_windowed = term.stop - term.start < len(self.block_events)
            if not is_selected or (not is_windowed and [REPORTED_FORMS[f.kind] for f in term.functions] == ["line"]):
                continue
            parts = [self._describe_function(function) for function in term.functions]
            window = (float(self.edge_times[term.start]), float(self.edge_times[term.stop])) if is_windowed else None
            if all(part.form in INDICATOR_FORMS for part in parts):
                # The linear function of a binary column differs by 2 between its two values.
                log_ratio, standard_error = estimate * (2 if term.is_linear else 1)
                descriptions.append(SelectedTerm(parts, window, log_ratio, standard_error, margin))
            else:
                descriptions.append(SelectedTerm(parts, window))
        return descriptions

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return all fields, under their keys in model files."""
        functions = [(index, *function) for index, term in enumerate(self.terms) for function in term.functions]
        return {
            **{key: np.asarray(getattr(self, field)) for key, field in STORED_NAMES.items()},
            **serialize_scales(self.scales),
            "shapes": np.array(functions, float),
            "windows": np.array([term.window for term in self.terms]),
            "baseline": np.stack([self.baseline.knots, self.baseline.cumulative_hazard]),
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        """Invert `to_arrays`."""
        by_term: list[list[ColumnFunction]] = [[] for _ in arrays["windows"]]
        for term_index, column, kind, cut_point, half_width in arrays["shapes"].tolist():
            by_term[int(term_index)].append(ColumnFunction(int(column), FunctionKind(int(kind)), cut_point, half_width))
        windows = arrays["windows"].tolist()
        terms = [Term(tuple(functions), *window) for functions, window in zip(by_term, windows, strict=True)]
        fields: dict[str, Any] = {field: arrays[key][()] for key, field in STORED_NAMES.items()}
        return cls(
            scales=deserialize_scales(arrays), terms=terms, baseline=NelsonAalenTransform(*arrays["baseline"]), **fields
        )

    @cached_property
    def _is_active(self) -> np.ndarray:
        """(coefficients, blocks)."""
        return compute_activity_mask(self.terms, np.arange(len(self.edge_hazards)))

    def _describe_function(self, function: ColumnFunction) -> TermComponent:
        column, scale = int(self.columns[function.column]), self.scales[function.column]
        if function.kind == FunctionKind.LINEAR and scale.is_binary:
            return TermComponent(column, "above", float(np.mean(scale.quantiles[[0, -1]])))
        return TermComponent(column, REPORTED_FORMS[function.kind], function.cut_point)

    def _iterate_gradients(
        self, x: np.ndarray, start: np.ndarray, times: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, per time, the log cumulative hazard's gradient (rows, coefficients) and baseline variance (rows,)."""
        values, block_hazards, start_hazard = self._evaluate_terms(x), np.diff(self.edge_hazards), self.baseline(start)
        log_ratios = compute_log_ratios(self.coefficients, self._is_active, values).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        ratios = np.exp(log_ratios.T, dtype=float)
        for stop_hazard in self.baseline(np.maximum(times, start)).T:
            exposure = np.diff(np.clip(self.edge_hazards, start_hazard, stop_hazard[:, None]))
            fractions = ratios * exposure  # of each row's cumulative hazard, per block
            fractions /= np.maximum(fractions.sum(1, keepdims=True), TINY)
            gradient = values.T * (fractions @ self._is_active.T) - fractions @ self.block_means.T
            yield gradient, (fractions**2 * block_hazards / np.maximum(exposure * self.block_events, TINY)).sum(1)

    def _propagate_covariance(self, gradient: np.ndarray) -> np.ndarray:
        """Return the delta-method variance (rows,) for `gradient` (rows, coefficients)."""
        return ((gradient @ self.covariance) * gradient).sum(1)

    def _evaluate_terms(self, x: np.ndarray) -> np.ndarray:
        return TermEvaluator(x[self.columns], self.scales)(self.terms)
