"""Encode a table of covariates as the numeric matrix that the baseline models take."""

import numpy as np
import pandas as pd

from survpfn.data.variables import get_level_codes, infer_kind, to_float_array

MAX_LEVELS = 200  # only the most frequent levels are encoded, or an identifier would add one column per row
MISSING_CODE, ABSENT_CODE = -1, -2  # the level code of a missing value, and a code that matches no row


class FeatureEncoder:
    """Median imputation and standardization of numeric columns, and one-hot encoding of categorical ones.

    All statistics come from the training table `x`. Encoded columns are centered, and dropped if constant in `x`.
    """

    def __init__(self, x: pd.DataFrame) -> None:
        self.numeric_columns = [name for name, dtype in x.dtypes.items() if dtype.kind in "biuf"]
        kinds = {name: infer_kind(x[name]) for name in x.columns.difference(self.numeric_columns, sort=False)}
        self.convertible_kinds = {name: kind for name, kind in kinds.items() if kind not in ("factor", "ordered")}
        self.levels: dict[str, list[str]] = {}
        for name in (name for name in kinds if name not in self.convertible_kinds):
            codes, labels = get_level_codes(x[name])
            most_frequent = np.argsort(-np.bincount(codes[codes >= 0]), kind="stable")[:MAX_LEVELS]
            self.levels[name] = [labels[code] for code in most_frequent]
        numeric = self._extract_numeric(x)
        self.median = np.nan_to_num(pd.DataFrame(numeric).median().to_numpy())
        numeric = np.where(np.isnan(numeric), self.median, numeric)
        unscaled = np.hstack([numeric, *self._encode_one_hot(x)])
        self.nonconstant_mask = np.ptp(unscaled, axis=0) > 0
        self.mean, self.scale = unscaled.mean(0), np.ones(unscaled.shape[1])
        self.scale[: numeric.shape[1]] = numeric.std(0)

    def __call__(self, x: pd.DataFrame) -> np.ndarray:
        """Return the encoded matrix (rows, features), or one column of zeros if every feature is constant."""
        numeric = self._extract_numeric(x)
        unscaled = np.hstack([np.where(np.isnan(numeric), self.median, numeric), *self._encode_one_hot(x)])
        encoded = (unscaled - self.mean)[:, self.nonconstant_mask] / self.scale[self.nonconstant_mask]
        return encoded if encoded.shape[1] else np.zeros((len(x), 1))

    def _extract_numeric(self, x: pd.DataFrame) -> np.ndarray:
        converted = [to_float_array(x[name], kind) for name, kind in self.convertible_kinds.items()]
        return np.column_stack([x[self.numeric_columns].to_numpy(float, na_value=np.nan), *converted])

    def _encode_one_hot(self, x: pd.DataFrame) -> list[np.ndarray]:
        """Return one block (rows, levels + 1) per categorical column. Its last column indicates a missing value."""
        blocks = []
        for name, levels in self.levels.items():
            codes, labels = get_level_codes(x[name])
            code_by_label = {label: code for code, label in enumerate(labels)}
            blocks.append(
                codes[:, None] == [*(code_by_label.get(level, ABSENT_CODE) for level in levels), MISSING_CODE]
            )
        return blocks
