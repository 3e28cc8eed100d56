"""The base class of the recurrent-event and multi-state estimators."""

import logging
from dataclasses import replace
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from survpfn.common.errors import InputError
from survpfn.data.designs.histories import Histories
from survpfn.data.designs.study_design import StudyDesign
from survpfn.model.base import BaseSurvPFN
from survpfn.model.model_file import ModelFile
from survpfn.model.process_state import isolate_numeric_state
from survpfn.model.query import PredictionQuery
from survpfn.model.weights import RecipeNetwork, get_recipe

logger = logging.getLogger(__name__)

MAX_COLUMNS_IN_WARNING = 20


def require_counting_process(network: RecipeNetwork, data_description: str) -> None:
    """Raise `InputError` unless the recipe of `network` supports weighted start-stop rows."""
    if not get_recipe(network).has_intervals:
        raise InputError(f"The paper's recipe does not support {data_description} data. Use the default weights.")


def select_baseline_covariates(table: pd.DataFrame, histories: Histories) -> pd.DataFrame:
    """Return each subject's first row. Later values are unknown at prediction, so fitting on them would leak."""
    if len(table) != len(histories.subject):
        raise InputError(f"X has {len(table)} rows but y has {len(histories.subject)}.")
    if names := histories.find_time_varying_columns(table):
        logger.warning("Only each subject's first value is used of: %s.", ", ".join(names[:MAX_COLUMNS_IN_WARNING]))
    return table.iloc[histories.first]


class HistoryEstimator(BaseSurvPFN):
    """Predicts a subject's event history from its baseline covariates."""

    design: ClassVar[str]  # the design's name in messages
    study_design: ClassVar[StudyDesign]

    @isolate_numeric_state
    def supported_range(self, given: float | None = None) -> tuple[float, float]:
        """Return the range of times at which predictions from `given` are supported.

        Parameters
        ----------
        given : float, optional
            The conditioning time. The default is `start_`.

        Returns
        -------
        start, end : float
            The conditioning time, and the end of the cohort's follow-up from it.
        """
        check_is_fitted(self)
        return self._cohort_model.support.get_supported_range(given)

    @isolate_numeric_state
    def follow_up_end(self, given: Any) -> np.ndarray:
        """Return the end of the cohort's follow-up from each start time.

        Parameters
        ----------
        given : float or array-like
            Start times, on the cohort's scale.

        Returns
        -------
        ndarray
            End times, in the shape of `given`; NaN where the risk set was empty.
        """
        check_is_fitted(self)
        return self._cohort_model.support.get_follow_up_ends(np.asarray(given, float))

    @isolate_numeric_state
    def save(self, path: str | PathLike[str]) -> None:
        """Write a model file. It has no patient rows and no code, and every later release can read it.

        Parameters
        ----------
        path : str or path
            The output file, which is replaced atomically.
        """
        check_is_fitted(self)
        replace(self._model_file, notes=self.notes_).save(path)

    @classmethod
    @isolate_numeric_state
    def load(cls, path: str | PathLike[str], device: str = "auto") -> Self:
        """Read a model file that `save` or `survpfn fit` wrote.

        Parameters
        ----------
        path : str or path
            The model file.
        device : str, default="auto"
            "cpu" or "cuda". With "auto", a loaded model predicts on the CPU.

        Returns
        -------
        estimator
            A fitted instance of this class.
        """
        model = cls(device=device)
        return model._set_fitted_state(model._move_loaded_state(ModelFile.load(path, cls.study_design)))

    def _load_network(self, table: pd.DataFrame) -> RecipeNetwork:
        network = super()._load_network(table)
        require_counting_process(network, self.design)
        return network

    def _parse_query(
        self, table: pd.DataFrame, times: Any, given: Any, level: float | None, elapsed: bool
    ) -> PredictionQuery:
        options: dict[str, Any] = {} if level is None else {"level": level}
        return PredictionQuery.parse(self._cohort_model.support, len(table), times, given, elapsed=elapsed, **options)

    def _set_fitted_state(self, model_file: ModelFile) -> Self:
        """The part named "cohort" has the schema and the support of the full cohort."""
        self._model_file, self._cohort_model = model_file, model_file.parts["cohort"]
        self.notes_ = dict(model_file.notes)
        self._set_column_attributes(self._cohort_model.schema, model_file.settings)
        self.start_, self.end_ = self._cohort_model.support.get_supported_range(None)
        return self
