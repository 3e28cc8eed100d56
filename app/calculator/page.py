"""The calculator's page: a form that is rendered on the server, so it needs no script and puts no value in a URL."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from survpfn.app.calculator.calculator import Calculator, FieldErrors, PatientPrediction
from survpfn.app.calculator.chart import RiskChart, compute_bar_layout
from survpfn.app.calculator.fields import FormField, format_number, get_field_key
from survpfn.app.prediction.explanation import build_attribution_bars, format_percent, format_percentage_points

TEMPLATES = Environment(
    loader=PackageLoader("survpfn.app.calculator", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
TEMPLATES.filters |= {"percent": format_percent, "percentage_points": format_percentage_points, "number": format_number}
# Hidden inputs with this prefix carry the last valid form, so that the server keeps no state between requests.
PREVIOUS_PREFIX = "previous."


@dataclass(frozen=True)
class CalculatorPage:
    calculator: Calculator
    title: str
    unit: str

    @property
    def times_key(self) -> str:
        """The name of the input that holds the prediction times."""
        return "within" if self.calculator.defaults.elapsed else "at"

    @property
    def field_keys(self) -> list[str]:
        """The names of the visible inputs."""
        return [*(get_field_key(column.name) for column in self.calculator.columns), "given", self.times_key]

    def render_empty_form(self) -> str:
        """Return the page with the default times and no patient."""
        defaults = self.calculator.defaults
        given = format_number(float(defaults.given or 0)) if self.calculator.has_default_given else ""
        form = {"given": given, self.times_key: "; ".join(map(format_number, defaults.times))}
        return self._render_template(form, {}, {})

    def render_submission(self, submitted: Mapping[str, str]) -> tuple[str, bool]:
        """Return the page for a `submitted` form, and whether all of its values are valid."""
        form = {key: submitted.get(key, "").strip() for key in self.field_keys}
        previous_form = {key: submitted[PREVIOUS_PREFIX + key] for key in form if PREVIOUS_PREFIX + key in submitted}
        try:
            prediction = self._predict_form(form)
        except FieldErrors as errors:
            return self._render_template(form, errors.messages, previous_form), False
        previous = None
        if previous_form.keys() == form.keys() and previous_form != form:
            with suppress(FieldErrors):  # the page may have been rendered for an earlier model with the same columns
                previous = self._predict_form(previous_form)
        return self._render_template(form, {}, previous_form, prediction, previous), True

    def _predict_form(self, form: Mapping[str, str]) -> PatientPrediction:
        values = {column.name: form[get_field_key(column.name)] for column in self.calculator.columns}
        return self.calculator.predict(values, form["given"], form[self.times_key], self.times_key == "within")

    def _render_template(
        self,
        form: Mapping[str, str],
        errors: dict[str, str],
        previous_form: Mapping[str, str],
        prediction: PatientPrediction | None = None,
        previous: PatientPrediction | None = None,
    ) -> str:
        calculator, time_scale = self.calculator, self.calculator.time_scale
        patient_fields = [FormField.from_column(column) for column in calculator.columns]
        times_label = "Risk within" if calculator.defaults.elapsed else "Risk by" + " age" * time_scale.is_age
        time_fields = [FormField(self.times_key, times_label, "Put ; between times")]
        if time_scale.is_age:
            patient_fields.insert(0, time_scale.given_field)
        else:
            time_fields.append(time_scale.given_field)
        last_valid_form = form if prediction else previous_form
        charts = {}
        if prediction:
            bars = build_attribution_bars(prediction.attributions, prediction.patient)
            zero_x, extents = compute_bar_layout(bars)
            chart = RiskChart.from_prediction(prediction)
            charts = {"chart": chart, "zero_x": zero_x, "bars": list(zip(bars, extents, strict=True))}
        return TEMPLATES.get_template("page.html.jinja").render(
            title=self.title,
            unit=self.unit,
            level=f"{100 * calculator.defaults.level:g}%",
            causes=calculator.causes,
            patient_fields=patient_fields,
            time_fields=time_fields,
            form=form,
            errors=errors,
            first_invalid_key=next((field.key for field in patient_fields + time_fields if field.key in errors), None),
            prediction=prediction,
            previous=previous,
            previous_form=previous_form,
            hidden_values={PREVIOUS_PREFIX + key: text for key, text in last_valid_form.items()},
            is_age=time_scale.is_age,
            **charts,
        )
