import signal
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    TINY_CONFIG,
    assert_cli_fails,
    assert_cli_succeeds,
    build_cli_command,
    find_free_port,
    kill_process_tree,
    start_process,
    wait_until,
    write_store,
)

from survpfn import SurvPFN
from survpfn.common.errors import FormatError, RunError
from survpfn.common.lock import LOCK_NAME
from survpfn.data.store.store import Store
from survpfn.model.paper.network import PaperNetwork as PaperNetwork
from survpfn.model.weights import load_weights
from survpfn.prior_gen.config import PriorConfig
from survpfn.train import default_loss, loop, runtime
from survpfn.train.checkpoint import load_checkpoint
from survpfn.train.config import GPU_OVERRIDES, RECIPE_DEFAULTS, TrainConfig
from survpfn.train.default_loss import compute_divergence, compute_task_losses
from survpfn.train.loader import stream_batches
from survpfn.train.objective import Objective
from survpfn.train.ranks import ProcessGroup

SMALL = TrainConfig(steps=6, batch=4, width=32, depth=2)


def build_arguments(store, out, steps=6, *options):
    return ["train", "run", store, "--out", out, "--steps", steps, "--batch", 4, "--width", 32, "--depth", 2, *options]


def load_flat_weights(run):
    return torch.cat([tensor.flatten() for tensor in load_weights(run)[0].state_dict().values()])


def collect_task_ids(batches, steps):
    return [[float(mark) for group in batch for mark in group.curves[:, 0, 0]] for batch in islice(batches, steps)]


def test_an_epoch_holds_each_training_task_once_and_no_held_out_one(store):
    opened = Store.open(store)
    streamed = collect_task_ids(stream_batches(opened, 6, 6, 0, 2, [0, 1]), 8)
    stored = collect_task_ids((opened.read_shard(index) for index in range(1, 7)), 6)
    assert sorted(np.ravel(streamed)) == sorted(np.ravel(stored))


def test_the_stream_resumes_anywhere_and_ranks_partition_it(store):
    def open_stream(lanes, first=0):
        return stream_batches(Store.open(store), 6, 6, 0, 2, lanes, first)

    all_streams = collect_task_ids(open_stream([0, 1]), 20)
    assert collect_task_ids(open_stream([0, 1], 7), 13) == all_streams[7:]
    assert [
        a + b
        for a, b in zip(collect_task_ids(open_stream([0]), 20), collect_task_ids(open_stream([1]), 20), strict=True)
    ] == all_streams


def test_divergence_is_the_binary_kl():
    p, q = 0.7, 0.4
    expected = p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))
    assert compute_divergence(-torch.tensor(q).log(), -torch.tensor(p).log()).item() == pytest.approx(
        expected, rel=1e-5
    )


def test_training_writes_its_files_and_learns_as_much_as_its_snapshot(tmp_path, cohort):
    store = write_store(tmp_path / "store", PriorConfig(shard_tasks=128, max_rows=100, columns=4), 8)
    loop.train(store, tmp_path / "run", replace(SMALL, steps=80, batch=16))
    log = pd.read_csv(tmp_path / "run/metrics.csv")
    assert log["held_out_loss"].iloc[-1] < 0.99 * log["held_out_loss"].iloc[0]
    assert log["tasks"].iloc[-1] == 1280 and (tmp_path / "run/loss.png").exists()
    assert SurvPFN(tmp_path / "run").fit(*cohort).score(*cohort) > 0.65


def test_mixed_precision_stays_as_near_the_full_loss_as_its_snapshot(store):
    network, group = load_weights(None)[0], Store.open(store).read_shard(1)[0]
    batch = Objective(network, SMALL).prepare_group(group).tensors
    with torch.autocast("cpu", torch.bfloat16):
        mixed = compute_task_losses(network, batch)
    mixed.sum().backward()
    plain = compute_task_losses(network, batch)
    assert not torch.equal(mixed, plain) and torch.allclose(mixed, plain, rtol=0.1, atol=2e-3)


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_killed_run_ends_with_the_same_weights(store, paper_store, tmp_path, recipe):
    source, options = (store if recipe == "default" else paper_store, ("--recipe", recipe, "--checkpoint-seconds", 0))
    assert_cli_succeeds(*build_arguments(source, tmp_path / "uninterrupted", 40, "--recipe", recipe))
    out = tmp_path / "interrupted"
    arguments, checkpoint = build_arguments(source, out, 40, *options), out / "checkpoint.safetensors"
    with start_process(build_cli_command(*arguments)) as process:  # killed in the middle of a write
        wait_until(lambda: checkpoint.exists() and any(out.glob(".*.partial")), poll_interval=0)
        kill_process_tree(process)
    with start_process(build_cli_command(*arguments), stderr=subprocess.PIPE) as process:
        wait_until(lambda: load_checkpoint(out)[0].step > 8)
        process.send_signal(signal.SIGTERM)
        stderr = process.communicate()[1].decode()
    assert f"Stopped and saved at step {load_checkpoint(out)[0].step}." in stderr
    assert_cli_succeeds(*arguments)
    assert torch.equal(load_flat_weights(out), load_flat_weights(tmp_path / "uninterrupted"))
    assert [path.name for path in out.glob(".*")] == [LOCK_NAME]


