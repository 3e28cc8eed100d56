"""The parameters that several commands share, and their parsing and validation."""

import math
from pathlib import Path
from typing import Annotated

import typer

from survpfn.common.errors import InputError
from survpfn.common.overwrite import check_outputs
from survpfn.data.cohort.options import CohortOptions

CohortArgument = Annotated[Path, typer.Argument(metavar="COHORT", help="CSV, TSV, Excel, Parquet, Stata, SPSS or SAS.")]
ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model from `fit`.")]
OutputOption = Annotated[Path, typer.Option("-o", "--out", help="The file to write.")]
AtOption = Annotated[
    str | None, typer.Option(metavar="T1,T2", help="Times, in the cohort's unit [default: three typical].")
]
WithinOption = Annotated[
    str | None, typer.Option(metavar="T1,T2", help="In place of --at: times counted from the start.")
]
LevelOption = Annotated[float, typer.Option(help="Of the intervals.")]
HoldCovariatesOption = Annotated[
    bool, typer.Option("--hold-covariates", help="With visits: predict as if covariates stayed as they are.")
]
NewLevelsOption = Annotated[
    list[str] | None, typer.Option(metavar="COL", help="Its external values are new, and not miscoded. Repeatable.")
]
GivenOption = Annotated[float | None, typer.Option(help="Predict given no event by this time.")]
WeightsOption = Annotated[
    str | None, typer.Option(metavar="PATH", help="A run folder, a weights file, or `paper` [default: shipped].")
]


def is_model_file(path: Path) -> bool:
    """Return whether `path` starts like a safetensors file: an 8-byte header length, then JSON."""
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def is_model_argument(path: Path, options: CohortOptions) -> bool:
    """Return whether to load `path` as a model. A corrupt model then gets a format error, not a request for --event."""
    from survpfn.data.cohort.files import SUFFIXES

    return is_model_file(path) or not (options.specifies_outcome or path.suffix.lower() in SUFFIXES)


def get_weights_path(weights: str | None) -> Path | None:
    """Return the file that --weights reads, for `check_outputs`: "paper" is no path, and a run has other files."""
    if weights is None:
        return None
    from survpfn.model.weights import resolve_weights_path

    return resolve_weights_path(weights)


def validate_model_output(out: Path, inputs: list[Path | str | None]) -> None:
    """Apply `check_outputs`. A model file has no fixed suffix, so an existing `out` must also be a model file."""
    check_outputs([out], inputs)
    if out.resolve().exists() and not is_model_file(out.resolve()):
        raise InputError(f"{out} exists and is not a model file. Choose another name with -o.")


def parse_times(text: str | None, option: str = "--at") -> tuple[float, ...]:
    """Return the comma-separated times in `text`. `option` names it in the error message."""
    try:
        times = tuple(float(part) for part in text.split(",")) if text else ()
    except ValueError:
        times = (math.nan,)
    if not all(0 <= time < math.inf for time in times):
        raise InputError(f"{option} is {text!r}. Expected comma-separated non-negative times, such as 365,730.")
    return times


def parse_time_options(at: str | None, within: str | None) -> tuple[float, ...]:
    if at and within:
        raise InputError(f"Got both --at {at} (counted from 0) and --within {within} (from the start). Choose one.")
    return parse_times(within, "--within") or parse_times(at)


def parse_time_or_column(text: str | None) -> float | str | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text
