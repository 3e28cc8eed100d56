"""The processes of one run: a single one, or several started by torchrun."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from survpfn.model.threads import get_usable_cores

MAX_LOADER_WORKERS = 16  # each holds a shard in shared memory


@dataclass(frozen=True)
class ProcessGroup:
    rank: int
    world_size: int
    device: torch.device

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def count_loader_workers(self) -> int:
        """Return the cores left for loading: a rank on a GPU reserves two, and one on the CPU needs them all."""
        core_count = len(get_usable_cores()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return min(max(core_count - 2, 0), MAX_LOADER_WORKERS) if self.device.type == "cuda" else 0

    def reduce_max(self, *values: float) -> list[float]:
        """Return each value's maximum over ranks. Ranks that disagreed on the time or on stopping would deadlock."""
        return self._reduce_on_host(values, "MAX")

    def reduce_sum(self, *values: float) -> list[float]:
        return self._reduce_on_host(values, "SUM")

    def sum_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Replace each parameter's gradient with its sum over ranks, in one collective operation."""
        if self.world_size == 1:
            return
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        flat_gradient = parameters_to_vector(gradients)
        distributed.all_reduce(flat_gradient)
        vector_to_parameters(flat_gradient, gradients)

    def _reduce_on_host(self, values: tuple[float, ...], operation: str) -> list[float]:
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)  # on the host, to avoid synchronising a GPU
        distributed.all_reduce(tensor, getattr(distributed.ReduceOp, operation))
        return tensor.tolist()


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def join_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    if get_world_size() == 1:
        yield ProcessGroup(0, 1, device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(distributed.get_rank(), get_world_size(), device)
    finally:
        distributed.destroy_process_group()
