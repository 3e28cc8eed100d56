"""Statistical checks of the default prior."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from survpfn.prior_gen.default.sample import sample_tasks
from survpfn.prior_gen.sampler import approximate_normal_cdf
from survpfn.prior_gen.summary_statistics import compute_summary_statistics


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(48, 200), st.integers(1, 150), st.booleans())
def test_any_shape_gives_valid_tasks(seed, context_size, column_count, left_truncated):
    group = sample_tasks(np.random.default_rng(seed), 3, context_size, column_count, left_truncated)
    assert group.context_size == context_size
    assert group.column_count == column_count
    assert not np.isinf(group.x).any()
    assert ((group.time > group.entry) | (group.entry == 0)).all()
    assert (group.time <= 1).all()
    assert (group.time[group.event] == group.true_time[group.event]).all()
    assert (group.time[~group.event] < group.true_time[~group.event]).all()
    assert (np.diff(group.compute_true_cumulative_hazard(), axis=1) >= 0).all()
    for x, variable in zip(group.x, group.variable, strict=True):
        for factor in np.flatnonzero(np.bincount(variable) > 1):
            assert (x[variable == factor].sum(0) == 1).mean() > 0.98


@pytest.mark.parametrize("seed", range(3))
def test_event_times_follow_the_stored_true_curves(seed):
    group = sample_tasks(np.random.default_rng(seed), 40, 1500, 6, left_truncated=False)
    true_survival = np.exp(-group.compute_true_cumulative_hazard()[:, 15])
    alive = group.true_time > group.grid[:, 15, None]
    z = (alive - true_survival).sum(1) / np.sqrt((true_survival * (1 - true_survival)).sum(1))
    assert stats.kstest(z, "norm").pvalue > 0.001


def test_left_truncated_rows_have_events_at_their_true_hazard():
    group = sample_tasks(np.random.default_rng(0), 80, 1000, 6, left_truncated=True)
    context_size, grid, z = group.context_size, np.linspace(0, 1, 33), []
    hazards = np.pad(group.compute_true_cumulative_hazard(slice(context_size)), ((0, 0), (1, 0), (0, 0)))
    for entry, time, event, hazard in zip(group.entry, group.time, group.event, hazards, strict=True):
        if (time * 2**11 % 1).any():  # a low time resolution would bias the exposure
            expected = sum(
                np.diff(np.interp([entry[row], time[row]], grid, hazard[:, row]))[0] for row in range(context_size)
            )
            z.append((event[:context_size].sum() - expected) / np.sqrt(expected))
    assert group.entry.any(1).mean() > 0.7
    assert stats.kstest(z, "norm").pvalue > 0.001


def test_snapshot_of_median_signal_and_censoring():
    group = sample_tasks(np.random.default_rng(1), 80, 500, 10, left_truncated=False)
    statistics = [
        compute_summary_statistics(*task) for task in zip(group.x, group.entry, group.time, group.event, strict=True)
    ]
    assert 0.2 < np.median([task["signal"] for task in statistics if "signal" in task]) < 0.5
    assert 0.4 < np.median([task["censored"] for task in statistics]) < 0.75


def test_approximate_normal_cdf_is_within_its_error_bound():
    z = np.linspace(-6, 6, 1001)
    assert np.abs(approximate_normal_cdf(z) - special.ndtr(z)).max() < 2e-4
