"""The paper's time transform (section 3.3): log1p, then a z-score on the context's observed events."""

from dataclasses import dataclass
from typing import Self

import numpy as np

MAX_Z_SCORE = 1e4  # keeps squares of z-scores finite


@dataclass(frozen=True)
class LogTimeTransform:
    mean: np.ndarray  # (tasks, 1), as is `std`
    std: np.ndarray

    @classmethod
    def fit(cls, time: np.ndarray, event: np.ndarray) -> Self:
        """time, event: (tasks, rows). A task with fewer than two events is standardized on all rows."""
        row_mask = event | (event.sum(1, keepdims=True) < 2)
        log_times = np.log1p(time.astype(float))
        mean, std = log_times.mean(1, keepdims=True, where=row_mask), log_times.std(1, keepdims=True, where=row_mask)
        return cls(mean, np.where(std > 1e-9 * mean, std, mean + 1e-9))

    def __call__(self, times: np.ndarray) -> np.ndarray:
        return np.clip((np.log1p(times.astype(float)) - self.mean) / self.std, -MAX_Z_SCORE, MAX_Z_SCORE)

    def to_times(self, positions: np.ndarray) -> np.ndarray:
        """Return the times at the z-scores `positions`: the inverse transform."""
        return np.expm1(np.minimum(positions * self.std + self.mean, 700))
