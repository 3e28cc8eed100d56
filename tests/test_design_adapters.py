"""The adapter registry, and the design-specific facts that the commands and the report read from it."""

import numpy as np
import pytest

from survpfn.app.designs.registry import ADAPTERS, get_adapter
from survpfn.app.prediction.request import PredictionRequest
from survpfn.common.errors import InputError
from survpfn.data.designs.study_design import StudyDesign

OPTION_FIELDS = {
    "--explain": {"explain": True},
    "--horizon": {"horizon": 1.0},
    "--state": {"state": "ill"},
    "--entered": {"entered": 0.0},
}
SUPPORTED_OPTIONS = {
    StudyDesign.STANDARD: ("--explain", "--horizon"),
    StudyDesign.VISITS: ("--explain", "--horizon"),
    StudyDesign.INTERVAL: ("--explain", "--horizon"),
    StudyDesign.RECURRENT: (),
    StudyDesign.MULTI_STATE: ("--state", "--entered"),
}


def test_every_design_has_a_distinct_adapter():
    assert set(ADAPTERS) == set(StudyDesign)
    assert len({type(adapter) for adapter in ADAPTERS.values()}) == len(StudyDesign)


@pytest.mark.parametrize("option", OPTION_FIELDS)
@pytest.mark.parametrize("design", SUPPORTED_OPTIONS)
def test_request_option_is_accepted_only_by_the_designs_that_use_it(design, option):
    adapter, request = get_adapter(design), PredictionRequest(**OPTION_FIELDS[option])
    if option in SUPPORTED_OPTIONS[design]:
        adapter.validate_request(request)
    else:
        with pytest.raises(InputError, match=f"{option} cannot be used"):
            adapter.validate_request(request)


@pytest.mark.parametrize(
    ("design", "expected"), [(StudyDesign.STANDARD, [False, True, True]), (StudyDesign.RECURRENT, [False, False, True])]
)
def test_first_event_ends_follow_up_but_a_recurrence_does_not(design, expected):
    assert get_adapter(design).is_terminal_event(np.array([0, 1, 2])).tolist() == expected
