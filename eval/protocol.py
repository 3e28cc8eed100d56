"""The benchmark protocol: 5-fold cross-validation with Uno's C, the integrated Brier score and the Cox spline ICI."""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd

from survpfn.common.errors import RunError
from survpfn.common.formats import Record
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.eval.folds import Split, create_cross_validation_splits, map_splits
from survpfn.eval.metrics import IPCWScorer
from survpfn.eval.predictor import HistoryPredictor, Predictor
from survpfn.model.process_state import suppress_model_warnings

METRICS = ["c", "ibs", "ici"]  # column names in scores.csv
BRIER_GRID_SIZE = 50
TIME_MARGIN = 1e-6  # keeps the grid strictly inside the follow-up of both the training and the test rows
LANDMARK_QUANTILES = (0.1, 0.3, 0.5)  # of the event times

type PredictorFactory = Callable[[], list[Predictor]]
# Takes (predictor, cohort, train, test), fits on `train`, and yields lists with one value per metric on `test`.
type SplitScorer = Callable[[Predictor, Cohort, np.ndarray, np.ndarray], Iterator[list[float]]]


def cross_validate(create_predictors: PredictorFactory, cohort: Cohort, seed: int = 42) -> list[Record]:
    """Return one record of `METRICS` per fold; see `score_splits`."""
    return score_splits(create_predictors, cohort, create_cross_validation_splits(cohort, seed), _score_split, METRICS)


def score_splits(
    create_predictors: PredictorFactory,
    cohort: Cohort,
    splits: Sequence[Split],
    score_split: SplitScorer,
    metrics: list[str],
) -> list[Record]:
    """Return one record per split, with `fold`, `cpu_seconds`, `error` and the mean of each of `metrics`.

    An exception is stored in `error` instead of being raised, unless it reports a missing module.
    """

    def create_record(train: np.ndarray, test: np.ndarray) -> Record:
        start_time = time.process_time()
        record: Record = dict.fromkeys(metrics) | {"error": ""}
        try:
            scores = [row for predictor in create_predictors() for row in score_split(predictor, cohort, train, test)]
            # NaN here means undefined, as when no pair of test rows is comparable.
            record |= pd.DataFrame(scores, columns=metrics).mean().to_dict()
        except ModuleNotFoundError:
            raise
        except Exception as error:
            record["error"] = f"{type(error).__name__}: {error}"
        return record | {"cpu_seconds": time.process_time() - start_time}

    # The key order is the column order of `eval burk --out`.
    return [
        dict.fromkeys(metrics) | {"fold": fold} | record
        for fold, record in enumerate(map_splits(create_record, splits))
    ]


def predict_finite_values(
    predictor: Predictor, x: pd.DataFrame, times: np.ndarray, start: float = 0, cause: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return `predictor.predict(...)`, or raise `RunError` if a value is NaN or infinite."""
    with suppress_model_warnings():  # a rare level may occur only in the test rows
        risk, incidence = predictor.predict(x, times, start, cause)
    if nonfinite_count := np.count_nonzero(~np.isfinite(risk)) + np.count_nonzero(~np.isfinite(incidence)):
        raise RunError(f"{nonfinite_count} of {risk.size + incidence.size} predicted values are NaN or infinite.")
    return risk, incidence


def _score_split(predictor: Predictor, cohort: Cohort, train: np.ndarray, test: np.ndarray) -> Iterator[list[float]]:
    """Yield `METRICS` for each cause and, with left truncation or start-stop rows, for each landmark."""
    train_cohort, test_cohort, outcome = cohort[train], cohort[test], cohort.outcome
    predictor.fit(train_cohort)
    queries = [(0.0, test_cohort.x, train_cohort.outcome, test_cohort.outcome, outcome)]
    if outcome.is_left_truncated:
        queries = []
        x = predictor.with_history(test_cohort) if isinstance(predictor, HistoryPredictor) else test_cohort.x
        for landmark in np.quantile(outcome.time[outcome.event > 0], LANDMARK_QUANTILES):
            rows, test_outcome = test_cohort.select_at_landmark(landmark)
            train_outcome, full_outcome = (
                train_cohort.select_at_landmark(landmark)[1],
                cohort.select_at_landmark(landmark)[1],
            )
            queries.append((landmark, x.iloc[rows], train_outcome, test_outcome, full_outcome))
    for start, x, train_outcome, test_outcome, full_outcome in queries:
        median_time = float(np.median(full_outcome.time))
        for cause in outcome.causes:
            yield _compute_metrics(predictor, x, train_outcome, test_outcome, median_time, start, cause)


def _compute_metrics(
    predictor: Predictor, x: pd.DataFrame, train: Outcome, test: Outcome, median_time: float, start: float, cause: int
) -> list[float]:
    """Return C and the IBS over the follow-up common to `train` and `test`, and the ICI at `median_time`."""
    min_time = max(train.time.min(), test.time.min()) + TIME_MARGIN
    max_time = min(train.time.max(), test.time.max()) - TIME_MARGIN
    grid, median_time = np.linspace(min_time, max_time, BRIER_GRID_SIZE), min(max(median_time, min_time), max_time)
    risk, incidence = predict_finite_values(predictor, x, np.append(grid, median_time), start, cause)
    scorer = IPCWScorer.from_train_censoring(train, test, cause)
    return [
        scorer.compute_concordance(risk, max_time)[0],
        scorer.compute_integrated_brier_score(incidence[:, :-1], grid)[0],
        scorer.compute_cox_spline_ici(incidence[:, -1], median_time),
    ]
