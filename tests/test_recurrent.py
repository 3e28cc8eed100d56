"""Recurrent events. Values marked R are from `survfit` in its survival package, 3.8-12."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtri
from sklearn.base import clone

from survpfn import RecurrentSurvPFN, SurvPFN, SurvPFNError, UnsupportedTimeWarning
from survpfn.app.designs.recurrent.scoring import RecurrentScorer
from survpfn.benchmarks.designs import recurrent as recurrent_benchmark
from survpfn.benchmarks.simulations import recurrent as benchmark
from survpfn.benchmarks.simulations.covariates import RISK_FUNCTIONS, sample_covariates
from survpfn.data.datasets.examples import load_cgd
from survpfn.data.designs.recurrences import Recurrences
from survpfn.plots import plot_mean_count
from survpfn.stats.recurrent import estimate_mean_count

LINEAR, TIMES = RISK_FUNCTIONS["linear"], benchmark.TIMES
CGD_DAYS, CGD_COUNTS = recurrent_benchmark.CGD_DAYS, [0.1407490, 0.2853318, 0.5813379, 0.9077450]  # R
CGD_ROBUST_ERRORS = np.array([0.03621822, 0.05592927, 0.09545166, 0.17403225])  # R


@pytest.fixture(scope="module")
def study():
    return benchmark.simulate_recurrent_events(np.random.default_rng(0), LINEAR, 1000)


@pytest.fixture(scope="module")
def fitted(study):
    return RecurrentSurvPFN().fit(*study)


@pytest.fixture(scope="module")
def new_x():
    return sample_covariates(np.random.default_rng(1), 100)


def build_rows(*triples):
    return pd.DataFrame(triples, columns=["subject", "time", "event"])


def test_null_model_matches_nelson_aalen_with_robust_variance():
    x, y = load_cgd()
    assert estimate_mean_count(Recurrences.parse(y, None, None).outcome)(CGD_DAYS) == pytest.approx(CGD_COUNTS)
    model = RecurrentSurvPFN().fit(x[[]], y)
    assert (np.abs(model.predict_mean_count(x[:1], CGD_DAYS) - CGD_COUNTS) < CGD_ROBUST_ERRORS / 2).all()
    lower, upper = model.predict_mean_count_interval(x[:1], CGD_DAYS, level=0.95)
    assert (upper - lower > 2 * 1.96 * CGD_ROBUST_ERRORS).all()


def test_uncensored_mean_count_matches_the_sample_mean_with_ties_and_deaths():
    rng, months = np.random.default_rng(0), np.arange(1, 13)
    frailty = rng.gamma(2, 0.5, 600)  # those with more events also die sooner
    death = rng.geometric(np.minimum(0.08 * frailty, 1))
    event_mask = (rng.random((600, 12)) < 0.4 * frailty[:, None]) & (months < death[:, None])
    subject, month = np.nonzero(event_mask)
    ends = zip(range(600), np.minimum(death, 13), 2 * (death < 13), strict=True)
    y = build_rows(*zip(subject, month + 1, np.ones_like(month), strict=True), *ends)
    predicted = RecurrentSurvPFN().fit(y[[]], y).predict_mean_count(y[[]][:1], months)[0]
    counts = event_mask.cumsum(1)
    assert estimate_mean_count(Recurrences.parse(y, None, None).outcome)(months) == pytest.approx(counts.mean(0))
    assert (np.abs(predicted - counts.mean(0)) < counts.std(0) / 600**0.5).all()


def test_true_counts_and_dispersion_are_recovered(fitted, new_x):
    truth, (lower, upper) = (
        benchmark.compute_true_mean_count(new_x, LINEAR, TIMES),
        fitted.predict_mean_count_interval(new_x, TIMES),
    )
    # Five coefficients from 1,000 subjects with a dispersion of 0.8 have a joint standard error of about 0.1.
    assert np.abs(np.log(fitted.predict_mean_count(new_x, TIMES) / truth)).mean() < 0.15
    assert ((lower < truth) & (truth < upper)).mean() > 0.85
    assert fitted.dispersion_ == pytest.approx(benchmark.DISPERSION, abs=0.25)
    assert fitted.has_terminal_event_
    alive = np.exp(-benchmark.compute_death_rate(new_x)[:, None] * TIMES)
    assert np.abs(fitted.predict_survival(new_x, TIMES) - alive).mean() < 0.035  # a fraction of 1,000, with covariates


def test_interval_width_reflects_subject_count_not_event_count():
    """100 subjects whose rates differ by their mean give that mean to 10%, however many events each has."""
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(100), rng.poisson(50 * rng.exponential(size=100)))
    y = build_rows(*((s, rng.random(), 1) for s in subject), *((s, 1, 0) for s in range(100))).sort_values("time")
    model = RecurrentSurvPFN().fit(y[[]], y)
    lower, upper = model.predict_mean_count_interval(y[[]][:1], [1], level=0.6827)
    assert model.predict_mean_count(y[[]][:1], [1]) == pytest.approx(len(subject) / 100, rel=0.01)
    assert 0.08 < np.log(upper / lower).item() / 2 < 0.2


@settings(max_examples=10)
@given(st.floats(0, 2), st.floats(0, 0.8))
def test_counts_increase_from_zero_at_shared_and_per_row_starts(fitted, new_x, start, duration):
    times = [0, duration / 2, duration]
    shared = fitted.predict_mean_count(new_x[:2], times, given=start, elapsed=True)
    per_row = fitted.predict_mean_count(new_x[:2], times, given=[start, 0.5], elapsed=True)
    assert (shared[:, 0] == 0).all()
    assert (np.diff(shared) >= 0).all()
    assert per_row[0] == pytest.approx(shared[0], rel=1e-4, abs=1e-9)


def test_predictions_are_invariant_to_order_unit_and_later_covariates(study, fitted, new_x, caplog):
    x, y = study
    y = y.assign(entry=y.groupby("subject").time.shift(fill_value=0))
    x = x.assign(a=x.a.mask(y.entry > 0, 9), number=y.groupby("subject").cumcount())
    order = np.random.default_rng(0).permutation(len(y))
    model = RecurrentSurvPFN().fit(x.iloc[order], y.assign(time=y.time * 365, entry=y.entry * 365).iloc[order])
    assert model.predict_mean_count(new_x, TIMES * 365) == pytest.approx(
        fitted.predict_mean_count(new_x, TIMES), rel=0.01
    )
    assert "first value is used of: a, number" in caplog.text


def test_missing_value_is_marginalized(study, new_x):
    x, y = study
    model, incomplete_row = RecurrentSurvPFN().fit(x.assign(a=x.a.mask(y.subject < 3)), y), new_x[:1].assign(a=np.nan)
    completed_rows = pd.concat([incomplete_row] * 50).assign(a=ndtri(np.linspace(0.01, 0.99, 50)))
    expected = model.predict_mean_count(completed_rows, TIMES).mean(0)
    assert model.predict_mean_count(incomplete_row, TIMES)[0] == pytest.approx(
        expected, rel=0.1
    )  # the typical value is 17% low


def test_model_round_trips_through_file_and_pickle_and_clones(fitted, new_x, tmp_path):
    fitted.save(tmp_path / "model")
    for copy in (RecurrentSurvPFN.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        assert np.array_equal(
            copy.predict_mean_count_interval(new_x, TIMES), fitted.predict_mean_count_interval(new_x, TIMES)
        )
    assert not hasattr(clone(fitted), "end_")
    with pytest.raises(SurvPFNError, match=r"RecurrentSurvPFN\.load"):
        SurvPFN.load(tmp_path / "model")
    with pytest.warns(UnsupportedTimeWarning):
        assert np.isnan(fitted.predict_mean_count(new_x, [4])).all()


def test_plot_shows_the_mean_count_of_each_row(fitted, new_x):
    (axes,) = plot_mean_count(fitted, new_x[:2], ["first", "second"]).axes
    last = [line.get_ydata()[-1] for line in axes.lines]
    assert last == pytest.approx(fitted.predict_mean_count(new_x[:2], fitted.end_)[:, 0], rel=1e-3)


def test_deviance_is_minimal_at_the_truth_and_concordance_exceeds_chance(study, fitted):
    x, y = benchmark.simulate_recurrent_events(np.random.default_rng(2), LINEAR, 5000)
    scoring = RecurrentScorer(y, 0)
    truth = benchmark.compute_true_mean_count(x.iloc[scoring.rows], LINEAR, TIMES)[None]
    losses = [scoring.compute_losses(truth * factor, np.arange(5000), TIMES).mean() for factor in (0.8, 1, 1.25)]
    assert np.argmin(losses) == 1
    assert fitted.score(*study) > 0.6


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (build_rows((1, 5, 1), (1, 3, 0)), "Rows 0 and 1 .* not from the last event"),
        (build_rows((1, 5, 1), (1, 8, 0)).assign(entry=[0, 4]), "Rows 0 and 1 .* starts before the first ended"),
        (build_rows((1, 5, 2), (1, 8, 1), (2, 3, 0)), "after a terminal event"),
        (build_rows((1, 5, 1), (1, 5, 1), (1, 8, 0)), "at the same time"),
        (build_rows((1, 5, 2), (2, 8, 0)), "No row has the event 1"),
        (build_rows((1, 5, 1), (None, 8, 0)), "'subject', row 1"),
        (build_rows(*((s, s + 1, 1) for s in range(10)), (10, 20, 0)), "no row after its last"),
        (build_rows((1, 5, 1), (1, 8, 0)).drop(columns="subject"), "Pass subject="),
        (build_rows((1, 5, 1), (1, 8, 0)).assign(sample_weight=2), "sampling weights"),
    ],
)
def test_invalid_cohort_raises_a_specific_error(y, message):
    with pytest.raises(SurvPFNError, match=message):
        RecurrentSurvPFN().fit(y[[]], y)
