"""The cohorts that speed is measured on. Do not import torch here: it would count in a reference library's memory."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from survpfn.benchmarks.timing import measure_min_seconds

TIMES = np.linspace(0.1, 3, 50)
MAX_QUERY_ROWS = 10_000
WARM_UP_SHAPE = 200, 5


def simulate_workload(row_count: int, column_count: int, level_count: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `x` and `y`. The log hazard has linear, hinge and product terms, and about half the rows are censored.

    If `level_count` is not 0, the last column is categorical, with a random effect per level.
    """
    rng = np.random.default_rng(0)
    numeric = rng.standard_normal((row_count, column_count - bool(level_count)))
    x = pd.DataFrame(numeric, columns=[f"x{column}" for column in range(numeric.shape[1])], copy=False)
    x0, x1, x2, x3 = numeric[:, :4].T
    risk = 0.7 * x0 - 0.5 * x1 + 0.5 * np.maximum(x2, 0) + 0.3 * x0 * x3
    if level_count:
        codes = rng.integers(level_count, size=row_count)
        x["site"] = pd.Categorical.from_codes(codes, [f"site {code}" for code in range(level_count)])
        risk += rng.normal(0, 0.3, level_count)[codes]
    event_time, censoring_time = rng.exponential(2 * np.exp(-risk)), rng.uniform(0, 4, row_count)
    return x, pd.DataFrame({"event": event_time <= censoring_time, "time": np.minimum(event_time, censoring_time)})


def time_after_warm_up(
    function: Callable[[pd.DataFrame, pd.DataFrame], object], row_count: int, column_count: int
) -> float:
    """Return the seconds that `function(x, y)` takes, after a call on a small cohort has triggered the imports."""
    function(*simulate_workload(*WARM_UP_SHAPE))
    x, y = simulate_workload(row_count, column_count)
    return measure_min_seconds(lambda: function(x, y))


def select_query_rows(x: pd.DataFrame) -> pd.DataFrame:
    return x[: min(len(x) // 4, MAX_QUERY_ROWS)]


def write_cohort_csv(path: Path, row_count: int, column_count: int) -> None:
    x, y = simulate_workload(row_count, column_count)
    cohort = x.round(3).assign(time=y["time"].round(5), event=y["event"].astype(int))
    csv.write_csv(pa.Table.from_pandas(cohort), path)
