"""`survpfn serve`."""

from typing import Annotated

import typer

from survpfn.app.commands.parameters import (
    AtOption,
    GivenOption,
    LevelOption,
    ModelArgument,
    WithinOption,
    parse_time_options,
)

LOOPBACK = "127.0.0.1"


def run_serve(
    model: ModelArgument,
    at: AtOption = None,
    within: WithinOption = None,
    given: GivenOption = None,
    level: LevelOption = 0.9,
    title: Annotated[str, typer.Option(help="The page's heading; say what the risk is of.")] = "Risk calculator",
    unit: Annotated[str | None, typer.Option(help="The name of the cohort's time unit, such as days.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A further name by which browsers reach it. Repeatable.")
    ] = None,
) -> None:
    """Run a risk calculator in the browser, with a JSON endpoint."""
    times = parse_time_options(at, within)

    from survpfn.app.calculator import server
    from survpfn.app.calculator.calculator import Calculator
    from survpfn.app.calculator.page import CalculatorPage
    from survpfn.app.designs.registry import load_survival_model
    from survpfn.app.prediction.request import PredictionRequest

    fitted_model = load_survival_model(model, "serve")
    calculator = Calculator(fitted_model, PredictionRequest(times, given, bool(within), level=level))
    page = CalculatorPage(calculator, title, unit or fitted_model.notes_.get("unit") or "")
    app = server.create_app(page, [host, *(allow_host or ())])
    if host not in server.LOOPBACK_NAMES:
        typer.echo("Other machines may reach this server, and it has no login or encryption of its own.", err=True)
    server.run_server(app, host, port, lambda url: typer.echo(f"The calculator is at {url} (Ctrl+C stops it)."))
