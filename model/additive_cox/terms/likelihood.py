"""The likelihood at the cohort's exact event times, with the baseline hazard profiled out.

An untied event adds Cox's term, log(mu) - mu. A tied one adds log(1 - exp(-mu)), the log probability of an event in
that step, which is exact for any number of ties. Here mu is the row's hazard ratio times the baseline's increment.
Time is indexed by the distinct event times: a row is at risk at the indices in [entry_index, exit_index).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from survpfn.data.outcome import Outcome
from survpfn.model.additive_cox.terms.derivatives import RowDerivatives
from survpfn.model.threads import map_in_parallel, run_in_parallel
from survpfn.stats.follow_up import get_case_weights

MAX_LOG_RATIO = 60  # keeps hazard ratios and baselines within float32
UNIFORM_BLOCKS, MIN_BLOCK_EVENTS = 24, 8
# Memory grows with rows times blocks. With this many events a coarse grid detects a window, whose edges are then moved.
LARGE_EVENT_COUNT, COARSE_UNIFORM_BLOCKS = 100_000, 8
FIRST_BLOCK_BISECTIONS = 8  # an early effect can be very brief
HEAVY_TIE_FRACTION = 1 / 200  # a time with this fraction of the events gets a separate block
MAX_HEAVY_TIES = 48
MAX_TIE_ITERATIONS = 5


@dataclass(frozen=True)
class BaselineProfile:
    """The maximum-likelihood baseline hazard for given log hazard ratios."""

    edges: np.ndarray  # (segments + 1,), as time indices
    segment_ratios: list[np.ndarray]  # per segment, the weighted hazard ratios of the rows that have not yet exited
    increments: np.ndarray  # (event times,), of the cumulative baseline hazard
    event_mu: np.ndarray  # (events,)
    log_likelihoods: np.ndarray  # (event times,)


class ProfileLikelihood:
    """The likelihood of one cohort. Row indices refer to `outcome[order]`, which is sorted by exit time."""

    def __init__(self, outcome: Outcome) -> None:
        self.order = np.argsort(outcome.time)
        outcome = outcome[self.order]
        self.time_range = float(outcome.entry.min()), float(outcome.time[-1])
        self.weight, self.is_weighted = get_case_weights(outcome), outcome.weight is not None
        self.event_rows = np.flatnonzero((outcome.event > 0) & (self.weight > 0))
        self.event_times, self.tie_counts = np.unique(outcome.time[self.event_rows], return_counts=True)
        self.exit_index = np.searchsorted(self.event_times, outcome.time, "right")
        self.entry_index = np.searchsorted(self.event_times, outcome.entry, "right") * (outcome.entry > 0)
        self.is_left_truncated = bool(self.entry_index.any())
        # A row that is at risk at no event time never enters.
        self.effective_entry = np.where(self.entry_index < self.exit_index, self.entry_index, len(self.event_times))
        self.event_time_index, self.event_weight = self.exit_index[self.event_rows] - 1, self.weight[self.event_rows]
        self.event_counts = self._sum_by_time(self.event_weight)  # weighted, unlike `tie_counts`
        self.is_tied_event = self.tie_counts[self.event_time_index] > 1
        self.full_exposure_stop = self.exit_index.copy()  # a tied event is only partly exposed at its event time
        self.full_exposure_stop[self.event_rows] -= self.is_tied_event
        self.full_window = np.array([0, len(self.event_times)])

    def compute_null_weights(self) -> np.ndarray:
        """Return each row's mean of observed and null-expected events, which is additive under splitting: (rows,)."""
        cumulative = np.concatenate([[0], np.cumsum(self.event_counts / self.compute_risk_set_sizes())])
        weights = self.weight * (cumulative[self.exit_index] - cumulative[self.entry_index])
        weights[self.event_rows] += self.event_weight
        return weights / 2

    def compute_risk_set_sizes(self) -> np.ndarray:
        """Return the total weight at risk: (event times,)."""
        return self._sum_over_risk_sets(self.weight, *self.full_window)

    @cached_property
    def block_edges(self) -> np.ndarray:
        """The search grid, as time indices: event quantiles, refined towards both ends and around heavy ties."""
        counts = self.event_counts
        cumulative = np.cumsum(counts)
        total = cumulative[-1]
        min_fraction = MIN_BLOCK_EVENTS / total
        max_blocks = UNIFORM_BLOCKS if total < LARGE_EVENT_COUNT else COARSE_UNIFORM_BLOCKS
        uniform_count = int(np.clip(1 / min_fraction, 1, max_blocks))
        tails = 0.5 ** np.arange(1, FIRST_BLOCK_BISECTIONS + 1) / uniform_count
        tails = tails[tails >= min_fraction]
        fractions = np.concatenate([np.arange(1, uniform_count) / uniform_count, tails, 1 - tails[:1]])
        heavy = np.argsort(-counts, kind="stable")[:MAX_HEAVY_TIES]
        heavy = heavy[
            (counts[heavy] >= max(HEAVY_TIE_FRACTION * total, MIN_BLOCK_EVENTS)) & (self.tie_counts[heavy] > 1)
        ]
        quantile_edges = np.searchsorted(cumulative - counts / 2, fractions * total * (1 - 1e-9))
        return np.unique(np.concatenate([self.full_window, quantile_edges, heavy, heavy + 1]))

    def profile_baseline(
        self, get_log_ratios: Callable[[int, slice], np.ndarray], edges: np.ndarray
    ) -> BaselineProfile:
        """Maximise the likelihood over the baseline hazard.

        Parameters
        ----------
        get_log_ratios : callable
            Maps a segment index and a slice of rows to their log hazard ratios (rows,).
        edges : ndarray of shape (segments + 1,)
            Time indices. Event times outside them get an increment and a log likelihood of 0.
        """
        risk_sums, event_ratios = np.full(len(self.event_times), np.inf), np.ones(len(self.event_rows))
        first_rows = self.find_first_at_risk_index(edges).tolist()
        first_events = np.searchsorted(self.event_time_index, edges).tolist()

        def evaluate_segment(segment: int) -> np.ndarray:
            first_row, (start, stop) = first_rows[segment], edges[segment : segment + 2].tolist()
            ratios = np.exp(get_log_ratios(segment, slice(first_row, None)).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO))
            events = slice(first_events[segment], first_events[segment + 1])
            event_ratios[events] = ratios[self.event_rows[events] - first_row]
            if self.is_weighted:
                ratios *= self.weight[first_row:]
            risk_sums[start:stop] = self._sum_over_risk_sets(ratios, start, stop)
            return ratios

        segment_ratios = list(map_in_parallel(evaluate_segment, range(len(edges) - 1)))
        in_range = np.isfinite(risk_sums)
        event_sums = self._sum_by_time(event_ratios * self.event_weight)
        risk_sums = np.maximum(np.where(in_range, risk_sums, 2 * event_sums), event_sums)
        increments, exposed_sums = self.event_counts / risk_sums, risk_sums
        if self.is_tied_event.any():
            # A floor of half a survivor keeps the increment finite where the entire risk set has the event.
            survivor_sums = np.maximum(risk_sums - event_sums, event_sums / self.tie_counts / 2)
            exposed_sums = np.where(self.tie_counts > 1, survivor_sums, risk_sums)
            increments[self.tie_counts > 1] = self._solve_tied_increments(event_ratios, survivor_sums, event_sums)
        mu = event_ratios * increments[self.event_time_index]
        probability = mu.copy()
        probability[self.is_tied_event] = -np.expm1(-mu[self.is_tied_event])
        log_likelihoods = self._sum_by_time(self.event_weight * np.log(probability)) - increments * exposed_sums
        return BaselineProfile(edges, segment_ratios, increments * in_range, mu, log_likelihoods * in_range)

    def compute_row_derivatives(self, profile: BaselineProfile, block_edges: np.ndarray) -> RowDerivatives:
        """Return the derivatives at `profile`. `block_edges` must include `profile.edges`."""
        row_count, block_count = len(self.exit_index), len(block_edges) - 1
        cumulative = np.concatenate([[0], np.cumsum(profile.increments)])
        first_rows = self.find_first_at_risk_index(block_edges)
        edge_hazard = cumulative[block_edges]
        entry_hazard = cumulative[self.entry_index if self.is_left_truncated else [0]]
        exit_block = np.repeat(np.arange(block_count, dtype=np.int16), np.diff(first_rows[1:], prepend=0))
        exit_exposure = (cumulative[self.full_exposure_stop] - np.maximum(edge_hazard[exit_block], entry_hazard)).clip(
            0
        )

        observed, tie_information = np.zeros((2, row_count), np.float32)
        observed[self.event_rows] = self.event_weight
        tied_rows, mu = self.event_rows[self.is_tied_event], profile.event_mu[self.is_tied_event]
        tie_score = _compute_tie_score(mu)
        tie_information[tied_rows] = self.weight[tied_rows] * tie_score * (tie_score + mu - 1)
        observed[tied_rows] = self.weight[tied_rows] * tie_score + tie_information[tied_rows]

        # Entries after a row's exit are never written, so their pages take no memory.
        information = np.zeros((block_count, row_count), np.float32)
        block_segment = np.searchsorted(profile.edges, block_edges[:-1], "right") - 1

        def fill_block(block: int) -> None:
            first_row, first_survivor = first_rows[block : block + 2]
            start_hazard, stop_hazard = edge_hazard[block : block + 2].tolist()
            ratios = profile.segment_ratios[block_segment[block]][first_row - row_count :]
            exiting, exit_count = slice(first_row, first_survivor), first_survivor - first_row
            exposure = stop_hazard - start_hazard
            if self.is_left_truncated:
                exposure = (stop_hazard - entry_hazard[first_survivor:]).astype(np.float32).clip(0, exposure)
            np.multiply(ratios[exit_count:], exposure, out=information[block, first_survivor:])
            information[block, exiting] = ratios[:exit_count] * exit_exposure[exiting] + tie_information[exiting]

        run_in_parallel(fill_block, range(block_count))
        return RowDerivatives(information, observed, exit_block)

    def find_first_at_risk_index(self, time_index: np.ndarray | int) -> np.ndarray:
        """Return the index of the first row that has not exited before `time_index`."""
        return np.searchsorted(self.exit_index, time_index, "right")

    def _solve_tied_increments(
        self, event_ratios: np.ndarray, survivor_sums: np.ndarray, event_sums: np.ndarray
    ) -> np.ndarray:
        """Return the baseline increments at the tied event times.

        Newton's method starts below the root of a convex score, so it cannot overshoot.
        """
        is_tied_time = self.tie_counts > 1
        survivor_sums = survivor_sums[is_tied_time]
        ratios, weight = event_ratios[self.is_tied_event], self.event_weight[self.is_tied_event]
        increments = self.event_counts[is_tied_time] / (survivor_sums + event_sums[is_tied_time] / 2)
        tie_index = np.repeat(np.arange(len(increments)), self.tie_counts[is_tied_time])
        for _ in range(MAX_TIE_ITERATIONS):
            mu = ratios * increments[tie_index]
            tie_score = _compute_tie_score(mu)
            score = np.bincount(tie_index, weight * tie_score) - increments * survivor_sums
            information = np.bincount(tie_index, weight * tie_score * (tie_score + mu - 1)) + increments * survivor_sums
            step = score / information
            increments = increments * (1 + step)
            if step.max() < 1e-3:
                break
        return increments

    def _sum_over_risk_sets(self, values: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Sum `values`, which belong to the last rows, over the risk set at each time index in [start, stop)."""
        first_row = len(self.exit_index) - len(values)
        exit_count = max(self.find_first_at_risk_index(stop - 1) - first_row, 0)
        entry = self.effective_entry[first_row:]
        if self.is_left_truncated:
            values = values * (entry < stop)
        exit_offsets = (self.exit_index[first_row : first_row + exit_count] - start).clip(0)
        changes = np.bincount(exit_offsets, values[:exit_count], stop - start + 1)
        changes = changes.astype(float, copy=False)  # bincount returns integers if no row exits
        changes[-1] += values[exit_count:].sum(dtype=float)
        if self.is_left_truncated:
            entering = np.flatnonzero((entry > start) & (entry < stop))
            changes -= np.bincount(entry[entering] - start, values[entering], stop - start + 1)
        return np.cumsum(changes[:0:-1])[::-1]  # summing backwards keeps the small late risk sets accurate

    def _sum_by_time(self, event_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.event_time_index, event_values, len(self.event_times))


def _compute_tie_score(mu: np.ndarray) -> np.ndarray:
    """Return the derivative of log(1 - exp(-mu)) with respect to log(mu)."""
    mu = mu.clip(1e-12, 500)
    return mu / np.expm1(mu)
