"""Synthetic survival tasks, in groups of equal shape."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Literal, Self

import numpy as np

Prior = Literal["default", "paper"]
# Increment a prior's revision whenever its output changes, so that a store never mixes two revisions.
PRIOR_REVISIONS = {"default": 2, "paper": 1}
GRID_SIZE = 32
FRAILTY_TERM_INDEX = 2  # the index of the default prior's term whose loadings are unobserved standard normal noise
# The censoring curve of the paper's Equation 3 can reach zero before a query's event; the paper leaves that undefined.
MIN_CENSORING_SURVIVAL = 0.05


@dataclass(frozen=True)
class TaskGroup:
    """Tasks of equal shape. In each, the first `context` rows are the training cohort and the rest are queries.

    The names of the array fields are also the array names in a store.
    """

    prior: Prior
    context_size: int
    x: np.ndarray  # (tasks, columns, rows), NaN where missing
    variable: np.ndarray  # (tasks, columns): the one-hot columns of a factor have the same variable index
    categorical: np.ndarray  # (tasks, columns)
    entry: np.ndarray  # (tasks, rows)
    time: np.ndarray  # (tasks, rows)
    event: np.ndarray  # (tasks, rows)
    true_time: np.ndarray  # (tasks, rows): before censoring; infinite after the end of a default task's study
    risk: np.ndarray  # (tasks, rows)
    grid: np.ndarray  # (tasks, GRID_SIZE): the times at which the true curves are known
    recorded: np.ndarray  # (tasks, GRID_SIZE): the grid time is a multiple of the task's time resolution
    loadings: np.ndarray  # (tasks, terms, rows)
    curves: np.ndarray  # (tasks, GRID_SIZE, terms)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, tasks: slice) -> Self:
        return replace(self, **{name: getattr(self, name)[tasks] for name in ARRAY_FIELDS})

    @property
    def row_count(self) -> int:
        return self.x.shape[2]

    @property
    def column_count(self) -> int:
        return self.x.shape[1]

    def compute_true_cumulative_hazard(self, rows: slice = slice(None)) -> np.ndarray:
        """Return the true cumulative hazard (tasks, GRID_SIZE, rows) of `rows` at the grid times."""
        return compute_cumulative_hazard(self.prior, self.curves, self.loadings[..., rows])

    def permute_rows(self, rng: np.random.Generator) -> Self:
        """Return the same tasks with their rows permuted, which gives a new split into context and queries."""
        if self.entry.any():  # left-truncated rows are selected for survival, so they would be biased queries
            return self
        order = rng.permutation(self.row_count)
        return replace(self, **{name: getattr(self, name).take(order, -1) for name in ROW_ARRAY_FIELDS})


ARRAY_FIELDS = tuple(field.name for field in fields(TaskGroup) if field.type is np.ndarray)
ROW_ARRAY_FIELDS = ("x", "entry", "time", "event", "true_time", "risk", "loadings")  # those whose last axis is rows


def take_first_tasks(groups: Iterable[TaskGroup], count: int) -> list[TaskGroup]:
    """Return the groups that hold the first `count` tasks, truncating the last one."""
    selected_groups = []
    for group in groups:
        selected_groups.append(group[:count])
        count -= len(selected_groups[-1])
        if not count:
            break
    return selected_groups


def compute_cumulative_hazard(prior: Prior, curves: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Return the cumulative hazard (tasks, GRID_SIZE, rows).

    `curves @ loadings` is the log hazard of each step (default prior) or the log cumulative hazard (paper's prior).
    """
    hazard = np.exp(np.clip(curves @ loadings, -40, 12))
    if prior == "default":
        for step in range(1, GRID_SIZE):  # several times faster than cumsum over a middle axis
            hazard[:, step] += hazard[:, step - 1]
    return hazard
