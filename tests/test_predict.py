"""`survpfn predict` on new rows: streaming, explanations, and invalid requests."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import CLEAN_COHORT_OPTIONS, ROOT, assert_cli_fails, assert_cli_succeeds

from survpfn import SurvPFN, plots
from survpfn.data.cohort import files

COHORT, NEW_PATIENTS = ROOT / "examples/cohort.csv", ROOT / "examples/new_patients.csv"


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("fit") / "model"
    assert_cli_succeeds("fit", COHORT, *CLEAN_COHORT_OPTIONS, "--device", "cpu", "-o", path)
    return path


@pytest.fixture(autouse=True)
def change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_chunked_prediction_equals_full_prediction_and_a_late_error_writes_nothing(model_file, monkeypatch, tmp_path):
    assert_cli_succeeds("predict", model_file, "--new", COHORT, "-o", "full.csv")
    monkeypatch.setattr(files, "_get_chunk_row_count", lambda columns: 250)
    batch_sizes, predict_outputs = [], SurvPFN.predict_outputs
    monkeypatch.setattr(
        SurvPFN, "predict_outputs", lambda m, x, *a, **k: batch_sizes.append(len(x)) or predict_outputs(m, x, *a, **k)
    )
    assert_cli_succeeds("predict", model_file, "--new", COHORT, "-o", "chunked.parquet")
    chunked, full = (
        pd.read_parquet("chunked.parquet").fillna({"notes": ""}),
        pd.read_csv("full.csv").fillna({"notes": ""}),
    )
    pd.testing.assert_frame_equal(chunked, full, rtol=1e-4, atol=1e-5)
    assert max(batch_sizes) <= 250

    table = pd.read_csv(COHORT)
    table.assign(age=table.age.astype(str).mask(table.index == 590, "6O")).to_csv("bad.csv", index=False)
    files_before = set(tmp_path.iterdir())
    assert "592" in assert_cli_fails("predict", model_file, "--new", "bad.csv", "-o", "out.csv")
    assert set(tmp_path.iterdir()) == files_before


def test_attributions_sum_to_the_risk_and_the_plot_shows_the_selected_patient(model_file):
    new = pd.read_csv(NEW_PATIENTS)
    arguments = [
        "--new",
        NEW_PATIENTS,
        "--at",
        "365,730",
        "--given",
        100,
        "--explain",
        "--plot",
        "one.svg",
        "-o",
        "out.csv",
    ]
    assert_cli_succeeds("predict", model_file, *arguments, "--patient", new.id[2])
    table = pd.read_csv("out.csv")
    np.testing.assert_allclose(table.filter(regex="^share_|^baseline_").sum(axis=1), 1 - table.survival_730, atol=1e-5)
    with open("one.svg") as figure:
        assert f"{1 - table.survival_730[2]:.1%}" in figure.read()
    *_, total_bar = plots.plot_explanation(SurvPFN.load(model_file), new[2:3], 730, given=100).axes[0].patches
    assert total_bar.get_width() == pytest.approx(1 - table.survival_730[2], abs=1e-5)
    assert "'absent'" in assert_cli_fails("predict", model_file, *arguments, "--patient", "absent")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--given", 365, "--horizon", 100], "--horizon 100 is too early"),
        (["--given", 365, "--horizon", 365], "--horizon 365 is too early"),
        (["--given", 365, "--at", 100], "--at 100 is too early"),
        (["--given", 9999], "Nobody was at risk"),
        (["--given", "nan"], "--given is nan"),
        (["--given", "age"], "--within"),
        (["--given", "agee", "--within", 9], "Did you mean 'age'"),
        (["--at", 1, "--within", 2], "Choose one"),
        (["--state", "well"], "--state cannot"),
        (["--patient", "N1"], "--plot"),
        (["--weights", "paper"], "already fitted"),
        (["--device", "gpu"], "gpu"),
    ],
)
def test_invalid_request_is_rejected_without_output(model_file, tmp_path, options, message):
    assert message in assert_cli_fails("predict", model_file, "--new", NEW_PATIENTS, *options, "-o", "out.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        ["fit", "cohort.csv", *CLEAN_COHORT_OPTIONS, "-o", "absent/../cohort.csv"],
        ["fit", "cohort.csv", *CLEAN_COHORT_OPTIONS, "-o", "new.csv"],
        ["fit", "cohort.csv", *CLEAN_COHORT_OPTIONS, "--weights", "run", "-o", "run/weights.safetensors"],
        ["predict", "cohort.csv", *CLEAN_COHORT_OPTIONS, "-o", "absent/../cohort.csv"],
        ["predict", "model.png", "--new", "new.csv", "-o", "absent/../new.csv"],
        ["predict", "model.png", "--new", "new.csv", "--explain", "--plot", "absent/../model.png", "-o", "out.csv"],
    ],
)
def test_commands_do_not_overwrite_their_inputs(model_file, tmp_path, arguments):
    (tmp_path / "run").mkdir()
    copies = {
        "cohort.csv": COHORT,
        "new.csv": NEW_PATIENTS,
        "model.png": model_file,
        "run/weights.safetensors": model_file,
    }
    for name, source in copies.items():
        shutil.copy(source, name)
    assert "Choose another name" in assert_cli_fails(*arguments)
    assert all((tmp_path / name).read_bytes() == source.read_bytes() for name, source in copies.items())


def test_paper_weights_predict_but_cannot_be_saved(tmp_path):
    table = pd.read_csv(COHORT)[["id", "days", "status", "age", "stage"]][:80]
    table.to_csv("cohort.csv", index=False)
    (tmp_path / "paper").mkdir()  # the name means the shipped weights, so this directory is not an input
    arguments = ["cohort.csv", *CLEAN_COHORT_OPTIONS, "--weights", "paper"]
    assert_cli_succeeds("predict", *arguments, "--new", NEW_PATIENTS, "--at", 365, "-o", "paper/out.csv")
    y = pd.DataFrame({"event": table.status == "Dead", "time": table.days})
    expected = SurvPFN("paper").fit(table[["age", "stage"]], y).predict_survival(pd.read_csv(NEW_PATIENTS), 365)
    np.testing.assert_allclose(pd.read_csv("paper/out.csv").survival_365, expected[:, 0], atol=1e-5)
    assert "cannot be saved" in assert_cli_fails("fit", *arguments, "-o", "model")
