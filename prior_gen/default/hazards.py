"""Nonparametric hazards, piecewise constant on GRID_SIZE equal steps of a study that ends at time 1."""

import numpy as np

from survpfn.data.tasks import GRID_SIZE
from survpfn.prior_gen.default.columns import WIDE_COLUMN_THRESHOLD, SampledColumns
from survpfn.prior_gen.default.risk import RiskScores
from survpfn.prior_gen.sampler import BatchSampler

# The median, over tasks, of the standard deviation of the log hazard ratio.
MEDIAN_RISK_SCALE, WIDE_MEDIAN_RISK_SCALE = 1.0, 1.35
# The rows and the log baseline values at which the marginal event probability is evaluated, to invert it.
CALIBRATION_ROW_COUNT, CALIBRATION_GRID_SIZE = 96, 24


def sample_hazard_terms(
    sampler: BatchSampler, scores: RiskScores, columns: SampledColumns, context_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return curves (tasks, GRID_SIZE, 4) and loadings (tasks, 4, rows), whose product is each step's log hazard.

    The four terms are the baseline, the main risk score, an unobserved frailty and the time-varying score.
    """
    event_cdf, is_exact_cox = _sample_event_cdf(sampler), columns.is_exact_cox
    has_rare_events = sampler.bernoulli(0.12)
    event_logit = np.where(has_rare_events, sampler.uniform(-6, -2), 0.5 + 1.6 * sampler.normal())
    event_probability = np.clip(1 / (1 + np.exp(-event_logit)), min(0.2, 2 / context_size), 0.998)

    median_scale = WIDE_MEDIAN_RISK_SCALE if columns.x.shape[1] > WIDE_COLUMN_THRESHOLD else MEDIAN_RISK_SCALE
    risk_scale = median_scale * np.minimum(np.exp(0.55 * sampler.normal()), 7) * sampler.bernoulli(0.98)
    risk, frailty = scores.main * risk_scale + scores.rare_indicators, sampler.normal(1, scores.main.shape[2])
    frailty_scale = (sampler.bernoulli(0.55) & ~is_exact_cox) * sampler.uniform(0, 1.3)
    calibration_risk = (risk + frailty_scale * frailty)[..., :CALIBRATION_ROW_COUNT]
    baseline = _calibrate_baseline_hazard(calibration_risk, event_probability * event_cdf)

    risk_trend = (sampler.bernoulli(0.75) & ~is_exact_cox) * (0.55 * sampler.normal() - 0.6) / np.maximum(risk_scale, 1)
    time_varying_scale = sampler.spike_and_slab(0.7, 0.25, 1.2) * ~is_exact_cox * np.sqrt(risk_scale)
    curves = [
        np.log(baseline),
        np.exp(risk_trend * (2 * event_cdf - 1)),
        frailty_scale + 0 * event_cdf,
        time_varying_scale * _sample_time_varying_coefficient(sampler, event_cdf),
    ]
    return np.concatenate(curves, 2), np.concatenate([np.ones_like(risk), risk, frailty, scores.time_varying], 1)


def _sample_time_varying_coefficient(sampler: BatchSampler, event_cdf: np.ndarray) -> np.ndarray:
    """Return a cosine or a smooth change point (tasks, GRID_SIZE, 1), as a function of `event_cdf`."""
    cosine = np.cos(np.pi * event_cdf ** sampler.log_uniform(0.4, 1.5) * sampler.uniform(0.7, 1.6))
    cosine = np.where(sampler.bernoulli(0.4), np.tanh(4 * cosine), cosine)
    change_point = np.tanh(sampler.log_uniform(3, 20) * (sampler.uniform(0.15, 0.85) - event_cdf))
    change_point -= sampler.random() * (change_point * np.diff(event_cdf, axis=1, prepend=0)).sum(1, keepdims=True)
    return np.where(sampler.bernoulli(0.6), change_point, cosine)


def _sample_event_cdf(sampler: BatchSampler) -> np.ndarray:
    """Return the fraction (tasks, GRID_SIZE, 1) of the study's events that occur by the end of each step."""
    midpoints = ((np.arange(GRID_SIZE, dtype=np.float32) + 0.5) / GRID_SIZE)[:, None]
    log_density = np.cumsum(0.3 * sampler.normal(GRID_SIZE) * sampler.random(), axis=1)
    log_density += midpoints * (1.4 * sampler.normal() - 1.8) + np.log(midpoints) * 0.5 * sampler.normal()
    # Spikes, which a model must not smooth out: events detected at visits, and deaths immediately after surgery.
    is_spike = sampler.bernoulli(0.25) * sampler.bernoulli(sampler.uniform(0.03, 0.25), GRID_SIZE)
    log_density += is_spike * sampler.uniform(1, 3, GRID_SIZE)
    log_density[:, :1] += sampler.spike_and_slab(0.2, 0.5, 3)
    cumulative_mass = np.cumsum(np.exp(log_density), axis=1)
    return cumulative_mass / cumulative_mass[:, -1:]


def _calibrate_baseline_hazard(risk: np.ndarray, target_incidence: np.ndarray) -> np.ndarray:
    """Return the baseline hazard (tasks, GRID_SIZE, 1) whose mean cumulative incidence over rows is the target."""
    lower, upper = -risk.max(2, keepdims=True) - 12, 2.5 - risk.min(2, keepdims=True)
    log_baselines = lower + (upper - lower) * np.linspace(0, 1, CALIBRATION_GRID_SIZE)[:, None]
    incidence = -np.expm1(-np.exp(np.minimum(risk + log_baselines, 3))).mean(2)
    # On the complementary log-log scale, the incidence is nearly linear in the log cumulative baseline hazard.
    cloglog, target_cloglog = (
        np.log(-np.log1p(-np.clip(values, 1e-30, 1 - 1e-9))) for values in (incidence, target_incidence[..., 0])
    )
    cumulative = np.exp([np.interp(*task) for task in zip(target_cloglog, cloglog, log_baselines[..., 0], strict=True)])
    return np.maximum(np.diff(cumulative, prepend=0), 1e-17)[..., None].astype(np.float32)
