"""`SurvPFN`, the scikit-survival-style estimator."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from survpfn.common.errors import InputError
from survpfn.common.formats import Record
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.designs.censoring_intervals import Intervals, is_interval_censored
from survpfn.data.designs.study_design import StudyDesign
from survpfn.data.frequency_weights import RowExpansion
from survpfn.data.outcome import (
    METADATA_COLUMNS,
    Outcome,
    encode_subjects,
    get_outcome_metadata,
    validate_nonnegative_array,
)
from survpfn.model.archive import compute_checksum
from survpfn.model.base import BaseSurvPFN
from survpfn.model.designs.interval.fit import fit_interval_censored
from survpfn.model.designs.visits.landmarking import Landmarking
from survpfn.model.designs.visits.rows import LandmarkStack, compute_landmark_concordance, to_start_stop_rows
from survpfn.model.effective_size import scale_to_effective_size
from survpfn.model.fitted import FittedHazardModel
from survpfn.model.interpretation.effects import build_effects_table
from survpfn.model.interpretation.explain import explain_risk
from survpfn.model.model_file import ModelFile
from survpfn.model.process_state import isolate_numeric_state
from survpfn.model.query import PredictionQuery
from survpfn.model.recalibration import RecalibratedPosterior, recalibrate_hazards
from survpfn.model.support import TimeSupport
from survpfn.stats.concordance import compute_harrell_concordance
from survpfn.stats.follow_up import get_case_weights

MAX_UNIQUE_TIMES = 1000
LOADED_GRID_SIZE = 256  # a model file holds no patient's time, so a loaded model adds a uniform grid


class SurvPFN(BaseSurvPFN):
    """Survival curves from a censored cohort, by a pretrained network. Nothing is tuned or trained.

    Times are in the cohort's unit and on its scale. Every curve is conditional on being event-free at `given`, which
    defaults to `start_`. Times at which the cohort's risk set was empty give NaN and an `UnsupportedTimeWarning`.

    Parameters
    ----------
    weights : str or path, optional
        None for the default recipe, "paper" for the paper's, or a run directory or weights file of either.
    device : str or torch.device, default="auto"
        "cpu", "cuda", or "auto", which uses an available GPU for large fits.
    covariates : {"forecast", "held"}, default="forecast"
        Applies where a subject has several rows. "forecast" predicts what followed such visits in the cohort,
        however the covariates changed later; "held" predicts what would happen if they stayed constant.
    check_missing_codes : bool, default=True
        Raise an error for a value such as -999 that is far outside its column's range, in `fit` and in new rows.

    Attributes
    ----------
    start_ : float
        0, or under left truncation the time by which enough rows had entered.
    end_ : float
        The last supported time.
    causes_ : list of int
        The event codes.
    unique_times_ : ndarray
        The step times of `predict_survival_function`.
    used_columns_ : list of str
        The columns that prediction requires, which exclude constants and identifiers.
    schema_ : Schema
        Each column's kind, range and levels.
    typical_times_ : ndarray
        Evenly spaced quantiles of the first cause's event times.
    has_intervals_ : bool
        Whether the recipe gives intervals.
    forecasts_ : bool
        Whether the model forecasts from repeated visits.
    calibration_slope_ : dict of int to float
        Each cause's slope as estimated by `recalibrate`; empty before recalibration.
    """

    # With scikit-learn's metadata routing, both methods receive these without a `set_*_request` call.
    __metadata_request__fit: ClassVar = dict.fromkeys(METADATA_COLUMNS, True)
    __metadata_request__score: ClassVar = dict.fromkeys(METADATA_COLUMNS, True)

    def __init__(
        self,
        weights: str | PathLike[str] | None = None,
        device: str | torch.device = "auto",
        covariates: str = "forecast",
        *,
        check_missing_codes: bool = True,
    ) -> None:
        super().__init__(weights, device, check_missing_codes=check_missing_codes)
        self.covariates = covariates

    @isolate_numeric_state
    def fit(
        self,
        X: Any,
        y: Any,
        entry: Any = None,
        sample_weight: Any = None,
        subject: Any = None,
        frequency_weight: Any = None,
    ) -> Self:
        """Condition the network on a cohort.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        y : structured array or DataFrame of shape (n_rows,)
            (event, time) records. With competing risks the event is an integer cause, and 0 is censored. For
            interval censoring, the columns `lower` and `upper` instead.
        entry : array-like of shape (n_rows,), optional
            The time at which each row came under observation. It may instead be a column of `y`.
        sample_weight : array-like of shape (n_rows,), optional
            Sampling weights, of which only the ratios matter. They may instead be a column of `y`.
        subject : array-like of shape (n_rows,), optional
            Subject identifiers, where rows are repeated visits. They may instead be a column of `y`.
        frequency_weight : array-like of shape (n_rows,), optional
            Counts of identical subjects, equivalent to repeating the rows. They may instead be a column of `y`.

        Returns
        -------
        self
            The fitted estimator.
        """
        if self.covariates not in ("forecast", "held"):
            raise InputError(f"covariates is {self.covariates!r}. Choose 'forecast' or 'held'.")
        table = self._validate_training_table(X)
        network, settings = self._load_network(table), self._describe_input_columns(X, table)
        if is_interval_censored(y):
            table, intervals = _parse_intervals(table, y, entry, sample_weight, subject, frequency_weight)
            settings |= {"delayed": intervals.follow_up.is_left_truncated, "weighted": False}
            return self._set_fitted_state(fit_interval_censored(network, table, intervals), None, settings, {})
        cohort = _parse_cohort(table, y, entry, sample_weight, subject, frequency_weight)
        outcome, landmarking = cohort.outcome, None
        if not outcome.time.any():
            raise InputError("Every time is 0 in y; expected at least one positive time. Check the time column.")
        if cohort.has_visits and self.covariates == "forecast":
            landmarking, fitted = Landmarking.fit(network, cohort)
        else:
            reweight = partial(scale_to_effective_size, subject=cohort.subject)
            fitted = FittedHazardModel.fit(network, cohort.x, outcome, reweight=reweight)
        settings |= {"delayed": outcome.is_left_truncated, "weighted": outcome.weight is not None}
        return self._set_fitted_state(fitted, landmarking, settings, {}, outcome.time)

    @property
    def study_design(self) -> StudyDesign:
        """The study design of the fitted or loaded model: `STANDARD`, `VISITS` or `INTERVAL`."""
        if self._get_fitted().baseline_uncertainty:
            return StudyDesign.INTERVAL
        return StudyDesign.VISITS if self._landmarking else StudyDesign.STANDARD

    @isolate_numeric_state
    def with_history(self, X: Any, subject: Any, visit: Any) -> pd.DataFrame:
        """Add to each visit the summaries of its subject's earlier visits, for use in any `predict` method.

        Missing values are filled by the last observation carried forward.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        subject : array-like of shape (n_rows,)
            Subject identifiers.
        visit : array-like of shape (n_rows,)
            Visit times, on the cohort's scale.

        Returns
        -------
        DataFrame
            The rows of `X` with the history columns. A model that does not forecast returns `X` unchanged.
        """
        table = self._validate_table(X, warn=False)
        subject, visit = encode_subjects(subject, len(table)), validate_nonnegative_array(visit, "visit", len(table))
        return self._landmarking.add_history(table, subject, visit) if self._landmarking else table

    @isolate_numeric_state
    def at_landmark(self, X: Any, subject: Any, visit: Any, given: float) -> pd.DataFrame:
        """Select each subject's latest visit up to `given`, with its history.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        subject : array-like of shape (n_rows,)
            Subject identifiers.
        visit : array-like of shape (n_rows,)
            Visit times, on the cohort's scale.
        given : float
            The landmark time.

        Returns
        -------
        DataFrame
            Rows of `with_history`, in their original order and with their original index.
        """
        table = self.with_history(X, subject, visit)
        visit_times = pd.Series(validate_nonnegative_array(visit, "visit"))
        latest_rows = (
            visit_times[visit_times <= self.supported_range(given)[0]]
            .groupby(pd.Series(encode_subjects(subject, len(table))))
            .idxmax()
        )
        return table.iloc[np.sort(latest_rows)]

    @isolate_numeric_state
    def predict(self, X: Any, cause: int | None = None, given: Any = None) -> np.ndarray:
        """Predict a risk score. A higher score means a higher risk.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        cause : int, optional
            One of `causes_`. The default is any event.
        given : float or array-like of shape (n_rows,), optional
            The time at which rows are known to be event-free. The default is `start_`.

        Returns
        -------
        ndarray of shape (n_rows,)
            log(-log(1 - F)), where F is the row's cumulative incidence averaged over the cohort's event times.
        """
        return self.predict_outputs(X, ["risk"], given=given, cause=cause)["risk"]

    @isolate_numeric_state
    def predict_survival(
        self, X: Any, times: Any, given: Any = None, extrapolate: bool = False, *, elapsed: bool = False
    ) -> np.ndarray:
        """Predict the probability of no event by each time.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        times : float, or array-like of shape (n_times,) or (n_rows, n_times)
            Evaluation times, on the cohort's scale.
        given : float or array-like of shape (n_rows,), optional
            The time at which rows are known to be event-free. The default is `start_`.
        extrapolate : bool, default=False
            Return the nearest supported value instead of NaN, which assumes no events outside follow-up.
        elapsed : bool, default=False
            Count the requested times from each row's `given` instead of from 0.

        Returns
        -------
        ndarray of shape (n_rows, n_times)
            Survival probabilities.
        """
        return self.predict_outputs(X, ["survival"], times, given, extrapolate=extrapolate, elapsed=elapsed)["survival"]

    @isolate_numeric_state
    def predict_survival_interval(
        self, X: Any, times: Any, level: float = 0.9, given: Any = None, *, elapsed: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predict pointwise bounds on each row's true survival probability.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        times : float, or array-like of shape (n_times,) or (n_rows, n_times)
            Evaluation times, on the cohort's scale.
        level : float, default=0.9
            The nominal coverage of the intervals, between 0 and 1.
        given : float or array-like of shape (n_rows,), optional
            The time at which rows are known to be event-free. The default is `start_`.
        elapsed : bool, default=False
            Count the requested times from each row's `given` instead of from 0.

        Returns
        -------
        lower, upper : ndarray of shape (n_rows, n_times)
            The bounds of the interval.
        """
        lower, upper = self.predict_outputs(X, ["interval"], times, given, level=level, elapsed=elapsed)["interval"]
        return lower, upper

    @isolate_numeric_state
    def predict_cumulative_incidence(
        self, X: Any, times: Any, given: Any = None, extrapolate: bool = False, *, elapsed: bool = False
    ) -> dict[int, np.ndarray]:
        """Predict each cause's probability by each time.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        times : float, or array-like of shape (n_times,) or (n_rows, n_times)
            Evaluation times, on the cohort's scale.
        given : float or array-like of shape (n_rows,), optional
            The time at which rows are known to be event-free. The default is `start_`.
        extrapolate : bool, default=False
            Return the nearest supported value instead of NaN, which assumes no events outside follow-up.
        elapsed : bool, default=False
            Count the requested times from each row's `given` instead of from 0.

        Returns
        -------
        dict of int to ndarray of shape (n_rows, n_times)
            The cumulative incidence of each of `causes_`. The incidences and survival sum to 1.
        """
        predictions = self.predict_outputs(X, ["incidence"], times, given, extrapolate=extrapolate, elapsed=elapsed)
        return dict(zip(self.causes_, predictions["incidence"], strict=True))

    @isolate_numeric_state
    def predict_median(self, X: Any, given: Any = None) -> np.ndarray:
        """Predict the time at which survival falls to 0.5.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        given : float or array-like of shape (n_rows,), optional
            The time at which rows are known to be event-free. The default is `start_`.

        Returns
        -------
        ndarray of shape (n_rows,)
            Median times on the cohort's scale; `inf` where survival stays above 0.5 throughout follow-up.
        """
        return self.predict_outputs(X, ["median"], given=given)["median"]

    @isolate_numeric_state
    def predict_rmst(self, X: Any, horizon: Any, given: Any = None, *, elapsed: bool = False) -> np.ndarray:
        """Predict the restricted mean survival time.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        horizon : float or array-like of shape (n_rows,)
            The upper limit of the integral of survival.
        given : float or array-like of shape (n_rows,), optional
            The time at which rows are known to be event-free. The default is `start_`.
        elapsed : bool, default=False
            Count the requested times from each row's `given` instead of from 0.

        Returns
        -------
        ndarray of shape (n_rows,)
            The expected event-free time from `given` to `horizon`.
        """
        return self.predict_outputs(X, ["rmst"], given=given, horizon=horizon, elapsed=elapsed)["rmst"]

    @isolate_numeric_state
    def predict_outputs(
        self,
        X: Any,
        outputs: Sequence[str],
        times: Any = (),
        given: Any = None,
        *,
        horizon: Any = None,
        level: float = 0.9,
        cause: int | None = None,
        extrapolate: bool = False,
        elapsed: bool = False,
    ) -> dict[str, np.ndarray]:
        """Predict several outputs in one pass over the rows.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        outputs : sequence of str
            Any of "risk", "median", "rmst", "survival", "cumulative_hazard", "interval" and "incidence".
        times : float, or array-like of shape (n_times,) or (n_rows, n_times)
            Evaluation times, on the cohort's scale.
        given : float or array-like of shape (n_rows,), optional
            The time at which rows are known to be event-free. The default is `start_`.
        horizon : float or array-like of shape (n_rows,), optional
            The upper limit of "rmst". The default is the end of follow-up.
        level : float, default=0.9
            The nominal coverage of the intervals, between 0 and 1.
        cause : int, optional
            The cause that "risk" refers to. The default is any event.
        extrapolate : bool, default=False
            Return the nearest supported value instead of NaN, which assumes no events outside follow-up.
        elapsed : bool, default=False
            Count the requested times from each row's `given` instead of from 0.

        Returns
        -------
        dict of str to ndarray
            "risk", "median" and "rmst" are (n_rows,). "survival" and "cumulative_hazard" are (n_rows, n_times).
            "interval" is (2, n_rows, n_times), lower bound first. "incidence" is (n_causes, n_rows, n_times), in
            the order of `causes_`.
        """
        fitted, table = self._get_fitted(), self._validate_table(X)
        query = PredictionQuery.parse(self._get_support(), len(table), times, given, horizon, level, cause, elapsed)
        if not len(table):  # a partition of a filtered dataset can be empty
            return query.create_empty_outputs(outputs, len(fitted.causes))
        predict = partial(self._landmarking.predict_outputs, fitted) if self._landmarking else fitted.predict_outputs
        return query.mask_unsupported(predict(table, query, outputs), extrapolate)

    @isolate_numeric_state
    def explain(
        self, X: Any, time: float, cause: int | None = None, given: Any = None, *, elapsed: bool = False
    ) -> pd.DataFrame:
        """Attribute each row's risk by `time` to its columns. Attributions are associations, not causal effects.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        time : float
            The time by which the risk is explained.
        cause : int, optional
            One of `causes_`. The default is any event.
        given : float or array-like of shape (n_rows,), optional
            The time at which rows are known to be event-free. The default is `start_`.
        elapsed : bool, default=False
            Count the requested times from each row's `given` instead of from 0.

        Returns
        -------
        DataFrame of shape (n_rows, n_columns + 1)
            The columns of `X`, and "baseline": a typical patient's risk. Each row sums to its predicted risk. With
            more than 512 columns only the strongest get an attribution, and the rest are part of the baseline.
        """
        return explain_risk(self, X, time, cause, given, elapsed)

    @isolate_numeric_state
    def effects(self, level: float = 0.95, horizon: float | None = None) -> pd.DataFrame:
        """Tabulate hazard ratios and the selected nonlinear terms. All are associations, not causal effects.

        Parameters
        ----------
        level : float, default=0.95
            The nominal coverage of the intervals, between 0 and 1.
        horizon : float, optional
            Each ratio is a geometric mean over the cohort's events up to this time, which matters only where hazards
            are not proportional. The default is the end of follow-up.

        Returns
        -------
        DataFrame
            The columns are cause, kind, column, level, reference, hazard_ratio, lower, upper, description, shrunk, rows
            and events. A row of the kind "ratio" compares two typical patients who differ in one column. It is free of
            the predictions' shrinkage unless `shrunk` is true, as it is with under five events per parameter. Rows of
            the kinds "threshold", "curve", "interaction" and "time window" follow, with their numbers of rows and
            events. A very wide table has ratios for its strongest columns only. `attrs` holds "level", "horizon" and
            a "note" on how to read the ratios.
        """
        fitted = self._get_fitted()
        return build_effects_table(
            fitted, level, horizon, self._landmarking.to_cohort_times if self._landmarking else np.asarray
        )

    @isolate_numeric_state
    def supported_range(self, given: float | None = None) -> tuple[float, float]:
        """Return the range of times at which predictions from `given` are supported.

        Parameters
        ----------
        given : float, optional
            The conditioning time. The default is `start_`.

        Returns
        -------
        start, end : float
            The conditioning time, and the end of the cohort's follow-up from it.
        """
        return self._get_support().get_supported_range(given)

    @isolate_numeric_state
    def follow_up_end(self, given: Any) -> np.ndarray:
        """Return the end of the cohort's follow-up from each start time.

        Parameters
        ----------
        given : float or array-like
            Start times, on the cohort's scale.

        Returns
        -------
        ndarray
            End times, in the shape of `given`; NaN where the risk set was empty.
        """
        return self._get_support().get_follow_up_ends(np.asarray(given, float))

    @isolate_numeric_state
    def strongest_columns(self, count: int) -> list[str]:
        """Return the columns with the largest effects on the first cause.

        Parameters
        ----------
        count : int
            The maximum number of columns.

        Returns
        -------
        list of str
            Column names, the strongest first; or all used columns, unranked, if there are at most `count`.
        """
        fitted = self._get_fitted()
        ranked = fitted.select_strongest_columns(count + len(fitted.schema.names) - len(self.used_columns_))
        return [name for name in ranked if name in self.used_columns_][:count]

    @isolate_numeric_state
    def weights_checksum(self) -> int:
        """Identify the pretrained weights that the model was fitted with.

        Returns
        -------
        int
            The CRC-32 of the network's tensors.
        """
        return compute_checksum(self._get_fitted().network.state_dict())

    @isolate_numeric_state
    def predict_survival_function(self, X: Any, return_array: bool = False) -> np.ndarray:
        """Predict survival functions, as scikit-survival's estimators do.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        return_array : bool, default=False
            Return the values at `unique_times_` instead of functions.

        Returns
        -------
        ndarray
            One `sksurv.functions.StepFunction` per row, or with `return_array` the values (n_rows, n_unique_times).
        """
        check_is_fitted(self)
        return self._to_step_functions(self.predict_survival(X, self.unique_times_), return_array)

    @isolate_numeric_state
    def predict_cumulative_hazard_function(self, X: Any, return_array: bool = False) -> np.ndarray:
        """Predict cumulative hazard functions, -log(survival), as scikit-survival's estimators do.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        return_array : bool, default=False
            Return the values at `unique_times_` instead of functions.

        Returns
        -------
        ndarray
            One `sksurv.functions.StepFunction` per row, or with `return_array` the values (n_rows, n_unique_times).
        """
        check_is_fitted(self)
        hazard = self.predict_outputs(X, ["cumulative_hazard"], self.unique_times_)["cumulative_hazard"]
        return self._to_step_functions(hazard, return_array)

    @isolate_numeric_state
    def score(
        self,
        X: Any,
        y: Any,
        entry: Any = None,
        sample_weight: Any = None,
        subject: Any = None,
        frequency_weight: Any = None,
    ) -> float:
        """Compute Harrell's concordance index for any event.

        A model fitted with `entry` or `sample_weight` requires it here too.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        y : structured array or DataFrame of shape (n_rows,)
            (event, time) records. With competing risks the event is an integer cause, and 0 is censored. For
            interval censoring, the columns `lower` and `upper` instead.
        entry : array-like of shape (n_rows,), optional
            The time at which each row came under observation. It may instead be a column of `y`.
        sample_weight : array-like of shape (n_rows,), optional
            Sampling weights, of which only the ratios matter. They may instead be a column of `y`.
        subject : array-like of shape (n_rows,), optional
            Subject identifiers, where rows are repeated visits. They may instead be a column of `y`.
        frequency_weight : array-like of shape (n_rows,), optional
            Counts of identical subjects, equivalent to repeating the rows. They may instead be a column of `y`.

        Returns
        -------
        float
            The weighted fraction of comparable pairs that `predict` orders correctly; NaN if there is none. For
            forecasts from repeated visits, its mean over landmarks.
        """
        table = self._validate_table(X, warn=False)
        self._require_entry(y, entry)
        if is_interval_censored(y):
            table, intervals = _parse_intervals(table, y, entry, sample_weight, subject, frequency_weight)
            return float(intervals.compute_interval_concordance(self.predict(table))[0])
        cohort = _parse_cohort(table, y, entry, sample_weight, subject, frequency_weight)
        if self._settings["weighted"] and cohort.outcome.weight is None:
            raise InputError(
                "sample_weight is None, but this model was fitted with sampling weights, and ignoring them would bias "
                "the result. Give y a column 'sample_weight', which cross-validation splits with y, or pass "
                "sample_weight= (ones for a simple random sample)."
            )
        if not self._landmarking:
            return compute_harrell_concordance(cohort.outcome, self.predict(cohort.x))
        if get_outcome_metadata(y, "subject", subject) is None:
            raise InputError(
                "subject is None, but forecasts are scored by subject. Give y a column 'subject', or pass subject=."
            )
        visits = self.with_history(cohort.x, cohort.subject, cohort.entry)
        return compute_landmark_concordance(
            LandmarkStack.from_cohort(cohort),
            self._get_support(),
            lambda rows, time: self.predict(visits.iloc[rows], given=time),
        )

    @isolate_numeric_state
    def recalibrate(
        self, X: Any, y: Any, entry: Any = None, sample_weight: Any = None, frequency_weight: Any = None
    ) -> Self:
        """Return a copy whose baseline hazard and slope are adjusted to a sample of a new population.

        This model is unchanged. Recalibrating the copy starts from the original fit again.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.
        y : structured array or DataFrame of shape (n_rows,)
            Exact or right-censored (event, time) records, with the model's causes and time unit.
        entry : array-like of shape (n_rows,), optional
            The time at which each row came under observation. It may instead be a column of `y`.
        sample_weight : array-like of shape (n_rows,), optional
            Sampling weights, of which only the ratios matter. They may instead be a column of `y`.
        frequency_weight : array-like of shape (n_rows,), optional
            Counts of identical subjects, equivalent to repeating the rows. They may instead be a column of `y`.

        Returns
        -------
        SurvPFN
            The copy. Its intervals include the sample's uncertainty, and `calibration_slope_` has each cause's slope.
        """
        table = self._validate_table(X)
        if self._landmarking:
            raise InputError("Forecasts from repeated visits cannot be recalibrated. Fit on the new visits instead.")
        if is_interval_censored(y):
            raise InputError("Recalibration needs exact or right-censored times, but y has 'lower' and 'upper'.")
        self._require_entry(y, entry)
        cohort = _parse_cohort(table, y, entry, sample_weight, None, frequency_weight)
        fitted = recalibrate_hazards(self.fitted_, cohort.x, cohort.outcome)
        return clone(self)._set_fitted_state(fitted, None, self._settings, deepcopy(self.notes_), self.unique_times_)

    @isolate_numeric_state
    def save(self, path: str | PathLike[str]) -> None:
        """Write a model file. It has no patient rows and no code, and every later release can read it.

        Parameters
        ----------
        path : str or path
            The output file, which is replaced atomically.
        """
        parts, settings = {"hazards": self._get_fitted()}, self._settings
        arrays: dict[str, np.ndarray] = {}
        if self._landmarking:
            record, arrays = self._landmarking.to_record()
            settings = settings | {"landmarking": record}
        ModelFile(self.study_design, parts, settings, self.notes_, arrays).save(path)

    @classmethod
    @isolate_numeric_state
    def load(cls, path: str | PathLike[str], device: str | torch.device = "auto") -> Self:
        """Read a model file that `save` or `survpfn fit` wrote.

        Parameters
        ----------
        path : str or path
            The model file.
        device : str, default="auto"
            "cpu" or "cuda". With "auto", a loaded model predicts on the CPU.

        Returns
        -------
        estimator
            A fitted instance of this class.
        """
        model, file = cls(device=device), ModelFile.load(path, StudyDesign.STANDARD)
        fitted: FittedHazardModel = model._move_loaded_state(file.parts["hazards"])
        record = file.settings.get("landmarking")
        landmarking = Landmarking.from_record(record, file.arrays) if record else None
        return model._set_fitted_state(fitted, landmarking, file.settings, file.notes)

    def _set_fitted_state(
        self,
        fitted: FittedHazardModel,
        landmarking: Landmarking | None,
        settings: Record,
        notes: Record,
        observed_times: np.ndarray | None = None,
    ) -> Self:
        self._set_column_attributes((landmarking or fitted).schema, settings)
        self.fitted_, self._landmarking, self._settings, self.notes_ = fitted, landmarking, settings, notes
        self.causes_, self.has_intervals_ = fitted.causes, fitted.recipe.has_intervals
        self.calibration_slope_ = {
            cause: posterior.slope
            for cause, posterior in zip(fitted.causes, fitted.posteriors, strict=True)
            if isinstance(posterior, RecalibratedPosterior)
        }
        self.forecasts_ = landmarking is not None
        self.start_, self.end_ = self.supported_range()
        to_cohort_times = landmarking.to_cohort_times if landmarking else np.asarray
        self.typical_times_ = to_cohort_times(fitted.posteriors[0].typical_times)
        times = observed_times
        if times is None:
            times = np.append(to_cohort_times(fitted.knots), np.linspace(self.start_, self.end_, LOADED_GRID_SIZE))
        times = np.unique(np.append(self.start_, np.clip(times, self.start_, self.end_)))
        indices = np.linspace(0, len(times) - 1, min(len(times), MAX_UNIQUE_TIMES)).round().astype(int)
        self.unique_times_ = times[indices]
        return self

    def _get_fitted(self) -> FittedHazardModel:
        check_is_fitted(self)
        return self.fitted_

    def _require_entry(self, y: Any, entry: Any) -> None:
        if self._settings["delayed"] and get_outcome_metadata(y, "entry", entry) is None:
            raise InputError(
                "entry is None, but this model was fitted with late entry, and ignoring it would bias the result. "
                "Give y a column 'entry', which cross-validation splits with y, or pass entry= (0 for no late entry)."
            )

    def _get_support(self) -> TimeSupport:
        fitted = self._get_fitted()
        return (self._landmarking or fitted).support

    def _to_step_functions(self, values: np.ndarray, return_array: bool) -> np.ndarray:
        if return_array:
            return values
        from sksurv.functions import StepFunction

        functions = np.empty(len(values), object)
        functions[:] = [StepFunction(self.unique_times_, row, domain=(self.start_, self.end_)) for row in values]
        return functions


