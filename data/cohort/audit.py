"""Detect outcome leakage: covariates whose values depend on what happened during follow-up."""

from dataclasses import replace

import numpy as np
import pandas as pd

from survpfn.data.cells.dates import parse_compact_dates
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.cohort.endpoints import check_endpoint_flag, check_outcome_name, find_endpoint_times
from survpfn.data.cohort.leakage_screening import sample_audit_rows, screen_leakage_candidates
from survpfn.data.cohort.subjects import find_first_rows
from survpfn.data.outcome import Outcome
from survpfn.data.variables import to_float_array

MIN_ROWS = 8  # fewer cannot establish a pattern
MIN_CORRELATION_ROWS = 20  # with fewer rows and many columns, a high correlation can be a coincidence
MAX_RANK_CORRELATION = 0.97  # no baseline covariate reaches this
MAX_SMALL_SAMPLE_RANK_CORRELATION = 0.999  # applies below MIN_CORRELATION_ROWS
MAX_DIFFERENCE_CORRELATION = 0.98  # Pearson's, between the follow-up time and the difference of two columns
MAX_AUC_DEVIATION = 0.485  # from 0.5, for events against censored rows
MAX_SENSITIVITY_PLUS_SPECIFICITY = 1.94  # of the best classification of events by level
MAX_FLAG_LEVELS = 5  # counting missing as a level
MAX_ORIGIN_CANDIDATES = 10
MIN_EVENT_FRACTION = 0.25  # of all events, in a level that has only events
SIGNIFICANCE_LEVEL = 1e-8  # low enough for tens of thousands of columns


def find_outcome_leaks(x: pd.DataFrame, outcome: Outcome, origin: pd.Series | None) -> dict[str, str]:
    """Return the columns of `x` that appear to leak `outcome`, each with the reason.

    `origin` is each row's date at time 0, if known. Each `check_*` function returns a reason, or None.
    """
    outcome = replace(outcome, weight=None)
    rows = sample_audit_rows(outcome)
    x, outcome = x.iloc[rows, screen_leakage_candidates(x, outcome, rows)], outcome[rows]
    parsed_dates = {name: parse_compact_dates(values.to_numpy()) for name, values in x.select_dtypes(float).items()}
    x = x.assign(**{name: dates for name, dates in parsed_dates.items() if dates is not None})
    origin_days = None if origin is None else to_float_array(origin.iloc[rows], "date")

    # `numeric` has dates as days since 1970. `candidate_times` has them as days since `origin`, if that is known.
    leaks, numeric, candidate_times, candidate_flags = {}, {}, {}, {}
    for name, values in x.items():
        reason, is_date = None, values.dtype.kind == "M"
        if values.dtype.kind in "fMb":
            numeric[name] = to_float_array(values, "date" if is_date else "number")
            reason = _check_time_correlation(numeric[name], outcome) or _check_separation(numeric[name], outcome)
            if not is_date:
                candidate_times[name] = numeric[name]
            elif origin_days is not None:
                candidate_times[name] = numeric[name] - origin_days
        codes = pd.factorize(values)[0] + 1  # 0 is missing
        if codes.max() < MAX_FLAG_LEVELS:
            candidate_flags[name] = codes
        elif name in numeric:
            codes = np.minimum(codes, 1)  # a continuous column is reduced to missing or present
        reason = reason or _check_event_levels(codes, outcome) or _check_time_bins(codes, outcome)
        if reason := reason or check_outcome_name(name, is_date, codes, outcome):
            leaks[name] = reason

    date_columns = x.select_dtypes("datetime").columns
    time_leaks = find_endpoint_times(candidate_times, date_columns, outcome)
    leaks, endpoint_times = time_leaks | leaks, {name: candidate_times[name] for name in time_leaks}
    if origin_days is None:  # any date column may be the start of follow-up
        for origin_column in date_columns[:MAX_ORIGIN_CANDIDATES]:
            durations = {name: numeric[name] - numeric[origin_column] for name in date_columns if name not in leaks}
            for name, reason in find_endpoint_times(durations, (), outcome).items():
                leaks[name], endpoint_times[name] = f"measured from {origin_column!r}, {reason}", durations[name]
    for name, codes in candidate_flags.items():
        if name not in leaks and (reason := check_endpoint_flag(name, codes, endpoint_times, outcome)):
            leaks[name] = reason
    if origin is not None and origin_days is not None:
        numeric = {str(origin.name): origin_days} | numeric
    leaks = _find_difference_leaks(numeric, outcome) | leaks
    return {name: leaks[name] for name in x.columns if name in leaks}


