"""The adapter for multi-state models, which predicts the probability of each state."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from survpfn.app.designs.adapter import DesignAdapter, select_rows_at_risk
from survpfn.app.models import FitConfig
from survpfn.app.prediction.columns import (
    OutputColumns,
    PredictionStart,
    RowNotes,
    append_notes,
    raise_if_any_row,
    resolve_row_times,
    split_curves_by_time,
)
from survpfn.app.prediction.request import PredictionRequest
from survpfn.data.cells.text import casefold_cell_text
from survpfn.data.cohort.assemble import CohortFile
from survpfn.data.designs.sojourns import Sojourns
from survpfn.data.variables import Kind
from survpfn.model.designs.multi_state import MultiStateSurvPFN

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from survpfn.app.report.assessment import Assessment
    from survpfn.app.report.plan import ValidationPlan


class MultiStateAdapter(DesignAdapter[MultiStateSurvPFN]):
    model_type = "multi-state"
    supported_options = ("--state", "--entered")

    def create_estimator(self, fit_config: FitConfig) -> MultiStateSurvPFN:
        estimator = MultiStateSurvPFN(fit_config.weights, fit_config.device, check_missing_codes=False)
        if fit_config.is_fold:  # `validate_event_counts` applied the minimum to the full cohort
            estimator.min_transitions = 1
        return estimator

    def load_model(self, path: Path, device: str) -> MultiStateSurvPFN:
        model = MultiStateSurvPFN.load(path, device)
        model.set_params(check_missing_codes=False)  # the notes column reports such values per row
        return model

    def validate_event_counts(self, source: CohortFile) -> None:
        _parse_sojourns(source).require_transitions()

    def select_prediction_rows(self, source: CohortFile, start_times: np.ndarray) -> np.ndarray:
        return select_rows_at_risk(source.cohort, start_times)

    def get_cohort_start(self, source: CohortFile, row_numbers: pd.Index, time: float | np.ndarray) -> PredictionStart:
        sojourns, indices = _parse_sojourns(source), source.x.index.searchsorted(row_numbers)  # each row's first copy
        state = np.array(sojourns.states, object)[sojourns.origin[indices]]
        return PredictionStart(time, state, sojourns.state_entry_time[indices])

    def get_start_columns(self, model: MultiStateSurvPFN, request: PredictionRequest) -> dict[str, Kind]:
        column = _get_state_column(model, request)
        return {column: "factor"} if column else {}

    def get_new_row_start(
        self, model: MultiStateSurvPFN, request: PredictionRequest, extra: pd.DataFrame, notes: RowNotes
    ) -> PredictionStart:
        time = resolve_row_times(request.given or 0.0, extra)
        state = model.initial_state_ if request.state is None else request.state
        if column := _get_state_column(model, request):
            raise_if_any_row(extra[column].isna(), f"Column {column!r} has no state", "Fill it in.")
            state = extra[column].to_numpy(object)
        if request.entered is None:
            return PredictionStart(time, state)
        entry_time = resolve_row_times(request.entered, extra)
        is_after_start = pd.Series(entry_time > time, extra.index)
        raise_if_any_row(is_after_start, "--entered is after --given", "Start later with --given.")
        for row in np.flatnonzero(np.isnan(entry_time)):
            notes[row].append("taken to have just entered its state")
        return PredictionStart(time, state, entry_time)

    def predict_columns(
        self, model: MultiStateSurvPFN, x: pd.DataFrame, request: PredictionRequest, start: PredictionStart
    ) -> OutputColumns:
        entered, level, elapsed = _get_state_entry_time(start), request.level, request.elapsed
        estimates = model.predict_states_with_intervals(
            x, request.times, start.state, start.time, entered=entered, level=level, elapsed=elapsed
        )
        curves = {f"state_{state}": probabilities for state, (probabilities, _, _) in estimates.items()}
        for state, (_, lower, upper) in estimates.items():
            curves |= {f"lower_{state}": lower, f"upper_{state}": upper}
        return split_curves_by_time(curves, request, start)

    def annotate_table(
        self, table: pd.DataFrame, notes: RowNotes, start: PredictionStart, end_times: np.ndarray, in_range: np.ndarray
    ) -> None:
        has_unsupported_sojourn = table.isna().any(axis=1).to_numpy() & in_range
        append_notes(notes, has_unsupported_sojourn, "the cohort has no stay that long in its state", end_times)
        table["from"] = pd.Series(np.broadcast_to(np.asarray(start.state, object), len(table)), table.index).astype(str)

    def plot_prediction(
        self, model: MultiStateSurvPFN, x: pd.DataFrame, request: PredictionRequest, start: PredictionStart
    ) -> Figure:
        from survpfn.app.designs.multi_state.plots import plot_states

        return plot_states(model, x, start.state, float(start.time), _get_state_entry_time(start))

    def assess_model(
        self,
        plan: ValidationPlan,
        request: PredictionRequest,
        fit_config: FitConfig,
        compare: Sequence[str],
        unit: str | None,
    ) -> Assessment:
        from survpfn.app.designs.assessment import assess_with_scorer
        from survpfn.app.designs.multi_state.scoring import MultiStateScorer

        if isinstance(plan.saved_model, MultiStateSurvPFN):
            states = plan.saved_model.states_
        else:
            self.validate_event_counts(plan.training)
            states = _parse_sojourns(plan.training).states
        fit_model = partial(self.fit_model, fit_config=replace(fit_config, is_fold=True))
        return assess_with_scorer(plan, request, compare, fit_model, partial(MultiStateScorer, states=states))


def _parse_sojourns(source: CohortFile) -> Sojourns:
    return Sojourns.parse(source.y, source.cohort.subject)


def _get_state_column(model: MultiStateSurvPFN, request: PredictionRequest) -> str | None:
    """Return the value of --state if it names a column, which it does unless it is one of the model's states."""
    if request.state is None or casefold_cell_text(request.state) in map(casefold_cell_text, model.states_):
        return None
    return request.state


def _get_state_entry_time(start: PredictionStart) -> float | np.ndarray | None:
    """Return `start.state_entry_time`, with the start time in place of NaN and as its upper bound."""
    return None if start.state_entry_time is None else np.fmin(start.state_entry_time, start.time)
