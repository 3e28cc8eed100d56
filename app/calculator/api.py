"""The request and response bodies of the JSON endpoints, which docs/calculator.md describes."""

import json
from dataclasses import asdict
from typing import Any
from urllib.parse import unquote

from survpfn.app.calculator.calculator import Calculator, FieldErrors, SurvivalEstimates
from survpfn.app.calculator.risk_range import RiskRange
from survpfn.common.errors import InputError
from survpfn.common.formats import Record

USAGE = 'Send {"patient": {COLUMN: VALUE, ...}}, with an optional "given" and an optional list "at" or "within".'


def describe_model(calculator: Calculator) -> Record:
    """Return the response body of GET /api/model."""
    model = calculator.model
    columns = [asdict(column) for column in calculator.columns]
    return {
        "columns": columns,
        "causes": calculator.causes,
        "start": model.start_,
        "end": model.end_,
        "given_required": _is_given_required(calculator),
    }


def predict_patient(calculator: Calculator, body: Any) -> Record:
    """Return the response body of POST /api/predict for the parsed JSON `body`."""
    if not isinstance(body, dict) or not isinstance(body.get("patient"), dict):
        raise InputError(USAGE)
    _validate_unicode(body)
    time_keys = [key for key in ("at", "within") if key in body]
    times = body[time_keys[0]] if time_keys else []
    if len(time_keys) > 1 or body.keys() - {"patient", "given", *time_keys} or not isinstance(times, list):
        raise InputError(USAGE)
    elapsed = time_keys == ["within"] if times else calculator.defaults.elapsed
    values = {name: _to_form_text(value) for name, value in body["patient"].items()}
    given, notes = _to_form_text(body.get("given")), []
    if not given and not _is_given_required(calculator):
        given = str(calculator.defaults.given)
        if not calculator.has_default_given:
            notes.append(f'"given" was not sent, so the patient is assumed to be event-free at {given}')
    prediction = calculator.predict(values, given, [*map(_to_form_text, times)], elapsed)
    return {
        "given": prediction.given,
        "level": calculator.defaults.level,
        **_serialize_estimates(prediction.at_times, "within" if elapsed else "at"),
        "curve": _serialize_estimates(prediction.curve, "at"),
        "range": _serialize_range(prediction.risk_range) if prediction.risk_range else None,
        "explanation": {"baseline": prediction.baseline, "shares": prediction.attributions.to_dict()},
        "notes": prediction.notes + notes,
    }


def serialize_error(error: InputError) -> Record:
    """Return the response body for an invalid request."""
    if not isinstance(error, FieldErrors):
        return {"error": str(error)}
    return {"error": str(error), "fields": {unquote(key): message for key, message in error.messages.items()}}


def _is_given_required(calculator: Calculator) -> bool:
    """Return whether a request needs "given": the default would predict for a patient of the cohort's lowest age."""
    return calculator.time_scale.is_age and not calculator.has_default_given


def _validate_unicode(body: Record) -> None:
    try:
        json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError("A string contains a lone surrogate (U+D800 to U+DFFF). Send valid Unicode.") from None


def _serialize_range(risk_range: RiskRange) -> Record:
    bounds = {name: values.tolist() for name, values in risk_range.at_times._asdict().items()}
    return bounds | {"columns": risk_range.by_column}


def _serialize_estimates(estimates: SurvivalEstimates, times_key: str) -> Record:
    return {
        times_key: estimates.times.tolist(),
        "survival": estimates.survival.tolist(),
        "lower": estimates.lower.tolist(),
        "upper": estimates.upper.tolist(),
        "incidence": {cause: values.tolist() for cause, values in estimates.incidence.items()},
    }


def _to_form_text(value: Any) -> str:
    """Return a JSON scalar as the equivalent text of a form field."""
    if isinstance(value, list | dict):
        json_type = "an array" if isinstance(value, list) else "an object"
        raise InputError(f"A value must be a number, a string, true, false or null, got {json_type}.")
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
