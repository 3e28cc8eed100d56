"""The report's numbers against simulated ground truth, and against lifelines and scikit-survival."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_outcome
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom
from sklearn.metrics import roc_auc_score
from sksurv.metrics import concordance_index_censored

from survpfn import SurvPFN, read_cohort, validate
from survpfn.app.external import read_external_cohort
from survpfn.app.models import FitConfig
from survpfn.app.prediction.request import PredictionRequest
from survpfn.app.report.held_out import BASELINE_MODELS, assess_first_event
from survpfn.app.report.plan import plan_cross_validation, plan_saved_model_validation
from survpfn.app.report.resampling import compute_estimate, draw_bootstrap_weights
from survpfn.app.report.sections.calibration import TRIMMED_FRACTION
from survpfn.app.report.sections.scores import summarize_measure
from survpfn.app.report.sections.verdict import summarize_comparison
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.datasets.examples import load_example_cohort
from survpfn.data.outcome import Outcome
from survpfn.eval.baselines.cox_variants import SplineCox
from survpfn.eval.baselines.proportional import RidgeCox
from survpfn.eval.baselines.residual_forest import ResidualForest
from survpfn.eval.baselines.trees import Forest
from survpfn.eval.metrics import IPCWScorer
from survpfn.eval.predictor import CauseSpecificPredictor
from survpfn.stats.calibration import EventTable
from survpfn.stats.censoring import CensoringWeights

OUTCOME_OPTIONS = {"time": "time", "event": "event"}


def write_csv(table, directory):
    table.to_csv(directory / "cohort.csv", index=False)
    return directory / "cohort.csv"


def add_censored_outcome(x, event_time, censoring_time):
    return x.assign(time=np.minimum(event_time, censoring_time), event=(event_time <= censoring_time) * 1)


def build_censored_outcome(event_time, censoring_time):
    return make_outcome(event_time <= censoring_time, np.minimum(event_time, censoring_time))


def fit_model(table):
    return SurvPFN().fit(table.drop(columns=["time", "event"]), table[["event", "time"]])


def simulate_registry(seed, row_count=3000, dropout=False):
    """Return a proportional-hazards cohort and its uncensored event times.

    Entry is uniform over 20 years, and the hazard falls by 10% per year of entry. Censoring is at one closing date or,
    with `dropout`, at a rate that depends on the covariates.
    """
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(
        {"year": rng.uniform(0, 20, row_count), "age": rng.normal(size=row_count), "noise": rng.normal(size=row_count)}
    )
    event_time = rng.exponential(1 / (0.15 * 0.9**x.year * np.exp(0.3 * x.age)))
    censoring_time = rng.exponential(8 * 0.92**x.year * np.exp(-0.3 * x.age) * 3) if dropout else 20 - x.year
    return add_censored_outcome(x, event_time, censoring_time), event_time


def get_point_estimates(scores, model="SurvPFN"):
    return {(score["measure"], score["time"]): score["models"][model]["value"] for score in scores}


def compute_scores(assessment, sample_count=None):
    bootstrap_weights = draw_bootstrap_weights(assessment.all_subjects)[:, :sample_count]
    measures = assessment.compute_measures(assessment.all_subjects, bootstrap_weights, list(assessment.predictions))
    return [summarize_measure(measure) for measure in measures]


def assess_saved_model(model, table, directory, times, **options):
    source = read_external_cohort(model, write_csv(table, directory), CohortOptions(**OUTCOME_OPTIONS | options))
    return assess_first_event(
        plan_saved_model_validation(model, None, source), PredictionRequest(times), FitConfig(), (), None
    )


@pytest.fixture(scope="module")
def registry_model():
    return fit_model(simulate_registry(0, dropout=True)[0])


@pytest.mark.parametrize("dropout", [False, True])
def test_scores_equal_uncensored_values_under_covariate_dependent_censoring(registry_model, tmp_path, dropout):
    (table, event_time), times = simulate_registry(1, dropout=dropout), (8.0, 12.0)
    assessment = assess_saved_model(registry_model, table, tmp_path, times)
    scores = compute_scores(assessment, 20)
    # Censoring adds a standard error of about 0.005 to a Brier score here, and twice that to the other measures.
    for index, time in enumerate(times):
        subjects = assessment.select_evaluable(assessment.all_subjects, time)
        is_case = event_time[subjects] <= time
        for model in assessment.predictions:
            risk, estimates = (
                assessment.get_time_predictions(model)[0, subjects, index],
                get_point_estimates(scores, model),
            )
            assert estimates["Brier", time] == pytest.approx(np.mean((is_case - risk) ** 2), abs=0.01)
            assert estimates["AUC", time] == pytest.approx(roc_auc_score(is_case, risk), abs=0.02)
            assert estimates["O/E", time] == pytest.approx(is_case.mean() / risk.mean(), rel=0.04)
        if not dropout:  # to within the width of a stratum, one year
            assert np.mean(np.isin(assessment.all_subjects, subjects) != (table.year < 20 - time)) < 1 / 20
    risk_score = assessment.risk_scores["SurvPFN"][subjects]
    expected_c = concordance_index_censored(is_case, np.minimum(event_time[subjects], 12), risk_score)[0]
    assert get_point_estimates(scores)["C", 12] == pytest.approx(expected_c, abs=0.02)


def test_registry_report_states_the_evaluable_count_and_claims_no_superiority(tmp_path):
    source = read_cohort(write_csv(simulate_registry(2, 1500)[0], tmp_path), **OUTCOME_OPTIONS)
    report = validate(source, at=[12])
    verdict, evaluable_count = " ".join(report["verdict"]), report["flow"][-1]["rows"]
    assert "beats Kaplan-Meier" in verdict
    assert "better than every" not in verdict
    assert f"describe only the other {evaluable_count}" in verdict
    assert evaluable_count == pytest.approx(1500 * 8 / 20, abs=100)


def test_censoring_model_uses_the_entry_date_when_it_is_not_a_covariate(tmp_path):
    table, event_time = simulate_registry(3)
    entry_date = pd.Timestamp("2000") + pd.to_timedelta((table.year * 365).round(), "D")
    exit_date = entry_date + pd.to_timedelta(np.ceil(table.time * 365), "D")
    dated = table[["age", "event"]].assign(entered=entry_date, left=exit_date)
    model = fit_model(table[["age", "event"]].assign(time=table.time * 365))
    assessment = assess_saved_model(model, dated, tmp_path, (8 * 365.0,), time=None, start="entered", end="left")
    subjects = assessment.evaluable_subjects
    assert len(subjects) == pytest.approx(3000 * 12 / 20, abs=150)
    expected_risk = np.mean(event_time[subjects] <= 8)
    assert assessment.estimate_observed(subjects, assessment.times).item() == pytest.approx(expected_risk, abs=0.01)


def simulate_cox_cohort(seed):
    """Return a Weibull proportional-hazards cohort of random size and width, with dense or sparse effects."""
    rng = np.random.default_rng(seed)
    row_count, column_count = rng.choice([150, 400, 1000]), rng.choice([3, 8, 20])
    x = pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")
    slopes = rng.normal(size=column_count) * (np.arange(column_count) < rng.choice([2, column_count]))
    baseline_time = rng.weibull(1.3, row_count)
    event_time = baseline_time * np.exp(-x @ (slopes * rng.uniform(0.4, 1) / np.linalg.norm(slopes)) / 1.3)
    return add_censored_outcome(x, event_time, rng.uniform(0, 3, row_count))


def compute_verdict(table, directory):
    plan = plan_cross_validation(read_cohort(write_csv(table, directory), **OUTCOME_OPTIONS))
    assessment = assess_first_event(plan, PredictionRequest((float(table.time.median()),)), FitConfig(), (), None)
    return summarize_comparison(compute_scores(assessment))[0]


@pytest.mark.slow
def test_false_superiority_rate_is_at_most_five_percent_under_a_cox_model(tmp_path, monkeypatch):
    monkeypatch.delitem(BASELINE_MODELS, "Forest")  # for speed; removing a baseline model can only raise the rate
    tables = [simulate_cox_cohort(seed) if seed % 10 else simulate_registry(seed)[0] for seed in range(100, 200)]
    assert sum("better than every rival" in compute_verdict(table, tmp_path) for table in tables) <= 5


@pytest.mark.slow
def test_superiority_is_claimed_with_additive_threshold_effects(tmp_path):
    """Splines fit thresholds poorly, and forests fit many additive effects poorly."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(4000, 6))).add_prefix("x")
    event_time = rng.exponential(np.exp(-(x > 0).sum(axis=1) + 3))
    table = add_censored_outcome(x, event_time, rng.uniform(0, 3, 4000))
    assert "better than every rival" in compute_verdict(table, tmp_path)


