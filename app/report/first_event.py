"""Measures of the predicted risk of a first event, with censoring, competing risks, left truncation and weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd

from survpfn.app.report.assessment import CONSTANT_COVARIATES_NAME, Assessment, Measure
from survpfn.app.report.censoring import CensoringModel
from survpfn.data.outcome import Outcome
from survpfn.eval.metrics import IPCWScorer
from survpfn.eval.predictor import SurvPFNPredictor
from survpfn.stats.calibration import EventTable
from survpfn.stats.censoring import divide_or_default
from survpfn.stats.follow_up import get_case_weights

KAPLAN_MEIER = "Kaplan-Meier"
HARRELL_C = "Harrell's C"
MAX_CONCORDANCE_CASES = 1500  # per fold; the cost of C is proportional to cases times rows
ERROR_QUANTILES = {"E50": 0.5, "E90": 0.9}  # of the absolute calibration error
SUPPLEMENTARY_MEASURES = ("Scaled Brier", *ERROR_QUANTILES)  # not reported within subgroups


def label_null_model(text: str, has_competing_risks: bool) -> str:
    """Return `text` with the model key `KAPLAN_MEIER` replaced by the estimator's name under competing risks."""
    return text.replace(KAPLAN_MEIER, "Aalen-Johansen") if has_competing_risks else text


@dataclass(frozen=True)
class FittedFold:
    """The SurvPFN predictor of one fold, and the covariates of the fold's test subjects."""

    predictor: SurvPFNPredictor
    x: pd.DataFrame


