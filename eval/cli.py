"""The `survpfn eval` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from survpfn.common.commands import Scheduler, Workers, create_cli_app
from survpfn.common.errors import RunError

if TYPE_CHECKING:
    import pandas as pd

app = create_cli_app("Cross-validate models on public cohorts.")
MODEL_HELP = (
    "Repeatable: survpfn, paper, untrained, survpfn_held, a run directory, a weights file, kaplan_meier, cox, "
    "ridge_cox, spline_cox, landmark_cox, forest, residual_forest, rsf, deepsurv, boosting, binsurv, survival_boost, "
    "module:Estimator or binsurv:module:Classifier. The prefix LABEL= sets its name. [default: {}]"
)
# Extra positional arguments are models, so that `--model a b c` is equivalent to repeating the option.
CONTEXT_SETTINGS = {"allow_extra_args": True}
CohortsOption = Annotated[list[str] | None, typer.Option("--cohort", help="Repeatable: only these cohorts.")]
DeviceOption = Annotated[
    str, typer.Option(help="cuda runs SurvPFN on a GPU, with one local worker by default. auto is cpu.")
]


@app.command("run", context_settings=CONTEXT_SETTINGS)
def evaluate_suites(
    context: typer.Context,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The output directory. A rerun resumes, and may add results.")
    ],
    suites: Annotated[
        list[str] | None,
        typer.Option("--suite", help="Repeatable: paper, small, large, wide, all, varying, competing or outside."),
    ] = None,
    models: Annotated[
        list[str] | None, typer.Option("--model", help=MODEL_HELP.format("survpfn, kaplan_meier, cox, forest"))
    ] = None,
    seeds: Annotated[list[int] | None, typer.Option("--seed", help="Repeatable: fold seeds [default: 42].")] = None,
    cohorts: CohortsOption = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    device: DeviceOption = "auto",
) -> None:
    """5-fold cross-validation with Uno's C, IBS and ICI. Writes scores.csv, tables and a figure."""
    from survpfn.eval.run import SCORES_NAME, EvalConfig, run_evaluation
    from survpfn.eval.tables import format_summary_table

    all_models = [*(models or []), *context.args] or EvalConfig.models
    config = EvalConfig(suites or EvalConfig.suites, all_models, seeds or EvalConfig.seeds, cohorts or (), device)
    scores = run_evaluation(config, output_directory, workers, scheduler)
    typer.echo(format_summary_table(scores))
    _raise_if_folds_failed(scores, output_directory / SCORES_NAME)


@app.command("burk", context_settings=CONTEXT_SETTINGS)
def evaluate_burk_benchmark(
    context: typer.Context,
    directory: Annotated[Path, typer.Argument(help="A checkout of slds-lmu/paper_2023_survival_benchmark.")],
    models: Annotated[list[str] | None, typer.Option("--model", help=MODEL_HELP.format("survpfn"))] = None,
    cohorts: CohortsOption = None,
    output_path: Annotated[Path | None, typer.Option("--out", help="A CSV file for each fold's scores.")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    device: DeviceOption = "auto",
) -> None:
    """Rank models among the published learners of Burk et al., on their cohorts, folds and measures."""
    from survpfn.eval.burk import BurkBenchmark, format_ranking_tables

    benchmark = BurkBenchmark.from_directory(directory, cohorts or ())
    all_models = [*(models or []), *context.args] or ["survpfn"]
    scores = benchmark.evaluate_models(all_models, output_path, workers, scheduler, device)
    typer.echo(format_ranking_tables(benchmark.published_scores, scores))
    _raise_if_folds_failed(scores, output_path)


@app.command("study")
def write_study(
    results: Annotated[list[Path], typer.Argument(help="Directories written by `eval run` on the paper suite.")],
    runs_directory: Annotated[Path, typer.Option("--runs", help="The directory that contains each variant's run.")],
    page_path: Annotated[
        Path, typer.Option("--out", help="The Markdown page to write. Its figure goes in the same directory.")
    ],
) -> None:
    """Compare the reproduction of the paper with the paper's published results."""
    from survpfn.eval.study import write_study_page

    write_study_page(results, runs_directory, page_path)
    typer.echo(f"Wrote {page_path}.")


def _raise_if_folds_failed(scores: pd.DataFrame, scores_path: Path | None) -> None:
    if len(failures := scores[scores["error"] != ""]):
        first = failures.iloc[0]
        raise RunError(
            f"{len(failures)} folds failed{f'; {scores_path} lists them' if scores_path else ''}. "
            f"The first was {first['model']} on {first['cohort']}: {first['error']}"
        )
