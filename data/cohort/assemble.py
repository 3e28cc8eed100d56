"""Read a cohort file into validated and audited covariates and outcomes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cells.text import format_list
from survpfn.data.cohort.audit import find_history_leaks, find_outcome_leaks
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.covariates import (
    CovariateRows,
    has_identifier_name,
    infer_covariates,
    raise_combined_errors,
    read_covariates,
    read_identifiers,
)
from survpfn.data.cohort.files import read_table
from survpfn.data.cohort.follow_up import TimeScale
from survpfn.data.cohort.missing_codes import KEPT_COLUMNS_KEY
from survpfn.data.cohort.options import CohortOptions, format_cli_option
from survpfn.data.cohort.outcomes import ObservedOutcome
from survpfn.data.cohort.repeated_rows import find_copied_rows, raise_if_undeclared_counts, read_frequency_weights
from survpfn.data.cohort.status import EventStatus
from survpfn.data.cohort.subjects import encode_subject_ids, find_first_rows, infer_subjects
from survpfn.data.designs.reader import DesignReader
from survpfn.data.designs.registry import get_design_reader
from survpfn.data.designs.study_design import StudyDesign
from survpfn.data.frequency_weights import RowExpansion
from survpfn.data.variables import Kind, infer_kinds

MAX_AUDITED_DROPPED_COLUMNS = 50


@dataclass(frozen=True)
class CohortFile:
    """A cohort as read from a file. The estimator of its `design` takes `fit(x, y, **fit_arguments)`.

    With --frequency-weight, `rows` and `cohort` repeat each row of the file, and its number in their index.
    """

    reader: ColumnReader
    options: CohortOptions
    rows: CovariateRows  # with or without an outcome
    has_outcome: np.ndarray  # a mask over `rows`
    cohort: Cohort  # the rows with an outcome
    status: EventStatus
    group: np.ndarray  # a code per row of `cohort`: its subject, or its value in the --group column
    findings: list[str]  # messages on how the file was interpreted
    target: pd.DataFrame | None = None  # `y`, for a design whose `y` is not `cohort.outcome`
    excluded_row_counts: Mapping[str, int] | None = (
        None  # the number of the file's rows that are not in `rows`, by reason
    )

    @property
    def path(self) -> Path:
        return self.reader.table.path

    @property
    def design(self) -> StudyDesign:
        return self.options.design

    @property
    def design_reader(self) -> DesignReader:
        """The reader of `design`, whose attributes describe the layout, such as `multiple_rows_per_subject`."""
        return get_design_reader(self.design)

    @property
    def x(self) -> pd.DataFrame:
        """The covariates of the rows with an outcome, indexed by row number in the file."""
        return self.cohort.x

    @property
    def y(self) -> Any:
        """The outcome in the format of the design's estimator. Records include any delayed entry and weights."""
        return self.cohort.outcome.to_records_with_metadata() if self.target is None else self.target

    @property
    def validated_y(self) -> Any:
        """`y` in a form that skips the estimator's check for 1/2 coding, which also rejects two uncensored causes."""
        return self.cohort.outcome if self.target is None else self.target

    @property
    def cluster(self) -> np.ndarray:
        """The independent unit of each row: `group`, except that --frequency-weight counts independent subjects."""
        return self.cohort.subject if self.options.frequency_weight and not self.options.group else self.group

    @property
    def file_row_count(self) -> int:
        """The number of data rows in the file, before any are excluded or repeated."""
        return len(self.reader.table.cells) + sum((self.excluded_row_counts or {}).values())

    @property
    def entry(self) -> np.ndarray:
        """The time at which each row of `x` enters the risk set."""
        return self.cohort.entry

    @property
    def fit_arguments(self) -> dict[str, Any]:
        """The keyword arguments that `fit` needs besides `x` and `y`."""
        return self.design_reader.get_fit_arguments(self.cohort, self.options)

    @property
    def kinds(self) -> Mapping[str, Kind]:
        """The variable kind of each column of `x`."""
        return infer_kinds(self.x)

    def select_rows(self, rows: np.ndarray) -> Self:
        """Select rows of the cohort, such as a training fold.

        Parameters
        ----------
        rows : ndarray of shape (n_selected,)
            Positions in `x`.

        Returns
        -------
        CohortFile
            A copy in which `x`, `y`, `fit_arguments` and `group` cover only `rows`.
        """
        target = None if self.target is None else self.target.iloc[rows]
        return replace(self, cohort=self.cohort[rows], group=self.group[rows], target=target)

    def read_column(self, name: str, kind: Kind | None = None) -> pd.Series:
        """Read any column of the file, whether or not it is a covariate.

        Parameters
        ----------
        name : str
            The column's name, in any letter case.
        kind : str, optional
            The required variable kind. By default it follows --categorical, or is inferred from the cells.

        Returns
        -------
        Series of shape (n_rows,)
            The parsed values, with the index of `x`.
        """
        column = self.reader.table.require_column(name)
        if kind is None and column in map(self.reader.table.find_column, self.options.categorical):
            kind = "factor"
        return self.reader.read_column(column, kind).loc[self.x.index]

    def read_external_cohort(self, path: Path) -> CohortFile:
        """Read another file with this cohort's options, covariates and event coding.

        Parameters
        ----------
        path : Path
            The external cohort's file.

        Returns
        -------
        CohortFile
            The external cohort, with the same columns in `x`.
        """
        return read_cohort_file(path, replace(self.options, sheet=None), self.kinds, self.status)


