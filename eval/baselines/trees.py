"""Survival forests and boosting, and the adapter for estimators with scikit-survival's interface."""

from itertools import product
from typing import Any, Self

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sksurv.ensemble import GradientBoostingSurvivalAnalysis, RandomSurvivalForest

from survpfn.common.errors import InputError
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.eval.baselines.proportional import ProportionalHazards
from survpfn.eval.folds import select_on_holdout
from survpfn.stats.cox import PartialLikelihood
from survpfn.stats.curves import CumulativeHazard

MAX_SMALL_COHORT_ROWS, MAX_ROWS_PER_TREE, TIME_BIN_COUNT = 1000, 4000, 128


def convert_to_records(outcome: Outcome) -> np.ndarray:
    """Return scikit-survival's (event, time) records, or raise `InputError` if `outcome` is left-truncated."""
    if outcome.is_left_truncated:
        raise InputError(
            f"This model does not support delayed entry, got {np.count_nonzero(outcome.entry)} rows with entry > 0. "
            "Ignoring the entry times would bias its curves."
        )
    return outcome.to_records()


def _convert_to_binned_records(outcome: Outcome) -> np.ndarray:
    """Return records with a large cohort's times rounded up to quantiles, since each tree node stores a curve."""
    y = convert_to_records(outcome)
    if len(y) > MAX_SMALL_COHORT_ROWS:
        bin_edges = np.unique(np.quantile(y["time"], np.linspace(0, 1, TIME_BIN_COUNT + 1), method="nearest"))
        y["time"] = bin_edges[np.searchsorted(bin_edges, y["time"])]
    return y


class SksurvAdapter:
    """A `HazardModel` from an estimator with scikit-survival's `fit`, `predict` and `predict_survival_function`."""

    def __init__(self, estimator: Any = None) -> None:
        self.estimator = estimator

    def fit(self, x: np.ndarray, cohort: Cohort) -> Self:
        self.estimator.fit(x, convert_to_records(cohort.outcome))
        return self

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, CumulativeHazard]:
        curves = self.estimator.predict_survival_function(x)

        def compute_cumulative_hazard(times: np.ndarray) -> np.ndarray:
            survival = [
                np.concatenate([[1.0], curve.a * curve.y + curve.b])[np.searchsorted(curve.x, times, "right")]
                for curve in curves
            ]
            return -np.log(np.maximum(survival, 1e-300))

        return np.asarray(self.estimator.predict(x), float), compute_cumulative_hazard


class PaperForest(SksurvAdapter):
    """A random survival forest tuned on the paper's grid (B.1)."""

    def fit(self, x: np.ndarray, cohort: Cohort) -> Self:
        y = _convert_to_binned_records(cohort.outcome)
        forests: dict[int, Any] = {}

        def fit_predict_risk(candidate: tuple[int, int], train: np.ndarray, test: np.ndarray) -> np.ndarray:
            split_size, tree_count = candidate
            if split_size not in forests:  # otherwise the warm start adds trees to the previous forest
                forests.clear()
                forests[split_size] = RandomSurvivalForest(
                    min_samples_split=split_size, warm_start=True, random_state=0, low_memory=True
                )
            return forests[split_size].set_params(n_estimators=tree_count).fit(x[train], y[train]).predict(x[test])

        candidates = list(product([2, 5, 10, 20], [50, 100, 200]))
        split_size, tree_count = select_on_holdout(candidates, cohort, fit_predict_risk)
        self.estimator = RandomSurvivalForest(tree_count, min_samples_split=split_size, random_state=0).fit(x, y)
        return self


class TunedForest(SksurvAdapter):
    """A random survival forest with a tuned leaf size."""

    def fit(self, x: np.ndarray, cohort: Cohort) -> Self:
        y, is_small = _convert_to_binned_records(cohort.outcome), len(x) <= MAX_SMALL_COHORT_ROWS

        def fit_forest(tree_count: int, leaf_size: int, rows: np.ndarray) -> Any:
            forest = RandomSurvivalForest(
                tree_count, min_samples_leaf=leaf_size, max_samples=min(len(rows), MAX_ROWS_PER_TREE), random_state=0
            )
            return forest.fit(x[rows], y[rows])

        leaf_size = select_on_holdout(
            [3, 8, 20] if is_small else [8, 25],
            cohort,
            lambda leaf_size, train, test: fit_forest(40, leaf_size, train).predict(x[test]),
        )
        self.estimator = fit_forest(200 if is_small else 100, leaf_size, np.arange(len(x)))
        return self


class RelativeRiskForest(ProportionalHazards):
    """Poisson regression trees on observed / expected events. Unlike a survival forest, it supports delayed entry."""

    def fit_risk_model(self, x: np.ndarray, cohort: Cohort) -> None:
        expected_events = PartialLikelihood(cohort.outcome).compute_expected_events(np.zeros(len(x))) + 1e-9

        def fit_forest(tree_count: int, leaf_size: int, rows: np.ndarray) -> Any:
            forest = RandomForestRegressor(
                tree_count, criterion="poisson", min_samples_leaf=leaf_size, max_features="sqrt", random_state=0
            )
            return forest.fit(x[rows], cohort.outcome.event[rows] / expected_events[rows], expected_events[rows])

        leaf_size = select_on_holdout(
            [10, 30, 90], cohort, lambda leaf_size, train, test: fit_forest(40, leaf_size, train).predict(x[test])
        )
        self.forest = fit_forest(200, leaf_size, np.arange(len(x)))

    def predict_risk(self, x: np.ndarray) -> np.ndarray:
        return np.log(self.forest.predict(x) + 1e-9)


class Forest:
    """`TunedForest`, or `RelativeRiskForest` if the cohort has delayed entry."""

    def fit(self, x: np.ndarray, cohort: Cohort) -> Self:
        self.model = (RelativeRiskForest() if cohort.outcome.is_left_truncated else TunedForest()).fit(x, cohort)
        return self

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, CumulativeHazard]:
        return self.model.predict(x)


class TunedBoosting(SksurvAdapter):
    """Gradient-boosted Cox trees with a tuned depth and number of trees."""

    def fit(self, x: np.ndarray, cohort: Cohort) -> Self:
        y, staged_risks = convert_to_records(cohort.outcome), {}

        def create_booster(depth: int, tree_count: int) -> Any:
            return GradientBoostingSurvivalAnalysis(
                n_estimators=tree_count, max_depth=depth, min_samples_leaf=5, subsample=0.7, random_state=0
            )

        def fit_predict_risk(candidate: tuple[int, int], train: np.ndarray, test: np.ndarray) -> np.ndarray:
            depth, tree_count = candidate
            if depth not in staged_risks:
                staged_risks[depth] = list(create_booster(depth, 200).fit(x[train], y[train]).staged_predict(x[test]))
            return staged_risks[depth][tree_count - 1]

        depth, tree_count = select_on_holdout(list(product([1, 3], [50, 100, 200])), cohort, fit_predict_risk)
        self.estimator = create_booster(depth, tree_count).fit(x, y)
        return self
