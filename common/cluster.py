"""Local and SLURM Dask clusters, and job submission, for generation and evaluation."""

import hashlib
import logging
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, LocalCluster, SpecCluster
from threadpoolctl import threadpool_limits

from survpfn.common.errors import RunError, SurvPFNError

LOOPBACK = "127.0.0.1"
MAX_ATTEMPTS = 3
# An adaptive cluster requests one thread per five seconds of submitted work. With jobs of one second, these windows
# request 200 threads at first, and then three times the current number.
MIN_WINDOW_SIZE, WINDOW_SIZE_PER_THREAD = 1024, 16
RESULT_TIMEOUT_SECONDS = 2  # without a result for this long, check whether the scheduler has workers
SLURM_POLL_SECONDS = 10
SCHEDULER_LOST_MESSAGE = "The Dask scheduler was lost. Run the same command again to resume."

logger = logging.getLogger(__name__)


def start_local_cluster(worker_count: int | None, **options: Any) -> LocalCluster:
    """Start a cluster on loopback. The default is one worker per core, within SLURM's or a container's limit."""
    return LocalCluster(
        n_workers=CPU_COUNT if worker_count is None else worker_count,
        threads_per_worker=1,
        host=LOOPBACK,
        dashboard_address=f"{LOOPBACK}:0",
        worker_dashboard_address=f"{LOOPBACK}:0",
        memory_limit=None,
        silence_logs=logging.CRITICAL,
        **options,
    )


@contextmanager
def start_slurm_cluster(job_count: int) -> Iterator[SpecCluster]:
    """Keep `job_count` SLURM jobs of workers queued or running, as configured under `jobqueue.slurm` in Dask."""
    from dask_jobqueue import SLURMCluster  # its import writes a configuration template into the home directory

    if job_count < 1:
        raise RunError(f"--slurm-jobs must be at least 1, got {job_count}.")
    cores, memory = (dask.config.get(f"jobqueue.slurm.{name}") for name in ("cores", "memory"))
    if cores is None or memory is None:
        raise RunError(
            f"--slurm-jobs needs a job's size, got jobqueue.slurm.cores={cores} and jobqueue.slurm.memory={memory}. "
            "Set both in ~/.config/dask/jobqueue.yaml, or as DASK_JOBQUEUE__SLURM__CORES and "
            "DASK_JOBQUEUE__SLURM__MEMORY."
        )
    with SLURMCluster(
        processes=dask.config.get("jobqueue.slurm.processes") or cores,  # one per core: our jobs hold the GIL
        scheduler_options={"dashboard_address": f"{LOOPBACK}:0"} | dask.config.get("jobqueue.slurm.scheduler-options"),
    ) as cluster:
        # Dask only logs a failed submission, and then waits for workers forever.
        dry_run = subprocess.run(["sbatch", "--test-only"], input=cluster.job_script(), capture_output=True, text=True)
        if dry_run.returncode:
            raise RunError(f"SLURM rejects the job that jobqueue.slurm configures:\n{dry_run.stderr.strip()}")
        stop_event = threading.Event()
        with ThreadPoolExecutor(1) as executor:
            supervisor = executor.submit(_resubmit_ended_jobs, cluster, job_count, stop_event)
            try:
                yield cluster
            finally:
                stop_event.set()
                supervisor.result()  # if it failed, its error replaces the client's SCHEDULER_LOST_MESSAGE


def _resubmit_ended_jobs(cluster: Any, job_count: int, stop_event: threading.Event) -> None:
    """Until `stop_event` is set, replace SLURM jobs that were cancelled, preempted or reached their time limit.

    Dask's adaptive scaling does not: it never detects the end of a job that has several worker processes.
    """
    failure_count = 0
    try:
        cluster.scale(jobs=job_count)
        while not stop_event.wait(SLURM_POLL_SECONDS):
            job_ids = {name: job.job_id for name, job in cluster.workers.copy().items()}
            queue = subprocess.run(["squeue", "--me", "--all", "-h", "-o", "%i"], capture_output=True, text=True)
            if queue.returncode:  # a busy controller times out
                continue
            active_ids = set(queue.stdout.split())
            ended_names = [name for name, job_id in job_ids.items() if job_id not in active_ids]
            failure_count = 0 if cluster.scheduler.workers else failure_count + len(ended_names)
            if failure_count >= MAX_ATTEMPTS * job_count:
                raise RunError(
                    f"{failure_count} SLURM jobs ended while no worker was connected to {cluster.scheduler_address}. "
                    "Read their logs (slurm-*.out, or in jobqueue.slurm.log-directory), and check "
                    "jobqueue.slurm.interface and jobqueue.slurm.python."
                )
            if ended_names:
                logger.info("Resubmitting %d ended SLURM job(s).", len(ended_names))
                cluster.sync(cluster.scale_down, ended_names)
            cluster.scale(jobs=job_count)
    except Exception:
        cluster.close()  # or the client would wait for workers forever
        raise


