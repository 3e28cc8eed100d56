"""Large tables, high-cardinality factors and column groups in the additive Cox core."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_survival_array

from survpfn import SurvPFN
from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.model import threads
from survpfn.model.additive_cox import basis_matrix, linear_solver, network
from survpfn.model.additive_cox.groups import LOW_DIMENSIONAL_GROUP, ColumnGroups
from survpfn.model.additive_cox.posterior import NetworkPosterior
from survpfn.model.weights import get_shared_network

TIMES = np.array([0.3, 1.0])
NETWORK = get_shared_network(None, torch.device("cpu"))


def simulate_outcome(rng, log_ratio):
    event_time, censoring_time = rng.exponential(np.exp(-log_ratio)), rng.uniform(0.5, 3, len(log_ratio))
    event = (event_time <= censoring_time).astype(int)
    return Outcome(np.zeros(len(log_ratio)), np.minimum(event_time, censoring_time), event)


class NetworkModel:
    """The network's fit to a DataFrame, without explicit terms."""

    def __init__(self, table, outcome):
        self.schema = schema = Schema.fit(table, outcome)
        self.posterior, self.state = NetworkPosterior.fit_with_state(
            NETWORK, schema.encode(table), schema.variable_indices, outcome, schema.level_counts
        )

    def predict_log_hazard(self, table):
        return np.log(self.posterior.build_cumulative_hazard(NETWORK, self.schema.encode(table))(TIMES))

    def predict_variance(self, table):
        return self.posterior.compute_log_hazard_variance(self.schema.encode(table), 0.0, TIMES)


def simulate_sites(seed, row_count=3000, site_count=150, site_std=0.7):
    """Return a table, its outcome and its true log hazard ratios. Treatment is assigned by site."""
    rng = np.random.default_rng(seed)
    site, z = rng.integers(site_count, size=row_count), rng.normal(size=row_count)
    table = pd.DataFrame({"site": [f"site {index}" for index in site], "z": z, "treated": site % 2 == 0})
    log_ratio = rng.normal(0, site_std, site_count)[site] + 0.5 * z - 0.4 * table.treated.to_numpy()
    return table, simulate_outcome(rng, log_ratio), log_ratio


