"""Select the rows and columns of a large table that the leakage audit examines."""

import numpy as np
import pandas as pd

from survpfn.data.blocks import get_dtype_kinds, iter_block_slices, read_block
from survpfn.data.cohort.endpoints import OUTCOME_PREFIX
from survpfn.data.outcome import Outcome

MAX_AUDIT_ROWS_PER_STATUS = 2500  # a leak is as detectable in this many rows as in all
MAX_SCREENING_ROWS_PER_STATUS = 200
LEADING_COLUMN_COUNT = 150  # a gene expression table has its clinical columns among these, or else at the end
COLUMNS_PER_STATISTIC = 25


def sample_audit_rows(outcome: Outcome, max_rows_per_status: int = MAX_AUDIT_ROWS_PER_STATUS) -> np.ndarray:
    """Return sorted row indices, sampled separately from events and censored rows so that rare events are all kept."""
    rng = np.random.default_rng(0)
    strata = (np.flatnonzero(mask) for mask in (outcome.event > 0, outcome.event == 0))
    return np.sort(np.concatenate([rng.permutation(rows)[:max_rows_per_status] for rows in strata]))


def screen_leakage_candidates(x: pd.DataFrame, outcome: Outcome, rows: np.ndarray) -> np.ndarray:
    """Return the indices of the columns to audit: all, except that very many numeric columns are screened on `rows`."""
    is_numeric = get_dtype_kinds(x) == "f"
    numeric_indices = np.flatnonzero(is_numeric)
    if len(numeric_indices) <= 2 * LEADING_COLUMN_COUNT:
        return np.arange(x.shape[1])
    rows = rows[sample_audit_rows(outcome[rows], MAX_SCREENING_ROWS_PER_STATUS)]
    rows = rows[np.argsort(outcome.time[rows], kind="stable")]
    column_slices = iter_block_slices(len(numeric_indices), len(x))
    blocks = (read_block(x, numeric_indices[column_slice])[:, rows] for column_slice in column_slices)
    statistics = np.hstack([_compute_screening_statistics(block, outcome[rows]) for block in blocks])
    top_indices = numeric_indices[np.argsort(-statistics, axis=1)[:, :COLUMNS_PER_STATISTIC]]
    name_matches = [index for index, name in enumerate(x.columns.tolist()) if OUTCOME_PREFIX.search(name)]
    outer_indices = [*numeric_indices[:LEADING_COLUMN_COUNT], *numeric_indices[-COLUMNS_PER_STATISTIC:]]
    return np.unique(
        [*np.flatnonzero(~is_numeric), *outer_indices, *top_indices.ravel(), *name_matches[:LEADING_COLUMN_COUNT]]
    )


def _compute_screening_statistics(block: np.ndarray, outcome: Outcome) -> np.ndarray:
    """Return (statistics, columns), each larger for a likelier leak. `block` is (columns, rows), sorted by time."""
    events, censored = block[:, outcome.event > 0], block[:, outcome.event == 0]
    pair_count = min(events.shape[1], censored.shape[1])
    is_bounded_by_time = ~(block > outcome.time).any(1) & (block > outcome.time[0]).any(1)
    return np.stack(
        [
            _compute_trend_statistic(block),
            _compute_trend_statistic(events),
            _compute_sign_statistic(events[:, :pair_count], censored[:, :pair_count]),
            _compute_sign_statistic(np.isnan(events[:, :pair_count]), np.isnan(censored[:, :pair_count])),
            _compute_trend_statistic(np.isnan(block)),
            (block == outcome.time).sum(1),
            (block <= outcome.time).sum(1) * is_bounded_by_time,
        ]
    )


def _compute_trend_statistic(block: np.ndarray) -> np.ndarray:
    """Return the Cox-Stuart statistic of each column: a sign test of the first half of the rows against the second."""
    half = block.shape[1] // 2
    return _compute_sign_statistic(block[:, :half], block[:, half : 2 * half])


def _compute_sign_statistic(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return |n+ - n-| / sqrt(n+ + n- + 1), where n+ and n- count the pairs with `first` above and below `second`."""
    above, below = np.count_nonzero(first > second, axis=1), np.count_nonzero(first < second, axis=1)
    return np.abs(above - below) / np.sqrt(above + below + 1)
