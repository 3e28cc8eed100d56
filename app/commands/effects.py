"""`survpfn effects`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from survpfn.app.commands.parameters import LevelOption, ModelArgument
from survpfn.common.overwrite import check_outputs, require_suffix

if TYPE_CHECKING:
    import pandas as pd

MAX_PRINTED_RATIOS = 60  # a model of a wide table has thousands
PRINTED_COLUMNS = ["column", "level", "reference", "hazard_ratio", "lower", "upper"]


def run_effects(
    model: ModelArgument,
    out: Annotated[Path | None, typer.Option("-o", "--out", help="Also write them to this table.")] = None,
    level: LevelOption = 0.95,
    horizon: Annotated[
        float | None,
        typer.Option(help="Average each ratio over the events up to this time.", show_default="the end of follow-up"),
    ] = None,
) -> None:
    """List a model's hazard ratios, and the thresholds, time windows and interactions that it found."""
    from survpfn.app.outputs import TABLE_SUFFIXES, write_table

    check_outputs([out], [model])
    require_suffix(out, TABLE_SUFFIXES)

    from survpfn.app.designs.registry import load_survival_model
    from survpfn.app.models import get_cause_names

    fitted_model = load_survival_model(model, "effects")
    table = fitted_model.effects(level, horizon)
    table["cause"] = table["cause"].map(dict(zip(fitted_model.causes_, get_cause_names(fitted_model), strict=True)))
    for cause, cause_rows in table.groupby("cause", sort=False):
        typer.echo(f"Hazard ratios for {cause!r}, with {100 * level:g}% intervals:\n{_format_effects(cause_rows)}\n")
    typer.echo(table.attrs["note"] if len(table) else "The model uses no column.")
    if out:
        write_table(table, out)
        typer.echo(f"Wrote {out}.")


def _format_effects(table: pd.DataFrame) -> str:
    """Return the hazard ratios as a text table, followed by the descriptions of the other terms."""
    is_ratio = table["kind"] == "ratio"
    ratios = table.loc[is_ratio, PRINTED_COLUMNS]
    if table.loc[is_ratio, "shrunk"].any():
        ratios = ratios.assign(shrunk=table.loc[is_ratio, "shrunk"].map({True: "yes", False: "no"}))
    lines = [ratios[:MAX_PRINTED_RATIOS].to_string(index=False, float_format="{:.2f}".format)] * (len(ratios) > 0)
    if len(ratios) > MAX_PRINTED_RATIOS:
        lines.append(f"{len(ratios) - MAX_PRINTED_RATIOS} more are left out here. -o FILE writes them all.")
    for term in table[~is_ratio].itertuples():
        interval = f" The interval is {term.lower:.2f} to {term.upper:.2f}." if math.isfinite(term.lower) else ""
        lines.append(term.description + interval)
    return "\n".join(lines)
