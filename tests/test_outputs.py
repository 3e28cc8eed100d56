"""`write_table` in each output format."""

import numpy as np
import pandas as pd
import pytest

from survpfn.app import outputs
from survpfn.app.outputs import TABLE_SUFFIXES, write_table
from survpfn.common.errors import InputError

TABLE = pd.DataFrame(
    {
        "id": [None, None, "007", 'a,"b"\n\tc', "d\re"],
        "row": [2, 3, 5, 8, 9],
        "risk": [-1.23456789, np.nan, 1e-12, 365.0, 123456.789],
    }
)
READERS = {
    ".csv": lambda path: pd.read_csv(path, dtype={"id": str}),
    ".tsv": lambda path: pd.read_csv(path, dtype={"id": str}, sep="\t"),
    ".xlsx": lambda path: pd.read_excel(path, dtype={"id": str}),
    ".parquet": pd.read_parquet,
}


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_chunks_round_trip_as_one_table(tmp_path, suffix):
    assert write_table([TABLE[:2], TABLE[2:]], tmp_path / f"out{suffix}") == 5
    actual = READERS[suffix](tmp_path / f"out{suffix}").replace("\r", "\n", regex=True)
    expected = TABLE.replace("\r", "\n", regex=True)
    pd.testing.assert_frame_equal(actual.fillna({"id": ""}), expected.fillna({"id": ""}), rtol=2**-23, atol=0)


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_error_in_a_later_chunk_keeps_the_existing_file(tmp_path, suffix):
    def generate_chunks():
        yield TABLE
        raise InputError("row 6 is invalid")

    (path := tmp_path / f"out{suffix}").write_text("original")
    with pytest.raises(InputError, match="row 6"):
        write_table(generate_chunks(), path)
    assert path.read_text() == "original"
    assert list(tmp_path.iterdir()) == [path]


def test_excel_output_rejects_more_rows_than_the_sheet_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "MAX_SHEET_ROWS", 9)
    with pytest.raises(InputError, match="Excel sheet holds 9 rows"):
        write_table([TABLE, TABLE], tmp_path / "out.xlsx")
