"""The interface between the estimators and a recipe. Code outside a recipe's directory never tests for its type."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from survpfn.data.outcome import Outcome
from survpfn.data.schema import Schema
from survpfn.stats.curves import CumulativeHazard
from survpfn.stats.follow_up import get_case_weights

type ComponentForm = Literal["above", "below", "missing", "line", "bend", "curve"]
INDICATOR_FORMS = ("above", "below", "missing")


class TermComponent(NamedTuple):
    """A function of one encoded column."""

    column: int  # index among the encoded columns
    form: ComponentForm
    cut: float = 0  # on the encoded scale


@dataclass(frozen=True)
class SelectedTerm:
    """A term of the log hazard: the product of `parts`. Only a product of indicators has a single hazard ratio."""

    parts: list[TermComponent]
    window: tuple[float, float] | None  # the times at which the term applies; None for all
    log_ratio: float = np.nan
    standard_error: float = np.nan
    selection_margin: float = np.nan  # the nats by which its evidence exceeded the search's threshold; NaN if unknown

    def count_rows_and_events(self, x: np.ndarray, outcome: Outcome) -> tuple[int, int]:
        """Count the rows of `x` that meet the term's conditions and are at risk in its window, and their events."""
        start, stop = self.window or (0, np.inf)
        is_included = (outcome.entry < stop) & (outcome.time >= start) & (get_case_weights(outcome) > 0)
        for column, form, cut in self.parts:
            match form:
                case "above":
                    is_included &= x[column] > cut
                case "below":
                    is_included &= x[column] < cut
                case _:
                    is_included &= np.isnan(x[column]) == (form == "missing")
        return int(is_included.sum()), int((is_included & (outcome.event > 0) & (outcome.time <= stop)).sum())


class Posterior(Protocol):
    """A network conditioned on one cohort and one cause. `x` is always (encoded columns, rows)."""

    @property
    def typical_times(self) -> np.ndarray:
        """Evenly spaced quantiles of the cohort's event times."""

    @property
    def knots(self) -> np.ndarray:
        """Every time at which the hazard changes."""

    def predict_cumulative_hazard(self, network: Any, x: np.ndarray) -> CumulativeHazard:
        """Return the function from times to the cumulative hazards (rows, times) of `x`."""

    def compute_log_hazard_variance(self, x: np.ndarray, start: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the variance (rows, times) of the log cumulative hazard from `start` to `times`.

        `start` is (rows or 1, 1) and `times` is (rows or 1, times).
        """

    def compute_log_ratio_variance(self, x: np.ndarray, reference: np.ndarray, start: float, end: float) -> np.ndarray:
        """Return the variance (rows,) of the log cumulative hazard ratio of `x` to `reference`; NaN if unavailable."""

    def get_selected_terms(self) -> list[SelectedTerm]:
        """Return the selected thresholds, curves, interactions and time windows."""

    def get_effect_sizes(self) -> np.ndarray:
        """Return the variance that each encoded column adds to the log hazard; all equal if unavailable."""

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a model file stores."""


class Recipe(Protocol):
    """A network architecture, and the method that conditions it on a cohort."""

    @property
    def name(self) -> str:
        """The value of `--recipe`, and of the stored key "recipe"."""

    @property
    def network_type(self) -> type[Any]: ...

    @property
    def uses_level_codes(self) -> bool:
        """Whether a factor is encoded as one column of level codes, instead of one indicator per level."""

    @property
    def has_intervals(self) -> bool: ...

    @property
    def imputes_missing(self) -> bool:
        """Whether prediction imputes a column that was rarely missing in the cohort, or passes NaN to the network."""

    @property
    def cells_per_chunk(self) -> int:
        """The number of encoded values to predict at a time, which bounds memory."""

    @property
    def cells_per_second(self) -> int:
        """The approximate table size that one core fits in a second. It selects the thread count and the device."""

    def fit_posterior(self, network: Any, x: np.ndarray, schema: Schema, outcome: Outcome) -> Posterior:
        """Return the posterior given `x` and `outcome`, which has one cause and optional frequency weights."""

    def restore_posterior(self, tensors: Mapping[str, Tensor]) -> Posterior:
        """Return the posterior that a model file's `tensors` hold."""