def test_extending_the_store_does_not_change_a_resumed_run(writable_store, tmp_path, monkeypatch):
    config = replace(SMALL, steps=16)
    loop.train(writable_store, tmp_path / "uninterrupted", config)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "write_metrics", lambda *_: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(RunError, match="Stopped"):
            loop.train(writable_store, tmp_path / "resumed", config)
    write_store(writable_store, TINY_CONFIG, shard_count=9)
    loop.train(writable_store, tmp_path / "resumed", config)
    assert torch.equal(load_flat_weights(tmp_path / "resumed"), load_flat_weights(tmp_path / "uninterrupted"))


def test_a_run_keeps_its_depth_when_the_preset_changes(store, tmp_path, monkeypatch):
    config = replace(SMALL, depth=None)
    with monkeypatch.context() as patch:
        patch.setitem(RECIPE_DEFAULTS["default"], "depth", 1)
        patch.setattr(loop, "write_metrics", lambda *_: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(RunError, match="Stopped"):
            loop.train(store, tmp_path, config)
    assert loop.train(store, tmp_path, config).step == config.steps
    assert load_weights(tmp_path)[0].settings["depth"] == 1


def test_two_ranks_match_one_within_a_snapshot_of_rounding(store, tmp_path):
    assert_cli_succeeds(*build_arguments(store, tmp_path / "one", 10))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    arguments = ["--master-port", find_free_port(), "-m", "survpfn", *build_arguments(store, tmp_path / "two", 10)]
    subprocess.run([*torchrun, *map(str, arguments)], check=True, timeout=200)
    start = loop.initialize_run(Store.open(store), tmp_path / "none", SMALL, None)[2]
    total_update = load_flat_weights(tmp_path / "one") - torch.cat([t.flatten() for t in start.state_dict().values()])
    assert (
        load_flat_weights(tmp_path / "two") - load_flat_weights(tmp_path / "one")
    ).norm() < 0.02 * total_update.norm()


def inject_nan_loss(monkeypatch, is_affected):
    calls = iter(range(10**6))
    monkeypatch.setattr(
        default_loss,
        "compute_task_losses",
        lambda *a: compute_task_losses(*a) + (np.nan if torch.is_grad_enabled() and is_affected(next(calls)) else 0),
    )


def test_a_non_finite_batch_is_counted_and_changes_no_state(store, tmp_path, monkeypatch):
    inject_nan_loss(monkeypatch, lambda call: call == 0)
    state = loop.train(store, tmp_path, replace(SMALL, steps=1))
    _, _, optimiser_states = load_checkpoint(tmp_path)
    assert state.skipped_steps == [0] and state.log[-1]["held_out_loss"] == state.log[0]["held_out_loss"]
    assert all(not part["state"] for part in optimiser_states)


def test_frequent_non_finite_batches_stop_the_run(store, tmp_path, monkeypatch):
    inject_nan_loss(monkeypatch, lambda call: True)
    assert "not finite" in assert_cli_fails(*build_arguments(store, tmp_path, 400))


def test_corrupt_data_is_rejected(writable_store, tmp_path):
    (writable_store / "shards/000003/time/c/0").unlink()
    assert "shards/000003/time/c/0 is missing" in assert_cli_fails(
        *build_arguments(writable_store, tmp_path / "run", 20)
    )


def test_other_settings_and_recipes_are_rejected(store, tmp_path):
    assert_cli_succeeds(*build_arguments(store, tmp_path, 2))
    assert "steps was 2, now 3" in assert_cli_fails(*build_arguments(store, tmp_path, 3))
    assert "--recipe default" in assert_cli_fails(*build_arguments(store, tmp_path / "p", 2, "--recipe", "paper"))
    assert "--recipe paper" in assert_cli_fails(*build_arguments(store, tmp_path / "p", 2, "--loss", "O"))


def test_init_starts_from_the_given_weights_and_records_them(store, tmp_path):
    assert_cli_succeeds("train", "run", store, "--out", tmp_path / "a", "--steps", 8, "--batch", 2, "--width", 16)
    assert_cli_succeeds(
        "train", "run", store, "--out", tmp_path / "b", "--minutes", 0.002, "--batch", 2, "--init", tmp_path / "a"
    )
    first, second = (load_checkpoint(tmp_path / name)[0].log for name in "ab")
    assert second[0]["held_out_loss"] == first[-1]["held_out_loss"]
    assert len(load_weights(tmp_path / "b")[1]) == 2


def test_a_run_never_overwrites_its_initial_weights(store, tmp_path):
    assert_cli_succeeds(*build_arguments(store, tmp_path, 1))
    assert "also an input" in assert_cli_fails(*build_arguments(store, tmp_path, 1, "--init", tmp_path))


@pytest.mark.parametrize("seed", [-1, 2**64])
def test_a_seed_out_of_range_is_rejected_without_output(store, tmp_path, seed):
    assert "--seed" in assert_cli_fails(*build_arguments(store, tmp_path / "run", 2, "--seed", seed))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_run_that_diverged_fails_and_keeps_its_best_weights(store, paper_store, tmp_path, recipe):
    source = store if recipe == "default" else paper_store
    arguments = build_arguments(source, tmp_path / "run", 8, "--recipe", recipe, "--learning-rate", 50)
    assert "diverged" in assert_cli_fails(*arguments) and "diverged" in assert_cli_fails(*arguments)
    losses = pd.read_csv(tmp_path / "run/metrics.csv")["held_out_loss"]
    assert_cli_succeeds(*build_arguments(source, tmp_path / "next", 2, "--recipe", recipe, "--init", tmp_path / "run"))
    assert load_checkpoint(tmp_path / "next")[0].log[0]["held_out_loss"] == pytest.approx(losses.min())


@pytest.mark.parametrize(
    ("losses", "saved_step", "fails"),
    [
        ([4, 3, 2, 2.2], 3, False),  # the end of the schedule, though noise puts it above the best
        ([4, 2, 3.5, 1], 3, False),  # a transient increase
        ([4, 2, 3, 3], 1, True),
        ([4, 2, 5], 1, True),  # stopped before the end
        ([4, 2, np.nan], 1, True),
    ],
)
def test_the_held_out_loss_decides_which_weights_are_kept(store, tmp_path, monkeypatch, losses, saved_step, fails):
    held_out_losses = iter(losses)
    monkeypatch.setattr(ProcessGroup, "reduce_sum", lambda *_: [next(held_out_losses), 0])
    with pytest.raises(RunError, match="diverged") if fails else nullcontext():
        loop.train(store, tmp_path, TrainConfig(steps=3, batch=2, width=16, depth=1))
    assert load_weights(tmp_path)[1][-1]["steps"] == saved_step


def test_loader_processes_give_the_same_stream_and_plain_errors(writable_store):
    def open_stream(workers):
        return stream_batches(Store.open(writable_store), 6, 6, 0, 2, [0, 1], 3, worker_count=workers)

    batches = open_stream(1)
    assert collect_task_ids(batches, 20) == collect_task_ids(open_stream(0), 20)
    (writable_store / "shards/000003/time/c/0").unlink()
    with pytest.raises(FormatError, match=r"^\S+time/c/0 is missing"):
        collect_task_ids(batches, 40)


def test_splitting_groups_to_fit_memory_changes_no_gradient(paper_store):
    network, groups = PaperNetwork(16, 1, 1), Store.open(paper_store).read_shard(1)
    objective, gradients = Objective(network, TrainConfig("paper").apply_defaults()), []
    for objective.memory_budget, count in ((2**30, 2), (1, 8)):
        passes = objective.split_into_passes(map(objective.prepare_group, groups))
        assert len(passes) == count
        gradients.append(torch.autograd.grad(sum(map(objective.compute_loss, passes)), network.feature.weight)[0])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("fixed", "expected"), [(False, [4, 3, 1, 1, 4]), (True, [])])
