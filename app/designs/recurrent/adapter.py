"""The adapter for recurrent events, which predicts each subject's mean event count."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from survpfn.app.designs.adapter import DesignAdapter
from survpfn.app.models import FitConfig
from survpfn.app.prediction.columns import OutputColumns, PredictionStart, split_curves_by_time
from survpfn.app.prediction.request import PredictionRequest
from survpfn.data.cohort.assemble import CohortFile
from survpfn.data.cohort.subjects import find_first_rows
from survpfn.model.designs.recurrent import RecurrentSurvPFN
from survpfn.stats.recurrent import RECURRENCE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from survpfn.app.report.assessment import Assessment
    from survpfn.app.report.plan import ValidationPlan


class RecurrentAdapter(DesignAdapter[RecurrentSurvPFN]):
    model_type = "recurrent"

    def create_estimator(self, fit_config: FitConfig) -> RecurrentSurvPFN:
        return RecurrentSurvPFN(fit_config.weights, fit_config.device, check_missing_codes=False)

    def load_model(self, path: Path, device: str) -> RecurrentSurvPFN:
        model = RecurrentSurvPFN.load(path, device)
        model.set_params(check_missing_codes=False)  # the notes column reports such values per row
        return model

    def is_terminal_event(self, event: np.ndarray) -> np.ndarray:
        return event > RECURRENCE

    def select_prediction_rows(self, source: CohortFile, start_times: np.ndarray) -> np.ndarray:
        cohort = source.cohort
        return np.isin(np.arange(len(cohort)), find_first_rows(cohort.subject, cohort.entry))

    def predict_columns(
        self, model: RecurrentSurvPFN, x: pd.DataFrame, request: PredictionRequest, start: PredictionStart
    ) -> OutputColumns:
        times, given, elapsed = request.times, start.time, request.elapsed
        curves = {"count": model.predict_mean_count(x, times, given, elapsed=elapsed)}
        curves["lower"], curves["upper"] = model.predict_mean_count_interval(
            x, times, request.level, given, elapsed=elapsed
        )
        if model.has_terminal_event_:
            curves["survival"] = model.predict_survival(x, times, given, elapsed=elapsed)
        return {"risk": model.predict(x)} | split_curves_by_time(curves, request, start)

    def plot_prediction(
        self, model: RecurrentSurvPFN, x: pd.DataFrame, request: PredictionRequest, start: PredictionStart
    ) -> Figure:
        from survpfn.app.designs.recurrent.plots import plot_mean_count

        return plot_mean_count(model, x, level=request.level, given=float(start.time))

    def assess_model(
        self,
        plan: ValidationPlan,
        request: PredictionRequest,
        fit_config: FitConfig,
        compare: Sequence[str],
        unit: str | None,
    ) -> Assessment:
        from survpfn.app.designs.assessment import assess_with_scorer
        from survpfn.app.designs.recurrent.scoring import RecurrentScorer

        fit_model = partial(self.fit_model, fit_config=fit_config)
        return assess_with_scorer(plan, request, compare, fit_model, RecurrentScorer)
