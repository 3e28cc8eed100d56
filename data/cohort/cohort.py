"""A cohort in memory: covariates, outcomes and subjects."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from survpfn.data.outcome import Outcome


@dataclass(frozen=True)
class Cohort:
    x: pd.DataFrame
    outcome: Outcome
    subject: np.ndarray  # an integer code per row; a subject's rows stay together in folds and resamples

    @classmethod
    def from_data(cls, x: pd.DataFrame, outcome: Outcome, subject: np.ndarray | pd.Series | None = None) -> Self:
        """Encode the `subject` labels as integers from 0. Without labels, each row is a separate subject."""
        return cls(x, outcome, np.arange(len(x)) if subject is None else pd.factorize(subject)[0])

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.x.iloc[rows], self.outcome[rows], self.subject[rows])

    @property
    def y(self) -> np.ndarray:
        return self.outcome.to_records()

    @property
    def entry(self) -> np.ndarray:
        return self.outcome.entry

    @property
    def has_visits(self) -> bool:
        """Whether these are start-stop rows: consecutive intervals of the same subjects."""
        return self.outcome.is_left_truncated and len(np.unique(self.subject)) < len(self)

    def select_at_landmark(self, landmark: float) -> tuple[np.ndarray, Outcome]:
        """Return the indices of the rows at risk just after `landmark`, and the outcome for each of them.

        The outcome is that at the end of the subject's contiguous follow-up, with an entry time of 0.
        """
        rows = np.flatnonzero((self.entry <= landmark) & (self.outcome.time > landmark))
        return rows, replace(self.outcome[self._last_contiguous_rows[rows]], entry=np.zeros(len(rows)))

    @cached_property
    def _last_contiguous_rows(self) -> np.ndarray:
        """For each row, the index of its subject's last row that follows it without a gap or an event in between."""
        outcome = self.outcome
        order = np.lexsort((outcome.entry, self.subject))
        subject, entry, time = self.subject[order], outcome.entry[order], outcome.time[order]
        is_continued = (subject[1:] == subject[:-1]) & (entry[1:] == time[:-1]) & (outcome.event[order][:-1] == 0)
        run_ends = np.flatnonzero(np.append(~is_continued, True))
        last_rows = np.empty(len(self), int)
        last_rows[order] = order[run_ends[np.searchsorted(run_ends, np.arange(len(self)))]]
        return last_rows
