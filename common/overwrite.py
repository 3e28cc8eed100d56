"""Validation of output paths. Every command calls `check_outputs` with all of its outputs before it starts work."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from survpfn.common.errors import InputError

type OptionalPath = str | PathLike[str] | None


def check_outputs(outputs: Iterable[OptionalPath], inputs: Iterable[OptionalPath]) -> None:
    """Raise `InputError` if an output is an input, is in an input directory, is not a regular file, or is repeated.

    Paths are compared after links and ".." are resolved. None is ignored in both lists, as is an input that does not
    exist locally, such as a URL.
    """
    input_paths = [Path(path) for path in inputs if path is not None and Path(path).exists()]
    resolved_outputs: set[Path] = set()
    for path in (Path(output) for output in outputs if output is not None):
        resolved = path.resolve()
        for input_path in input_paths:
            if _is_same_file(resolved, input_path):
                raise InputError(f"{path} is also an input, and would be overwritten. Choose another name.")
            # For a symbolic link, check the ancestors of both the link and its target.
            ancestors = (*resolved.parents, *_resolve_parent(path).parents)
            if any(_is_same_file(directory, input_path) for directory in ancestors):
                raise InputError(f"{path} lies inside {input_path}, which is an input. Choose a path outside it.")
        if resolved.exists() and not resolved.is_file():
            raise InputError(f"{path} is a {'directory' if resolved.is_dir() else 'device or pipe'}. Name a file.")
        if resolved in resolved_outputs:
            raise InputError(f"{path} is named for two outputs. Each output needs a distinct path.")
        resolved_outputs.add(resolved)


def require_suffix(path: Path | None, suffixes: tuple[str, ...]) -> None:
    """Raise `InputError` unless `path` is None or ends in one of `suffixes`, ignoring case."""
    if path is not None and path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {path}. End its name in {' or '.join(suffixes)}.")


def _resolve_parent(path: Path) -> Path:
    """Return `path` with its parent resolved, without following a link in the last component."""
    return path.parent.resolve() / path.name if path.name != ".." else path.resolve()


def _is_same_file(path: Path, other: Path) -> bool:
    """Compare by inode, which also detects hard links and case-insensitive file systems."""
    return path.exists() and path.samefile(other)
