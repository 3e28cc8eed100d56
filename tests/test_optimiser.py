import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from survpfn.common.errors import InputError
from survpfn.model.paper.network import PaperNetwork
from survpfn.train.config import TrainConfig
from survpfn.train.muon import Muon
from survpfn.train.optimiser import Optimiser


@settings(max_examples=15)
@given(st.integers(8, 24), st.integers(8, 24), st.sampled_from([None, "match_rms_adamw"]))
def test_muon_updates_match_torchs(rows, columns, adjustment):
    rng = torch.Generator().manual_seed(0)
    start, gradients = (torch.randn(*count, 2, rows, columns, generator=rng) for count in ((), (3,)))
    updates = []
    for optimiser_type in (Muon, torch.optim.Muon):
        matrices = [torch.nn.Parameter(matrix.clone()) for matrix in start]
        optimiser = optimiser_type(matrices, lr=0.1, weight_decay=0.1, adjust_lr_fn=adjustment)
        for pair in gradients:
            matrices[0].grad, matrices[1].grad = pair[0].clone(), 100 * pair[1]
            optimiser.step()
        updates.append(torch.stack(matrices).detach() - start)
    # torch rounds to 1 part in 256 in each of 15 products.
    assert (updates[0] - updates[1]).norm() < 15 / 256 * updates[1].norm()


def test_muon_schedule_and_parameter_groups_of_the_paper_recipe():
    network = PaperNetwork(32, 1, 1)
    optimiser = Optimiser(network, TrainConfig("paper", optimiser="muon").apply_defaults())
    rates = [optimiser.compute_learning_rate(step, step / 2000) for step in (100, 1000, 1500, 2000)]
    assert rates == pytest.approx([0.002, 0.002, 0.001, 0])
    adamw, muon = ({id(p) for p in part.param_groups[0]["params"]} for part in optimiser.parts)
    assert id(network.decoder[-1].weight) in adamw and id(network.decoder[0].weight) in muon


def test_each_preset_has_a_default_optimiser():
    paper = TrainConfig("paper").apply_defaults()
    assert (paper.optimiser, paper.learning_rate) == ("schedule-free", 1e-4)
    assert TrainConfig(optimiser="muon").apply_defaults() == TrainConfig().apply_defaults()
    with pytest.raises(InputError, match="--optimiser"):
        TrainConfig(optimiser="schedule-free")
