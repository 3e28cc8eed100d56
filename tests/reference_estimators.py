"""Textbook estimators that the package does not need, as references for its own."""

import numpy as np


def estimate_aalen_johansen(outcome, cause, times):
    """Return the cumulative incidence of `cause` at `times`, from explicit risk sets over (entry, time]."""
    weight = np.ones(len(outcome.time)) if outcome.weight is None else outcome.weight
    event_times = np.unique(outcome.time[(outcome.event > 0) & (weight > 0)])[:, None]
    risk_set_size = (((outcome.entry < event_times) | (outcome.entry == 0)) & (event_times <= outcome.time)) @ weight
    total_hazard, cause_hazard = (
        ((outcome.time == event_times) & event_mask) @ weight / risk_set_size
        for event_mask in (outcome.event > 0, outcome.event == cause)
    )
    survival_before = np.append([1], np.cumprod(1 - total_hazard))[:-1]
    return (survival_before * cause_hazard) @ (event_times <= times)
