"""The scorer protocol of the designs that are not scored as a first event, and the parts of their baseline models."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import pandas as pd

from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.eval.baselines.proportional import KaplanMeier, RidgeCox
from survpfn.stats.curves import CumulativeHazard

GRID_STEPS = 20
ROWS_PER_CHUNK = 1024


class DesignScorer(Protocol):
    """The test subjects at one start time, their outcomes, and the scores that are valid for their design.

    In every method, `subjects` are indices into `rows`, `x_test` holds their covariates, and a prediction has the
    shape (quantities, subjects, times). An outcome table `y` includes the columns `entry` and `subject`.
    """

    baseline_names: tuple[str, str]  # the names of the baseline model without and with covariates
    loss_name: str  # the name of the primary score
    pointwise_loss_name: str  # the name of that score at one time; empty if it is defined only for a full curve
    methods_text: str  # the report's paragraph on the baseline models and scores
    axis_label: str  # the name of a predicted value
    quantities: list[str]
    rows: np.ndarray  # (subjects,) the row that holds each subject's covariates
    follow_up: Outcome  # the scored rows; every counted event has the code 1
    follow_up_subject: np.ndarray  # for each row of `follow_up`, its index into `rows`
    subject_follow_up: Outcome  # one row per subject; the event is 0 if follow-up ended by censoring

    def create_grid(self, horizon: float) -> np.ndarray:
        """Return the times over which the primary score is averaged."""

    def predict_survpfn(self, model: Any, x_test: pd.DataFrame, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the prediction of the design's fitted estimator."""

    def predict_baseline(
        self, x: pd.DataFrame, y: pd.DataFrame, x_test: pd.DataFrame, subjects: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """Return the prediction of the baseline model fitted to `x` and `y`; nonparametric if `x` has no columns."""

    def compute_losses(self, prediction: np.ndarray, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the loss with shape (subjects, times), or (subjects, 1) if it is defined only for a full curve.

        Censoring weights are estimated from `subjects`, whose censoring must not depend on their covariates.
        """

    def compute_concordance(
        self, risk: np.ndarray, subjects: np.ndarray, bootstrap_weights: np.ndarray
    ) -> np.ndarray | None:
        """Return C of `risk` (subjects,) per column of `bootstrap_weights`, or None if outcomes have no order."""

    def estimate_observed(self, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the nonparametric estimate (quantities, times), NaN beyond the follow-up of `subjects`."""


class CauseHazardModel:
    """A ridge Cox model of one cause. Without covariates: Kaplan-Meier, or Nelson-Aalen for a recurrent event."""

    def __init__(self, x: np.ndarray, outcome: Outcome, subject: np.ndarray, is_recurrent: bool = False) -> None:
        model = RidgeCox() if x.any() or is_recurrent else KaplanMeier()
        self.model = model.fit(x, Cohort(pd.DataFrame(x), outcome, subject))

    def __call__(self, x: np.ndarray) -> CumulativeHazard:
        """Return the cumulative hazard function of the rows of `x`, which is 0 at times <= 0."""
        model = self.model
        hazard = model.hazard if isinstance(model, KaplanMeier) else model.predict(x)[1]
        return lambda times: hazard(times) * (times > 0) + np.zeros((len(x), 1))


def create_uniform_grid(start: float, horizon: float) -> np.ndarray:
    """Return `GRID_STEPS` equally spaced times in (`start`, `horizon`]."""
    return np.linspace(start, horizon, GRID_STEPS + 1)[1:]


def predict_in_chunks(predict: Callable[[slice], np.ndarray], row_count: int) -> np.ndarray:
    """Return `predict(rows)` for consecutive row slices, concatenated to shape (..., row_count, times)."""
    offsets = range(0, row_count, ROWS_PER_CHUNK)
    return np.concatenate([predict(slice(offset, offset + ROWS_PER_CHUNK)) for offset in offsets], -2)
