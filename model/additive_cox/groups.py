"""Automatic grouping of the columns that share a prior. Groups depend on the table, never on which rows had events.

Pretraining tables have homogeneous columns. A real table may have a few clinical columns beside thousands of genes,
whose shared prior would over-shrink them. Two properties separate the kinds regardless of units, names and order:
cardinality, the number of distinct values, and correlation. A high-dimensional group is a large set of variables of
similar cardinality. A few variables are outside it if their cardinality differs, or if only they are uncorrelated.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from survpfn.data.outcome import Outcome
from survpfn.model.additive_cox.tiles import CELLS_PER_TILE
from survpfn.model.threads import split_range
from survpfn.stats.follow_up import get_case_weights

CARDINALITY_RATIO = 1.5  # two variables are similar if their cardinalities are within this factor
# Tuned: the smallest high-dimensional group, in variables and in variables per event.
MIN_GROUP_SIZE, MIN_GROUP_SIZE_PER_EVENT = 50, 0.5
# A variable gets a separate prior group if it is in no high-dimensional group, and the largest such group has at least
# this many times as many variables as are similar to it.
MIN_GROUP_SIZE_RATIO = 8
MAX_UNCORRELATED_Z = 3  # a variable is uncorrelated if its sum of squared correlations has at most this null z-score
MAX_STANDARDIZED_VALUE = 3  # so that a few outliers do not determine a variable's correlations
NO_GROUP, MAIN_GROUP, LOW_DIMENSIONAL_GROUP = -1, 0, 1


@dataclass(frozen=True)
class ColumnGroups:
    """A partition of the columns. The transformer reads each group as a separate table.

    LOW_DIMENSIONAL_GROUP exists only if MAIN_GROUP is high-dimensional.
    """

    group_index: Tensor  # (tasks, columns); NO_GROUP for padding and for random effects
    group_count: int = 1

    @classmethod
    def from_column_mask(cls, column_mask: Tensor) -> Self:
        """Return a single group, as in pretraining, of the columns where `column_mask` (tasks, columns) is 1."""
        return cls(torch.zeros_like(column_mask, dtype=torch.long).masked_fill(column_mask == 0, NO_GROUP))

    @classmethod
    def from_covariates(
        cls, x: np.ndarray, variable_index: np.ndarray, column_mask: np.ndarray, outcome: Outcome, device: torch.device
    ) -> Self:
        """Group the columns of one cohort `x` (columns, rows) for which `column_mask` (columns,) is True."""
        weight = get_case_weights(outcome)
        variable_group = np.where(np.bincount(variable_index, column_mask) > 0, MAIN_GROUP, NO_GROUP)
        is_grouped = variable_group == MAIN_GROUP
        min_group_size = max(MIN_GROUP_SIZE, MIN_GROUP_SIZE_PER_EVENT * (weight @ (outcome.event > 0)))
        if np.count_nonzero(is_grouped) > min_group_size:
            level_counts = np.bincount(variable_index)
            distinct_counts = np.bincount(variable_index, _count_distinct_values(x, weight > 0))
            cardinality = np.where(level_counts > 1, level_counts, distinct_counts)
            similar_counts = _count_similar_variables(cardinality, is_grouped)
            if (group_size := similar_counts[is_grouped].max()) >= min_group_size:
                is_eligible = is_grouped & (cardinality > 1)
                is_separate = is_eligible & _is_small_set(similar_counts, group_size)
                columns = np.flatnonzero((is_eligible & ~is_separate & (level_counts == 1))[variable_index])
                if len(columns) >= MIN_GROUP_SIZE:
                    uncorrelated = columns[_find_uncorrelated(x[np.ix_(columns, weight > 0)])]
                    is_separate[variable_index[uncorrelated]] = _is_small_set(len(uncorrelated), len(columns))
                variable_group[is_separate] = LOW_DIMENSIONAL_GROUP
        return cls(torch.as_tensor(variable_group[variable_index][None], device=device), int(variable_group.max()) + 1)

    def get_columns(self, group: int) -> Tensor:
        """Return the indices of the first task's columns in `group`."""
        return (self.group_index[0] == group).nonzero()[:, 0]

    @cached_property
    def membership(self) -> Tensor:
        """(tasks, groups, columns): 1 if the column is in the group, otherwise 0."""
        return (self.group_index[:, None] == self._group_range[:, None]).float()

    @cached_property
    def group_one_hot(self) -> Tensor:
        """(tasks, columns, groups): the transpose of `membership`, with ungrouped columns assigned to group 0."""
        return (self.group_index.clamp(min=0)[..., None] == self._group_range).float()

    @cached_property
    def column_mask(self) -> Tensor:
        """(tasks, columns): 1 for a member of any group, otherwise 0."""
        return self.membership.sum(1)

    def sum_by_group(self, values: Tensor) -> Tensor:
        """Sum `values` (tasks, columns) to (tasks, groups, 1)."""
        return (self.membership * values[:, None]).sum(2, keepdim=True)

    def broadcast_to_columns(self, values: Tensor) -> Tensor:
        """Give each column its group's entry of `values` (tasks, groups, n): (tasks, columns or 1, n)."""
        return values if self.group_count == 1 else self.group_one_hot.to(values.dtype) @ values

    @property
    def _group_range(self) -> Tensor:
        return torch.arange(self.group_count, device=self.group_index.device)


