"""Calibration at one horizon: the slope, observed over expected, and the smooth curve with its ICI.

Each regresses the events up to the horizon on the complementary log-log of the predicted risk (Austin et al. 2020),
with a Cox model or, under competing risks, a Fine-Gray model. Rows are grouped by prediction and time by period, which
reduces the fit to a small Poisson table. That barely changes the result, and lets all resamples be fitted as a batch.
"""

from dataclasses import dataclass

import numpy as np

from survpfn.stats.censoring import CensoringWeights, divide_or_default, group_rows_by_stratum
from survpfn.stats.cox import MIN_LOG_HAZARD_RATIO
from survpfn.stats.follow_up import OutcomeArrays, get_case_weights
from survpfn.stats.kaplan_meier import StepFunction
from survpfn.stats.splines import build_calibration_basis, compute_cloglog
from survpfn.stats.time_grid import compute_expected_events_by_period, compute_period_ends, compute_period_overlap

GROUP_COUNT, PERIOD_COUNT = 100, 12
RIDGE = 0.01  # keeps the coefficients finite when there are few events
MAX_NEWTON_STEPS = 25
# In standardised coefficients. Convergence is quadratic, so the error after a step is about the step's square.
MAX_STEP_SIZE, CONVERGENCE_TOLERANCE = 1.0, 1e-3


@dataclass(frozen=True)
class CalibrationFit:
    """The calibration of one model's predictions. Resample 0 is the original sample."""

    predicted: np.ndarray  # (groups,): the mean predicted risk of each group, in increasing order
    smoothed: np.ndarray  # (resamples, groups): the smoothed observed risk
    group_fractions: np.ndarray  # (resamples, groups): of the total case weight
    slope: np.ndarray  # (resamples,): NaN if all predictions are equal
    observed: np.ndarray  # (resamples,): the overall observed risk

    @property
    def expected(self) -> np.ndarray:
        """The mean predicted risk: (resamples,)."""
        return self.group_fractions @ self.predicted

    @property
    def horizon_ici(self) -> np.ndarray:
        """The integrated calibration index at the horizon, mean |smoothed - predicted|: (resamples,).

        The smoother uses only the events up to the horizon. The benchmark's ICI in `eval.metrics` is a different
        measure: its smoother assumes proportional hazards over all follow-up.
        """
        return (self.group_fractions * np.abs(self.smoothed - self.predicted)).sum(1)

    @property
    def bootstrap_curve_deviation(self) -> np.ndarray:
        """The mean distance of each resample's curve from the original, which bounds the change in `horizon_ici`."""
        return np.abs(self.smoothed - self.smoothed[0]) @ self.group_fractions[0]

    def compute_error_quantile(self, level: float) -> np.ndarray:
        """Return the `level` quantile over subjects of |smoothed - predicted|, such as E50 or E90: (resamples,)."""
        return self._compute_quantile(np.abs(self.smoothed - self.predicted), level)

    def compute_deviation_quantile(self, level: float) -> np.ndarray:
        """Return the `level` quantile of the distance of each resample's curve from the original: (resamples,)."""
        return self._compute_quantile(np.abs(self.smoothed - self.smoothed[0]), level)

    def _compute_quantile(self, values: np.ndarray, level: float) -> np.ndarray:
        """Return the quantile of `values` (resamples, groups), weighted by the original sample's group fractions."""
        return np.quantile(values, level, axis=1, weights=self.group_fractions[0], method="inverted_cdf")


