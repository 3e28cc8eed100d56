"""Storage for the basis values at every row, which is most of a fit's memory, and the two matrix products with it.

Long columns are evaluated once per narrow bin of values, and large tables are quantised from 28 bytes per cell to 7 or
8. Either rounding error is far below the sampling error of a table that is large enough to incur it.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from survpfn.model.additive_cox.basis import BASIS_SIZE, LINEAR_BASIS, ColumnBasis, ColumnStatistics
from survpfn.model.additive_cox.progress import ProgressCallback
from survpfn.model.additive_cox.tiles import allocate_tensor, get_column_tiles, map_rows, sum_rows
from survpfn.model.threads import run_in_parallel, split_range

MIN_BINNED_ROWS = 2**14  # a normally distributed column fills about 4,000 bins
DROPPED_BITS = 15  # of a float32; a bin is then at most 0.4% as wide as its distance from the column's centre
MIN_QUANTIZED_CELLS = 2**22  # below this, the float32 values take under 120 MB
INT8_MAX = torch.iinfo(torch.int8).max
# Tile sizes, tuned for speed. They change no result.
BINNED_CELLS_PER_TILE, DECODED_CELLS_PER_TILE = 2**18, 2**15


class BasisMatrix(Protocol):
    """The matrix B (tasks, columns * BASIS_SIZE, rows) of basis values."""

    @property
    def linear_basis(self) -> Tensor:
        """Each column's linear function: (tasks, columns, rows), in float32 or float16."""

    def apply_coefficients(self, coefficients: Tensor) -> Tensor:
        """Return `coefficients` (tasks, n, columns * BASIS_SIZE) @ B: (tasks, n, rows)."""

    def compute_scores(self, residuals: Tensor) -> Tensor:
        """Return `residuals` (tasks, n, rows) @ B': (tasks, n, columns * BASIS_SIZE)."""


class DenseBasisMatrix:
    """A BasisMatrix stored as float32 `values` (tasks, columns, BASIS_SIZE, rows)."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.linear_basis = values, values[:, :, LINEAR_BASIS]

    def apply_coefficients(self, coefficients: Tensor) -> Tensor:
        return map_rows(coefficients.bmm, self.values.flatten(1, 2))

    def compute_scores(self, residuals: Tensor) -> Tensor:
        return sum_rows(lambda weights, tile: weights.bmm(tile.mT), residuals, self.values.flatten(1, 2))

    def set_columns(self, columns: slice, values: Tensor, bin_indices: list[np.ndarray] | None) -> None:
        """Store `values` (1, columns, BASIS_SIZE, rows), or per-bin values if `bin_indices` is given."""
        _copy_to_rows(self.values[0, columns], values[0], bin_indices)


class QuantizedBasisMatrix:
    """One cohort's BasisMatrix: linear functions in float16, and the others as `offset + scale * int8 code`."""

    def __init__(self, x: Tensor) -> None:
        _, column_count, row_count = x.shape
        # Without missing values, the last function is 0 and is not stored.
        self.stored_count = BASIS_SIZE if x.sum().isnan() else BASIS_SIZE - 1
        self.linear_basis = allocate_tensor(x, 1, column_count, row_count, dtype=torch.float16)
        self.codes = allocate_tensor(x, column_count, self.stored_count - 1, row_count, dtype=torch.int8)
        self.offset, self.scale = x.new_zeros(column_count, BASIS_SIZE), x.new_ones(column_count, BASIS_SIZE)

    def apply_coefficients(self, coefficients: Tensor) -> Tensor:
        scaled = (coefficients[0] * self.scale.flatten()).unflatten(1, (-1, BASIS_SIZE))
        scaled = scaled[..., : self.stored_count].contiguous()
        intercept = coefficients[0] @ self.offset.view(-1, 1)

        def multiply_tile(linear_basis: Tensor, codes: Tensor) -> Tensor:
            result = intercept.repeat(1, linear_basis.shape[1])
            for columns, tile in _decode_tiles(linear_basis, codes):
                result.addmm_(scaled[:, columns].flatten(1), tile)
            return result

        return map_rows(multiply_tile, self.linear_basis[0], self.codes)[None]

    def compute_scores(self, residuals: Tensor) -> Tensor:
        def multiply_tile(linear_basis: Tensor, codes: Tensor, tile_residuals: Tensor) -> Tensor:
            return torch.cat([tile @ tile_residuals.mT for _, tile in _decode_tiles(linear_basis, codes)])

        sums = sum_rows(multiply_tile, self.linear_basis[0], self.codes, residuals[0])
        sums = pad(sums.mT.unflatten(1, (-1, self.stored_count)), (0, BASIS_SIZE - self.stored_count)) * self.scale
        return sums.flatten(1) + residuals.sum(2, keepdim=True) * self.offset.flatten()

    def set_columns(self, columns: slice, values: Tensor, bin_indices: list[np.ndarray] | None) -> None:
        """As `DenseBasisMatrix.set_columns`. `values` is overwritten."""
        quantized = slice(1, self.stored_count)
        nonlinear = values[0, :, quantized]
        low, high = nonlinear.amin(2, keepdim=True), nonlinear.amax(2, keepdim=True)
        offset, scale = (low + high) / 2, ((high - low) / (2 * INT8_MAX)).clamp(min=1e-12)
        self.offset[columns, quantized], self.scale[columns, quantized] = offset[..., 0], scale[..., 0]
        _copy_to_rows(self.linear_basis[0, columns], values[0, :, LINEAR_BASIS].half(), bin_indices)
        codes = nonlinear.sub_(offset).div_(scale).round_().clamp_(-INT8_MAX, INT8_MAX).char()
        _copy_to_rows(self.codes[columns], codes, bin_indices)


