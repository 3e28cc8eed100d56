"""`RecurrentSurvPFN`: the expected number of recurrent events.

The core model is fitted to the event rate among survivors, on rows that stay at risk after each event, and separately
to the hazard of death. The mean count is the integral of survival against that rate (Ghosh and Lin 2000), whatever the
dependence between events and death.

A count of mean m has the variance m (1 + dispersion * m), so its events get the weight 1 / (1 + dispersion * m), as in
a negative binomial model. Priors and variances then reflect the information in the data. Weights may depend on
covariates but not on a subject's follow-up time, which death shortens, so m is that of an average follow-up.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import ndtri

from survpfn.data.designs.recurrences import Recurrences
from survpfn.data.designs.study_design import StudyDesign
from survpfn.data.frequency_weights import RowExpansion
from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.model.designs.base import HistoryEstimator, select_baseline_covariates
from survpfn.model.fitted import MAX_LOG_HALF_WIDTH, ROWS_PER_CHUNK, FittedHazardModel
from survpfn.model.model_file import ModelFile
from survpfn.model.process_state import isolate_numeric_state
from survpfn.model.query import PredictionQuery
from survpfn.model.support import TimeSupport
from survpfn.model.weights import RecipeNetwork
from survpfn.stats.cox import PartialLikelihood
from survpfn.stats.curves import TINY, CumulativeHazard, HazardCurves
from survpfn.stats.follow_up import get_case_weights
from survpfn.stats.recurrent import RECURRENCE, TERMINAL, estimate_mean_count, integrate_mean_count
from survpfn.stats.time_grid import build_time_grid, compute_cell_overlap

DISPERSION_ITERATIONS = 3
RARE_EVENT_MEAN = 0.03  # the mean count of the reweighted rows that the core model is fitted to
EVENTS_PER_BIN, MAX_BINS = 25, 24


class RecurrentSurvPFN(HistoryEstimator):
    """The expected number of events by each time, where a subject can have several.

    Counts start at `given`, for a subject who is alive then. Times at which the cohort's risk set was empty give NaN.

    Parameters
    ----------
    weights : str or path, optional
        None for the shipped weights, or a run directory or weights file of the default recipe.
    device : str or torch.device, default="auto"
        "cpu", "cuda", or "auto", which uses an available GPU for large fits.
    check_missing_codes : bool, default=True
        Raise an error for a value such as -999 that is far outside its column's range, in `fit` and in new rows.

    Attributes
    ----------
    start_, end_ : float
        The range of supported times.
    dispersion_ : float
        The frailty variance: that of a factor on the rate, among subjects with the same covariates.
    has_terminal_event_ : bool
        Whether the model includes a terminal event.
    study_design : StudyDesign
        `StudyDesign.RECURRENT`.
    """

    design = "recurrent"
    study_design = StudyDesign.RECURRENT

    @isolate_numeric_state
    def fit(self, X: Any, y: Any, entry: Any = None, subject: Any = None, frequency_weight: Any = None) -> Self:
        """Condition on a cohort with one row per event, and a last row per subject up to the end of follow-up.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Only each subject's first row is used.
        y : structured array or DataFrame of shape (n_rows,)
            (event, time) records, with times since the start of follow-up. The event is 1 if it can recur, 2 if it is
            terminal, and otherwise 0.
        entry : array-like of shape (n_rows,), optional
            Each row's start time, or a column of `y`. The default is the end of the subject's previous row.
        subject : array-like of shape (n_rows,)
            Subject identifiers. Required, unless `y` has a column of this name.
        frequency_weight : array-like of shape (n_rows,), optional
            The number of identical subjects that each row's subject stands for, or a column of `y`.

        Returns
        -------
        self
            The fitted estimator.
        """
        table, recurrences = _parse_recurrences(self._validate_training_table(X), y, entry, subject, frequency_weight)
        covariates, network = select_baseline_covariates(table, recurrences.histories), self._load_network(table)
        schema = Schema.fit(covariates, recurrences.terminal_outcome)
        fitted, calibration, dispersion = _fit_event_rate(network, covariates, recurrences, schema)
        if TERMINAL in recurrences.outcome.event:
            death = FittedHazardModel.fit(
                network,
                covariates.iloc[recurrences.histories.subject],
                recurrences.outcome.select_cause(TERMINAL),
                schema,
            )
            fitted = replace(fitted, causes=[RECURRENCE, TERMINAL], posteriors=[*fitted.posteriors, *death.posteriors])
        settings = self._describe_input_columns(X, table) | {"dispersion": dispersion}
        parts = {"cohort": replace(fitted, support=TimeSupport.from_outcome(recurrences.outcome))}
        return self._set_fitted_state(ModelFile(self.study_design, parts, settings, {}, calibration.to_arrays()))

    @isolate_numeric_state
    def predict(self, X: Any) -> np.ndarray:
        """Predict a risk score. A higher score means more events.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.

        Returns
        -------
        ndarray of shape (n_rows,)
            The log of the mean count averaged over the cohort's event times.
        """
        table = self._validate_table(X)
        return np.log(self.predict_mean_count(table, self.typical_times_.clip(self.start_, self.end_)).mean(1) + TINY)

    @isolate_numeric_state
    def predict_mean_count(
        self, X: Any, times: Any, given: Any = None, extrapolate: bool = False, *, elapsed: bool = False
    ) -> np.ndarray:
        """Predict the expected number of events by each time, with none after the terminal event.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        times : float, or array-like of shape (n_times,) or (n_rows, n_times)
            Evaluation times, on the cohort's scale.
        given : float or array-like of shape (n_rows,), optional
            The time at which subjects are known to be alive. The default is `start_`.
        extrapolate : bool, default=False
            Return the nearest supported value instead of NaN, which assumes no events outside follow-up.
        elapsed : bool, default=False
            Count the requested times from each row's `given` instead of from 0.

        Returns
        -------
        ndarray of shape (n_rows, n_times)
            Mean counts since `given`.
        """
        return self._predict_counts(X, times, given, None, elapsed, extrapolate)[0]

    @isolate_numeric_state
    def predict_mean_count_interval(
        self, X: Any, times: Any, level: float = 0.9, given: Any = None, *, elapsed: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict pointwise bounds on the true mean count. One subject's observed count varies more.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        times : float, or array-like of shape (n_times,) or (n_rows, n_times)
            Evaluation times, on the cohort's scale.
        level : float, default=0.9
            The nominal coverage of the intervals, between 0 and 1.
        given : float or array-like of shape (n_rows,), optional
            The time at which subjects are known to be alive. The default is `start_`.
        elapsed : bool, default=False
            Count the requested times from each row's `given` instead of from 0.

        Returns
        -------
        lower, upper : ndarray of shape (n_rows, n_times)
            The bounds of the interval.
        """
        _, lower, upper = self._predict_counts(X, times, given, level, elapsed, False)
        return lower, upper

    @isolate_numeric_state
    def predict_survival(
        self, X: Any, times: Any, given: Any = None, extrapolate: bool = False, *, elapsed: bool = False
    ) -> np.ndarray:
        """Predict the probability of no terminal event by each time.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        times : float, or array-like of shape (n_times,) or (n_rows, n_times)
            Evaluation times, on the cohort's scale.
        given : float or array-like of shape (n_rows,), optional
            The time at which subjects are known to be alive. The default is `start_`.
        extrapolate : bool, default=False
            Return the nearest supported value instead of NaN, which assumes no events outside follow-up.
        elapsed : bool, default=False
            Count the requested times from each row's `given` instead of from 0.

        Returns
        -------
        ndarray of shape (n_rows, n_times)
            Survival probabilities; all 1 if the cohort had no terminal event.
        """
        table = self._validate_table(X)
        query = self._parse_query(table, times, given, None, elapsed)
        death_hazards = [
            curves.compute_cumulative_hazards(chunk_query.clipped_times)[1:].sum(0)
            for _, curves, chunk_query in self._cohort_model.iterate_chunks(table, query)
        ]
        return query.mask_unsupported({"survival": np.exp(-np.concatenate(death_hazards))}, extrapolate)["survival"]

    @isolate_numeric_state
    def score(self, X: Any, y: Any, entry: Any = None, subject: Any = None, frequency_weight: Any = None) -> float:
        """Compute the concordance index for recurrent events.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Only each subject's first row is used.
        y : structured array or DataFrame of shape (n_rows,)
            (event, time) records, with times since the start of follow-up. The event is 1 if it can recur, 2 if it is
            terminal, and otherwise 0.
        entry : array-like of shape (n_rows,), optional
            Each row's start time, or a column of `y`. The default is the end of the subject's previous row.
        subject : array-like of shape (n_rows,)
            Subject identifiers. Required, unless `y` has a column of this name.
        frequency_weight : array-like of shape (n_rows,), optional
            The number of identical subjects that each row's subject stands for, or a column of `y`.

        Returns
        -------
        float
            The fraction of pairs of an event and another subject then at risk in which the event's subject has the
            higher risk score.
        """
        table, recurrences = _parse_recurrences(self._validate_table(X), y, entry, subject, frequency_weight)
        covariates = select_baseline_covariates(table, recurrences.histories)
        return float(recurrences.compute_recurrence_concordance(self.predict(covariates))[0])

    def _set_fitted_state(self, model_file: ModelFile) -> Self:
        super()._set_fitted_state(model_file)
        self.dispersion_ = model_file.settings["dispersion"]
        self.has_terminal_event_ = TERMINAL in self._cohort_model.causes
        self.typical_times_ = self._cohort_model.posteriors[0].typical_times
        return self

    def _predict_counts(
        self, X: Any, times: Any, given: Any, level: float | None, elapsed: bool, extrapolate: bool
    ) -> np.ndarray:
        """Return the mean count and, if `level` is set, its lower and upper bound: (1 or 3, rows, times)."""
        table, fitted = self._validate_table(X), self._cohort_model
        query = self._parse_query(table, times, given, level, elapsed)
        chunk_outputs, calibration = [], RateCalibration.from_arrays(self._model_file.arrays)
        for x, uncalibrated, chunk_query in fitted.iterate_chunks(table, query):
            rate, *death = uncalibrated.by_cause
            curves = replace(uncalibrated, by_cause=[calibration.scale_hazard(rate), *death])
            count = integrate_mean_count(curves, chunk_query.clipped_times)
            if level is None:
                chunk_outputs.append(count[None])
                continue
            standard_error = _compute_log_count_standard_error(fitted, calibration, x, curves, chunk_query)
            half_width = np.minimum(ndtri((1 + level) / 2) * standard_error, MAX_LOG_HALF_WIDTH)
            chunk_outputs.append(count * np.exp([0 * half_width, -half_width, half_width]))
        return query.mask_unsupported({"count": np.concatenate(chunk_outputs, 1)}, extrapolate)["count"]


