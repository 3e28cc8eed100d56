"""An illness-death model that is either Markov or semi-Markov."""

import numpy as np
import pandas as pd

from survpfn.benchmarks.simulations.covariates import SUBJECT_COUNT, RiskFunction, sample_covariates

TIMES, STATES = np.array([0.5, 1.0, 2.0]), ("well", "ill", "dead")
SHAPE = 1.8  # the Weibull shape of the ill-to-dead transition; the other two hazards are constant
QUADRATURE_POINT_COUNT = 400


def compute_transition_rates(x: pd.DataFrame, compute_risk: RiskFunction) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rates (rows,) of the transitions well to ill, well to dead, and ill to dead."""
    return 0.45 * np.exp(compute_risk(x)), 0.12 * np.exp(0.5 * x.b.to_numpy()), 0.6 * np.exp(0.6 * compute_risk(x))


def simulate_illness_death(
    rng: np.random.Generator, compute_risk: RiskFunction, clock_resets: bool, size: int = SUBJECT_COUNT
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `x` and `y`, with one row per sojourn. If `clock_resets`, the time scale restarts at illness onset."""
    x = sample_covariates(rng, size)
    onset_time, death_time, exponential_time = (
        rng.exponential(1 / rate) for rate in compute_transition_rates(x, compute_risk)
    )
    if clock_resets:
        ill_death_time = onset_time + exponential_time ** (1 / SHAPE)
    else:
        ill_death_time = (onset_time**SHAPE + exponential_time) ** (1 / SHAPE)
    censoring_time = rng.uniform(0.5, 3.5, size)

    def build_sojourns(
        state: str, entry: np.ndarray | float, time: np.ndarray, next_state: np.ndarray | str
    ) -> pd.DataFrame:
        exit_time = np.minimum(time, censoring_time)
        table = pd.DataFrame({"subject": x.index, "entry": entry, "time": exit_time, "from": state, "to": next_state})
        return table.assign(to=table.to.where(time < censoring_time))

    first_transition = np.where(onset_time < death_time, "ill", "dead")
    well = build_sojourns("well", 0.0, np.minimum(onset_time, death_time), first_transition)
    ill = build_sojourns("ill", onset_time, ill_death_time, "dead")[well.to == "ill"]
    y = pd.concat([well, ill], ignore_index=True)
    return x.iloc[y.subject].reset_index(drop=True), y


def compute_true_probabilities(
    x: pd.DataFrame, compute_risk: RiskFunction, clock_resets: bool, times: np.ndarray
) -> np.ndarray:
    """Return the state probabilities (states, rows, times), by the midpoint rule over the onset time."""
    onset_rate, death_rate, ill_death_rate = (rate[:, None, None] for rate in compute_transition_rates(x, compute_risk))
    end = times[:, None]
    onset_time = end * (np.arange(QUADRATURE_POINT_COUNT) + 0.5) / QUADRATURE_POINT_COUNT
    ill_exposure = (end - onset_time) ** SHAPE if clock_resets else end**SHAPE - onset_time**SHAPE
    exit_rate = onset_rate + death_rate
    ill = (onset_rate * np.exp(-exit_rate * onset_time - ill_death_rate * ill_exposure)).mean(2) * times
    well = np.exp(-exit_rate[..., 0] * times)
    return np.stack([well, ill, 1 - well - ill])
