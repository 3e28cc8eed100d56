"""The rows that cross-validation passes to a model, and the scoring of its predictions."""

import io
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers import make_outcome

from survpfn.data.cohort.cohort import Cohort
from survpfn.eval import folds
from survpfn.eval.feature_encoder import FeatureEncoder
from survpfn.eval.folds import map_splits
from survpfn.eval.protocol import cross_validate

SUBJECT_COUNT = 100


class RecordingPredictor:
    """Predicts a fixed exponential model, and records its training subjects and each `predict` call."""

    def __init__(self, scale=1):
        self.scale, self.calls = scale, []

    def fit(self, cohort):
        self.train_subjects = set(cohort.x["subject"])
        return self

    def predict(self, x, times, start=0, cause=1):
        incidence = self.scale * -np.expm1(-np.outer(x["rate"], times - start) / cause)
        self.calls.append((x["subject"].to_numpy(), times[:-1], start, cause, incidence[:, :-1]))
        return x["rate"].to_numpy(), incidence


def simulate_uncensored_cohort(cause_count, has_visits):
    """Return a cohort, and each subject's time and cause. If `has_visits`, each subject has two start-stop rows."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"subject": range(SUBJECT_COUNT), "rate": rng.lognormal(size=SUBJECT_COUNT)})
    time, cause = rng.exponential(1 / x["rate"]), rng.integers(1, cause_count + 1, SUBJECT_COUNT)
    if not has_visits:
        return Cohort.from_data(x, make_outcome(cause, time)), time, cause
    start_stop = make_outcome(np.append(0 * cause, cause), np.append(time / 2, time), np.append(0 * time, time / 2))
    return Cohort.from_data(pd.concat([x, x]), start_stop, np.tile(x["subject"], 2)), time, cause


@pytest.mark.parametrize(("cause_count", "has_visits"), [(1, False), (2, False), (1, True)])
def test_each_subject_is_held_out_and_scored_for_each_cause_and_landmark(cause_count, has_visits):
    (cohort, time, cause), predictors = simulate_uncensored_cohort(cause_count, has_visits), []
    records = cross_validate(lambda: predictors.append(RecordingPredictor()) or predictors[-1:], cohort)
    landmarks = np.quantile(time, [0.1, 0.3, 0.5]).tolist() if has_visits else [0]
    expected_queries = [(landmark, index + 1) for landmark in landmarks for index in range(cause_count)]
    assert len(records) == 5
    for record, predictor in zip(records, predictors, strict=True):
        test_subjects, expected_scores = set(range(SUBJECT_COUNT)) - predictor.train_subjects, []
        assert len(test_subjects) == SUBJECT_COUNT / 5
        assert [call[2:4] for call in predictor.calls] == expected_queries
        for subjects, times, start, requested_cause, incidence in predictor.calls:
            assert sorted(subjects) == [subject for subject in sorted(test_subjects) if time[subject] > start]
            event_mask = (time[subjects, None] <= times) & (cause[subjects, None] == requested_cause)
            # Without censoring, the Brier score is the mean squared error.
            expected_scores.append(np.trapezoid(((event_mask - incidence) ** 2).mean(0), times) / np.ptp(times))
        assert record["ibs"] == pytest.approx(np.mean(expected_scores))


def test_nonfinite_predictions_fail_their_fold():
    records = cross_validate(lambda: [RecordingPredictor(scale=np.nan)], simulate_uncensored_cohort(1, False)[0])
    expected = "RunError: 1020 of 1040 predicted values are NaN or infinite."  # 20 rows at 51 times, and 20 risks
    assert [record["error"] for record in records] == [expected] * 5


def test_feature_encoder_imputes_and_scales_by_the_training_rows():
    encoder = FeatureEncoder(pd.DataFrame({"age": [40, 50, 90, np.nan]}))
    imputed = np.array([40, 50, 90, 50])
    expected = (np.array([50, 70]) - imputed.mean()) / imputed.std()
    assert encoder(pd.DataFrame({"age": [np.nan, 70]}))[:, 0] == pytest.approx(expected)


def test_map_splits_submits_all_splits_at_once_and_keeps_their_order():
    barrier = threading.Barrier(3, timeout=60)

    def fit_predict(train, test):
        barrier.wait()
        return train + test

    with ThreadPoolExecutor(2) as executor:
        results = map_splits(fit_predict, [("a", "b"), ("c", "d")], "Fitting", executor)
        barrier.wait()  # both splits are running before any result is requested
        assert list(results) == ["ab", "cd"]


@pytest.mark.parametrize(
    ("is_terminal", "label", "expected"),
    [(True, "Fitting", "Fitting"), (False, "Fitting", r"\A\Z"), (True, None, r"\A\Z")],
)
def test_map_splits_draws_progress_only_with_a_label_on_a_terminal(monkeypatch, is_terminal, label, expected):
    stderr = io.StringIO()
    monkeypatch.setattr(stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(folds, "PROGRESS_DELAY", 0)
    assert list(map_splits(max, [(1, 2), (4, 3)], label)) == [2, 4]
    assert re.search(expected, stderr.getvalue())
