"""The benchmark's Cox scores equal those of the same protocol written with scikit-survival and scikit-learn.

The reference takes only the data set from SurvPFN. Folds, encoding, tuning, fitting and metrics are independent.
"""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.preprocessing import StandardScaler, scale
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_ipcw, integrated_brier_score
from sksurv.util import Surv

from survpfn.data.datasets.survset import load_cohort
from survpfn.eval.models import ModelChoice
from survpfn.eval.protocol import cross_validate


def fit_cox(x, y, penalty):
    """Maximize Breslow's log partial likelihood - penalty / 2 * |coefficients|^2."""
    return CoxPHSurvivalAnalysis(alpha=penalty, ties="breslow").fit(x, y)


def predict_survival(model, x, times):
    return np.array([curve(times) for curve in model.predict_survival_function(x)])


def encode_covariates(x, train):
    """Standardize the numeric columns by the `train` rows, and add one indicator column per level."""
    numeric = x.select_dtypes("number")
    indicators = pd.get_dummies(x.drop(columns=numeric.columns), dtype=float)
    return np.hstack([StandardScaler().fit(numeric.iloc[train]).transform(numeric), indicators])


def select_penalty_on_holdout(x, y):
    """The paper's grid of penalties per row, by Harrell's C on a stratified 80/20 split."""
    train, test = train_test_split(np.arange(len(x)), test_size=0.2, stratify=y["event"], random_state=0)

    def score_penalty(row_penalty):
        return fit_cox(x[train], y[train], row_penalty * len(train)).score(x[test], y[test])

    return max([1e-6, 1e-3, 1e-1], key=score_penalty) * len(x)


def compute_log_partial_likelihood(risk, y):
    return sum(risk[row] - logsumexp(risk[y["time"] >= y["time"][row]]) for row in np.flatnonzero(y["event"]))


def select_penalty_by_cross_validation(x, y):
    """The penalty that maximizes the sum over 5 folds of l(all rows) - l(training rows)."""

    def score_penalty(penalty):
        total = 0
        for train, _ in StratifiedKFold(5, shuffle=True, random_state=0).split(x, y["event"]):
            risk = fit_cox(x[train], y[train], penalty).predict(x)
            total += compute_log_partial_likelihood(risk, y) - compute_log_partial_likelihood(risk[train], y[train])
        return total

    return max(np.logspace(5, -1, 13), key=score_penalty)


def compute_cox_spline_ici(survival, y, time):
    """Smooth by a Cox model, with a penalty of 0.01, on a 3-knot restricted cubic spline of log(-log(survival))."""
    linear = np.log(-np.log(survival))
    first, middle, last = knots = np.quantile(linear, [0.1, 0.5, 0.9])
    knot_weights = [1, -(last - first) / (last - middle), (middle - first) / (last - middle)]
    basis = scale(np.column_stack([linear, np.maximum(linear[:, None] - knots, 0) ** 3 @ knot_weights]))
    return np.abs(predict_survival(fit_cox(basis, y, 0.01), basis, time) - survival).mean()


def compute_reference_scores(table, y, select_penalty):
    """Return Uno's C, the IBS and the ICI of each fold: (5, 3)."""
    scores = []
    for train, test in StratifiedKFold(5, shuffle=True, random_state=42).split(table, y["event"]):
        x, train_time, test_time = encode_covariates(table, train), y["time"][train], y["time"][test]
        model = fit_cox(x[train], y[train], select_penalty(x[train], y[train]))
        min_time = max(train_time.min(), test_time.min()) + 1e-6
        max_time = min(train_time.max(), test_time.max()) - 1e-6
        grid, median_time = np.linspace(min_time, max_time, 50), np.median(y["time"])
        # scikit-survival rejects test times after the last training time. Such rows are event-free on the whole
        # grid, so censoring them at that time does not change the Brier score.
        last_time = train_time.max()
        truncated = Surv.from_arrays(y["event"][test] & (test_time <= last_time), np.minimum(test_time, last_time))
        scores.append(
            [
                concordance_index_ipcw(y[train], y[test], model.predict(x[test]), max_time)[0],
                integrated_brier_score(y[train], truncated, predict_survival(model, x[test], grid), grid),
                compute_cox_spline_ici(predict_survival(model, x[test], median_time), y[test], median_time),
            ]
        )
    return np.array(scores)


@pytest.mark.parametrize(
    ("model", "select_penalty"), [("cox", select_penalty_on_holdout), ("ridge_cox", select_penalty_by_cross_validation)]
)
def test_fold_scores_equal_the_scikit_survival_reference(model, select_penalty):
    cohort = load_cohort("veteran")
    y = Surv.from_arrays(cohort.outcome.event > 0, cohort.outcome.time)
    scores = pd.DataFrame(cross_validate(ModelChoice.from_text(model).create_predictors, cohort, seed=42))
    expected = compute_reference_scores(cohort.x, y, select_penalty)
    # Both optimizers converge to far better than this tolerance.
    np.testing.assert_allclose(scores[["c", "ibs", "ici"]].to_numpy(float), expected, rtol=0, atol=1e-6)
