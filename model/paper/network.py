"""The paper's network (section 3.2): NanoTabPFN's attention over cells, with one target encoder per event status."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from survpfn.model.paper.density import BucketDensity

MAX_ABSOLUTE_INPUT = 100.0
ALL_COLUMNS, TARGET_COLUMN = slice(None), slice(-1, None)


@dataclass(frozen=True)
class AttentionContext:
    """The standardization of the cohort, and an attention key and value for each of its cells."""

    mean: Tensor  # (tasks, 1, columns), as is `std`
    std: Tensor
    target_mean: Tensor  # (tasks, 1)
    keys_values: list[Tensor]  # one per layer


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)

    def project_keys_values(self, source: Tensor) -> Tensor:
        return self.key_value(source).flatten(0, 1).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x: Tensor, keys_values: Tensor) -> Tensor:
        """Attention along the third axis of (tasks, groups, tokens, width)."""
        query = self.query(x).flatten(0, 1).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(query, keys_values[0], keys_values[1])
        return self.out(attended.transpose(1, 2).reshape(x.shape))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.across_columns, self.across_rows = Attention(width, heads), Attention(width, heads)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def mix_columns(self, cells: Tensor, output_columns: slice) -> Tensor:
        """cells: (tasks, rows, columns, width). Return `output_columns` as (tasks, columns, rows, width)."""
        keys_values, cells = self.across_columns.project_keys_values(cells), cells[:, :, output_columns]
        return self.norms[0](cells + self.across_columns(cells, keys_values)).transpose(1, 2).contiguous()

    def mix_rows(self, cells: Tensor, keys_values: Tensor) -> Tensor:
        """Attend to the context's `keys_values`, and undo the transposition of `mix_columns`."""
        cells = self.norms[1](cells + self.across_rows(cells, keys_values))
        return self.norms[2](cells + self.mlp(cells)).transpose(1, 2).contiguous()


class PaperNetwork(nn.Module):
    borders: Tensor

    def __init__(
        self, width: int = 192, depth: int = 6, heads: int = 6, buckets: int = 1000, indicator: bool = True
    ) -> None:
        super().__init__()
        self.settings = {"width": width, "depth": depth, "heads": heads, "buckets": buckets, "indicator": indicator}
        self.indicator = indicator
        self.feature, self.event_target, self.censored_target = (nn.Linear(1, width) for _ in range(3))
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(depth))
        self.decoder = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, buckets))
        self.register_buffer("borders", torch.linspace(-3, 3, buckets + 1))

    def condition(self, x: Tensor, categorical: Tensor, target: Tensor, event: Tensor) -> AttentionContext:
        """x: (tasks, rows, columns). categorical: (tasks, columns). target, event: (tasks, rows)."""
        mean = x.nanmean(1, keepdim=True).nan_to_num(0)
        std = ((x - mean) ** 2).nanmean(1, keepdim=True).nan_to_num(0).sqrt()
        is_categorical = categorical[:, None]  # level codes are not standardized
        mean, std = torch.where(is_categorical, 0, mean), torch.where(is_categorical | (std == 0), 1, std)
        target = target.clamp(-MAX_ABSOLUTE_INPUT, MAX_ABSOLUTE_INPUT)
        context = AttentionContext(mean, std, target.mean(1, keepdim=True), [])
        cells = self._embed_cells(context, x, target, event | (not self.indicator))
        for layer, output_columns in self._layers():
            cells = layer.mix_columns(cells, output_columns)
            context.keys_values.append(layer.across_rows.project_keys_values(cells))
            if output_columns is ALL_COLUMNS:  # nothing reads the context after its last keys and values
                cells = layer.mix_rows(cells, context.keys_values[-1])
        return context

    def predict(self, context: AttentionContext, x: Tensor) -> BucketDensity:
        """Queries have the indicator set to 1: they predict an event time (equation 2)."""
        target = context.target_mean.expand(-1, x.shape[1])
        cells = self._embed_cells(context, x, target, torch.ones_like(target, dtype=torch.bool))
        for (layer, output_columns), keys_values in zip(self._layers(), context.keys_values, strict=True):
            keys_values = keys_values.unflatten(1, (len(x), -1))[:, :, output_columns].flatten(1, 2)
            cells = layer.mix_rows(layer.mix_columns(cells, output_columns), keys_values)
        return BucketDensity(self.borders, self.decoder(cells[:, :, -1]).float().log_softmax(-1))

    def _layers(self) -> list[tuple[Any, slice]]:
        """Return each layer with its output columns. The decoder reads only the target column."""
        *earlier_layers, last_layer = self.layers
        return [*((layer, ALL_COLUMNS) for layer in earlier_layers), (last_layer, TARGET_COLUMN)]

    def _embed_cells(self, context: AttentionContext, x: Tensor, target: Tensor, event: Tensor) -> Tensor:
        x = ((x - context.mean) / context.std).nan_to_num(0).clamp(-MAX_ABSOLUTE_INPUT, MAX_ABSOLUTE_INPUT)
        event, target = event[..., None], target[..., None]
        target_embedding = torch.where(event, self.event_target(target), self.censored_target(target))
        return torch.cat([self.feature(torch.cat([x, event], 2)[..., None]), target_embedding[:, :, None]], 2)
