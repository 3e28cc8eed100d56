"""Write the page that compares the reproduction with the paper. Its numbers and conclusions are all computed."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from survpfn.common.atomic import write_atomically
from survpfn.common.errors import InputError
from survpfn.common.figures import save_figure
from survpfn.common.formats import Record
from survpfn.common.markdown import format_markdown_table
from survpfn.common.overwrite import check_outputs
from survpfn.eval import tables
from survpfn.eval.protocol import METRICS
from survpfn.eval.tables import METRIC_TITLES
from survpfn.model.weights import load_weights

LOSSES = ("N", "NR", "O", "OR")
VARIANTS = [*LOSSES, *(f"{loss}-no-indicator" for loss in LOSSES)]
BASELINES = ["cox", "rsf"]
OPTIONAL_BASELINES = ("deepsurv", "binsurv")  # label prefixes
SHIPPED_MODEL, EQUATION3_COX_MODEL = "paper", "cox_equation3"  # labels in `eval run`
SIGNIFICANCE_LEVEL = 0.05


def write_study_page(result_directories: Sequence[Path], runs_directory: Path, page_path: Path) -> None:
    """Write `page_path`, its figure and its Table 1 from the scores.csv in each of `result_directories`."""
    figure_path, table1_path = page_path.with_suffix(".png"), page_path.with_name(f"{page_path.stem}-table1.md")
    check_outputs(
        [page_path, figure_path, table1_path],
        [*(directory / "scores.csv" for directory in result_directories), runs_directory],
    )
    all_scores = pd.concat(pd.read_csv(directory / "scores.csv") for directory in result_directories).query(
        "suite == 'paper'"
    )
    all_scores = all_scores.drop_duplicates(["model", "cohort", "seed", "fold"], keep="last")
    models = set(all_scores["model"])
    if missing_models := [name for name in (*BASELINES, *VARIANTS) if name not in models]:
        raise InputError(
            f"The result directories have no scores for {', '.join(missing_models)}. "
            "`just study` evaluates every model that the page needs."
        )
    scores = _filter_to_model_seeds("NR", all_scores)
    baselines = BASELINES + [name for name in scores["model"].unique() if name.startswith(OPTIONAL_BASELINES)]
    compared_scores = scores[scores["model"].isin(baselines + VARIANTS)]
    sections = [
        "# The paper, reproduced\n\nWritten by `survpfn eval study` from the results of `just study`. The paper is "
        '"SurvPFN: Towards Foundation Models for Survival Predictions" by Böhm, Purucker, Hutter and Schlosser. '
        "[The recipe's page](paper-recipe.md) says what we had to decide for ourselves.",
        *(
            [f"## The shipped weights\n\n{_describe_shipped_weights(all_scores, scores, baselines)}"]
            if SHIPPED_MODEL in models
            else []
        ),
        f"## The scale of the variants\n\n{_describe_scale(runs_directory)} Scores are 5-fold cross-validation on "
        f"{scores['cohort'].nunique()} cohorts, with fold seed {_format_seeds(scores)}.",
        "## Differences from Cox\n\nThe two protocols put Cox at different levels, so its row is absolute and every "
        "other row is a difference from it. N is the native loss, O the oracle, and R adds ranking. BinSurv ran "
        "with the classifier in its label, not with MITRA."
        + ("" if "deepsurv" in models else " DeepSurv, the paper's fourth baseline, was not run at this scale.")
        + "\n\n"
        + _format_paper_comparison(scores[~scores["model"].isin([SHIPPED_MODEL, EQUATION3_COX_MODEL])]),
        f"## Claim 1: parity with the baselines\n\n{_describe_parity_claim(compared_scores, 'NR', baselines)}",
        f"## Claim 2: worse calibration without the indicator\n\n{_describe_indicator_claim(scores)}",
        *(
            [f"## Equation 3 and the IBS\n\n{_describe_equation3_bias(scores)}"]
            if {"N-no-ipcw", EQUATION3_COX_MODEL} <= models
            else []
        ),
        "## Ranks (the paper's Table 2)\n\n"
        f"{format_markdown_table(tables.compute_mean_ranks(compared_scores).reset_index(), 2)}",
        f"## Folds and ranks (the paper's Figure 1)\n\n![Scores and mean ranks]({figure_path.name})\n\n"
        f"The paper's Table 1, cohort by cohort, is [on its own page]({table1_path.name}).",
    ]
    save_figure(tables.plot_overview(compared_scores), figure_path)
    write_atomically(
        table1_path, "# The paper's Table 1, reproduced\n\n" + tables.format_cohort_tables(compared_scores)
    )
    write_atomically(page_path, "\n\n".join(sections) + "\n")


def _filter_to_model_seeds(model: str, scores: pd.DataFrame) -> pd.DataFrame:
    return scores[scores["seed"].isin(scores.loc[scores["model"] == model, "seed"])]


def _format_seeds(scores: pd.DataFrame) -> str:
    return ", ".join(map(str, scores["seed"].unique()))


def _describe_training(weights: str | Path) -> str:
    network, run_records = load_weights(weights)
    settings, parameter_count = network.settings, sum(parameter.numel() for parameter in network.parameters())
    return (
        f"{settings['depth']} layers of width {settings['width']} ({parameter_count:,} parameters), trained for "
        + ", and then for ".join(map(_describe_run, run_records))
    )


def _describe_run(run: Record) -> str:
    config = run["config"]
    optimizer = "Muon" if config.get("optimiser") == "muon" else "schedule-free AdamW"
    return (
        f"{run['steps']:,} steps of {config['batch']} tasks of up to {run['store']['max_rows'] or 1000} rows "
        f"({optimizer}, at a rate of {config['learning_rate']:g})"
    )


def _describe_shipped_weights(all_scores: pd.DataFrame, scores: pd.DataFrame, baselines: list[str]) -> str:
    shipped_scores = _filter_to_model_seeds(SHIPPED_MODEL, all_scores[all_scores["model"].isin([SHIPPED_MODEL, "cox"])])
    means = format_markdown_table(
        tables.summarize_scores(shipped_scores)[["model", *METRICS]].rename(columns=METRIC_TITLES), 4
    )
    return (
        f'`SurvPFN(weights="{SHIPPED_MODEL}")` is the variant '
        f"{_format_variant_name(load_weights(SHIPPED_MODEL)[1][-1]['config'])}. It has "
        f"{_describe_training(SHIPPED_MODEL)}. With fold seeds {_format_seeds(shipped_scores)}:\n\n{means}\n\n"
        f"The paper's claim of parity, with fold seed {_format_seeds(scores)}: "
        f"{_describe_parity_claim(scores, SHIPPED_MODEL, baselines)}"
    )


def _describe_scale(runs_directory: Path) -> str:
    descriptions = sorted({_describe_training(runs_directory / name) for name in VARIANTS})
    *earlier_runs, _ = load_weights(runs_directory / "NR")[1]
    initialization_note = (
        f" All start from the same weights, of {_format_variant_name(earlier_runs[-1]['config'])}, "
        "and only their last run has their "
        "own loss and indicator. So they differ less than if each were trained from nothing, and those without the "
        "indicator have had little time to adapt. `just study small` trains each from nothing."
        if earlier_runs
        else ""
    )
    return (
        f"Each variant has {' or '.join(descriptions)}. The paper has 6 layers of width 192 (4.4 million "
        "parameters) and 48,000 steps of 128 tasks of up to 1,000 rows. The verdicts below are about our scale, and "
        f"each variant is a single run, so the tests do not allow for the luck of training.{initialization_note}"
    )


def _format_variant_name(config: Record) -> str:
    return config["loss"] + "-no-indicator" * (not config["indicator"]) + "-no-ipcw" * (not config["ipcw"])


def _format_paper_comparison(scores: pd.DataFrame) -> str:
    reproduced_means = tables.summarize_scores(scores).set_index("model")[METRICS]
    published_means = pd.read_csv(Path(__file__).with_name("paper_figures.csv"), index_col="model").reindex(
        reproduced_means.index
    )
    columns = {}
    for metric, title in METRIC_TITLES.items():
        for source, means in (("ours", reproduced_means[metric]), ("paper", published_means[metric])):
            cells = (means - means["cox"]).map("{:+.3f}".format, na_action="ignore").astype(object)
            cells["cox"] = f"{means['cox']:.3f}"
            columns[f"{title}, {source}"] = cells.fillna("failed" if source == "ours" else "")
    table = pd.DataFrame(columns)
    return format_markdown_table(table.loc[["cox", *table.index.drop("cox")]].reset_index())


def _compute_contrasts(scores: pd.DataFrame, pairs: Sequence[tuple[str, str]]) -> pd.DataFrame:
    """Return each pair's mean difference over cohorts, and its p-value with Holm's correction within each metric."""
    table = pd.DataFrame(pairs, columns=["model", "minus"])
    for metric in METRICS:
        means = tables.pivot_cohort_means(scores, metric)
        differences = [means[a] - means[b] for a, b in pairs]
        table[metric] = [difference.mean(skipna=False) for difference in differences]
        table[f"{metric}_p"] = tables.apply_holm_correction(
            pd.Series(map(tables.compute_wilcoxon_p_value, differences)).to_numpy()
        )
    return table


def _format_contrasts(contrasts: pd.DataFrame) -> str:
    cells = {
        title: contrasts[metric].map("{:+.3f}".format) + contrasts[f"{metric}_p"].map(" (p {:.3f})".format)
        for metric, title in METRIC_TITLES.items()
    }
    note = "\n\nWilcoxon's signed-rank test over cohorts, with Holm's correction within each column."
    return format_markdown_table(contrasts[["model", "minus"]].assign(**cells)) + note


def _describe_parity_claim(scores: pd.DataFrame, model: str, baselines: list[str]) -> str:
    contrasts = _compute_contrasts(scores, [(model, name) for name in baselines])
    significant_deficits = [
        f"{row['minus']} on {METRIC_TITLES[metric]}"
        for _, row in contrasts.iterrows()
        for metric in METRICS
        if not row[f"{metric}_p"] >= SIGNIFICANCE_LEVEL and (row[metric] > 0) != (metric == "c")
    ]
    conclusion = (
        f"**Does not hold at this scale.** `{model}` is significantly behind {', '.join(significant_deficits)}."
        if significant_deficits
        else f"**Holds at this scale**, in the paper's sense: `{model}` is significantly behind no baseline."
    )
    return f"{conclusion}\n\n{_format_contrasts(contrasts)}"


def _describe_indicator_claim(scores: pd.DataFrame) -> str:
    contrasts = _compute_contrasts(scores, [(f"{loss}-no-indicator", loss) for loss in LOSSES])
    degraded_losses = contrasts[(contrasts["ici"] > 0) & (contrasts["ici_p"] < SIGNIFICANCE_LEVEL)]["minus"].tolist()
    conclusion = (
        "Holds" if len(degraded_losses) == len(LOSSES) else "Holds in part" if degraded_losses else "Does not hold"
    )
    return (
        f"**{conclusion} at this scale.** Without the indicator, the ICI is significantly worse for "
        f"{len(degraded_losses)} of the {len(LOSSES)} losses"
        f"{': ' + ', '.join(degraded_losses) if degraded_losses else ''}.\n\n{_format_contrasts(contrasts)}"
    )


def _describe_equation3_bias(scores: pd.DataFrame) -> str:
    contrasts = _compute_contrasts(
        scores, [("N", "cox"), ("N", "N-no-ipcw"), (EQUATION3_COX_MODEL, "cox"), ("N-no-ipcw", "cox")]
    )
    difference, network_effect, cox_effect, remainder = contrasts["ibs"]
    return (
        "Equation 3 weights events by the inverse censoring curve and also keeps the censored terms, which counts "
        "censoring twice. Its optimum is the true hazard times S(t) / (S(t) + P(censored after t)), so more training "
        f"cannot remove the bias: survival comes out too high. `{EQUATION3_COX_MODEL}` moves Cox's own curves to "
        "that optimum, and `--no-ipcw` trains on the plain likelihood.\n\n"
        f"N's IBS differs from Cox's by {difference:+.4f}. The weights account for {network_effect:+.4f} in the "
        f"network, and for {cox_effect:+.4f} in Cox. The other {remainder:+.4f} remains without them."
        f"\n\n{_format_contrasts(contrasts)}"
    )
