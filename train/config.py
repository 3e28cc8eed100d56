"""The settings that determine a run's weights. Field names are stored in checkpoints and weights files."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from survpfn.common.errors import InputError

RecipeName = Literal["default", "paper"]
LossName = Literal["N", "NR", "O", "OR"]
OptimiserName = Literal["muon", "schedule-free"]
PresetName = Literal["cpu", "gpu"]

RECIPE_DEFAULTS: dict[str, dict[str, Any]] = {
    "default": {"steps": 4400, "batch": 64, "learning_rate": 0.005, "width": 64, "depth": 3},
    # Paper, B.1: 200 epochs of 240 steps, on 8 micro-batches of 16 tasks.
    "paper": {"steps": 48_000, "batch": 128, "learning_rate": 1e-4, "width": 192, "depth": 6, "loss": "NR"},
}
# What `--preset gpu` overrides. A pass of the default network launches thousands of small kernels, so a GPU needs
# that many tasks in a step. The paper's tasks are large enough as they are.
GPU_OVERRIDES: dict[str, dict[str, Any]] = {"default": {"batch": 4096}, "paper": {}}
DEFAULT_OPTIMISERS: dict[str, OptimiserName] = {"default": "muon", "paper": "schedule-free"}
MIN_GPU_GROUP_SIZE = {"default": 512, "paper": 8}
PAPER_MUON_LEARNING_RATE = 0.002  # tuned at width 64 and depth 3


@dataclass(frozen=True)
class TrainConfig:
    """Fields left at None take their recipe's default."""

    recipe: RecipeName = "default"
    steps: int | None = None
    minutes: float | None = None
    batch: int | None = None  # tasks per step, over all ranks
    learning_rate: float | None = None
    width: int | None = None
    depth: int | None = None
    loss: LossName | None = None
    indicator: bool = True
    ipcw: bool = True
    seed: int = 0
    lanes: int = 2  # the number of independent shard streams, which are divided among the ranks
    optimiser: OptimiserName | None = None

    def __post_init__(self) -> None:
        if self.recipe not in RECIPE_DEFAULTS:
            raise InputError(f"--recipe must be default or paper, got {self.recipe!r}.")
        if self.steps is not None and self.minutes is not None:
            raise InputError(f"Give --steps or --minutes, not both; got {self.steps} and {self.minutes}.")
        for name in ("steps", "minutes", "batch", "learning_rate", "width", "depth", "lanes"):
            if (value := getattr(self, name)) is not None and not 0 < value < float("inf"):
                raise InputError(f"--{name.replace('_', '-')} must be a finite number above 0, got {value}.")
        if self.recipe == "default" and (self.loss or not self.indicator or not self.ipcw):
            raise InputError("--loss, --no-indicator and --no-ipcw require --recipe paper, got --recipe default.")
        if self.optimiser not in (None, "muon", DEFAULT_OPTIMISERS[self.recipe]):
            raise InputError(f"--recipe {self.recipe} cannot train with --optimiser {self.optimiser}. Choose muon.")
        if not 0 <= self.seed < 2**63:
            raise InputError(f"--seed must be in [0, {2**63 - 1}], got {self.seed}.")
        if self.loss not in (None, "N", "NR", "O", "OR"):
            raise InputError(f"--loss must be N, NR, O or OR, got {self.loss!r}.")
        if not self.ipcw and self.loss in ("O", "OR"):
            raise InputError(f"--no-ipcw requires --loss N or NR, got --loss {self.loss}.")
        if self.width and self.width % 16:
            raise InputError(f"--width must be a multiple of 16, got {self.width}.")
        if self.batch and self.batch % self.lanes:
            raise InputError(f"--batch must be a multiple of --lanes ({self.lanes}), got {self.batch}.")

    def apply_defaults(self, preset: PresetName = "cpu") -> Self:
        """Return a copy in which every unset field has its default under `preset`."""
        defaults: dict[str, Any] = RECIPE_DEFAULTS[self.recipe] | {"optimiser": DEFAULT_OPTIMISERS[self.recipe]}
        if preset == "gpu":
            defaults |= GPU_OVERRIDES[self.recipe]
        if (self.recipe, self.optimiser) == ("paper", "muon"):
            defaults["learning_rate"] = PAPER_MUON_LEARNING_RATE
        if self.minutes is not None:
            del defaults["steps"]
        unset: dict[str, Any] = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **unset)
