"""The report does not depend on row order, look ahead, find signal in noise, or refit a published risk."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_cli_fails, assert_cli_succeeds, make_outcome
from sksurv.metrics import brier_score, concordance_index_censored, cumulative_dynamic_auc
from sksurv.nonparametric import cumulative_incidence_competing_risks, kaplan_meier_estimator
from sksurv.util import Surv

from survpfn import SurvPFN, read_cohort, validate, write_report
from survpfn.app.designs.registry import get_adapter
from survpfn.app.models import FitConfig
from survpfn.app.prediction.request import PredictionRequest
from survpfn.app.report.censoring import CensoringModel
from survpfn.app.report.per_row_start import predict_nonparametric_incidence, shift_plan_times
from survpfn.app.report.plan import plan_cross_validation, plan_saved_model_validation, plan_temporal_validation
from survpfn.app.report.resampling import draw_bootstrap_weights
from survpfn.app.report.row_order import sort_cohort
from survpfn.app.report.sections.scores import summarize_measure
from survpfn.app.report.sections.verdict import detect_covariate_signal, summarize_comparison
from survpfn.common.errors import InputError
from survpfn.data.datasets.examples import load_example_cohort
from survpfn.eval.metrics import IPCWScorer

STANDARD = {"time": "time", "event": "event"}
OPTIONS = {
    "standard": STANDARD,
    "age": STANDARD | {"entry": "age"},
    "visits": STANDARD | {"id": "subject", "visit": "visit"},
    "recurrent": STANDARD | {"id": "subject", "entry": "entry", "recurrent": True},
    "multi_state": {"id": "subject", "entry": "entry", "time": "time", "from_": "from", "event": "to"},
    "interval": {"lower": "lower", "upper": "upper"},
}


@pytest.fixture(autouse=True)
def change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate_design(design, rng, x, rate, censoring_time):
    """Return a table of `x` and an outcome whose first event has a constant hazard `rate`, or a Gompertz one by age."""
    size = len(x)
    event_time, subject = rng.exponential(size=size) / rate, np.arange(size)
    if design == "age":
        age = rng.uniform(4, 8, size)
        event_time = np.log1p(event_time * np.exp(6 - age))
    time, event = np.minimum(event_time, censoring_time), (event_time <= censoring_time) * 1
    match design:
        case "standard":
            return x.assign(time=time, event=event)
        case "age":
            return x.assign(age=age, time=age + time, event=event)
        case "visits":
            table = x.assign(subject=subject, time=time, event=event, visit=0.0)
            return pd.concat([table, table.assign(visit=0.3, a=rng.normal(size=size))[time > 0.3]])
        case "interval":
            phase = rng.uniform(0, 0.3, size)
            lower = np.floor((time - phase) / 0.3) * 0.3 + phase
            is_detected = event.astype(bool) & (lower + 0.3 <= censoring_time)
            return x.assign(lower=lower.clip(0), upper=np.where(is_detected, lower + 0.3, np.inf))
        case "multi_state":
            death_time = event_time + rng.exponential(size=size) / rate
            well = x.assign(subject=subject, entry=0.0, time=time, to=np.where(event, "ill", None), **{"from": "well"})
            ill = well.assign(entry=time, time=np.minimum(death_time, censoring_time), **{"from": "ill"})
            return pd.concat([well, ill.assign(to=np.where(death_time <= censoring_time, "dead", None))[event == 1]])
    subject = np.repeat(subject, rng.poisson(rate * censoring_time))
    events = x.iloc[subject].assign(subject=subject, time=rng.uniform(0, censoring_time[subject]), event=1)
    table = pd.concat([events, x.assign(subject=np.arange(size), time=censoring_time, event=0)])
    table = table.sort_values(["subject", "time"], ignore_index=True)
    return table.assign(entry=table.groupby("subject").time.shift(fill_value=0))


def simulate_cohort(design, seed, size, effect):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(size, 3)), columns=["a", "b", "c"]).assign(arm=rng.choice(["u", "v"], size))
    return simulate_design(design, rng, x, np.exp(effect * x.a.to_numpy()), rng.uniform(0.5, 3, size))


def read_table(table, design="standard", **options):
    table.to_csv("cohort.csv", index=False)
    return read_cohort("cohort.csv", **OPTIONS[design] | options)


def get_values(report, model, time):
    return {score["measure"]: score["models"][model]["value"] for score in report["scores"] if score["time"] == time}


def assess_plan(plan, time):
    return get_adapter(plan.test.design).assess_model(plan, PredictionRequest((time,)), FitConfig(), (), None)


@pytest.mark.parametrize("design", OPTIONS)
def test_sorted_cohort_does_not_depend_on_row_order(design):
    table = simulate_cohort(design, 0, 80, 0.5)
    table = table.assign(site=np.floor(table.b * 4).astype(int))
    first, second = (
        sort_cohort(read_table(table.sample(frac=1, random_state=seed), design, group="site")) for seed in (0, 1)
    )
    pd.testing.assert_frame_equal(first.x.reset_index(drop=True), second.x.reset_index(drop=True))
    np.testing.assert_array_equal(first.cohort.subject, second.cohort.subject)
    np.testing.assert_array_equal(first.group, second.group)


def test_cross_validated_report_does_not_depend_on_row_order():
    table = simulate_cohort("standard", 0, 100, 1).round(0)  # many rows tie in every covariate and in time
    table = table.assign(time=table.time + 1, stage=np.arange(100) % 3)
    first, second = (
        validate(read_table(rows, drop="stage"), [2], compare="stage", subgroup="arm") for rows in (table, table[::-1])
    )
    for key in ("scores", "calibration", "subgroups", "risk_groups", "importance", "verdict"):
        assert first[key] == second[key]


def test_gbsg_scores_do_not_depend_on_row_order_and_equal_scikit_survival():
    columns, horizon = ["size", "nodes", "grade", "pgr"], 1826.5
    rotterdam, gbsg = (
        table[columns].assign(time=table.days, event=table.status == "event")
        for table in map(load_example_cohort, ("rotterdam", "gbsg"))
    )
    model, reports = SurvPFN().fit(rotterdam[columns], rotterdam[["event", "time"]]), []
    for seed, method in enumerate(["covariates", "covariates", "kaplan-meier"]):
        gbsg.sample(frac=1, random_state=seed).to_csv("gbsg.csv", index=False)
        reports.append(validate(model, [horizon], external="gbsg.csv", censoring_weights=method, **STANDARD))
    assert reports[0]["scores"] == reports[1]["scores"]
    y, survival = Surv.from_dataframe("event", "time", gbsg), model.predict_survival(gbsg[columns], horizon)
    for report in reports[1:]:  # scikit-survival weights an event after the censorings that tie with it
        values = get_values(report, "SurvPFN", horizon)
        assert values["AUC"] == pytest.approx(cumulative_dynamic_auc(y, y, 1 - survival, [horizon])[1], abs=1e-3)
        assert values["Brier"] == pytest.approx(brier_score(y, y, survival, [horizon])[1].item(), abs=1e-3)


def test_censoring_model_is_as_accurate_as_kaplan_meier_under_weak_dependence():
    errors = []
    for rng in map(np.random.default_rng, range(30)):
        x = pd.DataFrame(rng.normal(size=(700, 2)), columns=["a", "b"])
        event_time, censoring_time = rng.exponential(np.exp(-0.7 * x.a)), rng.exponential(0.7 * np.exp(0.15 * x.b))
        y = make_outcome(event_time <= censoring_time, np.minimum(event_time, censoring_time))
        uncensored = IPCWScorer.from_equal_weights(make_outcome(np.ones(700, int), event_time))
        scorers = CensoringModel.fit(x, y, 0, 1).scorer, IPCWScorer.from_test_censoring(y), uncensored
        *estimates, expected = (scorer.compute_auc(x.a.to_numpy(), 1).item() for scorer in scorers)
        errors.append(np.subtract(estimates, expected))
    model_error, kaplan_meier_error = np.sqrt(np.mean(np.square(errors), 0))
    assert model_error <= 1.05 * kaplan_meier_error


def test_kaplan_meier_weights_are_not_stratified_under_dependent_censoring():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.normal(size=400)})
    table = simulate_design("standard", rng, x, np.exp(x.a.to_numpy()), rng.exponential(np.exp(-x.a)))
    model = SurvPFN().fit(x, read_table(table).y)
    report = validate(model, [0.5], external="cohort.csv", censoring_weights="kaplan-meier", **STANDARD)
    y, survival = Surv.from_dataframe("event", "time", table), model.predict_survival(x, 0.5)
    assert get_values(report, "SurvPFN", 0.5)["Brier"] == pytest.approx(brier_score(y, y, survival, [0.5])[1].item())


@pytest.mark.parametrize("layout", ["dates", "date and unit", "years"])
def test_temporal_training_outcomes_are_those_known_at_the_split(layout):
    rng = np.random.default_rng(0)
    day, duration = rng.integers(0, 1000, 300), rng.integers(1, 900, 300)
    date = pd.Timestamp("2020") + pd.to_timedelta(day, "D")
    columns, options, unit = {
        "dates": (
            {"joined": date, "left": date + pd.to_timedelta(duration, "D")},
            {"start": "joined", "end": "left"},
            None,
        ),
        "date and unit": ({"joined": date, "time": duration}, {"time": "time", "drop": "joined"}, "days"),
        "years": ({"joined": 2020 + day / 365.25, "tenure_days": duration}, {"time": "tenure_days"}, None),
    }[layout]
    table = pd.DataFrame({"a": rng.normal(size=300), "event": rng.integers(0, 2, 300)} | columns)
    plan = plan_temporal_validation(read_table(table, **{"time": None} | options), "joined", unit)
    ((train, test),), outcome = plan.splits, plan.training.cohort.outcome
    available = day[test].min() - day[train]
    np.testing.assert_allclose(outcome.time[train], np.minimum(duration[train], available))
    np.testing.assert_array_equal(outcome.event[train], table.event[train] * (duration[train] <= available))
    np.testing.assert_array_equal(plan.test.cohort.outcome.time[test], duration[test])


@pytest.mark.parametrize("design", OPTIONS)
def test_temporal_split_censors_every_design_without_bias(design):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.normal(size=1500), "year": rng.uniform(2000, 2003, 1500)})
    source = read_table(simulate_design(design, rng, x, np.ones(1500), rng.uniform(2, 4, 1500)), design, drop="year")
    plan = plan_temporal_validation(source, "year", "years")
    ((train, test),), year = plan.splits, source.read_column("year").to_numpy()
    training = plan.training.select_rows(train)
    outcome, origin = training.cohort.outcome, training.entry if design == "age" else 0
    assert (year[train] + outcome.time - origin).max() == pytest.approx(year[test].min())
    if design != "age":  # every hazard is 1, and three standard errors are at most 0.12
        assert outcome.event.sum() / (outcome.time - outcome.entry).sum() == pytest.approx(1, abs=0.12)
    if design == "interval":
        assert np.nanmax((year[train] + training.y.upper).replace(np.inf, np.nan)) <= year[test].min() + 1e-9
    elif training.target is not None:
        np.testing.assert_array_equal(training.y.time, outcome.time)
        np.testing.assert_array_equal(
            training.y.event if design == "recurrent" else training.y.to.notna(), outcome.event
        )


def test_temporal_split_needs_a_time_unit_and_reports_a_column_without_a_calendar():
    source = read_table(simulate_cohort("standard", 0, 100, 0).assign(year=2000 + np.arange(100) % 10))
    with pytest.raises(InputError, match="Pass --unit"):
        plan_temporal_validation(source, "year")
    assert "could not be censored" in plan_temporal_validation(source, "a").caveats[0]


def test_nonparametric_incidence_from_each_start_equals_aalen_johansen():
    rng = np.random.default_rng(0)
    event, time = rng.integers(0, 3, 200), rng.integers(1, 30, 200) * 1.0
    incidence = predict_nonparametric_incidence(make_outcome(event, time), np.array([0.0, 5, 12]), np.array([10.0]))
    for start, value in zip((0, 5, 12), incidence[:, 0], strict=True):
        times, curves = cumulative_incidence_competing_risks(event[time > start], time[time > start])
        assert value == pytest.approx(curves[1, times <= start + 10][-1])


def claims_signal(design, seed, size, effect):
    plan = plan_cross_validation(read_table(simulate_cohort(design, seed, size, effect), design))
    assessment = assess_plan(shift_plan_times(plan, "age") if design == "age" else plan, 1.0)
    subjects = assessment.all_subjects
    weights = draw_bootstrap_weights(subjects)
    measures = assessment.compute_primary_measures(subjects, weights, list(assessment.predictions))
    verdict = summarize_comparison(list(map(summarize_measure, measures)), detect_covariate_signal(assessment, weights))
    return "real signal" in " ".join(verdict)


@pytest.mark.parametrize("design", ["age", "interval"])
def test_verdict_separates_noise_from_signal(design):
    assert not claims_signal(design, 0, 150, 0)
    assert claims_signal(design, 0, 150, 1)


@pytest.mark.slow
@pytest.mark.parametrize("design", OPTIONS)
def test_noise_is_called_signal_in_at_most_five_percent_of_cohorts(design):
    assert sum(claims_signal(design, seed, 150, 0) for seed in range(40)) <= 0.05 * 40
    assert claims_signal(design, 0, 150, 1)


def test_predicted_risk_is_scored_as_it_stands():
    table = simulate_cohort("standard", 0, 3000, 1)
    true_risk, risk = (-np.expm1(-0.4 * np.exp(slope * table.a)) for slope in (1, 0.6))
    model = SurvPFN().fit(table[["b"]][:100], table[["event", "time"]][:100])
    table.assign(published=risk).to_csv("cohort.csv", index=False)
    report = validate(model, [0.2, 0.4], external="cohort.csv", predicted_risk="published", threshold=0.3, **STANDARD)
    values, is_case = get_values(report, "Risk: published", 0.4), table.time <= 0.4  # nobody is censored by then
    brier, error = np.mean((is_case - risk) ** 2), np.abs(true_risk - risk)
    benefit = np.where(is_case, 1, -0.3 / 0.7)
    expected = {
        "O/E": is_case.mean() / risk.mean(),
        "Brier": brier,
        "Scaled Brier": 1 - brier / is_case.var(ddof=0),
        "Harrell's C": concordance_index_censored(is_case, table.time.clip(upper=0.4), risk)[0],
        "Net benefit (threshold 30%)": np.mean(benefit * (risk >= 0.3)),
        "Net benefit over treating all (threshold 30%)": -np.mean(benefit * (risk < 0.3)),
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert values["Slope"] == pytest.approx(1 / 0.6, abs=0.18)  # three standard errors
    assert [values["E50"], values["E90"]] == pytest.approx(error.quantile([0.5, 0.9]).tolist(), abs=0.025)
    assert set(get_values(report, "Risk: published", 0.2).values()) == {None}


def test_harrell_c_and_scaled_brier_equal_scikit_survival_under_censoring():
    table = simulate_cohort("standard", 1, 200, 1)
    table = table.assign(published=-np.expm1(-2 * np.exp(table.a)))
    SurvPFN().fit(table[["b"]], read_table(table).y).save("model")
    arguments = "validate", "model", "--external", "cohort.csv", "--time", "time", "--event", "event", "-o", "r.html"
    assert_cli_succeeds(*arguments, "--at", "1,2", "--predicted-risk", "published", "--threshold", 0.5)
    values = get_values(pd.read_json("r.json", typ="series", precise_float=True), "Risk: published", 2)
    y = Surv.from_dataframe("event", "time", table)
    times, survival = kaplan_meier_estimator(y["event"], y["time"])
    brier, null_brier = (
        brier_score(y, y, prediction, [2])[1].item()
        for prediction in (1 - table.published, np.full(200, survival[times <= 2][-1]))
    )
    assert values["Scaled Brier"] == pytest.approx(1 - brier / null_brier)
    expected_c = concordance_index_censored(y["event"] & (y["time"] <= 2), y["time"], table.published)[0]
    assert values["Harrell's C"] == pytest.approx(expected_c, abs=1e-3)
    assert "as they stand" in Path("r.html").read_text(encoding="utf-8")
    assert "--at" in assert_cli_fails(*arguments, "--predicted-risk", "published")
    assert "column 'a', row" in assert_cli_fails(*arguments, "--at", 2, "--predicted-risk", "a")
    assert "got 20" in assert_cli_fails(*arguments, "--threshold", 20)
    assert "got 'cox'" in assert_cli_fails(*arguments, "--censoring-weights", "cox")


@pytest.mark.parametrize("design", ["recurrent", "multi_state", "interval"])
def test_observed_values_and_losses_are_unbiased_under_covariate_dependent_censoring(design):
    rng, size = np.random.default_rng(0), 3000
    x = pd.DataFrame({"a": rng.choice([-1.0, 1.0], size)})
    rate, censoring_time = np.exp(x.a.to_numpy()), rng.exponential(np.where(x.a > 0, 0.6, 8)).clip(0.05, 2)
    source = read_table(simulate_cohort(design, 0, 150, 1), design, drop=["b", "c", "arm"])
    model = get_adapter(source.design).fit_model(source, FitConfig())
    test = read_table(simulate_design(design, np.random.default_rng(1), x, rate, censoring_time), design)
    assessment = assess_plan(plan_saved_model_validation(model, None, test), 1.0)
    subjects = assessment.all_subjects
    expected = {"recurrent": rate, "multi_state": np.exp(-rate), "interval": -np.expm1(-rate)}[design]
    assert assessment.estimate_observed(subjects, assessment.times)[0, 0] == pytest.approx(expected.mean(), rel=0.06)
    pooled_estimate = assessment.scorer.estimate_observed(subjects, assessment.times)[0, 0]
    assert pooled_estimate != pytest.approx(expected.mean(), rel=0.06)
    if design == "multi_state":  # the deviance and the log loss change by a constant with the amount of censoring
        true_probability = np.stack([expected, rate * expected, 1 - (1 + rate) * expected])  # well, ill, dead
        predicted = assessment.get_time_predictions("SurvPFN")[..., 0]
        expected_brier = (1 - 2 * (predicted * true_probability).sum(0) + (predicted**2).sum(0)).mean()
        brier = assessment.compute_measures(subjects, np.ones((size, 1)), ["SurvPFN"])[-1]
        assert brier.samples["SurvPFN"].item() == pytest.approx(expected_brier, abs=0.03)


def test_null_model_is_labelled_aalen_johansen_under_competing_risks():
    table = simulate_cohort("standard", 0, 120, 1)
    source = read_table(table.assign(event=table.event * (1 + (table.c > 0.5))), competing="2", drop=["b", "c"])
    model = get_adapter(source.design).fit_model(source, FitConfig())
    report = validate(model, [1], external="cohort.csv")
    write_report(report, "report.html")
    assert "Aalen-Johansen" in report["verdict"][0]
    assert ">Kaplan-Meier</th>" not in Path("report.html").read_text(encoding="utf-8")
    assert "Kaplan-Meier" in report["scores"][0]["models"]


def test_frequency_weights_give_the_sorted_cohort_of_repeated_rows():
    table = simulate_cohort("standard", 0, 60, 1).assign(units=1 + np.arange(60) % 3)
    weighted = sort_cohort(read_table(table, frequency_weight="units"))
    table = table.loc[table.index.repeat(table.units)].drop(columns="units")
    repeated = sort_cohort(read_table(table.assign(id=np.arange(len(table))), id="id"))
    pd.testing.assert_frame_equal(weighted.x.reset_index(drop=True), repeated.x.reset_index(drop=True))
    np.testing.assert_array_equal(weighted.cohort.subject, repeated.cohort.subject)
