"""A canonical row order, which makes the report independent of the order of a file's rows.

Folds, bootstrap resamples, tie breaking and subsampling all assign seeded random numbers by position.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from survpfn.data.cohort.assemble import CohortFile
from survpfn.stats.follow_up import get_case_weights


def sort_cohort(source: CohortFile, extra_columns: Sequence[str] = ()) -> CohortFile:
    """Return `source` with its rows, subject codes and group codes ordered by content.

    `extra_columns` names the other columns that the report reads. Subjects that still tie are interchangeable.
    """
    cohort, outcome = source.cohort, source.cohort.outcome
    tables = [cohort.x] if source.target is None else [source.target, cohort.x]
    row_rank = _rank_rows(
        [
            *map(pd.Series, (outcome.time, outcome.event, outcome.entry, get_case_weights(outcome))),
            *(values for table in tables for _, values in table.items()),
            *map(source.read_column, filter(None, (*extra_columns, source.options.start))),
        ]
    )
    group = _rank_clusters(source.group, row_rank)
    subject = _rank_clusters(cohort.subject, _rank_rows([pd.Series(row_rank), pd.Series(group)]))
    # Only the file gives the sequence of a subject's transitions at one time, and the sort is stable.
    tie_breaker = row_rank * (not source.design_reader.multiple_events_per_subject)
    order = np.lexsort((tie_breaker, outcome.time, outcome.entry, subject))
    return replace(source, cohort=replace(cohort, subject=subject), group=group).select_rows(order)


def _rank_rows(columns: Iterable[pd.Series]) -> np.ndarray:
    """Return the dense lexicographic rank of each row."""
    rank = np.zeros(1, np.int64)
    for values in columns:
        # The order of a categorical's levels may be that of their first occurrence.
        codes = pd.factorize(values if values.dtype.kind in "biufmM" else values.astype(str), sort=True)[0] + 1
        rank = np.unique(rank * (len(codes) + 1) + codes, return_inverse=True)[1]
        if rank.max() == len(rank) - 1:
            break
    return rank


def _rank_clusters(cluster: np.ndarray, row_rank: np.ndarray) -> np.ndarray:
    """Return new codes from 0 for `cluster`, which depend only on the multiset of `row_rank` in each cluster."""
    labels, cluster = np.unique(cluster, return_inverse=True)
    min_rank, checksum = np.full(len(labels), len(row_rank)), np.zeros(len(labels), np.uint64)
    np.minimum.at(min_rank, cluster, row_rank)
    np.add.at(checksum, cluster, pd.util.hash_array(row_rank))
    return np.argsort(np.lexsort((checksum, min_rank)))[cluster]
