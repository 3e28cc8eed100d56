"""Table 1: the baseline characteristics of the subjects in the development and test sets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypedDict

import numpy as np
import pandas as pd

from survpfn.app.designs.registry import get_adapter
from survpfn.app.report.formatting import format_number
from survpfn.app.report.sections.base import Report, ReportContext, ReportSection, TableRow
from survpfn.data.cohort.assemble import CohortFile
from survpfn.data.cohort.subjects import find_first_rows
from survpfn.data.factor import MIN_ROWS_PER_LEVEL
from survpfn.data.variables import to_categorical
from survpfn.stats.follow_up import get_case_weights
from survpfn.stats.kaplan_meier import estimate_median_follow_up

MAX_COVARIATES, MAX_LEVELS = 60, 12
MAX_DISCRETE_VALUES = 5  # a numeric column with no more distinct values is tabulated as a categorical one
QUARTILES = (0.25, 0.5, 0.75)

TEMPLATE = """\
<div class="scroll"><table class="numbers" id="table-one">
<caption>Characteristics of the subjects.</caption>
<tr><th colspan="2">Characteristic</th>\
{% for set in table_one.sets %}<th>{{ set.name }}</th><th>Missing</th>{% endfor %}</tr>
{% for row in table_one_rows %}<tr><th>{{ row.characteristic if loop.changed(row.characteristic) }}</th>\
{% for cell in (row.values()|list)[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
<p>Values are those of each subject's first row, and shares are of the known values.
{% if table_one.get("temporal") %}The development outcomes are those used for fitting: see Methods on the split.\
{% endif %}
{% if table_one.weighted %}Shares, quartiles and follow-up are weighted; counts are not.{% endif %}
{% if cohort.covariate_count > table_one.characteristics|length %}\
These are the first of {{ cohort.covariate_count }} covariates.{% endif %}</p>
"""


class SubjectSetSummary(TypedDict):
    name: str
    subjects: int
    events: int
    competing_events: int
    censored: int
    median_follow_up: float | None  # by reverse Kaplan-Meier; None if it is not reached


class Characteristic(TypedDict):
    name: str
    missing: list[int]  # one count per set
    summaries: dict[str, list[str]]  # by level, or under "median (quartiles)": one cell per set


class TableOne(TypedDict):
    sets: list[SubjectSetSummary]
    characteristics: list[Characteristic]
    weighted: bool  # whether percentages and quartiles use case weights
    temporal: bool  # whether the sets come from a temporal split, at which outcomes may be censored
    recurrent: bool  # whether a subject can have several events, so that a competing event is a terminal one


class TableOneSection(ReportSection[TableOne]):
    key = "table_one"
    template = TEMPLATE
    table_names = (key,)

    def compute_result(self, context: ReportContext) -> TableOne:
        plan = context.plan
        if plan.scheme in ("folds", "saved"):
            sources = {"Test" if plan.saved_model else "Development": plan.test}
        else:
            train, test = plan.splits[0]
            sources = {"Development": plan.training.select_rows(train), "Test": plan.test.select_rows(test)}
        subject_sets = [_SubjectSet.from_cohort_file(name, source) for name, source in sources.items()]
        return TableOne(
            sets=[subject_set.summary for subject_set in subject_sets],
            characteristics=[_summarize_covariate(name, subject_sets) for name in subject_sets[0].x.columns],
            weighted=plan.test.cohort.outcome.weight is not None,
            temporal=plan.scheme == "temporal",
            recurrent=plan.test.design_reader.multiple_events_per_subject,
        )

    def build_tables(self, report: Report) -> list[Iterable[TableRow]]:
        return [_iterate_rows(report[self.key], report["unit"])]

    def get_template_variables(self, report: Report) -> dict[str, Any]:
        return {"table_one_rows": list(_iterate_rows(report[self.key], report["unit"]))}


@dataclass(frozen=True)
class _SubjectSet:
    summary: SubjectSetSummary
    x: pd.DataFrame  # each subject's first row
    weight: np.ndarray

    @classmethod
    def from_cohort_file(cls, name: str, source: CohortFile) -> Self:
        outcome, subject = source.cohort.outcome, get_subject_codes(source)
        first, last = find_first_rows(subject, outcome.entry), find_first_rows(subject, -outcome.time)
        weight = get_case_weights(outcome)[first]
        is_uncensored = get_adapter(source.design).is_terminal_event(outcome.event[last])
        median = estimate_median_follow_up(outcome.time[last] - outcome.entry[first], is_uncensored, weight)
        summary = SubjectSetSummary(
            name=name,
            subjects=len(first),
            events=int((outcome.event == 1).sum()),
            competing_events=int((outcome.event > 1).sum()),
            censored=int((~is_uncensored).sum()),
            median_follow_up=median if np.isfinite(median) else None,
        )
        return cls(summary, source.x.iloc[first, :MAX_COVARIATES], weight)


def get_subject_codes(source: CohortFile) -> np.ndarray:
    """Return the subject of each row. Related units that are at risk at the same time are separate subjects."""
    has_histories = source.design_reader.multiple_rows_per_subject or source.cohort.has_visits
    return source.cohort.subject if has_histories else np.arange(len(source.cohort))


def summarize_subjects(source: CohortFile) -> SubjectSetSummary:
    """Return the counts that Table 1 gives for `source`."""
    return _SubjectSet.from_cohort_file(source.path.name, source).summary


def is_continuous(values: pd.Series) -> bool:
    """Return whether `values` are numbers or dates with more than `MAX_DISCRETE_VALUES` distinct values."""
    return values.dtype.kind in "fM" and values.nunique() > MAX_DISCRETE_VALUES


def to_sorted_levels(values: pd.Series, reference: pd.Series) -> pd.Series:
    """Return `values` as a categorical with the file's labels.

    Levels have the order of `reference` if it is an ordered categorical. Otherwise numbers come first, by value, and
    then text, alphabetically.
    """
    levels = to_categorical(values.astype(object))
    labels = levels.cat.categories.tolist()
    ordered = reference.cat.categories.astype(str).tolist() if getattr(reference.dtype, "ordered", False) else []
    numbers = pd.to_numeric(pd.Series(labels, dtype=object), errors="coerce").fillna(np.inf)
    sort_keys = [
        (ordered.index(label) if label in ordered else len(ordered), number)
        for label, number in zip(labels, numbers, strict=True)
    ]
    return levels.cat.reorder_categories([labels[i] for i in sorted(range(len(labels)), key=sort_keys.__getitem__)])


def _summarize_covariate(name: str, subject_sets: list[_SubjectSet]) -> Characteristic:
    columns = [subject_set.x[name] for subject_set in subject_sets]
    weights = [subject_set.weight for subject_set in subject_sets]
    if columns[0].dtype.kind in "fM" and pd.concat(columns).nunique() > MAX_DISCRETE_VALUES:
        summaries = {"median (quartiles)": list(map(_format_quartiles, columns, weights, strict=True))}
    else:
        summaries = dict(_format_level_counts(columns, weights))
    return Characteristic(name=name, missing=[int(values.isna().sum()) for values in columns], summaries=summaries)


def _format_quartiles(values: pd.Series, weight: np.ndarray) -> str:
    is_counted = values.notna().to_numpy() & (weight > 0)
    if not is_counted.any():
        return ""
    values, weight = values[is_counted], weight[is_counted]
    quartiles = values.quantile(QUARTILES)
    if np.ptp(weight):
        order = np.argsort(values.to_numpy())
        quartiles = values.iloc[order[np.searchsorted(np.cumsum(weight[order]) / weight.sum(), QUARTILES)]]
    is_date = values.dtype.kind == "M"
    lower, median, upper = (f"{value:%Y-%m-%d}" if is_date else format_number(value) for value in quartiles)
    return f"{median} ({lower} to {upper})"


def _format_level_counts(columns: list[pd.Series], weights: list[np.ndarray]) -> Iterator[tuple[str, list[str]]]:
    """Yield each level with one "count (percentage of the non-missing values)" per set.

    Rare levels are pooled, because their labels could identify a patient.
    """
    levels = to_sorted_levels(pd.concat([values.astype(object) for values in columns]), columns[0]).cat
    codes_by_set = np.split(levels.codes.to_numpy(), np.cumsum([len(values) for values in columns])[:-1])
    totals = np.bincount(levels.codes[levels.codes >= 0], minlength=len(levels.categories))
    frequent_codes = np.sort(
        np.argsort(-totals, kind="stable")[: min(MAX_LEVELS, (totals >= MIN_ROWS_PER_LEVEL).sum())]
    )
    codes_by_label = {str(levels.categories[code]): [code] for code in frequent_codes}
    if len(rare_codes := np.setdiff1d(np.flatnonzero(totals), frequent_codes)):
        codes_by_label["other levels"] = rare_codes.tolist()
    for label, label_codes in codes_by_label.items():
        cells = []
        for codes, weight in zip(codes_by_set, weights, strict=True):
            mask = np.isin(codes, label_codes)
            cells.append(f"{mask.sum()} ({weight @ mask / (weight @ (codes >= 0) or 1):.1%})")
        yield label, cells


def _iterate_rows(table: TableOne, unit: str | None) -> Iterator[TableRow]:
    """Yield the rows as a journal prints them. The page and the exported table both use these."""
    summaries = table["sets"]
    empty_cells = [""] * len(summaries)

    def build_row(characteristic: str, level: str, cells: list[Any], missing: list[Any] | None = None) -> TableRow:
        row = {"characteristic": characteristic, "level": level}
        for summary, cell, missing_count in zip(summaries, cells, missing or empty_cells, strict=True):
            row |= {summary["name"]: str(cell), f"{summary['name']}: missing": str(missing_count)}
        return row

    yield build_row("Subjects", "", [summary["subjects"] for summary in summaries])
    yield build_row("Events", "in all follow-up", [summary["events"] for summary in summaries])
    if any(competing_counts := [summary["competing_events"] for summary in summaries]):
        label = "Terminal events" if table.get("recurrent") else "Competing events"
        yield build_row(label, "in all follow-up", competing_counts)
    yield build_row("Censored", "subjects", [summary["censored"] for summary in summaries])
    medians = [summary["median_follow_up"] for summary in summaries]
    median_cells = ["not reached" if median is None else format_number(median) for median in medians]
    yield build_row(f"Follow-up ({unit})" if unit else "Follow-up", "median", median_cells)
    for characteristic in table["characteristics"]:
        for index, (level, cells) in enumerate((characteristic["summaries"] or {"": empty_cells}).items()):
            yield build_row(characteristic["name"], level, cells, None if index else characteristic["missing"])
