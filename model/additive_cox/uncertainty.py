"""The variance of a log cumulative hazard (11): from the coefficients, the baseline and model misspecification."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from survpfn.model.additive_cox.basis import LINEAR_BASIS
from survpfn.model.additive_cox.components import (
    CONSTANT_IN_TIME,
    LINEAR_EFFECTS,
    NONLINEAR_COMPONENT,
    PAIR_COMPONENT,
    compute_effect_sizes,
)
from survpfn.model.additive_cox.groups import LOW_DIMENSIONAL_GROUP
from survpfn.model.additive_cox.interactions import compute_pair_effect, compute_pair_inputs, sum_pair_products
from survpfn.model.additive_cox.linear_solver import DAMPING, invert_positive_definite
from survpfn.model.additive_cox.network import CohortParameters
from survpfn.model.additive_cox.random_effects import RandomEffects
from survpfn.model.additive_cox.solver import CoxProblem, SolverState
from survpfn.model.additive_cox.tiles import sum_rows

# Limits on the stored covariance. A wide table's would be huge, and would reveal the span of its rows.
MAX_JOINT_COLUMNS, MIN_JOINT_COLUMN_LIMIT, MIN_ROWS_PER_JOINT_COLUMN = 512, 32, 2

POOLED_BINS = 5  # a single bin may have no events
MIN_POOLED_EVENTS = 0.1

# The three terms of the misfit variance, tuned on simulated cohorts.
BASIS_ERROR_FRACTION = 0.07  # variance outside the basis, relative to that of the fitted nonlinear and pair effects
DETECTION_LIMIT = 1.0  # an effect whose variance is below this divided by the event count is undetectable
THRESHOLD_VARIANCE_SCALE = 0.3  # the typical variance that unmodelled thresholds leave in the residuals

# The residual score test uses soft steps near the quartiles of the columns with the largest effects.
TESTED_COLUMNS, TESTED_CUT_POINTS, STEP_STEEPNESS = 4, (-0.7, 0.0, 0.7), 10
MIN_SUBSAMPLE_ROWS = 2**15  # gives the test's information to a few percent; its score needs every row


def select_joint_columns(problem: CoxProblem) -> Tensor:
    """Return the indices of the columns whose linear effects keep a full covariance matrix.

    They are the first of these to fit the limits: all columns, the low-dimensional group, or none.
    """
    _, column_count, row_count = problem.design.linear_basis.shape
    limit = min(MAX_JOINT_COLUMNS, max(MIN_JOINT_COLUMN_LIMIT, row_count // MIN_ROWS_PER_JOINT_COLUMN))
    low_dimensional = problem.groups.get_columns(LOW_DIMENSIONAL_GROUP)
    all_columns = torch.arange(column_count, device=low_dimensional.device)
    return next(columns for columns in (all_columns, low_dimensional, low_dimensional[:0]) if len(columns) <= limit)


@dataclass(frozen=True)
class PosteriorVariance:
    """The Laplace approximation under the last prior, for one cohort."""

    variance: Tensor  # (1, time functions, columns, BASIS_SIZE); zero for the entries that `covariance` covers
    joint_columns: Tensor  # (joint columns,)
    covariance: Tensor  # (1, joint columns, joint columns), of their linear effects
    pair_variance: Tensor  # (1, shortlist, shortlist)
    bin_events: Tensor  # (1, bins, 1)
    misfit_variance: Tensor  # scalar: the variance of the effects that the model cannot express

    @classmethod
    def from_state(cls, state: SolverState, parameters: CohortParameters, joint_columns: Tensor) -> Self:
        """Extract the variances from the last `state` of a single task's fit."""
        laplace, column_count = state.laplace, state.problem.design.input_column_count
        variance = laplace.variance[:, :, :column_count].clone()
        variance[LINEAR_EFFECTS] = laplace.linear_solver.variance[:, :column_count].index_fill(1, joint_columns, 0)
        covariance = laplace.linear_solver.compute_covariance(joint_columns)[None]
        bin_events, misfit_variance = state.problem.risk_sets.bin_events, _estimate_misfit_variance(state, parameters)
        return cls(variance, joint_columns, covariance, laplace.pair_variance, bin_events, misfit_variance)

    def compute_effect_variance(
        self,
        parameters: CohortParameters,
        random_effects: RandomEffects | None,
        x: Tensor,
        reference: Tensor | None = None,
    ) -> np.ndarray:
        """Return the variance of each row's coefficient on each time function: (time functions, rows).

        `x` is (1, columns, rows). With `reference`, in the same shape, the variance is that of the difference.
        """

        def expand_covariates(table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            basis = parameters.basis(table)
            joint = basis[:, :, LINEAR_BASIS].index_select(1, self.joint_columns)
            if random_effects:
                joint += random_effects.compute_row_slopes(table[0])
            return basis, joint, compute_pair_inputs(basis[:, :, LINEAR_BASIS], parameters.pair_columns)

        basis, joint, pair_inputs = expand_covariates(x)
        pair_variance = compute_pair_effect(self.pair_variance, pair_inputs**2)
        if reference is not None:
            reference_basis, reference_joint, reference_inputs = expand_covariates(reference)
            basis, joint = basis - reference_basis, joint - reference_joint
            pair_covariance = compute_pair_effect(self.pair_variance, pair_inputs * reference_inputs)
            pair_variance += compute_pair_effect(self.pair_variance, reference_inputs**2) - 2 * pair_covariance
        variance = self.variance.flatten(2) @ basis.flatten(1, 2) ** 2
        variance[:, CONSTANT_IN_TIME] += pair_variance[:, 0] + ((self.covariance @ joint) * joint).sum(1)
        if random_effects:
            variance += random_effects.compute_row_variance(x[0], None if reference is None else reference[0])
        return variance[0].clamp(min=0).numpy(force=True)

    def estimate_risk_set_sizes(self, bin_edges: np.ndarray) -> np.ndarray:
        """Return each bin's events divided by its width in transformed time, pooled over POOLED_BINS bins: (bins,)."""
        events, kernel = self.bin_events[0, :, 0].numpy(force=True).astype(float), np.ones(POOLED_BINS)
        pooled_events = np.convolve(events, kernel, "same") + MIN_POOLED_EVENTS
        return pooled_events / np.convolve(np.diff(bin_edges), kernel, "same")


def _estimate_misfit_variance(state: SolverState, parameters: CohortParameters) -> Tensor:
    """Return the variance of the part of the true log hazard ratio that the fit does not capture."""
    nonlinear = (state.components - parameters.component_means)[:, [NONLINEAR_COMPONENT, PAIR_COMPONENT]]
    nonlinear_variance = (nonlinear**2 * state.information_fractions).sum()
    events = state.problem.risk_sets.total_events.sum()
    threshold_variance = _estimate_threshold_variance(state, parameters, events)
    return BASIS_ERROR_FRACTION * nonlinear_variance + DETECTION_LIMIT / events + threshold_variance


def _estimate_threshold_variance(state: SolverState, parameters: CohortParameters, events: Tensor) -> Tensor:
    """Return the variance of unmodelled threshold effects, from a score test on the residuals.

    The test covers steps in the strongest columns and their pairwise products. The statistic's excess over its null
    mean is shrunk according to its sampling variance.
    """
    effect_sizes = compute_effect_sizes(parameters.coefficients[:, :1], state.pairs.columns, state.pair_coefficients)
    strongest = effect_sizes.topk(min(TESTED_COLUMNS, len(effect_sizes))).indices
    covariates = state.problem.design.linear_basis[0].index_select(0, strongest).float()
    cut_points = covariates.new_tensor(TESTED_CUT_POINTS)[:, None, None]
    step_count = len(TESTED_CUT_POINTS) * len(covariates) + 1
    # Step 0 is the constant 1, so the pairwise products include each single step. Product 0 is the constant.
    first, second = pad(torch.triu_indices(step_count, step_count, offset=1, device=covariates.device), (1, 0))

    def evaluate_steps(tile: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(tile[:1]), (STEP_STEEPNESS * (tile - cut_points)).tanh().flatten(0, 1)])

    def compute_scores(tile: Tensor, residual: Tensor) -> Tensor:
        return sum_pair_products(evaluate_steps(tile)[None], residual)[0, first, second]

    def compute_moments(tile: Tensor, weight: Tensor) -> Tensor:
        steps = evaluate_steps(tile)
        products = steps.index_select(0, first) * steps.index_select(0, second)
        return (products * weight) @ products.mT

    score = sum_rows(compute_scores, covariates, state.martingale_residual).double()
    stride = max(1, covariates.shape[1] // MIN_SUBSAMPLE_ROWS)
    fractions = state.information_fractions[0, 0, ::stride]
    weight = fractions * (events / fractions.sum().clamp(min=1e-20))
    information = sum_rows(compute_moments, covariates[:, ::stride].contiguous(), weight).double()
    ridge = torch.eye(len(score), device=covariates.device) * (1 + DAMPING * events)
    inverse = invert_positive_definite((information + ridge)[None])[0]
    hat = inverse @ information
    excess = (score @ inverse @ score - hat.trace()) / events
    sampling_variance = 2 * (hat * hat.mT).sum() / events**2
    return (excess.clamp(min=0) / (1 + sampling_variance / THRESHOLD_VARIANCE_SCALE**2)).float()