@dataclass(frozen=True)
class RateCalibration:
    """A factor on the core model's hazard in each time bin, which makes expected events equal observed events."""

    edges: np.ndarray  # (bins + 1,)
    factors: np.ndarray  # (bins,)
    event_weight_sums: np.ndarray  # (2, bins): of the events' weights, and of their squares

    @classmethod
    def fit(cls, fitted: FittedHazardModel, table: pd.DataFrame, outcome: Outcome) -> Self:
        event_mask, weight = outcome.event > 0, get_case_weights(outcome)
        bin_count = int(np.clip(event_mask.sum() // EVENTS_PER_BIN, 1, MAX_BINS))
        edges = build_time_grid(outcome.time[event_mask], outcome.entry.min(), outcome.time.max(), bin_count, 1)
        expected = np.zeros(len(edges) - 1)
        for rows in np.array_split(np.arange(len(table)), len(table) // ROWS_PER_CHUNK + 1):
            (hazard,) = fitted.predict_curves(fitted.schema.encode(table.iloc[rows]), 0.0).by_cause
            expected += weight[rows] @ np.diff(hazard(edges.clip(outcome.entry[rows, None], outcome.time[rows, None])))
        bin_indices = np.searchsorted(edges[1:-1], outcome.time)
        sums = np.stack([np.bincount(bin_indices, weight**power * event_mask, len(expected)) for power in (1, 2)])
        return cls(edges, sums[0] / np.maximum(expected, TINY) * (expected > 0), sums)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        return cls(arrays["edges"], arrays["factors"], arrays["events"])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"edges": self.edges, "factors": self.factors, "events": self.event_weight_sums}

    def correct_variance(self, variance: np.ndarray, start: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the core model's `variance` of a log rate from `start` to `times`, less its overestimate.

        With W weighted events, the core model gives the baseline the variance 1 / W. The fraction 1 - mean weight of
        that is between-subject variance, which is no larger for a part of follow-up than for all of it.
        """
        total, squares = self.event_weight_sums.sum(1)
        between_fraction = 1 - squares / total
        window_events = compute_cell_overlap(self.edges, start, times) @ self.event_weight_sums[0]
        excess = between_fraction * (1 / window_events.clip(TINY) - 1 / total)
        return np.maximum(variance - excess, (1 - between_fraction) * variance)

    def scale_hazard(self, hazard: CumulativeHazard) -> CumulativeHazard:
        edge_hazards = hazard(self.edges)
        scaled_edge_hazards = np.pad(np.cumsum(np.diff(edge_hazards) * self.factors, 1), ((0, 0), (1, 0)))

        def evaluate_hazard(times: np.ndarray) -> np.ndarray:
            bins = np.searchsorted(self.edges[1:-1], times)
            return scaled_edge_hazards[:, bins] + self.factors[bins] * (hazard(times) - edge_hazards[:, bins])

        return evaluate_hazard


def _parse_recurrences(
    table: pd.DataFrame, y: Any, entry: Any, subject: Any, frequency_weight: Any
) -> tuple[pd.DataFrame, Recurrences]:
    """Return `table` and the validated outcome, with each subject repeated by its frequency weight."""
    recurrences = Recurrences.parse(y, entry, subject)
    if expansion := RowExpansion.parse(table, y, frequency_weight, recurrences.histories.subject):
        table = table.iloc[expansion.source_rows]
        recurrences = Recurrences.parse(expansion.repeat_outcome(y), expansion.repeat_values(entry), expansion.subject)
    return table, recurrences


def _fit_event_rate(
    network: RecipeNetwork, covariates: pd.DataFrame, recurrences: Recurrences, schema: Schema
) -> tuple[FittedHazardModel, RateCalibration, float]:
    """Return the rate model, its calibration and the dispersion. `covariates` has one row per subject."""
    outcome, subject = recurrences.outcome.select_cause(RECURRENCE), recurrences.histories.subject
    observed, rate_ratio = np.bincount(subject, outcome.event), np.ones(len(covariates))
    likelihood, table = PartialLikelihood(outcome), covariates.iloc[subject]
    for _ in range(2):  # the first iteration attributes all between-subject variation to frailty
        expected = np.bincount(subject, likelihood.compute_expected_events(np.log(rate_ratio)[subject]))
        dispersion = _estimate_dispersion(observed, expected)
        standardized_count = rate_ratio * np.average(expected / rate_ratio, weights=expected)
        weighted = replace(outcome, weight=1 / (1 + dispersion * standardized_count[subject]))
        rows, rare_event_outcome = _upweight_exposure(weighted)
        fitted = FittedHazardModel.fit(network, table.iloc[rows], rare_event_outcome, schema)
        curves = fitted.predict_curves(schema.encode(covariates), outcome.entry.min())
        rate_ratio = curves.compute_cumulative_hazards(fitted.posteriors[0].typical_times)[0].mean(1) + TINY
    return fitted, RateCalibration.fit(fitted, table, weighted), dispersion


def _estimate_dispersion(observed: np.ndarray, expected: np.ndarray) -> float:
    """Return the moment estimate, with each subject weighted by the precision of its squared residual."""
    dispersion = 1.0
    for _ in range(DISPERSION_ITERATIONS):
        precision = (1 + dispersion * expected) ** -2
        dispersion = max(0.0, precision @ ((observed - expected) ** 2 - observed) / (precision @ expected**2))
    return float(dispersion)


def _upweight_exposure(outcome: Outcome) -> tuple[np.ndarray, Outcome]:
    """Return source row indices, and an outcome whose exposure weights give a mean count of at most RARE_EVENT_MEAN.

    The network was pretrained on single-event data. For rare events, the two likelihoods nearly agree.
    """
    exposure_factor = max(1.0, float(estimate_mean_count(outcome)(np.inf)) / RARE_EVENT_MEAN)
    event_indices = np.flatnonzero(outcome.event)
    rows = np.append(np.arange(len(outcome)), event_indices)
    event = np.repeat([0, 1], [len(outcome), len(event_indices)])
    entry = np.append(outcome.entry, np.nextafter(outcome.time[event_indices], 0))
    weight = get_case_weights(outcome)[rows] * np.where(event, 1, exposure_factor)
    return rows, Outcome(entry, outcome.time[rows], event, weight)


def _compute_log_count_standard_error(
    fitted: FittedHazardModel, calibration: RateCalibration, x: np.ndarray, curves: HazardCurves, query: PredictionQuery
) -> np.ndarray:
    """Return the delta-method standard error (rows, times) of the log mean count.

    Its sensitivity to the log hazard of death is approximated by log(count without death / count with death).
    """
    times = query.clipped_times
    rate_variance, *death_variance = (
        posterior.compute_log_hazard_variance(x, query.start, times) for posterior in fitted.posteriors
    )
    sensitivity = np.log(
        (curves.compute_cumulative_hazards(times)[0] + TINY) / (integrate_mean_count(curves, times) + TINY)
    )
    rate_variance = calibration.correct_variance(rate_variance, query.start, times)
    return np.sqrt(rate_variance + sensitivity**2 * sum(death_variance))
