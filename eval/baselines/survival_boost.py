"""hazardous's SurvivalBoost, which models all causes jointly. Importing this module requires hazardous."""

from typing import Self

import numpy as np
import pandas as pd
from hazardous import SurvivalBoost

from survpfn.data.cohort.cohort import Cohort
from survpfn.eval.baselines.trees import convert_to_records
from survpfn.eval.feature_encoder import FeatureEncoder


class SurvivalBoostPredictor:
    def fit(self, cohort: Cohort) -> Self:
        y, self.encoder, self.causes = (
            convert_to_records(cohort.outcome),
            FeatureEncoder(cohort.x),
            cohort.outcome.causes,
        )
        event = np.searchsorted([0, *self.causes], cohort.outcome.event)
        self.model = SurvivalBoost(show_progressbar=False, random_state=0)
        self.model.fit(self.encoder(cohort.x), pd.DataFrame({"event": event, "duration": y["time"]}))
        return self

    def predict(
        self, x: pd.DataFrame, times: np.ndarray, start: float = 0, cause: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        curves = self.model.predict_cumulative_incidence(self.encoder(x), times)
        incidence = curves[:, 1 + self.causes.index(cause)]
        return incidence.mean(1), incidence
