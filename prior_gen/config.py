"""The settings that determine a store's bytes. Field names are stored in its manifests."""

from dataclasses import asdict, dataclass

from survpfn.common.errors import InputError
from survpfn.common.formats import Record
from survpfn.data.tasks import PRIOR_REVISIONS, Prior

MAX_ROWS = {"default": 8192, "paper": 1000}
MIN_ROWS = {"default": 16, "paper": 100}
# What `--preset gpu` changes. One pass takes one group: larger groups run faster, but put fewer shapes in a step.
GPU_PRESET: dict[str, dict[str, int]] = {"default": {"shard_tasks": 4096, "group_tasks": 2048}, "paper": {}}


@dataclass(frozen=True)
class PriorConfig:
    prior: Prior = "default"
    seed: int = 0
    shard_tasks: int = 512
    group_tasks: int = 16  # at most this many tasks share a shape
    max_rows: int | None = None  # below the prior's own limit, for training on a CPU
    columns: int | None = None  # fixes the width, which is otherwise drawn

    def __post_init__(self) -> None:
        if self.prior not in PRIOR_REVISIONS:
            raise InputError(f"--prior must be default or paper, got {self.prior!r}.")
        limits = {
            "seed": (0, 2**63),
            "shard_tasks": (1, 2**16),
            "group_tasks": (1, 2**12),
            "max_rows": (MIN_ROWS[self.prior], MAX_ROWS[self.prior]),
            "columns": (1, 2048),
        }
        for name, (low, high) in limits.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InputError(f"--{name.replace('_', '-')} is {value}; it must be from {low} to {high}.")

    @property
    def row_limits(self) -> tuple[int, int]:
        return MIN_ROWS[self.prior], self.max_rows or MAX_ROWS[self.prior]

    def to_record(self) -> Record:
        return asdict(self) | {"revision": PRIOR_REVISIONS[self.prior]}
