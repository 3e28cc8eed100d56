"""Identify the subject of each row, and detect repeated rows whose layout the options do not declare."""

import re
from itertools import chain

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cells.text import casefold_cell_text, format_list, normalize_column_name
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.covariates import has_identifier_name
from survpfn.data.cohort.options import CohortOptions, format_cli_option
from survpfn.data.cohort.repeated_rows import encode_distinct_rows
from survpfn.data.outcome import Outcome
from survpfn.data.variables import DistinctCells

ENDPOINT_TYPE_NAME = re.compile(r"param(cd|n)?|e(vent)?[\W_]?type|end[\W_]?point|outcome([\W_]?type)?")
SUBJECT_NAME = re.compile(
    r"\b(u?subj(ect)?|pat(ient)?|pt|case|participant|person|cust(omer)?|client|user|member|emp(loyee)?)(id)?\b|\bmrn\b"
)
GENERIC_IDENTIFIER_NAME = re.compile(r"\w?id|\w+ name|name|identifier|seqn|(record|study|account) ?\w*")
MAX_ENDPOINTS = 20
MIN_SUBJECTS = 8  # fewer cannot establish a layout
MIN_CONFORMING_FRACTION = 0.95  # of the rows or subjects, for a layout to be established
MAX_SEARCHED_COLUMNS = 200


def encode_subject_ids(ids: pd.Series) -> np.ndarray:
    """Return an integer code for each of the text `ids`. Each row with an empty id is a separate subject."""
    codes = pd.factorize(ids.where(ids != ""))[0]
    return np.where(codes < 0, codes.max() + np.cumsum(codes < 0), codes)


def read_subject_codes(reader: ColumnReader, column: str) -> np.ndarray:
    """Return an integer code per row for the identifiers in `column`."""
    return encode_subject_ids(reader.read_text(reader.table.require_column(column)))


