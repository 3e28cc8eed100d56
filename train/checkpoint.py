"""A run's complete state in one file, replaced atomically."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from survpfn.common.formats import Format, Record
from survpfn.model.archive import add_prefix, read_archive, select_prefix, write_archive
from survpfn.model.weights import RecipeNetwork, describe_network, restore_network
from survpfn.train.optimiser import Optimiser

CHECKPOINT_FORMAT = Format("survpfn-checkpoint", 3)
CHECKPOINT_NAME = "checkpoint.safetensors"


@dataclass
class RunState:
    """Field names are keys of the checkpoint's record."""

    config: Record
    store: Record  # the store's configuration
    shards: int  # pinned at the start
    earlier_training: list[Record]  # of the --init weights
    init_checksum: int | None
    step: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    skipped_steps: list[int] = field(default_factory=list)
    log: list[Record] = field(default_factory=list)
    best_step: int = 0
    best_loss: float | None = None  # the lowest held-out loss, at that step


def save_checkpoint(run_directory: Path, state: RunState, network: RecipeNetwork, optimiser: Optimiser) -> None:
    tensors, groups = add_prefix("network", network.state_dict()), []
    for part_index, part in enumerate(optimiser.parts):
        part_state = part.state_dict()
        groups.append(part_state["param_groups"])
        for index, values in part_state["state"].items():
            tensors |= add_prefix(f"optimiser/{part_index}/{index}", values)
    record = describe_network(network) | {"state": asdict(state), "optimiser": groups}
    write_archive(run_directory / CHECKPOINT_NAME, CHECKPOINT_FORMAT, tensors, record)


def load_checkpoint(run_directory: Path) -> tuple[RunState, RecipeNetwork, list[Record]]:
    """Return the run's state, its network, and a state dict for each part of its optimiser."""
    tensors, record = read_archive(run_directory / CHECKPOINT_NAME, CHECKPOINT_FORMAT)
    optimiser_states = []
    for part_index, groups in enumerate(record["optimiser"]):
        state: dict[int, Any] = {}
        for name, tensor in select_prefix(f"optimiser/{part_index}", tensors).items():
            index, key = name.split("/")
            state.setdefault(int(index), {})[key] = tensor
        optimiser_states.append({"state": state, "param_groups": groups})
    return RunState(**record["state"]), restore_network(record, select_prefix("network", tensors)), optimiser_states
