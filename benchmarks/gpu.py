"""Checks and times the GPU path: training with each recipe, and `fit` and `predict` beside the CPU."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from survpfn.benchmarks.simulations.workload import simulate_workload
from survpfn.common.errors import RunError
from survpfn.data.store.store import HELD_OUT_SHARD_INDEX, Store
from survpfn.data.tasks import TaskGroup
from survpfn.model.estimator import SurvPFN
from survpfn.model.weights import choose_device, load_weights
from survpfn.prior_gen.config import GPU_PRESET, PriorConfig
from survpfn.prior_gen.generate import generate
from survpfn.train.config import RecipeName, TrainConfig
from survpfn.train.graphs import GraphedObjective
from survpfn.train.loop import StoppedError, train
from survpfn.train.objective import Objective
from survpfn.train.runtime import configure_arithmetic


class TrainingCase(NamedTuple):
    recipe: RecipeName
    cuda_graphs: bool
    minutes: float


class InferenceCase(NamedTuple):
    weights: str
    row_count: int
    column_count: int


TRAINING_CASES = [
    TrainingCase("default", True, 1.0),  # the first half is mostly graph capture
    TrainingCase("default", False, 0.3),
    TrainingCase("paper", False, 0.3),
]
INFERENCE_CASES = [
    *(InferenceCase("default", row_count, 20) for row_count in (1000, 10_000, 100_000, 1_000_000)),
    *(InferenceCase("default", *shape) for shape in ((100_000, 200), (500, 2000), (1000, 25_000), (4000, 4000))),
    *(InferenceCase("paper", *shape) for shape in ((200, 5), (1000, 10), (4000, 10))),
]
STORE_TASKS, COMPARED_GROUPS, COMPARED_TASKS = 65_536, 8, 4
PREDICTION_TIMES = (0.25, 0.5, 1, 2)
MAX_LOSS_ERROR = 0.05  # relative; the GPU's transformer runs in bfloat16, which keeps two or three digits
MAX_GRADIENT_ERROR = 0.5  # relative; rounding may rotate a gradient, but an unrelated one differs by 1 or more
MAX_SURVIVAL_ERROR = 1e-3  # absolute; fits are in float32 on both devices


class GpuResult(Protocol):
    @property
    def agrees_with_cpu(self) -> bool: ...


@dataclass(frozen=True)
class TrainingResult:
    steps: int
    tasks_per_second: float
    wait_fraction: float
    peak_gib: float
    loss_error: float
    gradient_error: float
    survival_error: float

    @property
    def agrees_with_cpu(self) -> bool:
        return (
            self.loss_error <= MAX_LOSS_ERROR
            and self.gradient_error <= MAX_GRADIENT_ERROR
            and self.survival_error <= MAX_SURVIVAL_ERROR
        )

    def __str__(self) -> str:
        return (
            f"resumed and trained {self.steps:,} steps at {self.tasks_per_second:,.0f} tasks a second, waiting for "
            f"data {self.wait_fraction:.0%} of the time, in {self.peak_gib:.1f} GiB. Differs from the CPU by "
            f"{self.loss_error:.1%} in loss, {self.gradient_error:.1%} in its gradient and {self.survival_error:.1e} "
            "in survival."
        )


@dataclass(frozen=True)
class InferenceResult:
    fit_seconds: dict[str, float]  # by device
    predict_seconds: dict[str, float]
    survival_error: float

    @property
    def agrees_with_cpu(self) -> bool:
        return self.survival_error <= MAX_SURVIVAL_ERROR

    def __str__(self) -> str:
        timings = (
            f"{device} {seconds:.3g} s and {self.predict_seconds[device]:.3g} s"
            for device, seconds in self.fit_seconds.items()
        )
        return f"{', '.join(timings)}. Survival differs by at most {self.survival_error:.1e}."


def check_gpu(training: bool = True, inference: bool = True) -> Iterator[str]:
    """Yield each check's result as it finishes. Raise at the end if any failed or disagreed with the CPU."""
    yield f"{torch.cuda.get_device_properties(choose_device('cuda')).name}, torch {torch.__version__}"
    checks: dict[str, Callable[[], GpuResult]] = {}
    with tempfile.TemporaryDirectory() as directory:
        for case in TRAINING_CASES if training else ():
            name = f"Training, {case.recipe}{' with CUDA graphs' * case.cuda_graphs}"
            checks[name] = partial(_run_training_case, case, Path(directory))
        if inference:
            checks["First fit and predict in a process"] = partial(check_inference, INFERENCE_CASES[0], repeats=1)
            checks |= {
                f"Fit and predict, {case.weights}, {case.row_count:,} x {case.column_count:,}": partial(
                    check_inference, case
                )
                for case in INFERENCE_CASES
            }
        yield from run_checks(checks)