def test_threads_follow_the_free_cores(monkeypatch, fixed, expected):
    thread_counts, free = [], [3.9, 3.33, 1.33, 0.2, 8]
    usage = map(runtime.CpuUsage, range(6), np.cumsum([0, *free]), strict=False)
    monkeypatch.setattr(runtime.CpuUsage, "read_counters", lambda: next(usage))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    if not fixed:
        monkeypatch.delenv("OMP_NUM_THREADS")
    with runtime.manage_thread_count() as update_thread_count:
        for _ in free:
            update_thread_count()
    assert thread_counts == [*expected, 4]


@pytest.mark.parametrize("steps", [1, 3])
def test_a_short_run_of_the_papers_full_size_preset_lowers_the_held_out_loss(paper_store, tmp_path, steps):
    log = loop.train(paper_store, tmp_path, TrainConfig("paper", steps=steps, batch=4)).log
    assert log[-1]["held_out_loss"] < log[0]["held_out_loss"]


def test_the_gpu_preset_fills_only_the_options_that_are_not_given(store, tmp_path):
    assert_cli_succeeds(*build_arguments(store, tmp_path, 1, "--preset", "gpu"))
    config = load_checkpoint(tmp_path)[0].config
    assert (config["steps"], config["batch"]) == (1, 4)
    assert TrainConfig().apply_defaults("gpu").batch == GPU_OVERRIDES["default"]["batch"]
