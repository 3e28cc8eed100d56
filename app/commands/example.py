"""`survpfn example`."""

from functools import partial
from typing import Annotated, Literal, get_args

import typer

from survpfn.app.commands.parameters import OutputOption
from survpfn.common.overwrite import check_outputs, require_suffix

ExampleName = Literal["rotterdam", "gbsg", "pbcseq", "nwtco", "flchain", "cgd", "colon", "bcdeter"]


def run_example(
    name: Annotated[ExampleName, typer.Argument(metavar="|".join(get_args(ExampleName)))], out: OutputOption
) -> None:
    """Write one of the docs' public cohorts to a file."""
    from survpfn.app.outputs import TABLE_SUFFIXES, write_table
    from survpfn.data.datasets.examples import CREDITS, SOURCE, STUDY_TABLES, load_example_cohort

    check_outputs([out], [])
    require_suffix(out, TABLE_SUFFIXES)
    load_table, credit = STUDY_TABLES.get(name) or (partial(load_example_cohort, name), f"{CREDITS[name]}\n{SOURCE}")
    typer.echo(f"Wrote {write_table(load_table(), out)} rows to {out}.\n{credit}")
