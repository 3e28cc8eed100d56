"""A network conditioned on a cohort: the estimator's state after `fit`, and the contents of a model file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Lock
from typing import Self

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri

from survpfn.common.errors import InputError, RunError
from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.model.debiasing import RatioCorrection
from survpfn.model.designs.interval.baseline import BaselineUncertainty
from survpfn.model.missing.imputer import IMPUTATION_COUNT, Imputer
from survpfn.model.missing.mixture import ImputationMixture, apply_mixtures, compute_mixture_variance
from survpfn.model.query import PredictionQuery
from survpfn.model.recipe import Posterior, Recipe
from survpfn.model.support import TimeSupport
from survpfn.model.threads import limit_threads, map_in_parallel, split_into_tiles, split_range
from survpfn.model.weights import RecipeNetwork, get_recipe
from survpfn.stats.curves import TINY, HazardCurves
from survpfn.stats.kaplan_meier import estimate_kaplan_meier

ROWS_PER_CHUNK = 2**12
ROWS_PER_CHUNK_WITH_ROW_TIMES = 2**8  # every row's hazard is evaluated at every row's times, so the cost is quadratic
MAX_LOG_HALF_WIDTH = 50  # keeps exp() finite; a bound this far from its estimate is 0 or 1 already


@dataclass(frozen=True)
class FittedHazardModel:
    network: RecipeNetwork
    schema: Schema
    support: TimeSupport
    causes: list[int]
    posteriors: list[Posterior]  # one per cause
    baseline_uncertainty: BaselineUncertainty | None = None  # under interval censoring
    imputer: Imputer | None = None  # without one, the network encodes a missing value as it did in the fit
    final_survival: float = 0  # the Kaplan-Meier estimate at the end of follow-up
    combines_tied_causes: bool = True  # whether the probabilities of competing causes are additive at a tied time
    # By cause, and used only by the table of effects. A cause without a correction has shrunk ratios.
    ratio_corrections: dict[int, RatioCorrection] = field(default_factory=dict)
    term_counts: dict[int, np.ndarray] = field(default_factory=dict)  # (selected terms, 2): rows, then events

    @classmethod
    @torch.inference_mode()
    def fit(
        cls,
        network: RecipeNetwork,
        table: pd.DataFrame,
        outcome: Outcome,
        schema: Schema | None = None,
        reweight: Callable[[Outcome], Outcome] = lambda outcome: outcome,
    ) -> Self:
        """`schema` defaults to one fitted on `table`. `reweight` gives each cause's outcome its frequency weights."""
        # A design that expands each patient into several rows passes the cohort's schema, and gets no `term_counts`.
        recipe, has_cohort_rows = get_recipe(network), schema is None
        schema = schema or Schema.fit(table, outcome, level_numbers=recipe.uses_level_codes)
        x, causes = schema.encode(table), outcome.causes
        with limit_threads(x.size / recipe.cells_per_second, len(split_into_tiles(len(table)))):
            posteriors, corrections, term_counts = [], {}, {}
            for cause in causes:
                cause_outcome = reweight(outcome.select_cause(cause))
                posteriors.append(posterior := recipe.fit_posterior(network, x, schema, cause_outcome))
                if recipe.has_intervals and (
                    correction := RatioCorrection.fit(network, posterior, x, schema, cause_outcome)
                ):
                    corrections[cause] = correction
                if has_cohort_rows and (terms := posterior.get_selected_terms()):
                    term_counts[cause] = np.array([term.count_rows_and_events(x, cause_outcome) for term in terms])
            effect_sizes = np.sum([posterior.get_effect_sizes() for posterior in posteriors], 0)
            imputer = (
                Imputer.fit(x, schema, reweight(outcome), effect_sizes)
                if recipe.imputes_missing and not schema.level_counts.all()
                else None
            )
        support = TimeSupport.from_outcome(outcome)
        final_survival = _estimate_final_survival(outcome, support.start)
        fitted = cls(network, schema, support, causes, posteriors, None, imputer, final_survival)
        return replace(fitted, ratio_corrections=corrections, term_counts=term_counts)

    @property
    def recipe(self) -> Recipe:
        return get_recipe(self.network)

    @cached_property
    def knots(self) -> np.ndarray:
        return np.unique(np.concatenate([posterior.knots for posterior in self.posteriors]))

    @cached_property
    def shared_jump_times(self) -> np.ndarray:
        """The times at which the hazards of several causes jump. A jump has a knot just before and just after it."""
        jump_times = [
            knots[np.isin(np.nextafter(knots, np.inf), knots) & np.isin(np.nextafter(knots, -np.inf).clip(0), knots)]
            for knots in (posterior.knots for posterior in self.posteriors)
        ]
        times, cause_counts = np.unique(np.concatenate(jump_times), return_counts=True)
        return times[(cause_counts > 1) & self.combines_tied_causes]

    def select_strongest_columns(self, count: int) -> list[str]:
        """Return the `count` columns with the largest effect sizes for the first cause."""
        names = self.schema.names
        if len(names) <= count:
            return names
        effect_sizes = np.bincount(self.schema.variable_indices, self.posteriors[0].get_effect_sizes())
        return [names[index] for index in np.argsort(-effect_sizes, kind="stable")[:count]]

    @torch.inference_mode()
    def predict_outputs(
        self, table: pd.DataFrame, query: PredictionQuery, outputs: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Return each output as (..., rows, times), in one pass over the rows. Scalar outputs have one column."""
        if query.cause is not None and query.cause not in self.causes:
            raise InputError(f"The cohort has no events of cause {query.cause!r}; its causes are {self.causes}.")

        def predict_chunk(rows: slice) -> list[np.ndarray]:
            with table_lock:  # pandas does not guarantee thread-safe reads
                x = self._encode_rows(table, rows)
            chunk_query = query[rows]
            curves = self.predict_curves(x, chunk_query.start).adjust_for_ties(self.shared_jump_times)
            return [self._compute_output(name, x, curves, chunk_query) for name in outputs]

        chunks, table_lock = self._split_rows(table, query), Lock()
        with self.limit_threads(table.size, len(chunks)):
            chunk_outputs = list(map_in_parallel(predict_chunk, chunks))
        by_output = zip(outputs, zip(*chunk_outputs, strict=True), strict=True)
        predictions = {name: np.concatenate(parts, -2) for name, parts in by_output}
        for name, values in predictions.items():
            if nan_count := np.count_nonzero(np.isnan(values)):
                raise RunError(f"{nan_count} of {values.size} values of {name!r} are NaN. Please report it as a bug.")
        return predictions

    def limit_threads(self, cell_count: int, chunk_count: int) -> AbstractContextManager[None]:
        """Return the thread limits for predicting `cell_count` values. One thread submits all chunks to a GPU."""
        seconds = cell_count / self.recipe.cells_per_second if self.network.borders.is_cpu else 0
        return limit_threads(seconds, chunk_count)

    @torch.inference_mode()
    def predict_curves(self, x: np.ndarray, start: float | np.ndarray) -> HazardCurves:
        """Return the curves of `x` (encoded columns, rows). Incomplete rows get the mean over their imputations."""
        curves = self._predict_unimputed_curves(x, start)
        origin = start if self.imputer and self.imputer.is_left_truncated else 0.0
        mixtures = [
            (rows, ImputationMixture(self._predict_unimputed_curves(imputed_x, _repeat_per_imputation(origin, rows))))
            for rows, imputed_x, _ in self._iterate_imputations(x)
        ]
        return replace(curves, by_cause=apply_mixtures(curves.by_cause, mixtures)) if mixtures else curves

    def iterate_chunks(
        self, table: pd.DataFrame, query: PredictionQuery
    ) -> Iterator[tuple[np.ndarray, HazardCurves, PredictionQuery]]:
        """Yield the encoded values, the curves and the query of each chunk of rows."""
        for rows in self._split_rows(table, query):
            x, chunk_query = self._encode_rows(table, rows), query[rows]
            yield x, self.predict_curves(x, chunk_query.start), chunk_query

    def _split_rows(self, table: pd.DataFrame, query: PredictionQuery) -> list[slice]:
        if not len(table):
            raise InputError("X has no rows to predict; expected at least 1.")
        max_rows = ROWS_PER_CHUNK if query.is_shared else ROWS_PER_CHUNK_WITH_ROW_TIMES
        return split_range(len(table), self._get_chunk_size(max_rows))

    def _encode_rows(self, table: pd.DataFrame, rows: slice) -> np.ndarray:
        return self.schema.encode(table if len(table) <= rows.stop - rows.start else table.iloc[rows])

    def _get_chunk_size(self, max_rows: int) -> int:
        return max(1, min(max_rows, self.recipe.cells_per_chunk // len(self.schema.variable_indices)))

    def _predict_unimputed_curves(self, x: np.ndarray, start: float | np.ndarray) -> HazardCurves:
        return HazardCurves(
            [posterior.predict_cumulative_hazard(self.network, x) for posterior in self.posteriors], self.knots, start
        )

    def _iterate_imputations(self, x: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the indices, imputations and relative imputation variance of each batch of incomplete rows."""
        if self.imputer and len(incomplete_rows := self.imputer.find_incomplete_rows(x)):
            for batch in split_range(len(incomplete_rows), self._get_chunk_size(ROWS_PER_CHUNK) // IMPUTATION_COUNT):
                rows = incomplete_rows[batch]
                yield rows, self.imputer.impute_rows(x[:, rows]), self.imputer.get_relative_variance(x[:, rows])

    def _compute_output(self, name: str, x: np.ndarray, curves: HazardCurves, query: PredictionQuery) -> np.ndarray:
        match name:
            case "survival":
                return curves.compute_survival(query.clipped_times)
            case "cumulative_hazard":
                return curves.compute_cumulative_hazards(query.clipped_times).sum(0)
            case "incidence":
                return curves.compute_incidence(query.clipped_times)
            case "interval":
                return self._compute_survival_bounds(x, curves, query)
            case "median":
                return curves.compute_median(query.end)[:, None]
            case "rmst":
                return curves.compute_restricted_mean(query.horizon)[:, None]
            case "risk":
                return self._compute_risk_score(curves, query)[:, None]
        raise InputError(
            f"Unknown output {name!r}. Choose risk, survival, cumulative_hazard, interval, incidence, median or rmst."
        )

    def _compute_risk_score(self, curves: HazardCurves, query: PredictionQuery) -> np.ndarray:
        """Return log(-log(1 - F)) (rows,), where F is a weighted mean of the row's cumulative incidence.

        The mean is over the cohort's event times after the start and, for those who survive follow-up, its end. So the
        score ranks rows by the probability of an event before a random member of the cohort, as concordance requires.
        """
        cause = query.cause
        posteriors = self.posteriors if cause is None else [self.posteriors[self.causes.index(cause)]]
        event_times = np.concatenate([posterior.typical_times for posterior in posteriors])
        end = np.unique(query.end) if np.ptp(query.end) == 0 else query.end
        times = np.hstack([np.broadcast_to(event_times, (end.size, len(event_times))), end.reshape(-1, 1)])
        end_weight = self.final_survival / (2 - self.final_survival)
        weights = (event_times > query.start) * ((1 - end_weight) / len(event_times))
        weights = np.hstack([weights, np.where(weights.any(1, keepdims=True), end_weight, 1)])
        if cause is None or len(self.causes) == 1:
            event_free = curves.compute_survival(times)
        else:
            event_free = 1 - curves.compute_incidence(times)[self.causes.index(cause)]
        return np.log(-np.log(np.clip((event_free * weights).sum(1) / weights.sum(1), TINY, 1 - 1e-15)))

    def _compute_survival_bounds(self, x: np.ndarray, curves: HazardCurves, query: PredictionQuery) -> np.ndarray:
        """Return the lower and upper bound (2, rows, times), from a normal interval for the log cumulative hazard."""
        times = query.clipped_times
        hazards = curves.compute_cumulative_hazards(times)
        variance = self._compute_log_hazard_variance(x, hazards, query.start, times)
        for rows, imputed_x, relative_variance in self._iterate_imputations(x):
            start, imputed_times = _repeat_per_imputation(query.start, rows), _repeat_per_imputation(times, rows)
            imputed_hazards = self._predict_unimputed_curves(imputed_x, start).compute_cumulative_hazards(imputed_times)
            variances = self._compute_log_hazard_variance(imputed_x, imputed_hazards, start, imputed_times)
            variance[rows] = compute_mixture_variance(imputed_hazards.sum(0), variances, relative_variance)
        half_width = np.minimum(ndtri((1 + query.level) / 2) * np.sqrt(variance), MAX_LOG_HALF_WIDTH)
        return np.exp(-hazards.sum(0) * np.exp([half_width, -half_width]))

    def _compute_log_hazard_variance(
        self, x: np.ndarray, hazards: np.ndarray, start: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """Return the variance (rows, times) of the log of the sum over causes of `hazards` (causes, rows, times)."""
        variances = np.stack([posterior.compute_log_hazard_variance(x, start, times) for posterior in self.posteriors])
        if self.baseline_uncertainty:
            variances = variances + self.baseline_uncertainty.compute_variance(start, times)
        return ((hazards / np.maximum(hazards.sum(0), TINY)) ** 2 * variances).sum(0)


def _repeat_per_imputation(values: float | np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return shared or per-row `values` for the imputations of `rows`: (rows * IMPUTATION_COUNT or 1, times)."""
    values = np.reshape(values, (-1, 1)) if np.ndim(values) < 2 else np.asarray(values)
    return values if len(values) == 1 else values[rows].repeat(IMPUTATION_COUNT, 0)


def _estimate_final_survival(outcome: Outcome, start: float) -> float:
    """Return the Kaplan-Meier estimate at the end of follow-up, conditional on survival to `start`."""
    at_risk = outcome[outcome.time > start] if start else outcome
    return float(estimate_kaplan_meier(at_risk.time, at_risk.event, at_risk.entry, at_risk.weight).values[-1])
