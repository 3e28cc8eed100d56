"""The stacked landmark data set: the covariates at each landmark, and the outcome after it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from survpfn.common.errors import InputError
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.model.additive_cox.time_transform import NelsonAalenTransform
from survpfn.model.designs.interval.fit import GOLDEN_RATIO
from survpfn.model.support import TimeSupport
from survpfn.stats.concordance import compute_harrell_concordance

LANDMARKS_PER_SUBJECT = 8  # on average; more add no information
MIN_LANDMARKS_PER_SUBJECT = 2
MAX_STACKED_ROWS, MAX_STACKED_CELLS = 400_000, 10_000_000  # a large cohort gets fewer landmarks
MAX_LANDMARKS = 60


def to_start_stop_rows(outcome: Outcome, subject: np.ndarray) -> Outcome:
    """Return start-stop rows. A visit that repeats its subject's outcome is censored at the next visit."""
    order = np.lexsort((outcome.entry, subject))
    order = order[outcome.ever_at_risk[order]]
    same_subject = subject[order[1:]] == subject[order[:-1]]
    row, next_row = order[:-1][same_subject], order[1:][same_subject]
    entry, time, event = outcome.entry, outcome.time.copy(), outcome.event.copy()
    overlaps = time[row] > entry[next_row]
    repeats_outcome = (time[row] == time[next_row]) & (event[row] == event[next_row])
    for invalid, message in [
        (entry[row] == entry[next_row], "start at the same time. Pass each visit's time as entry, once per visit."),
        (
            overlaps & ~repeats_outcome,
            "overlap, with different outcomes. Repeat one outcome, or end each row at the next visit.",
        ),
        (~overlaps & (event[row] > 0), "go on after an event. Drop the later row, or use RecurrentSurvPFN."),
    ]:
        if invalid.any():
            raise InputError(f"Rows {row[invalid][0]} and {next_row[invalid][0]} are of one subject and {message}")
    time[row[overlaps]], event[row[overlaps]] = entry[next_row[overlaps]], 0
    return replace(outcome, time=time, event=event)


@dataclass(frozen=True)
class LandmarkStack:
    """One row for each subject at risk at each landmark."""

    rows: np.ndarray  # index of the cohort row whose interval contains the landmark
    landmark: np.ndarray
    end: np.ndarray  # of follow-up, on the cohort's scale
    outcome: Outcome  # with times counted from the landmark

    @classmethod
    def from_cohort(cls, cohort: Cohort, per_subject: int = LANDMARKS_PER_SUBJECT) -> Self:
        """`cohort` has start-stop rows. `per_subject` is the maximum mean number of landmarks per subject."""
        landmarks = _choose_landmarks(cohort, per_subject)
        parts = [cohort.select_at_landmark(landmark) for landmark in landmarks]
        if len(
            zero_time_rows := np.flatnonzero(cohort.outcome.time == 0)
        ):  # an event at time 0 counts as just after it
            landmarks, parts = np.append(landmarks, 0), [*parts, (zero_time_rows, cohort.outcome[zero_time_rows])]
        rows = np.concatenate([rows for rows, _ in parts])
        landmark = landmarks.repeat([len(rows) for rows, _ in parts])
        time, event = (
            np.concatenate([getattr(landmark_outcome, name) for _, landmark_outcome in parts])
            for name in ("time", "event")
        )
        weight = cohort.outcome[rows].weight
        return cls(rows, landmark, time, Outcome(np.zeros(len(rows)), time - landmark, event, weight))

    def transform_outcome(self, time_transform: NelsonAalenTransform, tie_positions: np.ndarray) -> Outcome:
        """Return the outcome on the scale A(t) - A(landmark), where A is `time_transform`.

        `tie_positions` (cohort rows,) is the fraction of A's jump at a tied time that precedes each row's event.
        """
        before, after = (time_transform(np.nextafter(self.end, direction)) for direction in (-np.inf, np.inf))
        fraction = np.where(self.outcome.event > 0, tie_positions[self.rows], 1)
        return replace(
            self.outcome, time=np.maximum(before + fraction * (after - before) - time_transform(self.landmark), 0)
        )


def assign_tie_positions(cohort: Cohort, schema: Schema) -> np.ndarray:
    """Return each row's subject's tie-breaking position in [0, 1): evenly spread, and invariant to row order."""
    outcome, subject = cohort.outcome, cohort.subject
    keys = (np.nansum(np.abs(schema.encode(cohort.x)), 0, float), outcome.event, outcome.time - outcome.entry)
    rank = np.argsort(np.lexsort([np.bincount(subject, key) for key in keys]))
    return (rank[subject] * GOLDEN_RATIO + 0.5) % 1


def _choose_landmarks(cohort: Cohort, max_per_subject: int) -> np.ndarray:
    """Return evenly spaced landmark times. Unlike visit times, they are independent of a patient's condition."""
    outcome, subject_count = cohort.outcome, len(np.unique(cohort.subject))
    max_rows = min(MAX_STACKED_ROWS, MAX_STACKED_CELLS / max(cohort.x.shape[1], 1))
    per_subject = np.clip(max_rows / subject_count, MIN_LANDMARKS_PER_SUBJECT, max_per_subject)
    step = (outcome.time - outcome.entry).sum() / subject_count / per_subject
    first, last = outcome.entry.min(), outcome.time.max()
    return np.linspace(first, last, min(round((last - first) / step), MAX_LANDMARKS), endpoint=False)


def compute_landmark_concordance(
    stack: LandmarkStack, support: TimeSupport, risk: Callable[[np.ndarray, float], np.ndarray]
) -> float:
    """Return the event-weighted mean of Harrell's C over supported landmarks. `risk` takes row indices and a time."""
    scores, events = [], []
    for landmark in np.unique(stack.landmark[~np.isnan(support.get_follow_up_ends(stack.landmark))]):
        outcome = stack.outcome[rows := stack.landmark == landmark]
        scores.append(compute_harrell_concordance(outcome, risk(stack.rows[rows], landmark)))
        events.append(np.count_nonzero(outcome.event))
    return float(np.ma.filled(np.ma.average(np.ma.masked_invalid(scores), weights=events), np.nan))
