"""The estimators neither depend on nor change the global state of the caller's process."""

import inspect
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, make_survival_array, simulate_cohort
from scipy import special
from threadpoolctl import threadpool_limits

from survpfn import MultiStateSurvPFN, RecurrentSurvPFN, SurvPFN, SurvPFNError, UnseenLevelWarning
from survpfn.benchmarks.simulations import interval, multi_state, recurrent, visits
from survpfn.benchmarks.simulations.covariates import RISK_FUNCTIONS
from survpfn.model import fitted, threads, weights
from survpfn.model.process_state import (
    emit_warning,
    isolate_numeric_state,
    suppress_model_warnings,
    use_default_numeric_state,
)

MODEL_PATH = ROOT / "tests/fixtures/v2/cohort.model"
TIMES = [0.5, 1.0]


@contextmanager
def set_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def set_default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


CALLER_SETTINGS = {
    "float64": lambda: set_default_dtype(torch.float64),
    "autocast": lambda: torch.autocast("cpu"),
    "default device": lambda: set_default_device("meta"),
    "device context": lambda: torch.device("meta"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "numpy errstate": lambda: np.errstate(all="raise"),
    "scipy errstate": lambda: special.errstate(all="raise"),
}


def get_numeric_state():
    return {
        "dtype": torch.get_default_dtype(),
        "device": torch.empty(0).device,
        "autocast": torch.is_autocast_enabled("cpu"),
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "threads": torch.get_num_threads(),
        "torch generator": torch.get_rng_state().tolist(),
        "numpy": np.geterr(),
        "scipy": special.geterr(),
    }


@pytest.fixture(scope="module")
def cohorts():
    rng, risk = np.random.default_rng(0), RISK_FUNCTIONS["linear"]
    x, y = simulate_cohort(150)
    visit_cohort = visits.simulate_visits(rng, risk, 40)[0]
    return {
        "standard": (x, make_survival_array(y.event * (1 + x.index % 2), y.time / 365)),
        "visits": (visit_cohort.x, visit_cohort.outcome, None, None, visit_cohort.subject),
        "interval": interval.simulate_interval_censoring(rng, risk, visit_count=2, size=60),
        "recurrent": recurrent.simulate_recurrent_events(rng, risk, 60),
        "multi-state": multi_state.simulate_illness_death(rng, risk, True, 120),
    }


def run_every_estimator(cohorts, path):
    """Return the outputs of fits, loads and predictions of every design, starting with an empty weights cache."""
    weights._load_cached_network.cache_clear()
    x, y = cohorts["standard"]
    model, rows = SurvPFN().fit(x, y), pd.concat([x[:4], x[:1].assign(age=np.nan)])
    model.recalibrate(x, y).save(path)
    outputs = [
        SurvPFN.load(path).predict_outputs(rows, ["risk", "interval", "incidence", "median", "rmst"], TIMES),
        model.explain(rows, 1).to_numpy(),
        model.effects()[["hazard_ratio", "lower", "upper"]].to_numpy(),
        model.score(x, y),
        SurvPFN("paper").fit(x[:40], y[:40]).predict_survival(rows, TIMES),
    ]
    for design in ("visits", "interval"):
        outputs.append(SurvPFN().fit(*cohorts[design]).predict_survival_interval(cohorts[design][0][:3], TIMES))
    x, y = cohorts["recurrent"]
    RecurrentSurvPFN().fit(x, y).save(path)
    outputs.append(RecurrentSurvPFN.load(path).predict_mean_count_interval(x[:3], TIMES))
    x, y = cohorts["multi-state"]
    MultiStateSurvPFN().fit(x, y).save(path)
    return [*outputs, MultiStateSurvPFN.load(path).predict_state_intervals(x[:3], TIMES)]


@pytest.fixture(scope="module")
def expected_outputs(cohorts, tmp_path_factory):
    return run_every_estimator(cohorts, tmp_path_factory.mktemp("expected") / "model")


@pytest.mark.parametrize("setting", CALLER_SETTINGS)
def test_results_and_caller_state_are_unchanged_under_a_global_setting(cohorts, expected_outputs, setting, tmp_path):
    with CALLER_SETTINGS[setting]():
        before = get_numeric_state()
        actual = run_every_estimator(cohorts, tmp_path / "model")
        assert get_numeric_state() == before
    np.testing.assert_equal(actual, expected_outputs)
    # The weights that were cached under the setting remain valid without it.
    assert SurvPFN().fit(*cohorts["standard"]).score(*cohorts["standard"]) == expected_outputs[3]


@pytest.mark.parametrize("setting", CALLER_SETTINGS)
def test_pool_threads_ignore_a_global_setting(cohort, setting, monkeypatch):
    monkeypatch.setattr(threads.joblib, "cpu_count", lambda: 3)
    monkeypatch.setattr(threads, "MIN_POOL_SECONDS", 0)
    monkeypatch.setattr(threads, "ROWS_PER_TILE", 100)
    monkeypatch.setattr(fitted, "ROWS_PER_CHUNK", 50)
    torch.get_num_threads()  # torch sets its limit at its first use
    outputs = []
    for create_context in (nullcontext, CALLER_SETTINGS[setting]):
        with threadpool_limits(3, "openmp"), create_context():
            outputs.append(SurvPFN().fit(*cohort).predict_survival_interval(cohort[0], [365]))
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize("estimator", [SurvPFN, RecurrentSurvPFN, MultiStateSurvPFN])
def test_every_public_method_isolates_the_numeric_state(estimator):
    wrapper_code = isolate_numeric_state(print).__code__
    methods = {
        name: method
        for name, method in inspect.getmembers(estimator, inspect.isroutine)
        if not name.startswith("_") and (method.__module__ or "").startswith("survpfn")
    }
    assert "fit" in methods
    assert [name for name, method in methods.items() if method.__code__ is not wrapper_code] == []


def test_default_dtype_is_restored_after_an_error(model, cohort):
    with set_default_dtype(torch.float64):
        with pytest.raises(SurvPFNError):
            model.predict_survival(cohort[0], [-1])
        assert torch.get_default_dtype() == torch.float64


def test_default_dtype_is_restored_when_the_last_overlapping_call_exits():
    first, second = use_default_numeric_state(), use_default_numeric_state()
    with (
        set_default_dtype(torch.float64),
        ThreadPoolExecutor(1) as first_thread,
        ThreadPoolExecutor(1) as second_thread,
    ):
        first_thread.submit(first.__enter__).result()
        second_thread.submit(second.__enter__).result()
        first_thread.submit(first.__exit__, None, None, None).result()
        overlap_dtype = torch.get_default_dtype()
        second_thread.submit(second.__exit__, None, None, None).result()
        assert overlap_dtype == torch.float32
        assert torch.get_default_dtype() == torch.float64


def test_concurrent_explain_calls_each_warn_once_and_leave_the_filters_unchanged(model, cohort):
    rows, barrier = cohort[0][:20].assign(stage="IV"), threading.Barrier(4, timeout=60)

    def explain_repeatedly(_):
        for _ in range(5):
            barrier.wait()
            model.explain(rows, 365)

    with warnings.catch_warnings(record=True, action="always") as caught, ThreadPoolExecutor(4) as pool:
        filters = list(warnings.filters)
        list(pool.map(explain_repeatedly, range(4)))
        assert warnings.filters == filters
    assert [warning.category for warning in caught] == [UnseenLevelWarning] * 20
    assert {warning.filename for warning in caught} == {__file__}


def test_warning_suppression_is_thread_local():
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning) as caught, suppress_model_warnings():
        emit_warning("suppressed")
        pool.submit(emit_warning, "other thread").result()
    assert [str(warning.message) for warning in caught] == ["other thread"]