def read_cohort(path: str | PathLike[str], **options: Any) -> CohortFile:
    """Read and audit a cohort. The keywords are the commands' options: time="days", event="status" and so on.

    Parameters
    ----------
    path : str or path-like
        The cohort file.
    **options
        The cohort options, with underscores for hyphens, and `from_` for --from. A repeatable option takes one value
        or a list.

    Returns
    -------
    CohortFile
        `x` of shape (n_rows, n_covariates), `y` of length n_rows, and `fit_arguments`, for
        `fit(x, y, **fit_arguments)`. `findings` lists how the file was interpreted.
    """
    return read_cohort_file(Path(path), CohortOptions(**options))


# NumPy's default error state, whatever the caller has set: the audit's tail probabilities underflow to 0.
@np.errstate(all="warn", under="ignore")
def read_cohort_file(
    path: Path,
    options: CohortOptions,
    kinds: Mapping[str, Kind] | None = None,
    reference_status: EventStatus | None = None,
) -> CohortFile:
    """Read the cohort at `path`.

    `kinds` and `reference_status` impose another cohort's covariates and event coding. Without `kinds`, the covariates
    are inferred and audited for outcome leakage.
    """
    design_reader = get_design_reader(options.design)
    design_reader.validate_options(options)
    reader = ColumnReader(read_table(path, options, options.outcome_columns), options)
    table_notes, outcome_columns = list(reader.table.notes), _resolve_outcome_columns(reader, options)
    try:
        observed, excluded_row_counts, layout_columns = _select_rows(design_reader, reader, options, reference_status)
    except InputError as error:
        covariate_errors = infer_covariates(reader, options, outcome_columns).errors if kinds is None else []
        raise_combined_errors([error, *covariate_errors])
        raise
    has_outcome, first_column = observed.has_outcome, reader.table.cells.columns[0]
    outcome_columns += layout_columns
    if (counts := read_frequency_weights(reader, options, has_outcome)) is not None:
        has_outcome &= counts > 0
    complete = observed[has_outcome]
    if 1 not in complete.outcome.event:
        raise InputError(f"No row of {path} has both a time and an event. Check --event and the time columns.")

    findings = table_notes + [f"{count} rows {reason}." for reason, count in excluded_row_counts.items()]
    if len(incomplete_rows := reader.table.cells.index[~has_outcome]):
        findings.append(
            f"{len(incomplete_rows)} rows have no outcome and teach nothing: rows {format_list(incomplete_rows)}."
        )
    if kinds is None:
        for name in filter(None, reader.missing_codes):
            reader.table.require_column(name)
        rows, covariate_findings, covariate_errors = infer_covariates(reader, options, outcome_columns)
        findings += covariate_findings
    else:
        x, covariate_errors = read_covariates(reader, kinds), []
        identifier_columns = [reader.table.require_column(name) for name in (options.id, options.group) if name]
        rows = CovariateRows(read_identifiers(reader, identifier_columns, x), x)
    if reader.masked_counts:
        masked = format_list(f"{count} in {name}" for name, count in reader.masked_counts.items())
        findings.append(f"Missing by --missing: {masked}.")

    x, identifiers = (table if has_outcome.all() else table[has_outcome] for table in (rows.x, rows.identifiers))
    group_column = reader.table.require_column(options.group) if options.group else None
    try:
        subject = (
            encode_subject_ids(identifiers.iloc[:, 0])
            if design_reader.multiple_rows_per_subject
            else infer_subjects(identifiers, x, complete.outcome, options, group_column)
        )
        design_reader.validate_subjects(reader, options, first_column, has_outcome, complete.outcome)
    except InputError as error:
        raise_combined_errors([error, *covariate_errors])
        raise
    cohort = Cohort.from_data(x, complete.outcome, subject)
    exempt_columns = {
        *outcome_columns,
        *reader.kept_columns,
        *identifiers,
        *map(reader.table.find_column, options.drop),
    }
    try:  # before the audit, which would advise dropping these columns
        design_reader.validate_unused_columns(reader, options, cohort, complete, has_outcome, exempt_columns)
        if counts is None:
            modelled_columns = set(map(reader.table.find_column, kinds or ()))
            raise_if_undeclared_counts(reader, cohort, has_outcome, exempt_columns | modelled_columns)
    except InputError as error:
        raise_combined_errors([error, *covariate_errors])
        raise
    group = cohort.subject
    if group_column is not None:
        group = pd.factorize(reader.read_levels(group_column)[has_outcome], use_na_sentinel=False)[0]
    if (
        len(np.unique(cohort.subject)) == len(cohort)
        and (codes := find_copied_rows(reader, cohort, has_outcome)) is not None
    ):
        copies = x.index[pd.Index(codes).duplicated()]
        findings.append(
            f"{len(copies)} rows copy another row in every column, more than chance explains: rows "
            f"{format_list(copies, 5)}. Each counts as a subject, in the fold of its original. If they are not "
            "separate subjects, remove them: they make intervals too narrow."
        )
        group = codes if group_column is None else group
    source = CohortFile(
        reader, options, rows, has_outcome, cohort, observed.status, group, findings, None, excluded_row_counts
    )
    source = _expand_rows(source, complete, None if counts is None else counts[has_outcome])
    if kinds is None:
        raise_combined_errors(covariate_errors, *_describe_leaks(source))
        _raise_if_covariates_empty(reader, options, rows, has_outcome, outcome_columns)
    return source


