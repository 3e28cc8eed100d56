"""The GPU path, on a fake CUDA device in a separate process."""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_cli_fails

from survpfn.benchmarks.gpu import InferenceResult, TrainingResult, run_checks
from survpfn.common.errors import RunError
from survpfn.model.weights import load_weights
from survpfn.prior_gen.config import GPU_PRESET, PriorConfig
from survpfn.prior_gen.default import sample
from survpfn.prior_gen.shards import sample_shard
from survpfn.train.config import GPU_OVERRIDES
from survpfn.train.default_loss import compute_task_losses, prepare_batch
from survpfn.train.graphs import round_up_shape
from survpfn.train.loader import stream_batches
from survpfn.train.objective import PreparedGroup
from survpfn.train.paper_loss import estimate_max_tasks

FAKE_CUDA = ROOT / "tests/fake_cuda"
RUNS = ["default", "paper", "default with CUDA graphs"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory, torch_directory = tmp_path_factory.mktemp("fake_cuda"), Path(torch.__file__).parent
    library_directory, hooks = torch_directory / "lib", directory / "hooks.so"
    flags = [f"-I{torch_directory}/include", f"-L{library_directory}", f"-Wl,-rpath,{library_directory}"]
    source = [FAKE_CUDA / "hooks.cpp", "-lc10", "-ltorch_cpu"]
    subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", *flags, *source, "-o", hooks], check=True)
    environment = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path]), "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [sys.executable, FAKE_CUDA / "run_scenarios.py", hooks, directory],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return json.loads((directory / "results.json").read_text()) | {"stderr": process.stderr}


@pytest.mark.parametrize("run", RUNS)
def test_a_run_trains_resumes_and_predicts_as_on_the_cpu(results, run):
    result = TrainingResult(**results["runs"][run]["result"])
    assert result.steps == 4
    assert result.agrees_with_cpu, str(result)
    assert result.gradient_error > 0  # shows that bfloat16 was used


@pytest.mark.parametrize("run", RUNS)
def test_a_step_synchronizes_at_most_twice(results, run):
    syncs = results["runs"][run]["step"]["syncs"]
    assert 1 <= sum(syncs.values()) <= 2, syncs


@pytest.fixture
def preset_groups(monkeypatch):
    """The groups of each of the GPU preset's first steps. They have a shape and a size, but no data."""

    def sample_shapes(_rng, tasks, context, columns, _delayed):
        return np.tile([columns, context, np.clip(context // 4, 48, 192)], (tasks, 1))

    monkeypatch.setattr(sample, "sample_tasks", sample_shapes)
    config, steps = PriorConfig(**GPU_PRESET["default"]), 200
    store = SimpleNamespace(config=config.to_record(), read_shard=lambda index: sample_shard(config, index))
    return list(islice(stream_batches(store, 2 * steps, GPU_OVERRIDES["default"]["batch"], 0, 2, [0, 1]), steps))


def test_the_gpu_preset_launches_at_most_ten_kernels_a_task(results, preset_groups):
    # Launches depend on the number of passes, not their size. Counting the optimiser's for every pass overestimates.
    step, pass_count = results["runs"]["default"]["step"], np.mean(list(map(len, preset_groups)))
    assert step["passes"] == 1
    assert 0 < step["kernels"] * pass_count / GPU_OVERRIDES["default"]["batch"] <= 10


def test_padding_leaves_under_a_hundred_shapes(preset_groups):
    shapes = {tuple(group[0].tolist()) for groups in preset_groups for group in groups}
    assert len({round_up_shape(*shape) for shape in shapes}) < 100 < len(shapes)


@pytest.mark.parametrize(
    ("context", "columns", "delayed"),
    [(17, 1, False), (70, 5, True), (130, 20, False), (50, 26, True), (70, 130, False)],
)
@torch.no_grad()
def test_padding_changes_no_loss(context, columns, delayed):
    network = load_weights(None)[0]
    group = sample.sample_tasks(np.random.default_rng(columns), 3, context, columns, delayed)
    losses = []
    for shape in (None, round_up_shape(columns, context, group.row_count - context)):
        prepared = PreparedGroup.from_tasks(partial(prepare_batch, borders=network.borders.numpy(), shape=shape), group)
        losses.append(compute_task_losses(network, prepared.tensors))
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)


def test_a_replayed_graph_gives_the_eager_loss_and_gradient(results):
    assert results["replay"]["graph_count"] == 1
    assert results["replay"]["loss_error"] < 1e-3
    assert results["replay"]["gradient_error"] < 1e-2


@pytest.mark.parametrize(("recipe", "message"), [("default", "needs a GPU"), ("paper", "default recipe")])
def test_graphs_are_rejected_where_they_cannot_run(store, tmp_path, recipe, message):
    options = ("--recipe", recipe, "--device", "cpu", "--cuda-graphs")
    assert message in assert_cli_fails("train", "run", store, "--out", tmp_path / "run", *options)
    assert not list(tmp_path.iterdir())


def test_cudnn_attention_is_disabled_only_during_training(results):
    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert not any(run["step"]["cudnn_attention"] for run in results["runs"].values())


def test_a_small_fit_launches_no_kernel(results):
    assert results["small_fit_kernels"] == 0


def test_small_groups_cause_a_warning(results):
    assert "too small for a GPU" in results["stderr"]


def test_tf32_reaches_only_the_papers_network_which_has_no_newton_steps(results):
    assert {site.rpartition(".")[0] for site in results["tf32"]} == {"survpfn.model.paper"}


@pytest.mark.parametrize(("width", "depth", "expected"), [(192, 6, 34), (16, 1, 65)])
def test_a_pass_of_the_papers_network_fits_memory_and_cudas_grid(width, depth, expected):
    # 1,000 rows of 12 cells save 1.38 GiB at full size, and 66 such tasks would attend within over 65,535 rows.
    assert estimate_max_tasks({"width": width, "depth": depth}, 1000, 10, 48 * 2**30) == expected


def test_the_benchmark_reports_each_result_and_continues_after_a_failure():
    def raise_out_of_memory():
        raise MemoryError("out of memory")

    checks = {
        "crashes": raise_out_of_memory,
        "disagrees": lambda: InferenceResult({}, {}, survival_error=0.01),
        "passes": lambda: InferenceResult({}, {}, survival_error=0),
    }
    lines = run_checks(checks)
    assert next(lines) == "crashes: failed. MemoryError: out of memory"
    assert [next(lines).partition(":")[0] for _ in range(2)] == ["disagrees", "passes"]
    with pytest.raises(RunError, match=r"CPU: crashes; disagrees\.$"):
        next(lines)


def test_the_benchmark_fails_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "finds no GPU" in assert_cli_fails("benchmark", "gpu")
