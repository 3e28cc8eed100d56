"""The neutral benchmark of Burk et al. (arXiv 2406.04098): their cohorts, folds, measures and published scores.

The data is not redistributed here. It is read from a checkout of slds-lmu/paper_2023_survival_benchmark.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import rdata
import torch
from tqdm import tqdm

from survpfn.common.atomic import write_atomically
from survpfn.common.cluster import connect_client, submit_jobs
from survpfn.common.errors import InputError
from survpfn.common.formats import Record
from survpfn.common.markdown import format_markdown_table
from survpfn.common.overwrite import check_outputs, require_suffix
from survpfn.data.cohort.cohort import Cohort
from survpfn.data.outcome import Outcome
from survpfn.eval.folds import Split
from survpfn.eval.metrics import IPCWScorer
from survpfn.eval.models import ModelChoice, parse_models
from survpfn.eval.predictor import Predictor
from survpfn.eval.protocol import predict_finite_values, score_splits
from survpfn.eval.run import PACKAGE, resolve_device_and_workers
from survpfn.stats.censoring import CensoringWeights
from survpfn.stats.kaplan_meier import StepFunction, estimate_kaplan_meier

DATASETS_DIRECTORY, RESAMPLINGS_DIRECTORY, RESULTS_DIRECTORY = (
    "datasets",
    "resamplings/repeated_cv",
    "results/production",
)
MEASURE_TITLES = {"harrell_c": "Harrell's C", "isbs": "Integrated Brier score"}  # keyed by the benchmark's names
MEASURES = list(MEASURE_TITLES)
MAX_EXITED_FRACTION = 0.8  # the benchmark's Brier score ends when this fraction of the test rows has left the risk set
MIN_CENSORING_SURVIVAL = 1e-3  # the benchmark's lower bound on the probability of being uncensored


@dataclass(frozen=True)
class BurkBenchmark:
    directory: Path
    published_scores: pd.DataFrame  # one row per cohort (task_id), learner, fold and tuning measure

    @classmethod
    def from_directory(cls, directory: Path, cohorts: Sequence[str] = ()) -> Self:
        """Read the published scores of `cohorts`, or by default of every cohort."""
        path = directory / RESULTS_DIRECTORY / "scores.csv"
        path = path if path.exists() else path.with_suffix(".rds")
        scores = _read_table(path, ["task_id", "learner_id", "tune_measure", *MEASURES])
        scores = scores.astype({"task_id": str, "learner_id": str, "tune_measure": str})
        if unknown := set(cohorts) - set(scores["task_id"]):
            raise InputError(f"--cohort must be a task_id in {path}, got {', '.join(sorted(unknown))}.")
        return cls(directory, scores[scores["task_id"].isin(cohorts)] if cohorts else scores)

    def load_cohort(self, name: str) -> tuple[Cohort, list[Split]]:
        """Return the cohort and its published splits, with zero-based row indices."""
        table = _read_table(self.directory / DATASETS_DIRECTORY / f"{name}.csv", ["time", "status"])
        outcome = Outcome.parse(pd.DataFrame({"event": table["status"], "time": table["time"]}))
        resampling_path = self.directory / RESAMPLINGS_DIRECTORY / f"{name}.csv"
        resampling = _read_table(resampling_path, ["set", "iteration", "row_id"])
        if len(invalid_ids := resampling["row_id"][~resampling["row_id"].isin(range(1, len(table) + 1))]):
            raise InputError(
                f"{resampling_path}: row_id must be in [1, {len(table)}], the rows of {name}.csv, "
                f"got {invalid_ids.iloc[0]}. Take both files from the same commit."
            )
        splits = [
            tuple(fold["row_id"][fold["set"] == subset].to_numpy() - 1 for subset in ("train", "test"))
            for _, fold in resampling.groupby("iteration")
        ]
        return Cohort.from_data(table.drop(columns=["time", "status"]), outcome), splits

    def evaluate_models(
        self, models: Sequence[str], output_path: Path | None, workers: int | None, scheduler: str | None, device: str
    ) -> pd.DataFrame:
        """Return one row of `MEASURES` per model, cohort and fold, and write them to the CSV file `output_path`."""
        choices, (device, workers) = parse_models(models), resolve_device_and_workers(device, workers, scheduler)
        if reserved_labels := {choice.label for choice in choices} & set(self.published_scores["learner_id"]):
            raise InputError(
                f"The --model label {min(reserved_labels)!r} is the name of a published learner. "
                "Set another with --model LABEL=MODEL."
            )
        require_suffix(output_path, (".csv",))
        input_paths = [self.directory / name for name in (DATASETS_DIRECTORY, RESAMPLINGS_DIRECTORY, RESULTS_DIRECTORY)]
        check_outputs([output_path], [*input_paths, *(choice.weights_file for choice in choices)])
        cohorts = {name: self.load_cohort(name) for name in self.published_scores["task_id"].unique()}
        largest_first = sorted(cohorts, key=lambda name: -len(cohorts[name][0]))
        jobs = [BurkJob(choice, name, *cohorts[name], device) for name in largest_first for choice in choices]
        with connect_client(workers, scheduler) as client:
            completed = tqdm(submit_jobs(client, _run_job, jobs, PACKAGE), "Evaluating", len(jobs), disable=None)
            scores = pd.DataFrame(record for records in completed for record in records)
        scores = scores.astype(dict.fromkeys(MEASURES, float)).sort_values(["model", "cohort", "fold"])
        if output_path is not None:
            write_atomically(output_path, scores.to_csv(index=False))
        return scores


def _read_table(path: Path, required_columns: Sequence[str]) -> pd.DataFrame:
    hint = "Expected a checkout of slds-lmu/paper_2023_survival_benchmark."
    if not path.is_file():
        raise InputError(f"{path} does not exist. {hint}")
    try:
        table = rdata.read_rds(path) if path.suffix == ".rds" else pd.read_csv(path)
    except (ValueError, EOFError, NotImplementedError) as error:
        raise InputError(f"Cannot read {path}: {error}. {hint}") from None
    if missing_columns := [name for name in required_columns if name not in table]:
        raise InputError(f"{path} has no column {missing_columns[0]!r}. {hint}")
    return table


@dataclass(frozen=True)
class BurkJob:
    model: ModelChoice
    cohort_name: str
    cohort: Cohort
    splits: list[Split]
    device: str


def _run_job(job: BurkJob) -> list[Record]:
    torch.set_num_threads(1)
    create_predictors = partial(job.model.create_predictors, job.device)
    records = score_splits(create_predictors, job.cohort, job.splits, _score_split, MEASURES)
    job.model.raise_if_weights_changed()
    return [{"model": job.model.label, "cohort": job.cohort_name, **record} for record in records]


def _score_split(predictor: Predictor, cohort: Cohort, train: np.ndarray, test: np.ndarray) -> Iterator[list[float]]:
    """Yield Harrell's C, and the Brier score integrated over the observed times of the test rows."""
    train_cohort, test_cohort = cohort[train], cohort[test]
    train_outcome, test_outcome = train_cohort.outcome, test_cohort.outcome
    times = _select_brier_times(test_outcome.time)
    risk, incidence = predict_finite_values(predictor.fit(train_cohort), test_cohort.x, times)
    # Unlike in `survpfn.eval.protocol`, a row with an event is still at risk of censoring at its event time.
    censoring_survival = estimate_kaplan_meier(train_outcome.time, train_outcome.event == 0, train_outcome.entry)
    clipped = StepFunction(censoring_survival.times, np.maximum(censoring_survival.values, MIN_CENSORING_SURVIVAL))
    weights = CensoringWeights([clipped], np.zeros(len(test_outcome), int), 1 / clipped(test_outcome.time))
    yield [
        IPCWScorer.from_equal_weights(test_outcome).compute_concordance(risk, np.inf)[0],
        IPCWScorer(test_outcome, weights).compute_integrated_brier_score(incidence, times)[0],
    ]


