"""The summary at the top of the report.

SurvPFN is called better only if its advantage is significant, exceeds a margin, and holds over every baseline model.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd

from survpfn.app.report.assessment import CONSTANT_COVARIATES_NAME, SURVPFN_NAME, Assessment, format_predicted_risk_name
from survpfn.app.report.first_event import HARRELL_C, label_null_model
from survpfn.app.report.formatting import format_number, format_time
from survpfn.app.report.plan import ValidationPlan
from survpfn.app.report.resampling import Estimate, compare_with_reference
from survpfn.app.report.sections.base import ReportContext, ReportSection
from survpfn.app.report.sections.scores import MeasureSummary, ScoresSection, classify_difference, get_decimal_count

type ComparisonResult = Literal["worse", "mixed", "inconclusive", "better"]  # of SurvPFN against a baseline model
COMPARISON_ORDER: tuple[ComparisonResult, ...] = ("worse", "mixed", "inconclusive", "better")
OBSERVED_EXPECTED_MARGIN, SLOPE_MARGIN = 0.1, 0.2  # on either side of 1
MIN_RELIABLE_EVENTS = 30
# Each fold's outcomes train the other folds' models. With uninformative covariates, that up to doubles the variance
# that the bootstrap estimates, so the false positive rate of this one-sided test is up to P(Z > 2.58 / sqrt(2)) = 3.4%.
MIN_SIGNAL_Z_SCORE = 2.58
MIN_SIGNAL_GAIN = 1e-6  # a smaller difference is rounding error
MAX_COINCIDENTAL_DUPLICATE_FRACTION = 0.01  # of the test rows, in excess of the duplicates within the training cohort
MAX_TIME_SCALE_RATIO = 6  # the smallest confusion of units, weeks for days, gives 7

TEMPLATE = """\
<section class="verdict" id="verdict">{% for sentence in verdict %}<p>{{ sentence }}</p>{% endfor %}</section>
"""


class VerdictSection(ReportSection[list[str]]):
    key = "verdict"
    template = TEMPLATE

    def compute_result(self, context: ReportContext) -> list[str]:
        scores = context.get_result(ScoresSection())
        has_signal = detect_covariate_signal(context.assessment, context.bootstrap_weights)
        has_competing_risks = len(context.plan.test.cohort.outcome.causes) > 1
        return [
            *(label_null_model(sentence, has_competing_risks) for sentence in summarize_comparison(scores, has_signal)),
            *_describe_miscalibration(scores, context.assessment.horizon, context.unit),
            *_describe_predicted_risks(scores, context),
            *_list_caveats(context),
        ]


def detect_covariate_signal(assessment: Assessment, bootstrap_weights: np.ndarray) -> bool:
    """Return whether SurvPFN scores significantly better with the subjects' covariates than with constant ones.

    Beating a nonparametric estimate is not sufficient: a smooth baseline hazard can do so without any covariate.
    """
    measures = assessment.add_constant_covariate_model().compute_primary_measures(
        assessment.all_subjects, bootstrap_weights, [SURVPFN_NAME, CONSTANT_COVARIATES_NAME]
    )
    for measure in measures:
        difference = measure.samples[SURVPFN_NAME] - measure.samples[CONSTANT_COVARIATES_NAME]
        gain, resampled = -difference[0] if measure.kind == "loss" else difference[0], difference[1:]
        if np.isfinite(resampled).any() and gain > MIN_SIGNAL_Z_SCORE * np.nanstd(resampled) + MIN_SIGNAL_GAIN:
            return True
    return False


def summarize_comparison(scores: list[MeasureSummary], has_signal: bool = True) -> list[str]:
    """Return sentences that compare SurvPFN with the best baseline model, and with the model without covariates.

    `has_signal` is the result of `detect_covariate_signal`.
    """
    primary_scores = [score for score in scores if score["overall"] and score["measure"] != HARRELL_C]
    null_model, *baseline_models = primary_scores[0]["differences"]
    beats_null_model = _classify_comparison(primary_scores, null_model) == "better"
    has_signal &= beats_null_model
    sentences = [_describe_best_baseline(primary_scores, baseline_models, has_signal)] if baseline_models else []
    null_values = _format_values(primary_scores, null_model)
    if has_signal:
        suffix = "" if baseline_models else f" {null_values}"
        return [
            *sentences,
            f"The covariates carry real signal: SurvPFN beats {null_model}, which ignores them.{suffix}",
        ]
    if beats_null_model:
        return [
            f"The covariates show no clear signal. SurvPFN scores better than {null_model}, but not clearly better "
            f"than it does with the same covariates for every patient. {null_values}",
            *sentences,
        ]
    return [f"SurvPFN does not clearly beat {null_model}, which ignores the covariates. {null_values}", *sentences]


def _classify_comparison(primary_scores: list[MeasureSummary], baseline_model: str) -> ComparisonResult:
    """A significant advantage is "mixed" if another score is worse by the margin, significantly or not."""
    signs = {classify_difference(score, baseline_model) for score in primary_scores}
    if 1 in signs:
        point_signs = {
            classify_difference(score, baseline_model, require_significance=False) for score in primary_scores
        }
        return "mixed" if -1 in point_signs else "better"
    return "worse" if -1 in signs else "inconclusive"


def _describe_best_baseline(primary_scores: list[MeasureSummary], baseline_models: list[str], has_signal: bool) -> str:
    """The best baseline model is the one against which SurvPFN does worst, and among those the one with least loss."""
    losses = next(score for score in primary_scores if not score["higher_is_better"])["models"]
    results = {model: _classify_comparison(primary_scores, model) for model in baseline_models}
    best = min(results, key=lambda model: (COMPARISON_ORDER.index(results[model]), losses[model]["value"] or np.inf))
    sentence = {
        "better": f"SurvPFN predicts better than every rival here, of which the best is {best}.",
        "inconclusive": f"SurvPFN is not clearly better or worse than the best rival here, {best}.",
        "worse": f"{best} predicts better than SurvPFN here.",
        "mixed": f"SurvPFN and the best rival here, {best}, each lead on one score.",
    }[results[best]]
    if results[best] == "better" and not has_signal:
        sentence = f"No rival does better; the best is {best}."
    return f"{sentence} {_format_values(primary_scores, best)}"


def _format_values(primary_scores: list[MeasureSummary], baseline_model: str) -> str:
    clauses = []
    for score in primary_scores:
        survpfn_value, baseline_value = (score["models"][model]["value"] for model in (SURVPFN_NAME, baseline_model))
        if survpfn_value is not None and baseline_value is not None:
            decimals = get_decimal_count(score)
            clauses.append(f"{score['measure']} {survpfn_value:.{decimals}f} against {baseline_value:.{decimals}f}")
    return "; ".join(clauses) + "."


def _describe_miscalibration(scores: list[MeasureSummary], horizon: float, unit: str | None) -> Iterator[str]:
    estimates = {score["measure"]: score["models"][SURVPFN_NAME] for score in scores if score["time"] == horizon}
    if "O/E" in estimates and (sign := compare_with_reference(estimates["O/E"], 1, OBSERVED_EXPECTED_MARGIN)):
        yield (
            f"Its risks by {format_time(horizon, unit)} are too {'low' if sign > 0 else 'high'} for these patients: "
            f"observed over expected is {_format_estimate(estimates['O/E'])}."
        )
    if "Slope" in estimates and (sign := compare_with_reference(estimates["Slope"], 1, SLOPE_MARGIN)):
        yield (
            f"Its risks {'differ too little' if sign > 0 else 'are too extreme'}: "
            f"the calibration slope is {_format_estimate(estimates['Slope'])}."
        )


def _describe_predicted_risks(scores: list[MeasureSummary], context: ReportContext) -> Iterator[str]:
    horizon_scores = {score["measure"]: score for score in scores if score["time"] == context.assessment.horizon}
    labels = {"AUC": "AUC", "O/E": "observed over expected", "Slope": "calibration slope"}
    for column in context.plan.predicted_risk_columns:
        model = format_predicted_risk_name(column)
        estimates = {label: horizon_scores[name]["models"][model] for name, label in labels.items()}
        clauses = [
            f"{label} {_format_estimate(value)}" for label, value in estimates.items() if value["low"] is not None
        ]
        if clauses:
            yield f"The risks in {column!r}, as they stand: {'; '.join(clauses)}."


def _format_estimate(estimate: Estimate) -> str:
    return f"{estimate['value']:.2f} ({estimate['low']:.2f} to {estimate['high']:.2f})"


def _list_caveats(context: ReportContext) -> Iterator[str]:
    plan, assessment = context.plan, context.assessment
    yield from plan.caveats
    evaluable = assessment.evaluable_subjects
    if excluded_count := len(assessment.rows) - len(evaluable):
        yield (
            f"{excluded_count} of {len(assessment.rows)} patients had little or no chance of being followed to "
            f"{format_time(assessment.horizon, context.unit)}, so the scores for that time describe only the other "
            f"{len(evaluable)}."
        )
    for name in context.score_columns:
        if missing_count := int(plan.read_existing_score(name)[1].iloc[assessment.rows].isna().to_numpy().sum()):
            yield f"The score {name!r} is missing for {missing_count} tested patients, which handicaps it."
    if plan.scheme == "external" or (plan.saved_model and not plan.unshifted_training):
        yield from _describe_unit_mismatch(plan)
    if plan.scheme == "external":
        yield from _describe_duplicate_rows(plan)
    if (event_count := assessment.count_events(evaluable)) < MIN_RELIABLE_EVENTS:
        yield f"Only {event_count} events were tested on, so every figure here is very uncertain."


def _describe_unit_mismatch(plan: ValidationPlan) -> Iterator[str]:
    """Yield a caveat if the median event times of the two cohorts suggest different time units."""
    training, test = (source.cohort.outcome for source in (plan.training, plan.test))
    training_times = getattr(plan.saved_model, "typical_times_", training.time[training.event == 1])
    test_median, training_median = (float(np.median(times)) for times in (test.time[test.event == 1], training_times))
    if max(test_median, training_median) > MAX_TIME_SCALE_RATIO * min(test_median, training_median):
        yield (
            f"Events come at about time {format_number(test_median)} here, but at {format_number(training_median)} in "
            "the model's own cohort. Check that both files count time in the same unit."
        )


def _describe_duplicate_rows(plan: ValidationPlan) -> Iterator[str]:
    """Yield a caveat if more test rows equal a training row than coincidence explains."""
    training_hashes, test_hashes = (
        pd.util.hash_pandas_object(source.x.set_axis(source.cohort.outcome.time))
        for source in (plan.training, plan.test)
    )
    is_duplicate = test_hashes.isin(training_hashes)
    if is_duplicate.mean() > MAX_COINCIDENTAL_DUPLICATE_FRACTION + 2 * training_hashes.duplicated(keep=False).mean():
        yield (
            f"{is_duplicate.sum()} external rows equal a development row in every covariate and in time. If they are "
            "the same patients, this is no external test, and every model looks better than it is."
        )
