"""`MultiStateSurvPFN`: state occupation probabilities.

The transitions out of a state are competing risks, with one fit of the core model each. For a state that subjects enter
during follow-up, the state entry time is a covariate. Its time scale is clock-forward, unless clock-reset fits
significantly better.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtri, rel_entr

from survpfn.common.errors import InputError, UnsupportedTimeWarning
from survpfn.data.designs.sojourns import CENSORED, MIN_TRANSITIONS, Sojourns, State
from survpfn.data.designs.study_design import StudyDesign
from survpfn.data.factor import Factor
from survpfn.data.frequency_weights import RowExpansion
from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.model.designs.base import HistoryEstimator, select_baseline_covariates
from survpfn.model.fitted import FittedHazardModel
from survpfn.model.model_file import ModelFile
from survpfn.model.process_state import emit_warning, isolate_numeric_state
from survpfn.model.query import PredictionQuery
from survpfn.model.support import TimeSupport, validate_times
from survpfn.model.threads import map_in_parallel, split_range
from survpfn.model.weights import RecipeNetwork
from survpfn.stats.curves import TINY
from survpfn.stats.multi_state import (
    OutgoingHazards,
    build_row_grids,
    build_transition_grid,
    compute_state_probabilities,
    interpolate_rows,
)
from survpfn.stats.time_grid import RELATIVE_TIME_TOLERANCE, build_time_grid

MAX_UNSUPPORTED_PROBABILITY = 0.1  # of staying in the initial state for longer than any observed sojourn in it
FINITE_DIFFERENCE_STEP = 0.05  # in a log hazard, for the delta method
VALUES_PER_CHUNK = 2**21
ENTRY_TIME_COLUMN = "(time of arrival in the state)"  # stored in model files
TRANSITIONS_PER_BIN, MAX_BINS = 25, 8  # for comparing the time scales; few bins give the test more power
MIN_DEVIANCE_REDUCTION = 3.84  # chi-squared at 5%; below it, the simpler clock-forward scale is kept


class MultiStateSurvPFN(HistoryEstimator):
    """The probability of being in each state at each time, from any state.

    Times at which the cohort's risk set was empty give NaN.

    Parameters
    ----------
    weights : str or path, optional
        None for the shipped weights, or a run directory or weights file of the default recipe.
    device : str or torch.device, default="auto"
        "cpu", "cuda", or "auto", which uses an available GPU for large fits.
    check_missing_codes : bool, default=True
        Raise an error for a value such as -999 that is far outside its column's range, in `fit` and in new rows.

    Attributes
    ----------
    states_ : list
        The states in the order in which they are typically reached, with absorbing states last.
    initial_state_ : str or int
        The most frequent state at `start_`, and the default for `state`.
    transitions_ : DataFrame of shape (n_states, n_states)
        The observed transition counts, from each row's state to each column's.
    clock_resets_ : dict
        For each transient state, whether its hazards depend on the time since entering it.
    start_, end_ : float
        The range of supported times.
    study_design : StudyDesign
        `StudyDesign.MULTI_STATE`.
    """

    design = "multi-state"
    study_design = StudyDesign.MULTI_STATE
    min_transitions = MIN_TRANSITIONS  # a fold may use a lower limit, if the full cohort meets this one

    @isolate_numeric_state
    def fit(self, X: Any, y: Any, subject: Any = None, frequency_weight: Any = None) -> Self:
        """Condition on a cohort with one row per sojourn in a state.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Only each subject's first row is used.
        y : DataFrame or structured array of shape (n_rows,)
            The columns entry, time, from and to. `to` is missing where the sojourn was censored.
        subject : array-like of shape (n_rows,), optional
            Subject identifiers, or a column of `y`. With them, each subject's sojourns are checked for consistency.
        frequency_weight : array-like of shape (n_rows,), optional
            The number of identical subjects that each row's subject stands for, or a column of `y`.

        Returns
        -------
        self
            The fitted estimator.
        """
        table, sojourns = self._validate_training_table(X), Sojourns.parse(y, subject)
        if expansion := RowExpansion.parse(table, y, frequency_weight, sojourns.histories.subject):
            table = table.iloc[expansion.source_rows]
            sojourns = Sojourns.parse(expansion.repeat_outcome(y), expansion.subject)
        covariates, network = select_baseline_covariates(table, sojourns.histories), self._load_network(table)
        sojourns.require_transitions(self.min_transitions)
        transition_counts, states = sojourns.transition_counts, sojourns.states
        support = TimeSupport.from_outcome(sojourns.outcome)
        schema = Schema.fit(covariates, sojourns.outcome[sojourns.histories.first])
        state_models = {
            str(origin): StateHazardModel.fit(network, covariates[schema.names], sojourns, origin)
            for origin in np.flatnonzero(transition_counts.any(1)).tolist()
        }
        at_risk_mask = (sojourns.entry <= support.start) & (sojourns.time >= support.start)
        settings = self._describe_input_columns(X, table) | {
            "states": states,
            "initial": int(np.bincount(sojourns.origin[at_risk_mask], minlength=1).argmax()),
            "transitions": transition_counts.tolist(),
            "clock_resets": {origin: model.clock_resets for origin, model in state_models.items()},
            "longest_stays": {origin: model.max_sojourn for origin, model in state_models.items()},
        }
        parts = {"cohort": FittedHazardModel(network, schema, support, [], [])}
        parts |= {origin: model.fitted for origin, model in state_models.items()}
        transition_times = sojourns.time[sojourns.destination != CENSORED]
        grid = build_transition_grid(transition_times, sojourns.entry.min(), sojourns.time.max())
        return self._set_fitted_state(ModelFile(self.study_design, parts, settings, {}, {"grid": grid}))

    @isolate_numeric_state
    def predict_state_probabilities(
        self,
        X: Any,
        times: Any,
        state: Any = None,
        given: Any = None,
        *,
        entered: Any = None,
        elapsed: bool = False,
        extrapolate: bool = False,
    ) -> dict[State, np.ndarray]:
        """Predict the probability of being in each state at each time.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        times : float, or array-like of shape (n_times,) or (n_rows, n_times)
            Evaluation times, on the cohort's scale.
        state : state label or array-like of shape (n_rows,), optional
            The state at the time `given`. The default is `initial_state_`.
        given : float or array-like of shape (n_rows,), optional
            The start time. The default is `start_`.
        entered : float or array-like of shape (n_rows,), optional
            The time at which `state` was entered. The default is `given`.
        elapsed : bool, default=False
            Count the requested times from each row's `given` instead of from 0.
        extrapolate : bool, default=False
            Assume no transitions where the cohort has no follow-up, instead of returning NaN.

        Returns
        -------
        dict of state to ndarray of shape (n_rows, n_times)
            The probabilities of each of `states_`. They sum to 1 over the states.
        """
        (probabilities,) = self._predict_states(X, times, state, given, entered, None, elapsed, extrapolate)
        return dict(zip(self.states_, probabilities, strict=True))

    @isolate_numeric_state
    def predict_state_intervals(
        self,
        X: Any,
        times: Any,
        state: Any = None,
        given: Any = None,
        *,
        entered: Any = None,
        level: float = 0.9,
        elapsed: bool = False,
    ) -> dict[State, tuple[np.ndarray, np.ndarray]]:
        """Predict pointwise bounds on the true probability of being in each state.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        times : float, or array-like of shape (n_times,) or (n_rows, n_times)
            Evaluation times, on the cohort's scale.
        state : state label or array-like of shape (n_rows,), optional
            The state at the time `given`. The default is `initial_state_`.
        given : float or array-like of shape (n_rows,), optional
            The start time. The default is `start_`.
        entered : float or array-like of shape (n_rows,), optional
            The time at which `state` was entered. The default is `given`.
        level : float, default=0.9
            The nominal coverage of the intervals, between 0 and 1.
        elapsed : bool, default=False
            Count the requested times from each row's `given` instead of from 0.

        Returns
        -------
        dict of state to tuple of ndarray
            For each of `states_`, the lower and the upper bound, each (n_rows, n_times).
        """
        _, lower, upper = self._predict_states(X, times, state, given, entered, level, elapsed, False)
        return dict(zip(self.states_, zip(lower, upper, strict=True), strict=True))

    @isolate_numeric_state
    def predict_states_with_intervals(
        self,
        X: Any,
        times: Any,
        state: Any = None,
        given: Any = None,
        *,
        entered: Any = None,
        level: float = 0.9,
        elapsed: bool = False,
    ) -> dict[State, np.ndarray]:
        """Predict the state probabilities and their bounds in one pass over the rows.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        times : float, or array-like of shape (n_times,) or (n_rows, n_times)
            Evaluation times, on the cohort's scale.
        state : state label or array-like of shape (n_rows,), optional
            The state at the time `given`. The default is `initial_state_`.
        given : float or array-like of shape (n_rows,), optional
            The start time. The default is `start_`.
        entered : float or array-like of shape (n_rows,), optional
            The time at which `state` was entered. The default is `given`.
        level : float, default=0.9
            The nominal coverage of the intervals, between 0 and 1.
        elapsed : bool, default=False
            Count the requested times from each row's `given` instead of from 0.

        Returns
        -------
        dict of state to ndarray of shape (3, n_rows, n_times)
            For each of `states_`, the probability, the lower bound and the upper bound.
        """
        estimates = self._predict_states(X, times, state, given, entered, level, elapsed, False)
        return dict(zip(self.states_, estimates.swapaxes(0, 1), strict=True))

    def _set_fitted_state(self, model_file: ModelFile) -> Self:
        super()._set_fitted_state(model_file)
        settings = model_file.settings
        self.states_: list[State] = settings["states"]
        self.initial_state_ = self.states_[settings["initial"]]
        self.transitions_ = pd.DataFrame(settings["transitions"], self.states_, self.states_)
        self._state_models = [
            StateHazardModel(int(origin), model_file.parts[origin], clock_resets, settings["longest_stays"][origin])
            for origin, clock_resets in settings["clock_resets"].items()
        ]
        self.clock_resets_ = {self.states_[model.origin]: model.clock_resets for model in self._state_models}
        self.typical_times_ = model_file.arrays["grid"][1:-1]
        return self

    def _predict_states(
        self,
        X: Any,
        times: Any,
        state: Any,
        given: Any,
        entered: Any,
        level: float | None,
        elapsed: bool,
        extrapolate: bool,
    ) -> np.ndarray:
        """Return the probabilities and, if `level` is set, their bounds: (1 or 3, states, rows, times)."""
        table = self._validate_table(X)
        query = self._parse_query(table, times, given, level, elapsed)
        origin, entry_time = self._parse_initial_state(len(table), state, entered, query)
        factors = self._build_hazard_perturbations() if level else np.ones((1, len(self.states_), len(self.states_)))
        point_count = len(self._model_file.arrays["grid"]) + query.times.shape[1]
        chunk_size = max(
            1, VALUES_PER_CHUNK // max(point_count * factors[..., 0].size, len(self.schema_.variable_indices))
        )
        chunks = [
            (table.iloc[rows], origin[rows], entry_time[rows], query[rows])
            for rows in split_range(len(table), chunk_size)
        ]
        # Each grid point, as a state entry time, takes one pass over the rows.
        with self._cohort_model.limit_threads(table.size * point_count, len(chunks) * point_count):
            unsupported = False if extrapolate else np.concatenate([self._find_unsupported(*chunk) for chunk in chunks])
            chunk_outputs = list(map_in_parallel(lambda chunk: self._predict_chunk(*chunk, factors), chunks))
        estimates = np.where(unsupported, np.nan, np.concatenate(chunk_outputs, 2))
        return query.mask_unsupported({"states": estimates}, extrapolate)["states"]

    def _predict_chunk(
        self,
        table: pd.DataFrame,
        origin: np.ndarray,
        entry_time: np.ndarray,
        query: PredictionQuery,
        factors: np.ndarray,
    ) -> np.ndarray:
        start, times = _broadcast_query_times(query, len(table))
        grid = build_row_grids(start, query.end, self._model_file.arrays["grid"])
        hazards = [model.predict_hazards(table) for model in self._state_models]
        initial_mask = origin == np.arange(len(self.states_))[:, None]
        probabilities = interpolate_rows(
            compute_state_probabilities(hazards, initial_mask, entry_time, grid, factors), grid, times
        )
        if len(factors) == 1:
            return probabilities
        variances = [
            model.compute_log_hazard_variances(
                table, np.where(initial_mask[model.origin, :, None], entry_time, np.nan), start, times
            )
            for model in self._state_models
        ]
        log_odds = logit(probabilities.clip(1e-12, 1 - 1e-12))
        gradients = (log_odds[1:] - log_odds[0]) / FINITE_DIFFERENCE_STEP
        standard_error = np.sqrt((gradients**2 * np.concatenate(variances)[:, None]).sum(0))
        half_width = ndtri((1 + query.level) / 2) * standard_error
        return expit(logit(probabilities[0]) + np.stack([0 * half_width, -half_width, half_width]))

    def _find_unsupported(
        self, table: pd.DataFrame, origin: np.ndarray, entry_time: np.ndarray, query: PredictionQuery
    ) -> np.ndarray:
        """Return a mask (rows, times): before the start, or where a sojourn longer than any observed is probable."""
        start, times = _broadcast_query_times(query, len(table))
        unsupported = times < start
        for model in self._state_models:
            if (rows := origin == model.origin).any():
                probability = model.compute_unsupported_sojourn_probability(
                    table[rows], entry_time[rows], start[rows], times[rows]
                )
                exceeds_limit = probability > MAX_UNSUPPORTED_PROBABILITY
                unsupported[rows] |= exceeds_limit
                if exceeds_limit.any():
                    state = self.states_[model.origin]
                    emit_warning(
                        f"Nobody was followed in the state {state!r} for as long as is asked. Those times are NaN.",
                        UnsupportedTimeWarning,
                    )
        return unsupported

    def _build_hazard_perturbations(self) -> np.ndarray:
        """Return hazard factors (1 + transitions, states, states): all 1, then each transition perturbed in turn."""
        origins, destinations = np.nonzero(self.transitions_.to_numpy())
        factors = np.ones((1 + len(origins), *self.transitions_.shape))
        factors[1 + np.arange(len(origins)), origins, destinations] = np.exp(FINITE_DIFFERENCE_STEP)
        return factors

    def _parse_initial_state(
        self, row_count: int, state: Any, entered: Any, query: PredictionQuery
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's index into `states_` (rows,) and its state entry time (rows, 1)."""
        states = pd.Series(np.atleast_1d(np.asarray(self.initial_state_ if state is None else state, object)))
        entry_time = query.start if entered is None else validate_times(entered, "entered")[:, None]
        for name, values in (("state", states), ("entered", entry_time)):
            if len(values) not in (1, row_count):
                raise InputError(f"{name} has {len(values)} values but X has {row_count} rows. Pass one, or one each.")
        origin = Factor("state", [str(label) for label in self.states_], False, "ordered").get_codes(states)
        if (origin < 0).any():
            raise InputError(f"The cohort has no state {states[origin.argmin()]!r}; its states are {self.states_}.")
        if (after_start := (entry_time > query.start) & query.is_supported).any():
            row = after_start.argmax()
            entry_time, start = np.broadcast_arrays(entry_time, query.start)
            raise InputError(
                f"Row {row}: the state was entered after the start (entered={entry_time[row, 0]:g}, "
                f"given={start[row, 0]:g}). Pass a later `given`."
            )
        return np.broadcast_to(origin, row_count), np.broadcast_to(np.minimum(entry_time, query.start), (row_count, 1))


