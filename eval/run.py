"""Cross-validate models on suites of cohorts, in parallel and resumably."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Self

import pandas as pd
import torch
from tqdm import tqdm

from survpfn.common.atomic import write_atomically
from survpfn.common.cluster import compute_code_fingerprint, connect_client, submit_jobs
from survpfn.common.errors import FormatError, InputError, RunError
from survpfn.common.formats import Format, NewerFormatError, Record
from survpfn.common.lock import lock_directory
from survpfn.common.overwrite import check_outputs
from survpfn.data.datasets.survset import FIXED_SUITES, list_suite_cohorts, load_cohort
from survpfn.eval.models import ModelChoice, parse_models
from survpfn.eval.protocol import METRICS, cross_validate
from survpfn.eval.tables import list_output_names, write_tables
from survpfn.model.weights import choose_device

RESULT_FORMAT, SETTINGS_FORMAT = Format("survpfn-result", 1), Format("survpfn-evaluation", 1)
SCORES_NAME, SETTINGS_NAME = "scores.csv", "settings.json"
SCORE_COLUMNS = ["model", "suite", "cohort", "seed", "fold", *METRICS, "cpu_seconds", "error"]
PACKAGE = "survpfn.eval"
LIBRARIES = ("scikit-learn", "scikit-survival", "SurvSet", "torch")  # their versions are in each result's cache key
MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class EvalConfig:
    suites: Sequence[str] = ("paper",)
    models: Sequence[str] = ("survpfn", "kaplan_meier", "cox", "forest")
    seeds: Sequence[int] = (42,)
    cohorts: Sequence[str] = ()  # if not empty, only these cohorts of the suites
    device: str = "auto"


@dataclass(frozen=True)
class EvaluationSettings:
    """The contents of settings.json, which keeps a run with other settings from overwriting a directory's tables."""

    models: dict[str, str]  # `ModelChoice.identity` by label
    cohorts: list[str]
    seeds: list[int]

    def validate_directory(self, directory: Path, output_paths: Iterable[Path]) -> None:
        """Raise `RunError` if these settings would discard scores in `directory`. A run may only add scores."""
        path = directory / SETTINGS_NAME
        if path.exists():
            stored = EvaluationSettings(**SETTINGS_FORMAT.loads(path.read_bytes(), path))
            if conflicts := self._list_conflicts(stored):
                raise RunError(
                    f"{directory} holds an evaluation with other settings: {'; '.join(conflicts)}. "
                    "Repeat its settings, add to them, or choose another --out."
                )
        elif existing_names := [output.name for output in output_paths if output.exists()]:
            raise RunError(f"{directory} contains {existing_names[0]} but no {SETTINGS_NAME}. Choose another --out.")

    def drop_models(self, labels: set[str]) -> Self:
        return replace(self, models={label: model for label, model in self.models.items() if label not in labels})

    def write_file(self, directory: Path) -> None:
        write_atomically(directory / SETTINGS_NAME, SETTINGS_FORMAT.dumps(asdict(self)))

    def _list_conflicts(self, stored: EvaluationSettings) -> list[str]:
        if not stored.models:
            return []
        conflicts = [
            f"{label} was another model, or had other weights"
            for label, identity in stored.models.items()
            if self.models.get(label, identity) != identity
        ]
        for field, requested in asdict(self).items():
            if omitted := [str(value) for value in getattr(stored, field) if value not in requested]:
                conflicts.append(f"its {field} also include {', '.join(omitted)}")
        return conflicts


