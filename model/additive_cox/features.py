"""The transformer's inputs: static features of the table, and features of the evidence at the current iterate.

Numeric literals here only scale an input to about unit range. Pretrained weights expect them, so they cannot change.
Odd quantities are multiplied by their column's orientation, which makes them invariant to its sign and label order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from survpfn.model.additive_cox.basis import BASIS_SIZE, COLUMN_STATISTIC_COUNT, LINEAR_BASIS, ColumnStatistics
from survpfn.model.additive_cox.components import CONSTANT_IN_TIME, ComponentLayout
from survpfn.model.additive_cox.interactions import gather_columns
from survpfn.model.additive_cox.solver import MIN_INFORMATION, MIN_PAIR_INFORMATION, CoxProblem, SolverState

# The largest pretraining tasks. Features are clamped there, so that the inputs stay in the training distribution.
MAX_EVENTS, MAX_COLUMNS = 5000, 2048
MIN_VARYING_VARIANCE = 0.1  # a linear function with less variance is constant, or nearly always missing
STATIC_COLUMN_FEATURES, STATIC_COHORT_FEATURES, PAIR_FEATURES = COLUMN_STATISTIC_COUNT + 3, 5, 6


def count_step_features(layout: ComponentLayout) -> tuple[int, int]:
    """Return the feature counts of `StepFeatures.columns` and `StepFeatures.cohort`."""
    return 2 * layout.time_function_count * BASIS_SIZE + 9, layout.component_count + 12


class StepFeatures(NamedTuple):
    """The inputs of one transformer block."""

    columns: Tensor  # (tasks, columns, features)
    cohort: Tensor  # (tasks, groups, features)
    pairs: Tensor  # (tasks, shortlist, shortlist, PAIR_FEATURES)
    orientation: Tensor  # (tasks, 1, columns, BASIS_SIZE): in [-1, 1] for odd functions, and 1 for even ones


class FeatureExtractor:
    """Computes the features of one problem. Each column group is treated as a separate table."""

    def __init__(self, problem: CoxProblem, statistics: ColumnStatistics) -> None:
        self.problem, self.statistics = problem, statistics
        self.groups, self.total_events = problem.groups, problem.risk_sets.total_events
        groups, variance = problem.groups, statistics.variance
        self.level_counts = self._sum_by_variable(torch.ones_like(statistics.skew))
        self.group_size = groups.membership.sum(2, keepdim=True).clamp(min=1)
        self.group_varying_count = groups.sum_by_group(variance[..., LINEAR_BASIS] > MIN_VARYING_VARIANCE).clamp(min=1)
        self.varying_count = groups.broadcast_to_columns(self.group_varying_count)  # (tasks, columns or 1, 1)
        redundancy = problem.linear_system.compute_redundancy(groups.membership)
        self.redundancy = (redundancy.mT * groups.group_one_hot).sum(2, keepdim=True)
        # Three families: nonlinear, time-varying linear, and time-varying nonlinear effects.
        masks = variance.new_zeros(3, problem.layout.time_function_count, 1, BASIS_SIZE)
        for mask in (masks[0, CONSTANT_IN_TIME, :, 1:], masks[1, 1:, :, LINEAR_BASIS], masks[2, 1:, :, 1:]):
            mask.fill_(1)
        # A basis function without variance, such as a cosine of an indicator, gets nearly no weight.
        weight = variance[:, None] ** 2 * groups.membership[..., None]
        self.families = ZScoreFamilies((masks * weight[:, :, None, None]).flatten(3))

    def compute_static_features(self) -> tuple[Tensor, Tensor]:
        """Return the features that are constant during a fit: (tasks, columns, n) and (tasks, groups, m)."""
        risk_sets, events = self.problem.risk_sets, self.total_events[..., None] + 1
        redundancy = (self.redundancy / (1 + self.varying_count / events)).clamp(min=0)  # 1 if independent
        marginal_sign = torch.tanh(self.problem.marginal_evidence.score[..., None] * events.rsqrt())
        columns = [
            self.statistics.skew * marginal_sign,
            (self.level_counts > 1).float(),
            self.level_counts.log() / 2,
            torch.log(redundancy + 0.1),
        ]
        early_events = risk_sets.bin_events[:, : risk_sets.bin_events.shape[1] // 2].sum(1, keepdim=True)
        cohort = [
            events.clamp(max=MAX_EVENTS).log() / 2 - 2.2,
            self.group_varying_count.clamp(max=MAX_COLUMNS).log() / 1.5 - 1.7,
            torch.log(risk_sets.bin_edges[:, None, -1:] + 1e-3).clamp(-5, 2.5) / 1.5,
            torch.log(self.groups.sum_by_group(redundancy[..., 0]) / self.group_size + 0.1),
            2 * (early_events / events - 0.5),
        ]
        return torch.cat([*columns, *self.statistics[1:]], 2), self._concatenate_per_group(cohort)

    def compute_step_features(self, state: SolverState) -> StepFeatures:
        """Return the features of the evidence at `state`."""
        sign = state.linear_evidence.z.tanh()
        orientation = sign[:, None, :, None].expand(-1, -1, -1, BASIS_SIZE).masked_fill(~self.problem.layout.is_odd, 1)
        columns = self._compute_column_features(state, sign, orientation)
        cohort = self.compute_cohort_features(state)
        return StepFeatures(columns, cohort, _compute_pair_features(state, sign), orientation)

    def compute_cohort_features(self, state: SolverState) -> Tensor:
        """Return the size of the fitted effects and each family's evidence at `state`: (tasks, groups, features)."""
        pairs, components, row_weight = state.pairs, state.components, state.information_fractions.mT
        component_variance = ((components * components).bmm(row_weight) - components.bmm(row_weight).square()).mT
        degrees_of_freedom = self.groups.sum_by_group(state.degrees_of_freedom)
        excess_chi_square = self.groups.sum_by_group(state.linear_evidence.z.square()) / self.group_size - 1
        pair_weight = pairs.pair_weight * pairs.information / (pairs.information + MIN_PAIR_INFORMATION)
        cohort = [
            torch.log(component_variance.clamp(min=0) + 0.01) / 2 + 1,
            torch.log1p(degrees_of_freedom) / 2,
            3 * degrees_of_freedom / (self.total_events[..., None] + 1),
            torch.asinh(excess_chi_square * self.group_size.clamp(max=MAX_COLUMNS).sqrt()) / 2,
            torch.asinh(4 * excess_chi_square),
            self.families.compute_excess_chi_square(state.z),
            ZScoreFamilies(pair_weight.flatten(1)[:, None, None]).compute_excess_chi_square(state.pair_z),
        ]
        return self._concatenate_per_group(cohort)

    def _compute_column_features(self, state: SolverState, sign: Tensor, orientation: Tensor) -> Tensor:
        evidence, chi_square = state.linear_evidence, state.linear_evidence.z.square()
        magnitude, linear_magnitude = _compress_z_score(state.z), _compress_z_score(evidence.z)
        linear = [
            linear_magnitude,
            self.problem.marginal_evidence.z.asinh() * sign,
            chi_square / (4 + chi_square / 12.5),
            torch.asinh(5 * evidence.score / (evidence.information + 1)) * sign,
            torch.log((evidence.information + MIN_INFORMATION) / (self.total_events + MIN_INFORMATION)) / 2,
            2 * state.degrees_of_freedom,
        ]
        # The levels of a factor pool their evidence.
        per_level = torch.stack([linear_magnitude, chi_square - 1, magnitude[:, 1:, :, LINEAR_BASIS].mean(1)], 2)
        constant, excess, time_varying = (self._sum_by_variable(per_level) / self.level_counts).chunk(3, 2)
        pooled = [constant, (excess * self.level_counts.sqrt() / 2).asinh(), time_varying]
        per_coefficient = torch.cat([state.z.asinh() / 2 * orientation, magnitude], 1).transpose(1, 2).flatten(2)
        return torch.cat([per_coefficient, torch.stack(linear, 2), *pooled], 2)

    def _concatenate_per_group(self, features: list[Tensor]) -> Tensor:
        return torch.cat([feature.expand(-1, self.groups.group_count, -1) for feature in features], 2)

    def _sum_by_variable(self, values: Tensor) -> Tensor:
        """Return, for each column, the sum of `values` (tasks, columns, n) over the columns of its variable."""
        variable_index = self.problem.variable_index[..., None].expand_as(values)
        return torch.zeros_like(values).scatter_add(1, variable_index, values).gather(1, variable_index)


