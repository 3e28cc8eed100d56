"""SurvPFN on small simulated cohorts: study designs, rare indicators, crossing hazards and interval coverage."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from survpfn.benchmarks.truth.scoring import UnpenalizedCox
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.eval.predictor import CauseSpecificPredictor, Predictor, SurvPFNPredictor
from survpfn.model.estimator import SurvPFN
from survpfn.stats.kaplan_meier import estimate_kaplan_meier

TIMES = np.array([0.25, 0.5, 1.0, 1.5])
type ArrayRiskFunction = Callable[[np.ndarray], np.ndarray]  # (rows, columns) to log hazard ratios (rows,)


def compute_linear_risk(x: np.ndarray) -> np.ndarray:
    return x[:, :4] @ [0.7, -0.5, 0.3, 0.2]


def compute_nonlinear_risk(x: np.ndarray) -> np.ndarray:
    return 0.8 * np.abs(x[:, 0]) + 0.6 * x[:, 1] * x[:, 2] + 0.7 * (x[:, 3] > 0.5) - 0.8


def compute_threshold_risk(x: np.ndarray) -> np.ndarray:
    return 1.5 * ((x[:, 0] > 0) & (x[:, 1] > 0)) + 0.5 * x[:, 2] - 0.4


RISK_FUNCTIONS = {"linear": compute_linear_risk, "curved": compute_nonlinear_risk, "threshold": compute_threshold_risk}


@dataclass(frozen=True)
class SmallCohortBenchmark:
    """Each public method returns a mean over seeded replicates of one simulation."""

    weights: str | None = None
    replicate_count: int = 20
    seed: int = 0

    def measure_competing_risks_error(self, compute_risk: ArrayRiskFunction, row_count: int = 2000) -> np.ndarray:
        """Return the mean absolute error of the first cause's incidence: SurvPFN's, then Cox's."""

        def run_replicate(rng: np.random.Generator) -> list[float]:
            x = rng.normal(size=(row_count + 300, 5))
            cause_rate = 0.5 * np.exp(compute_risk(x))
            total_rate = cause_rate + 0.3 * np.exp(0.5 * x[:, 1] + 0.4 * x[:, 4])
            event_time = rng.exponential(1 / total_rate)
            cause = np.where(rng.random(len(x)) < cause_rate / total_rate, 1, 2)
            cohort = _apply_censoring(rng, x, event_time, cause)
            truth = (cause_rate / total_rate)[:, None] * -np.expm1(-total_rate[:, None] * TIMES)
            return self._compute_errors(cohort[np.arange(row_count)], x[row_count:], truth[row_count:])

        return self._average_replicates(run_replicate)

    def measure_delayed_entry_error(self, compute_risk: ArrayRiskFunction, row_count: int = 2000) -> np.ndarray:
        """Return SurvPFN's and Cox's error on an age scale, with entry from age 4 and a hazard that rises with age."""

        def run_replicate(rng: np.random.Generator) -> list[float]:
            x, new_x = rng.normal(size=(row_count, 5)), rng.normal(size=(300, 5))
            entry = rng.uniform(4, 6.5, row_count)
            event_time = np.sqrt(entry**2 + rng.exponential(20 * np.exp(-compute_risk(x))))
            censoring_time = entry + rng.uniform(0.5, 3, row_count)
            outcome = Outcome(entry, np.minimum(event_time, censoring_time), (event_time <= censoring_time) * 1)
            truth = -np.expm1(-np.exp(compute_risk(new_x))[:, None] * ((5 + TIMES) ** 2 - 25) / 20)
            return self._compute_errors(Cohort.from_data(pd.DataFrame(x), outcome), new_x, truth, 5)

        return self._average_replicates(run_replicate)

    def measure_time_varying_error(self, compute_risk: ArrayRiskFunction, subject_count: int = 1000) -> np.ndarray:
        """Return SurvPFN's and Cox's error when covariates vary over ten start-stop rows per subject."""

        def run_replicate(rng: np.random.Generator) -> list[float]:
            subject_means = 0.7 * rng.normal(size=(subject_count, 1, 5))
            x = (subject_means + 0.7 * rng.normal(size=(subject_count, 10, 5))).reshape(-1, 5)
            interval_edges = np.tile(np.linspace(0, 2.5, 11), (subject_count, 1))
            cohort = _simulate_start_stop_rows(rng, x, 0.4 * np.exp(compute_risk(x)), interval_edges)
            new_x = rng.normal(size=(300, 5))
            truth = -np.expm1(-0.4 * np.exp(compute_risk(new_x))[:, None] * TIMES)
            return self._compute_errors(cohort, new_x, truth, 0.5)

        return self._average_replicates(run_replicate)

    def estimate_treatment_hazard_ratio(
        self, hazard_ratio: float, visit_count: int = 0, subject_count: int = 600
    ) -> float:
        """Return the estimated hazard ratio of a treatment that starts mid-study, under a decreasing baseline hazard.

        Each of `visit_count` visits starts a row with a new value of a marker.
        """

        def run_replicate(rng: np.random.Generator) -> float:
            treatment_time = rng.uniform(0, 3, (subject_count, 1))
            visit_times = np.tile(np.linspace(0, 2, max(visit_count, 1) + 1), (subject_count, 1))
            interval_edges = np.sort(np.hstack([visit_times, np.minimum(treatment_time, 2)]))
            x = np.repeat(rng.normal(size=(subject_count, 1, 4)), interval_edges.shape[1] - 1, 1)
            x[..., 0] = interval_edges[:, :-1] >= treatment_time
            x[..., 3] += 0.5 * rng.normal(size=x.shape[:2]) * (visit_count > 0)
            x = x.reshape(-1, 4)
            rate = 0.6 * np.exp(x @ [np.log(hazard_ratio), 0.5, -0.3, 0.3])
            cohort = _simulate_start_stop_rows(rng, x, rate, interval_edges, shape=0.8)
            return self._estimate_log_ratio(cohort, *_build_contrast(rng.normal(size=(200, 4))), 0.5, 1.5)

        return float(np.exp(self._average_replicates(run_replicate)))

    def estimate_xor_log_hazard_ratio(
        self, binary: bool = True, row_count: int = 3000, column_count: int = 200
    ) -> float:
        """Return the estimate of a log hazard ratio of 1.5 for x0 > 0 XOR x1 > 0. If `binary`, both are indicators."""

        def run_replicate(rng: np.random.Generator) -> float:
            x = rng.normal(size=(row_count + 400, column_count))
            x[:, :2] = x[:, :2] > 0 if binary else x[:, :2]
            xor_mask = (x[:, 0] > 0) != (x[:, 1] > 0)
            cohort = _apply_censoring(rng, x, rng.exponential(3 * np.exp(-1.5 * xor_mask)))[np.arange(row_count)]
            new_x, xor_mask = x[row_count:], xor_mask[row_count:]
            return self._estimate_log_ratio(cohort, new_x[xor_mask][:150], new_x[~xor_mask][:150], 0, 1)

        return float(self._average_replicates(run_replicate))

    def measure_few_events_risk_ratio(self, event_count: int = 5, row_count: int = 300) -> float:
        """Return the mean predicted risk over the observed risk, in a cohort with `event_count` events."""

        def run_replicate(rng: np.random.Generator) -> float:
            x = rng.normal(size=(row_count + 300, 6))
            event_time = rng.exponential(np.exp(-0.5 * x[:row_count, 0]))
            end = np.sort(event_time)[event_count - 1 : event_count + 1].mean()
            outcome = Outcome(np.zeros(row_count), np.minimum(event_time, end), (event_time <= end) * 1)
            model = self._fit_model(Cohort.from_data(pd.DataFrame(x[:row_count]), outcome))
            return (1 - model.predict_survival(x[row_count:], end)).mean() * row_count / event_count

        return float(self._average_replicates(run_replicate))

    def estimate_rare_indicator_hazard_ratio(self, row_count: int = 300, hazard_ratio: float = 5) -> float:
        """Return the estimated hazard ratio of an indicator that is set in 1% of the rows."""

        def run_replicate(rng: np.random.Generator) -> float:
            x = rng.normal(size=(row_count, 5))
            x[:, 0] = np.arange(row_count) < row_count // 100
            cohort = _apply_censoring(rng, x, rng.exponential(2 * np.exp(-x[:, :2] @ [np.log(hazard_ratio), 0.5])))
            return self._estimate_log_ratio(cohort, *_build_contrast(x[:100]), 0, 0.5)

        return float(np.exp(self._average_replicates(run_replicate)))

    def measure_crossing_recovery(self, row_count: int = 300, crossing_time: float = 1) -> float:
        """Return the estimated over the true change of a log hazard ratio, from +0.7 to -0.7 at `crossing_time`.

        Three in four events occur before time 1, and nine in ten before 1.6.
        """

        def run_replicate(rng: np.random.Generator) -> float:
            x = rng.normal(size=(row_count, 4))
            x[:, 0] = x[:, 0] > 0
            early_rate, late_rate = (0.5 * np.exp(effect * x[:, 0] + 0.4 * x[:, 1]) for effect in (0.7, -0.7))
            hazard_at_event, hazard_at_crossing = rng.exponential(size=row_count), early_rate * crossing_time
            late_time = crossing_time + (hazard_at_event - hazard_at_crossing) / late_rate
            event_time = np.where(hazard_at_event < hazard_at_crossing, hazard_at_event / early_rate, late_time)
            cohort, contrast = _apply_censoring(rng, x, event_time), _build_contrast(x[:100])
            early_log_ratio = self._estimate_log_ratio(cohort, *contrast, 0, crossing_time)
            return (early_log_ratio - self._estimate_log_ratio(cohort, *contrast, crossing_time, 3)) / 1.4

        return float(self._average_replicates(run_replicate))

    def measure_marginal_curve_error(self, row_count: int, spike_fraction: float = 0) -> np.ndarray:
        """Return the mean absolute error of the marginal survival around time 1: SurvPFN's, then Kaplan-Meier's.

        `spike_fraction` of the rows have an event within 0.02 of that time, in addition to a constant hazard.
        """
        times = np.array([0.5, 0.9, 0.98, 1.02, 1.1, 1.5])
        truth = np.exp(-0.4 * times) * (1 - spike_fraction * (times > 1))

        def run_replicate(rng: np.random.Generator) -> list[float]:
            spike_time = np.where(rng.random(row_count) < spike_fraction, rng.uniform(0.98, 1.02, row_count), np.inf)
            x = rng.normal(size=(row_count, 2))
            cohort = _apply_censoring(rng, x, np.minimum(rng.exponential(2.5, row_count), spike_time))
            survival = self._fit_model(cohort).predict_survival(cohort.x, times).mean(0)
            reference = estimate_kaplan_meier(cohort.outcome.time, cohort.outcome.event)(times)
            return [np.abs(curve - truth).mean() for curve in (survival, reference)]

        return self._average_replicates(run_replicate)

    def measure_coverage(self, compute_risk: ArrayRiskFunction, row_count: int, column_count: int) -> float:
        """Return the fraction of 90% intervals that contain a new row's true survival."""

        def run_replicate(rng: np.random.Generator) -> float:
            x, new_x = rng.normal(size=(row_count, column_count)), rng.normal(size=(200, column_count))
            model = self._fit_model(_apply_censoring(rng, x, rng.exponential(2 * np.exp(-compute_risk(x)))))
            lower, upper = model.predict_survival_interval(new_x, TIMES)
            truth = np.exp(-0.5 * np.exp(compute_risk(new_x))[:, None] * TIMES)
            return float(((lower <= truth) & (truth <= upper)).mean())

        return float(self._average_replicates(run_replicate))

    def _average_replicates(self, run_replicate: Callable[[np.random.Generator], float | list[float]]) -> np.ndarray:
        generators = (np.random.default_rng([self.seed, index]) for index in range(self.replicate_count))
        return np.array([run_replicate(rng) for rng in generators]).mean(0)

    def _fit_model(self, cohort: Cohort) -> SurvPFN:
        return SurvPFN(self.weights).fit(cohort.x, cohort.outcome)

    def _compute_errors(self, cohort: Cohort, new_x: np.ndarray, truth: np.ndarray, start: float = 0) -> list[float]:
        """Return the mean absolute error of the incidence at `start` + `TIMES`: SurvPFN's, then Cox's."""
        predictors: list[Predictor] = [SurvPFNPredictor(self.weights), CauseSpecificPredictor(UnpenalizedCox)]
        return [
            np.abs(predictor.fit(cohort).predict(pd.DataFrame(new_x), start + TIMES, start)[1] - truth).mean()
            for predictor in predictors
        ]

    def _estimate_log_ratio(
        self, cohort: Cohort, exposed: np.ndarray, unexposed: np.ndarray, start: float, end: float
    ) -> float:
        """Return the mean log ratio of the cumulative hazards of `exposed` and `unexposed` rows over (start, end]."""
        model = self._fit_model(cohort)
        hazards = [-np.log(model.predict_survival(pd.DataFrame(x), end, given=start)) for x in (exposed, unexposed)]
        return float(np.log(hazards[0] / hazards[1]).mean())


