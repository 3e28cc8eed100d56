"""Access to the bytes of a plain file, a compressed file or a member of a zip archive."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

from survpfn.common.errors import InputError
from survpfn.data.cells.text import format_list

DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MAX_IN_MEMORY_BYTES = 2 * 2**30  # of a file that must be loaded completely before its rows can be counted


@dataclass(frozen=True)
class FileSource:
    path: Path
    suffix: str  # of the decompressed content
    open: Callable[[], IO[bytes]]
    table_name: str | None  # the sheet or R object to read

    @classmethod
    def from_path(cls, path: Path, supported_suffixes: Collection[str], sheet: str | None) -> Self:
        """`sheet` is the --sheet option: the name of an archive member, or else of a sheet or an R object."""
        suffix = path.suffix.lower()
        if suffix in DECOMPRESSORS:
            return cls(path, Path(path.stem).suffix.lower() or ".txt", lambda: DECOMPRESSORS[suffix](path), sheet)
        if suffix != ".zip":
            return cls(path, suffix, lambda: path.open("rb"), sheet)
        with zipfile.ZipFile(path) as archive:
            members = {name: PurePosixPath(name) for name in archive.namelist()}
        supported_names = [
            name
            for name, member in members.items()
            if member.suffix.lower() in supported_suffixes and not member.name.startswith(".")
        ]
        requested_names = [name for name in supported_names if sheet in (name, members[name].name)]
        if len(candidates := requested_names or supported_names) != 1:
            raise InputError(
                f"Cannot tell which file in {path} to read, among {format_list(members)}. Name it with --sheet."
            )

        def open_member() -> IO[bytes]:
            with zipfile.ZipFile(path) as archive:  # the member keeps the underlying file open
                return archive.open(candidates[0])

        return cls(path, members[candidates[0]].suffix.lower(), open_member, None if requested_names else sheet)

    def get_seekable(self) -> Any:
        """Return the path of a plain file, or a buffer with the decompressed content, for libraries that seek."""
        if self.path.suffix.lower() == self.suffix:
            return str(self.path)
        with self.open() as file:
            content = file.read(MAX_IN_MEMORY_BYTES + 1)
        if len(content) > MAX_IN_MEMORY_BYTES:
            raise InputError(f"{self.path} decompresses to more than the limit of 2 GiB. Decompress it first.")
        return io.BytesIO(content)
