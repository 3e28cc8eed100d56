"""The correction that removes shrinkage from the reported hazard ratios. Predictions do not use it.

A Cox model is fitted with the shrunk model's log hazard as its offset, and a nearly flat prior on every column's main
effect. So where Cox's model is true the corrected ratio is Cox's, and elsewhere it keeps the fitted curves,
interactions and time dependence. The maximum-likelihood estimate's own bias, of order parameters / events, is removed
with the adjustment of Kosmidis and Lunardon (2024), "Empirical bias-reducing adjustments to estimating functions".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.model.additive_cox.terms.derivatives import DAMPING, CoefficientDerivatives, RowDerivatives
from survpfn.model.additive_cox.terms.likelihood import BaselineProfile, ProfileLikelihood
from survpfn.model.contrasts import ColumnContrast, iterate_contrasts
from survpfn.model.main_effects import MainEffectDesign
from survpfn.model.recipe import Posterior
from survpfn.model.threads import ROWS_PER_TILE, map_in_parallel, run_in_parallel, split_into_tiles, split_range
from survpfn.stats.curves import TINY

MIN_EVENTS_PER_PARAMETER = 5  # with fewer, a first-order bias adjustment and a Wald interval are unreliable
MAX_PARAMETERS = 512  # the cost per row is quadratic in their count
PRIOR_PRECISION = 0.1  # a tenth of one event's information; keeps separated and collinear effects finite
# The data identify a contrast if its variance, and the fraction of it from regularisation, are below these.
MAX_VARIANCE, MAX_PRIOR_FRACTION = 4, 0.05
MAX_TILE_CELLS = 2**21  # bounds the memory of predicting the offset
# The offset is constant between these quantiles of the event times, or within each block if a term has a time window.
SEGMENT_QUANTILES = (0, 0.15, 0.4, 0.65, 0.85)
# Predicting every row would take a fifth of a large fit's time. So the offset is omitted if no term was selected and,
# on a subsample, the main effects leave less than this variance of it unexplained.
MAX_OFFSET_VARIANCE, SUBSAMPLE_ROWS = 0.002, 2048
MAX_NEWTON_STEPS, MAX_STEP_HALVINGS = 20, 12
# The last Newton step gains fewer nats than the first value, or changes no row's log hazard by the second.
CONVERGENCE_TOLERANCE, MAX_LAST_STEP = 0.02, 0.25


@dataclass(frozen=True)
class RatioCorrection:
    """Arrays have one entry per contrast of `iterate_contrasts`. The field names are keys in model files."""

    main_effects: np.ndarray  # the log hazard ratio from the main effects alone; NaN if it is not identified
    shifts: np.ndarray  # the correction to the shrunk log hazard ratio; NaN if not identified, or without an offset
    variances: np.ndarray  # of either
    is_shrunk: np.ndarray  # whether shrinkage bias may remain

    @classmethod
    def fit(cls, network: Any, posterior: Posterior, x: np.ndarray, schema: Schema, outcome: Outcome) -> Self | None:
        """Return the correction, or None if there are too few events per parameter.

        `x` is (encoded columns, rows), and `outcome` has one cause and frequency weights.
        """
        has_event = outcome.event > 0
        event_count = has_event.sum() if outcome.weight is None else np.minimum(outcome.weight[has_event], 1).sum()
        max_parameters = min(MAX_PARAMETERS, int(event_count / MIN_EVENTS_PER_PARAMETER))
        if not schema.names or not (design := MainEffectDesign.fit(x, schema, outcome, max_parameters)):
            return None
        if not (contrasts := list(iterate_contrasts(schema))):
            return None
        model = _OffsetCoxModel(network, posterior, x, outcome, design)
        coefficients, offset_slopes, *covariances = model.fit_coefficients()
        differences = _build_contrast_matrix(design, contrasts, len(x))
        variances, prior_variances, robust_variances = (
            np.vecdot(differences, matrix @ differences, axis=0) for matrix in covariances
        )
        is_identified = (variances < MAX_VARIANCE) & (prior_variances < MAX_PRIOR_FRACTION * variances)
        return cls(
            np.where(is_identified, (coefficients + offset_slopes) @ differences, np.nan),
            np.where(is_identified & model.has_offset, coefficients @ differences, np.nan),
            np.maximum(variances, robust_variances),
            ~is_identified | bool(design.omitted_columns),  # adjusting for shrunk levels leaves bias in other columns
        )

    def correct_estimates(
        self, indices: list[int], log_ratios: np.ndarray, variances: np.ndarray, has_term: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the corrected `log_ratios` over all events, and `variances`, of the contrasts at `indices`.

        The network bends a linear effect slightly, which biases a contrast at the column's centre. So the main effect
        is reported, unless the column `has_term` or the corrected prediction is over one standard error from it.
        """
        main_effects, shifted = self.main_effects[indices], log_ratios + self.shifts[indices]
        is_nonlinear = (has_term & ~np.isnan(shifted)) | ((shifted - main_effects) ** 2 > self.variances[indices])
        is_identified = ~np.isnan(main_effects)
        return (
            np.select([is_nonlinear, is_identified], [shifted, main_effects], log_ratios),
            # The posterior variance is the larger one where nonlinear effects or time dependence may matter.
            np.where(is_identified, np.maximum(variances, self.variances[indices]), variances),
        )


