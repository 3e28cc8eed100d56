"""Inverse probability of censoring weights (IPCW), optionally within strata of the censoring hazard."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from survpfn.stats.follow_up import OutcomeArrays, get_case_weights, get_min_risk_set_size
from survpfn.stats.kaplan_meier import StepFunction, count_at_risk, estimate_censoring_curve, estimate_kaplan_meier

MAX_STRATA = 20  # five strata remove about 90% of a confounder's bias (Cochran 1968), and twenty nearly all of it
MIN_AT_RISK_PER_STRATUM = 10  # on average, at the horizon; with fewer, risk sets would empty by sampling error
# Of remaining uncensored, relative to the full cohort's probability. Below it, a few rows would get extreme weights.
MIN_RELATIVE_PROBABILITY = 0.2
MIN_BOUNDARY_PROBABILITY_RATIO = 0.5  # of the last stratum with a positive probability, to its neighbour


def divide_or_default(numerator: np.ndarray | float, denominator: np.ndarray, default: float = np.nan) -> np.ndarray:
    """Return `numerator / denominator` where `denominator` is positive, and `default` elsewhere."""
    return np.where(denominator > 0, numerator / np.where(denominator > 0, denominator, 1), default)


@dataclass(frozen=True)
class CensoringWeights:
    """The inverse probabilities of being under observation. A probability of 0 gives a weight of 0."""

    observation_curves: Sequence[StepFunction]  # for each stratum, the probability of being under observation
    stratum: np.ndarray  # of each row
    exit_weights: np.ndarray  # the weight of each row at its exit time

    @classmethod
    def estimate(cls, outcome: OutcomeArrays, stratum: np.ndarray | None = None) -> Self:
        """Return weights under which each stratum's events sum to its Kaplan-Meier estimate.

        This also holds with ties and left truncation.
        """
        stratum = np.zeros(len(outcome.time), int) if stratum is None else stratum
        curves, event_weights = [], np.zeros(len(stratum))
        for rows in group_rows_by_stratum(stratum):
            entry, time, event, weight = _select_rows(outcome, rows)
            times = np.unique(np.concatenate([[0], entry, time]))
            risk_set_size = count_at_risk(entry, time, np.append([0], np.nextafter(times, np.inf)), weight)
            survival = np.append([1], estimate_kaplan_meier(time, event, entry, weight)(times))
            curves.append(StepFunction(times, divide_or_default(risk_set_size / weight.sum(), survival, 0)))
            event_weights[rows] = divide_or_default(1, curves[-1].evaluate_left_limit(time), 0)
        return cls(curves, stratum, event_weights)

    @classmethod
    def from_training_set(cls, train: OutcomeArrays, test: OutcomeArrays) -> Self:
        """Return weights for `test` from the censoring curve of `train`, at each exit time and not just before."""
        curve = estimate_censoring_curve(train.time, train.event, weight=train.weight)
        return cls([curve], np.zeros(len(test.time), int), divide_or_default(1, curve(test.time), 0))

    @classmethod
    def create_uniform(cls, row_count: int) -> Self:
        """Return weights of 1 at all times."""
        return cls([StepFunction(np.empty(0), np.ones(1))], np.zeros(row_count, int), np.ones(row_count))

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.observation_curves, self.stratum[rows], self.exit_weights[rows])

    @property
    def is_stratified(self) -> bool:
        return len(self.observation_curves) > 1

    def compute_weights_after(self, time: float) -> np.ndarray:
        """Return each row's weight if it is still under observation just after `time`: (rows,)."""
        return divide_or_default(1, np.array([curve(time) for curve in self.observation_curves]), 0)[self.stratum]

    def compute_weights_before(self, times: np.ndarray) -> np.ndarray:
        """Return each row's weight if it is at risk at each of `times`: (times, rows)."""
        return self.compute_stratum_weights(times).T[:, self.stratum]

    def compute_stratum_weights(self, times: np.ndarray) -> np.ndarray:
        """Return the weight of a row that is at risk at each of `times`: (strata, times)."""
        return divide_or_default(
            1, np.array([curve.evaluate_left_limit(times) for curve in self.observation_curves]), 0
        )

    def estimate_incidence(self, outcome: OutcomeArrays, cause: int) -> StepFunction:
        """Return the weighted Aalen-Johansen incidence of `cause`, which allows censoring to differ between strata."""
        event_mask = outcome.event > 0
        times, time_index = np.unique(outcome.time[event_mask], return_inverse=True)
        risk_set_size = np.zeros(len(times))
        strata = zip(group_rows_by_stratum(self.stratum), self.compute_stratum_weights(times), strict=False)
        for rows, stratum_weights in strata:
            entry, time, _, weight = _select_rows(outcome, rows)
            risk_set_size += stratum_weights * count_at_risk(entry, time, times, weight)
        event_weights = (get_case_weights(outcome) * self.exit_weights)[event_mask]
        total_hazard, cause_hazard = (
            divide_or_default(np.bincount(time_index, event_weights * is_counted), risk_set_size, 0)
            for is_counted in (1, outcome.event[event_mask] == cause)
        )
        survival = np.append([1], np.cumprod(np.maximum(1 - total_hazard, 0)))[:-1]
        return StepFunction(times, np.append([0], np.cumsum(survival * cause_hazard)))


