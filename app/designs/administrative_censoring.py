"""Censor the outcomes of any study design at a given time per row."""

from dataclasses import replace

import numpy as np

from survpfn.data.cohort.assemble import CohortFile


def censor_cohort(source: CohortFile, limit: np.ndarray) -> CohortFile:
    """Return `source` with follow-up ending at `limit` (rows,), which must exceed each row's entry time.

    An interval that contains `limit` keeps its event if its midpoint is not later. Censoring all such rows at their
    lower bound would remove only the exposure of subjects with an event, and understate the hazard.
    """
    outcome = source.cohort.outcome
    is_censored = outcome.time > limit
    outcome = replace(outcome, time=np.minimum(outcome.time, limit), event=np.where(is_censored, 0, outcome.event))
    target = source.target
    if target is not None:
        columns = {"time": outcome.time, "event": outcome.event}
        if "to" in target:
            columns["to"] = target["to"].mask(is_censored).to_numpy()
        if "upper" in target:
            lower, upper = target["lower"].to_numpy(), target["upper"].to_numpy()
            is_open = is_censored | np.isinf(upper)
            columns["lower"] = np.where(is_censored, limit, lower)
            columns["upper"] = np.where(is_open, np.inf, np.minimum(upper, limit))
        target = target.assign(**{name: values for name, values in columns.items() if name in target})
    return replace(source, cohort=replace(source.cohort, outcome=outcome), target=target)