class _OffsetCoxModel:
    """The likelihood of the main effects' coefficients, given the shrunk log hazard. Rows are in `likelihood.order`."""

    def __init__(
        self, network: Any, posterior: Posterior, x: np.ndarray, outcome: Outcome, design: MainEffectDesign
    ) -> None:
        self.likelihood = likelihood = ProfileLikelihood(outcome)
        block_edges, row_count = likelihood.block_edges, len(outcome)
        self.edges, terms = block_edges, posterior.get_selected_terms()
        if not any(term.window for term in terms):
            cumulative_events = np.append(0, np.cumsum(likelihood.event_counts))[block_edges]
            quantile_indices = np.searchsorted(cumulative_events / cumulative_events[-1] + 1e-9, SEGMENT_QUANTILES)
            self.edges = np.union1d(block_edges[quantile_indices], likelihood.full_window)
        # The last block's few events can span most of the cumulative hazard, so the last offset omits that block.
        stops = np.append(self.edges[1:-1], max(block_edges[-2], self.edges[-2] + 1))
        times = np.append(0, np.nextafter(likelihood.event_times[stops - 1], np.inf))

        def predict_offsets(rows: slice) -> np.ndarray:
            hazard = posterior.predict_cumulative_hazard(network, x.take(likelihood.order[rows], 1))
            return np.log(np.diff(hazard(times)).clip(TINY)).T.astype(np.float32)

        def fill_regressors(rows: slice) -> None:
            self.values[:, rows] = design.evaluate_regressors(x.take(likelihood.order[rows], 1))

        self.values = np.empty((design.parameter_count, row_count), np.float32)
        run_in_parallel(fill_regressors, split_into_tiles(row_count))
        self.initial_coefficients, self.has_offset = np.zeros(design.parameter_count), True
        if row_count >= 2 * SUBSAMPLE_ROWS and not design.omitted_columns and not terms:
            subsample = slice(None, None, row_count // SUBSAMPLE_ROWS)
            slopes, residual_variance = _regress_offsets(predict_offsets(subsample), self.values[:, subsample])
            if residual_variance < MAX_OFFSET_VARIANCE:
                self.initial_coefficients, self.has_offset = slopes, False
        if self.has_offset:
            tiles = split_range(row_count, min(ROWS_PER_TILE, MAX_TILE_CELLS // len(x)))
            self.offsets = np.hstack(list(map_in_parallel(predict_offsets, tiles)))
            self.offsets -= self.offsets.mean(1, keepdims=True)
        else:
            self.edges, self.offsets = likelihood.full_window, np.zeros((1, row_count), np.float32)

    def fit_coefficients(self) -> tuple[np.ndarray, ...]:
        """Return the coefficients, the offset's regression on the regressors, and three covariance matrices.

        They are the coefficients' covariance, its part from regularisation, and with case weights the sandwich.
        """
        likelihood, coefficients = self.likelihood, self.initial_coefficients
        is_active = np.ones((len(coefficients), len(likelihood.block_edges) - 1), bool)
        objective, profile = self._evaluate_objective(coefficients)
        for _ in range(MAX_NEWTON_STEPS):
            row_derivatives = likelihood.compute_row_derivatives(profile, likelihood.block_edges)
            derivatives = CoefficientDerivatives.from_rows(
                lambda rows: self.values[:, rows], is_active, row_derivatives
            )
            covariance = np.linalg.inv(derivatives.information + PRIOR_PRECISION * np.eye(len(coefficients)))
            gradient = derivatives.score - PRIOR_PRECISION * coefficients
            step = covariance @ gradient
            if gradient @ step / 2 < CONVERGENCE_TOLERANCE or np.ptp(self._predict_rows(step)) < 2 * MAX_LAST_STEP:
                coefficients = coefficients + step
                break
            for halvings in range(MAX_STEP_HALVINGS):
                trial_objective, profile = self._evaluate_objective(trial := coefficients + step / 2**halvings)
                if trial_objective > objective:
                    break
            objective, coefficients = trial_objective, trial
        else:
            covariance = np.full_like(covariance, np.nan)  # without convergence, no contrast counts as identified
        adjustment, offset_information, score_covariance = self._summarize_rows(
            row_derivatives, derivatives.block_means, covariance
        )
        moments = derivatives.information.diagonal() + derivatives.block_means**2 @ derivatives.block_events
        return (
            coefficients + covariance @ adjustment,
            covariance @ offset_information,
            covariance,
            covariance * (PRIOR_PRECISION + DAMPING * moments) @ covariance,
            covariance @ score_covariance @ covariance,
        )

    def _predict_rows(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients.astype(np.float32) @ self.values

    def _evaluate_objective(self, coefficients: np.ndarray) -> tuple[float, BaselineProfile]:
        shifts = self._predict_rows(coefficients)
        profile = self.likelihood.profile_baseline(
            lambda segment, rows: self.offsets[segment, rows] + shifts[rows], self.edges
        )
        return profile.log_likelihoods.sum() - PRIOR_PRECISION * coefficients @ coefficients / 2, profile

    def _summarize_rows(
        self, row_derivatives: RowDerivatives, block_means: np.ndarray, covariance: np.ndarray
    ) -> Sequence[np.ndarray]:
        """Return the score's bias adjustment, its cross-information with the offset, and its robust covariance.

        The adjustment is sum(h (r + 1/2) mu z) over rows, with expected events mu, martingale residual r, regressors z
        centred on their risk sets, and leverage h = z' covariance z. With r = 0 it is Firth's.
        """
        likelihood, means, covariance = self.likelihood, block_means.astype(np.float32), covariance.astype(np.float32)
        block_segment = np.searchsorted(self.edges, likelihood.block_edges[:-1], "right") - 1

        def compute_tile_sums(rows: slice) -> tuple[np.ndarray, ...]:
            information, observed = row_derivatives.get_tile_information(rows), row_derivatives.observed[rows]
            expected, values = information.sum(0), self.values[:, rows]
            centered = values - means[:, : len(information)] @ information / expected.clip(1e-30)
            residuals = (observed - expected) / likelihood.weight[rows].astype(np.float32).clip(1e-30)
            leverages = np.einsum("pr,pr->r", centered, covariance @ centered)
            adjustment = centered @ (leverages * (residuals + 0.5) * expected)
            weighted = information * self.offsets[block_segment[: len(information)], rows]
            offset_information = values @ weighted.sum(0) - means[:, : len(information)] @ weighted.sum(1)
            if not likelihood.is_weighted:
                return adjustment, offset_information, np.zeros_like(covariance)
            scores = observed * (values - means[:, row_derivatives.exit_block[rows]]) - expected * centered
            return adjustment, offset_information, scores @ scores.T

        return row_derivatives.sum_over_tiles(compute_tile_sums)


def _regress_offsets(offsets: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, float]:
    """Regress `offsets` (segments, rows) on `values` (parameters, rows), with one intercept per segment.

    Return the common slopes and the residual variance.
    """
    offsets, values = (array - array.mean(1, float, keepdims=True) for array in (offsets, values))
    slopes = np.linalg.solve(values @ values.T + PRIOR_PRECISION * np.eye(len(values)), values @ offsets.mean(0))
    return slopes, float(np.mean((offsets - slopes @ values) ** 2))


def _build_contrast_matrix(design: MainEffectDesign, contrasts: list[ColumnContrast], column_count: int) -> np.ndarray:
    """Return the difference in the regressors that each contrast makes: (parameters, contrasts)."""
    paired_rows = np.zeros((2, column_count, len(contrasts)), np.float32)
    for row, contrast in enumerate(contrasts):
        paired_rows[:, contrast.encoded_indices, row] = contrast.values.T
    return np.subtract(*map(design.evaluate_regressors, paired_rows), dtype=float)
