"""Versioned, checksummed JSON records, which are the header of every stored file."""

import json
import zlib
from dataclasses import dataclass
from typing import Any

from survpfn.common.errors import FormatError

Record = dict[str, Any]


class NewerFormatError(FormatError):
    """The file is valid but was written by a later release. It must not be repaired or overwritten."""


def _compute_checksum(record: Record) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


@dataclass(frozen=True)
class Format:
    """A file format's name, and the latest version of it that this release reads and writes."""

    name: str
    version: int

    def dumps(self, body: Record) -> str:
        """Return `body` as JSON, with the added keys "format", "version" and "checksum"."""
        record = json.loads(json.dumps({"format": self.name, "version": self.version, **body}))
        return json.dumps(record | {"checksum": _compute_checksum(record)}, sort_keys=True, separators=(",", ":"))

    def loads(self, text: str | bytes, source: object) -> Record:
        """Return the `body` that was passed to `dumps`. `source` names the file in error messages."""
        try:
            record = json.loads(text)
            is_checksum_valid = record.pop("checksum") == _compute_checksum(record)
            name, version = record.pop("format"), record.pop("version")
        except ValueError, KeyError, TypeError, AttributeError:
            is_checksum_valid = False
        if not is_checksum_valid:
            raise FormatError(f"{source} is damaged, or is not a {self.name} file.")
        if name != self.name:
            raise FormatError(f"{source} is a {name} file, not a {self.name} file.")
        if version > self.version:
            raise NewerFormatError(
                f"{source} has {name} format version {version}; this release reads up to "
                f"{self.version}. Upgrade SurvPFN."
            )
        return record


def describe_differences(stored: Record, requested: Record) -> str:
    """Return "KEY was OLD, now NEW" for each setting that differs after a JSON round trip; empty if none does."""
    requested = json.loads(json.dumps(requested))
    changed_keys = [key for key in sorted(stored | requested) if stored.get(key) != requested.get(key)]
    return "; ".join(f"{key} was {stored.get(key)!r}, now {requested.get(key)!r}" for key in changed_keys)
