"""Thread limits, the thread pool, device selection, and prediction from Dask's threads."""

import threading
import time

import dask.dataframe as dd
import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from survpfn import SurvPFN
from survpfn.benchmarks.simulations.workload import simulate_workload
from survpfn.model import base, fitted, threads
from survpfn.model.additive_cox.precision import force_full_precision
from survpfn.model.additive_cox.recipe import AdditiveCoxRecipe
from survpfn.model.threads import CpuUsage, limit_threads, map_in_parallel, run_in_parallel


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.mark.parametrize(
    ("seconds", "allowed", "idle", "quota", "expected"),
    [(9, 4, 3, 8, 3), (9, 2, 1.33, 8, 1), (9, 2, 1.9, 8, 2), (9, 2, 8, 8, 2), (9, 8, 8, 2, 2), (0.1, 4, 4, 8, 1)],
)
def test_intra_op_threads_are_the_idle_cores_within_every_limit(monkeypatch, seconds, allowed, idle, quota, expected):
    monkeypatch.setattr(CpuUsage, "read_counters", lambda: CpuUsage(now := time.monotonic(), idle * now))
    monkeypatch.setattr(threads.joblib, "cpu_count", lambda: quota)
    torch.get_num_threads()  # torch sets its limit at its first use
    with threadpool_limits(allowed, "openmp"):
        with limit_threads(seconds):
            assert torch.get_num_threads() == expected
        assert torch.get_num_threads() == allowed


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(threads.joblib, "cpu_count", lambda: 3)
    torch.get_num_threads()
    with threadpool_limits(3, "openmp"):
        yield


def test_pool_runs_tiles_concurrently_with_one_intra_op_thread_each(three_cores):
    barrier = threading.Barrier(3, timeout=30)

    def process_tile(index):
        barrier.wait()  # which needs three threads at once
        return index, torch.get_num_threads(), list(map_in_parallel(lambda _: threading.get_ident(), range(2)))

    with limit_threads(9, tile_count=100):
        indices, limits, inner = zip(*map_in_parallel(process_tile, range(6)), strict=True)
    assert indices == tuple(range(6))
    assert set(limits) == {1}
    assert all(first == second for first, second in inner)
    assert len({first for first, _ in inner}) == 3


def test_error_of_the_first_failing_tile_is_raised(three_cores):
    later_failed, started = threading.Event(), []

    def process_tile(index):
        started.append(index)
        if index == 0:
            later_failed.wait(30)
        later_failed.set()
        raise ValueError(f"tile {index}")

    with limit_threads(9, tile_count=100), pytest.raises(ValueError, match="tile 0"):
        run_in_parallel(process_tile, range(100))
    assert len(started) <= 3


def test_results_are_bit_identical_for_any_thread_count(three_cores, monkeypatch):
    monkeypatch.setattr(threads, "ROWS_PER_TILE", 500)
    monkeypatch.setattr(threads, "MIN_POOL_SECONDS", 0)
    monkeypatch.setattr(fitted, "ROWS_PER_CHUNK", 300)
    x, y = simulate_workload(3000, 6, level_count=50)
    x.iloc[::200, 0] = np.nan

    def fit_and_predict():
        model = SurvPFN().fit(x, y)
        assert "interaction" in set(model.effects()["kind"])
        return model.predict_outputs(x, ["interval"], [0.5, 2])["interval"]

    multithreaded = fit_and_predict()
    with threadpool_limits(1, "openmp"):
        np.testing.assert_array_equal(multithreaded, fit_and_predict())


def test_overlapping_calls_restore_the_blas_thread_limit():
    with threadpool_limits(2, "blas"):
        before, first, second = get_blas_thread_counts(), limit_threads(0), limit_threads(0)
        first.__enter__(), second.__enter__()
        assert get_blas_thread_counts() == {1}
        first.__exit__(None, None, None), second.__exit__(None, None, None)
        assert get_blas_thread_counts() == before


def test_overlapping_calls_keep_full_precision_until_the_last_exits():
    torch.set_float32_matmul_precision("high")
    try:
        first, second = force_full_precision(), force_full_precision()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert torch.get_float32_matmul_precision() == "highest"
        second.__exit__(None, None, None)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_only_a_large_fit_selects_a_device(cohort, monkeypatch):
    requested_devices, (x, y) = [], cohort
    monkeypatch.setattr(base, "choose_device", lambda name: requested_devices.append(name) or base.CPU)
    SurvPFN().fit(x, y).predict(x)
    assert requested_devices == []
    monkeypatch.setattr(AdditiveCoxRecipe, "cells_per_second", x.size)
    SurvPFN().fit(x, y)
    assert requested_devices == ["auto"]


def test_partitioned_parquet_predictions_match_the_full_table(cohort, model, tmp_path):
    x = cohort[0].assign(id=range(300))
    x.to_parquet(tmp_path / "patients", partition_cols=["arm", "stage"], index=False)

    def predict_partition(part):
        lower, upper = model.predict_survival_interval(part, [365])
        return part[["id"]].assign(risk=model.predict(part), lower=lower[:, 0], upper=upper[:, 0])

    rows = dd.read_parquet(tmp_path / "patients")
    rows = rows.map_partitions(lambda part: part[part.stage != "II"])  # which leaves two partitions empty
    rows.map_partitions(predict_partition, meta=predict_partition(x[:0])).to_parquet(
        tmp_path / "scores", compute_kwargs={"num_workers": 3}
    )
    actual = dd.read_parquet(tmp_path / "scores").compute().sort_values("id")
    assert rows.npartitions == 6
    np.testing.assert_allclose(actual, predict_partition(x[x.stage != "II"]), atol=1e-5)
