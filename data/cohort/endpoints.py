"""Detect other endpoints and post-baseline events among the covariates, by their values and by their names."""

import re
from collections.abc import Collection, Mapping
from typing import Literal

import numpy as np
from scipy.stats import chi2_contingency

from survpfn.data.cells.text import normalize_column_name
from survpfn.data.outcome import Outcome

ENDPOINT_WORDS = r"os|pfs|dfs|dss|rfs|efs|dfi|pfi|ttp|dmfs"
EVENT_WORDS = r"death|dth|died|dead|deceased|relapsed?|recur(red|rence)?|progress(ed|ion)|cens(or(ed|ing)?)?|cnsr"
TIME_WORDS = r"time|days?|weeks?|months?|mos?|years?|yrs?|date|dt"
FLAG_WORDS = r"status|stat|event|flag|fl|ind|cnsr|cens(or)?"
# The *_NAME patterns are matched against a column name's words, in lower case and separated by single spaces.
OUTCOME_NAME = re.compile(
    rf"\b({ENDPOINT_WORDS}|(overall|free|specific) survival) ?({TIME_WORDS}|{FLAG_WORDS})\b"
    r"|vital status|cause of death|death cause"
    rf"|\b({TIME_WORDS}) (to|of) ({EVENT_WORDS}|last (known|follow|contact)|new tumou?r)"
    rf"|\b({EVENT_WORDS}) ?({TIME_WORDS}|{FLAG_WORDS})$|^(cnsr|dthfl|evntdesc|cnsdtdsc)\b"
    rf"|^(?!os$)({ENDPOINT_WORDS}|{EVENT_WORDS})$"  # "os" alone can be an operating system
)
STATUS_NAME = re.compile(rf"({FLAG_WORDS}|censored|delta) ?\d?")
AMBIGUOUS_OUTCOME_NAME = re.compile(
    rf"^(os|status ?\d?)$|\b({EVENT_WORDS}|event|outcome|response)\b"
    r"|\b(tumou?r|cancer|neoplasm|follow ?up|current|final|last|latest|discharge|exit) status\b"
    r"|\bstatus (at )?(last|end|follow|discharge|exit)"
)
BASELINE_NAME = re.compile(
    r"\b(prior|prev\w*|past|before|since|history|hx|family|father|mother|base\w*|pre|risk|score)\b"
)
FOLLOW_UP_DATE_NAME = re.compile(r"death|died|dod|dth|last|follow|relapse|recur|progress|event|exit|censor|\bend")
STATA_OUTCOME_COLUMNS = ("_t", "_d", "_t0")  # created by stset
# A fast filter on unprocessed names, for tables with very many columns.
OUTCOME_PREFIX = re.compile(rf"(?i)^(_[td]0?$|{ENDPOINT_WORDS}|{EVENT_WORDS}|days|time|vital)")
TIME_UNIT_RATIOS = (7, 12, 365.25 / 12, 365.25)  # between days, weeks, months and years

MIN_ROWS = 8  # fewer cannot establish a pattern
LOG_RATIO_TOLERANCE = 0.01  # for two times to be equal; allows for rounding in another unit
MIN_EQUAL_TIME_FRACTION = 0.2
MAX_TIE_RATIO = 3  # observed to expected ties; a strong covariate on the scale of the times exceeds 1, but not this
MAX_VIOLATION_FRACTION = 0.03  # real files violate a constraint in a few rows
# Less strict than the audit's other tests, because the column's name or a related time is already evidence.
FLAG_SIGNIFICANCE_LEVEL, NAME_SIGNIFICANCE_LEVEL = 1e-4, 1e-2
MIN_FLAG_ASSOCIATION = 0.6  # Cramer's V with an earlier endpoint; a hazard ratio of 4 gives at most 0.5


def find_endpoint_times(
    columns: Mapping[str, np.ndarray], date_columns: Collection[str], outcome: Outcome
) -> dict[str, str]:
    """Return the `columns` that appear to be times of events during follow-up, each with the reason.

    The values of `date_columns` must be days since the start of follow-up.
    """

    def check_columns(high_sensitivity: bool) -> dict[str, str]:
        return {
            name: reason
            for name, values in columns.items()
            if (reason := _check_endpoint_time(name, values, outcome, name in date_columns, high_sensitivity))
        }

    # A file with one such column tends to have more, so a first detection triggers a more sensitive pass.
    return check_columns(high_sensitivity=False) and check_columns(high_sensitivity=True)


def _check_endpoint_time(
    name: str, values: np.ndarray, outcome: Outcome, is_date: bool, high_sensitivity: bool
) -> str | None:
    is_present, has_time_name = ~np.isnan(values), is_date or bool(re.search(TIME_WORDS, normalize_column_name(name)))
    values, time = values[is_present], outcome.time[is_present]
    # An early event is missing in rows with short follow-up, but so is a test that the sickest patients could not take.
    # The rows with a missing value are therefore compared only if there is other evidence.
    reference_times = np.sort(outcome.time if has_time_name or high_sensitivity else time)
    if is_date and 2 * (values >= outcome.entry[is_present] + 1).sum() > len(values):
        return "most of its dates are after the start of follow-up"
    if len(np.unique(values)) < MIN_ROWS:
        return None

    def compute_expected_exceedances(candidates: np.ndarray, side: Literal["left", "right"] = "left") -> float:
        """Return the expected number of `candidates` above (for "right", at or above) a random row's time."""
        return np.searchsorted(reference_times, candidates, side).sum() / len(reference_times)

    is_mostly_equal = _count_proportional_rows(values, time) >= max(MIN_ROWS, MIN_EQUAL_TIME_FRACTION * len(values))
    tie_count = len(np.unique(time[values == time]))
    expected_ties = compute_expected_exceedances(values, "right") - compute_expected_exceedances(values)
    if is_mostly_equal or tie_count > MIN_ROWS + MAX_TIE_RATIO * expected_ties:
        return "it equals the follow-up time in many rows, like the time of another endpoint"
    if outcome.is_left_truncated or (values < 0).mean() > MAX_VIOLATION_FRACTION:
        return None
    unit_ratios = [*TIME_UNIT_RATIOS, *np.reciprocal(TIME_UNIT_RATIOS)] if has_time_name else []
    for ratio in (1, *unit_ratios):
        expected_count = compute_expected_exceedances(values * ratio)
        if expected_count > MIN_ROWS and (values * ratio > time).sum() <= MAX_VIOLATION_FRACTION * expected_count:
            return "it is bounded by the follow-up time, like the time of an event during follow-up"
    return None


