"""Sample task groups from the default prior."""

from dataclasses import replace
from typing import Any

import numpy as np

from survpfn.data.tasks import ROW_ARRAY_FIELDS, TaskGroup, compute_cumulative_hazard
from survpfn.prior_gen.config import PriorConfig
from survpfn.prior_gen.default.columns import sample_columns
from survpfn.prior_gen.default.follow_up import GRID_TIMES, sample_follow_up
from survpfn.prior_gen.default.graph import sample_causal_nodes
from survpfn.prior_gen.default.hazards import sample_hazard_terms
from survpfn.prior_gen.default.risk import sample_risk_scores
from survpfn.prior_gen.sampler import BatchSampler

WIDE_PROBABILITY, LEFT_TRUNCATION_PROBABILITY = 0.12, 0.15
CELL_BUDGET_PER_TASK = 16_000  # larger tasks form smaller groups, so that all groups cost about the same


def sample_group(rng: np.random.Generator, config: PriorConfig, max_task_count: int) -> TaskGroup:
    """Return at most `max_task_count` tasks of one random shape."""
    if config.columns is None and rng.random() < WIDE_PROBABILITY:
        context_size, column_count = 48 * 8 ** rng.random(), 128 * 16 ** rng.random()
    else:
        context_size, column_count = rng.lognormal(6.0, 1.4), np.clip(rng.lognormal(2.7, 1.0), 1, 256)
    context_size, column_count = int(np.clip(context_size, *config.row_limits)), config.columns or round(column_count)
    tasks_within_budget = config.group_tasks * CELL_BUDGET_PER_TASK // (context_size * (column_count + 16))
    task_count = max(1, min(tasks_within_budget, config.group_tasks, max_task_count))
    left_truncated = context_size >= 48 and rng.random() < LEFT_TRUNCATION_PROBABILITY
    return sample_tasks(rng, task_count, context_size, column_count, left_truncated)


def sample_tasks(
    rng: np.random.Generator, task_count: int, context_size: int, column_count: int, left_truncated: bool
) -> TaskGroup:
    """Return `task_count` tasks, each with `context_size` context rows and 48 to 192 query rows."""
    sampler, candidate_count = BatchSampler(rng, task_count), context_size * (2 if left_truncated else 1)
    query_count = min(max(context_size // 4, 48), 192)
    nodes, parent_weights = sample_causal_nodes(sampler, candidate_count + query_count, column_count)
    columns = sample_columns(sampler, nodes, column_count)
    scores = sample_risk_scores(sampler, nodes, parent_weights, columns)
    curves, loadings = sample_hazard_terms(sampler, scores, columns, context_size)
    times = sample_follow_up(sampler, compute_cumulative_hazard("default", curves, loadings), columns.x, left_truncated)
    group = TaskGroup(
        prior="default",
        context_size=candidate_count,
        x=columns.x.astype(np.float16),
        variable=columns.variable.astype(np.int16),
        categorical=(columns.is_one_hot | columns.is_binary)[..., 0],
        entry=times.entry,
        time=np.minimum(times.true_time, times.censoring_time),
        event=times.true_time <= times.censoring_time,
        true_time=times.true_time,
        risk=loadings[:, 1],
        grid=np.tile(GRID_TIMES, (task_count, 1)),
        recorded=times.is_recordable,
        loadings=loadings,
        curves=curves,
    )
    return _apply_left_truncation(group, context_size) if left_truncated else group


def _apply_left_truncation(group: TaskGroup, context_size: int) -> TaskGroup:
    """Keep the first `context_size` context rows with time > entry. In a task with fewer, all rows enter at 0."""
    candidate_count = group.context_size
    has_enough_rows = (group.time > group.entry)[:, :candidate_count].sum(1, keepdims=True) >= context_size
    group = replace(group, entry=group.entry * (has_enough_rows & (np.arange(group.row_count) < candidate_count)))
    is_truncated = (group.time <= group.entry)[:, :candidate_count]
    context_indices = np.argsort(is_truncated, axis=1, kind="stable")[:, :context_size]
    query_indices = np.arange(candidate_count, group.row_count)
    row_indices = [np.concatenate([indices, query_indices]) for indices in context_indices]
    arrays: dict[str, Any] = {
        name: np.stack([task.take(rows, -1) for task, rows in zip(getattr(group, name), row_indices, strict=True)])
        for name in ROW_ARRAY_FIELDS
    }
    return replace(group, context_size=context_size, **arrays)
