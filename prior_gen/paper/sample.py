"""Sample task groups from the paper's prior: Weibull times (equation 1, B.2.1), non-informative censoring (B.2.2)."""

import numpy as np

from survpfn.data.tasks import GRID_SIZE, TaskGroup
from survpfn.prior_gen.config import PriorConfig
from survpfn.prior_gen.paper.graph import sample_graph
from survpfn.prior_gen.sampler import standardize_columns


def sample_group(rng: np.random.Generator, config: PriorConfig, max_task_count: int) -> TaskGroup:
    """Return tasks of one random shape: 2 to 10 columns, and 100 to 1000 rows, of which 70% to 80% are context."""
    row_count = int(rng.integers(*config.row_limits, endpoint=True))
    column_count = config.columns or int(rng.integers(2, 11))
    context_size = round(row_count * rng.uniform(0.7, 0.8))
    tasks = [_sample_task(rng, row_count, column_count) for _ in range(min(config.group_tasks, max_task_count))]
    arrays = {name: np.stack([task[name] for task in tasks]) for name in tasks[0]}
    arrays |= {name: values.astype(np.float32) for name, values in arrays.items() if values.dtype == float}
    return TaskGroup("paper", context_size, **arrays)


def compute_subject_shapes(shape: float, signal: np.ndarray) -> np.ndarray:
    """Return one Weibull shape per subject, `shape * softplus(signal)`, so that survival curves cross."""
    return np.clip(shape * np.logaddexp(0, signal), 0.1, 10)


def sample_weibull_times(rng: np.random.Generator, rate: float, shapes: np.ndarray, risk: np.ndarray) -> np.ndarray:
    """Return times (rows,) whose cumulative hazard is `(rate * t) ** shapes * exp(risk)`."""
    log_time = (np.log(rng.standard_exponential(len(risk)) + 1e-300) - risk) / shapes - np.log(rate)
    return np.exp(np.clip(log_time, -60, 60))  # within the range of float32


def sample_censoring_times(rng: np.random.Generator, true_time: np.ndarray) -> np.ndarray:
    """Return censoring times (rows,): administrative at a quantile of `true_time`, or by uniform dropout before it."""
    row_count = len(true_time)
    administrative_time = np.full(row_count, np.quantile(true_time, rng.uniform(0.15, 0.95)))
    if rng.random() >= 0.05:  # staggered enrollment
        administrative_time *= 1 - rng.beta(1, 4) * rng.beta(rng.uniform(0.3, 1.5), 1, row_count)
    drops_out = rng.random(row_count) < rng.uniform(0, 0.4)
    return np.where(drops_out, administrative_time * rng.random(row_count), administrative_time)


def _sample_task(rng: np.random.Generator, row_count: int, column_count: int) -> dict[str, np.ndarray]:
    graph = sample_graph(rng, row_count, column_count)
    risk = graph.values[-1] * rng.lognormal(0.6, 0.3)
    rate, shape = rng.lognormal(-0.3, 0.6), rng.lognormal(0, 0.3)
    shapes = np.full(row_count, shape)
    if rng.random() < 0.5:
        shapes = compute_subject_shapes(shape, standardize_columns(graph.values[rng.integers(len(graph.values) - 1)]))
    true_time = sample_weibull_times(rng, rate, shapes, risk)
    censoring_time = sample_censoring_times(rng, true_time)
    time = np.minimum(true_time, censoring_time)
    grid = time.max() * np.arange(1, GRID_SIZE + 1) / GRID_SIZE
    return {
        "x": graph.values[graph.observed_indices],
        "variable": np.arange(column_count, dtype=np.int16),
        "categorical": graph.is_categorical[graph.observed_indices],
        "entry": np.zeros(row_count),
        "time": time,
        "event": true_time <= censoring_time,
        "true_time": true_time,
        "risk": risk,
        "grid": grid,
        "recorded": np.ones(GRID_SIZE, bool),
        "loadings": np.stack([shapes, risk]),
        "curves": np.stack([np.log(rate * grid), np.ones(GRID_SIZE)], 1),
    }
