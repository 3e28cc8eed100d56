"""Read the event column. Without options, only complete labels with an unambiguous meaning are accepted."""

import re
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cells.text import casefold_cell_text, format_list, get_level_key, normalize_cell_text
from survpfn.data.cohort.columns import ColumnReader
from survpfn.data.cohort.options import CohortOptions, format_cli_option
from survpfn.data.outcome import CENSORING_NAME_PATTERN, INVERTED_EVENT_NAME_PATTERN, MAX_CAUSES
from survpfn.data.variables import get_level_codes, to_categorical

TRUE_LABELS, FALSE_LABELS = {"1", "true", "t", "yes", "y"}, {"0", "false", "f", "no", "n"}
DEATH_LABELS = {"dead", "died", "death", "deceased", "expired"}
EVENT_LABELS = DEATH_LABELS | {"event", "failed", "failure", "relapse", "relapsed", "progressed", "progression"}
EVENT_LABELS |= {"recurred", "recurrence", "recurred/progressed"}
NO_EVENT_LABELS = {"alive", "living", "censored", "censor", "no event", "event-free", "event free", "diseasefree"}
NO_EVENT_LABELS |= {"disease free", "disease-free", "lost to follow-up", "lost to follow up"}
# These never name a state of a multi-state model, as "alive" and "0" can.
CENSORING_LABELS = {"censored", "censor", "no event", "lost to follow-up", "lost to follow up"}
CODE_PREFIX = re.compile(r"^\d+ ?[:=.)-] ?(?=\D)")
MAX_LISTED_LABELS = 12
FLAG_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class EventStatus:
    """The event code of each row, and the labels that map to each code."""

    event: np.ndarray  # 0 censored, 1 the event of interest, 2 and above competing causes, -1 missing
    labels: dict[int, list[str]]  # normalized level keys, by event code

    def format_label(self, code: int) -> str:
        """Return the labels of `code` in lower case, so that output column names do not depend on their spelling."""
        return "+".join(label or "empty" for label in self.labels[code])


def read_status(
    reader: ColumnReader, options: CohortOptions, reference_status: EventStatus | None = None
) -> EventStatus:
    """Read the --event column, with the coding of `reference_status` if that covers every label.

    Raises `InputError`, naming the option to pass, if the meaning of a label is ambiguous.
    """
    column = reader.table.require_column(str(options.event))
    levels = to_categorical(reader.read_labels(column).astype(object))
    keys = levels.cat.rename_categories(get_level_codes(levels)[1])
    if reference_status and set(keys.cat.categories) <= set(chain(*reference_status.labels.values())):
        labels = reference_status.labels
    else:
        labels = _assign_event_codes(keys, options, _get_value_label_keys(reader, column))
    codes = {label: code for code, code_labels in labels.items() for label in code_labels}
    event = np.array([*(codes[label] for label in keys.cat.categories), codes.get("", -1)])[keys.cat.codes]
    return EventStatus(event, labels)


def read_flag(reader: ColumnReader, column: str) -> np.ndarray | None:
    """Return 1, 0 or -1 (missing) per row if `column` has only labels such as 0/1 or alive/dead, and else None."""
    if reader.table.cells[column].iloc[:FLAG_SAMPLE_ROWS].nunique() > MAX_LISTED_LABELS:
        return None
    try:
        return read_status(reader, CohortOptions(event=column)).event
    except InputError:
        return None


def read_state_labels(reader: ColumnReader, options: CohortOptions) -> tuple[pd.Series, pd.Series]:
    """Return the --from and --event columns with one spelling per state.

    The second is missing in censored rows, which include those that end in their own state.
    """
    origin_column, event_column = (reader.table.require_column(str(name)) for name in (options.from_, options.event))
    stacked = pd.concat([reader.read_labels(name).astype(object) for name in (origin_column, event_column)])
    stacked, row_count = to_categorical(stacked).astype(object), len(reader.table.cells)
    origin, destination = stacked.iloc[:row_count].rename(origin_column), stacked.iloc[row_count:]
    spellings = {get_level_key(label): label for label in destination.dropna().unique()}
    column_summary = f"Column {event_column!r} contains {format_list(spellings.values())}."
    value_labels = _get_value_label_keys(reader, event_column)
    censoring_labels = [
        spellings[_match_label(argument, list(spellings), column_summary, value_labels)]
        for argument in options.censored_is
        if argument
    ]
    origin_states = set(origin)
    final_labels = {key: label for key, label in spellings.items() if label not in origin_states}
    censoring_labels += [label for key, label in final_labels.items() if _strip_code_prefix(key) in CENSORING_LABELS]
    is_censored = destination.isna() | destination.isin(censoring_labels) | (destination == origin)
    ambiguous = [label for key, label in final_labels.items() if _means_no_event(key) and label not in censoring_labels]
    if ambiguous and "" not in options.censored_is:
        if is_censored.any():
            raise InputError(
                f"{column_summary} {is_censored.sum():,} rows are censored in another way, so {ambiguous[0]!r} may be "
                f"a final state. If it is a state, pass {format_cli_option('censored_is', '')}. If it means censored, "
                f"pass {format_cli_option('censored_is', ambiguous[0])}."
            )
        is_censored = destination.isin(ambiguous)
    return origin, destination.mask(is_censored)


