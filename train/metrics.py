"""A run's metrics log: its table and plot, and the divergence test on its held-out loss."""

from pathlib import Path

import pandas as pd

from survpfn.common.atomic import write_atomically
from survpfn.common.figures import create_panels, save_figure
from survpfn.common.formats import Record

TABLE_NAME, PLOT_NAME = "metrics.csv", "loss.png"
COLUMNS = ["step", "tasks", "seconds", "training_loss", "held_out_loss", "skipped_batches", "waiting_share"]
# The allowed relative increase over the best loss. The weights are noisy until the learning rate has decayed.
RUNNING_TOLERANCE, FINAL_TOLERANCE = 1.0, 0.25
# The paper's loss is a log density and may cross zero, so its tolerance is relative to at least one nat.
MIN_LOSS_SCALE = {"default": 0.0, "paper": 1.0}


def write_metrics(run_directory: Path, log: list[Record]) -> None:
    table = pd.DataFrame(log)[COLUMNS]
    write_atomically(run_directory / TABLE_NAME, table.to_csv(index=False))
    figure, (axes,) = create_panels(size=(6, 3.6))
    axes.plot(table["tasks"], table["training_loss"].astype(float), ".-", label="training")
    axes.plot(table["tasks"], table["held_out_loss"], ".-", label="held out")
    axes.set(xlabel="Tasks seen", ylabel="Loss")
    axes.legend(frameon=False)
    save_figure(figure, run_directory / PLOT_NAME)


def has_diverged(loss: float, best_loss: float, recipe: str, finished: bool) -> bool:
    tolerance = (FINAL_TOLERANCE if finished else RUNNING_TOLERANCE) * max(abs(best_loss), MIN_LOSS_SCALE[recipe])
    return not loss <= best_loss + tolerance  # also True for NaN
