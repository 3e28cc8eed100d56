"""Property test: any table raises InputError or gives valid survival curves."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_survival_array
from hypothesis import given, settings
from hypothesis import strategies as st

from survpfn import SurvPFN
from survpfn.common.errors import InputError

CELL_STRATEGIES = [
    st.floats(allow_infinity=False),
    st.floats(-3, 3),
    st.floats(width=32),
    st.integers(-(2**62), 2**62),
    st.integers(0, 2),
    st.booleans() | st.none(),
    st.sampled_from(["a", "b", "1", "", None]),
    st.text(max_size=4),
    st.datetimes(pd.Timestamp("1900").to_pydatetime(), pd.Timestamp("2100").to_pydatetime()) | st.none(),
    st.integers(0, 3) | st.sampled_from(["x", 2.5]),
]
TIME_STRATEGIES = [st.floats(0, 1e12), st.floats(0, 10), st.integers(0, 3)]


@st.composite
def generate_cohort(draw):
    row_count = draw(st.integers(1, 30))

    def draw_column(strategy):
        return draw(st.lists(strategy, min_size=row_count, max_size=row_count))

    x = pd.DataFrame(
        {f"c{i}": draw_column(draw(st.sampled_from(CELL_STRATEGIES))) for i in range(draw(st.integers(0, 4)))},
        range(row_count),
    )
    time = np.array(draw_column(draw(st.sampled_from(TIME_STRATEGIES))), float)
    entry = time * draw_column(st.sampled_from([0, 0.3, 0.9])) if draw(st.booleans()) else None
    return x, make_survival_array(draw_column(st.integers(0, draw(st.integers(1, 3)))), time), entry


@pytest.mark.filterwarnings("ignore::survpfn.common.errors.UnseenLevelWarning")  # a generated level may be rare
@settings(max_examples=400)
@given(generate_cohort())
def test_any_table_raises_input_error_or_gives_valid_curves(cohort):
    x, y, entry = cohort
    try:
        model = SurvPFN().fit(x, y, entry)
    except InputError as error:
        assert str(error).count(".") >= 1
        return
    times = np.linspace(model.start_, model.end_, 12)
    survival = model.predict_survival(x, times)
    lower, upper = model.predict_survival_interval(x, times)
    incidence = np.array(list(model.predict_cumulative_incidence(x, times).values()))
    assert (survival[:, 0] == 1).all()
    assert (np.diff(survival) <= 1e-12).all()
    assert (survival >= 0).all()
    assert (lower >= 0).all()
    assert (lower <= survival + 1e-12).all()
    assert (survival <= upper + 1e-12).all()
    assert (upper <= 1).all()
    assert (np.diff(incidence) >= -1e-12).all()
    assert np.allclose(survival + incidence.sum(0), 1)
    assert np.isfinite(model.predict(x)).all()
    assert (model.predict_median(x) >= model.start_).all()
    assert (model.predict_rmst(x, model.end_) <= (model.end_ - model.start_) * (1 + 1e-9) + 1e-300).all()
