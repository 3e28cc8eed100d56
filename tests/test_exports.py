"""File layouts exported by registries, trials and statistics packages. All contain the 80 subjects of base.csv."""

import re
import shlex
import zipfile

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import rdata
from helpers import CASES_DIRECTORY, assert_cli_fails, assert_cli_succeeds, simulate_cohort

from survpfn import SurvPFN, SurvPFNError, read_cohort
from survpfn.data import limits
from survpfn.data.cohort import files
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.new_rows import concatenate_chunks, read_new_chunks
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.schema import Column

EXPORTS = CASES_DIRECTORY / "exports"
CASE_TABLE = pd.read_csv(EXPORTS / "cases.tsv", sep="\t")
BASE = pd.read_csv(EXPORTS / "base.csv")
DEAD = BASE.status == 1
ENTERED = pd.Timestamp("2014-01-01") + pd.to_timedelta(np.arange(80) * 37 % 900, "D")
DATED = BASE.drop(columns="days").assign(entered=ENTERED, left=ENTERED + pd.to_timedelta(BASE.days, "D"))
DATE_OPTIONS = {"time": None, "start": "entered", "end": "left"}

# By file: the substrings that the error message must contain, and those that it must not.
EXPECTED_ERRORS = {
    "two-time-columns.csv": (["alive", "days_to_death", "--time-if-censored days_to_last_contact"], []),
    "second-endpoint.csv": (["--drop OS_MONTHS --drop OS_STATUS"], []),
    "placeholder-end-date.csv": (["9999-12-31"], ["is before"]),
    "two-endpoints-stacked.csv": (["--where PARAMCD=OS"], ["--group"]),
    "no-event-column.csv": (["--event COL", "--end-if-censored", "still active"], []),
    "status-with-unknown.csv": (["--missing status=9"], []),
    "several-negative.csv": (["row 6", "11 ('-1')", "35 ('-20')", "3 rows"], []),
    "column-with-spaces.csv": (["--categorical 'Tumour Size'"], []),
}
# By file: the options that resolve its error, and the row and event counts. Other files have 80 rows and 43 events.
RESOLVING_OPTIONS = {
    "two-time-columns.csv": ("--time-if-censored days_to_last_contact", 80, 43),
    "second-endpoint.csv": ("--drop OS_MONTHS --drop OS_STATUS", 80, 62),
    "two-endpoints-stacked.csv": ("--where PARAMCD=OS", 80, 43),
    "no-event-column.csv": ("--end-if-censored 2022-12-31", 80, 43),
    "status-with-unknown.csv": ("--missing status=9", 76, 41),
    "column-with-spaces.csv": ("--categorical 'Tumour Size'", 80, 43),
    "quoted-dashes.tsv": ("", 78, 42),
}
FILES_WITH_OTHER_TIMES = ("second-endpoint.csv", "no-event-column.csv", "same-day-death.csv")
EXTRA_COLUMNS = {"blanks-mostly.csv": "size_mm", "blanks-few.csv": "size_mm", "column-with-spaces.csv": "tumour size"}
COMMANDS = [(row.file, row.options) for row in CASE_TABLE.itertuples() if not row.options.startswith("Python")]


def parse_options(options):
    """Return the keyword arguments of `read_cohort` for a command-line string."""
    words, values_by_name = shlex.split(options), {}
    for flag, value in zip(words[::2], words[1::2], strict=True):
        values_by_name.setdefault(flag[2:].replace("-", "_"), []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in values_by_name.items() if name != "new"}


def assert_matches_base(source):
    assert source.x.columns.tolist() == ["age", "marker", "arm"]
    np.testing.assert_array_equal(source.x.astype(object), BASE[["age", "marker", "arm"]])
    np.testing.assert_array_equal(source.y["time"], BASE.days)
    np.testing.assert_array_equal(source.y["event"], DEAD)