def _decode_tiles(linear_basis: Tensor, codes: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield column slices with their float32 values (columns * functions, rows), before offset and scale.

    All tiles share one buffer, so each overwrites the previous one.
    """
    column_count, codes_per_cell, row_count = codes.shape
    tile_columns = min(column_count, max(DECODED_CELLS_PER_TILE // row_count, 1))
    buffer = torch.empty(tile_columns, 1 + codes_per_cell, row_count)
    for columns in split_range(column_count, tile_columns):
        tile = buffer[: column_count - columns.start]
        tile[:, LINEAR_BASIS], tile[:, 1:] = linear_basis[columns], codes[columns]
        yield columns, tile.flatten(0, 1)


def fit_basis_matrix(
    x: Tensor, row_weight: Tensor, is_excluded: Tensor | None, report_progress: ProgressCallback
) -> tuple[ColumnBasis, BasisMatrix, ColumnStatistics]:
    """Run `ColumnBasis.fit` on tiles of columns, and store the values in the format that suits the size of `x`."""
    is_binned, is_quantized = x.shape[2] >= MIN_BINNED_ROWS, x.numel() >= MIN_QUANTIZED_CELLS
    tiles = get_column_tiles(x, BINNED_CELLS_PER_TILE if is_binned else None)
    if len(x) > 1 or x.device.type != "cpu" or (len(tiles) == 1 and not is_binned and not is_quantized):
        basis, values, statistics = ColumnBasis.fit(x, row_weight, is_excluded)
        report_progress(1)
        return basis, DenseBasisMatrix(values), statistics
    dense_shape = 1, x.shape[1], BASIS_SIZE, x.shape[2]
    matrix = QuantizedBasisMatrix(x) if is_quantized else DenseBasisMatrix(allocate_tensor(x, *dense_shape))
    # Preallocate the outputs. Collecting many small tensors would fragment the heap.
    template, _, statistics = ColumnBasis.fit(x[:, :1, :1], row_weight[..., :1])
    fields = [field.new_empty(1, x.shape[1], *field.shape[2:]) for field in (*vars(template).values(), *statistics)]

    def fit_tile(columns: slice) -> None:
        tile = x[:, columns]
        points, weight, bin_indices = _bin_columns(tile, row_weight) if is_binned else (tile, row_weight, None)
        tile_excluded = None if is_excluded is None else is_excluded[columns]
        tile_basis, values, tile_statistics = ColumnBasis.fit(points, weight, tile_excluded)
        matrix.set_columns(columns, values, bin_indices)
        for field, tile_field in zip(fields, (*vars(tile_basis).values(), *tile_statistics), strict=True):
            field[:, columns] = tile_field
        report_progress(points.shape[1] / x.shape[1])

    run_in_parallel(fit_tile, tiles)
    return ColumnBasis(*fields[: -len(statistics)]), matrix, ColumnStatistics(*fields[-len(statistics) :])


def _bin_columns(x: Tensor, row_weight: Tensor) -> tuple[Tensor, Tensor, list[np.ndarray]]:
    """Return each bin's mean and weight, both (1, columns, bins), and each column's bin index per row."""
    flat_weight, means, weights, bin_indices = row_weight.flatten().double().numpy(), [], [], []
    for column in x[0].numpy():
        leading_bits = (column.view(np.uint32) >> DROPPED_BITS).astype(np.intp)
        counts = np.bincount(leading_bits)
        nonempty = np.flatnonzero(counts > 0)
        with np.errstate(invalid="ignore"):  # R's NA is a signalling NaN
            means.append(np.bincount(leading_bits, column)[nonempty] / counts[nonempty])
        weights.append(np.bincount(leading_bits, flat_weight)[nonempty])
        counts[nonempty] = np.arange(len(nonempty))  # reused as a lookup table from leading bits to bin index
        bin_indices.append(counts.take(leading_bits))
    padded = np.zeros((2, 1, len(bin_indices), max(map(len, means))), np.float32)
    for index, (mean, weight) in enumerate(zip(means, weights, strict=True)):
        padded[0, 0, index] = mean[0]
        padded[:, 0, index, : len(mean)] = mean, weight
    return torch.from_numpy(padded[0]), torch.from_numpy(padded[1]), bin_indices


def _copy_to_rows(out: Tensor, values: Tensor, bin_indices: list[np.ndarray] | None) -> None:
    """Fill `out` (columns, ..., rows) from `values`, whose last axis is bins if `bin_indices` is given."""
    if bin_indices is None:
        out.copy_(values)
        return
    for column_out, column_values, indices in zip(out.numpy(), values.numpy(), bin_indices, strict=True):
        column_values.take(indices, -1, column_out, "clip")  # the default mode would buffer the output
