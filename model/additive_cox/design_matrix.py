"""The design matrix: each column's basis functions, followed by the levels of high-cardinality factors.

Such a factor is encoded as one column of level codes. The solver sees one virtual column per level, whose linear
function is an indicator scaled to unit variance and whose other functions are 0. Virtual columns are not stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from survpfn.model.additive_cox.basis import BASIS_SIZE, LINEAR_BASIS, ColumnBasis, ColumnStatistics
from survpfn.model.additive_cox.basis_matrix import BasisMatrix, fit_basis_matrix
from survpfn.model.additive_cox.likelihood import RiskSets
from survpfn.model.additive_cox.progress import ProgressCallback
from survpfn.model.additive_cox.tiles import sum_rows

MIN_LEVEL_FRACTION = 1e-8  # of the information; keeps the scale finite for a level with no exposure


def compute_level_indices(codes: Tensor, level_counts: Sequence[int]) -> Tensor:
    """Map per-factor `codes` (factors, rows) to indices among all factors' levels.

    An unseen level (NaN) gets the index `sum(level_counts)`.
    """
    offsets = codes.new_tensor([0, *level_counts[:-1]]).cumsum(0)[:, None]
    return (codes + offsets).nan_to_num(sum(level_counts)).long()


@dataclass(frozen=True)
class LevelIndicators:
    """The sparse matrix Z (levels, rows) of one cohort's scaled level indicators."""

    columns: Tensor  # (factors,), indices of the columns that hold level codes
    level_counts: list[int]  # per factor
    level_indices: Tensor  # (factors, rows)
    scales: Tensor  # (levels,), each indicator's nonzero value

    @classmethod
    def fit(cls, x: Tensor, level_counts: Tensor, row_weight: Tensor) -> Self:
        """Build Z for the columns of `x` (1, columns, rows) whose entry in `level_counts` (columns,) is positive."""
        columns = level_counts.nonzero()[:, 0]
        counts = level_counts[columns].tolist()
        indices = compute_level_indices(x[0, columns], counts)
        fractions = cls(columns, counts, indices, x.new_ones(sum(counts))).compute_scores(row_weight / row_weight.sum())
        return cls(columns, counts, indices, fractions.flatten().clamp(min=MIN_LEVEL_FRACTION).rsqrt())

    def __len__(self) -> int:
        return len(self.scales)

    def apply_coefficients(self, coefficients: Tensor) -> Tensor:
        """Return `coefficients` (1, n, levels) @ Z: (1, n, rows)."""
        effects = pad(coefficients * self.scales, (0, 1))
        factor_effects = effects.gather(2, self.level_indices.flatten().expand(*effects.shape[:2], -1))
        return factor_effects.unflatten(2, self.level_indices.shape).sum(2)

    def compute_scores(self, residuals: Tensor, level_indices: Tensor | None = None) -> Tensor:
        """Return `residuals` (1, n, rows) @ Z': (1, n, levels). For a tile of rows, pass its `level_indices`."""
        sums = residuals.new_zeros(*residuals.shape[:2], len(self) + 1)
        for indices in self.level_indices if level_indices is None else level_indices:
            sums.scatter_add_(2, indices.expand_as(residuals), residuals)
        return sums[..., :-1] * self.scales

    def compute_gram(self, row_weight: Tensor) -> Tensor:
        """Return Z diag(`row_weight`) Z': (1, levels, levels)."""
        sums = row_weight.new_zeros(len(self) + 1, len(self) + 1)
        for first, second in product(self.level_indices, repeat=2):
            sums.view(-1).scatter_add_(0, first * len(sums) + second, row_weight.flatten())
        return (sums[:-1, :-1] * self.scales * self.scales[:, None])[None]

    def to_dense(self) -> Tensor:
        """Return Z: (1, levels, rows)."""
        indicators = self.scales.new_zeros(len(self) + 1, self.level_indices.shape[1])
        return indicators.scatter_(0, self.level_indices, 1)[:-1].mul_(self.scales[:, None])[None]


