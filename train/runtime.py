"""Process-wide settings that last for one training run: arithmetic, signal handlers and thread counts."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits
from torch.nn.attention import SDPBackend, sdpa_kernel

from survpfn.model.additive_cox.precision import force_full_precision
from survpfn.model.threads import CpuUsage

# All but cuDNN's, which builds a plan for every new shape; a store holds thousands.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
THREAD_UPDATE_INTERVAL = 0.5  # seconds; long enough that another program's short burst has no effect


@contextmanager
def configure_arithmetic() -> Iterator[None]:
    torch.set_flush_denormal(True)  # tail probabilities reach denormal numbers, which are slow on a CPU
    try:
        with force_full_precision(), sdpa_kernel(ATTENTION_BACKENDS):
            yield
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def handle_stop_signals(stop: threading.Event) -> Iterator[None]:
    """Make SIGTERM and SIGINT set `stop`, so that the step can finish and the run can save."""
    signals = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, lambda *_: stop.set()) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextmanager
def manage_thread_count() -> Iterator[Callable[[], None]]:
    """Yield a function that limits torch's threads to the currently free cores, unless OMP_NUM_THREADS is set."""
    max_threads, previous = torch.get_num_threads(), CpuUsage.read_counters()

    def update_thread_count() -> None:
        nonlocal previous
        if "OMP_NUM_THREADS" in os.environ:
            return
        if (current := CpuUsage.read_counters()).wall_seconds - previous.wall_seconds >= THREAD_UPDATE_INTERVAL:
            torch.set_num_threads(min(current.count_free_cores(previous), max_threads))
            previous = current

    try:
        with threadpool_limits(1, "blas"):  # NumPy's threads would spin beside torch's
            yield update_thread_count
    finally:
        torch.set_num_threads(max_threads)
