"""A separate baseline hazard for each landmark, as in a Cox model stratified by landmark.

The core model has one baseline for all landmarks, so it misses changes in the case mix and in the age of the latest
visit. On the transformed time scale the mean hazard of the risk set is 1. For each landmark and each period after it,
the Breslow estimate is therefore the factor (time at risk) / (events that the core model expects in that time).

A late landmark has a small risk set, whereas the core model's intervals pool all landmarks. The Nelson-Aalen variance
grows at the rate 1 / (number at risk) on this scale, so its excess over the largest risk set's is added.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from survpfn.data.outcome import Outcome
from survpfn.model.additive_cox.posterior import MAX_BASELINE_VARIANCE
from survpfn.model.additive_cox.time_transform import build_integrator
from survpfn.model.designs.visits.history import LANDMARK
from survpfn.model.fitted import FittedHazardModel
from survpfn.model.query import PredictionQuery
from survpfn.model.recipe import Posterior, SelectedTerm
from survpfn.stats.curves import TINY, CumulativeHazard
from survpfn.stats.follow_up import get_case_weights

PERIOD_COUNT = 12
PRIOR_EVENTS = 1.0  # shrinks the factor to 1 where the risk set is nearly empty


@dataclass(frozen=True)
class LandmarkBaselines:
    landmarks: np.ndarray
    edges: np.ndarray  # of the periods, in transformed time since the landmark
    factors: np.ndarray  # (landmarks, periods), as is the next
    excess_variance: np.ndarray  # per unit of transformed time

    @classmethod
    def fit(cls, fitted: FittedHazardModel, batches: Iterable[tuple[pd.DataFrame, Outcome]]) -> Self:
        """`batches` yields stacked rows and their outcomes, in transformed time and with frequency weights."""
        end = fitted.support.get_supported_range(None)[1]
        edges = np.append(
            -np.log1p(np.arange(PERIOD_COUNT) / PERIOD_COUNT * np.expm1(-end)), end
        )  # of equal probability
        sums = []
        for stacked, outcome in batches:
            query = PredictionQuery.parse(fitted.support, len(stacked), edges)
            hazard = np.diff(fitted.predict_outputs(stacked, query, ["cumulative_hazard"])["cumulative_hazard"])
            exposure = get_case_weights(outcome)[:, None] * np.diff(np.minimum(outcome.time[:, None], edges))
            exposure_and_expected = pd.DataFrame(np.hstack([exposure, exposure * hazard / np.diff(edges)]))
            sums.append(exposure_and_expected.groupby(stacked[LANDMARK].to_numpy()).sum())
        total = pd.concat(sums).groupby(level=0).sum()
        exposure, expected = np.hsplit(total.to_numpy() + PRIOR_EVENTS, 2)
        return cls(
            total.index.to_numpy(), edges, exposure / expected, np.diff(edges) * (1 / exposure - 1 / exposure.max(0))
        )

    def stratify_model(self, fitted: FittedHazardModel) -> FittedHazardModel:
        schema = fitted.schema
        if LANDMARK not in schema.numeric_names:  # with one landmark, the core model has its baseline already
            return fitted
        column = schema.numeric_names.index(LANDMARK)
        encoded = replace(self, landmarks=(self.landmarks - schema.centre[column]) / schema.scale[column])
        return replace(
            fitted, posteriors=[_StratifiedPosterior(posterior, encoded, column) for posterior in fitted.posteriors]
        )


@dataclass(frozen=True)
class _StratifiedPosterior:
    """A `Posterior` that multiplies the hazard of `original` by each landmark's factors."""

    original: Posterior
    baselines: LandmarkBaselines
    column: int  # index of the landmark among the encoded columns

    @property
    def typical_times(self) -> np.ndarray:
        return self.original.typical_times

    @property
    def knots(self) -> np.ndarray:
        return np.union1d(self.original.knots, self.baselines.edges)

    def predict_cumulative_hazard(self, network: Any, x: np.ndarray) -> CumulativeHazard:
        hazard, baselines = self.original.predict_cumulative_hazard(network, x), self.baselines
        factors, edge_hazards = self._interpolate_rows(x, baselines.factors), hazard(baselines.edges)
        offsets = np.cumsum(factors * np.diff(edge_hazards), 1) - factors * edge_hazards[:, 1:]

        def evaluate_hazard(times: np.ndarray) -> np.ndarray:
            period = np.searchsorted(baselines.edges[1:-1], np.atleast_2d(times))
            offset, factor = (np.take_along_axis(values, period, 1) for values in (offsets, factors))
            return offset + factor * hazard(times)

        return evaluate_hazard

    def compute_log_hazard_variance(self, x: np.ndarray, start: np.ndarray, times: np.ndarray) -> np.ndarray:
        """`start` is 0 in transformed time."""
        excess = build_integrator(self._interpolate_rows(x, self.baselines.excess_variance), self.baselines.edges)
        baseline_variance = excess(times) / np.maximum(times**2, TINY)
        return self.original.compute_log_hazard_variance(x, start, times) + np.minimum(
            baseline_variance, MAX_BASELINE_VARIANCE
        )

    def compute_log_ratio_variance(self, x: np.ndarray, reference: np.ndarray, start: float, end: float) -> np.ndarray:
        return self.original.compute_log_ratio_variance(x, reference, start, end)

    def get_selected_terms(self) -> list[SelectedTerm]:
        return self.original.get_selected_terms()

    def get_effect_sizes(self) -> np.ndarray:
        return self.original.get_effect_sizes()

    def to_tensors(self) -> dict[str, Tensor]:
        return self.original.to_tensors()

    def _interpolate_rows(self, x: np.ndarray, by_landmark: np.ndarray) -> np.ndarray:
        """Return `by_landmark` (landmarks, periods) interpolated at each row's landmark: (rows, periods)."""
        landmark = np.nan_to_num(x[self.column])
        return np.column_stack([np.interp(landmark, self.baselines.landmarks, period) for period in by_landmark.T])
