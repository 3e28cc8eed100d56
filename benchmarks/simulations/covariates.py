"""The covariates and risk functions of every study design's simulation."""

from collections.abc import Callable

import numpy as np
import pandas as pd

type RiskFunction = Callable[[pd.DataFrame], np.ndarray]  # covariates to log hazard ratios (rows,)

SUBJECT_COUNT = 1500
RISK_FUNCTIONS: dict[str, RiskFunction] = {
    "linear": lambda x: (0.6 * x.a - 0.4 * x.b + 0.5 * x.treated).to_numpy(),
    "curved": lambda x: (0.6 * (x.a**2).clip(upper=4) - 0.6 + 0.9 * (x.b > 0.5) + 0.5 * x.treated).to_numpy(),
}


def sample_covariates(rng: np.random.Generator, row_count: int) -> pd.DataFrame:
    """Return the standard normal columns `a` to `d` and the binary column `treated`. `c` and `d` have no effect."""
    x = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=list("abcd"))
    return x.assign(treated=rng.integers(2, size=row_count))
