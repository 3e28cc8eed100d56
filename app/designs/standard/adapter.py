"""The adapter for a time to a first event. It also covers competing risks, left truncation and start-stop rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from survpfn.app.designs.adapter import DesignAdapter, select_rows_at_risk
from survpfn.app.models import FitConfig, get_cause_names
from survpfn.app.prediction.columns import (
    OutputColumns,
    PredictionStart,
    RowNotes,
    append_notes,
    format_time_suffix,
    get_earliest_time,
    split_curves_by_time,
)
from survpfn.app.prediction.request import PredictionRequest
from survpfn.data.cohort.assemble import CohortFile
from survpfn.model.estimator import SurvPFN
from survpfn.model.interpretation.explain import compute_risk_attributions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from survpfn.app.report.assessment import Assessment
    from survpfn.app.report.plan import ValidationPlan


class StandardAdapter(DesignAdapter[SurvPFN]):
    """Also the base class of the other designs that `SurvPFN` fits."""

    model_type = "survival"
    supported_options = ("--explain", "--horizon")
    predicts_rows_without_outcome = True

    def create_estimator(self, fit_config: FitConfig) -> SurvPFN:
        return fit_config.create_survival_estimator()

    def load_model(self, path: Path, device: str) -> SurvPFN:
        model = SurvPFN.load(path, device)
        model.set_params(check_missing_codes=False)  # the notes column reports such values per row
        return model

    def require_survival_model(self, model: SurvPFN, feature: str) -> SurvPFN:
        return model

    def has_time_varying_covariates(self, source: CohortFile) -> bool:
        return source.cohort.has_visits

    def has_one_exact_time_per_subject(self, source: CohortFile) -> bool:
        return not source.cohort.has_visits

    def select_prediction_rows(self, source: CohortFile, start_times: np.ndarray) -> np.ndarray:
        cohort = source.cohort
        return select_rows_at_risk(cohort, start_times) if cohort.has_visits else np.ones(len(cohort), bool)

    def get_test_covariates(self, model: SurvPFN, source: CohortFile, test: np.ndarray) -> pd.DataFrame:
        cohort, x = source.cohort, source.x.iloc[test]
        return model.with_history(x, cohort.subject[test], cohort.entry[test]) if cohort.has_visits else x

    def predict_columns(
        self, model: SurvPFN, x: pd.DataFrame, request: PredictionRequest, start: PredictionStart
    ) -> OutputColumns:
        columns = _predict_survival_columns(model, x, request, start)
        return columns | _predict_attribution_columns(model, x, request, start) if request.explain else columns

    def annotate_table(
        self, table: pd.DataFrame, notes: RowNotes, start: PredictionStart, end_times: np.ndarray, in_range: np.ndarray
    ) -> None:
        append_notes(notes, np.isinf(table["median"].to_numpy()), "median not reached by {:g}", end_times)
        table["median"] = table["median"].replace(np.inf, np.nan)

    def plot_prediction(
        self, model: SurvPFN, x: pd.DataFrame, request: PredictionRequest, start: PredictionStart
    ) -> Figure:
        from survpfn.app.designs.standard.plots import plot_explanation, plot_incidence, plot_survival

        given = float(start.time)
        if request.explain:
            return plot_explanation(model, x, request.last_time + given * request.elapsed, model.causes_[0], given)
        if len(model.causes_) > 1:
            return plot_incidence(model, x, given)
        return plot_survival(model, x, level=request.level if model.has_intervals_ else None, given=given)

    def assess_model(
        self,
        plan: ValidationPlan,
        request: PredictionRequest,
        fit_config: FitConfig,
        compare: Sequence[str],
        unit: str | None,
    ) -> Assessment:
        from survpfn.app.report.held_out import assess_first_event

        return assess_first_event(plan, request, fit_config, compare, unit)


def _predict_survival_columns(
    model: SurvPFN, x: pd.DataFrame, request: PredictionRequest, start: PredictionStart
) -> OutputColumns:
    """Return the risk score, median, curves at `request.times` and RMST, from one pass over `x`."""
    has_competing_risks, horizon = len(model.causes_) > 1, request.horizon or 0
    earliest_time = get_earliest_time(request, start)
    optional_outputs = ["interval"] * model.has_intervals_ + ["incidence"] * has_competing_risks
    outputs = model.predict_outputs(
        x,
        ["risk", "median", "rmst", "survival", *optional_outputs],
        request.times,
        start.time,
        horizon=np.maximum(horizon, earliest_time),
        level=request.level,
        cause=model.causes_[0],
        elapsed=request.elapsed,
    )
    curves = {"survival": outputs["survival"]}
    if model.has_intervals_:
        curves["lower"], curves["upper"] = outputs["interval"]
    if has_competing_risks:
        for name, incidence in zip(get_cause_names(model), outputs["incidence"], strict=True):
            curves[f"incidence_{name}"] = incidence
    return {
        "risk": outputs["risk"],
        "median": outputs["median"],
        **split_curves_by_time(curves, request, start),
        f"rmst_{format_time_suffix(request, horizon)}": np.where(horizon < earliest_time, np.nan, outputs["rmst"]),
    }


def _predict_attribution_columns(
    model: SurvPFN, x: pd.DataFrame, request: PredictionRequest, start: PredictionStart
) -> OutputColumns:
    """Return the `share_*` and `baseline` columns, which sum to the first cause's risk by `request.last_time`."""
    attributions, baseline = compute_risk_attributions(
        model, x, request.last_time, model.causes_[0], start.time, request.elapsed
    )
    columns = {f"share_{name}": values for name, values in attributions.items()} | {"baseline": baseline}
    is_before_start = request.last_time < get_earliest_time(request, start)
    suffix = format_time_suffix(request, request.last_time)
    return {f"{name}_{suffix}": np.where(is_before_start, np.nan, values) for name, values in columns.items()}
