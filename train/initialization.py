"""A run's initial state: from its checkpoint, from earlier weights, or from random ones."""

from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from survpfn.common.errors import InputError, RunError
from survpfn.common.formats import Record, describe_differences
from survpfn.data.store.store import Store
from survpfn.model.archive import compute_checksum
from survpfn.model.weights import (
    RECIPES,
    WEIGHTS_NAME,
    RecipeNetwork,
    describe_network,
    get_recipe,
    load_weights,
    restore_network,
)
from survpfn.train.checkpoint import CHECKPOINT_NAME, RunState, load_checkpoint
from survpfn.train.config import PresetName, TrainConfig

PAPER_HEAD_WIDTH = 32


class InitialState(NamedTuple):
    config: TrainConfig  # with every default filled in
    run_state: RunState
    network: RecipeNetwork
    optimiser_states: list[Record]  # empty unless the run resumes


def initialize_run(
    store: Store, run_directory: Path, config: TrainConfig, init: str | PathLike[str] | None, preset: PresetName = "cpu"
) -> InitialState:
    if (prior := store.config["prior"]) != config.recipe:
        raise InputError(f"This store holds the {prior} prior. Train it with --recipe {prior}, not {config.recipe}.")
    earlier_training: list[Record] = []
    checkpoint = load_checkpoint(run_directory) if (run_directory / CHECKPOINT_NAME).exists() else None
    if init is None:
        if checkpoint and config.depth is None:  # the default may have changed since the run began
            config = replace(config, depth=checkpoint[1].settings["depth"])
        config = config.apply_defaults(preset)
        network, init_checksum = _create_random_network(config, store), None
    else:
        network, earlier_training = load_weights(init)
        if not config.indicator and network.settings.get("indicator"):  # the same tensors, with the indicator hidden
            record = describe_network(network)
            network = restore_network(
                record | {"network": record["network"] | {"indicator": False}}, network.state_dict()
            )
        config, init_checksum = (
            _copy_network_shape(config, network).apply_defaults(preset),
            compute_checksum(network.state_dict()),
        )
    requested_state = RunState(asdict(config), store.config, store.shard_count, earlier_training, init_checksum)
    if checkpoint:
        _validate_same_run(checkpoint[0], requested_state, run_directory)
        return InitialState(config, *checkpoint)
    if (run_directory / WEIGHTS_NAME).exists():
        raise RunError(f"{run_directory} holds weights but no checkpoint to resume from. Choose another --out.")
    return InitialState(config, requested_state, network, [])


def _create_random_network(config: TrainConfig, store: Store) -> RecipeNetwork:
    settings: dict[str, Any] = {"width": config.width, "depth": config.depth, "buckets": len(store.bin_edges) - 1}
    if config.recipe == "paper":
        width = settings["width"]
        heads = width // PAPER_HEAD_WIDTH if width % PAPER_HEAD_WIDTH == 0 and width > 64 else width // 16
        settings |= {"heads": heads, "indicator": config.indicator}
    with torch.random.fork_rng([]):
        torch.manual_seed(config.seed)
        network = RECIPES[config.recipe].network_type(**settings)
    network.borders.copy_(torch.from_numpy(store.bin_edges))
    return network


def _copy_network_shape(config: TrainConfig, network: RecipeNetwork) -> TrainConfig:
    """Initial weights fix the shape. They keep their bin borders too, since their outputs refer to those bins."""
    settings: Record = {"recipe": get_recipe(network).name, **network.settings}
    for name in ("recipe", "width", "depth", "indicator"):
        if name in settings and getattr(config, name) not in (None, settings[name]):
            raise InputError(f"The --init weights have {name} {settings[name]}, not {getattr(config, name)}.")
    return replace(config, width=settings["width"], depth=settings["depth"])


def _validate_same_run(saved: RunState, requested: RunState, run_directory: Path) -> None:
    changes = [describe_differences(saved.config, requested.config), describe_differences(saved.store, requested.store)]
    if saved.init_checksum != requested.init_checksum:
        changes.append("the --init weights differ")
    if requested.shards < saved.shards:
        changes.append(f"the store had {saved.shards} shards, now {requested.shards}")
    if any(changes):
        raise RunError(
            f"{run_directory} holds a run with other settings or another store: {'; '.join(filter(None, changes))}. "
            "Repeat its command to resume it, or choose another --out (with --init to build on it)."
        )
