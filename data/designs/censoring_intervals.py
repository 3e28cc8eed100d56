"""The validated outcome of an interval-censored cohort."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from survpfn.common.errors import InputError
from survpfn.data.outcome import Outcome, get_field_names, to_outcome_frame, validate_nonnegative_array
from survpfn.stats.concordance import compute_concordance


def is_interval_censored(y: Any) -> bool:
    return isinstance(y, Intervals) or {"lower", "upper"} <= set(get_field_names(y))


@dataclass(frozen=True)
class Intervals:
    """Each row is event-free at `entry`, and has its event in (lower, upper], or at `upper` if the bounds are equal."""

    entry: np.ndarray
    lower: np.ndarray
    upper: np.ndarray  # infinite if right-censored

    def __len__(self) -> int:
        return len(self.lower)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.entry[rows], self.lower[rows], self.upper[rows])

    @property
    def has_event(self) -> np.ndarray:
        """The mask of the rows with a finite upper bound."""
        return np.isfinite(self.upper)

    @property
    def is_exact(self) -> np.ndarray:
        """The mask of the rows whose event time is known exactly."""
        return self.lower == self.upper

    @property
    def follow_up(self) -> Outcome:
        """The right-censored outcome that ends at each row's last examination."""
        return Outcome(self.entry, np.where(self.has_event, self.upper, self.lower), self.has_event.astype(int))

    def compute_interval_concordance(self, risk: np.ndarray, bootstrap_weights: np.ndarray | None = None) -> np.ndarray:
        """Return Harrell's C of `risk` (rows,) over the pairs whose intervals determine their order.

        The result has one value per column of `bootstrap_weights` (rows, resamples), by default a column of ones.
        """
        row_count, event_rows = len(self), np.flatnonzero(self.has_event)
        # Each row is a control while it is known to be event-free. Each event adds a case, never at risk, at `upper`.
        event_free_until = np.where(self.is_exact, np.nextafter(self.lower, -np.inf), self.lower)
        source_rows, case_times = np.append(np.arange(row_count), event_rows), self.upper[event_rows]
        expanded = Outcome(
            np.append(self.entry, case_times),
            np.append(event_free_until, case_times),
            np.repeat([0, 1], [row_count, len(event_rows)]),
        )
        weights = np.ones((row_count, 1)) if bootstrap_weights is None else bootstrap_weights
        cases = np.arange(row_count, len(source_rows))
        return compute_concordance(expanded, risk[source_rows], cases, np.ones(len(source_rows)), weights[source_rows])

    @classmethod
    def parse(cls, y: Any, entry: Any = None) -> Intervals:
        """Validate the columns `lower` (missing if left-censored) and `upper` (missing or inf if right-censored)."""
        if isinstance(y, Intervals):
            return y
        y = to_outcome_frame(y)
        if unsupported := [name for name in ("sample_weight", "event") if name in y]:
            raise InputError(
                f"Interval censoring cannot be combined with sampling weights or an event column, but y has "
                f"{unsupported[0]!r}. Keep only the columns 'lower', 'upper' and optionally 'entry'."
            )
        entry = y.get("entry") if entry is None else entry
        entry = np.zeros(len(y)) if entry is None else validate_nonnegative_array(entry, "entry", len(y))
        is_left_censored, is_right_censored = (
            (y[name].isna() | y[name].isin([open_bound])).to_numpy(bool)
            for name, open_bound in (("lower", -np.inf), ("upper", np.inf))
        )
        lower = np.where(
            is_left_censored, entry, validate_nonnegative_array(y["lower"].mask(is_left_censored, 0), "lower")
        )
        upper = np.where(
            is_right_censored, np.inf, validate_nonnegative_array(y["upper"].mask(is_right_censored, 0), "upper")
        )
        for is_invalid, template in (
            (is_left_censored & is_right_censored, "both bounds are missing"),
            ((upper <= entry) & (entry > 0), "the upper bound {upper:g} is not after the entry {entry:g}"),
            (lower > upper, "the lower bound {lower:g} is above the upper bound {upper:g}"),
            (lower < entry, "the lower bound {lower:g} is before the entry {entry:g}"),
        ):
            if is_invalid.any():
                row = is_invalid.argmax()
                message = template.format(entry=entry[row], lower=lower[row], upper=upper[row])
                raise InputError(f"Row {y.index[row]}: {message}. Correct it or drop the row.")
        if is_right_censored.all():
            raise InputError("Column 'upper' has no finite value, so no event was seen. At least one is required.")
        if not (lower > entry).any():
            raise InputError(
                "Column 'lower' has no value above the entry time, so no row was ever seen without the event. "
                "At least one is required."
            )
        return cls(entry, lower, upper)
