"""Muon (Jordan et al., 2024), with all matrices of one shape orthogonalised together."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

ADAMW_UPDATE_RMS = 0.2  # the value that `match_rms_adamw` imitates


class Muon(torch.optim.Muon):
    """torch's update and stored state, in float32 and in batches.

    torch works in bfloat16, one matrix at a time. That is many times slower on a CPU without bfloat16, and
    launches twenty kernels a matrix on a GPU.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape[matrix.shape].append(matrix)
            for matrices in by_shape.values():
                self._update_matrices(matrices, group)

    def _update_matrices(self, matrices: list[Any], group: dict[str, Any]) -> None:
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        gradients, momenta = [m.grad for m in matrices], [self.state[m]["momentum_buffer"] for m in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        updates = torch.stack(gradients).lerp(torch.stack(momenta), group["momentum"])  # Nesterov's momentum
        rows, columns = matrices[0].shape
        matches_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
        scale = ADAMW_UPDATE_RMS * max(rows, columns) ** 0.5 if matches_adamw else max(1, rows / columns) ** 0.5
        torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(matrices, _orthogonalise(updates, group).unbind(), alpha=-group["lr"] * scale)


def _orthogonalise(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    """Return `matrices` (count, rows, columns) with every singular value near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT, group).mT.contiguous()
    a, b, c = group["ns_coefficients"]
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices
