"""Forecasts from repeated visits, by landmarking.

The core model is fitted to the hazard after each landmark s, given the covariates at s. So a forecast marginalizes over
later covariate changes without modeling them. The landmark and the time since the latest visit are covariates too.

Time since the landmark is transformed to A(t) - A(s), where A is the cohort's cumulative hazard. On that scale all
landmarks have nearly the same baseline, whatever peaks and ties the hazard has, and every effect may decay with time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
from sklearn.utils import gen_batches

from survpfn.common.errors import InputError
from survpfn.common.formats import Record
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.model.additive_cox.time_transform import NelsonAalenTransform
from survpfn.model.designs.base import require_counting_process
from survpfn.model.designs.visits.baseline import LandmarkBaselines
from survpfn.model.designs.visits.history import add_history, add_landmark_columns, find_time_varying_columns
from survpfn.model.designs.visits.rows import LandmarkStack, assign_tie_positions
from survpfn.model.effective_size import scale_to_effective_size
from survpfn.model.fitted import ROWS_PER_CHUNK, FittedHazardModel
from survpfn.model.query import PredictionQuery
from survpfn.model.support import TimeSupport
from survpfn.model.weights import RecipeNetwork

BASELINES_PER_SUBJECT = 32  # on average, so that several landmarks with a baseline lie between two visits
CELLS_PER_BATCH = 2**20
RMST_STEPS = 512  # of the midpoint rule for a restricted mean, in transformed time


@dataclass(frozen=True)
class Landmarking:
    """Converts visits and queries on the cohort's time scale to those of the core model."""

    schema: Schema  # of the input columns
    support: TimeSupport  # on the cohort's time scale
    time_transform: NelsonAalenTransform
    markers: list[str]  # the time-varying columns
    visit_interval: float  # the mean time between visits
    baselines: LandmarkBaselines

    @classmethod
    def fit(cls, network: RecipeNetwork, cohort: Cohort) -> tuple[Self, FittedHazardModel]:
        """Return the conversion and the core model. `cohort` has start-stop rows."""
        require_counting_process(network, "repeated-visit")
        table, outcome, subject = cohort.x, cohort.outcome, cohort.subject
        schema, stack = Schema.fit(table, outcome), LandmarkStack.from_cohort(cohort)
        if missing_causes := set(outcome.causes) - set(stack.outcome.causes):
            raise InputError(
                f"Too few subjects in y have an event of cause {min(missing_causes)} to forecast it. Add data."
            )
        markers = find_time_varying_columns(schema, table, subject)
        visit_interval = float(np.mean(outcome.time - outcome.entry))
        visits = add_history(schema, markers, table[schema.names], subject, outcome.entry, visit_interval)
        weight = scale_to_effective_size(outcome, subject).weight
        time_transform = _fit_time_transform(network, replace(outcome, weight=weight))
        tie_positions = assign_tie_positions(cohort, schema)

        stacked = add_landmark_columns(visits.iloc[stack.rows], markers, stack.landmark)
        fitted = _fit_stacked_rows(
            network, schema, stacked, stack.transform_outcome(time_transform, tie_positions), subject[stack.rows]
        )

        dense_stack = LandmarkStack.from_cohort(cohort, BASELINES_PER_SUBJECT)
        landmark_outcome = replace(
            dense_stack.transform_outcome(time_transform, tie_positions),
            weight=None if weight is None else weight[dense_stack.rows],
        )
        batches = np.array_split(
            np.arange(len(landmark_outcome)), len(landmark_outcome) * visits.shape[1] // CELLS_PER_BATCH + 1
        )
        baselines = LandmarkBaselines.fit(
            fitted,
            (
                (
                    add_landmark_columns(visits.iloc[dense_stack.rows[batch]], markers, dense_stack.landmark[batch]),
                    landmark_outcome[batch],
                )
                for batch in batches
            ),
        )
        support = replace(TimeSupport.from_outcome(outcome), max_duration=float(stack.outcome.time.max()))
        return cls(schema, support, time_transform, markers, visit_interval, baselines), fitted

    def add_history(self, table: pd.DataFrame, subject: np.ndarray, visit: np.ndarray) -> pd.DataFrame:
        return add_history(self.schema, self.markers, table, subject, visit, self.visit_interval)

    def predict_outputs(
        self, fitted: FittedHazardModel, table: pd.DataFrame, query: PredictionQuery, outputs: Sequence[str]
    ) -> dict[str, np.ndarray]:
        start, fitted = query.start, self.baselines.stratify_model(fitted)
        # A row whose start is unsupported is masked later, so its landmark is arbitrary.
        landmark = np.broadcast_to(np.where(query.is_supported, start, np.nan)[:, 0], len(table))
        table = add_landmark_columns(table, self.markers, landmark, self.support.spans[0, 0])
        origin = self.time_transform(start)
        end, times = (
            np.maximum(self.time_transform(values) - origin, 0) for values in (query.end, query.clipped_times)
        )
        core_query = replace(query, start=np.zeros((1, 1)), end=end, horizon=end, times=times)
        predictions = fitted.predict_outputs(table, core_query, [name for name in outputs if name != "rmst"])
        if "median" in predictions:
            is_finite = np.isfinite(predictions["median"])
            predictions["median"] = np.where(
                is_finite, self.time_transform.inverse_transform(origin + predictions["median"]), np.inf
            )
        if "rmst" in outputs:
            batches = gen_batches(len(table), ROWS_PER_CHUNK)
            predictions["rmst"] = np.vstack(
                [self._predict_rmst(fitted, table.iloc[rows], query[rows]) for rows in batches]
            )
        return predictions

    def to_cohort_times(self, transformed_times: np.ndarray) -> np.ndarray:
        """Return the core model's times on the cohort's scale, for a forecast from the default start."""
        return self.time_transform.inverse_transform(
            self.time_transform(np.array(self.support.start)) + transformed_times
        )

    def _predict_rmst(self, fitted: FittedHazardModel, table: pd.DataFrame, query: PredictionQuery) -> np.ndarray:
        """Return the RMST (rows, 1): survival at each step's midpoint, times its duration on the cohort's scale."""
        steps = np.linspace(0, self.time_transform.total_hazard, RMST_STEPS + 1)
        midpoint_query = PredictionQuery.parse(fitted.support, len(table), (steps[1:] + steps[:-1]) / 2)
        survival = fitted.predict_outputs(table, midpoint_query, ["survival"])["survival"]
        start, horizon = query.start, np.maximum(query.horizon, query.start)
        ends = np.clip(self.time_transform.inverse_transform(self.time_transform(start) + steps[1:]), start, horizon)
        return (survival * np.diff(ends, prepend=np.broadcast_to(start, (len(ends), 1)))).sum(1, keepdims=True)

    def to_record(self) -> tuple[Record, dict[str, np.ndarray]]:
        """Return the record and the arrays that a model file stores."""
        schema, columns = self.schema.to_record()
        record = {"schema": schema, "markers": self.markers, "gap": self.visit_interval}
        record |= {"start": self.support.start, "reach": self.support.max_duration}
        return record, {f"schema/{name}": values for name, values in columns.items()} | {
            "spans": self.support.spans,
            "knots": self.time_transform.knots,
            "clock": self.time_transform.cumulative_hazard,
            "landmarks": self.baselines.landmarks,
            "edges": self.baselines.edges,
            "factors": self.baselines.factors,
            "excess_variance": self.baselines.excess_variance,
        }

    @classmethod
    def from_record(cls, record: Record, arrays: dict[str, np.ndarray]) -> Self:
        columns = {name.removeprefix("schema/"): values for name, values in arrays.items()}
        return cls(
            Schema.from_record(record["schema"], columns),
            TimeSupport(arrays["spans"], record["start"], record["reach"]),
            NelsonAalenTransform(arrays["knots"], arrays["clock"]),
            record["markers"],
            record["gap"],
            LandmarkBaselines(arrays["landmarks"], arrays["edges"], arrays["factors"], arrays["excess_variance"]),
        )


def _fit_time_transform(network: RecipeNetwork, outcome: Outcome) -> NelsonAalenTransform:
    """Return the core model's all-cause cumulative hazard without covariates: a smoothed Nelson-Aalen estimate."""
    empty_table = pd.DataFrame(index=range(len(outcome)))
    null_model = FittedHazardModel.fit(network, empty_table, replace(outcome, event=np.sign(outcome.event)))
    return NelsonAalenTransform(
        null_model.knots,
        null_model.predict_curves(null_model.schema.encode(empty_table[:1]), 0.0)
        .compute_cumulative_hazards(null_model.knots)
        .ravel(),
    )


def _fit_stacked_rows(
    network: RecipeNetwork, schema: Schema, stacked: pd.DataFrame, landmark_outcome: Outcome, subject: np.ndarray
) -> FittedHazardModel:
    # Levels are counted on the visits: in the stacked rows, one patient's repeats would make a rare level frequent.
    numeric_schema = Schema.fit(stacked.drop(columns=[factor.name for factor in schema.factors]), landmark_outcome)
    reweight = partial(scale_to_effective_size, subject=subject, overlapping=True)
    return FittedHazardModel.fit(
        network, stacked, landmark_outcome, replace(numeric_schema, factors=schema.factors), reweight
    )