def _count_distinct_values(x: np.ndarray, row_mask: np.ndarray) -> np.ndarray:
    """Return each column's cardinality. Unlike a fraction of ties, it does not change when a row is split."""
    tiles = (np.sort(x[columns].compress(row_mask, 1)) for columns in split_range(len(x), CELLS_PER_TILE // x.shape[1]))
    return 1 + np.concatenate([np.count_nonzero(tile[:, 1:] > tile[:, :-1], axis=1) for tile in tiles])


def _count_similar_variables(cardinality: np.ndarray, is_grouped: np.ndarray) -> np.ndarray:
    """Return, for each variable, the number of grouped variables within CARDINALITY_RATIO of its cardinality."""
    ordered = np.sort(cardinality[is_grouped])
    first_similar = np.searchsorted(ordered, cardinality / CARDINALITY_RATIO, "right")
    return np.searchsorted(ordered, cardinality * CARDINALITY_RATIO) - first_similar


def _is_small_set(size: np.ndarray | int, group_size: int) -> np.ndarray:
    """Return whether a set of `size` variables is small enough to separate from a group; see MIN_GROUP_SIZE_RATIO."""
    return np.logical_and(size * MIN_GROUP_SIZE_RATIO <= group_size, size < MIN_GROUP_SIZE)


def _find_uncorrelated(x: np.ndarray) -> np.ndarray:
    """Return a mask of the columns of `x` (columns, rows) that correlate with the others no more than by chance.

    With standardized columns z of unit norm, a column's sum of squared correlations is z'Gz, where G = sum of zz' over
    the others. For an independent normal column, the eigenvalues of G give its mean and variance. Only distinct rows
    count, so that splitting a row changes nothing. `x` is overwritten.
    """
    np.copyto(x, np.nan, where=np.isnan(x))  # one bit pattern for every missing value
    distinct_rows = np.flatnonzero(~pd.Index([hash(row.tobytes()) for row in x.T]).duplicated())
    z = x if len(distinct_rows) == x.shape[1] else x[:, distinct_rows]
    _standardize_in_place(z)
    _standardize_in_place(z.clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE, out=z))
    z /= np.sqrt(z.shape[1])
    if len(z) > z.shape[1]:  # the smaller Gram matrix is cheaper
        sums = np.einsum("cr,cr->c", z @ (z.T @ z), z, dtype=float)
    else:
        sums = np.square(z @ z.T).sum(1, dtype=float)
    dimensions = z.shape[1] - 1
    eigenvalue_mean, eigenvalue_mean_square = (len(z) - 1) / dimensions, sums.sum() / dimensions
    null_std = np.sqrt(2 * max(eigenvalue_mean_square - eigenvalue_mean**2, 0) / (dimensions + 2))
    return sums - 1 <= eigenvalue_mean + MAX_UNCORRELATED_Z * null_std


def _standardize_in_place(x: np.ndarray) -> None:
    """Give each column of `x` (columns, rows) mean 0 and variance 1, with missing values set to the mean."""
    is_observed = ~np.isnan(x)
    x -= x.mean(1, float, keepdims=True, where=is_observed)
    x[~is_observed] = 0
    x /= np.sqrt(np.einsum("cr,cr->c", x, x, dtype=float) / x.shape[1])[:, None]
