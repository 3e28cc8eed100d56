"""The default recipe's loss, equation (12) of docs/method.md: divergence from each query's true survival curve.

`prepare_batch` is NumPy and runs in the loader. `compute_task_losses` never synchronises, so a CUDA graph can hold it.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from survpfn.data.tasks import FRAILTY_TERM_INDEX, TaskGroup, compute_cumulative_hazard
from survpfn.model.additive_cox.groups import ColumnGroups
from survpfn.model.additive_cox.likelihood import TransformedOutcome
from survpfn.model.additive_cox.network import AdditiveCoxNetwork
from survpfn.model.additive_cox.precision import force_full_precision
from survpfn.model.additive_cox.time_transform import NelsonAalenTransform
from survpfn.stats.follow_up import get_min_risk_set_size
from survpfn.stats.kaplan_meier import count_at_risk

# The weights of tasks and queries. All were tuned on simulations with known truth.
MIN_EVENT_FRACTION, RARE_OUTCOME_POWER = 0.01, 0.7  # divergences shrink with the fraction of rows that have an event
TYPICAL_CELLS, SIZE_WEIGHT_RANGE = 12_000, (0.7, 4)  # large tasks cost more, and so are sampled less often
MAX_WEIGHTED_COLUMNS = 128
RARITY_POWER, MAX_SQUARED_Z = 0.75, 150

ROW_OVERHEAD_COLUMNS = 16  # a row's fixed cost equals that of this many columns
# Activations saved for the backward pass at the preset's size, as measured, plus half for temporaries.
BYTES_PER_ROW, BYTES_PER_CELL, BYTES_PER_COLUMN = 6000, 60, 45_000

MIN_HAZARD, MAX_HAZARD = 1e-7, 30  # cumulative; outside this range, survival is 1 or 0 in float32
DIVERGENCE_OFFSET = 1e-3  # keeps the gradient of the square root finite at a divergence of 0
LOSS_SCALE = 0.3  # the optimiser's clipping threshold assumes it
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
QUADRATURE = np.stack([_NODES, _WEIGHTS / _WEIGHTS.sum()], 1).tolist()


class TaskShape(NamedTuple):
    columns: int
    context: int
    queries: int


class DefaultBatch(NamedTuple):
    """Arrays or tensors, each with tasks as its first axis. Padding changes no task's loss."""

    context: Any  # (columns, context), in float16 as stored; NaN where missing or padded
    queries: Any  # (columns, queries), likewise
    variable: Any  # (columns,)
    column_mask: Any  # (columns,), 0 for padding
    query_mask: Any  # (1, queries), likewise
    edges: Any  # this and the next two are a ClockedOutcome; padded rows have a case weight of 0
    durations: Any
    risk_intervals: Any
    exposure: Any  # (GRID, bins): transformed time in each bin, from the curve's start to each grid time
    true_hazard: Any  # (GRID, queries), cumulative over the same windows
    time_weight: Any  # (GRID,)


def count_cost_cells(row_count: int, column_count: int) -> int:
    return row_count * (column_count + ROW_OVERHEAD_COLUMNS)


def estimate_max_tasks(row_count: int, column_count: int, memory_budget: int) -> int:
    """Return how many tasks of this shape one pass can hold in `memory_budget` bytes."""
    task_bytes = row_count * (BYTES_PER_ROW + column_count * BYTES_PER_CELL) + column_count * BYTES_PER_COLUMN
    return memory_budget // task_bytes


def prepare_batch(group: TaskGroup, borders: np.ndarray, shape: TaskShape | None = None) -> DefaultBatch:
    """Return each task's inputs and targets for a network with these bin `borders`, padded to `shape`."""
    context_size = group.context_size
    entry, time, event = group.entry[:, :context_size], group.time[:, :context_size], group.event[:, :context_size]
    transforms = [NelsonAalenTransform.fit(*task) for task in zip(entry, time, event, strict=True)]
    outcomes = [
        TransformedOutcome.from_arrays(transform, borders, entry[task], time[task], event[task])
        for task, transform in enumerate(transforms)
    ]
    edges, durations, risk_intervals = (np.array(field) for field in zip(*outcomes, strict=True))

    grid_hazard = np.array([transform(grid) for transform, grid in zip(transforms, group.grid, strict=True)])
    risk_set_sizes = np.array([count_at_risk(*task) for task in zip(entry, time, group.grid, strict=True)])
    start_index = _find_start_indices(entry, risk_set_sizes, group.recorded)
    start_hazard = np.take_along_axis(np.pad(grid_hazard, ((0, 0), (1, 0))), start_index, 1)
    exposure = np.diff(np.clip(edges[:, None], start_hazard[..., None], grid_hazard[..., None]))
    true_hazard = np.pad(_marginalize_frailty(group), ((0, 0), (1, 0), (0, 0)))
    true_hazard = np.maximum(true_hazard[:, 1:] - np.take_along_axis(true_hazard, start_index[..., None], 1), 0)

    # A time's weight falls with the censored fraction; rare outcomes and large tasks have larger weights.
    weight = np.sqrt(np.minimum(risk_set_sizes / context_size * np.exp(np.minimum(grid_hazard, MAX_HAZARD)), 1))
    weight *= group.recorded & (np.arange(grid_hazard.shape[1]) >= start_index) & event.any(1, keepdims=True)
    weight /= np.maximum(weight.sum(1, keepdims=True), 1)
    weight /= np.maximum(-np.expm1(-grid_hazard[:, -1:]), MIN_EVENT_FRACTION) ** RARE_OUTCOME_POWER
    cells = count_cost_cells(context_size, min(group.column_count, MAX_WEIGHTED_COLUMNS))
    weight *= np.clip(np.sqrt(cells / TYPICAL_CELLS), *SIZE_WEIGHT_RANGE)

    columns, context, queries = shape or (group.column_count, context_size, group.row_count - context_size)
    variable = np.tile(np.arange(columns), (len(group), 1))
    variable[:, : group.column_count] = group.variable
    return DefaultBatch(
        context=_pad_last_axes(group.x[..., :context_size], columns, context, fill=np.nan, dtype=np.float16),
        queries=_pad_last_axes(group.x[..., context_size:], columns, queries, fill=np.nan, dtype=np.float16),
        variable=variable,
        column_mask=_pad_last_axes(np.ones(group.variable.shape), columns),
        query_mask=_pad_last_axes(np.ones_like(true_hazard[:, :1]), queries),
        edges=edges,
        durations=durations,
        risk_intervals=_pad_last_axes(risk_intervals, context),
        exposure=exposure.astype(np.float32),
        true_hazard=_pad_last_axes(true_hazard, queries),
        time_weight=weight.astype(np.float32),
    )


