"""Permutation importance: the increase in the held-out Brier score at the horizon when a covariate is permuted."""

from collections.abc import Iterable
from itertools import batched

import numpy as np
from matplotlib.figure import Figure

from survpfn.app.report.assessment import SURVPFN_NAME
from survpfn.app.report.first_event import FirstEventAssessment, FittedFold
from survpfn.app.report.resampling import Estimate, compute_estimate
from survpfn.app.report.sections.base import Report, ReportContext, ReportSection, TableRow
from survpfn.common.figures import count_label_lines, create_panels, wrap_labels
from survpfn.model.designs.visits.history import get_history_column_names

MAX_PERMUTED_COVARIATES, MAX_PLOTTED_COVARIATES = 25, 15
NAME_LINE_LENGTH, MAX_TICK_INTERVALS = 18, 4  # both fit on a phone
TARGET_PERMUTED_ROWS, MAX_REPEATS = 4000, 10  # a small cohort is permuted repeatedly, to reduce the variance
CELLS_PER_PREDICTION = 2**21  # the permutations of several columns of a narrow table are predicted in one call

TEMPLATE = """
{% if importance %}<h2>Which covariates matter</h2>
<p>How much worse held-out predictions get when one covariate is shuffled. Correlated covariates share their credit.</p>
{{ embed_figure("importance", "Permutation importance at " ~ format_time(horizon) ~ ", with 95% intervals") }}\
{% endif %}
"""


class PermutationImportance(Estimate):
    name: str


class ImportanceSection(ReportSection[list[PermutationImportance]]):
    key = "importance"
    template = TEMPLATE
    table_names = figure_names = (key,)

    def compute_result(self, context: ReportContext) -> list[PermutationImportance]:
        if not (assessment := context.first_event) or not context.final_predictor:
            return []
        subjects, rng = assessment.evaluable_subjects, np.random.default_rng(0)
        repeat_count = int(np.clip(TARGET_PERMUTED_ROWS // len(subjects), 1, MAX_REPEATS))
        scorer, bootstrap_weights = assessment.get_scorer(subjects), context.bootstrap_weights[subjects]
        original_risks = assessment.get_time_predictions(SURVPFN_NAME)[0, subjects, -1]
        is_evaluable = np.isin(assessment.all_subjects, subjects)
        folds = [
            FittedFold(fold.predictor, fold.x[is_evaluable[assessment.fold_indices == index]])
            for index, fold in enumerate(assessment.folds)
        ]
        folds = [fold for fold in folds if len(fold.x)]
        (case_weight, control_weight), results = scorer.compute_status_weights(assessment.horizon), []
        columns = context.final_predictor.model.strongest_columns(MAX_PERMUTED_COVARIATES)
        batch_size = max(CELLS_PER_PREDICTION // max(repeat_count * folds[0].x.size, 1), 1)
        for names in batched(columns, batch_size, strict=False):
            risks = np.concatenate([_predict_permuted(assessment, fold, names, repeat_count, rng) for fold in folds], 2)
            case_increase = case_weight * ((1 - risks) ** 2 - (1 - original_risks) ** 2)
            loss_increase = (case_increase + control_weight * (risks**2 - original_risks**2)).mean(1)
            for name, samples in zip(
                names, scorer.compute_weighted_mean(loss_increase, bootstrap_weights), strict=True
            ):
                results.append(PermutationImportance(name=name, **compute_estimate(samples)))
        return sorted(results, key=lambda result: -(result["value"] or 0))

    def build_tables(self, report: Report) -> list[Iterable[TableRow]]:
        return [report[self.key]]

    def build_figures(self, report: Report) -> list[Figure]:
        return [plot_importance(report)]


def plot_importance(report: Report) -> Figure:
    """Plot the increase in the Brier score when each covariate is permuted, with 95% intervals.

    Parameters
    ----------
    report : dict
        The result of `validate`, or the content of its JSON file.

    Returns
    -------
    matplotlib.figure.Figure
    """
    results = report["importance"][:MAX_PLOTTED_COVARIATES][::-1]
    positions, labels = range(len(results)), wrap_labels((result["name"] for result in results), NAME_LINE_LENGTH)
    figure, (panel,) = create_panels(size=(7, 1.2 + (0.1 + 0.16 * count_label_lines(labels)) * len(results)))
    panel.locator_params("x", nbins=MAX_TICK_INTERVALS)
    panel.hlines(positions, [result["low"] for result in results], [result["high"] for result in results])
    panel.plot([result["value"] for result in results], positions, "o")
    panel.axvline(0, color="0.6", linestyle=":")
    panel.set(yticks=positions, yticklabels=labels, ylim=(-0.6, len(results) - 0.4))
    panel.set(xlabel="Rise in the Brier score\nwhen shuffled")
    return figure


def _predict_permuted(
    assessment: FirstEventAssessment,
    fold: FittedFold,
    names: tuple[str, ...],
    repeat_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the risks of `fold` with each of `names` permuted in turn: (names, repeats, subjects).

    The history columns of a time-varying covariate are permuted with it.
    """
    rows = np.tile(np.arange(len(fold.x)), (len(names), repeat_count, 1))
    copies = fold.x.iloc[rows.ravel()].reset_index(drop=True)
    for index, name in enumerate(names):
        source_rows = rows.copy()
        source_rows[index] = rng.permuted(rows[index], axis=1)
        for column in fold.x.columns.intersection([name, *get_history_column_names([name])]):
            copies[column] = fold.x[column].array[source_rows.ravel()]
    return fold.predictor.predict(copies, assessment.times[-1:], assessment.start)[1].reshape(rows.shape)
