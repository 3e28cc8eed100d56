"""The report's baseline Cox models: ridge, stepwise, on restricted cubic splines, and on an existing score.

Model selection uses the quadratic approximation c'b - b'Ib / 2 to the log partial likelihood of the coefficients b,
where c is `linear_coefficient` and I is `information`.
"""

from dataclasses import replace
from typing import Self

import numpy as np
from scipy.stats import norm

from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.eval.baselines.proportional import ProportionalHazards, RidgeCox
from survpfn.stats.cox import PartialLikelihood
from survpfn.stats.follow_up import compute_effective_size, get_case_weights
from survpfn.stats.splines import build_spline_basis, select_spline_knots

PENALTIES = np.geomspace(1e5, 0.1, 25)
NONLINEAR_SCALES = (1.0, 0.4, 0.15, 0.03)  # prior standard deviation of nonlinear terms, relative to linear ones
SUFFICIENT_EVENTS_PER_COLUMN = 100  # per column, ten times the usual rule; above it the penalty has no practical effect
MAX_STEPWISE_CANDIDATES = 200  # the columns with the largest univariate score statistic
STEPWISE_PENALTY = 4.0  # a prior standard deviation of 0.5 for a log hazard ratio
KNOT_COUNT, MIN_DISTINCT_VALUES = 4, 6
MAX_SPLINE_COLUMNS = 30  # the columns whose splines have the largest score statistic
MAX_ITERATIONS = 3  # of selecting terms or penalties and refitting
TOLERANCE = 0.01  # in log likelihood; after a Newton step that gains this much, far less remains


def normalize_weights_to_effective_size(outcome: Outcome) -> Outcome:
    """Return `outcome` with case weights scaled so that the events' weights sum to their Kish effective size.

    A penalty assumes that the log likelihood is on the scale of the number of independent events.
    """
    if outcome.weight is None:
        return outcome
    weight = get_case_weights(outcome)
    event_weight = weight[outcome.event > 0]
    return replace(outcome, weight=weight * compute_effective_size(event_weight) / event_weight.sum())


class RandomTieBreakingCox(ProportionalHazards):
    """Fits with tied events in a random order, which approximates Efron's method.

    Breslow's method would shrink both the effects and the risks where times are coarse, such as whole years.
    """

    def fit(self, x: np.ndarray, cohort: Cohort) -> Self:
        outcome = normalize_weights_to_effective_size(cohort.outcome)
        times = np.union1d(outcome.entry, outcome.time)
        entry_rank, time_rank = (np.searchsorted(times, values) + 1.0 for values in (outcome.entry, outcome.time))
        time_rank -= (outcome.event > 0) * np.random.default_rng(0).random(len(time_rank))
        ranked_outcome = replace(outcome, entry=entry_rank * (outcome.entry > 0), time=time_rank)
        super().fit(x, replace(cohort, outcome=ranked_outcome))
        event_times = times[np.ceil(self.baseline_hazard.times).astype(int) - 1]
        self.baseline_hazard = replace(self.baseline_hazard, times=event_times)
        return self


class LinearCox(RandomTieBreakingCox, RidgeCox):
    """Ridge Cox that skips the penalty search above `SUFFICIENT_EVENTS_PER_COLUMN`."""

    def select_penalty(self, x: np.ndarray, cohort: Cohort) -> float:
        event_count = get_case_weights(cohort.outcome) @ (cohort.outcome.event > 0)
        return 1.0 if event_count > SUFFICIENT_EVENTS_PER_COLUMN * x.shape[1] else super().select_penalty(x, cohort)