def _compute_centered_log_ratios(values: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return log(values / time) minus its mode, which is 0 where the two are the same time in different units."""
    with np.errstate(all="ignore"):
        log_ratios = np.log(values / time)
    finite = np.sort(log_ratios[np.isfinite(log_ratios)])
    window_counts = np.searchsorted(finite, finite + 2 * LOG_RATIO_TOLERANCE) - np.arange(len(finite))
    return log_ratios - (finite[window_counts.argmax()] + LOG_RATIO_TOLERANCE if len(finite) else 0)


def _count_proportional_rows(values: np.ndarray, time: np.ndarray) -> int:
    """Return the number of rows in which `values` equals `time` in some unit.

    The result is 0 unless those times vary, since a fixed dose and a fixed censoring time also have a constant ratio.
    """
    matched_times = time[np.abs(_compute_centered_log_ratios(values, time)) < 1.001 * LOG_RATIO_TOLERANCE]
    distinct = np.unique(matched_times)
    has_spread = len(distinct) >= MIN_ROWS and distinct[-len(distinct) // 10] > 1.5 * distinct[len(distinct) // 10]
    return len(matched_times) if has_spread else 0


def check_endpoint_flag(
    name: str, codes: np.ndarray, endpoint_times: Mapping[str, np.ndarray], outcome: Outcome
) -> str | None:
    """Return a reason if the level `codes` appear to be the event indicator of one of `endpoint_times`."""
    for time_column, values in endpoint_times.items():
        log_ratios = _compute_centered_log_ratios(values, outcome.time)
        # Each mask can determine such an indicator: a relapse before the end of follow-up sets it, and a death is
        # always an event of a composite endpoint.
        determining_masks = (
            log_ratios < -5 * LOG_RATIO_TOLERANCE,
            log_ratios > 5 * LOG_RATIO_TOLERANCE,
            ~np.isnan(values),
            outcome.event > 0,
            outcome.event == 0,
        )
        stem, time_stem = _extract_name_stem(name), _extract_name_stem(time_column)
        if (
            (time_stem and stem in (time_stem, f"{time_stem}i"))
            or any(_is_constant_within(mask, codes) for mask in determining_masks)
            # The other endpoint may also be censored early, at the last examination.
            or _is_strongly_associated(determining_masks[0], codes)
        ):
            return f"it appears to be the event indicator for {time_column!r}"
    return None


def _extract_name_stem(name: str) -> str:
    """Return "pfs" for both "PFS_MONTHS" and "PFS_STATUS"."""
    return re.sub(rf"{FLAG_WORDS}|{TIME_WORDS}|\b(to|of)\b| ", "", normalize_column_name(name))


def _is_constant_within(mask: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether nearly all rows in `mask` have the same code, and that is improbable under independence."""
    counts = np.bincount(codes[mask], minlength=1)
    prevalence, violation_count = (codes == counts.argmax()).mean(), mask.sum() - counts.max()
    is_constant = violation_count <= MAX_VIOLATION_FRACTION * mask.sum() * (1 - prevalence)
    return bool(is_constant and prevalence ** counts.max() < FLAG_SIGNIFICANCE_LEVEL)


def _is_strongly_associated(mask: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether Cramer's V between `mask` and `codes` is significant, and exceeds `MIN_FLAG_ASSOCIATION`."""
    counts = np.stack([np.bincount(codes, rows) for rows in (mask, ~mask)])
    if counts.sum(1).min() < MIN_ROWS:
        return False
    test = chi2_contingency(counts[:, counts.any(0)])
    return bool(test.pvalue < FLAG_SIGNIFICANCE_LEVEL and test.statistic > MIN_FLAG_ASSOCIATION**2 * len(codes))


def check_outcome_name(name: str, is_date: bool, codes: np.ndarray, outcome: Outcome) -> str | None:
    """Return a reason if `name` is that of an outcome.

    An ambiguous name, such as "local relapse", counts only if the level `codes` are associated with the event.
    """
    words = normalize_column_name(name)
    if is_date and FOLLOW_UP_DATE_NAME.search(words):
        return "it is named like a date during follow-up"
    if BASELINE_NAME.search(words):
        return None
    if name in STATA_OUTCOME_COLUMNS or OUTCOME_NAME.search(words):
        return "it is named like the time or status of an endpoint"
    if AMBIGUOUS_OUTCOME_NAME.search(words):
        counts = np.stack([np.bincount(codes, mask) for mask in (outcome.event > 0, outcome.event == 0)])
        if counts.any(1).all() and chi2_contingency(counts[:, counts.any(0)]).pvalue < NAME_SIGNIFICANCE_LEVEL:
            return "it is named like an outcome, and is associated with the event"
    return None
