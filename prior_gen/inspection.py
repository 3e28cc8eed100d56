"""Text summaries and plots of a store, or of one task."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from survpfn.common.atomic import write_atomically
from survpfn.common.errors import InputError
from survpfn.common.figures import create_panels, save_figure
from survpfn.common.markdown import format_markdown_table
from survpfn.data.store.store import Store
from survpfn.data.tasks import TaskGroup, take_first_tasks
from survpfn.prior_gen.bin_edges import transform_event_times
from survpfn.prior_gen.summary_statistics import STATISTIC_DESCRIPTIONS, compute_summary_statistics
from survpfn.stats.kaplan_meier import estimate_kaplan_meier

PLOTTED_CURVE_COUNT = 25


def inspect_store(store: Store, task_count: int, include_survset: bool = False, plot_path: Path | None = None) -> str:
    """Return a summary of the first `task_count` training tasks, and plot it to `plot_path` if given."""
    groups = take_first_tasks(
        (group for index in range(store.shard_count) for group in store.read_shard(index + 1)), task_count
    )
    statistics = {"store": _summarize_groups(groups)} | ({"SurvSet": _summarize_survset()} if include_survset else {})
    event_times = np.concatenate([transform_event_times(group) for group in groups])
    bin_count = len(store.bin_edges) - 1
    event_counts = np.bincount(np.searchsorted(store.bin_edges[1:-1], event_times), minlength=bin_count)
    relative_mass = event_counts * bin_count / len(event_times)
    if plot_path:
        save_figure(_plot_statistics(statistics, relative_mass), plot_path)
    table = pd.DataFrame({"trait": [name.replace("_", " ") for name in STATISTIC_DESCRIPTIONS]})
    for source, values in statistics.items():
        quantiles = values.reindex(columns=list(STATISTIC_DESCRIPTIONS)).quantile([0.1, 0.5, 0.9]).T.to_numpy()
        table[source] = [" / ".join(f"{q:.0f}" if q >= 10 else f"{q:.2f}" for q in row) for row in quantiles]
    table["meaning"] = list(STATISTIC_DESCRIPTIONS.values())
    shard_bytes = sum(size for size, _ in store.location.get_shard_directory(1).read_manifest()["files"].values())
    left_truncated_fraction = sum(group.entry.any(1).sum() for group in groups) / len(statistics["store"])
    return "\n".join(
        [
            f"Store: {store.location.path}",
            "Configuration: " + ", ".join(f"{key} {value}" for key, value in store.config.items()),
            f"Size: {store.task_count:,} training tasks in {store.shard_count} shards of about "
            f"{shard_bytes / 1e6:.1f} MB, "
            "and one held-out shard",
            f"Bucket balance: the {bin_count} buckets hold {relative_mass.min():.2f} to {relative_mass.max():.2f} "
            "times an equal share",
            f"Delayed entry: {left_truncated_fraction:.0%} of tasks",
            f"\nThe 10th / 50th / 90th percentile over the first {len(statistics['store'])} tasks:\n",
            format_markdown_table(table),
        ]
    )


def inspect_task(store: Store, index: int, plot_path: Path | None = None, export_path: Path | None = None) -> str:
    """Return a summary of training task `index` that compares its Kaplan-Meier curve with the true survival."""
    if not 0 <= index < store.task_count:
        raise InputError(f"--task must be from 0 to {store.task_count - 1} for this store, got {index}.")
    task = store.read_task(index)
    context_size, grid, true_survival = (
        task.context_size,
        task.grid[0],
        np.exp(-task.compute_true_cumulative_hazard()[0]),
    )
    entry, time, event = (values[0, :context_size] for values in (task.entry, task.time, task.event))
    estimate = estimate_kaplan_meier(time, event, entry)
    # Left-truncated context rows are selected for survival, so only the query rows then represent the population.
    mean_survival = true_survival[:, context_size if task.entry.any() else 0 :].mean(1)
    covariates = pd.DataFrame(task.x[0].T.astype(np.float32)).add_prefix("x")
    outcomes = {name: getattr(task, name)[0] for name in ("entry", "time", "event", "true_time", "risk")}
    rows = pd.concat(
        [pd.DataFrame({"context": np.arange(task.row_count) < context_size, **outcomes}), covariates], axis=1
    )
    if export_path:
        curves = pd.DataFrame(true_survival.T, columns=[f"true_survival_{grid_time:.6g}" for grid_time in grid])
        table = pd.concat([rows.assign(kaplan_meier=estimate(task.time[0])), curves], axis=1)
        write_atomically(export_path, table.astype({"context": int, "event": int}).to_csv(index=False))
    if plot_path:
        figure, (axes,) = create_panels(size=(6, 4))
        plot_times, query_survival = np.pad(grid, (1, 0)), true_survival[:, context_size:][:, :PLOTTED_CURVE_COUNT]
        query_survival = np.pad(query_survival, ((1, 0), (0, 0)), constant_values=1)
        axes.plot(plot_times, query_survival, color="0.8", linewidth=0.7)[0].set_label("true, per row")
        axes.plot(plot_times, np.pad(mean_survival, (1, 0), constant_values=1), label="true, mean")
        step_times = np.concatenate([[0], estimate.times, [time.max()]])
        axes.step(step_times, estimate(step_times), where="post", label="Kaplan-Meier")
        axes.set(xlabel="Time", ylabel="Survival", ylim=(0, 1.02), title=f"Task {index}")
        axes.legend(frameon=False)
        save_figure(figure, plot_path)
    comparison = pd.DataFrame({"time": grid, "Kaplan-Meier": estimate(grid), "true mean survival": mean_survival})
    return (
        f"Task {index}: {context_size} context rows with {event.sum()} events, {task.row_count - context_size} "
        "queries, "
        f"{task.column_count} columns.\n\n{format_markdown_table(rows.iloc[:6, :12])}\n\n"
        f"{format_markdown_table(comparison[3::4])}"
    )


def _summarize_groups(groups: list[TaskGroup]) -> pd.DataFrame:
    return pd.DataFrame(
        compute_summary_statistics(
            *(
                values[task_index, ..., : group.context_size]
                for values in (group.x, group.entry, group.time, group.event)
            )
        )
        for group in groups
        for task_index in range(len(group))
    )


def _summarize_survset() -> pd.DataFrame:
    from survpfn.data.datasets.survset import FIXED_SUITES, list_suite_cohorts, load_cohort

    rows = []
    for cohort in (load_cohort(name) for suite in FIXED_SUITES for name in list_suite_cohorts(suite)):
        binary_columns = [name for name, values in cohort.x.select_dtypes("category").items() if values.nunique() == 2]
        x = pd.get_dummies(pd.get_dummies(cohort.x, columns=binary_columns, drop_first=True)).to_numpy(float).T
        outcome = cohort.outcome
        rows.append(compute_summary_statistics(x, outcome.entry, outcome.time, outcome.event > 0))
    return pd.DataFrame(rows)


def _plot_statistics(statistics: dict[str, pd.DataFrame], relative_bin_mass: np.ndarray) -> Figure:
    figure, axes = create_panels(3, 4, (3.2, 2.4))
    for panel, name in zip(axes, STATISTIC_DESCRIPTIONS, strict=False):
        for source, table in statistics.items():
            if name in table:
                panel.ecdf(table[name].dropna(), label=source)
        scale = "log" if name in ("rows", "columns") else "asinh" if name == "non_proportionality" else "linear"
        panel.set(xlabel=name.replace("_", " "), xscale=scale)
    axes[0].set(ylabel="share of cohorts at or below")
    axes[0].legend(frameon=False)
    axes[-1].stairs(relative_bin_mass, fill=True)
    axes[-1].set(xlabel="bucket", ylabel="events / equal share")
    return figure