def test_concurrent_loads_neither_advance_nor_rewind_the_global_generator():
    torch.manual_seed(0)
    draws = []
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(SurvPFN.load, MODEL_PATH) for _ in range(6)]
        futures += [pool.submit(weights.load_weights, name) for name in ("default", "paper")]
        while not draws or not all(future.done() for future in futures):
            draws.append(torch.rand(1).item())
        for future in futures:
            future.result()
    actual_state = torch.get_rng_state()
    torch.manual_seed(0)
    assert draws == [torch.rand(1).item() for _ in draws]
    assert torch.equal(actual_state, torch.get_rng_state())


FORK_SCRIPT = """
import multiprocessing, sys
import numpy as np, pandas as pd, torch
from survpfn import SurvPFN

model_path, parent_action = sys.argv[1:]
torch.set_num_threads(2)
rng = np.random.default_rng(0)
x, y = rng.normal(size=(300, 3)), pd.DataFrame({"event": rng.random(300) < 0.7, "time": rng.random(300)})

def load_and_fit():
    SurvPFN.load(model_path)
    SurvPFN().fit(x, y).predict(x)
    torch.ones(10**6).exp().sum()  # the worker's other parallel code must not hang either

SurvPFN.load(model_path) if parent_action == "load" else SurvPFN().fit(x, y)
worker = multiprocessing.get_context("fork").Process(target=load_and_fit)
worker.start()
worker.join(90)
exit_code = worker.exitcode
worker.kill()
print(exit_code, torch.get_num_threads())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
@pytest.mark.parametrize("parent_action", ["load", "fit"])
def test_forked_worker_can_load_and_fit(parent_action):
    result = subprocess.run(
        [sys.executable, "-c", FORK_SCRIPT, MODEL_PATH, parent_action],
        env=os.environ | {"OMP_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
        check=True,
    )
    worker_exit_code, parent_thread_count = result.stdout.split()
    assert worker_exit_code == "0", result.stderr
    assert parent_thread_count == "2"
