"""Layouts that are easily misread: every row of tests/cases/layouts/cases.tsv, and variants of each kind."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from helpers import CASES_DIRECTORY, assert_cli_fails, assert_cli_succeeds

from survpfn import SurvPFNError, read_cohort
from survpfn.app.models import create_grouped_folds
from survpfn.data.datasets.additional_cohorts import load_r_table
from survpfn.data.designs.recurrences import Recurrences
from survpfn.data.designs.sojourns import Sojourns
from survpfn.stats.recurrent import estimate_mean_count

LAYOUTS = CASES_DIRECTORY / "layouts"
CASE_OPTIONS = pd.read_csv(LAYOUTS / "cases.tsv", sep="\t", index_col="file")["options"]
BASE = pd.read_csv(LAYOUTS / "base.csv")

# By file: the options that its errors must advise, one error after another.
EXPECTED_ADVICE = {
    "endpoint-flag-left.csv": ["--drop rl --drop rli --drop dm --drop dmi"],
    "state-read-as-censored.csv": ["--censored-is ''"],
    "interval-with-status.csv": ["--event status"],
    "count-column.csv": ["--frequency-weight count"],
    "recurrent-death-column.csv": ["--terminal-event death"],
    "row-per-treatment.tsv": ["--where diagnoses.is_primary=True", "--drop treatments.type"],
}
# By file: a pattern for the findings, once that advice is followed.
EXPECTED_FINDINGS = {
    "endpoint-flag-left.csv": "^300 rows: 181 events",
    "state-read-as-censored.csv": "^353 rows: 79 from icu to alive.* 12 from ward to alive.* 68 censored",
    "interval-with-status.csv": "^200 rows: 144 events.* 56 censored",
    "count-column.csv": "^48 rows, which 'count' counts as 1,500 units: 18 events",
    "copied-rows.csv": "\n200 rows copy another row",
    "two-causes-no-censoring.csv": "^120 rows: 80 events.* 40 competing.* 0 censored",
    "row-per-possible-move.csv": "^257 rows:.* 54 censored.*\n2 covariates",
    "stay-ends-in-same-state.csv": "^251 rows:.* 73 censored",
    "recurrent-same-day.csv": "^310 rows: 230 events",
    "recurrent-roundoff.csv": "^264 rows: 184 events",
    "recurrent-death-column.csv": " 264 events.* 32 terminal events",
    "header-repeated.csv": "^80 rows: 51 events.*header, and skipped: rows 42[.]",
    "row-names-unquoted.csv": "^80 rows: 49 events.*identifiers.*: row names",
    "empty-date-mask.csv": "^80 rows: 48 events",
    "code-taken-for-subject.csv": "^120 rows: 78 events",
    "row-per-treatment.tsv": "^80 rows: 50 events",
    "summary-names-start-column.csv": r"^80 rows: 52 events \(died = filled in\)",
    "blank-line.csv": "^80 rows: 52 events",
}
# By file: an output column, and the value in cases.tsv that its mean must be within 0.04 of.
EXPECTED_MEANS = {
    "state-read-as-censored.csv": ("state_dead_900", 0.197),
    "interval-with-status.csv": ("survival_700", 0.38),
    "row-per-possible-move.csv": ("state_3_900", 0.606),
}
PREDICTED_FILES = [*EXPECTED_MEANS, "two-causes-no-censoring.csv", "recurrent-same-day.csv"]
# By design: a file and its options.
DESIGN_CASES = {
    "standard": ("blank-line.csv", ""),
    "interval": ("interval-with-status.csv", "--event status"),
    "recurrent": ("recurrent-death-column.csv", "--terminal-event death"),
    "multi-state": ("stay-ends-in-same-state.csv", ""),
}


def parse_options(text):
    """Return the keyword arguments of `read_cohort` for a command line, without --at."""
    words, options = shlex.split(text.replace("--recurrent", "--recurrent yes")), {}
    for flag, value in zip(words[::2], words[1::2], strict=True):
        options.setdefault("from_" if flag == "--from" else flag[2:].replace("-", "_"), []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in options.items() if name != "at"}


def get_resolved_options(file):
    return " ".join([CASE_OPTIONS[file], *EXPECTED_ADVICE.get(file, ())])


@pytest.fixture
def write_and_read(tmp_path):
    def read_table(table, options="--time days --event status"):
        table.to_csv(tmp_path / "cohort.csv", index=False)
        return read_cohort(tmp_path / "cohort.csv", **parse_options(options))

    return read_table


def test_every_case_has_an_expectation():
    assert set(CASE_OPTIONS.index) == {*EXPECTED_FINDINGS, "recalibrate-other-unit.csv"}


@pytest.mark.parametrize("file", EXPECTED_FINDINGS)
def test_case_is_read_after_following_the_advice(file):
    options = CASE_OPTIONS[file]
    for advice in EXPECTED_ADVICE.get(file, ()):
        with pytest.raises(SurvPFNError, match=re.escape(advice)):
            read_cohort(LAYOUTS / file, **parse_options(options))
        options += f" {advice}"
    source = read_cohort(LAYOUTS / file, **parse_options(options))
    assert re.search(EXPECTED_FINDINGS[file], "\n".join(source.findings), re.DOTALL)
    if source.options.recurrent:
        assert len(Recurrences.parse(source.y, source.entry, source.cohort.subject)) == len(source.x)
    if source.options.from_:
        assert len(Sojourns.parse(source.y, source.cohort.subject)) == len(source.x)


@pytest.mark.parametrize("file", PREDICTED_FILES)
def test_case_predictions_match_the_reference(file, tmp_path):
    assert_cli_succeeds("predict", LAYOUTS / file, *shlex.split(get_resolved_options(file)), "-o", tmp_path / "out.csv")
    predictions = pd.read_csv(tmp_path / "out.csv")
    assert np.isfinite(predictions.filter(regex="^(survival|incidence|count|state)_").to_numpy()).all()
    if file in EXPECTED_MEANS:
        column, expected = EXPECTED_MEANS[file]
        assert predictions[column].mean() == pytest.approx(expected, abs=0.04)


def test_recalibrate_rejects_another_time_unit(tmp_path):
    model, output_path = tmp_path / "base.model", tmp_path / "new.model"
    assert_cli_succeeds("fit", LAYOUTS / "base.csv", "--time", "days", "--event", "status", "-o", model)
    sample = LAYOUTS / "recalibrate-other-unit.csv"
    arguments = ["recalibrate", model, sample, "--time", "months", "--event", "status", "-o", output_path]
    assert "time unit" in assert_cli_fails(*arguments)
    assert not output_path.exists()
    assert_cli_succeeds(*arguments, "--keep", "months")
    assert_cli_succeeds("recalibrate", model, LAYOUTS / "blank-line.csv", "-o", tmp_path / "same-unit.model")
    assert_cli_succeeds("predict", model, "--new", LAYOUTS / "blank-line.csv", "-o", tmp_path / "out.csv")
    assert len(pd.read_csv(tmp_path / "out.csv")) == 80


def test_counted_units_give_one_prediction_per_row_of_the_file(tmp_path):
    table = pd.read_csv(LAYOUTS / "count-column.csv")
    table.loc[len(table)] = [60, 500, "Failed", 0]
    table.to_csv(tmp_path / "cohort.csv", index=False)
    options = shlex.split(get_resolved_options("count-column.csv"))
    assert_cli_succeeds("predict", tmp_path / "cohort.csv", *options, "-o", tmp_path / "out.csv")
    predictions = pd.read_csv(tmp_path / "out.csv")
    assert predictions["row"].tolist() == list(range(2, 51))
    # Two standard errors of the Kaplan-Meier estimate, with 13 events among about 1,100 units, are 0.007.
    assert np.average(predictions["survival_1200"], weights=table["count"]) == pytest.approx(0.988, abs=0.007)


def add_counts(table):
    """Return `table` with a count per subject, and the table that repeats each subject instead."""
    counted = table.assign(n=1 + pd.factorize(table["id"])[0] % 3)
    repeated = counted.loc[counted.index.repeat(counted["n"])]
    return counted, repeated.assign(id=repeated["id"] + repeated.groupby(level=0).cumcount().astype(str)).drop(
        columns="n"
    )


def load_design_case(design):
    if design == "visits":
        visits = pd.concat(
            [BASE.assign(day=0), BASE.assign(day=BASE.days // 2, marker=BASE.age / 50)], ignore_index=True
        )
        return visits, "--time days --event status --id id --visit day"
    file, extra_options = DESIGN_CASES[design]
    return pd.read_csv(LAYOUTS / file), f"{CASE_OPTIONS[file]} {extra_options}"


@pytest.mark.parametrize("design", [*DESIGN_CASES, "visits"])
def test_frequency_weights_equal_repeated_rows_and_share_a_fold(write_and_read, design):
    table, options = load_design_case(design)
    counted, repeated = add_counts(table)
    actual, expected = write_and_read(counted, f"{options} --frequency-weight n"), write_and_read(repeated, options)
    np.testing.assert_array_equal(actual.x.astype(object), expected.x.astype(object))
    pd.testing.assert_frame_equal(*(pd.DataFrame(source.y).reset_index(drop=True) for source in (actual, expected)))
    np.testing.assert_equal(actual.fit_arguments, expected.fit_arguments)
    for train, test in create_grouped_folds(actual):
        assert actual.x.index[train].intersection(actual.x.index[test]).empty


@pytest.mark.slow
@pytest.mark.parametrize("design", [*DESIGN_CASES, "visits"])
def test_commands_accept_frequency_weights(tmp_path, design):
    table, options = load_design_case(design)
    table = table[pd.factorize(table["id"])[0] < 80]
    add_counts(table)[0].to_csv(path := tmp_path / "cohort.csv", index=False)
    arguments = [path, *shlex.split(options), "--frequency-weight", "n"]
    assert_cli_succeeds("predict", *arguments, "-o", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["id"].tolist() == table["id"].unique().tolist()
    assert_cli_succeeds("validate", *arguments, "-o", tmp_path / "report.html")
    assert "159 units" in json.loads((tmp_path / "report.json").read_text())["cohort"]["findings"][0]


@pytest.mark.parametrize(
    ("count", "message"), [(-1, "negative"), (1.5, "not a whole number"), (np.nan, "missing count"), (1e12, "limit")]
)
def test_invalid_count_is_reported_with_its_column_and_row(write_and_read, count, message):
    with pytest.raises(SurvPFNError, match=f"column 'n', row 5: .*{message}"):
        write_and_read(
            BASE.assign(n=np.where(BASE.index == 3, count, 2)), "--time days --event status --frequency-weight n"
        )


def test_count_column_is_detected_by_its_values_or_in_an_aggregated_table(write_and_read):
    with pytest.raises(SurvPFNError, match="--frequency-weight z"):
        write_and_read(
            pd.read_csv(LAYOUTS / "count-column.csv").rename(columns={"count": "z"}), CASE_OPTIONS["count-column.csv"]
        )
    life_table = BASE.assign(days=BASE.days // 300 + 1).groupby(["arm", "days", "status"]).size().reset_index(name="n")
    with pytest.raises(SurvPFNError, match="--frequency-weight n"):
        write_and_read(life_table)


@pytest.mark.parametrize(("name", "low", "high"), [("N", 0, 4), ("weight", 50, 100), ("frequency", 1, 30)])
def test_covariate_with_an_ambiguous_name_is_not_a_count(write_and_read, name, low, high):
    assert name in write_and_read(BASE.assign(**{name: np.random.default_rng(0).integers(low, high, 80)})).x


def test_baseline_tumour_number_is_not_a_count(write_and_read):
    bladder = load_r_table("survival", "bladder2")
    assert "number" in write_and_read(bladder, "--recurrent --id id --entry start --time stop --event event").x
    assert "number" in write_and_read(bladder[bladder.enum == 1], "--time stop --event event").x


def test_exact_copies_share_a_fold_but_coincidences_are_not_reported(write_and_read):
    source = read_cohort(LAYOUTS / "copied-rows.csv", time="days", event="status")
    assert len(set(source.group)) == 250
    coarse = write_and_read(BASE[["arm", "status"]].assign(days=BASE.days // 300 + 1))
    assert len(set(coarse.group)) == 80


def test_endpoint_flag_is_detected_under_any_name_after_its_time_is_dropped(write_and_read):
    table = pd.read_csv(LAYOUTS / "endpoint-flag-left.csv").rename(columns={"rli": "u", "dmi": "v"})
    with pytest.raises(SurvPFNError, match="pass --drop u --drop v\n"):
        write_and_read(table, "--time os --event osi --drop rl --drop dm")


def test_follow_up_status_is_flagged_but_baseline_status_is_not(write_and_read):
    table = pd.read_csv(LAYOUTS / "endpoint-flag-left.csv")[["age", "os", "osi"]]
    is_positive = np.random.default_rng(0).random(300) < np.where(table.osi, 0.7, 0.3)
    for name in ("tumor_status", "person_neoplasm_cancer_status", "best_response", "StatusAtLastVisit"):
        with pytest.raises(SurvPFNError, match=f"--drop {name}"):
            write_and_read(table.assign(**{name: is_positive}), "--time os --event osi")
    for name in ("er_status", "performance_status", "prior_response"):
        assert name in write_and_read(table.assign(**{name: is_positive}), "--time os --event osi").x


def test_final_state_zero_is_a_state_only_if_declared(write_and_read):
    table, options = pd.read_csv(LAYOUTS / "state-read-as-censored.csv"), CASE_OPTIONS["state-read-as-censored.csv"]
    table["to"] = table["to"].replace("alive", "0")
    with pytest.raises(SurvPFNError, match="'0' may be a final state"):
        write_and_read(table, options)
    assert "0" in Sojourns.parse(write_and_read(table, f"{options} --censored-is ''").y).states
    assert write_and_read(table, f"{options} --censored-is 0").y["to"].isna().sum() == 91 + 68
    assert write_and_read(table.fillna("0"), options).y["to"].isna().sum() == 91 + 68


@pytest.mark.parametrize(
    ("row", "upper", "message"), [(0, np.nan, "row 2: '1' is an event"), (3, 800, "row 5: '0' means")]
)
def test_interval_status_must_agree_with_the_bounds(write_and_read, row, upper, message):
    table = pd.read_csv(LAYOUTS / "interval-with-status.csv")
    table["upper"] = table["upper"].mask(table.index == row, upper)
    with pytest.raises(SurvPFNError, match=message):
        write_and_read(table, "--lower lower --upper upper --event status")


RECURRENCES = pd.DataFrame({"id": [1, 1, 2, 2, 3], "days": [5, 9, 4, 7, 8], "status": [1, 1, 1, 0, 0]})
RECURRENT_OPTIONS = "--recurrent --id id --time days --event status"


@pytest.mark.parametrize("death", [[0, 1, 0, 1, 0], [1, 1, 1, 1, 0], ["", "dead", "", "dead", ""]])
def test_terminal_event_follows_a_recurrence_in_the_same_row(write_and_read, death):
    source = write_and_read(RECURRENCES.assign(death=death), f"{RECURRENT_OPTIONS} --terminal-event death")
    assert source.y["event"].tolist() == [1, 1, 2, 1, 2, 0]
    np.testing.assert_allclose(source.y["time"], [5, 9, 9, 4, 7, 8])
    assert Recurrences.parse(source.y, source.entry, source.cohort.subject).terminal_outcome.time.tolist() == [9, 7, 8]


@pytest.mark.parametrize(
    ("death", "message"),
    [
        ([1, 0, 0, 0, 0], "row 2: .* before the subject's last row"),
        ([0, 1, 0, np.nan, 0], "row 5: .* is missing"),
        ([0, 2, 0, 1, 0], "0/1"),
    ],
)
def test_invalid_terminal_flag_is_rejected(write_and_read, death, message):
    with pytest.raises(SurvPFNError, match=message):
        write_and_read(RECURRENCES.assign(death=death), f"{RECURRENT_OPTIONS} --terminal-event death")


def test_terminal_flag_is_detected_under_any_name(write_and_read):
    table = pd.read_csv(LAYOUTS / "recurrent-death-column.csv").rename(columns={"death": "z"})
    with pytest.raises(SurvPFNError, match="--terminal-event z"):
        write_and_read(table, CASE_OPTIONS["recurrent-death-column.csv"])


@pytest.mark.parametrize("entry_option", ["", "--entry since"])
def test_same_day_events_all_count(write_and_read, entry_option):
    table = RECURRENCES.assign(days=[5, 5, 4, 7, 8], since=[0, 5, 0, 4, 0])
    source = write_and_read(table, f"{RECURRENT_OPTIONS} {entry_option or '--drop since'}")
    outcome = Recurrences.parse(source.y, source.entry, source.cohort.subject).outcome
    assert estimate_mean_count(outcome)(5) == pytest.approx(1)  # three events among three subjects


def test_duplicated_recurrent_file_is_rejected(write_and_read):
    with pytest.raises(SurvPFNError, match="3 of the 6 events repeat"):
        write_and_read(RECURRENCES.loc[RECURRENCES.index.repeat(2)], RECURRENT_OPTIONS)


def test_repeated_patient_is_detected_beside_a_unique_sample_identifier(write_and_read):
    table = BASE.rename(columns={"id": "case_id"}).assign(patient_id=np.arange(80) // 2)
    with pytest.raises(SurvPFNError, match="the same 'patient_id'"):
        write_and_read(table)


@pytest.mark.parametrize(("column", "code"), [("marker", "n=?"), ("log=2", "x"), ("log=2", "a=b")])
def test_suggested_missing_option_works_with_an_equals_sign(write_and_read, column, code):
    table = BASE.drop(columns="marker").assign(**{column: BASE.marker.astype(object).mask(BASE.index == 3, code)})
    with pytest.raises(SurvPFNError) as error:
        write_and_read(table)
    advice = re.search(r"--missing ('[^']*'|\S*[^\s.])", str(error.value))[0]
    assert write_and_read(table, f"--time days --event status {advice}").x[column].isna().sum() == 1
