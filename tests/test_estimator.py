import re

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, make_survival_array, simulate_cohort
from sksurv.nonparametric import kaplan_meier_estimator

from survpfn import SurvPFN, SurvPFNError, UnseenLevelWarning, UnsupportedTimeWarning
from survpfn.model import fitted, threads
from survpfn.model.additive_cox import tiles

TIMES = np.array([30.0, 200, 365, 900])
RELABELLED = {"I": "3", "II": "1", "III": "2", "control": "z", "treated": "a"}
TRANSFORMS = {
    "column order": lambda x: x[x.columns[::-1]],
    "scale and offset": lambda x: x.assign(age=x.age * 1e-7 + 3, marker=x.marker * 1e12),
    "sign": lambda x: x.assign(age=-x.age, marker=-x.marker),
    "labels": lambda x: x.assign(stage=x.stage.map(RELABELLED), arm=x.arm.map(RELABELLED)),
    "dtypes": lambda x: x.astype({"age": "Int64", "marker": "Float64", "stage": "category", "arm": "string"}),
    "objects": lambda x: x.astype(object),
    "booleans": lambda x: x.assign(arm=(x.arm == "treated").astype("boolean")),
    "dates": lambda x: x.assign(age=pd.Timestamp("1990-01-01", tz="UTC") + pd.to_timedelta(x.age, "D")),
    "dates as text": lambda x: x.assign(age=(pd.Timestamp("1990-01-01") + pd.to_timedelta(x.age, "D")).astype(str)),
    "durations": lambda x: x.assign(age=pd.to_timedelta(x.age, "h")),
    "numbers as text": lambda x: x.assign(marker=x.marker.map(repr, na_action="ignore")),
    "uninformative columns": lambda x: x.assign(same=1.0, empty=np.nan, id=[f"P{i}" for i in x.index]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_predictions_are_invariant_to_column_representation(cohort, model, transform):
    x, y = cohort
    transformed = TRANSFORMS[transform](x)
    survival = SurvPFN().fit(transformed, y).predict_survival(transformed, TIMES)
    np.testing.assert_allclose(survival, model.predict_survival(x, TIMES), atol=2e-5)


def test_predictions_are_invariant_to_row_order_and_time_unit(cohort, model):
    x, y = cohort
    order = np.random.default_rng(0).permutation(len(x))
    other = SurvPFN().fit(x.iloc[order], make_survival_array(y.event, y.time / 365.25)[order])
    np.testing.assert_allclose(other.predict_survival(x, TIMES / 365.25), model.predict_survival(x, TIMES), atol=2e-5)
    np.testing.assert_allclose(other.predict(x), model.predict(x), atol=1e-4)


@pytest.mark.parametrize(("rows", "columns"), [(400, 60), (60, 700)])
def test_predictions_are_invariant_to_column_order_in_wide_tables(rows, columns):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(rows, columns)))
    y = make_survival_array(rng.random(rows) < 0.8, rng.exponential(np.exp(x[0] + x[1] * x[2])))
    a, b = (SurvPFN().fit(table, y).predict_survival(x, [0.5, 2]) for table in (x, x[rng.permutation(columns)]))
    np.testing.assert_allclose(a, b, atol=1e-4)


def test_predictions_are_invariant_to_tile_size(cohort, model, monkeypatch):
    monkeypatch.setattr(threads, "ROWS_PER_TILE", 70)
    monkeypatch.setattr(tiles, "CELLS_PER_TILE", 700)
    survival = SurvPFN().fit(*cohort).predict_survival(cohort[0], TIMES)
    monkeypatch.undo()
    np.testing.assert_allclose(survival, model.predict_survival(cohort[0], TIMES), atol=2e-5)


def test_prediction_is_independent_of_other_rows(cohort, model, monkeypatch):
    x, _ = cohort
    batch_survival = model.predict_survival(x, TIMES)
    outlier_row = pd.DataFrame({"age": [1e30], "marker": [np.nan], "stage": ["IV"], "arm": [None]})
    with pytest.warns(UnseenLevelWarning):
        np.testing.assert_allclose(
            model.predict_survival(pd.concat([x[:1], outlier_row]), TIMES)[0], batch_survival[0], atol=1e-6
        )
    monkeypatch.setattr(fitted, "ROWS_PER_CHUNK", 7)
    np.testing.assert_allclose(model.predict_survival(x, TIMES), batch_survival, atol=1e-6)
    assert model.unfamiliar(outlier_row) == [
        ["age is above the cohort's range", "stage has the unseen or rare level 'IV'"]
    ]


