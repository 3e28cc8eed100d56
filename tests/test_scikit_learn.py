"""The estimator interfaces of scikit-learn and scikit-survival."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
import torch
from helpers import make_survival_array
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from sksurv import metrics

from survpfn import SurvPFN, SurvPFNError
from survpfn.data.outcome import Outcome
from survpfn.stats.concordance import compute_concordance, compute_harrell_concordance

TIMES = np.array([30.0, 200, 365, 900])
NOT_APPLICABLE = {
    "check_sample_weight_equivalence_on_dense_data": "sampling weights are not copies of rows",
    "check_sample_weight_equivalence_on_sparse_data": "sampling weights are not copies of rows",
    "check_estimators_empty_data_messages": "a table of zero columns gives the marginal curve",
    "check_methods_subset_invariance": "it requires float64 precision; test_estimator.py checks float32",
    "check_complex_data": "the error message differs from the expected text",
    "check_fit2d_predict1d": "the error message differs from the expected text",
    "check_sample_weights_not_an_array": "X is an array or a table",
}


class NumericTargetSurvPFN(SurvPFN):
    """scikit-learn's checks pass numbers as y. Here they are log event times."""

    def fit(self, X, y, sample_weight=None):
        return super().fit(X, self.to_records(y), sample_weight=sample_weight)

    def score(self, X, y):
        return super().score(X, self.to_records(y))

    @staticmethod
    def to_records(y):
        return (
            y
            if y is None
            else make_survival_array(np.ones(len(y := np.asarray(y, float)), bool), np.exp(y.clip(-20, 20)))
        )


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([NumericTargetSurvPFN()], expected_failed_checks=lambda _: NOT_APPLICABLE)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_clone_is_unfitted_and_pickle_round_trips(cohort, model):
    x, _ = cohort
    with pytest.raises(NotFittedError):
        clone(model).predict(x)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(x), model.predict(x))


def test_score_matches_scikit_survival_concordance(cohort, model):
    x, y = cohort
    assert model.score(x, y) == pytest.approx(metrics.concordance_index_censored(y.event, y.time, model.predict(x))[0])


def test_pipeline_grid_search_and_scikit_survival_scorers_match_snapshots(cohort):
    x, y = cohort
    assert make_pipeline(StandardScaler(), SurvPFN()).fit(x[["age", "marker"]], y).score(x[["age", "marker"]], y) > 0.6
    assert GridSearchCV(SurvPFN(), {"device": ["cpu", "auto"]}, cv=3, error_score="raise").fit(x, y).best_score_ > 0.65
    assert metrics.as_concordance_index_ipcw_scorer(SurvPFN(), tau=900).fit(x, y).score(x, y) > 0.65
    assert metrics.as_cumulative_dynamic_auc_scorer(SurvPFN(), times=TIMES).fit(x, y).score(x, y) > 0.7
    assert -0.2 < metrics.as_integrated_brier_score_scorer(SurvPFN(), times=TIMES).fit(x, y).score(x, y) < -0.1


def test_feature_names_follow_the_last_fit_and_loaded_model_checks_feature_count(cohort, tmp_path):
    x, y = cohort[0][["age", "marker"]].assign(constant=1.0), cohort[1]
    model = SurvPFN().fit(x, y)
    assert model.feature_names_in_.tolist() == ["age", "marker", "constant"]
    model.fit(array := x.to_numpy(), y).save(tmp_path / "model")
    for candidate in (model, SurvPFN.load(tmp_path / "model")):
        assert candidate.n_features_in_ == 3
        assert not hasattr(candidate, "feature_names_in_")
        for other in (np.column_stack([array[:, 0], array]), array[:, :2]):
            with pytest.raises(SurvPFNError, match=f"X has {other.shape[1]} features, but SurvPFN is expecting 3"):
                candidate.predict(other)


def test_torch_device_and_polars_input_give_identical_predictions(cohort, model):
    x, y = pl.from_pandas(cohort[0]), pl.DataFrame({"time": cohort[1].time, "event": cohort[1].event})
    other = SurvPFN(device=torch.device("cpu")).fit(x, y)
    np.testing.assert_array_equal(other.predict_survival(x, TIMES), model.predict_survival(cohort[0], TIMES))
    assert other.score(x, y) == model.score(*cohort)


@pytest.fixture(scope="module")
def age_scale_cohort(cohort):
    x, y = cohort
    return x.drop(columns="age"), pd.DataFrame({"event": y.event, "time": x.age + y.time / 100, "entry": x.age})


def compute_reference_concordance(y, risk):
    entry, time, event = y.entry.to_numpy(), y.time.to_numpy(), y.event.to_numpy()
    survives_longer = (time > time[:, None]) | ((time == time[:, None]) & ~event)
    difference = risk[:, None] - risk
    signs = np.sign(difference) * (np.abs(difference) > 1e-8)  # scikit-survival's default `tied_tol`
    return (signs[event[:, None] & survives_longer & (entry < time[:, None])].mean() + 1) / 2


def test_cross_validation_uses_entry_from_y_or_metadata_routing(age_scale_cohort):
    (x, y), expected = age_scale_cohort, []
    for train, test in KFold(3).split(x):
        risk = SurvPFN().fit(x.iloc[train], y.iloc[train]).predict(x.iloc[test])
        expected.append(compute_reference_concordance(y.iloc[test], risk))
    for y_with_entry in (y, y.to_records(index=False), pl.from_pandas(y)):
        np.testing.assert_allclose(cross_val_score(SurvPFN(), x, y_with_entry, cv=3), expected)
    with sklearn.config_context(enable_metadata_routing=True):
        routed = cross_val_score(SurvPFN(), x, y[["event", "time"]], cv=3, params={"entry": y.entry})
    np.testing.assert_allclose(routed, expected)


def test_score_without_required_entry_raises(age_scale_cohort):
    x, y = age_scale_cohort
    with pytest.raises(SurvPFNError, match="Give y a column 'entry'"):
        cross_val_score(SurvPFN(), x, y[["event", "time"]], cv=3, params={"entry": y.entry}, error_score="raise")
    with pytest.raises(SurvPFNError, match="differs from the entry="):
        SurvPFN().fit(x, y, entry=y.entry - 1)


@given(st.integers(0, 2**32), st.integers(1, 70))
def test_sorted_concordance_matches_pairwise_concordance(seed, rows):
    rng = np.random.default_rng(seed)
    entry, risk = rng.integers(4, size=rows) * rng.integers(2, size=rows) / 1, rng.normal(size=rows).round(1)
    time = entry + rng.integers(entry > 0, 5)
    outcome = Outcome(entry, time, rng.integers(3, size=rows), rng.random(rows) if seed % 2 else None)
    expected = compute_concordance(outcome, risk, np.flatnonzero(outcome.event), np.ones(rows), np.ones((rows, 1)))[0]
    assert compute_harrell_concordance(outcome, risk) == pytest.approx(expected, nan_ok=True)