def test_ten_year_risks_from_per_row_start_score_like_the_true_risks(tmp_path):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"age": rng.uniform(40, 80, 4000), "marker": rng.normal(size=4000), "batch": np.arange(4000) % 10})
    scale = 0.2 * np.exp(0.5 * x.marker + (x.age - 60) / 12)  # Gompertz
    time_to_event = 12 * np.log1p(rng.exponential(size=4000) / scale)
    table = add_censored_outcome(x, x.age + time_to_event, x.age + rng.uniform(5, 25, 4000))
    source = read_cohort(write_csv(table, tmp_path), entry="age", drop=["batch"], **OUTCOME_OPTIONS)
    report = validate(source, within=[10], given="age", temporal="batch")
    is_test = x.batch > 6
    is_case, true_risk = time_to_event[is_test] <= 10, -np.expm1(-scale * np.expm1(10 / 12))[is_test]
    for model in ("SurvPFN", "Ridge Cox"):
        estimates = get_point_estimates(report["scores"], model)
        assert estimates["Brier", 10] == pytest.approx(np.mean((is_case - true_risk) ** 2), abs=0.01)
        assert estimates["AUC", 10] == pytest.approx(roc_auc_score(is_case, true_risk), abs=0.02)
    assert report["calibration"][0]["mean_predicted"] == pytest.approx(true_risk.mean(), abs=0.02)


