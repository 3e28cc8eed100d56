"""The default recipe's training targets and learning-rate schedule."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import ndtri

from survpfn.data.tasks import FRAILTY_TERM_INDEX
from survpfn.prior_gen.default.sample import sample_tasks
from survpfn.stats.follow_up import STABLE_RISK_SET_SIZE
from survpfn.train.config import TrainConfig
from survpfn.train.default_loss import prepare_batch
from survpfn.train.optimiser import WARM_UP_STEPS, Optimiser

STRATA = 200


def average_over_frailty(group):
    """The queries' true survival from time 0 on, by the midpoint rule over the frailty's quantiles."""
    survival = []
    for frailty in ndtri((np.arange(STRATA) + 0.5) / STRATA):
        loadings = group.loadings.copy()
        loadings[:, FRAILTY_TERM_INDEX] = frailty
        survival.append(
            np.exp(-replace(group, loadings=loadings).compute_true_cumulative_hazard(slice(group.context_size, None)))
        )
    return np.pad(np.mean(survival, 0), ((0, 0), (1, 0), (0, 0)), constant_values=1)


@pytest.mark.parametrize("delayed", [False, True])
def test_the_target_is_true_survival_without_the_frailty_from_when_enough_rows_are_at_risk(delayed):
    group = sample_tasks(np.random.default_rng(0), 12, 48, 3, delayed)
    group.curves[..., FRAILTY_TERM_INDEX] = 0.8
    targets, starts = np.exp(-prepare_batch(group, np.linspace(0, 1, 9)).true_hazard), []
    for task, (survival, target) in enumerate(zip(average_over_frailty(group), targets, strict=True)):
        entry, time, grid = (
            group.entry[task, : group.context_size],
            group.time[task, : group.context_size],
            group.grid[task],
        )
        risk_set_sizes = ((entry < grid[:, None]) & (grid[:, None] <= time)).sum(1) * group.recorded[task]
        risk_set_sizes = np.append((entry == 0).sum(), risk_set_sizes)
        starts.append(start := np.argmax(risk_set_sizes >= min(STABLE_RISK_SET_SIZE, risk_set_sizes.max() / 2)))
        # The midpoint rule errs by at most half a stratum on a monotone function, and both sides use it.
        np.testing.assert_allclose((target * survival[start])[start:], survival[start + 1 :], atol=1 / STRATA)
    assert any(starts) == delayed


def test_the_learning_rate_warms_up_and_then_falls_to_zero():
    network, config = torch.nn.Linear(1, 1), TrainConfig(learning_rate=0.4).apply_defaults()
    optimiser, rates = Optimiser(network, config), []
    for step, progress in ((WARM_UP_STEPS // 2 - 1, 0), (WARM_UP_STEPS, 0), (1000, 0.75), (2000, 1)):
        network.weight.sum().backward()
        optimiser.step(step, progress)
        rates.append(optimiser.parts[0].param_groups[0]["lr"])
    assert rates == pytest.approx([0.2, 0.4, 0.1, 0])
