"""Reading cohort files: formats, spellings, event coding and the audit."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from helpers import CASES_DIRECTORY, CLEAN_COHORT_OPTIONS, assert_cli_succeeds, invoke_cli
from hypothesis import given
from hypothesis import strategies as st

from survpfn import SurvPFNError, read_cohort
from survpfn.data.cells import dates, numbers
from survpfn.data.datasets.survset import load_cohort

TABLE = pd.read_csv(CASES_DIRECTORY / "clean.csv", dtype={"id": str})
DATED_TABLE = pd.read_csv(
    CASES_DIRECTORY / "dates.csv", dtype={"id": str}, parse_dates=["enrolled", "last_seen"], dayfirst=True
)
DATE_OPTIONS = {"time": None, "start": "enrolled", "end": "last_seen"}


@pytest.fixture
def read_as_csv(tmp_path):
    def write_and_read(table, csv_options=None, **options):
        table.to_csv(tmp_path / "cohort.csv", index=False, **(csv_options or {}))
        return read_cohort(tmp_path / "cohort.csv", **{"time": "days", "event": "status", "id": "id"} | options)

    return write_and_read


def assert_equals_clean_cohort(source):
    expected = read_cohort(CASES_DIRECTORY / "clean.csv", time="days", event="status", id="id")
    pd.testing.assert_frame_equal(
        source.x.reset_index(drop=True), expected.x.reset_index(drop=True), check_categorical=False
    )
    np.testing.assert_array_equal(source.y, expected.y)
    assert source.rows.identifiers["id"].tolist() == TABLE["id"].tolist()


@pytest.mark.parametrize(
    "case", pd.read_csv(CASES_DIRECTORY / "cases.tsv", sep="\t").to_dict("records"), ids=lambda case: case["file"]
)
def test_predict_accepts_or_rejects_each_case_file(case, tmp_path):
    output_path = tmp_path / "out.csv"
    result = invoke_cli(
        "predict", CASES_DIRECTORY / case["file"], *case["options"].split(), "--at", "365,730", "-o", output_path
    )
    if case["expect"] == "refused":
        assert result.exit_code == 1
        assert case["naming"] in result.stderr
        assert not list(tmp_path.iterdir())
        return
    predicted = pd.read_csv(output_path)[["risk", "survival_365", "survival_730"]]
    assert len(predicted) == 80
    assert np.isfinite(predicted.to_numpy()).all()
    assert "47 events" in result.stdout
    if case["expect"] == "same":
        assert_cli_succeeds(
            "predict",
            CASES_DIRECTORY / "clean.csv",
            *CLEAN_COHORT_OPTIONS,
            "--at",
            "365,730",
            "-o",
            tmp_path / "clean.csv",
        )
        assert output_path.read_text() == (tmp_path / "clean.csv").read_text()


def write_workbook(table, path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"About": ["Exported"]}).to_excel(writer, sheet_name="notes")
        table.to_excel(writer, sheet_name="data", index=False, startrow=2, startcol=1)


WRITERS = {
    "tsv": lambda table, path: table.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "xlsx": write_workbook,
    "parquet": lambda table, path: table.set_index("id").to_parquet(path),
    "dta": pyreadstat.write_dta,
    "sav": pyreadstat.write_sav,
    "xpt": pyreadstat.write_xport,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_file_format_gives_the_same_cohort(tmp_path, suffix):
    for table, options in ((TABLE, {"time": "days"}), (DATED_TABLE, DATE_OPTIONS)):
        WRITERS[suffix](table, str(tmp_path / f"cohort.{suffix}"))
        assert_equals_clean_cohort(read_cohort(tmp_path / f"cohort.{suffix}", event="status", id="id", **options))


def test_value_labels_determine_the_event_coding(tmp_path):
    labels = {"status": {1: "Dead", 2: "Alive"}}
    pyreadstat.write_sav(TABLE.assign(status=2 - TABLE.status), str(tmp_path / "c.sav"), variable_value_labels=labels)
    assert_equals_clean_cohort(read_cohort(tmp_path / "c.sav", time="days", event="status", id="id"))


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "dta", "sas7bdat", "csv", "pdf"])
def test_error_for_a_corrupt_file_contains_its_name(tmp_path, suffix):
    (tmp_path / f"cohort.{suffix}").write_bytes(b"\x01\x02 nonsense")
    with pytest.raises(SurvPFNError, match=f"cohort.{suffix}"):
        read_cohort(tmp_path / f"cohort.{suffix}", time="days", event="status")


@pytest.mark.parametrize(
    ("table", "csv_options"),
    [
        (TABLE.assign(days=TABLE.days.map("{:,}".format)), {}),
        (TABLE.assign(days=TABLE.days.map("{:,}".format).str.replace(",", ".")), {"sep": ";", "decimal": ","}),
        (TABLE.assign(status=TABLE.status == 1), {"sep": "|", "encoding": "utf-8-sig", "lineterminator": "\r"}),
        (TABLE.assign(status=TABLE.status.map({1: " YES", 0: "no "})).rename(columns={"days": " Days"}), {}),
        (TABLE.assign(status=TABLE.status.astype(float)), {"na_rep": "N/A", "quoting": 1}),
    ],
)
def test_csv_dialects_give_the_same_cohort(read_as_csv, table, csv_options):
    assert_equals_clean_cohort(read_as_csv(table, csv_options))


@pytest.mark.parametrize("text_format", ["%Y-%m-%d", "%m/%d/%Y", "%d.%m.%y", "%d%b%Y", "%B %d, %Y", "%Y/%m/%d 08:30"])
def test_date_formats_give_the_same_cohort(read_as_csv, text_format):
    assert_equals_clean_cohort(read_as_csv(DATED_TABLE, {"date_format": text_format}, **DATE_OPTIONS))


def test_ambiguous_date_order_or_decimal_mark_requires_an_option(read_as_csv):
    ambiguous_dates = DATED_TABLE.assign(enrolled="01/02/2015", last_seen=[f"0{i % 9 + 1}/03/2016" for i in range(80)])
    with pytest.raises(SurvPFNError, match="--dates dmy"):
        read_as_csv(ambiguous_dates, **DATE_OPTIONS)
    assert read_as_csv(ambiguous_dates, **DATE_OPTIONS, dates="dmy").y["time"][0] == 394
    with_thousands_separator = TABLE.drop(columns="marker").assign(days=(TABLE.days + 1000).map("{:,}".format))
    with pytest.raises(SurvPFNError, match="--decimal"):
        read_as_csv(with_thousands_separator)
    assert read_as_csv(with_thousands_separator, decimal=".").y["time"][0] == 1216


@given(st.floats(-1e9, 1e9), st.sampled_from(["{:.2f}", "{:,.2f}", "{:.4e}"]))
def test_numbers_round_trip_with_either_decimal_mark(value, text_format):
    text = text_format.format(value)
    expected = float(text.replace(",", ""))
    assert numbers.parse_candidates(text)["."] == expected
    assert numbers.parse_candidates(text.translate(str.maketrans(",.", ".,")))[","] == expected


@given(st.dates(pd.Timestamp("1900").date(), pd.Timestamp("2100").date()))
def test_dates_round_trip_in_either_order(day):
    assert dates.parse_candidates(f"{day:%d/%m/%Y}")["dmy"].date() == day
    assert dates.parse_candidates(f"{day:%m-%d-%Y}")["mdy"].date() == day


@pytest.mark.parametrize(
    ("labels", "name", "options", "expected"),
    [
        (["no", "yes"], "alive", {}, "--event-is"),
        (["0", "1"], "censored", {}, "--event-is"),
        (["Alive", "Dead"], "censor", {}, [0, 1]),
        (["1:Dead", "2:Alive"], "status", {}, [1, 0]),
        (["not dead", "dead"], "status", {}, "--event-is"),
        (["0", "1", "2"], "status", {}, "--competing"),
        (["0", "1", "2"], "status", {"event_is": 1}, "open what '2' means"),
        (["alive", "relapse", "dead"], "status", {}, "--competing"),
        (["relapse", "dead"], "status", {"event_is": "relapse"}, "open what 'dead' means"),
        (["0", "1", "2"], "status", {"event_is": 2, "competing": 1}, [0, 2, 1]),
        (["0", "1", "2"], "status", {"event_is": [1, 2]}, [0, 1, 1]),
        (["0", "1", "2"], "status", {"event_is": 1, "censored_is": 2}, [0, 1, 0]),
        (["0", "1"], "status", {"event_is": 7}, "No label there is '7'"),
    ],
)
def test_event_labels_are_coded_or_require_an_option(read_as_csv, labels, name, options, expected):
    table = TABLE.drop(columns="status").assign(**{name: np.resize(labels, 80)})
    if isinstance(expected, str):
        with pytest.raises(SurvPFNError, match=expected):
            read_as_csv(table, event=name, **options)
    else:
        assert read_as_csv(table, event=name, **options).y["event"][: len(labels)].tolist() == expected


@pytest.mark.parametrize(
    "leak",
    [
        np.log1p(TABLE.days),
        TABLE.days // 365,
        DATED_TABLE.last_seen.where(TABLE.status == 1),
        TABLE.age + TABLE.days / 365,
        TABLE.status.map({0: "alive", 1: "dead"}),
        pd.Series(np.resize(["heart", "cancer", "other"], 80)).where(TABLE.status == 1),
    ],
)
def test_leaking_column_requires_drop_or_keep(read_as_csv, leak):
    table = TABLE.assign(extra=leak)
    with pytest.raises(SurvPFNError, match=r"(?s)'extra'.*--drop"):
        read_as_csv(table)
    assert_equals_clean_cohort(read_as_csv(table, drop="extra"))
    assert "extra" in read_as_csv(table, keep="extra").x


@pytest.mark.parametrize(
    ("name", "leaks"), [("mgus", ["num_pctime", "fac_pcdx"]), ("flchain", ["fac_chapter"]), ("GBSG2", []), ("Z243", [])]
)
def test_audit_of_real_cohorts_reports_only_true_leaks(read_as_csv, name, leaks):
    cohort = load_cohort(name)
    table = cohort.x.assign(days=cohort.outcome.time, status=cohort.outcome.event)
    if leaks:
        with pytest.raises(SurvPFNError, match=leaks[0]):
            read_as_csv(table, id=None)
    assert len(read_as_csv(table, id=None, drop=leaks).x) == len(table)


def test_identifiers_are_kept_and_rows_without_outcome_are_reported(read_as_csv):
    table = TABLE.assign(nr=range(80), initials=[f"P.{i}." for i in range(80)], days=TABLE.days.mask(TABLE.index == 3))
    source = read_as_csv(table, id=None)
    assert source.rows.identifiers.columns.tolist() == ["id", "nr", "initials"]
    assert len(source.x) == 79
    assert "1 rows have no outcome and teach nothing: rows 5." in source.findings


def test_repeated_subjects_require_an_option(read_as_csv):
    repeated_subjects = TABLE.assign(id=np.arange(80) // 2)
    with pytest.raises(SurvPFNError, match=r"Rows .* same 'id'.*--entry"):
        read_as_csv(repeated_subjects)
    with pytest.raises(SurvPFNError, match="overlap"):
        read_as_csv(repeated_subjects.assign(since=0.5), entry="since")
    assert len(set(read_as_csv(repeated_subjects, id=None, group="id").group)) == 40


def test_genotype_levels_are_case_sensitive(read_as_csv):
    assert read_as_csv(TABLE.assign(gene=np.resize(["AA", "Aa", "aa"], 80))).x["gene"].nunique() == 3


def test_row_with_an_extra_cell_is_rejected(tmp_path):
    (tmp_path / "c.csv").write_text((CASES_DIRECTORY / "clean.csv").read_text().replace("0003,72,0.66", "0003,72,0,66"))
    with pytest.raises(SurvPFNError, match="row 4 has more cells"):
        read_cohort(tmp_path / "c.csv", time="days", event="status")