@pytest.fixture
def write_and_read(tmp_path):
    def read_content(content, name="cohort.csv", **options):
        if content is not None:
            (tmp_path / name).write_text(content if isinstance(content, str) else content.to_csv(index=False), "utf-8")
        return read_cohort(tmp_path / name, **{"time": "days", "event": "status"} | options)

    return read_content


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        (BASE.age, [-999]),
        (BASE.age, [999]),
        (BASE.age, [-1, -1]),
        (BASE.age, [997, 998, 999]),
        (BASE.age + 0.5, [999.9]),
        (BASE.age**3, [-99]),
        (BASE.age - 60, [-9999]),
        (BASE.age % 2, [9, 9]),
        (BASE.age % 5, [-9, -8, -9]),
        (BASE.age % 4 + 1, [99, 88, 99]),
    ],
)
def test_undeclared_missing_value_code_raises(write_and_read, values, codes):
    coded = BASE.assign(lab=values.astype(float))
    coded.loc[: len(codes) - 1, "lab"] = codes
    with pytest.raises(SurvPFNError, match=r"column 'lab', row 2: .* like a code .*--keep lab") as error_info:
        write_and_read(coded)
    suggested_codes = re.findall(r"--missing '?(lab=-?\d+(?:\.\d+)?)", str(error_info.value))
    np.testing.assert_array_equal(
        write_and_read(coded, missing=suggested_codes).x.lab, coded.lab.mask(coded.index < len(codes))
    )
    np.testing.assert_array_equal(write_and_read(coded, keep="lab").x.lab, coded.lab)


@pytest.mark.parametrize(
    "values",
    [
        np.arange(80) % 10,
        np.arange(80) % 4 - 1,
        np.arange(80) % 19 - 9,
        np.append(BASE.age[2:].clip(upper=90), [99, 99]),
        np.append(np.arange(79) % 3, 9),
        np.append(np.arange(78) % 30, [1000, 1000]),
    ],
)
def test_in_range_values_are_not_missing_value_codes(write_and_read, values):
    np.testing.assert_array_equal(write_and_read(BASE.assign(lab=values)).x.lab, values)


def test_wide_count_table_raises_only_for_long_codes(write_and_read):
    counts = pd.DataFrame(np.random.default_rng(0).poisson(0.5, (80, 400))).add_prefix("gene")
    counts.loc[:1, "gene7"] = 99
    assert write_and_read(BASE.join(counts)).x.gene7.max() == 99
    counts.loc[5, "gene300"] = -999
    with pytest.raises(SurvPFNError, match="--missing gene300=-999"):
        write_and_read(BASE.join(counts))


@pytest.mark.parametrize(("file", "options"), [case for case in COMMANDS if case[0] in EXPECTED_ERRORS])
def test_invalid_export_fails_with_the_option_to_pass(file, options, tmp_path):
    message = assert_cli_fails("predict", EXPORTS / file, *options.split(), "-o", tmp_path / "out.csv")
    expected, unexpected = EXPECTED_ERRORS[file]
    assert all(text in message for text in expected), message
    assert not any(text in message for text in unexpected), message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "options"), [case for case in COMMANDS if case[0] in RESOLVING_OPTIONS or case[0] not in EXPECTED_ERRORS]
)
def test_valid_export_matches_the_base_cohort(file, options):
    extra_options, row_count, event_count = RESOLVING_OPTIONS.get(file, ("", 80, 43))
    source = read_cohort(EXPORTS / file, **parse_options(f"{options} {extra_options}"))
    assert len(source.x) == row_count
    assert source.y["event"].sum() == event_count
    assert len(source.rows.x) == 80
    x = source.x.rename(columns=str.lower)
    assert x.columns.tolist() == ["age", "marker", "arm", *filter(None, [EXTRA_COLUMNS.get(file)])]
    assert (x.drop(columns=["arm", "tumour size"], errors="ignore").dtypes == np.float64).all()
    assert np.nanmedian(np.abs(x.age - BASE.age[source.has_outcome].to_numpy())) == 0
    if file not in FILES_WITH_OTHER_TIMES:
        np.testing.assert_array_equal(source.y["time"], BASE.days[source.has_outcome])


