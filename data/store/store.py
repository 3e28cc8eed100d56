"""The store's layout: a root directory with the bin edges, and one directory per shard, each with a manifest."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from math import prod
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from survpfn.common.errors import FormatError
from survpfn.common.formats import NewerFormatError, Record, describe_differences
from survpfn.data.store.manifest import STORE_FORMAT, ManifestDirectory, decode_group, encode_group, suppress_corruption
from survpfn.data.tasks import ARRAY_FIELDS, PRIOR_REVISIONS, TaskGroup

HELD_OUT_SHARD_INDEX = 0  # the index of the shard that is never trained on; training shards start at 1
REPAIR_HINT = "Rerun the same `prior_gen generate` command: it regenerates only the corrupt or missing files."
SALVAGE_HINT = (
    "This release cannot regenerate that store's tasks. `prior_gen salvage STORE NEW_STORE` copies its valid shards "
    "into a store that you can train on (with --init to continue from an earlier run), or generate one in another "
    "directory."
)


def is_reproducible(config: Record) -> bool:
    """Return whether this release generates the same shards as those of a store with `config`."""
    return config["revision"] == PRIOR_REVISIONS[config["prior"]] and not config.get("salvaged")


class StoreLocation:
    """Low-level access to a store that may be absent, incomplete or corrupt."""

    def __init__(self, url: str | PathLike[str]) -> None:
        # A cached listing would omit files that other processes have written since.
        self.fs, self.path = url_to_fs(str(url), use_listings_cache=False)
        self.url: str = self.fs.unstrip_protocol(self.path)  # absolute, since workers have other working directories
        self.root = ManifestDirectory(self.fs, self.path, self.path)

    @property
    def local_path(self) -> Path | None:
        return Path(self.path) if isinstance(self.fs, LocalFileSystem) else None

    def get_shard_directory(self, index: int) -> ManifestDirectory:
        return ManifestDirectory(self.fs, f"{self.path}/shards/{index:06d}", self.path)

    def list_names(self, subdirectory: str = "") -> list[str]:
        """Return the names of the entries of `subdirectory`, without hidden ones."""
        path = f"{self.path}/{subdirectory}".rstrip("/")
        entries = self.fs.ls(path, detail=False) if self.fs.exists(path) else []
        return [name for name in (PurePosixPath(entry).name for entry in entries) if not name.startswith(".")]

    def list_shard_indices(self) -> list[int]:
        """Return the sorted indices of the shards that have a directory, valid or not."""
        return sorted(int(name) for name in self.list_names("shards") if name.isdigit())

    def find_config(self) -> Record | None:
        """Return the configuration in the root manifest or, if that is invalid, in the first valid shard manifest."""
        manifest = self.root.try_read_manifest()
        if manifest is None:
            manifests = (self.get_shard_directory(index).try_read_manifest() for index in self.list_shard_indices())
            manifest = next(filter(None, manifests), None)
        return manifest and manifest["config"]

    def get_repair_hint(self) -> str:
        config = self.find_config()
        return REPAIR_HINT if config is None or is_reproducible(config) else SALVAGE_HINT

    @contextmanager
    def append_repair_hint(self) -> Iterator[None]:
        """Append the repair hint to the message of a FormatError for a corrupt file."""
        try:
            yield
        except NewerFormatError:
            raise
        except FormatError as error:
            raise FormatError(f"{error}\n{self.get_repair_hint()}") from None

    def write_root(self, config: Record, shard_count: int, bin_edges: np.ndarray | None) -> None:
        """Write the root directory. With `bin_edges=None`, this only reserves the location for `config`."""
        attributes = {"format": STORE_FORMAT.name, "version": STORE_FORMAT.version, "config": config}
        files = encode_group({} if bin_edges is None else {"borders": bin_edges}, attributes)
        files["shards/zarr.json"] = encode_group({}, {})["zarr.json"]
        self.root.write_files(files, {"config": config, "shards": shard_count})

    def write_shard(self, index: int, config: Record, groups: Sequence[TaskGroup]) -> None:
        """Write each array field, flattened and concatenated over `groups`, with the shapes as attributes."""
        arrays = {name: np.concatenate([getattr(group, name).ravel() for group in groups]) for name in ARRAY_FIELDS}
        layouts = [
            {"context": group.context_size, **{name: getattr(group, name).shape for name in ARRAY_FIELDS}}
            for group in groups
        ]
        files = encode_group(arrays, {"groups": layouts})
        self.get_shard_directory(index).write_files(files, {"config": config, "shard": index})

    def read_shard_files(self, index: int, config: Record) -> dict[str, bytes]:
        """Return the files of shard `index`, after verifying their checksums, the index and `config`."""
        directory = self.get_shard_directory(index)
        manifest, files = directory.read_files()
        if manifest.get("shard") != index or describe_differences(manifest["config"], config):
            raise FormatError(f"{directory.path}/manifest.json belongs to another shard or store.")
        return files

    def read_shard(self, index: int, config: Record) -> list[TaskGroup]:
        zarr_group = decode_group(self.read_shard_files(index, config))
        layouts: Any = zarr_group.attrs["groups"]
        arrays = {}
        for name in ARRAY_FIELDS:
            shapes = [layout[name] for layout in layouts]
            flat_arrays = np.split(_read_array(zarr_group, name), np.cumsum([prod(shape) for shape in shapes])[:-1])
            arrays[name] = [values.reshape(shape) for values, shape in zip(flat_arrays, shapes, strict=True)]
        return [
            TaskGroup(config["prior"], layout["context"], **{name: arrays[name][group_index] for name in ARRAY_FIELDS})
            for group_index, layout in enumerate(layouts)
        ]

    def try_read_bin_edges(self) -> np.ndarray | None:
        """Return the bin edges, or None if the root directory is missing, unfinished or corrupt."""
        with suppress_corruption():
            return Store.open(self.url).bin_edges
        return None


@dataclass(frozen=True)
class Store:
    """A complete store, open for reading. Every read verifies checksums."""

    location: StoreLocation
    config: Record
    shard_count: int  # training shards only, without the held-out one
    bin_edges: np.ndarray

    @classmethod
    def open(cls, url: str | PathLike[str]) -> Store:
        location = StoreLocation(url)
        if not location.fs.exists(location.path):
            raise FormatError(f"There is no store at {url}. Create one with `prior_gen generate`.")
        with location.append_repair_hint():
            manifest, files = location.root.read_files()
            if not manifest["shards"]:
                raise FormatError(f"The store at {url} is unfinished.")
        return cls(location, manifest["config"], manifest["shards"], _read_array(decode_group(files), "borders"))

    @cached_property
    def task_count(self) -> int:
        return self.shard_count * self.config["shard_tasks"]

    def read_shard(self, index: int) -> list[TaskGroup]:
        with self.location.append_repair_hint():
            return self.location.read_shard(index, self.config)

    def read_task(self, index: int) -> TaskGroup:
        """Return the training task with the zero-based `index`, as a group of one."""
        shard_offset, task_offset = divmod(index, self.config["shard_tasks"])
        for group in self.read_shard(shard_offset + 1):
            if task_offset < len(group):
                break
            task_offset -= len(group)
        return group[task_offset : task_offset + 1]


def _read_array(zarr_group: Any, name: str) -> np.ndarray:
    return np.asarray(zarr_group[name][:])
