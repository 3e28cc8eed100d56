"""Recurrent events: each of a subject's rows ends in a recurrence, a terminal event or censoring."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, override

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cells.text import format_list, normalize_column_name
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.endpoints import BASELINE_NAME, FLAG_SIGNIFICANCE_LEVEL
from survpfn.data.cohort.follow_up import TimeScale
from survpfn.data.cohort.options import CohortOptions, format_cli_option
from survpfn.data.cohort.outcomes import ObservedOutcome, infer_entry_times, read_event_times
from survpfn.data.cohort.status import DEATH_LABELS, EventStatus, read_flag
from survpfn.data.cohort.subjects import find_consecutive_rows, read_subject_codes
from survpfn.data.designs.reader import DesignReader
from survpfn.data.outcome import Outcome
from survpfn.stats.recurrent import RECURRENCE, TERMINAL

MAX_SEARCHED_COLUMNS = 200
TIE_SEPARATION = 1e-9  # relative to the time: below any recorded precision, and far above floating-point error


class RecurrentReader(DesignReader):
    multiple_rows_per_subject = True
    multiple_events_per_subject = True
    unsupported_options = ("case_weight",)

    @override
    def validate_outcome_options(self, options: CohortOptions) -> None:
        if options.terminal_event and options.competing:
            raise InputError("--terminal-event and --competing both name the terminal event. Remove one of them.")
        options.validate_time_options()

    @override
    def read_outcome(
        self, scale: TimeScale, options: CohortOptions, reference_status: EventStatus | None
    ) -> ObservedOutcome:
        """Return the outcome, with a `target` that marks the rows ending in a --terminal-event, for `split_rows`."""
        reader = scale.reader
        observed = read_event_times(scale, options, reference_status, allow_zero_duration=True)
        outcome, status = infer_entry_times(reader, options, observed.outcome), observed.status
        is_terminal = np.zeros(len(outcome), bool)
        if options.terminal_event:
            is_terminal = _read_terminal_flags(reader, options, ObservedOutcome(outcome, status))
            status = replace(status, labels=status.labels | {TERMINAL: []})
        return ObservedOutcome(outcome, status, pd.DataFrame({"is_terminal": is_terminal}, reader.table.cells.index))

    @override
    def validate_unused_columns(
        self,
        reader: ColumnReader,
        options: CohortOptions,
        cohort: Cohort,
        observed: ObservedOutcome,
        has_outcome: np.ndarray,
        exempt_columns: Collection[str | None],
    ) -> None:
        """Raise for a flag that is named like a death, or that is set only in the subjects' last rows."""
        if TERMINAL in observed.status.labels:
            return
        is_last = _get_last_row_mask(cohort.subject, cohort.outcome)
        has_several_rows = np.bincount(cohort.subject)[cohort.subject] > 1
        for name in reader.table.cells.columns[:MAX_SEARCHED_COLUMNS]:
            if name in exempt_columns or (flag := read_flag(reader, name)) is None:
                continue
            is_set, words = flag[has_outcome] == 1, normalize_column_name(name)
            has_death_name = DEATH_LABELS & set(words.split()) and not BASELINE_NAME.search(words)
            # Within a subject that has several rows, a covariate is set in the last one with a chance of at most 1/2.
            is_final = is_last[is_set].all() and 0.5 ** (is_set & has_several_rows).sum() < FLAG_SIGNIFICANCE_LEVEL
            if has_death_name or (is_final and not is_set[is_last].all()):
                raise InputError(
                    f"Column {name!r} appears to mark an event that ends follow-up, such as death. Treating it as "
                    f"censoring would overstate the mean count. Pass {format_cli_option('terminal_event', name)}. "
                    f"If it marks censoring, pass {format_cli_option('drop', name)}."
                )

    @override
    def split_rows(self, observed: ObservedOutcome, subject: np.ndarray) -> tuple[np.ndarray, ObservedOutcome]:
        """Give a terminal event its own row if it coincides with a recurrence, and separate a subject's tied times."""
        assert observed.target is not None
        is_terminal = observed.target["is_terminal"].to_numpy()
        rows = np.repeat(np.arange(len(subject)), 1 + (is_terminal & (observed.outcome.event == RECURRENCE)))
        outcome, row_numbers = observed.outcome[rows], observed.target.index[rows]
        is_added, is_last_part = np.append(False, np.diff(rows) == 0), np.append(np.diff(rows) > 0, True)
        event = np.where(is_terminal[rows] & is_last_part, TERMINAL, outcome.event)
        outcome = Outcome(np.where(is_added, outcome.time, outcome.entry), outcome.time, event)
        outcome = _separate_tied_times(outcome, subject[rows], row_numbers)
        # The estimator rejects the codes 1 and 2 without 0 as ambiguous, and reads any code above 1 as terminal.
        target_event = event if 0 in event else np.where(event == TERMINAL, TERMINAL + 1, event)
        target = pd.DataFrame({"event": target_event, "time": outcome.time}, row_numbers)
        return rows, ObservedOutcome(outcome, replace(observed.status, event=event), target)

    @override
    def get_fit_arguments(self, cohort: Cohort, options: CohortOptions) -> dict[str, Any]:
        return ({"entry": cohort.entry} if options.entry else {}) | {"subject": cohort.subject}

    @override
    def describe_outcome(self, observed: ObservedOutcome, event_column: str) -> list[str]:
        return observed.format_event_counts(event_column, "terminal events")


