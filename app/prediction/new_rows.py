"""`survpfn predict --new`: stream the rows of a new file through a fitted model."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from survpfn.app.designs.registry import get_adapter
from survpfn.app.models import DesignEstimator, add_stored_missing_codes
from survpfn.app.prediction.columns import raise_if_any_row, resolve_row_times
from survpfn.app.prediction.request import PredictionRequest
from survpfn.app.prediction.table import PredictionBatch, predict_batch
from survpfn.common.errors import InputError
from survpfn.data.cells.text import format_list
from survpfn.data.cohort.covariates import CovariateRows
from survpfn.data.cohort.new_rows import concatenate_chunks, read_new_chunks
from survpfn.data.cohort.options import CohortOptions, format_cli_option
from survpfn.data.variables import Kind
from survpfn.eval.folds import PROGRESS_DELAY
from survpfn.model.estimator import SurvPFN

logger = logging.getLogger(__name__)

EXPLANATION_BATCH_SIZE = 2**11  # an explanation costs dozens of predictions per row; small batches update the bar
MAX_LISTED_ROWS = 20


def resolve_model_request(request: PredictionRequest, model: DesignEstimator) -> PredictionRequest:
    """Validate `request` for `model`, and return it with the model's defaults filled in."""
    get_adapter(model.study_design).validate_request(request)
    return request.resolve_defaults(model.supported_range, model.typical_times_)


def predict_new_rows(
    model: DesignEstimator, path: Path, options: CohortOptions, request: PredictionRequest
) -> Iterator[PredictionBatch]:
    """Yield predictions for the file at `path`. Memory does not grow with the file, unless its rows are visits."""
    adapter = get_adapter(model.study_design)
    time_options = (request.given, request.entered, options.visit)
    extra_kinds: dict[str, Kind] = {name: "number" for name in time_options if isinstance(name, str)}
    extra_kinds |= adapter.get_start_columns(model, request)
    columns, identifiers = model.schema_.describe_columns(), model.notes_.get("identifiers", ())
    chunks = read_new_chunks(path, add_stored_missing_codes(options, model), columns, identifiers, extra_kinds)
    if options.visit:
        survival_model = adapter.require_survival_model(model, "--visit")
        chunks = iter([_select_current_visits(survival_model, concatenate_chunks(chunks), options.visit, request)])
    elif adapter.single_row_notice:
        logger.info(adapter.single_row_notice)
    outlier_count, listed_rows = 0, list[int]()
    with tqdm(desc="Predicting", unit=" rows", unit_scale=True, delay=PROGRESS_DELAY, disable=None) as progress:
        for chunk in chunks:
            if not options.visit:
                _raise_if_undeclared_visits(model, chunk)
            batch_size = EXPLANATION_BATCH_SIZE if request.explain else len(chunk.x)
            for x in (chunk.x.iloc[offset : offset + batch_size] for offset in range(0, len(chunk.x), batch_size)):
                notes = model.unfamiliar(x)
                outlier_rows = x.index[[bool(messages) for messages in notes]]
                outlier_count += len(outlier_rows)
                listed_rows.extend(outlier_rows[: MAX_LISTED_ROWS - len(listed_rows)])
                start = adapter.get_new_row_start(model, request, chunk.extra.loc[x.index], notes)
                yield predict_batch(model, x, chunk.identifiers, request, start, notes)
                progress.update(len(x))
    if outlier_count:
        message = "%d new rows lie outside the cohort; the notes column says how: rows %s."
        logger.warning(message, outlier_count, format_list(listed_rows))


def _select_current_visits(
    model: SurvPFN, rows: CovariateRows, visit_column: str, request: PredictionRequest
) -> CovariateRows:
    """Return each subject's latest visit at the start time, with the history features of its earlier visits."""
    if rows.identifiers.columns.empty:
        raise InputError("--visit reads several rows per subject. Name the subject's column with --id COL.")
    subject, visit_time = rows.identifiers.iloc[:, 0], rows.extra[visit_column]
    raise_if_any_row(visit_time.isna(), f"Column {visit_column!r} has no time", "Fill it in, or drop the row.")
    start_time = resolve_row_times(request.given or 0.0, rows.extra)
    next_time = visit_time.sort_values(kind="stable").groupby(subject).shift(-1).fillna(np.inf).loc[visit_time.index]
    is_current = (visit_time <= start_time) & (start_time < next_time)
    if not is_current.any():
        raise InputError(
            f"No subject has a visit by the start, --given {request.given or 0}: the first {visit_column!r} is "
            f"{visit_time.min():g}. Choose a later start with --given."
        )
    message = "%d of %d subjects were seen by the start, and are predicted from what was known then. --given moves it."
    logger.info(message, subject[is_current].nunique(), subject.nunique())
    return CovariateRows(rows.identifiers, model.with_history(rows.x, subject, visit_time)[is_current], rows.extra)


def _raise_if_undeclared_visits(model: DesignEstimator, rows: CovariateRows) -> None:
    """Reject repeated subjects without --visit, since a later visit would be read as covariates at the start."""
    visit_column = model.notes_.get("visit")
    if visit_column and rows.identifiers.iloc[:, :1].dropna().duplicated().any():
        raise InputError(
            "Some subjects have several rows, but --visit is not set. Name the column of visit times, as for the "
            f"training cohort: {format_cli_option('visit', visit_column)}"
        )
