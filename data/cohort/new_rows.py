"""Rows to predict, read in chunks so that memory use is independent of the file size."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.covariates import CovariateRows, read_covariates, read_identifiers
from survpfn.data.cohort.files import read_chunks
from survpfn.data.cohort.follow_up import TimeScale
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.schema import Column
from survpfn.data.variables import CATEGORICAL_KINDS, Kind


def read_new_chunks(
    path: Path,
    options: CohortOptions,
    columns: Sequence[Column],
    identifiers: Sequence[str] = (),
    extra: Mapping[str, Kind] | None = None,
) -> Iterator[CovariateRows]:
    """Yield chunks with a model's `columns`, and with those of the cohort's `identifiers` that the file contains.

    The columns in `extra` are returned as `Rows.extra`. With --start, a --visit column is in days since the start.
    """
    kinds, extra = {column.name: column.kind for column in columns}, dict(extra or {})
    categorical_names = [name for name, kind in (kinds | extra).items() if kind in CATEGORICAL_KINDS]
    visit_date_name = options.visit if options.start and extra.pop(options.visit or "", None) else None
    reader, row_count = None, 0
    for table in read_chunks(path, options, [*kinds, *extra], text_names=[*categorical_names, *identifiers]):
        reader = reader or ColumnReader(table, options)
        reader.table = table
        if options.where:
            reader.table = table[reader.match_conditions(options.where)]
        if len(reader.table.cells):
            x, extra_columns = read_covariates(reader, kinds, raw_labels=True), read_covariates(reader, extra)
            if visit_date_name:
                extra_columns[visit_date_name] = TimeScale.from_start_column(reader, options.start).read_times(
                    visit_date_name, validation_mask=False
                )
            id_name = table.require_column(options.id) if options.id else None
            row_count += len(x)
            yield CovariateRows(read_identifiers(reader, [id_name, *identifiers], x), x, extra_columns)
    if not row_count:
        raise InputError(f"No row of {path} has {' and '.join(options.where)}. Check --where.")


def concatenate_chunks(chunks: Iterator[CovariateRows]) -> CovariateRows:
    """Concatenate `chunks`, for predictions that need all rows of a subject at once."""
    frames_by_chunk = [(rows.identifiers, rows.x, rows.extra) for rows in chunks]
    return CovariateRows(*(pd.concat(frames) for frames in zip(*frames_by_chunk, strict=True)))
