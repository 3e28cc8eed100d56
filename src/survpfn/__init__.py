"""SurvPFN: calibrated survival curves from a censored cohort, with no tuning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from survpfn.app.report.page import write_report
    from survpfn.app.report.validation import validate
    from survpfn.common.errors import SurvPFNError, UnseenLevelWarning, UnsupportedTimeWarning
    from survpfn.data.cohort.assemble import read_cohort
    from survpfn.model.designs.multi_state import MultiStateSurvPFN
    from survpfn.model.designs.recurrent import RecurrentSurvPFN
    from survpfn.model.estimator import SurvPFN

__all__ = [
    "MultiStateSurvPFN",
    "RecurrentSurvPFN",
    "SurvPFN",
    "SurvPFNError",
    "UnseenLevelWarning",
    "UnsupportedTimeWarning",
    "read_cohort",
    "validate",
    "write_report",
]

_DEFINING_MODULES = {
    "MultiStateSurvPFN": "survpfn.model.designs.multi_state",
    "RecurrentSurvPFN": "survpfn.model.designs.recurrent",
    "SurvPFN": "survpfn.model.estimator",
    "SurvPFNError": "survpfn.common.errors",
    "UnseenLevelWarning": "survpfn.common.errors",
    "UnsupportedTimeWarning": "survpfn.common.errors",
    "read_cohort": "survpfn.data.cohort.assemble",
    "validate": "survpfn.app.report.validation",
    "write_report": "survpfn.app.report.page",
}


def __getattr__(name: str) -> Any:
    # Imported lazily, so that `survpfn --help` and Dask workers do not wait for torch.
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'survpfn' has no attribute {name!r}")
    return getattr(import_module(_DEFINING_MODULES[name]), name)
