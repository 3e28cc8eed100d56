"""The training loop, for either recipe."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from os import PathLike
from pathlib import Path

import torch
from tqdm import tqdm

from survpfn.common.errors import InputError, RunError
from survpfn.common.lock import lock_directory
from survpfn.common.overwrite import check_outputs
from survpfn.data.store.store import HELD_OUT_SHARD_INDEX, Store
from survpfn.data.tasks import take_first_tasks
from survpfn.model.weights import WEIGHTS_NAME, choose_device, resolve_weights_path, save_weights
from survpfn.train.checkpoint import CHECKPOINT_NAME, RunState, save_checkpoint
from survpfn.train.config import MIN_GPU_GROUP_SIZE, PresetName, TrainConfig
from survpfn.train.graphs import GraphedObjective, validate_graph_support
from survpfn.train.initialization import InitialState, initialize_run
from survpfn.train.loader import stream_batches
from survpfn.train.metrics import PLOT_NAME, TABLE_NAME, has_diverged, write_metrics
from survpfn.train.objective import Objective, PreparedGroup
from survpfn.train.optimiser import Optimiser
from survpfn.train.ranks import ProcessGroup, join_process_group
from survpfn.train.runtime import configure_arithmetic, handle_stop_signals, manage_thread_count

logger = logging.getLogger(__name__)
EVALUATION_COUNT = 8  # held-out evaluations per run, after the initial one
MAX_HELD_OUT_BATCHES = 8  # per evaluation, so that evaluation never costs more than training
MAX_SKIPPED_STEPS, SKIP_WINDOW = 10, 200


class StoppedError(RunError):
    """The run was asked to stop, and saved its checkpoint first."""


def train(
    store_url: str | PathLike[str],
    out: str | PathLike[str],
    config: TrainConfig,
    init: str | PathLike[str] | None = None,
    device: str = "auto",
    checkpoint_seconds: float = 60,
    loader_workers: int | None = None,
    stop: threading.Event | None = None,
    cuda_graphs: bool = False,
    preset: PresetName = "cpu",
) -> RunState:
    """Train, or resume from the checkpoint in `out`. Setting `stop` saves and ends the run, as SIGTERM does.

    While the run lasts, `out` holds the best weights so far. At the end it holds the last, unless the run diverged.
    """
    store, run_directory, stop = Store.open(store_url), Path(out), stop or threading.Event()
    outputs = [run_directory / name for name in (WEIGHTS_NAME, CHECKPOINT_NAME, TABLE_NAME, PLOT_NAME)]
    check_outputs(outputs, [store.location.local_path, init and resolve_weights_path(init)])
    with join_process_group(choose_device(device)) as processes:
        if config.lanes % processes.world_size:
            raise InputError(f"--lanes must be a multiple of the {processes.world_size} ranks, got {config.lanes}.")
        if cuda_graphs:
            validate_graph_support(config, processes.device)
        with (
            lock_directory(run_directory, "trainer") if processes.is_main_process else nullcontext(),
            handle_stop_signals(stop),
            configure_arithmetic(),
            manage_thread_count() as update_thread_count,
        ):
            initial = initialize_run(store, run_directory, config, init, preset)
            trainer = Trainer(store, run_directory, initial, processes, update_thread_count, cuda_graphs)
            worker_count = processes.count_loader_workers() if loader_workers is None else loader_workers
            trainer.run_steps(stop, checkpoint_seconds, worker_count)
    return trainer.state


class Trainer:
    def __init__(
        self,
        store: Store,
        run_directory: Path,
        initial: InitialState,
        processes: ProcessGroup,
        update_thread_count: Callable[[], None],
        cuda_graphs: bool,
    ) -> None:
        self.store, self.run_directory, self.processes = store, run_directory, processes
        self.config, self.state, self.update_thread_count = initial.config, initial.run_state, update_thread_count
        self.batch_size: int = self.state.config["batch"]
        self.network = initial.network.to(processes.device)
        self.optimiser = Optimiser(self.network, self.config)
        for part, saved_state in zip(self.optimiser.parts, initial.optimiser_states, strict=False):
            part.load_state_dict(saved_state)
        tasks_per_stream = self.batch_size // self.config.lanes
        self.max_group_size = min(store.config["group_tasks"], store.config["shard_tasks"], tasks_per_stream)
        self.evaluator = Objective(self.network, self.config)
        self.objective = self.evaluator
        if cuda_graphs:
            self.objective = GraphedObjective(self.network, self.config, self.max_group_size)
        held_out_batches = min(MAX_HELD_OUT_BATCHES, self.config.steps or MAX_HELD_OUT_BATCHES)
        held_out_groups = take_first_tasks(store.read_shard(HELD_OUT_SHARD_INDEX), held_out_batches * self.batch_size)
        self.held_out = self.evaluator.split_into_passes(map(self.evaluator.prepare_group, held_out_groups))
        # Summed on the device and read only at evaluations, since reading it synchronises.
        self.loss_sum, self.loss_count = torch.zeros((), dtype=torch.float64, device=processes.device), 0

    @property
    def progress(self) -> float:
        if self.config.minutes is not None:
            return min(1.0, self.state.seconds / 60 / self.config.minutes)
        return self.state.step / self.state.config["steps"]

    def run_steps(self, stop: threading.Event, checkpoint_seconds: float, worker_count: int) -> None:
        state, processes, config = self.state, self.processes, self.config
        if state.step:
            logger.info("Resuming %s at step %d.", self.run_directory, state.step)
        if self.objective.on_gpu and self.objective is self.evaluator and processes.is_main_process:
            self._warn_of_small_groups()
        if state.best_loss is None:
            self._evaluate()
        else:
            self._write_outputs()  # the process may have been killed between the last checkpoint and its weights
        batches = stream_batches(
            self.store,
            state.shards,
            self.batch_size,
            config.seed,
            config.lanes,
            range(processes.rank, config.lanes, processes.world_size),
            state.step,
            prepare=self.objective.prepare_group,
            worker_count=worker_count,
            pin_memory=self.objective.on_gpu,
        )
        progress_bar = tqdm(
            total=1,
            initial=self.progress,
            desc="Training",
            bar_format="{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]",
            disable=not processes.is_main_process,
            mininterval=2,
        )
        last_save_seconds = state.seconds
        with closing(batches), progress_bar:
            while self.progress < 1:
                previous_progress, start_time = self.progress, time.perf_counter()
                groups = next(batches)
                wait_seconds = time.perf_counter() - start_time
                self._run_step(groups)
                step_seconds, wait_seconds, stopping = processes.reduce_max(
                    time.perf_counter() - start_time, wait_seconds, stop.is_set()
                )
                state.seconds += step_seconds
                state.waiting_seconds += wait_seconds
                throughput = state.step * self.batch_size / state.seconds
                progress_bar.set_postfix_str(f"step {state.step}, {throughput:.0f} tasks/s", refresh=False)
                progress_bar.update(min(self.progress - previous_progress, 1 - progress_bar.n))
                if int(self.progress * EVALUATION_COUNT) > int(previous_progress * EVALUATION_COUNT):
                    self._evaluate()
                    last_save_seconds = state.seconds
                elif stopping or state.seconds - last_save_seconds >= checkpoint_seconds:
                    self._save_checkpoint()
                    last_save_seconds = state.seconds
                if stopping and self.progress < 1:
                    raise StoppedError(f"Stopped and saved at step {state.step}. Run the same command to resume.")

    def _warn_of_small_groups(self) -> None:
        if self.max_group_size < (min_size := MIN_GPU_GROUP_SIZE[self.config.recipe]):
            logger.warning(
                "Groups of at most %d tasks are too small for a GPU, which needs %d or more to stay busy. "
                "Give --preset gpu to both `prior_gen generate` and `train run`.",
                self.max_group_size,
                min_size,
            )

    def _run_step(self, groups: Sequence[PreparedGroup]) -> None:
        self.update_thread_count()
        loss, state = self.objective.compute_gradients(groups, self.batch_size), self.state
        self.processes.sum_gradients(self.network.parameters())
        if self.optimiser.step(state.step, self.progress):
            self.loss_sum += loss
            self.loss_count += 1
        else:
            state.skipped_steps.append(state.step)
            if sum(step > state.step - SKIP_WINDOW for step in state.skipped_steps) >= MAX_SKIPPED_STEPS:
                raise RunError(
                    f"{MAX_SKIPPED_STEPS} of the last {SKIP_WINDOW} batches were not finite, so training stopped at "
                    f"step {state.step}. Start again with a lower --learning-rate; {self._describe_best_weights()}"
                )
        state.step += 1

    def _evaluate(self) -> None:
        """Log the held-out loss, then write the checkpoint and the outputs."""
        state, processes, rank_loss = self.state, self.processes, 0.0
        with self.optimiser.use_evaluation_weights(), torch.no_grad():
            for group in self.held_out[processes.rank :: processes.world_size]:
                self.update_thread_count()
                rank_loss += self.evaluator.compute_loss(group).item()
        held_out_loss, loss_sum = processes.reduce_sum(rank_loss / sum(map(len, self.held_out)), self.loss_sum.item())
        if state.best_loss is None or held_out_loss < state.best_loss:
            state.best_step, state.best_loss = state.step, held_out_loss
        state.log.append(
            {
                "step": state.step,
                "tasks": state.step * self.batch_size,
                "seconds": round(state.seconds, 2),
                "training_loss": loss_sum / self.loss_count if self.loss_count else None,
                "held_out_loss": held_out_loss,
                "skipped_batches": len(state.skipped_steps),
                "waiting_share": state.waiting_seconds / state.seconds if state.seconds else None,
            }
        )
        self.loss_sum, self.loss_count = torch.zeros_like(self.loss_sum), 0
        self._save_checkpoint()
        self._write_outputs()

    def _save_checkpoint(self) -> None:
        if self.processes.is_main_process:
            save_checkpoint(self.run_directory, self.state, self.network, self.optimiser)

    def _write_outputs(self) -> None:
        """Write the metrics, and the weights if they are the best or the last. Raise if the run has diverged."""
        state, finished = self.state, self.progress >= 1
        assert state.best_loss is not None
        loss = state.log[-1]["held_out_loss"]
        diverged = has_diverged(loss, state.best_loss, self.config.recipe, finished)
        if self.processes.is_main_process:
            if not diverged and (finished or state.step == state.best_step):
                record = {"config": state.config, "store": state.store, "shards": state.shards, "steps": state.step}
                with self.optimiser.use_evaluation_weights():
                    save_weights(self.run_directory / WEIGHTS_NAME, self.network, [*state.earlier_training, record])
            write_metrics(self.run_directory, state.log)
        if diverged:
            raise RunError(
                f"Training diverged: the held-out loss rose from {state.best_loss:.4g} to {loss:.4g} by step "
                f"{state.step}. Start again in another --out, with a lower --learning-rate or, if the training loss "
                f"kept falling, a larger store; {self._describe_best_weights()}"
            )

    def _describe_best_weights(self) -> str:
        return f"{self.run_directory / WEIGHTS_NAME} holds the best weights, from step {self.state.best_step}."