class StepwiseCox(RandomTieBreakingCox):
    """Forward selection by BIC, for tables in which few columns have an effect."""

    def fit_risk_model(self, x: np.ndarray, cohort: Cohort) -> None:
        likelihood, standard_deviation = PartialLikelihood(cohort.outcome), x.std(0) + 1e-9
        residuals = _compute_null_residuals(likelihood)
        self.columns = np.argsort(-np.abs(residuals @ x) / standard_deviation)[:MAX_STEPWISE_CANDIDATES]
        # The largest likelihood ratio statistic of many null columns is about 2 log(columns) (Foster and George 1994).
        entry_penalty = max(np.log(likelihood.event_counts.sum()), 2 * np.log(x.shape[1]))
        x, self.coefficients = x[:, self.columns], np.zeros(len(self.columns))
        for _ in range(MAX_ITERATIONS):
            score, information = likelihood.compute_derivatives(x, self.coefficients)
            selected = _select_forward(
                score + information @ self.coefficients,
                information + STEPWISE_PENALTY * np.eye(len(score)),
                entry_penalty,
            )
            if (selected == (self.coefficients != 0)).all():
                break
            self.coefficients[~selected] = 0
            self.coefficients[selected] = likelihood.fit_coefficients(
                x[:, selected], STEPWISE_PENALTY, self.coefficients[selected], TOLERANCE
            )

    def predict_risk(self, x: np.ndarray) -> np.ndarray:
        return x[:, self.columns] @ self.coefficients


class SplineCox(RandomTieBreakingCox):
    """Ridge Cox plus nonlinear spline terms of the continuous columns, which have a separate penalty.

    Both penalties maximize the Laplace approximation to the marginal likelihood.
    """

    def fit_risk_model(self, x: np.ndarray, cohort: Cohort) -> None:
        likelihood = PartialLikelihood(cohort.outcome)
        self._select_splines(x, likelihood)
        # A ridge solution lies in the row space of `x`, which for a wide table has the lower dimension.
        row_basis = np.linalg.qr(x.T).Q if x.shape[1] > len(x) else None
        linear_terms, nonlinear_terms = x if row_basis is None else x @ row_basis, self._compute_nonlinear_terms(x)
        terms, linear_count = np.hstack([linear_terms, nonlinear_terms]), linear_terms.shape[1]
        scales = [
            np.append(np.ones(linear_count), np.full(nonlinear_terms.shape[1], nonlinear_scale))
            for nonlinear_scale in (NONLINEAR_SCALES if nonlinear_terms.size else NONLINEAR_SCALES[:1])
        ]
        coefficients, previous_indices = np.zeros(terms.shape[1]), None
        for _ in range(MAX_ITERATIONS):
            score, information = likelihood.compute_derivatives(terms, coefficients)
            linear_coefficient = score + information @ coefficients
            evidence = np.array(
                [
                    _compute_evidence(linear_coefficient * scale, information * np.outer(scale, scale))
                    for scale in scales
                ]
            )
            scale_index, penalty_index = indices = divmod(int(evidence.argmax()), len(PENALTIES))
            if indices == previous_indices:
                break
            scale, previous_indices = scales[scale_index], indices
            coefficients = scale * likelihood.fit_coefficients(
                terms * scale, PENALTIES[penalty_index], coefficients / scale, TOLERANCE
            )
        self.slopes = coefficients[:linear_count] if row_basis is None else row_basis @ coefficients[:linear_count]
        self.nonlinear_coefficients = coefficients[linear_count:]

    def predict_risk(self, x: np.ndarray) -> np.ndarray:
        return x @ self.slopes + self._compute_nonlinear_terms(x) @ self.nonlinear_coefficients

    def _select_splines(self, x: np.ndarray, likelihood: PartialLikelihood) -> None:
        """Set `splines` to the (column, knots, projection) of up to `MAX_SPLINE_COLUMNS` columns."""
        residuals = _compute_null_residuals(likelihood)
        distinct_counts = np.count_nonzero(np.diff(np.sort(x, 0), axis=0), 0) + 1
        candidates = []
        for column in np.flatnonzero(distinct_counts >= MIN_DISTINCT_VALUES):
            knots = select_spline_knots(x[:, column], KNOT_COUNT)
            orthonormal, triangular = np.linalg.qr(_build_spline_basis(x[:, column], knots))
            if len(knots) > 2 and np.abs(np.diag(triangular)).min() > 1e-8:
                # Maps the basis to terms of unit variance, uncorrelated with the linear term and with each other.
                projection = np.linalg.inv(triangular)[:, 2:] * np.sqrt(len(x))
                candidates.append((np.square(residuals @ orthonormal[:, 1:]).sum(), column, knots, projection))
        candidates.sort(key=lambda candidate: -candidate[0])
        self.splines = [candidate[1:] for candidate in candidates[:MAX_SPLINE_COLUMNS]]

    def _compute_nonlinear_terms(self, x: np.ndarray) -> np.ndarray:
        blocks = [_build_spline_basis(x[:, column], knots) @ projection for column, knots, projection in self.splines]
        return np.hstack([np.empty((len(x), 0)), *blocks])


