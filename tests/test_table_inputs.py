"""The table types that are accepted as `X` and `y`."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from survpfn import SurvPFN, SurvPFNError
from survpfn.data.blocks import insert_columns
from survpfn.data.outcome import Outcome, encode_subjects
from survpfn.data.schema import Schema, to_covariate_frame

ROW_COUNT = 12
Y = {"event": [True, False, True] * 4, "time": np.arange(2.0, 14), "entry": [0.0, 1.0] * 6}
LABELS = ["a", "b", "a", None] * 3
DATES = pd.Series(pd.date_range("2020-01-01", periods=ROW_COUNT)).mask(lambda dates: dates.index == 3)


def fit_and_encode(x):
    table = to_covariate_frame(x)
    return Schema.fit(table, Outcome.parse(Y)).encode(table)


@pytest.mark.parametrize(
    ("values", "arrow_type"),
    [
        (DATES, pa.date32()),
        (DATES, pa.date64()),
        (DATES, pa.timestamp("ms", "UTC")),
        (DATES - DATES[0], pa.duration("s")),
        (LABELS, pa.string()),
        (LABELS, pa.large_string()),
        (LABELS, pa.string_view()),
        (LABELS, pa.dictionary(pa.int8(), pa.string())),
        ([True, False, None] * 4, pa.bool_()),
        ([1, 2, None] * 4, pa.int16()),
        ([1.5, 2, None] * 4, pa.decimal128(5, 2)),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_arrow_columns_are_encoded_like_default_dtypes(values, arrow_type):
    arrow_table = pa.table({"x": pa.array(values).cast(arrow_type)})
    expected = fit_and_encode(pd.DataFrame({"x": values}))
    np.testing.assert_array_equal(fit_and_encode(arrow_table), expected)
    np.testing.assert_array_equal(fit_and_encode(arrow_table.to_pandas(types_mapper=pd.ArrowDtype)), expected)


@pytest.mark.parametrize(
    "convert",
    [dict, pa.table, pa.record_batch, pl.DataFrame, lambda y: pa.table(y).to_pandas(types_mapper=pd.ArrowDtype)],
)
def test_outcome_is_read_from_any_table_type(convert):
    outcome = Outcome.parse(convert(Y))
    for name, expected in Y.items():
        np.testing.assert_array_equal(getattr(outcome, name), expected)


def test_subjects_may_be_a_string_view_column():
    labels = pa.chunked_array([pa.array(["b", "a", "b"], pa.string_view())])
    assert encode_subjects(labels, 3).tolist() == [0, 1, 0]
    assert encode_subjects(pd.Series(pd.arrays.ArrowExtensionArray(labels)), 3).tolist() == [0, 1, 0]


def test_arrow_tables_and_dicts_give_the_same_predictions_as_a_data_frame(cohort, model):
    x, y = cohort
    arrow_y = pa.table({"event": y["event"], "time": y["time"]})
    np.testing.assert_array_equal(SurvPFN().fit(pa.table(x), arrow_y).predict(x), model.predict(x))
    assert model.score(x, arrow_y) == model.score(x, y)
    np.testing.assert_array_equal(model.predict(x.to_dict("list")), model.predict(x))
    np.testing.assert_array_equal(model.predict(x.iloc[0].to_dict()), model.predict(x.iloc[[0]]))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (pl.LazyFrame({"age": [1, 2]}), r"got a LazyFrame. Pass X.collect\(\)"),
        (pl.Series("age", [1, 2]), r"got a Series.*X.to_frame\(\)"),
        (pd.Series([1, 2]), r"got a Series.*X.to_frame\(\)"),
        ({"age": [1, 2], "sex": ["f"]}, "columns of equal length"),
        ([1, 2], "got list with 1 axes"),
    ],
)
def test_ambiguous_covariate_input_is_rejected(x, message):
    with pytest.raises(SurvPFNError, match=message):
        to_covariate_frame(x)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (pl.LazyFrame(Y), r"got a LazyFrame. Pass y.collect\(\)"),
        (pl.Series("time", [1, 2]), "record array"),
        (pa.table({"event": [True, None], "time": [1, 2]}), "'event', row 1: nan is missing"),
        ({"event": [1, 0], "time": [1, 2, 3]}, "time has 3 rows but y has 2"),
    ],
)
def test_invalid_outcome_table_is_rejected(y, message):
    with pytest.raises(SurvPFNError, match=message):
        Outcome.parse(y)


def test_columns_are_inserted_in_order_without_copying():
    table = pd.DataFrame(np.arange(6.0).reshape(2, 3), [5, 9], list("bce"))
    columns = {name: pd.Series([name, name], table.index) for name in "fad"}
    result = insert_columns(table, columns, pd.Index(list("abcdxef")))
    pd.testing.assert_frame_equal(result, table.assign(**columns)[list("abcdef")])
    assert np.shares_memory(result["e"], table["e"])
