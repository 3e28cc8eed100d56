"""The adapter for interval-censored times. Predictions are those of the standard design; scores are not."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from survpfn.app.designs.standard.adapter import StandardAdapter
from survpfn.app.models import FitConfig
from survpfn.app.prediction.request import PredictionRequest
from survpfn.data.cohort.assemble import CohortFile
from survpfn.data.designs.censoring_intervals import Intervals
from survpfn.data.outcome import Outcome

if TYPE_CHECKING:
    from survpfn.app.report.assessment import Assessment
    from survpfn.app.report.plan import ValidationPlan


class IntervalAdapter(StandardAdapter):
    def has_one_exact_time_per_subject(self, source: CohortFile) -> bool:
        return False

    def get_follow_up(self, source: CohortFile) -> Outcome:
        return Intervals.parse(source.y, source.entry).follow_up

    def assess_model(
        self,
        plan: ValidationPlan,
        request: PredictionRequest,
        fit_config: FitConfig,
        compare: Sequence[str],
        unit: str | None,
    ) -> Assessment:
        from survpfn.app.designs.assessment import assess_with_scorer
        from survpfn.app.designs.interval.scoring import IntervalScorer

        fit_model = partial(self.fit_model, fit_config=fit_config)
        return assess_with_scorer(plan, request, compare, fit_model, IntervalScorer)