def find_consecutive_rows(subject: np.ndarray, *sort_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices (earlier, later) of each pair of a subject's rows that are adjacent under `sort_keys`."""
    order = np.lexsort((*sort_keys[::-1], subject))
    is_same_subject = subject[order[:-1]] == subject[order[1:]]
    return order[:-1][is_same_subject], order[1:][is_same_subject]


def find_first_rows(subject: np.ndarray, sort_key: np.ndarray) -> np.ndarray:
    """Return the index of each subject's row with the smallest `sort_key`, in the order of the subject codes."""
    order = np.lexsort((sort_key, subject))
    return order[np.unique(subject[order], return_index=True)[1]]


def _resembles_start_stop_rows(outcome: Outcome) -> bool:
    """Return whether nearly every delayed entry equals the exit time of a censored row."""
    delayed_count = int((outcome.entry > outcome.entry.min()).sum())
    if delayed_count < 10:
        return False
    return len(outcome.find_continuation_codes(np.zeros(len(outcome), int))) >= MIN_CONFORMING_FRACTION * delayed_count


def find_baseline_and_outcome_rows(
    reader: ColumnReader, subject_column: str, has_outcome: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the indices of each subject's first row and of its outcome row, or None for any other layout.

    In REDCap exports, a subject's first row contains the covariates and another row the outcome.
    """
    subject = read_subject_codes(reader, subject_column)
    row_counts, outcome_counts = np.bincount(subject), np.bincount(subject, has_outcome)
    if outcome_counts.max() > 1 or ((row_counts > 1) & (outcome_counts == 1)).sum() <= outcome_counts.sum() / 2:
        return None
    baseline_rows = np.sort(np.unique(subject, return_index=True)[1])
    outcome_row_by_subject = np.full(len(row_counts), -1)
    outcome_row_by_subject[subject[has_outcome]] = np.flatnonzero(has_outcome)
    outcome_rows = outcome_row_by_subject[subject[baseline_rows]]
    outcome_rows = np.where(outcome_rows < 0, baseline_rows, outcome_rows)
    is_split = outcome_rows != baseline_rows
    if not is_split.any():
        return baseline_rows, outcome_rows
    for _, column in reader.table.cells.iloc[:, :MAX_SEARCHED_COLUMNS].items():
        cells = DistinctCells.from_column(column)
        has_value = np.array(cells.texts, bool)[cells.codes]
        if has_value[baseline_rows[is_split]].any() and not has_value[outcome_rows[is_split]].any():
            return baseline_rows, outcome_rows
    raise InputError(
        f"Subjects have several rows with one {subject_column!r}, and a later row contains the outcome. That row's "
        "covariates were not known at the start of follow-up. Name the column with each row's time: "
        f"{format_cli_option('id', subject_column)} --visit COL."
    )


def find_distinct_subject_rows(reader: ColumnReader, options: CohortOptions) -> np.ndarray | None:
    """Return the index of each subject's first row, if its other rows differ from it only in the --drop columns."""
    subject, cells = read_subject_codes(reader, str(options.id)), reader.table.cells
    if subject.max() + 1 == len(subject):
        return None
    names = cells.columns.difference(list(map(reader.table.find_column, options.drop)), sort=False)
    codes = encode_distinct_rows(chain([subject], (cells[name] for name in names)), len(subject))
    return np.unique(codes, return_index=True)[1] if codes.max() == subject.max() else None


def find_covering_condition(values: pd.Series, subject: np.ndarray) -> str | None:
    """Return a --where condition on the column `values` that some row of every subject satisfies, or None."""
    subject_counts = pd.Series(subject).groupby(values.to_numpy(object), sort=False).nunique()
    labels = subject_counts.index[subject_counts == len(np.unique(subject))]
    return f"{values.name}={labels[0]}" if len(labels) else None


def infer_subjects(
    identifiers: pd.DataFrame, x: pd.DataFrame, outcome: Outcome, options: CohortOptions, group_column: str | None
) -> np.ndarray | None:
    """Return subject codes from --id, or else from the identifier with the fewest distinct values; None without any.

    Raises `InputError` if a subject would be at risk in two rows at once, or after an event.
    """
    if group_column and not outcome.is_left_truncated:
        diagnosis = _diagnose_repeated_rows(encode_subject_ids(identifiers[group_column]), x, outcome, options)
        if diagnosis:
            raise InputError(f"Rows with the same {group_column!r} are not separate patients. {diagnosis}")
    if options.id:
        codes_by_column = {identifiers.columns[0]: encode_subject_ids(identifiers.iloc[:, 0])}
    else:
        candidates = {name: encode_subject_ids(identifiers[name]) for name in identifiers if name != group_column}
        codes_by_column = {name: codes for name, codes in candidates.items() if _has_repeated_subjects(codes, outcome)}
        if any(codes.max() + 1 == len(codes) and _has_subject_name(name) for name, codes in candidates.items()):
            # Each row is a different subject, so a repeated code such as "PositionID" describes something else.
            codes_by_column = {
                name: codes
                for name, codes in codes_by_column.items()
                if _has_subject_name(name)
                or GENERIC_IDENTIFIER_NAME.fullmatch(normalize_column_name(name))
                or _has_repeated_outcomes(codes, outcome)
            }
    if not codes_by_column:
        if not group_column and _resembles_start_stop_rows(outcome):
            raise InputError(
                "The --entry times equal the exit times of other rows, as in start-stop data. Name the subject column "
                "with --id COL."
            )
        return None
    column = min(codes_by_column, key=lambda name: codes_by_column[name].max())
    subject = codes_by_column[column]
    if subject.max() + 1 < len(outcome) and (column != group_column or outcome.is_left_truncated):
        _validate_risk_intervals(identifiers[column], subject, x, outcome, options)
    return subject


def _has_subject_name(name: str) -> bool:
    return bool(SUBJECT_NAME.search(normalize_column_name(name)))


def _has_repeated_subjects(codes: np.ndarray, outcome: Outcome) -> bool:
    """Return whether repeated `codes` denote one subject. Namesakes are rare, and do not have the same outcome."""
    subject_count = codes.max() + 1
    if subject_count < 0.9 * len(codes):
        return True
    return bool(subject_count < len(codes) and _compare_consecutive_outcomes(codes, outcome)[1].all())


def _compare_consecutive_outcomes(subject: np.ndarray, outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each pair of a subject's consecutive rows, the subject and whether their time and event are equal."""
    earlier, later = find_consecutive_rows(subject, outcome.time)
    is_equal = (outcome.time[earlier] == outcome.time[later]) & (outcome.event[earlier] == outcome.event[later])
    return subject[earlier], is_equal


def _has_repeated_outcomes(subject: np.ndarray, outcome: Outcome) -> bool:
    """Return whether nearly every subject with several rows has the same outcome in all of them.

    Only subjects with an event count, since related units, such as two eyes, are censored at the same time.
    """
    row_counts = np.bincount(subject)
    pair_subject, is_equal = _compare_consecutive_outcomes(subject, outcome)
    is_eligible = (row_counts > 1) & (np.bincount(subject, outcome.event > 0) > 0)
    is_repeated = np.bincount(pair_subject, ~is_equal, len(row_counts))[is_eligible] == 0
    return bool(len(is_repeated) >= MIN_SUBJECTS and is_repeated.mean() >= MIN_CONFORMING_FRACTION)


def raise_if_undeclared_subjects(
    reader: ColumnReader, options: CohortOptions, first_column: str, has_outcome: np.ndarray, outcome: Outcome
) -> None:
    """Raise if subjects have several rows although their identifier is dropped, has an unusual name or is absent."""
    table = reader.table
    if (endpoint_column := table.find_column("PARAMCD")) and endpoint_column not in reader.kept_columns:
        endpoints = list(reader.read_text(endpoint_column)[has_outcome].unique())
        if len(endpoints) > 1:
            raise InputError(_describe_stacked_endpoints(endpoint_column, endpoints))
    exempt_columns = set(map(table.require_column, options.outcome_columns)) | reader.kept_columns
    for column in (first_column, *filter(has_identifier_name, map(table.require_column, options.drop))):
        if column not in exempt_columns:
            subject = encode_subject_ids(reader.read_text(column)[has_outcome])
            if subject.max() + 1 < len(subject) and _has_repeated_outcomes(subject, outcome):
                raise InputError(
                    f"Rows with the same {column!r} repeat one outcome. Pass {format_cli_option('id', column)}."
                )


def _describe_stacked_endpoints(column: str, labels: list[str]) -> str:
    return (
        f"The rows contain different endpoints, identified by {column!r}: {format_list(labels)}. Select one, such as "
        f"{format_cli_option('where', f'{column}={labels[0]}')}."
    )


def _validate_risk_intervals(
    ids: pd.Series, subject: np.ndarray, x: pd.DataFrame, outcome: Outcome, options: CohortOptions
) -> None:
    """Raise if two of a subject's rows overlap in time, or if one follows an event."""
    earlier, later = find_consecutive_rows(subject, outcome.entry, outcome.time)
    is_invalid = outcome.entry[later] < outcome.time[earlier]
    if not is_invalid.any():
        is_invalid = outcome.event[earlier] > 0
        hint = "The second follows an event. Pass --recurrent if it can recur, or drop the rows after the first event."
    elif outcome.is_left_truncated:
        hint = "Their intervals overlap. Each must start at or after the end of the previous one."
    else:
        hint = _diagnose_repeated_rows(subject, x, outcome, options) or (
            "If they are intervals, name their start times with --entry COL; if the event can recur, pass --recurrent. "
            f"If they are related units, such as two eyes, pass {format_cli_option('group', ids.name)}"
            f"{' instead of --id' if options.id else ''}. Otherwise remove the duplicate."
        )
    if is_invalid.any():
        first_row, second_row = ids.index[sorted([earlier[is_invalid][0], later[is_invalid][0]])]
        subject_count = len(np.unique(subject[earlier[is_invalid]]))
        total = f"; {subject_count:,} subjects have such rows" if subject_count > 1 else ""
        raise InputError(
            f"Rows {first_row} and {second_row} have the same {ids.name!r}, {ids[first_row]}{total}. {hint}"
        )


def _diagnose_repeated_rows(
    subject: np.ndarray, x: pd.DataFrame, outcome: Outcome, options: CohortOptions
) -> str | None:
    """Return why a subject's rows cannot be separate units, with the options to pass; None if they can be."""
    has_enough_subjects = (np.bincount(subject) > 1).sum() >= MIN_SUBJECTS
    earlier, later = find_consecutive_rows(subject, outcome.time)
    kept_columns = set(map(casefold_cell_text, options.keep))
    varying_columns = {
        str(name): values
        for name, values in x.iloc[:, :MAX_SEARCHED_COLUMNS].items()
        if _is_unique_within_subjects(values, subject)
    }
    for name, values in varying_columns.items():
        is_ordered = has_enough_subjects and _has_fixed_time_order(values, outcome.time, earlier, later)
        if casefold_cell_text(name) not in kept_columns and (
            ENDPOINT_TYPE_NAME.fullmatch(casefold_cell_text(name)) or is_ordered
        ):
            labels = [f"{label:g}" if isinstance(label, float) else label for label in values.dropna().unique()]
            return f"{_describe_stacked_endpoints(name, labels)} If it numbers one event's repeats, pass --recurrent."
    if not _has_repeated_outcomes(subject, outcome):
        return None
    time_columns = [
        name for name, values in varying_columns.items() if values.dtype.kind == "f" and (values <= outcome.time).all()
    ]
    visit_column = max(time_columns, key=lambda name: varying_columns[name].max(), default="COL")
    factors = (values for values in varying_columns.values() if values.dtype == "category")
    condition = next(filter(None, (find_covering_condition(values, subject) for values in factors)), None)
    differing_columns = [
        name
        for name, values in x.iloc[:, :MAX_SEARCHED_COLUMNS].items()
        if ((codes := pd.factorize(values)[0])[earlier] != codes[later]).any()
    ]
    if condition or not differing_columns:
        advice = f"select one row per subject, such as with {format_cli_option('where', condition or 'COL=VALUE')}"
    else:  # no --where would retain every subject
        advice = (
            f"merge the rows of each --id by excluding what differs: {format_cli_option('drop', *differing_columns)}"
        )
    return (
        f"They repeat one outcome, so {(outcome.event == 1).sum():,} events would be counted for "
        f"{len(np.unique(subject[outcome.event == 1])):,} subjects. If they are visits, name the subject with --id and "
        f"each visit's time with {format_cli_option('visit', visit_column)}. Otherwise {advice}."
    )


def _is_unique_within_subjects(values: pd.Series, subject: np.ndarray) -> bool:
    """Return whether `values` differ between nearly all rows of the same subject."""
    pairs = pd.DataFrame({"subject": subject, "value": pd.factorize(values)[0]})
    return bool(pairs.duplicated().sum() <= (1 - MIN_CONFORMING_FRACTION) * pairs["subject"].duplicated().sum())


def _has_fixed_time_order(values: pd.Series, time: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> bool:
    """Return whether the levels of `values` occur in the same time order in nearly all subjects.

    Endpoints do, since progression never follows death. Related units do not: either eye can fail first.
    """
    codes, levels = pd.factorize(values, use_na_sentinel=False)
    if len(levels) > MAX_ENDPOINTS:
        return False
    is_untied, order_counts = time[earlier] < time[later], np.zeros((len(levels), len(levels)))
    np.add.at(order_counts, (codes[earlier[is_untied]], codes[later[is_untied]]), 1)
    pair_count = is_untied.sum()
    if pair_count < max(2 * MIN_SUBJECTS, 4 * np.count_nonzero(order_counts)):  # the order could be a coincidence
        return False
    return bool(np.minimum(order_counts, order_counts.T).sum() <= (1 - MIN_CONFORMING_FRACTION) * pair_count)
