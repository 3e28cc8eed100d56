"""The effective sample size of weighted or clustered rows.

A Cox score is a sum of weighted martingale residuals w r, with r = event - expected events. A likelihood with frequency
weights takes its variance to be sum(w r^2). The robust variance is the sum, over independent subjects, of (the
subject's sum of w r)^2. Scaling all weights by their ratio makes the two equal, so priors and intervals reflect the
information in the data. With equal residuals, the weights then sum to Kish's effective sample size.
"""

from dataclasses import replace

import numpy as np

from survpfn.data.outcome import Outcome
from survpfn.model.additive_cox.time_transform import NelsonAalenTransform
from survpfn.stats.follow_up import get_case_weights


def scale_to_effective_size(outcome: Outcome, subject: np.ndarray | None = None, overlapping: bool = False) -> Outcome:
    """Return a single-cause `outcome` with its sampling weights scaled to frequency weights.

    The result is invariant to a constant factor in the weights. `subject` (rows,) is each row's subject index.
    `overlapping` is True if a subject's rows repeat the same follow-up, and False if they partition it.
    """
    if outcome.weight is None and not overlapping:
        return outcome
    weight = get_case_weights(outcome) / get_case_weights(outcome).max()
    subject = np.arange(len(outcome)) if subject is None else subject
    residual = _compute_null_residuals(replace(outcome, weight=weight / weight.mean()))
    subject_scores = np.bincount(subject, weight * residual)
    model_variance = weight @ residual**2 if overlapping else subject_scores @ np.bincount(subject, residual)
    robust_variance = subject_scores @ subject_scores
    scale = model_variance / robust_variance if model_variance > 0 and robust_variance > 0 else 1
    return replace(outcome, weight=weight * scale)


def _compute_null_residuals(outcome: Outcome) -> np.ndarray:
    """Return the martingale residuals (rows,) of the Nelson-Aalen estimate."""
    event_mask = outcome.event > 0
    if not event_mask.any():
        return np.ones(len(event_mask))  # falls back to Kish's effective sample size
    cumulative_hazard = NelsonAalenTransform.fit(outcome.entry, outcome.time, event_mask, outcome.weight)
    return event_mask - (cumulative_hazard(outcome.time) - cumulative_hazard(outcome.entry))
