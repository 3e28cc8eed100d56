"""The additive Cox core's likelihood and solver, against autograd and against Efron's partial likelihood."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

from survpfn.model.additive_cox import linear_solver
from survpfn.model.additive_cox.basis import BASIS_SIZE, LINEAR_BASIS
from survpfn.model.additive_cox.components import LINEAR_EFFECTS, ComponentLayout
from survpfn.model.additive_cox.design_matrix import DesignMatrix
from survpfn.model.additive_cox.groups import ColumnGroups
from survpfn.model.additive_cox.likelihood import RiskSets, TransformedOutcome
from survpfn.model.additive_cox.progress import ignore_progress
from survpfn.model.additive_cox.solver import CoefficientPrior, SolverState, take_newton_step
from survpfn.model.additive_cox.time_transform import NelsonAalenTransform

LAYOUT, BORDERS = ComponentLayout(3, "legendre"), np.linspace(0, 1, 33)
# The resolution of the recorded times (0 for exact times), and whether rows are left-truncated.
SCENARIOS = {"plain": (0, False), "ties": (0.25, False), "truncation": (0, True), "ties and truncation": (0.25, True)}
parametrize_scenarios = pytest.mark.parametrize("scenario", SCENARIOS)


def simulate_arrays(scenario, row_count=300):
    """Return three correlated columns (1, 3, rows), then entry, time, event and case weight."""
    (resolution, is_left_truncated), rng = SCENARIOS[scenario], np.random.default_rng(0)
    x = rng.normal(size=(3, row_count)) + rng.normal(size=row_count)
    entry = is_left_truncated * 0.25 * rng.integers(3, size=row_count) * (x[0] > 0)
    event_time = entry + rng.exponential(np.exp(-0.6 * x[0] + 0.4 * x[1]))
    time = np.minimum(event_time, entry + rng.uniform(0.5, 3, row_count))
    recorded_time = np.ceil(time / resolution) * resolution if resolution else time
    return torch.tensor(x[None]).float(), entry, recorded_time, event_time == time, rng.uniform(0.5, 2, row_count)


def build_risk_sets(*outcome):
    transformed = TransformedOutcome.from_arrays(NelsonAalenTransform.fit(*outcome), BORDERS, *outcome)
    return RiskSets.from_intervals(*(torch.tensor(field[None]) for field in transformed), LAYOUT.evaluate_time_basis)


def compute_log_likelihood(risk_sets, effects):
    """Evaluate equation (3) in float64, at `effects` (time functions, rows)."""
    events, exposure = risk_sets.get_events(risk_sets.risk_intervals)[0].double(), risk_sets.exposure[0].double()
    log_ratio = risk_sets.time_basis[0].double().T @ effects
    return (events * log_ratio).sum() - events.sum(1) @ (exposure * log_ratio.exp()).sum(1).log()


def build_initial_state(x, risk_sets, level_counts=None):
    _, design, statistics = DesignMatrix.fit(x, level_counts, risk_sets.compute_null_hessian_weights(), ignore_progress)
    variable_index, groups = torch.arange(x.shape[1])[None], ColumnGroups.from_column_mask(torch.ones(x.shape[:2]))
    return SolverState.from_null_model(design, statistics.variance, variable_index, groups, risk_sets, LAYOUT)


def iterate_to_convergence(state, prior):
    for _ in range(40):
        state = take_newton_step(state, prior)
    return state


def assert_close_in_float32(actual, expected):
    assert_close(actual.double(), expected.double(), rtol=1e-4, atol=2e-3)  # for sums of a few hundred terms


@parametrize_scenarios
def test_score_and_information_match_autograd(scenario):
    x, *outcome = simulate_arrays(scenario)
    risk_sets, effects = build_risk_sets(*outcome), 0.3 * x.flip(1)
    residuals, hessian_weights = risk_sets.compute_derivatives(effects)
    gradient = jacobian(lambda point: compute_log_likelihood(risk_sets, point), effects[0].double())
    assert_close_in_float32(residuals[0], gradient)

    def compute_negative_hessian(time_function_index):
        mask = (torch.arange(3)[:, None] == time_function_index).double()
        return -hessian(
            lambda beta: compute_log_likelihood(risk_sets, effects[0] + mask * beta @ x[0].double()), mask.new_zeros(3)
        )

    # The Hessian weights are the mean of expected and observed events.
    expected_events = 2 * hessian_weights - risk_sets.get_events(risk_sets.risk_intervals)
    information = risk_sets.compute_information(expected_events, x)[0]
    assert_close_in_float32(information, compute_negative_hessian(torch.tensor([0, 0, 0])))
    time_function_index = torch.tensor([2, 0, 1])
    information = risk_sets.compute_time_varying_information(expected_events, x, time_function_index)[0]
    assert_close_in_float32(information, compute_negative_hessian(time_function_index))


def test_tied_event_is_exposed_for_half_of_the_tie():
    """Of 40 rows, 10 have a tied event. The tie runs from the midpoint of the first increment to that of the last."""
    time, event = np.repeat([1.0, 2.0], [10, 30]), np.arange(40) < 10
    risk_sets = build_risk_sets(np.zeros(40), time, event, None)
    total = sum(1 / risk_set_size for risk_set_size in range(31, 41))
    first, last = 1 / 40 / 2, total - 1 / 31 / 2
    np.testing.assert_allclose(risk_sets.exposure.sum(1)[0], np.where(event, (first + last) / 2, total), rtol=1e-5)
    np.testing.assert_allclose(risk_sets.get_events(risk_sets.risk_intervals).sum(1)[0], event, atol=1e-6)


@parametrize_scenarios
def test_flat_prior_gives_the_cox_estimate_and_covariance(scenario):
    x, entry, time, event, _ = simulate_arrays(scenario, row_count=600)
    state = build_initial_state(x, build_risk_sets(entry, time, event, None))
    covariates, scale = state.problem.design.linear_basis[0].double(), torch.full_like(state.coefficients, 1e-6)
    scale[LINEAR_EFFECTS] = 1e3
    prior = CoefficientPrior(0 * scale, scale, torch.ones(1, 1, 1))
    state = iterate_to_convergence(state, prior).refresh_information()
    state = take_newton_step(state, CoefficientPrior(*vars(prior).values()))  # a new object invalidates the cache

    event_times, tie_counts = np.unique(time[event], return_counts=True)
    event_times = event_times.repeat(tie_counts)[:, None]
    exit_fraction = np.concatenate([np.arange(count) / count for count in tie_counts])[:, None]
    is_at_risk = (entry < event_times) & (event_times <= time)
    risk_set_weights = torch.tensor(is_at_risk - exit_fraction * (event & (time == event_times)))

    def compute_efron_loss(coefficients):
        log_ratio = torch.as_tensor(coefficients) @ covariates
        return (risk_set_weights @ log_ratio.exp()).log().sum() - log_ratio[event].sum()

    estimate = torch.tensor(minimize(lambda beta: compute_efron_loss(beta).item(), np.zeros(3), method="Nelder-Mead").x)
    covariance = hessian(compute_efron_loss, estimate).inverse()
    # Binning discards the order of the events within a bin, which moves an estimate by a fraction of a standard error.
    assert ((state.coefficients[LINEAR_EFFECTS][0] - estimate).abs() < 0.15 * covariance.diagonal().sqrt()).all()
    actual_covariance = state.laplace.linear_solver.compute_covariance(torch.arange(3)).double()
    assert_close(actual_covariance, covariance, rtol=0.1, atol=1e-4)


@parametrize_scenarios
def test_newton_steps_converge_to_the_posterior_mode(scenario):
    x, *outcome = simulate_arrays(scenario)
    risk_sets, generator = build_risk_sets(*outcome), torch.Generator().manual_seed(0)
    state = build_initial_state(x, risk_sets).screen_pairs()
    mean, scale = torch.rand(2, *state.coefficients.shape, generator=generator)
    prior = CoefficientPrior(0.1 * (mean - 0.5), 0.02 + 0.1 * scale, torch.full((1, 3, 3), 0.1))
    state, (first, second) = iterate_to_convergence(state, prior), torch.triu_indices(3, 3, 1)
    basis_values, pair_inputs = state.problem.design.basis_matrix.values[0].double(), state.pairs.inputs[0].double()

    def compute_log_posterior(coefficients, pair_coefficients):
        effects = torch.einsum("tcb,cbr->tr", coefficients, basis_values)
        effects = effects + torch.eye(3)[:, :1] * (pair_coefficients @ (pair_inputs[first] * pair_inputs[second]))
        penalty = ((coefficients - prior.mean[0]) / prior.scale[0]).square().sum()
        return compute_log_likelihood(risk_sets, effects) - (penalty + (pair_coefficients / 0.1).square().sum()) / 2

    mode = state.coefficients[0].double(), state.pair_coefficients[0, first, second].double()
    for gradient in jacobian(compute_log_posterior, mode):
        assert gradient.abs().max() < 0.1  # a hundredth of a standard error, as every precision is over 100


@pytest.mark.parametrize("is_tall", [True, False])
def test_level_codes_are_equivalent_to_dense_indicator_columns(monkeypatch, is_tall):
    monkeypatch.setattr(linear_solver, "is_tall", lambda column_count, row_count: is_tall)
    x, *outcome = simulate_arrays("ties and truncation")
    codes = torch.tensor(np.random.default_rng(1).integers([[5], [7]], size=(2, 300))).float()
    codes[0, :9] = torch.nan
    risk_sets = build_risk_sets(*outcome)
    state = build_initial_state(torch.cat([x, codes[None]], 1), risk_sets, torch.tensor([0, 0, 0, 5, 7]))
    design = state.problem.design
    indicators = torch.cat([codes[0] == torch.arange(5)[:, None], codes[1] == torch.arange(7)[:, None]])
    dense = torch.cat([design.linear_basis[0], indicators * design.levels.scales[:, None]])
    assert not dense[3:5].any()
    assert_close_in_float32(state.score[0, :, :, LINEAR_BASIS], state.residuals[0] @ dense.T)
    coefficients = torch.zeros(17, BASIS_SIZE)
    coefficients[:, LINEAR_BASIS] = torch.linspace(-1, 1, 17)
    linear_predictor = design.apply_coefficients(coefficients.view(1, 1, -1))[0, 0]
    assert_close_in_float32(linear_predictor, coefficients[:, LINEAR_BASIS] @ dense)

    information = risk_sets.compute_information(state.hessian_weights, dense[None])[0]
    scale = torch.linspace(0.05, 0.3, 17)
    covariance = (information + torch.diag(scale**-2 + linear_solver.DAMPING * risk_sets.total_events[0])).inverse()
    solver, hat = linear_solver.LinearSolver(state.problem.linear_system, scale[None]), covariance @ information
    score = state.score[LINEAR_EFFECTS]
    assert_close(solver.compute_covariance(torch.arange(17)), covariance, rtol=1e-3, atol=1e-6)
    assert_close_in_float32(solver.solve_step(score)[0], covariance @ score[0])
    assert_close_in_float32(solver.degrees_of_freedom[0], hat.diagonal())
    assert_close_in_float32(solver.compute_squared_hat_trace(torch.arange(9)), (hat[:9, :9] @ hat[:9, :9]).trace())