def test_file_specific_values_are_preserved(tmp_path):
    def read_export(file, **options):
        return read_cohort(EXPORTS / file, **{"time": "days", "event": "status"} | options)

    assert read_export("blanks-mostly.csv").x.size_mm.isna().mean() > 0.5
    assert read_export("partly-labelled.sav").x.age.isna().sum() == 3
    assert read_export("biobank-eid.csv").rows.identifiers.columns.tolist() == ["eid"]
    assert read_export("r-row-names.tsv").rows.identifiers.iloc[:, 0].tolist() == BASE.id.tolist()
    assert read_export("same-day-death.csv", **DATE_OPTIONS).y["time"][2] == 0
    assert_matches_base(read_export("redcap-two-events.csv", id="record_id"))
    file, output_path = EXPORTS / "hash-lines-new.txt", tmp_path / "out.csv"
    assert_cli_succeeds("predict", file, "--time", "OS_DAYS", "--event", "OS_STATUS", "--new", file, "-o", output_path)
    assert pd.read_csv(output_path).PATIENT_ID.tolist() == BASE.id.tolist()


def test_data_frame_exports_fit_or_raise():
    assert CASE_TABLE.options.str.startswith("Python").sum() == 3
    table = pd.read_csv(EXPORTS / "numbers-with-blank-space.csv")
    x, y = table[["age", "marker", "arm"]], pd.DataFrame({"event": DEAD, "time": BASE.days})
    assert "age" in SurvPFN().fit(x, y).schema_.numeric_names
    with pytest.raises(SurvPFNError, match="CNSR"):
        SurvPFN().fit(x, pd.read_csv(EXPORTS / "censor-flag-python.csv")[["CNSR", "days"]].to_records(index=False))
    with pytest.raises(SurvPFNError, match=r"\.dt\.days"):
        SurvPFN().fit(x, y.assign(time=pd.to_timedelta(BASE.days, "D")))


def format_csv_lines(table=BASE, **options):
    return table.to_csv(index=False, **options).splitlines(keepends=True)