class EventTable:
    """Each row's observed and expected events of `cause` up to `horizon`.

    The first column of `bootstrap_weights` (rows, resamples) must be the original sample.
    """

    def __init__(
        self,
        outcome: OutcomeArrays,
        censoring_weights: CensoringWeights,
        cause: int,
        horizon: float,
        bootstrap_weights: np.ndarray,
    ) -> None:
        self.weight, self.bootstrap_weights = (
            get_case_weights(outcome) / get_case_weights(outcome).mean(),
            bootstrap_weights,
        )
        case_mask = (outcome.event == cause) & (outcome.time <= horizon)
        times = np.unique(np.append(outcome.time[case_mask], [horizon]))
        incidence = censoring_weights.estimate_incidence(outcome, cause)
        increments = np.diff(-np.log1p(-np.minimum(incidence(times), 1 - 1e-6)), prepend=0)
        end_times = compute_period_ends(outcome.time[case_mask] if case_mask.any() else times, PERIOD_COUNT)
        self.observed_risk = float(incidence(horizon))
        self.period_hazard = np.bincount(np.searchsorted(end_times, times), increments)[: len(end_times)]

        # Weights are stabilised by the pooled observation curve, so that one stratum gives the unweighted Cox model.
        pooled_curve = CensoringWeights.estimate(outcome).observation_curves[0]
        increments = increments * pooled_curve.evaluate_left_limit(times)
        self.exposure = np.zeros((len(case_mask), len(end_times)))
        stratum_rows = group_rows_by_stratum(censoring_weights.stratum)
        for rows, stratum_weights in zip(stratum_rows, censoring_weights.compute_stratum_weights(times), strict=False):
            hazard = StepFunction(times, np.append([0], np.cumsum(increments * stratum_weights)))
            entry, time = outcome.entry[rows], outcome.time[rows]
            self.exposure[rows] = compute_expected_events_by_period(entry, time, case_mask[rows], hazard, end_times)
        # In the Fine-Gray model, a row with a competing event stays in the risk set.
        hazard = StepFunction(times, np.append([0], np.cumsum(increments)))
        competing_event_mask = (outcome.event > 0) & (outcome.event != cause)
        later_exposure = compute_period_overlap(hazard(outcome.time[competing_event_mask]), np.inf, hazard(end_times))
        self.exposure[competing_event_mask] += (
            censoring_weights.exit_weights[competing_event_mask, None] * later_exposure
        )
        self.exposure *= self.weight[:, None]
        self.events = (
            case_mask * censoring_weights.exit_weights * pooled_curve.evaluate_left_limit(outcome.time) * self.weight
        )
        period_one_hot = np.searchsorted(end_times, outcome.time)[:, None] == np.arange(len(end_times))
        self.period_events = bootstrap_weights.T @ (period_one_hot * self.events[:, None])  # (resamples, periods)

    def fit_calibration(self, risk: np.ndarray) -> CalibrationFit:
        """Return the calibration of `risk` (rows,), the predicted probability of an event by the horizon."""
        score = compute_cloglog(risk)
        cut_points = np.quantile(score, np.arange(1, GROUP_COUNT) / GROUP_COUNT)
        groups = group_rows_by_stratum(np.unique(np.searchsorted(cut_points, score), return_inverse=True)[1])
        values = np.column_stack([risk, score, build_calibration_basis(score)])
        means = np.array([self.weight[rows] @ values[rows] / self.weight[rows].sum() for rows in groups])
        summands = np.column_stack([self.weight, self.events, self.exposure])
        totals = np.stack([self.bootstrap_weights[rows].T @ summands[rows] for rows in groups], 2)
        group_weights, events, exposure = totals[:, 0], totals[:, 1], totals[:, 2:]  # each (resamples, ..., groups)

        def predict_risk(hazard_ratio: np.ndarray) -> np.ndarray:
            expected = (exposure @ hazard_ratio[..., None])[..., 0]
            baseline_hazard = divide_or_default(self.period_events, expected, 0) @ self.period_hazard
            return -np.expm1(-hazard_ratio * baseline_hazard[:, None])

        basis = means[:, 2:]
        smoothed = predict_risk(_compute_hazard_ratios(self._fit_coefficients(basis, events, exposure), basis))
        slope = self._fit_coefficients(basis[:, :1], events, exposure)[:, 0] / (score.std() + 1e-9)
        overall_risk = predict_risk(np.ones_like(group_weights))[:, 0]
        return CalibrationFit(
            predicted=means[:, 0],
            smoothed=smoothed,
            group_fractions=divide_or_default(group_weights, group_weights.sum(1, keepdims=True)),
            slope=np.where(events.any(1) & (score.std() > 1e-6), slope, np.nan),
            observed=self.observed_risk * divide_or_default(overall_risk, overall_risk[:1], 0),
        )

    def _fit_coefficients(self, basis: np.ndarray, events: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """Return the coefficients (resamples, terms) by Newton's method, with the period intercepts profiled out."""
        term_count = basis.shape[1]
        coefficients = np.zeros((len(events), term_count))
        monomials = np.column_stack(
            [np.ones(len(basis)), basis, (basis[:, None] * basis[..., None]).reshape(len(basis), -1)]
        )
        unconverged = np.arange(len(events))
        for _ in range(MAX_NEWTON_STEPS):
            current, period_events = coefficients[unconverged], self.period_events[unconverged]
            sums = (exposure[unconverged] * _compute_hazard_ratios(current, basis)[:, None]) @ monomials
            moments = divide_or_default(sums[..., 1:], sums[..., :1], 0)
            mean = moments[..., :term_count]
            second_moment = moments[..., term_count:].reshape(*period_events.shape, term_count, term_count)
            score = events[unconverged] @ basis - np.einsum("rp,rpt->rt", period_events, mean) - RIDGE * current
            covariance = second_moment - mean[..., None] * mean[..., None, :]
            information = np.einsum("rp,rpst->rst", period_events, covariance)
            step = np.linalg.solve(information + RIDGE * np.eye(term_count), score[..., None])[..., 0]
            step_size = np.abs(step).max(1)
            coefficients[unconverged] += step / np.maximum(step_size / MAX_STEP_SIZE, 1)[:, None]
            if not len(unconverged := unconverged[step_size > CONVERGENCE_TOLERANCE]):
                break
        return coefficients


def _compute_hazard_ratios(coefficients: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return each group's hazard relative to the largest: (resamples, groups)."""
    log_hazard = coefficients @ basis.T
    return np.exp(np.maximum(log_hazard - log_hazard.max(1, keepdims=True), MIN_LOG_HAZARD_RATIO))
