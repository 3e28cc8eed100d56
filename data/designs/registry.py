"""The lookup from a study design to its reader."""

from importlib import import_module

from survpfn.data.designs.reader import DesignReader
from survpfn.data.designs.study_design import StudyDesign


def get_design_reader(design: StudyDesign) -> DesignReader:
    """Return `READER` of the module named after `design`: `multi_state.READER` for `StudyDesign.MULTI_STATE`.

    The naming rule is the registration, so a new design needs only its enum member and its module.
    """
    reader: DesignReader = import_module(f"survpfn.data.designs.{design.name.lower()}").READER
    return reader