def _select_brier_times(time: np.ndarray) -> np.ndarray:
    """Return the distinct times, up to and including the first before which over `MAX_EXITED_FRACTION` have exited."""
    times, exited_counts = np.unique(np.sort(time), return_index=True)
    # This form rounds as the benchmark's code does where the fraction equals the limit.
    exited_fraction = 1 - (len(time) - exited_counts) / len(time)
    return times[: np.count_nonzero(exited_fraction <= MAX_EXITED_FRACTION) + 1]


def compute_published_means(published_scores: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Return the mean of `measure` (cohorts, learners), for learners tuned for it that have it on every cohort."""
    tuned = published_scores[published_scores["tune_measure"].str.contains(measure)]
    return tuned.pivot_table(measure, "task_id", "learner_id").dropna(axis=1).astype(float)


def rank_learners(published_scores: pd.DataFrame, scores: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Return each learner's mean over cohorts, mean rank and count of rank 1. A failed fold ranks its cohort last."""
    folds = scores.assign(failed=scores["error"] != "").groupby(["cohort", "model"])
    evaluated_means = folds[measure].mean().mask(folds["failed"].any()).unstack()
    means = compute_published_means(published_scores, measure).join(evaluated_means)
    ranks = means.rank(axis=1, ascending=measure != "harrell_c", na_option="bottom")
    table = pd.DataFrame({"mean": means.mean(skipna=False), "mean rank": ranks.mean(), "first": (ranks == 1).sum()})
    return table.sort_values("mean rank").rename_axis("learner")


def format_ranking_tables(published_scores: pd.DataFrame, scores: pd.DataFrame) -> str:
    """Return one Markdown section per measure."""
    sections = []
    for measure, title in MEASURE_TITLES.items():
        table = rank_learners(published_scores, scores, measure)
        table["mean rank"] = table["mean rank"].map("{:.1f}".format)
        published_means = compute_published_means(published_scores, measure)
        oracle_mean = published_means.agg("max" if measure == "harrell_c" else "min", axis=1).mean()
        sections.append(
            f"## {title}, on {len(published_means)} cohorts\n\n"
            f"{format_markdown_table(table.reset_index(), 4, 'failed')}\n\n"
            f"The best published learner for each cohort, picked in hindsight: {oracle_mean:.4f}."
        )
    return "\n\n".join(sections)
