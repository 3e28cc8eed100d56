"""Read an external cohort, and check that its events and covariates are coded like the model's training cohort."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from survpfn.app.designs.registry import get_adapter
from survpfn.app.models import DesignEstimator, add_stored_missing_codes
from survpfn.common.errors import InputError
from survpfn.data.cells.text import format_list, get_level_key
from survpfn.data.cohort.assemble import CohortFile, read_cohort_file
from survpfn.data.cohort.options import CohortOptions, format_cli_option
from survpfn.data.cohort.status import EventStatus
from survpfn.data.factor import MIN_ROWS_PER_LEVEL
from survpfn.data.schema import Column, Schema
from survpfn.data.variables import CATEGORICAL_KINDS, get_level_codes, to_float_array

# Fractions of the external rows. Up to these limits, typos or a broader population explain the mismatch, and it is
# reported without an error.
MAX_UNSEEN_LEVEL_FRACTION, MAX_OUT_OF_RANGE_FRACTION = 0.01, 1 / 3
MIN_REPORTED_OUT_OF_RANGE_FRACTION = 0.05
MAX_CODE_RANGE = 10  # integers within this range may be category codes
MAX_LISTED_LEVELS = 8
MAX_TIME_RATIO = 4  # of median event times; weeks for days give 7, less any difference between the populations


class CodingMismatch(NamedTuple):
    column: str
    description: str  # completes the sentence "Column 'name' ..."
    is_error: bool


def read_external_cohort(
    model: DesignEstimator, path: Path, options: CohortOptions, new_levels: Sequence[str] = ()
) -> CohortFile:
    """Read the cohort at `path` with the covariates of `model`, and validate its coding.

    Unless `options` name the outcome, the outcome columns and event labels stored in `model.notes_` are used.
    `new_levels` names the columns in which a mismatch is expected.
    """
    labels, event_coding = _get_stored_labels(model), None
    if not options.specifies_outcome:
        stored_options = model.notes_.get("outcome", {})
        has_label_options = options.event_is or options.competing or options.censored_is
        defaults = {name: value for name, value in stored_options.items() if not getattr(options, name)}
        options = replace(options, **defaults)
        event_coding = EventStatus(np.empty(0, int), labels) if labels and not has_label_options else None
    expected_type, actual_type = get_adapter(model.study_design).model_type, get_adapter(options.design).model_type
    if actual_type != expected_type:
        raise InputError(
            f"The options describe a {actual_type} cohort. They must name the model's own design, which is "
            f"{expected_type}."
        )
    kinds = {column.name: column.kind for column in model.schema_.describe_columns()}
    source = read_cohort_file(path, add_stored_missing_codes(options, model), kinds, event_coding)
    _validate_event_of_interest(source.status, labels)
    return validate_covariate_coding(source, source.x, model.schema_, new_levels)


def validate_cause_codes(model: DesignEstimator, source: CohortFile) -> None:
    """Raise `InputError` if an event label has another code in `source` than in the model's training cohort.

    Recalibration matches causes by code, so an omitted or reordered cause would adjust the wrong hazard.
    """
    expected = {label: code for code, labels in _get_stored_labels(model).items() for label in labels}
    actual = {label: code for code, labels in source.status.labels.items() for label in labels if not label.isdigit()}
    if recoded := [label for label, code in actual.items() if expected.get(label, code) != code]:
        competing = format_cli_option("competing", *(label for label, code in expected.items() if code > 1))
        label = recoded[0]
        raise InputError(
            f"The label {label!r} has the event code {actual[label]}, but had {expected[label]} in the model's cohort. "
            "Name the events as they were named there" + (f": {competing}" if competing else ".")
        )


def validate_time_unit(model: DesignEstimator, source: CohortFile) -> None:
    """Raise `InputError` if the event times of `source` suggest another unit than that of the model's cohort."""
    outcome, column = source.cohort.outcome, source.reader.table.require_column(source.options.exit_column)
    actual, expected = np.median(outcome.time[outcome.event == 1]), np.median(model.typical_times_)
    if max(actual, expected) > MAX_TIME_RATIO * min(actual, expected) and column not in source.reader.kept_columns:
        raise InputError(
            f"The median event time is {actual:.4g} in {source.path}, but {expected:.4g} in the model's training "
            f"cohort. Convert {column!r} to the model's time unit. If the unit is the same, pass "
            f"{format_cli_option('keep', column)}."
        )