@pytest.mark.peers
def test_slope_and_observed_over_expected_equal_lifelines_from_rotterdam_to_gbsg(tmp_path):
    from lifelines import CoxPHFitter, KaplanMeierFitter

    names, horizon = {"days": "time", "status": "event"}, 1826
    rotterdam, gbsg = (load_example_cohort(name).rename(columns=names) for name in ("rotterdam", "gbsg"))
    for table in (rotterdam, gbsg):
        table["event"] = (table.event == "event") * 1
    model = fit_model(rotterdam.drop(columns="id"))
    report = validate(model, [horizon], external=write_csv(gbsg, tmp_path), **OUTCOME_OPTIONS)
    estimates = {score["measure"]: score["models"]["SurvPFN"] for score in report["scores"]}
    ratio, slope = estimates["O/E"], estimates["Slope"]

    risk = 1 - model.predict_survival(gbsg, horizon)[:, 0]
    truncated = pd.DataFrame({"time": gbsg.time.clip(upper=horizon), "event": gbsg.event * (gbsg.time <= horizon)})
    cox = CoxPHFitter().fit(truncated.assign(score=np.log(-np.log1p(-risk))), "time", "event").summary.loc["score"]
    curve = KaplanMeierFitter().fit(truncated.time, truncated.event)
    expected_ratio = (1 - np.array([curve.predict(horizon), *curve.confidence_interval_.iloc[-1][::-1]])) / risk.mean()
    assert ratio["value"] == pytest.approx(expected_ratio[0], 1e-4)
    assert slope["value"] == pytest.approx(cox["coef"], abs=cox["se(coef)"] / 10)
    # Bootstrap and Wald intervals agree only approximately: here, to half a standard error.
    assert [ratio["low"], ratio["high"]] == pytest.approx(expected_ratio[1:], abs=np.ptp(expected_ratio) / 8)
    wald_interval = cox[["coef lower 95%", "coef upper 95%"]].tolist()
    assert [slope["low"], slope["high"]] == pytest.approx(wald_interval, abs=cox["se(coef)"] / 2)


