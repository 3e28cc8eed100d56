"""The Methods paragraphs of a first-event report: how the baseline models were fitted, and how risks were scored."""

from survpfn.app.report.censoring import CensoringModel
from survpfn.app.report.first_event import MAX_CONCORDANCE_CASES, label_null_model
from survpfn.app.report.formatting import format_time
from survpfn.app.report.plan import ValidationPlan
from survpfn.eval.baselines.cox_variants import SUFFICIENT_EVENTS_PER_COLUMN

BASELINE_MODELS_TEXT = (
    "It was compared with the Kaplan-Meier estimate; with ridge Cox regression; with Cox regression by forward "
    "selection on BIC; with Cox regression on four-knot restricted cubic splines, whose bends have a penalty of their "
    "own; and with a survival forest that splits on martingale residuals. The Cox models took tied events in a random "
    "order. The ridge penalty was chosen by 5-fold cross-validated partial likelihood unless there were "
    f"{SUFFICIENT_EVENTS_PER_COLUMN} events per column, the splines' by marginal likelihood, and the forest's node "
    "size out of bag. "
    "For these, missing numbers took the median and categories one indicator per level. All selection, tuning and "
    "imputation used training rows only."
)
SAVED_MODEL_TEXT = (
    "The model's own cohort was not at hand, so no other model could be fitted to it. The model was compared with the "
    "Kaplan-Meier estimate of the test cohort itself."
)
CALIBRATION_TEXT = (
    "O/E is the observed risk over the mean predicted one. The calibration slope is the coefficient of the "
    "predictions' complementary log-log in a Cox model (Fine and Gray's where causes compete) of the events up to that "
    "time. The smooth curve replaces that line with a three-knot spline, and the integrated calibration index (ICI) is "
    "its mean distance from the predictions. The ICI's interval adds and subtracts the distance within which 95% of "
    "the resampled curves lie, so it errs on the wide side. E50 and E90 are the median and the 90th percentile of "
    "the distance from the predictions, with intervals of the same kind."
)
COMPETING_RISKS_TEXT = (
    "Each model was fitted to each cause's hazard and combined by the Aalen-Johansen formula. Scores are for the "
    "cumulative incidence of the event of interest; rows with a competing event count as non-cases."
)


def describe_methods(
    plan: ValidationPlan, censoring_model: CensoringModel, uses_landmarking: bool, unit: str | None
) -> list[str]:
    """Return the paragraphs that apply to `plan`."""
    outcome = plan.test.cohort.outcome
    start, horizon = format_time(censoring_model.start, unit), format_time(censoring_model.horizon, unit)
    paragraphs = [
        label_null_model(SAVED_MODEL_TEXT if plan.saved_model else BASELINE_MODELS_TEXT, len(outcome.causes) > 1),
        f"Uno's C and the integrated Brier score run from {start} to {horizon}. They, the "
        "cumulative-dynamic AUC, the Brier score, calibration and net benefit use inverse probability of censoring "
        f"weights from the test rows. {censoring_model.describe_weights(plan)} C uses up to "
        f"{MAX_CONCORDANCE_CASES} events of each fold. Harrell's C has no censoring weights. Both Cs and the AUC "
        "are averaged over folds; the rest are pooled. The scaled Brier score is one minus the ratio of the Brier "
        "score to that of predicting the test rows' observed risk for everyone.",
        CALIBRATION_TEXT,
    ]
    paragraphs += [
        f"The risks in {name!r} were scored as they stand, as risks by {horizon}, with no refitting."
        + " They were also one of SurvPFN's covariates." * (plan.test.read_column(name).name in plan.test.x)
        for name in plan.predicted_risk_columns
    ]
    if len(outcome.causes) > 1:
        paragraphs.append(COMPETING_RISKS_TEXT)
    if outcome.weight is not None:
        paragraphs.append(
            f"Each row counted by its weight in {plan.test.options.case_weight!r}: in every fit, score and curve, "
            "and in Table 1's shares and quartiles. Counts of rows and events are unweighted."
        )
    if plan.test.cohort.has_visits:
        paragraphs.append(
            f"Subjects at risk at {start} were predicted from what was known then. "
            + (
                "SurvPFN forecast by landmarking, and the other models were fitted to the subjects at risk then."
                if uses_landmarking
                else "Models were fitted to start-stop rows, and predicted as if the covariates stayed unchanged."
            )
        )
    elif outcome.is_left_truncated or censoring_model.start:
        paragraphs.append(f"Rows were at risk only after entry, and predictions are given no event by {start}.")
    return paragraphs
