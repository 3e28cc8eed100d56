"""Each recipe's training loss, and its gradient over the task groups of one step."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from survpfn.data.tasks import TaskGroup
from survpfn.model.weights import RecipeNetwork
from survpfn.train import default_loss, paper_loss
from survpfn.train.config import TrainConfig

CPU_MEMORY_BUDGET = 3 * 2**30  # bytes for one pass
GPU_MEMORY_FRACTION = 0.6  # for one pass; the rest covers fragmentation and the error of the memory estimates


@dataclass(frozen=True)
class PreparedGroup:
    """Tasks of one shape. `tensors` is the named tuple that the recipe's loss takes; each field has tasks first."""

    tensors: Any
    row_count: int
    column_count: int

    @classmethod
    def from_tasks(cls, prepare_batch: Callable[[TaskGroup], Any], group: TaskGroup) -> Self:
        arrays = cls(prepare_batch(group), group.row_count, group.column_count)
        return arrays._map_tensors(lambda array: torch.from_numpy(np.require(array, requirements=["C", "W"])))

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, tasks: slice) -> Self:
        return self._map_tensors(lambda tensor: tensor[tasks])

    def pin_memory(self) -> Self:
        return self._map_tensors(lambda tensor: tensor.pin_memory())

    def to(self, device: torch.device) -> Self:
        """Copy to `device`. From pinned memory, the copies overlap with the GPU's work."""
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def _map_tensors(self, transform: Callable[[Any], Tensor]) -> Self:
        return type(self)(self.tensors._make(map(transform, self.tensors)), self.row_count, self.column_count)


@dataclass(frozen=True)
class RecipeLoss:
    prepare_batch: Callable[[TaskGroup], Any]  # NumPy only, so that it can run in the loader
    compute_task_losses: Callable[[Any, Any], Tensor]  # (network, prepared tensors) -> one loss per task
    estimate_max_tasks: Callable[[int, int, int], int]  # (row_count, column_count, memory_budget) -> tasks per pass


def _create_default_loss(network: RecipeNetwork, _config: TrainConfig) -> RecipeLoss:
    prepare_batch = partial(default_loss.prepare_batch, borders=network.borders.numpy(force=True))
    return RecipeLoss(prepare_batch, default_loss.compute_task_losses, default_loss.estimate_max_tasks)


def _create_paper_loss(network: RecipeNetwork, config: TrainConfig) -> RecipeLoss:
    return RecipeLoss(
        partial(paper_loss.prepare_batch, config=config),
        partial(paper_loss.compute_task_losses, config=config),
        partial(paper_loss.estimate_max_tasks, network.settings),
    )


LOSS_FACTORIES = {"default": _create_default_loss, "paper": _create_paper_loss}


class Objective:
    """Eager forward and backward passes through `network`, each within the device's memory."""

    def __init__(self, network: RecipeNetwork, config: TrainConfig) -> None:
        self.network, self.device = network, network.borders.device
        self.loss = LOSS_FACTORIES[config.recipe](network, config)
        self.prepare_group: Callable[[TaskGroup], PreparedGroup] = partial(
            PreparedGroup.from_tasks, self.loss.prepare_batch
        )
        self.on_gpu = self.device.type == "cuda"
        self.memory_budget = CPU_MEMORY_BUDGET
        if self.on_gpu:
            self.memory_budget = int(GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(self.device).total_memory)

    def get_pass_size(self, group: PreparedGroup) -> int:
        return max(1, self.loss.estimate_max_tasks(group.row_count, group.column_count, self.memory_budget))

    def split_into_passes(self, groups: Iterable[PreparedGroup]) -> list[PreparedGroup]:
        passes = []
        for group in groups:
            size = self.get_pass_size(group)
            passes += [group[first : first + size] for first in range(0, len(group), size)]
        return passes

    def compute_loss(self, group: PreparedGroup) -> Tensor:
        """Return the sum of the tasks' losses."""
        return self.compute_task_losses(self.network, group.to(self.device).tensors).sum()

    def compute_task_losses(self, network: RecipeNetwork, tensors: Any) -> Tensor:
        # A CUDA graph cannot hold autocast's cache, and a pass casts each weight about once anyway.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.on_gpu, cache_enabled=False):
            return self.loss.compute_task_losses(network, tensors)

    def compute_gradients(self, groups: Iterable[PreparedGroup], batch_size: int) -> Tensor:
        """Return the summed loss over `batch_size`, and put its gradient in the parameters' empty `grad`."""
        total_loss = torch.zeros((), device=self.device)
        for group in self.split_into_passes(groups):
            loss = self.compute_loss(group) / batch_size
            propagate_nonfinite(loss).backward()
            total_loss += loss.detach()
        return total_loss


def propagate_nonfinite(loss: Tensor) -> Tensor:
    """Return `loss` with a NaN gradient if it is not finite: the optimiser checks only the gradient."""
    return loss * (1 + 0 * loss.detach())
