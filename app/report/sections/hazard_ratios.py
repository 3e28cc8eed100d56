"""The model's hazard ratios for the event of interest, and its other selected terms."""

from collections.abc import Iterable

import numpy as np

from survpfn.app.report.resampling import CONFIDENCE_LEVEL, Estimate
from survpfn.app.report.sections.base import Report, ReportContext, ReportSection, TableRow

TEMPLATE = """\
{% if hazard_ratios %}{% set top_columns = importance|map(attribute="name")|list -%}
{% set ratio_name = "Cause-specific hazard ratio" if cohort.competing else "Hazard ratio" -%}
<h3>{{ ratio_name }}s</h3>
<p>Each compares two typical patients who differ in one column, averaged over the events in all follow-up. \
They are associations, given the other columns.
{% if hazard_ratios|selectattr("kind", "eq", "ratio")|selectattr("shrunk")|list %}\
A ratio marked "shrunk" may be biased towards 1, and its interval too narrow.{% endif %}
{% if cohort.competing %}They compare the rates of the event of interest among patients who are still free of every \
event. They are not subdistribution (Fine-Gray) hazard ratios: the cumulative incidence also depends on the competing \
events.{% endif %}
{% if hazard_ratios|selectattr("kind", "eq", "ratio")|rejectattr("column", "in", top_columns)|list %}\
Only the leading columns are shown here.{% endif %}</p>
<div class="scroll"><table class="numbers" id="hazard-ratios">
<caption>{{ ratio_name }}s of the fitted model, with 95% intervals.</caption>
<tr><th>Column</th><th>Comparison</th><th>{{ ratio_name }}</th></tr>
{% for row in hazard_ratios
   if row.kind == "ratio" and row.column in top_columns and none not in (row.value, row.low, row.high) -%}
<tr><th>{{ row.column if loop.changed(row.column) }}</th>\
<td>{{ row.level }} <i>against</i> {{ row.reference }}</td><td>{{ format_estimate(row, "%.2f") }}\
{{ " (shrunk)" if row.shrunk }}</td></tr>
{% endfor %}</table></div>
<ul>{% for row in hazard_ratios if row.kind != "ratio" %}<li>{{ row.description }}</li>{% endfor %}</ul>{% endif %}
"""


class HazardRatio(Estimate):
    """A row of `SurvPFN.effects`."""

    kind: str  # "ratio", or the kind of a selected term, such as "threshold"
    column: str
    level: str
    reference: str
    description: str
    shrunk: bool  # whether shrinkage bias may remain


class HazardRatiosSection(ReportSection[list[HazardRatio]]):
    key = "hazard_ratios"
    template = TEMPLATE
    table_names = (key,)

    def compute_result(self, context: ReportContext) -> list[HazardRatio]:
        if not context.final_predictor or not (model := context.final_predictor.model).has_intervals_:
            return []
        table = model.effects(CONFIDENCE_LEVEL).replace([np.inf, np.nan], None)
        return [
            HazardRatio(
                kind=row.kind,
                column=row.column,
                level=row.level,
                reference=row.reference,
                value=row.hazard_ratio,
                low=row.lower,
                high=row.upper,
                description=row.description,
                shrunk=bool(row.shrunk),
            )
            for row in table[table["cause"] == model.causes_[0]].itertuples()
        ]

    def build_tables(self, report: Report) -> list[Iterable[TableRow]]:
        return [report[self.key]]
