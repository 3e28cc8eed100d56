"""The range of risks over the values that a patient's missing covariates could have.

The interval of an incomplete row is that of a mean over imputations, so it can be narrower than the interval of any
complete row. The envelope of the complete rows' intervals cannot, which is why the page shows it instead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from survpfn.data.schema import Column
from survpfn.model.estimator import SurvPFN
from survpfn.model.interpretation.explain import get_typical_value

UNIFORM_GRID_POINTS = 21
# In interquartile ranges from the midhinge: a uniform grid would skip most of a skewed column's values.
CENTRAL_GRID_OFFSETS = np.linspace(-2, 2, 17)
MAX_VARIED_COLUMNS = 30
MAX_COLUMN_PRODUCT = 2**12  # bounds varied * used columns, and so the response time of a wide model
MAX_SEARCH_ITERATIONS = 4


class SurvivalBounds(NamedTuple):
    """Extremes of survival over the missing values. Arrays of shape (times,)."""

    minimum: np.ndarray
    maximum: np.ndarray
    lower: np.ndarray  # the lowest lower bound of an interval
    upper: np.ndarray


@dataclass(frozen=True)
class RiskRange:
    at_times: SurvivalBounds
    curve: SurvivalBounds
    # The (minimum, maximum) survival at the last time if only that column were known, by decreasing width.
    by_column: dict[str, tuple[float, float]]


def compute_risk_range(
    model: SurvPFN, x: pd.DataFrame, start: float, times: np.ndarray, grid: np.ndarray, level: float
) -> RiskRange | None:
    """Return the range for the one-row table `x`, or None if it is complete. The sorted `grid` includes `times`."""
    if not (columns := _select_missing_columns(model, x)):
        return None
    spreads = dict(zip(model.schema_.numeric_names, model.schema_.interquartile_range.tolist(), strict=True))
    candidates = {column.name: _list_candidate_values(column, spreads.get(column.name, 0)) for column in columns}
    offsets = np.cumsum([0, *map(len, candidates.values())])
    slices = [slice(*pair) for pair in pairwise(offsets)]
    patient = x.iloc[0].to_dict()

    def predict_objectives(rows: pd.DataFrame, at: np.ndarray) -> np.ndarray:
        """Return (4, rows, times): the quantities whose minima are the fields of `SurvivalBounds`, up to sign."""
        outputs = model.predict_outputs(rows, ["survival", "interval"], at, start, level=level)
        return np.stack([outputs["survival"], -outputs["survival"], outputs["interval"][0], -outputs["interval"][1]])

    # Coordinate descent on each objective at the last time. One iteration is exact for an additive model.
    anchors = [{column.name: get_typical_value(column) for column in columns}] * 4
    visited, extreme_rows = list[dict[str, Any]](), [x]
    for _ in range(MAX_SEARCH_ITERATIONS if len(columns) > 1 else 1):
        pending = [anchor for index, anchor in enumerate(anchors) if anchor not in visited + anchors[:index]]
        if not pending:
            break
        visited += pending
        rows = _vary_each_column([patient | anchor for anchor in pending], candidates)
        objectives = predict_objectives(rows, times)
        extreme_rows.append(rows.iloc[np.unique(objectives.argmin(1))])
        by_anchor = objectives[..., -1].reshape(4, len(pending), -1)
        for index, anchor in enumerate(anchors):
            if anchor in pending:
                objective = by_anchor[index, pending.index(anchor)]
                anchors[index] = {
                    name: values[objective[row_slice].argmin()]
                    for (name, values), row_slice in zip(candidates.items(), slices, strict=True)
                }

    objectives = predict_objectives(pd.concat([rows.astype(object) for rows in extreme_rows]).infer_objects(), grid)
    # The incomplete row counts towards the envelope only: missingness can be informative, but is not a value.
    extremes = np.vstack([objectives[:2, 1:].min(1), objectives[2:].min(1)]) * np.array([[1], [-1], [1], [-1]])
    survival = model.predict_survival(_vary_each_column([patient], candidates), times[-1:], start)[:, 0]
    by_column = {
        name: (survival[row_slice].min().item(), survival[row_slice].max().item())
        for name, row_slice in zip(candidates, slices, strict=True)
    }
    return RiskRange(
        at_times=SurvivalBounds(*extremes[:, np.searchsorted(grid, times)]),
        curve=SurvivalBounds(*extremes),
        by_column=dict(sorted(by_column.items(), key=lambda item: item[1][0] - item[1][1])),
    )


def _select_missing_columns(model: SurvPFN, x: pd.DataFrame) -> list[Column]:
    """Return the columns that are missing in `x`, or the strongest of them if there are too many to vary."""
    is_missing = x.iloc[0].isna()
    missing = {column.name: column for column in model.schema_.describe_columns() if is_missing[column.name]}
    max_count = min(MAX_VARIED_COLUMNS, max(1, MAX_COLUMN_PRODUCT // max(1, x.shape[1])))
    if len(missing) <= max_count:
        return list(missing.values())
    ranked = model.strongest_columns(x.shape[1] - len(missing) + max_count)
    return [missing[name] for name in ranked if name in missing][:max_count]


def _list_candidate_values(column: Column, interquartile_range: float) -> list[Any]:
    """Return every level of `column`, or a grid over the cohort's range."""
    if column.low is None or column.high is None:
        return list(column.levels)
    central = (column.midhinge or 0) + interquartile_range * CENTRAL_GRID_OFFSETS
    values = np.append(np.linspace(column.low, column.high, UNIFORM_GRID_POINTS), central).clip(column.low, column.high)
    values = np.unique(values.round() if column.is_integer else values)
    return list(pd.to_datetime(values, unit="D")) if column.kind == "date" else values.tolist()


def _vary_each_column(anchors: Sequence[Mapping[str, Any]], candidates: Mapping[str, list[Any]]) -> pd.DataFrame:
    """Return one row for each anchor, column and candidate value: the anchor, with that one value replaced."""
    return pd.DataFrame(
        [{**anchor, name: value} for anchor in anchors for name, values in candidates.items() for value in values]
    )
