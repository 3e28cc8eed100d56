"""The fit's progress bar is drawn only on a terminal, and leaves the process's state unchanged."""

import io
import json
import subprocess
import sys

import numpy as np
from helpers import make_survival_array

from survpfn import SurvPFN
from survpfn.model.additive_cox import progress

# The start method can be set only once per process, so this needs a new one.
PROCESS_STATE_SCRIPT = """
import io, json, multiprocessing, sys, threading
from survpfn.model.additive_cox import progress

progress.DELAY_SECONDS, states = 0, {}
for is_terminal in (False, True):
    sys.stderr = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    with progress.show_progress(progress.MIN_CELLS) as report_progress:
        report_progress(0.5)
    states[is_terminal] = [multiprocessing.get_start_method(allow_none=True), threading.active_count()]
print(json.dumps(states))
"""


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def capture_stderr_of_fit(monkeypatch, stream):
    for name in ("MIN_CELLS", "DELAY_SECONDS", "REFRESH_SECONDS"):
        monkeypatch.setattr(progress, name, 0)
    monkeypatch.setattr(sys, "stderr", stream)
    rng = np.random.default_rng(0)
    SurvPFN().fit(rng.normal(size=(100, 2)), make_survival_array(np.ones(100, bool), rng.exponential(size=100)))
    return stream.getvalue()


def test_fit_draws_a_bar_on_a_terminal(monkeypatch):
    assert "Fitting" in capture_stderr_of_fit(monkeypatch, FakeTerminal())


def test_fit_writes_nothing_to_a_redirected_stderr(monkeypatch):
    assert capture_stderr_of_fit(monkeypatch, io.StringIO()) == ""


def test_bar_neither_fixes_the_start_method_nor_leaves_a_thread():
    result = subprocess.run([sys.executable, "-c", PROCESS_STATE_SCRIPT], capture_output=True, text=True, check=True)
    assert json.loads(result.stdout) == {"false": [None, 1], "true": [None, 1]}
