"""The concordance index: the fraction of comparable pairs that a risk score orders correctly.

`compute_concordance` is the general form, and visits every pair. `compute_harrell_concordance` is its special case
without censoring weights, competing events or resamples, which sorting computes in O(n log**2 n).
"""

from collections.abc import Callable

import numpy as np

from survpfn.stats.follow_up import OutcomeArrays, get_case_weights

RISK_TIE_TOLERANCE = 1e-8  # risk scores that differ by no more are tied, and their pair counts one half
PAIRS_PER_BLOCK = 2**20
# Relative to the largest weight per case. A smaller total is the rounding error of weights that cancel.
MIN_RELATIVE_PAIR_WEIGHT = 1e-9


def compute_concordance(
    outcome: OutcomeArrays,
    risk: np.ndarray,
    case_indices: np.ndarray,
    censoring_weights: np.ndarray,
    bootstrap_weights: np.ndarray,
    compute_weights_before: Callable[[np.ndarray], np.ndarray] | None = None,
) -> np.ndarray:
    """Compare each case with the rows at risk at its event time, and with those that had an earlier competing event.

    Parameters
    ----------
    outcome : OutcomeArrays
        A pair is also weighted by the product of its two case weights.
    risk : ndarray of shape (..., rows)
    case_indices : ndarray of shape (cases,)
    censoring_weights : ndarray of shape (rows,)
        The inverse probability that each row is observed at its exit time.
    bootstrap_weights : ndarray of shape (rows, resamples)
        The multiplicity of each row in each resample.
    compute_weights_before : callable, optional
        Maps times to censoring weights of shape (times, rows). Required if these differ between rows at one time.

    Returns
    -------
    ndarray of shape (..., resamples)
        NaN where no pair is comparable.
    """
    dtype = np.float32 if bootstrap_weights.shape[1] > 1 else float  # matrix products dominate the bootstrap's cost
    relative_weights = get_case_weights(outcome) / get_case_weights(outcome).max(initial=1e-300)
    row_weights, risks = (bootstrap_weights * relative_weights[:, None]).astype(dtype), np.atleast_2d(risk)
    competing_event_mask = (outcome.event > 0) & ~np.isin(outcome.event, outcome.event[case_indices])
    concordant_weights, total_weight = np.zeros((len(risks), row_weights.shape[1])), np.zeros(row_weights.shape[1])
    for block in np.array_split(case_indices, len(case_indices) * len(row_weights) // PAIRS_PER_BLOCK + 1):
        event_time, event_weight = outcome.time[block, None], censoring_weights[block, None]
        is_at_risk = (outcome.time > event_time) | ((outcome.time == event_time) & (outcome.event == 0))
        is_at_risk &= (outcome.entry < event_time) | (outcome.entry == 0)
        control_weight = event_weight if compute_weights_before is None else compute_weights_before(outcome.time[block])
        pair_weights = is_at_risk * control_weight.astype(dtype)
        if competing_event_mask.any():
            pair_weights += (competing_event_mask & (outcome.time <= event_time)) * censoring_weights
        block_weights = event_weight * row_weights[block]
        total_weight += (block_weights * (pair_weights @ row_weights)).sum(0)
        for concordant_weight, scores in zip(concordant_weights, risks, strict=True):
            # 2 for a concordant pair, 1 for a tied one and 0 for a discordant one.
            points = (scores[block, None] - RISK_TIE_TOLERANCE > scores).view(np.int8) + (
                scores[block, None] + RISK_TIE_TOLERANCE >= scores
            )
            concordant_weight += (block_weights * ((pair_weights * points) @ row_weights)).sum(0) / 2
    return (concordant_weights / np.where(total_weight > 0, total_weight, np.nan)).reshape(*np.shape(risk)[:-1], -1)


def compute_harrell_concordance(outcome: OutcomeArrays, risk: np.ndarray) -> float:
    """Return Harrell's C of `risk` (rows,) for events of any cause, or NaN if no pair is comparable."""
    weight, event_mask = get_case_weights(outcome), outcome.event > 0
    event_times, is_truncated = outcome.time[event_mask], outcome.entry > 0
    bounds = np.stack(
        [risk[event_mask] - RISK_TIE_TOLERANCE, np.nextafter(risk[event_mask] + RISK_TIE_TOLERANCE, np.inf)]
    )
    # A row is a control for the cases before its exit. A copy with negative weight cancels it up to its entry.
    exit_times = np.where(event_mask, np.nextafter(outcome.time, -np.inf), outcome.time)
    last_times = np.append(exit_times, outcome.entry[is_truncated])
    order = np.argsort(-last_times)
    signed_weights = np.append(weight, -weight[is_truncated])[order]
    sorted_risks = np.append(risk, risk[is_truncated])[order]
    prefix_lengths = np.searchsorted(-last_times[order], -event_times, "right")
    event_weights = weight[event_mask]
    total_weight = event_weights @ np.append([0], np.cumsum(signed_weights))[prefix_lengths]
    concordant_weight = _sum_weights_below(sorted_risks, signed_weights, prefix_lengths, bounds).mean(0) @ event_weights
    has_pairs = total_weight > MIN_RELATIVE_PAIR_WEIGHT * event_weights.sum() * weight.max()
    return float(concordant_weight / total_weight) if has_pairs else np.nan


def _sum_weights_below(
    values: np.ndarray, weight: np.ndarray, prefix_lengths: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Return the total `weight` of `values[:prefix_length] < bound`, with the shape of `bounds` (2, cases).

    Each set bit of a prefix length selects one sorted block of a bottom-up merge sort.
    """
    size, sorted_values, totals = len(values), np.sort(values), np.zeros(bounds.shape)
    ranks, bound_ranks = np.searchsorted(sorted_values, values), np.searchsorted(sorted_values, bounds)
    order = np.arange(size)
    for bit in range(size.bit_length()):
        keys = (order >> bit) * size + ranks[order]
        merge_order = np.argsort(keys, kind="stable")
        order, keys = order[merge_order], keys[merge_order]
        has_bit, sums = (prefix_lengths >> bit) & 1 > 0, np.append([0], np.cumsum(weight[order]))
        block = (prefix_lengths[has_bit] >> bit) - 1
        totals[:, has_bit] += sums[np.searchsorted(keys, block * size + bound_ranks[:, has_bit])] - sums[block << bit]
    return totals