@pytest.mark.parametrize("step", [1, 150])
def test_null_model_matches_kaplan_meier(step):
    _, y = simulate_cohort(3000)
    y = make_survival_array(y.event, np.ceil(y.time / step) * step)
    times, expected = kaplan_meier_estimator(y.event, y.time)
    empty_table = pd.DataFrame(index=range(len(y)))
    survival = SurvPFN().fit(empty_table, y).predict_survival(empty_table[:1], times[times < 1200])[0]
    np.testing.assert_allclose(survival, expected[times < 1200], atol=0.015)


def test_curves_start_at_one_keep_a_plateau_and_end_with_follow_up():
    rng = np.random.default_rng(0)
    x, cured = rng.normal(size=(600, 2)), np.arange(600) < 420
    model = SurvPFN().fit(
        x, make_survival_array(~cured, np.where(cured, rng.uniform(5, 10, 600), rng.uniform(0, 2, 600).round(1)))
    )
    with pytest.warns(UnsupportedTimeWarning, match="NaN"):
        survival = model.predict_survival(x, [0, 3, 9.9, 11])
    assert (survival[:, 0] == 1).all()
    assert np.isnan(survival[:, 3]).all()
    assert survival[:, 1:3].mean(0) == pytest.approx(0.7, abs=0.02)
    assert np.isinf(model.predict_median(x)).all()
    assert model.predict_survival(x, 11, extrapolate=True).mean() == pytest.approx(0.7, abs=0.02)
    with pytest.warns(UnsupportedTimeWarning):
        assert np.isnan(model.predict_rmst(x, 11)).all()


def test_median_rmst_and_conditional_survival_match_the_curve(cohort, model):
    x, grid = cohort[0][:40], np.linspace(0, model.end_, 20001)
    survival, median = model.predict_survival(x, grid), model.predict_median(x)
    assert np.isfinite(median).any()
    np.testing.assert_allclose(
        median, np.where(survival[:, -1] <= 0.5, grid[(survival <= 0.5).argmax(1)], np.inf), atol=0.1
    )
    np.testing.assert_allclose(model.predict_rmst(x, model.end_), np.trapezoid(survival, grid), rtol=1e-3)
    later = model.predict_survival(x, grid[4000:], given=grid[4000])
    np.testing.assert_allclose(later, survival[:, 4000:] / survival[:, [4000]], atol=1e-9)
    np.testing.assert_allclose(
        model.predict_rmst(x, model.end_, grid[4000]), np.trapezoid(later, grid[4000:]), rtol=1e-3
    )


def test_step_functions_match_predict_survival(cohort, model):
    x, times = cohort[0][:3], model.unique_times_[[0, 10, 50]]
    survival = model.predict_survival(x, times)
    np.testing.assert_allclose([f(times) for f in model.predict_survival_function(x)], survival)
    np.testing.assert_allclose(
        [f(times) for f in model.predict_cumulative_hazard_function(x)], -np.log(survival), atol=1e-12
    )


def test_unseen_levels_warn_once_per_column_with_their_fraction(cohort, model, monkeypatch):
    monkeypatch.setattr(fitted, "ROWS_PER_CHUNK", 3)
    new = cohort[0][:10].assign(stage=["IV", "IV", "0", *["iii"] * 7], arm=["placebo", *["control"] * 9])
    with pytest.warns(UnseenLevelWarning) as caught:
        model.predict_survival(new, TIMES)
    arm, stage = sorted(str(warning.message) for warning in caught)
    assert arm.startswith("Column 'arm': 10.0%")
    assert "'placebo'" in arm
    assert stage.startswith("Column 'stage': 30.0%")
    assert "'IV', '0'." in stage
    assert {warning.filename for warning in caught} == {__file__}


