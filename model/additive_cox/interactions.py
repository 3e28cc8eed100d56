"""Pairwise interactions, the last sum of (2): products of two columns from a shortlist screened from the table."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from survpfn.model.additive_cox.tiles import map_rows, sum_rows

SHORTLIST_SIZE = 24  # columns, which make 276 pairs; their cost per row is about that of 40 columns
MAX_SCREENED_COLUMNS = 512  # in a wider table, only the columns with the largest main effects are screened
MAX_PAIR_INPUT = 2.5  # bounds the product of two rare indicators
MIN_SCREENING_INFORMATION = 1  # in events; keeps a pair that few rows inform from ranking first
TAPER_RATE = 2  # a column has full weight once its score is about 1 above that of the best excluded column
EXCLUDED_SCORE = -1e4  # far below the score of any eligible column


def gather_columns(values: Tensor, columns: Tensor) -> Tensor:
    """Select each task's `columns` (tasks, n) from `values` (tasks, columns, ...): (tasks, n, ...)."""
    return values[torch.arange(len(values), device=values.device)[:, None], columns]


def compute_pair_inputs(linear_basis: Tensor, columns: Tensor) -> Tensor:
    """Return the p of (2), the softly bounded linear functions of `columns`: (tasks, shortlist, rows)."""
    return map_rows(
        lambda tile: MAX_PAIR_INPUT * torch.tanh(gather_columns(tile, columns).float() / MAX_PAIR_INPUT), linear_basis
    )


def compute_pair_effect(coefficients: Tensor, inputs: Tensor) -> Tensor:
    """Return p' C p / 2 for symmetric `coefficients` C, so that each pair counts once: (tasks, 1, rows)."""
    return map_rows(lambda tile: (coefficients.bmm(tile) * tile).sum(1, keepdim=True) / 2, inputs)


def sum_pair_products(inputs: Tensor, row_weight: Tensor) -> Tensor:
    """Return sum_i w_i p_i p_i' for `row_weight` w (tasks, 1, rows). With residuals as w, these are the scores."""
    return sum_rows(lambda tile, weight: (tile * weight).bmm(tile.mT), inputs, row_weight)


@dataclass(frozen=True)
class PairShortlist:
    """The columns whose pairwise products have coefficients."""

    columns: Tensor  # (tasks, shortlist)
    column_mask: Tensor  # (tasks, shortlist): 0 for padding
    inputs: Tensor  # (tasks, shortlist, rows)
    information: Tensor  # (tasks, shortlist, shortlist), as are the next two
    correlation: Tensor
    pair_weight: Tensor  # 0 within one variable; tapers to 0 at the end of the shortlist, so that ties cannot matter

    @classmethod
    def create_empty(cls, like: Tensor) -> Self:
        """Return a shortlist of one zero column, which has no pairs. `like` is (tasks, n, rows)."""
        zeros = like.new_zeros(len(like), 1, 1)
        inputs = like.new_zeros(len(like), 1, like.shape[-1])
        return cls(zeros[:, 0].long(), zeros[:, 0] + 1, inputs, zeros, zeros, zeros)

    @classmethod
    @torch.no_grad()
    def screen_columns(
        cls,
        linear_basis: Tensor,
        variable_index: Tensor,
        column_mask: Tensor,
        residual: Tensor,
        hessian_weight: Tensor,
        main_effect_z: Tensor,
    ) -> PairShortlist:
        """Shortlist the columns with the largest sum of main-effect chi-square and best pairwise chi-square.

        Parameters
        ----------
        linear_basis : Tensor of shape (tasks, columns, rows)
        variable_index : Tensor of shape (tasks, columns)
            Columns of the same variable form no pair.
        column_mask : Tensor of shape (tasks, columns)
            1 for the eligible columns, otherwise 0.
        residual, hessian_weight : Tensor of shape (tasks, 1, rows)
        main_effect_z : Tensor of shape (tasks, columns)
        """
        total_weight = hessian_weight.sum(2, keepdim=True) + 1e-6

        def compute_moments(inputs: Tensor, weight: Tensor) -> Tensor:
            return torch.stack([sum_pair_products(inputs, weight), sum_pair_products(inputs**2, weight)])

        def compute_information(sums: Tensor, squares: Tensor) -> Tensor:
            return (squares - sums**2 / total_weight).clamp(min=0)

        def compute_pair_weight(columns: Tensor, taper: Tensor) -> Tensor:
            variables = gather_columns(variable_index, columns)
            return (variables[:, :, None] != variables[:, None]) * taper[:, :, None] * taper[:, None]

        def build_shortlist(columns: Tensor, mask: Tensor, taper: Tensor) -> PairShortlist:
            inputs = compute_pair_inputs(linear_basis, columns)
            sums, squares = sum_rows(compute_moments, inputs, hessian_weight)
            information = compute_information(sums, squares)
            return cls(columns, mask, inputs, information, sums / total_weight, compute_pair_weight(columns, taper))

        def compute_screening_sums(tile: Tensor, weight: Tensor, tile_residual: Tensor) -> Tensor:
            inputs = compute_pair_inputs(tile, screened)
            return torch.cat([compute_moments(inputs, weight), sum_pair_products(inputs, tile_residual)[None]])

        (task_count, column_count, _), device = linear_basis.shape, linear_basis.device
        if column_count <= SHORTLIST_SIZE:
            all_columns = torch.arange(column_count, device=device).expand(task_count, -1)
            return build_shortlist(all_columns, column_mask, column_mask)
        # Screen about one column per event: few events have no power to detect one pair among very many.
        task_limits = hessian_weight.sum(2).nan_to_num(0, 0, 0).round().clamp(2 * SHORTLIST_SIZE, MAX_SCREENED_COLUMNS)
        limit = int(task_limits.max()) if device.type == "cpu" else MAX_SCREENED_COLUMNS  # avoids a GPU sync
        priority = main_effect_z.abs().masked_fill(column_mask == 0, EXCLUDED_SCORE)
        screened = priority.topk(min(column_count, limit)).indices
        mask = gather_columns(column_mask, screened) * (torch.arange(screened.shape[1], device=device) < task_limits)
        sums, squares, score = sum_rows(compute_screening_sums, linear_basis, hessian_weight, residual)
        chi_square = score**2 / (compute_information(sums, squares) + MIN_SCREENING_INFORMATION)
        chi_square = chi_square * compute_pair_weight(screened, mask)
        column_score = chi_square.amax(2) + gather_columns(main_effect_z, screened) ** 2
        top_scores, top = column_score.masked_fill(mask == 0, EXCLUDED_SCORE).topk(SHORTLIST_SIZE + 1)
        taper = torch.tanh(TAPER_RATE * (top_scores[:, :-1] - top_scores[:, -1:]))
        return build_shortlist(gather_columns(screened, top[:, :-1]), gather_columns(mask, top[:, :-1]), taper)
