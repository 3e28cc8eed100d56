"""The evaluation suites, baseline models, folds and result tables."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_outcome, simulate_cohort
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from survpfn.common.errors import InputError
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.datasets.survset import FIXED_SUITES, list_suite_cohorts, load_cohort
from survpfn.data.outcome import Outcome
from survpfn.eval import tables
from survpfn.eval.baselines.binsurv import BinSurv, create_default_classifier
from survpfn.eval.folds import create_cross_validation_splits
from survpfn.eval.models import ModelChoice, parse_models
from survpfn.eval.predictor import SurvPFNPredictor, clip_to_support
from survpfn.eval.protocol import cross_validate
from survpfn.model.designs.visits.history import LAST_VISIT
from survpfn.model.support import TimeSupport
from survpfn.model.weights import load_weights


def create_predictor(model):
    return ModelChoice.from_text(model).create_predictors()[-1]


def compute_mean_scores(model, cohort, seeds=(42,)):
    create_predictors = ModelChoice.from_text(model).create_predictors
    scores = pd.DataFrame(record for seed in seeds for record in cross_validate(create_predictors, cohort, seed))
    assert not scores["error"].any(), scores["error"].max()
    return scores[["c", "ibs", "ici"]].mean().to_numpy()


def test_suites_have_the_documented_cohort_counts():
    assert [len(list_suite_cohorts(suite)) for suite in (*FIXED_SUITES, "varying")] == [22, 14, 22, 11, 8]


def test_outside_cohorts_have_their_published_sizes():
    cohorts = {name: load_cohort(name) for name in list_suite_cohorts("outside")}
    sizes = {name: (len(cohort), cohort.outcome.event.sum()) for name, cohort in cohorts.items()}
    assert len(sizes) == 13
    assert [sizes[name] for name in ("bmt", "larynx", "mgus2")] == [(137, 83), (90, 50), (1384, 963)]


def test_shipped_weights_meet_their_targets_on_the_paper_suite():
    scores = [compute_mean_scores("survpfn", load_cohort(name), (42, 1, 2)) for name in list_suite_cohorts("paper")]
    c, ibs, _ = np.mean(scores, 0)
    assert c >= 0.683
    assert ibs <= 0.171


@pytest.mark.parametrize(
    "model",
    [
        *("forest", "rsf", "deepsurv", "boosting", "binsurv"),
        pytest.param("survival_boost", marks=pytest.mark.peers),
        "sksurv.ensemble:ExtraSurvivalTrees",
        "binsurv:sklearn.linear_model:LogisticRegression",
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_baseline_matches_the_true_mean_risk_and_its_rank_correlation_snapshot(model):
    x, y = simulate_cohort(400)
    predictor = create_predictor(model).fit(Cohort.from_data(x, Outcome.parse(y))[np.arange(200)])
    risk, incidence = predictor.predict(x[200:], np.array([100.0, 500]))
    assert stats.spearmanr(risk, 0.06 * x.age[200:] + 0.9 * (x.stage[200:] == "III")).statistic > 0.5
    rate = np.exp(0.06 * (x.age - 60) + 0.9 * (x.stage == "III") - 0.6 * (x.arm == "treated"))[200:] / 500
    hazard, censoring_times = np.outer(rate, [100, 500]), np.linspace(100, 1500, 57)
    expected = -np.expm1(-hazard).mean(0)
    if model.startswith("binsurv"):  # it drops censored pairs, and so estimates the risk among the uncensored
        observed_event = -np.expm1(-np.minimum(hazard[..., None], np.outer(rate, censoring_times)[:, None])).mean(2)
        observed_survival = np.exp(-hazard) * [1, (censoring_times > 500).mean()]
        expected = (observed_event / (observed_event + observed_survival)).mean(0)
    standard_error = np.sqrt(expected * (1 - expected) / 200)
    assert (np.abs(incidence.mean(0) - expected) < 3 * standard_error).all()


def test_binsurv_accepts_float32_probabilities_without_a_warning(monkeypatch):
    x, y = simulate_cohort(100)
    age = x[["age"]].to_numpy()
    model = BinSurv(4, create_default_classifier).fit(age, Cohort.from_data(x, Outcome.parse(y)))
    monkeypatch.setattr(model.classifier, "predict_proba", lambda pairs: np.full((len(pairs), 2), 0.5, np.float32))
    assert model.predict(age[:1])[1](model.bin_edges) == pytest.approx(np.log(2))


def test_duplicate_model_labels_are_rejected():
    with pytest.raises(InputError, match="got 'cox' 2 times"):
        parse_models(["cox", "cox=ridge_cox"])


@pytest.mark.parametrize("name", ["heart", "Melanoma-causes"])
@pytest.mark.parametrize("model", ["survpfn", "cox"])
def test_concordance_snapshot_with_visits_and_competing_risks(name, model):
    assert compute_mean_scores(model, load_cohort(name))[0] > 0.55


def simulate_illness_onset(subject_count, seed):
    """Return start-stop rows. Illness starts at a yearly visit with probability 0.4. Its hazard is 1."""
    rng = np.random.default_rng(seed)
    onset_year = rng.geometric(0.4, subject_count)
    death_time = onset_year + rng.exponential(1, subject_count)
    subject, year = np.indices((subject_count, 6)).reshape(2, -1)
    cohort = Cohort.from_data(
        pd.DataFrame({"ill": year >= onset_year[subject]}, dtype=float),
        make_outcome(death_time[subject] <= year + 1, np.minimum(death_time[subject], year + 1), year),
        subject,
    )
    return cohort[np.flatnonzero(year < death_time[subject])]


@pytest.mark.parametrize(
    ("model", "forecasts"), [("survpfn", True), ("landmark_cox", True), ("survpfn_held", False), ("ridge_cox", False)]
)
def test_only_forecasting_models_account_for_future_covariate_changes(model, forecasts):
    """P(death by 5 | not ill at 1.5) is 0.68. With the covariate held constant, it is 0."""
    truth = sum(0.4 * 0.6 ** (year - 2) * -np.expm1(year - 5) for year in (2, 3, 4))
    predictor = create_predictor(model).fit(simulate_illness_onset(600, 0))
    incidence = predictor.predict(pd.DataFrame({"ill": [0.0]}), np.array([5.0]), 1.5)[1].item()
    standard_error = np.sqrt(truth * (1 - truth) / (600 * 0.6))
    assert incidence == pytest.approx(truth if forecasts else 0, abs=3 * standard_error)


def test_landmark_cox_rejects_a_landmark_with_too_few_events():
    predictor = create_predictor("landmark_cox").fit(simulate_illness_onset(20, 0))
    with pytest.raises(InputError, match="needs at least 2 events"):
        predictor.predict(None, np.array([7.0]), 6)


def test_cross_validation_passes_history_features_to_a_forecasting_model(monkeypatch):
    calls, original_predict = [], SurvPFNPredictor.predict

    def record_predict(self, x, times, start, cause):
        calls.append((x, start))
        return original_predict(self, x, times, start, cause)

    monkeypatch.setattr(SurvPFNPredictor, "predict", record_predict)
    compute_mean_scores("survpfn", simulate_illness_onset(60, 1))
    assert len(calls) == 15
    assert all((x[LAST_VISIT] == np.floor(landmark)).all() for x, landmark in calls)


def test_a_model_without_left_truncation_support_rejects_delayed_entry():
    with pytest.raises(InputError, match="delayed entry"):
        create_predictor("rsf").fit(load_cohort("heart"))


@pytest.mark.parametrize("event_count", [2, 40])
def test_folds_partition_the_rows_by_subject(event_count):
    subject = np.arange(100).repeat(3)
    cohort = Cohort.from_data(pd.DataFrame(index=subject), make_outcome(subject < event_count, np.ones(300)), subject)
    splits = create_cross_validation_splits(cohort, 0)
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(300))
    for train, test in splits:
        assert set(subject[train]).isdisjoint(subject[test])
        assert cohort.outcome.event[train].any()


@pytest.mark.parametrize("model", ["survpfn", "cox", "kaplan_meier"])
def test_every_model_clips_times_at_which_the_risk_set_is_empty(model):
    """The risk set is empty before time 10, and from 50 to 60."""
    rng = np.random.default_rng(0)
    entry = np.append(np.linspace(10, 40, 200), np.full(100, 60.0))
    event_time, censoring_time = entry + rng.exponential(8, 300), np.where(entry < 60, 50, 90)
    x = pd.DataFrame({"x": rng.normal(size=300)})
    cohort = Cohort.from_data(
        x, make_outcome(event_time < censoring_time, np.minimum(event_time, censoring_time), entry)
    )
    predictor = create_predictor(model).fit(cohort)

    def predict_incidence(start, *times):
        return predictor.predict(x[:3], np.array(times, float), start)[1]

    assert predict_incidence(5, 12, 20) == pytest.approx(predict_incidence(10, 12, 20))
    assert predict_incidence(55, 70) == pytest.approx(predict_incidence(60, 70))
    assert predict_incidence(55, 70).min() > 0
    assert predict_incidence(45, 80) == pytest.approx(predict_incidence(45, 50))
    assert not predict_incidence(5, 8).any()
    assert not predict_incidence(100, 110).any()


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(1, 5)), min_size=1, max_size=8),
    st.integers(0, 40),
    st.lists(st.integers(0, 40), min_size=1, max_size=5),
)
def test_clip_to_support_skips_only_times_with_an_empty_risk_set(risk_intervals, start, times):
    entry, duration = np.array(risk_intervals, float).T
    time, midpoints = entry + duration, np.arange(0.5, 40)
    is_supported = ((entry[:, None] < midpoints) & (midpoints < time[:, None])).any(0)
    support = TimeSupport.from_outcome(make_outcome(np.ones(len(time)), time, entry))
    clipped_start, clipped_times = clip_to_support(support, start, np.array(times, float))
    assert not is_supported[(midpoints > min(start, clipped_start)) & (midpoints < max(start, clipped_start))].any()
    assert is_supported[(midpoints > clipped_start) & (midpoints < clipped_times.max())].all()
    for requested, clipped in zip(times, clipped_times, strict=True):
        assert clipped == max(requested, clipped_start) or not is_supported[int(clipped)]


def test_untrained_network_is_seeded_and_keeps_only_the_shipped_bin_edges():
    shipped_network = load_weights(None)[0]
    network, training_runs = load_weights(create_predictor("untrained").model.weights)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        expected_network = type(shipped_network)(**shipped_network.settings)
    assert training_runs == []
    assert torch.equal(network.borders, shipped_network.borders)
    assert all(map(torch.equal, network.parameters(), expected_network.parameters(), strict=False))
    assert ModelChoice.from_text("untrained").identity != ModelChoice.from_text("survpfn").identity


def create_synthetic_scores(models, miscalibrated=()):
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([models, range(12), range(5)], names=["model", "cohort", "fold"])
    table = index.to_frame(index=False)
    table[["c", "ibs", "ici"]] = rng.normal([0.7, 0.2, 0.1], 0.01, (len(table), 3))
    table["ici"] += 0.1 * table["model"].isin(miscalibrated)
    return table.assign(cohort="c" + table["cohort"].astype(str), suite="paper", seed=42, cpu_seconds=1.0, error="")


def test_one_failed_fold_makes_the_suite_mean_nan():
    scores = create_synthetic_scores(["a", "b"])
    scores.loc[0, ["c", "error"]] = np.nan, "ValueError"
    assert tables.summarize_scores(scores)["c"].isna().tolist() == [True, False]


def test_ranks_and_pairwise_tests_identify_the_miscalibrated_model():
    scores = create_synthetic_scores(["a", "b", "c"], miscalibrated=["c"])
    assert tables.compute_mean_ranks(scores).loc["c", "ICI"] == 3
    significant = tables.compute_pairwise_tests(scores).query("p_holm < 0.01")
    assert significant[["metric", "versus"]].to_numpy().tolist() == [["ici", "c"]] * 2


def test_holm_correction_matches_a_worked_example():
    assert tables.apply_holm_correction(np.array([0.04, 0.01, 0.03])) == pytest.approx([0.06, 0.03, 0.06])
