"""The basis expansion b of (2): per column, a linear function, five nonlinear ones and a missing-value indicator.

Statistics are weighted by each row's information, so they do not change when a row is split into intervals. The basis
is invariant to a column's unit and offset; negating a column only flips the odd functions. Pretrained weights and
stored models expect exactly these functions, so the constants cannot change.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from survpfn.model.additive_cox.tiles import allocate_tensor, get_column_tiles, get_row_tiles, sum_rows
from survpfn.stats.scale import argsort_float32

# In order: the linear function, value minus logit rank, cosines of the rank, and the missing-value indicator.
COSINE_FREQUENCIES = range(2, 6)  # half periods over the column's range; 1 would nearly repeat the linear function
IS_ODD = (True, True, *(frequency % 2 == 1 for frequency in COSINE_FREQUENCIES), False)
BASIS_SIZE = len(IS_ODD)
LINEAR_BASIS = 0  # index of the linear function

KNOT_COUNT = 10  # the rank is approximated by a mean of this many sigmoids, which reveals no patient's value
# A sigmoid's width, as fractions of the distance to the nearest knot and of the inner knots' range.
SIGMOID_WIDTH, MIN_SIGMOID_WIDTH = 0.5, 0.03
RANK_MARGIN = 0.03  # keeps the logit of the rank within 3.5, about the range of a normal score
SATURATION_Z = 5  # the linear function saturates at this z-score, which bounds outliers and extrapolation
MAX_RAW_Z = 1e6  # clamp before saturation; the fourth power stays finite in float32
MAX_RANK_WEIGHT = 0.65  # tuned: the weight of the rank in the linear function of a very skewed column
MIN_LINEAR_VARIANCE, MIN_NONLINEAR_VARIANCE = 1e-3, 0.02  # ridge terms: whitening must not inflate a near constant
KURTOSIS_TOLERANCE = 0.2  # sampling variation of the kurtosis feature for a normal column
MAX_SIGMOID_INPUT = 20  # the sigmoid is 0 or 1 by then, and larger inputs would give slow denormal numbers
CONSTANT_COLUMN_STD = 1e12  # makes the z-score of any value 0
MAX_WHITENED_VALUE = 30  # reached by an indicator rarer than 1 in 900


class ColumnStatistics(NamedTuple):
    """Features of each column's distribution. All but the last are (tasks, columns, 1), scaled to about unit range."""

    skew: Tensor
    absolute_skew: Tensor
    kurtosis: Tensor  # 0 for a normal distribution
    binary_score: Tensor  # 1 for a column with two distinct values
    tie_score: Tensor
    is_varying: Tensor
    missing_score: Tensor
    variance: Tensor  # (tasks, columns, BASIS_SIZE): of each whitened function, in [0, 1]


COLUMN_STATISTIC_COUNT = len(ColumnStatistics._fields) - 1 + BASIS_SIZE


