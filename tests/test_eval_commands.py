"""`eval run` and `eval burk`, through the command line."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import rdata
import torch
from helpers import (
    assert_cli_fails,
    assert_cli_succeeds,
    invoke_cli,
    make_survival_array,
    read_directory_files,
    simulate_cohort,
)
from sksurv.metrics import concordance_index_censored

from survpfn import SurvPFN
from survpfn.common.cluster import start_local_cluster
from survpfn.eval import run as eval_run
from survpfn.eval.burk import BurkBenchmark, rank_learners
from survpfn.model.weights import DEFAULT_WEIGHTS_PATH, load_weights, save_weights


@pytest.fixture(scope="module")
def scheduler_arguments():
    """Options that select a worker thread in this process, which saves the imports of a new process."""
    with start_local_cluster(1, processes=False, protocol="tcp") as cluster:
        yield ["--scheduler", cluster.scheduler_address]


@pytest.fixture(scope="module")
def completed_directory(scheduler_arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    shutil.copy(DEFAULT_WEIGHTS_PATH, directory / "w.safetensors")
    assert_cli_succeeds(*build_run_arguments(directory), *scheduler_arguments)
    return directory


@pytest.fixture
def directory(completed_directory, tmp_path):
    """A copy of a weights file and of its completed evaluation, in `out`."""
    return shutil.copytree(completed_directory, tmp_path / "copy")


def build_run_arguments(directory, cohorts=("glioma", "veteran"), models=("cox",)):
    options = [argument for name in cohorts for argument in ("--cohort", name)]
    return [
        "eval",
        "run",
        "--out",
        directory / "out",
        *options,
        "--model",
        f"custom={directory / 'w.safetensors'}",
        *models,
    ]


def perturb_weights(path):
    network, training_runs = load_weights(path)
    for parameter in network.parameters():
        parameter.data += 0.1
    save_weights(path, network, training_runs)


def test_run_resumes_adds_models_and_reports_failures(directory, scheduler_arguments):
    first = pd.read_csv(directory / "out/scores.csv")
    assert len(first) == 20
    assert {"paper-table1.md", "paper-table2.md", "paper-figure1.png"} <= set(read_directory_files(directory / "out"))
    result = invoke_cli(*build_run_arguments(directory), "collections:Counter", *scheduler_arguments)
    second = pd.read_csv(directory / "out/scores.csv")
    # Equal CPU times show that no job ran again.
    pd.testing.assert_frame_equal(second[:20].drop(columns="error"), first.drop(columns="error"))
    assert result.exit_code == 1
    assert "10 folds failed" in result.stderr
    assert "failed" in result.stdout.splitlines()[-1]
    assert_cli_succeeds(*build_run_arguments(directory), *scheduler_arguments)  # a model that failed may be omitted


def test_run_does_not_reuse_the_scores_of_other_weights(directory, scheduler_arguments):
    perturb_weights(shutil.copy(DEFAULT_WEIGHTS_PATH, directory / "other.safetensors"))
    assert_cli_succeeds(
        *build_run_arguments(directory), f"other={directory / 'other.safetensors'}", *scheduler_arguments
    )
    ibs = pd.read_csv(directory / "out/scores.csv").groupby("model")["ibs"].mean()
    assert ibs["other"] != ibs["custom"]


@pytest.mark.parametrize(
    ("build_arguments", "expected_message"),
    [
        (lambda directory: build_run_arguments(directory, models=["kaplan_meier"]), "its models also include cox"),
        (lambda directory: build_run_arguments(directory, models=["cox=ridge_cox"]), "cox was another model"),
        (lambda directory: build_run_arguments(directory, cohorts=["glioma"]), "its cohorts also include veteran"),
        (lambda directory: [*build_run_arguments(directory), "--seed", 1], "its seeds also include 42"),
        (
            lambda directory: perturb_weights(directory / "w.safetensors") or build_run_arguments(directory),
            "custom .* other weights",
        ),
        (
            lambda directory: (directory / "out/settings.json").unlink() or build_run_arguments(directory),
            "scores.csv but no settings.json",
        ),
    ],
)
def test_directory_with_conflicting_settings_is_rejected_and_unchanged(
    directory, scheduler_arguments, build_arguments, expected_message
):
    arguments, before = build_arguments(directory), read_directory_files(directory / "out")
    assert re.search(expected_message, assert_cli_fails(*arguments, *scheduler_arguments))
    assert read_directory_files(directory / "out") == before


@pytest.mark.parametrize(
    ("option", "value", "expected_message"),
    [
        ("--seed", -1, "--seed must be in [0, 4294967295], got -1."),
        ("--cohort", "unknown", "--cohort must name a cohort of --suite paper, got unknown."),
    ],
)
def test_invalid_option_is_reported_with_its_value(tmp_path, option, value, expected_message):
    assert expected_message in assert_cli_fails("eval", "run", "--out", tmp_path, option, value)


def test_output_may_not_overwrite_the_weights(tmp_path):
    weights = shutil.copy(DEFAULT_WEIGHTS_PATH, tmp_path / "summary.md")
    assert "also an input" in assert_cli_fails(
        "eval", "run", "--out", tmp_path, "--cohort", "glioma", "--model", weights
    )


def test_gpu_is_used_only_on_request_and_defaults_to_one_worker(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no GPU" in assert_cli_fails("eval", "run", "--out", tmp_path, "--device", "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert eval_run.resolve_device_and_workers("auto", None) == ("cpu", None)
    assert eval_run.resolve_device_and_workers("cuda", None) == ("cuda", 1)
    assert eval_run.resolve_device_and_workers("cuda", 3) == ("cuda", 3)
    assert eval_run.resolve_device_and_workers("cuda", None, "tcp://127.0.0.1:1") == ("cuda", None)


def test_device_option_is_passed_to_the_estimator(monkeypatch, scheduler_arguments, tmp_path):
    devices = []
    monkeypatch.setattr(SurvPFN, "fit", lambda self, *_, **__: devices.append(self.device))
    for device in ("auto", "cuda:1"):
        options = ["--cohort", "glioma", "--model", "survpfn", "--device", device]
        invoke_cli("eval", "run", "--out", tmp_path / device[:4], *options, *scheduler_arguments)
    assert devices == ["cpu"] * 5 + ["cuda:1"] * 5


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Two simulated cohorts in the layout of Burk et al., with synthetic published scores."""
    directory = tmp_path_factory.mktemp("burk")
    for name in ("datasets", "resamplings/repeated_cv", "results/production"):
        (directory / name).mkdir(parents=True)
    for seed, name in enumerate("ab"):
        x, y = simulate_cohort(90, seed)
        table = x.assign(time=np.ceil(y["time"] / 40), status=y["event"].astype(int))  # many ties
        table.to_csv(directory / f"datasets/{name}.csv", index=False)
        rows = [("test" if row % 3 == fold else "train", fold + 1, row + 1) for fold in range(3) for row in range(90)]
        resampling = pd.DataFrame(rows, columns=["set", "iteration", "row_id"])
        resampling.to_csv(directory / f"resamplings/repeated_cv/{name}.csv", index=False)
    published = [
        *[(name, "good", "harrell_c", 0.99, 0.9) for name in "ab"],
        *[(name, "good", "isbs", 0.01, 0.01) for name in "ab"],
        *[("a", "uneven", "harrell_c,isbs", 1.0, 0.0), ("b", "uneven", "harrell_c,isbs", 0.1, 0.8)],
        *[(name, "ranker", "harrell_c", 0.2, np.nan) for name in "ab"],
        ("a", "partial", "harrell_c,isbs", 1.0, 0.0),
    ]
    columns = ["task_id", "learner_id", "tune_measure", "harrell_c", "isbs"]
    pd.DataFrame(published, columns=columns).to_csv(directory / "results/production/scores.csv", index=False)
    return directory


