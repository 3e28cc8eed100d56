"""A value so extreme that it would remove its column's effect is rejected, and skewed data is not."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from survpfn import SurvPFN, SurvPFNError, read_cohort
from survpfn.data.cohort.new_rows import read_new_chunks
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.limits import find_extreme_values

STATA_FLOAT, STATA_DOUBLE, SPSS = 1.7014118e38, 8.98846567431158e307, -1.7976931348623157e308
SENTINELS = [STATA_FLOAT, STATA_DOUBLE, SPSS, 1e50]
EXTREME_VALUES = [1e9, -1e9, 1e15, 1e30, *SENTINELS]
TABLE = pd.read_csv(Path(__file__).parent / "cases/clean.csv", dtype={"id": str})


def set_marker(table, value, row_index=5):
    return table.assign(marker=table["marker"].mask(table.index == row_index, value))


def get_extreme_values(values):
    return dict(find_extreme_values(np.sort(np.array([values], float)))).get(0, np.empty(0)).tolist()


@pytest.mark.parametrize("value", EXTREME_VALUES)
def test_fit_rejects_an_extreme_value(cohort, value):
    x, y = cohort
    with pytest.raises(SurvPFNError, match=re.escape(f"'marker', row 5: {value} is over")):
        SurvPFN().fit(set_marker(x, value), y)


@pytest.mark.parametrize("value", SENTINELS)
def test_predict_rejects_a_missing_value_sentinel(cohort, model, value):
    with pytest.raises(SurvPFNError, match=r"'marker', row 5: .* Stata's or SPSS's missing value"):
        model.predict(set_marker(cohort[0], value))


@pytest.mark.parametrize("value", SENTINELS)
def test_sentinel_in_a_file_to_predict_is_reported_with_its_row_number(tmp_path, cohort, model, value):
    set_marker(cohort[0], value).to_csv(path := tmp_path / "new.csv", index=False)
    (rows,) = read_new_chunks(path, CohortOptions(), model.schema_.describe_columns())
    with pytest.raises(SurvPFNError, match=r"'marker', row 7: .* Stata's or SPSS's missing value"):
        model.predict(rows.x)


@pytest.mark.parametrize("value", EXTREME_VALUES)
@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_extreme_value_in_a_file_is_rejected_until_declared_missing(tmp_path, value, suffix):
    path, options = tmp_path / f"cohort.{suffix}", {"time": "days", "event": "status"}
    if suffix == "xlsx":
        value = max(value, -1.797e308)  # with a workbook's 16 digits, SPSS's value would be rounded to infinity
    getattr(set_marker(TABLE, value), "to_excel" if suffix == "xlsx" else f"to_{suffix}")(path, index=False)
    with pytest.raises(SurvPFNError, match=r"column 'marker', row [67]: ") as error:
        read_cohort(path, **options)
    missing_option = re.search(r"--missing '?(marker=-?[\d.e+]*\d)", str(error.value))[1]
    marker = read_cohort(path, missing=missing_option, **options).x["marker"]
    np.testing.assert_array_equal(marker, set_marker(TABLE, np.nan)["marker"])


@pytest.mark.parametrize(
    ("ordinary", "extreme"),
    [
        ([0, 1] * 20, [1e9]),
        ([0] * 40, [STATA_DOUBLE]),
        ([0, 1] * 20, [SPSS, STATA_DOUBLE, 8.99e307, 9e307]),
        ([*range(40), np.nan], [1e15] * 200),
        (range(40), [-1e12, 1e10, 1e15, 1e20]),
        (np.arange(40) * 1e-9, [999]),
        (np.arange(40) + 1e12, [0]),
    ],
)
def test_extreme_values_are_identified_whatever_their_frequency(ordinary, extreme):
    assert get_extreme_values([*ordinary, *extreme]) == sorted(set(extreme))


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).lognormal(0, 3, 100_000),
        [0] * 1000 + [*np.random.default_rng(0).lognormal(10, 3, 50)],
        10 ** np.random.default_rng(0).uniform(1, 9, 1000),
        10 ** -np.random.default_rng(0).exponential(30, 1000),
        [0, 1e-17, -2e-16, 3e-16, 1],
        [0, 1e9] * 20,
        np.arange(1, 40) * 1e300,
        [np.nan] * 3,
    ],
    ids=["lognormal", "costs", "viral load", "p-values", "rounding errors", "flag", "large unit", "missing"],
)
def test_skewed_or_rescaled_columns_have_no_extreme_values(values):
    assert get_extreme_values(values) == []


@pytest.mark.parametrize("value", [1e7, -1e7])
def test_accepted_outlier_leaves_the_effect_of_its_column(value):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"marker": rng.normal(size=600)})
    y = {"event": np.ones(600, bool), "time": rng.exponential(np.exp(-0.5 * x["marker"]))}
    model = SurvPFN().fit(set_marker(x, value), y)
    low, high = -np.log(model.predict_survival({"marker": [-1, 1]}, [1.0])[:, 0])
    # The true log hazard ratio is 1, with a standard error of about 2 / sqrt(600) = 0.08.
    assert np.log(high / low) == pytest.approx(1, abs=0.25)
