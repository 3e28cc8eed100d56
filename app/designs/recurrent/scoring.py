"""Scores of predicted mean event counts, and the Andersen-Gill baseline model."""

import numpy as np
import pandas as pd
from scipy.special import kl_div

from survpfn.app.designs.scorer import CauseHazardModel, create_uniform_grid, predict_in_chunks
from survpfn.data.designs.recurrences import Recurrences
from survpfn.eval.feature_encoder import FeatureEncoder
from survpfn.model.designs.recurrent import RecurrentSurvPFN
from survpfn.stats.curves import HazardCurves
from survpfn.stats.multi_state import build_transition_grid
from survpfn.stats.recurrent import RECURRENCE, compute_mean_count_increments, estimate_mean_count, integrate_mean_count

MAX_CONCORDANCE_EVENTS = 1500
MIN_COUNT_FRACTION = 0.01  # predictions are clipped below at this fraction of the mean count, to keep losses finite


class RecurrentScorer:
    """The `DesignScorer` of recurrent events: inverse-probability-weighted Poisson deviance, and C."""

    baseline_names = ("Nelson-Aalen", "Andersen-Gill")
    loss_name, pointwise_loss_name, axis_label = "Integrated deviance", "Deviance", "Mean count"
    methods_text = (
        "The comparators are the mean count without covariates (Nelson-Aalen, or Ghosh and Lin's where there is a "
        "terminal event) and Andersen and Gill's model with a cross-validated ridge penalty. The deviance is "
        "Poisson's, of the predicted count against each subject's own, in which an event weighs one over the chance "
        "that the subject was under observation then. C compares the subject of each event with the others then at "
        "risk, without censoring weights."
    )

    def __init__(self, y: pd.DataFrame, start: float) -> None:
        self.recurrences, self.start, self.quantities = Recurrences.parse(y, None, None), start, ["Events"]
        outcome, histories = self.recurrences.outcome, self.recurrences.histories
        is_scored = (outcome.time > start) | (start == 0)
        self.subject_codes, self.follow_up_subject = np.unique(histories.subject[is_scored], return_inverse=True)
        self.rows, self.outcome = histories.first[self.subject_codes], outcome[is_scored]
        self.follow_up = self.outcome.select_cause(RECURRENCE)
        self.subject_follow_up = self.recurrences.terminal_outcome[self.subject_codes]

    def create_grid(self, horizon: float) -> np.ndarray:
        return create_uniform_grid(self.start, horizon)

    def predict_survpfn(
        self, model: RecurrentSurvPFN, x_test: pd.DataFrame, subjects: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        return model.predict_mean_count(x_test, times, self.start, extrapolate=True)[None]

    def predict_baseline(
        self, x: pd.DataFrame, y: pd.DataFrame, x_test: pd.DataFrame, subjects: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        recurrences = Recurrences.parse(y, None, None)
        if x.columns.empty:
            return np.tile(estimate_mean_count(recurrences.outcome, self.start)(times), (1, len(x_test), 1))
        return AndersenGillModel(x.iloc[recurrences.histories.first], recurrences).predict_mean_count(
            x_test, times, self.start
        )[None]

    def compute_losses(self, prediction: np.ndarray, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        row_mask = np.isin(self.follow_up_subject, subjects)
        outcome, subject = self.outcome[row_mask], self.follow_up_subject[row_mask]
        event_weights = compute_mean_count_increments(outcome, self.start) * len(subjects)
        counts = np.column_stack([np.bincount(subject, event_weights * (outcome.time <= time)) for time in times])
        # The deviance is minimized by the true mean, like the squared error, but is less sensitive to large counts.
        clipped = np.maximum(prediction[0], MIN_COUNT_FRACTION * counts[subjects].mean(0))
        return 2 * kl_div(counts[subjects], clipped)

    def compute_concordance(self, risk: np.ndarray, subjects: np.ndarray, bootstrap_weights: np.ndarray) -> np.ndarray:
        subject_count, codes = len(self.recurrences.histories.first), self.subject_codes[subjects]
        all_risks, all_weights = np.zeros(subject_count), np.zeros((subject_count, bootstrap_weights.shape[1]))
        all_risks[codes], all_weights[codes] = risk, bootstrap_weights
        return self.recurrences.compute_recurrence_concordance(
            all_risks, all_weights, self.start, MAX_CONCORDANCE_EVENTS
        )

    def estimate_observed(self, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        outcome = self.outcome[np.isin(self.follow_up_subject, subjects)]
        return np.where(times <= outcome.time.max(), estimate_mean_count(outcome, self.start)(times), np.nan)[None]


class AndersenGillModel:
    """The Andersen-Gill model of the event rate among survivors, with a Cox model of the terminal event."""

    def __init__(self, subject_covariates: pd.DataFrame, recurrences: Recurrences) -> None:
        outcome, subject = recurrences.outcome, recurrences.histories.subject
        self.encoder = FeatureEncoder(subject_covariates)
        x = self.encoder(subject_covariates)[subject]
        self.hazards = [
            CauseHazardModel(x, outcome.select_cause(cause), subject, cause == RECURRENCE) for cause in outcome.causes
        ]
        self.knots = build_transition_grid(outcome.time[outcome.event > 0], outcome.entry.min(), outcome.time.max())

    def predict_mean_count(self, table: pd.DataFrame, times: np.ndarray, start: float) -> np.ndarray:
        """Return the expected number of events in (`start`, time], with shape (rows, times)."""
        x = self.encoder(table)

        def predict_chunk(rows: slice) -> np.ndarray:
            return integrate_mean_count(
                HazardCurves([hazard(x[rows]) for hazard in self.hazards], self.knots, start), times
            )

        return predict_in_chunks(predict_chunk, len(x))
