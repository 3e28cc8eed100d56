"""Each study design's reader produces the inputs of that design's estimator."""

import numpy as np
import pandas as pd
import pytest
from helpers import CASES_DIRECTORY

from survpfn import SurvPFNError, read_cohort
from survpfn.data.designs.censoring_intervals import Intervals
from survpfn.data.designs.registry import get_design_reader
from survpfn.data.designs.study_design import StudyDesign

TABLE = pd.read_csv(CASES_DIRECTORY / "clean.csv")
NAN, INF = np.nan, np.inf
VISITS = {
    "id": ["a", "b", "a", "a", "b", "a", "c", "c", "c"],
    "day": [0, 0, 200, 100, 50, 300, -9, -2, 10],
    "marker": [1.5, 2, 3, 4, 5, 6, 7, 8, 9],
    "days": [300, 80, 300, 300, NAN, 300, 40, 40, 40],
    "status": [1, 0, 1, 1, NAN, 1, 1, 1, 1],
}
RECURRENCES = {"id": [1, 1, 1, 2, 3], "days": [5, 9, 12, 7, 4], "status": ["ill", "ill", "dead", "alive", "ill"]}
SOJOURNS = {
    "id": [1, 1, 2],
    "days": [5, 9, 7],
    "state": ["Well", "Ill", "Well"],
    "status": ["ill ", "Dead", "censored"],
}
INTERVALS = {"left": ["", 2, 3, 4, 5, ""], "right": [1, 6, 3, "", "Inf", ""], "age": [50, 61, 72, 43, 54, 65]}
INTERVAL_OPTIONS = {"time": None, "event": None, "id": None, "lower": "left", "upper": "right"}


@pytest.fixture
def write_and_read(tmp_path):
    def read_columns(columns, **options):
        pd.DataFrame(columns).to_csv(tmp_path / "cohort.csv", index=False)
        return read_cohort(tmp_path / "cohort.csv", **{"time": "days", "event": "status", "id": "id"} | options)

    return read_columns


def test_case_weights_are_passed_to_fit_and_excluded_from_covariates(write_and_read):
    weight = np.where(TABLE.status == 1, 1, 8.5)
    source = write_and_read(TABLE.assign(w=weight), case_weight="w")
    assert source.design is StudyDesign.STANDARD
    assert "w" not in source.x
    for actual in (source.fit_arguments["sample_weight"], source.y["sample_weight"], source.cohort.outcome.weight):
        np.testing.assert_array_equal(actual, weight)
    np.testing.assert_array_equal(source.select_rows(np.array([5, 1])).y["sample_weight"], weight[[5, 1]])


def test_visits_become_start_stop_rows(write_and_read):
    source = write_and_read(VISITS, visit="day")
    rows = zip(source.x.marker, source.fit_arguments["entry"], source.y["time"], source.y["event"], strict=True)
    assert list(rows) == [
        *[(1.5, 0, 100, 0), (2, 0, 50, 0), (3, 200, 300, 1), (4, 100, 200, 0), (5, 50, 80, 0)],
        *[(8, 0, 10, 0), (9, 10, 40, 1)],
    ]
    assert source.design is StudyDesign.VISITS
    assert source.fit_arguments["subject"].tolist() == [0, 1, 0, 0, 1, 2, 2]
    assert source.findings[0].startswith("7 rows: 2 events")
    assert list(source.excluded_row_counts.values()) == [2]


def test_visit_dates_equal_numeric_visit_times(write_and_read):
    def convert_to_dates(days):
        return pd.Timestamp("2020-03-01") + pd.to_timedelta(days, "D")

    table = VISITS | {
        "day": convert_to_dates(VISITS["day"]),
        "days": convert_to_dates(VISITS["days"]),
        "enrolled": convert_to_dates([0] * 9),
    }
    source = write_and_read(table, visit="day", time=None, start="enrolled", end="days")
    np.testing.assert_array_equal(source.y, write_and_read(VISITS, visit="day").y)


def test_recurrent_entry_is_the_previous_exit_time(write_and_read):
    source = write_and_read(RECURRENCES, recurrent=True, event_is="ill", competing="dead")
    assert source.y.to_dict("list") == {"event": [1, 1, 2, 0, 1], "time": [5, 9, 12, 7, 4]}
    assert source.entry.tolist() == [0, 5, 9, 0, 0]
    assert source.fit_arguments["subject"].tolist() == [0, 0, 0, 1, 2]
    assert source.y.index.tolist() == [2, 3, 4, 5, 6]


def test_per_subject_event_count_and_follow_up_are_leaks(write_and_read):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.repeat(range(60), rng.integers(1, 6, 60))})
    table["days"] = pd.Series(rng.integers(1, 300, len(table))).groupby(table.id).cumsum()
    table["status"] = table.id.duplicated(keep="last").astype(int)
    subjects = table.groupby("id")
    table = table.assign(u=subjects.status.transform("sum"), v=subjects.days.transform("max"), w=subjects.cumcount())
    with pytest.raises(SurvPFNError, match=r"pass --drop v --drop u\n"):
        write_and_read(table, recurrent=True)