def compute_reference_brier_score(survival, train, test):
    """Compute the score row by row from its published definition. `survival(t)` returns the test predictions."""

    def compute_censoring_survival(time):
        censoring_times = {t for t in train.time[train.status == 0] if t <= time}
        hazards = [((train.time == t) & (train.status == 0)).sum() / (train.time >= t).sum() for t in censoring_times]
        return max(np.prod(1 - np.array(hazards)), 1e-3)

    times, losses = [], []
    for time in sorted(set(test.time)):
        rows = zip(test.time, test.status, survival(time), strict=True)
        loss = [
            (1 - s) ** 2 / compute_censoring_survival(time)
            if t > time
            else event * s**2 / compute_censoring_survival(t)
            for t, event, s in rows
        ]
        times.append(time), losses.append(np.mean(loss))
        if (test.time < time).mean() > 0.8:
            break
    return np.trapezoid(losses, times) / (times[-1] - times[0])


def test_burk_scores_equal_their_definitions(checkout, scheduler_arguments, tmp_path):
    stdout = assert_cli_succeeds("eval", "burk", checkout, "--out", tmp_path / "folds.csv", *scheduler_arguments).stdout
    scores = pd.read_csv(tmp_path / "folds.csv").set_index(["cohort", "fold"])
    table = pd.read_csv(checkout / "datasets/b.csv")
    for fold in range(3):
        train, test = table[table.index % 3 != fold], table[table.index % 3 == fold]
        model = SurvPFN().fit(train.iloc[:, :-2], make_survival_array(train.status == 1, train.time))
        c = concordance_index_censored(test.status == 1, test.time, model.predict(test))[0]
        curves = model.predict_survival(test, range(50), extrapolate=True)
        brier = compute_reference_brier_score(dict(enumerate(curves.T)).get, train, test)
        assert scores.loc[("b", fold), ["harrell_c", "isbs"]].tolist() == pytest.approx([c, brier], abs=1e-6)
    assert f"{scores['harrell_c'].mean():.4f}" in stdout
    assert f"{scores['isbs'].mean():.4f}" in stdout
    assert re.findall(r"hindsight: (.*)\.", stdout) == ["0.9950", "0.0050"]


