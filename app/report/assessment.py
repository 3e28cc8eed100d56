"""The interface between a study design and the report's sections: held-out predictions, and how to score them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import pandas as pd

SURVPFN_NAME = "SurvPFN"
CONSTANT_COVARIATES_NAME = "SurvPFN with constant covariates"
# A higher "ranking" or "gain" is better and a lower "loss" is better. Models are never compared on "calibration".
type MeasureKind = Literal["ranking", "gain", "loss", "calibration"]


def format_score_model_name(column: str) -> str:
    """Return the name of the baseline model that is fitted to the existing score in `column`."""
    return f"Score: {column}"


def format_predicted_risk_name(column: str) -> str:
    """Return the model name of the predicted risks in `column`, which are scored without refitting."""
    return f"Risk: {column}"


def create_constant_covariates(x: pd.DataFrame) -> pd.DataFrame:
    """Return `x` with every value replaced by its column's median, or its mode if the column is not numeric."""
    columns = {}
    for name, values in x.items():
        observed = values.dropna() if values.notna().any() else values
        is_numeric = values.dtype.kind in "iufM"
        typical = observed.sort_values().iloc[[len(observed) // 2]] if is_numeric else observed.mode(dropna=False)
        columns[name] = typical.array.take(np.zeros(len(x), int))
    return pd.DataFrame(columns, x.index)


@dataclass(frozen=True)
class Measure:
    """The values of one performance measure for each model."""

    name: str
    kind: MeasureKind
    time: float
    samples: dict[str, np.ndarray]  # by model: (resamples,), with the original sample first
    subject_count: int
    overall: bool = False  # whether it summarises all times up to `time`
    # By model: a bound on each resample's difference from the original, for a measure whose resamples are biased up.
    deviations: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Assessment(ABC):
    """Every model's held-out predictions. A `subjects` argument holds sorted indices into `rows`."""

    rows: np.ndarray  # for each scored subject, the index of its row in the test cohort
    start: float
    times: np.ndarray  # the requested times; the last is the horizon
    grid: np.ndarray  # increasing times for curves
    # By model: (quantities, subjects, `times` followed by `grid`). The order is SurvPFN, the model without
    # covariates, and then the other baseline models.
    predictions: dict[str, np.ndarray]
    # SurvPFN's predictions with the same covariates for all subjects, who keep their own start time and state.
    constant_covariate_predictions: np.ndarray
    quantities: list[str]  # what is predicted, such as the states
    axis: str  # the axis label of a predicted value, such as "Risk"
    methods: list[str]  # paragraphs that describe the baseline models and the measures

    @abstractmethod
    def compute_measures(
        self, subjects: np.ndarray, bootstrap_weights: np.ndarray, models: Sequence[str], /
    ) -> list[Measure]:
        """Return the measures of `models`. Column 0 of `bootstrap_weights` (subjects, resamples) is all ones."""

    def compute_report_measures(self, bootstrap_weights: np.ndarray) -> list[Measure]:
        """Return every measure of every model on all subjects, including those that subgroups omit."""
        return self.compute_measures(self.all_subjects, bootstrap_weights, list(self.predictions))

    @abstractmethod
    def compute_primary_measures(
        self, subjects: np.ndarray, bootstrap_weights: np.ndarray, models: Sequence[str], /
    ) -> list[Measure]:
        """Return the measures on which the verdict compares `models`: C if it is defined, and the overall loss."""

    def add_constant_covariate_model(self) -> Self:
        """Return a copy in which `constant_covariate_predictions` is the model `CONSTANT_COVARIATES_NAME`."""
        return replace(
            self, predictions=self.predictions | {CONSTANT_COVARIATES_NAME: self.constant_covariate_predictions}
        )

    @abstractmethod
    def estimate_observed(self, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the nonparametric estimate: (quantities, times), NaN beyond the follow-up of `subjects`."""

    @abstractmethod
    def count_events(self, subjects: np.ndarray) -> int:
        """Return the number of events of `subjects` that the measures use."""

    def select_evaluable(self, subjects: np.ndarray, time: float) -> np.ndarray:
        """Return the `subjects` who had a sufficient probability of being followed up to `time`."""
        return subjects

    @property
    def case_weights(self) -> np.ndarray:
        return np.ones(len(self.rows))

    @property
    def all_subjects(self) -> np.ndarray:
        return np.arange(len(self.rows))

    @property
    def evaluable_subjects(self) -> np.ndarray:
        """The subjects who are scored at the horizon."""
        return self.select_evaluable(self.all_subjects, self.horizon)

    @property
    def horizon(self) -> float:
        return float(self.times[-1])

    def compute_mean(self, subjects: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the case-weighted mean over `subjects` of `values` (all subjects, ...)."""
        return np.average(values[subjects], 0, self.case_weights[subjects])

    def split_by_quantile(self, subjects: np.ndarray, values: np.ndarray, group_count: int) -> list[np.ndarray]:
        """Return up to `group_count` groups of `subjects` with equal case weight, by increasing `values`."""
        ranked = subjects[np.argsort(values[subjects], kind="stable")]
        weight = self.case_weights[ranked]
        group = (group_count * (np.cumsum(weight) - weight / 2) / weight.sum()).astype(int)
        return [np.sort(ranked[group == index]) for index in np.unique(group)]

    def get_time_predictions(self, model: str) -> np.ndarray:
        """Return the predictions of `model` at `times`: (quantities, subjects, times)."""
        return self.predictions[model][..., : len(self.times)]

    def get_grid_predictions(self, model: str) -> np.ndarray:
        """Return the predictions of `model` on `grid`: (quantities, subjects, grid)."""
        return self.predictions[model][..., len(self.times) :]
