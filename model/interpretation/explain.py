"""Attribution of a patient's risk to columns, from the estimator's predictions.

The baseline is the risk R(t) of a typical patient t. On the scale g = log(-log(1 - R)), where a Cox model is additive,
the effect of patient x's column j is the mean of its marginal contributions when added first and when added last:

    e_j = [g(t with x_j) - g(t)] / 2 + [g(x) - g(x with t_j)] / 2

That is its Shapley value if interactions are at most pairwise, from two predictions per column and no sampling.
The remainder of g(x) - g(t), due to higher orders, is distributed in proportion to |e_j|. One slope for all columns,
(R(x) - R(t)) / (g(x) - g(t)), then converts the effects to the risk scale.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd
from sklearn.utils import gen_batches

from survpfn.common.errors import InputError
from survpfn.data.schema import Column, Schema, to_covariate_frame
from survpfn.data.variables import parse_column, to_float_array
from survpfn.model.designs.visits.history import LAST_VISIT, get_history_column_names
from survpfn.model.process_state import emit_warning, isolate_numeric_state, suppress_model_warnings
from survpfn.stats.curves import TINY

BASELINE_COLUMN = "baseline"
# A row costs two predictions per explained column that read every column, so this bounds explained * used columns.
MAX_COLUMN_PRODUCT = 2**18
MIN_EXPLAINED_COLUMNS = 20
CELLS_PER_BATCH = 2**21
MIN_SECANT_STEP = 1e-9  # below this difference in g, the slope is the derivative


class ExplainableModel(Protocol):
    """The part of `SurvPFN` that attributions use."""

    schema_: Schema
    causes_: list[int]
    start_: float
    forecasts_: bool

    def strongest_columns(self, count: int) -> list[str]: ...

    def predict_outputs(
        self, X: Any, outputs: Sequence[str], times: Any, given: Any, *, cause: int | None = ..., elapsed: bool = ...
    ) -> dict[str, np.ndarray]: ...


def explain_risk(
    model: ExplainableModel, X: Any, time: float, cause: int | None = None, given: Any = None, elapsed: bool = False
) -> pd.DataFrame:
    """Return the result of `SurvPFN.explain`: an attribution for every column of `X`, and the baseline."""
    names = to_covariate_frame(X).columns
    if BASELINE_COLUMN in names:
        raise InputError(f"X has a column named {BASELINE_COLUMN!r}, which is reserved for the result. Rename it.")
    attributions, baseline = compute_risk_attributions(model, X, time, cause, given, elapsed)
    values = np.column_stack([attributions.reindex(columns=names, fill_value=0), baseline])
    values[np.isnan(baseline)] = np.nan
    return pd.DataFrame(values, attributions.index, [*getattr(X, "columns", range(len(names))), BASELINE_COLUMN])


@isolate_numeric_state
def compute_risk_attributions(
    model: ExplainableModel, X: Any, time: float, cause: int | None = None, given: Any = None, elapsed: bool = False
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the attributions (rows, explained columns) and the baseline risk (rows,)."""
    if np.size(time) != 1:
        raise InputError(f"time must be one time, got {time!r}.")

    def predict_hazard(rows: Any, start: Any) -> np.ndarray:
        """Return -log(1 - risk) (rows,)."""
        if cause is None or [cause] == model.causes_:
            predictions = model.predict_outputs(rows, ["cumulative_hazard"], time, start, elapsed=elapsed)
            return predictions["cumulative_hazard"][:, 0]
        predictions = model.predict_outputs(rows, ["incidence"], time, start, cause=cause, elapsed=elapsed)
        return -np.log(np.maximum(1 - predictions["incidence"][model.causes_.index(cause), :, 0], TINY))

    hazard, table = predict_hazard(X, given), to_covariate_frame(X)
    start = np.broadcast_to(model.start_ if given is None else given, len(table)) if model.forecasts_ else None
    coalitions = _Coalitions(table, _select_explained_columns(model, table), start)
    coalition_hazards = np.empty(len(table) * len(coalitions.masks))
    with suppress_model_warnings():  # the prediction for `X` has just issued the same warnings
        for batch in gen_batches(len(coalition_hazards), max(1, CELLS_PER_BATCH // max(1, table.shape[1]))):
            rows, coalition_indices = np.divmod(np.arange(batch.start, batch.stop), len(coalitions.masks))
            batch_start = np.asarray(given)[rows] if np.size(given) > 1 else given
            coalition_hazards[batch] = predict_hazard(coalitions.build_table(rows, coalition_indices), batch_start)

    attributions = _attribute_risk(hazard, coalition_hazards.reshape(len(table), -1), coalitions.differs_from_typical)
    return pd.DataFrame(attributions, table.index, coalitions.names), -np.expm1(-hazard) - attributions.sum(1)


def _select_explained_columns(model: ExplainableModel, table: pd.DataFrame) -> list[Column]:
    """Return all used columns, or the strongest ones of a wide table."""
    columns = sorted(model.schema_.describe_columns(), key=lambda column: table.columns.get_loc(column.name))
    max_columns = max(MIN_EXPLAINED_COLUMNS, MAX_COLUMN_PRODUCT // max(1, len(columns)))
    if len(columns) <= max_columns:
        return columns
    emit_warning(
        f"Of {len(columns):,} columns, the {max_columns} strongest get shares. The rest count towards the baseline."
    )
    strongest = set(model.strongest_columns(max_columns))
    return [column for column in columns if column.name in strongest]


def get_typical_value(column: Column) -> Any:
    """Return the most frequent level, the middle of ordered levels, or the midpoint of the quartiles."""
    if column.levels:
        return column.levels[(len(column.levels) - 1) // 2 if column.kind == "ordered" else 0]
    if column.kind == "date":
        return pd.Timestamp(column.midhinge, unit="D").round("D")
    return np.round(column.midhinge or 0.0) if column.is_integer or column.kind == "boolean" else column.midhinge


class _Coalitions:
    """Rows in which the columns outside a coalition have typical values.

    The coalitions are: no column, each single column, and the complement of each single column. In a forecast from
    visits, a marker's history columns belong to the marker. The typical patient's markers have been constant, and were
    last measured at `start`.
    """

    def __init__(self, table: pd.DataFrame, columns: list[Column], start: np.ndarray | None) -> None:
        self.values = {column.name: _append_typical_value(table[column.name], column) for column in columns}
        differs = {name: values[:-1] != values[-1] for name, values in self.values.items()}
        self.history: dict[str, tuple[int, np.ndarray]] = {}  # by history column: its attribution index, typical values
        if start is not None and LAST_VISIT in table:
            groups = {
                name: dict.fromkeys(get_history_column_names([name]), np.zeros(len(table))) for name in self.values
            }
            for index, (name, group) in enumerate((groups | {LAST_VISIT: {LAST_VISIT: start}}).items()):
                for member in group.keys() & set(table):
                    self.history[member] = index, group[member]
                    differs[name] = differs.get(name, False) | (table[member].to_numpy(float) != group[member])
        self.names, self.other_columns = list(differs), table.drop(columns=list(self.values))
        self.differs_from_typical = np.array(list(differs.values()), bool).reshape(len(differs), len(table)).T
        singletons = np.eye(len(differs), dtype=bool)
        self.masks = np.vstack([np.zeros(len(differs), bool), singletons, ~singletons])  # (coalitions, attributions)

    def build_table(self, rows: np.ndarray, coalition_indices: np.ndarray) -> pd.DataFrame:
        """Return one row for each pair of a row index and a coalition index."""
        is_member, others = self.masks[coalition_indices].T, self.other_columns.iloc[rows].reset_index(drop=True)
        explained = {
            name: values[np.where(is_member[index], rows, -1)]
            for index, (name, values) in enumerate(self.values.items())
        }
        for name, (index, typical) in self.history.items():
            others[name] = np.where(is_member[index], others[name], typical[rows])
        return pd.concat([pd.DataFrame(explained), others], axis=1)


def _append_typical_value(values: pd.Series, column: Column) -> Any:
    typical = get_typical_value(column)
    if column.levels:
        return pd.Categorical.from_codes(*pd.factorize(np.append(values.to_numpy(object), typical)))
    if column.kind == "date":
        return np.append(parse_column(values, "date").to_numpy("datetime64[us]"), np.datetime64(typical, "us"))
    return np.append(to_float_array(values, column.kind), np.float64(typical))


def _attribute_risk(hazard: np.ndarray, coalition_hazards: np.ndarray, differs_from_typical: np.ndarray) -> np.ndarray:
    """Return attributions (rows, columns), from -log(1 - risk) of the rows (rows,) and of (rows, coalitions)."""
    g_row, g_coalitions = np.log(np.maximum(hazard, TINY))[:, None], np.log(np.maximum(coalition_hazards, TINY))
    g_typical, g_singletons, g_complements = np.split(g_coalitions, [1, 1 + differs_from_typical.shape[1]], axis=1)
    effects = differs_from_typical * ((g_singletons - g_typical) + (g_row - g_complements)) / 2
    total, sizes = g_row - g_typical, np.abs(effects)
    effects += (total - effects.sum(1, keepdims=True)) * sizes / np.maximum(sizes.sum(1, keepdims=True), TINY)
    risk_difference = np.exp(-coalition_hazards[:, :1]) - np.exp(-hazard[:, None])
    derivative = (hazard * np.exp(-hazard))[:, None]
    slope = np.divide(risk_difference, total, out=derivative, where=np.abs(total) > MIN_SECANT_STEP)
    return slope * effects + 0.0  # no negative zeros