def test_burk_ranks_among_the_learners_tuned_for_each_measure(checkout):
    published = BurkBenchmark.from_directory(checkout).published_scores
    scores = pd.DataFrame({"model": "custom", "cohort": [*"aab"], "harrell_c": 0.7, "isbs": 0.2, "error": ""})
    ranks = [rank_learners(published, scores, measure)["mean rank"].to_dict() for measure in ("harrell_c", "isbs")]
    assert ranks == [
        {"good": 1.5, "uneven": 2.5, "custom": 2.5, "ranker": 3.5},
        {"good": 1.5, "uneven": 2, "custom": 2.5},
    ]
    failed = rank_learners(published, scores.assign(error=["ValueError", "", ""]), "harrell_c").loc["custom"]
    assert np.isnan(failed["mean"])
    assert failed["mean rank"] == 3


def test_burk_reads_published_scores_from_rds(checkout, tmp_path):
    expected = BurkBenchmark.from_directory(checkout).published_scores
    (tmp_path / "results/production").mkdir(parents=True)
    # rdata cannot write pandas' `str` dtype.
    table = expected.astype(dict.fromkeys(["task_id", "learner_id", "tune_measure"], "string[python]"))
    rdata.write_rds(tmp_path / "results/production/scores.rds", table.astype({"learner_id": "category"}))
    actual = BurkBenchmark.from_directory(tmp_path).published_scores
    pd.testing.assert_frame_equal(actual.reset_index(drop=True), expected, check_dtype=False, check_column_type=False)


def test_burk_rejects_invalid_inputs(checkout, tmp_path):
    assert "Expected a checkout" in assert_cli_fails("eval", "burk", tmp_path)
    assert "scores.csv, got c." in assert_cli_fails("eval", "burk", checkout, "--cohort", "c")
    assert "published learner" in assert_cli_fails("eval", "burk", checkout, "--model", "good=cox")
    assert "is an input" in assert_cli_fails("eval", "burk", checkout, "--out", checkout / "datasets/a.csv")
    truncated_path = shutil.copytree(checkout, tmp_path / "copy") / "datasets/a.csv"
    pd.read_csv(truncated_path)[:-1].to_csv(truncated_path, index=False)
    assert "row_id must be in [1, 89], the rows of a.csv, got 90" in assert_cli_fails("eval", "burk", tmp_path / "copy")
