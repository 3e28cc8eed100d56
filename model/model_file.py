"""The model file: a fitted model with summaries of its cohort, but no rows."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from survpfn.common.errors import FormatError, InputError
from survpfn.common.formats import Format, Record
from survpfn.data.designs.study_design import StudyDesign
from survpfn.data.schema import Schema
from survpfn.model.archive import add_prefix, read_archive, select_prefix, to_arrays, to_tensors, write_archive
from survpfn.model.debiasing import RatioCorrection
from survpfn.model.designs.interval.baseline import BaselineUncertainty
from survpfn.model.fitted import FittedHazardModel
from survpfn.model.missing.imputer import Imputer
from survpfn.model.recalibration import restore_recalibration
from survpfn.model.support import TimeSupport
from survpfn.model.weights import RecipeNetwork, describe_network, get_recipe, restore_network

MODEL_FORMAT = Format("survpfn-model", 4)
# For each design: the value of the stored key "design", and the estimator class that loads it.
STORED_DESIGNS = {
    StudyDesign.STANDARD: ("survival", "SurvPFN"),
    StudyDesign.INTERVAL: ("survival", "SurvPFN"),
    StudyDesign.VISITS: ("landmark", "SurvPFN"),
    StudyDesign.RECURRENT: ("recurrent", "RecurrentSurvPFN"),
    StudyDesign.MULTI_STATE: ("multi-state", "MultiStateSurvPFN"),
}


@dataclass(frozen=True)
class ModelFile:
    """A design's hazard models, which share one network, and the settings and arrays that combine them."""

    study_design: StudyDesign
    parts: dict[str, FittedHazardModel]
    settings: Record
    notes: Record  # the options with which a command read the cohort
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the file. It includes the network weights, so that later releases give the same predictions."""
        network = next(iter(self.parts.values())).network
        tensors = add_prefix("network", network.state_dict()) | add_prefix("design", to_tensors(self.arrays))
        part_records = []
        for index, (name, fitted) in enumerate(self.parts.items()):
            part_tensors, part_record = _serialize_part(fitted)
            tensors |= add_prefix(f"part{index}", part_tensors)
            part_records.append({"name": name, **part_record})
        stored_name, _ = STORED_DESIGNS[self.study_design]
        record = {"design": stored_name, "parts": part_records, "settings": self.settings, "notes": self.notes}
        write_archive(Path(path), MODEL_FORMAT, tensors, describe_network(network) | record)

    @classmethod
    def load(cls, path: str | PathLike[str], expected_design: StudyDesign) -> Self:
        """Read the file. Raise `InputError` if it needs another estimator class than `expected_design` does."""
        tensors, record = read_archive(Path(path), MODEL_FORMAT)
        study_design = _parse_study_design(path, tensors, record)
        stored_name, estimator_name = STORED_DESIGNS[study_design]
        _, expected_estimator_name = STORED_DESIGNS[expected_design]
        if estimator_name != expected_estimator_name:
            raise InputError(f"{path} holds a {stored_name} model. Open it with {estimator_name}.load.")
        network = restore_network(record, select_prefix("network", tensors)).eval().requires_grad_(False)
        parts = {
            part_record["name"]: _deserialize_part(network, select_prefix(f"part{index}", tensors), part_record)
            for index, part_record in enumerate(record["parts"])
        }
        return cls(
            study_design, parts, record["settings"], record["notes"], to_arrays(select_prefix("design", tensors))
        )


def read_study_design(path: str | PathLike[str]) -> StudyDesign:
    """Return the `study_design` of the estimator that the model file at `path` holds."""
    return _parse_study_design(path, *read_archive(Path(path), MODEL_FORMAT))


def _parse_study_design(path: str | PathLike[str], tensors: Mapping[str, Tensor], record: Record) -> StudyDesign:
    if "part0/coarsening/edges" in tensors:  # its stored name is that of the standard design
        return StudyDesign.INTERVAL
    for design, (stored_name, _) in STORED_DESIGNS.items():
        if stored_name == record["design"]:
            return design
    raise FormatError(f"{path} has the design {record['design']!r}, which this release cannot load. Upgrade SurvPFN.")


def _serialize_part(fitted: FittedHazardModel) -> tuple[dict[str, Tensor], Record]:
    schema_record, arrays = fitted.schema.to_record()
    tensors = add_prefix("schema", to_tensors(arrays))
    tensors["spans"] = torch.as_tensor(fitted.support.spans)
    for cause, posterior in zip(fitted.causes, fitted.posteriors, strict=True):
        tensors |= add_prefix(f"cause{cause}", posterior.to_tensors())
    for cause, correction in fitted.ratio_corrections.items():
        tensors |= add_prefix(f"cause{cause}/debiasing", to_tensors(asdict(correction)))
    tensors |= to_tensors({f"cause{cause}/term_counts": counts for cause, counts in fitted.term_counts.items()})
    if baseline := fitted.baseline_uncertainty:
        arrays = {"edges": baseline.edges, "hazards": baseline.hazards, "covariance": baseline.covariance}
        tensors |= add_prefix("coarsening", to_tensors(arrays))
    if fitted.imputer:
        tensors |= add_prefix("imputer", to_tensors(fitted.imputer.to_arrays()))
    return tensors, {
        "schema": schema_record,
        "start": fitted.support.start,
        "causes": fitted.causes,
        "outlasting": fitted.final_survival,
        "joins_ties": fitted.combines_tied_causes,
    }


def _deserialize_part(network: RecipeNetwork, tensors: Mapping[str, Tensor], record: Record) -> FittedHazardModel:
    baseline = to_arrays(select_prefix("coarsening", tensors))
    imputer_arrays = to_arrays(select_prefix("imputer", tensors))
    tensors_by_cause = {cause: select_prefix(f"cause{cause}", tensors) for cause in record["causes"]}
    return FittedHazardModel(
        network,
        Schema.from_record(record["schema"], to_arrays(select_prefix("schema", tensors))),
        TimeSupport(tensors["spans"].numpy(), record["start"]),
        record["causes"],
        [
            restore_recalibration(network, get_recipe(network).restore_posterior(stored), stored)
            for stored in tensors_by_cause.values()
        ],
        BaselineUncertainty(baseline["edges"], baseline["hazards"], baseline["covariance"]) if baseline else None,
        Imputer.from_arrays(imputer_arrays) if imputer_arrays else None,
        record["outlasting"],
        record["joins_ties"],
        {
            cause: RatioCorrection(**arrays)
            for cause, stored in tensors_by_cause.items()
            if (arrays := to_arrays(select_prefix("debiasing", stored)))
        },
        {cause: stored["term_counts"].numpy() for cause, stored in tensors_by_cause.items() if "term_counts" in stored},
    )
