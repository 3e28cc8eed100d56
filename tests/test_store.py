"""Reading, verifying, inspecting and salvaging a store."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import TINY_CONFIG, TINY_OPTIONS, assert_cli_fails, assert_cli_succeeds, read_directory_files, write_store

from survpfn.common.errors import FormatError
from survpfn.data.store.store import Store
from survpfn.data.tasks import ARRAY_FIELDS, PRIOR_REVISIONS
from survpfn.prior_gen.bin_edges import transform_event_times
from survpfn.prior_gen.config import PriorConfig
from survpfn.prior_gen.integrity import verify_store
from survpfn.prior_gen.shards import sample_shard

CORRUPTIONS = {
    "delete": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncate": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "flip": lambda path: path.write_bytes(
        bytes(byte ^ (index == path.stat().st_size // 2) for index, byte in enumerate(path.read_bytes()))
    ),
}


def test_shards_read_back_as_sampled(store):
    for stored, sampled in zip(Store.open(store).read_shard(3), sample_shard(TINY_CONFIG, 3), strict=True):
        assert stored.context_size == sampled.context_size
        for name in ARRAY_FIELDS:
            np.testing.assert_array_equal(getattr(stored, name), getattr(sampled, name), strict=True)


def test_plain_zarr_opens_a_store(store):
    root = zarr.open_group(store, mode="r")
    shard, first_group = root["shards/000001"], sample_shard(TINY_CONFIG, 1)[0]
    shape = shard.attrs["groups"][0]["x"]
    np.testing.assert_array_equal(shard["x"][: np.prod(shape)].reshape(shape), first_group.x)
    assert root.attrs["config"]["seed"] == 0
    assert root["borders"].shape == (33,)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_of_any_file_is_reported_by_name_and_never_read(tmp_path, corruption):
    store = write_store(tmp_path, TINY_CONFIG, shard_count=1)
    for name, content in read_directory_files(store).items():
        CORRUPTIONS[corruption](store / name)
        with pytest.raises(FormatError, match=name):
            verify_store(store)
        with pytest.raises(FormatError, match="Rerun"):
            [Store.open(store).read_shard(index) for index in (0, 1)]
        (store / name).write_bytes(content)
    assert verify_store(store).task_count == 8


def test_verify_names_every_corrupt_file(writable_store):
    names = ["shards/000002/x/c/0", "shards/000005/time/zarr.json", "borders/c/0"]
    for name in names:
        (writable_store / name).unlink()
    message = assert_cli_fails("prior_gen", "verify", writable_store)
    assert all(name in message for name in names)


def test_a_shard_under_another_index_is_rejected(writable_store):
    shutil.copytree(writable_store / "shards/000001", writable_store / "shards/000002", dirs_exist_ok=True)
    assert "another shard" in assert_cli_fails("prior_gen", "verify", writable_store)


@pytest.mark.parametrize(("prior", "bin_count"), [("default", 32), ("paper", 1000)])
def test_snapshot_of_bin_mass_balance_on_unseen_tasks(tmp_path, prior, bin_count):
    config = PriorConfig(prior, shard_tasks=96, max_rows=200, columns=3)
    bin_edges = Store.open(write_store(tmp_path, config, 1)).bin_edges
    event_times = np.concatenate(
        [transform_event_times(group) for index in (8, 9) for group in sample_shard(config, index)]
    )
    assert len(bin_edges) == bin_count + 1
    assert (np.diff(bin_edges) > 0).all()
    empirical_cdf = (event_times[:, None] < bin_edges[1:-1]).mean(0)
    assert np.abs(empirical_cdf - np.arange(1, bin_count) / bin_count).max() < 0.05


def test_inspect_summarizes_and_plots_a_store(store, tmp_path):
    text = assert_cli_succeeds("prior_gen", "inspect", store, "--plot", tmp_path / "store.png").stdout
    for fragment in ("48 training tasks", "seed 0", "censored", "signal", "non proportionality", "missing", "Bucket"):
        assert fragment in text
    assert (tmp_path / "store.png").read_bytes().startswith(b"\x89PNG")


def test_inspect_exports_one_task(store, tmp_path):
    assert_cli_succeeds(
        "prior_gen", "inspect", store, "--task", 8, "--export", tmp_path / "t.csv", "--plot", tmp_path / "t.svg"
    )
    table, task = pd.read_csv(tmp_path / "t.csv"), sample_shard(TINY_CONFIG, 2)[0]
    np.testing.assert_allclose(table["time"], task.time[0], rtol=1e-6)
    np.testing.assert_allclose(
        table["true_survival_1"], np.exp(-task.compute_true_cumulative_hazard()[0, -1]), atol=1e-6
    )
    assert "0 to 47" in assert_cli_fails("prior_gen", "inspect", store, "--task", 48)


def test_a_manifest_is_plain_json(store):
    assert json.loads((store / "manifest.json").read_text())["shards"] == 6


@pytest.mark.parametrize(
    ("deleted_name", "expected_indices"),
    [
        ("shards/000002/x/c/0", [0, 1, 3]),
        ("shards/000000/manifest.json", [1, 2, 3]),
        ("manifest.json", [0, 1, 2, 3]),
        ("borders/c/0", [0, 1, 2, 3]),
    ],
)
def test_a_corrupt_store_of_an_earlier_revision_can_be_salvaged_as_the_hint_says(
    tmp_path, monkeypatch, deleted_name, expected_indices
):
    old_store, new_store = write_store(tmp_path / "old", TINY_CONFIG, 3), tmp_path / "new"
    bin_edges = Store.open(old_store).bin_edges
    monkeypatch.setitem(PRIOR_REVISIONS, "default", PRIOR_REVISIONS["default"] + 1)
    (old_store / deleted_name).unlink()
    original_files, training_options = (
        read_directory_files(old_store),
        ["--steps", 12, "--batch", 2, "--width", 16, "--depth", 1],
    )
    for arguments in (
        ["prior_gen", "verify", old_store],
        ["prior_gen", "generate", old_store, "--tasks", 24, *TINY_OPTIONS],
        ["train", "run", old_store, "--out", tmp_path / "failed", *training_options],
    ):
        message = assert_cli_fails(*arguments)
        assert "prior_gen salvage" in message
        assert "Rerun" not in message
    assert_cli_succeeds("prior_gen", "salvage", old_store, new_store)
    salvaged_store = verify_store(new_store)
    assert salvaged_store.shard_count == len(expected_indices) - 1
    assert read_directory_files(old_store) == original_files
    for index, source_index in enumerate(expected_indices):
        np.testing.assert_array_equal(
            salvaged_store.read_shard(index)[0].time, sample_shard(TINY_CONFIG, source_index)[0].time
        )
    np.testing.assert_array_equal(salvaged_store.bin_edges, bin_edges)
    assert_cli_succeeds("train", "run", new_store, "--out", tmp_path / "run", *training_options[2:], "--steps", 1)


def test_salvage_overwrites_nothing_and_its_store_is_never_extended(writable_store, tmp_path):
    original_files = read_directory_files(writable_store)
    assert "input" in assert_cli_fails("prior_gen", "salvage", writable_store, writable_store / "inner")
    assert "not empty" in assert_cli_fails("prior_gen", "salvage", writable_store, tmp_path)
    assert "no store" in assert_cli_fails("prior_gen", "salvage", tmp_path / "absent", tmp_path / "new")
    assert_cli_succeeds("prior_gen", "salvage", writable_store, tmp_path / "new")
    assert "cannot be extended" in assert_cli_fails(
        "prior_gen", "generate", tmp_path / "new", "--tasks", 99, *TINY_OPTIONS
    )
    assert read_directory_files(writable_store) == original_files


@pytest.mark.parametrize("url_template", ["{}", "file://{}"])
def test_no_command_writes_into_its_store(writable_store, url_template):
    original_files, url = read_directory_files(writable_store), url_template.format(writable_store)
    assert "input" in assert_cli_fails(
        "prior_gen", "inspect", url, "--task", 0, "--export", writable_store / "manifest.json"
    )
    assert "input" in assert_cli_fails("prior_gen", "inspect", url, "--plot", writable_store / "shards/store.png")
    assert "input" in assert_cli_fails("train", "run", url, "--out", writable_store / "shards", "--steps", 1)
    assert read_directory_files(writable_store) == original_files
