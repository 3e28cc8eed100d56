"""The interface through which every model is evaluated, and its adapters for SurvPFN and single-cause models."""

from collections.abc import Callable
from os import PathLike
from typing import Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd

from survpfn.data.cohort.cohort import Cohort
from survpfn.eval.feature_encoder import FeatureEncoder
from survpfn.model.estimator import SurvPFN
from survpfn.model.support import TimeSupport
from survpfn.stats.curves import CumulativeHazard, HazardCurves

ROWS_PER_CHUNK = 2048


class Predictor(Protocol):
    def fit(self, cohort: Cohort) -> Self: ...

    def predict(
        self, x: pd.DataFrame, times: np.ndarray, start: float = 0, cause: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict the cumulative incidence of one cause.

        Parameters
        ----------
        x : DataFrame of shape (rows, columns)
        times : ndarray of shape (times,)
            On the cohort's time scale.
        start : float
            Predictions are conditional on no event by this time.
        cause : int
            The event code.

        Returns
        -------
        risk : ndarray of shape (rows,)
            Higher values predict earlier events.
        incidence : ndarray of shape (rows, times)
        """


@runtime_checkable
class HistoryPredictor(Protocol):
    def with_history(self, cohort: Cohort) -> pd.DataFrame:
        """Return the `x` for `predict`: each row with features of its subject's earlier rows, never of later ones."""


class HazardModel(Protocol):
    """A model of a single cause, fitted to an encoded matrix `x` (rows, features)."""

    def fit(self, x: np.ndarray, cohort: Cohort) -> Self: ...

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, CumulativeHazard]:
        """Return a risk score (rows,), and a function from times to cumulative hazards (rows, times)."""


def clip_to_support(support: TimeSupport, start: float, times: np.ndarray) -> tuple[float, np.ndarray]:
    """Return `start` and `times`, clipped to the first span of `support` that ends at or after `start`.

    A training fold may begin later or end earlier than its cohort. Every model's curves then start when the fold's
    risk set is first nonempty, and stay constant once it is empty.
    """
    span_index = min(int(np.searchsorted(support.spans[:, 1], start)), len(support.spans) - 1)
    span_start, span_end = support.spans[span_index]
    start = float(np.clip(start, span_start, span_end))
    return start, np.clip(times, start, span_end)


class SurvPFNPredictor:
    """SurvPFN as a `Predictor`. On start-stop rows it holds covariates constant, as Cox does, unless `forecast`."""

    def __init__(
        self, weights: str | PathLike[str] | None = None, device: str = "auto", forecast: bool = False
    ) -> None:
        self.model = SurvPFN(weights, device, covariates="forecast" if forecast else "held")

    def fit(self, cohort: Cohort) -> Self:
        self.model.fit(cohort.x, cohort.outcome, subject=cohort.subject if cohort.has_visits else None)
        self.support = TimeSupport.from_outcome(cohort.outcome)
        return self

    def with_history(self, cohort: Cohort) -> pd.DataFrame:
        return self.model.with_history(cohort.x, cohort.subject, cohort.entry) if self.model.forecasts_ else cohort.x

    def predict(
        self, x: pd.DataFrame, times: np.ndarray, start: float = 0, cause: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        start, times = clip_to_support(self.support, start, times)
        causes = self.model.causes_
        curve = "survival" if len(causes) == 1 else "incidence"  # survival is cheaper: it needs no integration grid
        outputs = self.model.predict_outputs(x, ["risk", curve], times, start, cause=cause, extrapolate=True)
        return outputs["risk"], 1 - outputs[curve] if len(causes) == 1 else outputs[curve][causes.index(cause)]


class CauseSpecificPredictor:
    """A `Predictor` with one `HazardModel` per cause, combined by the Aalen-Johansen formula."""

    def __init__(self, create_model: Callable[[], HazardModel]) -> None:
        self.create_model = create_model

    def fit(self, cohort: Cohort) -> Self:
        self.encoder, self.causes, outcome = FeatureEncoder(cohort.x), cohort.outcome.causes, cohort.outcome
        x = self.encoder(cohort.x)
        self.models = [
            self.create_model().fit(x, Cohort(cohort.x, outcome.select_cause(cause), cohort.subject))
            for cause in self.causes
        ]
        self.knots = np.unique(np.quantile(outcome.time[outcome.event > 0], np.linspace(0, 1, 400), method="lower"))
        self.support = TimeSupport.from_outcome(outcome)
        return self

    def predict(
        self, x: pd.DataFrame, times: np.ndarray, start: float = 0, cause: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        encoded, (start, times) = self.encoder(x), clip_to_support(self.support, start, times)
        chunks = np.array_split(encoded, len(encoded) // ROWS_PER_CHUNK + 1)
        risk, incidence = zip(*(self._predict_chunk(chunk, times, start, cause) for chunk in chunks), strict=True)
        return np.concatenate(risk), np.concatenate(incidence)

    def _predict_chunk(
        self, x: np.ndarray, times: np.ndarray, start: float, cause: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """With competing risks, the risk score is the mean incidence over every eighth knot."""
        risks, hazards = zip(*(model.predict(x) for model in self.models), strict=True)
        curves = HazardCurves([_mask_time_zero(hazard) for hazard in hazards], self.knots, start)
        if len(self.causes) == 1:
            return risks[0], 1 - curves.compute_survival(times)
        incidence = curves.compute_incidence(np.append(times, self.knots[::8]))[self.causes.index(cause)]
        return incidence[:, len(times) :].mean(1), incidence[:, : len(times)]


def _mask_time_zero(hazard: CumulativeHazard) -> CumulativeHazard:
    """Return `hazard` with the value 0 at time 0, so that events at time 0 count as just after it, as in SurvPFN."""
    return lambda times: hazard(times) * (times > 0)
