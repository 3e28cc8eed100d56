"""A smooth baseline hazard from interval-censored rows, given each row's hazard ratios.

The hazard is constant within each time bin. With b and u a row's cumulative hazard before and inside its
interval, its log likelihood is -b + log(1 - exp(-u)). The prior of the log hazard is linear in log time (Weibull) plus
a random walk, whose standard deviation maximizes the marginal likelihood.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from survpfn.data.designs.censoring_intervals import Intervals
from survpfn.stats.time_grid import RELATIVE_TIME_TOLERANCE, build_time_grid, compute_cell_overlap

QUANTILE_BINS = 24
UNIFORM_BINS = 16  # wider bins are split, so that the unknown shape between two examinations counts as uncertainty
INTERCEPT_SD, SHAPE_SD = 10.0, 3.0  # prior standard deviations of the Weibull parameters: nearly flat
RANDOM_WALK_SDS = (0.7, 1.4, 2.8, 5.6, 11.2)  # candidate standard deviations over all bins
MAX_ITERATIONS, TOLERANCE = 50, 1e-4


def build_examination_grid(intervals: Intervals, quantile_bins: int, uniform_bins: int) -> np.ndarray:
    """Return bin edges at quantiles of the event intervals' bounds, with wide bins split."""
    events = intervals[intervals.has_event]
    bounds = np.concatenate([events.lower[events.lower > events.entry], events.upper])
    return build_time_grid(bounds, intervals.entry.min(), intervals.follow_up.time.max(), quantile_bins, uniform_bins)


@dataclass(frozen=True)
class IntervalLikelihood:
    """The likelihood as a function of `hazards` (bins,), the baseline's cumulative hazard within each bin."""

    survived_fractions: np.ndarray  # (rows, bins): the fraction of each bin that the row is known to have survived
    interval_fractions: np.ndarray  # (rows with an event, bins): the fraction within its interval
    event_mask: np.ndarray

    @classmethod
    def from_intervals(cls, intervals: Intervals, edges: np.ndarray) -> Self:
        events = intervals[intervals.has_event]
        interval_fractions = compute_cell_overlap(edges, events.lower, events.upper)
        interval_fractions[events.is_exact, np.searchsorted(edges[1:-1], events.upper[events.is_exact])] = (
            RELATIVE_TIME_TOLERANCE
        )
        return cls(
            compute_cell_overlap(edges, intervals.entry, intervals.lower), interval_fractions, intervals.has_event
        )

    def scale_hazards(self, ratios: np.ndarray) -> Self:
        """Return the likelihood of rows with the hazard `ratios` (rows, bins or 1)."""
        return type(self)(
            self.survived_fractions * ratios, self.interval_fractions * ratios[self.event_mask], self.event_mask
        )

    def compute_row_log_likelihoods(self, hazards: np.ndarray) -> np.ndarray:
        """Return each row's log likelihood: (rows,)."""
        log_likelihoods = -self.survived_fractions @ hazards
        log_likelihoods[self.event_mask] += np.log(-np.expm1(-self._compute_interval_hazards(hazards)))
        return log_likelihoods

    def _compute_interval_hazards(self, hazards: np.ndarray) -> np.ndarray:
        return np.clip(self.interval_fractions @ hazards, 1e-100, 100)

    def compute_row_gradients(self, hazards: np.ndarray) -> np.ndarray:
        """Return the gradient of each row's log likelihood with respect to `hazards`: (rows, bins)."""
        gradients = -self.survived_fractions
        gradients[self.event_mask] += (
            self.interval_fractions / np.expm1(self._compute_interval_hazards(hazards))[:, None]
        )
        return gradients

    def compute_gradient_and_information(self, hazards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return both with respect to log(`hazards`).

        A term that is 0 at the maximum is clipped, so that Newton steps are ascent directions.
        """
        gradient = self.compute_row_gradients(hazards).sum(0) * hazards
        information_factor = (
            self.interval_fractions * hazards / (2 * np.sinh(self._compute_interval_hazards(hazards) / 2))[:, None]
        )
        return gradient, information_factor.T @ information_factor + np.diag(np.maximum(-gradient, 0))


@dataclass(frozen=True)
class SmoothBaseline:
    hazards: np.ndarray  # cumulative, within each bin
    covariance: np.ndarray  # of the log hazards, by the Laplace approximation
    log_marginal_likelihood: float

    @classmethod
    def fit(cls, likelihood: IntervalLikelihood, edges: np.ndarray) -> Self:
        widths = np.diff(edges) / (edges[-1] - edges[0])
        log_time, positions = np.log((edges[:-1] + edges[1:]) / edges[-1]), np.arange(len(widths)) / len(widths)
        weibull_covariance = INTERCEPT_SD**2 + SHAPE_SD**2 * np.outer(log_time, log_time)
        fits, hazards = [], widths
        for random_walk_sd in RANDOM_WALK_SDS:
            precision = np.linalg.inv(weibull_covariance + random_walk_sd**2 * np.minimum.outer(positions, positions))
            fits.append(cls._maximize_posterior(likelihood, widths, precision, hazards))
            hazards = fits[-1].hazards
        return max(fits, key=lambda fit: fit.log_marginal_likelihood)

    @classmethod
    def _maximize_posterior(
        cls, likelihood: IntervalLikelihood, widths: np.ndarray, precision: np.ndarray, hazards: np.ndarray
    ) -> Self:
        def compute_log_posterior(log_rate: np.ndarray) -> float:
            return (
                likelihood.compute_row_log_likelihoods(widths * np.exp(log_rate)).sum()
                - log_rate @ precision @ log_rate / 2
            )

        log_rate = np.log(hazards / widths)
        log_posterior = compute_log_posterior(log_rate)
        for _ in range(MAX_ITERATIONS):
            gradient, information = likelihood.compute_gradient_and_information(widths * np.exp(log_rate))
            step = np.linalg.solve(information + precision, gradient - precision @ log_rate)
            step /= max(1, np.abs(step).max() / 3)  # far from the maximum, the quadratic approximation is unreliable
            while (gain := compute_log_posterior(log_rate + step) - log_posterior) < -TOLERANCE:
                step /= 2
            log_rate, log_posterior = log_rate + step, log_posterior + gain
            if gain < TOLERANCE:
                break
        log_determinant_ratio = (
            np.linalg.slogdet(precision).logabsdet - np.linalg.slogdet(information + precision).logabsdet
        )
        return cls(
            widths * np.exp(log_rate), np.linalg.inv(information + precision), log_posterior + log_determinant_ratio / 2
        )


@dataclass(frozen=True)
class BaselineUncertainty:
    """The uncertainty that interval censoring adds to a baseline hazard."""

    edges: np.ndarray  # (bins + 1,)
    hazards: np.ndarray  # (bins,): the baseline's cumulative hazard within each bin
    covariance: np.ndarray  # of the log hazards, less the covariance under exact event times

    def compute_variance(self, start: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the added variance of the log cumulative hazard from `start` to `times`, whose shapes broadcast."""
        fractions = compute_cell_overlap(self.edges, start, times) * self.hazards
        fractions /= np.maximum(fractions.sum(-1, keepdims=True), 1e-300)
        return np.maximum(((fractions @ self.covariance) * fractions).sum(-1), 0)
