"""Isolation of the estimators from the caller's global numeric settings, warning filters and forks."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import wraps
from threading import Lock

import numpy as np
import torch
from scipy import special

MODEL_DIRECTORY = os.path.dirname(__file__) + os.sep

_suppressed_categories: ContextVar[tuple[type[Warning], ...]] = ContextVar("suppressed_categories", default=())


class _ProcessState:
    """Torch's default dtype and its OpenMP workers, which all threads of the process share."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.active_call_count = 0
        self.caller_dtype: torch.dtype | None = None  # set while the default dtype is overridden
        self.has_used_torch = False

    @contextmanager
    def use_float32(self) -> Iterator[None]:
        """Make float32 the default dtype. Of overlapping calls, the last to exit restores the caller's."""
        with self.lock:
            self.active_call_count += 1
            self.has_used_torch = True
            if torch.get_default_dtype() != torch.float32:
                self.caller_dtype = torch.get_default_dtype()
                torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            with self.lock:
                self.active_call_count -= 1
                if not self.active_call_count:
                    self._restore_dtype()

    def reset_after_fork(self) -> None:
        """Discard the state of the parent's other threads, which do not exist in the child."""
        self.lock, self.active_call_count = Lock(), 0
        self._restore_dtype()
        if self.has_used_torch:
            # GNU OpenMP would wait forever for the parent's workers. torch's DataLoader sets the same limit.
            torch.set_num_threads(1)

    def _restore_dtype(self) -> None:
        if self.caller_dtype is not None:
            torch.set_default_dtype(self.caller_dtype)
            self.caller_dtype = None


_process_state = _ProcessState()
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_process_state.reset_after_fork)


@contextmanager
def use_default_numeric_state() -> Iterator[None]:
    """Apply the default settings of torch, NumPy and SciPy, without gradients, and restore the caller's on exit.

    All but the default dtype are thread-local, so pool threads start with the defaults.
    """
    with (
        _process_state.use_float32(),
        np.errstate(divide="warn", over="warn", invalid="warn", under="ignore"),
        special.errstate(all="ignore"),
        torch.inference_mode(False),  # cached weights must be ordinary tensors
        torch.no_grad(),
        ExitStack() as overrides,
    ):
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                overrides.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":  # a device context slows down every operation
            overrides.enter_context(torch.device("cpu"))
        yield


def isolate_numeric_state[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a public entry point so that it runs in `use_default_numeric_state`."""

    @wraps(function)
    def call_isolated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with use_default_numeric_state():
            return function(*args, **kwargs)

    return call_isolated


def emit_warning(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first stack frame outside this package, unless inside `suppress_model_warnings`."""
    if not issubclass(category, _suppressed_categories.get()):
        warnings.warn(message, category, stacklevel=2, skip_file_prefixes=(MODEL_DIRECTORY,))


@contextmanager
def suppress_model_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Disable `emit_warning` for `category` in this thread only; the `warnings` filters are process-wide."""
    token = _suppressed_categories.set((*_suppressed_categories.get(), category))
    try:
        yield
    finally:
        _suppressed_categories.reset(token)