def validate_covariate_coding(
    external: CohortFile,
    x: pd.DataFrame,
    schema: Schema,
    new_levels: Sequence[str],
    x_train: pd.DataFrame | None = None,
) -> CohortFile:
    """Return `external` with a finding for each column of `x` whose values do not match `schema`.

    A mismatch that suggests another coding raises `InputError`, unless the column is in `new_levels`. `x_train` is the
    training covariates, if available; it adds the levels that were too rare to be in `schema`.
    """
    table = external.reader.table
    exempt_columns, findings, errors = {table.require_column(name) for name in new_levels}, [], {}
    for column, description, is_error in (*_find_unseen_levels(schema, x_train, x), *_find_value_mismatches(schema, x)):
        if is_error and table.require_column(column) not in exempt_columns:
            errors[column] = description
        findings.append(f"Column {column!r} {description}.")
    if errors:
        raise InputError(
            f"{external.path} seems to be coded differently from the model's training cohort:\n"
            + "".join(f"  {column!r} {description}.\n" for column, description in errors.items())
            + "Recode the file. If these values really are new, as another hospital's sites are, pass "
            + format_cli_option("new_levels", *errors)
        )
    return replace(external, findings=[*external.findings, *findings])


def _get_stored_labels(model: DesignEstimator) -> dict[int, list[str]]:
    return {int(code): labels for code, labels in model.notes_.get("labels", {}).items()}


def _validate_event_of_interest(status: EventStatus, stored_labels: dict[int, list[str]]) -> None:
    """Reject a competing event used as the event of interest. Numeric labels may differ between files."""
    competing = {label for code, labels in stored_labels.items() if code > 1 for label in labels if not label.isdigit()}
    if swapped := competing & set(status.labels[1]):
        raise InputError(
            f"The model's event of interest is {'+'.join(stored_labels[1])!r}, and {min(swapped)!r} competes with it. "
            f"Pass {format_cli_option('event_is', *stored_labels[1])}."
        )


def _find_unseen_levels(schema: Schema, x_train: pd.DataFrame | None, x: pd.DataFrame) -> Iterator[CodingMismatch]:
    model_levels = {column.name: column.levels for column in schema.describe_columns()}
    for name, fractions in schema.find_unseen_levels(x).items():
        training_keys = set() if x_train is None else set(get_level_codes(x_train[name])[1])
        unseen = {level: fraction for level, fraction in fractions.items() if get_level_key(level) not in training_keys}
        if unseen:
            row_count = round(sum(unseen.values()) * len(x))
            description = (
                f"holds {format_list(map(repr, unseen), MAX_LISTED_LEVELS)} in {row_count} rows, which get no "
                "effect of "
                f"their own: the model knows {format_list(map(repr, model_levels[name]), MAX_LISTED_LEVELS)}"
            )
            is_error = row_count >= MIN_ROWS_PER_LEVEL and row_count > MAX_UNSEEN_LEVEL_FRACTION * len(x)
            yield CodingMismatch(name, description, is_error)


def _find_value_mismatches(schema: Schema, x: pd.DataFrame) -> Iterator[CodingMismatch]:
    for column in schema.describe_columns():
        if x[column.name].isna().all():
            yield CodingMismatch(column.name, "is empty", True)
        elif column.kind not in (*CATEGORICAL_KINDS, "date"):  # a later cohort is expected to have later dates
            values = to_float_array(x[column.name], column.kind)
            yield from _find_range_mismatch(column, values[~np.isnan(values)])


def _find_range_mismatch(column: Column, values: np.ndarray) -> Iterator[CodingMismatch]:
    """Detect another unit (many values out of range) or offset codes (both ends shifted by the same amount)."""
    low, high = np.array([column.low, column.high], float)
    outside_fraction = np.mean((values < low) | (values > high))
    is_shifted = (
        column.is_integer and 0 < high - low <= MAX_CODE_RANGE and values.min() - low == values.max() - high != 0
    )
    if is_shifted or outside_fraction > MIN_REPORTED_OUT_OF_RANGE_FRACTION:
        description = (
            f"runs from {values.min():g} to {values.max():g}, and {outside_fraction:.0%} of its values lie outside "
            f"the model's range of {low:g} to {high:g}"
        )
        yield CodingMismatch(column.name, description, bool(is_shifted or outside_fraction > MAX_OUT_OF_RANGE_FRACTION))