@dataclass(frozen=True)
class StateHazardModel:
    """The hazards of the transitions out of one state. `entry_time` (rows, 1) is always the state entry time."""

    origin: int
    fitted: FittedHazardModel  # a cause is a destination index plus one
    clock_resets: bool
    max_sojourn: float | None  # only for a state entered during follow-up, where the sojourn time may matter

    @classmethod
    def fit(cls, network: RecipeNetwork, covariates: pd.DataFrame, sojourns: Sojourns, origin: int) -> Self:
        """`covariates` has one row per subject."""
        outcome = sojourns.outcome
        rows = np.flatnonzero((sojourns.origin == origin) & ((sojourns.time > sojourns.entry) | (outcome.event > 0)))
        subject, entry_time, outcome = sojourns.histories.subject[rows], sojourns.state_entry_time[rows], outcome[rows]
        table, outcomes = covariates.iloc[subject], {False: outcome}  # keyed by `clock_resets`, as is `fits`
        if origin in sojourns.destination:
            table = table.assign(**{ENTRY_TIME_COLUMN: entry_time})
            outcomes[True] = Outcome(sojourns.entry[rows] - entry_time, outcome.time - entry_time, outcome.event)
        order = np.argsort(outcome.time, kind="stable")
        # One row per subject, so that a repeated identifier is not taken for a factor level.
        first_rows = order[np.unique(subject[order], return_index=True)[1]]
        schema = Schema.fit(table.iloc[first_rows], outcome[first_rows])
        fits = {
            resets: FittedHazardModel.fit(network, table, candidate, schema)
            for resets, candidate in outcomes.items()
            if candidate.time.any()
        }
        clock_resets = False
        if len(fits) > 1:
            forward_deviance, reset_deviance = (
                _compute_cross_scale_deviance(fits[resets], table, outcomes[resets], outcomes[not resets])
                for resets in (False, True)
            )
            clock_resets = bool(forward_deviance - reset_deviance > MIN_DEVIANCE_REDUCTION)
        return cls(origin, fits[clock_resets], clock_resets, float(outcomes[True].time.max()) if True in fits else None)

    def predict_hazards(self, table: pd.DataFrame) -> OutgoingHazards:
        def evaluate_hazards(entry_time: np.ndarray, times: np.ndarray) -> np.ndarray:
            by_cause = self.fitted.predict_curves(self._encode_rows(table, entry_time), 0.0).by_cause
            return np.stack([hazard(self._to_model_times(times, entry_time)) for hazard in by_cause])

        return OutgoingHazards(self.origin, [cause - 1 for cause in self.fitted.causes], evaluate_hazards)

    def compute_log_hazard_variances(
        self, table: pd.DataFrame, entry_time: np.ndarray, start: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """Return the variances (destinations, rows, times) of the log cumulative hazards from `start` to `times`.

        Where `entry_time` is NaN the row is in another state, and is assumed to enter a third of the way to each time.
        """
        variances, posteriors = [], self.fitted.posteriors
        for time in times.T[..., None]:
            assumed_entry = np.where(np.isnan(entry_time), start + np.maximum(time - start, 0) / 3, entry_time)
            x = self._encode_rows(table, assumed_entry)
            lower, upper = self._to_model_times(start, assumed_entry), self._to_model_times(time, assumed_entry)
            if self.clock_resets:  # the few longest sojourns, whose hazard is most uncertain, have little influence
                upper = np.minimum(upper, lower + max(posterior.typical_times.max() for posterior in posteriors))
            variances.append([posterior.compute_log_hazard_variance(x, lower, upper) for posterior in posteriors])
        return np.concatenate(variances, -1)

    def compute_unsupported_sojourn_probability(
        self, table: pd.DataFrame, entry_time: np.ndarray, start: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """Return (rows, times) the probability of staying to this state's last supported time; 0 before that time."""
        last_time = np.minimum(
            self.fitted.support.spans[-1, 1] + self.clock_resets * entry_time, entry_time + (self.max_sojourn or np.inf)
        )
        hazards = self.predict_hazards(table).accumulate_hazards(entry_time, np.hstack([start, last_time]))[..., 1:]
        return np.exp(-hazards.sum(0)) * (times > last_time)

    def _encode_rows(self, table: pd.DataFrame, entry_time: np.ndarray) -> np.ndarray:
        return self.fitted.schema.encode(table.assign(**{ENTRY_TIME_COLUMN: entry_time[:, 0]}))

    def _to_model_times(self, times: np.ndarray, entry_time: np.ndarray) -> np.ndarray:
        return np.maximum(times - entry_time, 0) if self.clock_resets else times


def _compute_cross_scale_deviance(
    fitted: FittedHazardModel, table: pd.DataFrame, outcome: Outcome, other_scale: Outcome
) -> float:
    """Return the Poisson deviance of the transition counts in time bins of `other_scale`, for a fit to `outcome`.

    Any fit matches the counts on the time scale that it was fitted on. Only the correct scale matches them on both.
    """
    event_mask = other_scale.event > 0
    bin_count = int(np.clip(event_mask.sum() / TRANSITIONS_PER_BIN, 2, MAX_BINS))
    edges = build_time_grid(other_scale.time[event_mask], other_scale.entry.min(), other_scale.time.max(), bin_count, 1)
    edges[1:] *= 1 + RELATIVE_TIME_TOLERANCE  # so that rounding cannot move a tie into the next bin
    times = (edges + (outcome.time - other_scale.time)[:, None]).clip(outcome.entry[:, None], outcome.time[:, None])
    bin_indices, deviance = np.searchsorted(edges[1:-1], other_scale.time), 0.0
    hazards = fitted.predict_curves(fitted.schema.encode(table), 0.0).by_cause
    for cause, hazard in zip(fitted.causes, hazards, strict=True):
        observed = np.bincount(bin_indices[outcome.event == cause], minlength=len(edges) - 1)
        expected = np.diff(hazard(times)).sum(0).clip(TINY)
        deviance += 2 * rel_entr(observed, expected / expected.sum() * observed.sum()).sum()
    return deviance


def _broadcast_query_times(query: PredictionQuery, row_count: int) -> tuple[np.ndarray, ...]:
    """Return the start (rows, 1) and the clipped times (rows, times)."""
    return tuple(np.broadcast_to(values, (row_count, values.shape[1])) for values in (query.start, query.clipped_times))