class ZScoreFamilies:
    """Families of z-scores, defined by `membership` weights (tasks, groups, families, scores)."""

    def __init__(self, membership: Tensor) -> None:
        self.membership, self.size = membership, membership.sum(3)
        count = self.size + 1
        self.sum_scale, self.null_maximum = count.clamp(max=MAX_COLUMNS).sqrt() / count, 2 * count.log()

    def compute_excess_chi_square(self, z: Tensor) -> Tensor:
        """Return each family's sum and maximum of z**2, minus their null values: (tasks, groups, 2 * families)."""
        chi_square = (z * z).flatten(1)[:, None, None] * self.membership
        excess = [(chi_square.sum(3) - self.size) * self.sum_scale, chi_square.amax(3) - self.null_maximum]
        return torch.stack(excess, 3).flatten(2).div(3).asinh()


def _compute_pair_features(state: SolverState, sign: Tensor) -> Tensor:
    pairs, z = state.pairs, state.pair_z
    magnitude, signs = _compress_z_score(z) * pairs.pair_weight, gather_columns(sign, pairs.columns)
    column_mean = magnitude.sum(2, keepdim=True) / (pairs.pair_weight.sum(2, keepdim=True) + 1)
    features = [
        magnitude,
        torch.asinh(z) * signs[:, :, None] * signs[:, None],
        torch.log1p(pairs.information) / 3,
        2 * pairs.correlation.square(),
        column_mean + column_mean.mT,
        (3 * column_mean.sum(1) / pairs.column_mask.sum(1, keepdim=True).clamp(min=1))[..., None].expand_as(z),
    ]
    return torch.stack(features, -1)


def _compress_z_score(z: Tensor) -> Tensor:
    """Return log(1 + z**2 / 2), which grows slowly enough that one strong effect cannot dominate a token."""
    return torch.log1p(z * z / 2)