def _parse_cohort(
    table: pd.DataFrame, y: Any, entry: Any, sample_weight: Any, subject: Any, frequency_weight: Any
) -> Cohort:
    """Return validated start-stop rows, without rows of zero weight or visits at or after the end of follow-up."""
    if (subject := get_outcome_metadata(y, "subject", subject)) is not None:
        subject = encode_subjects(subject, len(table))
    outcome = Outcome.parse(y, entry, sample_weight, subject)
    _require_equal_length(table, outcome)
    if expansion := RowExpansion.parse(table, y, frequency_weight, subject):
        table, subject = table.iloc[expansion.source_rows], None if subject is None else expansion.subject
        outcome = Outcome.parse(expansion.repeat_outcome(outcome), subject=subject)  # counts of 0 may drop every event
    cohort = Cohort.from_data(table, outcome if subject is None else to_start_stop_rows(outcome, subject), subject)
    row_mask = outcome.ever_at_risk & (get_case_weights(outcome) > 0)
    return cohort if row_mask.all() else cohort[np.flatnonzero(row_mask)]


def _parse_intervals(
    table: pd.DataFrame, y: Any, entry: Any, sample_weight: Any, subject: Any, frequency_weight: Any
) -> tuple[pd.DataFrame, Intervals]:
    for name, argument in {"sample_weight": sample_weight, "subject": subject}.items():
        if get_outcome_metadata(y, name, argument) is not None:
            raise InputError(f"Interval censoring cannot be combined with {name}. Leave one of them out.")
    intervals = Intervals.parse(y, get_outcome_metadata(y, "entry", entry))
    _require_equal_length(table, intervals)
    if expansion := RowExpansion.parse(table, y, frequency_weight):
        table = table.iloc[expansion.source_rows]
        intervals = Intervals.parse(expansion.repeat_outcome(y), expansion.repeat_values(intervals.entry))
    return table, intervals


def _require_equal_length(table: pd.DataFrame, y: Outcome | Intervals) -> None:
    if len(table) != len(y):
        raise InputError(f"X has {len(table)} rows but y has {len(y)}.")
