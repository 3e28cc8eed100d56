"""The output of `survpfn predict` for a batch of rows: its table, and the plot of one patient."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from survpfn.app.designs.registry import get_adapter
from survpfn.app.models import DesignEstimator
from survpfn.app.prediction.columns import PredictionStart, RowNotes, append_notes
from survpfn.app.prediction.request import PredictionRequest
from survpfn.common.errors import InputError, UnseenLevelWarning, UnsupportedTimeWarning


@dataclass(frozen=True)
class PredictionBatch:
    """Rows predicted by one model. `x` and `table` are indexed by row number in the input file."""

    model: DesignEstimator
    x: pd.DataFrame
    start: PredictionStart
    table: pd.DataFrame  # identifier columns, then prediction columns


def predict_batch(
    model: DesignEstimator,
    x: pd.DataFrame,
    identifiers: pd.DataFrame,
    request: PredictionRequest,
    start: PredictionStart,
    notes: RowNotes,
) -> PredictionBatch:
    """Predict the rows of `x`. A value that the cohort does not support is NaN, with the reason appended to `notes`."""
    adapter = get_adapter(model.study_design)
    start_times = np.broadcast_to(start.time, len(x))
    end_times = model.follow_up_end(start_times)
    is_unsupported, query_start = np.isnan(end_times), start
    if np.ndim(start.time):  # substitute a valid time for a missing or unsupported one; the row is set to NaN below
        query_start = replace(start, time=np.where(is_unsupported, model.start_, start_times))
    with warnings.catch_warnings():  # the notes column reports both conditions per row
        warnings.simplefilter("ignore", UnsupportedTimeWarning)
        warnings.simplefilter("ignore", UnseenLevelWarning)
        table = pd.DataFrame(adapter.predict_columns(model, x, request, query_start), x.index)
    table.loc[is_unsupported] = np.nan

    origin, times = start_times * request.elapsed, (*request.times, request.horizon or 0)
    is_after_end, is_before_start = max(times) + origin > end_times, min(times) + origin < start_times
    adapter.annotate_table(table, notes, start, end_times, ~(is_after_end | is_before_start | is_unsupported))
    if request.given:
        table["given"] = start_times
    append_notes(notes, is_after_end, "follow-up ends at {:g}", end_times)
    append_notes(notes, is_before_start, "times before its start at {:g} are left empty", start_times)
    is_missing = np.isnan(start_times)
    append_notes(notes, is_unsupported & ~is_missing, "nobody in the cohort was at risk at {:g}", start_times)
    append_notes(notes, is_missing, "its start is missing", start_times)
    table["notes"] = ["; ".join(messages) for messages in notes]
    id_columns = identifiers.loc[x.index] if identifiers.shape[1] else pd.DataFrame({"row": x.index}, x.index)
    return PredictionBatch(model, x, start, id_columns.join(table, suffixes=("_in_file", "")))


def save_patient_plot(
    batches: Iterable[PredictionBatch], request: PredictionRequest, patient_id: str | None, path: Path
) -> Iterator[PredictionBatch]:
    """Yield `batches` unchanged, and plot the row with `patient_id` (default: the first row) to `path`.

    The figure is saved after the last batch, so that an invalid row leaves neither the table nor the figure.
    """
    from survpfn.common.figures import save_figure

    figure = None
    for batch in batches:
        matches = [0] if patient_id is None else np.flatnonzero(batch.table.iloc[:, 0].astype(str) == patient_id)
        if figure is None and len(matches):
            model, row = batch.model, matches[0]
            x, start = batch.x.iloc[[row]], batch.start.select_row(row)
            figure = get_adapter(model.study_design).plot_prediction(model, x, request, start)
        yield batch
    if figure is None:
        raise InputError(f"--patient is {patient_id!r}, but no predicted row has that identifier. Check it and --id.")
    save_figure(figure, path)
