"""The file reader's handling of irregular layouts and size limits, and its effect on the calling process."""

import csv
import gzip
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from survpfn import SurvPFNError, read_cohort
from survpfn.data import limits
from survpfn.data.cohort import files
from survpfn.data.cohort.new_rows import concatenate_chunks, read_new_chunks
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.schema import Column

COHORT_PATH = Path(__file__).parent / "cases/clean.csv"
OPTIONS = {"time": "days", "event": "status", "id": "id"}
TABLE = pd.read_csv(COHORT_PATH, dtype={"id": str})
HEADER, *ROWS = COHORT_PATH.read_text("utf-8").splitlines(keepends=True)
QUOTED_HEADER = ",".join(f'"{name}"' for name in TABLE.columns) + "\n"
LAYOUTS = {
    "empty last line": [HEADER, *ROWS, "\n"],
    "empty line between rows": [HEADER, *ROWS[:40], "\n", *ROWS[40:]],
    "row of whitespace": [HEADER, *ROWS[:40], " ,\t, \n", *ROWS[40:]],
    "footnote": [HEADER, *ROWS, "Source: the hospital registry\n"],
    "code fence": ["```csv\n", HEADER, *ROWS, "```\n"],
    "end-of-file character": [HEADER, *ROWS, "\x1a"],
    "repeated header": [HEADER, *ROWS[:40], HEADER, *ROWS[40:]],
    "repeated header as the last row": [HEADER, *ROWS, HEADER],
    "repeated header with trailing spaces": [HEADER, *ROWS[:40], HEADER.replace(",", " ,"), *ROWS[40:]],
    "concatenated files with byte order marks": ["\ufeff", HEADER, *ROWS[:40], "\ufeff", QUOTED_HEADER, *ROWS[40:]],
}


def read_new_rows(path):
    columns = [Column("age", "number"), Column("marker", "number")]
    return concatenate_chunks(read_new_chunks(path, CohortOptions(), columns))


def assert_reads_as_table(path):
    """Check both the cohort reader and the chunked reader of rows to predict."""
    cohort_file = read_cohort(path, **OPTIONS)
    np.testing.assert_array_equal(cohort_file.y["time"], TABLE.days)
    for rows in (cohort_file.rows, read_new_rows(path)):
        np.testing.assert_array_equal(rows.x[["age", "marker"]], TABLE[["age", "marker"]])
        assert rows.identifiers["id"].tolist() == TABLE["id"].tolist()


