"""A lock that allows one writer per output directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from survpfn.common.atomic import remove_stale_partial_files
from survpfn.common.errors import RunError

LOCK_NAME = ".lock"


@contextmanager
def lock_directory(directory: Path, writer_name: str) -> Iterator[None]:
    """Lock `directory` and delete its partial files. The operating system releases the lock of a killed process."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_NAME)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise RunError(f"Another {writer_name} is writing to {directory}. Wait for it, or stop it first.") from None
    try:
        remove_stale_partial_files(directory)
        yield
    finally:
        remove_stale_partial_files(directory)
        # The lock file is not deleted. Windows cannot delete it while it is locked. After the release, a second writer
        # may hold it, and a third would then lock a new file of the same name.
        lock.release()