def test_state_labels_are_normalized_across_both_columns(write_and_read):
    y = write_and_read(SOJOURNS, from_="state").y
    assert y["to"][2] == y["from"][3]
    assert y["to"][3] == "Dead"
    assert pd.isna(y["to"][4])
    assert y[["entry", "time"]].to_numpy().tolist() == [[0, 5], [5, 9], [0, 7]]
    numbered = write_and_read(SOJOURNS | {"state": [0, 1, 0], "status": [1, 0, 9]}, from_="state", censored_is=9).y
    assert numbered["to"].fillna("none").tolist() == ["1", "0", "none"]


def test_open_intervals_are_left_or_right_censored(write_and_read):
    source = write_and_read(INTERVALS, **INTERVAL_OPTIONS)
    assert source.y.to_numpy().tolist() == [[0, 1], [2, 6], [3, 3], [4, INF], [5, INF]]
    assert source.fit_arguments == {}
    assert source.has_outcome.tolist() == [True] * 5 + [False]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE.assign(w=np.arange(-2, 78)), {"case_weight": "w"}, "row 2: '-2' is a negative weight.* 2 rows"),
        (TABLE.assign(w=[NAN] + [1] * 79), {"case_weight": "w"}, "row 2: .* is a missing weight"),
        (VISITS | {"days": [299, *VISITS["days"][1:]]}, {"visit": "day"}, "'days', row 4: .* differs"),
        (VISITS | {"day": [0, 0, 100, 100, 50, 3, 0, 1, 2]}, {"visit": "day"}, "time of another visit"),
        (VISITS | {"day": [1, 1, 2, 3, 2, 4, 1, 2, 3]}, {"visit": "day"}, "seems to number the visits"),
        (VISITS, {"visit": "day", "id": None}, "--id COL"),
        (VISITS, {"visit": "day", "recurrent": True}, "--visit with --recurrent is not supported"),
        (
            RECURRENCES | {"days": [5, 4, 3, 7, 4], "status": [1, 1, 0, 0, 1]},
            {"recurrent": True},
            "not from the previous row",
        ),
        (RECURRENCES, {"recurrent": True, "case_weight": "w"}, "--recurrent with --case-weight is not supported"),
        (SOJOURNS, {"from_": "state", "competing": "dead"}, "--from with --competing is not supported"),
        (SOJOURNS, {"from_": "state", "event": None, "time_if_censored": "9"}, "--from requires --event"),
        (SOJOURNS, {"from_": "state", "entry": "days"}, "'days' is passed to two outcome options"),
        (SOJOURNS | {"days": [5, NAN, 7]}, {"from_": "state"}, "'days', row 3"),
        (INTERVALS | {"left": [2] * 6}, INTERVAL_OPTIONS, "'left', row 2: '2' is above that row's 'right'"),
        (INTERVALS, INTERVAL_OPTIONS | {"upper": None}, "--lower COL --upper COL"),
        (INTERVALS, INTERVAL_OPTIONS | {"competing": "dead"}, "--lower with --competing is not supported"),
    ],
)
def test_invalid_input_and_unsupported_options_raise(write_and_read, table, options, message):
    with pytest.raises(SurvPFNError, match=message):
        write_and_read(table, **options)


@pytest.mark.parametrize("design", StudyDesign)
def test_every_design_has_a_reader_in_the_module_of_its_name(design):
    assert type(get_design_reader(design)).__module__ == f"survpfn.data.designs.{design.name.lower()}"


@pytest.mark.parametrize(
    ("table", "options", "design", "argument_names"),
    [
        (TABLE, {}, StudyDesign.STANDARD, []),
        (TABLE.assign(since=0.5), {"entry": "since"}, StudyDesign.STANDARD, ["entry"]),
        (VISITS, {"visit": "day"}, StudyDesign.VISITS, ["entry", "subject"]),
        (
            VISITS | {"w": [2] * 9},
            {"visit": "day", "case_weight": "w"},
            StudyDesign.VISITS,
            ["entry", "subject", "sample_weight"],
        ),
        (RECURRENCES | {"status": [1, 1, 0, 0, 1]}, {"recurrent": True}, StudyDesign.RECURRENT, ["subject"]),
        (
            RECURRENCES | {"status": [1, 1, 0, 0, 1], "since": [1, 6, 9, 0, 0]},
            {"recurrent": True, "entry": "since"},
            StudyDesign.RECURRENT,
            ["entry", "subject"],
        ),
        (SOJOURNS | {"since": [1, 5, 0]}, {"from_": "state", "entry": "since"}, StudyDesign.MULTI_STATE, ["subject"]),
        (INTERVALS | {"since": [0.5] * 6}, INTERVAL_OPTIONS | {"entry": "since"}, StudyDesign.INTERVAL, ["entry"]),
    ],
)
def test_options_select_the_design_and_its_fit_arguments(write_and_read, table, options, design, argument_names):
    source = write_and_read(table, **options)
    assert source.design is design
    assert list(source.fit_arguments) == argument_names


@pytest.mark.parametrize("dtype", [object, "str", "Float64", "double[pyarrow]"])
def test_interval_bounds_parse_alike_under_any_dtype(dtype):
    intervals = Intervals.parse(pd.DataFrame({"lower": [NAN, 2, 4], "upper": [1, 6, NAN]}).astype(dtype))
    assert intervals.lower.tolist() == [0, 2, 4]
    assert intervals.upper.tolist() == [1, 6, INF]
