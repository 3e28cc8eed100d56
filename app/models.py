"""What the commands do with a model of any design: fit it to a cohort file, and record how that file was read."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from survpfn.common.errors import InputError
from survpfn.common.formats import Record
from survpfn.data.cohort.assemble import CohortFile
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.cohort.options import CohortOptions
from survpfn.data.designs.study_design import DESIGN_OPTIONS, StudyDesign
from survpfn.data.schema import Schema
from survpfn.eval.folds import create_cross_validation_splits
from survpfn.model.estimator import SurvPFN

# Stored in `notes_`, so that a later file with outcomes is read the same way. A closing date applies to one file only.
OUTCOME_OPTIONS = (
    *("time", "event", "start", "end", "entry", "id", "terminal_event", "case_weight", "frequency_weight"),
    *DESIGN_OPTIONS,
)
FOLD_SEED = 42


class DesignEstimator(Protocol):
    """The interface that the estimators of all study designs share."""

    notes_: Record
    schema_: Schema
    start_: float
    end_: float
    typical_times_: np.ndarray

    @property
    def study_design(self) -> StudyDesign: ...

    def fit(self, X: Any, y: Any) -> Any: ...

    def save(self, path: str | PathLike[str]) -> None: ...

    def supported_range(self, given: float | None = None) -> tuple[float, float]: ...

    def follow_up_end(self, given: Any) -> np.ndarray: ...

    def unfamiliar(self, X: Any) -> list[list[str]]: ...


@dataclass(frozen=True)
class FitConfig:
    """The estimator settings of a command."""

    weights: str | Path | None = None
    device: str = "auto"
    hold_covariates: bool = False
    is_fold: bool = False  # the rows are a training fold of a cohort whose event counts were already validated

    def create_survival_estimator(self) -> SurvPFN:
        """Return an unfitted `SurvPFN` with these settings."""
        covariate_mode = "held" if self.hold_covariates else "forecast"
        # The reader has checked the whole file for missing-value codes, with --keep as the override.
        return SurvPFN(self.weights, self.device, covariate_mode, check_missing_codes=False)

    def fit_survival_model(self, source: CohortFile) -> SurvPFN:
        """Return a `SurvPFN` fitted to `source`, whose outcome must be a time to a first event."""
        return fit_estimator(self.create_survival_estimator(), source)


def fit_estimator[M: DesignEstimator](estimator: M, source: CohortFile) -> M:
    """Fit `estimator` to `source` in place, store the file's read options in its `notes_`, and return it."""
    estimator.fit(source.x, source.validated_y, **source.fit_arguments)
    options = source.options
    estimator.notes_ = {
        "causes": {str(code): source.status.format_label(code) for code in source.cohort.outcome.causes},
        "identifiers": source.rows.identifiers.columns.tolist(),
        "missing": list(options.missing),
        "outcome": {name: getattr(options, name) for name in OUTCOME_OPTIONS if getattr(options, name)},
        "labels": {str(code): labels for code, labels in source.status.labels.items()},
        "visit": options.visit,
        "unit": "days" if options.start else None,
    }
    return estimator


def create_grouped_folds(source: CohortFile) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (train, test) row indices that keep each group in one fold and every cause in every training set."""
    outcome = source.cohort.outcome
    folds = create_cross_validation_splits(Cohort(source.x, outcome, source.group), seed=FOLD_SEED)
    for cause in outcome.causes:
        if not all(cause in outcome.event[train] for train, _ in folds):
            label = source.status.format_label(cause) or source.options.terminal_event
            raise InputError(
                f"Too few subjects or groups have the event {label!r}: cross-validation needs it in every training "
                "fold. Add data, or predict other rows with --new."
            )
    return folds


def get_cause_names(model: SurvPFN) -> list[str]:
    """Return the event labels in the order of `model.causes_`, or the codes if the model was fitted in Python."""
    return [model.notes_.get("causes", {}).get(str(cause), str(cause)) for cause in model.causes_]


def add_stored_missing_codes(options: CohortOptions, model: DesignEstimator) -> CohortOptions:
    """Return `options` with the --missing codes of the model's training cohort, which apply to every later file."""
    return replace(options, missing=(*model.notes_.get("missing", ()), *options.missing))
