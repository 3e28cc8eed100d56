"""A model of the censoring hazard, which keeps the measures valid when censoring depends on the covariates.

In a registry with a closing date, the year of entry determines both the risk and the maximum follow-up. Rows are
therefore ranked by their out-of-fold censoring hazard, and weighted within strata of similar rank.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from survpfn.app.report.plan import ValidationPlan
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.eval.baselines.cox_variants import SplineCox, normalize_weights_to_effective_size
from survpfn.eval.feature_encoder import FeatureEncoder
from survpfn.eval.folds import create_cross_validation_splits
from survpfn.eval.metrics import IPCWScorer
from survpfn.stats.censoring import (
    MIN_RELATIVE_PROBABILITY,
    CensoringWeights,
    assign_censoring_strata,
    compute_positivity_mask,
)
from survpfn.stats.cox import PartialLikelihood

CENSORING_FOLD_COUNT = 3
MIN_CENSORED_COUNT = 10  # before the horizon; fewer can neither be modelled nor bias a measure
MIN_Z_SCORE = 2.33  # of the one-sided 99% lower bound on the dependence of censoring on the rank
# Each stratum adds variance to the weights, so there is one per this much range of the log censoring hazard. Within
# such a range, the hazard has a coefficient of variation of 7%, which leaves a negligible bias.
LOG_HAZARD_RANGE_PER_STRATUM = 0.25
RANK_RIDGE = 1e-3  # keeps the coefficient finite where the rank determines the censoring time


@dataclass(frozen=True)
class CensoringModel:
    """The test outcomes, with each row's rank by censoring hazard."""

    outcome: Outcome
    rank: np.ndarray | None  # None if the covariates do not predict censoring
    start: float
    horizon: float
    max_stratum_count: int = 1

    @classmethod
    def from_plan(cls, plan: ValidationPlan, rows: np.ndarray, outcome: Outcome, start: float, horizon: float) -> Self:
        """Return the model of `rows` of the test cohort, whose follow-up is `outcome`."""
        if not plan.models_censoring:
            return cls(outcome, None, start, horizon)
        source, start_column = plan.test, plan.test.options.start
        # The entry date bounds follow-up even if it is not a covariate.
        x = source.x.assign(**{start_column: source.read_column(start_column, "date")}) if start_column else source.x
        return cls.fit(x.iloc[rows], outcome, start, horizon)

    @classmethod
    def fit(cls, x: pd.DataFrame, outcome: Outcome, start: float, horizon: float) -> Self:
        """Rank the rows by a cross-validated spline Cox model of censoring up to `horizon`."""
        censoring_outcome = replace(outcome, event=((outcome.event == 0) & (outcome.time <= horizon)).astype(int))
        if censoring_outcome.event.sum() < MIN_CENSORED_COUNT:
            return cls(outcome, None, start, horizon)
        cohort, features, rank = Cohort.from_data(x[[]], censoring_outcome), FeatureEncoder(x)(x), np.empty(len(x))
        for train, test in create_cross_validation_splits(cohort, 0, CENSORING_FOLD_COUNT):
            risk = SplineCox().fit(features[train], cohort[train]).predict_risk(features)
            # Ranks are comparable between folds, whereas risk scores are not.
            rank[test] = np.searchsorted(np.sort(risk[train]), risk[test]) / len(train)
        stratum_count = int(_bound_log_hazard_range(censoring_outcome, rank) / LOG_HAZARD_RANGE_PER_STRATUM)
        return cls(outcome, rank if stratum_count > 1 else None, start, horizon, max(stratum_count, 1))

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the model of `rows`, whose weights are estimated from these rows only."""
        if len(rows) == len(self.outcome):
            return self
        return replace(self, outcome=self.outcome[rows], rank=None if self.rank is None else self.rank[rows])

    @cached_property
    def scorer(self) -> IPCWScorer:
        rank = self.rank
        stratum = (
            None
            if rank is None
            else assign_censoring_strata(self.outcome, rank, self.start, self.horizon, self.max_stratum_count)
        )
        return IPCWScorer(self.outcome, CensoringWeights.estimate(self.outcome, stratum))

    def compute_evaluable_mask(self, time: float) -> np.ndarray:
        """Return whether each row's stratum had a sufficient probability of being followed up to `time`."""
        return compute_positivity_mask(self.outcome, self.scorer.weights.stratum, time)

    def describe_weights(self, plan: ValidationPlan) -> str:
        """Return the Methods sentences on how the censoring weights were estimated."""
        weights, model = self.scorer.weights, f"a spline Cox model of censoring, in {CENSORING_FOLD_COUNT} folds"
        assumption = "That assumes that censoring and entry are independent of the event."
        if not plan.models_censoring:
            return f"As requested, all rows share one Kaplan-Meier curve of censoring. {assumption}"
        if not weights.is_stratified:
            reason = "had no clear and sizeable effect" if self.rank is None else "could not be used so early"
            return f"The covariates, by {model}, {reason}, so all rows share one Kaplan-Meier curve. {assumption}"
        return (
            f"Censoring depended on the covariates. Rows were ranked by {model}, and weighted by Kaplan-Meier within "
            f"{len(weights.observation_curves)} groups of like rank, in which censoring and entry are assumed to be "
            f"independent of the event. A group with under {MIN_RELATIVE_PROBABILITY:.0%} of the cohort's chance of "
            "being followed to a time, or one of which a closing date cut off most, was left out of the scores at that "
            "time."
        )


def _bound_log_hazard_range(censoring_outcome: Outcome, rank: np.ndarray) -> float:
    """Return a lower confidence bound on the log hazard ratio of censoring between `rank` 1 and `rank` 0."""
    likelihood = PartialLikelihood(normalize_weights_to_effective_size(censoring_outcome))
    score, information = likelihood.compute_derivatives(rank[:, None], np.zeros(1))
    z_score = score.item() / np.sqrt(max(information.item(), 1e-6))
    if z_score <= MIN_Z_SCORE:
        return 0.0
    return float(likelihood.fit_coefficients(rank[:, None], RANK_RIDGE).item() * (1 - MIN_Z_SCORE / z_score))
