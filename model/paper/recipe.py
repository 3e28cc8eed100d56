"""The paper's recipe: a transformer that attends to every cell of the cohort."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from survpfn.common.errors import FormatError, InputError
from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.model.paper.network import AttentionContext, PaperNetwork
from survpfn.model.paper.time_transform import LogTimeTransform
from survpfn.model.recipe import SelectedTerm
from survpfn.stats.curves import CumulativeHazard

MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 10_000, 500, 200_000  # attention is quadratic in rows and in columns


@dataclass(frozen=True)
class PaperPosterior:
    """The paper's network, conditioned on one cohort and one cause. It implements `Posterior`."""

    time_transform: LogTimeTransform
    context: AttentionContext
    typical_times: np.ndarray
    knots: np.ndarray
    column_count: int

    @classmethod
    def fit(cls, network: PaperNetwork, x: np.ndarray, categorical: np.ndarray, outcome: Outcome) -> Self:
        """`x` is (encoded columns, rows), and `categorical` (encoded columns,) marks the columns of level codes."""
        if outcome.is_left_truncated:
            raise InputError("The paper's recipe does not support delayed entry (entry > 0). Use the default weights.")
        if len(outcome) > MAX_ROWS or len(x) > MAX_COLUMNS or x.size > MAX_CELLS:
            raise InputError(
                f"The paper's network takes up to {MAX_ROWS:,} rows, {MAX_COLUMNS} columns and {MAX_CELLS:,} "
                f"cells; this cohort has {len(outcome):,} rows and {len(x):,} columns. Use the default weights."
            )
        to_tensor, event_mask = network.borders.new_tensor, outcome.event[None] > 0
        time_transform = LogTimeTransform.fit(outcome.time[None], event_mask)
        context = network.condition(
            to_tensor(x.T[None]),
            to_tensor(categorical[None], dtype=torch.bool),
            to_tensor(time_transform(outcome.time[None])),
            to_tensor(event_mask, dtype=torch.bool),
        )
        event_quantiles = np.quantile(outcome.time[event_mask[0]], np.linspace(0, 1, 33)[1:-1])
        knots = time_transform.to_times(network.borders.numpy(force=True))[0].clip(0)
        return cls(time_transform, context, event_quantiles, knots, len(x))

    def predict_cumulative_hazard(self, network: PaperNetwork, x: np.ndarray) -> CumulativeHazard:
        to_tensor = network.borders.new_tensor
        density = network.predict(self.context, to_tensor(x.T[None]))

        def evaluate_hazard(times: np.ndarray) -> np.ndarray:
            positions = to_tensor(self.time_transform(times[None])).expand(x.shape[1], -1)[None]
            hazard = -density.compute_log_survival(positions)[0].numpy(force=True).astype(float)
            return np.maximum(hazard, 0) * (times > 0)  # mass below time 0 counts as an event just after it

        return evaluate_hazard

    def compute_log_hazard_variance(self, x: np.ndarray, start: np.ndarray, times: np.ndarray) -> NoReturn:
        raise InputError("The paper's recipe gives no intervals. Use the default weights.")

    def compute_log_ratio_variance(self, x: np.ndarray, reference: np.ndarray, start: float, end: float) -> np.ndarray:
        return np.full(x.shape[1], np.nan)

    def get_selected_terms(self) -> list[SelectedTerm]:
        return []

    def get_effect_sizes(self) -> np.ndarray:
        return np.ones(self.column_count)

    def to_tensors(self) -> NoReturn:
        raise InputError("The paper's network keeps every patient's row, so it cannot be saved as a model file.")


class PaperRecipe:
    name = "paper"
    network_type = PaperNetwork
    uses_level_codes = True
    has_intervals = False
    imputes_missing = False
    cells_per_chunk = 2**15  # each cell becomes a token
    cells_per_second = 20_000

    def fit_posterior(self, network: PaperNetwork, x: np.ndarray, schema: Schema, outcome: Outcome) -> PaperPosterior:
        if outcome.weight is not None:
            raise InputError("The paper's recipe does not support sample_weight. Use the default weights.")
        return PaperPosterior.fit(network, x, schema.variable_indices >= len(schema.numeric_names), outcome)

    def restore_posterior(self, tensors: Mapping[str, Tensor]) -> NoReturn:
        raise FormatError("The model file's recipe is 'paper'; expected 'default', the only one that can be saved.")