@pytest.mark.parametrize("chunk_row_count", [7, 1000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_that_are_not_data_are_skipped(tmp_path, monkeypatch, layout, chunk_row_count):
    monkeypatch.setattr(files, "CELLS_PER_CHUNK", 1)
    monkeypatch.setattr(files, "MIN_ROWS_PER_CHUNK", chunk_row_count)
    (path := tmp_path / "cohort.csv").write_text("".join(LAYOUTS[layout]), "utf-8")
    assert_reads_as_table(path)


def test_omitted_cells_of_a_short_row_are_missing(tmp_path):
    (path := tmp_path / "new.csv").write_text("id,age,marker\na,50,1.5\nb,60\nc,70,2.5\n")
    np.testing.assert_array_equal(read_new_rows(path).x, [[50, 1.5], [60, np.nan], [70, 2.5]])


def test_nul_padding_does_not_create_a_level(tmp_path):
    table = TABLE.assign(arm=TABLE.arm.mask(TABLE.index < 9, TABLE.arm + "\0\0"))
    table.to_parquet(path := tmp_path / "cohort.parquet")
    assert read_cohort(path, **OPTIONS).x["arm"].tolist() == TABLE.arm.tolist()


def test_decimal_mark_is_inferred_from_other_text_columns(tmp_path):
    (path := tmp_path / "new.csv").write_text("age;marker;dose\n" + "50;1,234;1\n" * 300 + "60;2,345;0,5\n")
    assert read_new_rows(path).x["marker"].iloc[[0, -1]].tolist() == [1.234, 2.345]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("sample_bytes", [1000, 2**24])
def test_encoding_is_detected(tmp_path, monkeypatch, encoding, sample_bytes):
    monkeypatch.setattr("survpfn.data.cohort.delimited.ENCODING_SAMPLE_BYTES", sample_bytes)
    table = TABLE.assign(city=np.resize(["Köln", "Besançon"], len(TABLE)))
    table.to_csv(path := tmp_path / "cohort.csv", index=False, encoding=encoding)
    assert read_cohort(path, **OPTIONS).x["city"].tolist() == table["city"].tolist()


def test_non_ascii_text_after_the_sample_is_utf_8_or_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("survpfn.data.cohort.delimited.ENCODING_SAMPLE_BYTES", 100)
    table = TABLE[["id", "days", "status"]].assign(city=["Bonn"] * 70 + ["Köln"] * 10)
    table.to_csv(path := tmp_path / "cohort.csv", index=False)
    assert read_cohort(path, **OPTIONS).x["city"].iloc[-1] == "Köln"
    table.to_csv(path, index=False, encoding="cp1252")
    with pytest.raises(SurvPFNError, match="Save it with the UTF-8 encoding"):
        read_cohort(path, **OPTIONS)


def test_long_field_is_read_without_changing_the_csv_field_size_limit(tmp_path):
    limit = csv.field_size_limit()
    TABLE.assign(note=["x" * 200_000] + [""] * 79).to_csv(path := tmp_path / "cohort.csv", index=False)
    assert_reads_as_table(path)
    assert csv.field_size_limit() == limit


def test_read_cohort_leaves_process_settings_unchanged():
    script = f"""
import csv, multiprocessing
limit = csv.field_size_limit()
from survpfn import read_cohort
read_cohort({str(COHORT_PATH)!r}, **{OPTIONS!r})
assert multiprocessing.get_start_method(allow_none=True) is None
assert csv.field_size_limit() == limit
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def write_workbook(path, **cells):
    TABLE.to_excel(path, index=False)
    workbook = openpyxl.load_workbook(path)
    for address, value in cells.items():
        workbook.active[address] = value
    workbook.save(path)


def test_space_in_the_last_cell_of_a_sheet_is_ignored(tmp_path):
    write_workbook(path := tmp_path / "cohort.xlsx", XFD1048576=" ")
    assert_reads_as_table(path)


def test_text_in_the_last_cell_of_a_sheet_allocates_one_row_and_column(tmp_path):
    write_workbook(path := tmp_path / "cohort.xlsx", XFD1048576="x")
    tracemalloc.start()
    try:
        cells = files.read_table(path, CohortOptions(), ["days"]).cells
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert cells.columns.tolist() == [*TABLE.columns, "unnamed column 16384"]
    assert cells.index[-1] == 2**20
    assert peak_bytes < 2**26


def test_excel_formula_error_is_missing(tmp_path):
    write_workbook(path := tmp_path / "cohort.xlsx", B2="#REF!")
    assert read_cohort(path, **OPTIONS).x["age"].isna().tolist() == [True] + [False] * 79


def test_unknown_sheet_name_lists_the_sheets(tmp_path):
    write_workbook(path := tmp_path / "cohort.xlsx")
    with pytest.raises(SurvPFNError, match=r"--sheet is 'data', .* 'Sheet1'"):
        read_cohort(path, sheet="data", **OPTIONS)


def test_parquet_directory_is_read_with_its_partition_column(tmp_path):
    TABLE.assign(site=["a"] * 50 + ["b"] * 30).to_parquet(path := tmp_path / "cohort.parquet", partition_cols=["site"])
    assert_reads_as_table(path)
    chunks = list(read_new_chunks(path, CohortOptions(), [Column("site", "factor")]))
    assert [chunk.x["site"].tolist() for chunk in chunks] == [["a"] * 50, ["b"] * 30]


def test_parquet_directory_over_the_row_limit_is_rejected_before_it_is_loaded(tmp_path):
    (path := tmp_path / "cohort.parquet").mkdir()
    ones = np.ones(1_000_000, np.int8)
    parquet.write_table(pa.table({"days": ones, "status": ones, "age": ones}), path / "0.parquet")
    content = bytearray((path / "0.parquet").read_bytes())
    content[4:40] = bytes(36)  # only the metadata, at the end of the file, stays readable
    for index in range(30):
        (path / f"{index}.parquet").write_bytes(content)
    with pytest.raises(SurvPFNError, match="30,000,000 rows"):
        read_cohort(path, time="days", event="status")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_compressed_text_over_the_row_limit_is_rejected_before_it_is_parsed(tmp_path, monkeypatch, line_end):
    monkeypatch.setattr(limits, "MAX_ROWS", 500)
    text = "".join([HEADER, *ROWS * 10]).replace("\n", line_end)
    (path := tmp_path / "cohort.csv.gz").write_bytes(gzip.compress(text.encode()))
    with pytest.raises(SurvPFNError, match="no further than line 801"):
        read_cohort(path, **OPTIONS)


def test_parquet_file_with_arrow_dtypes_is_read(tmp_path):
    table = TABLE.assign(born=pd.date_range("1950-03-03", periods=80, freq="31D")[np.arange(80) * 37 % 80])
    arrow_dtypes = {"born": "date32[pyarrow]", "id": pd.ArrowDtype(pa.string()), "age": "int64[pyarrow]"}
    table.astype(arrow_dtypes).to_parquet(path := tmp_path / "cohort.parquet")
    assert_reads_as_table(path)
    assert read_cohort(path, **OPTIONS).x["born"].tolist() == table["born"].tolist()
