"""The tables of docs/designs.md: each study design on known truth, and on a public study."""

import time
from collections.abc import Iterator, Sequence
from importlib import import_module
from types import ModuleType

import numpy as np
import pandas as pd

from survpfn.benchmarks.designs.comparison import TruthRow
from survpfn.benchmarks.timing import measure_in_subprocess
from survpfn.common.errors import InputError

DESIGN_NAMES = ("visits", "sampled", "own_start", "recurrent", "multi_state", "interval")  # modules of this package

MAX_ERROR_RATIO = {"linear": 1.1, "curved": 0.5}  # targets for SurvPFN's error over the classical model's
MIN_COVERAGE, MAX_COVERAGE = 0.85, 0.97  # targets for 90% intervals


def generate_design_tables(designs: Sequence[str], replicate_count: int) -> Iterator[pd.DataFrame]:
    for design in designs:  # validate every name before the first simulation
        _import_design_module(design)
    yield build_truth_table(designs, replicate_count)
    yield build_agreement_table(designs)
    yield build_study_table(designs)


def _import_design_module(design: str) -> ModuleType:
    if design not in DESIGN_NAMES:
        raise InputError(f"Unknown design {design!r}. Choose from {', '.join(DESIGN_NAMES)}.")
    return import_module(f"{__package__}.{design}")


def build_truth_table(designs: Sequence[str], replicate_count: int) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "Design": row.design,
            "Risk": row.risk,
            "Classical model": row.classical_model,
            "Its error": f"{row.classical_error:.3f}",
            "SurvPFN's": f"{row.error:.3f}",
            "Ratio": f"{row.error / row.classical_error:.2f}",
            "Coverage": f"{row.coverage:.0%}",
            "Aims missed": format_missed_targets(row),
        }
        for module in map(_import_design_module, designs)
        for row in module.score_simulations(replicate_count)
    )


def format_missed_targets(row: TruthRow) -> str:
    is_met = {
        "error": row.error <= MAX_ERROR_RATIO[row.risk] * row.classical_error,
        "coverage": MIN_COVERAGE <= row.coverage <= MAX_COVERAGE,
    }
    return ", ".join(target for target in is_met if not is_met[target]) or "none"


def build_agreement_table(designs: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "Design": row.design,
            "Study": row.study,
            "Estimator": row.estimator,
            "Its last value": f"{row.reference_estimate.flat[-1]:.3f}",
            "SurvPFN's": f"{row.survpfn_prediction.flat[-1]:.3f}",
            "Largest gap": f"{np.abs(row.survpfn_prediction - row.reference_estimate).max():.3f}",
        }
        for row in (_import_design_module(design).compare_with_nonparametric() for design in designs)
    )


def build_study_table(designs: Sequence[str]) -> pd.DataFrame:
    rows = []
    for design in designs:
        row = _import_design_module(design).cross_validate_study()
        scaled = measure_in_subprocess("designs.tables:time_at_10x_size", design)
        rows.append(
            {
                "Design": row.design,
                "Study": row.study,
                "Score": row.metric,
                "SurvPFN": f"{row.score:.4f}",
                "Classical model": f"{row.classical_score:.4f}, {row.classical_model}",
                "At ten times the size": f"{scaled.value:.1f} s, {scaled.peak_bytes / 2**30:.1f} GiB",
            }
        )
    return pd.DataFrame(rows)


def time_at_10x_size(design: str) -> float:
    """Return the CPU seconds to fit ten copies of the design's public study and predict every subject."""
    module, start_time = _import_design_module(design), time.process_time()
    module.run_at_10x_size()
    return time.process_time() - start_time
