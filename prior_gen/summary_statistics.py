"""Summary statistics of one cohort, computed identically for synthetic and real cohorts so that they are comparable."""

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from survpfn.model.additive_cox.time_transform import NelsonAalenTransform

STATISTIC_DESCRIPTIONS = {
    "rows": "context rows",
    "columns": "counting one per level",
    "censored": "share of rows",
    "missing": "share of cells",
    "discrete": "share of columns with two values",
    "tied": "share of events at a shared time",
    "signal": "leave-one-out correlation of a ridge fit with the residuals",
    "sparsity": "the strongest column's share of all squared scores",
    "correlation": "root mean square between columns",
    "hazard_shape": "log of late over early hazard",
    "non_proportionality": "excess variance of scores for effects that drift",
}
MAX_SAMPLED_ROWS, MAX_SAMPLED_COLUMNS = 1500, 400
MIN_EVENT_COUNT = 8


def compute_summary_statistics(
    x: np.ndarray, entry: np.ndarray, time: np.ndarray, event: np.ndarray
) -> dict[str, float]:
    """Return the statistics in `STATISTIC_DESCRIPTIONS` for `x` (columns, rows) and its outcome arrays (rows,).

    Statistics of the hazard and of the effects are omitted with fewer than `MIN_EVENT_COUNT` events.
    """
    _, tie_sizes = np.unique(time[event], return_counts=True)
    statistics = {"rows": len(time), "columns": len(x), "censored": 1 - event.mean(), "missing": np.isnan(x).mean()}
    rng = np.random.default_rng(0)
    row_indices = rng.permutation(len(time))[:MAX_SAMPLED_ROWS]
    x = x[rng.permutation(len(x))[:MAX_SAMPLED_COLUMNS]][:, row_indices].astype(float)
    statistics["discrete"] = np.mean([len(np.unique(column[~np.isnan(column)])) == 2 for column in x])
    if event[row_indices].sum() < MIN_EVENT_COUNT:
        return statistics
    transform = NelsonAalenTransform.fit(entry, time, event)
    midpoint = (time[event].max() + entry.min()) / 2
    early_hazard, total_hazard = transform(np.array([midpoint, time[event].max()]))
    statistics |= {
        "tied": tie_sizes[tie_sizes > 1].sum() / tie_sizes.sum(),
        "hazard_shape": np.log((total_hazard - early_hazard + 0.01) / (early_hazard + 0.01)),
    }

    observed_counts = (~np.isnan(x)).sum(1, keepdims=True)
    normal_scores = np.nan_to_num(ndtri(rankdata(x, axis=1, nan_policy="omit") / (1 + observed_counts)))
    normal_scores = normal_scores[normal_scores.std(1) > 1e-9]
    if not len(normal_scores):
        return statistics
    normal_scores = (normal_scores - normal_scores.mean(1, keepdims=True)) / normal_scores.std(1, keepdims=True)
    start, stop = transform(entry[row_indices]), np.mean(transform.get_exit_bounds(time, event), 0)[row_indices]
    return statistics | _compute_effect_statistics(normal_scores, start, stop, event[row_indices])


def _compute_effect_statistics(
    x: np.ndarray, start: np.ndarray, stop: np.ndarray, event: np.ndarray
) -> dict[str, float]:
    """Regress the null martingale residuals on `x`. `start` and `stop` are on the cumulative hazard scale."""
    column_count, row_count = x.shape
    residual = event - (stop - start)
    residual = (residual - residual.mean()) / (residual.std() + 1e-12)
    gram, squared_scores = x @ x.T, (x @ residual) ** 2
    ridge_operator = np.linalg.solve(gram + 10 * column_count * np.eye(column_count), x)
    leverage, fitted = (ridge_operator * x).sum(0), (ridge_operator @ residual) @ x
    leave_one_out_fit = (fitted - leverage * residual) / (1 - leverage)
    split_time = np.median(stop[event])
    early_residual = event * (stop <= split_time) - (np.minimum(stop, split_time) - np.minimum(start, split_time))
    time_contrast = 2 * early_residual - (event - (stop - start))  # early residual minus late residual
    time_contrast = (time_contrast - time_contrast.mean()) / (time_contrast.std() + 1e-12)
    statistics = {
        "signal": np.corrcoef(leave_one_out_fit, residual)[0, 1] if leave_one_out_fit.std() > 0 else 0,
        "sparsity": squared_scores.max() / (squared_scores.sum() + 1e-12),
        "non_proportionality": np.mean((x @ time_contrast) ** 2) / row_count - 1,
    }
    if column_count > 1:
        off_diagonal_squares = max(0, ((gram / row_count) ** 2).sum() - column_count)
        statistics["correlation"] = np.sqrt(off_diagonal_squares / (column_count * (column_count - 1)))
    return statistics
