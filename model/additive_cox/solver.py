"""One damped Newton step, (6) and (8), towards the mode of Cox's partial likelihood under a Gaussian prior (5).

Coefficients are (tasks, time functions, columns, BASIS_SIZE). Pair coefficients are (tasks, shortlist, shortlist).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from survpfn.model.additive_cox.basis import BASIS_SIZE, LINEAR_BASIS
from survpfn.model.additive_cox.components import CONSTANT_IN_TIME, LINEAR_EFFECTS, PAIR_COMPONENT, ComponentLayout
from survpfn.model.additive_cox.design_matrix import DesignMatrix
from survpfn.model.additive_cox.groups import ColumnGroups
from survpfn.model.additive_cox.interactions import PairShortlist, sum_pair_products
from survpfn.model.additive_cox.likelihood import RiskSets
from survpfn.model.additive_cox.linear_solver import LinearSolver, LinearSystem

MAX_Z = 40.0  # beyond this, more evidence changes no prior
MIN_INFORMATION, MIN_PAIR_INFORMATION = 0.05, 0.5  # in events; an unidentified effect gets a z-score of 0
STEP_SIZE_DAMPING, MIN_CURVATURE = 1e-3, 1e-5  # keep the step sizes solvable where components are collinear or zero


@dataclass(frozen=True)
class CoefficientPrior:
    """Independent normal priors, shaped as their coefficients. Pair coefficients have mean 0."""

    mean: Tensor
    scale: Tensor
    pair_scale: Tensor


@dataclass(frozen=True)
class LinearEvidence:
    """Score statistics of each linear effect, evaluated at an effect of 0: (tasks, columns)."""

    score: Tensor
    information: Tensor

    @cached_property
    def z(self) -> Tensor:
        return _compute_z_score(self.score, self.information, MIN_INFORMATION)


@dataclass(frozen=True)
class CoxProblem:
    """The inputs that are constant across Newton steps. Information is evaluated under the null model."""

    design: DesignMatrix
    variable_index: Tensor  # (tasks, columns), shared by the levels of a factor
    groups: ColumnGroups
    risk_sets: RiskSets
    layout: ComponentLayout
    information: Tensor  # (tasks, 1, columns, BASIS_SIZE): the diagonal
    linear_system: LinearSystem
    marginal_evidence: LinearEvidence  # not adjusted for the other columns


class LaplaceApproximation:
    """Posterior variances under one prior: joint for the linear effects, and diagonal for the rest."""

    def __init__(self, problem: CoxProblem, pairs: PairShortlist, prior: CoefficientPrior) -> None:
        self.prior, self.precision, self.pair_precision = prior, prior.scale.pow(-2), prior.pair_scale.pow(-2)
        self.variance = (problem.information + self.precision).reciprocal()
        self.pair_variance = pairs.pair_weight / (pairs.information + self.pair_precision)
        self.linear_solver = LinearSolver(problem.linear_system, prior.scale[LINEAR_EFFECTS])


@dataclass(frozen=True)
class SolverState:
    """The current iterate, with the likelihood's derivatives there."""

    problem: CoxProblem
    coefficients: Tensor
    pairs: PairShortlist
    pair_coefficients: Tensor
    components: Tensor  # (tasks, components, rows)
    residuals: Tensor  # (tasks, time functions, rows)
    hessian_weights: Tensor  # (tasks, bins, rows)
    linear_evidence: LinearEvidence  # adjusted for the other columns, with each effect's prior left out
    last_laplace: LaplaceApproximation | None = None  # None before the first step

    @classmethod
    def from_null_model(
        cls,
        design: DesignMatrix,
        basis_variance: Tensor,
        variable_index: Tensor,
        groups: ColumnGroups,
        risk_sets: RiskSets,
        layout: ComponentLayout,
    ) -> Self:
        """Return the state with all coefficients 0. `basis_variance` is (tasks, columns, BASIS_SIZE)."""
        task_count, _, row_count = design.linear_basis.shape
        coefficients = basis_variance.new_zeros(task_count, layout.time_function_count, design.column_count, BASIS_SIZE)
        components = basis_variance.new_zeros(task_count, layout.component_count, row_count)
        pairs = PairShortlist.create_empty(risk_sets.exposure)
        residuals, hessian_weights = risk_sets.compute_derivatives(layout.sum_by_time_function(components))
        linear_system = LinearSystem(design, risk_sets, hessian_weights)
        score = design.compute_scores(residuals).view_as(coefficients)
        evidence = LinearEvidence(score[LINEAR_EFFECTS], linear_system.diagonal)
        information = (basis_variance * risk_sets.total_events[..., None])[:, None]
        variable_index = design.extend_to_levels(variable_index)
        groups = replace(groups, group_index=design.extend_to_levels(groups.group_index))
        problem = CoxProblem(design, variable_index, groups, risk_sets, layout, information, linear_system, evidence)
        state = cls(problem, coefficients, pairs, pairs.information, components, residuals, hessian_weights, evidence)
        vars(state)["score"] = score  # fills the cached property
        return state

    def screen_pairs(self) -> Self:
        """Return the state with a shortlist for interactions. Call it once the main effects are roughly fitted."""
        design = self.problem.design
        pairs = PairShortlist.screen_columns(
            design.linear_basis,
            self.problem.variable_index,
            self.problem.groups.column_mask[:, : design.input_column_count],
            self.martingale_residual,
            self.hessian_weights.sum(1, keepdim=True),
            self.linear_evidence.z[:, : design.input_column_count],
        )
        return replace(self, pairs=pairs, pair_coefficients=torch.zeros_like(pairs.information))

    def refresh_information(self) -> Self:
        """Return the state with the information on linear effects evaluated at the current coefficients.

        A level's information follows its observed events, which may be far from those expected under the null model.
        """
        problem, levels = self.problem, slice(self.problem.design.input_column_count, None)
        linear_system = LinearSystem(problem.design, problem.risk_sets, self.hessian_weights)
        information = problem.information.clone()
        information[:, CONSTANT_IN_TIME, levels, LINEAR_BASIS] = linear_system.diagonal[:, levels]
        return replace(self, problem=replace(problem, information=information, linear_system=linear_system))

    @property
    def laplace(self) -> LaplaceApproximation:
        assert self.last_laplace is not None, "`laplace` is undefined before the first Newton step"
        return self.last_laplace

    @property
    def martingale_residual(self) -> Tensor:
        """Observed minus expected events, summed over time: (tasks, 1, rows)."""
        return self.residuals[:, :1]

    @cached_property
    def fixed_effect_components(self) -> Tensor:
        """`components` without the random effects."""
        design, layout = self.problem.design, self.problem.layout
        if not design.levels:
            return self.components
        coefficients = self.coefficients[:, :, : design.input_column_count]
        return layout.compute_components(coefficients, design.basis_matrix, self.pair_coefficients, self.pairs.inputs)

    @cached_property
    def score(self) -> Tensor:
        return self.problem.design.compute_scores(self.residuals).view_as(self.coefficients)

    @cached_property
    def pair_score(self) -> Tensor:
        return sum_pair_products(self.pairs.inputs, self.martingale_residual)

    @cached_property
    def z(self) -> Tensor:
        """(U + I theta) / sqrt(I), which leaves out each coefficient's prior, as in expectation propagation."""
        information = self.problem.information
        return _compute_z_score(self.score.addcmul(information, self.coefficients), information, MIN_INFORMATION)

    @cached_property
    def pair_z(self) -> Tensor:
        information = self.pairs.information
        score = self.pair_score.addcmul(information, self.pair_coefficients)
        return _compute_z_score(score, information, MIN_PAIR_INFORMATION)

    @cached_property
    def information_fractions(self) -> Tensor:
        """Each row's fraction of the total information: (tasks, 1, rows)."""
        return self.hessian_weights.sum(1, keepdim=True) / (self.problem.risk_sets.total_events[..., None] + 1e-6)

    @property
    def linear_prior(self) -> tuple[Tensor, Tensor]:
        """The prior mean and scale of each linear effect: 2 x (tasks, columns)."""
        return self.laplace.prior.mean[LINEAR_EFFECTS], self.laplace.prior.scale[LINEAR_EFFECTS]

    @property
    def degrees_of_freedom(self) -> Tensor:
        """The effective degrees of freedom (7) of each linear effect, in [0, 1]: (tasks, columns)."""
        if self.last_laplace is None:
            return torch.zeros_like(self.linear_evidence.score)
        return self.laplace.linear_solver.degrees_of_freedom

    @property
    def total_degrees_of_freedom(self) -> Tensor:
        """The effective degrees of freedom of all coefficients, pairs included: (tasks,)."""
        per_coefficient = self.problem.information * self.laplace.variance
        per_coefficient[LINEAR_EFFECTS] = self.degrees_of_freedom
        per_pair = self.pairs.information * self.laplace.pair_variance
        return self.problem.layout.sum_by_component(per_coefficient, per_pair).sum(1)