@dataclass(frozen=True)
class DesignMatrix:
    """A BasisMatrix whose products include the virtual columns of `levels`."""

    basis_matrix: BasisMatrix
    levels: LevelIndicators | None = None

    @classmethod
    def fit(
        cls, x: Tensor, level_counts: Tensor | None, row_weight: Tensor, report_progress: ProgressCallback
    ) -> tuple[ColumnBasis, Self, ColumnStatistics]:
        """Fit the basis and build the design matrix.

        Parameters
        ----------
        x : Tensor of shape (tasks, columns, rows)
        level_counts : Tensor of shape (columns,) or None
            Positive for the columns of level codes and 0 elsewhere. None if there are no such columns.
        row_weight : Tensor of shape (tasks, 1, rows)
        report_progress : ProgressCallback

        Returns
        -------
        basis : ColumnBasis
        design : DesignMatrix
        statistics : ColumnStatistics
            Padded to include the virtual columns.
        """
        if level_counts is None:
            basis, basis_matrix, statistics = fit_basis_matrix(x, row_weight, None, report_progress)
            return basis, cls(basis_matrix), statistics
        basis, basis_matrix, statistics = fit_basis_matrix(x, row_weight, level_counts > 0, report_progress)
        levels = LevelIndicators.fit(x, level_counts, row_weight)
        statistics = ColumnStatistics._make(pad(field, (0, 0, 0, len(levels))) for field in statistics)
        statistics.variance[:, x.shape[1] :, LINEAR_BASIS] = 1
        return basis, cls(basis_matrix, levels), statistics

    @property
    def linear_basis(self) -> Tensor:
        """The input columns' linear functions: (tasks, input columns, rows)."""
        return self.basis_matrix.linear_basis

    @property
    def input_column_count(self) -> int:
        """The number of columns without the virtual ones."""
        return self.linear_basis.shape[1]

    @property
    def column_count(self) -> int:
        return self.input_column_count + len(self.levels or ())

    def extend_to_levels(self, values: Tensor) -> Tensor:
        """Extend `values` (tasks, input columns) to (tasks, columns), giving each level the value of its factor."""
        if not self.levels:
            return values
        factor_columns = self.levels.columns.repeat_interleave(self.levels.columns.new_tensor(self.levels.level_counts))
        return torch.cat([values, values[:, factor_columns]], 1)

    def apply_coefficients(self, coefficients: Tensor) -> Tensor:
        """Return the linear predictor (tasks, n, rows) for `coefficients` (tasks, n, columns * BASIS_SIZE)."""
        if not self.levels:
            return self.basis_matrix.apply_coefficients(coefficients)
        input_coefficients, level_coefficients = coefficients.tensor_split([self.input_column_count * BASIS_SIZE], 2)
        effects = self.basis_matrix.apply_coefficients(input_coefficients)
        return effects.add_(self.levels.apply_coefficients(level_coefficients[..., LINEAR_BASIS::BASIS_SIZE]))

    def compute_scores(self, residuals: Tensor) -> Tensor:
        """Return the scores (tasks, n, columns * BASIS_SIZE) for `residuals` (tasks, n, rows)."""
        if not self.levels:
            return self.basis_matrix.compute_scores(residuals)
        level_scores = pad(self.levels.compute_scores(residuals)[..., None], (0, BASIS_SIZE - 1)).flatten(2)
        return torch.cat([self.basis_matrix.compute_scores(residuals), level_scores], 2)

    def compute_information(self, risk_sets: RiskSets, hessian_weights: Tensor) -> Tensor:
        """Return the information matrix (4) of all linear effects: (tasks, columns, columns)."""
        input_block, levels = risk_sets.compute_information(hessian_weights, self.linear_basis), self.levels
        if not levels:
            return input_block
        row_weight = hessian_weights.sum(1, keepdim=True)
        input_means = risk_sets.compute_scaled_bin_means(hessian_weights, self.linear_basis)
        level_means = levels.compute_scores(hessian_weights).mT / risk_sets.sqrt_bin_events

        def compute_cross_moments(x: Tensor, weight: Tensor, level_indices: Tensor) -> Tensor:
            return levels.compute_scores(x * weight, level_indices)

        cross_moments = sum_rows(compute_cross_moments, self.linear_basis, row_weight, levels.level_indices)
        cross_block = cross_moments - input_means @ level_means.mT
        level_block = levels.compute_gram(row_weight) - level_means @ level_means.mT
        return torch.cat([torch.cat([input_block, cross_block], 2), torch.cat([cross_block.mT, level_block], 2)], 1)
