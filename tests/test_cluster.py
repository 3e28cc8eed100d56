"""Dask job submission and the directory lock, which the pipeline's stages share."""

import logging
import os
import threading
import time

import dask
import pytest
from distributed import get_worker
from helpers import wait_until

from survpfn.common import cluster as cluster_module
from survpfn.common.cluster import connect_client, start_local_cluster, submit_jobs
from survpfn.common.errors import RunError
from survpfn.common.lock import LOCK_NAME, lock_directory

PACKAGE = "survpfn.common"


@pytest.fixture
def cluster():
    """Yield a real scheduler on loopback with no workers yet. Its workers are threads, so that they start quickly."""
    with start_local_cluster(0, processes=False, protocol="tcp") as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with connect_client(None, cluster.scheduler_address) as client:
        yield client


def sleep_and_get_worker_address(_):
    time.sleep(1)
    return get_worker().address


def test_an_adaptive_cluster_scales_to_its_maximum(cluster, client):
    cluster.adapt(minimum=0, maximum=8, interval="100ms")
    addresses = set()
    for address in submit_jobs(client, sleep_and_get_worker_address, range(126), PACKAGE):
        addresses.add(address)
        if len(addresses) == 8:
            break
    assert len(addresses) == 8


def test_waiting_for_workers_is_logged_once(cluster, client, monkeypatch):
    def add_worker_after_first_message():
        wait_until(lambda: messages, 30)
        time.sleep(0.2)
        cluster.scale(1)

    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(cluster_module, "RESULT_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(cluster_module.logger, "handlers", [handler])
    thread = threading.Thread(target=add_worker_after_first_message)
    thread.start()
    assert sorted(submit_jobs(client, abs, [-1, -2], PACKAGE)) == [1, 2]
    thread.join()
    assert len(messages) == 1
    assert "Waiting for workers" in messages[0]


def test_every_job_runs_once_with_a_small_window(cluster, client, monkeypatch):
    cluster.scale(1)
    monkeypatch.setattr(cluster_module, "MIN_WINDOW_SIZE", 8)
    submitted_jobs, results = [], []
    for result in submit_jobs(client, abs, (submitted_jobs.append(job) or -job for job in range(50)), PACKAGE):
        assert len(submitted_jobs) - len(results) <= cluster_module.WINDOW_SIZE_PER_THREAD
        results.append(result)
    assert sorted(results) == list(range(50))


def test_a_failed_job_cancels_the_others(cluster, client):
    def fail_first_job(index):
        if index == 0:
            raise RunError("The first job fails.")
        time.sleep(0.2)

    cluster.scale(1)
    with pytest.raises(RunError, match="first job"):
        list(submit_jobs(client, fail_first_job, range(200), PACKAGE))
    wait_until(lambda: not cluster.scheduler.tasks, 30)


def test_a_lost_scheduler_raises_instead_of_blocking(cluster, client):
    threading.Thread(target=lambda: (wait_until(lambda: cluster.scheduler.tasks, 30), cluster.close())).start()
    with pytest.raises(RunError, match="scheduler was lost"):
        list(submit_jobs(client, abs, [1], PACKAGE))


def test_the_default_worker_count_is_dasks_cpu_count(monkeypatch):
    monkeypatch.setattr(cluster_module, "CPU_COUNT", 3)
    with start_local_cluster(None, processes=False, protocol="tcp") as cluster:
        assert len(cluster.worker_spec) == 3


def test_two_cluster_options_are_rejected():
    with pytest.raises(RunError, match="either --workers 1 or --slurm-jobs 2"), connect_client(1, None, 2):
        pass


def test_slurm_without_a_job_size_names_the_missing_settings():
    with (
        dask.config.set({"jobqueue.slurm.cores": 4, "jobqueue.slurm.memory": None}),
        pytest.raises(RunError, match=r"cores=4 and jobqueue\.slurm\.memory=None"),
        connect_client(None, None, 2),
    ):
        pass


def test_successive_writers_lock_the_same_inode(tmp_path):
    with lock_directory(tmp_path, "test"):
        waiting_file = (tmp_path / LOCK_NAME).open()  # another writer has opened the file, and is about to lock it
        with pytest.raises(RunError, match="Another test is writing"), lock_directory(tmp_path, "test"):
            pass
    with waiting_file, lock_directory(tmp_path, "test"):
        assert os.path.samestat(os.fstat(waiting_file.fileno()), (tmp_path / LOCK_NAME).stat())
