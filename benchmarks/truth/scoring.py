"""SurvPFN's error and interval coverage in each scenario, and the errors of baseline models on the same cohorts."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from survpfn.benchmarks.simulations.cases import Scenario, SimulatedCase
from survpfn.benchmarks.simulations.development_scenarios import DEVELOPMENT_SCENARIOS
from survpfn.benchmarks.simulations.variant_scenarios import VARIANT_SCENARIOS
from survpfn.common.errors import InputError
from survpfn.data.cohort.cohort import Cohort
from survpfn.eval.baselines.cox_variants import SplineCox
from survpfn.eval.baselines.proportional import Cox, ProportionalHazards
from survpfn.eval.baselines.residual_forest import ResidualForest
from survpfn.eval.predictor import CauseSpecificPredictor, HazardModel
from survpfn.model.estimator import SurvPFN

SCENARIOS = DEVELOPMENT_SCENARIOS | VARIANT_SCENARIOS
SIZES, SIZE_OVERRIDES = (5000, 100_000), {"clinical among genes": (200,)}  # row counts
MIN_LARGE_ROWS, LARGE_REPLICATE_DIVISOR = 20_000, 4  # cohorts of this size get a quarter of the replicates
BASELINE_REPLICATE_DIVISOR = 8  # the baseline models are slower, and get an eighth of SurvPFN's replicates


class UnpenalizedCox(Cox):
    """Cox regression with a negligible penalty: the reference estimator where the Cox model is correctly specified."""

    def select_penalty(self, x: np.ndarray, cohort: Cohort) -> float:
        return 1e-6


class XGBoostCox(ProportionalHazards):
    """XGBoost's Cox objective, with trees of depth 4 and early stopping on every fifth row."""

    def fit_risk_model(self, x: np.ndarray, cohort: Cohort) -> None:
        import xgboost

        labels = cohort.outcome.time * np.where(cohort.outcome.event, 1, -1)  # a negative label means censored
        validation_mask = np.arange(len(x)) % 5 == 0
        train, validation = (xgboost.DMatrix(x[rows], labels[rows]) for rows in (~validation_mask, validation_mask))
        parameters = {"objective": "survival:cox", "max_depth": 4, "eta": 0.1, "min_child_weight": 5}
        booster = xgboost.train(
            parameters, train, 500, evals=[(validation, "validation")], early_stopping_rounds=15, verbose_eval=False
        )
        self.booster = booster[: booster.best_iteration + 1]

    def predict_risk(self, x: np.ndarray) -> np.ndarray:
        return self.booster.inplace_predict(x, predict_type="margin").astype(float)


BASELINE_MODELS: dict[str, Callable[[], HazardModel]] = {
    "Cox": UnpenalizedCox,
    "Spline Cox": SplineCox,
    "Forest": ResidualForest,
    "Boosting": XGBoostCox,
}


class CaseScore(NamedTuple):
    error: float  # the mean absolute error of survival
    coverage: float  # of 90% intervals


def score_survpfn(case: SimulatedCase, weights: str | None = None) -> CaseScore:
    model = SurvPFN(weights).fit(case.cohort.x, case.cohort.outcome)
    survival, (lower, upper) = model.predict_outputs(case.queries, ["survival", "interval"], case.times).values()
    covered = (lower <= case.truth) & (case.truth <= upper)
    return CaseScore(case.average_scored_values(np.abs(survival - case.truth)), case.average_scored_values(covered))


def compute_baseline_error(case: SimulatedCase, model_name: str) -> float:
    """Return the mean absolute error of survival for `BASELINE_MODELS[model_name]`."""
    incidence = (
        CauseSpecificPredictor(BASELINE_MODELS[model_name]).fit(case.cohort).predict(case.queries, case.times)[1]
    )
    return case.average_scored_values(np.abs(1 - incidence - case.truth))


def generate_cases(scenario: Scenario, row_count: int, replicate_count: int, seed: int = 0) -> Iterator[SimulatedCase]:
    """Yield `replicate_count` cases, with the seeds `seed`, `seed` + 1, ..."""
    return (scenario(np.random.default_rng(seed + index), row_count) for index in range(replicate_count))


def generate_scenario_rows(
    names: Sequence[str], replicate_count: int, seed: int, weights: str | None
) -> Iterator[list[str]]:
    """Yield the header and the rows of a Markdown table, for the scenarios `names` or, if it is empty, for all.

    The last column is SurvPFN's error over the best baseline model's, on the replicates that both were fitted to.
    """
    if unknown := set(names) - set(SCENARIOS):
        raise InputError(f"Unknown scenario {min(unknown)!r}. Choose from {', '.join(map(repr, SCENARIOS))}.")
    header = ["Scenario", "Rows", "Error", "Coverage", *BASELINE_MODELS, "Against the best"]
    yield from (header, ["---"] * len(header))
    for name in names or SCENARIOS:
        for row_count in SIZE_OVERRIDES.get(name, SIZES):
            case_count = -(-replicate_count // (LARGE_REPLICATE_DIVISOR if row_count >= MIN_LARGE_ROWS else 1))
            scores, baseline_errors = [], []
            for index, case in enumerate(generate_cases(SCENARIOS[name], row_count, case_count, seed)):
                scores.append(score_survpfn(case, weights))
                if index * BASELINE_REPLICATE_DIVISOR < case_count:
                    baseline_errors.append([compute_baseline_error(case, model_name) for model_name in BASELINE_MODELS])
            (error, coverage), baseline_means = np.mean(scores, 0), np.mean(baseline_errors, 0)
            ratio = np.mean([score.error for score in scores[: len(baseline_errors)]]) / baseline_means.min()
            baseline_cells = [f"{mean:.4f}" for mean in baseline_means]
            yield [name, f"{row_count:,}", f"{error:.4f}", f"{coverage:.0%}", *baseline_cells, f"{ratio:.2f}"]
