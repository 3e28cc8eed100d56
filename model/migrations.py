"""Migrations of the weights, checkpoints and models of earlier releases, applied on loading.

Each version's steps convert a file's tensors and record to the next version. No other module handles old versions.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from survpfn.common.formats import Format, Record

type ArchiveContents = tuple[dict[str, Tensor], Record]

# A smoother is the identity if these parameters are all 0.
SMOOTHER_SHAPES = {"0.weight": (32, 22), "0.bias": (32,), "2.weight": (4, 32), "2.bias": (4,)}


def _add_network_settings(tensors: dict[str, Tensor], record: Record) -> ArchiveContents:
    """Version 1 had one default architecture, and did not store these settings."""
    implied = {"phases": 3, "polynomial": False, "smoothed": False} if record["recipe"] == "default" else {}
    return tensors, record | {"network": implied | record["network"]}


def _replace_network_flags(tensors: dict[str, Tensor], record: Record, prefix: str = "network/") -> ArchiveContents:
    """Up to version 2, a default network could lack its smoother, and a flag selected its time basis."""
    if record["recipe"] != "default":
        return tensors, record
    settings = dict(record["network"])
    settings["time_functions"] = settings.pop("phases")
    settings["time_basis"] = "legendre" if settings.pop("polynomial") else "cosine"
    if not settings.pop("smoothed"):
        tensors = tensors | {
            f"{prefix}smoother.trust.{name}": torch.zeros(shape) for name, shape in SMOOTHER_SHAPES.items()
        }
        if "optimiser" in record:  # AdamW's parameters, of which these are the last
            parameter_indices = record["optimiser"][0][0]["params"]
            parameter_indices += range(len(parameter_indices), len(parameter_indices) + len(SMOOTHER_SHAPES))
    return tensors, record | {"network": settings}


def _add_joint_columns(tensors: dict[str, Tensor], record: Record) -> ArchiveContents:
    """Up to version 2, a covariance covered all columns or none."""
    covariances = {name: tensor for name, tensor in tensors.items() if name.endswith("/uncertainty/covariance")}
    joint_columns = {
        name.replace("covariance", "joint_columns"): torch.arange(matrix.shape[1])
        for name, matrix in covariances.items()
    }
    return tensors | joint_columns, record


def _add_optimiser_name(tensors: dict[str, Tensor], record: Record) -> ArchiveContents:
    """Up to version 2, a checkpoint's recipe implied its optimiser. It had no best loss: resuming computes one."""
    state, optimiser = record["state"], "muon" if record["recipe"] == "default" else "schedule-free"
    return tensors, record | {"state": state | {"config": {"optimiser": optimiser} | state["config"]}}


def _convert_to_single_part(tensors: dict[str, Tensor], record: Record) -> ArchiveContents:
    """Up to version 2, a model file held one fit of the standard design, and not the column count of X."""
    schema = {name: record.pop(name) for name in ("numbers", "kinds", "factors")}
    part = {"name": "hazards", "schema": schema, "start": record.pop("start"), "causes": record.pop("causes")}
    part["outlasting"] = 0  # its risk score did not weight the end of follow-up
    part["joins_ties"] = False
    left_truncated = bool(part["start"] > 0 or len(tensors["spans"]) > 1)
    settings = {"width": None, "names": None, "delayed": left_truncated, "weighted": False}
    scale, value_range = tensors["schema/scale"], tensors["schema/high"] - tensors["schema/low"]
    tensors["schema/whole"] = torch.zeros_like(scale, dtype=torch.bool)
    tensors["schema/spread"] = torch.where(
        value_range == 1, value_range, scale
    )  # not stored; a range of 1 is usually binary
    tensors = {name if name.startswith("network/") else f"part0/{name}": tensor for name, tensor in tensors.items()}
    if record["recipe"] == "default":
        tensors |= {f"part0/cause{cause}/unfound_variance": torch.zeros(()) for cause in part["causes"]}
    return tensors, record | {"design": "survival", "parts": [part], "settings": settings}


def _add_selection_margins(tensors: dict[str, Tensor], record: Record) -> ArchiveContents:
    """Up to version 3, a model had no selection margins. Nor had it debiasing or term counts, which are optional."""
    margins = {
        name.removesuffix("admitted") + "margins": torch.full(is_selected.shape, torch.nan, dtype=torch.float64)
        for name, is_selected in tensors.items()
        if name.endswith("/terms/admitted")
    }
    return tensors | margins, record


# For each format, the steps from version 1 to 2, from 2 to 3, and so on.
MIGRATIONS: dict[str, list[list[Callable[[dict[str, Tensor], Record], ArchiveContents]]]] = {
    "survpfn-weights": [[_add_network_settings], [partial(_replace_network_flags, prefix="")]],
    "survpfn-checkpoint": [[_add_network_settings], [_replace_network_flags, _add_optimiser_name]],
    "survpfn-model": [
        [_add_network_settings],
        [_replace_network_flags, _add_joint_columns, _convert_to_single_part],
        [_add_selection_margins],
    ],
}


def migrate_archive(file_format: Format, version: int, tensors: dict[str, Tensor], record: Record) -> ArchiveContents:
    """Return the contents of a file of `version`, converted to the current version of `file_format`."""
    for source_version in range(version, file_format.version):
        for step in MIGRATIONS[file_format.name][source_version - 1]:
            tensors, record = step(tensors, record)
    return tensors, record
