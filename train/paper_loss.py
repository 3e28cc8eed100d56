"""The paper's losses (appendix B.3). Tensors are (tasks, queries); each loss is one number per task."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from survpfn.common.formats import Record
from survpfn.data.tasks import MIN_CENSORING_SURVIVAL, TaskGroup
from survpfn.model.paper.density import BucketDensity
from survpfn.model.paper.network import PaperNetwork
from survpfn.model.paper.time_transform import LogTimeTransform
from survpfn.stats.kaplan_meier import estimate_censoring_curve
from survpfn.train.config import TrainConfig

BYTES_PER_ACTIVATION = 107  # saved for the backward pass in float32, per cell, unit of width and layer
MAX_ATTENTION_BATCH = 65_535  # CUDA's limit on the blocks along a grid's later axes


class PaperBatch(NamedTuple):
    """Arrays from `prepare_batch`, or tensors for `compute_task_losses`."""

    categorical: Any  # (tasks, columns)
    event: Any  # (tasks, rows)
    x: Any  # (tasks, rows, columns)
    position: Any  # (tasks, rows), on the log axis
    true_position: Any  # (tasks, queries), as are the next two
    event_weight: Any
    risk: Any


def compute_native_loss(density: BucketDensity, position: Tensor, event: Tensor, event_weight: Tensor) -> Tensor:
    """Equation 3, where `event_weight` is 1 / G(t)."""
    observed = event_weight * density.compute_log_density(position[..., None])[..., 0]
    return -torch.where(event, observed, density.compute_log_survival(position[..., None])[..., 0]).mean(1)


def compute_oracle_loss(density: BucketDensity, true_position: Tensor) -> Tensor:
    """Equation 4."""
    return -density.compute_log_density(true_position[..., None])[..., 0].mean(1)


def compute_ranking_loss(mean_time: Tensor, risk: Tensor) -> Tensor:
    """Equation 5: the lower risk of each pair should have the longer predicted time."""
    comparable = risk[:, :, None] < risk[:, None]
    pair_losses = softplus(mean_time[:, None] - mean_time[:, :, None])
    return (pair_losses * comparable).sum((1, 2)) / comparable.sum((1, 2)).clamp(min=1)


def prepare_batch(group: TaskGroup, config: TrainConfig) -> PaperBatch:
    n = group.context_size
    axis = LogTimeTransform.fit(group.time[:, :n], group.event[:, :n])
    weight = _compute_inverse_censoring_weights(group) if config.ipcw else np.ones(group.time[:, n:].shape)
    arrays = (group.x.mT, axis(group.time), axis(group.true_time[:, n:]), weight, group.risk[:, n:])
    return PaperBatch(group.categorical, group.event, *(values.astype(np.float32) for values in arrays))


def compute_task_losses(network: PaperNetwork, batch: PaperBatch, config: TrainConfig) -> Tensor:
    n, loss = batch.x.shape[1] - batch.risk.shape[1], str(config.loss)
    context = network.condition(batch.x[:, :n], batch.categorical, batch.position[:, :n], batch.event[:, :n])
    density = network.predict(context, batch.x[:, n:])
    with torch.autocast(batch.x.device.type, enabled=False):
        if loss.startswith("O"):
            total = compute_oracle_loss(density, batch.true_position)
        else:
            total = compute_native_loss(density, batch.position[:, n:], batch.event[:, n:], batch.event_weight)
        return total + compute_ranking_loss(density.compute_mean(), batch.risk) if loss.endswith("R") else total


def estimate_max_tasks(settings: Record, row_count: int, column_count: int, memory_budget: int) -> int:
    """Return how many tasks of this shape one pass can hold, within `memory_budget` bytes and CUDA's grid limit."""
    cells_per_row = column_count + 2  # the network adds the event indicator and the target
    task_bytes = BYTES_PER_ACTIVATION * row_count * cells_per_row * settings["width"] * settings["depth"]
    return min(memory_budget // task_bytes, MAX_ATTENTION_BATCH // max(row_count, cells_per_row))


def _compute_inverse_censoring_weights(group: TaskGroup) -> np.ndarray:
    n = group.context_size
    survival = [estimate_censoring_curve(t[:n], e[:n])(t[n:]) for t, e in zip(group.time, group.event, strict=True)]
    return 1 / np.maximum(survival, MIN_CENSORING_SURVIVAL)
