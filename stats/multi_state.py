"""State occupation probabilities from transition hazards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from survpfn.stats.curves import TINY, adjust_tied_jumps
from survpfn.stats.time_grid import RELATIVE_TIME_TOLERANCE, build_time_grid, compute_mean_survival, is_instantaneous

QUANTILE_CELL_COUNT, UNIFORM_CELL_COUNT = 32, 24
MIN_TIE_FRACTION, MIN_TIE_COUNT = 0.01, 3  # a time with this many of the transitions gets a separate cell
INITIAL_STEP_FRACTIONS = 2.0 ** -np.arange(5, 12)  # of the remaining follow-up; they resolve short-term forecasts

type StayAndExit = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class OutgoingHazards:
    """The hazards of the transitions out of one state, for a batch of rows."""

    origin: int
    destinations: list[int]
    # (state entry time (rows, 1), times (rows, times)) -> cumulative hazards (destinations, rows, times)
    hazards: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def accumulate_hazards(self, state_entry_time: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the cumulative hazards from `times[:, 0]`, adjusted for ties: (destinations, rows, times)."""
        increments = np.maximum(np.diff(self.hazards(state_entry_time, times)), 0)
        if len(increments) > 1:
            is_tie = is_instantaneous(times[:, :-1], times[:, 1:])
            increments[:, is_tie] = adjust_tied_jumps(increments[:, is_tie])
        return np.pad(increments.cumsum(-1), ((0, 0), (0, 0), (1, 0)))


def compute_state_probabilities(
    outgoing_hazards: Sequence[OutgoingHazards],
    initial_state: np.ndarray,
    state_entry_time: np.ndarray,
    grid: np.ndarray,
    hazard_multipliers: np.ndarray,
) -> np.ndarray:
    """Compute the probability of occupying each state at each time of `grid`.

    Hazards may depend on the state entry time, so the probability mass that enters a state in each cell is
    propagated separately. It enters uniformly over the cell, and may make further transitions within it.

    Parameters
    ----------
    outgoing_hazards : sequence of OutgoingHazards
        One for each transient state.
    initial_state : ndarray of shape (states, rows)
        The one-hot state at `grid[:, 0]`.
    state_entry_time : ndarray of shape (rows, 1)
        When the initial state was entered.
    grid : ndarray of shape (rows, times)
    hazard_multipliers : ndarray of shape (variants, origins, destinations)

    Returns
    -------
    ndarray of shape (variants, states, rows, times)
    """
    variant_count, state_count = len(hazard_multipliers), len(initial_state)
    occupancy = np.zeros((variant_count, *initial_state.shape, grid.shape[1]))
    inflow = np.zeros_like(occupancy)  # during the cell that ends at each time

    def propagate_mass(
        outgoing: OutgoingHazards, mass: np.ndarray, probabilities: StayAndExit, cell: int, skip: int
    ) -> None:
        """Add `mass` to the origin from `cell` on, and its exits to the destinations from `cell + skip` on."""
        stay_probability, exit_probabilities = probabilities
        occupancy[:, outgoing.origin, :, cell:] += mass[..., None] * stay_probability
        inflow[:, outgoing.destinations, :, cell + skip :] += mass[:, None, :, None] * exit_probabilities[..., skip:]

    def compute_stay_and_exit(
        outgoing: OutgoingHazards, early_hazards: np.ndarray, late_hazards: np.ndarray
    ) -> StayAndExit:
        """Return the probabilities of staying and of each exit, from the hazards of the earliest and latest entry."""
        multipliers = hazard_multipliers[:, outgoing.origin, outgoing.destinations, None, None]
        early_hazards, late_hazards = multipliers * early_hazards, multipliers * late_hazards
        stay_probability = compute_mean_survival(early_hazards.sum(1), late_hazards.sum(1))
        increments = np.maximum(np.diff(early_hazards + late_hazards, prepend=0), 0)
        exit_probability = np.maximum(-np.diff(stay_probability, prepend=1), 0)
        return stay_probability, increments * (exit_probability / np.maximum(increments.sum(1), TINY))[:, None]

    for outgoing in outgoing_hazards:
        if initial_state[outgoing.origin].any():
            hazards = outgoing.accumulate_hazards(state_entry_time, grid)
            probabilities = compute_stay_and_exit(outgoing, hazards, hazards)
            propagate_mass(outgoing, initial_state[None, outgoing.origin], probabilities, 0, 0)

    destinations = {destination for outgoing in outgoing_hazards for destination in outgoing.destinations}
    reachable = [outgoing for outgoing in outgoing_hazards if outgoing.origin in destinations]
    end_hazards = [outgoing.accumulate_hazards(grid[:, :1], grid) for outgoing in reachable]
    for cell in range(1, grid.shape[1] if reachable else 0):
        start_hazards = end_hazards
        end_hazards = [outgoing.accumulate_hazards(grid[:, cell, None], grid[:, cell:]) for outgoing in reachable]
        is_tie = is_instantaneous(grid[:, cell - 1, None], grid[:, cell, None])  # allows at most one transition
        cell_probabilities = [
            compute_stay_and_exit(outgoing, np.where(is_tie, late, early[..., 1:]), late)
            for outgoing, early, late in zip(reachable, start_hazards, end_hazards, strict=True)
        ]
        within_cell = np.zeros((variant_count, len(grid), state_count, state_count))  # transition probabilities
        for outgoing, (_, exit_probabilities) in zip(reachable, cell_probabilities, strict=True):
            within_cell[..., outgoing.destinations, outgoing.origin] = exit_probabilities[..., 0].swapaxes(1, 2)
        direct_inflow = inflow[..., cell].swapaxes(1, 2)[..., None]
        inflow[..., cell] = np.linalg.solve(np.eye(state_count) - within_cell, direct_inflow)[..., 0].swapaxes(1, 2)
        for outgoing, probabilities in zip(reachable, cell_probabilities, strict=True):
            propagate_mass(outgoing, inflow[:, outgoing.origin, :, cell], probabilities, cell, 1)

    absorbing = np.setdiff1d(np.arange(state_count), [outgoing.origin for outgoing in outgoing_hazards])
    occupancy[:, absorbing] = initial_state[absorbing, :, None] + inflow[:, absorbing].cumsum(-1)
    return occupancy / occupancy.sum(1, keepdims=True)


def build_transition_grid(transition_times: np.ndarray, start: float, end: float) -> np.ndarray:
    """Return cell edges from `start` to `end` that are finest where `transition_times` are densest."""
    unique_times, counts = np.unique(transition_times, return_counts=True)
    tie_times = unique_times[counts >= max(MIN_TIE_COUNT, MIN_TIE_FRACTION * len(transition_times))]
    edges = build_time_grid(transition_times, start, end, QUANTILE_CELL_COUNT, UNIFORM_CELL_COUNT)
    return np.unique(np.concatenate([edges, tie_times, tie_times * (1 - RELATIVE_TIME_TOLERANCE)]))


def build_row_grids(start: np.ndarray, end: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return `grid` clipped to each row's `start` and `end` (rows, 1): (rows, points). Cells may have zero width."""
    later_points = grid[(grid > start.min()) | (grid == grid[-1])]
    return np.sort(np.hstack([start, start + (end - start) * INITIAL_STEP_FRACTIONS, later_points.clip(start, end)]))


def interpolate_rows(values: np.ndarray, grid: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Interpolate `values` (..., rows, points) on `grid` (rows, points) linearly at `times` (rows, times)."""
    upper_index = (grid[:, None, 1:-1] <= times[..., None]).sum(2) + 1
    rows = np.arange(len(grid))[:, None]
    low, high = grid[rows, upper_index - 1], grid[rows, upper_index]
    fraction = np.clip(times - low, 0, high - low) / np.maximum(high - low, TINY)
    return values[..., rows, upper_index - 1] * (1 - fraction) + values[..., rows, upper_index] * fraction
