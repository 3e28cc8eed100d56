"""Parse the values of `--model`, and create the predictors that they name."""

import atexit
import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch

from survpfn.common.errors import InputError, RunError
from survpfn.eval.baselines.binsurv import BIN_COUNTS, BinSurv, create_default_classifier
from survpfn.eval.baselines.cox_variants import SplineCox
from survpfn.eval.baselines.deepsurv import DeepSurv
from survpfn.eval.baselines.equation3 import CoxUnderEquation3
from survpfn.eval.baselines.landmark import LandmarkCox
from survpfn.eval.baselines.proportional import Cox, KaplanMeier, RidgeCox
from survpfn.eval.baselines.residual_forest import ResidualForest
from survpfn.eval.baselines.trees import Forest, PaperForest, SksurvAdapter, TunedBoosting
from survpfn.eval.predictor import CauseSpecificPredictor, Predictor, SurvPFNPredictor
from survpfn.model.archive import compute_checksum
from survpfn.model.weights import WEIGHTS_NAME, get_recipe, load_weights, resolve_weights_path, save_weights

HAZARD_MODELS: dict[str, Any] = {
    "kaplan_meier": KaplanMeier,
    "cox": Cox,
    "cox_equation3": CoxUnderEquation3,
    "ridge_cox": RidgeCox,
    "spline_cox": SplineCox,
    "forest": Forest,
    "residual_forest": ResidualForest,
    "rsf": PaperForest,
    "deepsurv": DeepSurv,
    "boosting": TunedBoosting,
}
# The shipped weights behind each SurvPFN model name. `untrained` keeps only their architecture and bin edges, and
# `survpfn_held` holds time-varying covariates constant instead of forecasting them.
WEIGHTS_BY_MODEL_NAME = {"survpfn": "default", "paper": "paper", "untrained": "default", "survpfn_held": "default"}
MODEL_NAMES = (*WEIGHTS_BY_MODEL_NAME, *HAZARD_MODELS, "landmark_cox", "binsurv", "survival_boost")
IMPORT_PATH_PATTERN = re.compile(r"(binsurv:)?([\w.]+:[\w.]+)")


@dataclass(frozen=True)
class ModelChoice:
    """One parsed value of `--model`."""

    label: str  # the name in the tables
    kind: str  # one of MODEL_NAMES, or "estimator"; a weights file of any origin is "survpfn"
    source: str  # a weights file, the name of shipped weights, an import path, or empty
    fingerprint: str  # changes when the contents of `source` change

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse a model name, a run directory, a weights file, `module:Estimator` or `binsurv:module:Classifier`.

        The prefix `LABEL=` sets `label`. A model name takes precedence over a directory, which `./NAME` selects.
        """
        label, _, target = ("", "", text) if Path(text).exists() else text.rpartition("=")
        if weights := WEIGHTS_BY_MODEL_NAME.get(target):
            kind = "survpfn" if target == "paper" else target
            return cls(label or target, kind, weights, _compute_weights_fingerprint(weights))
        if target in MODEL_NAMES:
            return cls(label or ("binsurv[gradient boosting]" if target == "binsurv" else target), target, "", "")
        if Path(target).exists():
            path = Path(target).absolute()
            source = str(resolve_weights_path(path))
            return cls(label or path.name, "survpfn", source, _compute_weights_fingerprint(source))
        if match := IMPORT_PATH_PATTERN.fullmatch(target):
            class_name = match[2].partition(":")[2]
            kind, default_label = ("binsurv", f"binsurv[{class_name}]") if match[1] else ("estimator", class_name)
            return cls(label or default_label, kind, match[2], _compute_module_fingerprint(match[2]))
        raise InputError(
            f"Unknown model {target!r}. --model must be a run directory, a weights file, module:Estimator, "
            f"binsurv:module:Classifier, or one of {', '.join(MODEL_NAMES)}."
        )

    @property
    def identity(self) -> str:
        """A key for all that determines the scores. Weights are identified by their contents, not by their path."""
        return " ".join(filter(None, [self.kind, "" if self.kind == "survpfn" else self.source, self.fingerprint]))

    @property
    def weights_file(self) -> Path | None:
        return resolve_weights_path(self.source) if self.kind == "survpfn" else None

    def create_predictors(self, device: str = "cpu") -> list[Predictor]:
        """Return unfitted predictors whose scores are averaged: one per bin count for BinSurv, and otherwise one.

        Only SurvPFN uses `device`.
        """
        if self.kind in WEIGHTS_BY_MODEL_NAME:
            weights = _write_untrained_weights(self.source) if self.kind == "untrained" else self.source
            return [SurvPFNPredictor(weights, device, forecast=self.kind != "survpfn_held")]
        if self.kind == "landmark_cox":
            return [LandmarkCox()]
        if self.kind == "binsurv":
            create_classifier = resolve_name(self.source) if self.source else create_default_classifier
            return [CauseSpecificPredictor(partial(BinSurv, bin_count, create_classifier)) for bin_count in BIN_COUNTS]
        if self.kind == "estimator":
            return [CauseSpecificPredictor(lambda: SksurvAdapter(resolve_name(self.source)()))]
        if self.kind == "survival_boost":
            from survpfn.eval.baselines.survival_boost import SurvivalBoostPredictor

            return [SurvivalBoostPredictor()]
        return [CauseSpecificPredictor(HAZARD_MODELS[self.kind])]

    def raise_if_weights_changed(self) -> None:
        if self.kind == "survpfn" and self.fingerprint != _compute_weights_fingerprint(self.source):
            raise RunError(
                f"The weights of {self.label}, {self.source}, changed during the evaluation. "
                "Wait until training has finished."
            )


def parse_models(texts: Iterable[str]) -> list[ModelChoice]:
    """Return one `ModelChoice` per distinct text. Labels must be unique."""
    models = [ModelChoice.from_text(text) for text in dict.fromkeys(texts)]
    for label, count in Counter(model.label for model in models).items():
        if count > 1:
            raise InputError(f"--model labels must be unique, got {label!r} {count} times. Use --model LABEL=PATH.")
    return models


@cache
def _write_untrained_weights(weights: str) -> str:
    """Return a run directory, removed at exit, with a seeded, untrained network of the architecture of `weights`."""
    trained_network, _ = load_weights(weights)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = get_recipe(trained_network).network_type(**trained_network.settings)
    network.borders.copy_(trained_network.borders)
    run_directory = TemporaryDirectory()
    atexit.register(run_directory.cleanup)
    save_weights(Path(run_directory.name, WEIGHTS_NAME), network, [])
    return run_directory.name


def _compute_weights_fingerprint(source: str) -> str:
    network, _ = load_weights(source)
    return f"{network.settings} {compute_checksum(network.state_dict())}"


def _compute_module_fingerprint(import_path: str) -> str:
    try:
        resolve_name(import_path)
        module_file = inspect.getfile(resolve_name(import_path.partition(":")[0]))
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot import --model {import_path}: {error}. Install it, or add its directory to PYTHONPATH."
        ) from None
    return hashlib.sha256(Path(module_file).read_bytes()).hexdigest()
