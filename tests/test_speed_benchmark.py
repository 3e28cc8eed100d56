"""The speed benchmark's measurements and table. No test here depends on run time."""

from pkgutil import resolve_name

import numpy as np
import pandas as pd
import pytest
from helpers import assert_cli_fails, assert_cli_succeeds, invoke_cli
from scipy.stats import spearmanr

from survpfn import read_cohort
from survpfn.benchmarks import timing
from survpfn.benchmarks.simulations.workload import TIMES, select_query_rows, simulate_workload, write_cohort_csv
from survpfn.benchmarks.speed import estimator, reference_libraries
from survpfn.benchmarks.speed import table as speed_table
from survpfn.benchmarks.timing import ProcessMeasurement, measure_in_subprocess, time_python_process
from survpfn.common.errors import InputError, RunError

MIB = 2**20


def resolve_benchmark_function(function_path):
    return resolve_name(f"{timing.__package__}.{function_path}")


def test_peak_memory_excludes_the_calling_process():
    caller_memory = np.ones(400 * MIB // 8)
    peaks = [
        measure_in_subprocess("timing:time_python_process", ["-c", f"b'x' * {size * MIB}"]).peak_bytes
        for size in (200, 300)
    ]
    assert max(peaks) < caller_memory.nbytes
    assert peaks[1] - peaks[0] == pytest.approx(100 * MIB, rel=0.02)


def test_failing_command_raises_instead_of_being_timed():
    with pytest.raises(RunError, match="No such column"):
        time_python_process(["-c", "raise SystemExit('No such column')"])


@pytest.fixture(scope="module")
def reference_arguments():
    x, y = simulate_workload(200, 5)
    return x, y["time"].to_numpy(), y["event"].to_numpy(), select_query_rows(x), TIMES


def test_reference_libraries_fit_and_predict(reference_arguments):
    cox_survival = reference_libraries.run_sksurv_cox(*reference_arguments)
    assert cox_survival.shape == (50, len(TIMES))
    forest_risk = 1 - reference_libraries.run_sksurv_forest(*reference_arguments).mean(1)
    for risk in (forest_risk, reference_libraries.run_xgboost_cox(*reference_arguments)):
        assert spearmanr(risk, 1 - cox_survival.mean(1), alternative="greater").pvalue < 0.001


@pytest.mark.peers
def test_lifelines_reference_predicts_the_cox_curves(reference_arguments):
    expected, event_count = reference_libraries.run_sksurv_cox(*reference_arguments), reference_arguments[2].sum()
    # The model is the same, but lifelines interpolates between the steps.
    assert np.abs(reference_libraries.run_lifelines_cox(*reference_arguments) - expected).mean() < 1 / event_count


def test_timing_functions_return_positive_durations(monkeypatch):
    monkeypatch.setattr(timing, "MAX_REPEATS", 1)
    seconds = [
        estimator.time_fit(100, 5),
        estimator.time_fit_and_predict(100, 5),
        estimator.time_single_row_prediction(100, 5),
        estimator.measure_large_fit(100, 5, 10)[0],
        reference_libraries.time_xgboost_fit(100, 5),
        reference_libraries.time_fit_and_predict(speed_table.REFERENCE_FUNCTIONS["XGBoost"], 100, 5),
    ]
    assert np.isfinite(seconds).all()
    assert min(seconds) > 0


@pytest.mark.parametrize(
    ("design", "column"),
    [
        ("one event", "survival_1"),
        ("competing risks", "incidence_2_1"),
        ("late entry", "survival_1"),
        ("repeated visits", "survival_1"),
        ("interval censoring", "survival_1"),
        ("recurrent events", "count_1"),
        ("three states", "state_ill_1"),
    ],
)
def test_design_workload_predicts_every_query_row(monkeypatch, design, column):
    predictions = []

    def measure_in_process(function_path, *arguments):
        if function_path != "timing:time_python_process":
            return ProcessMeasurement(resolve_benchmark_function(function_path)(*arguments), MIB)
        _, _, command, *options = arguments[0]
        assert_cli_succeeds(command, *options, *["--at", 1] * (command == "predict"))
        if command == "predict":
            predictions.append(pd.read_csv(options[-1]))
        return ProcessMeasurement(1.0, MIB)

    monkeypatch.setattr(timing, "MAX_REPEATS", 1)
    monkeypatch.setattr(speed_table, "measure_in_subprocess", measure_in_process)
    (row,) = speed_table.measure_design(design, 200)
    assert row.result == "1 s and 1 s"
    assert predictions[0][column].count() == 200


def test_table_compares_with_each_reference_and_reports_a_failure(monkeypatch):
    def create_fake_measurement(function_path, *arguments):
        if function_path.endswith("measure_large_fit"):
            if arguments[-1]:
                raise InputError("Too many levels.")
            return ProcessMeasurement((2.0, 18.0), 2**29)
        is_survpfn = function_path.startswith("speed.estimator") or "'-m'" in str(arguments)
        return ProcessMeasurement(2.0 if is_survpfn else 8.0, 2**29)

    monkeypatch.setattr(speed_table, "measure_in_subprocess", create_fake_measurement)
    monkeypatch.setattr(speed_table, "OPTIONAL_LIBRARIES", ())
    result = invoke_cli("benchmark", "speed", "--peer", "custom:fit")
    rows = {cells[0]: cells[1:] for cells in (line[2:-2].split(" | ") for line in result.stdout.splitlines())}
    assert rows["`fit`, 700 x 20"] == ["2 s", "0.50 GiB", "XGBoost, 8 s in 0.50 GiB: SurvPFN is 4.0x as fast"]
    assert rows["`survpfn predict`, 500,000 x 20"][2].endswith("8 s: SurvPFN takes 0.2x as long")
    assert rows["`fit`, 250,000 x 100"][1] == "0.50 GiB, 18 bytes per cell"
    assert all(name in rows["fit and predict, 200 x 5"][2] for name in [*speed_table.REFERENCE_FUNCTIONS, "custom:fit"])
    assert "forest" not in rows["fit and predict, 50,000 x 20"][2]
    assert "Too many levels." in result.stdout
    assert result.exit_code == 1


def test_every_function_path_in_the_table_resolves(monkeypatch):
    function_paths = set()

    def record_function_path(function_path, *arguments):
        function_paths.add(function_path)
        values = {"measure_large_fit": (1, 1), "time_python_api": (1, 1), "cross_validate_suite": (1, 1, 1)}
        default = [] if "pipeline" in function_path else 1
        return ProcessMeasurement(values.get(function_path.partition(":")[2], default), MIB)

    monkeypatch.setattr(speed_table, "measure_in_subprocess", record_function_path)
    monkeypatch.setattr(speed_table, "OPTIONAL_LIBRARIES", ())
    assert_cli_succeeds("benchmark", "speed", "all")
    assert function_paths
    assert all(map(callable, map(resolve_benchmark_function, function_paths)))
    assert all(map(callable, map(resolve_name, speed_table.REFERENCE_FUNCTIONS.values())))


def test_unknown_part_is_rejected_before_any_measurement():
    assert "Unknown part 'fits'" in assert_cli_fails("benchmark", "speed", "memory", "fits")


def test_cohort_file_contains_the_simulated_cohort(tmp_path):
    write_cohort_csv(tmp_path / "cohort.csv", 100, 5)
    x, y = simulate_workload(100, 5)
    cohort = read_cohort(tmp_path / "cohort.csv", time="time", event="event")
    assert np.abs(cohort.x.to_numpy(float) - x.to_numpy()).max() <= 0.0005  # three decimals
    assert (cohort.y["event"] == y["event"]).all()