def find_history_leaks(cohort: Cohort, origin: pd.Series | None, has_multiple_events: bool) -> dict[str, str]:
    """Return the leaks in each subject's first row. Later rows may legitimately depend on earlier outcomes.

    That row is checked against the outcome of the subject's last row, and with `has_multiple_events` also against its
    own outcome and the subject's event count.
    """
    baseline_rows, last_rows = (find_first_rows(cohort.subject, sign * cohort.entry) for sign in (1, -1))
    x, origin = cohort.x.iloc[baseline_rows], None if origin is None else origin.iloc[baseline_rows]
    leaks: dict[str, str] = {}
    for rows in (last_rows, baseline_rows) if has_multiple_events else (last_rows,):
        leaks |= find_outcome_leaks(x, replace(cohort.outcome[rows], entry=np.zeros(len(rows))), origin)
    if has_multiple_events and len(x) >= MIN_CORRELATION_ROWS:
        event_counts = np.bincount(cohort.subject, cohort.outcome.event == 1)
        for name, values in x.select_dtypes(float).items():
            is_present = values.notna().to_numpy()
            if _compute_spearman(values.to_numpy()[is_present], event_counts[is_present]) > MAX_RANK_CORRELATION:
                leaks[name] = "it is almost perfectly correlated with the subject's number of events"
    return leaks


