"""The suites of public evaluation cohorts, mostly from SurvSet. None of them is used in pretraining."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from SurvSet.data import SurvLoader

from survpfn.common.errors import InputError
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.datasets.additional_cohorts import COMPETING_RISKS_LOADERS, OUTSIDE_COHORT_LOADERS
from survpfn.data.outcome import Outcome

FIXED_SUITES = ("paper", "small", "large", "wide")  # SurvSet's cohorts with time-fixed covariates
ADDITIONAL_SUITES = {"competing": COMPETING_RISKS_LOADERS, "outside": OUTSIDE_COHORT_LOADERS}
SUITES = (*FIXED_SUITES, "varying", *ADDITIONAL_SUITES)
PAPER_COHORTS = (
    *("Bergamaschi", "breast", "cancer", "cgd", "colon", "diabetes", "e1684", "follic", "GBSG2", "glioma"),
    *("grace", "Melanoma", "mgus", "ova", "ovarian", "pbc", "retinopathy", "stagec", "uis", "Unemployment"),
    *("veteran", "Z243"),
)


@cache
def _get_loader() -> Any:
    return SurvLoader()


def list_suite_cohorts(suite: str) -> list[str]:
    """Return the names of the cohorts in `suite`, as `load_cohort` accepts them."""
    if suite not in SUITES:
        raise InputError(f"Unknown suite {suite!r}. Choose from {', '.join(SUITES)} or all.")
    if suite in ADDITIONAL_SUITES:
        return list(ADDITIONAL_SUITES[suite])
    return sorted(
        (entry.ds for entry in _get_loader().df_ds.itertuples() if _assign_suite(entry) == suite), key=str.lower
    )


def _assign_suite(entry: Any) -> str:
    """Return the suite of a row of SurvSet's catalogue, in which `is_td` marks time-varying covariates."""
    if entry.is_td:
        return "varying"
    if entry.ds in PAPER_COHORTS:
        return "paper"
    if entry.n_fac + entry.n_num > 100:
        return "wide"
    return "large" if entry.n > 1000 else "small"


def load_cohort(name: str) -> Cohort:
    if loader := (COMPETING_RISKS_LOADERS | OUTSIDE_COHORT_LOADERS).get(name):
        return loader()
    table: pd.DataFrame = _get_loader().load_dataset(name)["df"]
    factor_columns = [column for column in table if column.startswith("fac_")]
    x = table[[column for column in table if column.startswith(("num_", "fac_"))]].copy()
    x[factor_columns] = x[factor_columns].astype(object).astype("category")  # removes any level order
    time, event = table["time"].to_numpy(float), table["event"].to_numpy().astype(bool).astype(int)
    if "time2" in table:  # start-stop rows, with the interval (time, time2]
        return Cohort.from_data(x, Outcome(time, table["time2"].to_numpy(float), event), table["pid"])
    return Cohort.from_data(x, Outcome(np.zeros(len(time)), time, event))
