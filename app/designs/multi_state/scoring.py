"""Scores of predicted state probabilities, and the transition-specific Cox baseline model."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from survpfn.app.designs.scorer import CauseHazardModel, create_uniform_grid, predict_in_chunks
from survpfn.data.designs.sojourns import CENSORED, Sojourns, State
from survpfn.data.outcome import Outcome
from survpfn.eval.feature_encoder import FeatureEncoder
from survpfn.model.designs.multi_state import MultiStateSurvPFN
from survpfn.stats.curves import CumulativeHazard
from survpfn.stats.kaplan_meier import estimate_censoring_curve
from survpfn.stats.multi_state import (
    OutgoingHazards,
    build_row_grids,
    build_transition_grid,
    compute_state_probabilities,
    interpolate_rows,
)


class MultiStateScorer:
    """The `DesignScorer` of multi-state models: the inverse-probability-of-censoring-weighted Brier score."""

    baseline_names = ("Aalen-Johansen", "Markov Cox")
    loss_name, pointwise_loss_name, axis_label = "Integrated Brier", "Brier", "Probability"
    methods_text = (
        "The comparators are Aalen-Johansen's estimate and a Markov model with one ridge Cox fit per transition. Each "
        "subject under observation at the start is predicted from its state then. The Brier score sums the squared "
        "errors over the states, and weighs a subject by one over the chance that its state is still known. "
        "Censoring is assumed to be unrelated to a subject's state, given its covariates."
    )

    def __init__(self, y: pd.DataFrame, start: float, states: Sequence[State]) -> None:
        """`states` lists the predicted states, which may include some that do not occur in `y`."""
        self.sojourns = sojourns = Sojourns.parse(y).reindex_states(states)
        self.start, self.quantities = start, [str(state) for state in sojourns.states]
        self.current_rows, histories = sojourns.find_current_rows(start), sojourns.histories
        self.rows = histories.first[histories.subject[self.current_rows]]
        # Each subject's path runs from its sojourn at `start` to the first gap in its follow-up.
        next_row, continuing_rows = np.full(len(sojourns), -1), np.flatnonzero(sojourns.continues_previous)
        next_row[histories.previous[continuing_rows]] = continuing_rows
        steps = [self.current_rows]
        while (successors := next_row[steps[-1]]).max(initial=-1) >= 0:
            steps.append(np.where(successors < 0, steps[-1], successors))
        self.path_rows = np.stack(steps, 1)  # (subjects, longest path), padded with each subject's last row
        last_rows = self.path_rows[:, -1]
        self.end_times = sojourns.time[last_rows]
        self.is_absorbed = ~np.isin(sojourns.destination[last_rows], [CENSORED, *sojourns.origin])
        self.subject_follow_up = Outcome(np.zeros(len(self.rows)), self.end_times, self.is_absorbed.astype(int))
        scored_rows, flat_indices = np.unique(self.path_rows, return_index=True)
        outcome, self.follow_up_subject = sojourns.outcome[scored_rows], flat_indices // self.path_rows.shape[1]
        self.follow_up = Outcome(outcome.entry, outcome.time, outcome.event.clip(max=1))

    def create_grid(self, horizon: float) -> np.ndarray:
        return create_uniform_grid(self.start, horizon)

    def predict_survpfn(
        self, model: MultiStateSurvPFN, x_test: pd.DataFrame, subjects: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        rows = self.current_rows[subjects]
        state, entry_time = np.array(self.quantities)[self.sojourns.origin[rows]], self.sojourns.state_entry_time[rows]
        probabilities = model.predict_state_probabilities(
            x_test, times, state, self.start, entered=entry_time, extrapolate=True
        )
        by_name = {str(state): values for state, values in probabilities.items()}
        return np.stack([by_name.get(name, np.zeros((len(x_test), len(times)))) for name in self.quantities])

    def predict_baseline(
        self, x: pd.DataFrame, y: pd.DataFrame, x_test: pd.DataFrame, subjects: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        training, rows = Sojourns.parse(y).reindex_states(self.sojourns.states), self.current_rows[subjects]
        model = MultiStateCoxModel(x.iloc[training.histories.first], training)
        state, entry_time = self.sojourns.origin[rows], self.sojourns.state_entry_time[rows]
        return model.predict_state_probabilities(x_test, times, self.start, state, entry_time)

    def compute_losses(self, prediction: np.ndarray, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        occupancy, weights = self._compute_occupancy(subjects, times)
        return ((prediction - occupancy) ** 2).sum(0) * weights

    def compute_concordance(self, risk: np.ndarray, subjects: np.ndarray, bootstrap_weights: np.ndarray) -> None:
        return None

    def estimate_observed(self, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        occupancy, weights = self._compute_occupancy(subjects, times)
        is_followed = (times < self.end_times[subjects].max()) | self.is_absorbed[subjects].all()
        return (occupancy * weights).sum(1) / np.where(is_followed, weights.sum(0), np.nan)

    def _compute_occupancy(self, subjects: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the state indicators (states, subjects, times) and IPCW weights (subjects, times), 0 if censored."""
        sojourns, path_rows = self.sojourns, self.path_rows[subjects]
        end_times, is_absorbed = self.end_times[subjects], self.is_absorbed[subjects]
        state = np.repeat(sojourns.origin[path_rows[:, :1]], len(times), 1)
        for rows in path_rows.T[..., None]:
            has_moved = (sojourns.time[rows] <= times) & (sojourns.destination[rows] != CENSORED)
            state = np.where(has_moved, sojourns.destination[rows], state)
        censoring_survival, has_ended = estimate_censoring_curve(end_times, is_absorbed), end_times[:, None] <= times
        probability_at_end = (is_absorbed * censoring_survival.evaluate_left_limit(end_times))[:, None]
        probability = np.where(has_ended, probability_at_end, censoring_survival(times))
        occupancy = state == np.arange(len(sojourns.states))[:, None, None]
        return occupancy, 1 / np.where(probability > 0, probability, np.inf)


