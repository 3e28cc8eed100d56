"""Frequency weights equal repeated rows."""

import numpy as np
import pandas as pd
import pytest
from helpers import simulate_cohort
from sklearn.model_selection import cross_val_score

from survpfn import MultiStateSurvPFN, RecurrentSurvPFN, SurvPFN
from survpfn.benchmarks.simulations import interval, multi_state, recurrent, visits
from survpfn.common.errors import InputError
from survpfn.data.frequency_weights import RowExpansion


def compute_risk(x):
    return 0.7 * x.iloc[:, 0].to_numpy(float)


def simulate_design(design):
    """Return an estimator class, `x`, and a DataFrame `y` that has the column "subject" if subjects repeat."""
    rng = np.random.default_rng(0)
    match design:
        case "standard":
            x, y = simulate_cohort(80)
            return (
                SurvPFN,
                x,
                pd.DataFrame(y).assign(entry=y.time / 4 * (x.index % 3 == 0), sample_weight=rng.uniform(1, 3, 80)),
            )
        case "visits":
            cohort = visits.simulate_visits(rng, compute_risk, 30)[0]
            return SurvPFN, cohort.x, pd.DataFrame(cohort.y).assign(entry=cohort.entry, subject=cohort.subject)
        case "interval":
            return SurvPFN, *interval.simulate_interval_censoring(rng, compute_risk, 2, 50)
        case "recurrent":
            return RecurrentSurvPFN, *recurrent.simulate_recurrent_events(rng, compute_risk, 40)
    x, y = multi_state.simulate_illness_death(rng, compute_risk, True, 90)
    return MultiStateSurvPFN, x, y.rename(columns={"id": "subject"})


def predict_bounds(model, x):
    time = np.median(model.typical_times_)
    if isinstance(model, MultiStateSurvPFN):
        return list(model.predict_state_intervals(x, time).values())
    if isinstance(model, RecurrentSurvPFN):
        return model.predict_mean_count_interval(x, time)
    return model.predict_survival_interval(x, time)


@pytest.mark.parametrize("design", ["standard", "visits", "interval", "recurrent", "multi-state"])
def test_fit_and_score_equal_those_of_repeated_subjects(design):
    estimator, x, y = simulate_design(design)
    subject = pd.factorize(y["subject"])[0] if "subject" in y else np.arange(len(y))
    counts = subject % 4
    rows = np.concatenate([np.flatnonzero(counts > copy) for copy in range(3)])
    repeated_x, repeated_y = x.iloc[rows], y.iloc[rows]
    if "subject" in y:
        copies = np.repeat(range(3), [(counts > copy).sum() for copy in range(3)])
        repeated_y = repeated_y.assign(subject=3 * subject[rows] + copies)
    model, reference = estimator().fit(x, y, frequency_weight=counts), estimator().fit(repeated_x, repeated_y)
    np.testing.assert_allclose(predict_bounds(model, x[:5]), predict_bounds(reference, x[:5]), atol=1e-3)
    if estimator is not MultiStateSurvPFN:
        assert model.score(x, y.assign(frequency_weight=counts)) == pytest.approx(model.score(repeated_x, repeated_y))


def test_counts_in_a_record_array_reach_recalibrate_and_cross_validation(model):
    x, y = simulate_cohort(60, seed=1)
    counts = np.where(y.event, 1, 5)
    counted_y = np.rec.fromarrays([y.event, y.time, counts], names="status,days,frequency_weight")
    rows = np.arange(60).repeat(counts)
    np.testing.assert_allclose(
        model.recalibrate(x, counted_y).predict(x), model.recalibrate(x.iloc[rows], y[rows]).predict(x), atol=1e-6
    )
    train, test = rows[rows < 40], rows[rows >= 40]
    (score,) = cross_val_score(SurvPFN(), x, counted_y, cv=[(np.arange(40), np.arange(40, 60))])
    assert score == pytest.approx(SurvPFN().fit(x.iloc[train], y[train]).score(x.iloc[test], y[test]))


def test_errors_refer_to_the_rows_before_expansion(cohort):
    x, y = cohort
    with pytest.raises(InputError, match="'entry', row 299"):
        SurvPFN().fit(x, y, entry=np.append(np.zeros(299), -1), frequency_weight=np.full(300, 3))
    with pytest.raises(InputError, match="frequency_weight has 299 rows"):
        SurvPFN().fit(x, y, frequency_weight=np.ones(299))
    with pytest.raises(InputError, match="has no events"):
        SurvPFN().fit(x, y, frequency_weight=~y.event)


def test_each_copy_of_a_subject_is_a_new_subject():
    expansion = RowExpansion.from_counts([2, 0, 3, 2], np.array(["a", "b", "c", "a"]))
    assert expansion.source_rows.tolist() == [0, 0, 2, 2, 2, 3, 3]
    assert expansion.subject.tolist() == [0, 1, 2, 3, 4, 0, 1]


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([1, 1, -2], "row 2: -2.0 is negative"),
        ([1, 1, np.nan], "row 2: nan is missing"),
        ([1, 1, 2.5], "row 2: 2.5 is not a whole number"),
        ([1, 4, 2], "row 1: 4 differs from the 1 in that subject's first row"),
        ([0, 0, 0], "Every frequency weight is 0"),
        ([1, 1, 1e30], "row 2: .* the limit for this table is 5,000,000"),
    ],
)
def test_invalid_counts_are_rejected(counts, message):
    with pytest.raises(InputError, match=message):
        RowExpansion.from_counts(counts, np.array([7, 7, 8]))


def test_the_cell_limit_is_checked_before_rows_are_repeated():
    with pytest.raises(InputError, match="the limit for this table is 3,000"):
        RowExpansion.from_counts([2000, 2000], column_count=100_000)
