"""The default network. Rows affect only column and summary tokens, so the cost is linear in rows.

In each block a transformer reads the evidence on every coefficient and predicts its prior (5), and the solver takes a
Newton step. A readout (9) learns what the additive model misses, and outputs a log hazard ratio per time bin.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from survpfn.model.additive_cox.basis import BASIS_SIZE, ColumnBasis
from survpfn.model.additive_cox.basis_matrix import DenseBasisMatrix
from survpfn.model.additive_cox.components import LINEAR_EFFECTS, ComponentLayout, TimeBasisFamily
from survpfn.model.additive_cox.design_matrix import DesignMatrix
from survpfn.model.additive_cox.empirical_bayes import (
    EMPIRICAL_BAYES_ITERATIONS,
    add_random_effect_prior,
    update_prior_scales,
)
from survpfn.model.additive_cox.features import (
    STATIC_COHORT_FEATURES,
    STATIC_COLUMN_FEATURES,
    FeatureExtractor,
    count_step_features,
)
from survpfn.model.additive_cox.groups import MAIN_GROUP, ColumnGroups
from survpfn.model.additive_cox.interactions import compute_pair_inputs, gather_columns
from survpfn.model.additive_cox.layers import (
    PairPriorHead,
    TokenBlock,
    build_linear,
    build_mlp,
    compute_bounded_scale,
    normalize_tokens,
)
from survpfn.model.additive_cox.likelihood import RiskSets
from survpfn.model.additive_cox.linear_solver import DAMPING
from survpfn.model.additive_cox.precision import force_full_precision
from survpfn.model.additive_cox.progress import ProgressCallback, ignore_progress, scale_progress
from survpfn.model.additive_cox.smoother import BaselineSmoother
from survpfn.model.additive_cox.solver import CoefficientPrior, SolverState, take_newton_step
from survpfn.model.additive_cox.tiles import map_rows

# The prior scales of an untrained network, which training multiplies: ridge regression with modest nonlinear,
# time-varying and pair effects. Each is about the standard deviation that its kind adds to the log hazard ratio.
LINEAR_SCALE, NONLINEAR_SCALE, PAIR_SCALE, LINK_SCALE = 0.6, 0.15, 0.1, 0.08
TIME_FUNCTION_SCALES = (1.0, 0.25, 0.12, 0.08, 0.06, 0.05)
LINK_MEAN_SCALE = 0.1  # multiplies the predicted prior mean of a link coefficient
MEAN_SHRINKAGE_COLUMNS = 8  # tuned: in wider tables, the prior means of all but the linear effects shrink

LINK_COUNT, LINK_WIDTH = 6, 16  # links are learned functions of a row's components, fitted after the last block
MAX_LOG_RATIO = 20  # survival rounds to 0 or 1 long before


@dataclass(frozen=True)
class CohortParameters:
    """The fitted parameters that prediction needs. No field has a row axis."""

    basis: ColumnBasis
    coefficients: Tensor  # (tasks, time functions, columns, BASIS_SIZE)
    pair_columns: Tensor  # (tasks, shortlist)
    pair_coefficients: Tensor  # (tasks, shortlist, shortlist)
    component_means: Tensor  # (tasks, components, 1)
    link_coefficients: Tensor  # (tasks, time functions, LINK_COUNT)
    embedding: Tensor  # (tasks, width), of the cohort
    time_basis: Tensor  # (tasks, time functions, bins)
    log_baseline: Tensor  # (tasks, bins, 1)


class Tokens(NamedTuple):
    columns: Tensor  # (tasks, columns, width)
    summaries: Tensor  # (tasks, groups, summaries, width)


class AdditiveCoxNetwork(nn.Module):
    """The pretrained network of the default recipe.

    Parameter names, and the attribute names of submodules and of `borders`, are keys in stored files. Checkpoints
    also rely on the order of the attributes.

    Parameters
    ----------
    width : int
        Token width, a multiple of HEAD_WIDTH.
    depth : int
        Number of blocks.
    summaries : int, default=4
        Number of summary tokens per column group.
    buckets : int, default=32
        Number of time bins.
    time_functions : int, default=6
        Size of the time basis, the constant included.
    time_basis : {"legendre", "cosine"}, default="legendre"
    """

    borders: Tensor  # (bins + 1,): the bin edges, as fractions of a cohort's overall event probability
    base_prior_scale: Tensor  # (time functions, 1, BASIS_SIZE)

    def __init__(
        self,
        width: int,
        depth: int,
        summaries: int = 4,
        buckets: int = 32,
        time_functions: int = 6,
        time_basis: TimeBasisFamily = "legendre",
    ) -> None:
        super().__init__()
        self.settings: dict[str, Any] = {"width": width, "depth": depth, "summaries": summaries, "buckets": buckets}
        self.settings |= {"time_functions": time_functions, "time_basis": time_basis}
        self.layout = ComponentLayout(time_functions, time_basis)
        column_features, cohort_features = count_step_features(self.layout)
        link_features = self.layout.component_count + 1
        self.column = build_mlp(STATIC_COLUMN_FEATURES, width, width, 1.0)
        self.cohort = build_mlp(STATIC_COHORT_FEATURES, width, 2 * width, 0.7)
        self.summaries = nn.Parameter(torch.randn(summaries, width))
        self.blocks = nn.ModuleList(TokenBlock(width, column_features, cohort_features) for _ in range(depth))
        self.priors = nn.ModuleList(build_linear(width, 2 * time_functions * BASIS_SIZE, 0) for _ in range(depth))
        self.pair_priors = nn.ModuleList(PairPriorHead(width) for _ in range(depth - 1))
        self.summary = build_mlp(summaries * width + cohort_features, width, width, 1.0)
        self.link = build_mlp(link_features, LINK_WIDTH, LINK_COUNT - 1, 1.0)
        self.link_prior = build_linear(width, 2 * time_functions * LINK_COUNT, 0)
        self.head_rows = build_linear(link_features + time_functions, width)
        self.head_cohort = build_linear(width, 2 * width, 0.3)
        self.head = build_mlp(width, width, buckets)
        self.smoother = BaselineSmoother(buckets)
        self.register_buffer("borders", torch.linspace(0, 1, buckets + 1))
        basis_scales = torch.tensor([LINEAR_SCALE] + [NONLINEAR_SCALE] * (BASIS_SIZE - 1))
        time_scales = torch.tensor(TIME_FUNCTION_SCALES[:time_functions])
        self.register_buffer("base_prior_scale", time_scales[:, None, None] * basis_scales, persistent=False)

    def build_risk_sets(self, bin_edges: Tensor, bin_durations: Tensor, risk_intervals: Tensor) -> RiskSets:
        """Return the risk sets for the stacked fields of one TransformedOutcome per task."""
        return RiskSets.from_intervals(bin_edges, bin_durations, risk_intervals, self.layout.evaluate_time_basis)

    def condition(
        self,
        x: Tensor,
        variable_index: Tensor,
        risk_sets: RiskSets,
        groups: ColumnGroups,
        level_counts: Tensor | None = None,
        report_progress: ProgressCallback = ignore_progress,
    ) -> tuple[CohortParameters, SolverState]:
        """Fit a batch of cohorts.

        Parameters
        ----------
        x : Tensor of shape (tasks, columns, rows)
            Encoded covariates; NaN marks a missing value.
        variable_index : Tensor of shape (tasks, columns)
            Each column's variable. The indicators of a factor share one.
        risk_sets : RiskSets
        groups : ColumnGroups
        level_counts : Tensor of shape (columns,), optional
            As in `DesignMatrix.fit`. Only for a single task.
        report_progress : ProgressCallback, optional

        Returns
        -------
        parameters : CohortParameters
        state : SolverState
            The last iterate, which holds the priors and tensors as large as `x`.
        """
        iteration_count = EMPIRICAL_BAYES_ITERATIONS if groups.group_count > 1 or level_counts is not None else 0
        # The basis, the null model and the readout each take about as long as a block.
        stage_fraction = 1 / (len(self.blocks) + iteration_count + 3)
        with _force_float32(x.device) as transformer_autocast:
            with torch.no_grad():
                row_weight = risk_sets.compute_null_hessian_weights()
                basis, design, statistics = DesignMatrix.fit(
                    x, level_counts, row_weight, scale_progress(report_progress, stage_fraction)
                )
                state = SolverState.from_null_model(
                    design, statistics.variance, variable_index, groups, risk_sets, self.layout
                )
                extractor = FeatureExtractor(state.problem, statistics)
            tokens = self._embed_tokens(extractor)
            for block_index in range(len(self.blocks)):
                report_progress(stage_fraction)
                if block_index == 1:
                    state = state.screen_pairs()
                tokens, prior = self._predict_prior(block_index, tokens, extractor, state, transformer_autocast)
                state = take_newton_step(state, add_random_effect_prior(prior, design))
            for iteration in range(iteration_count):
                report_progress(stage_fraction)
                prior = update_prior_scales(state)
                if design.levels and iteration == 0:
                    state = state.refresh_information()
                state = take_newton_step(state, prior)
            report_progress(stage_fraction)
            state = take_newton_step(state, state.laplace.prior)  # converge under the last prior
            summaries = normalize_tokens(tokens.summaries).flatten(2)
            cohort_features = torch.cat([summaries, extractor.compute_cohort_features(state)], 2)
            embedding = normalize_tokens(self.summary(cohort_features[:, MAIN_GROUP]))
            return self._fit_readout(basis, state, embedding), state

    def predict(self, parameters: CohortParameters, x: Tensor) -> Tensor:
        """Predict log hazard ratios (9) relative to the cohort's marginal hazard, without random effects.

        Parameters
        ----------
        parameters : CohortParameters
        x : Tensor of shape (tasks, columns, rows)

        Returns
        -------
        Tensor of shape (tasks, bins, rows)
        """
        with _force_float32(x.device):
            basis_matrix = DenseBasisMatrix(parameters.basis(x))
            pair_inputs = compute_pair_inputs(basis_matrix.linear_basis, parameters.pair_columns)
            components = self.layout.compute_components(
                parameters.coefficients, basis_matrix, parameters.pair_coefficients, pair_inputs
            )
            return self.apply_readout(parameters, components)

    def apply_readout(self, parameters: CohortParameters, components: Tensor) -> Tensor:
        """As `predict`, from precomputed `components` (tasks, components, rows)."""
        with _force_float32(components.device):
            effects, link_inputs = self._compute_link_inputs(components - parameters.component_means)
            effects = effects.baddbmm(parameters.link_coefficients, self._evaluate_links(effects, link_inputs))
            gain, shift = self.head_cohort(parameters.embedding)[:, None].chunk(2, -1)
            hidden = self.head_rows(torch.cat([link_inputs, effects.asinh().mT], 2)) * (1 + gain) + shift
            log_ratio = parameters.time_basis.mT @ effects + parameters.log_baseline + self.head(hidden).mT
            return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    def _embed_tokens(self, extractor: FeatureExtractor) -> Tokens:
        column_features, cohort_features = extractor.compute_static_features()
        column_shift, summary_shift = self.cohort(cohort_features).chunk(2, -1)
        columns = self.column(column_features) + extractor.groups.broadcast_to_columns(column_shift)
        return Tokens(columns, self.summaries + summary_shift[:, :, None])

    def _predict_prior(
        self,
        block_index: int,
        tokens: Tokens,
        extractor: FeatureExtractor,
        state: SolverState,
        autocast: torch.autocast,
    ) -> tuple[Tokens, CoefficientPrior]:
        """Run one transformer block under `autocast`. Return the updated tokens and the prior that they predict."""
        features, pairs, groups = extractor.compute_step_features(state), state.pairs, extractor.groups
        with autocast:
            tokens = Tokens(*self.blocks[block_index](*tokens, features, groups))
            columns = normalize_tokens(tokens.columns)
            # A skip connection from the first summary token.
            columns = columns + groups.broadcast_to_columns(normalize_tokens(tokens.summaries[:, :, 0]))
            outputs = self.priors[block_index](columns).float()
            if block_index:
                raw_pair_scale = self.pair_priors[block_index - 1](
                    gather_columns(columns, pairs.columns), features.pairs
                )
            else:
                raw_pair_scale = state.pair_z  # zeros: the shortlist is still empty
        raw_scale, raw_mean = outputs.unflatten(2, (2, -1, BASIS_SIZE)).permute(2, 0, 3, 1, 4)
        scale = self.base_prior_scale * extractor.varying_count[:, None].rsqrt() * compute_bounded_scale(raw_scale)
        shortlist_size = pairs.column_mask.sum(1).clamp(min=1)[:, None, None]
        pair_scale = PAIR_SCALE / shortlist_size * compute_bounded_scale(raw_pair_scale)
        mean = raw_mean * scale * _compute_mean_multiplier(extractor, features.orientation)
        return tokens, CoefficientPrior(mean, scale, pair_scale)

    def _fit_readout(self, basis: ColumnBasis, state: SolverState, embedding: Tensor) -> CohortParameters:
        """Fit the link coefficients by one Newton step, and then the baseline. Random effects bypass the links."""
        risk_sets, components = state.problem.risk_sets, state.fixed_effect_components
        coefficients = state.coefficients[:, :, : state.problem.design.input_column_count]
        component_means = components @ state.information_fractions.mT
        components = components - component_means
        links = map_rows(lambda tile: self._evaluate_links(*self._compute_link_inputs(tile)), components)
        raw_scale, raw_mean = self.link_prior(embedding).unflatten(1, (2, -1, LINK_COUNT)).unbind(1)
        precision, mean = (LINK_SCALE * compute_bounded_scale(raw_scale)) ** -2, LINK_MEAN_SCALE * raw_mean
        information = risk_sets.compute_information(state.hessian_weights, links)
        damping = DAMPING * information.diagonal(dim1=1, dim2=2)[:, None].abs()
        curvature = information[:, None] + torch.diag_embed(precision + damping)
        gradient = state.residuals @ links.mT + precision * mean
        link_coefficients = torch.linalg.solve_ex(curvature, gradient[..., None]).result[..., 0]

        effects = self.layout.sum_by_time_function(state.components - component_means).baddbmm(link_coefficients, links)
        log_baseline = risk_sets.compute_log_baseline(effects) + self.smoother(risk_sets)
        return CohortParameters(
            basis,
            coefficients,
            state.pairs.columns,
            state.pair_coefficients,
            component_means,
            link_coefficients,
            embedding,
            risk_sets.time_basis,
            log_baseline,
        )

    def _compute_link_inputs(self, components: Tensor) -> tuple[Tensor, Tensor]:
        """Return the effects (tasks, time functions, rows) and the link inputs (tasks, rows, components + 1).

        The inputs are asinh of the components and of the time-constant effect.
        """
        effects = self.layout.sum_by_time_function(components)
        return effects, torch.cat([components, effects[:, :1]], 1).asinh().mT

    def _evaluate_links(self, effects: Tensor, link_inputs: Tensor) -> Tensor:
        """Return (tasks, LINK_COUNT, rows). The first link is the time-constant effect itself."""
        return torch.cat([effects[:, :1], self.link(link_inputs).mT], 1)


def _compute_mean_multiplier(extractor: FeatureExtractor, orientation: Tensor) -> Tensor:
    """Return the multiplier of each prior mean, relative to its prior scale, in the coefficients' shape.

    Means add up across correlated columns where scales would not, so the multiplier shrinks with the table's width.
    A linear effect's follows its marginal z-score, which suits columns that measure a common cause.
    """
    problem = extractor.problem
    multiplier = extractor.statistics.variance * (1 + extractor.varying_count / MEAN_SHRINKAGE_COLUMNS).rsqrt()
    multiplier = (multiplier[:, None] * orientation).repeat(1, problem.layout.time_function_count, 1, 1)
    redundancy = extractor.redundancy[..., 0].clamp(min=0)
    multiplier[LINEAR_EFFECTS] = torch.tanh(problem.marginal_evidence.z / 2) * (1 + redundancy).rsqrt()
    return multiplier


@contextmanager
def _force_float32(device: torch.device) -> Iterator[torch.autocast]:
    """Disable autocast for the Newton steps. Yield a context that restores the caller's setting for the transformer."""
    is_autocast_enabled = torch.is_autocast_enabled(device.type)
    with torch.autocast(device.type, enabled=False), force_full_precision():
        yield torch.autocast(device.type, torch.bfloat16, is_autocast_enabled)
