"""Cox's partial likelihood on bins of transformed time (3), with its score and information (4).

    log likelihood = sum over bins k of [ sum_i d_ik f_ik - d_k log sum_i E_ik exp(f_ik) ]

Here d is the event count, E the exposure and f the log hazard ratio. Outcomes enter only through d and E. Splitting a
row into consecutive intervals preserves their sums, and a case weight multiplies both. So left truncation, start-stop
rows and weights need no special case.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from survpfn.model.additive_cox.tiles import map_rows, sum_rows
from survpfn.model.additive_cox.time_transform import NelsonAalenTransform

MAX_LOG_HAZARD = 25  # sums of its exponential stay finite in float32


class TransformedOutcome(NamedTuple):
    """One cohort's outcomes in transformed time, in float32."""

    bin_edges: np.ndarray  # (bins + 1,)
    bin_durations: np.ndarray  # (bins,), in original time, as fractions of the follow-up; 0 within a tie
    risk_intervals: np.ndarray  # (5, rows): entry, earliest exit, latest exit, event, case weight

    @classmethod
    def from_arrays(
        cls,
        transform: NelsonAalenTransform,
        borders: np.ndarray,
        entry: np.ndarray,
        time: np.ndarray,
        event: np.ndarray,
        case_weight: np.ndarray | None = None,
    ) -> TransformedOutcome:
        """Apply `transform` to outcome arrays (rows,), for a network with `borders` (bins + 1,)."""
        bin_edges = transform.compute_bin_edges(borders)
        durations = np.diff(transform.inverse_transform(bin_edges))
        durations = durations / (durations.sum() + 1e-300)
        case_weight = np.ones_like(event) if case_weight is None else case_weight
        intervals = np.array(
            [transform(entry), *transform.get_exit_bounds(time, event), event, case_weight], np.float32
        )
        return cls(bin_edges.astype(np.float32), durations.astype(np.float32), intervals)


