"""Figures of predictions, and of a report's numbers. Each function returns a matplotlib Figure."""

from survpfn.app.designs.multi_state.plots import plot_states
from survpfn.app.designs.recurrent.plots import plot_mean_count
from survpfn.app.designs.standard.plots import plot_explanation, plot_incidence, plot_survival
from survpfn.app.report.sections.calibration import plot_calibration
from survpfn.app.report.sections.decision_curves import plot_decision_curves
from survpfn.app.report.sections.effects import plot_effects
from survpfn.app.report.sections.importance import plot_importance
from survpfn.app.report.sections.risk_groups import plot_risk_groups

__all__ = [
    "plot_calibration",
    "plot_decision_curves",
    "plot_effects",
    "plot_explanation",
    "plot_importance",
    "plot_incidence",
    "plot_mean_count",
    "plot_risk_groups",
    "plot_states",
    "plot_survival",
]
