"""Coordinates of the page's SVG charts, in percent of width and height, so that text is not scaled on a phone."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from matplotlib.ticker import MaxNLocator

from survpfn.app.calculator.calculator import PatientPrediction
from survpfn.app.calculator.fields import format_number
from survpfn.app.prediction.explanation import AttributionBar

MIN_RISK_AXIS_LIMIT = 0.1  # otherwise a negligible risk would fill the chart
MIN_ATTRIBUTION_AXIS_LIMIT = 0.02


@dataclass(frozen=True)
class RiskChart:
    """The risk curve. Each `*_points` is the value of an SVG `points` attribute."""

    risk_points: str
    band_points: str
    cause_points: list[str]
    markers: list[tuple[float, float]]  # (x, y) at the requested times
    time_ticks: list[tuple[str, float]]  # (label, x)
    risk_ticks: list[tuple[str, float]]  # (label, y)

    @classmethod
    def from_prediction(cls, prediction: PatientPrediction) -> Self:
        curve, at_times = prediction.curve, prediction.at_times
        times = curve.times - prediction.given * prediction.elapsed
        band = prediction.risk_range.curve if prediction.risk_range else curve
        risk_ticks = _compute_ticks(0, max(MIN_RISK_AXIS_LIMIT, 1 - band.lower.min()), [1, 2, 5, 10])
        time_ticks = _compute_ticks(times[0], times[-1], [1, 2, 2.5, 5, 10])
        time_ticks = time_ticks[(times[0] <= time_ticks) & (time_ticks <= times[-1])]

        def scale_x(time: np.ndarray) -> list[float]:
            return (100 * (time - times[0]) / np.ptp(times)).round(2).tolist()

        def scale_y(risk: np.ndarray) -> list[float]:
            return (100 * (1 - risk / risk_ticks[-1])).round(2).tolist()

        def format_points(time: np.ndarray, risk: np.ndarray) -> str:
            return " ".join(f"{x},{y}" for x, y in zip(scale_x(time), scale_y(risk), strict=True))

        return cls(
            format_points(times, 1 - curve.survival),
            f"{format_points(times, 1 - band.lower)} {format_points(times[::-1], 1 - band.upper[::-1])}",
            [format_points(times, incidence) for incidence in curve.incidence.values()],
            list(zip(scale_x(at_times.times), scale_y(1 - at_times.survival), strict=True)),
            list(zip(map(format_number, time_ticks), scale_x(time_ticks), strict=True)),
            list(zip((f"{risk:.0%}" for risk in risk_ticks), scale_y(risk_ticks), strict=True)),
        )


def compute_bar_layout(bars: list[AttributionBar]) -> tuple[float, list[tuple[float, float]]]:
    """Return the x coordinate of zero, and each bar's (left edge, width)."""
    values = [bar.attribution for bar in bars]
    low, high = min([*values, -MIN_ATTRIBUTION_AXIS_LIMIT]), max([*values, MIN_ATTRIBUTION_AXIS_LIMIT])
    scale = 100 / (high - low)
    extents = [(round((min(value, 0) - low) * scale, 2), round(abs(value) * scale, 2)) for value in values]
    return round(-low * scale, 2), extents


def _compute_ticks(low: float, high: float, steps: list[float]) -> np.ndarray:
    return np.asarray(MaxNLocator(5, steps=steps).tick_values(low, high))
