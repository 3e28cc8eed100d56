"""Simulate a censored cohort, query rows and their true survival from a given hazard."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome

QUERY_COUNT = 2000  # the last rows of each simulated table are the queries
MIN_SURVIVAL, MAX_SURVIVAL = 0.02, 0.999  # outside this range every model is accurate, which would dilute the error


@dataclass(frozen=True)
class SimulatedCase:
    cohort: Cohort
    queries: pd.DataFrame
    times: np.ndarray
    truth: np.ndarray  # survival: (queries, times)

    def average_scored_values(self, values: np.ndarray) -> float:
        """Return the mean of `values` (queries, times) where `truth` is in (`MIN_SURVIVAL`, `MAX_SURVIVAL`)."""
        return float(values[(self.truth > MIN_SURVIVAL) & (self.truth < MAX_SURVIVAL)].mean())


type Scenario = Callable[[np.random.Generator, int], SimulatedCase]  # the integer is the cohort's row count


def sample_normal_covariates(rng: np.random.Generator, row_count: int, column_count: int) -> pd.DataFrame:
    """Return the standard normal columns x0, x1, ..., with `row_count` + `QUERY_COUNT` rows."""
    return pd.DataFrame(rng.normal(size=(row_count + QUERY_COUNT, column_count))).add_prefix("x")


def simulate_constant_hazard(
    rng: np.random.Generator, x: pd.DataFrame, log_hazard: np.ndarray | pd.Series
) -> SimulatedCase:
    """Return a case with exponential event times, scored at the 0.1, 0.5 and 0.9 quantiles of the observed ones."""
    rate = np.exp(np.asarray(log_hazard, float))
    event_time = rng.exponential(1 / rate[:-QUERY_COUNT])
    censoring_time = rng.uniform(0, 2 * np.quantile(event_time, 0.9), len(event_time))
    cohort = _build_censored_cohort(x, event_time, censoring_time)
    times = np.quantile(cohort.outcome.time[cohort.outcome.event > 0], [0.1, 0.5, 0.9])
    return SimulatedCase(cohort, x[-QUERY_COUNT:], times, np.exp(-rate[-QUERY_COUNT:, None] * times))


def create_normal_scenario(compute_risk: Callable[[np.ndarray], np.ndarray], column_count: int = 6) -> Scenario:
    """Return a scenario with normal covariates and a constant hazard. `compute_risk` takes (columns, rows)."""

    def simulate_case(rng: np.random.Generator, row_count: int) -> SimulatedCase:
        x = sample_normal_covariates(rng, row_count, column_count)
        return simulate_constant_hazard(rng, x, compute_risk(x.to_numpy().T))

    return simulate_case


def simulate_piecewise_hazard(
    rng: np.random.Generator,
    x: pd.DataFrame,
    bin_edges: np.ndarray,
    increments: np.ndarray,
    times: list[float],
    discrete: bool,
) -> SimulatedCase:
    """Return a case whose cumulative hazard grows linearly by `increments` (rows, bins), scored at `times`.

    If `discrete`, event and censoring times are rounded up to `bin_edges`.
    """
    cumulative_hazard, hazard_at_event = np.pad(increments.cumsum(1), ((0, 0), (1, 0))), rng.exponential(size=len(x))
    rows, event_bin = np.arange(len(x)), (cumulative_hazard[:, 1:-1] < hazard_at_event[:, None]).sum(1)
    bin_fraction = (hazard_at_event - cumulative_hazard[rows, event_bin]) / increments[rows, event_bin]
    time_in_bin = np.diff(bin_edges)[event_bin] * (1 if discrete else bin_fraction)
    event_time = np.where(bin_fraction > 1, np.inf, bin_edges[event_bin] + time_in_bin)
    censoring_time = bin_edges[-1] * rng.uniform(0.15, 1.4, len(x)).clip(max=1)
    censoring_time = bin_edges[np.searchsorted(bin_edges, censoring_time)] if discrete else censoring_time
    truth = np.exp(-np.array([np.interp(times, bin_edges, row) for row in cumulative_hazard[-QUERY_COUNT:]]))
    cohort = _build_censored_cohort(x, event_time[:-QUERY_COUNT], censoring_time[:-QUERY_COUNT])
    return SimulatedCase(cohort, x[-QUERY_COUNT:], np.array(times, float), truth)


def _build_censored_cohort(x: pd.DataFrame, event_time: np.ndarray, censoring_time: np.ndarray) -> Cohort:
    time, event = np.minimum(event_time, censoring_time), (event_time <= censoring_time) * 1
    return Cohort.from_data(x[:-QUERY_COUNT], Outcome(np.zeros(len(time)), time, event))
