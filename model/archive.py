"""Tensor archives: safetensors, which loads without running code, with a versioned header and a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from survpfn.common.atomic import write_atomically
from survpfn.common.errors import FormatError
from survpfn.common.formats import Format, Record
from survpfn.model.migrations import migrate_archive

METADATA_KEY = "survpfn"


def compute_checksum(tensors: Mapping[str, Tensor]) -> int:
    """Return the CRC-32 of the names, dtypes, shapes and bytes of `tensors`, in name order."""
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc


def write_archive(path: Path, file_format: Format, tensors: Mapping[str, Tensor], record: Record) -> None:
    """Write `tensors` and the JSON `record` to `path` atomically."""
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    write_atomically(
        path, save(tensors, {METADATA_KEY: file_format.dumps(record | {"tensors": compute_checksum(tensors)})})
    )


def read_archive(path: Path, file_format: Format) -> tuple[dict[str, Tensor], Record]:
    """Return the tensors and the record at `path`, migrated to the current version of `file_format`."""
    if not path.is_file():
        raise FormatError(f"There is no {file_format.name} file at {path}.")
    content = path.read_bytes()  # once: `safe_open` opens the path twice, and a trainer may replace it in between
    try:
        tensors = {name: tensor.clone() for name, tensor in load(content).items()}
    except SafetensorError:
        raise FormatError(f"{path} is damaged, or is not a {file_format.name} file.") from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    metadata = (header.get("__metadata__") or {}).get(METADATA_KEY, "")
    record = file_format.loads(metadata, path)
    if record.pop("tensors") != compute_checksum(tensors):
        raise FormatError(f"{path} is damaged: its contents fail their checksum.")
    return migrate_archive(file_format, json.loads(metadata)["version"], tensors, record)


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with each name changed to "prefix/name"."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors named "prefix/name", keyed by name. The inverse of `add_prefix`."""
    group = f"{prefix}/"
    return {name.removeprefix(group): tensor for name, tensor in tensors.items() if name.startswith(group)}


def to_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.tensor(values) for name, values in arrays.items()}


def to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in tensors.items()}
