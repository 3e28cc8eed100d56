"""Multi-state data: one row per sojourn, with its state (--from) and the next state (--event)."""

from dataclasses import replace
from typing import Any, override

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cells.text import format_list, normalize_column_name
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.cohort.endpoints import STATUS_NAME
from survpfn.data.cohort.follow_up import TimeScale, merge_rounding_errors, read_entry_times, read_exit_times
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.cohort.outcomes import ObservedOutcome, infer_entry_times
from survpfn.data.cohort.repeated_rows import encode_distinct_rows
from survpfn.data.cohort.status import EventStatus, read_flag, read_state_labels
from survpfn.data.cohort.subjects import read_subject_codes
from survpfn.data.designs.reader import DesignReader, RowSelection
from survpfn.data.outcome import Outcome


class MultiStateReader(DesignReader):
    multiple_rows_per_subject = True
    multiple_events_per_subject = True
    unsupported_options = ("case_weight", "event_is", "competing")

    @override
    def validate_outcome_options(self, options: CohortOptions) -> None:
        if not options.event:
            raise InputError("--from requires --event COL, the column with the state that each row moves to.")
        options.validate_time_options()

    @override
    def read_outcome(
        self, scale: TimeScale, options: CohortOptions, reference_status: EventStatus | None
    ) -> ObservedOutcome:
        reader = scale.reader
        origin, destination = read_state_labels(reader, options)
        event = destination.notna().to_numpy(int)
        time = read_exit_times(scale, options, event)
        entry = read_entry_times(scale, options, time, allow_zero_duration=True)
        outcome = infer_entry_times(reader, options, merge_rounding_errors(Outcome(entry, time, event)))
        # An incomplete sojourn cannot be excluded as an incomplete subject can: the next one depends on it.
        reader.raise_if_invalid(
            str(origin.name), origin.isna().to_numpy(), "is a missing state", "--from requires a state in every row."
        )
        for column, values in ((options.exit_column, time), (options.entry, outcome.entry)):
            if column:
                hint = "--from requires the times of every row."
                reader.raise_if_invalid(
                    reader.table.require_column(column), np.isnan(values), "is a missing time", hint
                )
        target = pd.DataFrame({"entry": outcome.entry, "time": outcome.time, "from": origin, "to": destination})
        return ObservedOutcome(outcome, EventStatus(event, {0: [], 1: []}), target)

    @override
    def select_rows(
        self, scale: TimeScale, options: CohortOptions, observed: ObservedOutcome, subject_column: str | None
    ) -> RowSelection | None:
        """Merge the long format of R's mstate: a row per possible transition, and a status for the actual one."""
        assert observed.target is not None
        reader, target, cells = scale.reader, observed.target, scale.reader.table.cells
        keys = [read_subject_codes(reader, str(options.id)), target["entry"], target["time"], target["from"]]
        sojourn = encode_distinct_rows(keys, len(target))
        first_rows = np.unique(sojourn, return_index=True)[1]
        if len(first_rows) == len(target) or encode_distinct_rows([sojourn, target["to"]], len(target)).max() + 1 < len(
            target
        ):
            return None  # `Sojourns.parse` reports duplicates
        varying_columns = [
            str(name)
            for name, values in cells.items()
            if ((codes := pd.factorize(values)[0]) != codes[first_rows][sojourn]).any()
        ]
        for name in filter(lambda name: STATUS_NAME.fullmatch(normalize_column_name(name)), varying_columns):
            flag = read_flag(reader, name)
            if flag is not None and flag.min() == 0 and np.bincount(sojourn, flag).max() == 1:
                break
        else:
            raise InputError(
                f"Row {cells.index[pd.Index(sojourn).duplicated()][0]} repeats the subject, state and times of an "
                "earlier row. With one row per possible transition, add a column 'status' that is 1 for the transition "
                "that occurred and otherwise 0."
            )
        rows = first_rows.copy()
        rows[sojourn[flag == 1]] = np.flatnonzero(flag == 1)
        rows.sort()
        event = observed.outcome.event * flag
        merged = ObservedOutcome(
            replace(observed.outcome, event=event),
            replace(observed.status, event=event),
            target.assign(to=target["to"].where(event == 1)),
        )
        reason = f"are transitions that did not occur, by {name!r}; not modelled: {format_list(varying_columns)}"
        return RowSelection(rows, merged[rows], reason, varying_columns)

    @override
    def get_fit_arguments(self, cohort: Cohort, options: CohortOptions) -> dict[str, Any]:
        return {"subject": cohort.subject}

    @override
    def describe_outcome(self, observed: ObservedOutcome, event_column: str) -> list[str]:
        assert observed.target is not None
        transition_counts = observed.target.groupby(["from", "to"]).size().items()
        return [
            format_list(f"{count} from {origin} to {destination}" for (origin, destination), count in transition_counts)
        ]


READER = MultiStateReader()
