"""A zarr group on any fsspec filesystem, committed by a manifest of checksums that is written last.

zarr reads a missing or empty chunk as its fill value, without an error. It is therefore given only in-memory bytes
that have been verified against the manifest.
"""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from zarr.buffer.cpu import Buffer
from zarr.codecs import Crc32cCodec
from zarr.storage import MemoryStore

from survpfn.common.atomic import write_atomically
from survpfn.common.errors import FormatError
from survpfn.common.formats import Format, NewerFormatError, Record

MANIFEST_NAME = "manifest.json"
STORE_FORMAT = Format("survpfn-store", 1)
MAX_CHUNK_BYTES = 16 * 2**20


def encode_group(arrays: Mapping[str, np.ndarray], attributes: Record) -> dict[str, bytes]:
    """Return the content of each file of a zarr group of one-dimensional `arrays`, by relative path."""
    buffers: dict[str, Any] = {}
    group = zarr.create_group(MemoryStore(buffers), attributes=attributes)
    for name, values in arrays.items():
        chunk_count = -(-values.nbytes // MAX_CHUNK_BYTES)
        group.create_array(
            name,
            data=values,
            chunks=(-(-len(values) // chunk_count),),
            compressors=[Crc32cCodec()],
            config={"write_empty_chunks": True},
        )
    return {name: buffer.to_bytes() for name, buffer in buffers.items()}


def decode_group(files: Mapping[str, bytes]) -> zarr.Group:
    buffers: dict[str, Any] = {name: Buffer.from_bytes(content) for name, content in files.items()}
    return zarr.open_group(MemoryStore(buffers, read_only=True), mode="r", zarr_format=3)


@contextmanager
def suppress_corruption(errors: list[str] | None = None) -> Iterator[None]:
    """Suppress a FormatError, and append its message to `errors` if given.

    NewerFormatError propagates: a file from a later release is not corrupt, and must never be overwritten.
    """
    try:
        yield
    except NewerFormatError:
        raise
    except FormatError as error:
        if errors is not None:
            errors.append(str(error))


@dataclass(frozen=True)
class ManifestDirectory:
    """A directory whose files are valid only if they match the sizes and CRC-32 checksums in its manifest."""

    fs: AbstractFileSystem
    path: str
    temporary_directory: str  # holds partial local files until they are renamed

    def write_files(self, files: Mapping[str, bytes], metadata: Record) -> None:
        """Write the `files` that are missing or differ, then a manifest with `metadata` and their checksums."""
        checksums = {name: _compute_size_and_checksum(content) for name, content in files.items()}
        manifest = STORE_FORMAT.dumps({**metadata, "files": checksums}).encode()
        for name, content in {**files, MANIFEST_NAME: manifest}.items():
            if self._try_read_file(name) == content:
                continue
            if isinstance(self.fs, LocalFileSystem):
                write_atomically(Path(self.path, name), content, Path(self.temporary_directory))
            else:  # a write to an object store is atomic
                self.fs.pipe_file(f"{self.path}/{name}", content)

    def read_manifest(self) -> Record:
        content = self._try_read_file(MANIFEST_NAME)
        if content is None:
            raise FormatError(f"{self.path}/{MANIFEST_NAME} is missing.")
        return STORE_FORMAT.loads(content, f"{self.path}/{MANIFEST_NAME}")

    def try_read_manifest(self) -> Record | None:
        """Return the manifest, or None if it is missing or corrupt."""
        with suppress_corruption():
            return self.read_manifest()
        return None

    def read_files(self) -> tuple[Record, dict[str, bytes]]:
        """Return the manifest and every file that it lists, or raise a FormatError that names each invalid file."""
        manifest, files, errors = self.read_manifest(), {}, []
        for name, expected in manifest["files"].items():
            content = self._try_read_file(name)
            if content is None:
                errors.append(f"{self.path}/{name} is missing.")
            elif len(content) != expected[0]:
                errors.append(f"{self.path}/{name} has {len(content)} bytes, expected {expected[0]}.")
            elif _compute_size_and_checksum(content) != expected:
                errors.append(f"{self.path}/{name} fails its checksum.")
            else:
                files[name] = content
        if errors:
            raise FormatError("\n".join(errors))
        return manifest, files

    def _try_read_file(self, name: str) -> bytes | None:
        try:
            return self.fs.cat_file(f"{self.path}/{name}")
        except FileNotFoundError:
            return None


def _compute_size_and_checksum(content: bytes) -> list[int]:
    return [len(content), zlib.crc32(content)]
