"""The validated outcome of a cohort with recurrent events."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.designs.histories import Histories
from survpfn.data.outcome import Outcome, encode_subjects, get_outcome_metadata
from survpfn.stats.concordance import compute_concordance
from survpfn.stats.recurrent import RECURRENCE, TERMINAL

# If at least this many subjects have recurrences and all end on one, their final censored rows were probably omitted.
MIN_SUBJECTS_FOR_CENSORING_CHECK = 10


@dataclass(frozen=True)
class Recurrences:
    outcome: Outcome  # each row ends in a recurrence, a terminal event or censoring
    histories: Histories

    def __len__(self) -> int:
        return len(self.outcome)

    @property
    def terminal_outcome(self) -> Outcome:
        """One row per subject, from its entry to the end of its follow-up, with the terminal event as the event."""
        first, last = self.outcome[self.histories.first], self.outcome[self.histories.last]
        return Outcome(first.entry, last.time, (last.event == TERMINAL).astype(int))

    def compute_recurrence_concordance(
        self,
        risk: np.ndarray,
        bootstrap_weights: np.ndarray | None = None,
        start: float = 0.0,
        max_cases: int | None = None,
    ) -> np.ndarray:
        """Return the concordance of `risk` (subjects,): each recurrence after `start` against the rows then at risk.

        The result has one value per column of `bootstrap_weights` (subjects, resamples), by default a column of ones.
        `max_cases` thins the recurrences evenly to at most that many.
        """
        weights = np.ones((len(risk), 1)) if bootstrap_weights is None else bootstrap_weights
        is_included = (weights.sum(1) > 0)[self.histories.subject] & ((self.outcome.time > start) | (start == 0))
        outcome, subject = self.outcome.select_cause(RECURRENCE)[is_included], self.histories.subject[is_included]
        cases = np.flatnonzero(outcome.event)
        cases = cases[:: -(-len(cases) // max_cases) or 1] if max_cases else cases
        return compute_concordance(outcome, risk[subject], cases, np.ones(len(outcome)), weights[subject])

    @classmethod
    def parse(cls, y: Any, entry: Any, subject: Any) -> Self:
        """Validate (event, time) rows. Without entry times, each row starts where its subject's previous row ends."""
        if (subject := get_outcome_metadata(y, "subject", subject)) is None:
            raise InputError(
                "`subject` is required for recurrent events, got None. Pass subject= with one identifier per row, or "
                "add a 'subject' column to y."
            )
        outcome = Outcome.parse(y, entry)
        if outcome.weight is not None:
            raise InputError(
                "Recurrent events cannot be combined with sampling weights. Remove 'sample_weight' from y."
            )
        row_labels = y.index if isinstance(y, pd.DataFrame) else pd.RangeIndex(len(outcome))
        subject_codes = encode_subjects(subject, len(outcome))
        event, time = np.minimum(outcome.event, TERMINAL), outcome.time
        if RECURRENCE not in event:
            raise InputError("No row has the event 1. In y, code the recurrent event as 1 and a terminal event as 2.")
        if entry is None and not outcome.is_left_truncated:
            histories = Histories.from_sort_keys(subject_codes, row_labels)
            histories.raise_if_inconsistent(
                time < time[histories.previous],
                "but the second ends before the first. 'time' is measured from the start of follow-up, not from the "
                "last event: pass cumulative times, or sort the rows.",
            )
            outcome = replace(outcome, entry=np.where(histories.previous < 0, 0, time[histories.previous]))
        histories = Histories.from_sort_keys(subject_codes, row_labels, outcome.entry, time)
        previous = histories.previous
        histories.raise_if_inconsistent(
            outcome.entry < time[previous], "but the second starts before the first ended. Correct 'entry' or 'time'."
        )
        histories.raise_if_inconsistent(
            event[previous] == TERMINAL, "but the second comes after a terminal event. Correct or drop it."
        )
        histories.raise_if_inconsistent(
            (outcome.entry == time) & (event > 0),
            "and end at the same time. Keep one event per time, or slightly increase the second 'time'.",
        )
        recurrent_subjects = np.unique(subject_codes[event == RECURRENCE])
        ends_on_recurrence = event[histories.last[recurrent_subjects]] == RECURRENCE
        if len(recurrent_subjects) >= MIN_SUBJECTS_FOR_CENSORING_CHECK and ends_on_recurrence.all():
            raise InputError(
                f"Each of the {len(recurrent_subjects)} subjects with an event has no row after its last one, which "
                "would overstate the event rate. Add a censored row from that event to the end of follow-up."
            )
        return cls(replace(outcome, event=event), histories)
