"""Statistical checks of the paper's prior against the authors' configuration."""

import numpy as np
import pytest
from scipy import stats

from survpfn.prior_gen.config import PriorConfig
from survpfn.prior_gen.paper.graph import apply_random_trees, find_risk_ancestors, sample_graph
from survpfn.prior_gen.paper.sample import compute_subject_shapes, sample_censoring_times, sample_weibull_times
from survpfn.prior_gen.shards import sample_shard


@pytest.fixture(scope="module")
def tasks():
    return sample_shard(PriorConfig("paper", shard_tasks=600, group_tasks=1), 1)


def test_task_sizes_follow_the_authors_configuration(tasks):
    assert {task.column_count for task in tasks} == set(range(2, 11))
    assert stats.kstest([task.row_count for task in tasks], stats.uniform(100, 900).cdf).pvalue > 0.001
    assert all(0.695 <= task.context_size / task.row_count <= 0.805 for task in tasks)


def test_parameters_follow_the_authors_configuration(tasks):
    shapes = [task.loadings[0, 0] for task in tasks]
    constant_shapes = [values[0] for values in shapes if np.ptp(values) == 0]
    rates = [np.exp(task.curves[0, 0, 0]) / task.grid[0, 0] for task in tasks]
    assert stats.binomtest(len(constant_shapes), len(tasks), 0.5).pvalue > 0.001
    risk_scales = [task.risk.std() for task in tasks]
    for values, mean, standard_deviation in ((constant_shapes, 0, 0.3), (rates, -0.3, 0.6), (risk_scales, 0.6, 0.3)):
        assert stats.kstest(np.log(values), stats.norm(mean, standard_deviation).cdf).pvalue > 0.001
    assert np.mean(np.concatenate([task.categorical[0] for task in tasks])) == pytest.approx(0.15, abs=0.025)
    assert max(len(np.unique(x)) for task in tasks for x in task.x[task.categorical]) == 6


def test_the_true_risk_has_a_median_concordance_near_the_authors(tasks):
    concordance = [(1 - stats.kendalltau(task.risk[0], task.true_time[0]).statistic) / 2 for task in tasks]
    assert np.median(concordance) == pytest.approx(0.78, abs=0.03)


def test_times_are_weibull():
    times = sample_weibull_times(np.random.default_rng(0), 0.5, np.full(5000, 1.7), np.full(5000, 0.8))
    assert stats.kstest(times, stats.weibull_min(1.7, scale=2 * np.exp(-0.8 / 1.7)).cdf).pvalue > 0.001


def test_stored_curves_match_stored_times(tasks):
    residuals = [
        (task.true_time[0] > task.grid[0, 10]) - np.exp(-task.compute_true_cumulative_hazard()[0, 10]) for task in tasks
    ]
    assert abs(np.concatenate(residuals).mean()) < 0.003


def test_subject_shapes_are_a_clipped_softplus():
    assert compute_subject_shapes(2, np.array([-9.0, 0, 9])) == pytest.approx([0.1, 2 * np.log(2), 10])


def test_censoring_has_the_stated_moments_and_ignores_the_event_time():
    rng, times = np.random.default_rng(0), np.linspace(0, 1, 400)
    censoring = np.array([sample_censoring_times(rng, times) for _ in range(4000)])
    mean_entry = 0.95 * 0.2 * (1 - np.log(2.5 / 1.3) / 1.2)  # E[w] E[alpha / (alpha + 1)]
    assert censoring.mean() == pytest.approx(0.55 * (1 - mean_entry) * (1 - 0.2 / 2), abs=0.01)
    assert np.abs(censoring[:, :200].mean() - censoring[:, 200:].mean()) < 0.002
    assert np.mean([(row == row.max()).mean() > 0.5 for row in censoring]) == pytest.approx(0.05, abs=0.015)


def test_graphs_are_acyclic_and_observe_an_ancestor_of_the_risk():
    rng, latent_counts = np.random.default_rng(0), set()
    for _ in range(300):
        graph = sample_graph(rng, 30, 2)
        node_count = len(graph.edges)
        assert not np.triu(graph.edges).any()
        assert node_count - 1 not in graph.observed_indices
        is_ancestor = np.linalg.matrix_power(graph.edges + np.eye(node_count), node_count)[-1, :-1] > 0
        assert find_risk_ancestors(graph.edges).tolist() == np.flatnonzero(is_ancestor).tolist()
        assert is_ancestor[graph.observed_indices].any()
        latent_counts.add(node_count - 3)
    assert latent_counts == {0, 1, 2, 3}


def test_trees_are_piecewise_constant():
    rng = np.random.default_rng(0)
    assert 1 < len(np.unique(apply_random_trees(rng, rng.normal(size=(1, 5000))))) <= 8 * 15 + 1
