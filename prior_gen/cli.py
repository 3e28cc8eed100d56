"""The `prior_gen` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from survpfn.common.commands import Scheduler, StoreUrl, Workers, create_cli_app

app = create_cli_app("Generate, inspect and verify stores of synthetic survival tasks.")


@app.command("generate")
def run_generate(
    store: StoreUrl,
    tasks: Annotated[int, typer.Option(help="Training tasks, rounded up to a multiple of the shard size.")],
    prior: Literal["default", "paper"] = "default",
    seed: int = 0,
    workers: Workers = None,
    scheduler: Scheduler = None,
    slurm_jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Run the workers in this many SLURM jobs, set up by Dask's jobqueue.slurm."),
    ] = None,
    preset: Annotated[Literal["cpu", "gpu"], typer.Option(help="gpu: groups large enough for a GPU.")] = "cpu",
    shard_tasks: Annotated[int | None, typer.Option(help="Tasks per shard [default: the preset's].")] = None,
    group_tasks: Annotated[int | None, typer.Option(help="Maximum tasks per shape [default: the preset's].")] = None,
    max_rows: Annotated[int | None, typer.Option(help="Maximum rows per task.")] = None,
    columns: Annotated[int | None, typer.Option(help="Give every task this many columns.")] = None,
) -> None:
    """Generate a store. Run it again to resume, repair or extend one."""
    from survpfn.prior_gen.config import GPU_PRESET, PriorConfig
    from survpfn.prior_gen.generate import generate

    size_options = {"shard_tasks": shard_tasks, "group_tasks": group_tasks}
    preset_sizes = GPU_PRESET[prior] if preset == "gpu" else {}
    sizes = preset_sizes | {name: size for name, size in size_options.items() if size is not None}
    config = PriorConfig(prior, seed, max_rows=max_rows, columns=columns, **sizes)
    summary = generate(store, tasks, config, workers, scheduler, slurm_jobs)
    typer.echo(
        f"{store} holds {summary.task_count:,} training tasks and one held-out shard "
        f"({summary.written_shard_count} shards written, {summary.reused_shard_count} already whole)."
    )


@app.command("inspect")
def run_inspect(
    store: StoreUrl,
    plot: Annotated[Path | None, typer.Option(help="Plot the store, or the task, to this image file.")] = None,
    task: Annotated[int | None, typer.Option(help="Show the task with this zero-based index.")] = None,
    export: Annotated[Path | None, typer.Option(help="Write the task and its true curves as CSV.")] = None,
    real: Annotated[bool, typer.Option("--real", help="Compare the store with SurvSet's cohorts.")] = False,
    sample: Annotated[int, typer.Option(min=1, help="The number of tasks to summarize.")] = 512,
) -> None:
    """Summarize a store, or show one task."""
    from survpfn.common.errors import InputError
    from survpfn.common.overwrite import check_outputs
    from survpfn.data.store.store import Store
    from survpfn.prior_gen.inspection import inspect_store, inspect_task

    task_store = Store.open(store)
    check_outputs([plot, export], [task_store.location.local_path])
    if task is not None:
        typer.echo(inspect_task(task_store, task, plot, export))
    elif export:
        raise InputError(f"--export {export} writes one task and requires --task INDEX, which was not given.")
    else:
        typer.echo(inspect_store(task_store, sample, real, plot))


@app.command("verify")
def run_verify(store: StoreUrl) -> None:
    """Check every file of a store against its checksum."""
    from survpfn.prior_gen.integrity import verify_store

    verified_store = verify_store(store)
    typer.echo(
        f"{store} is whole: {verified_store.task_count:,} training tasks in {verified_store.shard_count} shards."
    )


@app.command("salvage")
def run_salvage(
    store: StoreUrl, new_store: Annotated[str, typer.Argument(help="An empty directory or fsspec URL.")]
) -> None:
    """Copy the valid shards of a store that `generate` cannot repair into a new store."""
    from survpfn.prior_gen.integrity import salvage_store

    task_count = salvage_store(store, new_store).task_count
    typer.echo(f"{new_store} holds {task_count:,} training tasks and one held-out shard. {store} is unchanged.")
