"""The default recipe's passes as CUDA graphs, captured once per padded shape and replayed on concurrent streams.

A pass is thousands of small kernels. Replaying removes the host's launch overhead, and concurrent streams fill the GPU
even when each group holds few tasks, so a step can mix many shapes.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from survpfn.common.errors import InputError, RunError
from survpfn.data.tasks import TaskGroup
from survpfn.model.additive_cox.precision import force_full_precision
from survpfn.model.weights import RecipeNetwork
from survpfn.train.config import TrainConfig
from survpfn.train.default_loss import TaskShape, count_cost_cells
from survpfn.train.objective import Objective, PreparedGroup, propagate_nonfinite

MIN_SHAPE = TaskShape(columns=4, context=64, queries=64)
STREAM_COUNT = 8  # CUDA's default number of hardware queues
# A replay always computes its full capacity. The prior makes groups of large tasks smaller, and so does this budget.
MAX_GRAPH_TASKS, PADDED_CELLS_PER_TASK = 512, 32_000


def validate_graph_support(config: TrainConfig, device: torch.device) -> None:
    if config.recipe != "default":
        raise InputError(f"--cuda-graphs requires the default recipe, got --recipe {config.recipe}.")
    if device.type != "cuda":
        raise InputError(f"--cuda-graphs needs a GPU, got device {device.type!r}. Leave the option out.")


def round_up_shape(columns: int, context: int, queries: int) -> TaskShape:
    """Round to powers of two, which reduces a store's thousands of shapes to under a hundred."""
    sizes = zip((columns, context, queries), MIN_SHAPE, strict=True)
    return TaskShape._make(max(1 << (size - 1).bit_length(), minimum) for size, minimum in sizes)


def _prepare_padded_group(prepare_batch: Callable[..., Any], group: TaskGroup) -> PreparedGroup:
    shape = round_up_shape(group.column_count, group.context_size, group.row_count - group.context_size)
    prepared = PreparedGroup.from_tasks(partial(prepare_batch, shape=shape), group)
    return replace(prepared, row_count=shape.context + shape.queries, column_count=shape.columns)


@dataclass(frozen=True)
class _CapturedPass:
    """A graph, and the static tensors that each replay reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: Any  # the recipe's named tuple
    task_mask: Tensor  # (capacity,), False for a repeated task that only fills the graph
    output: Tensor  # the summed loss, followed by its flattened gradient


class _GraphStream:
    """Graphs that replay one at a time, and so can share a memory pool and a cuBLAS workspace."""

    def __init__(self, network: RecipeNetwork) -> None:
        self.stream, self.memory_pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        # Autograd ties a leaf tensor to one stream, so each stream gets new leaves over the same storage.
        self.network = deepcopy(network)
        self.network.load_state_dict(network.state_dict(), assign=True)
        self.total_output = network.borders.new_zeros(1 + sum(map(torch.numel, network.parameters())))
        self.passes: dict[tuple[int, ...], _CapturedPass] = {}


class GraphedObjective(Objective):
    """Gives the same losses and gradients as `Objective`, from groups that are padded to a few shapes."""

    def __init__(self, network: RecipeNetwork, config: TrainConfig, max_group_size: int) -> None:
        super().__init__(network, config)
        self.prepare_group = partial(_prepare_padded_group, self.loss.prepare_batch)
        self.parameters, self.max_group_size = list(network.parameters()), max_group_size
        self.memory_budget //= 2 * STREAM_COUNT  # each stream holds a pool, and the memory of its eager warm-up
        self.streams = [_GraphStream(network) for _ in range(STREAM_COUNT)]
        self.stream_indices: dict[tuple[int, ...], int] = {}

    def get_pass_size(self, group: PreparedGroup) -> int:
        cells = count_cost_cells(group.tensors.context.shape[2], group.column_count)
        cost_limit = max(1, self.max_group_size * PADDED_CELLS_PER_TASK // cells)
        return min(super().get_pass_size(group), cost_limit, self.max_group_size, MAX_GRAPH_TASKS)

    def compute_gradients(self, groups: Iterable[PreparedGroup], batch_size: int) -> Tensor:
        main_stream = torch.cuda.current_stream()
        for graph_stream in self.streams:
            graph_stream.total_output.zero_()
            graph_stream.stream.wait_stream(main_stream)
        for group in self.split_into_passes(groups):
            self._replay_pass(group)
        for graph_stream in self.streams:
            main_stream.wait_stream(graph_stream.stream)
        mean_output = torch.stack([graph_stream.total_output for graph_stream in self.streams]).sum(0) / batch_size
        gradients = mean_output[1:].split([parameter.numel() for parameter in self.parameters])
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)
        return mean_output[0]

    def _replay_pass(self, group: PreparedGroup) -> None:
        shape = (*group.tensors.context.shape[1:], group.row_count)
        graph_stream = self.streams[self.stream_indices.setdefault(shape, len(self.stream_indices) % STREAM_COUNT)]
        with torch.cuda.stream(graph_stream.stream):
            slots = torch.arange(self.get_pass_size(group), device=self.device)
            task_mask, task_indices = slots < len(group), slots % len(group)
            inputs = group.tensors._make(
                tensor.index_select(0, task_indices) for tensor in group.to(self.device).tensors
            )
            if shape not in graph_stream.passes:
                graph_stream.passes[shape] = self._capture_pass(graph_stream, inputs, task_mask)
            captured = graph_stream.passes[shape]
            torch._foreach_copy_([*captured.inputs, captured.task_mask], [*inputs, task_mask])
            captured.graph.replay()
            graph_stream.total_output += captured.output

    def _capture_pass(self, graph_stream: _GraphStream, inputs: Any, task_mask: Tensor) -> _CapturedPass:
        # CUDA's libraries initialise on first use, which a graph cannot capture.
        self._run_pass(graph_stream.network, inputs, task_mask)
        graph = torch.cuda.CUDAGraph()
        try:
            # In the default mode, the loader's pinning of memory on another thread would invalidate the capture.
            with torch.cuda.graph(graph, graph_stream.memory_pool, graph_stream.stream, "thread_local"):
                output = self._run_pass(graph_stream.network, inputs, task_mask)
        except RuntimeError as error:
            raise RunError(f"A CUDA graph could not be captured: {error}\nResume without --cuda-graphs.") from error
        return _CapturedPass(graph, inputs, task_mask, output)

    @force_full_precision()
    def _run_pass(self, network: RecipeNetwork, inputs: Any, task_mask: Tensor) -> Tensor:
        loss = (self.compute_task_losses(network, inputs) * task_mask).sum()
        gradients = torch.autograd.grad(propagate_nonfinite(loss), list(network.parameters()), materialize_grads=True)
        return torch.cat([loss.detach()[None], *(gradient.flatten() for gradient in gradients)])
