"""Validation of the outcome `y`."""

import pandas as pd
import pytest

from survpfn.common.errors import InputError
from survpfn.data.outcome import Outcome


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("event", [1, 0.5, 0], "'event', row 1: 0.5 is no event code"),
        ("event", [1, 0, -1], "'event', row 2: -1.0 is negative"),
        ("event", [1, 2, 2], "coded 1/2"),
        ("time", [1, 2, 1e200], "'time', row 2: .* too extreme"),
        ("time", pd.to_timedelta([1, 2, 3], "D"), "'time' must hold one plain number"),
        ("entry", [0, 2, 0], "'entry', row 1: 2.0 is not before"),
        ("sample_weight", [0, 1, 0], "Every event has a sample_weight of zero"),
    ],
)
def test_invalid_or_ambiguous_outcome_is_rejected(column, values, message):
    with pytest.raises(InputError, match=message):
        Outcome.parse(pd.DataFrame({"event": [1, 0, 1], "time": [1, 2, 3], column: values}))
