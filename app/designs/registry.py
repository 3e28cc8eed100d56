"""The adapter of each study design, and the loading of a model file of any design."""

from pathlib import Path
from typing import Any

from survpfn.app.designs.adapter import DesignAdapter
from survpfn.app.designs.interval.adapter import IntervalAdapter
from survpfn.app.designs.multi_state.adapter import MultiStateAdapter
from survpfn.app.designs.recurrent.adapter import RecurrentAdapter
from survpfn.app.designs.standard.adapter import StandardAdapter
from survpfn.app.designs.visits import VisitsAdapter
from survpfn.app.models import DesignEstimator
from survpfn.data.designs.study_design import StudyDesign
from survpfn.model.estimator import SurvPFN
from survpfn.model.model_file import read_study_design

ADAPTERS: dict[StudyDesign, DesignAdapter[Any]] = {
    StudyDesign.STANDARD: StandardAdapter(),
    StudyDesign.VISITS: VisitsAdapter(),
    StudyDesign.RECURRENT: RecurrentAdapter(),
    StudyDesign.MULTI_STATE: MultiStateAdapter(),
    StudyDesign.INTERVAL: IntervalAdapter(),
}


def get_adapter(design: StudyDesign) -> DesignAdapter[DesignEstimator]:
    """Return the adapter of `design`, which is a cohort file's `design` or a fitted model's `study_design`."""
    return ADAPTERS[design]


def load_model(path: Path, device: str = "auto") -> DesignEstimator:
    """Return the model stored at `path`, whatever its study design."""
    return get_adapter(read_study_design(path)).load_model(path, device)


def load_survival_model(path: Path, command: str, device: str = "auto") -> SurvPFN:
    """Return the model stored at `path` for `survpfn COMMAND`, which supports only a time to a first event."""
    model = load_model(path, device)
    return get_adapter(model.study_design).require_survival_model(model, f"`survpfn {command}`")
