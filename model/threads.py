"""Thread limits and the thread pool of a fit or a prediction.

Long tables are split into tiles, which pool threads take from a queue; a thread on a busy core just takes fewer.
Torch's intra-op threads run the work that cannot be split. They synchronize after every operation, so one on a busy
core blocks the others for a whole time slice, and two can be many times slower than one. They get only the idle cores.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Self

import joblib
import psutil
import torch
from threadpoolctl import ThreadpoolController

SAMPLING_SECONDS = 0.1  # the system reports CPU times in hundredths of a second
MIN_INTRA_OP_SECONDS = 0.5  # for shorter work, sampling the CPU usage costs more than the threads save
IDLE_TOLERANCE = 0.25  # a core with this much other load counts as free; another two-thread process takes 0.67 or more
MIN_POOL_SECONDS = 0.05  # shorter work mostly holds the GIL
ROWS_PER_TILE = 2**14  # a tile's temporaries stay in the cache, and its sums stay exact in float32
MAX_POOL_SIZE = 8  # more threads would mostly wait for the GIL, each holding a tile's memory

_blas_lock = threading.Lock()
_active_pool: ContextVar[tuple[ThreadPoolExecutor | None, int]] = ContextVar("active_pool", default=(None, 1))

if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from a thread that it does not have
    os.register_at_fork(
        before=_blas_lock.acquire, after_in_parent=_blas_lock.release, after_in_child=_blas_lock.release
    )


def get_usable_cores() -> list[int]:
    """Return the indices of the cores that this process may run on."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


@dataclass(frozen=True)
class CpuUsage:
    """Counters in seconds, each from an arbitrary origin."""

    wall_seconds: float
    available_seconds: float  # that the usable cores spent idle or on this process

    @classmethod
    def read_counters(cls) -> Self:
        cpu_times, core_indices = psutil.cpu_times(percpu=True), get_usable_cores()
        # A container may renumber its cores.
        cores = [cpu_times[index] for index in core_indices] if len(cpu_times) > len(core_indices) else cpu_times
        idle_seconds = sum(core.idle + getattr(core, "iowait", 0) for core in cores)
        return cls(time.monotonic(), idle_seconds + time.process_time())

    def count_free_cores(self, before: CpuUsage) -> int:
        """Return the mean number of cores that were idle or used by this process since `before`. The minimum is 1."""
        mean_count = (self.available_seconds - before.available_seconds) / (self.wall_seconds - before.wall_seconds)
        return max(int(mean_count + IDLE_TOLERANCE), 1)


@contextmanager
def limit_threads(seconds: float, tile_count: float = 1) -> Iterator[None]:
    """Set thread limits and start a pool, for about `seconds` of single-core work in `tile_count` tiles.

    The caller's limits are never raised, and are restored on exit.
    """
    openmp, blas = _get_thread_controllers()
    max_threads = min(torch.get_num_threads(), joblib.cpu_count()) if seconds >= MIN_POOL_SECONDS else 1
    intra_op_threads = max_threads if seconds / max(tile_count, 1) >= MIN_INTRA_OP_SECONDS else 1
    if intra_op_threads > 1:
        before = CpuUsage.read_counters()
        time.sleep(SAMPLING_SECONDS)
        intra_op_threads = min(intra_op_threads, CpuUsage.read_counters().count_free_cores(before))
    with openmp.limit(limits=intra_op_threads), ExitStack() as cleanup:
        # BLAS threads would busy-wait beside torch's. Their limit is process-wide, so only the first of overlapping
        # callers may set it: a later one would restore a limit of 1.
        with _blas_lock:
            if any(library["num_threads"] > 1 for library in blas.info()):
                cleanup.enter_context(blas.limit(limits=1))
        if max_threads > 1:
            pool_size = min(max_threads, MAX_POOL_SIZE)
            pool = cleanup.enter_context(ThreadPoolExecutor(pool_size, initializer=_initialize_worker))
            cleanup.enter_context(_active_pool.set((pool, pool_size)))
        yield


def split_range(length: int, step: int) -> list[slice]:
    """Return consecutive slices of `step` items (at least 1) that cover range(length)."""
    step = max(step, 1)
    return [slice(start, start + step) for start in range(0, length, step)]


def split_into_tiles(row_count: int) -> list[slice]:
    """Return tiles of equal length: one for a short table, else an even number so that two threads finish together."""
    pair_count = math.ceil(row_count / (2 * ROWS_PER_TILE))
    return split_range(
        row_count, math.ceil(row_count / (2 * pair_count)) if 2 * row_count > ROWS_PER_TILE else row_count
    )


def map_in_parallel[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Return `map(function, items)`, computed by the pool of `limit_threads`. The order, and so rounding, is kept."""
    pool, pool_size = _active_pool.get()
    if pool is None or len(items) < max(2, torch.get_num_threads()):  # intra-op threads then give more parallelism
        return map(function, items)
    pending, results, errors = iter(range(len(items))), dict[int, Result](), dict[int, Exception]()

    @torch.inference_mode()  # the mode is thread-local
    def process_pending_items() -> None:
        for index in pending:
            try:
                results[index] = function(items[index])
            except Exception as error:
                errors[index] = error
                deque(pending, 0)  # exhausts the iterator, so that no further item starts

    # One future per thread, since waking the caller for each item would cost as much as a short item.
    try:
        for future in [pool.submit(process_pending_items) for _ in range(min(pool_size, len(items)))]:
            future.result()
    finally:
        deque(pending, 0)  # after KeyboardInterrupt
    if errors:
        raise errors[min(errors)]  # the one that a sequential run would raise
    return map(results.pop, range(len(items)))


def run_in_parallel[Item](function: Callable[[Item], object], items: Sequence[Item]) -> None:
    """Call `function` on each of `items` for its side effects, as `map_in_parallel` does."""
    for _ in map_in_parallel(function, items):
        pass


def _initialize_worker() -> None:
    """Disable nested parallelism in a pool thread."""
    _active_pool.set((None, 1))
    torch.get_num_threads()  # torch sets a thread's limit at its first use
    _get_thread_controllers()[0].limit(limits=1)


@cache
def _get_thread_controllers() -> tuple[ThreadpoolController, ThreadpoolController]:
    controller = ThreadpoolController()
    return controller.select(user_api="openmp"), controller.select(user_api="blas")
