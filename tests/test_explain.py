"""Attributions of a patient's risk to columns."""

from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import make_survival_array, simulate_cohort
from hypothesis import given, settings
from hypothesis import strategies as st

from survpfn import SurvPFN, SurvPFNError, UnsupportedTimeWarning
from survpfn.data.schema import Column
from survpfn.model.interpretation.explain import explain_risk


def create_stub_model(log_hazard, names):
    """Return a stub estimator whose log cumulative hazard is known, and whose typical patient is all zeros."""
    return SimpleNamespace(
        forecasts_=False,
        schema_=SimpleNamespace(describe_columns=lambda: [Column(name, "number", midhinge=0.0) for name in names]),
        predict_outputs=lambda x, *_, **__: {"cumulative_hazard": np.exp(log_hazard(x[names].to_numpy()))[:, None]},
    )


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_attributions_are_shapley_values_under_pairwise_interactions(seed):
    rng = np.random.default_rng(seed)
    linear, pairs, x = rng.normal(size=4) / 2, rng.normal(size=(4, 4)) / 8, rng.normal(size=4)

    def log_hazard(rows):
        return -1 + rows @ linear + ((rows @ pairs) * rows).sum(-1)

    shapley = np.zeros(4)
    for order in permutations(range(4)):
        steps = np.cumsum(np.vstack([np.zeros(4), np.diag(x)[list(order)]]), 0)
        shapley[list(order)] += np.diff(log_hazard(steps)) / 24
    baseline_risk, risk = 1 - np.exp(-np.exp([-1, log_hazard(x)]))
    actual = explain_risk(create_stub_model(log_hazard, list("abcd")), pd.DataFrame([x], columns=list("abcd")), 1)
    np.testing.assert_allclose(
        actual.iloc[0], [*(shapley / shapley.sum() * (risk - baseline_risk)), baseline_risk], atol=1e-9
    )


def test_baseline_excludes_higher_order_interactions_and_opposite_effects_do_not_cancel():
    model = create_stub_model(lambda x: x[:, 0] - x[:, 1] + x.prod(1), list("abc"))
    actual = explain_risk(model, pd.DataFrame([[2.0, 1, 0.5], [1, 1, 0]], columns=list("abc")), 1)
    np.testing.assert_allclose(actual["baseline"], 1 - np.exp(-1))
    np.testing.assert_allclose(actual.iloc[1, :3], np.array([1, -1, 0]) / np.e)  # dR/dg is 1/e at g = 0


def test_attributions_sum_to_the_risk_and_follow_the_true_effects():
    x, y = simulate_cohort(2000)
    x = x.assign(seen=pd.Timestamp("2020-01-01") + pd.to_timedelta(x.index % 97, "D"), flag=x.index % 3 == 0, same=1)
    model, rows = SurvPFN().fit(x, y), x[100:160]
    attributions = model.explain(rows, 365, given=30)
    assert attributions.columns.tolist() == [*x.columns, "baseline"]
    assert attributions.index.equals(rows.index)
    np.testing.assert_allclose(
        attributions.sum(axis=1), 1 - model.predict_survival(rows, 365, given=30)[:, 0], atol=1e-12
    )
    assert np.ptp(attributions["baseline"]) < 1e-6
    assert not attributions["same"].any()
    assert np.corrcoef(attributions["age"], rows["age"])[0, 1] > 0.9
    sizes = attributions.abs().mean()
    assert sizes[["marker", "seen", "flag"]].max() < sizes[["age", "stage", "arm"]].min() / 2
    single_row = model.explain(rows.iloc[[7], ::-1].astype(str).replace("nan", ""), 365, given=30)
    np.testing.assert_allclose(single_row[attributions.columns], attributions.iloc[[7]], atol=1e-5)


def test_cause_specific_attributions_with_per_row_starts(cohort):
    x, y = cohort
    model = SurvPFN().fit(x, make_survival_array(y["event"] * (1 + x.index % 2), y["time"]))
    starts = np.array([0, 50, 200, 1e4])
    with pytest.warns(UnsupportedTimeWarning):
        attributions = model.explain(x[:4], 300, cause=2, given=starts, elapsed=True)
    for row, start in enumerate(starts[:3]):
        single_row = model.explain(x.iloc[[row]], start + 300, cause=2, given=start)
        np.testing.assert_allclose(attributions.iloc[[row]], single_row, atol=1e-5)
        risk = model.predict_cumulative_incidence(x.iloc[[row]], start + 300, given=start)[2]
        assert single_row.to_numpy().sum() == pytest.approx(risk.item())
    assert attributions.iloc[3].isna().all()


def test_wide_table_explains_only_the_strongest_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 600))
    model = SurvPFN().fit(x, make_survival_array(np.ones(150, bool), rng.exponential(np.exp(-2 * x[:, 555]))))
    with pytest.warns(UserWarning, match="436 strongest"):
        attributions = model.explain(x[:2], 1)
    assert attributions.drop(columns="baseline").abs().sum().idxmax() == 555
    np.testing.assert_allclose(attributions.sum(axis=1), 1 - model.predict_survival(x[:2], 1)[:, 0], atol=1e-12)


def test_invalid_explain_arguments_raise(model, cohort):
    with pytest.raises(SurvPFNError, match="one time"):
        model.explain(cohort[0], [100, 200])
    with pytest.raises(SurvPFNError, match="named 'baseline'"):
        model.explain(cohort[0].assign(baseline=1), 100)
    with pytest.raises(SurvPFNError, match="no events of cause 3"):
        model.explain(cohort[0], 100, cause=3)
    assert not model.explain(cohort[0][:3], 0).any(axis=None)
