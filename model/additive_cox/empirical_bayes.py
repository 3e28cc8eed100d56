"""Empirical Bayes estimates of prior scales, by Fisher scoring on the cohort's marginal likelihood (10).

They cover the random effects, which the transformer never reads, and a high-dimensional column group, in which the
pretrained transformer always expects some signal.
"""

from dataclasses import replace

import torch
from torch import Tensor

from survpfn.model.additive_cox.basis import LINEAR_BASIS
from survpfn.model.additive_cox.components import CONSTANT_IN_TIME, LINEAR_EFFECTS
from survpfn.model.additive_cox.design_matrix import DesignMatrix
from survpfn.model.additive_cox.groups import MAIN_GROUP
from survpfn.model.additive_cox.solver import CoefficientPrior, SolverState

EMPIRICAL_BAYES_ITERATIONS = 3  # enough to reduce a variance a thousandfold
# Initial standard deviations of the levels' log hazard ratios: time-constant, and on each varying time function.
INITIAL_LEVEL_SCALE, INITIAL_TIME_VARYING_LEVEL_SCALE = 0.5, 0.05
UNUSED_FUNCTION_SCALE = 1e-6  # of the nonlinear functions, which a level does not have
FISHER_DAMPING = 2.0  # added to the information on a variance, so that an uninformative cohort barely changes it
HIGH_DIMENSIONAL_PENALTY = 1.0  # tuned: the excess of the score over its null mean below which the group's scale falls
MIN_VARIANCE_RATIO, MAX_VARIANCE_RATIO = 0.1, 25  # bounds on the change of a variance in one iteration


def add_random_effect_prior(prior: CoefficientPrior, design: DesignMatrix) -> CoefficientPrior:
    """Return `prior` with the entries of `design.levels` replaced by their initial random-effect prior."""
    if not design.levels:
        return prior
    mean, scale, levels = prior.mean.clone(), prior.scale.clone(), slice(design.input_column_count, None)
    mean[:, :, levels], scale[:, :, levels] = 0, UNUSED_FUNCTION_SCALE
    scale[:, :, levels, LINEAR_BASIS] = INITIAL_TIME_VARYING_LEVEL_SCALE / design.levels.scales
    scale[:, CONSTANT_IN_TIME, levels, LINEAR_BASIS] = INITIAL_LEVEL_SCALE / design.levels.scales
    return replace(prior, mean=mean, scale=scale)


def update_prior_scales(state: SolverState) -> CoefficientPrior:
    """Return the prior after one iteration of (10), for a single task. A high-dimensional group's can only shrink."""
    prior, design, groups = state.laplace.prior, state.problem.design, state.problem.groups
    mean, scale = prior.mean.clone(), prior.scale.clone()
    if groups.group_count > 1:
        columns = groups.get_columns(MAIN_GROUP)
        ratio = _compute_linear_variance_ratio(state, columns, HIGH_DIMENSIONAL_PENALTY).clamp(max=1)
        scale[:, :, columns] *= ratio.sqrt()
        mean[:, :, columns] *= ratio
    level_columns = torch.arange(design.input_column_count, design.column_count, device=mean.device)
    for levels in level_columns.split(design.levels.level_counts) if design.levels else ():
        hat = (state.problem.information * state.laplace.variance)[0, :, levels, LINEAR_BASIS]
        squared_norm = (state.z[0, :, levels, LINEAR_BASIS] ** 2 * hat * (1 - hat)).sum(1)
        ratio = _compute_variance_ratio(squared_norm, hat.sum(1), hat.square().sum(1))
        ratio[CONSTANT_IN_TIME] = _compute_linear_variance_ratio(state, levels)
        scale[0, :, levels, LINEAR_BASIS] *= ratio.sqrt()[:, None]
    return replace(prior, mean=mean, scale=scale)


def _compute_linear_variance_ratio(state: SolverState, columns: Tensor, penalty: float = 0) -> Tensor:
    """Return the factor (10) on the prior variance of the time-constant linear effects of `columns`.

    The prior means were predicted from the same data, so their contribution to the coefficients is removed first.
    """
    solver, (mean, scale) = state.laplace.linear_solver, state.linear_prior
    selected_mean = torch.zeros_like(mean).index_copy(1, columns, mean[:, columns])
    centered = state.coefficients[LINEAR_EFFECTS] - solver.solve_step(selected_mean / scale**2)
    squared_norm = (centered / scale)[0, columns].square().sum()
    hat_trace = solver.degrees_of_freedom[0, columns].sum()
    return _compute_variance_ratio(squared_norm - penalty, hat_trace, solver.compute_squared_hat_trace(columns))


def _compute_variance_ratio(squared_norm: Tensor, hat_trace: Tensor, squared_hat_trace: Tensor) -> Tensor:
    ratio = 1 + (squared_norm - hat_trace) / (squared_hat_trace + FISHER_DAMPING)
    return ratio.clamp(MIN_VARIANCE_RATIO, MAX_VARIANCE_RATIO)
