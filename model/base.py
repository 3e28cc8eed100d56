"""The base class of the estimators: weights, device and input columns."""

import copy
from dataclasses import fields, is_dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from survpfn.common.errors import InputError, UnseenLevelWarning
from survpfn.common.formats import Record
from survpfn.data.cells.text import format_list
from survpfn.data.cohort.missing_codes import reject_missing_codes, reject_missing_codes_in_new_rows
from survpfn.data.limits import check_size
from survpfn.data.schema import Schema, to_covariate_frame
from survpfn.model.process_state import emit_warning, isolate_numeric_state
from survpfn.model.weights import RecipeNetwork, choose_device, get_recipe, get_shared_network

CPU = torch.device("cpu")
MAX_LEVELS_IN_WARNING = 8


class BaseSurvPFN(BaseEstimator):
    schema_: Schema

    def __init__(
        self,
        weights: str | PathLike[str] | None = None,
        device: str | torch.device = "auto",
        *,
        check_missing_codes: bool = True,
    ) -> None:
        self.weights = weights
        self.device = device
        self.check_missing_codes = check_missing_codes

    @isolate_numeric_state
    def unfamiliar(self, X: Any) -> list[list[str]]:
        """List each row's unseen levels and its values outside the training range.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_columns)
            Covariates. Missing values are allowed.

        Returns
        -------
        list of list of str
            For each row, one message per such value.
        """
        table = self._validate_table(X, warn=False)
        return self.schema_.describe_out_of_range_values(table)

    def __getstate__(self) -> dict[str, Any]:
        return move_to_device(dict(super().__getstate__()), CPU)  # so that a pickle made on a GPU loads without one

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    def _load_network(self, table: pd.DataFrame) -> RecipeNetwork:
        """Return the network on the fit's device. With "auto", a fit of under a second skips the GPU's start-up."""
        if self.device == "auto":
            network = get_shared_network(self.weights, CPU)
            if table.size < get_recipe(network).cells_per_second:
                return network
        return get_shared_network(self.weights, choose_device(self.device))

    def _move_loaded_state(self, state: Any) -> Any:
        """Return `state` on `device`. With "auto" it stays on the CPU: a row costs less to predict than to copy."""
        return state if self.device == "auto" else move_to_device(state, choose_device(self.device))

    @staticmethod
    def _describe_input_columns(X: Any, table: pd.DataFrame) -> Record:
        """Return the column count and names, as a model file stores them. The names are None unless all are str."""
        names = (
            X.keys()
            if type(X) is dict
            else X.column_names
            if hasattr(type(X), "column_names")
            else getattr(X, "columns", None)
        )
        has_names = names is not None and all(isinstance(name, str) for name in names)
        return {"width": table.shape[1], "names": table.columns.tolist() if has_names else None}

    def _set_column_attributes(self, schema: Schema, input_columns: Record) -> None:
        self.schema_, self.used_columns_ = schema, schema.names
        for attribute in ("n_features_in_", "feature_names_in_"):
            if hasattr(self, attribute):
                delattr(self, attribute)
        if input_columns["width"] is not None:
            self.n_features_in_ = input_columns["width"]
        if input_columns["names"] is not None:
            self.feature_names_in_ = np.array(input_columns["names"], object)

    def _validate_training_table(self, X: Any) -> pd.DataFrame:
        """Return `X` as a DataFrame, checked for missing-value codes."""
        table = to_covariate_frame(X)
        if self.check_missing_codes:
            check_size(*table.shape)
            reject_missing_codes(table)
        return table

    def _validate_table(self, X: Any, warn: bool = True) -> pd.DataFrame:
        """Return `X` as a DataFrame. With `warn`, reject missing-value codes and warn of unseen levels."""
        check_is_fitted(self)
        table = to_covariate_frame(X)
        is_positional = self._describe_input_columns(X, table)["names"] is None
        expected = getattr(self, "n_features_in_", table.shape[1])
        if is_positional and table.shape[1] != expected:
            raise InputError(
                f"X has {table.shape[1]} features, but {type(self).__name__} is expecting {expected} features as input."
            )
        if warn and self.check_missing_codes:
            reject_missing_codes_in_new_rows(table, self.schema_)
        for name, fractions in (self.schema_.find_unseen_levels(table) if warn else {}).items():
            levels = format_list([repr(level) for level in fractions], MAX_LEVELS_IN_WARNING)
            emit_warning(
                f"Column {name!r}: {sum(fractions.values()):.1%} of the rows have a level that the cohort lacked or "
                f"had too rarely to model: {levels}. They get no effect of their own. Check that the column is coded "
                "as the cohort's was.",
                UnseenLevelWarning,
            )
        return table


def move_to_device(value: Any, device: torch.device) -> Any:
    """Return a copy of nested lists, dicts and dataclasses on `device`, or `value` itself if it is all there."""
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, nn.Module):
        return value if next(value.parameters()).device == device else copy.deepcopy(value).to(device)
    if isinstance(value, list):
        changed = _move_items(dict(enumerate(value)), device)
        return [changed.get(index, item) for index, item in enumerate(value)] if changed else value
    if isinstance(value, dict):
        changed = _move_items(value, device)
        return value | changed if changed else value
    if is_dataclass(value) and not isinstance(value, type):
        changed = _move_items({field.name: getattr(value, field.name) for field in fields(value)}, device)
        return replace(value, **changed) if changed else value
    return value


def _move_items(items: dict[Any, Any], device: torch.device) -> dict[Any, Any]:
    """Return only the items that had to be copied to `device`."""
    return {key: moved for key, item in items.items() if (moved := move_to_device(item, device)) is not item}
