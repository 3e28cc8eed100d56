"""The estimators reject codes for missing values, as the commands do."""

import numpy as np
import pandas as pd
import pytest

from survpfn import MultiStateSurvPFN, RecurrentSurvPFN, SurvPFN, read_cohort
from survpfn.common.errors import InputError


def insert_code(x, code, dtype=float):
    return x.assign(age=x.age.round().mask(x.index.isin([7, 9]), code).astype(dtype))


@pytest.mark.parametrize("estimator", [SurvPFN, RecurrentSurvPFN, MultiStateSurvPFN])
@pytest.mark.parametrize(("code", "dtype"), [(-999, float), (-9, int), (9999, "Int64"), (-999, object), (999, str)])
def test_fit_rejects_a_code(cohort, estimator, code, dtype):
    x, y = cohort
    with pytest.raises(InputError, match=f"'age', row 7: {code} is far outside .* Replace {code} with NaN"):
        estimator().fit(insert_code(x, code, dtype), y)


def test_new_rows_are_checked_against_the_cohort_range(cohort):
    x, y = cohort
    model, row = SurvPFN().fit(x, y), insert_code(x, -999)[7:8]
    with pytest.raises(InputError, match="'age', row 7: -999 is far outside the cohort's range"):
        model.predict_survival(row, 365)
    with pytest.raises(InputError, match="'age', row 7: -999"):
        model.score(insert_code(x, -999), y)
    assert model.unfamiliar(row) == [["age is below the cohort's range"]]
    assert np.isfinite(model.predict(insert_code(x, 99))).all()  # a plausible age
    assert np.isfinite(model.set_params(check_missing_codes=False).predict(row)).all()


def test_a_value_that_was_fitted_as_real_is_accepted_in_new_rows(cohort):
    x = insert_code(cohort[0], -999)
    model = SurvPFN(check_missing_codes=False).fit(x, cohort[1]).set_params(check_missing_codes=True)
    assert np.isfinite(model.predict(x)).all()


def test_a_column_that_read_cohort_keeps_is_not_checked(cohort, tmp_path):
    x, y = cohort
    pd.concat([insert_code(x, -999), pd.DataFrame(y)], axis=1).to_csv(tmp_path / "cohort.csv", index=False)
    source = read_cohort(tmp_path / "cohort.csv", time="time", event="event", keep=["age"])
    model = SurvPFN().fit(source.x, source.y, **source.fit_arguments)
    assert model.schema_.low[model.schema_.names.index("age")] <= -999


def test_signalling_nan_is_an_ordinary_missing_value(cohort):
    (x, y), age = cohort, cohort[0].age.to_numpy(float, copy=True)
    age[0] = 99  # a candidate code, so that the check reads the whole column
    age.view(np.uint64)[5:10] = 0x7FF00000000007A2  # R's NA
    signalling, quiet = x.assign(age=age), x.assign(age=np.where(np.isnan(age), np.nan, age))
    np.testing.assert_array_equal(
        SurvPFN().fit(signalling, y).predict(signalling), SurvPFN().fit(quiet, y).predict(quiet)
    )
