"""The Methods paragraphs, which are written to be quoted in a publication."""

from importlib.metadata import version
from pathlib import Path

from survpfn.app.report.plan import ValidationPlan
from survpfn.app.report.sections.base import ReportContext, ReportSection
from survpfn.app.report.sections.scores import RANKING_MARGIN, RELATIVE_LOSS_MARGIN
from survpfn.app.report.sections.verdict import MIN_SIGNAL_Z_SCORE

TEMPLATE = """
<h2>Methods</h2>
{% for paragraph in methods %}<p>{{ paragraph }}</p>
{% endfor %}
"""


class MethodsSection(ReportSection[list[str]]):
    key = "methods"
    template = TEMPLATE

    def compute_result(self, context: ReportContext) -> list[str]:
        resample_count = context.bootstrap_weights.shape[1] - 1
        return [
            f"Models were assessed by {context.plan.description}.",
            f"SurvPFN {version('survpfn')} ({_describe_network_weights(context)}) was pretrained on synthetic cohorts "
            "only and was not tuned. It handles missing values itself.",
            *(_describe_existing_score(context.plan, name) for name in context.score_columns),
            f"Intervals are the middle 95% of {resample_count} bootstrap resamples of test subjects or groups, paired "
            "across models. Models were not refitted, so the intervals leave out variation from the training rows. One "
            "model is called better than another if the interval of their difference excludes zero, the difference is "
            f"at least {RANKING_MARGIN} in C or {RELATIVE_LOSS_MARGIN:.0%} of the overall loss, and the other of these "
            "two scores does not say the opposite. The covariates are said to carry signal only if SurvPFN also beats "
            "its own predictions with the same covariates for every subject, on either score, by "
            f"{MIN_SIGNAL_Z_SCORE} bootstrap standard errors. Median follow-up is by the reverse Kaplan-Meier method.",
            *context.assessment.methods,
        ]


def _describe_network_weights(context: ReportContext) -> str:
    if context.plan.saved_model:
        text = "the model's own weights"
    elif (path := context.fit_config.weights) is None:
        text = "shipped weights"
    else:
        text = f"weights {Path(path).name}"
    if context.first_event:
        text += f", checksum {context.first_event.folds[0].predictor.model.weights_checksum():08x}"
    return text


def _describe_existing_score(plan: ValidationPlan, name: str) -> str:
    column = plan.read_existing_score(name)[1].columns[0]
    training_set = "the test cohort itself, which favours it" if plan.saved_model else "the training rows"
    text = f"The existing score {column!r} was turned into risks by a model of it alone, fitted to {training_set}."
    return text + " It was also one of SurvPFN's covariates." * (column in plan.test.x)
