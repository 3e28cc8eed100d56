"""The flow of rows and subjects from each file to the scores, with every exclusion and its reason."""

from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

import numpy as np

from survpfn.app.report.formatting import format_time
from survpfn.app.report.sections.base import Report, ReportContext, ReportSection, TableRow
from survpfn.app.report.sections.table_one import get_subject_codes
from survpfn.data.cohort.assemble import CohortFile
from survpfn.stats.follow_up import get_case_weights

# Journals number a participant flow among the figures, which also leaves "Table 1" to the characteristics.
TEMPLATE = """\
<figure><table class="flow" id="flow">
{% for step in flow %}{% set sign = "\N{MINUS SIGN}" if step.excluded else "" %}{% if step.step == "In the file" %}\
<tr><th>{{ step.file }}</th><th>Rows</th>{% if flow_has_subjects %}<th>Subjects</th>{% endif %}</tr>{% endif %}
<tr{% if step.excluded %} class="excluded"{% endif %}><td>{{ step.step }}</td><td>{{ sign }}{{ step.rows }}</td>\
{% if flow_has_subjects %}<td>{{ sign ~ step.subjects if step.subjects is not none }}</td>{% endif %}</tr>
{% endfor %}</table>
<figcaption>Flow of rows{{ " and subjects" if flow_has_subjects }}, with every exclusion.</figcaption></figure>
"""


class FlowStep(TypedDict):
    file: str
    step: str
    rows: int
    subjects: int | None  # None up to the rows with an outcome, since only those are assigned to subjects
    excluded: bool  # whether the counts are of those excluded, or of those that remain


class FlowSection(ReportSection[list[FlowStep]]):
    key = "flow"
    template = TEMPLATE
    table_names = (key,)

    def compute_result(self, context: ReportContext) -> list[FlowStep]:
        plan, assessment = context.plan, context.assessment
        source, subject = plan.test, get_subject_codes(plan.test)

        def build_step(label: str, mask: np.ndarray, excluded: bool = False) -> FlowStep:
            row_count, subject_count = int(mask.sum()), len(np.unique(subject[mask]))
            return FlowStep(
                file=source.path.name, step=label, rows=row_count, subjects=subject_count, excluded=excluded
            )

        # Each of these masks has all of a subject's rows or none, so the rows and the subjects both add up.
        is_held_out = np.isin(subject, subject[np.concatenate([test for _, test in plan.splits])])
        is_tested = np.isin(subject, subject[assessment.rows])
        is_scored = np.isin(subject, subject[assessment.rows[assessment.evaluable_subjects]])
        has_weight = np.isin(subject, subject[get_case_weights(source.cohort.outcome) > 0])
        is_untested = is_held_out & ~is_tested
        is_training = np.isin(np.arange(len(subject)), plan.splits[0][0]) & ~is_held_out
        unused_step = build_step(
            "Earlier subjects' rows that begin after the split", ~is_held_out & ~is_training, excluded=True
        )
        # A subject with rows on both sides of a temporal split is counted once, as used for fitting.
        unused_step["subjects"] = len(np.setdiff1d(subject[~is_held_out], subject[is_training]))
        start, horizon = (format_time(time, context.unit) for time in (assessment.start, assessment.horizon))

        steps = [] if plan.training.reader is source.reader else list(_list_reading_steps(plan.training))
        steps += [
            *_list_reading_steps(source),
            build_step("Earlier, and used only for fitting", is_training, excluded=True),
            unused_step,
            build_step("Of weight zero", is_untested & ~has_weight, excluded=True),
            build_step(f"Not at risk at {start}", is_untested & has_weight, excluded=True),
            build_step("Tested", is_tested),
        ]
        if (is_unscored := is_tested & ~is_scored).any():
            steps += [
                build_step(f"Had little or no chance of being followed to {horizon}", is_unscored, excluded=True),
                build_step(f"Scored at {horizon}", is_scored),
            ]
        return [step for step in steps if step["rows"] or not step["excluded"]]

    def build_tables(self, report: Report) -> list[Iterable[TableRow]]:
        return [report[self.key]]

    def get_template_variables(self, report: Report) -> dict[str, Any]:
        return {"flow_has_subjects": any(step.get("subjects") not in (None, step["rows"]) for step in report[self.key])}


def _list_reading_steps(source: CohortFile) -> Iterator[FlowStep]:
    """Yield the steps from the rows of the file to the rows with an outcome."""
    file, read_count, row_count = source.path.name, len(source.reader.table.cells), source.x.index.nunique()
    exclusions = {f"Rows that {reason}": count for reason, count in (source.excluded_row_counts or {}).items()}
    yield FlowStep(file=file, step="In the file", rows=source.file_row_count, subjects=None, excluded=False)
    for reason, count in (exclusions | {"Without an outcome": read_count - row_count}).items():
        yield FlowStep(file=file, step=reason, rows=count, subjects=None, excluded=True)
    label = "With an outcome"
    if row_count < len(source.cohort):
        yield FlowStep(file=file, step=label, rows=row_count, subjects=None, excluded=False)
        label = "With each row repeated for its units or events"
    subject_count = len(np.unique(get_subject_codes(source)))
    yield FlowStep(file=file, step=label, rows=len(source.cohort), subjects=subject_count, excluded=False)
