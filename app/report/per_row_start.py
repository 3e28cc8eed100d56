"""Validation conditional on a start time per row, such as the ten-year risk from each patient's age at entry.

The cohorts' times are shifted to count from that start, which becomes a covariate. The baseline models and the measures
use the shifted times. SurvPFN is fitted on the original times, and predicts as `predict --given COL --within T` does.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from survpfn.app.report.plan import ValidationPlan
from survpfn.common.errors import InputError
from survpfn.data.cohort.assemble import CohortFile
from survpfn.data.outcome import Outcome
from survpfn.eval.predictor import SurvPFNPredictor
from survpfn.model.estimator import SurvPFN
from survpfn.stats.censoring import divide_or_default
from survpfn.stats.follow_up import get_case_weights
from survpfn.stats.kaplan_meier import StepFunction, estimate_cumulative_hazard

START_COLUMN = "time at the start"


def shift_plan_times(plan: ValidationPlan, column: str) -> ValidationPlan:
    """Return `plan` with times that count from `column`. Each subject must have one row and an exact time."""
    test = _shift_cohort_times(plan.test, column)
    training = test if plan.training is plan.test else _shift_cohort_times(plan.training, column)
    description = (
        f"{plan.description}. Times count from each row's own {column!r}, on which the model without covariates was "
        "conditioned "
        "and which the other rivals took as a covariate"
    )
    return replace(plan, description=description, training=training, test=test, unshifted_training=plan.training)


class PerRowStartPredictor(SurvPFNPredictor):
    """Predicts at times that count from each row's `START_COLUMN`, with a model fitted on the original times."""

    def __init__(self, model: SurvPFN) -> None:
        self.model = model

    def predict(
        self, x: pd.DataFrame, times: np.ndarray, start: float = 0, cause: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a risk score (rows,) and the incidence (rows, times).

        The score is the incidence at the last time, because a hazard ratio would ignore each row's start.
        """
        model, given = self.model, x[START_COLUMN].to_numpy()
        # A held-out row may start outside the follow-up of its training fold.
        given = np.where(np.isnan(model.follow_up_end(given)), given.clip(model.start_, model.end_), given)
        given = np.where(np.isnan(model.follow_up_end(given)), model.start_, given)
        covariates = x.drop(columns=START_COLUMN)
        incidence = model.predict_cumulative_incidence(covariates, times, given, extrapolate=True, elapsed=True)[cause]
        return incidence[:, times.argmax()], incidence


def predict_nonparametric_incidence(outcome: Outcome, start_times: np.ndarray, durations: np.ndarray) -> np.ndarray:
    """Return the Aalen-Johansen incidence of cause 1 within `durations` of each of `start_times`: (rows, durations).

    This model ignores the covariates but, like SurvPFN, conditions on each row's start, such as its age.
    """
    hazard = estimate_cumulative_hazard(outcome.time, outcome.event, outcome.entry, outcome.weight)
    has_event = outcome.event > 0
    time_index, weight = np.searchsorted(hazard.times, outcome.time[has_event]), get_case_weights(outcome)[has_event]
    cause_weight = np.bincount(time_index, weight * (outcome.event[has_event] == 1))
    cause_hazard = -np.expm1(-np.diff(hazard.values)) * divide_or_default(
        cause_weight, np.bincount(time_index, weight), 0
    )
    # Stay in log space: a risk set that empties early takes the unconditional survival to almost 0.
    log_increments = np.log(cause_hazard, out=np.full(len(cause_hazard), -np.inf), where=cause_hazard > 0)
    log_tails = np.logaddexp.accumulate(np.append(log_increments - hazard.values[:-1], -np.inf)[::-1])[::-1]
    log_tail, start = StepFunction(hazard.times, log_tails), start_times[:, None]
    return (np.exp(log_tail(start) + hazard(start)) - np.exp(log_tail(start + durations) + hazard(start))).clip(0, 1)


def _shift_cohort_times(source: CohortFile, column: str) -> CohortFile:
    start, outcome = source.read_column(column, "number"), source.cohort.outcome
    if (is_invalid := ~((start >= 0) & ((start < outcome.time) | (start == 0)))).any():
        row = is_invalid.idxmax()
        raise InputError(
            f"{source.path}, column {start.name!r}, row {row}: --given needs a time from 0 to before the end of that "
            f"row's follow-up, got {start[row]:g}. Correct it or drop the row."
        )
    offset = start.to_numpy()
    outcome = replace(outcome, entry=np.maximum(outcome.entry - offset, 0), time=outcome.time - offset)
    return replace(source, cohort=replace(source.cohort, x=source.x.assign(**{START_COLUMN: start}), outcome=outcome))