def run_checks(checks: dict[str, Callable[[], GpuResult]]) -> Iterator[str]:
    failed_names = []
    for name, check in checks.items():
        try:
            result = check()
        except Exception as error:  # one run of the benchmark must show every failure
            failed_names.append(name)
            yield f"{name}: failed. {type(error).__name__}: {error}"
        else:
            if not result.agrees_with_cpu:
                failed_names.append(name)
            yield f"{name}: {result}"
    if failed_names:
        raise RunError(f"These checks failed, or disagree with the CPU: {'; '.join(failed_names)}.")


def _run_training_case(case: TrainingCase, directory: Path) -> TrainingResult:
    store_path, run_directory = directory / case.recipe, directory / f"run-{case.recipe}-{case.cuda_graphs}"
    generate(store_path, STORE_TASKS, PriorConfig(case.recipe, **GPU_PRESET[case.recipe]))
    config = TrainConfig(case.recipe, minutes=case.minutes).apply_defaults("gpu")
    # In a separate process, since a CUDA error can leave its context unusable.
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(check_training, store_path, run_directory, config, case.cuda_graphs).result()


def check_training(
    store_path: Path, run_directory: Path, config: TrainConfig, cuda_graphs: bool, loader_workers: int | None = None
) -> TrainingResult:
    """Train one step, resume to the end, then compare the loss, its gradient and predictions with the CPU's."""
    train_on_gpu = partial(train, store_path, run_directory, config, device="cuda", cuda_graphs=cuda_graphs)
    stop = threading.Event()
    stop.set()
    try:
        train_on_gpu(loader_workers=0, stop=stop)
    except StoppedError:
        state = train_on_gpu(loader_workers=loader_workers)
    else:
        raise RunError("The first step took the whole run's time, so resuming was not tested.")
    # The first half includes the start of the loader's processes and of CUDA's libraries.
    middle, last = state.log[(len(state.log) - 1) // 2], state.log[-1]
    seconds = last["seconds"] - middle["seconds"]
    wait_seconds = state.waiting_seconds - (middle["waiting_share"] or 0) * middle["seconds"]
    peak_gib = torch.cuda.max_memory_reserved() / 2**30

    # Several shapes, so that CUDA graphs replay on concurrent streams.
    groups = [
        group[:COMPARED_TASKS] for group in Store.open(store_path).read_shard(HELD_OUT_SHARD_INDEX)[:COMPARED_GROUPS]
    ]
    config = config.apply_defaults()
    cpu_network, gpu_network = load_weights(run_directory)[0], load_weights(run_directory)[0].to("cuda")
    objective = GraphedObjective(gpu_network, config, COMPARED_TASKS) if cuda_graphs else Objective(gpu_network, config)
    gpu_loss, gpu_gradient = compute_flat_gradient(objective, groups)
    cpu_loss, cpu_gradient = compute_flat_gradient(Objective(cpu_network, config), groups)
    return TrainingResult(
        state.step,
        (last["tasks"] - middle["tasks"]) / seconds,
        wait_seconds / seconds,
        peak_gib,
        abs(gpu_loss / cpu_loss - 1),
        float((gpu_gradient - cpu_gradient).norm() / cpu_gradient.norm()),
        check_inference(InferenceCase(str(run_directory), 200, 4), repeats=1).survival_error,
    )


@configure_arithmetic()
def compute_flat_gradient(objective: Objective, groups: list[TaskGroup]) -> tuple[float, Tensor]:
    """Return the summed loss of `groups`, and its gradient as one vector on the CPU."""
    objective.network.zero_grad()
    loss = objective.compute_gradients(map(objective.prepare_group, groups), 1)
    gradients = [parameter.grad.flatten() for parameter in objective.network.parameters() if parameter.grad is not None]
    return loss.item(), torch.cat(gradients).cpu()


def check_inference(case: InferenceCase, repeats: int = 2) -> InferenceResult:
    """Return the best of `repeats` times to fit a simulated cohort and to predict all its rows, on each device."""
    x, y = simulate_workload(case.row_count, case.column_count)
    fit_seconds, predict_seconds, survival = {}, {}, {}
    for device in ("cpu", "cuda"):
        timings = []
        for _ in range(repeats):
            start_time = time.perf_counter()
            model = SurvPFN(case.weights, device).fit(x, y)
            if device == "cuda":
                torch.cuda.synchronize()
            fit_end_time = time.perf_counter()
            survival[device] = model.predict_survival(x, PREDICTION_TIMES)
            timings.append((fit_end_time - start_time, time.perf_counter() - fit_end_time))
        fit_seconds[device], predict_seconds[device] = np.min(timings, 0).tolist()
    return InferenceResult(fit_seconds, predict_seconds, float(np.abs(survival["cuda"] - survival["cpu"]).max()))