@dataclass(frozen=True)
class ColumnBasis:
    """The fitted basis expansion. Every field has the leading axes (tasks, columns)."""

    knots: Tensor  # (KNOT_COUNT,): the mean of each decile group
    widths: Tensor  # (KNOT_COUNT,), of the sigmoids
    mean: Tensor  # (1,)
    std: Tensor  # (1,)
    function_means: Tensor  # (BASIS_SIZE, 1)
    whitening: Tensor  # (BASIS_SIZE, BASIS_SIZE)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the basis values (tasks, columns, BASIS_SIZE, rows) at `x` (tasks, columns, rows)."""
        return self._whiten_in_place(_evaluate_raw_basis(x, self.knots, self.widths, self.mean, self.std))

    def _whiten_in_place(self, values: Tensor) -> Tensor:
        for columns, rows in _iterate_tiles(values):
            tile = values[:, columns, :, rows]
            is_observed = 1 - tile[:, :, -1:]
            tile.sub_(self.function_means[:, columns])[:, :, :-1].mul_(is_observed)
            torch.clamp(self.whitening[:, columns] @ tile, -MAX_WHITENED_VALUE, MAX_WHITENED_VALUE, out=tile)
        return values

    @classmethod
    def fit(
        cls, x: Tensor, row_weight: Tensor, is_excluded: Tensor | None = None
    ) -> tuple[Self, Tensor, ColumnStatistics]:
        """Fit the basis of each column.

        Parameters
        ----------
        x : Tensor of shape (tasks, columns, rows)
            NaN marks a missing value.
        row_weight : Tensor of shape (tasks, 1 or columns, rows)
        is_excluded : Tensor of bool, shape (columns,), optional
            Columns whose functions are all set to 0.

        Returns
        -------
        basis : ColumnBasis
        values : Tensor of shape (tasks, columns, BASIS_SIZE, rows)
            The basis evaluated at `x`.
        statistics : ColumnStatistics
        """
        row_weight = (row_weight / row_weight.sum(2, keepdim=True).clamp(min=1e-20)).expand_as(x)
        summaries = [_summarize_columns(x[:, columns], row_weight[:, columns]) for columns in get_column_tiles(x)]
        knots, mean, std, features = (torch.cat(tiles, 1) for tiles in zip(*summaries, strict=True))
        spacing = knots.diff(dim=2)
        nearest = torch.minimum(torch.cat([spacing[..., :1], spacing], 2), torch.cat([spacing, spacing[..., -1:]], 2))
        widths = SIGMOID_WIDTH * nearest + MIN_SIGMOID_WIDTH * (knots[..., -2:-1] - knots[..., 1:2]) + 1e-7 * std

        values = _evaluate_raw_basis(x, knots, widths, mean, std)
        moments = [_compute_moments(values[:, tile], row_weight[:, tile, None]) for tile in get_column_tiles(x)]
        function_means, covariance = (torch.cat(tiles, 1) for tiles in zip(*moments, strict=True))
        missing_fraction = function_means[:, :, -1]
        skew, absolute_skew, kurtosis, binary_score, tie_score, is_varying = features.split(1, 2)
        whitening = _compute_whitening(covariance, missing_fraction, skew, kurtosis)
        if is_excluded is not None:
            whitening[:, is_excluded] = 0
        variance = ((whitening @ covariance) * whitening).sum(3).clamp(min=0)
        basis = cls(knots, widths, mean, std, function_means, whitening)
        statistics = ColumnStatistics(
            skew, absolute_skew, kurtosis, binary_score, tie_score, is_varying, 2 * missing_fraction.sqrt(), variance
        )
        return basis, basis._whiten_in_place(values), statistics


def _iterate_tiles(x: Tensor) -> Iterator[tuple[slice, slice]]:
    return product(get_column_tiles(x), get_row_tiles(x))