def _compute_spearman(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's rank correlation, or 0 for a constant input or fewer than `MIN_ROWS` values."""
    if len(first) < MIN_ROWS or np.ptp(first) == 0 or np.ptp(second) == 0:
        return 0
    return float(np.corrcoef(_compute_doubled_midranks(first), _compute_doubled_midranks(second))[0, 1])


def _compute_doubled_midranks(values: np.ndarray) -> np.ndarray:
    sorted_values = np.sort(values)
    return np.searchsorted(sorted_values, values) + np.searchsorted(sorted_values, values, "right")


def _check_time_correlation(values: np.ndarray, outcome: Outcome) -> str | None:
    """Detect `values` that are a monotonic function of the exit time, or of the time at risk."""
    is_present = ~np.isnan(values)
    values, outcome = values[is_present], outcome[is_present]
    has_event = outcome.event > 0
    event_threshold, overall_threshold = (
        MAX_RANK_CORRELATION if count >= MIN_CORRELATION_ROWS else MAX_SMALL_SAMPLE_RANK_CORRELATION
        for count in (has_event.sum(), len(values))
    )
    for time in (outcome.time, outcome.time - outcome.entry) if outcome.is_left_truncated else (outcome.time,):
        # The enrolment date may determine censoring times, so a negative correlation counts among events only.
        event_correlation = abs(_compute_spearman(values[has_event], time[has_event]))
        if event_correlation > event_threshold or _compute_spearman(values, time) > overall_threshold:
            return "it is almost perfectly correlated with the follow-up time"
        if len(np.unique(values)) >= 4 and _is_nondecreasing_in_time(values, time):
            return "it is a rounded or binned follow-up time"
    return None


def _is_nondecreasing_in_time(values: np.ndarray, time: np.ndarray) -> bool:
    is_nondecreasing = bool((np.diff(values[np.lexsort((values, time))]) >= 0).all())
    return len(values) >= MIN_CORRELATION_ROWS and is_nondecreasing and np.ptp(time) > 0


def _check_separation(values: np.ndarray, outcome: Outcome) -> str | None:
    """Detect `values` whose AUC for events against censored rows is nearly 0 or 1."""
    is_present = ~np.isnan(values)
    values, has_event = values[is_present], outcome.event[is_present] > 0
    cases, controls = values[has_event], np.sort(values[~has_event])
    if min(len(cases), len(controls)) < MIN_ROWS:
        return None
    auc = (np.searchsorted(controls, cases) + np.searchsorted(controls, cases, "right")).mean() / 2 / len(controls)
    return "it separates events from censored rows" if abs(auc - 0.5) > MAX_AUC_DEVIATION else None


def _check_event_levels(codes: np.ndarray, outcome: Outcome) -> str | None:
    """Detect level `codes` that determine which rows have an event, or a competing event."""
    level_sizes = np.bincount(codes)
    codes = np.where(level_sizes[codes] < 3, len(level_sizes), codes)  # pooled, as rare levels match by coincidence
    has_event, level_sizes = outcome.event > 0, np.bincount(codes)
    for is_case in [has_event] + [outcome.event == cause for cause in outcome.causes if cause > 1]:
        counts = np.stack([np.bincount(codes, mask) for mask in (is_case, ~is_case)])
        if counts.sum(1).min() < MIN_ROWS:
            continue
        if (counts / counts.sum(1, keepdims=True)).max(0).sum() > MAX_SENSITIVITY_PLUS_SPECIFICITY:
            return "its levels or its missing values match the event column"
    # A level with only events, such as being outside a case-cohort study's subcohort. A small one may just be lethal.
    is_large = level_sizes > MIN_EVENT_FRACTION * has_event.sum()
    event_only_sizes = level_sizes * (np.bincount(codes, has_event) == level_sizes) * is_large
    is_nonmodal = codes != level_sizes.argmax()
    event_only_count = max(event_only_sizes.max(), is_nonmodal.sum() * has_event[is_nonmodal].all())
    if has_event.mean() ** event_only_count < SIGNIFICANCE_LEVEL:
        return "some of its values occur only in rows with an event"
    return None


def _check_time_bins(codes: np.ndarray, outcome: Outcome) -> str | None:
    """Detect level `codes` that each form one run in order of time. Start-stop rows may legitimately name a period."""
    level_sizes, codes_by_time = np.bincount(codes), codes[np.lexsort((codes, outcome.time))]
    run_count = np.count_nonzero(np.diff(codes_by_time)) + 1
    has_enough_rows = (level_sizes >= MIN_ROWS).sum() > 1 and len(np.unique(outcome.time)) >= MIN_CORRELATION_ROWS
    if has_enough_rows and not outcome.is_left_truncated and run_count == np.count_nonzero(level_sizes):
        return "its levels or its missing values are ranges of the follow-up time"
    return None


def _find_difference_leaks(numeric: dict[str, np.ndarray], outcome: Outcome) -> dict[str, str]:
    """Return the columns that give the time at risk when another is subtracted, such as age at death minus age."""
    names = [name for name, values in numeric.items() if np.isnan(values).mean() < 0.5]
    if len(names) < 2:
        return {}
    table, time = np.stack([numeric[name] for name in names]), outcome.time - outcome.entry
    is_present = (~np.isnan(table)).astype(float)
    table, time = np.nan_to_num(table - np.nanmean(table, 1, keepdims=True)), time - time.mean()

    def sum_differences(weights: np.ndarray | float) -> np.ndarray:
        """Return (minuend, subtrahend): the weighted sum of the difference over the rows that have both columns."""
        sums = (table * weights) @ is_present.T
        return sums - sums.T

    # Pearson's correlation between `time` and every pairwise difference, from sums over pairwise complete rows.
    with np.errstate(all="ignore"):
        row_counts, difference_sums = is_present @ is_present.T, sum_differences(1)
        time_sums, squares = (is_present * time) @ is_present.T, table**2 @ is_present.T
        difference_scatter = squares + squares.T - 2 * table @ table.T - difference_sums**2 / row_counts
        time_scatter = (is_present * time**2) @ is_present.T - time_sums**2 / row_counts
        cross_scatter = sum_differences(time) - difference_sums * time_sums / row_counts
        correlation = cross_scatter / np.sqrt(difference_scatter * time_scatter)
    has_variance = (difference_scatter > 1e-10 * squares) & (time_scatter > 1e-10 * time @ time)
    correlation = np.where((row_counts >= MIN_CORRELATION_ROWS) & has_variance, correlation, 0)
    leaks = {}
    for minuend, correlations in zip(names, correlation, strict=True):
        subtrahend = names[correlations.argmax()]
        if correlations.max() > MAX_DIFFERENCE_CORRELATION and not _check_time_correlation(
            numeric[subtrahend], outcome
        ):
            leaks[minuend] = f"subtracting {subtrahend!r} from it gives the follow-up time"
    return leaks
