"""For each study design, the `fit` and `predict` commands match the Python estimator."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import CLEAN_COHORT_OPTIONS, ROOT, assert_cli_fails, assert_cli_succeeds

from survpfn import SurvPFN
from survpfn.model.designs.multi_state import MultiStateSurvPFN
from survpfn.model.designs.recurrent import RecurrentSurvPFN

COHORT = pd.read_csv(ROOT / "examples/cohort.csv")[["id", "days", "status", "age", "stage"]][:150]
X, DIED, DAYS = COHORT[["age", "stage"]], COHORT.status == "Dead", COHORT.days
ILL = (COHORT.index % 3 == 0) & (DAYS > 2)
EVENTS = pd.concat([COHORT[ILL].assign(days=DAYS // 2, status="ill"), COHORT]).sort_values(["id", "days"])
SOJOURNS = pd.concat(
    [
        COHORT.assign(
            since=0, state="well", days=DAYS.mask(ILL, DAYS // 2), to=COHORT.status.where(DIED).mask(ILL, "ill")
        ),
        COHORT.assign(since=DAYS // 2, state="ill", to=COHORT.status.where(DIED))[ILL],
    ]
).drop(columns="status")
VISITS = pd.concat(COHORT.assign(day=day, age=COHORT.age + day / 50)[day < DAYS] for day in (0, 200, 400))
RECURRENT = [*CLEAN_COHORT_OPTIONS, "--recurrent", "--event-is", "ill", "--competing", "Dead", "--censored-is", "Alive"]
MULTI_STATE = ["--id", "id", "--entry", "since", "--time", "days", "--from", "state", "--event", "to"]


@pytest.fixture(autouse=True)
def change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_fit(table, *options):
    table.to_csv("cohort.csv", index=False)
    assert_cli_succeeds("fit", "cohort.csv", *options, "-o", "model")


def run_predict(*arguments):
    assert_cli_succeeds("predict", *arguments, "-o", "out.parquet")
    return pd.read_parquet("out.parquet")


def predict_new_table(new, *options):
    new.to_csv("new.csv", index=False)
    return run_predict("model", "--new", "new.csv", *options)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.reshape(expected, np.shape(actual)), atol=1e-4, equal_nan=False)


def test_given_column_sets_a_start_time_per_row():
    table = COHORT.assign(days=COHORT.age + DAYS / 100)
    run_fit(table, *CLEAN_COHORT_OPTIONS, "--entry", "age")
    model = SurvPFN().fit(X[["stage"]], pd.DataFrame({"event": DIED, "time": table.days}), entry=table.age)
    new = pd.DataFrame({"stage": "II", "age": [55, 70, 200, None]})
    actual = predict_new_table(new, "--given", "age", "--within", 3)
    assert_close(
        actual.survival_within_3[:2], [model.predict_survival(new[:1], age + 3, given=age) for age in (55, 70)]
    )
    assert_close(actual.rmst_within_3[1], model.predict_rmst(new[:1], 73, given=70))
    assert actual.survival_within_3[2:].isna().all()
    assert "nobody" in actual.notes[2]
    assert "missing" in actual.notes[3]
    actual = predict_new_table(new[:2], "--given", "age", "--at", 60)
    assert actual.survival_60.isna().tolist() == [False, True]
    assert "before its start" in actual.notes[1]
    out_of_fold = run_predict("cohort.csv", *CLEAN_COHORT_OPTIONS, "--entry", "age", "--given", "age", "--within", 3)
    assert out_of_fold.given.tolist() == table.age.tolist()


def test_case_weights_are_passed_to_the_estimator():
    weight = np.where(DIED, 1, 8)
    run_fit(COHORT.assign(w=weight), *CLEAN_COHORT_OPTIONS, "--case-weight", "w")
    model = SurvPFN().fit(X, pd.DataFrame({"event": DIED, "time": DAYS}), sample_weight=weight)
    assert_close(predict_new_table(X[:5], "--at", 700).survival_700, model.predict_survival(X[:5], 700))


def test_forecast_uses_only_visits_up_to_the_start():
    run_fit(VISITS, *CLEAN_COHORT_OPTIONS, "--visit", "day")
    x, y = VISITS[["age", "stage"]], pd.DataFrame({"event": VISITS.status == "Dead", "time": VISITS.days})
    model = SurvPFN().fit(x, y, entry=VISITS.day, subject=VISITS.id)
    arguments = ["--visit", "day", "--given", 300, "--at", 700]
    actual = predict_new_table(VISITS.assign(age=VISITS.age.mask(VISITS.day > 300, 20)), *arguments)
    assert_close(
        actual.survival_700, model.predict_survival(model.at_landmark(x, VISITS.id, VISITS.day, 300), 700, 300)
    )
    irregular_visits = VISITS.assign(
        day=VISITS.day * (1 + VISITS.index % 3 / 9), age=VISITS.age + VISITS.day * (VISITS.index % 5) / 99
    )
    explained = predict_new_table(irregular_visits, *arguments, "--explain")
    assert_close(explained.filter(regex="^share_|^baseline_").sum(axis=1), 1 - explained.survival_700)
    assert np.ptp(explained.baseline_700) < 1e-6  # the reference patient does not depend on a row's history
    assert len(predict_new_table(VISITS, "--visit", "day", "--given", "day", "--within", 100)) == len(VISITS)
    assert "--visit day" in assert_cli_fails("predict", "model", "--new", "new.csv", "-o", "out.csv")
    assert sorted(run_predict("cohort.csv", *CLEAN_COHORT_OPTIONS, *arguments).id) == sorted(COHORT.id[DAYS > 300])


def test_interval_censored_predictions_match_the_estimator():
    y = pd.DataFrame({"lower": DAYS // 100 * 100, "upper": (DAYS // 100 * 100 + 100).where(DIED)})
    run_fit(X.join(y), "--lower", "lower", "--upper", "upper")
    assert_close(predict_new_table(X[:5], "--at", 700).survival_700, SurvPFN().fit(X, y).predict_survival(X[:5], 700))


def test_recurrent_event_predictions_match_the_estimator():
    run_fit(EVENTS, *RECURRENT)
    y = pd.DataFrame({"event": EVENTS.status.map({"Alive": 0, "ill": 1, "Dead": 2}), "time": EVENTS.days})
    model = RecurrentSurvPFN().fit(EVENTS[["age", "stage"]], y, subject=EVENTS.id)
    actual = predict_new_table(X[:5], "--at", 700, "--given", 100, "--plot", "one.svg")
    assert "Expected number of events" in Path("one.svg").read_text()
    assert_close(actual.count_700, model.predict_mean_count(X[:5], 700, 100))
    assert_close(actual[["lower_700", "upper_700"]].T, model.predict_mean_count_interval(X[:5], 700, given=100))
    assert_close(actual.survival_700, model.predict_survival(X[:5], 700, 100))
    assert run_predict("cohort.csv", *RECURRENT).id.tolist() == COHORT.id.tolist()
    assert "--explain cannot" in assert_cli_fails("predict", "model", "--new", "new.csv", "--explain", "-o", "out.csv")
    assert "does not support recurrent" in assert_cli_fails("serve", "model")


def test_multi_state_predictions_match_the_estimator():
    run_fit(SOJOURNS, *MULTI_STATE)
    y = SOJOURNS.rename(columns={"since": "entry", "days": "time", "state": "from"})[["entry", "time", "from", "to"]]
    model = MultiStateSurvPFN().fit(SOJOURNS[["age", "stage"]], y, subject=SOJOURNS.id)
    new = X[:2].assign(now=["ILL", "well"], since=[120, 0])
    actual = predict_new_table(new, "--state", "now", "--entered", "since", "--given", 200, "--at", 400)
    expected = model.predict_state_probabilities(new, 400, ["ill", "well"], 200, entered=new.since)
    assert_close(actual[[f"state_{state}_400" for state in expected]].T, list(expected.values()))
    assert predict_new_table(new, "--at", 400)["from"].tolist() == ["well", "well"]
    assert predict_new_table(new, "--at", 400, "--given", 200, "--state", "ill").state_well_400.tolist() == [0, 0]
    assert "row(s) 2" in assert_cli_fails("predict", "model", "--new", "new.csv", "--entered", "since", "-o", "out.csv")

    out_of_fold = run_predict("cohort.csv", *MULTI_STATE, "--given", 200, "--plot", "one.svg")
    at_risk = SOJOURNS.query("since <= 200 < days")
    assert "<!-- ill -->" in Path("one.svg").read_text()
    assert out_of_fold[["id", "from"]].values.tolist() == at_risk[["id", "state"]].values.tolist()
