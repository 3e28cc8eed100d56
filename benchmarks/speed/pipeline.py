"""Throughput of task generation, scheduling, loading and training."""

import os
import tempfile
import time
from itertools import islice

from survpfn.benchmarks.timing import measure_min_seconds
from survpfn.common.cluster import connect_client, submit_jobs
from survpfn.data.store.store import Store, StoreLocation
from survpfn.prior_gen.config import PriorConfig
from survpfn.prior_gen.generate import generate
from survpfn.prior_gen.shards import ShardJob, ShardResult, ensure_shard, sample_shard
from survpfn.train.config import TrainConfig
from survpfn.train.loader import stream_batches
from survpfn.train.loop import train

PACKAGE = "survpfn.prior_gen"
type PipelineResult = tuple[str, str, str]  # the table cells: workload, result, comparison


def measure_generation() -> list[PipelineResult]:
    results = []
    for label, config in (
        ("default tasks at 8 columns", PriorConfig(columns=8)),
        ("paper tasks", PriorConfig("paper")),
    ):
        with tempfile.TemporaryDirectory() as directory:
            start_time, row_count, shard_count = time.process_time(), 0, 6
            for index in range(shard_count):
                groups = sample_shard(config, index)
                StoreLocation(directory).write_shard(index, config.to_record(), groups)
                row_count += sum(group.time.size for group in groups)
            seconds = time.process_time() - start_time
        rates = f"{row_count / seconds:,.0f} rows, {shard_count * config.shard_tasks / seconds:,.0f} tasks"
        results.append((f"{label}, written, per CPU-second", rates, ""))
    return results


def measure_worker_scaling() -> list[PipelineResult]:
    rates, config, shard_count = [], PriorConfig(), 24
    for workers in (1, 2):
        with tempfile.TemporaryDirectory() as directory, connect_client(workers, None) as client:
            jobs = [ShardJob(directory, config, index, True, False) for index in range(shard_count + 2)]
            list(submit_jobs(client, ensure_shard, jobs[:2], PACKAGE))  # warm-up, for the imports
            start_time = time.perf_counter()
            list(submit_jobs(client, ensure_shard, jobs[2:], PACKAGE))
            rates.append(shard_count * config.shard_tasks / (time.perf_counter() - start_time))
    comparison = f"one worker {rates[0]:,.0f}: {rates[1] / rates[0]:.2f}x"
    return [("two workers, default tasks a second", f"{rates[1]:,.0f}", comparison)]


def _skip_shard(job: ShardJob) -> ShardResult:
    return ShardResult(job.index, False, None)


def measure_scheduling() -> list[PipelineResult]:
    """Return the CPU time per shard of this process, which runs the scheduler and the client but no worker."""
    results = []
    with connect_client(1, None) as client:
        for shard_count in (1000, 100_000):
            jobs = (ShardJob(os.curdir, PriorConfig(), index, True, False) for index in range(shard_count))
            start_time = time.process_time()
            completed_count = sum(1 for _ in submit_jobs(client, _skip_shard, jobs, PACKAGE))
            milliseconds = 1000 * (time.process_time() - start_time) / completed_count
            results.append(
                (f"scheduler and client CPU per shard, {shard_count:,} shards", f"{milliseconds:.2f} ms", "")
            )
    return results


def measure_loading(task_count: int) -> list[PipelineResult]:
    with tempfile.TemporaryDirectory() as directory:
        generate(directory, task_count, PriorConfig())
        store = Store.open(directory)
        batches = stream_batches(store, store.shard_count, 64, 0, 2, [0, 1])
        seconds = measure_min_seconds(lambda: sum(1 for _ in islice(batches, 320)))
        return [(f"loader alone, store of {task_count:,} tasks: tasks a second", f"{320 * 64 / seconds:,.0f}", "")]


def measure_training() -> list[PipelineResult]:
    with tempfile.TemporaryDirectory() as store_directory, tempfile.TemporaryDirectory() as run_directory:
        generate(store_directory, 4096, PriorConfig())
        last_record = train(store_directory, run_directory, TrainConfig(minutes=0.3)).log[-1]
    data_wait_note = f"waits for data {last_record['waiting_share']:.1%} of the time"
    return [
        (
            "training the default network: tasks a second",
            f"{last_record['tasks'] / last_record['seconds']:,.0f}",
            data_wait_note,
        )
    ]
