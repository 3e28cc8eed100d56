"""The fitted random effects of high-cardinality factors: each level's effect and its posterior variance (11)."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from survpfn.model.additive_cox.basis import LINEAR_BASIS
from survpfn.model.additive_cox.components import CONSTANT_IN_TIME
from survpfn.model.additive_cox.design_matrix import compute_level_indices
from survpfn.model.additive_cox.solver import SolverState


@dataclass(frozen=True)
class RandomEffects:
    """Methods take `x` (columns, rows). An unseen level gets the prior: mean 0, and the between-level variance."""

    columns: Tensor  # (factors,), indices of the columns that hold level codes
    level_counts: Tensor  # (factors,)
    effect_sizes: Tensor  # (factors,), the variance that each factor adds to the log hazard ratio
    effects: Tensor  # (time functions, levels), as log hazard ratios
    variance: Tensor  # (time functions, levels), of the contrast with the mean level, given the joint linear effects
    unseen_variance: Tensor  # (time functions, factors)
    slopes: Tensor  # (joint columns, levels): posterior regression of each level's effect on the joint linear effects

    @classmethod
    def from_state(cls, state: SolverState, joint_columns: Tensor) -> Self | None:
        """Return the random effects at `state`, or None if there are none.

        The slopes on `joint_columns` matter where one of those columns is constant within each level.
        """
        design, laplace = state.problem.design, state.laplace
        if not (levels := design.levels):
            return None
        offset, scales, joint_count = design.input_column_count, levels.scales, len(joint_columns)
        coefficients = state.coefficients[0, :, offset:, LINEAR_BASIS]
        variance = laplace.variance[0, :, offset:, LINEAR_BASIS] * scales**2
        slopes = scales.new_zeros(joint_count, len(levels))
        joint_covariance = laplace.linear_solver.compute_covariance(joint_columns).double()
        for indices in torch.arange(len(levels), device=joint_columns.device).split(levels.level_counts):
            covariance = laplace.linear_solver.compute_covariance(torch.cat([joint_columns, offset + indices]))
            covariance = covariance[:, joint_count:] * scales[indices]
            cross_block, level_block = covariance[:joint_count], covariance[joint_count:] * scales[indices, None]
            # The baseline hazard absorbs the mean effect, so only the contrast with the mean is identified.
            weights = scales[indices] ** -2 / (scales[indices] ** -2).sum()
            marginal = level_block.diagonal() - 2 * level_block @ weights + weights @ level_block @ weights
            cross_block = cross_block - (cross_block @ weights)[:, None]
            slopes[:, indices] = torch.linalg.solve(joint_covariance, cross_block.double()).float()
            variance[CONSTANT_IN_TIME, indices] = (marginal - (slopes[:, indices] * cross_block).sum(0)).clamp(min=0)
        effect_sizes = torch.stack([squares.sum() for squares in coefficients.square().split(levels.level_counts, 1)])
        counts = levels.columns.new_tensor(levels.level_counts)
        prior_variance = (laplace.prior.scale[0, :, offset:, LINEAR_BASIS] * scales)[:, counts.cumsum(0) - 1] ** 2
        return cls(levels.columns, counts, effect_sizes, coefficients * scales, variance, prior_variance, slopes)

    def compute_row_effects(self, x: Tensor) -> Tensor:
        """Return each row's effects, summed over factors: (time functions, rows)."""
        return _gather_levels(self.effects, self._get_level_indices(x)).sum(1)

    def compute_row_slopes(self, x: Tensor) -> Tensor:
        """Return each row's slopes, summed over factors: (joint columns, rows)."""
        return _gather_levels(self.slopes, self._get_level_indices(x)).sum(1)

    def compute_row_variance(self, x: Tensor, reference: Tensor | None) -> Tensor:
        """Return the variance of each row's effects, or of their contrast with `reference`: (time functions, rows)."""
        indices = self._get_level_indices(x)
        if reference is None:
            return self._gather_variance(indices).sum(1)
        reference_indices = self._get_level_indices(reference)
        variance = self._gather_variance(indices) + self._gather_variance(reference_indices)
        return (variance * (indices != reference_indices)).sum(1)

    def _get_level_indices(self, x: Tensor) -> Tensor:
        return compute_level_indices(x[self.columns], self.level_counts.tolist())

    def _gather_variance(self, level_indices: Tensor) -> Tensor:
        is_unseen = level_indices == self.level_counts.sum()
        return _gather_levels(self.variance, level_indices) + self.unseen_variance[..., None] * is_unseen


def _gather_levels(values: Tensor, level_indices: Tensor) -> Tensor:
    """Index `values` (n, levels) to (n, factors, rows), with 0 for an unseen level."""
    return pad(values, (0, 1))[:, level_indices]
