"""Interval censoring: simulated visits and current status data, and breast retraction after radiotherapy."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from survpfn.app.designs.interval.scoring import IntervalScorer
from survpfn.benchmarks.designs.comparison import (
    QUERY_COUNT,
    AgreementRow,
    ReplicatePredictions,
    StudyRow,
    TruthRow,
    repeat_study,
    run_repeated_cross_validation,
    score_replicates,
)
from survpfn.benchmarks.simulations.covariates import RiskFunction, sample_covariates
from survpfn.benchmarks.simulations.interval import TIMES, compute_true_survival, simulate_interval_censoring
from survpfn.data.datasets.examples import load_breast_cosmesis
from survpfn.model.estimator import SurvPFN

DESIGN_LABEL = "Interval censoring"
# From survfit(Surv(lower, upper, type = "interval2") ~ 1), in R's survival 3.8-12.
COSMESIS_MONTHS = np.array([10.0, 20, 30, 40])
COSMESIS_TURNBULL = np.array([0.8778852, 0.5823071, 0.5161400, 0.3001945])


def predict_weibull_survival(x: pd.DataFrame, y: pd.DataFrame, new_x: pd.DataFrame) -> np.ndarray:
    """Return the survival (rows, `TIMES`) of lifelines' Weibull regression.

    With a linear risk this is the data-generating model, and so a stronger baseline than Cox regression.
    """
    from lifelines import WeibullAFTFitter

    fitter = WeibullAFTFitter().fit_interval_censoring(x.join(y), "lower", "upper")
    return fitter.predict_survival_function(new_x, TIMES).to_numpy().T


def run_replicate(rng: np.random.Generator, compute_risk: RiskFunction, visit_count: int) -> ReplicatePredictions:
    (x, y), new_x = simulate_interval_censoring(rng, compute_risk, visit_count), sample_covariates(rng, QUERY_COUNT)
    model = SurvPFN().fit(x, y)
    return ReplicatePredictions(
        compute_true_survival(new_x, compute_risk, TIMES),
        model.predict_survival(new_x, TIMES),
        *model.predict_survival_interval(new_x, TIMES),
        predict_weibull_survival(x, y, new_x),
    )


def score_simulations(replicate_count: int) -> Iterator[TruthRow]:
    for visit_count, label in ((3, DESIGN_LABEL), (1, "Current status")):
        run_with_visits = partial(run_replicate, visit_count=visit_count)
        yield from score_replicates(label, "Weibull regression", run_with_visits, replicate_count)


def compare_with_nonparametric() -> AgreementRow:
    x, y = load_breast_cosmesis()
    survival = SurvPFN().fit(x[[]], y).predict_survival(x[:1], COSMESIS_MONTHS)[0]
    return AgreementRow(DESIGN_LABEL, "bcdeter", "Turnbull (R)", survival, COSMESIS_TURNBULL)


def cross_validate_study() -> StudyRow:
    x, y = load_breast_cosmesis()
    return run_repeated_cross_validation(DESIGN_LABEL, "bcdeter", x, y, SurvPFN(), IntervalScorer(y, 0), 36)


def run_at_10x_size() -> None:
    x, y = repeat_study(*load_breast_cosmesis())
    SurvPFN().fit(x, y).predict_survival_interval(x, [12, 24, 36])
