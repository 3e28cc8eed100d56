"""`survpfn fit`."""

import typer

from survpfn.app.commands.cohort_options import add_cohort_options, read_cohort_and_print_findings
from survpfn.app.commands.parameters import (
    CohortArgument,
    HoldCovariatesOption,
    OutputOption,
    WeightsOption,
    get_weights_path,
    validate_model_output,
)
from survpfn.common.commands import Device
from survpfn.data.cohort.options import CohortOptions


@add_cohort_options
def run_fit(
    cohort: CohortArgument,
    options: CohortOptions,
    out: OutputOption,
    hold_covariates: HoldCovariatesOption = False,
    weights: WeightsOption = None,
    device: Device = "auto",
) -> None:
    """Save a model that holds no patient rows, for `predict`, `validate` and `serve`."""
    validate_model_output(out, [cohort, get_weights_path(weights)])
    source = read_cohort_and_print_findings(cohort, options)

    from survpfn.app.designs.registry import get_adapter
    from survpfn.app.models import FitConfig

    adapter, fit_config = get_adapter(source.design), FitConfig(weights, device, hold_covariates)
    adapter.validate_fit_config(fit_config, source)
    model = adapter.fit_model(source, fit_config)
    model.save(out)
    typer.echo(f"Wrote {out}, which predicts times from {model.start_:g} to {model.end_:g}.")
