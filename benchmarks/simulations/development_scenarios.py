"""Scenarios with risk structures that occur in real studies. The model was developed on these."""

from dataclasses import replace

import numpy as np
import pandas as pd

from survpfn.benchmarks.simulations.cases import (
    QUERY_COUNT,
    Scenario,
    SimulatedCase,
    create_normal_scenario,
    sample_normal_covariates,
    simulate_constant_hazard,
    simulate_piecewise_hazard,
)

SITE_COUNT, GENE_COUNT, PATHWAY_COUNT = 500, 5000, 20


def simulate_early_harm(rng: np.random.Generator, row_count: int) -> SimulatedCase:
    """30-day mortality is 2% with surgery and 0.2% without; the later hazard ratio is 0.7. Scored at day 30."""
    surgery, z = rng.random(row_count + QUERY_COUNT) < 0.5, rng.normal(size=row_count + QUERY_COUNT)
    increments = np.c_[np.where(surgery, 0.02, 0.002), 2.8 * np.exp(0.5 * z) * np.where(surgery, 0.7, 1)]
    return simulate_piecewise_hazard(
        rng, pd.DataFrame({"surgery": surgery, "z": z}), np.array([0, 30, 7000.0]), increments, [30], discrete=False
    )


def simulate_contracts(rng: np.random.Generator, row_count: int) -> SimulatedCase:
    """Under one- and two-year contracts, the hazard is concentrated in the months in which they expire."""
    month, contract_index = np.arange(1, 49), rng.integers(3, size=row_count + QUERY_COUNT)
    increments = np.stack([np.full(48, 0.05), np.where(month % 12, 0.004, 0.4), np.where(month % 24, 0.002, 0.5)])
    x = pd.DataFrame({"contract": np.array(["monthly", "one year", "two years"])[contract_index]})
    return simulate_piecewise_hazard(
        rng, x, np.arange(49.0), increments[contract_index], [11, 12, 23, 24, 36], discrete=True
    )


def simulate_three_visits(rng: np.random.Generator, row_count: int) -> SimulatedCase:
    x = sample_normal_covariates(rng, row_count, 5)
    return simulate_piecewise_hazard(
        rng, x, np.arange(4.0), np.outer(np.exp(0.8 * x.x0 + 0.5 * x.x1), [0.3, 0.5, 0.7]), [1, 2, 3], discrete=True
    )


def simulate_skewed_lab_value(rng: np.random.Generator, row_count: int) -> SimulatedCase:
    x = sample_normal_covariates(rng, row_count, 5)
    return simulate_constant_hazard(rng, x.assign(x0=np.exp(4 * x.x0)), x.x0 + 0.5 * x.x1)


def simulate_many_sites(rng: np.random.Generator, row_count: int) -> SimulatedCase:
    site, z = rng.integers(SITE_COUNT, size=row_count + QUERY_COUNT), rng.normal(size=row_count + QUERY_COUNT)
    x = pd.DataFrame({"site": np.char.add("site ", site.astype(str)), "z": z})
    return simulate_constant_hazard(rng, x, rng.normal(0, 0.7, SITE_COUNT)[site] + 0.5 * z)


def simulate_missing_predictor(rng: np.random.Generator, row_count: int) -> SimulatedCase:
    """The only column with an effect is missing in every query. Another column has correlation 0.9 with it."""
    proxy, noise = rng.normal(size=(2, row_count + QUERY_COUNT))
    driver = 0.9 * proxy + 0.436 * noise
    case = simulate_constant_hazard(rng, pd.DataFrame({"driver": driver, "proxy": proxy}), 1.5 * driver)
    nodes, weights = np.polynomial.hermite_e.hermegauss(21)
    rates = np.exp(1.5 * (0.9 * proxy[-QUERY_COUNT:, None, None] + 0.436 * nodes))
    truth = np.average(np.exp(-rates * case.times[:, None]), 2, weights)
    return replace(case, queries=case.queries.assign(driver=np.nan), truth=truth)


def simulate_clinical_and_gene_columns(rng: np.random.Generator, row_count: int) -> SimulatedCase:
    """Only four clinical columns have an effect, among `GENE_COUNT` correlated noise columns."""
    total_count = row_count + QUERY_COUNT
    genes = (
        rng.normal(size=(total_count, PATHWAY_COUNT))
        @ rng.normal(size=(PATHWAY_COUNT, GENE_COUNT))
        / PATHWAY_COUNT**0.5
    )
    genes += rng.normal(size=genes.shape)
    age, nodes = rng.normal(60, 11, total_count).round(), rng.geometric(0.35, total_count) - 1
    stage, treated = rng.integers(3, size=total_count), rng.random(total_count) < 0.4
    x = pd.DataFrame({"age": age, "nodes": nodes, "stage": np.array(["I", "II", "III"])[stage], "treated": treated})
    risk = 0.025 * (age - 60) + 0.45 * np.log1p(nodes) + 0.35 * stage - 0.4 * treated
    return simulate_constant_hazard(rng, x.join(pd.DataFrame(genes.astype(np.float32)).add_prefix("x")), risk)


DEVELOPMENT_SCENARIOS: dict[str, Scenario] = {
    "linear": create_normal_scenario(lambda x: x[0] + 0.5 * x[1]),
    "very strong linear": create_normal_scenario(lambda x: 6.4 * x[0] + 4.8 * x[1]),
    "U shape": create_normal_scenario(lambda x: 0.5 * x[0] ** 2),
    "top 2%": create_normal_scenario(lambda x: 2.3 * (x[0] > 2.05)),
    "joint threshold": create_normal_scenario(lambda x: 1.2 * ((x[0] > 0) & (x[1] > 0.5)) + 0.5 * abs(x[2]) * x[3]),
    "smooth two-way": create_normal_scenario(lambda x: 0.5 * (x[0] ** 2 - 1).clip(max=3) * x[1]),
    "three-way rule": create_normal_scenario(lambda x: 1.5 * ((x[0] > 0) & (x[1] > 0) & (x[2] < 0)) + 0.4 * x[3]),
    "early harm": simulate_early_harm,
    "contracts": simulate_contracts,
    "three visits": simulate_three_visits,
    "skewed lab": simulate_skewed_lab_value,
    "many sites": simulate_many_sites,
    "lost at prediction": simulate_missing_predictor,
    "clinical among genes": simulate_clinical_and_gene_columns,
}
