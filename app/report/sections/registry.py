"""The report's sections, in the order of the page and of the JSON file."""

from typing import Any

from survpfn.app.report.sections.base import ReportSection
from survpfn.app.report.sections.calibration import CalibrationSection
from survpfn.app.report.sections.cohort import CohortSection
from survpfn.app.report.sections.decision_curves import DecisionCurvesSection
from survpfn.app.report.sections.effects import EffectsSection
from survpfn.app.report.sections.flow import FlowSection
from survpfn.app.report.sections.hazard_ratios import HazardRatiosSection
from survpfn.app.report.sections.importance import ImportanceSection
from survpfn.app.report.sections.methods import MethodsSection
from survpfn.app.report.sections.risk_groups import RiskGroupsSection
from survpfn.app.report.sections.scores import ScoresSection
from survpfn.app.report.sections.subgroups import SubgroupsSection
from survpfn.app.report.sections.table_one import TableOneSection
from survpfn.app.report.sections.verdict import VerdictSection

SECTIONS: dict[str, ReportSection[Any]] = {
    section.key: section
    for section in (
        VerdictSection(),
        CohortSection(),
        FlowSection(),
        TableOneSection(),
        ScoresSection(),
        CalibrationSection(),
        RiskGroupsSection(),
        SubgroupsSection(),
        DecisionCurvesSection(),
        ImportanceSection(),
        EffectsSection(),
        HazardRatiosSection(),
        MethodsSection(),
    )
}