@force_full_precision()
def compute_task_losses(network: AdditiveCoxNetwork, batch: DefaultBatch) -> Tensor:
    """Return one loss per task, from tensors on the network's device."""
    batch = batch._replace(context=batch.context.float(), queries=batch.queries.float())
    with torch.autocast(batch.context.device.type, enabled=False):
        risk_sets = network.build_risk_sets(batch.edges, batch.durations, batch.risk_intervals)
    cohort, _ = network.condition(
        batch.context, batch.variable, risk_sets, ColumnGroups.from_column_mask(batch.column_mask)
    )
    log_ratio = network.predict(cohort, batch.queries)
    with torch.autocast(batch.context.device.type, enabled=False):
        predicted_hazard = batch.exposure @ log_ratio.exp()
    by_time = (compute_divergence(predicted_hazard, batch.true_hazard) * _compute_query_weights(batch)).sum(2)
    # Without the square root, noisy tasks would dominate the gradient of those that can be solved almost exactly.
    return LOSS_SCALE * ((by_time * batch.time_weight).sum(1) + DIVERGENCE_OFFSET).sqrt()


def compute_divergence(predicted_hazard: Tensor, true_hazard: Tensor) -> Tensor:
    """Return the binary KL divergence between the survival probabilities of two cumulative hazards."""
    hazard, survival = predicted_hazard.clamp(min=MIN_HAZARD), torch.exp(-true_hazard)
    cross_entropy = survival * hazard.clamp(max=MAX_HAZARD) - (1 - survival) * torch.log(-torch.expm1(-hazard))
    return cross_entropy - torch.special.entr(survival) - torch.special.entr(1 - survival)


def _compute_query_weights(batch: DefaultBatch) -> Tensor:
    """Return (tasks, 1, queries) weights that sum to 1, larger for a query with a rare flag or an extreme value.

    Such rows are too few to be learnt otherwise. Weights that depend on the covariates alone do not move the optimum.
    """
    x = torch.cat([batch.context, batch.queries], 2)
    squared = (x - x.nanmean(2, keepdim=True)) ** 2
    squared_z = (squared[..., batch.context.shape[2] :] / (squared.nanmean(2, keepdim=True) + 1e-9)).nan_to_num(0)
    weight = (1 + squared_z.amax(1, keepdim=True).clamp(max=MAX_SQUARED_Z)) ** RARITY_POWER * batch.query_mask
    return weight / weight.sum(2, keepdim=True)


def _pad_last_axes(array: np.ndarray, *sizes: int, fill: float = 0, dtype: type = np.float32) -> np.ndarray:
    padded: np.ndarray = np.full((*array.shape[: -len(sizes)], *sizes), fill, dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _marginalize_frailty(group: TaskGroup) -> np.ndarray:
    """Return the queries' cumulative hazards with the frailty integrated out: the same optimum, with less noise."""
    loadings = group.loadings[..., group.context_size :].copy()
    loadings[:, FRAILTY_TERM_INDEX] = 0
    hazard, scale = (
        compute_cumulative_hazard("default", group.curves, loadings),
        group.curves[..., FRAILTY_TERM_INDEX, None],
    )
    survival = sum(weight * np.exp(-hazard * np.exp(scale * node)) for node, weight in QUADRATURE)
    return -np.log(np.clip(survival, 1e-30, 1))


def _find_start_indices(entry: np.ndarray, risk_set_sizes: np.ndarray, recorded: np.ndarray) -> np.ndarray:
    """Return the (tasks, 1) grid index at which curves start, as in `fit`: 0, or once enough rows have entered."""
    sizes = np.concatenate([(entry == 0).sum(1, keepdims=True), risk_set_sizes * recorded], 1)
    return np.argmax(sizes >= get_min_risk_set_size(sizes.max(1, keepdims=True)), 1, keepdims=True)
