"""`validate`: from a cohort or a saved model to every number in the report."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from sklearn.utils.validation import check_is_fitted
from tqdm import tqdm

from survpfn.app.designs.registry import get_adapter, load_model
from survpfn.app.external import read_external_cohort, validate_covariate_coding
from survpfn.app.models import DesignEstimator, FitConfig
from survpfn.app.prediction.request import PredictionRequest
from survpfn.app.report.per_row_start import shift_plan_times
from survpfn.app.report.plan import (
    ValidationPlan,
    plan_cross_validation,
    plan_external_validation,
    plan_saved_model_validation,
    plan_temporal_validation,
    resolve_scoring_window,
)
from survpfn.app.report.row_order import sort_cohort
from survpfn.app.report.sections.base import Report, ReportContext
from survpfn.app.report.sections.registry import SECTIONS
from survpfn.common.errors import InputError, UnseenLevelWarning
from survpfn.data.cohort.assemble import CohortFile
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.schema import Schema
from survpfn.eval.folds import PROGRESS_DELAY
from survpfn.model.process_state import suppress_model_warnings
from survpfn.model.support import validate_times

REPORT_VERSION = 2
MIN_EVENTS = 10
CENSORING_WEIGHT_METHODS = ("covariates", "kaplan-meier")

type FilePath = str | PathLike[str]


def validate(
    source: CohortFile | DesignEstimator | FilePath,
    at: Sequence[float] = (),
    given: float | str | None = None,
    external: FilePath | None = None,
    temporal: str | None = None,
    weights: FilePath | None = None,
    *,
    within: Sequence[float] = (),
    compare: Sequence[str] = (),
    predicted_risk: Sequence[str] = (),
    threshold: float | None = None,
    censoring_weights: str = "covariates",
    subgroup: Sequence[str] = (),
    new_levels: Sequence[str] = (),
    unit: str | None = None,
    hold_covariates: bool = False,
    device: str = "auto",
    **options: Any,
) -> Report:
    """Validate SurvPFN on held-out rows, as `survpfn validate` does.

    Parameters
    ----------
    source : CohortFile, fitted estimator or path-like
        A cohort from `read_cohort`, which is cross-validated unless `external` or `temporal` is given. Or a fitted
        model or its file, which is tested on `external` without refitting.
    at : sequence of float, optional
        The evaluation times, counted from 0. The last is the horizon. By default, round times within follow-up.
    given : float or str, optional
        Condition on no event by this time, or by each row's value of this column.
    external : path-like, optional
        The cohort file to test on.
    temporal : str, optional
        A date or numeric column. The earliest 70% of the subjects are used for fitting, and the rest for testing.
        Training outcomes are censored at the split.
    weights : path-like, optional
        A file of network weights to use instead of the shipped ones.
    within : sequence of float, optional
        The evaluation times, counted from the start. Use either this or `at`.
    compare : sequence of str, optional
        Columns of existing scores. Each adds a baseline model with that column as its only covariate.
    predicted_risk : sequence of str, optional
        Columns of predicted probabilities of the event by the horizon, which are scored without refitting.
    threshold : float, optional
        A risk threshold between 0 and 1, at which each model's net benefit by the horizon is reported.
    censoring_weights : {"covariates", "kaplan-meier"}, default "covariates"
        Whether censoring weights may depend on the covariates, or come from one Kaplan-Meier curve.
    subgroup : sequence of str, optional
        Columns whose levels, or tertiles, are also scored separately.
    new_levels : sequence of str, optional
        Columns of `external` whose levels or range may differ from the training cohort's.
    unit : str, optional
        The name of the time unit, for labels and for locating the split of `temporal`.
    hold_covariates : bool, default False
        With repeated visits, predict as if the covariates stayed constant, instead of by landmarking.
    device : str, default "auto"
        The torch device.
    **options
        Only with a fitted model: the keywords of `read_cohort`, such as `time` and `event`, for reading `external`.

    Returns
    -------
    dict
        Every number in the report, as JSON-serialisable data. A section that does not apply is empty or None.
    """
    compare, subgroup, new_levels = (_normalize_names(names) for names in (compare, subgroup, new_levels))
    predicted_risk = _normalize_names(predicted_risk)
    _validate_scoring_options(predicted_risk, threshold, censoring_weights, has_times=bool(len(at) or len(within)))
    training_columns = [name for name in (*compare, temporal, given) if isinstance(name, str)]
    test_columns = [*training_columns, *predicted_risk, *subgroup]
    if len(at) and (len(within) or isinstance(given, str)):
        raise InputError(
            "--at counts times from 0, so it cannot be combined with --within or --given COL. To count them from the "
            "start, pass only --within."
        )
    fit_config = FitConfig(None if weights is None else str(weights), device, hold_covariates)
    if isinstance(source, CohortFile):
        if options:
            raise InputError(f"validate has no keyword {min(options)!r} for a cohort. Pass it to read_cohort.")
        get_adapter(source.design).validate_fit_config(fit_config, source)
        source = sort_cohort(source, training_columns if external else test_columns)
        plan = _plan_cohort_validation(source, external, temporal, compare, new_levels, unit)
    elif not external or temporal or weights or hold_covariates:
        raise InputError(
            "A model is already fitted, and holds no rows. "
            "Pass it with --external FILE, and with no --temporal, --weights or --hold-covariates."
        )
    else:
        plan = _plan_model_validation(source, Path(external), options, new_levels, device)
    if external:
        test = sort_cohort(plan.test, test_columns)
        plan = replace(plan, training=test if plan.saved_model else plan.training, test=test)
    plan = replace(
        plan,
        models_censoring=censoring_weights == "covariates",
        predicted_risk_columns=predicted_risk,
        threshold=threshold,
    )
    if isinstance(given, str):
        if not all(get_adapter(c.design).has_one_exact_time_per_subject(c) for c in (plan.test, plan.training)):
            raise InputError(
                f"--given COL is validated only with one row per subject and exact times, got --given {given}. "
                "Give one time."
            )
        plan, given = shift_plan_times(plan, given), None
    times = (
        validate_times(within, "--within") + resolve_scoring_window(plan, given)[0]
        if len(within)
        else validate_times(at, "--at")
    )
    request = PredictionRequest(tuple(times.tolist()), given)
    # An external file's levels have been checked, and a rare level may be absent from a training fold.
    with suppress_model_warnings(UnseenLevelWarning):
        return _compute_report(plan, request, fit_config, compare, subgroup, _resolve_unit(plan, unit))


def _validate_scoring_options(
    predicted_risk: Sequence[str], threshold: float | None, censoring_weights: str, has_times: bool
) -> None:
    if censoring_weights not in CENSORING_WEIGHT_METHODS:
        raise InputError(
            f"--censoring-weights must be {' or '.join(CENSORING_WEIGHT_METHODS)}, got {censoring_weights!r}."
        )
    if threshold is not None and not 0 < threshold < 1:
        raise InputError(f"--threshold must be a probability between 0 and 1, such as 0.2; got {threshold:g}.")
    if predicted_risk and not has_times:
        raise InputError(
            f"--predicted-risk {predicted_risk[0]} needs the time to which its risks refer. Pass it as the last time "
            "of --at or --within."
        )


def _plan_cohort_validation(
    source: CohortFile,
    external: FilePath | None,
    temporal: str | None,
    compare: Sequence[str],
    new_levels: Sequence[str],
    unit: str | None,
) -> ValidationPlan:
    if external and temporal:
        raise InputError(f"Choose --external or --temporal, not both; got {str(external)!r} and {temporal!r}.")
    if new_levels and not external:
        raise InputError(f"--new-levels {new_levels[0]} applies only to an --external file. Leave it out.")
    _validate_event_count(source)
    if not external:
        return plan_temporal_validation(source, temporal, unit) if temporal else plan_cross_validation(source)
    plan = plan_external_validation(source, source.read_external_cohort(Path(external)))
    x_train, x_test = source.x, plan.test.x
    for training_score, test_score in map(plan.read_existing_score, compare):
        x_train, x_test = x_train.assign(**training_score), x_test.assign(**test_score)
    schema = Schema.fit(x_train, source.cohort.outcome)
    return replace(plan, test=validate_covariate_coding(plan.test, x_test, schema, new_levels, x_train))


def _plan_model_validation(
    source: DesignEstimator | FilePath, external: Path, options: dict[str, Any], new_levels: Sequence[str], device: str
) -> ValidationPlan:
    if isinstance(source, str | PathLike):
        model, model_name = load_model(Path(source), device), Path(source).name
    else:
        check_is_fitted(source)
        model, model_name = source, None
    test = read_external_cohort(model, external, CohortOptions(**options), new_levels)
    _validate_event_count(test)
    return plan_saved_model_validation(model, model_name, test)


def _compute_report(
    plan: ValidationPlan,
    request: PredictionRequest,
    fit_config: FitConfig,
    compare: Sequence[str],
    subgroup: Sequence[str],
    unit: str | None,
) -> Report:
    subgroup_columns = [plan.test.read_column(name) for name in subgroup]  # a wrong name must fail before the fits
    assessment = get_adapter(plan.test.design).assess_model(plan, request, fit_config, compare, unit)
    context = ReportContext(plan, assessment, fit_config, compare, subgroup_columns, unit)
    header = {
        "version": REPORT_VERSION,
        "file": plan.test.path.name,
        "unit": unit,
        "axis": assessment.axis,
        "horizon": assessment.horizon,
    }
    with tqdm(SECTIONS.values(), "Scoring", unit="section", delay=PROGRESS_DELAY, disable=None) as sections:
        return header | {section.key: context.get_result(section) for section in sections}


def _validate_event_count(source: CohortFile) -> None:
    if (event_count := (source.cohort.outcome.event == 1).sum()) < MIN_EVENTS:
        raise InputError(f"{source.path} has {event_count} events; validation needs at least {MIN_EVENTS}. Add data.")


def _resolve_unit(plan: ValidationPlan, unit: str | None) -> str | None:
    """Return `unit`, or else the unit that the data imply: times computed from dates are in days."""
    implied_unit = (
        "days" if plan.test.options.start else plan.saved_model.notes_.get("unit") if plan.saved_model else None
    )
    if unit and implied_unit and unit.casefold().rstrip("s") != implied_unit.casefold().rstrip("s"):
        raise InputError(
            f"--unit is {unit!r}, but these times are {implied_unit}, and --unit does not convert them. Leave it out."
        )
    return unit or implied_unit


def _normalize_names(names: Sequence[str]) -> list[str]:
    """Return `names` without duplicates. A single string is one name."""
    return list(dict.fromkeys([names] if isinstance(names, str) else names))
