"""Fit SurvPFN and the baseline models on each split, and predict the first event of the held-out subjects."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, cast

import numpy as np
import pandas as pd

from survpfn.app.models import FitConfig
from survpfn.app.prediction.request import PredictionRequest
from survpfn.app.report.assessment import (
    SURVPFN_NAME,
    create_constant_covariates,
    format_predicted_risk_name,
    format_score_model_name,
)
from survpfn.app.report.censoring import CensoringModel
from survpfn.app.report.first_event import KAPLAN_MEIER, FirstEventAssessment, FittedFold
from survpfn.app.report.first_event_methods import describe_methods
from survpfn.app.report.per_row_start import START_COLUMN, PerRowStartPredictor, predict_nonparametric_incidence
from survpfn.app.report.plan import ValidationPlan, resolve_evaluation_times, resolve_scoring_window
from survpfn.common.errors import InputError
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.eval.baselines.cox_variants import LinearCox, ScoreCox, SplineCox, StepwiseCox
from survpfn.eval.baselines.proportional import KaplanMeier
from survpfn.eval.baselines.residual_forest import ResidualForest
from survpfn.eval.folds import map_splits
from survpfn.eval.predictor import CauseSpecificPredictor, HazardModel, SurvPFNPredictor
from survpfn.model.estimator import SurvPFN
from survpfn.model.support import TimeSupport
from survpfn.model.threads import get_usable_cores, limit_threads
from survpfn.stats.follow_up import get_case_weights

BASELINE_MODELS: dict[str, Callable[[], HazardModel]] = {  # the slowest is last
    "Ridge Cox": LinearCox,
    "Stepwise Cox": StepwiseCox,
    "Spline Cox": SplineCox,
    "Forest": ResidualForest,
}
GRID_POINT_COUNT = 50
MIN_TRAINING_EVENTS = 2  # the ridge penalty is cross-validated
MAX_CONCURRENT_CELLS = 2 * 10**7  # bounds the total size of the table copies of concurrent baseline fits

type RiskAndIncidence = tuple[np.ndarray, np.ndarray]  # (subjects,) and (subjects, times)


class PrefittedPredictor(SurvPFNPredictor):
    """The predictor interface of a `SurvPFN` that is already fitted."""

    def __init__(self, model: SurvPFN, support: TimeSupport) -> None:
        self.model, self.support = model, support


@dataclass(frozen=True)
class _SubjectsAtRisk:
    """The subjects of positive weight who are event-free at the start."""

    rows: np.ndarray  # the index of the row that holds each subject's covariates at the start
    outcome: Outcome

    @classmethod
    def from_cohort(cls, cohort: Cohort, rows: np.ndarray, start: float) -> Self:
        subset = cohort[rows]
        if cohort.has_visits:
            indices, outcome = subset.select_at_landmark(start)
            outcome = replace(outcome, weight=subset.outcome[indices].weight)
        else:
            indices = np.flatnonzero((subset.outcome.time > start) | (start == 0))
            outcome = subset.outcome[indices]
        weighted = np.flatnonzero(get_case_weights(outcome))
        return cls(rows[indices[weighted]], outcome[weighted])


@dataclass(frozen=True)
class _TestSet:
    rows: np.ndarray  # all test rows of a split, including the subjects' earlier visits
    subjects: _SubjectsAtRisk


def assess_first_event(
    plan: ValidationPlan, request: PredictionRequest, fit_config: FitConfig, compare: Sequence[str], unit: str | None
) -> FirstEventAssessment:
    """Return the held-out predictions of SurvPFN and the baseline models on the splits of `plan`.

    Each column in `compare` is an existing score, and adds a baseline model with that column as its only covariate.
    """
    start, end = resolve_scoring_window(plan, request.given)
    splits = [
        (train, _TestSet(test, subjects))
        for train, test in plan.splits
        if len((subjects := _SubjectsAtRisk.from_cohort(plan.test.cohort, test, start)).rows)
    ]
    if not any(1 in test.subjects.outcome.event for _, test in splits):
        raise InputError(f"No held-out row has an event after time {start:g}. Choose an earlier --given, or add data.")
    rows = np.concatenate([test.subjects.rows for _, test in splits])
    outcome = _concatenate_outcomes([test.subjects.outcome for _, test in splits])
    times = resolve_evaluation_times(request.times, outcome, start, end)
    grid = np.linspace(start, times[-1], GRID_POINT_COUNT)
    predicted_risks = {name: plan.read_predicted_risk(name, rows) for name in plan.predicted_risk_columns}

    all_times = np.append(times, grid)
    folds, results = _ModelComparison(plan, fit_config, start, all_times).predict_splits(splits, compare)
    predictions = {name: np.concatenate([curves for _, curves in results[name]])[None] for name in results}
    risk_scores = {name: np.concatenate([risk for risk, _ in results[name]]) for name in results}
    for column, risk in predicted_risks.items():
        name = format_predicted_risk_name(column)
        predictions[name], risk_scores[name] = np.where(all_times == times[-1], risk[:, None], np.nan)[None], risk
    constant_predictions = [_predict_constant_covariates(fold, all_times, start) for fold in folds]
    censoring_model = CensoringModel.from_plan(plan, rows, outcome, start, float(times[-1]))
    return FirstEventAssessment(
        rows=rows,
        start=start,
        times=times,
        grid=grid,
        predictions=predictions,
        constant_covariate_predictions=np.concatenate(constant_predictions)[None],
        quantities=["Event"],
        axis="Risk",
        methods=describe_methods(plan, censoring_model, folds[0].predictor.model.forecasts_, unit),
        folds=folds,
        risk_scores=risk_scores,
        threshold=plan.threshold,
        censoring_model=censoring_model,
    )


def fit_final_predictor(
    plan: ValidationPlan, fit_config: FitConfig, assessment: FirstEventAssessment
) -> SurvPFNPredictor:
    """Return the model that was tested or, under cross-validation, one fitted to the full cohort."""
    if plan.scheme != "folds":
        return assessment.folds[0].predictor
    return _fit_predictor(plan, fit_config, np.arange(len(plan.training.cohort)), assessment.start)


def _predict_constant_covariates(fold: FittedFold, times: np.ndarray, start: float) -> np.ndarray:
    """Return the incidence (subjects, times) with the same covariates for all subjects, apart from their start."""
    if isinstance(fold.predictor, PerRowStartPredictor):
        x = create_constant_covariates(fold.x).assign(**{START_COLUMN: fold.x[START_COLUMN].to_numpy()})
        return fold.predictor.predict(x, times, start)[1]
    incidence = fold.predictor.predict(create_constant_covariates(fold.x).iloc[:1], times, start)[1]
    return np.repeat(incidence, len(fold.x), 0)


def _fit_predictor(plan: ValidationPlan, fit_config: FitConfig, train: np.ndarray, start: float) -> SurvPFNPredictor:
    """Return the saved model of `plan` if it has one, and otherwise a model fitted to the `train` rows."""
    if plan.saved_model:
        model = cast(SurvPFN, plan.saved_model)  # only the adapters of SurvPFN's designs use this module
        if plan.unshifted_training:
            return PerRowStartPredictor(model)
        return PrefittedPredictor(model, TimeSupport(np.array([model.supported_range(start)]), start))
    source = (plan.unshifted_training or plan.training).select_rows(train)
    model = fit_config.fit_survival_model(source)
    if plan.unshifted_training:
        return PerRowStartPredictor(model)
    return PrefittedPredictor(model, TimeSupport.from_outcome(source.cohort.outcome))


@dataclass(frozen=True)
class _BaselineSpec:
    """A baseline model, with its covariates for all rows of the training cohort and of the test cohort."""

    create_model: Callable[[], HazardModel]
    x_train: pd.DataFrame
    x_test: pd.DataFrame


@dataclass(frozen=True)
class _ModelComparison:
    """Predicts the incidence at `times`, conditional on no event by `start`, with every model."""

    plan: ValidationPlan
    fit_config: FitConfig
    start: float
    times: np.ndarray

    def predict_splits(
        self, splits: Sequence[tuple[np.ndarray, _TestSet]], compare: Sequence[str]
    ) -> tuple[list[FittedFold], dict[str, list[RiskAndIncidence]]]:
        """Return SurvPFN's fitted folds, and by model name the predictions for each split."""
        baselines = self._list_baselines(compare)
        with self._open_executor() as executor:
            pending = {  # the slowest first, which balances the load
                name: map_splits(partial(self._predict_baseline, baselines[name]), splits, f"Fitting {name}", executor)
                for name in reversed(baselines)
            }
            survpfn_results = list(map_splits(self._predict_survpfn, splits, f"Fitting {SURVPFN_NAME}"))
            predictions = {SURVPFN_NAME: [prediction for _, prediction in survpfn_results]}
            predictions |= {name: list(pending[name]) for name in baselines}
        return [fold for fold, _ in survpfn_results], predictions

    @contextmanager
    def _open_executor(self) -> Iterator[Executor | None]:
        """Yield a thread pool for the baseline models, or None if cores or memory allow only one fit at a time.

        Trees and matrix products release the GIL, so the pool runs while SurvPFN is fitted.
        """
        worker_count = min(MAX_CONCURRENT_CELLS // max(self.plan.training.x.size, 1), len(get_usable_cores()))
        if worker_count <= 1:
            yield None
            return
        with limit_threads(0):
            executor = ThreadPoolExecutor(worker_count)
            try:
                yield executor
            finally:
                executor.shutdown(cancel_futures=True)

    def _list_baselines(self, compare: Sequence[str]) -> dict[str, _BaselineSpec]:
        plan, x_train, x_test = self.plan, self.plan.training.x, self.plan.test.x
        baselines = {KAPLAN_MEIER: _BaselineSpec(KaplanMeier, x_train[[]], x_test[[]])}
        if not plan.saved_model:
            baselines |= {name: _BaselineSpec(factory, x_train, x_test) for name, factory in BASELINE_MODELS.items()}
        return baselines | {
            format_score_model_name(name): _BaselineSpec(ScoreCox, *plan.read_existing_score(name)) for name in compare
        }

    def _predict_survpfn(self, train: np.ndarray, test: _TestSet) -> tuple[FittedFold, RiskAndIncidence]:
        predictor = _fit_predictor(self.plan, self.fit_config, train, self.start)
        x = predictor.with_history(self.plan.test.cohort[test.rows])
        x = x.iloc[np.searchsorted(test.rows, test.subjects.rows)]
        return FittedFold(predictor, x), predictor.predict(x, self.times, self.start)

    def _predict_baseline(self, baseline: _BaselineSpec, train: np.ndarray, test: _TestSet) -> RiskAndIncidence:
        if baseline.create_model is KaplanMeier and (unshifted := self.plan.unshifted_training):
            row_starts = self.plan.test.x[START_COLUMN].to_numpy()[test.subjects.rows]
            incidence = predict_nonparametric_incidence(
                unshifted.cohort.outcome[train], row_starts + self.start, self.times - self.start
            )
            return incidence[:, self.times.argmax()], incidence
        full_cohort = replace(self.plan.training.cohort, x=baseline.x_train)
        if full_cohort.has_visits and not self.fit_config.hold_covariates:  # a landmark model, as SurvPFN is
            subjects = _SubjectsAtRisk.from_cohort(full_cohort, train, self.start)
            cohort = Cohort.from_data(full_cohort.x.iloc[subjects.rows], subjects.outcome)
        else:
            cohort = full_cohort[train[get_case_weights(full_cohort.outcome)[train] > 0]]
        if (event_count := (cohort.outcome.event == 1).sum()) < MIN_TRAINING_EVENTS:
            raise InputError(
                f"A fold has too few events after time {self.start:g}: {event_count}, where at least "
                f"{MIN_TRAINING_EVENTS} are required. Choose an earlier --given."
            )
        model = CauseSpecificPredictor(baseline.create_model).fit(cohort)
        return model.predict(baseline.x_test.iloc[test.subjects.rows], self.times, self.start)


def _concatenate_outcomes(outcomes: Sequence[Outcome]) -> Outcome:
    """Censoring times move up by one ulp: a row censored at t is event-free at t, so it can be scored at t."""
    entry = np.concatenate([outcome.entry for outcome in outcomes])
    time = np.concatenate([outcome.time for outcome in outcomes])
    event = np.concatenate([outcome.event for outcome in outcomes])
    weight = None if outcomes[0].weight is None else np.concatenate([get_case_weights(outcome) for outcome in outcomes])
    return Outcome(entry, np.where(event == 0, np.nextafter(time, np.inf), time), event, weight)
