"""The report's `Assessment` for any design that has a `DesignScorer`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from survpfn.app.designs.scorer import DesignScorer
from survpfn.app.models import DesignEstimator
from survpfn.app.prediction.request import PredictionRequest
from survpfn.app.report.assessment import (
    CONSTANT_COVARIATES_NAME,
    SURVPFN_NAME,
    Assessment,
    Measure,
    create_constant_covariates,
    format_score_model_name,
)
from survpfn.app.report.censoring import CensoringModel
from survpfn.app.report.plan import ValidationPlan, resolve_evaluation_times, resolve_scoring_window
from survpfn.common.errors import InputError
from survpfn.data.cohort.assemble import CohortFile
from survpfn.eval.folds import map_splits
from survpfn.stats.censoring import group_rows_by_stratum


@dataclass(frozen=True, kw_only=True)
class DesignAssessment(Assessment):
    """Held-out predictions whose scores are computed by `scorer`."""

    scorer: DesignScorer
    fold_index: np.ndarray  # (subjects,)
    censoring_model: CensoringModel

    def select_evaluable(self, subjects: np.ndarray, time: float) -> np.ndarray:
        censoring_model = self.censoring_model.select_rows(subjects)
        if not censoring_model.scorer.weights.is_stratified:
            return subjects
        return subjects[censoring_model.compute_evaluable_mask(time)]

    def compute_primary_measures(
        self, subjects: np.ndarray, bootstrap_weights: np.ndarray, models: Sequence[str]
    ) -> list[Measure]:
        mask = np.isin(subjects, self.select_evaluable(subjects, self.horizon))
        if not (subject_count := int(mask.sum())):
            return []
        concordance = {
            model: samples
            for model in models
            if (samples := self._compute_concordance(model, subjects[mask], bootstrap_weights[mask])) is not None
        }
        curves = {model: self.get_grid_predictions(model) for model in models}
        losses = self._compute_mean_losses(curves, self.grid, subjects, mask, bootstrap_weights)
        end_time = float(self.scorer.follow_up.time.max())  # C compares pairs over all follow-up
        measures = [Measure("C", "ranking", end_time, concordance, subject_count, overall=True)]
        loss = Measure(self.scorer.loss_name, "loss", float(self.grid[-1]), losses, subject_count, overall=True)
        return [*measures, loss] if concordance else [loss]

    def compute_measures(
        self, subjects: np.ndarray, bootstrap_weights: np.ndarray, models: Sequence[str]
    ) -> list[Measure]:
        measures = self.compute_primary_measures(subjects, bootstrap_weights, models)
        if not (name := self.scorer.pointwise_loss_name):
            return measures
        for index, time in enumerate(self.times.tolist()):
            if (mask := np.isin(subjects, self.select_evaluable(subjects, time))).any():
                predictions = {model: self.get_time_predictions(model)[..., [index]] for model in models}
                losses = self._compute_mean_losses(predictions, self.times[[index]], subjects, mask, bootstrap_weights)
                measures.append(Measure(name, "loss", time, losses, int(mask.sum())))
        return measures

    def estimate_observed(self, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Average the estimates of the censoring strata. Neighbours are merged where one has no follow-up left."""
        stratum = self.censoring_model.select_rows(subjects).scorer.weights.stratum
        observed = np.full((len(self.quantities), len(times)), np.nan)
        for shift in range(int(stratum.max()).bit_length() + 1):
            groups = group_rows_by_stratum(stratum >> shift)
            estimates = [self.scorer.estimate_observed(subjects[group], times) for group in groups]
            observed = np.where(np.isnan(observed), np.average(estimates, 0, list(map(len, groups))), observed)
            if not np.isnan(observed).any():
                break
        return observed

    def count_events(self, subjects: np.ndarray) -> int:
        outcome = self.scorer.follow_up[np.isin(self.scorer.follow_up_subject, subjects)]
        return int(outcome.event[outcome.time <= self.grid[-1]].sum())

    def _compute_mean_losses(
        self,
        predictions: dict[str, np.ndarray],
        times: np.ndarray,
        subjects: np.ndarray,
        is_evaluable: np.ndarray,
        bootstrap_weights: np.ndarray,
    ) -> dict[str, np.ndarray]:
        """Return each model's mean loss (resamples,) over `times`, with censoring weights from within each stratum."""
        stratum = self.censoring_model.select_rows(subjects).scorer.weights.stratum
        losses = np.zeros((len(predictions), len(subjects)))
        for group in group_rows_by_stratum(stratum):
            if is_evaluable[group].any():
                members = subjects[group]
                losses[:, group] = [
                    self.scorer.compute_losses(prediction[:, members], members, times).mean(1)
                    for prediction in predictions.values()
                ]
        means = losses @ bootstrap_weights / (is_evaluable @ bootstrap_weights).clip(1)
        return dict(zip(predictions, means, strict=True))

    def _compute_concordance(
        self, model: str, subjects: np.ndarray, bootstrap_weights: np.ndarray
    ) -> np.ndarray | None:
        """Return the size-weighted mean of C within folds. Pairs across folds would mostly compare baseline hazards."""
        risk, fold_index = self.get_time_predictions(model)[0, subjects, -1], self.fold_index[subjects]
        masks = fold_index == np.unique(fold_index)[:, None]
        by_fold = [
            self.scorer.compute_concordance(risk[mask], subjects[mask], bootstrap_weights[mask]) for mask in masks
        ]
        if by_fold[0] is None:
            return None
        return np.ma.filled(np.ma.average(np.ma.masked_invalid(np.array(by_fold)), 0, masks.sum(1)), np.nan)


