"""The speed benchmark's workload for each study design: a simulated cohort file, and timings of the Python API."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from survpfn.benchmarks.simulations.workload import simulate_workload
from survpfn.benchmarks.timing import measure_min_seconds

TIMES = (0.5, 1, 2)
COLUMN_COUNT, ROWS_PER_SUBJECT, VISITS_PER_TIME_UNIT = 12, 4, 4
MISSING_FRACTION = 0.01  # of the query cells; the cohort has no missing values, so each one is marginalized
OUTCOME_OPTIONS: dict[str, Any] = {"time": "time", "event": "event"}
DESIGN_OPTIONS: dict[str, dict[str, Any]] = {
    "one event": OUTCOME_OPTIONS,
    "competing risks": OUTCOME_OPTIONS | {"event_is": "1", "competing": "2", "censored_is": "0"},
    "late entry": OUTCOME_OPTIONS | {"entry": "entry"},
    "repeated visits": OUTCOME_OPTIONS | {"id": "id", "visit": "visit"},
    "interval censoring": {"lower": "lower", "upper": "upper"},
    "recurrent events": OUTCOME_OPTIONS | {"id": "id", "entry": "entry", "recurrent": True},
    "three states": OUTCOME_OPTIONS | {"id": "id", "entry": "entry", "from_": "from"},
}
INTERVAL_METHODS = {"recurrent events": "predict_mean_count_interval", "three states": "predict_state_intervals"}


def write_design_files(design: str, row_count: int, cohort_path: Path, query_path: Path) -> None:
    (x, y), rng = simulate_workload(row_count, COLUMN_COUNT), np.random.default_rng(1)
    x = x.round(3).assign(stage=rng.choice(["I", "II", "III"], row_count))
    cohort = _build_cohort_table(design, x, y["time"].to_numpy(), y["event"].to_numpy(int), rng)
    cohort.to_csv(cohort_path, index=False)
    x.mask(rng.random(x.shape) < MISSING_FRACTION).to_csv(query_path, index=False)


def time_python_api(design: str, cohort_path: Path, query_path: Path) -> tuple[float, float]:
    """Return the seconds to fit, and the seconds to predict with intervals."""
    from survpfn.app.designs.registry import get_adapter
    from survpfn.app.models import FitConfig
    from survpfn.data.cohort.assemble import read_cohort

    source = read_cohort(cohort_path, **DESIGN_OPTIONS[design])
    fit, x = partial(get_adapter(source.design).fit_model, source, FitConfig()), pd.read_csv(query_path)
    predict = getattr(fit(), INTERVAL_METHODS.get(design, "predict_survival_interval"))
    return measure_min_seconds(fit), measure_min_seconds(lambda: predict(x, TIMES))


def _build_cohort_table(
    design: str, x: pd.DataFrame, time: np.ndarray, event: np.ndarray, rng: np.random.Generator
) -> pd.DataFrame:
    """Return `x` with the outcome columns of `DESIGN_OPTIONS[design]`, derived from `time` and `event`."""
    subject, position = np.divmod(np.arange(len(x)), ROWS_PER_SUBJECT)
    match design:
        case "competing risks":
            return x.assign(time=time, event=event * rng.integers(1, 3, len(x)))
        case "late entry":
            entry = rng.exponential(0.2, len(x))
            return x.assign(entry=entry, time=entry + time, event=event)
        case "repeated visits":
            visit = time[subject] * (position + rng.random(len(x)) * (position > 0)) / ROWS_PER_SUBJECT
            return x.assign(id=subject, visit=visit, time=time[subject], event=event[subject])
        case "interval censoring":
            lower = np.floor(time * VISITS_PER_TIME_UNIT) / VISITS_PER_TIME_UNIT
            return x.assign(lower=lower, upper=np.where(event, lower + 1 / VISITS_PER_TIME_UNIT, np.nan))
        case "recurrent events":
            stop = time.reshape(-1, ROWS_PER_SUBJECT).cumsum(1).ravel()
            entry, recurrence = np.roll(stop, 1) * (position > 0), (position < ROWS_PER_SUBJECT - 1) * 1
            return x.iloc[subject].assign(id=subject, entry=entry, time=stop, event=recurrence)
        case "three states":
            onset_time, final_state = rng.exponential(2, len(x)), np.where(event, "dead", "censored")
            well_columns = {
                "from": "well",
                "entry": 0,
                "time": np.minimum(onset_time, time),
                "event": np.where(onset_time < time, "ill", final_state),
            }
            ill_columns = {"from": "ill", "entry": onset_time, "time": time, "event": final_state}
            x = x.assign(id=x.index)
            return pd.concat([x.assign(**well_columns), x.assign(**ill_columns)[onset_time < time]])
    return x.assign(time=time, event=event)
