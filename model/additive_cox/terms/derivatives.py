"""The likelihood's derivatives: with respect to each row's log hazard ratio, and with respect to coefficients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Self

import numpy as np

from survpfn.model.threads import map_in_parallel, split_into_tiles

DAMPING = 1e-5  # ridge term, relative to a feature's uncentred second moment; keeps collinear features solvable


@dataclass(frozen=True)
class RowDerivatives:
    """Each row's score and information per time block, for rows sorted by exit time.

    A row's score in a block is minus its information, plus `observed` if the block is its `exit_block`.
    """

    information: np.ndarray  # (blocks, rows)
    observed: np.ndarray  # (rows,)
    exit_block: np.ndarray  # (rows,)

    def sum_over_windows(
        self, is_active: np.ndarray, rows: slice | np.ndarray = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the score and the information of `rows`, both (windows, rows). `is_active` is (windows, blocks)."""
        mask = is_active.astype(np.float32)
        information = mask @ self.information[:, rows]
        return mask.take(self.exit_block[rows], -1) * self.observed[rows] - information, information

    def get_tile_information(self, rows: slice) -> np.ndarray:
        """Return the information of `rows`, without the blocks after their last exit: (leading blocks, rows)."""
        return self.information[: self.exit_block[rows][-1] + 1, rows]

    def compute_block_sums(self, values: np.ndarray, rows: slice) -> np.ndarray:
        """Sum `values` (features, rows) over `rows`, weighted by score and by information: (2, features, blocks)."""
        exit_block, weights = self.exit_block[rows], self.get_tile_information(rows)
        first_block, block_count = exit_block[0], len(weights)
        observed = (exit_block == np.arange(first_block, block_count)[:, None]) * self.observed[rows]
        products = values @ np.concatenate([weights, observed]).T
        sums = np.zeros((2, len(values), len(self.information)))
        sums[1, :, :block_count], sums[0, :, first_block:block_count] = np.split(products, [block_count], 1)
        sums[0] -= sums[1]
        return sums

    def sum_over_tiles(self, compute_tile_sums: Callable[[slice], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
        """Call `compute_tile_sums` on each tile of rows, and add up each of its results in float64."""
        tile_sums = map_in_parallel(compute_tile_sums, split_into_tiles(len(self.observed)))
        return reduce(
            lambda totals, sums: [np.add(*pair, dtype=float) for pair in zip(totals, sums, strict=True)], tile_sums
        )


@dataclass(frozen=True)
class CoefficientDerivatives:
    """The score and information for the coefficients of some features, with the baseline profiled out."""

    score: np.ndarray  # (features,)
    information: np.ndarray  # (features, features)
    block_means: np.ndarray  # (features, blocks), over the risk set; 0 outside a feature's window
    block_events: np.ndarray  # (blocks,): the information on the baseline

    @classmethod
    def from_rows(
        cls, evaluate_features: Callable[[slice], np.ndarray], is_active: np.ndarray, row_derivatives: RowDerivatives
    ) -> Self:
        """Accumulate `row_derivatives` by the chain rule.

        Parameters
        ----------
        evaluate_features : callable
            Maps a slice of rows to feature values (features, rows).
        is_active : ndarray of bool, shape (features, blocks)
            Each feature's window, a contiguous range of blocks.
        row_derivatives : RowDerivatives
        """
        overlaps = _WindowOverlaps(is_active)

        def compute_tile_sums(rows: slice) -> tuple[np.ndarray, ...]:
            values, weights = evaluate_features(rows), row_derivatives.get_tile_information(rows)
            events = np.zeros(is_active.shape[1])
            events[: len(weights)] = weights.sum(1)
            always_active, windowed = values[overlaps.always_active], values[overlaps.weighted_features]
            always_active *= np.sqrt(weights.sum(0).clip(0))  # a symmetric product takes half the time
            for group, weight in zip(overlaps.groups, overlaps.group_masks[:, : len(weights)] @ weights, strict=True):
                windowed[group] *= weight
            block_sums = row_derivatives.compute_block_sums(values, rows)
            return events, block_sums, always_active @ always_active.T, windowed @ values.T

        events, (scores, sums), *products = row_derivatives.sum_over_tiles(compute_tile_sums)
        events, moments = events + 1e-12, overlaps.assemble_moments(*products)
        means = sums * is_active / events
        information = moments - (means * events) @ means.T + np.diag(DAMPING * moments.diagonal())
        return cls((scores * is_active).sum(1), information, means, events)


class _WindowOverlaps:
    """Index tables for the second moments of windowed features.

    The product of two features is weighted by the information in the overlap of their windows. Unless both are always
    active, that weight is applied to one of the two, and each distinct (overlap, feature) is computed once.
    """

    def __init__(self, is_active: np.ndarray) -> None:
        feature_count, block_count = is_active.shape
        edge_count = block_count + 1
        start = is_active.argmax(1)
        stop = start + is_active.sum(1)
        is_windowed, window_code = stop - start < block_count, start * edge_count + stop
        self.always_active, windowed = np.flatnonzero(~is_windowed), np.flatnonzero(is_windowed)
        overlap_start, overlap_stop = np.maximum(start[windowed, None], start), np.minimum(stop[windowed, None], stop)
        overlap_code = overlap_start * edge_count + overlap_stop
        window_size = np.bincount(window_code)[window_code]  # in features
        # Weight the feature whose window is nested in the other's, or else the one whose window has fewer features.
        is_weighted = (overlap_code == window_code[windowed, None]) | (
            (overlap_code != window_code) & (window_size[windowed, None] <= window_size)
        )
        windowed_index, self.second = np.nonzero(is_weighted & (overlap_start < overlap_stop))
        self.first = windowed[windowed_index]
        keys = overlap_code[windowed_index, self.second] * feature_count + self.first
        unique_keys, self.key_index = np.unique(keys, return_inverse=True)
        codes, self.weighted_features = np.divmod(unique_keys, feature_count)
        codes, offsets = np.unique(codes, return_index=True)
        # Slices of `weighted_features` that share an overlap, and each overlap's mask over the blocks.
        self.groups = [slice(*bounds) for bounds in pairwise([*offsets, len(unique_keys)])]
        low, high = np.divmod(codes[:, None], edge_count)
        block = np.arange(block_count)
        self.group_masks = ((low <= block) & (block < high)).astype(np.float32)

    def assemble_moments(self, always_active_products: np.ndarray, windowed_products: np.ndarray) -> np.ndarray:
        """Return the matrix (features, features) from the products of `always_active` and of `weighted_features`."""
        moments = np.zeros((windowed_products.shape[1],) * 2)
        moments[np.ix_(self.always_active, self.always_active)] = always_active_products
        products = windowed_products[self.key_index, self.second]
        moments[self.first, self.second] = moments[self.second, self.first] = products
        return (moments + moments.T) / 2
