"""`survpfn recalibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from survpfn.app.commands.cohort_options import add_cohort_options
from survpfn.app.commands.parameters import ModelArgument, NewLevelsOption, OutputOption, validate_model_output
from survpfn.common.commands import Device
from survpfn.data.cohort.options import CohortOptions


@add_cohort_options
def run_recalibrate(
    model: ModelArgument,
    sample: Annotated[Path, typer.Argument(metavar="SAMPLE", help="Patients of the new population, with outcomes.")],
    options: CohortOptions,
    out: OutputOption,
    new_levels: NewLevelsOption = None,
    device: Device = "auto",
) -> None:
    """Save a copy of a model, with its baseline and slope adjusted to a new population."""
    validate_model_output(out, [model, sample])

    from survpfn.app.designs.registry import load_survival_model
    from survpfn.app.external import read_external_cohort, validate_cause_codes, validate_time_unit
    from survpfn.app.models import get_cause_names

    original_model = load_survival_model(model, "recalibrate", device)
    source = read_external_cohort(original_model, sample, options, new_levels or ())
    typer.echo("\n".join(source.findings))
    validate_cause_codes(original_model, source)
    validate_time_unit(original_model, source)
    recalibrated = original_model.recalibrate(source.x, source.validated_y, source.fit_arguments.get("entry"))
    recalibrated.save(out)
    for name, slope in zip(get_cause_names(recalibrated), recalibrated.calibration_slope_.values(), strict=True):
        typer.echo(f"Calibration slope for {name!r}: {slope:.2f}.")
    typer.echo(f"Wrote {out}. Validate it on patients who were not in {sample}.")
