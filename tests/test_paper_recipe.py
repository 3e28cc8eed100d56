from dataclasses import replace
from math import log

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_cli_fails, assert_cli_succeeds, make_survival_array
from scipy import integrate
from test_eval import compute_mean_scores

from survpfn import SurvPFN, SurvPFNError
from survpfn.data.datasets.survset import list_suite_cohorts, load_cohort
from survpfn.data.store.store import Store
from survpfn.model.paper.density import BucketDensity
from survpfn.model.paper.network import PaperNetwork
from survpfn.model.paper.time_transform import LogTimeTransform
from survpfn.model.weights import load_weights, resolve_weights_path
from survpfn.train.config import TrainConfig
from survpfn.train.objective import Objective
from survpfn.train.paper_loss import (
    _compute_inverse_censoring_weights,
    compute_native_loss,
    compute_oracle_loss,
    compute_ranking_loss,
)


def compute_paper_loss(network, group, config):
    objective = Objective(network, config)
    return objective.loss.compute_task_losses(network, objective.prepare_group(group).tensors)


def create_density(rows):
    return BucketDensity(torch.tensor([-1.0, 0, 1, 3, 4]), torch.tensor([0.1, 0.2, 0.3, 0.4]).log().expand(1, rows, 4))


def test_native_loss_matches_closed_form():
    # An event at 0.5 has density 0.2 / 1. Censoring at 2 leaves half of the third bucket and all of the fourth.
    loss = compute_native_loss(
        create_density(2), torch.tensor([[0.5, 2.0]]), torch.tensor([[True, False]]), torch.tensor([[2.0, 9.0]])
    )
    assert loss.item() == pytest.approx(-(2 * log(0.2) + log(0.15 + 0.4)) / 2)


def test_oracle_loss_matches_closed_form():
    assert compute_oracle_loss(create_density(2), torch.tensor([[0.5, 2.0]])).item() == pytest.approx(
        -(log(0.2) + log(0.15)) / 2
    )


def test_ranking_loss_matches_closed_form():
    # Row 0 has the lowest risk; rows 1 and 2 tie, so they form no pair.
    loss = compute_ranking_loss(torch.tensor([[2.0, 1.0, 3.0]]), torch.tensor([[0.0, 1.0, 1.0]]))
    assert loss.item() == pytest.approx((log(1 + np.exp(-1)) + log(1 + np.exp(1))) / 2)


def test_censoring_weights_use_only_context_rows(paper_store):
    task = Store.open(paper_store).read_task(0)
    task = replace(
        task, context_size=4, time=np.array([[1.0, 2, 3, 4, 1.5, 3.5]]), event=np.array([[1, 0, 1, 1, 1, 1]], bool)
    )
    assert _compute_inverse_censoring_weights(task)[0] == pytest.approx([1, 3 / 2])


def test_density_survival_and_mean_match_numerical_integration():
    z = torch.linspace(-9, 12, 42001)
    pdf, survival = (
        f(z[None, None])[0, 0].exp().numpy()
        for f in (create_density(1).compute_log_density, create_density(1).compute_log_survival)
    )
    np.testing.assert_allclose(survival, 1 - integrate.cumulative_trapezoid(pdf, z, initial=0), atol=1e-3)
    assert create_density(1).compute_mean().item() == pytest.approx(integrate.trapezoid(pdf * z.numpy(), z), abs=2e-3)


def test_time_transform_is_standardized_on_events_only():
    axis = LogTimeTransform.fit(np.expm1([[1.0, 3.0, 50.0]]), np.array([[True, True, False]]))
    assert axis(np.expm1([[1.0, 4.0]]))[0] == pytest.approx([-1, 2])


def test_preset_matches_the_paper():
    config = TrainConfig("paper").apply_defaults()
    assert (config.steps, config.batch, config.loss) == (200 * 240, 128, "NR")
    assert sum(p.numel() for p in PaperNetwork(config.width, config.depth).parameters()) == pytest.approx(
        4.4e6, rel=0.02
    )


