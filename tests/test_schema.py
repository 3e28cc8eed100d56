"""Kind inference and encoding, which must agree between files and DataFrames."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import make_outcome
from hypothesis import given, settings
from hypothesis import strategies as st

from survpfn import SurvPFNError, read_cohort
from survpfn.data.schema import STORED_ARRAYS, Column, Schema
from survpfn.data.variables import infer_kind, to_float_array


def fit_schema(**columns):
    table = pd.DataFrame(columns)
    return Schema.fit(table, make_outcome(np.ones(len(table)), np.arange(1, len(table) + 1)))


AGES = [str(age) for age in range(40, 80)]


@pytest.mark.parametrize(
    ("cells", "kind", "expected_prefix"),
    [
        ([" ", *AGES], "number", [np.nan, 40]),
        (["Blank(s)"] * 200 + AGES, "number", [np.nan]),
        (["90+ years", "1 year", *(f"{age} years" for age in AGES)], "number", [90, 1, 40]),
        (["<0.5"] * 200 + [f"{age}.5" for age in AGES], "number", [0.5]),
        (["2 days 12:00:00", "3 days 00:00:00"] + [f"{age} days" for age in AGES], "number", [2.5, 3, 40]),
        (["<0.5"] * 50 + ["0.6", "0.9", "1.4", "2.5", "7.1"], "number", [0.5]),
        (["90 or older", *AGES], "number", [90, 40]),
        ([f"{age}ng/mL" for age in AGES], "number", [40]),
        (["1", "2", "NA", "3"], "number", [1, 2, np.nan]),
        (["TRUE", "false", ""], "boolean", [1, 0, np.nan]),
        (["13/01/1970", "01/02/1970"], "date", [12, 31]),
        (AGES, "factor", None),
        (["1", "2", "3", "4a"], "factor", None),
        (["<50", "50-60", ">60"], "factor", None),
        (["10 mg", "20 mg"], "factor", None),
        (["0", "1+", "2+", "3+"], "factor", None),
    ],
)
def test_kind_and_values_are_inferred_from_text(cells, kind, expected_prefix):
    values = pd.Series(cells, name="x")
    assert infer_kind(values) == kind
    if expected_prefix:
        np.testing.assert_array_equal(to_float_array(values, kind)[: len(expected_prefix)], expected_prefix)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["4O", "5O", *AGES], "row 0: '4O' is not a number.* 2 rows"),
        (["<60", *AGES], "'<60' is a limit"),
        (["6 months", *(f"{age} years" for age in AGES)], "'6 months' is not a number like the others"),
        (["01/02/2020", "03/04/2020"], "two ways"),
    ],
)
def test_unparsable_cells_are_rejected(cells, message):
    with pytest.raises(SurvPFNError, match=message):
        fit_schema(x=cells)


def test_levels_use_the_most_frequent_spelling_and_match_all_spellings():
    schema = fit_schema(stage=["III"] * 3 + ["iii ", "Iii"] + ["II"] * 3 + ["Ii"] + ["I"] * 3)
    assert schema.describe_columns() == [Column("stage", "factor", ("III", "II", "I"))]
    new_rows = pd.DataFrame({"stage": [" iii", "\N{ROMAN NUMERAL TWO}", "I.", "unknown", "IV", "iv", "IV", "3"]})
    assert schema.factors[0].get_codes(new_rows.stage).tolist() == [0, 1, 2, -1, -2, -2, -2, -2]
    assert schema.find_unseen_levels(new_rows) == {"stage": {"IV": 3 / 8, "3": 1 / 8}}


def test_rare_genotype_does_not_match_a_frequent_one_by_case():
    schema = fit_schema(gene=["AA"] * 9 + ["Aa"])
    assert schema.factors[0].get_codes(pd.Series(["AA", "Aa", "aa"])).tolist() == [0, -2, -2]


@pytest.mark.parametrize(
    ("levels", "cells"),
    [
        (["iii", "ii"], ["III", "II"]),  # the commands stored levels in lower case
        (["true", "false"], [True, False]),
        (["true", "false"], [1, 0]),
        (["01", "02"], [1, 2.0]),
        (["a", "A"], ["a", "A"]),  # the Python API stored them unchanged
        (["Control ", "unknown"], ["control", "Unknown"]),
    ],
)
def test_levels_stored_by_earlier_releases_still_match(levels, cells):
    record = {
        "numbers": [],
        "kinds": [],
        "factors": [{"name": "x", "levels": levels, "has_missing": False, "form": "flag"}],
    }
    schema = Schema.from_record(record, dict.fromkeys(STORED_ARRAYS, np.empty(0)))
    assert schema.encode(pd.DataFrame({"x": cells})).tolist() == [[0, 1]]


def test_schema_round_trips_through_its_record_with_ranges():
    table = pd.DataFrame({"age": np.arange(41.0, 80), "gene": ["AA"] * 37 + ["Aa"] * 2, "ill": np.arange(39) < 9})
    record, arrays = fit_schema(**table).to_record()
    restored = Schema.from_record(json.loads(json.dumps(record)), arrays)
    np.testing.assert_array_equal(restored.encode(table), fit_schema(**table).encode(table))
    age, ill, _ = restored.describe_columns()
    assert (age.kind, ill.kind) == ("number", "boolean")
    assert age.is_integer
    assert (age.low, age.high, ill.low, ill.high) == (41, 79, 0, 1)


ROW_COUNT = 24
LABELS = st.sampled_from(["III", "iii", "II ", "Köln", "KÖLN", "a b", "A  B", "n/a", "x,y", None])
DATES = st.dates(pd.Timestamp("1950").date(), pd.Timestamp("2050").date())
STRATEGIES_AND_DTYPES = [
    (LABELS, object),
    (LABELS, "category"),
    (LABELS, "string"),
    (st.booleans(), bool),
    (st.booleans() | st.none(), "boolean"),
    (st.booleans() | st.none(), object),
    (DATES | st.none(), object),
    (DATES | st.none(), "datetime64[ns]"),
    (st.integers(0, 9) | st.none(), "Int64"),
]


@settings(max_examples=60)
@given(st.data(), st.sampled_from(STRATEGIES_AND_DTYPES), st.sampled_from(["csv", "parquet"]))
def test_files_and_data_frames_give_the_same_encoding(tmp_path_factory, data, column, suffix):
    """The encoding is the network's only input, so equal encodings imply equal predictions."""
    frame = pd.DataFrame(
        {"x": pd.Series(data.draw(st.lists(column[0], min_size=ROW_COUNT, max_size=ROW_COUNT)), dtype=column[1])}
    )
    path = tmp_path_factory.mktemp("routes") / f"cohort.{suffix}"
    getattr(frame.assign(days=np.arange(1, ROW_COUNT + 1), status=1), f"to_{suffix}")(path, index=False)
    source = read_cohort(path, time="days", event="status", keep="x")
    schemas = [fit_schema(**frame), Schema.fit(source.x, source.cohort.outcome)]
    encodings = [schema.encode(table) for schema in schemas for table in (frame, source.x)]
    for encoding in encodings[1:]:
        np.testing.assert_array_equal(encoding, encodings[0])
