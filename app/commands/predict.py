"""`survpfn predict`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from survpfn.app.commands.cohort_options import add_cohort_options, read_cohort_and_print_findings
from survpfn.app.commands.parameters import (
    AtOption,
    HoldCovariatesOption,
    LevelOption,
    OutputOption,
    WeightsOption,
    WithinOption,
    get_weights_path,
    is_model_argument,
    parse_time_options,
    parse_time_or_column,
)
from survpfn.common.commands import Device
from survpfn.common.errors import InputError
from survpfn.common.overwrite import check_outputs, require_suffix
from survpfn.data.cohort.options import CohortOptions


@add_cohort_options
def run_predict(
    source: Annotated[Path, typer.Argument(metavar="COHORT_OR_MODEL", help="A cohort file, or a model from `fit`.")],
    options: CohortOptions,
    out: OutputOption,
    new: Annotated[Path | None, typer.Option(help="Predict this file's rows in place of the cohort's.")] = None,
    at: AtOption = None,
    within: WithinOption = None,
    given: Annotated[
        str | None, typer.Option(metavar="T|COL", help="Predict given no event by this time, or by each row's own.")
    ] = None,
    horizon: Annotated[float | None, typer.Option(help="Of the restricted mean [default: the last time].")] = None,
    level: LevelOption = 0.9,
    explain: Annotated[bool, typer.Option("--explain", help="Add each column's share of the risk.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw one patient to this .png, .svg or .pdf.")] = None,
    patient: Annotated[str | None, typer.Option(metavar="ID", help="Whom --plot draws [default: the first].")] = None,
    state: Annotated[
        str | None, typer.Option(metavar="STATE|COL", help="Multi-state: where new rows are at the start.")
    ] = None,
    entered: Annotated[
        str | None, typer.Option(metavar="T|COL", help="Multi-state: since when [default: the start].")
    ] = None,
    hold_covariates: HoldCovariatesOption = False,
    weights: WeightsOption = None,
    device: Device = "auto",
) -> None:
    """Predict new rows, or each cohort row out of fold. Writes .csv, .tsv, .xlsx or .parquet."""
    from survpfn.app.outputs import TABLE_SUFFIXES, write_table
    from survpfn.app.prediction.request import PredictionRequest

    check_outputs([out, plot], [source, new, get_weights_path(weights)])
    require_suffix(out, TABLE_SUFFIXES)
    require_suffix(plot, (".png", ".svg", ".pdf"))
    if patient and not plot:
        raise InputError(f"--patient {patient} selects the row to plot, so it requires --plot FILE.")
    times = parse_time_options(at, within)
    given_time, entered_time = parse_time_or_column(given), parse_time_or_column(entered)
    request = PredictionRequest(times, given_time, bool(within), horizon, level, explain, state, entered_time)
    cohort = None if is_model_argument(source, options) else read_cohort_and_print_findings(source, options)
    if not cohort and (not new or weights or hold_covariates):
        raise InputError(
            f"{source} is a model file, which is already fitted and holds no rows. "
            "Pass it with --new FILE, and with no --weights or --hold-covariates."
        )

    from survpfn.app.designs.registry import get_adapter, load_model
    from survpfn.app.models import FitConfig
    from survpfn.app.prediction.new_rows import predict_new_rows, resolve_model_request
    from survpfn.app.prediction.out_of_fold import (
        concatenate_in_file_order,
        predict_out_of_fold,
        resolve_cohort_request,
    )
    from survpfn.app.prediction.table import save_patient_plot

    fit_config = FitConfig(weights, device, hold_covariates)
    if cohort:
        get_adapter(cohort.design).validate_fit_config(fit_config, cohort)
    if new:
        model = get_adapter(cohort.design).fit_model(cohort, fit_config) if cohort else load_model(source, device)
        request = resolve_model_request(request, model)
        # With a cohort file, --sheet and --where apply to it and not to the new file.
        new_options = replace(options, sheet=None, where=()) if cohort else options
        batches = predict_new_rows(model, new, new_options, request)
    elif cohort:
        request = resolve_cohort_request(request, cohort)
        batches = iter(predict_out_of_fold(cohort, fit_config, request))
    if plot:
        batches = save_patient_plot(batches, request, patient, plot)
    tables = (batch.table for batch in batches)
    row_count = write_table(tables if new else concatenate_in_file_order(tables), out)
    typer.echo(
        f"Wrote {row_count} {'' if new else 'out-of-fold '}predictions to {out}" + f", and {plot}" * bool(plot) + "."
    )