def test_weighted_case_cohort_sample_scores_like_the_full_cohort(tmp_path):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"marker": rng.normal(size=6000), "arm": rng.choice(["a", "b"], 6000)})
    table = add_censored_outcome(x, rng.exponential(15 * np.exp(-x.marker)), rng.uniform(1, 4, 6000))
    sample = table.assign(weight=np.where(table.event, 1, 5 * (rng.random(6000) < 1 / 5)))
    full = validate(fit_model(table), [2], external=write_csv(table, tmp_path), **OUTCOME_OPTIONS)
    weighted = validate(read_cohort(write_csv(sample, tmp_path), case_weight="weight", **OUTCOME_OPTIONS), [2])
    for full_score, weighted_score in zip(full["scores"], weighted["scores"], strict=True):
        for model in ("SurvPFN", "Ridge Cox", "Spline Cox"):
            estimate = weighted_score["models"][model]
            assert estimate["low"] <= full_score["models"]["SurvPFN"]["value"] <= estimate["high"]
    assert get_point_estimates(weighted["scores"], "Forest")["O/E", 2] == pytest.approx(1, abs=0.15)
    assert weighted["flow"][-1]["rows"] == (sample.weight > 0).sum()
    assert weighted["calibration"][0]["observed"] == pytest.approx(full["calibration"][0]["observed"], rel=0.1)
    weighted_tertiles, full_tertiles = (
        [group["predicted"][-1] for group in report["risk_groups"]["groups"]] for report in (weighted, full)
    )
    assert weighted_tertiles == pytest.approx(full_tertiles, rel=0.2)
    marker_cell = weighted["table_one"]["characteristics"][0]["summaries"]["median (quartiles)"][0]
    assert float(marker_cell.split()[0]) == pytest.approx(0, abs=0.1)


def fit_calibration(y, risk, horizon, bootstrap_weights=None):
    bootstrap_weights = np.ones((len(risk), 1)) if bootstrap_weights is None else bootstrap_weights
    return EventTable(y, CensoringWeights.estimate(y), 1, horizon, bootstrap_weights).fit_calibration(risk)


def test_true_risks_are_calibrated_when_the_effect_ends_at_the_horizon():
    rng = np.random.default_rng(0)
    early_rate, unit_time = 0.3 * np.exp(rng.normal(size=12_000)), rng.exponential(size=12_000)
    event_time = np.where(unit_time < early_rate, unit_time / early_rate, 1 + (unit_time - early_rate) / 0.4)
    y, true_risk = build_censored_outcome(event_time, rng.uniform(1, 5, 12_000)), -np.expm1(-early_rate)
    fit = fit_calibration(y, true_risk, 1)
    assert fit.horizon_ici < 0.015
    assert fit.slope == pytest.approx(1, abs=0.05)
    cumulative = np.cumsum(fit.group_fractions[0])
    is_central = (cumulative > TRIMMED_FRACTION) & (cumulative - fit.group_fractions[0] < 1 - TRIMMED_FRACTION)
    np.testing.assert_allclose(fit.smoothed[0, is_central], fit.predicted[is_central], atol=0.04)
    # The benchmark's ICI assumes proportional hazards over all follow-up, so it is biased here.
    assert IPCWScorer.from_test_censoring(y).compute_cox_spline_ici(true_risk, 1) > 0.05


def test_calibration_recovers_the_slope_with_competing_risks_and_left_truncation():
    """The data follow a Fine-Gray model with a coefficient of 1."""
    rng, row_count = np.random.default_rng(0), 30_000
    x, uniform = rng.normal(size=row_count), rng.random(row_count)
    baseline_incidence = 1 - (1 - uniform) ** np.exp(-x)
    cause = np.where(baseline_incidence < 0.6, 1, 2)
    primary_time = -np.log1p(-np.minimum(baseline_incidence / 0.6, 1 - 1e-9))
    event_time = np.where(cause == 1, primary_time, rng.exponential(size=row_count))
    entry = rng.uniform(0, 0.5, row_count) * (rng.random(row_count) < 0.5)
    censoring_time = rng.uniform(0, 3, row_count)
    exit_time = np.minimum(event_time, censoring_time)
    is_enrolled = exit_time > entry
    y = make_outcome(cause * (event_time <= censoring_time), exit_time, entry)[is_enrolled]
    true_risk, extreme_risk = (1 - (1 - 0.6 * -np.expm1(-1)) ** np.exp(slope * x[is_enrolled]) for slope in (1, 1.5))
    assert fit_calibration(y, extreme_risk, 1).slope == pytest.approx(1 / 1.5, abs=0.03)
    assert fit_calibration(y, true_risk, 1).horizon_ici < 0.01


def test_ici_interval_covers_a_true_value_of_zero():
    covered_count = 0
    for rng in map(np.random.default_rng, range(20)):
        hazard = np.exp(rng.normal(size=300))
        event_time = rng.exponential(1 / hazard)
        y = build_censored_outcome(event_time, rng.uniform(0, 3, 300))
        fit = fit_calibration(y, -np.expm1(-hazard / 2), 0.5, draw_bootstrap_weights(event_time))
        covered_count += compute_estimate(fit.horizon_ici, fit.bootstrap_curve_deviation)["low"] == 0
    assert covered_count >= binom.ppf(0.01, 20, 0.95)