def _summarize_columns(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the knots, the mean, the standard deviation, and the first six fields of ColumnStatistics."""
    is_observed = ~x.isnan()
    x = x.nan_to_num(0)
    # NumPy sorts several times faster than torch does on a CPU.
    order = torch.from_numpy(argsort_float32(x.numpy())) if x.device.type == "cpu" else x.argsort()
    x, weight = x.gather(2, order).double(), (weight * is_observed).gather(2, order).double()
    weight /= weight.sum(2, keepdim=True).clamp(min=1e-30)
    cdf, partial_mean = weight.cumsum(2), (weight * x).cumsum_(2)
    deciles = torch.linspace(0, 1, KNOT_COUNT + 1, dtype=x.dtype, device=x.device)[1:].expand(*x.shape[:2], -1)
    row = torch.searchsorted(cdf, (deciles - 1e-9).contiguous()).clamp(max=x.shape[2] - 1)
    partial_mean_at_deciles = partial_mean.gather(2, row) - (cdf.gather(2, row) - deciles) * x.gather(2, row)
    knots = pad(partial_mean_at_deciles, (1, 0)).diff(dim=2) * KNOT_COUNT

    mean = partial_mean[..., -1:]
    # In-place from here on: for a long column, allocating memory costs more than the sums.
    centered = x.sub_(mean)
    squared = weight.mul_(centered).mul_(centered)
    std = squared.sum(2, keepdim=True).sqrt()
    is_varying = std > 1e-9 * mean.abs() + 1e-15
    std = std.masked_fill(~is_varying, CONSTANT_COLUMN_STD)
    cubed = squared.mul_(centered)
    skew = cubed.sum(2, keepdim=True) / std**3
    kurtosis = cubed.mul_(centered).sum(2, keepdim=True) / std**4
    pearson_slack = (kurtosis - skew**2 - 1).clamp(min=0)  # in Pearson's inequality; zero only for a binary column
    # The literals only scale each feature to about unit range.
    tie_score = torch.exp(-50 * knots.diff(dim=2) / std).mean(2, keepdim=True)
    features = [skew.asinh(), skew.abs().log1p(), kurtosis.log1p() - 1.4, torch.exp(-20 * pearson_slack)]
    return knots.float(), mean.float(), std.float(), torch.cat([*features, tie_score, is_varying], 2).float()


def _evaluate_raw_basis(x: Tensor, knots: Tensor, widths: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Return the basis values before whitening: (tasks, columns, BASIS_SIZE, rows)."""
    values = allocate_tensor(x, *x.shape[:2], BASIS_SIZE, x.shape[2])
    frequencies = math.pi * torch.arange(COSINE_FREQUENCIES.start, COSINE_FREQUENCIES.stop, device=x.device)[:, None]
    for columns, rows in _iterate_tiles(x):
        tile, inputs = values[:, columns, :, rows], x[:, columns, rows].nan_to_num(0)
        z = ((inputs - mean[:, columns]) / std[:, columns]).clamp_(-MAX_RAW_Z, MAX_RAW_Z)
        logits = (inputs[:, :, None] - knots[:, columns, :, None]).div_(widths[:, columns, :, None])
        rank = logits.clamp_(-MAX_SIGMOID_INPUT, MAX_SIGMOID_INPUT).sigmoid_().mean(2)
        tile[:, :, LINEAR_BASIS] = z * (z / SATURATION_Z).square_().square_().add_(1).rsqrt_().sqrt_()
        tile[:, :, 1] = torch.logit(RANK_MARGIN + (1 - 2 * RANK_MARGIN) * rank)
        tile[:, :, 2:-1] = (frequencies * rank[:, :, None]).cos_()
        tile[:, :, -1] = x[:, columns, rows].isnan()
    return values


def _compute_moments(values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the means of the raw basis `values`, and their covariance with missing entries set to the mean.

    Means are over the observed rows, except that of the missing-value indicator, which is over all rows.
    """
    is_missing = values[:, :, -1:]
    observed_weight = weight.addcmul(weight, is_missing, value=-1)
    means = (values @ observed_weight.mT) / observed_weight.sum(3, keepdim=True).clamp(min=1e-20)
    means[:, :, -1:] = is_missing @ weight.mT

    def compute_covariance(tile: Tensor, row_weight: Tensor) -> Tensor:
        centered = tile - means
        centered[:, :, :-1].mul_(1 - tile[:, :, -1:])
        return (centered * row_weight) @ centered.mT

    return means, sum_rows(compute_covariance, values, weight)


def _compute_whitening(covariance: Tensor, missing_fraction: Tensor, skew: Tensor, kurtosis: Tensor) -> Tensor:
    """Return the Gram-Schmidt whitening matrix, smoothest function first: (tasks, columns, BASIS_SIZE, BASIS_SIZE)."""
    observed_fraction = (1 - missing_fraction[..., None]).clamp(min=1e-6)
    covariance = covariance / observed_fraction
    inverse_std = (covariance.diagonal(dim1=2, dim2=3)[..., :2] + 1e-6).rsqrt()
    mixing = torch.eye(BASIS_SIZE, device=covariance.device).repeat(*covariance.shape[:2], 1, 1)
    # The linear function is the value itself for a normal column, and mixes in the rank for a non-normal one.
    rank_weight = MAX_RANK_WEIGHT * torch.tanh(skew**2 + (kurtosis - KURTOSIS_TOLERANCE).clamp(min=0))
    mixing[..., LINEAR_BASIS, :2] = inverse_std * torch.cat([1 - rank_weight, rank_weight], 2)
    mixing[..., 1, 0], mixing[..., 1, 1] = inverse_std[..., 0], -inverse_std[..., 1]
    mixing[..., -1, -1] = (missing_fraction[..., 0] > 0) * observed_fraction[..., 0, 0].sqrt()
    ridge = covariance.new_full((BASIS_SIZE,), MIN_NONLINEAR_VARIANCE)
    ridge[LINEAR_BASIS].fill_(MIN_LINEAR_VARIANCE)
    cholesky = torch.linalg.cholesky_ex(mixing @ covariance @ mixing.mT + ridge.diag()).L
    return torch.linalg.solve_triangular(cholesky, mixing, upper=False)
