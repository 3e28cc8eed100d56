"""The interface between the commands and one study design.

Adapters import their plots and scorers inside methods, so that `survpfn predict` loads neither matplotlib nor the
baseline models.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from survpfn.app.models import DesignEstimator, FitConfig, fit_estimator
from survpfn.app.prediction.columns import OutputColumns, PredictionStart, RowNotes, resolve_row_times
from survpfn.app.prediction.request import PredictionRequest
from survpfn.common.errors import InputError
from survpfn.data.cohort.assemble import CohortFile
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.cohort.subjects import find_first_rows
from survpfn.data.outcome import Outcome
from survpfn.data.variables import Kind
from survpfn.model.estimator import SurvPFN

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from survpfn.app.report.assessment import Assessment
    from survpfn.app.report.plan import ValidationPlan

logger = logging.getLogger(__name__)


class DesignAdapter[M: DesignEstimator](ABC):
    """Fits, predicts, plots and validates one study design with estimators of type `M`.

    A new design implements the abstract methods, and overrides the defaults that do not apply to it.
    """

    model_type: str  # names the estimator in messages; designs with the same value can use each other's models
    supported_options: tuple[str, ...] = ()  # the subset of --explain, --horizon, --state and --entered
    predicts_rows_without_outcome = False
    single_row_notice = ""  # logged when new rows are predicted without --visit

    # Fitting and loading

    @abstractmethod
    def create_estimator(self, fit_config: FitConfig) -> M:
        """Return an unfitted estimator."""

    @abstractmethod
    def load_model(self, path: Path, device: str) -> M:
        """Return the model in a file of this study design."""

    def fit_model(self, source: CohortFile, fit_config: FitConfig) -> M:
        """Return an estimator fitted to `source`."""
        return fit_estimator(self.create_estimator(fit_config), source)

    def validate_fit_config(self, fit_config: FitConfig, source: CohortFile) -> None:
        """Raise `InputError` if `fit_config` has an option that does not apply to `source`."""
        if fit_config.hold_covariates and not self.has_time_varying_covariates(source):
            raise InputError(
                f"--hold-covariates is for repeated visits, as --visit reads them, but {source.path} has none. "
                "Leave it out."
            )

    def validate_event_counts(self, source: CohortFile) -> None:
        """Raise `InputError` if the full cohort has too few events for a check that is relaxed in its folds."""
        return

    def require_survival_model(self, model: M, feature: str) -> SurvPFN:
        """Return `model` if it predicts a time to a first event, which `feature` needs; else raise `InputError`."""
        raise InputError(f"{feature} does not support {self.model_type} models. It expects a time to a first event.")

    # Cohort layout

    def has_time_varying_covariates(self, source: CohortFile) -> bool:
        """Return whether the estimator uses the covariates of several rows of a subject."""
        return False

    def has_one_exact_time_per_subject(self, source: CohortFile) -> bool:
        """Return whether each subject has one row, with an exact or right-censored time."""
        return False

    def get_follow_up(self, source: CohortFile) -> Outcome:
        """Return the intervals over which the cohort's rows were observed, which bound the prediction times."""
        return source.cohort.outcome

    def is_terminal_event(self, event: np.ndarray) -> np.ndarray:
        """Return, for the event codes of the subjects' last rows, whether follow-up ended without censoring."""
        return event > 0

    # Prediction

    def validate_request(self, request: PredictionRequest) -> None:
        """Raise `InputError` if `request` sets an option that is not in `supported_options`."""
        is_set = {
            "--explain": request.explain,
            "--horizon": request.horizon is not None,
            "--state": request.state is not None,
            "--entered": request.entered is not None,
        }
        if invalid := [option for option in is_set if is_set[option] and option not in self.supported_options]:
            raise InputError(f"{' and '.join(invalid)} cannot be used with a {self.model_type} model. Leave that out.")

    @abstractmethod
    def select_prediction_rows(self, source: CohortFile, start_times: np.ndarray) -> np.ndarray:
        """Return a (rows,) mask of the cohort rows to predict out of fold, given each row's start time."""

    def get_test_covariates(self, model: M, source: CohortFile, test: np.ndarray) -> pd.DataFrame:
        """Return the model input of the cohort rows at positions `test`; by default their subjects' first rows."""
        cohort = source.cohort
        baseline_rows = find_first_rows(cohort.subject, cohort.entry)[cohort.subject[test]]
        return source.x.iloc[baseline_rows].set_axis(source.x.index[test])

    def get_cohort_start(self, source: CohortFile, row_numbers: pd.Index, time: float | np.ndarray) -> PredictionStart:
        """Return the start, at `time`, of the rows of `source` with index labels `row_numbers`."""
        return PredictionStart(time)

    def get_start_columns(self, model: M, request: PredictionRequest) -> dict[str, Kind]:
        """Return the columns of a new file, other than times, that `get_new_row_start` needs."""
        return {}

    def get_new_row_start(
        self, model: M, request: PredictionRequest, extra: pd.DataFrame, notes: RowNotes
    ) -> PredictionStart:
        """Return the start of new rows, whose non-covariate columns are `extra`. May append to `notes`."""
        return PredictionStart(resolve_row_times(request.given or 0.0, extra))

    @abstractmethod
    def predict_columns(
        self, model: M, x: pd.DataFrame, request: PredictionRequest, start: PredictionStart
    ) -> OutputColumns:
        """Return the numeric output columns of `survpfn predict`, each of shape (rows,)."""

    def annotate_table(
        self, table: pd.DataFrame, notes: RowNotes, start: PredictionStart, end_times: np.ndarray, in_range: np.ndarray
    ) -> None:
        """Add the design's columns to `table` and its messages to `notes`, in place.

        `end_times` is each row's end of follow-up. `in_range` masks the rows whose requested times are all supported.
        """
        return

    @abstractmethod
    def plot_prediction(self, model: M, x: pd.DataFrame, request: PredictionRequest, start: PredictionStart) -> Figure:
        """Return the figure of `--plot` for the single row of `x`. The fields of `start` are scalars."""

    # Validation

    @abstractmethod
    def assess_model(
        self,
        plan: ValidationPlan,
        request: PredictionRequest,
        fit_config: FitConfig,
        compare: Sequence[str],
        unit: str | None,
    ) -> Assessment:
        """Fit SurvPFN and the baseline models on each split of `plan`, and return their held-out predictions.

        `compare` names columns of existing scores, each of which adds a baseline model. `unit` is the time unit.
        """


def select_rows_at_risk(cohort: Cohort, start_times: np.ndarray) -> np.ndarray:
    """Return a (rows,) mask of the rows with entry <= start time < time: at most one per subject and start time."""
    is_at_risk = (cohort.entry <= start_times) & (start_times < cohort.outcome.time)
    if not is_at_risk.any():
        raise InputError(
            f"No subject was under observation at the start: follow-up runs from {cohort.entry.min():g} to "
            f"{cohort.outcome.time.max():g}. Choose another start with --given."
        )
    logger.info("Each subject at risk at the start is predicted from what was known then. --given moves the start.")
    return is_at_risk
