"""The size of the cohort and of the test set, and the reader's messages about the files."""

from typing import Any, TypedDict

from survpfn.app.report.sections.base import Report, ReportContext, ReportSection
from survpfn.app.report.sections.table_one import summarize_subjects

TEMPLATE = """
<h2>Cohort</h2>
<ul>
{% for finding in cohort.findings %}<li>{{ finding }}</li>{% endfor %}
<li>{{ cohort.tested_rows }} subjects were tested, with {{ cohort.tested_events }} events \
from {{ format_time(cohort.start) }} to {{ format_time(last_scored_time) }}.</li>
</ul>
"""


class CohortSummary(TypedDict):
    """The first seven fields describe the development cohort, or the test cohort of a saved model."""

    rows: int
    subjects: int
    events: int
    censored: int  # subjects
    competing: bool
    last_follow_up: float
    covariate_count: int
    tested_rows: int  # one per subject
    tested_events: int  # from `start` to `end`
    start: float
    end: float  # the last time that a measure uses: the horizon, or the end of follow-up with interval censoring
    findings: list[str]


class CohortSection(ReportSection[CohortSummary]):
    key = "cohort"
    template = TEMPLATE

    def compute_result(self, context: ReportContext) -> CohortSummary:
        training, test, assessment = context.plan.training, context.plan.test, context.assessment
        outcome, test_findings = training.cohort.outcome, test.findings if test is not training else []
        counts = summarize_subjects(training)
        return CohortSummary(
            rows=len(outcome),
            subjects=counts["subjects"],
            events=counts["events"],
            censored=counts["censored"],
            competing=len(test.cohort.outcome.causes) > 1,
            last_follow_up=float(outcome.time.max()),
            covariate_count=training.x.shape[1],
            tested_rows=len(assessment.rows),
            tested_events=assessment.count_events(assessment.all_subjects),
            start=assessment.start,
            end=float(assessment.grid[-1]),
            findings=[*training.findings, *(f"{test.path.name}: {finding}" for finding in test_findings)],
        )

    def get_template_variables(self, report: Report) -> dict[str, Any]:
        # A JSON file of release 0.4 has no "end".
        return {"last_scored_time": report[self.key].get("end") or report["risk_groups"]["grid"][-1]}
