"""Parse one patient's text input and predict from it, for both the page and the JSON endpoint."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass

import numpy as np
import pandas as pd

from survpfn.app.calculator.fields import (
    find_coded_missing_columns,
    format_number,
    get_field_key,
    get_range_note,
    parse_number,
    parse_value,
    split_times,
)
from survpfn.app.calculator.risk_range import RiskRange, compute_risk_range
from survpfn.app.calculator.time_scale import ModelTimeScale
from survpfn.app.models import add_stored_missing_codes, get_cause_names
from survpfn.app.prediction.request import PredictionRequest
from survpfn.common.errors import InputError
from survpfn.data.cells.text import format_list
from survpfn.data.cohort.options import CohortOptions
from survpfn.model.estimator import SurvPFN
from survpfn.model.interpretation.explain import compute_risk_attributions

CURVE_POINTS = 101
MAX_TIMES = 12


class FieldErrors(InputError):
    """All invalid values of one request. `messages` maps each field's key to its error message."""

    def __init__(self, messages: dict[str, str]) -> None:
        super().__init__("Some values cannot be used.")
        self.messages = messages


@dataclass(frozen=True)
class SurvivalEstimates:
    """Arrays of shape (times,)."""

    times: np.ndarray
    survival: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    incidence: dict[str, np.ndarray]  # by cause; empty without competing risks


@dataclass(frozen=True)
class PatientPrediction:
    patient: pd.Series
    given: float
    elapsed: bool  # whether `at_times.times` count from `given`; `curve.times` always count from 0
    at_times: SurvivalEstimates  # at the requested times
    curve: SurvivalEstimates
    risk_range: RiskRange | None  # None if no value is missing
    attributions: pd.Series  # of the first cause's risk by the last requested time
    baseline: float
    notes: list[str]
    field_notes: dict[str, str]  # by field key


