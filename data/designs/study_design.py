"""The study designs that a cohort file can have, and the options that select them."""

from enum import StrEnum


class StudyDesign(StrEnum):
    """The layout of a cohort's rows and outcome. Only modules under a `designs/` directory branch on it."""

    STANDARD = "standard"
    VISITS = "visits"
    RECURRENT = "recurrent"
    MULTI_STATE = "multistate"
    INTERVAL = "interval"


# Setting one of these `CohortOptions` fields selects its design.
DESIGN_OPTIONS = {
    "visit": StudyDesign.VISITS,
    "recurrent": StudyDesign.RECURRENT,
    "from_": StudyDesign.MULTI_STATE,
    "lower": StudyDesign.INTERVAL,
    "upper": StudyDesign.INTERVAL,
}
DEFAULT_DESIGN = StudyDesign.STANDARD