@contextmanager
def connect_client(workers: int | None, scheduler: str | None, slurm_jobs: int | None = None) -> Iterator[Client]:
    """Yield a client of the running `scheduler`, of a new cluster of `slurm_jobs`, or of local `workers`."""
    options = {"--workers": workers, "--scheduler": scheduler, "--slurm-jobs": slurm_jobs}
    given_options = [f"{name} {value}" for name, value in options.items() if value is not None]
    if len(given_options) > 1:
        raise RunError(f"Pass either {given_options[0]} or {given_options[1]}, not both: each selects a cluster.")
    with ExitStack() as stack:
        # By default, Dask permanently closes a crashed worker that takes over 15 seconds to restart.
        stack.enter_context(dask.config.set({"distributed.deploy.lost-worker-timeout": "1000 hours"}))
        target: SpecCluster | str
        if slurm_jobs is not None:
            target = stack.enter_context(start_slurm_cluster(slurm_jobs))
        else:
            target = scheduler or stack.enter_context(start_local_cluster(workers))
        try:
            client = stack.enter_context(Client(target, set_as_default=False, timeout=15))
        except OSError as error:
            raise RunError(f"Cannot reach the Dask scheduler at {target}: {error}") from None
        yield client


@cache
def compute_code_fingerprint(package: str) -> str:
    """Return a hash of the source of `package` and of the layers below it, and of the NumPy and zarr versions."""
    digest = hashlib.sha256(f"{version('numpy')} {version('zarr')}".encode())
    for name in ("survpfn.common", "survpfn.stats", "survpfn.data", "survpfn.model", package):
        for path in sorted(Path(import_module(name).__path__[0]).rglob("*.py")):
            digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()


def submit_jobs[Job, Result](
    client: Client, function: Callable[[Job], Result], jobs: Iterable[Job], package: str
) -> Iterator[Result]:
    """Yield `function(job)` for idempotent `jobs`, in order of completion.

    Only a bounded window of jobs is submitted at a time. Every worker must have the same code fingerprint of `package`.
    """
    pending_jobs, fingerprint = enumerate(jobs), compute_code_fingerprint(package)
    completed_futures: SimpleQueue[Future] = SimpleQueue()
    in_flight: dict[Future, tuple[int, Job, int]] = {}

    def submit_job(index: int, job: Job, attempt: int) -> None:
        future = client.submit(_execute_job, function, job, package, fingerprint, pure=False, priority=-index)
        in_flight[future] = index, job, attempt
        future.add_done_callback(completed_futures.put)

    try:
        while True:
            window_size = max(MIN_WINDOW_SIZE, WINDOW_SIZE_PER_THREAD * _count_worker_threads(client))
            for index, job in islice(pending_jobs, max(0, window_size - len(in_flight))):
                submit_job(index, job, 1)
            if not in_flight:
                return
            for _ in range(min(len(in_flight), window_size // 4)):
                future = _wait_for_future(client, completed_futures)
                index, job, attempt = in_flight.pop(future)
                try:
                    result = future.result()
                except KilledWorker as error:
                    # Dask attributes a worker's death to every job that it held, though preemption is the usual cause.
                    if attempt == MAX_ATTEMPTS:
                        raise RunError(
                            f"Workers died in all {MAX_ATTEMPTS} attempts at job {index}; they may lack memory. {error}"
                        ) from None
                    submit_job(index, job, attempt + 1)
                    continue
                except CancelledError:
                    raise RunError(SCHEDULER_LOST_MESSAGE) from None
                future.release()
                if isinstance(result, Exception):
                    raise result
                yield result
    finally:
        for future in in_flight:  # or a shared cluster would keep computing results that nobody reads
            future.release()


def _execute_job[Job, Result](function: Callable[[Job], Result], job: Job, package: str, fingerprint: str) -> Any:
    # Checked for every job, since workers may join at any time.
    if compute_code_fingerprint(package) != fingerprint:
        return RunError(
            "A Dask worker runs another version of SurvPFN, NumPy or zarr than this command. "
            "Install the same versions everywhere and restart the workers."
        )
    _limit_threads()
    try:
        return function(job)
    except (SurvPFNError, OSError) as error:
        return error  # the client raises it, which keeps a traceback out of the worker's log


@cache
def _limit_threads() -> None:
    """Use one thread per job, so that sums round identically on every worker and cores are not oversubscribed."""
    threadpool_limits(1)


def _count_worker_threads(client: Client) -> int:
    try:
        if client.status == "running":
            return sum(client.nthreads().values())
    except OSError:
        pass
    raise RunError(SCHEDULER_LOST_MESSAGE)


def _wait_for_future(client: Client, completed_futures: SimpleQueue[Future]) -> Future:
    has_warned = False
    while True:
        try:
            return completed_futures.get(timeout=RESULT_TIMEOUT_SECONDS)
        except Empty:
            if not has_warned and not _count_worker_threads(client):
                logger.warning("Waiting for workers: the Dask scheduler has none yet. Work starts when one joins.")
                has_warned = True