class Calculator:
    """A fitted model, with the default start time, prediction times and interval level."""

    def __init__(self, model: SurvPFN, defaults: PredictionRequest) -> None:
        model = copy(model).set_params(check_missing_codes=False)  # out-of-range values get a note beside their field
        self.model, self.columns, self.causes = model, model.schema_.describe_columns(), get_cause_names(model)
        feature_index = {name: index for index, name in enumerate(getattr(model, "feature_names_in_", ()))}
        self.columns.sort(key=lambda column: feature_index.get(column.name, 0))
        self.time_scale = ModelTimeScale.from_model(model)
        self.defaults = defaults.resolve_defaults(model.supported_range, model.typical_times_)
        self.has_default_given = defaults.given is not None or not self.time_scale.requires_given
        self._read_options = add_stored_missing_codes(CohortOptions(), model)
        try:  # invalid defaults fail at startup, not at first use
            self.predict({}, str(self.defaults.given), [], self.defaults.elapsed)
        except FieldErrors as errors:
            raise InputError(" ".join(f"--{key}: {message}" for key, message in errors.messages.items())) from None

    def predict(
        self, values: Mapping[str, str], given: str, times: str | Sequence[str], elapsed: bool
    ) -> PatientPrediction:
        """Return the prediction for `values`, a text per column name, or raise `FieldErrors`.

        An absent or blank value is missing, as is one of the model's --missing codes. `times` is the text of a list,
        or its items. If it is empty it takes the default, as does `given` unless the time scale requires it.
        """
        errors: dict[str, str] = {}
        texts = {name: text.strip() for name, text in values.items()}
        coded_names = find_coded_missing_columns(self.columns, texts, self._read_options)
        x = self._parse_patient(texts | dict.fromkeys(coded_names, ""), errors)
        with _collect_error(errors, "given"):
            start, end = self.model.supported_range(self._parse_given(given))
            with _collect_error(errors, "within" if elapsed else "at"):
                origin = start if elapsed else 0
                items = split_times(times) if isinstance(times, str) else times
                parsed_times = [*map(parse_number, items)] or self.defaults.times
                requested_times = _validate_times(parsed_times, start - origin, end - origin)
        if errors:
            raise FieldErrors(errors)

        absolute_times = np.minimum(requested_times + origin, end)
        attributions, baseline = compute_risk_attributions(
            self.model, x, absolute_times[-1], self.model.causes_[0], start
        )
        grid, patient = np.union1d(np.linspace(start, absolute_times[-1], CURVE_POINTS), absolute_times), x.iloc[0]
        notes = self.model.unfamiliar(x)[0]
        if missing_columns := patient.index[patient.isna()].tolist():
            notes.append(f"not known: {format_list(missing_columns)}")
        field_notes = {
            get_field_key(column.name): note
            for column in self.columns
            if (note := get_range_note(column, patient[column.name]))
        }
        field_notes |= dict.fromkeys(map(get_field_key, coded_names), "This is the cohort's code for not known.")
        return PatientPrediction(
            patient=patient,
            given=start,
            elapsed=elapsed,
            at_times=self._estimate_survival(x, start, absolute_times, requested_times),
            curve=self._estimate_survival(x, start, grid, grid),
            risk_range=compute_risk_range(self.model, x, start, absolute_times, grid, self.defaults.level),
            attributions=attributions.iloc[0],
            baseline=baseline.item(),
            notes=notes,
            field_notes=field_notes,
        )

    def _parse_given(self, text: str) -> float:
        if text:
            return parse_number(text)
        if self.time_scale.requires_given:
            quantity = "current age" if self.time_scale.is_age else "current time"
            raise InputError(f"Enter the patient's {quantity}: the risk depends on it.")
        return float(self.defaults.given or 0)

    def _parse_patient(self, values: Mapping[str, str], errors: dict[str, str]) -> pd.DataFrame:
        """Return a one-row table, and add invalid values to `errors`.

        An unknown column name is an error, because a misspelled column would otherwise be predicted as missing.
        """
        names = {column.name for column in self.columns}
        for name in values.keys() - names - {*self.model.notes_.get("identifiers", ())}:
            if name not in getattr(self.model, "feature_names_in_", ()):
                errors[get_field_key(name)] = "The model has no such column."
        cells = {column.name: parse_value(column, "") for column in self.columns}
        for column in self.columns:
            with _collect_error(errors, get_field_key(column.name)):
                cells[column.name] = parse_value(column, values.get(column.name, ""))
        x = pd.DataFrame([cells])
        unseen_levels = self.model.schema_.find_unseen_levels(x)
        for column in self.columns:
            if column.name in unseen_levels:
                errors[get_field_key(column.name)] = f"Choose one of {format_list(column.levels)}, or leave it blank."
        return x

    def _estimate_survival(
        self, x: pd.DataFrame, start: float, times: np.ndarray, display_times: np.ndarray
    ) -> SurvivalEstimates:
        names = ["survival", "interval", "incidence"]
        outputs = self.model.predict_outputs(x, names, times, start, level=self.defaults.level)
        incidence = dict(zip(self.causes, outputs["incidence"][:, 0], strict=True)) if len(self.causes) > 1 else {}
        lower, upper = outputs["interval"][:, 0]
        return SurvivalEstimates(display_times, outputs["survival"][0], lower, upper, incidence)


@contextmanager
def _collect_error(errors: dict[str, str], key: str) -> Iterator[None]:
    """Suppress an `InputError`, and store its message in `errors[key]`."""
    try:
        yield
    except InputError as error:
        errors[key] = str(error)


def _validate_times(times: Sequence[float], start: float, end: float) -> np.ndarray:
    """Return the sorted distinct `times`, which must be in (`start`, `end`]."""
    if len(times) > MAX_TIMES:
        raise InputError(f"Enter at most {MAX_TIMES} times, not {len(times)}.")
    if not all(start < time <= end for time in times):
        raise InputError(
            f"Enter times after {format_number(start)} and up to {format_number(end)}, where follow-up ends."
        )
    return np.unique(np.array(times, float))
