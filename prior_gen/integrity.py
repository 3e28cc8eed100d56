"""Verify a store's checksums, and salvage the valid shards of a corrupt store."""

from collections.abc import Iterator
from os import PathLike

import numpy as np
from tqdm import tqdm

from survpfn.common.errors import FormatError, RunError
from survpfn.common.formats import Record
from survpfn.common.overwrite import check_outputs
from survpfn.data.store.manifest import MANIFEST_NAME, suppress_corruption
from survpfn.data.store.store import Store, StoreLocation
from survpfn.data.tasks import TaskGroup
from survpfn.prior_gen.bin_edges import POOLED_SHARD_COUNT, compute_bin_edges, pool_event_times
from survpfn.prior_gen.generate import lock_store


def verify_store(url: str | PathLike[str]) -> Store:
    """Return the store at `url`, or raise a FormatError that names every missing or corrupt file."""
    location = StoreLocation(url)
    manifest = location.root.try_read_manifest()
    if manifest is None or not manifest["shards"]:
        return Store.open(url)  # raises an error that gives the cause
    errors: list[str] = []
    with suppress_corruption(errors):
        location.root.read_files()
    for index in tqdm(range(manifest["shards"] + 1), unit="shard", desc="Verifying", disable=None):
        with suppress_corruption(errors):
            location.read_shard_files(index, manifest["config"])
    if errors:
        raise FormatError("\n".join([*errors, location.get_repair_hint()]))
    return Store.open(url)


def salvage_store(url: str | PathLike[str], new_url: str | PathLike[str]) -> Store:
    """Copy the valid shards at `url`, in order, to a new store at `new_url`. The first becomes the held-out shard."""
    source, target = StoreLocation(url), StoreLocation(new_url)
    config = source.find_config()
    if config is None:
        raise FormatError(f"There is no store at {url}, or all of its manifests are corrupt.")
    check_outputs([target.local_path and target.local_path / MANIFEST_NAME], [source.local_path])
    if target.list_names():
        raise RunError(f"{target.path} is not empty. Choose an empty directory.")
    # Shards are renumbered, so `generate` must never extend the new store: it would duplicate their tasks.
    new_config, event_times, copied_count = config | {"salvaged": True}, [], 0
    with lock_store(target):
        for groups in _read_valid_shards(source, config):
            target.write_shard(copied_count, new_config, groups)
            if copied_count < POOLED_SHARD_COUNT:
                event_times.append(pool_event_times(groups))
            copied_count += 1
        if copied_count < 2:
            raise FormatError(
                f"Salvaging needs at least 2 valid shards, but {url} has {copied_count}. "
                "Generate a store in another directory."
            )
        bin_edges = source.try_read_bin_edges()
        if bin_edges is None:
            bin_edges = compute_bin_edges(config["prior"], np.concatenate(event_times))
        target.write_root(new_config, copied_count - 1, bin_edges)
    return Store.open(new_url)


def _read_valid_shards(location: StoreLocation, config: Record) -> Iterator[list[TaskGroup]]:
    for index in tqdm(location.list_shard_indices(), unit="shard", desc="Salvaging", disable=None):
        with suppress_corruption():
            yield location.read_shard(index, config)