def test_ici_before_the_first_event_equals_the_mean_prediction():
    fit = fit_calibration(make_outcome([1, 2, 1, 0], [2, 3, 4, 5]), np.array([0.1, 0.2, 0.3, 0.4]), 1)
    assert fit.horizon_ici == pytest.approx(0.25)
    assert np.isnan(fit.slope)


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.floats(1e-3, 1e4))
def test_case_weights_equal_repeated_rows_in_every_measure(seed, scale):
    rng = np.random.default_rng(seed)
    risk, multiplicity, stratum = rng.random(60), rng.integers(1, 4, 60), np.arange(60) % 2
    weighted = Outcome(np.zeros(60), rng.integers(1, 9, 60) * 1.0, rng.integers(0, 3, 60), multiplicity * scale)
    rows = np.repeat(np.arange(60), multiplicity)
    repeated = Outcome(np.zeros(len(rows)), weighted.time[rows], weighted.event[rows])

    def compute_measures(y, rows):
        scorer, row_risk = IPCWScorer.from_test_censoring(y, stratum=stratum[rows]), risk[rows]
        return np.concatenate(
            [
                scorer.compute_concordance(row_risk, 5),
                scorer.compute_auc(row_risk, 4),
                scorer.compute_brier_score(row_risk[:, None], np.array([4]))[0],
                scorer.compute_net_benefit(row_risk, 4, np.array([0.3])),
                scorer.weights.estimate_incidence(y, 1)([4]),
            ]
        )

    np.testing.assert_allclose(compute_measures(weighted, np.arange(60)), compute_measures(repeated, rows), atol=1e-9)


def compute_risk_errors(model_factories, log_hazard, row_count, column_count=4, time_resolution=1e-9):
    """Return each model's mean absolute error in the held-out risk by time 0.5."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(2 * row_count, column_count))).add_prefix("x")
    hazard, censoring_time = np.exp(log_hazard(x)).to_numpy(), rng.uniform(0, 3, 2 * row_count)
    event_time, censoring_time = (
        np.ceil(times / time_resolution) * time_resolution for times in (rng.exponential(1 / hazard), censoring_time)
    )
    train = Cohort.from_data(x, build_censored_outcome(event_time, censoring_time))[np.arange(row_count)]
    models = (CauseSpecificPredictor(factory).fit(train) for factory in model_factories)
    risks = (model.predict(x[row_count:], np.array([0.5]))[1][:, 0] for model in models)
    return [np.abs(risk + np.expm1(-hazard[row_count:] / 2)).mean() for risk in risks]


def test_spline_cox_beats_linear_cox_on_a_nonlinear_effect_and_matches_it_on_a_linear_one():
    factories = SplineCox, BASELINE_MODELS["Ridge Cox"]
    spline_error, linear_error = compute_risk_errors(factories, lambda x: x.x0.abs() + 0.5 * x.x1 - 1, 1000)
    assert spline_error < linear_error / 2
    spline_error, linear_error = compute_risk_errors(factories, lambda x: x.x0 + 0.5 * x.x1, 1000)
    assert spline_error < linear_error + 0.005


def test_stepwise_cox_beats_ridge_cox_on_sparse_effects():
    factories = BASELINE_MODELS["Stepwise Cox"], BASELINE_MODELS["Ridge Cox"]
    stepwise_error, ridge_error = compute_risk_errors(factories, lambda x: x.x0 + 0.5 * x.x1, 400, column_count=32)
    assert stepwise_error < ridge_error / 2  # the error grows with the square root of the number of coefficients


def test_random_tie_breaking_beats_breslow_on_coarse_times():
    factories = [*(factory for name, factory in BASELINE_MODELS.items() if "Cox" in name), RidgeCox]
    *errors, breslow_error = compute_risk_errors(factories, lambda x: x.x0 + 0.5 * x.x1, 2000, time_resolution=0.5)
    assert max(errors) < breslow_error / 2


def test_residual_forest_is_as_accurate_as_the_scikit_survival_forest():
    factories = ResidualForest, Forest
    error, reference_error = compute_risk_errors(factories, lambda x: x.x0 * (x.x1 > 0) + 0.5 * x.x2.abs(), 400)
    assert error < 1.1 * reference_error
