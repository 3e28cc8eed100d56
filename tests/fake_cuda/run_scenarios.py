"""Runs the GPU path on the fake device: python run_scenarios.py HOOKS_LIBRARY OUTPUT_DIRECTORY"""

# ruff: noqa: E402
import ctypes
import sys

hooks_library = ctypes.CDLL(sys.argv[1])

import torch

hooks_library.register_fake_guard()

import json
import logging
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

from device import COUNTS, use_fake_cuda
from helpers import TINY_CONFIG, TINY_PAPER_CONFIG, simulate_cohort, write_store

from survpfn import SurvPFN
from survpfn.benchmarks import gpu
from survpfn.data.store.store import Store
from survpfn.model.weights import load_weights
from survpfn.train import graphs, loop
from survpfn.train.config import TrainConfig
from survpfn.train.objective import Objective


@contextmanager
def record_step_counts(step_counts):
    """Append each step's counts to `step_counts`, from the arrival of its batch to the end of its iteration."""
    stream_batches = loop.stream_batches

    def stream_counted_batches(*args, **kwargs):
        with closing(stream_batches(*args, **kwargs)) as batches:
            for groups in batches:
                before = deepcopy(COUNTS)
                yield groups
                kernels, syncs = COUNTS.kernels - before.kernels, COUNTS.syncs - before.syncs
                cudnn = torch.backends.cuda.cudnn_sdp_enabled()
                step_counts.append(
                    {"kernels": kernels, "syncs": syncs, "passes": len(groups), "cudnn_attention": cudnn}
                )

    with mock.patch.object(loop, "stream_batches", stream_counted_batches):
        yield


def compare_replay_with_eager(store):
    """Return the float32 errors of a replay with other tasks, fewer tasks and other weights than were captured."""
    config, (first, second, *_) = TrainConfig(), Store.open(store).read_shard(1)
    eager = Objective(load_weights(None)[0], config)
    graphed = graphs.GraphedObjective(load_weights(None)[0].to("cuda"), config, 3)
    graphed.on_gpu = False  # disables autocast
    gpu.compute_flat_gradient(graphed, [first[:3]])
    results = []
    for objective in (eager, graphed):
        with torch.no_grad():
            objective.network.summaries.neg_()
        results.append(gpu.compute_flat_gradient(objective, [second[:2], first]))
    (loss, gradient), (replayed_loss, replayed_gradient) = results
    return {
        "graph_count": len(graphed.stream_indices),
        "loss_error": abs(replayed_loss / loss - 1),
        "gradient_error": float((replayed_gradient - gradient).norm() / gradient.norm()),
    }


def count_small_fit_kernels():
    (x, y), before = simulate_cohort(200), COUNTS.kernels
    SurvPFN(device="auto").fit(x, y).predict_survival(x, 365)
    return COUNTS.kernels - before


def run_scenarios(directory):
    stores = {
        "default": write_store(directory / "default", replace(TINY_CONFIG, max_rows=32, columns=3), 2),
        "paper": write_store(directory / "paper", TINY_PAPER_CONFIG, 2),
    }
    # Steps 1 and 2 start a run and a resumed run, and step 4 ends with an evaluation. Step 3 is an ordinary one.
    base_config = TrainConfig(steps=4, batch=1, lanes=1)
    scenarios = {
        "default": (base_config, False),  # at the preset's size, which determines the kernels of a pass
        "default with CUDA graphs": (replace(base_config, width=16, depth=2), True),
        "paper": (replace(base_config, recipe="paper", width=32, depth=2), False),
    }
    runs = {}
    torch.set_float32_matmul_precision("high")  # as a user who enables TF32 would
    with (
        use_fake_cuda(),
        mock.patch.multiple(loop, EVALUATION_COUNT=1, MAX_HELD_OUT_BATCHES=1, write_metrics=mock.DEFAULT),
        mock.patch.multiple(gpu, COMPARED_GROUPS=1, COMPARED_TASKS=1),
    ):
        for name, (config, cuda_graphs) in scenarios.items():
            step_counts = []
            with record_step_counts(step_counts):
                result = gpu.check_training(stores[config.recipe], directory / "runs" / name, config, cuda_graphs, 0)
            runs[name] = {"result": asdict(result), "step": step_counts[-1]}
        replay, small_fit_kernels = compare_replay_with_eager(stores["default"]), count_small_fit_kernels()
    return {"runs": runs, "replay": replay, "small_fit_kernels": small_fit_kernels, "tf32": COUNTS.tf32_products}


if __name__ == "__main__":
    logging.basicConfig()
    Path(sys.argv[2], "results.json").write_text(json.dumps(run_scenarios(Path(sys.argv[2]))))
