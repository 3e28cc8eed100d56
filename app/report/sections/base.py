"""The interface of a report section, and the inputs from which sections compute their results."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from survpfn.app.models import FitConfig
from survpfn.app.report.assessment import Assessment
from survpfn.app.report.first_event import FirstEventAssessment
from survpfn.app.report.held_out import fit_final_predictor
from survpfn.app.report.plan import ValidationPlan
from survpfn.app.report.resampling import draw_bootstrap_weights
from survpfn.eval.predictor import SurvPFNPredictor

# The content of the JSON file: "version", "file", "unit", "axis" and "horizon", then each section's result by its key.
type Report = dict[str, Any]
type TableRow = dict[str, Any]


class ReportSection[Result](ABC):
    """One section of the report.

    `Result` is plain JSON data. It is empty or None if the section does not apply to the study design or was not
    requested; `build_tables` and `build_figures` are then not called.
    """

    key: ClassVar[str]  # of the result in the report
    # Jinja source of the section's HTML. It can use the report's keys and the macros of page.html.jinja.
    template: ClassVar[str]
    table_names: ClassVar[tuple[str, ...]] = ()  # these two name the exported files
    figure_names: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def compute_result(self, context: ReportContext) -> Result:
        """Return the section's numbers."""

    def build_tables(self, report: Report) -> list[Iterable[TableRow]]:
        """Return the rows of one flat table for each of `table_names`."""
        return []

    def build_figures(self, report: Report) -> list[Figure]:
        """Return one figure for each of `figure_names`."""
        return []

    def get_template_variables(self, report: Report) -> dict[str, Any]:
        """Return the values and functions that `template` needs in addition to the report's keys."""
        return {}


@dataclass(frozen=True)
class ReportContext:
    """The inputs of `ReportSection.compute_result`, and a cache of its results."""

    plan: ValidationPlan
    assessment: Assessment
    fit_config: FitConfig
    score_columns: Sequence[str]  # existing scores that serve as baseline models
    subgroup_columns: Sequence[pd.Series]  # of the test cohort
    unit: str | None
    _results: dict[str, Any] = field(default_factory=dict, init=False)

    def get_result[Result](self, section: ReportSection[Result]) -> Result:
        """Return the result of `section`, computed on first use. Sections may therefore depend on later ones."""
        if section.key not in self._results:
            self._results[section.key] = section.compute_result(self)
        return self._results[section.key]

    @cached_property
    def bootstrap_weights(self) -> np.ndarray:
        """(subjects, 1 + resamples). All models and sections use the same resamples, so differences are paired."""
        return draw_bootstrap_weights(self.plan.test.cluster[self.assessment.rows])

    @property
    def first_event(self) -> FirstEventAssessment | None:
        """`assessment` if it is of the risk of a first event, which several sections require."""
        return self.assessment if isinstance(self.assessment, FirstEventAssessment) else None

    @cached_property
    def final_predictor(self) -> SurvPFNPredictor | None:
        """The first-event model that was validated. Under cross-validation, it is fitted to the full cohort."""
        return fit_final_predictor(self.plan, self.fit_config, self.first_event) if self.first_event else None
