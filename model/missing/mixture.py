"""The curve of an incomplete row: the mean of the curves of its imputations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp, softmax

from survpfn.model.missing.imputer import IMPUTATION_COUNT
from survpfn.stats.curves import TINY, CumulativeHazard, HazardCurves


@dataclass(frozen=True)
class ImputationMixture:
    """Mean curves over imputations. An imputation's weight in the hazard is proportional to its survival."""

    curves: HazardCurves  # of rows * IMPUTATION_COUNT; the imputations have equal weights at their start

    def compute_hazards(self, times: np.ndarray) -> np.ndarray:
        """Return the cumulative hazards (causes, rows, times) at the sorted `times` (times,)."""
        if len(self.curves.by_cause) == 1:
            return _compute_total_hazard(_group_by_row(self.curves.compute_cumulative_hazards(times)))[None]
        knots, knot_hazards = self._knot_hazards
        knot_indices = np.searchsorted(knots, times, "right") - 1
        hazards, is_after_knot = knot_hazards[..., knot_indices], times > knots[knot_indices]
        if is_after_knot.any():
            ends = np.column_stack([knots[knot_indices[is_after_knot]], times[is_after_knot]]).ravel()
            hazards[..., is_after_knot] += _compute_increments(
                _group_by_row(self.curves.compute_cumulative_hazards(ends))
            )[..., ::2]
        return hazards

    def compute_row_hazards(self, times: np.ndarray) -> np.ndarray:
        """Return the cumulative hazards along sorted `times` (rows, times), from equal weights at the first."""
        hazards = np.stack([hazard(times.repeat(IMPUTATION_COUNT, 0)) for hazard in self.curves.by_cause])
        return _mix_hazards(hazards - hazards[..., :1])

    @cached_property
    def _knot_hazards(self) -> tuple[np.ndarray, np.ndarray]:
        """The knots and the hazards there. Accumulating from time 0 is too slow to repeat for each requested time."""
        knots = np.union1d(0, self.curves.knots)
        return knots, _mix_hazards(self.curves.compute_cumulative_hazards(knots))


def _group_by_row(hazards: np.ndarray) -> np.ndarray:
    """Reshape (causes, rows * imputations, times) to (causes, rows, imputations, times)."""
    return hazards.reshape(len(hazards), -1, IMPUTATION_COUNT, hazards.shape[-1])


def _compute_total_hazard(hazards: np.ndarray) -> np.ndarray:
    """Return -log of the mean survival over imputations: (rows, times)."""
    all_cause = hazards.sum(0)
    minimum = all_cause.min(1)
    return minimum - np.log(np.exp(minimum[:, None] - all_cause).mean(1))


def _compute_increments(hazards: np.ndarray) -> np.ndarray:
    """Return the increments of the total hazard, apportioned to the causes: (causes, rows, times - 1)."""
    increments, all_cause = np.diff(hazards), hazards.sum(0)
    midpoints = (all_cause[..., 1:] + all_cause[..., :-1]) / 2
    by_cause = np.einsum("crdt,rdt->crt", increments, np.exp(midpoints.min(1, keepdims=True) - midpoints))
    return np.diff(_compute_total_hazard(hazards)).clip(0) * by_cause / np.maximum(by_cause.sum(0), TINY)


def _mix_hazards(hazards: np.ndarray) -> np.ndarray:
    """Return the mixture (causes, rows, times) of `hazards` (causes, rows * imputations, times), which start at 0."""
    if len(hazards) == 1:
        return _compute_total_hazard(_group_by_row(hazards))[None]
    return np.pad(np.cumsum(_compute_increments(_group_by_row(hazards)), 2), ((0, 0), (0, 0), (1, 0)))


def apply_mixtures(
    unimputed_hazards: Sequence[CumulativeHazard], mixtures: list[tuple[np.ndarray, ImputationMixture]]
) -> list[CumulativeHazard]:
    """Return `unimputed_hazards` by cause, with each mixture's hazards substituted at its row indices."""

    def build_cause_hazard(cause: int) -> CumulativeHazard:
        def evaluate_hazard(times: np.ndarray) -> np.ndarray:
            hazards = unimputed_hazards[cause](times)
            for rows, mixture in mixtures:
                hazards[rows] = (
                    mixture.compute_hazards(times) if times.ndim == 1 else mixture.compute_row_hazards(times[rows])
                )[cause]
            return hazards

        return evaluate_hazard

    return [build_cause_hazard(cause) for cause in range(len(unimputed_hazards))]


def compute_mixture_variance(hazards: np.ndarray, variances: np.ndarray, relative_variance: np.ndarray) -> np.ndarray:
    """Return the variance (rows, times) of a mixture's log cumulative hazard.

    `hazards` and the `variances` of their logs are (rows * imputations, times). `relative_variance` is (rows,).
    """
    hazards, variances = (values.reshape(-1, IMPUTATION_COUNT, values.shape[1]) for values in (hazards, variances))
    weight, mixture_hazard = softmax(-hazards, 1), np.maximum(np.log(IMPUTATION_COUNT) - logsumexp(-hazards, 1), TINY)
    # The imputations use one fit, so their errors are perfectly correlated and standard deviations add.
    fit_variance = ((weight * hazards * np.sqrt(variances)).sum(1) / mixture_hazard) ** 2
    return np.maximum(fit_variance, variances.mean(1)) + relative_variance[:, None] * np.log(
        np.maximum(hazards, TINY)
    ).var(1)
