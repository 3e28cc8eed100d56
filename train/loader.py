"""Streams a store's tasks in an order that depends only on the seed, with bounded memory."""

import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, Dataset

from survpfn.common.errors import SurvPFNError
from survpfn.data.store.store import Store
from survpfn.data.tasks import TaskGroup

type Shard = list[Any]  # task groups as `prepare` returns them; each supports `len` and slicing


def _identity(value: Any) -> Any:
    return value


def stream_batches(
    store: Store,
    shard_count: int,
    batch_size: int,
    seed: int,
    stream_count: int,
    rank_streams: Sequence[int],
    first_step: int = 0,
    *,
    prepare: Callable[[TaskGroup], Any] = _identity,
    worker_count: int = 0,
    pin_memory: bool = False,
) -> Generator[list[Any]]:
    """Yield this rank's task groups for every step from `first_step` on, indefinitely.

    The shuffled shards go round-robin to `stream_count` streams, and a step takes equally many tasks from each. So a
    step holds the same tasks for any number of ranks, and resuming needs only the step number. `shard_count` is fixed
    when a run starts, so that extending the store does not change a resumed run. Shards are read and prepared by
    `worker_count` processes, or by one thread if that is 0.
    """
    tasks_per_stream = batch_size // stream_count
    first_round, skipped_tasks = divmod(first_step * tasks_per_stream, store.config["shard_tasks"])
    positions = (index * stream_count + stream for index in count(first_round) for stream in rank_streams)
    shards = _load_shards(_ShuffledShards(store, shard_count, seed, prepare), positions, worker_count, pin_memory)
    executor = ThreadPoolExecutor(1)
    prefetched = [executor.submit(next, shards) for _ in rank_streams]
    queues: list[deque[Shard]] = [deque() for _ in rank_streams]

    def iterate_groups(stream_queue: deque[Shard]) -> Iterator[Any]:
        while True:
            if not stream_queue:
                for index, queue in enumerate(queues):
                    queue.append(prefetched[index].result())
                    prefetched[index] = executor.submit(next, shards)
            yield from stream_queue.popleft()

    streams = [_batch_tasks(_skip_tasks(iterate_groups(queue), skipped_tasks), tasks_per_stream) for queue in queues]
    try:
        for stream_groups in zip(*streams, strict=True):
            yield [group for groups in stream_groups for group in groups]
    finally:
        executor.shutdown(cancel_futures=True)
        shards.close()


@dataclass(frozen=True)
class _ShuffledShards(Dataset):
    """The training shards, in a new random order in each epoch."""

    store: Store
    shard_count: int
    seed: int
    prepare: Callable[[TaskGroup], Any]

    def __getitem__(self, position: int) -> Shard | Exception:
        epoch, offset = divmod(position, self.shard_count)
        index = 1 + int(np.random.default_rng([self.seed, epoch]).permutation(self.shard_count)[offset])
        try:
            groups, rng = self.store.read_shard(index), np.random.default_rng([self.seed, epoch, index])
        except (SurvPFNError, OSError) as error:
            return error  # if raised, torch would put the worker's traceback into the message
        if epoch:  # a repeated task gets new context rows, which makes it nearly a new task
            groups = [groups[i].permute_rows(rng) for i in rng.permutation(len(groups))]
        return [self.prepare(group) for group in groups]


def _load_shards(
    dataset: _ShuffledShards, positions: Iterator[int], worker_count: int, pin_memory: bool
) -> Generator[Shard]:
    # Spawned, since neither CUDA nor zarr's event loop survives a fork.
    options: dict[str, Any] = {"multiprocessing_context": "spawn", "prefetch_factor": 1} if worker_count else {}
    for shard in DataLoader(
        dataset,
        batch_size=None,
        sampler=positions,
        collate_fn=_identity,
        num_workers=worker_count,
        worker_init_fn=_initialize_worker,
        generator=torch.Generator(),  # leaves the global random state unchanged
        **options,
    ):
        if isinstance(shard, Exception):
            raise shard
        yield [group.pin_memory() for group in shard] if pin_memory else shard


def _initialize_worker(_worker_id: int) -> None:
    threadpool_limits(1)
    # Ctrl-C and a cluster's SIGTERM reach every process of a job, but the trainer must save before its workers exit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def _skip_tasks(groups: Iterator[Any], task_count: int) -> Iterator[Any]:
    for group in groups:
        if task_count < len(group):
            yield group[task_count:]
        task_count = max(0, task_count - len(group))


def _batch_tasks(groups: Iterator[Any], batch_size: int) -> Iterator[list[Any]]:
    """Yield lists of groups with exactly `batch_size` tasks in total, splitting a group where needed."""
    batch, remaining = [], batch_size
    for group in groups:
        while len(group):
            batch.append(group[:remaining])
            group, remaining = group[remaining:], remaining - len(batch[-1])
            if not remaining:
                yield batch
                batch, remaining = [], batch_size