@dataclass(frozen=True)
class RiskSets:
    """Each row's exposure and events per time bin, already multiplied by its case weight."""

    bin_edges: Tensor  # (tasks, bins + 1), in transformed time
    bin_durations: Tensor  # (tasks, bins)
    exposure: Tensor  # (tasks, bins, rows), transformed time at risk
    risk_intervals: Tensor  # (tasks, 5, rows), as in TransformedOutcome
    bin_events: Tensor  # (tasks, bins, 1)
    time_basis: Tensor  # (tasks, time functions, bins), nearly orthonormal over the cohort's events

    @classmethod
    def from_intervals(
        cls, bin_edges: Tensor, bin_durations: Tensor, risk_intervals: Tensor, time_basis: Callable[[Tensor], Tensor]
    ) -> Self:
        """Build from the stacked fields of one TransformedOutcome per task.

        `time_basis` is evaluated at the cumulative event fraction of each bin's midpoint: (tasks, 1, bins).
        """
        exposure = map_rows(partial(_compute_exposure, bin_edges), risk_intervals)
        bin_events = sum_rows(lambda tile: _compute_events(bin_edges, tile).sum(2, keepdim=True), risk_intervals)
        event_fraction = (bin_events.cumsum(1) - bin_events / 2) / bin_events.sum(1, keepdim=True).clamp(min=1)
        return cls(bin_edges, bin_durations, exposure, risk_intervals, bin_events, time_basis(event_fraction.mT))

    def get_events(self, risk_intervals: Tensor) -> Tensor:
        """Return d_ik for a tile of `self.risk_intervals`: (tasks, bins, rows).

        Only the untiled result is cached. Caching a long table's tiles would save no time.
        """
        if risk_intervals is self.risk_intervals:
            return self._all_events
        return _compute_events(self.bin_edges, risk_intervals)

    @cached_property
    def _all_events(self) -> Tensor:
        return _compute_events(self.bin_edges, self.risk_intervals)

    @cached_property
    def total_events(self) -> Tensor:
        """The weighted event count: (tasks, 1)."""
        return self.bin_events.sum(1)

    @cached_property
    def sqrt_bin_events(self) -> Tensor:
        """(tasks, 1, bins)."""
        return (self.bin_events.mT + 1e-6).sqrt()

    def compute_null_hessian_weights(self) -> Tensor:
        """Return each row's Hessian weight under the null model, summed over bins: (tasks, 1, rows)."""
        *_, event, case_weight = self.risk_intervals.chunk(5, 1)
        return (self.exposure.sum(1, keepdim=True) + event * case_weight) / 2

    def compute_derivatives(self, effects: Tensor, buffer: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Evaluate the likelihood's derivatives with respect to each row's effects.

        Parameters
        ----------
        effects : Tensor of shape (tasks, time functions, rows)
            Each row's coefficients on the time basis.
        buffer : Tensor of shape (tasks, bins, rows), optional
            Memory that may be overwritten with the Hessian weights.

        Returns
        -------
        residuals : Tensor of shape (tasks, time functions, rows)
            Martingale residuals, projected on the time basis.
        hessian_weights : Tensor of shape (tasks, bins, rows)
            The mean of expected and observed events. The exact Hessian has the expected events alone, with which
            Newton steps overshoot.
        """
        hazards = map_rows(self._compute_hazards, effects, self.exposure, buffer=buffer)
        baseline_rate = self.bin_events / (sum_rows(lambda tile: tile.sum(2, keepdim=True), hazards) + 1e-20)
        scaled_basis = self.time_basis * baseline_rate.mT

        def compute_residuals(observed: Tensor, tile_hazards: Tensor) -> Tensor:
            return observed.baddbmm(scaled_basis, tile_hazards, alpha=-1)

        def compute_weights(tile_hazards: Tensor, risk_intervals: Tensor) -> Tensor:
            return self.get_events(risk_intervals).addcmul(tile_hazards, baseline_rate).div_(2)

        residuals = map_rows(compute_residuals, self._projected_events, hazards)
        return residuals, map_rows(compute_weights, hazards, self.risk_intervals, buffer=hazards)

    def compute_log_baseline(self, effects: Tensor) -> Tensor:
        """Return the log baseline that restores an average hazard of 1 in each bin: (tasks, bins, 1)."""
        total = sum_rows(lambda *tiles: self._compute_hazards(*tiles).sum(2, keepdim=True), effects, self.exposure)
        return torch.log((self.exposure.sum(2, keepdim=True) + 1e-12) / (total + 1e-12))

    def compute_information(self, hessian_weights: Tensor, covariates: Tensor) -> Tensor:
        """Return the weighted within-bin covariance (4) of `covariates` (tasks, n, rows): (tasks, n, n)."""
        means = self.compute_scaled_bin_means(hessian_weights, covariates)
        moments = sum_rows(lambda x, w: (x * w.sum(1, keepdim=True)).bmm(x.float().mT), covariates, hessian_weights)
        return moments.baddbmm(means, means.mT, alpha=-1)

    def compute_time_varying_information(
        self, hessian_weights: Tensor, covariates: Tensor, time_function_index: Tensor
    ) -> Tensor:
        """As `compute_information`, with covariate j multiplied by time function `time_function_index[j]`.

        The time functions are far from orthogonal among rows that exit early, such as those with a strong rare
        indicator, so the cross terms matter.
        """
        basis = self.time_basis.index_select(1, time_function_index)

        def compute_bin_moments(x: Tensor, weight: Tensor) -> Tensor:
            return (x[:, :, None] * x[:, None]).flatten(1, 2).bmm(weight.mT)

        moments = sum_rows(compute_bin_moments, covariates, hessian_weights)
        moments = moments.unflatten(1, (len(time_function_index), -1))
        means = self.compute_scaled_bin_means(hessian_weights, covariates) * basis
        return (moments * basis[:, :, None] * basis[:, None]).sum(3).baddbmm(means, means.mT, alpha=-1)

    def compute_scaled_bin_means(self, hessian_weights: Tensor, covariates: Tensor) -> Tensor:
        """Return each bin's weighted mean of `covariates` (tasks, n, rows) times sqrt(d_k): (tasks, n, bins)."""
        return sum_rows(lambda x, w: x.float().bmm(w.mT), covariates, hessian_weights) / self.sqrt_bin_events

    @cached_property
    def _projected_events(self) -> Tensor:
        """The events projected on the time basis: (tasks, time functions, rows)."""
        return map_rows(lambda tile: self.time_basis.bmm(self.get_events(tile)), self.risk_intervals)

    def _compute_hazards(self, effects: Tensor, exposure: Tensor) -> Tensor:
        return exposure * self.time_basis.mT.bmm(effects).clamp(-MAX_LOG_HAZARD, MAX_LOG_HAZARD).exp()


def _compute_exit_fraction(bin_edges: Tensor, risk_intervals: Tensor) -> Tensor:
    """Return the fraction of each row that has exited by each edge: (tasks, bins + 1, rows).

    A tied event is spread uniformly over its tie, much as in Efron's approximation.
    """
    _, earliest, latest, _, _ = risk_intervals.chunk(5, 1)
    exit_fraction = (bin_edges[..., None] - earliest).div_((latest - earliest).clamp(min=1e-12)).clamp_(0, 1)
    exit_fraction[:, -1].fill_(1)
    return exit_fraction


def _compute_events(bin_edges: Tensor, risk_intervals: Tensor) -> Tensor:
    *_, event, case_weight = risk_intervals.chunk(5, 1)
    return _compute_exit_fraction(bin_edges, risk_intervals).diff(dim=1).mul_(event * case_weight)


def _compute_exposure(bin_edges: Tensor, risk_intervals: Tensor) -> Tensor:
    entry, earliest, latest, _, case_weight = risk_intervals.chunk(5, 1)
    exit_fraction = _compute_exit_fraction(bin_edges, risk_intervals)
    cumulative = torch.clamp(bin_edges[..., None], entry, earliest.maximum(entry))
    cumulative.add_((latest - earliest) * exit_fraction * (1 - exit_fraction / 2))
    return cumulative.diff(dim=1).clamp_(min=0).mul_(case_weight)
