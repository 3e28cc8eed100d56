"""Variants of the development scenarios, with other cut points, times and columns, to test generalization."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from survpfn.benchmarks.simulations.cases import (
    QUERY_COUNT,
    Scenario,
    SimulatedCase,
    create_normal_scenario,
    sample_normal_covariates,
    simulate_constant_hazard,
    simulate_piecewise_hazard,
)


def simulate_transient_effect(rng: np.random.Generator, row_count: int) -> SimulatedCase:
    """30% of the rows have a hazard ratio of 5 between the times 35 and 40."""
    x = sample_normal_covariates(rng, row_count, 4).assign(exposed=rng.random(row_count + QUERY_COUNT) < 0.3)
    increments = np.outer(np.exp(0.6 * x.x2), [0.35, 0.05, 0.6])
    increments[x.exposed, 1] *= 5
    return simulate_piecewise_hazard(rng, x, np.array([0, 35, 40, 100.0]), increments, [34, 41, 80], discrete=False)


def simulate_decaying_effect(rng: np.random.Generator, row_count: int) -> SimulatedCase:
    x, bin_edges = sample_normal_covariates(rng, row_count, 5), np.linspace(0, 5, 51)
    increments = 0.025 * np.exp(np.outer(x.x1, 1.2 * np.exp(-bin_edges[1:])) + 0.4 * x[["x3"]].to_numpy())
    return simulate_piecewise_hazard(rng, x, bin_edges, increments, [0.5, 1.5, 4], discrete=False)


def simulate_quarterly_renewals(rng: np.random.Generator, row_count: int) -> SimulatedCase:
    """With `plan`, the hazard is concentrated in the last month of each quarter. `x0` has a constant effect."""
    x, month = (
        sample_normal_covariates(rng, row_count, 2).assign(plan=rng.random(row_count + QUERY_COUNT) < 0.6),
        np.arange(1, 19),
    )
    increments = np.where(x[["plan"]], np.where(month % 3, 0.005, 0.2), 0.06) * np.exp(0.4 * x[["x0"]].to_numpy())
    return simulate_piecewise_hazard(rng, x, np.arange(19.0), increments, [2, 3, 8, 9, 15], discrete=True)


def simulate_marker_stage_interaction(rng: np.random.Generator, row_count: int) -> SimulatedCase:
    """A log-normal marker has an effect in one stage only, and age has an effect above 65."""
    total_count = row_count + QUERY_COUNT
    stage, marker, age = (
        rng.integers(4, size=total_count),
        rng.lognormal(1, 1.5, total_count),
        rng.integers(30, 90, total_count),
    )
    x = sample_normal_covariates(rng, row_count, 3).assign(stage=np.array(list("ABCD"))[stage], marker=marker, age=age)
    return simulate_constant_hazard(
        rng, x, 0.5 * (stage == 2) * np.log(marker) + 0.3 * stage + 0.06 * (age - 65).clip(0)
    )


def simulate_missing_indicator(rng: np.random.Generator, row_count: int) -> SimulatedCase:
    """An indicator with a log hazard ratio of 2 is missing in every query. `x0` predicts it."""
    x = sample_normal_covariates(rng, row_count, 3)
    probability = expit(x.x0.to_numpy() - 0.5)
    x["flag"] = rng.random(len(x)) < probability
    case = simulate_constant_hazard(rng, x, 2 * x.flag + 0.5 * x.x1)
    unexposed_survival = np.exp(-np.outer(np.exp(0.5 * case.queries.x1), case.times))
    truth = unexposed_survival + probability[-QUERY_COUNT:, None] * (
        unexposed_survival ** np.exp(2) - unexposed_survival
    )
    return replace(case, queries=case.queries.assign(flag=np.nan), truth=truth)


VARIANT_SCENARIOS: dict[str, Scenario] = {
    "linear in 20 columns": create_normal_scenario(lambda x: np.linspace(-0.4, 0.4, 20) @ x, 20),
    "bottom 1%": create_normal_scenario(lambda x: 0.5 * x[1] - 2 * (x[4] < -2.33)),
    "a band": create_normal_scenario(lambda x: 1.0 * ((x[2] > 0.3) & (x[2] < 0.9)) + 0.4 * x[0]),
    "a wave": create_normal_scenario(lambda x: 0.8 * np.sin(2.5 * x[3])),
    "a ridge": create_normal_scenario(lambda x: 1.5 * np.exp(-((x[1] - x[5]) ** 2))),
    "a mixture": create_normal_scenario(
        lambda x: 0.4 * x[7] ** 2 + ((x[2] < -0.4) & (x[9] > 0.2)) + 0.4 * x[0] * x[5], 12
    ),
    "passing harm": simulate_transient_effect,
    "fading effect": simulate_decaying_effect,
    "quarterly renewals": simulate_quarterly_renewals,
    "marker by stage": simulate_marker_stage_interaction,
    "lost flag": simulate_missing_indicator,
}
