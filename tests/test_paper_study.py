"""`eval study`, and the optimum of the paper's Equation 3."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_cli_fails
from test_eval import create_synthetic_scores

from survpfn.eval.baselines.equation3 import compute_equation3_optimum
from survpfn.eval.study import BASELINES, VARIANTS, write_study_page
from survpfn.model.paper.network import PaperNetwork
from survpfn.model.weights import save_weights
from survpfn.stats.kaplan_meier import estimate_kaplan_meier


@pytest.fixture
def runs_directory(tmp_path):
    config = {"depth": 1, "width": 16, "batch": 2, "learning_rate": 0.1}
    for name in VARIANTS:
        record = {"config": config, "store": {"max_rows": None}, "steps": 3}
        save_weights(tmp_path / "runs" / name / "weights.safetensors", PaperNetwork(16, 1, 1, 8), [record])
    return tmp_path / "runs"


@pytest.mark.parametrize(
    ("miscalibrated", "expected_prefixes"), [(VARIANTS[4:], ["**Holds", "**Holds"]), (["NR"], ["**Does not"] * 2)]
)
def test_study_page_computes_its_conclusions_from_the_scores(
    tmp_path, runs_directory, miscalibrated, expected_prefixes
):
    other_seed = create_synthetic_scores(["cox"]).assign(seed=1, c=1.0)  # no variant has this seed
    pd.concat([create_synthetic_scores(BASELINES + VARIANTS, miscalibrated), other_seed]).to_csv(
        tmp_path / "scores.csv"
    )
    write_study_page([tmp_path], runs_directory, tmp_path / "page.md")
    claims = [section.split("\n\n")[1] for section in (tmp_path / "page.md").read_text().split("## Claim")[1:]]
    assert len(claims) == 2
    assert all(map(str.startswith, claims, expected_prefixes, strict=False))


def test_study_page_may_not_overwrite_its_input(tmp_path, runs_directory):
    create_synthetic_scores(BASELINES + VARIANTS).to_csv(tmp_path / "scores.csv")
    assert "also an input" in assert_cli_fails(
        "eval", "study", tmp_path, "--runs", runs_directory, "--out", tmp_path / "scores.csv"
    )


def test_equation3_optimum_equals_the_weighted_kaplan_meier_curve():
    rng, grid = np.random.default_rng(0), np.linspace(0, 12, 12001)[1:]
    event_time, censoring_time = rng.exponential(size=(2, 100_000))
    time, event = np.minimum(event_time, censoring_time), event_time < censoring_time
    weighted_estimate = estimate_kaplan_meier(
        time, event, weight=np.where(event, 1 / np.maximum(np.exp(-time), 0.05), 1)
    )
    derived = compute_equation3_optimum(np.exp(-grid)[None], np.exp(-grid))[0]
    assert np.abs(derived - weighted_estimate(grid))[grid < 2].max() < 0.01  # about four standard errors
    assert derived[999] > np.exp(-1) + 0.05


def test_equation3_is_unbiased_without_censoring():
    survival = np.array([[0.9, 0.5, 0.4]])
    np.testing.assert_allclose(compute_equation3_optimum(survival, np.ones(3)), survival)
