"""The behaviour of a command's process: its imports, its stderr, and its files after a signal."""

import io
import signal
import stat
import subprocess
import sys

import pandas as pd
import pytest
from helpers import (
    CASES_DIRECTORY,
    CLEAN_COHORT_OPTIONS,
    ROOT,
    assert_cli_succeeds,
    build_cli_command,
    start_process,
    wait_until,
)

from survpfn import SurvPFN
from survpfn.app.prediction import new_rows
from survpfn.app.prediction.request import PredictionRequest
from survpfn.data.cohort.options import CohortOptions

COHORT, NEW_PATIENTS = ROOT / "examples/cohort.csv", ROOT / "examples/new_patients.csv"


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("fit") / "model"
    assert_cli_succeeds("fit", COHORT, *CLEAN_COHORT_OPTIONS, "-o", path)
    return path


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    """New rows that take `predict --explain` many seconds."""
    path = tmp_path_factory.mktemp("new") / "large.csv"
    pd.concat([pd.read_csv(COHORT)] * 500).to_csv(path, index=False)
    return path


def test_cli_import_is_light_and_predict_imports_only_what_it_needs(tmp_path):
    arguments = ["predict", str(CASES_DIRECTORY / "clean.csv"), *CLEAN_COHORT_OPTIONS, "-o", str(tmp_path / "out.csv")]
    script = f"""
import sys
from survpfn.cli import app
at_import = sorted({{"numpy", "torch"}} & set(sys.modules))
app({arguments}, standalone_mode=False)
print(at_import, sorted({{"dask", "distributed", "zarr", "matplotlib", "survpfn.app.report"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1] == "[] []"


def test_training_exits_without_leak_reports(store, tmp_path):
    options = ["--out", tmp_path / "run", "--steps", 2, "--batch", 4, "--width", 32, "--depth", 2]
    result = subprocess.run(
        build_cli_command("train", "run", store, *options), capture_output=True, text=True, check=True
    )
    assert "leaked" not in result.stderr


def test_prediction_with_a_plot_exits_with_empty_stderr(model_file, tmp_path):
    pd.read_csv(COHORT)[:3].to_csv(tmp_path / "new.csv", index=False)
    options = ["--new", tmp_path / "new.csv", "--plot", tmp_path / "one.png", "-o", tmp_path / "out.csv"]
    result = subprocess.run(
        build_cli_command("predict", model_file, *options), capture_output=True, text=True, check=True
    )
    assert result.stderr == ""


def test_commands_keep_the_mode_of_the_outputs_that_they_replace(model_file, tmp_path):
    paths = table_path, plot_path, model_path = [tmp_path / name for name in ("out.csv", "one.svg", "model")]
    for path in paths:
        path.write_bytes(model_file.read_bytes())
        path.chmod(0o600)
    assert_cli_succeeds("predict", model_file, "--new", NEW_PATIENTS, "--plot", plot_path, "-o", table_path)
    assert_cli_succeeds("fit", CASES_DIRECTORY / "clean.csv", *CLEAN_COHORT_OPTIONS, "-o", model_path)
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600] * 3


def test_sigterm_removes_the_partial_file_and_keeps_the_old_output(model_file, large_file, tmp_path):
    (output_path := tmp_path / "out.csv").write_text("original")
    with start_process(
        build_cli_command("predict", model_file, "--new", large_file, "--explain", "-o", output_path)
    ) as process:
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob(".*.partial")))
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == [output_path]
    assert output_path.read_text() == "original"


def test_later_run_removes_a_partial_file_only_after_its_writer_is_killed(model_file, large_file, tmp_path):
    arguments = build_cli_command("predict", model_file, "--new", large_file, "--explain", "-o", tmp_path / "large.csv")
    later_arguments = ["predict", model_file, "--new", NEW_PATIENTS, "-o", tmp_path / "out.csv"]
    with start_process(arguments) as process:
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob(".*.partial")))
        process.send_signal(signal.SIGSTOP)
        assert_cli_succeeds(*later_arguments)
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    assert_cli_succeeds(*later_arguments)
    assert list(tmp_path.iterdir()) == [tmp_path / "out.csv"]


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN])
def test_in_process_command_restores_the_signal_handler(model_file, handler):
    previous_handler = signal.signal(signal.SIGTERM, handler)
    try:
        assert_cli_succeeds("effects", model_file)
        assert signal.getsignal(signal.SIGTERM) == handler
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar_is_drawn_only_on_a_terminal(model_file, monkeypatch, is_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(new_rows, "PROGRESS_DELAY", 0)
    list(new_rows.predict_new_rows(SurvPFN.load(model_file), NEW_PATIENTS, CohortOptions(), PredictionRequest((365,))))
    assert ("Predicting" in stderr.getvalue()) == is_terminal