class MultiStateCoxModel:
    """One Cox model per transition: Markov, or semi-Markov if `clock_resets` restarts time at each state entry."""

    def __init__(self, subject_covariates: pd.DataFrame, sojourns: Sojourns, clock_resets: bool = False) -> None:
        self.encoder = FeatureEncoder(subject_covariates)
        self.state_count, self.clock_resets = len(sojourns.states), clock_resets
        subject, outcome = sojourns.histories.subject, sojourns.outcome
        x = self.encoder(subject_covariates)[subject]
        if clock_resets:
            outcome = Outcome(
                sojourns.entry - sojourns.state_entry_time, sojourns.time - sojourns.state_entry_time, outcome.event
            )
        self.hazards: dict[int, dict[int, CauseHazardModel]] = {}  # by origin state, then by destination state
        for origin in np.unique(sojourns.origin[sojourns.destination != CENSORED]).tolist():
            mask = (sojourns.origin == origin) & ((sojourns.time > sojourns.entry) | (outcome.event > 0))
            exits = outcome[mask]
            self.hazards[origin] = {
                cause - 1: CauseHazardModel(x[mask], exits.select_cause(cause), subject[mask]) for cause in exits.causes
            }
        self.end_time = sojourns.time.max()
        self.knots = build_transition_grid(sojourns.time[outcome.event > 0], sojourns.entry.min(), self.end_time)

    def predict_state_probabilities(
        self, table: pd.DataFrame, times: np.ndarray, start: float, state: np.ndarray, state_entry_time: np.ndarray
    ) -> np.ndarray:
        """Return (states, rows, times) for rows that are in `state` (rows,) at `start`, since `state_entry_time`."""
        x, state_codes = self.encoder(table), np.arange(self.state_count)

        def predict_chunk(rows: slice) -> np.ndarray:
            outgoing = [
                OutgoingHazards(
                    origin, list(models), partial(self._stack_hazards, [model(x[rows]) for model in models.values()])
                )
                for origin, models in self.hazards.items()
            ]
            grid = build_row_grids(
                np.full((len(x[rows]), 1), start), np.array(self.end_time), np.union1d(self.knots, times)
            )
            initial, factors = state[rows] == state_codes[:, None], np.ones((1, self.state_count, self.state_count))
            probabilities = compute_state_probabilities(outgoing, initial, state_entry_time[rows, None], grid, factors)
            return interpolate_rows(probabilities[0], grid, times[None])

        return predict_in_chunks(predict_chunk, len(x))

    def _stack_hazards(
        self, hazards: list[CumulativeHazard], state_entry_time: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        return np.stack([hazard(times - self.clock_resets * state_entry_time) for hazard in hazards])