def _build_contrast(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two copies of `x`, with column 0 set to 1 and to 0."""
    exposed, unexposed = x.copy(), x.copy()
    exposed[:, 0], unexposed[:, 0] = 1, 0
    return exposed, unexposed


def _apply_censoring(
    rng: np.random.Generator, x: np.ndarray, event_time: np.ndarray, cause: np.ndarray | int = 1
) -> Cohort:
    censoring_time = rng.uniform(0.5, 4, len(event_time))
    outcome = Outcome(np.zeros(len(x)), np.minimum(event_time, censoring_time), cause * (event_time <= censoring_time))
    return Cohort.from_data(pd.DataFrame(x), outcome)


def _simulate_start_stop_rows(
    rng: np.random.Generator, x: np.ndarray, rate: np.ndarray, interval_edges: np.ndarray, shape: float = 1
) -> Cohort:
    """Return start-stop rows up to each subject's Weibull event. `interval_edges` is (subjects, intervals + 1)."""
    entry, stop = interval_edges[:, :-1].ravel(), interval_edges[:, 1:].ravel()
    event_time = (entry**shape + rng.exponential(1 / rate)) ** (1 / shape)
    event_mask = ((event_time <= stop) & (stop > entry)).reshape(len(interval_edges), -1)
    at_risk_rows = np.flatnonzero((np.cumsum(event_mask, 1) - event_mask == 0).ravel() & (stop > entry))
    outcome = Outcome(entry, np.minimum(event_time, stop), event_mask.ravel() * 1)
    return Cohort.from_data(pd.DataFrame(x), outcome, np.arange(len(x)) // event_mask.shape[1])[at_risk_rows]


def build_small_cohort_table(benchmark: SmallCohortBenchmark) -> pd.DataFrame:
    """Run every simulation, and return one row per result with its reference value."""
    rows: list[tuple[str, str, str]] = []
    error_methods = {
        "competing risks": benchmark.measure_competing_risks_error,
        "delayed entry": benchmark.measure_delayed_entry_error,
        "changing covariates": benchmark.measure_time_varying_error,
    }
    for label, risk_name in product(error_methods, ("linear", "curved")):
        error, cox_error = error_methods[label](RISK_FUNCTIONS[risk_name])
        rows.append((f"{label}, {risk_name} risk: error", f"{error:.4f}", f"Cox {cox_error:.4f}"))
    for true_ratio, visit_count in ((1, 0), (1, 10), (2, 0), (2, 10)):
        estimate = benchmark.estimate_treatment_hazard_ratio(true_ratio, visit_count)
        label = f"mid-study treatment, {visit_count} visits: hazard ratio"
        rows.append((label, f"{estimate:.2f}", f"truth {true_ratio}"))
    for label, binary, row_count, column_count in (("flags", True, 3000, 200), ("signs", False, 1000, 5)):
        estimate = benchmark.estimate_xor_log_hazard_ratio(binary, row_count, column_count)
        label = f"XOR of {label}, {column_count} columns, {row_count:,} rows: log ratio"
        rows.append((label, f"{estimate:.2f}", "truth 1.5"))
    rows.append(
        ("5 events in 300 rows: predicted over observed", f"{benchmark.measure_few_events_risk_ratio():.2f}", "truth 1")
    )
    for row_count, hazard_ratio in ((300, 5), (3000, 5), (300, 1), (300, 0.2)):
        estimate = benchmark.estimate_rare_indicator_hazard_ratio(row_count, hazard_ratio)
        rows.append((f"1% flag, {row_count:,} rows: hazard ratio", f"{estimate:.2f}", f"truth {hazard_ratio}"))
    for (label, crossing_time), row_count in product((("crossing", 1), ("late crossing", 1.6)), (300, 3000)):
        fraction = benchmark.measure_crossing_recovery(row_count, crossing_time)
        rows.append((f"{label}, {row_count:,} rows: fraction recovered", f"{fraction:.2f}", "truth 1"))
    for label, row_count, spike_fraction in (("constant hazard", 60, 0), ("a spike", 60, 0.2), ("a spike", 1000, 0.2)):
        error, reference_error = benchmark.measure_marginal_curve_error(row_count, spike_fraction)
        label = f"marginal curve, {label}, {row_count:,} rows: error"
        rows.append((label, f"{error:.4f}", f"Kaplan-Meier {reference_error:.4f}"))
    for risk_name, compute_risk in RISK_FUNCTIONS.items():
        for row_count, column_count in ((100, 5), (300, 10), (1000, 30), (3000, 5)):
            label = f"90% interval, {risk_name} risk, {row_count:,} x {column_count}: coverage"
            rows.append(
                (label, f"{benchmark.measure_coverage(compute_risk, row_count, column_count):.1%}", "nominal 90%")
            )
    return pd.DataFrame(rows, columns=["simulation", "SurvPFN", "reference"])
