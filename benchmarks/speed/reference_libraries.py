"""Untuned reference libraries, on SurvPFN's workloads. Each is imported only in the process that times it."""

from pkgutil import resolve_name
from typing import Any

import numpy as np
import pandas as pd

from survpfn.benchmarks.simulations.workload import TIMES, select_query_rows, time_after_warm_up


def time_fit_and_predict(function_path: str, row_count: int, column_count: int) -> float:
    """Return the seconds that `function(x, time, event, new_x, times)` takes. `function_path` is `module:function`."""
    function = resolve_name(function_path)
    return time_after_warm_up(
        lambda x, y: function(x, *_unpack_outcome(y), select_query_rows(x), TIMES), row_count, column_count
    )


def time_xgboost_fit(row_count: int, column_count: int) -> float:
    return time_after_warm_up(lambda x, y: _fit_xgboost(x, *_unpack_outcome(y)), row_count, column_count)


def run_sksurv_cox(x: pd.DataFrame, time: np.ndarray, event: np.ndarray, new_x: pd.DataFrame, times: np.ndarray) -> Any:
    from sksurv.linear_model import CoxPHSurvivalAnalysis

    return _run_sksurv_model(CoxPHSurvivalAnalysis(), x, time, event, new_x, times)


def run_sksurv_forest(
    x: pd.DataFrame, time: np.ndarray, event: np.ndarray, new_x: pd.DataFrame, times: np.ndarray
) -> Any:
    from sksurv.ensemble import RandomSurvivalForest

    forest = RandomSurvivalForest(100, min_samples_leaf=15, n_jobs=-1, random_state=0)
    return _run_sksurv_model(forest, x, time, event, new_x, times)


def run_lifelines_cox(
    x: pd.DataFrame, time: np.ndarray, event: np.ndarray, new_x: pd.DataFrame, times: np.ndarray
) -> Any:
    from lifelines import CoxPHFitter

    model = CoxPHFitter().fit(x.assign(time=time, event=event), "time", "event")
    return model.predict_survival_function(new_x, times).to_numpy().T


def run_xgboost_cox(
    x: pd.DataFrame, time: np.ndarray, event: np.ndarray, new_x: pd.DataFrame, times: np.ndarray
) -> Any:
    """Return hazard ratios (rows,), since XGBoost predicts no survival curves."""
    return _fit_xgboost(x, time, event).inplace_predict(new_x)


def _unpack_outcome(y: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return y["time"].to_numpy(), y["event"].to_numpy()


def _fit_xgboost(x: pd.DataFrame, time: np.ndarray, event: np.ndarray) -> Any:
    import xgboost

    matrix = xgboost.DMatrix(x, np.where(event, time, -time))  # a negative label means censored
    return xgboost.train({"objective": "survival:cox", "max_depth": 4}, matrix, 100)


def _run_sksurv_model(
    model: Any, x: pd.DataFrame, time: np.ndarray, event: np.ndarray, new_x: pd.DataFrame, times: np.ndarray
) -> np.ndarray:
    """Fit `model`, and return the survival (rows, times) of `new_x`."""
    from sksurv.util import Surv

    curves = model.fit(x, Surv.from_arrays(event, time)).predict_survival_function(new_x)
    return np.array([curve(times) for curve in curves])
