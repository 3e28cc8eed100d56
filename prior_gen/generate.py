"""Create, extend or repair a store on a Dask cluster."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from os import PathLike

import numpy as np
from tqdm import tqdm

from survpfn.common.cluster import connect_client, submit_jobs
from survpfn.common.errors import InputError, RunError
from survpfn.common.formats import describe_differences
from survpfn.common.lock import lock_directory
from survpfn.data.store.manifest import STORE_FORMAT
from survpfn.data.store.store import HELD_OUT_SHARD_INDEX, SALVAGE_HINT, StoreLocation, is_reproducible
from survpfn.prior_gen.bin_edges import POOLED_SHARD_COUNT, compute_bin_edges
from survpfn.prior_gen.config import PriorConfig
from survpfn.prior_gen.shards import ShardJob, ensure_shard


@dataclass(frozen=True)
class GenerationSummary:
    task_count: int  # training tasks only
    written_shard_count: int  # this count and the next include the held-out shard
    reused_shard_count: int


def generate(
    url: str | PathLike[str],
    tasks: int,
    config: PriorConfig,
    workers: int | None = None,
    scheduler: str | None = None,
    slurm_jobs: int | None = None,
) -> GenerationSummary:
    """Write every missing or corrupt shard of a store.

    Parameters
    ----------
    url : str or path
        A directory or fsspec URL that this process and every worker can access.
    tasks : int
        The minimum number of training tasks, rounded up to a multiple of `config.shard_tasks`.
    config : PriorConfig
        Determines the store's bytes. It must equal the configuration of an existing store.
    workers : int, optional
        The number of local worker processes. The default is one per core.
    scheduler : str, optional
        The address of a running Dask scheduler, to use instead of local workers.
    slurm_jobs : int, optional
        The number of SLURM jobs to run workers in instead, as configured under `jobqueue.slurm` in Dask.

    Returns
    -------
    GenerationSummary
        The number of training tasks in the store, and the numbers of shards written and reused.
    """
    if tasks < 1:
        raise InputError(f"--tasks must be at least 1, got {tasks}.")
    location = StoreLocation(url)
    with lock_store(location):
        shard_count = max(-(-tasks // config.shard_tasks), _initialize_store(location, config))
        bin_edges = location.try_read_bin_edges()
        pooled_count = POOLED_SHARD_COUNT if bin_edges is None else 0
        jobs = (
            ShardJob(location.url, config, index, is_stored=index <= shard_count, is_pooled=index < pooled_count)
            for index in range(max(shard_count + 1, pooled_count))
        )
        event_times_by_shard, written_count = {}, 0
        with (
            connect_client(workers, scheduler, slurm_jobs) as client,
            tqdm(total=(shard_count + 1) * config.shard_tasks, unit="task", desc="Generating") as progress_bar,
        ):
            for result in submit_jobs(client, ensure_shard, jobs, "survpfn.prior_gen"):
                written_count += result.was_written
                if result.event_times is not None:
                    event_times_by_shard[result.index] = result.event_times
                progress_bar.update(config.shard_tasks * (result.index <= shard_count))
        _check_shared_storage(location)
        if bin_edges is None:
            event_times = np.concatenate([event_times_by_shard[index] for index in range(pooled_count)])
            bin_edges = compute_bin_edges(config.prior, event_times)
        location.write_root(config.to_record(), shard_count, bin_edges)
    return GenerationSummary(shard_count * config.shard_tasks, written_count, shard_count + 1 - written_count)


def lock_store(location: StoreLocation) -> AbstractContextManager[None]:
    # Object stores have no locks, but two generators with the same configuration write the same bytes.
    return lock_directory(location.local_path, "generator") if location.local_path else nullcontext()


def _initialize_store(location: StoreLocation, config: PriorConfig) -> int:
    """Record `config` at `location`, or check it against the stored one. Return the existing training shard count."""
    root_manifest, stored_config = location.root.try_read_manifest(), location.find_config()
    if stored_config is None:
        if location.list_names() and not _has_store_metadata(location):
            raise RunError(f"{location.path} holds other files and is not a store. Choose an empty directory.")
    elif not is_reproducible(stored_config):
        raise RunError(
            f"The store at {location.path} cannot be extended or repaired; if it is intact, it can still be used for "
            f"training. {SALVAGE_HINT}"
        )
    elif changes := describe_differences(stored_config, config.to_record()):
        raise RunError(
            f"The store at {location.path} was generated with other settings: {changes}. "
            "Pass the same settings, or choose another directory."
        )
    if root_manifest is None:
        location.write_root(config.to_record(), 0, None)
        return max(location.list_shard_indices(), default=0)
    return root_manifest["shards"]


def _has_store_metadata(location: StoreLocation) -> bool:
    path = f"{location.path}/zarr.json"
    return location.fs.exists(path) and STORE_FORMAT.name.encode() in location.fs.cat_file(path)


def _check_shared_storage(location: StoreLocation) -> None:
    if location.get_shard_directory(HELD_OUT_SHARD_INDEX).try_read_manifest() is None:
        raise RunError(
            f"The workers wrote their shards, but they are not visible at {location.path}. "
            "Put the store on storage that this machine and every worker share."
        )
