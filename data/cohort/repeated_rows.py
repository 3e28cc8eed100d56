"""Rows that represent several units: by a column of counts, or as exact copies of another row."""

import re
from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cells.text import normalize_column_name
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.options import CohortOptions, format_cli_option

COUNT_NAME = re.compile(
    r"counts?|freq|fweight|freq(uency)? weight|(n|no|num|number)( of)? ?(units|items|cases|subjects|patients|obs)"
    r"|(unit|item|case|row) count"
)
# These also name covariates: the nodal stage, the body weight, or a customer's purchase frequency.
AMBIGUOUS_COUNT_NAME = re.compile(r"n|num|number|w|wt|weights?|frequency|qty|quantity|units|cases")
MAX_AGGREGATED_COLUMNS = 50  # a table with more has no identical units to count
MAX_STAGE_CODE = 4
MIN_ROWS = 8  # fewer cannot establish a pattern
MIN_CONFORMING_FRACTION = 0.9
MIN_COPY_FRACTION = 0.02  # fewer copies barely change a score
MAX_COPY_RATIO = 10  # of the observed copies to those expected if outcomes were independent of the covariates


def read_frequency_weights(reader: ColumnReader, options: CohortOptions, has_outcome: np.ndarray) -> np.ndarray | None:
    """Return the --frequency-weight column, if there is one. `RowExpansion` validates its positive values."""
    if not options.frequency_weight:
        return None
    column = reader.table.require_column(options.frequency_weight)
    counts = reader.read_column(column, "number", is_time=True).to_numpy(float)
    reader.raise_if_invalid(column, counts < 0, "is a negative count")
    is_missing = np.isnan(counts) & has_outcome
    reader.raise_if_invalid(column, is_missing, "is a missing count", "Fill it in, or drop the row.")
    return counts


def raise_if_undeclared_counts(
    reader: ColumnReader, cohort: Cohort, has_outcome: np.ndarray, exempt_columns: Collection[str | None]
) -> None:
    """Raise if a column of the file appears to count the units of each row."""
    cells = reader.table.cells
    if cells.shape[1] > MAX_AGGREGATED_COLUMNS:
        return
    for name, values in cells.items():
        if name in exempt_columns or values.dtype.kind not in "iuf":
            continue
        if _is_count_column(str(name), values.to_numpy(float, na_value=np.nan)[has_outcome], cohort):
            raise InputError(
                f"Column {name!r} appears to count the units that each row represents, and one unit per row would bias "
                f"every curve. Pass {format_cli_option('frequency_weight', name)}. If it is not such a count, pass "
                f"{format_cli_option('keep', name)}."
            )


def _is_count_column(name: str, values: np.ndarray, cohort: Cohort) -> bool:
    if not (values.min() >= 0 and 1 < values.max() < np.inf) or (values % 1).any():
        return False
    first_rows, subject = np.unique(cohort.subject, return_index=True, return_inverse=True)[1:]
    # A subject's number of events is constant within the subject too, but is 0 for some.
    if len(first_rows) < len(cohort) and (values.min() == 0 or (values != values[first_rows][subject]).any()):
        return False
    words = normalize_column_name(name)
    if COUNT_NAME.fullmatch(words):
        return True
    if values.min() > 1 or values.max() <= MAX_STAGE_CODE:
        return False
    # In reliability data, each failure has its own row, and the units that are censored together share one.
    is_single, has_event = values == 1, cohort.outcome.event > 0
    is_comparable = MIN_ROWS <= has_event.sum() < len(cohort) and values.min() == 1
    if is_comparable and is_single[has_event].mean() >= MIN_CONFORMING_FRACTION and is_single[~has_event].mean() < 0.5:
        return True
    if not AMBIGUOUS_COUNT_NAME.fullmatch(words) or len(first_rows) < len(cohort):
        return False
    # An aggregated table has few covariate patterns and many tied times, yet no two rows are equal.
    patterns = encode_distinct_rows((column for key, column in cohort.x.items() if key != name), len(cohort))
    is_coarse = patterns.max() < len(cohort) / 4 and len(np.unique(cohort.outcome.time)) < 0.75 * len(cohort)
    rows = encode_distinct_rows([patterns, *_get_outcome_arrays(cohort)], len(cohort))
    return bool(is_coarse and rows.max() + 1 == len(cohort))


def find_copied_rows(reader: ColumnReader, cohort: Cohort, has_outcome: np.ndarray) -> np.ndarray | None:
    """Return a code per row that exact copies share, or None if chance explains the number of copies."""
    row_count = len(cohort)
    codes = encode_distinct_rows((cells[has_outcome] for _, cells in reader.table.cells.items()), row_count)
    copy_count = row_count - codes.max() - 1
    if copy_count < max(MIN_ROWS, MIN_COPY_FRACTION * row_count):
        return None
    patterns = encode_distinct_rows((values for _, values in cohort.x.items()), row_count)
    outcomes = np.random.default_rng(0).permutation(encode_distinct_rows(_get_outcome_arrays(cohort), row_count))
    expected_count = row_count - encode_distinct_rows([patterns, outcomes], row_count).max() - 1
    return codes if copy_count > MAX_COPY_RATIO * expected_count else None


def encode_distinct_rows(columns: Iterable[pd.Series | np.ndarray], row_count: int) -> np.ndarray:
    """Return codes from 0, in order of first appearance, that are equal for rows that are equal in all `columns`."""
    codes = np.zeros(row_count, np.int64)
    for column in columns:
        codes = pd.factorize(codes * (row_count + 1) + pd.factorize(column)[0] + 1)[0]
        if codes.max() + 1 == row_count:  # the remaining columns cannot change the codes
            break
    return codes


def _get_outcome_arrays(cohort: Cohort) -> list[np.ndarray]:
    return [cohort.entry, cohort.outcome.time, cohort.outcome.event]