def _resolve_outcome_columns(reader: ColumnReader, options: CohortOptions) -> list[str]:
    """Return the outcome columns in the file's spelling, including any column of censoring times."""
    names = [reader.table.require_column(name) for name in options.outcome_columns]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Column {repeated[0]!r} is passed to two outcome options. Each needs a different column.")
    censoring_column = reader.table.find_column(str(options.time_if_censored or options.end_if_censored or ""))
    return [*names, censoring_column] if censoring_column else names


def _select_rows(
    design_reader: DesignReader, reader: ColumnReader, options: CohortOptions, reference_status: EventStatus | None
) -> tuple[ObservedOutcome, dict[str, int], Sequence[str]]:
    """Restrict `reader.table` to the retained rows.

    Return their outcomes, the excluded row counts by reason, and `RowSelection.layout_columns`.
    """
    excluded_row_counts = {}

    def retain_rows(rows: np.ndarray, exclusion_reason: str) -> None:
        if excluded_count := len(reader.table.cells) - len(rows):
            excluded_row_counts[exclusion_reason] = excluded_count
            reader.table = reader.table[rows]

    satisfies_where = reader.match_conditions(options.where)
    if not satisfies_where.any():
        names = dict.fromkeys(reader.table.require_column(condition.partition("=")[0]) for condition in options.where)
        contents = " ".join(f"{name!r} contains {format_list(reader.read_text(name).unique())}." for name in names)
        raise InputError(
            f"No row of {reader.table.path} matches {format_cli_option('where', *options.where)}. {contents}"
        )
    retain_rows(np.flatnonzero(satisfies_where), "are left out by --where")
    if options.id:
        subject_column: str | None = reader.table.require_column(options.id)
    else:
        subject_column = next(filter(has_identifier_name, reader.table.cells.columns[:1]), None)
    scale = TimeScale.from_start_column(reader, options.start, subject_column)
    observed = design_reader.read_outcome(scale, options, reference_status)
    if selection := design_reader.select_rows(scale, options, observed, subject_column):
        retain_rows(selection.row_indices, selection.exclusion_reason)
        return selection.observed, excluded_row_counts, selection.layout_columns
    return observed, excluded_row_counts, ()


