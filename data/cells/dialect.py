"""Table-level parsing defaults and error messages. A locale format is a decimal mark or a date order."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cells.text import format_list

type ParsedKind = Literal["number", "date"]
MAX_CELLS_SHOWN = 5


class Dialect:
    """The dialect of a DataFrame. The file reader overrides it to use the options and the file's other columns."""

    #: Whether text such as "1", "2", "3" is assumed to be stored as text intentionally, as category labels.
    digit_text_is_categorical = True

    def resolve_locale_format(self, name: str, kind: ParsedKind, inferred: str | None) -> str | None:
        """Return the locale format of column `name`, given the one `inferred` from its cells."""
        return inferred

    def get_default_locale_format(self, name: str, kind: ParsedKind, example: str) -> str | None:
        """Return the locale format, if any, to assume when all cells of column `name` are ambiguous like `example`."""
        return "." if kind == "number" and "," not in example else None

    def get_ambiguity_hint(self, kind: ParsedKind) -> str:
        """Return the hint for a cell that is valid under two locale formats."""
        return f"Convert the column with pandas.to_{'numeric' if kind == 'number' else 'datetime'} first."

    def get_missing_value_hint(self, name: str, texts: Sequence[str]) -> str:
        """Return the hint on how to mark `texts` in column `name` as missing."""
        return "Correct it or leave it missing."

    def get_categorical_hint(self, name: str) -> str:
        """Return the hint on how to declare column `name` categorical."""
        return "If the column holds labels, convert it to the category dtype."

    def describe_column(self, name: str) -> str:
        """Return the prefix that identifies column `name` in an error message."""
        return f"Column {name!r}"

    def build_cell_error(self, cells: pd.Series, invalid_mask: np.ndarray, message: str, hint: str) -> InputError:
        """Return one error for all `cells` in `invalid_mask`, with their count and the first rows and values."""
        invalid = cells[invalid_mask]
        examples = [f"{row} ('{cell}')" for row, cell in invalid.iloc[1 : MAX_CELLS_SHOWN + 1].items()]
        summary = f" This applies to {len(invalid):,} rows; the next are {format_list(examples)}." if examples else ""
        return InputError(
            f"{self.describe_column(str(cells.name))}, row {invalid.index[0]}: '{invalid.iloc[0]}' "
            f"{message}.{summary} {hint}"
        )
