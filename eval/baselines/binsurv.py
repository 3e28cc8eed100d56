"""BinSurv (Kim et al. 2026): survival analysis as binary classification of (row, time) pairs."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from survpfn.data.cohort.cohort import Cohort
from survpfn.eval.baselines.trees import convert_to_records
from survpfn.stats.curves import CumulativeHazard

BIN_COUNTS = (4, 5, 10, 15, 20)  # scores are averaged over these


def create_default_classifier() -> Any:
    """Return shallow boosted trees with a low learning rate, since the pairs of one row are near-duplicates."""
    return HistGradientBoostingClassifier(learning_rate=0.05, max_depth=3, early_stopping=False, random_state=0)


class BinSurv:
    """A `HazardModel` that classifies "event by time t" at the `bin_count` - 1 inner quantiles of the event times."""

    def __init__(self, bin_count: int, create_classifier: Callable[[], Any]) -> None:
        self.bin_count, self.create_classifier = bin_count, create_classifier

    def fit(self, x: np.ndarray, cohort: Cohort) -> Self:
        y = convert_to_records(cohort.outcome)
        self.bin_edges = np.unique(np.quantile(y["time"][y["event"]], np.arange(1, self.bin_count) / self.bin_count))
        exited = y["time"][:, None] <= self.bin_edges
        labeled = (y["event"][:, None] | ~exited).ravel()  # a pair has no label after its row's censoring time
        labels = exited.ravel()[labeled].astype(int)
        self.classifier = self.create_classifier().fit(self._build_pairs(x)[labeled], labels)
        return self

    def predict(self, x: np.ndarray) -> tuple[np.ndarray, CumulativeHazard]:
        incidence = np.asarray(self.classifier.predict_proba(self._build_pairs(x)))[:, 1].reshape(len(x), -1)
        incidence = np.maximum.accumulate(incidence, 1)

        def compute_cumulative_hazard(times: np.ndarray) -> np.ndarray:
            curves = [np.interp(times, np.pad(self.bin_edges, (1, 0)), np.pad(row, (1, 0))) for row in incidence]
            return -np.log1p(-np.minimum(curves, 1 - 1e-12))

        return incidence.mean(1), compute_cumulative_hazard

    def _build_pairs(self, x: np.ndarray) -> np.ndarray:
        """Return (rows * bin edges, features + 1), with the bin edge in the last column."""
        return np.column_stack([x.repeat(len(self.bin_edges), 0), np.tile(self.bin_edges, len(x))])
