"""The `predict`, `fit` and `validate` commands, end to end."""

import json
import shutil

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import CASES_DIRECTORY, CLEAN_COHORT_OPTIONS, ROOT, assert_cli_fails, assert_cli_succeeds

from survpfn import SurvPFN, plots, read_cohort
from survpfn.data.datasets.survset import load_cohort

EXAMPLE = pd.read_csv(ROOT / "examples/cohort.csv")[:240]


def write_csv(table, directory, name="cohort.csv"):
    table.to_csv(directory / name, index=False)
    return directory / name


def run_predict(directory, *arguments):
    assert_cli_succeeds("predict", *arguments, "-o", directory / "out.csv")
    return pd.read_csv(directory / "out.csv", dtype={"id": str})


def run_validate(directory, *arguments):
    assert_cli_succeeds("validate", *arguments, "-o", directory / "report.html")
    return json.loads((directory / "report.json").read_text())


def test_model_file_cohort_file_and_python_give_equal_predictions(tmp_path):
    cohort, new = write_csv(EXAMPLE, tmp_path), ROOT / "examples/new_patients.csv"
    assert_cli_succeeds("fit", cohort, *CLEAN_COHORT_OPTIONS, "-o", tmp_path / "model")
    arguments = ["--new", new, "--at", "365,730", "--given", 100]
    from_model = run_predict(tmp_path, tmp_path / "model", *arguments)
    pd.testing.assert_frame_equal(from_model, run_predict(tmp_path, cohort, *CLEAN_COHORT_OPTIONS, *arguments))
    y = pd.DataFrame({"event": EXAMPLE.status == "Dead", "time": EXAMPLE.days})
    model, rows = SurvPFN().fit(EXAMPLE.drop(columns=["days", "status"]), y), pd.read_csv(new)
    np.testing.assert_allclose(
        from_model["survival_730"], model.predict_survival(rows, 730, given=100)[:, 0], atol=1e-5
    )
    np.testing.assert_allclose(from_model["rmst_730"], model.predict_rmst(rows, 730, given=100), rtol=1e-5)
    assert b"S0001" not in (tmp_path / "model").read_bytes()


def test_out_of_fold_prediction_is_independent_of_the_rows_outcome(tmp_path):
    before = run_predict(tmp_path, write_csv(EXAMPLE, tmp_path), *CLEAN_COHORT_OPTIONS, "--at", 365)
    after = run_predict(
        tmp_path,
        write_csv(EXAMPLE.assign(days=EXAMPLE.days.mask(EXAMPLE.index == 0, 5)), tmp_path),
        *CLEAN_COHORT_OPTIONS,
        "--at",
        365,
    )
    assert before["risk"][0] == after["risk"][0]
    assert (before["risk"] != after["risk"]).mean() > 0.7


def test_notes_report_unfamiliar_values_unreached_medians_and_unsupported_times(tmp_path):
    new = write_csv(
        EXAMPLE[:2].assign(age=[140, 25], stage=["IV", " i"], arm="TREATED", marker=0.5, bmi=26), tmp_path, "new.csv"
    )
    table = run_predict(tmp_path, write_csv(EXAMPLE, tmp_path), *CLEAN_COHORT_OPTIONS, "--new", new, "--at", "365,9000")
    assert "age is above" in table.notes[0]
    assert "level 'IV'" in table.notes[0]
    assert "level" not in table.notes[1]
    assert "median not reached" in table.notes[1]
    assert np.isnan(table["median"][1])
    assert table["survival_9000"].isna().all()
    assert "follow-up ends" in table.notes[0]
    assert "no column 'age'" in assert_cli_fails(
        "predict",
        tmp_path / "cohort.csv",
        *CLEAN_COHORT_OPTIONS,
        "--new",
        write_csv(EXAMPLE.drop(columns="age"), tmp_path, "n.csv"),
        "-o",
        tmp_path / "o.csv",
    )


