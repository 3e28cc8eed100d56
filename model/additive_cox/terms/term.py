"""A term is a product of up to three univariate functions of columns, active in a time window."""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from survpfn.model.threads import run_in_parallel, split_into_tiles
from survpfn.stats.scale import CovariateScale

MAX_FUNCTIONS_PER_TERM = 3
CURVE_BASIS_SIZE, SURFACE_BASIS_SIZE = 12, 6  # cosines in a smooth curve, and per axis of a smooth surface
FREQUENCY_DECAY = 2  # a cosine's prior scale falls with this power of its frequency, as a cubic spline's does
FREQUENCIES = np.arange(1, CURVE_BASIS_SIZE + 1, dtype=np.float32)[:, None]


class FunctionKind(IntEnum):
    """Model files store these numbers."""

    LINEAR = 1  # in the value, or in the normal score of a skewed column
    RAW_LINEAR = 2  # in the value of a skewed column
    STEP_ABOVE = 3
    STEP_BELOW = 4
    HINGE_ABOVE = 5
    HINGE_BELOW = 6
    SMOOTH = 7
    MISSING = 8
    BAND = 9  # indicator of being within `half_width` of the cut point
    LOG = 10


STEP_KINDS = FunctionKind.STEP_ABOVE, FunctionKind.STEP_BELOW
HINGE_KINDS = FunctionKind.HINGE_ABOVE, FunctionKind.HINGE_BELOW
OPPOSITE_KIND = dict(zip(STEP_KINDS + HINGE_KINDS, STEP_KINDS[::-1] + HINGE_KINDS[::-1], strict=True))


class ColumnFunction(NamedTuple):
    """A function of one column. Every kind but MISSING is 0 where the value is missing."""

    column: int
    kind: FunctionKind
    cut_point: float = 0
    half_width: float = 0


class Term(NamedTuple):
    """A product of `functions`, active at the time indices in [start, stop)."""

    functions: tuple[ColumnFunction, ...]  # sorted
    start: int
    stop: int

    @property
    def window(self) -> tuple[int, int]:
        return self.start, self.stop

    @property
    def coefficient_count(self) -> int:
        return _count_coefficients(self.functions)

    @property
    def is_linear(self) -> bool:
        """Whether the term is a single LINEAR function, in any window."""
        return len(self.functions) == 1 and self.functions[0].kind == FunctionKind.LINEAR

    def with_functions(self, *functions: ColumnFunction) -> Term:
        """Return the product of `functions` in this term's window."""
        return Term(tuple(sorted(functions)), self.start, self.stop)

    def replace_function(self, index: int, function: ColumnFunction) -> Term:
        return self.with_functions(*self.functions[:index], *self.functions[index + 1 :], function)

    def drop_function(self, index: int) -> Term:
        return self.with_functions(*self.functions[:index], *self.functions[index + 1 :])


@lru_cache(2**12)  # called thousands of times per search
def _count_coefficients(functions: tuple[ColumnFunction, ...]) -> int:
    smooth_count = sum(function.kind == FunctionKind.SMOOTH for function in functions)
    return (1, CURVE_BASIS_SIZE, SURFACE_BASIS_SIZE**2)[smooth_count]


type _FunctionCache = dict[tuple[ColumnFunction, int], np.ndarray]  # values by function and basis size


