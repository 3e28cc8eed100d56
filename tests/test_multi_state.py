"""Multi-state models."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import expm
from scipy.special import ndtri

from survpfn import MultiStateSurvPFN, SurvPFN, SurvPFNError, UnsupportedTimeWarning
from survpfn.app.designs.multi_state.scoring import MultiStateCoxModel, MultiStateScorer
from survpfn.benchmarks.designs import multi_state as multi_state_benchmark
from survpfn.benchmarks.simulations import multi_state as benchmark
from survpfn.benchmarks.simulations.covariates import RISK_FUNCTIONS, sample_covariates
from survpfn.data.datasets.examples import load_colon
from survpfn.data.designs.sojourns import Sojourns
from survpfn.plots import plot_states
from survpfn.stats.multi_state import OutgoingHazards, compute_state_probabilities

LINEAR, TIMES = RISK_FUNCTIONS["linear"], benchmark.TIMES
COLON_DAYS, COLON_STATES = multi_state_benchmark.COLON_DAYS, multi_state_benchmark.COLON_STATES


@pytest.fixture(scope="module")
def study():
    return benchmark.simulate_illness_death(np.random.default_rng(0), LINEAR, clock_resets=True, size=1000)


@pytest.fixture(scope="module")
def fitted(study):
    return MultiStateSurvPFN().fit(*study)


@pytest.fixture(scope="module")
def new_x():
    return sample_covariates(np.random.default_rng(1), 50)


def stack_states(by_state):
    return np.array(list(by_state.values()))


def build_sojourns(*rows):
    return pd.DataFrame(rows, columns=["subject", "entry", "time", "from", "to"])


@settings(max_examples=15)
@given(st.lists(st.floats(0.01, 3), min_size=4, max_size=4), st.sampled_from([1, 50]))
def test_constant_hazards_match_the_matrix_exponential_with_cycles_and_short_sojourns(rates, rate_factor):
    rate = np.array([[0, rates[0], rates[1]], [rate_factor * rates[2], 0, rates[3]], [0, 0, 0]])
    exits = [
        OutgoingHazards(origin, to, lambda _, times, exit_rates=rate[origin, to]: exit_rates[:, None, None] * times)
        for origin, to in ((0, [1, 2]), (1, [0, 2]))
    ]
    grid = np.linspace(0, 1, 51)[None]
    probabilities = compute_state_probabilities(
        exits, np.eye(3, 1, dtype=bool), np.zeros((1, 1)), grid, np.ones((1, 3, 3))
    )
    assert probabilities[0, :, 0, -1] == pytest.approx(expm(rate - np.diag(rate.sum(1)))[0], abs=0.003)


def test_null_model_matches_aalen_johansen():
    x, y = load_colon()
    rows, empty_table = Sojourns.parse(y), x[[]]
    classical = MultiStateCoxModel(empty_table.iloc[rows.histories.first], rows)
    estimate = classical.predict_state_probabilities(empty_table[:1], COLON_DAYS, 0, np.zeros(1, int), np.zeros(1))
    assert estimate[:, 0] == pytest.approx(COLON_STATES, abs=0.001)
    model = MultiStateSurvPFN().fit(empty_table, y)
    assert model.states_ == ["well", "relapsed", "dead"]
    assert model.transitions_.loc["well", "relapsed"] == 468
    standard_error = np.sqrt(COLON_STATES * (1 - COLON_STATES) / 929)
    predicted = stack_states(model.predict_state_probabilities(empty_table[:1], COLON_DAYS))[:, 0]
    assert (np.abs(predicted - COLON_STATES) < standard_error).all()


def test_discrete_time_cycle_matches_observed_state_fractions():
    rng, transition_matrix = np.random.default_rng(0), np.array([[0.6, 0.3, 0.1], [0.3, 0.4, 0.3], [0, 0, 1]])
    path = np.zeros((6, 2000), int)
    for year in range(5):
        path[year + 1] = (rng.random(2000)[:, None] > transition_matrix[path[year]].cumsum(1)).sum(1)
    year, subject = np.nonzero(path[:-1] < 2)
    origin, destination = path[year, subject], path[year + 1, subject]
    y = build_sojourns(
        *zip(subject, year, year + 1, origin + 1, np.where(destination != origin, destination + 1, np.nan), strict=True)
    )
    probabilities = MultiStateSurvPFN().fit(y[[]], y).predict_state_probabilities(y[[]][:1], [1, 2, 2.5, 5])
    for state in (1, 2, 3):  # a fraction of 2,000 has a standard error of up to 0.011
        assert probabilities[state][0] == pytest.approx((path[[1, 2, 2, 5]] == state - 1).mean(1), abs=0.022)


@pytest.mark.parametrize("first_year", [0, 1])
def test_discrete_time_competing_risks_match_observed_fractions(first_year):
    rng, years = np.random.default_rng(0), first_year + np.array([0.5, 1, 2, 3])
    time, cause = rng.geometric(0.4, 4000) - 1 + first_year, rng.choice([1, 2], 4000, p=[0.7, 0.3])
    y = pd.DataFrame({"event": cause * (time <= 5), "time": time.clip(max=5)})
    incidence = SurvPFN().fit(y[[]], y).predict_cumulative_incidence(y[[]][:1], years)
    for code in (1, 2):  # to within one standard error
        assert incidence[code][0] == pytest.approx(((time <= years[:, None]) & (cause == code)).mean(1), abs=0.008)


@pytest.mark.parametrize("clock_resets", [False, True])
def test_time_scale_and_true_probabilities_are_recovered(clock_resets, new_x):
    x, y = benchmark.simulate_illness_death(np.random.default_rng(0), LINEAR, clock_resets, 1000)
    model, truth = (
        MultiStateSurvPFN().fit(x, y),
        benchmark.compute_true_probabilities(new_x, LINEAR, clock_resets, TIMES),
    )
    lower, upper = stack_states(model.predict_state_intervals(new_x, TIMES)).swapaxes(0, 1)
    assert model.clock_resets_ == {"well": False, "ill": clock_resets}
    # A fraction of 1,000 with five coefficients has a standard error of about 0.035.
    assert np.abs(stack_states(model.predict_state_probabilities(new_x, TIMES)) - truth).mean() < 0.035
    assert ((lower < truth) & (truth < upper)).mean() > 0.8
    assert (upper - lower).mean() < 2 * 1.645 * 0.05


def test_large_cohort_selects_the_clock_reset_scale():
    x, y = benchmark.simulate_illness_death(np.random.default_rng(0), LINEAR, True, 10_000)
    assert MultiStateSurvPFN().fit(x, y).clock_resets_["ill"]


def test_probabilities_depend_on_the_state_entry_time(fitted, new_x):
    for entered in (1.0, 0.2):
        probabilities = fitted.predict_state_probabilities(new_x, [1.5], "ill", 1, entered=entered)
        baseline_increment = (1.5 - entered) ** benchmark.SHAPE - (1 - entered) ** benchmark.SHAPE
        assert probabilities["ill"].mean() == pytest.approx(
            np.exp(-benchmark.compute_transition_rates(new_x, LINEAR)[2] * baseline_increment).mean(), abs=0.05
        )
        assert not probabilities["well"].any()


def test_per_row_states_and_starts_match_single_row_predictions(fitted, new_x):
    state, start, entered = ["well", "ill", "dead"], [0, 1.2, 0.5], [0, 0.7, 0.5]
    batch = stack_states(
        fitted.predict_state_probabilities(new_x[:3], [0, 1], state, start, entered=entered, elapsed=True)
    )
    assert batch[..., 0] == pytest.approx(np.eye(3))
    assert batch.sum(0) == pytest.approx(1)
    for row in range(3):
        single_row = fitted.predict_state_probabilities(
            new_x[row : row + 1], [start[row] + 1], state[row], start[row], entered=entered[row]
        )
        assert stack_states(single_row)[:, 0, 0] == pytest.approx(batch[:, row, 1], abs=1e-5)


def test_missing_value_is_marginalized(study, new_x):
    x, y = study
    model, incomplete_row = MultiStateSurvPFN().fit(x.assign(a=x.a.mask(y.subject < 3)), y), new_x[:1].assign(a=np.nan)
    completed_rows = pd.concat([incomplete_row] * 50).assign(a=ndtri(np.linspace(0.01, 0.99, 50)))
    expected = stack_states(model.predict_state_probabilities(completed_rows, TIMES)).mean(1)
    assert stack_states(model.predict_state_probabilities(incomplete_row, TIMES))[:, 0] == pytest.approx(
        expected, abs=0.02
    )


def test_predictions_are_invariant_to_splitting_and_shuffling_sojourns(study, fitted, new_x):
    x, y = study
    middle = (y.entry + y.time) / 2
    order = np.random.default_rng(0).permutation(2 * len(y))
    halves = pd.concat([y.assign(time=middle, to=None), y.assign(entry=middle)]).iloc[order]
    model = MultiStateSurvPFN().fit(pd.concat([x, x]).iloc[order], halves)
    expected = stack_states(fitted.predict_state_probabilities(new_x, TIMES))
    assert stack_states(model.predict_state_probabilities(new_x, TIMES)) == pytest.approx(expected, abs=0.005)


def test_unsupported_times_are_nan(study, fitted, new_x):
    with pytest.warns(UnsupportedTimeWarning):
        assert np.isnan(fitted.predict_state_probabilities(new_x[:1], [4])["dead"]).all()
    assert np.isnan(fitted.predict_state_probabilities(new_x[:1], [0.5], "ill", 1)["ill"]).all()
    x, y = study
    is_long_sojourn = (y["from"] == "ill") & (y.time > y.entry + 0.3)  # nobody is followed for long once ill
    model = MultiStateSurvPFN().fit(
        x, y.assign(time=y.time.mask(is_long_sojourn, y.entry + 0.3), to=y.to.mask(is_long_sojourn))
    )
    with pytest.warns(UnsupportedTimeWarning, match="ill"):
        probabilities = model.predict_state_probabilities(new_x[:1], [0.2, 3], "ill", 0.1)["ill"]
    assert np.isnan(probabilities).tolist() == [[False, True]]


def test_combined_prediction_matches_separate_probabilities_and_bounds(fitted, new_x):
    arguments = new_x[:3], TIMES, "ill", [0.1, 0.2, 0.3]
    batch = stack_states(fitted.predict_states_with_intervals(*arguments, entered=0.05, level=0.8))
    probabilities = stack_states(fitted.predict_state_probabilities(*arguments, entered=0.05))
    np.testing.assert_allclose(batch[:, 0], probabilities, atol=1e-12)
    np.testing.assert_array_equal(
        batch[:, 1:], stack_states(fitted.predict_state_intervals(*arguments, entered=0.05, level=0.8))
    )


def test_model_round_trips_through_file_and_pickle_and_is_plotted(fitted, new_x, tmp_path):
    fitted.save(tmp_path / "model")
    expected = stack_states(fitted.predict_state_intervals(new_x[:2], TIMES))
    for copy in (MultiStateSurvPFN.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        assert np.array_equal(stack_states(copy.predict_state_intervals(new_x[:2], TIMES)), expected)
    (axes,) = plot_states(fitted, new_x[:2]).axes
    assert [text.get_text() for text in axes.get_legend().texts] == ["dead", "ill", "well"]


def test_brier_score_is_unbiased_under_censoring():
    x, y = benchmark.simulate_illness_death(np.random.default_rng(2), LINEAR, True, 4000)
    scoring = MultiStateScorer(y, 0, benchmark.STATES)
    truth = benchmark.compute_true_probabilities(x.iloc[scoring.rows], LINEAR, True, TIMES)
    assert scoring.compute_losses(truth, np.arange(4000), TIMES).mean(0) == pytest.approx(
        (1 - (truth**2).sum(0)).mean(0), abs=0.02
    )
    assert scoring.estimate_observed(np.arange(4000), TIMES) == pytest.approx(truth.mean(1), abs=0.025)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (build_sojourns((1, 0, 5, "a", "b"), (1, 4, 8, "b", None)), "Rows 0 and 1 .* starts before the first ended"),
        (build_sojourns((1, 0, 5, "a", "b"), (1, 5, 8, "c", None)), "not in the state in which the first ended"),
        (build_sojourns((1, 0, 5, "a", "b"), (2, 0, 8, "a", None)), "from 'a' to 'b' is too rare"),
        (build_sojourns((1, 0, 5, "a", "b"), (2, 0, 8, "a", "Censored")), "row 1: 'Censored' looks like censoring"),
        (build_sojourns((1, 0, 5, 1, 2), (2, 0, 8, 1, 0)), "row 1: 0 looks like censoring"),
        (build_sojourns((1, 6, 5, "a", "b")), "Row 0: the stay ends before it starts"),
        (build_sojourns((1, 0, 5, "a", "a")), "Row 0: it moves to the state that it is in"),
        (build_sojourns((1, 0, 5, None, "a")), "Row 0: the state in 'from' is missing"),
        (build_sojourns((1, 0, 5, "a", None)), "nothing to learn"),
        (build_sojourns(*((s, 0, 5, "a", f"b{s}") for s in range(12))), "at most 12"),
        (build_sojourns((1, 0, 5, "a", "b")).drop(columns="entry"), "columns 'entry'"),
        (build_sojourns((1, 0, 5, "a", "b")).assign(sample_weight=1), "sampling weights"),
    ],
)
def test_invalid_cohort_raises_a_specific_error(y, message):
    with pytest.raises(SurvPFNError, match=message):
        MultiStateSurvPFN().fit(y[[]], y)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"state": "cured"}, "no state 'cured'"),
        ({"entered": 1}, "after the start"),
        ({"state": ["ill"] * 2}, "2 values"),
    ],
)
def test_invalid_query_raises_a_specific_error(fitted, new_x, query, message):
    with pytest.raises(SurvPFNError, match=message):
        fitted.predict_state_probabilities(new_x, TIMES, **query)