def test_input_is_not_overwritten_through_a_symbolic_link(tmp_path):
    cohort = shutil.copy(CASES_DIRECTORY / "clean.csv", tmp_path / "cohort.csv")
    (tmp_path / "link.csv").symlink_to(cohort)
    for name in ("predict", "fit"):
        assert "also an input" in assert_cli_fails(name, cohort, *CLEAN_COHORT_OPTIONS, "-o", tmp_path / "link.csv")
    assert cohort.read_bytes() == (CASES_DIRECTORY / "clean.csv").read_bytes()


def test_formula_text_is_escaped_in_csv_and_excel(tmp_path):
    cohort = write_csv(EXAMPLE.assign(id="=1+" + EXAMPLE.index.astype(str)).rename(columns={"id": "@id"}), tmp_path)
    options = [cohort, "--time", "days", "--event", "status", "--id", "@id"]
    assert run_predict(tmp_path, *options)["'@id"][0] == "'=1+0"
    assert_cli_succeeds("predict", *options, "-o", tmp_path / "out.xlsx")
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+0", "s")


def test_commands_support_competing_risks(tmp_path):
    cohort = load_cohort("Melanoma-causes")
    table = cohort.x.assign(
        days=cohort.outcome.time, status=np.array(["alive", "melanoma", "other"])[cohort.outcome.event]
    )
    options = [
        write_csv(table, tmp_path),
        "--time",
        "days",
        "--event",
        "status",
        "--event-is",
        "melanoma",
        "--at",
        1500,
    ]
    assert "--competing" in assert_cli_fails("predict", *options, "-o", tmp_path / "out.csv")
    probabilities = run_predict(tmp_path, *options, "--competing", "other")[
        ["survival_1500", "incidence_melanoma_1500", "incidence_other_1500"]
    ]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)
    calibration = run_validate(tmp_path, *options, "--competing", "other")["calibration"][0]
    assert calibration["mean_predicted"] == pytest.approx(calibration["observed"], abs=0.03)


def test_commands_support_start_stop_rows(tmp_path):
    cohort = load_cohort("heart")
    table = cohort.x.assign(
        id=cohort.subject, since=cohort.entry, days=cohort.outcome.time, status=cohort.outcome.event
    )
    options = [write_csv(table, tmp_path), *CLEAN_COHORT_OPTIONS, "--entry", "since", "--given", 20, "--at", 200]
    file_without_ids = write_csv(table.drop(columns="id"), tmp_path, "unnamed.csv")
    assert "--id" in assert_cli_fails(
        "fit", file_without_ids, *CLEAN_COHORT_OPTIONS[:4], "--entry", "since", "-o", tmp_path / "model"
    )
    at_risk = table.query("since <= 20 < days")
    assert run_predict(tmp_path, *options)["id"].astype(int).tolist() == at_risk["id"].tolist()
    report = run_validate(tmp_path, *options)
    assert report["cohort"]["tested_rows"] == len(at_risk)
    assert "each subject" in report["methods"][0]


def test_commands_support_age_as_the_time_scale(tmp_path):
    table = EXAMPLE.assign(days=EXAMPLE.age + EXAMPLE.days / 200)
    options = [write_csv(table, tmp_path), *CLEAN_COHORT_OPTIONS, "--entry", "age"]
    assert "too early" in assert_cli_fails("predict", *options, "--at", 5, "-o", tmp_path / "out.csv")
    assert (run_predict(tmp_path, *options)["given"] > 40).all()
    assert "only after entry" in run_validate(tmp_path, *options, "--given", 60, "--at", 65)["methods"][-1]


def test_plots_show_the_predicted_values():
    source = read_cohort(CASES_DIRECTORY / "clean.csv", time="days", event="status")
    model = SurvPFN().fit(source.x, source.y)
    times, survival = plots.plot_survival(model, source.x[:2], ["a", "b"]).axes[0].lines[1].get_data()
    np.testing.assert_allclose(survival, model.predict_survival(source.x[1:2], times)[0], atol=1e-6)
    assert len(plots.plot_incidence(model, source.x).axes[0].collections) == 1
