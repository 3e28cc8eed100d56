"""The default network, conditioned on one cohort and one cause."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from survpfn.data.outcome import Outcome
from survpfn.model.additive_cox.basis import ColumnBasis
from survpfn.model.additive_cox.components import compute_effect_sizes
from survpfn.model.additive_cox.groups import ColumnGroups
from survpfn.model.additive_cox.likelihood import TransformedOutcome
from survpfn.model.additive_cox.network import AdditiveCoxNetwork, CohortParameters
from survpfn.model.additive_cox.precision import force_full_precision
from survpfn.model.additive_cox.progress import ProgressCallback, ignore_progress
from survpfn.model.additive_cox.random_effects import RandomEffects
from survpfn.model.additive_cox.solver import SolverState
from survpfn.model.additive_cox.time_transform import NelsonAalenTransform, build_integrator
from survpfn.model.additive_cox.uncertainty import PosteriorVariance, select_joint_columns
from survpfn.stats.curves import TINY, CumulativeHazard
from survpfn.stats.follow_up import get_case_weights

MAX_BASELINE_VARIANCE = 4  # in a window with almost no events, a normal interval on the log scale would be unbounded

# Keys are in users' model files, and never change. Values are attribute paths from NetworkPosterior.
STORED_NAMES = {
    "clock/knots": "time_transform.knots",
    "clock/readings": "time_transform.cumulative_hazard",
    "edges": "bin_edges",
    "cohort/coder/knots": "parameters.basis.knots",
    "cohort/coder/widths": "parameters.basis.widths",
    "cohort/coder/mean": "parameters.basis.mean",
    "cohort/coder/spread": "parameters.basis.std",
    "cohort/coder/centre": "parameters.basis.function_means",
    "cohort/coder/whiten": "parameters.basis.whitening",
    "cohort/coefficients": "parameters.coefficients",
    "cohort/pair_columns": "parameters.pair_columns",
    "cohort/pair_coefficients": "parameters.pair_coefficients",
    "cohort/part_centre": "parameters.component_means",
    "cohort/link_coefficients": "parameters.link_coefficients",
    "cohort/summary": "parameters.embedding",
    "cohort/phases": "parameters.time_basis",
    "cohort/baseline": "parameters.log_baseline",
    "uncertainty/variance": "uncertainty.variance",
    "uncertainty/joint_columns": "uncertainty.joint_columns",
    "uncertainty/covariance": "uncertainty.covariance",
    "uncertainty/pair_variance": "uncertainty.pair_variance",
    "uncertainty/bucket_events": "uncertainty.bin_events",
    "uncertainty/misfit": "uncertainty.misfit_variance",
}
# Stored only if the cohort has a high-cardinality factor.
STORED_RANDOM_EFFECTS = {
    "levels/columns": "random_effects.columns",
    "levels/counts": "random_effects.level_counts",
    "levels/sizes": "random_effects.effect_sizes",
    "levels/effects": "random_effects.effects",
    "levels/variance": "random_effects.variance",
    "levels/unseen_variance": "random_effects.unseen_variance",
    "levels/slopes": "random_effects.slopes",
}


@dataclass(frozen=True)
class NetworkPosterior:
    """The network's fit, without explicit terms. Methods take encoded covariates `x` (columns, rows) in float32."""

    time_transform: NelsonAalenTransform  # with anonymised knots
    bin_edges: np.ndarray  # (bins + 1,), in transformed time
    parameters: CohortParameters
    uncertainty: PosteriorVariance
    random_effects: RandomEffects | None

    @classmethod
    @force_full_precision()
    def fit_with_state(
        cls,
        network: AdditiveCoxNetwork,
        x: np.ndarray,
        variable_index: np.ndarray,
        outcome: Outcome,
        level_counts: np.ndarray | None = None,
        report_progress: ProgressCallback = ignore_progress,
    ) -> tuple[Self, SolverState]:
        """Condition `network` on one cohort.

        Parameters
        ----------
        network : AdditiveCoxNetwork
        x : ndarray of shape (columns, rows)
        variable_index : ndarray of shape (columns,)
            Each column's variable. The indicators of a factor share one.
        outcome : Outcome
            With a single cause.
        level_counts : ndarray of shape (columns,), optional
            Positive for the columns of level codes, and 0 elsewhere.
        report_progress : ProgressCallback, optional

        Returns
        -------
        posterior : NetworkPosterior
        state : SolverState
            The last iterate, which holds the priors and tensors as large as `x`.
        """
        event, borders = outcome.event > 0, network.borders.numpy(force=True)
        transform = NelsonAalenTransform.fit(outcome.entry, outcome.time, event, outcome.weight)
        transformed = TransformedOutcome.from_arrays(
            transform, borders, outcome.entry, outcome.time, event, outcome.weight
        )
        x_batch, variable_batch, *outcome_batch = (
            _to_batch(array, network.borders) for array in (x, variable_index, *transformed)
        )
        is_coded = np.zeros(len(x), bool) if level_counts is None else level_counts > 0
        # The transformer needs at least one column, even if all its basis functions are 0.
        groups = ColumnGroups.from_covariates(x, variable_index, ~is_coded | is_coded.all(), outcome, x_batch.device)
        counts = torch.as_tensor(level_counts, device=x_batch.device) if is_coded.any() else None
        parameters, state = network.condition(
            x_batch, variable_batch, network.build_risk_sets(*outcome_batch), groups, counts, report_progress
        )
        anonymized = transform.anonymize_knots(outcome.time[event & (get_case_weights(outcome) > 0)])
        joint_columns = select_joint_columns(state.problem)
        uncertainty = PosteriorVariance.from_state(state, parameters, joint_columns)
        random_effects = RandomEffects.from_state(state, joint_columns)
        return cls(anonymized, transform.compute_bin_edges(borders), parameters, uncertainty, random_effects), state

    def to_tensors(self) -> dict[str, Tensor]:
        """Return all fields, under their keys in model files."""
        names = STORED_NAMES | (STORED_RANDOM_EFFECTS if self.random_effects else {})
        return {key: torch.as_tensor(attrgetter(path)(self)) for key, path in names.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Invert `to_tensors`."""
        has_random_effects = any(key in tensors for key in STORED_RANDOM_EFFECTS)
        names = STORED_NAMES | (STORED_RANDOM_EFFECTS if has_random_effects else {})
        by_path = {path: tensors[key] for key, path in names.items()}

        def get_fields(parent: str) -> dict[str, Any]:
            return {path.rpartition(".")[2]: v for path, v in by_path.items() if path.rpartition(".")[0] == parent}

        return cls(
            NelsonAalenTransform(**{field: tensor.numpy() for field, tensor in get_fields("time_transform").items()}),
            by_path["bin_edges"].numpy(),
            CohortParameters(ColumnBasis(**get_fields("parameters.basis")), **get_fields("parameters")),
            PosteriorVariance(**get_fields("uncertainty")),
            RandomEffects(**get_fields("random_effects")) if has_random_effects else None,
        )

    @cached_property
    def inner_edge_times(self) -> np.ndarray:
        """The inner bin edges in original time, which approximate evenly spaced event-time quantiles: (bins - 1,)."""
        return self.time_transform.inverse_transform(self.bin_edges[1:-1])

    @cached_property
    def breakpoints(self) -> np.ndarray:
        """Every time at which the predicted hazard changes."""
        return np.union1d(self.time_transform.breakpoints, self.inner_edge_times)

    def compute_effect_sizes(self) -> np.ndarray:
        """Return the variance that each encoded column adds to the log hazard ratio: (columns,)."""
        parameters = self.parameters
        sizes = compute_effect_sizes(parameters.coefficients, parameters.pair_columns, parameters.pair_coefficients)
        if self.random_effects:
            sizes = sizes.index_add(0, self.random_effects.columns, self.random_effects.effect_sizes)
        return sizes.numpy(force=True)

    def predict_log_ratios(self, network: AdditiveCoxNetwork, x: np.ndarray) -> np.ndarray:
        """Return the log hazard ratios relative to the cohort's marginal hazard: (rows, bins)."""
        x_batch = _to_batch(x, network.borders)
        level_effects = self.random_effects.compute_row_effects(x_batch[0]) if self.random_effects else None
        return self._add_random_effects(network.predict(self.parameters, x_batch), level_effects)

    def build_in_sample_predictor(
        self, network: AdditiveCoxNetwork, state: SolverState, x: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from row indices of the training data `x` to their `predict_log_ratios`.

        It reuses the components in `state` instead of evaluating the basis again.
        """
        components = state.fixed_effect_components[0].mT.contiguous()  # row-major, for fast row lookups
        level_effects = None
        if self.random_effects:
            level_effects = self.random_effects.compute_row_effects(_to_batch(x, components)[0])

        def predict_rows(row_indices: np.ndarray) -> np.ndarray:
            rows = torch.as_tensor(row_indices, device=components.device)
            log_ratios = network.apply_readout(self.parameters, components.index_select(0, rows).mT.contiguous()[None])
            return self._add_random_effects(log_ratios, None if level_effects is None else level_effects[:, rows])

        return predict_rows

    def compute_log_increments(self, log_ratios: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the log cumulative hazard between consecutive `times`: (times - 1, rows).

        `log_ratios` is (rows, bins).
        """
        exposure = np.diff(self.time_transform(times).clip(self.bin_edges[:-1, None], self.bin_edges[1:, None]))
        increments = exposure.T.astype(np.float32) @ np.exp(log_ratios.T)
        return np.log(increments, out=np.full_like(increments, np.log(TINY)), where=increments > 0)

    def build_cumulative_hazard(self, network: AdditiveCoxNetwork, x: np.ndarray) -> CumulativeHazard:
        """Return a function from times, (times,) or (rows, times), to cumulative hazards (rows, times)."""
        integrate_to = build_integrator(np.exp(self.predict_log_ratios(network, x), dtype=float), self.bin_edges)
        return lambda times: integrate_to(self.time_transform(times))

    def compute_log_hazard_variance(self, x: np.ndarray, start: float | np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the variance (11) of the log cumulative hazard between `start` and each time: (rows, times).

        `start` is a scalar or (rows,), and `times` is (times,) or (rows, times).
        """
        windows, uncertainty = self._build_windows(start, times), self.uncertainty
        mean_inverse_size = windows.compute_mean(1 / uncertainty.estimate_risk_set_sizes(self.bin_edges))
        baseline_variance = np.minimum(mean_inverse_size / windows.length, MAX_BASELINE_VARIANCE)
        return baseline_variance + uncertainty.misfit_variance.item() + self._compute_effect_variance(windows, x)

    def compute_log_ratio_variance(self, x: np.ndarray, reference: np.ndarray, start: float, end: float) -> np.ndarray:
        """Return the variance of the log ratio of cumulative hazards over (start, end], `x` to `reference`: (rows,)."""
        return self._compute_effect_variance(self._build_windows(start, np.array([end])), x, reference)[:, 0]

    def _add_random_effects(self, log_ratios: Tensor, level_effects: Tensor | None) -> np.ndarray:
        if level_effects is not None:
            log_ratios = log_ratios + self.parameters.time_basis[0].mT @ level_effects
        return log_ratios[0].numpy(force=True).T

    def _build_windows(self, start: float | np.ndarray, times: np.ndarray) -> _TransformedWindows:
        start, transform = np.reshape(start, (-1, 1)), self.time_transform
        return _TransformedWindows(self.bin_edges, transform(start), transform(np.maximum(times, start)))

    def _compute_effect_variance(self, windows: _TransformedWindows, *tables: np.ndarray) -> np.ndarray:
        """Return the first term of (11): (rows, times). `tables` is `x`, optionally followed by the reference."""
        time_basis = self.parameters.time_basis
        batches = (_to_batch(table, time_basis) for table in tables)
        variance = self.uncertainty.compute_effect_variance(self.parameters, self.random_effects, *batches)
        basis_means = np.array([windows.compute_mean(function) for function in time_basis[0].numpy(force=True)])
        return np.einsum("fr,frt->rt", variance, basis_means**2)


@dataclass(frozen=True)
class _TransformedWindows:
    """Intervals (start, stop] of transformed time. The two broadcast to (rows or 1, times)."""

    bin_edges: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    @cached_property
    def length(self) -> np.ndarray:
        return np.maximum(self.stop - self.start, TINY)

    def compute_mean(self, bin_values: np.ndarray) -> np.ndarray:
        """Return the mean over each interval of the step function with `bin_values` (bins,)."""
        integrate_to = build_integrator(bin_values[None].astype(float), self.bin_edges)
        return (integrate_to(self.stop) - integrate_to(self.start)) / self.length


def _to_batch(array: np.ndarray, like: Tensor) -> Tensor:
    """Return `array` as a batch of one task, on the device of `like`."""
    return torch.as_tensor(array[None], device=like.device)
