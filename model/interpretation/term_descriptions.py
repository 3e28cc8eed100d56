"""English descriptions of the selected thresholds, curves, interactions and time windows."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from survpfn.data.schema import Column, Schema
from survpfn.model.recipe import INDICATOR_FORMS, SelectedTerm, TermComponent


def format_value(column: Column, value: float) -> str:
    """Return `value`, on the scale of `column`, as a date, a boolean or a number of up to 10 digits."""
    if column.kind == "date":
        return str(pd.Timestamp(value, unit="D").date())
    if column.kind == "boolean":
        return str(bool(value))
    return np.format_float_positional(value + 0.0, 10, fractional=False, trim="-")


class TermDescriber:
    """Describes terms in the cohort's units. `to_cohort_times` maps a term's time window to the cohort's scale."""

    def __init__(self, schema: Schema, to_cohort_times: Callable[[np.ndarray], np.ndarray]) -> None:
        self.schema, self.columns, self.to_cohort_times = schema, schema.describe_columns(), to_cohort_times

    def get_column_names(self, term: SelectedTerm) -> list[str]:
        return list(dict.fromkeys(self._get_column(part).name for part in sorted(term.parts)))

    def classify_term(self, term: SelectedTerm) -> str:
        """Return the value of the "kind" column of the effects table."""
        if term.window:
            return "time window"
        if len(self.get_column_names(term)) > 1:
            return "interaction"
        return "threshold" if all(part.form in INDICATOR_FORMS for part in term.parts) else "curve"

    def describe_term(self, term: SelectedTerm) -> str:
        """Return the value of the "description" column of the effects table."""
        conditions = " and ".join(
            self._format_condition(part) for part in sorted(term.parts) if part.form in INDICATOR_FORMS
        )
        continuous_parts = [part for part in term.parts if part.form not in INDICATOR_FORMS]
        names = list(dict.fromkeys(self._get_column(part).name for part in continuous_parts))
        scope = f" where {conditions}" if conditions else ""
        if term.window:
            scope += " from time {:.4g} to {:.4g}".format(*self.to_cohort_times(np.array(term.window)))
        if not continuous_parts:
            return f"The hazard is a further {np.exp(term.log_ratio):.3g} times as high{scope}."
        if len(names) > 1:
            return f"The association with {names[0]} depends on {' and '.join(names[1:])}{scope}."
        knots = [self._format_cut_point(part) for part in continuous_parts if part.form == "bend"]
        is_curved = len(continuous_parts) > 1 or continuous_parts[0].form == "curve"
        shape = f"bends at {' and '.join(knots)}" if knots else "is curved" if is_curved else "has another slope"
        return f"The association with {names[0]} {shape}{scope}."

    def _get_column(self, part: TermComponent) -> Column:
        return self.columns[self.schema.variable_indices[part.column]]

    def _decode_cut_point(self, part: TermComponent) -> float:
        return float(self.schema.centre[part.column] + self.schema.scale[part.column] * part.cut)

    def _format_cut_point(self, part: TermComponent) -> str:
        column = self._get_column(part)
        if column.levels:
            return column.levels[round(part.cut)]
        # Three significant digits of the column's scale, or of a value that is smaller than the scale.
        value, scale = self._decode_cut_point(part), self.schema.scale[part.column]
        decimals = 2 - int(np.floor(np.log10(min(scale, abs(value)) if column.low == 0 and value else scale)))
        return format_value(column, round(value, decimals))

    def _format_condition(self, part: TermComponent) -> str:
        column, is_above = self._get_column(part), part.form == "above"
        if part.form == "missing":
            return f"{column.name} is missing"
        if column.levels:
            return f"{column.name} is {self._format_levels(part, column.levels, is_above)}"
        if not column.is_integer:
            return f"{column.name} {'>' if is_above else '<'} {self._format_cut_point(part)}"
        bound = np.floor(self._decode_cut_point(part)) + is_above
        relation = "is" if bound == (column.high if is_above else column.low) else "≥" if is_above else "≤"
        return f"{column.name} {relation} {format_value(column, bound)}"

    def _format_levels(self, part: TermComponent, levels: tuple[str, ...], is_above: bool) -> str:
        encoded_indices = np.flatnonzero(self.schema.variable_indices == self.schema.variable_indices[part.column])
        if (
            self.schema.factors[self.schema.variable_indices[part.column] - len(self.schema.numeric_names)].form
            == "indicators"
        ):
            return ("" if is_above else "not ") + (*levels, "missing")[part.column - encoded_indices[0]]
        return " or ".join(level for code, level in enumerate(levels) if (code > part.cut) == is_above)
