"""One Dask job: a shard, which depends only on the configuration and the shard's index."""

from dataclasses import dataclass

import numpy as np

from survpfn.data.store.manifest import suppress_corruption
from survpfn.data.store.store import StoreLocation
from survpfn.data.tasks import TaskGroup
from survpfn.prior_gen.bin_edges import pool_event_times
from survpfn.prior_gen.config import PriorConfig
from survpfn.prior_gen.default import sample as default_prior
from survpfn.prior_gen.paper import sample as paper_prior

GROUP_SAMPLERS = {"default": default_prior.sample_group, "paper": paper_prior.sample_group}


@dataclass(frozen=True)
class ShardJob:
    url: str
    config: PriorConfig
    index: int
    is_stored: bool  # False for a shard that is sampled only for the bin edges of a very small store
    is_pooled: bool  # whether the shard's event times contribute to the bin edges


@dataclass(frozen=True)
class ShardResult:
    index: int
    was_written: bool
    event_times: np.ndarray | None  # on the recipe's time axis; None unless the shard is pooled


def sample_shard(config: PriorConfig, index: int) -> list[TaskGroup]:
    """Return groups with `config.shard_tasks` tasks in total, seeded by `config.seed` and `index`."""
    rng = np.random.default_rng([config.seed, index])
    groups, remaining_count = [], config.shard_tasks
    while remaining_count:
        groups.append(GROUP_SAMPLERS[config.prior](rng, config, remaining_count))
        remaining_count -= len(groups[-1])
    return groups


def ensure_shard(job: ShardJob) -> ShardResult:
    """Write the shard unless a valid one exists. Idempotent."""
    location = StoreLocation(job.url)
    needs_writing = job.is_stored and not _is_shard_valid(location, job)
    groups = sample_shard(job.config, job.index) if needs_writing or job.is_pooled else []
    if needs_writing:
        location.write_shard(job.index, job.config.to_record(), groups)
    return ShardResult(job.index, needs_writing, pool_event_times(groups) if job.is_pooled else None)


def _is_shard_valid(location: StoreLocation, job: ShardJob) -> bool:
    with suppress_corruption():
        location.read_shard_files(job.index, job.config.to_record())
        return True
    return False
