"""The leakage audit detects other endpoints by their values, and accepts baseline covariates."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_outcome

from survpfn.data.cohort.audit import find_outcome_leaks


def simulate_illness_death(row_count, seed=0):
    """Return strongly predictive baseline covariates, overall and relapse-free survival, and the relapse mask."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(
        {
            "age": rng.normal(60, 10, row_count).round(),
            "score": rng.integers(2, 11, row_count) * 10.0,
            "days_since_diagnosis": rng.exponential(60, row_count).round(),
            "prior_relapse": (rng.random(row_count) < 0.3).astype(float),
            "os": pd.Categorical(rng.choice(["linux", "mac"], row_count)),
        }
    )
    scale = np.exp(0.02 * (x.score - 60) - 0.04 * (x.age - 60) - x.prior_relapse).to_numpy()
    relapse, death, censoring = (
        rng.exponential(900 * scale),
        rng.exponential(2000 * scale),
        rng.uniform(300, 2500, row_count),
    )
    death = np.where(relapse < death, relapse + rng.exponential(700, row_count), death)
    os_time, rfs_time = np.minimum(death, censoring), np.minimum(relapse, np.minimum(death, censoring))
    overall, relapse_free = (
        make_outcome(death < censoring, np.ceil(os_time)),
        make_outcome(rfs_time < censoring, np.ceil(rfs_time)),
    )
    return x, overall, relapse_free, relapse < os_time


@pytest.mark.parametrize("row_count", [30, 100, 1000, 20_000])
def test_baseline_covariates_are_not_flagged(row_count):
    for seed in range(5):
        x, overall, relapse_free, _ = simulate_illness_death(row_count, seed)
        assert find_outcome_leaks(x, overall, None) == {}
        assert find_outcome_leaks(x, relapse_free, None) == {}


@pytest.mark.parametrize("unit", [1, 30.4375, 365.25])
@pytest.mark.parametrize("row_count", [100, 20_000])
def test_second_endpoint_is_flagged_for_any_name_and_time_unit(row_count, unit):
    x, overall, relapse_free, relapsed = simulate_illness_death(row_count)
    for primary, other, flag in (
        (overall, relapse_free, relapse_free.event),
        (overall, relapse_free, relapsed),
        (relapse_free, overall, overall.event),
    ):
        table = x.assign(u=(other.time / unit).round(2), v=flag.astype(float))
        assert list(find_outcome_leaks(table, primary, None)) == ["u", "v"]


def test_all_post_baseline_event_times_are_flagged_in_one_pass():
    x, overall, relapse_free, relapsed = simulate_illness_death(400)
    early_time = np.random.default_rng(1).uniform(20, 90, 400).round()
    table = x.assign(
        u=np.where(relapsed, relapse_free.time, np.nan), v=np.where(early_time < overall.time, early_time, np.nan)
    )
    assert list(find_outcome_leaks(table, overall, None)) == ["u", "v"]
    start = pd.Series(pd.Timestamp("2010") + pd.to_timedelta(np.arange(400) * 3, "D"), name="start")
    dated = x.assign(u=start + pd.to_timedelta(table.u, "D"), born=start - pd.to_timedelta(x.age * 365, "D"))
    assert list(find_outcome_leaks(dated, overall, start)) == ["u"]
    assert list(find_outcome_leaks(dated.assign(start=start), overall, None)) == ["u"]


@pytest.mark.parametrize("name", ["_d", "DFS_STATUS", "PFI", "vital_status", "Relapse", "Overall Survival Status"])
def test_event_indicator_without_time_column_is_flagged_by_name(name):
    x, overall, _, relapsed = simulate_illness_death(400)
    assert list(find_outcome_leaks(x.assign(**{name: relapsed.astype(float)}), overall, None)) == [name]


def test_levels_that_determine_event_or_time_are_flagged():
    x, overall, _, _ = simulate_illness_death(400)
    table = x.assign(subcohort=(overall.event == 0) | (x.index % 4 == 0), band=pd.cut(overall.time, [0, 365, 900, 9e3]))
    assert list(find_outcome_leaks(table, overall, None)) == ["subcohort", "band"]


def test_screening_retains_leaks_in_a_wide_table():
    _, overall, relapse_free, relapsed = simulate_illness_death(150)
    genes = pd.DataFrame(np.random.default_rng(0).lognormal(size=(150, 3000))).add_prefix("g")
    assert find_outcome_leaks(genes, overall, None) == {}
    leaks = {
        "g1000": np.log(overall.time),
        "g1500": overall.event.astype(float),
        "g2000": relapse_free.time,
        "g2500": np.where(relapsed, relapse_free.time, np.nan),
    }
    assert list(find_outcome_leaks(genes.assign(**leaks), overall, None)) == list(leaks)
