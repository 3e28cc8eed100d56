"""Classify a file's non-outcome columns as covariates, which are modelled, or identifiers, which are only copied."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_string_dtype

from survpfn.common.errors import InputError
from survpfn.data.blocks import insert_columns
from survpfn.data.cells.dates import parse_compact_dates
from survpfn.data.cells.text import casefold_cell_text, format_list
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.missing_codes import find_missing_codes
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.variables import CATEGORICAL_KINDS, Kind, parse_column

IDENTIFIER_NAME = re.compile(
    r"(^|[\W_])(id|[efipsu]id|uuid|guid|mrn|identifier|barcode|names?|seqn)$|^id[\W_]|^unnamed(: 0| column 1)$"
    r"|^(u?subj(ect)?|pat(ient)?|pt|case|record|sample|participant|person|customer|user|member|account|study|row)"
    r"[\W_]?(id|no|nr|num(ber)?)?$"
)
CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z\d])(?=[A-Z])")
MIN_IDENTIFIER_ROWS = 8  # fewer values can be distinct by coincidence
MIN_SERIAL_NUMBER = 10**6  # counts and amounts this large, unlike serial numbers, vary in their number of digits
SAMPLE_ROW_COUNT = 2000
MAX_REPORTED_ERRORS = 10


@dataclass(frozen=True)
class CovariateRows:
    """The identifiers and covariates of rows of a file, indexed by row number in the file."""

    identifiers: pd.DataFrame
    x: pd.DataFrame
    extra: pd.DataFrame = field(default_factory=pd.DataFrame)  # additional columns that the caller requested


class InferredCovariates(NamedTuple):
    rows: CovariateRows
    findings: list[str]  # messages on how the columns were classified
    errors: list[InputError]  # one per column that cannot be read


def has_identifier_name(name: str) -> bool:
    """Return whether the column name is a customary one for an identifier, such as "patient_id" or "CustomerId"."""
    return any(
        IDENTIFIER_NAME.search(casefold_cell_text(spelling)) for spelling in {name, CAMEL_CASE_BOUNDARY.sub("_", name)}
    )


def _is_identifier(values: pd.Series) -> bool:
    """Return whether a parsed column is an identifier, judged by its name and its fraction of distinct values."""
    if values.dtype.kind in "Mb" or (values.dtype.kind == "f" and (values.to_numpy() % 1 > 0).any()):
        return False
    name_matches = has_identifier_name(str(values.name))
    if values.dtype.kind == "f" and not name_matches:
        return _is_serial_number(values.to_numpy())
    if values.dtype.kind == "f" and values.min() > 2**53:  # float64 cannot keep such integers distinct
        return True
    value_count, distinct_count = values.count(), values.nunique()
    if value_count < MIN_IDENTIFIER_ROWS:
        return False
    if name_matches:
        return bool(distinct_count > 0.5 * value_count or distinct_count >= 30)
    return bool(distinct_count > 0.9 * value_count)


def _is_serial_number(values: np.ndarray) -> bool:
    """Return whether `values` are distinct, and either consecutive or long numbers of equal length.

    Row numbers would leak the outcome in a file that is sorted by it.
    """
    low, high = values.min(), values.max()
    is_consecutive = 0.98 * len(values) < high - low + 1 < 1.02 * len(values) + 1
    is_long = low >= MIN_SERIAL_NUMBER and len(f"{low:.0f}") == len(f"{high:.0f}") and (values % 10 > 0).any()
    is_serial = len(values) >= 20 and (is_consecutive or is_long) and len(np.unique(values)) == len(values)
    return bool(is_serial and parse_compact_dates(values) is None)


def _is_long_text_identifier(reader: ColumnReader, name: str) -> bool:
    """Return whether a text column is an identifier, parsing only its first `SAMPLE_ROW_COUNT` cells."""
    # Given a dtype, `is_string_dtype` accepts object as well as pandas' and Arrow's string dtypes.
    if len(reader.table.cells) <= SAMPLE_ROW_COUNT or not is_string_dtype((cells := reader.table.cells[name]).dtype):
        return False
    with suppress(InputError):
        sample = parse_column(cells.iloc[:SAMPLE_ROW_COUNT], None, reader)
        return _is_identifier(sample) and cells.nunique() > 0.9 * cells.count()
    return False


def infer_covariates(
    reader: ColumnReader, options: CohortOptions, outcome_columns: Sequence[str]
) -> InferredCovariates:
    """Classify and parse every column except `outcome_columns` and those passed to --drop."""
    table = reader.table
    dropped, kept, categorical = (
        {table.require_column(name) for name in names} for names in (options.drop, options.keep, options.categorical)
    )
    id_columns, group_columns = ([table.require_column(name)] if name else [] for name in (options.id, options.group))
    if conflicts := dropped & kept:
        raise InputError(f"Column {min(conflicts)!r} is passed to both --drop and --keep. Choose one.")
    names = table.cells.columns.difference([*outcome_columns, *dropped, *id_columns, *group_columns], sort=False)
    plain_names = names[reader.is_plain_numeric(names) & ~names.isin(categorical)]
    numeric_names, constant_names = _classify_numeric_columns(reader, plain_names)
    parsed_columns, identifier_names, uninformative_names, errors = {}, [], list(constant_names), []
    for name in names.difference(numeric_names.append(constant_names), sort=False):
        if name not in kept and _is_long_text_identifier(reader, name):
            identifier_names.append(name)
            continue
        try:
            values = reader.read_levels(name) if name in categorical else reader.read_column(name)
        except InputError as error:
            if name in kept or not (has_identifier_name(name) and _is_identifier(values := reader.read_levels(name))):
                errors.append(error)
                continue
        if name not in kept and _is_identifier(values):
            identifier_names.append(name)
        elif values.nunique(dropna=False) < 2:
            uninformative_names.append(name)
        else:
            parsed_columns[name] = values
    x = insert_columns(reader.consolidate_numeric_columns(numeric_names, constant_names), parsed_columns, names)
    errors += [
        reader.build_undeclared_code_error(name, mask) for name, mask in find_missing_codes(x) if name not in kept
    ]

    findings = []
    if identifier_names:
        findings.append(f"Carried as identifiers, not modelled (--keep models one): {format_list(identifier_names)}.")
    if uninformative_names:
        findings.append(f"Empty or constant, so not modelled: {format_list(names[names.isin(uninformative_names)])}.")
    factor_names = [name for name, values in parsed_columns.items() if isinstance(values.dtype, pd.CategoricalDtype)]
    factor_clause = f"; read as categories: {format_list(factor_names)}" if factor_names else ""
    findings.append(f"{x.shape[1]} covariates{factor_clause}.")
    identifiers = _read_text_columns(reader, [*id_columns, *identifier_names, *group_columns])
    return InferredCovariates(CovariateRows(identifiers, x), findings, errors)


def _classify_numeric_columns(reader: ColumnReader, names: pd.Index) -> tuple[pd.Index, pd.Index]:
    """Return the plain numeric `names` that are certainly covariates, and those that are constant.

    The others contain infinite values or may be identifiers, and must be parsed individually.
    """
    is_covariate, is_constant = np.zeros((2, len(names)), bool)
    for column_slice, block in reader.iterate_numeric_blocks(names):
        is_finite = ~np.isinf(block).any(1)
        is_constant[column_slice] = is_finite & ((block == block[:, :1]).all(1) | np.isnan(block).all(1))
        is_covariate[column_slice] = is_finite & ~is_constant[column_slice]
        sample = block[:, :SAMPLE_ROW_COUNT]
        with np.errstate(invalid="ignore"):  # R stores NA as a signalling NaN
            is_integer = ~(np.floor(sample) < sample).any(1)
        for offset in np.flatnonzero(is_covariate[column_slice] & is_integer):
            index = column_slice.start + offset
            is_covariate[index] = not (has_identifier_name(names[index]) or _is_serial_number(block[offset]))
    return names[is_covariate], names[is_constant]


def read_covariates(reader: ColumnReader, kinds: Mapping[str, Kind], raw_labels: bool = False) -> pd.DataFrame:
    """Return the columns in `kinds`, under those names and parsed as those kinds.

    With `raw_labels`, categorical columns keep their spellings, for a model to match against its levels.
    """
    names = pd.Index(list(kinds), reader.table.cells.columns.dtype)
    plain_names = names[reader.is_plain_numeric(names) & (np.array(list(kinds.values()), str) == "number")]
    numeric = reader.read_numeric_columns(plain_names)
    infinite_names = plain_names[np.isinf(numeric.to_numpy()).any(0)]
    parsed_columns, errors = {}, []
    for name in names.difference(plain_names, sort=False).append(infinite_names):
        try:
            column, kind = reader.table.require_column(name), kinds[name]
            is_raw = raw_labels and kind in CATEGORICAL_KINDS
            parsed_columns[name] = reader.read_labels(column) if is_raw else reader.read_column(column, kind)
        except InputError as error:
            errors.append(error)
            if len(errors) > MAX_REPORTED_ERRORS:
                break
    raise_combined_errors(errors)
    return insert_columns(numeric, parsed_columns, names)


def read_identifiers(reader: ColumnReader, names: Iterable[str | None], x: pd.DataFrame) -> pd.DataFrame:
    """Return as text the `names` that the file has, and the columns outside `x` that have an identifier's name."""
    table = reader.table
    respelled_covariates = list(map(table.require_column, x.columns.difference(table.cells.columns)))
    other_columns = table.cells.columns.difference(x.columns, sort=False).difference(respelled_covariates, sort=False)
    requested_columns = filter(None, (table.find_column(name) for name in names if name))
    return _read_text_columns(reader, [*requested_columns, *filter(has_identifier_name, other_columns)])


def _read_text_columns(reader: ColumnReader, names: Iterable[str]) -> pd.DataFrame:
    return pd.DataFrame({name: reader.read_text(name) for name in dict.fromkeys(names)}, reader.table.cells.index)


def raise_combined_errors(errors: Sequence[InputError], *extra_lines: str) -> None:
    """Raise one `InputError` with `errors` and `extra_lines`, if there are any, so that one run reports them all."""
    lines = list(dict.fromkeys(map(str, errors[:MAX_REPORTED_ERRORS])))
    if len(errors) > MAX_REPORTED_ERRORS:
        lines.append(f"Further columns have errors; only the first {MAX_REPORTED_ERRORS} are shown.")
    if lines or extra_lines:
        raise InputError("\n".join([*lines, *extra_lines]))
