"""Landmark Cox (van Houwelingen 2007): one ridge Cox model per `start`, fitted to the subjects at risk at that time."""

from typing import Self

import numpy as np
import pandas as pd

from survpfn.common.errors import InputError
from survpfn.data.cohort.cohort import Cohort
from survpfn.eval.baselines.proportional import RidgeCox
from survpfn.eval.predictor import CauseSpecificPredictor, clip_to_support
from survpfn.model.support import TimeSupport


class LandmarkCox:
    def fit(self, cohort: Cohort) -> Self:
        self.cohort, self.support = cohort, TimeSupport.from_outcome(cohort.outcome)
        self.models: dict[float, CauseSpecificPredictor] = {}
        return self

    def predict(
        self, x: pd.DataFrame, times: np.ndarray, start: float = 0, cause: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        start, times = clip_to_support(self.support, start, times)
        if start not in self.models:
            rows, landmark_outcome = self.cohort.select_at_landmark(start)
            if (event_count := np.count_nonzero(landmark_outcome.event)) < 2:  # the penalty is cross-validated
                raise InputError(
                    f"landmark_cox needs at least 2 events among the {len(rows)} subjects at risk at time {start:g}, "
                    f"got {event_count}."
                )
            self.models[start] = CauseSpecificPredictor(RidgeCox).fit(
                Cohort.from_data(self.cohort.x.iloc[rows], landmark_outcome)
            )
        return self.models[start].predict(x, times, start, cause)