class TermEvaluator:
    """Evaluates terms on the rows of `x` (columns, rows), ignoring their windows. `scales` has one entry per column."""

    def __init__(self, x: np.ndarray, scales: Sequence[CovariateScale]) -> None:
        self.x, self.scales = x, scales
        self._normal_scores: dict[int, np.ndarray] = {}  # cached per column, since they are slow to compute
        self._has_missing = np.isnan(x).any(1)

    def __call__(self, terms: Sequence[Term], rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        """Return the values of `terms` at `rows`: (coefficients, rows)."""
        values = np.empty((sum(term.coefficient_count for term in terms), len(self.x[0, rows])), np.float32)
        self._fill_values(values, terms, rows)
        return values

    def evaluate_all_rows(self, terms: Sequence[Term]) -> np.ndarray:
        """Return the values of `terms` at every row, computed by tile: (coefficients, rows)."""
        values = np.empty((get_coefficient_counts(terms).sum(), self.x.shape[1]), np.float32)
        run_in_parallel(lambda rows: self._fill_values(values[:, rows], terms, rows), split_into_tiles(self.x.shape[1]))
        return values

    def _fill_values(self, values: np.ndarray, terms: Sequence[Term], rows: slice | np.ndarray) -> None:
        offset = 0
        cache: _FunctionCache = {}
        for term in terms:
            count = term.coefficient_count
            out = values[offset : (offset := offset + count)]
            if len(term.functions) == 1:
                out[:] = self._evaluate_function(term.functions[0], count, rows, cache)
                cache[term.functions[0], count] = out if count > 1 else out[0]
                continue
            basis_size = SURFACE_BASIS_SIZE if count == SURFACE_BASIS_SIZE**2 else CURVE_BASIS_SIZE
            factors = [
                self._evaluate_function(
                    function, basis_size if function.kind == FunctionKind.SMOOTH else 1, rows, cache
                )
                for function in term.functions
            ]
            _compute_tensor_product(sorted(factors, key=np.ndim), out)

    def _evaluate_function(
        self, function: ColumnFunction, basis_size: int, rows: slice | np.ndarray, cache: _FunctionCache
    ) -> np.ndarray:
        """Return (rows,), or (basis_size, rows) for a SMOOTH function. `cache` must belong to these `rows`."""
        if (function, basis_size) in cache:
            return cache[function, basis_size]
        column = function.column
        x, scale = self.x[column, rows], self.scales[column]
        match function.kind:
            case FunctionKind.STEP_ABOVE:
                return x > function.cut_point
            case FunctionKind.STEP_BELOW:
                return x < function.cut_point
            case FunctionKind.MISSING:
                return np.isnan(x)
            case FunctionKind.BAND:
                return np.abs(x - function.cut_point) < function.half_width
            case FunctionKind.LINEAR if scale.uses_normal_scores:
                if column not in self._normal_scores:
                    self._normal_scores[column] = np.nan_to_num(scale.to_linear_scale(self.x[column]))
                return self._normal_scores[column][rows]
            case FunctionKind.LINEAR | FunctionKind.RAW_LINEAR:
                values = scale.standardize_values(x)
            case FunctionKind.LOG:
                values = scale.to_log_scale(x)
            case FunctionKind.HINGE_ABOVE | FunctionKind.HINGE_BELOW:
                linear = self._evaluate_function(ColumnFunction(column, FunctionKind.LINEAR), 1, rows, cache)
                knot = scale.to_linear_scale(np.array(function.cut_point, np.float32))
                values = (linear - knot if function.kind == FunctionKind.HINGE_ABOVE else knot - linear).clip(0, np.inf)
            case FunctionKind.SMOOTH:
                linear = self._evaluate_function(ColumnFunction(column, FunctionKind.LINEAR), 1, rows, cache)
                angle = np.float32(np.pi / 2) * (1 + linear / np.sqrt(9 + linear * linear))  # maps onto (0, pi)
                values = FREQUENCIES[:basis_size] * angle
                np.cos(values, out=values)
                values *= FREQUENCIES[:basis_size] ** -FREQUENCY_DECAY
        if self._has_missing[column]:
            values[..., np.isnan(x)] = 0
        cache[function, basis_size] = values
        return values


def _compute_tensor_product(factors: list[np.ndarray], out: np.ndarray) -> None:
    """Write the row-wise tensor product of `factors` to `out`. Factors (rows,) must precede those (n, rows)."""
    if not factors:
        out.fill(1)
        return
    leading = np.atleast_2d(reduce(np.multiply, factors[:-1]))
    np.multiply(leading[:, None], factors[-1], out=out.reshape(len(leading), len(out) // len(leading), -1))


def compute_activity_mask(terms: Sequence[Term], edges: np.ndarray) -> np.ndarray:
    """Return whether each coefficient is active between each two consecutive `edges`: (coefficients, edges - 1)."""
    start, stop = np.array([term.window for term in terms], int).reshape(-1, 2).T[..., None]
    return np.repeat((start <= edges[:-1]) & (edges[1:] <= stop), get_coefficient_counts(terms), 0)


def get_coefficient_counts(terms: Sequence[Term]) -> np.ndarray:
    return np.array([term.coefficient_count for term in terms], int)
