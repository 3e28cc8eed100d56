"""`survpfn validate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from survpfn.app.commands.cohort_options import add_cohort_options, read_cohort_and_print_findings
from survpfn.app.commands.parameters import (
    AtOption,
    HoldCovariatesOption,
    NewLevelsOption,
    OutputOption,
    WeightsOption,
    WithinOption,
    get_weights_path,
    is_model_argument,
    parse_time_or_column,
    parse_times,
)
from survpfn.common.commands import Device
from survpfn.common.errors import InputError
from survpfn.common.overwrite import check_outputs, require_suffix
from survpfn.data.cohort.options import CohortOptions


def _create_column_option(help_text: str) -> Any:
    return typer.Option(metavar="COL", help=f"{help_text} Repeatable.")


@add_cohort_options
def run_validate(
    source: Annotated[Path, typer.Argument(metavar="COHORT_OR_MODEL", help="A cohort file, or a model from `fit`.")],
    options: CohortOptions,
    out: OutputOption,
    at: AtOption = None,
    within: WithinOption = None,
    given: Annotated[
        str | None, typer.Option(metavar="T|COL", help="Test given no event by this time, or by each row's own.")
    ] = None,
    external: Annotated[Path | None, typer.Option(help="Test on this cohort, in place of folds.")] = None,
    new_levels: NewLevelsOption = None,
    temporal: Annotated[str | None, typer.Option(metavar="COL", help="Test on the latest 30% by this column.")] = None,
    compare: Annotated[
        list[str] | None, _create_column_option("An existing score, such as a stage, as a rival.")
    ] = None,
    predicted_risk: Annotated[
        list[str] | None, _create_column_option("Risks by the last time of --at, scored without refitting.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="P", help="Also report net benefit at this risk, such as 0.2.")
    ] = None,
    censoring_weights: Annotated[
        str, typer.Option(metavar="METHOD", help="covariates, or kaplan-meier for one censoring curve.")
    ] = "covariates",
    subgroup: Annotated[list[str] | None, _create_column_option("Also score each of its groups.")] = None,
    unit: Annotated[str | None, typer.Option(metavar="WORD", help="What times count, such as days.")] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="DIRECTORY", help="Also write figures for print, and tables as CSV.")
    ] = None,
    hold_covariates: HoldCovariatesOption = False,
    weights: WeightsOption = None,
    device: Device = "auto",
) -> None:
    """Test on held-out rows, beside Cox models and a forest. Writes an HTML page, and JSON beside it."""
    require_suffix(out, (".html", ".htm"))
    json_path, inputs, times = out.with_suffix(".json"), [source, external, get_weights_path(weights)], parse_times(at)
    check_outputs([out, json_path], inputs)
    if export and export.exists() and not export.is_dir():
        raise InputError(f"--export is {export}, which is a file. Name a directory.")
    cohort = None if is_model_argument(source, options) else read_cohort_and_print_findings(source, options)

    from survpfn.app.report.page import list_export_paths, write_report
    from survpfn.app.report.validation import validate

    check_outputs(list_export_paths(out, export).values() if export else (), inputs)
    report = validate(
        cohort or source,
        times,
        parse_time_or_column(given),
        external,
        temporal,
        weights,
        within=parse_times(within, "--within"),
        compare=compare or (),
        predicted_risk=predicted_risk or (),
        threshold=threshold,
        censoring_weights=censoring_weights,
        subgroup=subgroup or (),
        new_levels=new_levels or (),
        unit=unit,
        hold_covariates=hold_covariates,
        device=device,
        **({} if cohort else asdict(options)),
    )
    write_report(report, out, export)
    external_findings = report["cohort"]["findings"][len(cohort.findings) if cohort else 0 :]
    summary = f"Wrote {out} and {json_path}" + f", with figures and tables in {export}" * bool(export) + "."
    typer.echo("\n".join([*external_findings, *report["verdict"], summary]))
