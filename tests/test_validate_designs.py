"""`survpfn validate` on simulated recurrent-event, multi-state and interval-censored cohorts."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_cli_fails, assert_cli_succeeds

from survpfn import read_cohort, validate
from survpfn.benchmarks.simulations import interval, multi_state, recurrent
from survpfn.benchmarks.simulations.covariates import RISK_FUNCTIONS
from survpfn.data.cohort.options import format_option_name

LINEAR = RISK_FUNCTIONS["linear"]
SIMULATIONS = {
    "recurrent": lambda rng, size: recurrent.simulate_recurrent_events(rng, LINEAR, size),
    "multi_state": lambda rng, size: multi_state.simulate_illness_death(rng, LINEAR, False, size),
    "interval": lambda rng, size: interval.simulate_interval_censoring(rng, LINEAR, 3, size),
}
OPTIONS = {
    "recurrent": {"id": "subject", "time": "time", "event": "event", "competing": "2", "recurrent": True},
    "multi_state": {"id": "subject", "entry": "entry", "time": "time", "from_": "from", "event": "to"},
    "interval": {"lower": "lower", "upper": "upper"},
}


@pytest.fixture(autouse=True)
def change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate_table(design, size, seed=0):
    x, y = SIMULATIONS[design](np.random.default_rng(seed), size)
    return y.join(x)


def get_cli_options(design):
    pairs = OPTIONS[design].items()
    return [part for name, value in pairs for part in (format_option_name(name), value) if part is not True]


def get_primary_loss(report):
    return next(score for score in report["scores"] if score["overall"] and not score["higher_is_better"])


@pytest.mark.parametrize("design", OPTIONS)
def test_covariate_models_have_lower_loss_than_nonparametric_and_uninformative_baselines(design):
    simulate_table(design, 500).to_csv("cohort.csv", index=False)
    source = read_cohort("cohort.csv", drop="d", **OPTIONS[design])  # models would extrapolate in the split's column
    report = validate(source, [1], temporal="d", compare="c", subgroup="treated")
    survpfn, nonparametric, regression, uninformative = (
        model["value"] for model in get_primary_loss(report)["models"].values()
    )
    assert max(survpfn, regression) < min(nonparametric, uninformative)
    assert report["cohort"]["tested_rows"] == sum(group["subjects"] for group in report["subgroups"]) == 150
    assert sum(group["events"] for group in report["subgroups"]) == report["cohort"]["tested_events"]


@pytest.mark.parametrize("design", OPTIONS)
def test_saved_model_is_calibrated_on_a_cohort_from_the_training_distribution(design):
    simulate_table(design, 1500).to_csv("cohort.csv", index=False)
    simulate_table(design, 600, seed=1).to_csv("other.csv", index=False)
    assert_cli_succeeds("fit", "cohort.csv", *get_cli_options(design), "-o", "model")
    report = validate("model", [1], external="other.csv")
    assert all(difference["high"] < 0 for difference in get_primary_loss(report)["differences"].values())
    for calibration in report["calibration"]:  # three standard errors of a count, or of Turnbull's estimate
        assert calibration["mean_predicted"] == pytest.approx(
            calibration["observed"], abs=0.24 if design == "recurrent" else 0.1
        )


def test_cross_validation_tests_each_subject_once():
    simulate_table("multi_state", 150).to_csv("cohort.csv", index=False)
    assert_cli_succeeds("validate", "cohort.csv", *get_cli_options("multi_state"), "--at", 1, "-o", "report.html")
    report = json.loads(Path("report.json").read_text())
    assert report["cohort"]["tested_rows"] == 150
    assert [calibration["quantity"] for calibration in report["calibration"]] == ["well", "ill", "dead"]
    assert sum(calibration["mean_predicted"] for calibration in report["calibration"]) == pytest.approx(1)
    assert "Aalen-Johansen" in Path("report.html").read_text(encoding="utf-8")


def test_unscorable_start_and_unknown_state_are_rejected():
    simulate_table("interval", 100).to_csv("cohort.csv", index=False)
    assert "--given" in assert_cli_fails(
        "validate", "cohort.csv", *get_cli_options("interval"), "--given", 1, "-o", "report.html"
    )
    sojourns = simulate_table("multi_state", 150)
    sojourns.to_csv("cohort.csv", index=False)
    sojourns.replace("dead", "deceased").to_csv("other.csv", index=False)
    message = assert_cli_fails(
        "validate", "cohort.csv", *get_cli_options("multi_state"), "--external", "other.csv", "-o", "report.html"
    )
    assert "no state 'deceased'" in message
