"""Adaptive smoothing of the baseline hazard.

The Nelson-Aalen hazard is noisy where events are few. Kernels of three bandwidths each give a smoothed estimate, and
a small network weights them per bin. It learns to preserve real spikes and ties.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from survpfn.model.additive_cox.layers import build_mlp
from survpfn.model.additive_cox.likelihood import RiskSets
from survpfn.stats.follow_up import get_min_risk_set_size

BANDWIDTHS = (0.04, 0.1, 0.25)  # as fractions of the bin count
MIN_FACTOR, SOFTPLUS_BETA = 1e-3, 10  # keep the factor positive, and unchanged above about 0.3
MAX_FACTOR = 2  # in a long interval without events, neighbouring bins would otherwise add far too much hazard
FEATURE_COUNT, HIDDEN_WIDTH = 5 * len(BANDWIDTHS) + 7, 32
MAX_KERNEL_RATIO = 8  # of a kernel estimate to the bin's unsmoothed hazard
CORRECTION_SCALE = 0.3  # of the network's additive correction, in standard errors of the bin


class BaselineSmoother(nn.Module):
    """The attribute `trust`, which outputs the kernel weights and the correction, is a key in weights files."""

    kernels: Tensor  # (bandwidths, bins, bins)
    position_features: Tensor  # (3, bins)

    def __init__(self, bin_count: int) -> None:
        super().__init__()
        position = (torch.arange(bin_count) + 0.5) / bin_count
        kernels = torch.exp(-0.5 * ((position[:, None] - position) / torch.tensor(BANDWIDTHS)[:, None, None]) ** 2)
        position_features = torch.stack([position, position.log() / 2, (1 - position).log() / 2])
        self.register_buffer("kernels", kernels / kernels.sum(2, keepdim=True), persistent=False)
        self.register_buffer("position_features", position_features, persistent=False)
        self.trust = build_mlp(FEATURE_COUNT, HIDDEN_WIDTH, len(BANDWIDTHS) + 1)

    def forward(self, risk_sets: RiskSets) -> Tensor:
        """Return a log factor on each bin's hazard that preserves the expected event count: (tasks, bins, 1)."""
        # In transformed time a bin's exposure equals its event count, but is spread more evenly.
        events = risk_sets.exposure.sum(2)[:, None] + 1e-6
        risk_set_size = events / risk_sets.bin_edges.diff()[:, None].clamp(min=1e-12)
        durations = risk_sets.bin_durations[:, None]
        expected, smoothed_events = risk_set_size * durations + 1e-12, self._apply_kernels(events)
        for _ in range(2):  # the second pass removes most of a kernel's bias on a slope
            expected = expected * smoothed_events / self._apply_kernels(expected)
        ratio = (expected / events).clamp(max=MAX_KERNEL_RATIO)
        chi_square = 4 * (expected.sqrt() - events.sqrt()) ** 2  # Freeman-Tukey
        is_tied = (durations <= 0).float()
        features = [  # the literals only scale each to about unit range
            (ratio + 0.1).log(),
            chi_square.log1p(),
            self._apply_kernels(chi_square).log1p(),
            chi_square.mean(2, keepdim=True).log1p(),
            self._apply_kernels(is_tied),
            is_tied.mean(2, keepdim=True),
            (events + 0.05).log().clamp(max=5) / 2,
            risk_set_size.log1p().clamp(max=9) / 3 - 1.5,
            risk_sets.bin_edges[:, None, -1:].clamp(max=4) / 2,
            self.position_features,
        ]
        inputs = torch.cat([feature.expand(len(events), -1, events.shape[2]) for feature in features], 1)
        outputs = self.trust(inputs.mT).mT
        change = (outputs[:, :-1].tanh() * (ratio - 1)).sum(1, keepdim=True)
        change = change + CORRECTION_SCALE * outputs[:, -1:] * (events + 1).rsqrt()
        factor = softplus(1 + change, beta=SOFTPLUS_BETA).clamp(MIN_FACTOR, MAX_FACTOR)
        # Under left truncation the time transform floors small early risk sets on purpose. Leave those bins unchanged.
        max_future_size = risk_set_size.flip(2).cummax(2).values.flip(2)
        factor = factor.masked_fill(risk_set_size < get_min_risk_set_size(max_future_size), 1)
        return (factor * events.sum(2, keepdim=True) / (factor * events).sum(2, keepdim=True)).log().mT

    def _apply_kernels(self, values: Tensor) -> Tensor:
        """Return the kernel means (tasks, bandwidths, bins) of `values` (tasks, 1 or bandwidths, bins)."""
        return (self.kernels * values[:, :, None]).sum(3)
