"""Mean counts of recurrent events. Event 1 recurs, and event 2 is terminal."""

import numpy as np

from survpfn.stats.curves import HazardCurves
from survpfn.stats.follow_up import OutcomeArrays
from survpfn.stats.kaplan_meier import StepFunction, count_at_risk, estimate_kaplan_meier
from survpfn.stats.time_grid import compute_mean_survival, is_instantaneous

RECURRENCE, TERMINAL = 1, 2


def compute_mean_count_increments(outcome: OutcomeArrays, start: float = 0.0) -> np.ndarray:
    """Return each row's increment of the mean count per subject alive at `start` (Ghosh and Lin 2000): (rows,).

    The increment of a recurrence at t is S(t-) / Y(t), where S is survival and Y is the size of the risk set. Without
    terminal events, the increments sum to the Nelson-Aalen estimate.
    """
    after_start = (outcome.time > start) | (start == 0)
    survival = estimate_kaplan_meier(outcome.time, (outcome.event == TERMINAL) & after_start, outcome.entry)
    risk_set_size = count_at_risk(outcome.entry, outcome.time, outcome.time)
    is_counted = (outcome.event == RECURRENCE) & after_start
    return is_counted * survival.evaluate_left_limit(outcome.time) / np.maximum(risk_set_size, 1)


def estimate_mean_count(outcome: OutcomeArrays, start: float = 0.0) -> StepFunction:
    """Return the Ghosh-Lin estimate of the mean cumulative count per subject alive at `start`."""
    order = np.argsort(outcome.time)
    return StepFunction(
        outcome.time[order], np.append([0], compute_mean_count_increments(outcome, start)[order].cumsum())
    )


def integrate_mean_count(curves: HazardCurves, times: np.ndarray) -> np.ndarray:
    """Return the integral of survival with respect to the cumulative recurrence rate: (rows, times).

    The first cause of `curves` is the recurrence rate among survivors. The optional second is the terminal hazard.
    """
    if len(curves.by_cause) == 1:
        return curves.compute_cumulative_hazards(times)[0]
    grid = np.union1d(np.union1d(curves.knots, curves.start), times)
    cumulative_rate, terminal_hazard = curves.compute_cumulative_hazards(grid)
    start_hazard = np.pad(terminal_hazard[:, :-1], ((0, 0), (1, 0)))
    # A subject with a terminal event at a tied time was at risk of the recurrences at that time.
    end_hazard = np.where(is_instantaneous(np.append([0], grid[:-1]), grid), start_hazard, terminal_hazard)
    survival = compute_mean_survival(start_hazard, end_hazard)
    counts = np.cumsum(survival * np.maximum(np.diff(cumulative_rate, prepend=0), 0), 1)
    return counts[np.arange(len(counts))[:, None], np.searchsorted(grid, times)]
