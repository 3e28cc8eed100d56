"""The options for reading a cohort file. Field names are the command-line options, and keys in model files."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from survpfn.common.errors import InputError
from survpfn.data.designs.study_design import DEFAULT_DESIGN, DESIGN_OPTIONS, StudyDesign


def format_option_name(field_name: str) -> str:
    """Return the command-line spelling of a field: "--event-is" for "event_is", "--from" for "from_"."""
    return "--" + field_name.rstrip("_").replace("_", "-")


def format_cli_option(field_name: str, *values: object) -> str:
    """Return the option repeated once per value, quoted for a shell."""
    return " ".join(f"{format_option_name(field_name)} {shlex.quote(str(value))}" for value in values)


def _define_option(metavar: str | None, help_text: str, default: object = None) -> Any:
    """Return a dataclass field from which the commands build an option. A default of () makes it repeatable."""
    return field(default=default, metadata={"metavar": metavar, "help": help_text})


@dataclass(frozen=True, kw_only=True)
class CohortOptions:
    time: str | None = _define_option("COL", "Time to the event or to the end of follow-up.")
    event: str | None = _define_option("COL", "What happened then.")
    start: str | None = _define_option("COL", "The date when follow-up began; with --end, in place of --time.")
    end: str | None = _define_option("COL", "The date of the event or of last contact.")
    time_if_censored: str | None = _define_option(
        "COL", "The time of rows without an event, if it has a column of its own."
    )
    end_if_censored: str | None = _define_option(
        "COL|DATE", "The last date of rows without an event: a column, or one date for all."
    )
    entry: str | None = _define_option("COL", "When the row came under observation, or its interval began.")
    id: str | None = _define_option("COL", "The subject's identifier.")
    group: str | None = _define_option("COL", "Keep rows with one value in one fold, such as a centre or a family.")
    case_weight: str | None = _define_option("COL", "Sampling weights, as of a case-cohort study or a survey.")
    frequency_weight: str | None = _define_option("COL", "The number of identical units that each row represents.")
    visit: str | None = _define_option(
        "COL", "The time of each visit, where a row is a visit and repeats its subject's outcome."
    )
    recurrent: bool = _define_option(
        None, "The event can recur; --competing names what ends follow-up for good.", default=False
    )
    terminal_event: str | None = _define_option(
        "COL", "With --recurrent: a flag for the event that ends follow-up, such as death."
    )
    from_: str | None = _define_option(
        "COL", "Multi-state: the state of each stay. --event is then the state that it led to."
    )
    lower: str | None = _define_option("COL", "Interval censoring: the last time known to be free of the event.")
    upper: str | None = _define_option(
        "COL", "Interval censoring: the first time known to be after it; empty if never."
    )
    event_is: Sequence[str] = _define_option("VALUE", "The label of the event of interest. Repeatable.", default=())
    competing: Sequence[str] = _define_option(
        "VALUE", "The label of an event that rules it out. Repeatable.", default=()
    )
    censored_is: Sequence[str] = _define_option(
        "VALUE", "A label that means censored; '' is the empty cell. Repeatable.", default=()
    )
    where: Sequence[str] = _define_option("COL=VALUE", "Use only the rows with this value. Repeatable.", default=())
    missing: Sequence[str] = _define_option(
        "[COL=]VALUE", "A code that means missing, in one column or in all. Repeatable.", default=()
    )
    drop: Sequence[str] = _define_option("COL", "Do not model this column. Repeatable.", default=())
    keep: Sequence[str] = _define_option("COL", "Model this column although the audit objects. Repeatable.", default=())
    categorical: Sequence[str] = _define_option("COL", "Read this column as labels. Repeatable.", default=())
    sheet: str | None = _define_option("NAME", "The Excel sheet, R object or file in a zip archive.")
    decimal: str | None = _define_option("MARK", "The decimal mark, . or , where the file leaves it open.")
    dates: str | None = _define_option("ORDER", "dmy or mdy, where the file leaves it open.")

    def __post_init__(self) -> None:
        for option in fields(self):
            if option.default == ():  # a repeatable option also accepts a scalar
                value = getattr(self, option.name)
                values = [value] if isinstance(value, str | int | float) else value or ()
                object.__setattr__(self, option.name, tuple(map(str, values)))
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be '.' or ',', got {self.decimal!r}.")
        if self.dates not in (None, "dmy", "mdy"):
            raise InputError(f"--dates must be dmy or mdy, got {self.dates!r}.")
        if malformed := [condition for condition in self.where if "=" not in condition]:
            raise InputError(f"--where must have the form COL=VALUE, got {malformed[0]!r}.")

    @property
    def design(self) -> StudyDesign:
        """The design that the options select. Raises `InputError` if they select several."""
        selected: dict[StudyDesign, str] = {}
        for name, design in DESIGN_OPTIONS.items():
            if getattr(self, name):
                selected.setdefault(design, format_option_name(name))
        if len(selected) > 1:
            raise InputError(f"{' with '.join(selected.values())} is not supported. Choose one study design.")
        return next(iter(selected), DEFAULT_DESIGN)

    @property
    def specifies_outcome(self) -> bool:
        """Whether any outcome column is named, as for a cohort and unlike for rows to predict."""
        return any((self.event, self.time, self.end, self.lower, self.upper))

    @property
    def outcome_columns(self) -> list[str]:
        """The columns that are named as parts of the outcome, starting with the event column."""
        names = [self.event, self.time, self.start, self.end, self.entry, self.visit, self.from_]
        names += [self.lower, self.upper, self.terminal_event, self.case_weight, self.frequency_weight]
        return [name for name in names if name]

    @property
    def exit_column(self) -> str:
        """The column with the time or date at which each row's follow-up ends."""
        return str(self.time or self.end or self.upper)

    @property
    def censoring_time_field(self) -> str:
        """The name of the field that can supply the exit times of censored rows."""
        return "time_if_censored" if self.time else "end_if_censored"

    def validate_time_options(self) -> None:
        """Raise `InputError` unless the options specify one exit time and a way to tell events from censoring."""
        time_options = [format_option_name(name) for name in ("time", "start", "end") if getattr(self, name)]
        if time_options not in (["--time"], ["--start", "--end"]):
            raise InputError(
                "The outcome requires --event COL, with either --time COL or --start COL --end COL; "
                f"got {' and '.join(time_options) or 'no time option'}."
            )
        if self.end_if_censored if self.time else self.time_if_censored:
            raise InputError("--time-if-censored requires --time, and --end-if-censored requires --start and --end.")
        if not self.event and not getattr(self, self.censoring_time_field):
            exit_cell, value_kind = ("time", "time") if self.time else ("end date", "date")
            raise InputError(
                f"Name the status column with --event COL. If there is none, and an empty {exit_cell} means still "
                f"active, pass {format_option_name(self.censoring_time_field)} with the column or the {value_kind} "
                "of the last "
                "follow-up."
            )
