"""Each model's performance measures, and SurvPFN's difference from each baseline model, with intervals."""

from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

import numpy as np

from survpfn.app.report.assessment import SURVPFN_NAME, Measure
from survpfn.app.report.first_event import label_null_model
from survpfn.app.report.resampling import Estimate, compare_with_reference, compute_estimate
from survpfn.app.report.sections.base import Report, ReportContext, ReportSection, TableRow

MIN_DECIMALS, MAX_DECIMALS = 3, 6
# Similar models can differ significantly by amounts that change no decision, and that a refit would reverse.
RANKING_MARGIN = 0.005  # in C or AUC
RELATIVE_LOSS_MARGIN = 0.01  # as a fraction of the baseline model's loss

TEMPLATE = """
<h2>Performance on held-out rows</h2>
{% set compared = scores|selectattr("differences")|list -%}
{% set names = compared|map(attribute="measure")|unique|list -%}
<p>{% if "C" in names %}{{ names|select("in", ("C", "Harrell's C", "AUC"))|join(", ") }}: \
how well patients are ranked; 0.5 is chance, and higher is better.{% endif %}
{% if "Scaled Brier" in names %}Scaled Brier: the share of a constant prediction's error that is removed.{% endif %}
{% if "Net benefit" in names|join %}Net benefit: true positives per patient, less false positives weighted by the \
odds of the threshold.{% endif %}
{{ compared|rejectattr("higher_is_better")|map(attribute="measure")|unique|join(" and ") }}: \
the error of the predictions; lower is better. Ranges are 95% intervals.</p>
{{ render_score_table(compared, "Performance of each model.") }}
<p>SurvPFN minus each other model. A cell is marked where its interval excludes zero and the difference is large \
enough to matter; the marks are not corrected for the number of cells.</p>
<div class="scroll"><table class="numbers"><caption>Paired differences from each other model.</caption>
<tr><th>Measure</th>{% for model in compared[0].differences %}\
<th>minus {{ format_model_name(model) }}</th>{% endfor %}</tr>
{% for score in compared %}<tr><th>{{ format_measure(score) }}</th>\
{% for model, difference in score.differences.items() %}
{%- set label = ("", "better", "worse")[classify_difference(score, model)] -%}
<td class="{{ label }}">{{ format_estimate(difference, "%+." ~ get_decimal_count(score) ~ "f") }}\
{% if label %}<small>SurvPFN {{ label }}</small>{% endif %}</td>{% endfor %}</tr>
{% endfor %}</table></div>
"""


class MeasureSummary(TypedDict):
    measure: str
    time: float
    overall: bool  # whether it summarises all times up to `time`
    higher_is_better: bool | None  # None for a calibration measure, on which models are not compared
    scored: int  # the number of subjects
    models: dict[str, Estimate]
    differences: dict[str, Estimate]  # SurvPFN minus each baseline model


class ScoresSection(ReportSection[list[MeasureSummary]]):
    key = "scores"
    template = TEMPLATE
    table_names = (key,)

    def compute_result(self, context: ReportContext) -> list[MeasureSummary]:
        measures = context.assessment.compute_report_measures(context.bootstrap_weights)
        return [summarize_measure(measure) for measure in measures]

    def build_tables(self, report: Report) -> list[Iterable[TableRow]]:
        return [_iterate_rows(report[self.key])]

    def get_template_variables(self, report: Report) -> dict[str, Any]:
        return {
            "get_decimal_count": get_decimal_count,
            "classify_difference": classify_difference,
            "format_model_name": lambda model: label_null_model(model, report["cohort"]["competing"]),
        }


def summarize_measure(measure: Measure) -> MeasureSummary:
    """Return the estimates and paired differences of `measure`, with their bootstrap intervals."""
    samples, is_compared = measure.samples, measure.kind != "calibration"
    baseline_models = [model for model in samples if is_compared and model != SURVPFN_NAME]
    return MeasureSummary(
        measure=measure.name,
        time=measure.time,
        overall=measure.overall,
        higher_is_better=measure.kind != "loss" if is_compared else None,
        scored=measure.subject_count,
        models={model: compute_estimate(values, measure.deviations.get(model)) for model, values in samples.items()},
        differences={model: compute_estimate(samples[SURVPFN_NAME] - samples[model]) for model in baseline_models},
    )


def classify_difference(score: MeasureSummary, baseline_model: str, require_significance: bool = True) -> int:
    """Return 1 if SurvPFN is better than `baseline_model` by the margin, -1 if it is worse by it, and otherwise 0.

    With `require_significance`, the interval of the difference must also exclude zero.
    """
    difference = score["differences"][baseline_model]
    if not require_significance:
        difference = Estimate(value=difference["value"], low=difference["value"], high=difference["value"])
    if score["higher_is_better"]:
        return compare_with_reference(difference, margin=RANKING_MARGIN)
    margin = RELATIVE_LOSS_MARGIN * abs(score["models"][baseline_model]["value"] or 0)
    return -compare_with_reference(difference, margin=margin)


def get_decimal_count(score: MeasureSummary) -> int:
    """Return the number of decimals to print: more than `MIN_DECIMALS` for the small losses of a rare event."""
    if score["higher_is_better"] is None:
        return MIN_DECIMALS
    max_value = max(abs(estimate["value"] or 0) for estimate in score["models"].values())
    return int(np.clip(2 - np.floor(np.log10(max_value or 1)), MIN_DECIMALS, MAX_DECIMALS))


def get_measure_columns(score: MeasureSummary) -> TableRow:
    """Return the columns that identify `score` in an exported table."""
    return {"measure": score["measure"], "time": score["time"], "scored": score["scored"]}


def _iterate_rows(scores: list[MeasureSummary]) -> Iterator[TableRow]:
    for score in scores:
        for model, estimate in score["models"].items():
            difference = {f"difference_{key}": value for key, value in score["differences"].get(model, {}).items()}
            yield get_measure_columns(score) | {"model": model, **estimate} | difference
