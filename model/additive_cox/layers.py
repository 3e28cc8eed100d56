"""The transformer over a cohort's tokens: one per column, and a few summary tokens.

A layer's `gain` scales its initial weights; with 0, an untrained layer outputs 0. Attribute names of the modules are
keys in weights files, and cannot change.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from survpfn.model.additive_cox.features import PAIR_FEATURES, StepFeatures
from survpfn.model.additive_cox.groups import ColumnGroups

HEAD_WIDTH = 16
PAIR_WIDTH = 16  # narrow, since there are hundreds of pairs
MAX_LOG_SCALE = 6  # a factor of 400 either way: from a point mass at 0 to an effectively flat prior


def normalize_tokens(x: Tensor) -> Tensor:
    """Apply layer normalisation, without parameters, over the last axis."""
    return torch.layer_norm(x, x.shape[-1:])


def build_linear(in_features: int, out_features: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.normal_(layer.weight, std=gain * in_features**-0.5)
    nn.init.zeros_(layer.bias)
    return layer


def build_mlp(in_features: int, hidden_features: int, out_features: int, gain: float = 0.0) -> nn.Sequential:
    """Return a two-layer perceptron. `gain` applies to the output layer."""
    hidden = build_linear(in_features, hidden_features)
    return nn.Sequential(hidden, nn.SiLU(), build_linear(hidden_features, out_features, gain))


def compute_bounded_scale(raw: Tensor) -> Tensor:
    """Return exp(`raw`), with `raw` softly clipped to MAX_LOG_SCALE. An untrained layer gives 1."""
    return torch.exp(MAX_LOG_SCALE * torch.tanh(raw / MAX_LOG_SCALE))


class CrossAttention(nn.Module):
    """Multi-head attention from one set of tokens to another."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key_value = build_linear(width, width), build_linear(width, 2 * width)
        self.out = build_linear(width, width, 0.3)

    def forward(self, x: Tensor, source: Tensor, mask: Tensor | None) -> Tensor:
        """Attend from `x` (tasks, n, width) to `source` (tasks, m, width) where `mask` (tasks, n, m) is positive."""
        query = self.query(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        key, value = self.key_value(source).unflatten(-1, (2, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attention_mask = None if mask is None else mask[:, None] > 0
        return self.out(F.scaled_dot_product_attention(query, key, value, attention_mask).transpose(1, 2).flatten(2))


class TokenBlock(nn.Module):
    """Adds step features to the tokens, then mixes columns through the summary tokens, at a cost linear in columns."""

    def __init__(self, width: int, column_features: int, cohort_features: int) -> None:
        super().__init__()
        self.read_column = build_mlp(column_features, width, width, 0.7)
        self.read_cohort = build_linear(cohort_features, width, 0.5)
        self.gather, self.scatter = CrossAttention(width), CrossAttention(width)
        self.summary_mlp, self.column_mlp = build_mlp(width, 2 * width, width), build_mlp(width, 2 * width, width)

    def forward(
        self, columns: Tensor, summaries: Tensor, features: StepFeatures, groups: ColumnGroups
    ) -> tuple[Tensor, Tensor]:
        """Update `columns` (tasks, columns, width) and `summaries` (tasks, groups, summaries, width).

        Tokens attend only within their group.
        """
        summary_shape = summaries.shape[1:3]
        columns = columns + self.read_column(features.columns)
        summaries = (summaries + self.read_cohort(features.cohort)[:, :, None]).flatten(1, 2)
        normalized_columns = normalize_tokens(columns)
        gather_mask = groups.membership[:, :, None].expand(-1, *summary_shape, -1).flatten(1, 2)
        scatter_mask = None
        if groups.group_count > 1:
            scatter_mask = groups.group_one_hot[..., None].expand(-1, -1, *summary_shape).flatten(2)
        summaries = summaries + self.gather(normalize_tokens(summaries), normalized_columns, gather_mask)
        summaries = summaries + self.summary_mlp(normalize_tokens(summaries))
        columns = columns + self.scatter(normalized_columns, normalize_tokens(summaries), scatter_mask)
        return columns + self.column_mlp(normalize_tokens(columns)), summaries.unflatten(1, summary_shape)


class PairPriorHead(nn.Module):
    """Predicts the log of each pair's prior scale, from its features and its two column tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.column, self.evidence = build_linear(width, PAIR_WIDTH, 0.5), build_linear(PAIR_FEATURES, PAIR_WIDTH, 0.7)
        self.scale = build_mlp(PAIR_WIDTH, PAIR_WIDTH, 1)

    def forward(self, tokens: Tensor, features: Tensor) -> Tensor:
        """Map `tokens` (tasks, shortlist, width) and `StepFeatures.pairs` to (tasks, shortlist, shortlist)."""
        projected = self.column(tokens)
        return self.scale(self.evidence(features) + projected[:, :, None] + projected[:, None])[..., 0].float()