@pytest.mark.parametrize("indicator", [True, False])
def test_only_the_indicator_distinguishes_events_from_censoring(indicator):
    torch.manual_seed(0)
    network, x, target = PaperNetwork(16, 2, 1, 8, indicator), torch.randn(1, 20, 3), torch.randn(1, 20)
    a, b = (
        network.predict(network.condition(x, torch.zeros(1, 3, dtype=torch.bool), target, event), x).log_mass
        for event in (target > 0, target < 0)
    )
    assert torch.equal(a, b) != indicator


def test_ranking_loss_is_additive_and_ipcw_is_optional(paper_store):
    network, group = PaperNetwork(16, 1, 1), Store.open(paper_store).read_shard(1)[0]
    loss = {
        name: compute_paper_loss(network, group, TrainConfig("paper", loss=name)) for name in ("N", "NR", "O", "OR")
    }
    assert torch.allclose(loss["NR"] - loss["N"], loss["OR"] - loss["O"], atol=1e-5)
    assert (loss["NR"] > loss["N"]).all()
    assert not torch.allclose(compute_paper_loss(network, group, TrainConfig("paper", loss="N", ipcw=False)), loss["N"])


@pytest.mark.parametrize("variant", [["--loss", "NR"], ["--loss", "O", "--no-indicator"]])
def test_estimator_loads_a_paper_recipe_run(paper_store, tmp_path, cohort, variant):
    size = ["--steps", 3, "--batch", 4, "--width", 16, "--depth", 1]
    assert_cli_succeeds("train", "run", paper_store, "--out", tmp_path, "--recipe", "paper", *size, *variant)
    x, y = cohort
    model = SurvPFN(tmp_path).fit(x, y)
    survival = model.predict_survival(x, [0, 100, 500])
    assert (survival[:, 0] == 1).all()
    assert (np.diff(survival) < 0).all()
    np.testing.assert_allclose(model.predict_survival(x[5:6], [0, 100, 500]), survival[5:6], atol=1e-5)
    with pytest.raises(SurvPFNError, match="every patient's row"):
        model.save(tmp_path / "model")
    with pytest.raises(SurvPFNError, match="delayed entry"):
        model.fit(x, make_survival_array(y.event, y.time + 1), entry=np.full(len(x), 0.5))


def test_run_can_drop_but_not_add_the_indicator_of_its_initial_weights(paper_store, tmp_path):
    run = ("train", "run", paper_store, "--recipe", "paper", "--steps", 1, "--batch", 2, "--out")
    assert_cli_succeeds(*run, tmp_path / "without", "--init", resolve_weights_path("paper"), "--no-indicator")
    assert not load_weights(tmp_path / "without")[0].indicator
    assert "indicator False" in assert_cli_fails(*run, tmp_path / "with", "--init", tmp_path / "without")


def test_shipped_weights_load_by_name_in_python_and_in_commands(tmp_path, cohort):
    x, y = cohort
    x.assign(days=y.time, status=y.event.astype(int)).to_csv(tmp_path / "cohort.csv", index=False)
    x.to_csv(tmp_path / "new.csv", index=False)
    options = ("--time", "days", "--event", "status", "--new", tmp_path / "new.csv", "--weights", "paper")
    assert_cli_succeeds("predict", tmp_path / "cohort.csv", *options, "--at", 365, "-o", tmp_path / "p.csv")
    named, default = (SurvPFN(weights).fit(x, y).predict_survival(x, 365).ravel() for weights in ("paper", None))
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv")["survival_365"], named, atol=1e-3)
    assert np.abs(named - default).max() > 0.01


@pytest.mark.slow
def test_shipped_weights_reach_their_concordance_and_ibs():
    c, ibs, _ = np.mean(
        [compute_mean_scores("paper", load_cohort(name), (42, 1, 2)) for name in list_suite_cohorts("paper")], 0
    )
    assert c >= 0.676
    assert ibs <= 0.175
