"""SurvPFN's discrimination and calibration within each subgroup of a column."""

from collections.abc import Iterable, Iterator
from typing import TypedDict

import numpy as np
import pandas as pd

from survpfn.app.report.assessment import SURVPFN_NAME
from survpfn.app.report.formatting import format_number
from survpfn.app.report.sections.base import Report, ReportContext, ReportSection, TableRow
from survpfn.app.report.sections.scores import MeasureSummary, get_measure_columns, summarize_measure
from survpfn.app.report.sections.table_one import MAX_LEVELS, is_continuous, to_sorted_levels
from survpfn.data.cohort.assemble import CohortFile
from survpfn.data.factor import MIN_ROWS_PER_LEVEL

MIN_SUBGROUP_EVENTS = 5  # with fewer, the resamples barely vary, and the intervals would be too narrow

TEMPLATE = """
{% if subgroups %}<h2>Subgroups</h2>
<p>SurvPFN within each group. The model was not refitted to the groups. \
C and AUC are lower within a group whenever the grouping itself predicts risk.</p>
{% set measures = subgroups|sum(attribute="scores", start=[])|unique(attribute="measure")|list -%}
<div class="scroll"><table class="numbers" id="subgroups">
<caption>SurvPFN in each subgroup, with 95% intervals. Events are counted up to {{ format_time(last_scored_time) }}.\
</caption>
<tr><th>Group</th><th>Events / subjects</th>{% for score in measures %}<th>{{ score.measure }}\
<small>{{ "up to" if score.overall else "at" }} {{ format_time(score.time) }}</small></th>{% endfor %}</tr>
{% for group in subgroups %}<tr><th>{{ group.column }}: {{ group.level }}</th>\
<td>{{ group.events }} / {{ group.subjects }}
{%- if group.scores and group.scores[0].scored < group.subjects %}\
<small>{{ group.scores[0].scored }} could be followed</small>{% endif %}</td>
{%- for score in group.scores %}\
<td>{{ format_estimate(score.models.SurvPFN, "%." ~ get_decimal_count(score) ~ "f") }}</td>
{%- else %}<td colspan="{{ measures|length or 1 }}">Too few events, or too little follow-up, to score.</td>\
{% endfor %}</tr>
{% endfor %}</table></div>{% endif %}
"""


class Subgroup(TypedDict):
    column: str
    level: str
    subjects: int
    events: int  # up to the cohort summary's `end`
    scores: list[MeasureSummary]  # at or up to the horizon; empty with too few events or too little follow-up


class SubgroupsSection(ReportSection[list[Subgroup]]):
    key = "subgroups"
    template = TEMPLATE
    table_names = (key,)

    def compute_result(self, context: ReportContext) -> list[Subgroup]:
        return [
            _score_subgroup(context, str(column.name), level, subjects)
            for column in context.subgroup_columns
            for level, mask in _build_subgroup_masks(_apply_categorical_kind(column, context.plan.test)).items()
            if len(subjects := np.flatnonzero(mask[context.assessment.rows]))
        ]

    def build_tables(self, report: Report) -> list[Iterable[TableRow]]:
        return [_iterate_rows(report[self.key])]


def _apply_categorical_kind(values: pd.Series, source: CohortFile) -> pd.Series:
    """Return numeric `values` as levels if the model has their column as a categorical covariate."""
    name = str(values.name)
    is_categorical = name in source.x and isinstance(source.x[name].dtype, pd.CategoricalDtype)
    return source.read_column(name, "factor") if is_categorical and values.dtype.kind in "fM" else values


def _score_subgroup(context: ReportContext, column: str, level: str, subjects: np.ndarray) -> Subgroup:
    assessment, horizon = context.assessment, context.assessment.horizon
    has_enough_events = assessment.count_events(assessment.select_evaluable(subjects, horizon)) >= MIN_SUBGROUP_EVENTS
    measures = (
        assessment.compute_measures(subjects, context.bootstrap_weights[subjects], [SURVPFN_NAME])
        if has_enough_events
        else []
    )
    scores = [summarize_measure(measure) for measure in measures if measure.overall or measure.time == horizon]
    event_count = assessment.count_events(subjects)
    return Subgroup(column=column, level=level, subjects=len(subjects), events=event_count, scores=scores)


def _build_subgroup_masks(values: pd.Series) -> dict[str, np.ndarray]:
    """Return a row mask for each subgroup: the tertiles of a continuous column, or the levels of any other."""
    masks = _build_tertile_masks(values) if is_continuous(values) else _build_level_masks(values)
    return masks | {"(missing)": values.isna().to_numpy()}


def _build_tertile_masks(values: pd.Series) -> dict[str, np.ndarray]:
    def format_value(value: float | pd.Timestamp) -> str:
        return f"{value:%Y-%m-%d}" if isinstance(value, pd.Timestamp) else format_number(value)

    cut_points = values.quantile([1 / 3, 2 / 3], interpolation="lower")
    tertile = sum((values > cut).astype(int) for cut in cut_points) + values.isna().map({True: np.nan, False: 0})
    return {
        f"{format_value(members.min())} to {format_value(members.max())}": (tertile == index).to_numpy()
        for index, members in values.groupby(tertile)
    }


def _build_level_masks(values: pd.Series) -> dict[str, np.ndarray]:
    levels = to_sorted_levels(values, values)
    counts = levels.value_counts()
    frequent = counts[counts >= MIN_ROWS_PER_LEVEL].index[:MAX_LEVELS]
    masks = {str(level): (levels == level).to_numpy() for level in levels.cat.categories if level in frequent}
    return masks | {"other levels": (levels.notna() & ~levels.isin(frequent)).to_numpy()}


def _iterate_rows(subgroups: list[Subgroup]) -> Iterator[TableRow]:
    for subgroup in subgroups:
        labels = {key: value for key, value in subgroup.items() if key != "scores"}
        rows = [
            {**labels, **get_measure_columns(score), **score["models"][SURVPFN_NAME]} for score in subgroup["scores"]
        ]
        yield from rows or [labels]
