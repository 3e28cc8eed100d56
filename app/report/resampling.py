"""Bootstrap resamples of the scored subjects, and their percentile intervals."""

from typing import TypedDict

import numpy as np

CONFIDENCE_LEVEL = 0.95
INTERVAL_QUANTILES = ((1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2)
MAX_RESAMPLES, MIN_RESAMPLES = 400, 40
MAX_WEIGHT_CELLS = 4 * 10**7  # subjects times resamples; bounds the memory for a large cohort
MIN_CLUSTERS = 20  # fewer cannot estimate the between-cluster variance, so subjects are resampled instead
MIN_DEFINED_FRACTION = 0.5  # of the resamples; a measure that is defined in no more gets no interval


class Estimate(TypedDict):
    """A point estimate and its interval. Each is None where it is undefined."""

    value: float | None
    low: float | None
    high: float | None


def draw_bootstrap_weights(cluster: np.ndarray) -> np.ndarray:
    """Return each subject's multiplicity in a cluster bootstrap: (subjects, 1 + resamples). Column 0 is all ones."""
    labels, cluster = np.unique(cluster, return_inverse=True)
    cluster = cluster if len(labels) >= MIN_CLUSTERS else np.arange(len(cluster))
    cluster_count = cluster.max() + 1
    resample_count = int(np.clip(MAX_WEIGHT_CELLS // len(cluster), MIN_RESAMPLES, MAX_RESAMPLES))
    rng = np.random.default_rng(0)
    draws = (rng.integers(cluster_count, size=cluster_count) for _ in range(resample_count))
    weights = [np.ones(cluster_count), *(np.bincount(draw, minlength=cluster_count) for draw in draws)]
    return np.transpose(weights)[cluster]


def compute_estimate(samples: np.ndarray, deviations: np.ndarray | None = None) -> Estimate:
    """Return `samples[0]` with the percentile interval of `samples[1:]`.

    With `deviations`, the interval is instead the value plus or minus their 95% quantile, truncated at 0.
    """
    value, resampled = float(samples[0]), (samples if deviations is None else deviations)[1:]
    if not np.isfinite(value):
        return Estimate(value=None, low=None, high=None)
    if len(defined := resampled[np.isfinite(resampled)]) <= MIN_DEFINED_FRACTION * len(resampled):
        return Estimate(value=value, low=None, high=None)
    if deviations is not None:
        half_width = float(np.quantile(defined, CONFIDENCE_LEVEL))
        return Estimate(value=value, low=max(value - half_width, 0), high=value + half_width)
    low, high = np.quantile(defined, INTERVAL_QUANTILES).tolist()
    return Estimate(value=value, low=min(low, value), high=max(high, value))


def compare_with_reference(estimate: Estimate, reference: float = 0, margin: float = 0) -> int:
    """Return 1 or -1 if the interval lies above or below `reference` and the value differs by `margin`, else 0."""
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    if value is None or low is None or high is None or abs(value - reference) < margin:
        return 0
    return 1 if low > reference else -1 if high < reference else 0
