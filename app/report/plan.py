"""The validation scheme: which rows are used for fitting and for testing, and over which times they are scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from survpfn.app.designs.administrative_censoring import censor_cohort
from survpfn.app.models import FOLD_SEED, DesignEstimator, create_grouped_folds
from survpfn.app.prediction.request import choose_default_times
from survpfn.app.report.calendar_time import compute_split_times
from survpfn.common.errors import InputError
from survpfn.data.cohort.assemble import CohortFile
from survpfn.data.outcome import Outcome
from survpfn.data.variables import infer_kind
from survpfn.eval.folds import Split
from survpfn.model.support import TimeSupport
from survpfn.stats.kaplan_meier import count_at_risk

TEMPORAL_TRAINING_FRACTION = 0.7


@dataclass(frozen=True)
class ValidationPlan:
    """The training and test cohorts, which may be the same object, and their splits."""

    scheme: Literal["folds", "temporal", "external", "saved"]
    description: str  # completes the sentence "Models were assessed by"
    training: CohortFile
    test: CohortFile
    splits: Sequence[Split]  # row indices into the training cohort and into the test cohort
    # A model that is tested without refitting. Its training data are unavailable, so `training` is the test cohort,
    # to which only the model without covariates and the existing scores are fitted.
    saved_model: DesignEstimator | None = None
    # `training` on its original time scale, if times have been shifted to count from each row's start.
    unshifted_training: CohortFile | None = None
    caveats: Sequence[str] = ()  # limitations of the scheme, for the verdict
    models_censoring: bool = True  # if False, one Kaplan-Meier curve gives the censoring weights of all rows
    predicted_risk_columns: Sequence[str] = ()  # risks by the horizon, which are scored without refitting
    threshold: float | None = None  # the risk threshold of the net benefit

    def read_existing_score(self, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the existing score `name` as one-column tables of the training cohort and of the test cohort."""
        score = self.training.read_column(name)
        if score.nunique() < 2:
            raise InputError(f"--compare needs a score that varies, and {score.name!r} does not. Choose another.")
        return score.to_frame(), self.test.read_column(name, infer_kind(score)).rename(score.name).to_frame()

    def read_predicted_risk(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return the probabilities in the column `name` for `rows` of the test cohort."""
        risk = self.test.read_column(name, "number").iloc[rows]
        if len(invalid := risk[~risk.between(0, 1)].sort_index()):
            value = "a missing value" if np.isnan(invalid.iloc[0]) else f"{invalid.iloc[0]:g}"
            raise InputError(
                f"{self.test.path}, column {risk.name!r}, row {invalid.index[0]}: --predicted-risk needs a probability "
                f"from 0 to 1, got {value}. Correct it or drop the row. For a score on another scale, use --compare."
            )
        return risk.to_numpy(float)


def plan_cross_validation(source: CohortFile) -> ValidationPlan:
    """Return a plan with stratified folds that keep each group, or each subject, in one fold."""
    splits = create_grouped_folds(source)
    description = f"{len(splits)}-fold cross-validation, stratified by event (seed {FOLD_SEED})"
    if group_column := source.options.group:
        description += f", with the rows of each value of {group_column!r} kept in one fold"
    elif len(np.unique(source.group)) < len(source.group):
        description += ", with the rows of each subject kept in one fold"
    return ValidationPlan("folds", description, source, source, splits)


def plan_temporal_validation(source: CohortFile, column: str, unit: str | None = None) -> ValidationPlan:
    """Return a plan that fits on the groups with the lowest values of `column`, and tests on the rest.

    Training outcomes are censored when the first test subject enters. `unit` is the unit of the follow-up times.
    """
    outcome, values = source.cohort.outcome, source.read_column(column)
    if values.dtype.kind not in "fM" or values.isna().any():
        problem = f"is missing in {values.isna().sum()} rows" if values.dtype.kind in "fM" else "is categorical"
        raise InputError(f"--temporal needs a date or number in every row, but {values.name!r} {problem}.")
    group_minimum = values.groupby(source.group).transform("min")
    # One value per subject; otherwise a subject would be weighted by its number of rows.
    subject_values = group_minimum.groupby(source.cohort.subject).first()
    cutoff = min(
        subject_values.quantile(TEMPORAL_TRAINING_FRACTION, interpolation="lower"),
        group_minimum[group_minimum < group_minimum.max()].max(),
    )
    train, test = np.flatnonzero(group_minimum <= cutoff), np.flatnonzero(group_minimum > cutoff)
    if outcome[train].causes != outcome.causes or not len(test):
        raise InputError(
            f"--temporal {values.name!r} does not divide the cohort into earlier rows, with events of every cause, and "
            f"later ones: it gives {len(train)} earlier and {len(test)} later rows. Choose another column."
        )
    cutoff_text = f"{cutoff:%Y-%m-%d}" if values.dtype.kind == "M" else f"{cutoff:.10g}"
    description = (
        f"temporal validation: fitted on the {len(train)} rows with {values.name!r} up to {cutoff_text} "
        f"and tested on the {len(test)} later ones"
    )
    if (split_times := compute_split_times(source, values, test, unit)) is None:
        caveat = (
            f"{values.name!r} is not a date or a year, so training outcomes could not be censored at the split. They "
            "may include events from the test period, which makes the scores optimistic."
        )
        return ValidationPlan("temporal", description, source, source, [(train, test)], caveats=[caveat])
    event_count = np.count_nonzero(outcome.event[train])
    train = train[outcome.entry[train] < split_times[train]]
    limit = np.full(len(outcome), np.inf)
    limit[train] = split_times[train]
    source = censor_cohort(source, limit)
    training_outcome = source.cohort.outcome[train]
    if training_outcome.causes != outcome.causes:
        raise InputError(
            f"--temporal {values.name!r} leaves no training event of some cause before the split after {cutoff_text}. "
            "Check that the column is the start of follow-up, and that --unit is the unit of the times."
        )
    description += (
        ". Training outcomes were censored when the first test subject entered, which removed "
        f"{event_count - np.count_nonzero(training_outcome.event)} of their {event_count} events"
    )
    return ValidationPlan("temporal", description, source, source, [(train, test)])


def plan_external_validation(training: CohortFile, test: CohortFile) -> ValidationPlan:
    """Return a plan that fits on all of `training` and tests on all of `test`."""
    description = f"external validation: fitted on {training.path.name} and tested on {test.path.name}"
    split = np.arange(len(training.cohort)), np.arange(len(test.cohort))
    return ValidationPlan("external", description, training, test, [split])


def plan_saved_model_validation(model: DesignEstimator, model_name: str | None, test: CohortFile) -> ValidationPlan:
    """Return a plan that tests the fitted `model` on all of `test`."""
    description = f"external validation: {model_name or 'a fitted model'} was tested, unchanged, on {test.path.name}"
    rows = np.arange(len(test.cohort))
    return ValidationPlan("saved", description, test, test, [(rows, rows)], model)


def resolve_scoring_window(plan: ValidationPlan, given: float | str | None) -> tuple[float, float]:
    """Return the start and the last time that every split's model supports.

    The start is `given` or, by default, the first time at which both cohorts have a stable risk set.
    """
    test_support = TimeSupport.from_outcome(plan.test.cohort.outcome[np.concatenate([test for _, test in plan.splits])])
    outcome = plan.training.cohort.outcome
    get_range = (
        plan.saved_model.supported_range
        if plan.saved_model and not plan.unshifted_training
        else TimeSupport.from_outcome(outcome).get_supported_range
    )
    start, end = get_range(max(get_range(None)[0], test_support.start) if given is None else float(given))
    return start, min(end, *(outcome.time[train].max() for train, _ in plan.splits))


def resolve_evaluation_times(
    requested_times: Sequence[float], test_outcome: Outcome, start: float, end: float
) -> np.ndarray:
    """Return `requested_times`, or round default times if it is empty.

    Raise `InputError` unless training and test rows are at risk at each time, and an event occurs by the last.
    """
    end, event_times = min(end, np.nextafter(test_outcome.time.max(), 0)), test_outcome.time[test_outcome.event == 1]
    if len(requested_times) and not start < min(requested_times) <= max(requested_times) <= end:
        raise InputError(
            f"--at must lie after {start:g} and before {end:g}, while every fold is still followed up; "
            f"got {_format_times(requested_times)}."
        )
    times = np.array(requested_times, float) if len(requested_times) else choose_default_times(event_times, start, end)
    times = times[times > start]
    if not len(times) or not count_at_risk(test_outcome.entry, test_outcome.time, times).all():
        raise InputError(
            f"No held-out row is at risk at one or more of the times [{_format_times(times.tolist())}]. "
            f"Choose others with --at, up to {end:g}."
        )
    if times[-1] < (first_event_time := event_times.min()):
        raise InputError(
            f"No held-out row has an event before {first_event_time:g}, but the horizon is {times[-1]:g}. "
            "Choose a later time with --at."
        )
    return times


def _format_times(times: Sequence[float]) -> str:
    return ", ".join(f"{time:g}" for time in times)
