"""Progress reporting for fits that take more than a few seconds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock

from tqdm import tqdm

type ProgressCallback = Callable[[float], object]  # receives each newly completed fraction of the work

MIN_CELLS = 2**20  # a smaller table is fitted before the bar would appear
DELAY_SECONDS, REFRESH_SECONDS = 3, 1
BAR_FORMAT = "Fitting {percentage:3.0f}%|{bar}| {elapsed}"


class _FitProgressBar(tqdm):
    """A bar without process-wide side effects.

    tqdm's default lock is a multiprocessing lock, whose creation fixes the start method. Its monitor thread outlives
    the bar, which makes a later fork unsafe. tqdm creates both even for a disabled bar.
    """

    monitor_interval = 0


_FitProgressBar.set_lock(RLock())


def ignore_progress(fraction: float) -> None:
    """Discard a progress update."""


def scale_progress(report_progress: ProgressCallback, fraction: float) -> ProgressCallback:
    """Return the callback for a subtask that is `fraction` of the work tracked by `report_progress`."""
    return lambda completed: report_progress(completed * fraction)


@contextmanager
def show_progress(cell_count: int) -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar if stderr is a terminal and `cell_count` is at least `MIN_CELLS`."""
    if cell_count < MIN_CELLS:
        yield ignore_progress
        return
    with _FitProgressBar(
        total=1,
        leave=False,
        mininterval=REFRESH_SECONDS,
        miniters=0,
        bar_format=BAR_FORMAT,
        delay=DELAY_SECONDS,
        disable=None,
    ) as bar:
        yield lambda fraction: bar.update(min(fraction, 1 - bar.n))