def _get_value_label_keys(reader: ColumnReader, column: str) -> dict[str, str]:
    """Return the level key of each value label of `column`, by the text of its code."""
    return {
        normalize_cell_text(code): get_level_key(normalize_cell_text(label))
        for code, label in reader.table.value_labels.get(column, {}).items()
    }


def _assign_event_codes(keys: pd.Series, options: CohortOptions, value_labels: dict[str, str]) -> dict[int, list[str]]:
    """Return the labels of each event code, from the options and from the labels with a customary meaning."""
    labels = sorted(keys.cat.categories)
    label_counts = ", ".join(
        f"{label!r} ({count} rows)" if count > 1 else f"{label!r} (only in row {(keys == label).idxmax()})"
        for label, count in keys.value_counts().head(MAX_LISTED_LABELS).items()
    )
    column_summary = f"Column {keys.name!r} contains {label_counts or 'no values'}."
    events, competing, censored = (
        [_match_label(argument, labels, column_summary, value_labels) for argument in arguments]
        for arguments in (options.event_is, options.competing, options.censored_is)
    )
    declared = events + competing + censored
    if len(set(declared)) < len(declared) or len(competing) >= MAX_CAUSES:
        raise InputError(
            f"{column_summary} Pass each label only once to --event-is, --competing and --censored-is, and at most "
            f"{MAX_CAUSES - 1} labels to --competing; got {format_list(map(repr, declared))}."
        )
    undeclared = [label for label in labels if label not in declared]
    if events:
        is_binary = len(undeclared) == 1 and not censored and _strip_code_prefix(undeclared[0]) not in EVENT_LABELS
        # In CDISC's censoring flag, 0 is the event and each positive number is a reason for censoring.
        is_cdisc = (
            events == ["0"]
            and CENSORING_NAME_PATTERN.search(casefold_cell_text(keys.name))
            and all(map(str.isdigit, undeclared))
        )
        censored += undeclared if is_binary or is_cdisc else filter(_means_no_event, undeclared)
    else:
        events, inferred_censored = _infer_event_labels(undeclared, str(keys.name), column_summary)
        censored += inferred_censored
    if ambiguous := [label for label in undeclared if label not in (*events, *censored)]:
        raise InputError(
            f"{column_summary} The options leave open what {format_list(map(repr, ambiguous))} means. Pass it to "
            "--competing if it precludes the event, to --event-is if it counts as the event, or to --censored-is if it "
            f"is censoring. If the status is unknown, pass "
            f"{format_cli_option('missing', f'{keys.name}={ambiguous[0]}')}."
        )
    if not events:
        raise InputError(f"{column_summary} No row has an event. Check the column, or name the event with --event-is.")
    return dict(enumerate([censored, events, *([label] for label in competing)]))


def _strip_code_prefix(label: str) -> str:
    """Return "deceased" for "1:deceased"."""
    return CODE_PREFIX.sub("", label)


def _means_no_event(label: str) -> bool:
    return _strip_code_prefix(label) in NO_EVENT_LABELS | FALSE_LABELS


def _match_label(argument: str, labels: list[str], column_summary: str, value_labels: dict[str, str]) -> str:
    """Return the one of `labels` that an option's `argument` denotes, by its text, its code or its prefix."""
    key = get_level_key(normalize_cell_text(argument))
    if not key:  # denotes the empty cell
        return key
    key = key if key in labels else value_labels.get(key, key)
    matches = [label for label in labels if label == key] or [
        label for label in labels if key == _strip_code_prefix(label) or label.startswith(f"{key}:")
    ]
    if len(matches) != 1:
        raise InputError(f"{column_summary} No label there is {argument!r}. Pass one of these labels in full.")
    return matches[0]


def _infer_event_labels(labels: list[str], column: str, column_summary: str) -> tuple[list[str], list[str]]:
    """Split `labels` into events and censoring by their customary meanings. Raise if that is ambiguous."""
    words = set(map(_strip_code_prefix, labels))
    event_words = words & EVENT_LABELS
    if words <= TRUE_LABELS | FALSE_LABELS:
        if INVERTED_EVENT_NAME_PATTERN.search(casefold_cell_text(column)):
            raise InputError(
                f"{column_summary} With this column name, either value could be the event. Pass --event-is VALUE."
            )
    elif not words <= EVENT_LABELS | NO_EVENT_LABELS or (len(event_words) > 1 and not event_words <= DEATH_LABELS):
        message = f"{column_summary} Specify the event with --event-is VALUE."
        if len(labels) > 2:
            message += " Pass other causes to --competing, censoring to --censored-is, and unknown codes to --missing."
        raise InputError(message)
    events = [label for label in labels if _strip_code_prefix(label) in TRUE_LABELS | EVENT_LABELS]
    return events, [label for label in labels if label not in events]
