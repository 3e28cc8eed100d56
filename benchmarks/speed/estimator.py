"""Timings of the SurvPFN estimator, in seconds. Each function runs in a separate process."""

import time

import pandas as pd

from survpfn.benchmarks.simulations.workload import (
    TIMES,
    WARM_UP_SHAPE,
    select_query_rows,
    simulate_workload,
    time_after_warm_up,
)
from survpfn.benchmarks.timing import get_peak_bytes, measure_min_seconds
from survpfn.model.estimator import SurvPFN


def time_fit(row_count: int, column_count: int) -> float:
    return time_after_warm_up(lambda x, y: SurvPFN().fit(x, y), row_count, column_count)


def time_fit_and_predict(row_count: int, column_count: int) -> float:
    return time_after_warm_up(
        lambda x, y: SurvPFN().fit(x, y).predict_survival(select_query_rows(x), TIMES), row_count, column_count
    )


def measure_large_fit(row_count: int, column_count: int, level_count: int) -> tuple[float, float]:
    """Return the seconds of one fit, and the bytes per cell that table and fit add to the peak of a small fit."""
    SurvPFN().fit(*simulate_workload(*WARM_UP_SHAPE))
    initial_peak_bytes = get_peak_bytes()
    x, y = simulate_workload(row_count, column_count, level_count)
    start_time = time.perf_counter()
    SurvPFN().fit(x, y)
    return time.perf_counter() - start_time, (get_peak_bytes() - initial_peak_bytes) / x.size


def time_single_row_prediction(row_count: int, column_count: int) -> float:
    x, y = simulate_workload(row_count, column_count)
    model, query = SurvPFN().fit(x, y), x[:1]
    return measure_min_seconds(lambda: model.predict_survival(query, TIMES))


def cross_validate_suite(suite: str, model: str) -> tuple[float, float, float]:
    """Return the total CPU seconds, the mean C and the mean IBS of `model` on the cohorts of `suite`."""
    from survpfn.data.datasets.survset import list_suite_cohorts, load_cohort
    from survpfn.eval.models import ModelChoice
    from survpfn.eval.protocol import cross_validate

    create_predictors = ModelChoice.from_text(model).create_predictors
    scores = pd.DataFrame(
        record for name in list_suite_cohorts(suite) for record in cross_validate(create_predictors, load_cohort(name))
    )
    return scores["cpu_seconds"].sum(), scores["c"].mean(), scores["ibs"].mean()