def take_newton_step(state: SolverState, prior: CoefficientPrior) -> SolverState:
    """Compute a direction for each component (6), then all their step sizes by one small exact Newton step (8).

    The returned state may reuse the memory of `state.hessian_weights`.
    """
    problem, pairs, layout, laplace = state.problem, state.pairs, state.problem.layout, state.last_laplace
    if laplace is None or laplace.prior is not prior:
        laplace = LaplaceApproximation(problem, pairs, prior)

    gradient = state.score - (state.coefficients - prior.mean) * laplace.precision
    pair_gradient = state.pair_score - state.pair_coefficients * laplace.pair_precision
    direction, pair_direction = gradient * laplace.variance, pair_gradient * laplace.pair_variance
    direction[LINEAR_EFFECTS] = linear_direction = laplace.linear_solver.solve_step(gradient[LINEAR_EFFECTS])

    row_directions = layout.compute_components(direction, problem.design, pair_direction, pairs.inputs)
    slope = layout.sum_by_component(direction * gradient, pair_direction * pair_gradient)
    prior_curvature = layout.sum_by_component(
        direction**2 * laplace.precision, pair_direction**2 * laplace.pair_precision
    )
    data_curvature = problem.risk_sets.compute_time_varying_information(
        state.hessian_weights, row_directions, layout.time_function_index
    )
    diagonal = prior_curvature.add(data_curvature.diagonal(dim1=1, dim2=2), alpha=STEP_SIZE_DAMPING) + MIN_CURVATURE
    step_size = torch.linalg.solve_ex(data_curvature + torch.diag_embed(diagonal), slope).result

    components = state.components.addcmul(row_directions, step_size[..., None])
    del row_directions  # a long table's memory peaks here
    residuals, hessian_weights = problem.risk_sets.compute_derivatives(
        layout.sum_by_time_function(components), state.hessian_weights
    )
    mode, variance = state.coefficients[LINEAR_EFFECTS] + linear_direction, laplace.linear_solver.variance
    return SolverState(
        problem,
        state.coefficients.addcmul(direction, step_size[:, layout.component_index]),
        pairs,
        state.pair_coefficients.addcmul(pair_direction, step_size[:, PAIR_COMPONENT, None, None]),
        components,
        residuals,
        hessian_weights,
        LinearEvidence(mode / variance, laplace.linear_solver.degrees_of_freedom / variance),
        laplace,
    )


def _compute_z_score(score: Tensor, information: Tensor, min_information: float) -> Tensor:
    return (score * (information + min_information).rsqrt()).clamp(-MAX_Z, MAX_Z)
