"""The joint Newton step for the linear effects (6), which keeps correlated columns from being counted twice."""

from collections.abc import Iterator

import torch
from torch import Tensor

from survpfn.model.additive_cox.design_matrix import DesignMatrix
from survpfn.model.additive_cox.likelihood import RiskSets
from survpfn.model.additive_cox.tiles import allocate_tensor, get_column_tiles
from survpfn.model.threads import split_range

DAMPING = 1e-4  # ridge term, as a fraction of a column's information; keeps collinear columns solvable in float32
MAX_DEGREES_OF_FREEDOM = 1 - 1e-5  # of one coefficient; keeps its variance above 0 in float32
MIN_COLUMNS_PER_TILE, CELLS_PER_TILE = 1024, 2**21  # of a wide table; products with narrower tiles are slow
ROWS_PER_BAND = 256  # a CPU computes a symmetric product in bands, and skips the blocks above the diagonal


def invert_positive_definite(matrix: Tensor) -> Tensor:
    """Return the inverse of each `matrix` (tasks, n, n), or NaN where it is not positive definite."""
    cholesky = _compute_cholesky(matrix)
    if matrix.device.type == "cpu":
        return torch.cholesky_inverse(cholesky)
    # cholesky_inverse would synchronise with the GPU.
    inverse_cholesky = torch.linalg.solve_triangular(cholesky, _build_identity(cholesky), upper=False)
    return inverse_cholesky.mT @ inverse_cholesky


def is_tall(column_count: int, row_count: int) -> bool:
    """Return whether solving in column space is faster than in row space, as measured. The results agree."""
    return column_count <= max(1.3 * row_count + 32, 128)


