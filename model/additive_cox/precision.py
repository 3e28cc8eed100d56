"""Full float32 precision for the Newton steps, regardless of the caller's matmul settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import Any

import torch

_lock, _restore_stack, _active_callers = Lock(), ExitStack(), set[object]()


@contextmanager
def force_full_precision() -> Iterator[None]:
    """Disable TF32 and bfloat16 in float32 matmuls: with three digits, information matrices become indefinite.

    The setting is process-wide, so the first thread to enter changes it and the last one to exit restores it.
    """
    with _lock:
        if not _active_callers:
            _restore_stack.enter_context(_set_highest_precision())
        _active_callers.add(caller := object())
    try:
        yield
    finally:
        with _lock:
            _active_callers.remove(caller)
            if not _active_callers:
                _restore_stack.close()


@contextmanager
def _set_highest_precision() -> Iterator[None]:
    backends: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    backend_precisions = [backend.matmul.fp32_precision for backend in backends]
    if set(backend_precisions) <= {"none", "ieee"}:
        yield
        return
    try:
        global_precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # raised once the caller has set the precision per backend
        global_precision = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(global_precision)
        for backend, precision in zip(backends, backend_precisions, strict=True):
            backend.matmul.fp32_precision = precision