def _expand_rows(source: CohortFile, observed: ObservedOutcome, counts: np.ndarray | None) -> CohortFile:
    """Return `source` with the design's additional rows, each row repeated `counts` times, and the summary finding.

    `observed` and `counts` have one entry per row of `source.cohort`. The copies of a row keep its `group`.
    """
    reader, options, row_count = source.reader, source.options, len(source.cohort)
    indices, observed = source.design_reader.split_rows(observed, source.cohort.subject)
    subject, size = source.cohort.subject[indices], f"{row_count} rows"
    if counts is not None:
        column = reader.table.require_column(str(options.frequency_weight))
        row_numbers = source.x.index[indices]
        expansion = RowExpansion.from_counts(
            counts[indices],
            subject,
            source.x.shape[1],
            lambda row: f"{reader.describe_column(column)}, row {row_numbers[row]}",
        )
        indices, observed, subject = indices[expansion.source_rows], observed[expansion.source_rows], expansion.subject
        size += f", which {column!r} counts as {subject.max() + 1:,} units"
    rows, has_outcome, x = source.rows, source.has_outcome, source.x
    if len(indices) > row_count:
        repeats = np.ones(len(has_outcome), int)
        repeats[has_outcome] = np.bincount(indices)
        file_rows = np.repeat(np.arange(len(repeats)), repeats)
        rows, has_outcome = (
            CovariateRows(rows.identifiers.iloc[file_rows], rows.x.iloc[file_rows]),
            has_outcome[file_rows],
        )
        x = rows.x if has_outcome.all() else rows.x[has_outcome]
    # These are the counts that a user can check against what they know of the cohort.
    event_column = reader.table.require_column(options.event or options.exit_column)
    last_rows = (
        find_first_rows(subject, -observed.outcome.time - observed.outcome.entry)
        if subject.max() + 1 < len(subject)
        else None
    )
    final = observed if last_rows is None else observed[last_rows]
    has_continued_rows = (final.outcome.event == 0).sum() < (observed.outcome.event == 0).sum()
    phrases = [
        *source.design_reader.describe_outcome(observed, event_column),
        final.format_count(0, "censored subjects" if has_continued_rows else "censored", event_column),
    ]
    if options.keep:  # the estimators do not check these columns for missing-value codes
        x.attrs[KEPT_COLUMNS_KEY] = [name for name in x.columns if name in reader.kept_columns]
    cohort = Cohort.from_data(x, observed.outcome, subject)
    return replace(
        source,
        rows=rows,
        has_outcome=has_outcome,
        cohort=cohort,
        status=observed.status,
        group=source.group[indices],
        findings=[f"{size}: {', '.join(phrases)}.", *source.findings, *source.design_reader.describe_subjects(cohort)],
        target=observed.target,
    )


def _raise_if_covariates_empty(
    reader: ColumnReader,
    options: CohortOptions,
    rows: CovariateRows,
    has_outcome: np.ndarray,
    outcome_columns: Sequence[str],
) -> None:
    """Raise if the file's covariates are empty in every row with an outcome, which would fit one curve for all."""
    uses_all_rows = has_outcome.all() and not options.where
    if uses_all_rows or any(values[has_outcome].nunique() > 1 for _, values in rows.x.items()):
        return
    ignored_columns = [*outcome_columns, *map(reader.table.require_column, options.drop)]
    candidates = reader.table.cells.columns.difference(ignored_columns, sort=False)
    if empty_columns := [name for name in candidates if (reader.read_text(name)[has_outcome] == "").all()]:
        subject_column = next(iter(rows.identifiers), "COL")
        raise InputError(
            f"No row with an outcome has covariates: {format_list(empty_columns)} are empty in those rows. If a "
            "subject's "
            f"first row contains them, keep that row and one outcome row, and pass "
            f"{format_cli_option('id', subject_column)}."
        )


def _read_dropped_numbers(source: CohortFile) -> dict[str, np.ndarray]:
    """Return the numeric columns passed to --drop, for the rows of `source.x`."""
    columns = {}
    for name in map(source.reader.table.require_column, source.options.drop[:MAX_AUDITED_DROPPED_COLUMNS]):
        if source.reader.table.cells[name].dtype.kind in "iuf" and not has_identifier_name(name):
            with suppress(InputError):  # a column may be dropped because it is invalid
                columns[name] = source.read_column(name, "number").to_numpy(float)
    return columns


def _describe_leaks(source: CohortFile) -> list[str]:
    """Return the lines of an error message on the covariates that leak the outcome; no lines if there are none."""
    design_reader, reader, options, cohort = source.design_reader, source.reader, source.options, source.cohort
    origin = TimeScale.from_start_column(reader, options.start).origin
    origin = None if origin is None else origin.loc[source.x.index]
    # The time of another endpoint identifies that endpoint's flag, even if the time is dropped.
    if dropped_columns := _read_dropped_numbers(source):
        cohort = replace(cohort, x=pd.concat([cohort.x, pd.DataFrame(dropped_columns, cohort.x.index)], axis=1))
    if design_reader.multiple_rows_per_subject:
        leaks = find_history_leaks(cohort, origin, design_reader.multiple_events_per_subject)
    else:
        leaks = find_outcome_leaks(cohort.x, cohort.outcome, origin)
    kept_columns = {reader.table.require_column(name) for name in options.keep}
    leaks = {name: reason for name, reason in leaks.items() if name not in kept_columns and name in source.x}
    if not leaks:
        return []
    return [
        "These covariates appear to leak the outcome, which would overstate the accuracy of predictions:",
        *(f"  {name!r}: {reason}." for name, reason in leaks.items()),
        f"To exclude them, pass {format_cli_option('drop', *leaks)}",
        "Pass one to --keep only if its value is known at the start of follow-up.",
    ]
