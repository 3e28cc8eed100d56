"""Each recipe's optimiser and schedule, behind one interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from schedulefree import AdamWScheduleFree
from torch import nn

from survpfn.train.config import TrainConfig
from survpfn.train.muon import Muon

WARM_UP_STEPS = 40
MIN_HIDDEN_SIDE = 32  # narrower matrices read inputs or write outputs, which Muon does not suit


@dataclass(frozen=True)
class OptimiserSettings:
    max_gradient_norm: float
    decay_fraction: float  # the last part of a Muon run, over which the learning rate falls linearly to zero
    muon: dict[str, Any]
    output_layer: tuple[str, ...] = ()  # wide matrices that stay with AdamW


RECIPE_SETTINGS = {
    "default": OptimiserSettings(0.05, 1.0, {"weight_decay": 0.02}),
    "paper": OptimiserSettings(1.0, 0.5, {"weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"}, ("decoder.2.weight",)),
}


class Optimiser:
    """Muon on the hidden matrices and AdamW on the rest, or schedule-free AdamW on everything."""

    def __init__(self, network: nn.Module, config: TrainConfig) -> None:
        assert config.learning_rate is not None
        self.parameters, self.learning_rate = list(network.parameters()), config.learning_rate
        self.settings = RECIPE_SETTINGS[config.recipe]
        self.schedule_free: Any = None
        self.parts: list[torch.optim.Optimizer]
        if config.optimiser == "schedule-free":
            # The paper's authors use no warm-up. Without one, the first steps raise the loss, so a short run diverges.
            self.schedule_free = AdamWScheduleFree(
                self.parameters, self.learning_rate, weight_decay=0, warmup_steps=WARM_UP_STEPS
            )
            self.schedule_free.train()
            self.parts = [self.schedule_free]
            return
        hidden: list[nn.Parameter] = []
        others: list[nn.Parameter] = []
        for name, p in network.named_parameters():
            is_hidden = p.ndim == 2 and min(p.shape) >= MIN_HIDDEN_SIDE and name not in self.settings.output_layer
            (hidden if is_hidden else others).append(p)
        self.parts = [torch.optim.AdamW(others, betas=(0.9, 0.98), eps=1e-10, weight_decay=0, fused=True)]
        if hidden:
            self.parts.append(Muon(hidden, **self.settings.muon))

    def compute_learning_rate(self, step: int, progress: float) -> float:
        warm_up, decay = min(1, (step + 1) / WARM_UP_STEPS), min(1, (1 - progress) / self.settings.decay_fraction)
        return self.learning_rate * warm_up * decay

    def step(self, step: int, progress: float) -> bool:
        """Apply the gradients. If they are not finite, change no weight or momentum, and return False."""
        finite = bool(nn.utils.clip_grad_norm_(self.parameters, self.settings.max_gradient_norm).isfinite())
        for part in self.parts:
            if not self.schedule_free:
                part.param_groups[0]["lr"] = self.compute_learning_rate(step, progress)
            if finite:
                part.step()
            part.zero_grad()
        return finite

    @contextmanager
    def use_evaluation_weights(self) -> Iterator[None]:
        """Switch to the weights to evaluate and save: for schedule-free AdamW, the average of the iterates."""
        if not self.schedule_free:
            yield
            return
        training_weights = [p.detach().clone() for p in self.parameters]
        self.schedule_free.eval()
        try:
            yield
        finally:
            self.schedule_free.train()
            with torch.no_grad():  # switching back rounds, which would make a run depend on when it was saved
                for parameter, value in zip(self.parameters, training_weights, strict=True):
                    parameter.copy_(value)