HEADER, *BODY = format_csv_lines()
LAYOUTS = {
    "units": [HEADER, ",years,ng/mL,,days,0/1\n", *BODY],
    "units in brackets": [HEADER, ",(y),[mg],,(d),\n", *BODY],
    "labels below": [HEADER, "Patient,Age,Marker,Arm,Follow-up,Died\n", *BODY],
    "labels above": ["Patient,Age at entry,Marker level,Study arm,Follow-up,Died\n", HEADER, *BODY],
    "groups above": [",Baseline,,,Outcome,\n", HEADER, *BODY],
    "comments": ["# days, status: see the protocol\n", "#\n", HEADER, *BODY],
    "commented header": ["# exported\n", "#" + HEADER, *BODY],
    "means and totals": [HEADER, *BODY, "Mean,64.2,1.3,,518,0.54\n", "TOTAL:,,,,41459,43\n"],
    "unlabelled total": [HEADER, *BODY, "\n", f",,,,{BASE.days.sum()},43\n"],
    "counted total": [HEADER, *BODY, f"Total (n = 80),,,,{BASE.days.sum()},\n"],
    "footnote": [HEADER, *BODY, "\n", "Source: the registry as of 2024\n"],
    "separator line": ["sep=;\n", *format_csv_lines(sep=";", decimal=",")],
    "aligned": BASE.to_string(index=False) + "\n",
    "R's write.table": ['"age" "marker" "arm" "days" "status"\n', *format_csv_lines(sep=" ", quoting=2)[1:]],
    "R's write.csv": [
        '"","age","marker","arm","days","status"\n',
        *format_csv_lines(BASE.assign(id=BASE.index + 1))[1:],
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_header_and_footer_layout_matches_the_base_cohort(write_and_read, layout):
    assert_matches_base(write_and_read("".join(LAYOUTS[layout]), "cohort.txt"))


def test_duplicate_column_names_raise(write_and_read):
    with pytest.raises(SurvPFNError, match="two columns named 'age'"):
        write_and_read(BASE.rename(columns={"marker": "age"}))


def test_archives_and_r_files_match_the_base_cohort(write_and_read, tmp_path):
    with zipfile.ZipFile(tmp_path / "c.zip", "w") as archive:
        archive.write(EXPORTS / "base.csv", "export/base.csv")
        archive.writestr("__MACOSX/export/._base.csv", "\0")
    BASE.to_csv(tmp_path / "c.tsv.xz", sep="\t", index=False)
    # rdata cannot write pandas' string dtype, in values or in labels.
    table = BASE.astype({"id": object, "arm": object}).set_axis(BASE.columns.astype(object), axis=1)
    arm_dtype = pd.CategoricalDtype(pd.Index(sorted(set(BASE.arm)), object))
    rdata.write_rds(tmp_path / "c.rds", table.astype({"arm": arm_dtype}))
    rdata.write_rda(tmp_path / "c.RData", {"other": table[["id"]], "cohort": table})
    for name in ("c.zip", "c.tsv.xz", "c.rds", "c.RData"):
        assert_matches_base(write_and_read(None, name))


@pytest.mark.parametrize("date_format", ["%Y%m%d", "%d%b%Y:%H:%M:%S", "%d-%b-%y", "%Y-%m-%dT%H:%M:%SZ"])
def test_date_formats_give_the_base_times(write_and_read, date_format):
    assert_matches_base(write_and_read(DATED.to_csv(index=False, date_format=date_format), **DATE_OPTIONS))


@pytest.mark.parametrize("display_format", ["%d", "%dD_m_Y", "%tdDD/NN/CCYY", "%-td"])
def test_stata_date_formats_give_the_base_times(write_and_read, tmp_path, display_format):
    days = {name: (DATED[name] - pd.Timestamp("1960")).dt.days for name in ("entered", "left")}
    pyreadstat.write_dta(
        DATED.assign(**days), str(tmp_path / "c.dta"), variable_format=dict.fromkeys(days, display_format)
    )
    assert_matches_base(write_and_read(None, "c.dta", **DATE_OPTIONS))


@pytest.mark.parametrize("column", ["entered", "left"])
@pytest.mark.parametrize("date", ["1900-01-01", "1899-12-30", "2099-12-31", "9999-12-31", "2099-09-09", "0001-01-01"])
def test_placeholder_date_raises_until_declared_missing(write_and_read, column, date):
    table = DATED.assign(**{column: DATED[column].dt.strftime("%Y-%m-%d").mask(BASE.index < 2, date)})
    with pytest.raises(SurvPFNError, match=f"placeholder.*--missing {column}={date}"):
        write_and_read(table, **DATE_OPTIONS)
    assert len(write_and_read(table, **DATE_OPTIONS, missing=f"{column}={date}").x) == 78


def test_status_dependent_missing_times_require_a_censoring_column(write_and_read):
    dated = DATED.assign(left=DATED.left.where(DEAD), seen=DATED.left.mask(DEAD, DATED.entered))
    with pytest.raises(SurvPFNError, match="--end-if-censored seen"):
        write_and_read(dated, **DATE_OPTIONS)
    assert_matches_base(write_and_read(dated, **DATE_OPTIONS, end_if_censored="seen"))
    with pytest.raises(SurvPFNError, match="43 of the 43 rows with the status '1'"):
        write_and_read(BASE.assign(days=BASE.days.mask(DEAD)))
    with pytest.raises(SurvPFNError, match="Excluding them would bias"):
        write_and_read(BASE.assign(days=BASE.days.mask(~DEAD & (BASE.index % 2 == 0))))


def test_file_wide_missing_codes_do_not_mask_plausible_times(write_and_read):
    source = write_and_read(BASE.assign(age=BASE.age.mask(BASE.index < 3, 92), marker=-999), missing=[92, "-999.0"])
    assert source.x.age.isna().tolist() == ((BASE.index < 3) | (BASE.age == 92)).tolist()
    assert "marker" not in source.x
    assert source.y["time"][0] == 92


def test_scale_with_labelled_extremes_is_numeric(write_and_read, tmp_path):
    table, labels = BASE.assign(pain=BASE.index % 11), {"pain": {0: "No pain", 10: "Worst pain"}}
    pyreadstat.write_sav(table, str(tmp_path / "c.sav"), variable_value_labels=labels)
    np.testing.assert_array_equal(write_and_read(None, "c.sav").x.pain, table.pain)


@pytest.mark.parametrize("name", ["CustomerId", "f.eid", "SEQN", "PatientNumber", "SUBJID", "case_submitter_id", "nhs"])
def test_numeric_identifiers_are_not_covariates(write_and_read, name):
    numbers = np.random.default_rng(0).choice(8000, 80, replace=False) + (10**9 if name == "nhs" else 1000)
    assert_matches_base(write_and_read(BASE.assign(id=numbers).rename(columns={"id": name})))


def test_one_error_reports_all_invalid_columns(write_and_read):
    invalid = BASE.astype(object).assign(months=BASE.days / 30)
    invalid.loc[3, "age"], invalid.loc[5, "marker"] = "6O", "1.2.3"
    with pytest.raises(SurvPFNError, match=r"(?s)'6O'.*'1\.2\.3'.*--drop months"):
        write_and_read(invalid)
    invalid.loc[7, "days"], invalid.loc[9, "status"] = -1, 7
    with pytest.raises(SurvPFNError, match=r"(?s)'7'.*'-1' is negative.*'6O'"):
        write_and_read(invalid)


def test_visits_are_not_counted_as_patients(write_and_read):
    visits = pd.concat([BASE.assign(day=0), BASE.assign(day=BASE.days // 2, marker=BASE.marker + 1)])
    for options in ({"group": "id", "keep": "day"}, {"id": "id"}, {}):
        with pytest.raises(SurvPFNError, match=r"86 events would be counted for 43.*--visit day"):
            write_and_read(visits, **options)
    assert_matches_base(write_and_read(visits, where="day=0"))


def test_stacked_endpoints_are_detected_by_time_order(write_and_read):
    stacked = pd.concat([BASE.assign(kind="death"), BASE.assign(kind="relapse", days=BASE.days // 2, status=1)])
    with pytest.raises(SurvPFNError, match="--where kind=death"):
        write_and_read(stacked, group="id")
    assert_matches_base(write_and_read(stacked, where="kind=death"))


def test_repeated_subjects_are_detected_without_an_identifier(write_and_read):
    visits = pd.concat([BASE.assign(day=0), BASE.assign(day=1)])
    for table, options in ((visits, {"drop": "id"}), (visits.rename(columns={"id": "who"}), {})):
        with pytest.raises(SurvPFNError, match="repeat one outcome"):
            write_and_read(table, **options)
    with pytest.raises(SurvPFNError, match="--where PARAMCD=OS"):
        write_and_read(
            pd.concat([BASE.assign(PARAMCD=code) for code in ("OS", "PFS")]).drop(columns="id"), drop="PARAMCD"
        )
    with pytest.raises(SurvPFNError, match="3 subjects have such rows"):
        write_and_read(pd.concat([BASE, BASE[:3]]))


@pytest.mark.parametrize("event_label", [1, "Dead"])
def test_status_without_censored_rows_requires_censored_is(write_and_read, event_label):
    table = BASE.assign(status=pd.Series(event_label, BASE.index).where(DEAD))
    with pytest.raises(SurvPFNError, match=r"37 rows have a time but no status.*--censored-is ''"):
        write_and_read(table)
    assert_matches_base(write_and_read(table, censored_is=""))


def test_missing_value_codes_in_the_time_column_raise(write_and_read):
    zeros = BASE.assign(days=BASE.days.where(DEAD, 0), other=BASE.days.mask(DEAD, 0))
    with pytest.raises(SurvPFNError, match="--time-if-censored other"):
        write_and_read(zeros)
    assert_matches_base(write_and_read(zeros, time_if_censored="other"))
    with pytest.raises(SurvPFNError, match="--missing days=9999"):
        write_and_read(BASE.assign(days=BASE.days.mask(BASE.index < 2, 9999)))


def test_yyyymmdd_numbers_are_audited_as_dates(write_and_read):
    with pytest.raises(SurvPFNError, match="pass --drop b\n"):
        write_and_read(BASE.assign(a=ENTERED.strftime("%Y%m%d"), b=DATED.left.dt.strftime("%Y%m%d")))


def test_chunked_read_equals_single_read(write_and_read, tmp_path, monkeypatch):
    """Only the last chunks contain a missing-value marker in `age` and a date that determines the date order."""
    days = ["01/02/2015"] * 79 + ["13/02/2015"]
    unchunked = write_and_read(
        BASE.assign(age=BASE.age.astype(object).mask(BASE.index == 75, "-"), seen=days, code=BASE.index % 2)
    )
    monkeypatch.setattr(files, "CELLS_PER_CHUNK", 1)
    monkeypatch.setattr(files, "MIN_ROWS_PER_CHUNK", 7)
    pd.testing.assert_frame_equal(write_and_read(None).x, unchunked.x)
    columns = [Column(name, kind) for name, kind in unchunked.kinds.items()]
    chunks = list(read_new_chunks(tmp_path / "cohort.csv", CohortOptions(), columns))
    assert len(chunks) == 12
    assert concatenate_chunks(iter(chunks)).identifiers.id.tolist() == BASE.id.tolist()
    pd.testing.assert_frame_equal(concatenate_chunks(iter(chunks)).x, unchunked.x.astype({"arm": "str"}))


def test_wide_file_shares_memory_between_table_and_covariates(write_and_read):
    genes = pd.DataFrame(np.random.default_rng(0).poisson(3, (80, 12_000))).add_prefix("ENSG0000000")
    source = write_and_read(pd.concat([BASE, genes.assign(ENSG00000007=0)], axis=1))
    np.testing.assert_array_equal(source.x.iloc[:, 3:], genes.drop(columns="ENSG00000007"))
    assert np.shares_memory(source.x["ENSG00000009"], source.reader.table.cells["ENSG00000009"])


def test_row_limit_is_checked_before_parsing(write_and_read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 500)
    with pytest.raises(SurvPFNError, match="The limits are 500 rows"):
        write_and_read("".join([HEADER, *BODY * 10, 'a row that would not parse,"\n']))


def test_january_first_among_few_dates_is_not_a_placeholder(write_and_read):
    assert "started" in write_and_read(BASE.assign(started=np.where(BASE.index % 9, "2000-01-01", "2011-01-02"))).x


def test_long_text_identifier_is_detected_without_parsing_every_cell(write_and_read, monkeypatch):
    x, y = simulate_cohort(2500)
    table = x.assign(days=y["time"], status=y["event"], token=[f"k{index:x}z" for index in range(2500)])
    parsed_columns, read_column = [], ColumnReader.read_column

    def record_column(reader, name, *arguments, **keywords):
        parsed_columns.append(name)
        return read_column(reader, name, *arguments, **keywords)

    monkeypatch.setattr(ColumnReader, read_column.__name__, record_column)
    assert write_and_read(table).rows.identifiers.columns.tolist() == ["token"]
    assert "arm" in parsed_columns
    assert "token" not in parsed_columns


def test_audit_does_not_depend_on_the_numpy_error_state(write_and_read):
    """The probability that `group` has only events underflows."""
    rng = np.random.default_rng(0)
    status = np.arange(4000) % 2
    table = pd.DataFrame(
        {"days": rng.integers(1, 900, 4000), "status": status, "group": status * rng.binomial(1, 0.7, 4000)}
    )
    with np.errstate(all="raise"), pytest.raises(SurvPFNError, match="--drop group"):
        write_and_read(table)