@dataclass(frozen=True)
class CrossValidationJob:
    model: ModelChoice
    suite: str
    cohort: str
    seed: int
    device: str

    def get_result_path(self, directory: Path, environment: str) -> Path:
        """Return a path that hashes every input, so that other weights, settings or code never reuse the result."""
        key = repr((self.model.identity, self.cohort, self.seed, self.device, environment))
        return directory / "parts" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def run_evaluation(
    config: EvalConfig, output_directory: Path, workers: int | None = None, scheduler: str | None = None
) -> pd.DataFrame:
    """Cross-validate each model on each cohort, and write the scores, tables and figures.

    Parameters
    ----------
    config : EvalConfig
    output_directory : Path
        Results that it already contains are reused.
    workers : int, optional
        The number of local worker processes.
    scheduler : str, optional
        The address of a Dask scheduler to use instead.

    Returns
    -------
    DataFrame
        `SCORE_COLUMNS`, with one row per model, cohort, seed and fold.
    """
    device, workers = resolve_device_and_workers(config.device, workers, scheduler)
    jobs = _create_jobs(config, device)
    settings = EvaluationSettings(
        {job.model.label: job.model.identity for job in jobs},
        sorted({job.cohort for job in jobs}),
        sorted({job.seed for job in jobs}),
    )
    output_paths = [output_directory / name for name in (SCORES_NAME, *list_output_names({job.suite for job in jobs}))]
    check_outputs([*output_paths, output_directory / SETTINGS_NAME], {job.model.weights_file for job in jobs})
    environment = " ".join([compute_code_fingerprint(PACKAGE), *map(version, LIBRARIES)])
    result_paths = {job: job.get_result_path(output_directory, environment) for job in jobs}
    with lock_directory(output_directory, "evaluation"):
        settings.validate_directory(output_directory, output_paths)
        settings.write_file(output_directory)
        results = {job: _read_result(path) for job, path in result_paths.items()}
        if pending_jobs := [job for job, records in results.items() if records is None]:
            with connect_client(workers, scheduler) as client:
                completed = submit_jobs(client, _run_job, pending_jobs, PACKAGE)
                reused_count = len(jobs) - len(pending_jobs)
                for job, records in tqdm(completed, "Evaluating", len(jobs), initial=reused_count, disable=None):
                    results[job] = records
                    write_atomically(result_paths[job], RESULT_FORMAT.dumps({"folds": records}), output_directory)
        rows = [
            {"model": job.model.label, "suite": job.suite, "cohort": job.cohort, "seed": job.seed, **record}
            for job, records in results.items()
            for record in records or []
        ]
        scores = pd.DataFrame(rows)[SCORE_COLUMNS].astype(dict.fromkeys(METRICS, float))
        write_atomically(output_directory / SCORES_NAME, scores.to_csv(index=False))
        write_tables(scores, output_directory)
        # A model that failed is not recorded, so that the next run may change or omit it.
        settings.drop_models(set(scores["model"][scores["error"] != ""])).write_file(output_directory)
    return scores


def resolve_device_and_workers(
    device: str, workers: int | None, scheduler: str | None = None
) -> tuple[str, int | None]:
    """Return the device that jobs run on, and the number of local workers.

    Each worker that opens a GPU reserves part of its memory, and the cohorts are too small to benefit. So `auto`
    selects the CPU, and `workers` defaults to 1 on a GPU.
    """
    if device in ("auto", "cpu"):
        return "cpu", workers
    if scheduler is not None:  # only the remote workers can validate the device
        return device, workers
    return str(choose_device(device)), workers or 1


def _create_jobs(config: EvalConfig, device: str) -> list[CrossValidationJob]:
    suites = dict.fromkeys(name for suite in config.suites for name in (FIXED_SUITES if suite == "all" else [suite]))
    cohorts = [(suite, name) for suite in suites for name in list_suite_cohorts(suite)]
    if unknown := set(config.cohorts) - {name for _, name in cohorts}:
        raise InputError(
            f"--cohort must name a cohort of --suite {', '.join(suites)}, got {', '.join(sorted(unknown))}."
        )
    for seed in config.seeds:
        if not 0 <= seed <= MAX_SEED:
            raise InputError(f"--seed must be in [0, {MAX_SEED}], got {seed}.")
    return [
        CrossValidationJob(model, suite, name, seed, device)
        for model in parse_models(config.models)
        for suite, name in cohorts
        if not config.cohorts or name in config.cohorts
        for seed in dict.fromkeys(config.seeds)
    ]


def _read_result(path: Path) -> list[Record] | None:
    """Return the stored fold records, or None if the file is missing, corrupt, or records a failure to retry."""
    try:
        records = RESULT_FORMAT.loads(path.read_bytes(), path)["folds"]
    except NewerFormatError:
        raise
    except FileNotFoundError, FormatError:
        return None
    return None if any(record["error"] for record in records) else records


def _run_job(job: CrossValidationJob) -> tuple[CrossValidationJob, list[Record]]:
    torch.set_num_threads(1)
    records = cross_validate(partial(job.model.create_predictors, job.device), load_cohort(job.cohort), job.seed)
    job.model.raise_if_weights_changed()
    return job, records
