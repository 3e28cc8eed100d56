"""Recurrent events: simulated with a frailty and death, and the infections of the CGD trial."""

from collections.abc import Iterator

import numpy as np

from survpfn.app.designs.recurrent.scoring import AndersenGillModel, RecurrentScorer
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
from survpfn.benchmarks.simulations.recurrent import TIMES, compute_true_mean_count, simulate_recurrent_events
from survpfn.data.datasets.examples import load_cgd
from survpfn.data.designs.recurrences import Recurrences
from survpfn.model.designs.recurrent import RecurrentSurvPFN

DESIGN_LABEL = "Recurrent events"
CGD_DAYS = np.array([100.0, 200, 300, 370])
ENTRY_OFFSET_DAYS = 0.5  # lifelines would otherwise count a row as at risk at its entry time


def run_replicate(rng: np.random.Generator, compute_risk: RiskFunction) -> ReplicatePredictions:
    (x, y), new_x = simulate_recurrent_events(rng, compute_risk), sample_covariates(rng, QUERY_COUNT)
    model, recurrences = RecurrentSurvPFN().fit(x, y), Recurrences.parse(y, None, None)
    return ReplicatePredictions(
        compute_true_mean_count(new_x, compute_risk, TIMES),
        model.predict_mean_count(new_x, TIMES),
        *model.predict_mean_count_interval(new_x, TIMES),
        AndersenGillModel(x.iloc[recurrences.histories.first], recurrences).predict_mean_count(new_x, TIMES, 0),
    )


def score_simulations(replicate_count: int) -> Iterator[TruthRow]:
    return score_replicates(DESIGN_LABEL, "Andersen-Gill", run_replicate, replicate_count)


def compare_with_nonparametric() -> AgreementRow:
    from lifelines import NelsonAalenFitter

    x, y = load_cgd()
    fitter = NelsonAalenFitter(nelson_aalen_smoothing=False).fit(y.time, y.event, entry=y.entry + ENTRY_OFFSET_DAYS)
    mean_count = RecurrentSurvPFN().fit(x[[]], y).predict_mean_count(x[:1], CGD_DAYS)[0]
    reference = fitter.cumulative_hazard_at_times(CGD_DAYS).to_numpy()
    return AgreementRow(DESIGN_LABEL, "cgd", "Nelson-Aalen (lifelines)", mean_count, reference)


def cross_validate_study() -> StudyRow:
    x, y = load_cgd()
    scoring = RecurrentScorer(y, 0)
    return run_repeated_cross_validation(DESIGN_LABEL, "cgd, to day 300", x, y, RecurrentSurvPFN(), scoring, 300)


def run_at_10x_size() -> None:
    x, y = repeat_study(*load_cgd())
    RecurrentSurvPFN().fit(x, y).predict_mean_count_interval(x[y.entry == 0], [100, 200, 300])