def assign_censoring_strata(
    outcome: OutcomeArrays, score: np.ndarray, start: float, horizon: float, max_count: int = MAX_STRATA
) -> np.ndarray:
    """Return each row's quantile group of the censoring-hazard `score`, with up to `max_count` groups.

    Under left truncation, every stratum needs a stable risk set at `start`; otherwise its curve is not identified.
    """
    at_risk_count = int(count_at_risk(outcome.entry, outcome.time, np.array([horizon]))[0])
    entered_by_start = outcome.entry <= start
    for stratum_count in range(min(max(at_risk_count // MIN_AT_RISK_PER_STRATUM, 2), max_count, MAX_STRATA), 1, -1):
        cut_points = np.quantile(score, np.arange(1, stratum_count) / stratum_count)
        stratum = np.unique(np.searchsorted(cut_points, score), return_inverse=True)[1]
        if (np.bincount(stratum, entered_by_start) >= get_min_risk_set_size(np.bincount(stratum))).all():
            return stratum
    return np.zeros(len(score), int)


def compute_positivity_mask(outcome: OutcomeArrays, stratum: np.ndarray, time: float) -> np.ndarray:
    """Return whether each row's stratum has a sufficient probability of being uncensored at `time`: (rows,).

    This is the positivity condition of IPCW: without it, no weights can represent the stratum.
    """

    def estimate_uncensored_probability(rows: np.ndarray) -> float:
        entry, exit_time, event, weight = _select_rows(outcome, rows)
        return float(estimate_censoring_curve(exit_time, event, entry, weight)(time))

    probabilities = np.array([estimate_uncensored_probability(rows) for rows in group_rows_by_stratum(stratum)])
    reference = min(estimate_uncensored_probability(np.arange(len(stratum))), probabilities.max())
    # Administrative censoring splits one stratum, whose uncensored rows then do not represent its others.
    is_split = np.append(probabilities[1:] == 0, [False])
    is_split &= probabilities < MIN_BOUNDARY_PROBABILITY_RATIO * np.append([0], probabilities[:-1])
    return ((probabilities >= MIN_RELATIVE_PROBABILITY * reference) & (probabilities > 0) & ~is_split)[stratum]


def group_rows_by_stratum(stratum: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each stratum, for `stratum` codes that start at 0."""
    return np.split(np.argsort(stratum, kind="stable"), np.cumsum(np.bincount(stratum))[:-1])


def _select_rows(outcome: OutcomeArrays, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    return outcome.entry[rows], outcome.time[rows], outcome.event[rows], get_case_weights(outcome)[rows]
