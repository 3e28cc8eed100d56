"""What a model's time measures, which determines the label of the conditioning time and whether it has a default."""

from dataclasses import dataclass
from typing import Self

from survpfn.app.calculator.fields import FormField, format_number
from survpfn.data.cells.text import normalize_column_name
from survpfn.model.estimator import SurvPFN

BIRTH_WORDS = frozenset({"birth", "birthdate", "born", "dob"})


@dataclass(frozen=True)
class ModelTimeScale:
    is_age: bool
    requires_given: bool  # whether time 0 is not a meaningful default for the conditioning time
    given_field: FormField

    @classmethod
    def from_model(cls, model: SurvPFN) -> Self:
        """Infer the scale from the names of the cohort's outcome columns, which a model fitted in Python lacks."""
        outcome = model.notes_.get("outcome", {})
        entry, origin = outcome.get("entry") or outcome.get("visit"), outcome.get("start")
        if origin:
            is_age = bool(entry and BIRTH_WORDS & _split_words(origin))
        else:
            is_age = bool(entry) and "age" in _split_words(entry) | _split_words(outcome.get("time", ""))
        if not is_age and model.start_ == 0:
            return cls(False, False, FormField("given", "Event-free at", "Where the patient is now", (), "decimal"))
        label, scale_name = "Current age" if is_age else "Event-free at", f"days since {origin}" if origin else entry
        if scale_name and scale_name.casefold() != "age":
            label += f" ({scale_name})"
        hint = "Required. " + "Where the patient is now. " * (not is_age)
        start, end = (format_number(float(f"{time:.4g}")) for time in (model.start_, model.end_))
        hint += f"Cohort: {start} to {end}"
        return cls(is_age, True, FormField("given", label, hint, input_mode="decimal", is_required=True))


def _split_words(column_name: str) -> set[str]:
    return {word.rstrip("0123456789") for word in normalize_column_name(column_name).split()}
