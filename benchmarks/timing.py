"""Measure run time, and peak memory in a separate process."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pkgutil import resolve_name
from typing import Any, NamedTuple

from survpfn.common.errors import RunError

TIME_BUDGET_SECONDS, MAX_REPEATS = 2, 100
# The budget until MIN_REPEATS runs are done. The first run has a warm-up cost, which is negligible in a longer run.
MIN_REPEATS, WARM_UP_BUDGET_SECONDS = 3, 8


class ProcessMeasurement(NamedTuple):
    value: Any  # the return value of the measured function
    peak_bytes: int


def measure_min_seconds(function: Callable[[], object]) -> float:
    """Return the minimum wall time of `function` over as many calls as the time budget allows."""
    durations: list[float] = []
    while len(durations) < MAX_REPEATS:
        if sum(durations) >= (WARM_UP_BUDGET_SECONDS if len(durations) < MIN_REPEATS else TIME_BUDGET_SECONDS):
            break
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def time_python_process(arguments: Sequence[object]) -> float:
    """Return the wall time in seconds of `python ARGUMENTS`, from start to exit."""

    def run_process() -> None:
        process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise RunError(last_line or f"The process exited with status {process.returncode}.")

    return measure_min_seconds(run_process)


def get_peak_bytes() -> int:
    """Return the peak resident set size of this process or of any one terminated child, whichever is larger."""
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return peak * (1 if sys.platform == "darwin" else 1024)


def measure_in_subprocess(function_path: str, *arguments: object) -> ProcessMeasurement:
    """Call a function in a new process, and return its value with that process's peak memory.

    `function_path` is `module:name`, relative to this package, so that the caller need not import the module.
    """
    # A spawned process inherits its parent's peak. One forked from the small fork server does not.
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        try:
            return pool.submit(_call_and_measure, function_path, *arguments).result()
        except BrokenProcessPool:
            raise RunError(f"The process that ran {function_path} was killed, most likely out of memory.") from None


def _call_and_measure(function_path: str, *arguments: object) -> ProcessMeasurement:
    value = resolve_name(f"{__package__}.{function_path}")(*arguments)
    return ProcessMeasurement(value, get_peak_bytes())
