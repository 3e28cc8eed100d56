"""On every case file, predictions agree whether fitting and predicting use the command line or the Python API."""

import re
import shlex
import warnings

import numpy as np
import pandas as pd
import pytest
import test_file_layouts as layouts
from helpers import CASES_DIRECTORY, assert_cli_succeeds
from test_exports import COMMANDS, EXPECTED_ERRORS, EXPORTS, RESOLVING_OPTIONS, parse_options

from survpfn import MultiStateSurvPFN, RecurrentSurvPFN, SurvPFN, UnseenLevelWarning, read_cohort

BASE_OPTIONS = "--time days --event status"
VALID_CASES = pd.read_csv(CASES_DIRECTORY / "cases.tsv", sep="\t").query("expect != 'refused'")
OPTIONS_BY_PATH = {CASES_DIRECTORY / row.file: row.options for row in VALID_CASES.itertuples()}
OPTIONS_BY_PATH |= {
    EXPORTS / file: f"{options.partition(' --new')[0]} {RESOLVING_OPTIONS.get(file, [''])[0]}"
    for file, options in reversed(COMMANDS)
    if file in RESOLVING_OPTIONS or file not in EXPECTED_ERRORS
}
OPTIONS_BY_PATH |= {
    CASES_DIRECTORY / "outcome-leak.csv": f"{BASE_OPTIONS} --drop months",
    CASES_DIRECTORY / "status-mentions-dead.csv": f"{BASE_OPTIONS} --event-is 'dead of disease'",
    CASES_DIRECTORY / "typo-in-number.csv": f"{BASE_OPTIONS} --missing 1.2.3",
    CASES_DIRECTORY / "negative-time.csv": f"{BASE_OPTIONS} --missing days=-3",
    EXPORTS / "several-negative.csv": f"{BASE_OPTIONS} --missing -3 --missing -1 --missing -20",
    EXPORTS / "placeholder-end-date.csv": "--start entered --end left --event status --missing 9999-12-31 --keep left",
    EXPORTS / "numbers-with-blank-space.csv": BASE_OPTIONS,
    EXPORTS / "censor-flag-python.csv": "--time days --event CNSR --event-is 0",
}
# The arguments that a user would pass to `pd.read_csv`, for the files that its defaults do not parse.
READ_CSV_ARGUMENTS = {
    "semicolon-decimal-comma.csv": {"sep": ";", "decimal": ",", "encoding": "cp1252"},
    "title-rows.csv": {"header": 2, "nrows": 80},
    "typo-in-number.csv": {"na_values": "1.2.3"},
    "column-with-spaces.csv": {"dtype": {"Tumour Size": "category"}},
    "three-header-rows.txt": {"skiprows": [1, 2]},
    "hash-header-lines.txt": {"comment": "#"},
    "hash-lines-new.txt": {"comment": "#"},
    "space-separated.txt": {"sep": " "},
    "total-row.csv": {"nrows": 80},
}
ROW_FILTERS = {"redcap-two-events.csv": "redcap_event_name=baseline_arm_1", "two-endpoints-stacked.csv": "PARAMCD=OS"}
LAYOUT_OPTIONS = {
    file: re.sub(r"--at \d+", "", layouts.get_resolved_options(file)) for file in layouts.EXPECTED_FINDINGS
}
LAYOUT_OPTIONS |= {"base.csv": BASE_OPTIONS, "recalibrate-other-unit.csv": "--time months --event status"}


def read_with_pandas(path, source):
    if path.suffix in (".sav", ".xpt"):  # pandas parses neither file correctly
        return source.rows.x
    if path.suffix in (".dta", ".xlsx"):
        return pd.read_stata(path, convert_dates=False) if path.suffix == ".dta" else pd.read_excel(path)
    table = pd.read_csv(
        path, **{"sep": "\t" if path.suffix in (".tsv", ".txt") else ","} | READ_CSV_ARGUMENTS.get(path.name, {})
    )
    column, _, value = ROW_FILTERS.get(path.name, "").partition("=")
    return table[table[column] == value] if column else table


def test_every_case_file_with_an_event_is_covered():
    covered_paths = {*OPTIONS_BY_PATH, *(layouts.LAYOUTS / file for file in LAYOUT_OPTIONS)}
    assert {path.name for path in set(CASES_DIRECTORY.rglob("*.*")) - covered_paths} == {
        "cases.tsv",
        "no-events.csv",
    }


@pytest.mark.parametrize("path", OPTIONS_BY_PATH, ids=lambda path: path.name)
def test_command_line_and_python_predictions_agree(path, tmp_path):
    source = read_cohort(path, **parse_options(OPTIONS_BY_PATH[path]))
    x, time = read_with_pandas(path, source)[source.x.columns], float(np.median(source.y["time"]))
    assert_cli_succeeds("fit", path, *shlex.split(OPTIONS_BY_PATH[path]), "-o", tmp_path / "command.model")
    SurvPFN().fit(x[source.has_outcome], source.y).save(tmp_path / "python.model")
    reading_options = ["--where", ROW_FILTERS[path.name]] if path.name in ROW_FILTERS else ["--missing", "1.2.3"]
    predictions = []
    for model in (tmp_path / "command.model", tmp_path / "python.model"):
        assert_cli_succeeds("predict", model, "--new", path, *reading_options, "--at", time, "-o", tmp_path / "out.csv")
        predictions.append(pd.read_csv(tmp_path / "out.csv").filter(like="survival_").to_numpy())
        with warnings.catch_warnings(action="ignore", category=UnseenLevelWarning):  # for rare factor levels
            predictions.append(SurvPFN.load(model).predict_survival(x, time))
    assert np.ptp(predictions[0]) > 0.01
    assert np.ptp(predictions, axis=0).max() < 0.002


@pytest.mark.filterwarnings("ignore::survpfn.common.errors.UnseenLevelWarning")  # for rare factor levels
@pytest.mark.parametrize("file", LAYOUT_OPTIONS)
def test_command_line_and_python_fits_agree_on_each_layout(file, tmp_path):
    path, options = layouts.LAYOUTS / file, LAYOUT_OPTIONS[file]
    source = read_cohort(path, **layouts.parse_options(options))
    assert_cli_succeeds("fit", path, *shlex.split(options), "-o", tmp_path / "command.model")
    estimator_type, method = SurvPFN, "predict_survival"
    if source.options.recurrent:
        estimator_type, method = RecurrentSurvPFN, "predict_mean_count"
    elif source.options.from_:
        estimator_type, method = MultiStateSurvPFN, "predict_state_probabilities"
    python_model = estimator_type().fit(source.x, source.validated_y, **source.fit_arguments)
    time = (python_model.start_ + python_model.end_) / 4
    command_model = estimator_type.load(tmp_path / "command.model")
    expected, actual = (getattr(model, method)(source.x[:20], [time]) for model in (python_model, command_model))
    if isinstance(expected, dict):
        expected, actual = (np.stack(list(by_state.values())) for by_state in (expected, actual))
    np.testing.assert_allclose(actual, expected, atol=0.002, equal_nan=False)
