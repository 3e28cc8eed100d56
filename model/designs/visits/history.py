"""Covariates that summarize a subject's earlier visits. A row's history never depends on a later row."""

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.outcome import validate_nonnegative_array
from survpfn.data.schema import Schema

LAST_VISIT, LANDMARK, SINCE_VISIT = "last visit", "landmark", "time since the last visit"


def add_history(
    schema: Schema,
    markers: list[str],
    table: pd.DataFrame,
    subject: np.ndarray,
    visit: np.ndarray,
    visit_interval: float,
) -> pd.DataFrame:
    """Return `table` with missing values carried forward, the history columns of `markers`, and the visit time."""
    if reserved_names := {LANDMARK, SINCE_VISIT, LAST_VISIT, *get_history_column_names(markers)} & set(schema.names):
        raise InputError(
            f"X has a column {min(reserved_names)!r}, a name that is reserved for forecasts. Rename or drop it."
        )
    summaries = _summarize_history(schema, markers, table, subject, visit, visit_interval).assign(**{LAST_VISIT: visit})
    filled_table = _carry_observations_forward(schema, table, subject, visit)
    return pd.concat([filled_table.drop(columns=summaries.columns, errors="ignore"), summaries], axis=1)


def add_landmark_columns(
    table: pd.DataFrame, markers: list[str], landmark: np.ndarray, study_start: float = 0
) -> pd.DataFrame:
    """Return the core model's columns at `landmark` (rows,). Absent history is NaN, or 0 at `study_start`."""
    default = np.where(landmark <= study_start, 0, np.nan)
    default_history = {name: default for name in get_history_column_names(markers) if name not in table}
    visit = validate_nonnegative_array(table[LAST_VISIT], LAST_VISIT) if LAST_VISIT in table else landmark - default
    if (after_landmark := visit > landmark).any():
        row = int(after_landmark.argmax())
        raise InputError(
            f"Row {table.index[row]} was measured at {visit[row]:g}, after the forecast's start at "
            f"{landmark[row]:g}. Pass a later `given`, or an earlier visit."
        )
    added_columns = default_history | {LANDMARK: landmark, SINCE_VISIT: landmark - visit}
    return pd.concat(
        [table.drop(columns=[LAST_VISIT, *added_columns], errors="ignore"), pd.DataFrame(added_columns, table.index)],
        axis=1,
    )


def get_history_column_names(markers: list[str]) -> list[str]:
    return [f"{marker}: {summary}" for marker in markers for summary in ("above its mean so far", "trend")]


def find_time_varying_columns(schema: Schema, table: pd.DataFrame, subject: np.ndarray) -> list[str]:
    """Return the columns that vary within a subject and are encoded as one number, so not multi-level factors."""
    by_subject = _encode_numeric_columns(schema, table).groupby(subject)
    is_varying = (by_subject.max() > by_subject.min()).any()
    return is_varying.index[is_varying].tolist()


def _carry_observations_forward(
    schema: Schema, table: pd.DataFrame, subject: np.ndarray, visit: np.ndarray
) -> pd.DataFrame:
    """Return `table` with each missing value replaced by the subject's last observation."""
    order = _sort_visits(subject, visit)
    observed_mask = table[schema.names].notna()
    numbers = _encode_numeric_columns(schema, table)
    observed_mask[numbers.columns] = numbers.notna().to_numpy()
    filled_table, position = table.copy(), np.arange(len(table))
    is_first_visit = np.diff(subject[order], prepend=-1) != 0
    for name in observed_mask.columns[~observed_mask.all()]:
        last_observed = np.maximum.accumulate(
            np.where(observed_mask[name].to_numpy()[order] | is_first_visit, position, 0)
        )
        filled_table[name] = table[name].array[order[last_observed][np.argsort(order)]]
    return filled_table


def _summarize_history(
    schema: Schema,
    markers: list[str],
    table: pd.DataFrame,
    subject: np.ndarray,
    visit: np.ndarray,
    visit_interval: float,
) -> pd.DataFrame:
    """Return each marker's deviation from its running mean, and its running least-squares slope, in encoded units.

    The slope is per `visit_interval`. It is shrunk as if by one more pair of equal values that far apart; otherwise
    two visits a day apart would give an extreme slope.
    """
    order = _sort_visits(subject, visit)
    values, group = _encode_numeric_columns(schema, table)[markers].iloc[order].reset_index(drop=True), subject[order]
    elapsed = (visit[order] - pd.Series(visit[order]).groupby(group).transform("first").to_numpy()) / visit_interval
    observed_times = values.notna() * elapsed[:, None]

    def compute_running_sum(terms: pd.DataFrame) -> pd.DataFrame:
        return terms.fillna(0).astype(float).groupby(group).cumsum()

    count = compute_running_sum(values.notna()).replace(0, np.nan)
    mean, total_time = compute_running_sum(values) / count, compute_running_sum(observed_times)
    trend = (compute_running_sum(observed_times * values) - total_time * mean) / (
        compute_running_sum(observed_times**2) - total_time**2 / count + 0.5
    )
    summaries = np.stack([values.groupby(group).ffill() - mean, trend], 2).reshape(len(table), 2 * len(markers))
    return pd.DataFrame(summaries[np.argsort(order)], table.index, get_history_column_names(markers))


def _encode_numeric_columns(schema: Schema, table: pd.DataFrame) -> pd.DataFrame:
    """Return the encoded values of the variables that have one numeric encoded column."""
    variable = schema.variable_indices[: len(schema.variable_indices) * bool(schema.names)]
    numeric_indices = np.flatnonzero(
        (np.bincount(variable)[variable] == 1) & (schema.level_counts[: len(variable)] == 0)
    )
    return pd.DataFrame(
        schema.encode(table)[numeric_indices].T.astype(float),
        columns=[schema.names[index] for index in variable[numeric_indices]],
    )


def _sort_visits(subject: np.ndarray, visit: np.ndarray) -> np.ndarray:
    order = np.lexsort((visit, subject))
    if (is_duplicate := (np.diff(subject[order]) == 0) & (np.diff(visit[order]) == 0)).any():
        first, second = order[:-1][is_duplicate][0], order[1:][is_duplicate][0]
        raise InputError(f"Rows {first} and {second} are the same visit of one subject. Merge them.")
    return order
