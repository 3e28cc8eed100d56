"""Cache blocking: large tensors are processed in tiles that fit a CPU's cache. Rows are the last axis.

A GPU gets a single tile, since each additional tile would repeat the kernel launches.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from survpfn.model.threads import map_in_parallel, run_in_parallel, split_into_tiles, split_range

# Tuned for speed: a tile's temporaries fit a few MiB of cache. It changes no result.
CELLS_PER_TILE = 2**17


def allocate_tensor(like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an uninitialised tensor on the device of `like`.

    CPU memory comes from NumPy, which requests huge pages. They fill far faster than torch's small pages.
    """
    if not _is_on_cpu(like):
        return like.new_empty(shape, dtype=dtype)
    return torch.from_numpy(np.empty(shape, str(dtype).removeprefix("torch.")))


def get_row_tiles(array: Tensor) -> list[slice]:
    """Return slices that partition the last axis of `array`."""
    return split_into_tiles(array.shape[-1]) if _is_on_cpu(array) else [slice(None)]


def get_column_tiles(array: Tensor, cells_per_tile: int | None = None) -> list[slice]:
    """Return slices that partition axis 1 of `array` (tasks, columns, ..., rows)."""
    if not _is_on_cpu(array):
        return [slice(None)]
    return split_range(array.shape[1], (cells_per_tile or CELLS_PER_TILE) // (array.shape[0] * array.shape[-1]))


def map_rows(function: Callable[..., Tensor], *arrays: Tensor, buffer: Tensor | None = None) -> Tensor:
    """Return `function(*arrays)`, evaluated by tile. Each output row must depend only on the same input row.

    `buffer` has the result's shape and may be overwritten, which is far faster than filling new memory.
    """
    tiles = get_row_tiles(arrays[0])
    if len(tiles) <= 1:
        return function(*arrays)
    if buffer is None:
        first_row = function(*(array[..., :1] for array in arrays))
        buffer = allocate_tensor(first_row, *first_row.shape[:-1], arrays[0].shape[-1])

    def fill_tile(tile: slice) -> None:
        buffer[..., tile] = function(*(array[..., tile] for array in arrays))

    run_in_parallel(fill_tile, tiles)
    return buffer


def sum_rows(function: Callable[..., Tensor], *arrays: Tensor) -> Tensor:
    """Return `function(*arrays)`, evaluated by tile. The result must be a sum over rows."""
    tiles = get_row_tiles(arrays[0])
    if len(tiles) <= 1:
        return function(*arrays)
    return reduce(torch.add, map_in_parallel(lambda tile: function(*(array[..., tile] for array in arrays)), tiles))


def _is_on_cpu(array: Tensor) -> bool:
    return array.device.type == "cpu"
