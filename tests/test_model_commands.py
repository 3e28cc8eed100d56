"""The `recalibrate`, `effects` and `example` commands."""

import numpy as np
import pandas as pd
import pytest
from helpers import CLEAN_COHORT_OPTIONS, ROOT, assert_cli_fails, assert_cli_succeeds
from sksurv.datasets import load_gbsg2

from survpfn import SurvPFN

TABLE = pd.read_csv(ROOT / "examples/cohort.csv")[["id", "days", "status", "age", "stage"]]
TABLE["status"] = TABLE.status.mask((TABLE.status == "Dead") & (TABLE.index % 4 == 0), "Moved")
X, CODES = TABLE[["age", "stage"]], {"Alive": 0, "Dead": 1, "Moved": 2}
LABELS = ["--event-is", "Dead", "--censored-is", "Alive"]


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fit")
    TABLE[:400].to_csv(directory / "cohort.csv", index=False)
    assert_cli_succeeds(
        "fit",
        directory / "cohort.csv",
        *CLEAN_COHORT_OPTIONS,
        *LABELS,
        "--competing",
        "Moved",
        "-o",
        directory / "model",
    )
    return directory / "model"


def test_recalibrate_command_matches_the_python_method(model_file, tmp_path):
    sample, original = TABLE[400:].assign(days=TABLE.days // 2), SurvPFN.load(model_file)
    sample.to_csv(path := tmp_path / "sample.csv", index=False)
    assert_cli_succeeds("recalibrate", model_file, path, "-o", tmp_path / "adjusted")
    expected = original.recalibrate(sample, pd.DataFrame({"event": sample.status.map(CODES), "time": sample.days}))
    actual = SurvPFN.load(tmp_path / "adjusted").predict_survival(X, 400)
    np.testing.assert_allclose(actual, expected.predict_survival(X, 400), atol=1e-6)
    assert (actual < original.predict_survival(X, 400)).all()

    assert "also an input" in assert_cli_fails("recalibrate", model_file, path, "-o", model_file)
    relabelled = [*CLEAN_COHORT_OPTIONS, *LABELS, "--censored-is", "Moved", "-o", tmp_path / "wrong"]
    assert "--competing moved" in assert_cli_fails("recalibrate", model_file, path, *relabelled).lower()


def test_example_cohorts_match_the_published_data(tmp_path):
    for name in ("rotterdam", "gbsg"):
        assert "Royston and Altman" in assert_cli_succeeds("example", name, "-o", tmp_path / f"{name}.csv").output
    rotterdam, gbsg = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("rotterdam", "gbsg"))
    assert len(rotterdam) == 2982
    assert rotterdam.notna().all(axis=None)
    assert list(rotterdam) == list(gbsg)
    text_columns = gbsg.select_dtypes("str").columns
    assert {"status", "size"} <= set(text_columns)
    assert all(set(rotterdam[name]) == set(gbsg[name]) for name in text_columns)
    x, y = load_gbsg2()  # scikit-survival's independent copy
    assert sorted(zip(gbsg.days, gbsg.status == "event", gbsg["size"] == "over 50 mm", strict=True)) == sorted(
        zip(y["time"], y["cens"], x.tsize > 50, strict=True)
    )


def test_effects_command_prints_and_writes_hazard_ratios_with_cause_labels(model_file, tmp_path):
    output = assert_cli_succeeds("effects", model_file, "--level", 0.8, "-o", tmp_path / "effects.csv").output
    actual, expected = pd.read_csv(tmp_path / "effects.csv"), SurvPFN.load(model_file).effects(0.8)
    numeric_columns = ["hazard_ratio", "lower", "upper"]
    np.testing.assert_allclose(actual[numeric_columns], expected[numeric_columns], rtol=1e-6)
    assert actual.cause.tolist() == expected.cause.map({1: "dead", 2: "moved"}).tolist()
    assert f"{expected.hazard_ratio[0]:.2f}" in output
    assert "80% intervals" in output
    assert "associations" in output
