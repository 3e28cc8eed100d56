"""Weights files of either recipe, and device selection."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from survpfn.common.errors import InputError
from survpfn.common.formats import Format, Record
from survpfn.model.additive_cox.network import AdditiveCoxNetwork as DefaultNetwork
from survpfn.model.additive_cox.recipe import AdditiveCoxRecipe
from survpfn.model.archive import read_archive, write_archive
from survpfn.model.paper.network import PaperNetwork as PaperNetwork
from survpfn.model.paper.recipe import PaperRecipe
from survpfn.model.process_state import isolate_numeric_state
from survpfn.model.recipe import Recipe

RecipeNetwork = DefaultNetwork | PaperNetwork
RECIPES: dict[str, Recipe] = {"default": AdditiveCoxRecipe(), "paper": PaperRecipe()}
WEIGHTS_FORMAT = Format("survpfn-weights", 3)
WEIGHTS_NAME = "weights.safetensors"
DEFAULT_WEIGHTS_PATH = Path(__file__).with_name(WEIGHTS_NAME)
NAMED_WEIGHTS = {"default": DEFAULT_WEIGHTS_PATH, "paper": DEFAULT_WEIGHTS_PATH.parent / "paper" / WEIGHTS_NAME}
RANDOM_INITIALIZERS = (torch.randn, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_)


class _PrivateGeneratorMode(TorchFunctionMode):
    """Initializes this thread's new parameters without torch's global generator.

    Saving and restoring the global state would instead undo what other threads draw in between.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        overrides = {"generator": torch.Generator()} if function in RANDOM_INITIALIZERS else {}
        return function(*args, **(kwargs or {}) | overrides)


def get_recipe(network: RecipeNetwork) -> Recipe:
    return next(recipe for recipe in RECIPES.values() if isinstance(network, recipe.network_type))


def describe_network(network: RecipeNetwork) -> Record:
    """Return the recipe name and constructor arguments from which `restore_network` builds `network`."""
    return {"recipe": get_recipe(network).name, "network": network.settings}


def restore_network(record: Record, tensors: Mapping[str, Tensor]) -> RecipeNetwork:
    """Return the network of `record`, with the state dict `tensors`. The global generator is not used."""
    with _PrivateGeneratorMode():
        network = RECIPES[record["recipe"]].network_type(**record["network"])
    network.load_state_dict(tensors)
    return network


def save_weights(path: Path, network: RecipeNetwork, training: list[Record]) -> None:
    """Write a weights file. `training` has one record per training run, the earliest first."""
    write_archive(path, WEIGHTS_FORMAT, network.state_dict(), describe_network(network) | {"training": training})


def resolve_weights_path(weights: str | PathLike[str] | None) -> Path:
    """Return the weights file. A name in `NAMED_WEIGHTS` shadows a directory, which "./paper" or a Path selects."""
    if isinstance(weights, str) and weights in NAMED_WEIGHTS:
        return NAMED_WEIGHTS[weights]
    path = DEFAULT_WEIGHTS_PATH if weights is None else Path(weights)
    return path / WEIGHTS_NAME if path.is_dir() else path


def load_weights(weights: str | PathLike[str] | None) -> tuple[RecipeNetwork, list[Record]]:
    """Return the network and its training records, from a weights file, a run directory, "paper", or None."""
    tensors, record = read_archive(resolve_weights_path(weights), WEIGHTS_FORMAT)
    return restore_network(record, tensors), record["training"]


@isolate_numeric_state
def get_shared_network(weights: str | PathLike[str] | None, device: torch.device) -> RecipeNetwork:
    """Return a network for inference only. All estimators use one cached copy until the file changes."""
    path = resolve_weights_path(weights).absolute()
    status = path.stat() if path.exists() else None
    return _load_cached_network(path, status and (status.st_ino, status.st_mtime_ns, status.st_size), device)


@lru_cache(maxsize=4)
def _load_cached_network(path: Path, _file_version: object, device: torch.device) -> RecipeNetwork:
    return load_weights(path)[0].to(device).eval().requires_grad_(False)


def choose_device(name: str | torch.device) -> torch.device:
    """Return the torch device `name`. "auto" selects the GPU if there is one."""
    name = str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"(cpu|cuda)(:\d+)?", name):
        raise InputError(f"Unknown device {name!r}. Choose auto, cpu or cuda.")
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f"Device {name!r} was requested, but torch finds no GPU. Choose auto or cpu.")
    return torch.device(name)
