"""The paper's Table 1, Table 2 and Figure 1, and pairwise tests, from fold-level scores."""

from collections.abc import Iterable
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import wilcoxon

from survpfn.common.atomic import write_atomically
from survpfn.common.figures import COLORS, create_panels, escape_mathtext, save_figure
from survpfn.common.markdown import format_markdown_table
from survpfn.eval.protocol import METRICS

METRIC_TITLES = {"c": "Uno's C", "ibs": "IBS", "ici": "ICI"}
SUITE_FILE_NAMES = ("table1.md", "table2.md", "tests.csv", "figure1.png")


def _add_failed_column(scores: pd.DataFrame) -> pd.DataFrame:
    """A fold that succeeded has an empty `error`, which becomes NaN when scores.csv is read back."""
    return scores.assign(failed=scores["error"].notna() & (scores["error"] != ""))


def compute_cohort_means(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the mean metrics, indexed by suite, cohort and model. They are NaN if any fold failed."""
    keys = ["suite", "cohort", "model"]
    seed_means = scores.groupby([*keys, "seed"], sort=False)[METRICS].mean()
    failed = _add_failed_column(scores).groupby(keys, sort=False)["failed"].any()
    return seed_means.groupby(keys, sort=False).mean().mask(failed, axis=0)


def summarize_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Return one row per suite and model. Its metrics are NaN if those of any cohort are NaN."""
    keys = ["suite", "model"]
    means = compute_cohort_means(scores).groupby(keys, sort=False).agg(lambda values: values.mean(skipna=False))
    groups = _add_failed_column(scores).groupby(keys, sort=False)
    seconds = groups["cpu_seconds"].sum() / groups["seed"].nunique()
    table = means.assign(cohorts=groups["cohort"].nunique(), failed_folds=groups["failed"].sum(), cpu_seconds=seconds)
    return table.loc[scores["suite"].unique()].reset_index()


def format_summary_table(scores: pd.DataFrame) -> str:
    table = summarize_scores(scores).round({"cpu_seconds": 1}).astype({"cpu_seconds": str})
    titles = METRIC_TITLES | {"failed_folds": "failed folds", "cpu_seconds": "CPU seconds"}
    return format_markdown_table(table.rename(columns=titles), digits=4, missing="failed")


def pivot_cohort_means(scores: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the mean of `metric` (cohorts, models), in the order of `scores`."""
    means = compute_cohort_means(scores)[metric].droplevel("suite").unstack("model")
    return means.loc[scores["cohort"].unique(), scores["model"].unique()]


def compute_mean_ranks(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the paper's Table 2: each model's mean rank over cohorts. A failure ranks last."""
    ranks = {
        metric: pivot_cohort_means(scores, metric).rank(axis=1, ascending=metric != "c", na_option="bottom").mean()
        for metric in METRICS
    }
    table = pd.DataFrame(ranks).rename(columns=METRIC_TITLES)
    return table.assign(mean=table.mean(axis=1)).sort_values("mean")


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return Holm's step-down adjusted p-values, in the order of `p_values`."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def compute_wilcoxon_p_value(differences: pd.Series) -> float:
    """Return the p-value of Wilcoxon's signed-rank test on `differences` (cohorts,), or NaN if any is NaN."""
    if differences.isna().any():
        return np.nan
    return float(wilcoxon(differences).pvalue) if differences.any() else 1.0


def compute_pairwise_tests(scores: pd.DataFrame) -> pd.DataFrame:
    """Return one row per metric and pair of models, with Holm's correction over the pairs within each metric."""
    tables = []
    for metric in METRICS:
        means = pivot_cohort_means(scores, metric)
        differences = {pair: means[pair[0]] - means[pair[1]] for pair in combinations(means.columns, 2)}
        rows = [
            (metric, *pair, difference.mean(skipna=False), compute_wilcoxon_p_value(difference))
            for pair, difference in differences.items()
        ]
        table = pd.DataFrame(rows, columns=["metric", "model", "versus", "difference", "p"])
        tables.append(table.assign(p_holm=apply_holm_correction(table["p"].to_numpy(float))))
    return pd.concat(tables, ignore_index=True)


def format_cohort_tables(scores: pd.DataFrame) -> str:
    """Return the paper's Table 1: the mean and standard deviation over folds, with each cohort's best in bold."""
    sections = []
    for metric, title in METRIC_TITLES.items():
        means = pivot_cohort_means(scores, metric)
        standard_deviations = scores.groupby(["cohort", "model"])[metric].std().unstack().reindex_like(means)
        cells = means.map("{:.3f}".format) + " ± " + standard_deviations.map("{:.3f}".format)
        best_mask = means.eq(means.max(axis=1) if metric == "c" else means.min(axis=1), axis=0)
        cells = cells.mask(best_mask, "**" + cells + "**").mask(means.isna()).astype(object)
        cells.loc["Mean"] = means.mean(skipna=False).map("{:.3f}".format, na_action="ignore")
        sections.append(f"## {title}\n\n{format_markdown_table(cells.reset_index(), missing='failed')}\n")
    return "\n".join(sections)


def plot_overview(scores: pd.DataFrame) -> Figure:
    """Return the paper's Figure 1: box plots of each metric over all folds of all cohorts, and the mean ranks."""
    ranks = compute_mean_ranks(scores).iloc[::-1]
    figure, axes = create_panels(1, 4, (3.4, 1.4 + 0.3 * len(ranks)))
    positions = np.arange(len(ranks))
    for panel, (metric, title) in zip(axes, METRIC_TITLES.items(), strict=False):
        values = [scores.loc[scores["model"] == model, metric].dropna() for model in ranks.index]
        panel.boxplot(values, positions=positions, orientation="horizontal", showfliers=False, widths=0.55)
        for position, fold_scores in zip(positions, values, strict=True):
            panel.annotate(
                f"{fold_scores.median():.3f}", (1, position), xycoords=("axes fraction", "data"), va="center", size=8
            )
        panel.set(title=f"{title} ({'higher' if metric == 'c' else 'lower'} is better)", yticklabels=[])
    axes[0].set_yticks(positions, [escape_mathtext(model) for model in ranks.index])
    for column, color, marker in zip(ranks, (*COLORS[:3], "black"), "o^s|", strict=True):
        axes[3].plot(ranks[column], positions, marker, color=color, label=column, markersize=12 if marker == "|" else 5)
    axes[3].set(title="Mean rank (lower is better)", yticks=positions, yticklabels=[], ylim=axes[0].get_ylim())
    axes[3].legend(frameon=False, fontsize=8)
    return figure


def list_output_names(suites: Iterable[str]) -> list[str]:
    """Return the names of the files that `write_tables` writes for `suites`."""
    return ["summary.md", *(f"{suite}-{name}" for suite in suites for name in SUITE_FILE_NAMES)]


def write_tables(scores: pd.DataFrame, output_directory: Path) -> None:
    write_atomically(output_directory / "summary.md", format_summary_table(scores) + "\n")
    for suite, suite_scores in scores.groupby("suite", sort=False):
        table1_path, table2_path, tests_path, figure1_path = (
            output_directory / f"{suite}-{name}" for name in SUITE_FILE_NAMES
        )
        write_atomically(table1_path, format_cohort_tables(suite_scores))
        write_atomically(table2_path, format_markdown_table(compute_mean_ranks(suite_scores).reset_index(), 2) + "\n")
        write_atomically(tests_path, compute_pairwise_tests(suite_scores).to_csv(index=False))
        save_figure(plot_overview(suite_scores), figure1_path)
