"""The additive components of the log hazard ratio (2): linear, nonlinear, one per varying time function, and pairs.

The time basis starts with the constant, followed by functions of increasing order in the cumulative event fraction.
"""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from survpfn.model.additive_cox.basis import BASIS_SIZE, IS_ODD, LINEAR_BASIS
from survpfn.model.additive_cox.basis_matrix import BasisMatrix
from survpfn.model.additive_cox.interactions import compute_pair_effect
from survpfn.model.additive_cox.tiles import map_rows

type TimeBasisFamily = Literal["legendre", "cosine"]

CONSTANT_IN_TIME = 0  # index of the constant time function
# Selects the time-constant linear effects (tasks, columns) from (tasks, time functions, columns, BASIS_SIZE).
LINEAR_EFFECTS = (slice(None), CONSTANT_IN_TIME, slice(None), LINEAR_BASIS)
LINEAR_COMPONENT, NONLINEAR_COMPONENT, PAIR_COMPONENT = 0, 1, -1


def compute_effect_sizes(coefficients: Tensor, pair_columns: Tensor, pair_coefficients: Tensor) -> Tensor:
    """Return the variance that each column adds to the first task's log hazard ratio, pairs included: (columns,)."""
    return (coefficients[0] ** 2).sum((0, 2)).index_add(0, pair_columns[0], (pair_coefficients[0] ** 2).sum(1))


class ComponentLayout(nn.Module):
    """Index tables from coefficients to components, and from components to time functions. It has no parameters."""

    time_function_index: Tensor  # (components,)
    component_index: Tensor  # (time functions, 1, BASIS_SIZE)
    time_function_mask: Tensor  # (time functions, components)
    component_mask: Tensor  # (components - 1, 1, BASIS_SIZE)
    is_odd: Tensor  # (BASIS_SIZE,)

    def __init__(self, time_function_count: int, family: TimeBasisFamily) -> None:
        super().__init__()
        self.time_function_count, self.component_count = time_function_count, time_function_count + 2
        self.family = family
        time_function_index = torch.tensor([CONSTANT_IN_TIME, *range(time_function_count), CONSTANT_IN_TIME])
        component_index = torch.arange(NONLINEAR_COMPONENT, time_function_count + 1)[:, None, None]
        component_index = component_index.repeat(1, 1, BASIS_SIZE)
        component_index[CONSTANT_IN_TIME, :, LINEAR_BASIS] = LINEAR_COMPONENT
        basis_components = torch.arange(self.component_count - 1)[:, None, None]
        for name, table in {
            "time_function_index": time_function_index,
            "component_index": component_index,
            "time_function_mask": (torch.arange(time_function_count)[:, None] == time_function_index).float(),
            "component_mask": (component_index[time_function_index[:-1]] == basis_components).float(),
            "is_odd": torch.tensor(IS_ODD),
        }.items():
            self.register_buffer(name, table, persistent=False)

    def evaluate_time_basis(self, event_fraction: Tensor) -> Tensor:
        """Return orthonormal functions of `event_fraction` (tasks, 1, bins): (tasks, time functions, bins).

        Legendre polynomials can follow a change among the first or last events, where cosines are flat.
        """
        order = torch.arange(self.time_function_count, device=event_fraction.device)[:, None]
        if self.family == "legendre":
            return torch.special.legendre_polynomial_p(1 - 2 * event_fraction, order) * (2 * order + 1).sqrt()
        return torch.cos(math.pi * order * event_fraction) * (1 + (order > 0)).sqrt()

    def sum_by_time_function(self, components: Tensor) -> Tensor:
        """Sum `components` (tasks, components, rows) to effects (tasks, time functions, rows)."""
        return map_rows(self.time_function_mask.expand(len(components), -1, -1).bmm, components)

    def compute_components(
        self, coefficients: Tensor, basis_matrix: BasisMatrix, pair_coefficients: Tensor, pair_inputs: Tensor
    ) -> Tensor:
        """Return each row's value of each component: (tasks, components, rows)."""
        basis_components = basis_matrix.apply_coefficients(self._split_by_component(coefficients))
        return torch.cat([basis_components, compute_pair_effect(pair_coefficients, pair_inputs)], 1)

    def sum_by_component(self, values: Tensor, pair_values: Tensor) -> Tensor:
        """Sum per-coefficient values within each component: (tasks, components). `pair_values` is symmetric."""
        pair_total = pair_values.flatten(1).sum(1, keepdim=True) / 2
        return torch.cat([self._split_by_component(values).sum(2), pair_total], 1)

    def _split_by_component(self, values: Tensor) -> Tensor:
        """Mask (tasks, time functions, columns, BASIS_SIZE) into (tasks, components - 1, columns * BASIS_SIZE)."""
        return (values.index_select(1, self.time_function_index[:-1]) * self.component_mask).flatten(2)
