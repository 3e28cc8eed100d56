"""Reported hazard ratios are free of shrinkage bias, or marked as shrunk."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_survival_array
from scipy.special import expit
from sksurv.linear_model import CoxPHSurvivalAnalysis

from survpfn import SurvPFN
from survpfn.model.debiasing import RatioCorrection
from survpfn.model.interpretation.selective_inference import compute_selective_bounds

TRUE_LOG_RATIO = np.log(0.7)


def simulate_outcome(rng, log_hazard):
    event_time, censoring_time = rng.exponential(np.exp(-log_hazard)), rng.uniform(0.2, 1.2, len(log_hazard))
    return make_survival_array(event_time < censoring_time, np.minimum(event_time, censoring_time))


def simulate_confounded_cohort(seed, row_count=500, column_count=20):
    """Every confounder is measured, and each has a small effect."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(row_count, column_count))
    severity = values.sum(1) / column_count**0.5
    treated = (rng.random(row_count) < expit(1.5 * severity)).astype(int)
    x = pd.DataFrame(values).add_prefix("x").assign(treated=treated)
    return x, simulate_outcome(rng, 0.8 * severity + TRUE_LOG_RATIO * treated)


def fit_ratios(x, y, **arguments):
    return SurvPFN().fit(x, y, **arguments).effects().query("kind == 'ratio'").set_index("column")


def get_standard_error(row):
    return np.log(row.upper / row.lower) / (2 * 1.96)


@pytest.mark.parametrize(("row_count", "column_count"), [(500, 20), (5000, 40)])
def test_confounded_ratio_matches_cox(row_count, column_count):
    x, y = simulate_confounded_cohort(0, row_count, column_count)
    row = fit_ratios(x, y).loc["treated"]
    expected = CoxPHSurvivalAnalysis().fit(x, y).coef_[-1]
    assert np.log(row.hazard_ratio) == pytest.approx(expected, abs=get_standard_error(row) / 3)
    assert not row.shrunk


def test_ratios_are_unbiased_and_cover_with_ten_events_per_column():
    """Without censoring, Cox's own estimates are about 8% too large here."""
    errors, is_covered, slopes = [], [], np.resize([0.8, -0.8], 10)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x = rng.integers(2, size=(100, 10))
        table = fit_ratios(x, make_survival_array(np.ones(100, bool), rng.exponential(np.exp(-x @ slopes))))
        errors.append((np.log(table.hazard_ratio) - slopes) * np.sign(slopes))
        is_covered.append((table.lower < np.exp(slopes)) & (np.exp(slopes) < table.upper))
    assert abs(np.mean(errors)) < 0.03
    assert 0.92 <= np.mean(is_covered) <= 0.98


def test_predictions_do_not_depend_on_the_correction(monkeypatch):
    x, y = simulate_confounded_cohort(1)
    expected = SurvPFN().fit(x, y).predict_survival_interval(x, [0.5])
    monkeypatch.setattr(RatioCorrection, "fit", lambda *_: None)
    np.testing.assert_array_equal(SurvPFN().fit(x, y).predict_survival_interval(x, [0.5]), expected)


def test_ratio_is_adjusted_for_a_nonlinear_confounder():
    rng = np.random.default_rng(0)
    z = rng.normal(size=5000)
    treated = (rng.random(5000) < expit(z**2 - 1)).astype(int)
    y = simulate_outcome(rng, 0.4 * z**2 + TRUE_LOG_RATIO * treated)
    row = fit_ratios(pd.DataFrame({"z": z, "treated": treated}), y).loc["treated"]
    assert np.log(row.hazard_ratio) == pytest.approx(TRUE_LOG_RATIO, abs=3 * get_standard_error(row))


def test_ratio_allows_for_sampling_weights_delayed_entry_and_competing_risks():
    x, y = simulate_confounded_cohort(2, 6000)
    rng = np.random.default_rng(0)
    entry, competing_time = rng.uniform(0, 0.4, 6000) * x.treated, rng.exponential(3 - 2 * x.treated)
    outcome = pd.DataFrame(
        {"event": np.where(competing_time < y.time, 2, y.event), "time": np.minimum(competing_time, y.time)}
    )
    probability = np.where((x.treated == 1) & (outcome.event != 1), 0.3, 1)
    is_sampled = (rng.random(6000) < probability) & (entry < outcome.time)
    table = fit_ratios(
        x[is_sampled], outcome[is_sampled], entry=entry[is_sampled], sample_weight=1 / probability[is_sampled]
    )
    for row, expected in zip(table.loc["treated"].itertuples(), [TRUE_LOG_RATIO, np.log(3)], strict=True):
        assert np.log(row.hazard_ratio) == pytest.approx(expected, abs=3 * get_standard_error(row))
        assert not row.shrunk


