"""Atomic file replacement: the destination holds either its previous content or the complete new content.

The content is written to a hidden partial file, which is then renamed. Outputs may hold patient data, so a partial
file is never more accessible than the file that it replaces, and is deleted if its writer fails or is killed.
"""

import os
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

PARTIAL_FILE_GLOB = f".{'[0-9a-f]' * 32}.partial"
ACL_ATTRIBUTE = "system.posix_acl_access"

_writer_pids: dict[Path, int] = {}  # the partial files being written; the process ID excludes forked children


@contextmanager
def open_atomically(path: Path, temporary_directory: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block ends, and is deleted if the block raises.

    An existing file keeps its permissions. Partial files that killed writers left beside `path` are deleted.
    `temporary_directory` holds the partial file instead; it must be on the same file system, and its owner cleans it.
    """
    directory = path.parent.resolve()  # otherwise "absent/../file" would create "absent"
    destination = directory / path.name
    partial_path = (temporary_directory or directory) / f".{uuid.uuid4().hex}.partial"
    for required_directory in (directory, partial_path.parent):
        required_directory.mkdir(parents=True, exist_ok=True)
    if temporary_directory is None and sys.platform != "win32":
        remove_stale_partial_files(directory)
    _writer_pids[partial_path] = os.getpid()
    try:
        mode = destination.stat().st_mode & 0o600 if os.path.isfile(destination) else 0o666
        with ExitStack() as lock_stack:
            with _create_locked_file(partial_path, mode, lock_stack) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
                if os.path.isfile(destination):
                    _copy_permissions(destination, file.fileno())
            partial_path.replace(destination)
    except OSError as error:
        if error.filename not in (None, str(partial_path)) or error.errno is None:
            raise  # the block failed on another file
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial_path.unlink(missing_ok=True)
        del _writer_pids[partial_path]


def write_atomically(path: Path, content: bytes | str, temporary_directory: Path | None = None) -> None:
    """Replace `path` with `content` through `open_atomically`. Text is encoded as UTF-8."""
    with open_atomically(path, temporary_directory) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def remove_stale_partial_files(directory: Path) -> None:
    """Delete the partial files in `directory` whose writers have exited. A running writer holds its file's lock."""
    for path in directory.glob(PARTIAL_FILE_GLOB):
        with suppress(OSError):  # locked, already renamed, or another user's
            if sys.platform == "win32":
                path.unlink()  # fails while the writer has the file open
            elif path.is_file():
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()


def remove_active_partial_files() -> None:
    """Delete the partial files that this process is writing. Call this only immediately before it terminates."""
    for path, pid in list(_writer_pids.items()):
        if pid == os.getpid():
            with suppress(OSError):
                path.unlink()


def _create_locked_file(path: Path, mode: int, lock_stack: ExitStack) -> BinaryIO:
    """Create `path` with `mode`. Its lock outlasts the returned file, until `lock_stack` closes after the rename."""
    while True:
        file = open(path, "xb", opener=partial(os.open, mode=mode))  # noqa: SIM115
        if sys.platform != "win32":
            lock_stack.callback(os.close, descriptor := os.dup(file.fileno()))
            with suppress(OSError):  # on a file system without locks, no other process can lock and delete it either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        if path.exists():
            return file
        file.close()  # another process deleted it as stale before it was locked


def _copy_permissions(source: Path, descriptor: int) -> None:
    """Give an open file the group, ACL and mode of `source`. If that fails, only its owner keeps access."""
    with suppress(OSError):
        source_status = source.stat()
        if sys.platform != "win32" and source_status.st_gid != os.fstat(descriptor).st_gid:
            os.fchown(descriptor, -1, source_status.st_gid)
        if sys.platform == "linux":  # with an ACL, the group bits of the mode are the limit for all of its entries
            if _has_acl(source):
                os.setxattr(descriptor, ACL_ATTRIBUTE, os.getxattr(source, ACL_ATTRIBUTE))
            elif _has_acl(descriptor):  # inherited from the directory
                os.removexattr(descriptor, ACL_ATTRIBUTE)
        os.fchmod(descriptor, source_status.st_mode & (stat.S_IRWXU | stat.S_IRWXG | stat.S_IRWXO))


def _has_acl(file: Path | int) -> bool:
    if sys.platform == "linux":
        with suppress(OSError):  # the file system has no extended attributes
            return ACL_ATTRIBUTE in os.listxattr(file)
    return False
