"""The validated outcome of a multi-state cohort: one row per sojourn in a state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.designs.histories import Histories
from survpfn.data.outcome import (
    Outcome,
    encode_subjects,
    get_field_names,
    get_outcome_metadata,
    to_outcome_frame,
    validate_nonnegative_array,
)
from survpfn.data.variables import to_categorical

State = str | int
CENSORED = -1
MAX_STATES = 12
MIN_TRANSITIONS = 5  # with fewer, even the average hazard is not known to within a factor of two
CENSORING_LABELS = {"0", "censored", "censor", "cens", "none", "lost", "lost to follow-up"}


@dataclass(frozen=True)
class Sojourns:
    """Each row is in the state `origin` over (entry, time], and then moves to `destination` or is censored."""

    states: list[State]  # in the order in which they are typically reached; `origin` and `destination` index this list
    origin: np.ndarray
    destination: np.ndarray
    entry: np.ndarray
    time: np.ndarray
    state_entry_time: np.ndarray  # when the state was entered: `entry`, unless the row continues a censored row
    continues_previous: np.ndarray  # whether the row's `entry` equals the `time` of its subject's previous row
    histories: Histories

    def __len__(self) -> int:
        return len(self.time)

    @property
    def outcome(self) -> Outcome:
        """Competing risks with the event code `destination` + 1. A sojourn of length 0 enters just before `time`."""
        return Outcome(np.minimum(self.entry, np.nextafter(self.time, 0)), self.time, self.destination + 1)

    @property
    def transition_counts(self) -> np.ndarray:
        """The number of observed transitions, as (origins, destinations)."""
        counts, has_transition = np.zeros((len(self.states),) * 2, int), self.destination != CENSORED
        np.add.at(counts, (self.origin[has_transition], self.destination[has_transition]), 1)
        return counts

    def require_transitions(self, min_count: int = MIN_TRANSITIONS) -> None:
        """Raise if a transition is observed at least once, but fewer than `min_count` times."""
        counts = self.transition_counts
        for origin, destination in np.argwhere((counts > 0) & (counts < min_count)):
            raise InputError(
                f"The transition from {self.states[origin]!r} to {self.states[destination]!r} is too rare to estimate: "
                f"it occurs {counts[origin, destination]} time(s), and at least {min_count} are required. Merge two "
                "states, or censor those rows."
            )

    def reindex_states(self, states: Sequence[State]) -> Self:
        """Return a copy whose state indices refer to `states`, the states of a fitted model."""
        names = [str(state) for state in states]
        if unknown := [state for state in self.states if str(state) not in names]:
            raise InputError(f"The model knows no state {unknown[0]!r}; expected one of {names}.")
        new_index = np.array([*(names.index(str(state)) for state in self.states), CENSORED])
        return replace(
            self, states=list(states), origin=new_index[self.origin], destination=new_index[self.destination]
        )

    def find_current_rows(self, time: float) -> np.ndarray:
        """Return the sorted indices of the rows that cover `time`, one per subject under observation then."""
        rows = np.flatnonzero((self.entry <= time) & ((self.time > time) | (self.time == 0) & (time == 0)))
        rows = rows[np.argsort(self.time[rows], kind="stable")]
        return np.sort(rows[np.unique(self.histories.subject[rows], return_index=True)[1]])

    @classmethod
    def parse(cls, y: Any, subject: Any = None) -> Self:
        """Validate the columns entry, time, from and to. Without subjects, each row is a separate subject."""
        if not {"entry", "time", "from", "to"} <= set(get_field_names(y)):
            raise InputError(
                f"y must be a DataFrame with the columns 'entry', 'time', 'from' and 'to', got {get_field_names(y)}."
            )
        y = to_outcome_frame(y)
        if "sample_weight" in y:
            raise InputError(
                "A multi-state model cannot be combined with sampling weights. Remove 'sample_weight' from y."
            )
        entry, time = validate_nonnegative_array(y["entry"], "entry"), validate_nonnegative_array(y["time"], "time")
        states, origin, destination = _encode_states(y, time)
        for is_invalid, message in (
            (origin < 0, "the state in 'from' is missing. Fill it in or drop the row."),
            (entry > time, "the stay ends before it starts. Measure 'entry' and 'time' from the start of follow-up."),
            (origin == destination, "it moves to the state that it is in. Leave 'to' missing if the row is censored."),
        ):
            if is_invalid.any():
                raise InputError(f"Row {y.index[is_invalid.argmax()]}: {message}")
        if (destination == CENSORED).all() or not (time > entry).any():
            raise InputError(
                "y needs a state in 'to' and a 'time' above 'entry' in some row; there is nothing to learn."
            )

        subject = get_outcome_metadata(y, "subject", y.get("id") if subject is None else subject)
        subject_codes = np.arange(len(y)) if subject is None else encode_subjects(subject, len(y))
        histories = Histories.from_sort_keys(subject_codes, y.index, entry, time)
        previous = histories.previous
        continues_previous = (previous >= 0) & (entry == time[previous])
        previous_state = np.where(destination == CENSORED, origin, destination)[previous]
        histories.raise_if_inconsistent(
            entry < time[previous], "but the second starts before the first ended. Correct 'entry' or 'time'."
        )
        histories.raise_if_inconsistent(
            continues_previous & (origin != previous_state),
            "but the second is not in the state in which the first ended. Correct 'from' or 'to'.",
        )
        # Pointer jumping, from each row to the first row of a sojourn that is split over several.
        first_row = np.where(continues_previous & (destination[previous] == CENSORED), previous, np.arange(len(y)))
        while (first_row != first_row[first_row]).any():
            first_row = first_row[first_row]
        return cls(states, origin, destination, entry, time, entry[first_row], continues_previous, histories)


def _encode_states(y: pd.DataFrame, time: np.ndarray) -> tuple[list[State], np.ndarray, np.ndarray]:
    """Return the states, and the columns 'from' and 'to' as indices into them, with -1 for a missing value."""
    labels = pd.concat([y["from"].astype(object), y["to"].astype(object)])
    levels, is_numeric = to_categorical(labels).cat, not any(isinstance(label, str) for label in labels.unique())
    states: list[State] = [int(name) if is_numeric and name.isdigit() else name for name in levels.categories]
    if len(states) > MAX_STATES:
        raise InputError(f"'from' and 'to' have {len(states)} states; at most {MAX_STATES} are supported. Merge some.")
    origin, destination = levels.codes.to_numpy(int).reshape(2, -1)
    for index, state in enumerate(states):
        is_state_code = str(state) == "0" and CENSORED in destination  # missing values already mark the censoring
        if index not in origin and str(state).casefold() in CENSORING_LABELS and not is_state_code:
            raise InputError(
                f"Column 'to', row {y.index[(destination == index).argmax()]}: {state!r} looks like censoring. "
                "Leave 'to' missing in a censored row; if it is a state, rename it."
            )

    def compute_sort_key(index: int) -> tuple[bool, float, str]:
        """Sort absorbing states last, then by mean entry time, with 0 for the subjects who start in the state."""
        entry_times = time[destination == index]
        initial_count = max(int((origin == index).sum()) - len(entry_times), 0)
        return index not in origin, entry_times.sum() / (len(entry_times) + initial_count), str(states[index])

    order = sorted(range(len(states)), key=compute_sort_key)
    new_index = np.append(np.argsort(order), CENSORED)
    return [states[index] for index in order], new_index[origin], new_index[destination]
