"""Equal-mass bin edges on each recipe's time axis, estimated from event times pooled over tasks."""

from collections.abc import Sequence

import numpy as np

from survpfn.data.tasks import Prior, TaskGroup
from survpfn.model.additive_cox.time_transform import NelsonAalenTransform
from survpfn.model.paper.time_transform import LogTimeTransform

BIN_COUNTS = {"default": 32, "paper": 1000}
# The same first shards are pooled whatever the store's size, so extending a store never changes its bin edges.
POOLED_SHARD_COUNT = 4
MAX_TIMES_PER_SHARD = 200_000


def transform_event_times(group: TaskGroup) -> np.ndarray:
    """Return the event times of `group` on its recipe's time axis, flattened over tasks."""
    entry, time, event = (values[:, : group.context_size] for values in (group.entry, group.time, group.event))
    if group.prior == "paper":
        return LogTimeTransform.fit(time, event)(group.true_time).ravel()
    transformed_times = []
    for task_entry, task_time, task_event in zip(entry, time, event, strict=True):
        transform = NelsonAalenTransform.fit(task_entry, task_time, task_event)
        transformed_times.append(
            transform.to_event_fraction(np.mean(transform.get_exit_bounds(task_time, task_event), 0)[task_event])
        )
    return np.concatenate(transformed_times)


def pool_event_times(groups: Sequence[TaskGroup]) -> np.ndarray:
    """Return the transformed event times of `groups`, thinned to at most `MAX_TIMES_PER_SHARD`."""
    times = np.concatenate([transform_event_times(group) for group in groups])
    return times[:: len(times) // MAX_TIMES_PER_SHARD + 1].astype(np.float32)


def compute_bin_edges(prior: Prior, event_times: np.ndarray) -> np.ndarray:
    """Return `BIN_COUNTS[prior] + 1` strictly increasing quantiles of the transformed `event_times`."""
    bin_count = BIN_COUNTS[prior]
    # The outer edges are inner quantiles, since a single outlying task would determine the minimum and maximum.
    probabilities = np.clip(np.linspace(0, 1, bin_count + 1), 0.5 / bin_count, 1 - 0.5 / bin_count)
    edges = np.quantile(event_times.astype(float), probabilities) if len(event_times) else probabilities
    if prior == "default":
        edges[[0, -1]] = 0, 1
        # Ties in a very small sample must not produce a bin of zero width.
        return (0.999 * edges + 0.001 * np.linspace(0, 1, bin_count + 1)).astype(np.float32)
    edges = (edges + 1e-5 * np.linspace(-0.5, 0.5, bin_count + 1) * bin_count**0.5).astype(np.float32)
    for index in range(1, len(edges)):  # at large magnitudes, float32 rounding removes the offset above
        if edges[index] <= edges[index - 1]:
            edges[index] = edges[index - 1] + 1e-3 * abs(edges[index - 1])
    return edges
