"""Recalibration of a fitted hazard to a small sample of a new population.

    new hazard(t | x) = hazard(t | x) * exp(shift + shift of t's period + (slope - 1) * score(x))

The score is the log of a row's mean cumulative hazard, centered on the sample. The likelihood is Poisson, with the
original model's expected events as exposure. Normal priors shrink the adjustment from a small sample.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize
from scipy.special import exprel
from sklearn.utils import gen_batches
from torch import Tensor

from survpfn.common.errors import InputError
from survpfn.data.outcome import Outcome
from survpfn.model.effective_size import scale_to_effective_size
from survpfn.model.fitted import FittedHazardModel
from survpfn.model.recipe import Posterior, SelectedTerm
from survpfn.stats.curves import TINY, CumulativeHazard, HazardCurves
from survpfn.stats.follow_up import get_case_weights

PERIOD_COUNT = 4  # with equal event counts in the original cohort
# Prior standard deviations: hospitals differ in level severalfold, in slope by up to half, and less in shape.
SHIFT_SD, SLOPE_SD, PERIOD_SD = 1.0, 0.4, 0.25
SHIFT, SLOPE, PERIOD_SHIFTS = 0, 1, slice(2, None)  # coefficient indices
ROWS_PER_BATCH = 256  # times differ by row, so the cost of a batch is quadratic
TENSOR_PREFIX = "recalibration/"


@dataclass(frozen=True)
class RecalibratedPosterior:
    """A `Posterior` that adjusts `original`."""

    original: Posterior
    network: Any
    score_mean: float
    coefficients: np.ndarray
    covariance: np.ndarray  # of the coefficients, by the Laplace approximation

    @classmethod
    def fit(cls, network: Any, posterior: Posterior, x: np.ndarray, outcome: Outcome) -> Self:
        """`outcome` has one cause and frequency weights. An earlier recalibration of `posterior` is replaced."""
        original = posterior.original if isinstance(posterior, cls) else posterior
        batches = []
        for rows in gen_batches(len(outcome), ROWS_PER_BATCH):
            hazard = original.predict_cumulative_hazard(network, x[:, rows])
            entry, time, has_event = outcome.entry[rows, None], outcome.time[rows, None], outcome.event[rows, None] > 0
            ends = np.hstack([np.where(has_event, np.nextafter(time, 0), time), time])
            batch_hazards = _split_hazard_by_period(original, hazard, entry, ends).transpose(1, 0, 2)
            batches.append((_compute_score(original, hazard), batch_hazards))
        score, period_hazards = (np.concatenate(parts) for parts in zip(*batches, strict=True))
        weight, period = (
            get_case_weights(outcome)[:, None],
            np.searchsorted(_get_period_edges(original), outcome.time) - 1,
        )
        events = weight * outcome.event[:, None] * (period[:, None] == np.arange(PERIOD_COUNT))
        exposure, jump = weight * period_hazards[..., 0], np.diff(period_hazards).clip(0)
        score_mean = float(np.average(score, weights=exposure.sum(1) + events.sum(1) + TINY))
        design_matrix = _build_design_matrix(score - score_mean).reshape(exposure.size, -1)
        mode, covariance = _fit_laplace_approximation(design_matrix, events.ravel(), exposure.ravel(), jump.ravel())
        return cls(original, network, score_mean, mode, covariance)

    @property
    def slope(self) -> float:
        return 1 + float(self.coefficients[SLOPE])

    @property
    def typical_times(self) -> np.ndarray:
        return self.original.typical_times

    @property
    def knots(self) -> np.ndarray:
        return np.union1d(self.original.knots, _get_period_edges(self.original)[1:-1])

    def predict_cumulative_hazard(self, network: Any, x: np.ndarray) -> CumulativeHazard:
        hazard = self.original.predict_cumulative_hazard(network, x)
        factor = np.exp(
            _build_design_matrix(_compute_score(self.original, hazard) - self.score_mean) @ self.coefficients
        )
        return lambda times: np.einsum(
            "rp,prt->rt", factor, _split_hazard_by_period(self.original, hazard, np.zeros((1, 1)), times)
        )

    def compute_log_hazard_variance(self, x: np.ndarray, start: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the original variance times max(slope, 1)^2, plus the adjustment's by the delta method."""
        hazard = self.original.predict_cumulative_hazard(self.network, x)
        design_matrix = _build_design_matrix(_compute_score(self.original, hazard) - self.score_mean)
        factor = np.exp(design_matrix @ self.coefficients)
        period_hazards = _split_hazard_by_period(self.original, hazard, start, times) * factor.T[..., None]
        gradient = np.einsum("prt,rpc->rtc", period_hazards / np.maximum(period_hazards.sum(0), TINY), design_matrix)
        original_variance = max(self.slope, 1) ** 2 * self.original.compute_log_hazard_variance(x, start, times)
        return original_variance + ((gradient @ self.covariance) * gradient).sum(2)

    def compute_log_ratio_variance(self, x: np.ndarray, reference: np.ndarray, start: float, end: float) -> np.ndarray:
        score, reference_score = (
            _compute_score(self.original, self.original.predict_cumulative_hazard(self.network, rows))
            for rows in (x, reference)
        )
        variance_from_slope = self.covariance[SLOPE, SLOPE] * (score - reference_score) ** 2
        return self.slope**2 * self.original.compute_log_ratio_variance(x, reference, start, end) + variance_from_slope

    def get_selected_terms(self) -> list[SelectedTerm]:
        def rescale_term(term: SelectedTerm) -> SelectedTerm:
            error = np.hypot(self.slope * term.standard_error, self.covariance[SLOPE, SLOPE] ** 0.5 * term.log_ratio)
            return replace(term, log_ratio=self.slope * term.log_ratio, standard_error=error)

        return list(map(rescale_term, self.original.get_selected_terms()))

    def get_effect_sizes(self) -> np.ndarray:
        return self.slope**2 * self.original.get_effect_sizes()

    def to_tensors(self) -> dict[str, Tensor]:
        arrays = {"centre": np.array(self.score_mean), "coefficients": self.coefficients, "covariance": self.covariance}
        return self.original.to_tensors() | {
            TENSOR_PREFIX + name: torch.tensor(values) for name, values in arrays.items()
        }


