"""The `train` command."""

from pathlib import Path
from typing import Annotated

import typer

from survpfn.common.commands import Device, StoreUrl, create_cli_app
from survpfn.train.config import LossName, OptimiserName, PresetName, RecipeName, TrainConfig

app = create_cli_app("Pretrain a network on a store of synthetic tasks.")


@app.command("run")
def run_training(
    store: StoreUrl,
    out: Annotated[Path, typer.Option(help="The run's directory. A run that is there is resumed.")],
    recipe: RecipeName = "default",
    preset: Annotated[PresetName, typer.Option(help="gpu: a batch that fills a GPU.")] = "cpu",
    steps: Annotated[int | None, typer.Option(help="Optimiser steps [default: the recipe's].")] = None,
    minutes: Annotated[float | None, typer.Option(help="Train for this long instead.")] = None,
    batch: Annotated[int | None, typer.Option(help="Tasks per step, over all ranks.")] = None,
    init: Annotated[Path | None, typer.Option(help="Start from these weights, or this run's.")] = None,
    loss: Annotated[LossName | None, typer.Option(help="Paper recipe: native or oracle, with ranking.")] = None,
    indicator: Annotated[bool, typer.Option(help="Paper recipe: show which rows are censored.")] = True,
    ipcw: Annotated[bool, typer.Option(help="Paper recipe: weight the native loss's events.")] = True,
    optimiser: Annotated[
        OptimiserName | None, typer.Option(help="Paper recipe: muon suits small runs [default: the recipe's].")
    ] = None,
    learning_rate: float | None = None,
    width: int | None = None,
    depth: int | None = None,
    seed: int = 0,
    lanes: Annotated[int | None, typer.Option(help="Streams of shards [default: the ranks, at least 2].")] = None,
    device: Device = "auto",
    checkpoint_seconds: Annotated[float, typer.Option(min=0, help="Time between checkpoints.")] = 60,
    loader_workers: Annotated[
        int | None, typer.Option(min=0, help="Processes that prepare tasks [default: a GPU's spare cores].")
    ] = None,
    cuda_graphs: Annotated[
        bool, typer.Option("--cuda-graphs", help="Pad tasks to a few shapes, and replay each pass as a CUDA graph.")
    ] = False,
) -> None:
    """Train on a store, or resume. Writes weights, a checkpoint, metrics.csv and loss.png."""
    from survpfn.train.loop import train
    from survpfn.train.ranks import get_world_size

    lanes = max(2, get_world_size()) if lanes is None else lanes
    config = TrainConfig(
        recipe, steps, minutes, batch, learning_rate, width, depth, loss, indicator, ipcw, seed, lanes, optimiser
    )
    log = train(
        store, out, config, init, device, checkpoint_seconds, loader_workers, cuda_graphs=cuda_graphs, preset=preset
    ).log
    first, last = log[0], log[-1]
    typer.echo(
        f"{out}: {last['step']:,} steps on {last['tasks']:,} tasks in {last['seconds']:.0f} s. "
        f"Held-out loss {first['held_out_loss']:.4f} -> {last['held_out_loss']:.4f}. "
        f"Waited for data {last['waiting_share']:.1%} of the time; skipped {last['skipped_batches']} batches."
    )
