"""Result rows and comparison procedures that the benchmarks of all study designs have in common."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from survpfn.app.designs.scorer import DesignScorer
from survpfn.benchmarks.simulations.covariates import RISK_FUNCTIONS, RiskFunction
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.eval.folds import create_cross_validation_splits, map_splits

QUERY_COUNT = 200  # new subjects per replicate
FOLD_COUNT, REPEAT_COUNT, COPY_COUNT = 5, 3, 10


class ReplicatePredictions(NamedTuple):
    """The true and the predicted values of one replicate's new subjects. All arrays have the same shape."""

    truth: np.ndarray
    survpfn_prediction: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    classical_prediction: np.ndarray


class TruthRow(NamedTuple):
    design: str
    risk: str  # "linear", for which the classical model is correctly specified, or "curved"
    classical_model: str
    error: float  # SurvPFN's mean absolute error
    classical_error: float
    coverage: float  # of 90% intervals


class AgreementRow(NamedTuple):
    """SurvPFN without covariates, and another library's nonparametric estimate at the same times."""

    design: str
    study: str
    estimator: str
    survpfn_prediction: np.ndarray
    reference_estimate: np.ndarray


class StudyRow(NamedTuple):
    """Cross-validated scores on a public study."""

    design: str
    study: str
    metric: str
    score: float  # SurvPFN's
    classical_model: str
    classical_score: float


def score_replicates(
    design: str,
    classical_model: str,
    run_replicate: Callable[[np.random.Generator, RiskFunction], ReplicatePredictions],
    replicate_count: int,
) -> Iterator[TruthRow]:
    """Yield one row per risk function, averaged over replicates with the seeds 0 to `replicate_count` - 1."""
    for risk_name, compute_risk in RISK_FUNCTIONS.items():
        replicates = [run_replicate(np.random.default_rng(seed), compute_risk) for seed in range(replicate_count)]
        stacked = ReplicatePredictions(*np.stack(replicates, 1))
        error = float(np.abs(stacked.survpfn_prediction - stacked.truth).mean())
        classical_error = float(np.abs(stacked.classical_prediction - stacked.truth).mean())
        coverage = float(((stacked.lower <= stacked.truth) & (stacked.truth <= stacked.upper)).mean())
        yield TruthRow(design, risk_name, classical_model, error, classical_error, coverage)


def predict_held_out_pairs(
    cohort: Cohort, fit_predict: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Return 5-fold out-of-fold predictions (2, rows, 1) at one time: SurvPFN's, then the classical model's.

    `fit_predict(train, test)` returns the indices of the rows that it predicts, and both models' predictions for
    them. Other rows are NaN.
    """
    predictions = np.full((2, len(cohort), 1), np.nan)
    for rows, *fold_predictions in map_splits(fit_predict, create_cross_validation_splits(cohort, seed=42)):
        predictions[:, rows] = fold_predictions
    return predictions


def run_repeated_cross_validation(
    design: str, study: str, x: pd.DataFrame, y: pd.DataFrame, model: Any, scoring: DesignScorer, horizon: float
) -> StudyRow:
    """Return the mean loss up to `horizon` of `model` and of the classical model, on folds grouped by subject."""
    subject_index, grid = pd.factorize(y.get("subject", y.index))[0], scoring.create_grid(horizon)
    all_subjects = np.arange(len(scoring.rows))

    def fit_predict(train_mask: np.ndarray, test_subjects: np.ndarray) -> list[np.ndarray]:
        query = x.iloc[scoring.rows[test_subjects]], test_subjects, grid
        train = x[train_mask], y[train_mask]
        return [scoring.predict_survpfn(model.fit(*train), *query), scoring.predict_baseline(*train, *query)]

    predictions, losses = np.empty((2, len(scoring.quantities), len(all_subjects), len(grid))), []
    for seed in range(REPEAT_COUNT):
        row_fold = np.random.default_rng(seed).permutation(subject_index.max() + 1)[subject_index] % FOLD_COUNT
        splits = [(row_fold != fold, all_subjects[row_fold[scoring.rows] == fold]) for fold in range(FOLD_COUNT)]
        for (_, test_subjects), fold_predictions in zip(splits, map_splits(fit_predict, splits), strict=True):
            predictions[:, :, test_subjects] = fold_predictions
        losses.append([scoring.compute_losses(prediction, all_subjects, grid).mean() for prediction in predictions])
    survpfn_loss, classical_loss = np.mean(losses, 0).tolist()
    return StudyRow(design, study, scoring.loss_name, survpfn_loss, scoring.baseline_names[1], classical_loss)


def compute_lifelines_kaplan_meier(outcome: Outcome, times: np.ndarray) -> np.ndarray:
    """Return the survival (times,) that lifelines estimates, with the entry times and case weights of `outcome`."""
    from lifelines import KaplanMeierFitter
    from lifelines.exceptions import StatisticalWarning

    # The warning concerns the variance under non-integer weights, which is not used.
    with warnings.catch_warnings(action="ignore", category=StatisticalWarning):
        entry = outcome.entry if outcome.is_left_truncated else None
        fitter = KaplanMeierFitter().fit(outcome.time, outcome.event, entry=entry, weights=outcome.weight)
    return fitter.survival_function_at_times(times).to_numpy()


def repeat_study(x: pd.DataFrame, y: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `COPY_COUNT` copies of `x` and `y`, with distinct subject identifiers."""
    copies = [y.assign(subject=y.subject * COPY_COUNT + copy) if "subject" in y else y for copy in range(COPY_COUNT)]
    return pd.concat([x] * COPY_COUNT, ignore_index=True), pd.concat(copies, ignore_index=True)
