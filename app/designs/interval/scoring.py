"""Scores of predicted survival under interval censoring, and the interval-censored Cox baseline model."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from survpfn.common.errors import InputError
from survpfn.data.designs.censoring_intervals import Intervals
from survpfn.eval.feature_encoder import FeatureEncoder
from survpfn.model.designs.interval.baseline import (
    QUANTILE_BINS,
    UNIFORM_BINS,
    IntervalLikelihood,
    SmoothBaseline,
    build_examination_grid,
)
from survpfn.model.estimator import SurvPFN
from survpfn.stats.time_grid import RELATIVE_TIME_TOLERANCE

SCORE_BIN_COUNT = 8
MIN_CUMULATIVE_HAZARD = 0.01  # added to every curve, uniformly over follow-up, to keep losses finite
MAX_CONCORDANCE_SUBJECTS = 1500
COARSE_BIN_COUNTS = 4, 6  # quantile bins and uniform bins; sufficient to estimate the Cox coefficients
MAX_TURNBULL_EDGES = 200
TURNBULL_BIN_COUNT = 40  # used above `MAX_TURNBULL_EDGES`; the estimate has only about n^(1/3) steps
RIDGE_PER_COLUMN = 1.0  # gives the total log hazard ratio a prior variance of about 1


class IntervalScorer:
    """The `DesignScorer` of interval censoring: the negative log-likelihood of each row's interval, and C."""

    baseline_names = ("Turnbull", "Cox")
    loss_name, pointwise_loss_name, axis_label = "Log loss", "", "Risk"
    methods_text = (
        "The comparators are Turnbull's estimate and a lightly penalised Cox model with a smooth baseline, fitted by "
        "the interval-censored likelihood. The log loss is minus the log of the probability given to each row's "
        "interval, or of the density at an exact time, with every model's hazard made constant within about "
        f"{SCORE_BIN_COUNT} stretches of all follow-up. C counts the pairs whose order is certain. Examinations are "
        "assumed to be timed independently of the event, given the covariates. Neither score uses censoring weights; "
        "the observed risks average Turnbull's estimate over the groups that share a censoring curve."
    )

    def __init__(self, y: pd.DataFrame, start: float) -> None:
        intervals, self.start, self.quantities = Intervals.parse(y), start, ["Event"]
        # Selecting the rows that were observed event-free after `start` instead would exclude the early events.
        self.rows = np.flatnonzero(intervals.entry >= start)
        self.intervals, self.follow_up_subject = intervals[self.rows], np.arange(len(self.rows))
        if not self.intervals.has_event.any():
            raise InputError(
                f"Interval-censored rows are scored from their entry, and none with an event enters at {start:g} or "
                "later. Leave out --given."
            )
        self.follow_up, self.edges = (
            self.intervals.follow_up,
            build_examination_grid(self.intervals, SCORE_BIN_COUNT, 1),
        )
        self.subject_follow_up = self.follow_up

    def create_grid(self, horizon: float) -> np.ndarray:
        return self.edges

    def predict_survpfn(
        self, model: SurvPFN, x_test: pd.DataFrame, subjects: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        return 1 - model.predict_survival(x_test, times, self.start, extrapolate=True)[None]

    def predict_baseline(
        self, x: pd.DataFrame, y: pd.DataFrame, x_test: pd.DataFrame, subjects: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        return 1 - IntervalCensoredCoxModel(x, Intervals.parse(y)).predict_survival(x_test, times, self.start)[None]

    def compute_losses(self, prediction: np.ndarray, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        widths, intervals = np.diff(times) / np.ptp(times), self.intervals[subjects]
        hazards = np.diff(-np.log1p(-np.minimum(prediction[0], 1 - 1e-6))).clip(0) + MIN_CUMULATIVE_HAZARD * widths
        log_likelihood = (
            IntervalLikelihood.from_intervals(intervals, times)
            .scale_hazards(hazards)
            .compute_row_log_likelihoods(np.ones(len(widths)))
        )
        # Convert the probability of an exact time to a density, with the full follow-up as the time unit.
        exact_width = RELATIVE_TIME_TOLERANCE * widths[np.searchsorted(times[1:-1], intervals.lower)]
        return -(log_likelihood - intervals.is_exact * np.log(exact_width))[:, None]

    def compute_concordance(self, risk: np.ndarray, subjects: np.ndarray, bootstrap_weights: np.ndarray) -> np.ndarray:
        subsample = slice(None, None, -(-len(subjects) // MAX_CONCORDANCE_SUBJECTS))
        return self.intervals[subjects[subsample]].compute_interval_concordance(
            risk[subsample], bootstrap_weights[subsample]
        )

    def estimate_observed(self, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        intervals, no_covariates = self.intervals[subjects], pd.DataFrame(index=subjects)
        survival: np.ndarray | int = 1
        if intervals.has_event.any():
            survival = IntervalCensoredCoxModel(no_covariates, intervals).predict_survival(
                no_covariates[:1], times, self.start
            )
        return np.where(times[None] <= intervals.follow_up.time.max(), 1 - survival, np.nan)


class IntervalCensoredCoxModel:
    """A ridge Cox model with a smooth baseline hazard, fitted by the interval-censored likelihood.

    Without covariates the baseline hazard is unconstrained between examinations, which gives Turnbull's estimate.
    """

    def __init__(self, table: pd.DataFrame, intervals: Intervals) -> None:
        self.encoder = FeatureEncoder(table)
        x = self.encoder(table)
        self.edges = (
            build_examination_grid(intervals, *COARSE_BIN_COUNTS) if x.any() else _create_turnbull_grid(intervals)
        )
        likelihood, bin_count = IntervalLikelihood.from_intervals(intervals, self.edges), len(self.edges) - 1
        ridge = RIDGE_PER_COLUMN * x.shape[1]

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            roots, coefficients = np.split(parameters, [bin_count])  # hazard = root^2 is non-negative and can reach 0
            hazards, scaled = roots**2, likelihood.scale_hazards(np.exp(x @ coefficients)[:, None])
            slopes = scaled.compute_row_gradients(hazards)
            gradient = np.append(2 * roots * slopes.sum(0), x.T @ (slopes @ hazards) - ridge * coefficients)
            return ridge / 2 * coefficients @ coefficients - scaled.compute_row_log_likelihoods(
                hazards
            ).sum(), -gradient

        initial = np.append(np.full(bin_count, bin_count**-0.5), np.zeros(x.shape[1]))
        solution = minimize(compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B").x
        roots, self.coefficients = np.split(solution, [bin_count])
        hazards = roots**2
        if x.any():  # refit the baseline on a finer grid, with the coefficients fixed
            self.edges = build_examination_grid(intervals, QUANTILE_BINS, UNIFORM_BINS)
            hazard_ratios = np.exp(x @ self.coefficients)
            fine_likelihood = IntervalLikelihood.from_intervals(intervals, self.edges).scale_hazards(
                hazard_ratios[:, None]
            )
            hazards = SmoothBaseline.fit(fine_likelihood, self.edges).hazards
        self.cumulative_baseline = np.append(0, np.cumsum(hazards))

    def predict_survival(self, table: pd.DataFrame, times: np.ndarray, start: float) -> np.ndarray:
        """Return S(time | event-free at `start`), with shape (rows, times)."""
        interpolate = partial(np.interp, xp=self.edges, fp=self.cumulative_baseline)
        hazard_ratios = np.exp(self.encoder(table) @ self.coefficients)
        return np.exp(-hazard_ratios[:, None] * (interpolate(times) - interpolate(start)).clip(0))


def _create_turnbull_grid(intervals: Intervals) -> np.ndarray:
    """Return all interval bounds as bin edges, or a quantile grid if they are many. An exact time gets a narrow bin."""
    just_before_exact = intervals.upper[intervals.is_exact] * (1 - 1e-9)
    edges = np.unique(np.concatenate([intervals.entry, intervals.lower, intervals.follow_up.time, just_before_exact]))
    return edges if len(edges) <= MAX_TURNBULL_EDGES else build_examination_grid(intervals, TURNBULL_BIN_COUNT, 1)