class ScoreCox(RandomTieBreakingCox):
    """Converts an existing risk score to probabilities, by a monotonic function of the score.

    A numeric score enters unchanged, or as normal scores of its ranks if those fit better, as for a skewed score.
    """

    def fit_risk_model(self, x: np.ndarray, cohort: Cohort) -> None:
        likelihood, fits = PartialLikelihood(cohort.outcome), []
        self.distinct_values, counts = np.unique(x[:, 0], return_counts=True)
        normal_scores = norm.ppf((np.cumsum(counts) - counts / 2) / len(x))
        for transformed in (self.distinct_values, normal_scores) if x.shape[1] == 1 else (self.distinct_values,):
            self.transformed_values = transformed
            terms = self._transform_score(x)
            coefficients = likelihood.fit_coefficients(terms, PENALTIES[-1])
            fits.append((likelihood(terms @ coefficients), transformed, coefficients))
        _, self.transformed_values, self.coefficients = max(fits, key=lambda fit: fit[0])

    def predict_risk(self, x: np.ndarray) -> np.ndarray:
        return self._transform_score(x) @ self.coefficients

    def _transform_score(self, x: np.ndarray) -> np.ndarray:
        """Return `x` with column 0 interpolated, and extrapolated with slope 1 outside the training range."""
        excess = x[:, 0] - np.clip(x[:, 0], self.distinct_values[0], self.distinct_values[-1])
        return np.column_stack([np.interp(x[:, 0], self.distinct_values, self.transformed_values) + excess, x[:, 1:]])


def _compute_null_residuals(likelihood: PartialLikelihood) -> np.ndarray:
    """Return the case-weighted martingale residuals (rows,) of the model without covariates."""
    return likelihood.weight * (
        likelihood.event_mask - likelihood.compute_expected_events(np.zeros(len(likelihood.weight)))
    )


def _select_forward(linear_coefficient: np.ndarray, information: np.ndarray, entry_penalty: float) -> np.ndarray:
    """Return the mask of terms that enter greedily, each adding over `entry_penalty` to twice the log likelihood."""
    selected = np.zeros(len(linear_coefficient), bool)
    while (gain := ~selected * linear_coefficient**2 / np.maximum(np.diag(information), 1e-9)).max() > entry_penalty:
        selected[pivot := gain.argmax()] = True
        multiplier = information[pivot] / information[pivot, pivot]
        linear_coefficient = linear_coefficient - multiplier * linear_coefficient[pivot]
        information = information - np.outer(multiplier, information[pivot])
    return selected


def _build_spline_basis(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(values)), values, build_spline_basis(values, knots)])


def _compute_evidence(linear_coefficient: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Return twice the log marginal likelihood for each of `PENALTIES`, up to a constant."""
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    eigenvalues, penalties = np.maximum(eigenvalues, 0), PENALTIES[:, None]
    fit_term = (linear_coefficient @ eigenvectors) ** 2 / (eigenvalues + penalties)
    return (fit_term - np.log1p(eigenvalues / penalties)).sum(1)