def assess_with_scorer(
    plan: ValidationPlan,
    request: PredictionRequest,
    compare: Sequence[str],
    fit_model: Callable[[CohortFile], DesignEstimator],
    create_scorer: Callable[[pd.DataFrame, float], DesignScorer],
) -> Assessment:
    """Return the held-out predictions of SurvPFN and the baseline models on the splits of `plan`.

    `create_scorer(y, start)` gets the outcomes of all test rows. Each column in `compare` is an existing score, and
    adds a baseline model with that column as its only covariate.
    """
    if plan.predicted_risk_columns or plan.threshold is not None:
        raise InputError(
            f"{'--predicted-risk' if plan.predicted_risk_columns else '--threshold'} applies only to the risk of a "
            "first event with exact times, not to recurrent events, multi-state models or interval censoring. "
            "Leave it out."
        )
    test_rows = np.sort(np.concatenate([test for _, test in plan.splits]))
    start, end = resolve_scoring_window(plan, request.given)
    y_train, y_test = _get_outcome_table(plan.training), _get_outcome_table(plan.test).iloc[test_rows]
    scorer = create_scorer(y_test, start)
    rows, times = test_rows[scorer.rows], resolve_evaluation_times(request.times, scorer.follow_up, start, end)
    grid, baselines = scorer.create_grid(times[-1]), _select_baseline_covariates(plan, scorer, compare)
    all_times = np.append(times, grid)

    def predict_split(train: np.ndarray, subjects: np.ndarray) -> dict[str, np.ndarray]:
        model = plan.saved_model or fit_model(plan.training.select_rows(train))
        covariates = plan.test.x.iloc[rows[subjects]]
        inputs = {SURVPFN_NAME: covariates, CONSTANT_COVARIATES_NAME: create_constant_covariates(covariates)}
        by_model = {name: scorer.predict_survpfn(model, x, subjects, all_times) for name, x in inputs.items()}
        for name, (x_train, x_test) in baselines.items():
            x, y = x_train.iloc[train], y_train.iloc[train]
            by_model[name] = scorer.predict_baseline(x, y, x_test.iloc[rows[subjects]], subjects, all_times)
        return by_model

    splits = [(train, subjects) for train, test in plan.splits if len(subjects := np.flatnonzero(np.isin(rows, test)))]
    predictions = {
        name: np.empty((len(scorer.quantities), len(rows), len(all_times)))
        for name in (SURVPFN_NAME, *baselines, CONSTANT_COVARIATES_NAME)
    }
    fold_index = np.zeros(len(rows), int)
    for index, by_model in enumerate(map_splits(predict_split, splits, "Fitting")):
        _, subjects = splits[index]
        fold_index[subjects] = index
        for name, prediction in by_model.items():
            predictions[name][:, subjects] = prediction
    constant_predictions = predictions.pop(CONSTANT_COVARIATES_NAME)
    censoring_model = CensoringModel.from_plan(plan, rows, scorer.subject_follow_up, start, float(times[-1]))
    return DesignAssessment(
        rows=rows,
        start=start,
        times=times,
        grid=grid,
        predictions=predictions,
        constant_covariate_predictions=constant_predictions,
        censoring_model=censoring_model,
        quantities=scorer.quantities,
        axis=scorer.axis_label,
        methods=[scorer.methods_text, censoring_model.describe_weights(plan)],
        scorer=scorer,
        fold_index=fold_index,
    )


def _select_baseline_covariates(
    plan: ValidationPlan, scorer: DesignScorer, compare: Sequence[str]
) -> dict[str, tuple[pd.DataFrame, pd.DataFrame]]:
    """Return, by baseline model name, its covariates in the training cohort and in the test cohort."""
    nonparametric_name, regression_name = scorer.baseline_names
    covariates = {nonparametric_name: (plan.training.x[[]], plan.test.x[[]])}
    if not plan.saved_model:
        covariates[regression_name] = plan.training.x, plan.test.x
    return covariates | {format_score_model_name(column): plan.read_existing_score(column) for column in compare}


def _get_outcome_table(source: CohortFile) -> pd.DataFrame:
    return source.y.assign(entry=source.entry, subject=source.cohort.subject)
