"""`survpfn predict` on the cohort itself: each row is predicted by a model fitted without its subject."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from survpfn.app.designs.registry import get_adapter
from survpfn.app.models import DesignEstimator, FitConfig, create_grouped_folds
from survpfn.app.prediction.request import PredictionRequest
from survpfn.app.prediction.table import PredictionBatch, predict_batch
from survpfn.common.errors import InputError
from survpfn.data.cohort.assemble import CohortFile
from survpfn.eval.folds import map_splits
from survpfn.model.support import TimeSupport


def resolve_cohort_request(request: PredictionRequest, source: CohortFile) -> PredictionRequest:
    """Validate `request`, and fill in its defaults from the full cohort, so that all folds share them."""
    adapter, outcome = get_adapter(source.design), source.cohort.outcome
    adapter.validate_request(request)
    if request.state or request.entered is not None:
        raise InputError("--state and --entered require --new FILE: a cohort's rows start in their recorded states.")
    return request.resolve_defaults(
        TimeSupport.from_outcome(adapter.get_follow_up(source)).get_supported_range, outcome.time[outcome.event == 1]
    )


def predict_out_of_fold(source: CohortFile, fit_config: FitConfig, request: PredictionRequest) -> list[PredictionBatch]:
    """Return one batch per fold, ordered by first row. Rows without an outcome use a fit to the full cohort."""
    adapter, start_times = get_adapter(source.design), _read_start_times(source, request)
    is_selected = adapter.select_prediction_rows(source, start_times[source.x.index].to_numpy())
    is_selected = is_selected & ~source.x.index.duplicated()  # --frequency-weight repeats the rows of the file
    identifiers = source.rows.identifiers[~source.rows.identifiers.index.duplicated()]
    adapter.validate_event_counts(source)

    def predict_rows(model: DesignEstimator, x: pd.DataFrame, *messages: str) -> PredictionBatch:
        time = start_times[x.index].to_numpy() if request.given_column else start_times.iloc[0]
        start = adapter.get_cohort_start(source, x.index, time)
        return predict_batch(model, x, identifiers, request, start, [list(messages) for _ in x.index])

    def predict_fold(train: np.ndarray, test: np.ndarray) -> PredictionBatch:
        model = adapter.fit_model(source.select_rows(train), replace(fit_config, is_fold=True))
        return predict_rows(model, adapter.get_test_covariates(model, source, test)[is_selected[test]])

    splits = [(train, test) for train, test in create_grouped_folds(source) if is_selected[test].any()]
    batches = list(map_splits(predict_fold, splits, "Predicting"))
    if adapter.predicts_rows_without_outcome and len(x := source.rows.x[~source.has_outcome]):
        batches.append(predict_rows(adapter.fit_model(source, fit_config), x, "no outcome recorded"))
    return sorted(batches, key=lambda batch: batch.x.index[0])


def concatenate_in_file_order(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Return the folds' tables as one table, sorted by row number."""
    table = pd.concat(tables).sort_index()
    table["notes"] = table.pop("notes")  # keep it last even if the folds have different `share_*` columns
    return table


def _read_start_times(source: CohortFile, request: PredictionRequest) -> pd.Series:
    """Return the start time of every row of the file. Dates of entry or visit are converted to the cohort's scale."""
    table, options = source.reader.table, source.options
    if request.given_column is None:
        return pd.Series(request.given, table.cells.index, float)
    column = table.require_column(request.given_column)
    if column in [table.require_column(name) for name in (options.entry, options.visit) if name] and options.start:
        return pd.Series(source.entry, source.x.index)[~source.x.index.duplicated()].reindex(table.cells.index)
    return source.reader.read_column(column, "number").astype(float)