class LinearSystem:
    """The information on the linear effects.

    A tall table stores the matrix `information` (tasks, columns, columns). A wide table stores `factor` F
    (tasks, columns, rows), where F F' is that matrix.
    """

    def __init__(self, design: DesignMatrix, risk_sets: RiskSets, hessian_weights: Tensor) -> None:
        self.total_events = risk_sets.total_events
        self.is_tall = is_tall(design.column_count, design.linear_basis.shape[2])
        if self.is_tall:
            self.information = design.compute_information(risk_sets, hessian_weights)
            self.diagonal = self.information.diagonal(dim1=1, dim2=2).clamp(min=0)
        else:
            self.factor = _compute_information_factor(design, hessian_weights)
            self.diagonal = torch.cat([tile.square().sum(2) for _, tile in self.iterate_tiles()], 1)

    def compute_redundancy(self, membership: Tensor) -> Tensor:
        """Return each column's sum of squared correlations with each group's columns: (tasks, groups, columns).

        This approximates the number of the group's columns that duplicate it. `membership` has the result's shape.
        """
        if self.is_tall:
            squares = membership @ self.information**2
        else:
            grams = map(self.compute_gram, membership.unbind(1))
            squares = torch.stack([self._compute_quadratic_forms(gram) for gram in grams], 1)
        return squares / (self.total_events[..., None] + 1) ** 2

    def iterate_tiles(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield column slices with their rows of F, in float32."""
        cell_count = max(CELLS_PER_TILE, MIN_COLUMNS_PER_TILE * self.factor.shape[2])
        return ((columns, self.factor[:, columns].float()) for columns in get_column_tiles(self.factor, cell_count))

    def compute_gram(self, scale: Tensor) -> Tensor:
        """Return F' diag(scale)**2 F for `scale` (tasks, columns): (tasks, rows, rows)."""
        task_count, _, row_count = self.factor.shape
        gram = scale.new_zeros(task_count, row_count, row_count)
        bands = split_range(row_count, ROWS_PER_BAND if scale.device.type == "cpu" else row_count)
        for columns, tile in self.iterate_tiles():
            scaled = tile * scale[:, columns, None]
            for band in bands:
                gram[:, band, : band.stop].baddbmm_(scaled[..., band].mT, scaled[..., : band.stop])
        return gram if len(bands) == 1 else gram.tril_().add_(gram.tril(-1).mT)

    def _compute_quadratic_forms(self, gram: Tensor) -> Tensor:
        """Return the diagonal of F `gram` F': (tasks, columns)."""
        return torch.cat([((tile @ gram) * tile).sum(2) for _, tile in self.iterate_tiles()], 1)


class LinearSolver:
    """Solves (information + diag(1 / scale**2)) step = gradient, for one set of prior scales (tasks, columns)."""

    def __init__(self, system: LinearSystem, scale: Tensor) -> None:
        self.system, self.scale = system, scale.pow(-2).add(system.total_events, alpha=DAMPING).rsqrt()
        if system.is_tall:
            information = system.information * self.scale[:, :, None] * self.scale[:, None]
            self.inverse = invert_positive_definite(information + _build_identity(information))
            hat_diagonal = (self.inverse.mT * information).sum(2)
        else:  # Woodbury identity
            gram = system.compute_gram(self.scale)
            self.cholesky = _compute_cholesky(gram + _build_identity(gram))
            squared_norms = [self._solve_lower(tile.mT).square().sum(1) for _, tile in system.iterate_tiles()]
            hat_diagonal = torch.cat(squared_norms, 1) * self.scale**2
        self.degrees_of_freedom = hat_diagonal.clamp(1e-12, MAX_DEGREES_OF_FREEDOM)  # effective, as in (7)
        self.variance = self.scale.square() * (1 - self.degrees_of_freedom)

    def solve_step(self, gradient: Tensor) -> Tensor:
        """Return the Newton step for `gradient` (tasks, columns), in the same shape."""
        if self.system.is_tall:
            return self.scale * self.inverse.bmm((self.scale * gradient)[..., None])[..., 0]
        iterate_tiles, prior_step = self.system.iterate_tiles, self.scale**2 * gradient
        dual = torch.stack([prior_step[:, None, columns].bmm(tile) for columns, tile in iterate_tiles()]).sum(0).mT
        dual = torch.linalg.solve_triangular(self.cholesky.mT, self._solve_lower(dual), upper=True)
        return prior_step - self.scale**2 * torch.cat([tile.bmm(dual)[..., 0] for _, tile in iterate_tiles()], 1)

    def compute_squared_hat_trace(self, columns: Tensor) -> Tensor:
        """Return tr(H_SS^2) of (10), for the hat matrix H of a single task and the indices S = `columns`."""
        if self.system.is_tall:
            block = self.inverse[0, columns][:, columns]
            return (_build_identity(block) - block).square().sum()
        gram = self.system.compute_gram(torch.zeros_like(self.scale).index_copy(1, columns, self.scale[:, columns]))
        return self._solve_lower(self._solve_lower(gram).mT).square().sum()

    def compute_covariance(self, columns: Tensor) -> Tensor:
        """Return the posterior covariance (n, n) of the linear effects of `columns` (n,), for a single task."""
        scale = self.scale[0, columns]
        if self.system.is_tall:
            return self.inverse[0, columns][:, columns] * scale * scale[:, None]
        whitened = self._solve_lower(self.system.factor[:, columns].mT * scale)[0]
        return (_build_identity(whitened) - whitened.mT @ whitened) * scale * scale[:, None]

    def _solve_lower(self, right_side: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.cholesky, right_side, upper=False)


def _build_identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _compute_cholesky(matrix: Tensor) -> Tensor:
    """Return the lower Cholesky factor, or NaN where factorisation fails, so that a failure cannot go unnoticed."""
    cholesky, error_code = torch.linalg.cholesky_ex(matrix)
    return cholesky.masked_fill(error_code[:, None, None] > 0, torch.nan)


def _compute_information_factor(design: DesignMatrix, hessian_weights: Tensor) -> Tensor:
    """Return F (tasks, columns, rows), such that F F' is the information X (I - Q'Q) X' of the weighted rows X.

    Q has one row per time bin. With L L' = I - Q Q', which is small, F = X (I - Q' (I + L)^-1 Q).
    """
    weights = hessian_weights.double()
    row_totals, bin_totals = weights.sum(1, keepdim=True), weights.sum(2, keepdim=True)
    q = weights / (row_totals * bin_totals + 1e-100).sqrt()
    gram = q @ q.mT
    identity = _build_identity(gram)
    cholesky = _compute_cholesky(identity * (1 + 1e-10) - gram)  # singular without jitter: a constant is unidentified
    centering = torch.linalg.solve_triangular(identity + cholesky, q, upper=False).float()
    sqrt_weight, q = row_totals.sqrt().float(), q.float()
    task_count, input_count, row_count = design.linear_basis.shape
    dtype = design.linear_basis.dtype
    factor = allocate_tensor(hessian_weights, task_count, design.column_count, row_count, dtype=dtype)
    blocks = [(design.linear_basis, factor[:, :input_count])]
    if design.levels:
        blocks.append((design.levels.to_dense(), factor[:, input_count:]))
    for covariates, out in blocks:
        for columns in get_column_tiles(covariates):
            weighted = covariates[:, columns] * sqrt_weight
            out[:, columns] = weighted - weighted @ q.mT @ centering
    return factor
