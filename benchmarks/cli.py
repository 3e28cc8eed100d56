"""The `survpfn benchmark` command."""

from typing import Annotated

import typer

from survpfn.common.commands import create_cli_app
from survpfn.common.errors import RunError

app = create_cli_app("Measure speed, memory and known-truth accuracy on this machine.")


@app.command("speed")
def benchmark_speed(
    part: Annotated[
        list[str] | None,
        typer.Argument(
            help="commands, fit, memory, peers, large, designs, patient, suites, generation, scheduling, training or "
            "all [default: the first four]."
        ),
    ] = None,
    peer: Annotated[
        str | None, typer.Option(help="module:function to time in `peers` too, as f(x, time, event, new_x, times).")
    ] = None,
) -> None:
    """Print a Markdown table of run times and peak memory, with those of reference libraries."""
    from survpfn.benchmarks.speed.table import FAILED, generate_speed_rows

    failure_count = 0
    for row in generate_speed_rows(part or (), peer):
        typer.echo(f"| {' | '.join(row)} |")
        failure_count += row.result == FAILED
    if failure_count:
        raise RunError(f"{failure_count} of the measurements failed. The table contains their error messages.")


@app.command("gpu")
def benchmark_gpu(
    training: Annotated[bool, typer.Option(help="Train and resume each recipe.")] = True,
    inference: Annotated[bool, typer.Option(help="Time fit and predict on both devices.")] = True,
) -> None:
    """Run on the GPU, compare with the CPU, and print speed and memory."""
    from survpfn.benchmarks.gpu import check_gpu

    for line in check_gpu(training, inference):
        typer.echo(line)


@app.command("truth")
def benchmark_truth(
    scenario: Annotated[
        list[str] | None, typer.Argument(help="Names from the first table, or `small` for the second [default: all].")
    ] = None,
    weights: Annotated[str | None, typer.Option(help="A run directory or weights file [default: shipped].")] = None,
    replicates: Annotated[int, typer.Option(min=1)] = 32,
    seed: Annotated[int, typer.Option(min=0)] = 1,
) -> None:
    """Score the weights on simulated cohorts with known truth, against Cox, splines, a forest and boosting."""
    from survpfn.benchmarks.truth.scoring import generate_scenario_rows
    from survpfn.benchmarks.truth.small_cohorts import SmallCohortBenchmark, build_small_cohort_table
    from survpfn.common.markdown import format_markdown_table

    names = [name for name in scenario or () if name != "small"]
    for row in generate_scenario_rows(names, replicates, seed, weights) if names or not scenario else ():
        typer.echo(f"| {' | '.join(row)} |")
    if not scenario or "small" in scenario:
        typer.echo(
            "\n" + format_markdown_table(build_small_cohort_table(SmallCohortBenchmark(weights, replicates, seed)))
        )


@app.command("designs")
def benchmark_designs(
    design: Annotated[
        list[str] | None,
        typer.Argument(help="visits, sampled, own_start, recurrent, multi_state or interval [default: all]."),
    ] = None,
    replicates: Annotated[int, typer.Option(min=1, help="The number of replicates of each simulation.")] = 20,
) -> None:
    """Score each study design on known truth, against a nonparametric estimator, and on a public study."""
    from survpfn.benchmarks.designs.tables import DESIGN_NAMES, generate_design_tables
    from survpfn.common.markdown import format_markdown_table

    for table in generate_design_tables(design or DESIGN_NAMES, replicates):
        typer.echo(format_markdown_table(table) + "\n")
