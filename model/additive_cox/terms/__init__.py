"""Explicit terms (thresholds, interactions, curves and time windows), selected by evidence. See docs/terms.md.

Time is indexed by the cohort's distinct event times. A *block* is a range of them on the search grid, and a *segment*
is a range between consecutive window edges, in which every row's hazard ratio is constant.
"""