def test_ratios_are_marked_as_shrunk_with_too_few_events():
    table = SurvPFN().fit(*simulate_confounded_cohort(0, 100)).effects().query("kind == 'ratio'")
    assert table.shrunk.all()
    assert table.description.str.endswith("This ratio is shrunk.").all()
    assert "marked as shrunk" in table.attrs["note"]


def test_only_separated_and_collinear_ratios_are_marked_as_shrunk():
    x, y = simulate_confounded_cohort(0, 600, 3)
    x = x.assign(copy=2 * x.x0, without_events=(~y.event & (x.index < 60)).astype(int))
    table = fit_ratios(x, y)
    assert set(table.index[table.shrunk]) == {"x0", "copy", "without_events"}
    assert np.isfinite(np.log(table[["hazard_ratio", "lower", "upper"]])).all(axis=None)


@pytest.mark.parametrize(("row_count", "expected"), [(300, {"site", "teaching", "volume", "z"}), (3000, {"teaching"})])
def test_ratios_that_a_large_factor_confounds_are_marked_as_shrunk(row_count, expected):
    """With enough events the levels are not shrunk, and only a column that they determine is unidentified."""
    rng = np.random.default_rng(0)
    site, z = np.arange(row_count) % 50, rng.normal(size=row_count)
    x = pd.DataFrame({"z": z, "teaching": site % 2, "volume": site / 10 + rng.normal(size=row_count)})
    y = simulate_outcome(rng, 0.5 * z + rng.normal(0, 0.4, 50)[site])
    table = fit_ratios(x.assign(site=[f"s{code}" for code in site]), y)
    assert set(table.index[table.groupby("column").shrunk.transform("all")]) == expected


def test_levels_of_a_single_ordered_factor_match_cox():
    rng = np.random.default_rng(0)
    grade = rng.integers(3, size=600)
    y = simulate_outcome(rng, np.array([0, 0.5, 0.2])[grade])
    table = fit_ratios(pd.DataFrame({"grade": pd.Categorical(grade, ordered=True)}), y)
    expected = CoxPHSurvivalAnalysis().fit(np.column_stack([grade == 1, grade == 2]), y).coef_
    assert (np.abs(np.log(table.hazard_ratio) - expected) < get_standard_error(table) / 3).all()


@pytest.mark.parametrize("mean", [0, 2, 4, 8])
def test_selective_interval_covers_given_selection(mean):
    z = np.random.default_rng(0).normal(mean, 1, 300_000)
    lower, upper = np.transpose([compute_selective_bounds(value, 3, 0.9) for value in z[np.abs(z) > 3][:400]])
    assert np.mean((lower < mean) & (mean < upper)) == pytest.approx(0.9, abs=3 * np.sqrt(0.9 * 0.1 / 400))


def test_findings_have_their_counts_of_rows_and_events():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"dose": rng.integers(20, size=3000), "exposed": rng.integers(2, size=3000)})
    has_rule = ((x.dose >= 17) & (x.exposed == 1)).to_numpy()
    y = simulate_outcome(rng, 1.5 * has_rule)
    (row,) = SurvPFN().fit(x, y).effects().query("kind != 'ratio'").itertuples()
    assert (row.rows, row.events) == (has_rule.sum(), y.event[has_rule].sum())
    assert row.description.endswith(f"It applies to {row.rows:.0f} rows with {row.events:.0f} events.")
    assert row.lower < np.exp(1.5) < row.upper


def test_intervals_of_narrowly_selected_rules_cover_and_contain_their_estimates():
    """The search finds this rule in a minority of cohorts, where chance has made it look stronger."""
    tables = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        x = pd.DataFrame(rng.integers(2, size=(1200, 5)), columns=list("abcde"))
        model = SurvPFN().fit(x, simulate_outcome(rng, 0.75 * x.a * x.b))
        tables.append(model.effects().query("kind == 'interaction' and column == 'a and b'"))
    rules = pd.concat(tables)
    assert 0 < len(rules) < 15
    assert (rules.lower < np.exp(0.75)).all()
    assert (rules.upper > rules.hazard_ratio).all()
    assert (rules.lower < 1).any()  # each is over five standard errors from 1, so no Wald interval includes it
