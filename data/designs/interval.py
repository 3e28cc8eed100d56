"""Interval censoring: each event time is known only to lie between the --lower and --upper columns."""

from collections.abc import Collection
from typing import Any, override

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cells.text import normalize_column_name
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.endpoints import FLAG_SIGNIFICANCE_LEVEL, STATUS_NAME
from survpfn.data.cohort.follow_up import TimeScale, read_entry_times, validate_missing_status
from survpfn.data.cohort.options import CohortOptions, format_cli_option
from survpfn.data.cohort.outcomes import ObservedOutcome
from survpfn.data.cohort.status import EventStatus, read_status
from survpfn.data.designs.reader import DesignReader
from survpfn.data.outcome import Outcome

INFINITY_SPELLINGS = ("inf", "+inf", "infinity", "\N{INFINITY}")
MAX_SEARCHED_COLUMNS = 200
MAX_STATUS_LEVELS = 4  # right-censored, exact, left-censored and interval-censored


class IntervalReader(DesignReader):
    unsupported_options = ("case_weight", "time", "end", "competing", "time_if_censored", "end_if_censored")

    @override
    def validate_outcome_options(self, options: CohortOptions) -> None:
        if not (options.lower and options.upper):
            provided = "--lower" if options.lower else "--upper"
            raise InputError(f"Interval censoring requires --lower COL --upper COL, got only {provided}.")
        if not options.event and (options.event_is or options.censored_is):
            raise InputError(
                "--event-is and --censored-is name labels of a status column, so they require --event COL."
            )
        if len(options.event_is) > 1:
            raise InputError(
                f"With --lower, --event-is takes one label, got {len(options.event_is)}. Recode a status that "
                "distinguishes kinds of censoring: leave --lower empty if left-censored, and --upper if right-censored."
            )

    @override
    def read_outcome(
        self, scale: TimeScale, options: CohortOptions, reference_status: EventStatus | None
    ) -> ObservedOutcome:
        reader = scale.reader
        lower_column, upper_column = (reader.table.require_column(str(name)) for name in (options.lower, options.upper))
        # An infinite upper bound means right-censored, as an empty one does. It is not reported as a --missing code.
        reader.missing_codes.setdefault(upper_column, []).extend(INFINITY_SPELLINGS)
        lower, upper = scale.read_times(lower_column), scale.read_times(upper_column)
        reader.masked_counts.pop(upper_column, None)
        reader.raise_if_invalid(lower_column, lower > upper, f"is above that row's {upper_column!r}")
        status = EventStatus((~np.isnan(upper)).astype(int), {0: [], 1: []})
        if options.event:
            status = read_status(reader, options, reference_status)
            event_column = reader.table.require_column(options.event)
            lacks_bound, has_interval = np.isnan(upper), ~np.isnan(upper) & (lower != upper)
            reader.raise_if_invalid(
                event_column, (status.event == 1) & lacks_bound, f"is an event, but {upper_column!r} is empty"
            )
            message = f"means censored, but {upper_column!r} is neither empty nor equal to {lower_column!r}"
            reader.raise_if_invalid(event_column, (status.event == 0) & has_interval, message)
            validate_missing_status(scale, options, lower, status)
            upper = np.where(status.event == 1, upper, np.nan)
        has_event = ~np.isnan(upper)
        entry = read_entry_times(scale, options, upper)
        lower = np.where(np.isnan(lower) & has_event, entry, lower)
        if options.entry:
            entry_column = reader.table.require_column(options.entry)
            reader.raise_if_invalid(entry_column, entry > lower, f"is above that row's {lower_column!r}")
        target = pd.DataFrame({"lower": lower, "upper": np.where(has_event, upper, np.inf)}, reader.table.cells.index)
        midpoint_outcome = Outcome(entry, np.where(has_event, (lower + upper) / 2, lower), status.event)
        return ObservedOutcome(midpoint_outcome, status, target)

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
        """Raise if no row is censored, and one level of a column occurs only where the bounds are equal."""
        assert observed.target is not None
        is_exact = (observed.target["lower"] == observed.target["upper"]).to_numpy()
        if options.event or 0 in observed.outcome.event or not is_exact.any():
            return
        for name, cells in reader.table.cells.iloc[:, :MAX_SEARCHED_COLUMNS].items():
            codes, levels = pd.factorize(cells[has_outcome], use_na_sentinel=False)
            if name in exempt_columns or not 1 < len(levels) <= MAX_STATUS_LEVELS:
                continue
            exact_count = (np.bincount(codes) * (np.bincount(codes, ~is_exact) == 0)).max()
            has_status_name = STATUS_NAME.fullmatch(normalize_column_name(str(name)))
            if exact_count and (has_status_name or is_exact.mean() ** exact_count < FLAG_SIGNIFICANCE_LEVEL):
                raise InputError(
                    f"No row is censored, and one value of {name!r} occurs only in {exact_count:,} rows with equal "
                    "bounds, which are read as events at a known time. If it means censored, pass "
                    f"{format_cli_option('event', name)}. If they are events, pass {format_cli_option('drop', name)}."
                )

    @override
    def get_fit_arguments(self, cohort: Cohort, options: CohortOptions) -> dict[str, Any]:
        return {"entry": cohort.entry} if options.entry else {}

    @override
    def describe_outcome(self, observed: ObservedOutcome, event_column: str) -> list[str]:
        assert observed.target is not None
        exact_count = (observed.target["lower"] == observed.target["upper"]).sum()
        events = observed.format_count(1, "events", event_column)
        return [f"{events} ({exact_count} at a known time, the rest within an interval)"]


READER = IntervalReader()
