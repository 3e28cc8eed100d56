"""The command-line options that build a `CohortOptions`."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from survpfn.data.cohort.options import CohortOptions, format_option_name

if TYPE_CHECKING:
    from survpfn.data.cohort.assemble import CohortFile


def add_cohort_options(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with its `options` parameter replaced by one Typer option per `CohortOptions` field."""

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        values = {field.name: arguments.pop(field.name) for field in fields(CohortOptions)}
        command(options=CohortOptions(**values), **arguments)

    parameters = [parameter for name, parameter in signature(command).parameters.items() if name != "options"]
    for field in fields(CohortOptions):
        value_type = list[str] | None if field.default == () else bool if field.default is False else str | None
        option = typer.Option(format_option_name(field.name), **field.metadata)
        annotation = Annotated[value_type, option]  # type: ignore[valid-type]
        default = False if value_type is bool else None
        parameters.append(Parameter(field.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation))
    wrapper.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def read_cohort_and_print_findings(path: Path, options: CohortOptions) -> CohortFile:
    from survpfn.data.cohort.assemble import read_cohort_file

    source = read_cohort_file(path, options)
    typer.echo("\n".join(source.findings))
    return source
