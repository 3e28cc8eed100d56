"""A density that is constant within each bucket, with half-normal tails instead of the outer two."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

MEDIAN_OF_HALF_NORMAL = 0.6744897501960817


@dataclass(frozen=True)
class BucketDensity:
    """Positions are (..., rows, count), for `count` positions per row."""

    borders: Tensor  # (buckets + 1,)
    log_mass: Tensor  # (..., rows, buckets), normalised

    def compute_log_density(self, positions: Tensor) -> Tensor:
        bucket, _, in_tail, tail_z_score, tail_scale = self._locate_positions(positions)
        tail_log_density = 0.5 * math.log(2 / math.pi) - tail_scale.log() - tail_z_score**2 / 2
        # Below a log density of -20 the tail is heavy, so that one outlier cannot dominate a batch's loss.
        tail_log_density = torch.where(
            tail_log_density > -20, tail_log_density, -20 - torch.log1p((-20 - tail_log_density).clamp(min=0))
        )
        return self.log_mass.gather(-1, bucket) + torch.where(
            in_tail, tail_log_density, -self.borders.diff()[bucket].log()
        )

    def compute_log_survival(self, positions: Tensor) -> Tensor:
        bucket, fraction, in_tail, tail_z_score, _ = self._locate_positions(positions)
        tail_probability = torch.special.erfc(tail_z_score / math.sqrt(2))
        remaining_fraction = torch.where(
            in_tail, torch.where(bucket == 0, 1 - tail_probability, tail_probability), 1 - fraction
        )
        mass = self.log_mass.exp()
        later_mass = torch.nn.functional.pad(mass.flip(-1).cumsum(-1).flip(-1)[..., 1:], (0, 1))
        return torch.log(later_mass.gather(-1, bucket) + mass.gather(-1, bucket) * remaining_fraction + 1e-30)

    def compute_mean(self) -> Tensor:
        bucket_means = (self.borders[1:] + self.borders[:-1]) / 2
        tail_means = self.borders.diff() / MEDIAN_OF_HALF_NORMAL * math.sqrt(2 / math.pi)
        bucket_means[0], bucket_means[-1] = self.borders[1] - tail_means[0], self.borders[-2] + tail_means[-1]
        return self.log_mass.exp() @ bucket_means

    def _locate_positions(self, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Return the bucket index, fraction of its width, tail mask, standardized tail distance and tail scale."""
        inner_borders, widths = self.borders[1:-1], self.borders.diff()
        bucket = torch.searchsorted(inner_borders, positions.contiguous(), right=True)
        fraction = (positions - self.borders[bucket]) / widths[bucket]
        tail_scale = widths[bucket] / MEDIAN_OF_HALF_NORMAL  # half of a tail lies within its bucket's width
        tail_z_score = (
            torch.maximum(inner_borders[0] - positions, positions - inner_borders[-1]).clamp(min=0) / tail_scale
        )
        return bucket, fraction, (bucket == 0) | (bucket == len(inner_borders)), tail_z_score, tail_scale
