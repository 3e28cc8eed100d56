"""Multi-state models: simulated Markov and semi-Markov illness-death models, and the colon cancer trial."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from survpfn.app.designs.multi_state.scoring import MultiStateCoxModel, MultiStateScorer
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
from survpfn.benchmarks.simulations.multi_state import STATES, TIMES, compute_true_probabilities, simulate_illness_death
from survpfn.data.datasets.examples import load_colon
from survpfn.data.designs.sojourns import Sojourns
from survpfn.model.designs.multi_state import MultiStateSurvPFN

DESIGN_LABEL = "Multi-state"
# P(well), P(relapsed) and P(dead), from a multi-state survfit in R's survival 3.8-12. lifelines has no such estimator.
COLON_DAYS = np.array([365.0, 1096, 1826, 2500])
COLON_STATES = np.array(
    [
        [0.7524220, 0.5411872, 0.4848725, 0.4493725],
        [0.1636168, 0.1335991, 0.0799053, 0.0633620],
        [0.0839613, 0.3252137, 0.4352222, 0.4872655],
    ]
)


def run_replicate(rng: np.random.Generator, compute_risk: RiskFunction, clock_resets: bool) -> ReplicatePredictions:
    (x, y), new_x = simulate_illness_death(rng, compute_risk, clock_resets), sample_covariates(rng, QUERY_COUNT)
    model, sojourns = MultiStateSurvPFN().fit(x, y), Sojourns.parse(y)
    probabilities = model.predict_state_probabilities(new_x, TIMES)
    bounds = model.predict_state_intervals(new_x, TIMES)
    classical_model = MultiStateCoxModel(x.iloc[sojourns.histories.first], sojourns, clock_resets)
    initial_state, state_entry_time = np.zeros(QUERY_COUNT, int), np.zeros(QUERY_COUNT)
    return ReplicatePredictions(
        compute_true_probabilities(new_x, compute_risk, clock_resets, TIMES),
        np.stack([probabilities[state] for state in STATES]),
        np.stack([bounds[state][0] for state in STATES]),
        np.stack([bounds[state][1] for state in STATES]),
        classical_model.predict_state_probabilities(new_x, TIMES, 0, initial_state, state_entry_time),
    )


def score_simulations(replicate_count: int) -> Iterator[TruthRow]:
    for clock_resets, process in ((False, "Markov"), (True, "semi-Markov")):
        run_process = partial(run_replicate, clock_resets=clock_resets)
        yield from score_replicates(f"{DESIGN_LABEL}, {process}", f"{process} Cox", run_process, replicate_count)


def compare_with_nonparametric() -> AgreementRow:
    x, y = load_colon()
    probabilities = MultiStateSurvPFN().fit(x[[]], y).predict_state_probabilities(x[:1], COLON_DAYS)
    prediction = np.vstack(list(probabilities.values()))
    return AgreementRow(DESIGN_LABEL, "colon", "Aalen-Johansen (R)", prediction, COLON_STATES)


def cross_validate_study() -> StudyRow:
    x, y = load_colon()
    scoring = MultiStateScorer(y, 0, Sojourns.parse(y).states)
    return run_repeated_cross_validation(DESIGN_LABEL, "colon, to day 1826", x, y, MultiStateSurvPFN(), scoring, 1826)


def run_at_10x_size() -> None:
    x, y = repeat_study(*load_colon())
    MultiStateSurvPFN().fit(x, y).predict_state_intervals(x[y["from"] == "well"], [365, 1096, 1826])