@torch.inference_mode()
def recalibrate_hazards(fitted: FittedHazardModel, table: pd.DataFrame, outcome: Outcome) -> FittedHazardModel:
    """Return `fitted` with each cause recalibrated separately, on the follow-up within its supported times."""
    if unknown_causes := set(outcome.causes) - set(fitted.causes):
        raise InputError(f"y has events of cause {min(unknown_causes)}, but the model's causes are {fitted.causes}.")
    start, end = fitted.support.get_supported_range(None)
    rows = np.flatnonzero(((outcome.time > start) | (start == 0)) & (outcome.entry < end))
    sample = outcome[rows]
    sample = Outcome(
        np.maximum(sample.entry, start),
        np.minimum(sample.time, end),
        sample.event * (sample.time <= end),
        sample.weight,
    )
    if not sample.event.any():
        raise InputError(
            f"y has no event between {start:g} and {end:g}, where the model predicts. Is it in the model's time unit?"
        )
    x = fitted.schema.encode(table.iloc[rows])
    posteriors: list[Posterior] = [
        RecalibratedPosterior.fit(fitted.network, posterior, x, scale_to_effective_size(sample.select_cause(cause)))
        for cause, posterior in zip(fitted.causes, fitted.posteriors, strict=True)
    ]
    return replace(fitted, posteriors=posteriors, ratio_corrections={})  # they belong to the original cohort


def restore_recalibration(network: Any, original: Posterior, tensors: Mapping[str, Tensor]) -> Posterior:
    """Return `original` with the recalibration that `tensors` holds, if there is one."""
    if TENSOR_PREFIX + "centre" not in tensors:
        return original
    score_mean, coefficients, covariance = (
        tensors[TENSOR_PREFIX + name].numpy() for name in ("centre", "coefficients", "covariance")
    )
    return RecalibratedPosterior(original, network, float(score_mean), coefficients, covariance)


def _get_period_edges(original: Posterior) -> np.ndarray:
    inner_edges = np.quantile(original.typical_times, np.arange(1, PERIOD_COUNT) / PERIOD_COUNT, method="nearest")
    return np.concatenate([[-np.inf], inner_edges, [np.inf]])


def _split_hazard_by_period(
    original: Posterior, hazard: CumulativeHazard, start: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Return the cumulative hazard from `start` to `times` within each period: (periods, rows, times)."""
    ends = np.hstack([np.minimum(np.atleast_2d(times), edge) for edge in _get_period_edges(original)[1:]])
    cumulative = np.stack(
        np.split(HazardCurves([hazard], original.knots, start).compute_cumulative_hazards(ends)[0], PERIOD_COUNT, 1)
    )
    return np.diff(cumulative, axis=0, prepend=0)


def _compute_score(original: Posterior, hazard: CumulativeHazard) -> np.ndarray:
    return np.log(np.maximum(hazard(np.append(original.typical_times, original.knots[-1])).mean(1), TINY))


def _build_design_matrix(score: np.ndarray) -> np.ndarray:
    """Return the regressors (rows, periods, coefficients) for the centered `score` (rows,)."""
    matrix = np.zeros((len(score), PERIOD_COUNT, 2 + PERIOD_COUNT))
    matrix[..., SHIFT], matrix[..., SLOPE], matrix[..., PERIOD_SHIFTS] = 1, score[:, None], np.eye(PERIOD_COUNT)
    return matrix


def _fit_laplace_approximation(
    design_matrix: np.ndarray, events: np.ndarray, exposure: np.ndarray, jump: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mode and the inverse Hessian there.

    An event at a tied time, where the hazard jumps by u, has the probability 1 - exp(-u) = u exprel(-u). With u = 0
    this is the continuous-time likelihood.
    """
    precision = np.array([SHIFT_SD, SLOPE_SD, *[PERIOD_SD] * PERIOD_COUNT]) ** -2

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        factor = np.exp(log_factor := design_matrix @ coefficients)
        loss = exposure @ factor - events @ (log_factor + np.log(exprel(-jump * factor)))
        row_gradients = exposure * factor - events / exprel(jump * factor)
        return loss + precision @ coefficients**2 / 2, row_gradients @ design_matrix + precision * coefficients

    def compute_hessian(coefficients: np.ndarray) -> np.ndarray:
        factor = np.exp(design_matrix @ coefficients)
        tie_curvature = events / exprel(jump * factor) * (1 / exprel(-jump * factor) - 1)
        return design_matrix.T * (exposure * factor + tie_curvature) @ design_matrix + np.diag(precision)

    initial = np.zeros(len(precision))
    mode = minimize(compute_loss_and_gradient, initial, jac=True, hess=compute_hessian, method="trust-exact").x
    return mode, np.linalg.inv(compute_hessian(mode))
