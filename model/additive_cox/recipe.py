"""The `Recipe` and `Posterior` implementations of the additive Cox model: the network, blended with explicit terms."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.model.additive_cox.network import AdditiveCoxNetwork
from survpfn.model.additive_cox.posterior import NetworkPosterior
from survpfn.model.additive_cox.progress import scale_progress, show_progress
from survpfn.model.additive_cox.terms.posterior import TermPosterior
from survpfn.model.additive_cox.terms.refine import NetworkFit, refine_network_fit
from survpfn.model.archive import add_prefix, select_prefix, to_arrays, to_tensors
from survpfn.model.recipe import SelectedTerm
from survpfn.stats.curves import CumulativeHazard

NETWORK_PROGRESS_FRACTION = 0.4  # approximate fraction of the fitting time; the term search takes the rest


@dataclass(frozen=True)
class AdditiveCoxPosterior:
    """See `survpfn.model.recipe.Posterior` for the methods' contracts."""

    network_posterior: NetworkPosterior
    term_posterior: TermPosterior | None  # None if the search found nothing that the network had missed
    misspecification_variance: float  # of the log hazard, from effects that the cohort is too small to detect

    @property
    def typical_times(self) -> np.ndarray:
        return self.network_posterior.inner_edge_times

    @property
    def knots(self) -> np.ndarray:
        return self.term_posterior.baseline.breakpoints if self.term_posterior else self.network_posterior.breakpoints

    def predict_cumulative_hazard(self, network: AdditiveCoxNetwork, x: np.ndarray) -> CumulativeHazard:
        posterior = self.network_posterior
        if not self.term_posterior:
            return posterior.build_cumulative_hazard(network, x)
        return self.term_posterior.build_cumulative_hazard(
            x, lambda times: posterior.compute_log_increments(posterior.predict_log_ratios(network, x), times)
        )

    def compute_log_hazard_variance(self, x: np.ndarray, start: np.ndarray, times: np.ndarray) -> np.ndarray:
        variance = self._compute_network_variance(x, start, times)
        if terms := self.term_posterior:
            variance = terms.blend_variances(variance, terms.compute_log_hazard_variance(x, start, times))
        return variance + self.misspecification_variance

    def _compute_network_variance(self, x: np.ndarray, start: np.ndarray, times: np.ndarray) -> np.ndarray:
        if len(start) == len(times) == 1:
            return self.network_posterior.compute_log_hazard_variance(x, start.item(), times[0])
        start, times = np.broadcast_arrays(start, times)
        return self.network_posterior.compute_log_hazard_variance(x, start[:, 0], times)

    def compute_log_ratio_variance(self, x: np.ndarray, reference: np.ndarray, start: float, end: float) -> np.ndarray:
        variance = self.network_posterior.compute_log_ratio_variance(x, reference, start, end)
        if terms := self.term_posterior:
            variance = terms.blend_variances(variance, terms.compute_log_ratio_variance(x, reference, start, end))
        return variance

    def get_selected_terms(self) -> list[SelectedTerm]:
        return self.term_posterior.describe_selected_terms() if self.term_posterior else []

    def get_effect_sizes(self) -> np.ndarray:
        return self.network_posterior.compute_effect_sizes()

    def to_tensors(self) -> dict[str, Tensor]:
        terms = add_prefix("terms", to_tensors(self.term_posterior.to_arrays() if self.term_posterior else {}))
        variance = to_tensors({"unfound_variance": np.array(self.misspecification_variance)})
        return self.network_posterior.to_tensors() | terms | variance


class AdditiveCoxRecipe:
    """See `survpfn.model.recipe.Recipe` for the attributes and the methods' contracts."""

    name = "default"
    network_type = AdditiveCoxNetwork
    uses_level_codes = False
    has_intervals = True
    imputes_missing = True
    cells_per_chunk = 2**21
    cells_per_second = 3_000_000

    def fit_posterior(
        self, network: AdditiveCoxNetwork, x: np.ndarray, schema: Schema, outcome: Outcome
    ) -> AdditiveCoxPosterior:
        with show_progress(x.size) as report_progress:
            network_progress = scale_progress(report_progress, NETWORK_PROGRESS_FRACTION)
            posterior, state = NetworkPosterior.fit_with_state(
                network, x, schema.variable_indices, outcome, schema.level_counts, network_progress
            )
            predict_rows = posterior.build_in_sample_predictor(network, state, x)
            network_fit = NetworkFit(
                lambda rows, times: posterior.compute_log_increments(predict_rows(rows), times),
                posterior.compute_effect_sizes(),
                state.total_degrees_of_freedom.item(),
            )
            del state  # several times the size of `x`
            search_progress = scale_progress(report_progress, 1 - NETWORK_PROGRESS_FRACTION)
            terms, variance = refine_network_fit(x, schema.level_counts == 0, outcome, network_fit, search_progress)
            return AdditiveCoxPosterior(posterior, terms, variance)

    def restore_posterior(self, tensors: Mapping[str, Tensor]) -> AdditiveCoxPosterior:
        term_arrays = to_arrays(select_prefix("terms", tensors))
        return AdditiveCoxPosterior(
            NetworkPosterior.from_tensors(tensors),
            TermPosterior.from_arrays(term_arrays) if term_arrays else None,
            tensors["unfound_variance"].item(),
        )
