"""Random sampling and array helpers for arrays of shape (tasks, columns, rows)."""

import numpy as np


class BatchSampler:
    """Samples arrays of shape (task_count, columns, rows); by default, one float32 value per task."""

    def __init__(self, rng: np.random.Generator, task_count: int) -> None:
        self.rng, self.task_count = rng, task_count

    # As in numpy.random.Generator, each method is named after its distribution.
    def normal(self, columns: int = 1, rows: int = 1) -> np.ndarray:
        return self.rng.standard_normal((self.task_count, columns, rows), np.float32)

    def random(self, columns: int = 1, rows: int = 1) -> np.ndarray:
        return self.rng.random((self.task_count, columns, rows), np.float32)

    def uniform(self, low: float, high: float, columns: int = 1, rows: int = 1) -> np.ndarray:
        return low + (high - low) * self.random(columns, rows)

    def log_uniform(self, low: float, high: float, columns: int = 1) -> np.ndarray:
        return low * (high / low) ** self.random(columns)

    def exponential(self, columns: int = 1, rows: int = 1) -> np.ndarray:
        return self.rng.standard_exponential((self.task_count, columns, rows), np.float32) + 1e-9

    def bernoulli(self, probability: float | np.ndarray, columns: int = 1, rows: int = 1) -> np.ndarray:
        return self.random(columns, rows) < probability

    def rademacher(self, columns: int = 1) -> np.ndarray:
        """Return -1 or 1 with equal probability."""
        return np.sign(self.normal(columns))

    def spike_and_slab(self, probability: float, low: float, high: float) -> np.ndarray:
        """Return, per task, a log-uniform value in [low, high] with the given `probability`, and otherwise 0."""
        return self.bernoulli(probability) * self.log_uniform(low, high)

    def categorical(self, weights: np.ndarray, count: int) -> np.ndarray:
        """Return column indices (tasks, count), with probabilities proportional to `weights` (tasks, columns, 1)."""
        cumulative_weights = np.cumsum(weights + 1e-9, axis=1)
        indices = (cumulative_weights < self.random(1, count) * cumulative_weights[:, -1:]).sum(1)
        return np.minimum(indices, weights.shape[1] - 1)


def gather_columns(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `x[task, indices[task]]` for every task; `indices` is (tasks, count)."""
    return x[np.arange(len(x))[:, None], indices]


def standardize_columns(x: np.ndarray) -> np.ndarray:
    """Return `x` with zero mean and unit variance over rows, the last axis."""
    centered = x - x.mean(-1, keepdims=True)
    centered /= np.sqrt(np.vecdot(centered, centered)[..., None] / x.shape[-1]) + 1e-4
    return centered


def approximate_normal_cdf(z: np.ndarray) -> np.ndarray:
    """Return the standard normal CDF to within 0.0002, at a tenth of the exact function's cost."""
    return 0.5 + 0.5 * np.tanh(z * (0.7978846 + 0.0356774 * z * z))