def _get_last_row_mask(subject: np.ndarray, outcome: Outcome) -> np.ndarray:
    is_last = np.ones(len(subject), bool)
    is_last[find_consecutive_rows(subject, outcome.time, outcome.entry)[0]] = False
    return is_last


def _read_terminal_flags(reader: ColumnReader, options: CohortOptions, observed: ObservedOutcome) -> np.ndarray:
    """Return the mask of the rows that end in the terminal event. A subject's last row is flagged, or all are."""
    column = reader.table.require_column(str(options.terminal_event))
    if (flag := read_flag(reader, column)) is None:
        raise InputError(
            f"--terminal-event requires a column of 0/1, yes/no or alive/dead with at least one event, but {column!r} "
            f"contains {format_list(reader.read_text(column).unique(), 8)}. Recode it."
        )
    subject, is_set = read_subject_codes(reader, str(options.id)), flag == 1
    is_last = _get_last_row_mask(subject, observed.outcome)
    is_set_throughout = (np.bincount(subject, ~is_set) == 0)[subject]
    reader.raise_if_invalid(
        column, is_set & ~is_last & ~is_set_throughout, "is a terminal event before the subject's last row"
    )
    reader.raise_if_invalid(
        column, is_set & is_last & ~observed.has_outcome, "is a terminal event in a row without a time or status"
    )
    if 0 in flag:  # otherwise, an empty cell means no terminal event
        reader.raise_if_invalid(column, (flag < 0) & is_last, "is missing in a subject's last row", "Fill it in.")
    return is_set & is_last


def _separate_tied_times(outcome: Outcome, subject: np.ndarray, row_numbers: pd.Index) -> Outcome:
    """End each row just before its subject's next row if that has length 0, so that each event has a risk interval."""
    earlier, later = find_consecutive_rows(subject, outcome.time, outcome.entry)
    is_tied = (outcome.time[earlier] == outcome.time[later]) & (outcome.entry[later] == outcome.time[later])
    earlier, later = earlier[is_tied], later[is_tied]
    is_recurrence = outcome.event == RECURRENCE
    is_repeat = is_recurrence[earlier] & is_recurrence[later]
    if is_repeat.any() and 2 * is_repeat.sum() >= is_recurrence.sum():
        raise InputError(
            f"{is_repeat.sum():,} of the {is_recurrence.sum():,} events repeat the time of their subject's previous "
            f"event, as if the file were duplicated: rows {format_list(row_numbers[later[is_repeat]], 5)}. Remove the "
            "duplicates."
        )
    entry, time = outcome.entry.copy(), outcome.time.copy()
    for row, next_row in zip(earlier[::-1], later[::-1], strict=True):
        time[row] = entry[next_row] = time[next_row] * (1 - TIE_SEPARATION)
    return replace(outcome, entry=entry, time=time)


READER = RecurrentReader()