def simulate_genes(seed, row_count=200, gene_count=1000):
    """Return clinical columns, correlated genes, the clinical columns' log hazard ratios, and the generator."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(row_count, 10)) @ rng.normal(size=(10, gene_count)) / 10**0.5
    values = values + rng.normal(size=(row_count, gene_count))
    clinical = pd.DataFrame({"age": rng.normal(60, 10, row_count).round(), "treated": rng.random(row_count) < 0.4})
    clinical["stage"] = rng.choice(["I", "II", "III"], row_count)
    log_ratio = 0.04 * (clinical.age - 60) - 0.6 * clinical.treated + 0.7 * (clinical.stage == "III")
    return clinical, pd.DataFrame(values).add_prefix("gene "), log_ratio.to_numpy(), rng


@pytest.mark.parametrize(("row_count", "column_count"), [(2000, 6), (100, 300)])
@pytest.mark.parametrize(
    "thresholds", [["MIN_BINNED_ROWS"], ["MIN_QUANTIZED_CELLS"], ["MIN_BINNED_ROWS", "MIN_QUANTIZED_CELLS"]]
)
@pytest.mark.parametrize("fill_value", [np.nan, 0])
def test_binning_and_quantization_errors_are_far_below_the_standard_error(
    monkeypatch, thresholds, row_count, column_count, fill_value
):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(row_count, column_count))
    outcome = simulate_outcome(rng, values[:, 0] + 0.4 * values[:, 1] ** 2 + values[:, 2] * values[:, 3])
    values[:, 2], values[:, 3], values[::7, 0] = np.exp(3 * values[:, 2]), values[:, 3] > 1, fill_value
    table = pd.DataFrame(values).add_prefix("x")
    exact = NetworkModel(table, outcome)
    monkeypatch.setattr(threads, "ROWS_PER_TILE", 700)
    for name, value in {"DECODED_CELLS_PER_TILE": 2800, **dict.fromkeys(thresholds, 0)}.items():
        monkeypatch.setattr(basis_matrix, name, value)
    error = NetworkModel(table, outcome).predict_log_hazard(table) - exact.predict_log_hazard(table)
    assert 0 < np.abs(error / np.sqrt(exact.predict_variance(table))).max() < 0.05


def test_row_space_solver_matches_column_space_solver(monkeypatch):
    table, outcome, _ = simulate_sites(0, row_count=240, site_count=45)
    table = table.join(simulate_genes(0, row_count=240, gene_count=150)[1])
    tall = NetworkModel(table, outcome)
    assert tall.posterior.random_effects
    assert len(tall.posterior.uncertainty.joint_columns)
    monkeypatch.setattr(linear_solver, "is_tall", lambda column_count, row_count: False)
    monkeypatch.setattr(linear_solver, "CELLS_PER_TILE", 0)
    monkeypatch.setattr(linear_solver, "MIN_COLUMNS_PER_TILE", 60)
    wide = NetworkModel(table, outcome)
    np.testing.assert_allclose(wide.predict_log_hazard(table), tall.predict_log_hazard(table), atol=2e-3)
    np.testing.assert_allclose(wide.predict_variance(table), tall.predict_variance(table), rtol=2e-3)


def test_site_effects_match_a_random_effect_of_known_variance():
    error_ratios, coverages = [], []
    for seed in range(4):
        table, outcome, log_ratio = simulate_sites(seed)
        model = NetworkModel(table, outcome)
        error = model.predict_log_hazard(table) - np.log(TIMES) - log_ratio[:, None]
        site_events = pd.Series(outcome.event).groupby(table.site).transform("sum")
        oracle_variance = 1 / (site_events + 0.7**-2)  # Laplace approximation, with all other parameters known
        error_ratios.append((error**2).mean() / oracle_variance.mean())
        coverages.append((np.abs(error) < 1.645 * np.sqrt(model.predict_variance(table))).mean())
    assert np.mean(error_ratios) < 1.2
    assert 0.85 < np.mean(coverages) < 0.97


@pytest.mark.parametrize("site_std", [0, 0.3, 1.2])
def test_unseen_site_gets_the_between_site_variance(site_std):
    table, outcome, _ = simulate_sites(1, row_count=6000, site_std=site_std)
    variance = NetworkModel(table, outcome).predict_variance(table[:50].assign(site="elsewhere"))[:, 1].mean()
    standard_error = (site_std**2 + 150 / outcome.event.sum()) * np.sqrt(2 / 150)  # of a variance among 150 noisy sites
    assert variance == pytest.approx(site_std**2, abs=3 * standard_error)


def test_variance_of_a_site_level_treatment_effect_depends_on_the_site_count():
    table, outcome, _ = simulate_sites(2, row_count=8000, site_count=50)
    model = NetworkModel(table, outcome)
    column = model.schema.names.index("treated")
    # The linear function of a balanced indicator is 1 or -1, so its coefficient is a mean over the sites.
    assert model.posterior.uncertainty.covariance[0, column, column] == pytest.approx(0.7**2 / 50, rel=0.6)
    # The prediction for an observed site stays precise.
    assert model.predict_variance(table)[:, 1].mean() < 2 / (outcome.event.sum() / 50)


def test_high_cardinality_factor_is_one_column_and_invariant_to_labels(tmp_path):
    table, outcome, _ = simulate_sites(3, row_count=900, site_count=60)
    table["site"] = table.site.mask(table.site == "site 7")
    table["doctor"] = np.random.default_rng(0).choice([f"doctor {index}" for index in range(45)], len(table))
    schema, y = Schema.fit(table, outcome), make_survival_array(outcome.event > 0, outcome.time)
    assert schema.level_counts.tolist() == [0, 0, 60, 45]
    assert len(schema.encode(table)) == 4
    model = SurvPFN().fit(table, y)
    model.save(tmp_path / "sites.model")
    loaded = SurvPFN.load(tmp_path / "sites.model")
    assert np.array_equal(loaded.predict_survival_interval(table, TIMES), model.predict_survival_interval(table, TIMES))
    renamed = table.assign(
        site=table.site.fillna("unrecorded").map(lambda name: "clinic " + name[::-1].replace(" ", ""))
    )[table.columns[::-1]]
    np.testing.assert_allclose(
        SurvPFN().fit(renamed, y).predict_survival(renamed, TIMES), model.predict_survival(table, TIMES), atol=2e-4
    )


def test_random_effect_can_be_the_only_column():
    table, outcome, log_ratio = simulate_sites(4)
    predicted = NetworkModel(table[["site"]], outcome).predict_log_hazard(table)[:, 1]
    assert np.corrcoef(predicted, log_ratio - 0.5 * table.z)[0, 1] > 0.85  # 13 events per site allow 0.93


def test_clinical_columns_are_grouped_separately_from_expression_and_genotypes():
    clinical, expression, log_ratio, rng = simulate_genes(0, gene_count=300)
    outcome = simulate_outcome(rng, log_ratio)

    def get_low_dimensional_names(table):
        model = NetworkModel(table, outcome)
        columns = model.state.problem.groups.get_columns(LOW_DIMENSIONAL_GROUP).numpy()
        return {model.schema.names[index] for index in model.schema.variable_indices[columns]}

    assert get_low_dimensional_names(clinical.join(expression)) == {"age", "treated", "stage"}
    assert get_low_dimensional_names(clinical.join((expression > -1) * 1 + (expression > 1))) == {"age", "treated"}
    assert get_low_dimensional_names(expression) == set()
    assert get_low_dimensional_names(clinical.join(expression.iloc[:, :40])) == set()


def test_unrounded_age_among_correlated_genes_is_fitted_as_in_whole_years():
    clinical, expression, log_ratio, rng = simulate_genes(0, gene_count=300)
    outcome, age = simulate_outcome(rng, log_ratio), clinical.age + rng.uniform(-0.01, 0.01, len(clinical))
    rounded, unrounded = clinical.join(expression), clinical.assign(age=age).join(expression)
    model = NetworkModel(unrounded, outcome)
    np.testing.assert_allclose(
        model.predict_log_hazard(rounded), NetworkModel(rounded, outcome).predict_log_hazard(rounded), atol=0.02
    )


def test_groups_are_invariant_to_units_order_row_splitting_and_events():
    _, expression, _, rng = simulate_genes(1, gene_count=300)
    x = np.vstack([expression.to_numpy().T, rng.normal(size=(2, 200))]).astype(np.float32)
    x[rng.random(x.shape) < 0.02] = np.nan

    def find_low_dimensional(values):
        column_count, row_count = values.shape
        outcome = simulate_outcome(rng, np.zeros(row_count))
        groups = ColumnGroups.from_covariates(
            values, np.arange(column_count), np.ones(column_count, bool), outcome, torch.device("cpu")
        )
        return groups.get_columns(LOW_DIMENSIONAL_GROUP).tolist()

    expected = find_low_dimensional(x)
    assert {300, 301} <= set(expected)  # a gene with small loadings may be uncorrelated too
    split_rows = rng.permutation(np.append(np.arange(200), np.arange(10).repeat(20)))
    assert find_low_dimensional(5 - 3 * x[::-1, split_rows]) == [301 - index for index in reversed(expected)]


@pytest.mark.parametrize("gene_effect", [0, 0.8])
def test_null_genes_add_little_error_and_informative_genes_reduce_it(gene_effect):
    errors = []
    for seed in range(2 if gene_effect else 8):  # the error ratio is noisier without an effect
        clinical, expression, log_ratio, rng = simulate_genes(seed, row_count=400)
        principal_component = np.linalg.svd(expression, full_matrices=False)[0][:, 0] * 400**0.5
        log_ratio = log_ratio + gene_effect * principal_component
        outcome, expected = simulate_outcome(rng, log_ratio)[np.arange(200)], np.log(TIMES) + log_ratio[200:, None]
        tables = clinical.join(expression), clinical
        predictions = [NetworkModel(table[:200], outcome).predict_log_hazard(table[200:]) for table in tables]
        errors.append([np.abs(predicted - expected).mean() for predicted in predictions])
    error_with_genes, error_without_genes = np.mean(errors, 0)
    assert error_with_genes < (0.75 if gene_effect else 1.3) * error_without_genes


def test_empirical_bayes_shrinkage_preserves_one_strong_gene(monkeypatch):
    clinical, expression, log_ratio, rng = simulate_genes(0)
    table = clinical.join(expression)
    outcome = simulate_outcome(rng, log_ratio + 0.7 * expression["gene 0"].to_numpy())

    def fit_effect_size():
        model = NetworkModel(table, outcome)
        return model.posterior.compute_effect_sizes()[model.schema.names.index("gene 0")]

    with_shrinkage = fit_effect_size()
    monkeypatch.setattr(network, "EMPIRICAL_BAYES_ITERATIONS", 0)
    without_shrinkage = fit_effect_size()
    assert 0.8 * without_shrinkage > 0.1
    assert with_shrinkage > 0.8 * without_shrinkage


def test_log_ratio_variance_between_two_sites_matches_the_log_rank_variance():
    table, outcome, _ = simulate_sites(5, row_count=8000, site_count=50)
    model, reference = NetworkModel(table, outcome), table[:1].assign(site="site 0", treated=True, z=0.0)
    site_events = pd.Series(outcome.event).groupby(table.site).sum()

    def compute_variance(**changes):
        x, reference_x = model.schema.encode(reference.assign(**changes)), model.schema.encode(reference)
        return model.posterior.compute_log_ratio_variance(x, reference_x, 0.0, outcome.time.max()).item()

    assert compute_variance() == pytest.approx(0, abs=1e-8)
    log_rank_variance = 1 / site_events["site 0"] + 1 / site_events["site 1"]  # assumes a time-constant effect
    assert 0.8 * log_rank_variance < compute_variance(site="site 1", treated=False) < 1.5 * log_rank_variance


def test_random_effects_and_groups_are_invariant_to_splitting_rows():
    table, outcome, _ = simulate_sites(6, row_count=240, site_count=45)
    table = table.join(simulate_genes(6, row_count=240, gene_count=150)[1])
    split_time = outcome.time * np.random.default_rng(6).uniform(0.1, 0.9, len(table))
    split_outcome = Outcome(
        np.append(0 * split_time, split_time),
        np.append(split_time, outcome.time),
        np.append(0 * outcome.event, outcome.event),
    )
    unsplit, split = NetworkModel(table, outcome), NetworkModel(pd.concat([table, table]), split_outcome)
    assert unsplit.state.problem.groups.group_count == 2
    np.testing.assert_allclose(split.predict_log_hazard(table), unsplit.predict_log_hazard(table), atol=2e-3)


@pytest.mark.parametrize(("site_std", "censoring_time"), [(3, np.inf), (0.7, 0.01)])
def test_intervals_cover_with_extreme_site_variance_or_very_few_events(site_std, censoring_time):
    table, outcome, log_ratio = simulate_sites(7, row_count=1500, site_count=100, site_std=site_std)
    event = outcome.event * (outcome.time <= censoring_time)
    outcome = Outcome(outcome.entry, np.minimum(outcome.time, censoring_time), event)
    model, times = NetworkModel(table, outcome), np.quantile(outcome.time[outcome.event > 0], [0.8])
    x = model.schema.encode(table)
    error = np.log(model.posterior.build_cumulative_hazard(NETWORK, x)(times) / times) - log_ratio[:, None]
    is_covered = np.abs(error) < 1.645 * np.sqrt(model.posterior.compute_log_hazard_variance(x, 0.0, times))
    assert is_covered.mean() > 0.9 - 3 * np.sqrt(0.9 * 0.1 / 100)  # three standard errors, from 100 sites