@dataclass(frozen=True, kw_only=True)
class FirstEventAssessment(Assessment):
    """Held-out predictions of the cumulative incidence of cause 1. Subjects are ordered by fold."""

    folds: Sequence[FittedFold]
    risk_scores: dict[str, np.ndarray]  # by model: (subjects,), for ranking
    censoring_model: CensoringModel
    threshold: float | None = None  # the risk threshold of the net benefit

    @property
    def outcome(self) -> Outcome:
        return self.censoring_model.outcome

    @property
    def case_weights(self) -> np.ndarray:
        return get_case_weights(self.outcome)

    @property
    def fold_indices(self) -> np.ndarray:
        """The fold of each subject."""
        return np.repeat(np.arange(len(self.folds)), [len(fold.x) for fold in self.folds])

    def select_evaluable(self, subjects: np.ndarray, time: float) -> np.ndarray:
        return subjects[self.censoring_model.select_rows(subjects).compute_evaluable_mask(time)]

    def get_scorer(self, subjects: np.ndarray) -> IPCWScorer:
        """Return the scorer of `subjects`, with censoring weights estimated from all subjects."""
        return self.censoring_model.scorer.select_rows(subjects)

    def count_events(self, subjects: np.ndarray) -> int:
        return int(((self.outcome.event == 1) & (self.outcome.time <= self.horizon))[subjects].sum())

    def estimate_observed(self, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        outcome, weights = self.outcome[subjects], self.censoring_model.scorer.weights[subjects]
        last_index = outcome.time.argmax()
        is_identified = (times <= outcome.time[last_index]) | (outcome.event[last_index] > 0)
        return np.where(is_identified, weights.estimate_incidence(outcome, 1)(times), np.nan)[None]

    def add_constant_covariate_model(self) -> Self:
        risk = self.constant_covariate_predictions[0, :, len(self.times) - 1]
        assessment = super().add_constant_covariate_model()
        return replace(assessment, risk_scores=self.risk_scores | {CONSTANT_COVARIATES_NAME: risk})

    def compute_primary_measures(
        self, subjects: np.ndarray, bootstrap_weights: np.ndarray, models: Sequence[str]
    ) -> list[Measure]:
        evaluable, scorer = self._create_time_point_scorer(subjects, bootstrap_weights, self.horizon)
        if not len(evaluable):
            return []
        risk_scores = {model: self.risk_scores[model][evaluable] for model in models}
        curves = {model: self.get_grid_predictions(model)[0, evaluable] for model in models}
        return [scorer.compute_concordance(risk_scores), scorer.compute_integrated_brier(curves, self.grid)]

    def compute_report_measures(self, bootstrap_weights: np.ndarray) -> list[Measure]:
        models = list(self.predictions)
        measures = self._compute_time_point_measures(self.all_subjects, bootstrap_weights, models)
        evaluable, scorer = self._create_time_point_scorer(self.all_subjects, bootstrap_weights, self.horizon)
        if len(evaluable):
            risk_scores = {model: self.risk_scores[model][evaluable] for model in models}
            measures.insert(0, scorer.compute_harrell_concordance(risk_scores))
            if self.threshold is not None:
                risks = {model: self.get_time_predictions(model)[0, evaluable, -1] for model in models}
                measures += scorer.compute_net_benefit(risks, self.threshold)
        return self.compute_primary_measures(self.all_subjects, bootstrap_weights, models) + measures

    def compute_measures(
        self, subjects: np.ndarray, bootstrap_weights: np.ndarray, models: Sequence[str]
    ) -> list[Measure]:
        measures = self._compute_time_point_measures(subjects, bootstrap_weights, models)
        measures = [measure for measure in measures if measure.name not in SUPPLEMENTARY_MEASURES]
        return self.compute_primary_measures(subjects, bootstrap_weights, models) + measures

    def _compute_time_point_measures(
        self, subjects: np.ndarray, bootstrap_weights: np.ndarray, models: Sequence[str]
    ) -> list[Measure]:
        measures = []
        for time_index, time in enumerate(self.times.tolist()):
            evaluable, scorer = self._create_time_point_scorer(subjects, bootstrap_weights, time)
            if not len(evaluable):
                continue
            risks = {model: self.get_time_predictions(model)[0, evaluable, time_index] for model in models}
            risks = {model: risk for model, risk in risks.items() if not np.isnan(risk).all()}
            measures += [scorer.compute_auc(risks), *scorer.compute_brier(risks), *scorer.compute_calibration(risks)]
        names, undefined = [measure.name for measure in measures], np.full(bootstrap_weights.shape[1], np.nan)
        return [
            replace(measure, samples={model: measure.samples.get(model, undefined) for model in models})
            for measure in sorted(measures, key=lambda measure: names.index(measure.name))
        ]

    def _create_time_point_scorer(
        self, subjects: np.ndarray, bootstrap_weights: np.ndarray, time: float
    ) -> tuple[np.ndarray, _TimePointScorer]:
        """Return the `subjects` who are evaluable at `time`, and their scorer."""
        censoring_model = self.censoring_model.select_rows(subjects)
        rows = np.flatnonzero(censoring_model.compute_evaluable_mask(time))
        row_weights = bootstrap_weights if len(rows) == len(bootstrap_weights) else bootstrap_weights[rows]
        scorer = censoring_model.scorer.select_rows(rows)
        return subjects[rows], _TimePointScorer(scorer, self.fold_indices[subjects[rows]], row_weights, time)


@dataclass(frozen=True)
class _TimePointScorer:
    """Measures for the subjects who are evaluable at `time`. Each method takes one array per model."""

    scorer: IPCWScorer
    fold_indices: np.ndarray
    bootstrap_weights: np.ndarray
    time: float

    @property
    def subject_count(self) -> int:
        return len(self.fold_indices)

    def compute_concordance(self, risk_scores: dict[str, np.ndarray]) -> Measure:
        risk, exclusive_horizon = np.stack(list(risk_scores.values())), np.nextafter(self.time, np.inf)

        def score_fold(scorer: IPCWScorer, rows: slice) -> np.ndarray:
            weights = self.bootstrap_weights[rows]
            return scorer.compute_concordance(risk[:, rows], exclusive_horizon, weights, MAX_CONCORDANCE_CASES)

        samples = dict(zip(risk_scores, self._average_over_folds(score_fold), strict=True))
        return Measure("C", "ranking", self.time, samples, self.subject_count, overall=True)

    def compute_harrell_concordance(self, risk_scores: dict[str, np.ndarray]) -> Measure:
        unweighted = replace(self, scorer=IPCWScorer.from_equal_weights(self.scorer.outcome))
        return replace(unweighted.compute_concordance(risk_scores), name=HARRELL_C)

    def compute_integrated_brier(self, curves: dict[str, np.ndarray], grid: np.ndarray) -> Measure:
        samples = {
            model: self.scorer.compute_integrated_brier_score(curve, grid, self.bootstrap_weights)
            for model, curve in curves.items()
        }
        return Measure("Integrated Brier", "loss", self.time, samples, self.subject_count, overall=True)

    def compute_auc(self, risks: dict[str, np.ndarray]) -> Measure:
        def score_fold(scorer: IPCWScorer, rows: slice) -> np.ndarray:
            weights = self.bootstrap_weights[rows]
            return np.stack([scorer.compute_auc(risk[rows], self.time, weights) for risk in risks.values()])

        samples = dict(zip(risks, self._average_over_folds(score_fold), strict=True))
        return Measure("AUC", "ranking", self.time, samples, self.subject_count)

    def compute_brier(self, risks: dict[str, np.ndarray]) -> list[Measure]:
        """Return the Brier score, and the scaled Brier score (Kattan and Gerds 2018)."""
        scorer, times = self.scorer, np.array([self.time])
        samples = {
            model: scorer.compute_brier_score(risk[:, None], times, self.bootstrap_weights)[0]
            for model, risk in risks.items()
        }
        status_weights = np.array(scorer.compute_status_weights(self.time))
        cases, controls = scorer.compute_weighted_mean(status_weights, self.bootstrap_weights)
        null_score = divide_or_default(cases * controls, cases + controls)  # of the best constant prediction
        scaled = {model: 1 - divide_or_default(score, null_score) for model, score in samples.items()}
        return [
            Measure("Brier", "loss", self.time, samples, self.subject_count),
            Measure("Scaled Brier", "gain", self.time, scaled, self.subject_count),
        ]

    def compute_net_benefit(self, risks: dict[str, np.ndarray], threshold: float) -> list[Measure]:
        """Return the net benefit of treating the subjects whose risk reaches `threshold`, and its gain over all."""
        case_weight, control_weight = self.scorer.compute_status_weights(self.time)
        benefit = case_weight - threshold / (1 - threshold) * control_weight
        samples = {
            model: self.scorer.compute_weighted_mean((risk >= threshold) * benefit, self.bootstrap_weights)
            for model, risk in risks.items()
        }
        treat_all = self.scorer.compute_weighted_mean(benefit, self.bootstrap_weights)
        gains = {model: values - treat_all for model, values in samples.items()}
        suffix = f"(threshold {100 * threshold:g}%)"
        return [
            Measure(f"Net benefit {suffix}", "gain", self.time, samples, self.subject_count),
            Measure(f"Net benefit over treating all {suffix}", "gain", self.time, gains, self.subject_count),
        ]

    def compute_calibration(self, risks: dict[str, np.ndarray]) -> list[Measure]:
        """Return observed over expected, the calibration slope, the ICI, E50 and E90."""
        table = EventTable(self.scorer.outcome, self.scorer.weights, 1, self.time, self.bootstrap_weights)
        fits = {model: table.fit_calibration(risk) for model, risk in risks.items()}
        # Without an event, every resample would give 0, and the interval would have zero width.
        ratios = {
            model: divide_or_default(fit.observed, fit.expected * (table.observed_risk > 0))
            for model, fit in fits.items()
        }
        # Kaplan-Meier's predictions differ only between folds, so their slope is meaningless.
        slopes = {model: fit.slope * (np.nan if model == KAPLAN_MEIER else 1) for model, fit in fits.items()}
        icis = {model: fit.horizon_ici for model, fit in fits.items()}
        deviations = {model: fit.bootstrap_curve_deviation for model, fit in fits.items()}
        return [
            Measure("O/E", "calibration", self.time, ratios, self.subject_count),
            Measure("Slope", "calibration", self.time, slopes, self.subject_count),
            Measure("ICI", "calibration", self.time, icis, self.subject_count, deviations=deviations),
            *(
                Measure(
                    name,
                    "calibration",
                    self.time,
                    {model: fit.compute_error_quantile(level) for model, fit in fits.items()},
                    self.subject_count,
                    deviations={model: fit.compute_deviation_quantile(level) for model, fit in fits.items()},
                )
                for name, level in ERROR_QUANTILES.items()
            ),
        ]

    def _average_over_folds(self, score_fold: Callable[[IPCWScorer, slice], np.ndarray]) -> np.ndarray:
        """Return the mean of `score_fold` (models, resamples), weighted by each fold's events.

        Ranks are compared within folds only: between folds they would mostly reflect the baseline hazards.
        """
        edges = np.append(np.unique(self.fold_indices, return_index=True)[1], [self.subject_count])
        fold_slices = [slice(*bounds) for bounds in pairwise(edges)]
        indices, outcome = np.arange(self.subject_count), self.scorer.outcome
        values = np.stack([score_fold(self.scorer.select_rows(indices[rows]), rows) for rows in fold_slices])
        event_counts = np.add.reduceat((outcome.event == 1) * get_case_weights(outcome), edges[:-1])
        weights = event_counts[:, None, None] * ~np.isnan(values)
        return divide_or_default((np.nan_to_num(values) * weights).sum(0), weights.sum(0))