def replace_value(values, row, value):
    values = np.array(values, type(value))
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda x, y: (x.assign(age=replace_value(x.age, 17, np.inf)), y), "'age', row 17: inf is infinite"),
        (
            lambda x, y: (x, make_survival_array(y.event, replace_value(y.time, 17, -3.0))),
            "'time', row 17: -3.0 is negative",
        ),
        (lambda x, y: (x, make_survival_array(y.event, replace_value(y.time, 2, np.nan))), "row 2: nan is missing"),
        (lambda x, y: (x, make_survival_array(y.event, replace_value(y.time, 2, np.inf))), "row 2: inf is infinite"),
        (lambda x, y: (x, make_survival_array(y.event + 1, y.time)), "coded 1/2"),
        (lambda x, y: (x, make_survival_array(y.event & False, y.time)), "no events"),
        (lambda x, y: (x, y[["time", "event"]]), "event must come first"),
        (lambda x, y: (x, y.time), "record array"),
        (lambda x, y: (x[:10], y), "10 rows but y has 300"),
        (lambda x, y: (x, y, y.time), "'entry', row 0: .* is not before"),
        (lambda x, y: (x[["age", "age"]], y), "'age' appears twice"),
        (
            lambda x, y: (x.assign(m=replace_value(x.marker.fillna(1).astype(str).tolist(), 4, "<0.1")), y),
            "'m', row 4: '<0.1'",
        ),
        (lambda x, y: (np.broadcast_to(0.0, (300, 1_000_001)), y), "limits are"),
    ],
)
def test_invalid_fit_input_raises_a_specific_error(cohort, corrupt_input, message):
    with pytest.raises(SurvPFNError, match=message):
        SurvPFN().fit(*corrupt_input(*cohort))


def test_invalid_query_raises_a_specific_error(cohort, model):
    x, _ = cohort
    for call, message in [
        (lambda: model.predict(x.drop(columns="stage")), "absent column.*'stage'"),
        (lambda: model.predict(x.assign(age="old")), "'age', row 0: 'old' is not a number"),
        (lambda: model.predict(x.assign(age=pd.Timestamp("2020-01-01"))), "was a number"),
        (lambda: model.predict_survival(x, [-1]), "not negative"),
        (lambda: model.predict_survival(x, [1], given=1e6), "Nobody was at risk"),
        (lambda: model.predict_rmst(x, 100, given=365), "horizon 100 is before the start 365"),
    ]:
        with pytest.raises(SurvPFNError, match=message):
            call()


def test_too_many_levels_raise():
    x = pd.DataFrame({"code": np.arange(9000).astype(str).repeat(3)})
    with pytest.raises(SurvPFNError, match="9,000 levels"):
        SurvPFN().fit(x, make_survival_array(np.ones(len(x), bool), np.arange(len(x))))


def test_model_file_round_trips_and_contains_no_patient_data(tmp_path):
    x, y = simulate_cohort(2000)
    x, y = (
        x.assign(id=[f"PATIENT{i}" for i in x.index]),
        make_survival_array(y.event, y.time + np.random.default_rng(0).random(2000)),
    )
    model = SurvPFN().fit(x, y)
    model.save(tmp_path / "large")
    SurvPFN().fit(x[:1000], y[:1000]).save(tmp_path / "small")
    loaded, content = SurvPFN.load(tmp_path / "large"), (tmp_path / "large").read_bytes()
    np.testing.assert_array_equal(loaded.predict_survival_interval(x, TIMES), model.predict_survival_interval(x, TIMES))
    assert b"PATIENT" not in content
    assert abs(len(content) - (tmp_path / "small").stat().st_size) < 2000
    assert not any(value.tobytes() in content for value in x.marker.dropna().to_numpy())
    assert [time for time in np.array(y.time) if time.tobytes() in content] == [y.time.max()]


def test_no_module_tests_the_network_type():
    paths = [path for directory in ("app", "eval", "model", "train") for path in (ROOT / directory).rglob("*.py")]
    violations = [
        path.name for path in paths if re.search(r"isinstance\(.*Network\)", path.read_text(encoding="utf-8"))
    ]
    assert paths
    assert violations == []
