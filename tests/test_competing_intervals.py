"""The interval for overall survival combines the variances of the cause-specific hazards."""

import numpy as np
from helpers import make_survival_array

from survpfn import SurvPFN


def test_interval_width_without_covariates_is_the_same_for_pooled_and_separate_causes():
    """The Nelson-Aalen variances of the causes sum to that of the pooled events."""
    rng, row_count, times = np.random.default_rng(0), 3000, [0.3, 1]
    event_time, censoring_time, x = (
        rng.exponential(size=row_count),
        rng.uniform(0, 3, row_count),
        np.zeros((row_count, 1)),
    )
    cause, time = (
        rng.choice([1, 2, 3], row_count, p=[0.5, 0.3, 0.2]) * (event_time <= censoring_time),
        np.minimum(event_time, censoring_time),
    )
    pooled_width, separate_width = (
        np.ptp(SurvPFN().fit(x, make_survival_array(event, time)).predict_survival_interval(x[:1], times), axis=0)
        for event in (cause > 0, cause)
    )
    # Each width depends on an event count n, whose relative standard error is 1 / sqrt(n).
    np.testing.assert_allclose(
        separate_width, pooled_width, rtol=1 / np.sqrt(np.count_nonzero(cause[time <= times[0]]))
    )
