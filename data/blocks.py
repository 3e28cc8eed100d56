"""Operations on many DataFrame columns at once. In a wide table, pandas' overhead per column would dominate."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from pandas.api import types

CELLS_PER_BLOCK = 2**21  # small enough to avoid a second copy of a large table


def iter_block_slices(column_count: int, row_count: int) -> Iterator[slice]:
    """Yield consecutive column slices of about `CELLS_PER_BLOCK` cells each."""
    step = max(CELLS_PER_BLOCK // max(row_count, 1), 1)
    return (slice(start, min(start + step, column_count)) for start in range(0, column_count, step))


def read_block(table: pd.DataFrame, column_indices: np.ndarray) -> np.ndarray:
    """Return numeric columns of `table` as a float64 array (columns, rows), which may be a view of `table`."""
    if len(column_indices) and (np.diff(column_indices) == 1).all():
        columns = table.iloc[:, column_indices[0] : column_indices[-1] + 1]  # a slice avoids a copy
    else:
        columns = table.take(column_indices, axis=1)
    return columns.to_numpy(float, na_value=np.nan).T


def get_dtype_kinds(table: pd.DataFrame) -> np.ndarray:
    """Return each column's NumPy `dtype.kind`: "f" for floats, "M" for dates, and so on."""
    return np.array([dtype.kind for dtype in table.dtypes.to_numpy()], "U1")


def get_text_mask(table: pd.DataFrame) -> np.ndarray:
    """Return, for each column, whether it can hold text: its dtype is `object` or a string dtype."""
    return np.array([dtype.kind in "OU" and types.is_string_dtype(dtype) for dtype in table.dtypes.to_numpy()], bool)


def insert_columns(table: pd.DataFrame, columns: Mapping[str, pd.Series], order: pd.Index) -> pd.DataFrame:
    """Return `table` with `columns` inserted at their indices in `order`, without copying the data.

    The columns of `table` must already be sorted as in `order`.
    """
    order = order[order.isin(table.columns) | order.isin(list(columns))]
    parts, start = [], 0
    for inserted_count, index in enumerate(np.flatnonzero(order.isin(list(columns)))):
        if start < (stop := index - inserted_count):
            parts.append(table.iloc[:, start:stop])
        parts.append(columns[order[index]])
        start = stop
    return pd.concat([*parts, table.iloc[:, start:]], axis=1, sort=False).set_axis(order.infer_objects(), axis=1)


def convert_arrow_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with every non-numeric `ArrowDtype` column converted to the equivalent default pandas dtype.

    pandas implements only some operations for these dtypes, and almost none for `string_view`.
    """
    dtypes = table.dtypes.to_numpy()
    if not (indices := [index for index, dtype in enumerate(dtypes) if isinstance(dtype, pd.ArrowDtype)]):
        return table
    import pyarrow as pa

    table = table.copy(deep=False)
    for index in indices:
        arrow_type = dtypes[index].pyarrow_dtype
        if pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type):
            continue
        values = pa.array(table.iloc[:, index].array)
        values = values.cast(pa.large_string()) if pa.types.is_string_view(arrow_type) else values
        table.isetitem(index, values.to_pandas().set_axis(table.index))
    return table
