"""The adapter for repeated visits. A subject's current visit is predicted, plotted and scored as a standard row."""

from survpfn.app.designs.standard.adapter import StandardAdapter
from survpfn.data.cohort.assemble import CohortFile


class VisitsAdapter(StandardAdapter):
    predicts_rows_without_outcome = False
    single_row_notice = "Each row is taken as a patient's only visit, at the start. --given moves the start."

    def has_one_exact_time_per_subject(self, source: CohortFile) -> bool:
        return False
