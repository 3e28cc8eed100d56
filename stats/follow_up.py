"""The outcome arrays that the statistics take, and the case weights and risk-set sizes derived from them."""

from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

# Under left truncation a smaller risk set is unstable: one early event would collapse the survival curve.
STABLE_RISK_SET_SIZE = 15


class OutcomeArrays(Protocol):
    """Arrays of shape (rows,). Each row is at risk over (entry, time]; `event` is its cause, or 0 if it is censored."""

    @property
    def entry(self) -> np.ndarray: ...

    @property
    def time(self) -> np.ndarray: ...

    @property
    def event(self) -> np.ndarray: ...

    @property
    def weight(self) -> np.ndarray | None:
        """The case weights. None means a weight of 1 for every row."""


def get_case_weights(outcome: OutcomeArrays) -> np.ndarray:
    """Return the case weight of each row of `outcome`, with ones if it has none."""
    return np.ones(len(outcome.time)) if outcome.weight is None else outcome.weight


def compute_effective_size(weight: np.ndarray) -> float:
    """Return Kish's effective sample size, sum(weight)**2 / sum(weight**2), or 0 if all weights are zero."""
    return float(weight.sum() ** 2 / (weight @ weight)) if weight.any() else 0.0


def get_min_risk_set_size[Sizes: (np.ndarray, Tensor)](max_size: Sizes) -> Sizes:
    """Return the size from which a risk set counts as stable: min(`max_size` / 2, `STABLE_RISK_SET_SIZE`)."""
    return (max_size / 2).clip(max=STABLE_RISK_SET_SIZE)
