"""Generation and training on a real one-node SLURM cluster, on loopback."""

import getpass
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import dask
import pandas as pd
import psutil
import pytest
from helpers import (
    ROOT,
    TINY_CONFIG,
    TINY_OPTIONS,
    assert_cli_fails,
    build_cli_command,
    find_free_port,
    read_directory_files,
    start_process,
    wait_until,
    write_store,
)

from survpfn.common import cluster

pytestmark = pytest.mark.slow

# With NoInAddrAny, the daemons bind to the address of the host name. The node claims more CPUs than it may have, so
# that several jobs run at once. cred_expire is also the delay before a requeued job may start again.
SLURM_CONFIG = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=5
SlurmUser={user}
SlurmdUser={user}
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=10
NodeName={host} NodeAddr={address} CPUs=4 RealMemory=8000
PartitionName=test Nodes={host} Default=YES State=UP
"""


def run_slurm_command(*arguments):
    return subprocess.run(list(map(str, arguments)), stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def list_job_ids(*options):
    return run_slurm_command("squeue", "--noheader", "--format=%i", *options).split()


def get_job_field(job_id, name):
    return re.search(rf"\b{name}=(\S+)", run_slurm_command("scontrol", "show", "job", job_id))[1]


def cancel_jobs(job_ids):
    run_slurm_command("scancel", *job_ids)


def kill_job_processes(job_ids):
    """Send SIGKILL, as the kernel does when out of memory. `scancel` always lets workers shut down on SIGTERM first."""
    listings = [run_slurm_command("scontrol", "listpids", job_id) for job_id in job_ids]
    for pid in re.findall(r"^\s*(\d+)", "\n".join(listings), re.MULTILINE):
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def cancel_all_jobs():
    run_slurm_command("scancel", "--partition=test")
    wait_until(lambda: not list_job_ids(), poll_interval=0.5)


@pytest.fixture(scope="module")
def slurm_daemons():
    """Start munged, slurmctld and slurmd in a temporary directory, and point SLURM's commands at them."""
    programs = {
        name: shutil.which(name) or shutil.which(name, path="/usr/sbin") for name in ("munged", "slurmctld", "slurmd")
    }
    if not all(programs.values()):
        pytest.skip("needs SLURM and MUNGE (Debian's slurm-wlm)")
    host = socket.gethostname()
    address = socket.gethostbyname(host)
    if not address.startswith("127."):
        pytest.skip(f"needs the host name {host} to resolve to a loopback address")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))  # a short path, for the Unix sockets
        for name in ("state", "spool"):
            (directory / name).mkdir()
        (directory / "munge.key").write_bytes(os.urandom(128))
        (directory / "munge.key").chmod(0o600)
        (directory / "slurm.conf").write_text(
            SLURM_CONFIG.format(
                address=address,
                host=host.partition(".")[0],
                controller_port=find_free_port(),
                node_port=find_free_port(),
                directory=directory,
                user=getpass.getuser(),
            )
        )
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(directory / "slurm.conf"))
        munge_options = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
        # --force accepts a socket that only this user can reach.
        munged = [programs["munged"], "--foreground", "--force", f"--socket={directory}/munge.socket", *munge_options]
        stack.enter_context(start_process(munged))
        wait_until((directory / "munge.socket").exists)
        daemons = [stack.enter_context(start_process([programs[name], "-D"])) for name in ("slurmctld", "slurmd")]
        sinfo = ["sinfo", "--noheader", "--format=%T"]
        wait_until(lambda: subprocess.run(sinfo, capture_output=True).stdout.strip() == b"idle", poll_interval=0.5)
        yield daemons


@pytest.fixture(autouse=True)
def slurm(slurm_daemons, tmp_path, monkeypatch):
    """Run the test in `tmp_path`, where SLURM writes the jobs' logs, and cancel its jobs afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    yield
    cancel_all_jobs()


@pytest.fixture
def jobqueue_config(tmp_path, monkeypatch):
    """Configure jobs of two workers on loopback, for this process and, through a file, for its subprocesses."""
    loopback = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    settings = {"cores": 2, "memory": "3GB", "scheduler-options": {"host": "127.0.0.1"}, "worker-extra-args": loopback}
    (tmp_path / "jobqueue.json").write_text(json.dumps({"jobqueue": {"slurm": settings}}))
    monkeypatch.setenv("DASK_CONFIG", str(tmp_path))
    with dask.config.set({f"jobqueue.slurm.{name}": value for name, value in settings.items()}):
        yield


def count_complete_shards(store):
    return len(list(store.glob("shards/*/manifest.json")))


def test_slurm_listens_on_loopback_only(slurm_daemons):
    connections = [
        connection for daemon in slurm_daemons for connection in psutil.Process(daemon.pid).net_connections()
    ]
    addresses = [connection.laddr.ip for connection in connections if connection.status == "LISTEN"]
    assert addresses == [socket.gethostbyname(socket.gethostname())] * 2


@pytest.mark.usefixtures("jobqueue_config")
def test_cancelled_jobs_are_replaced_and_the_store_equals_a_local_one(tmp_path):
    store, shard_count, cancelled_ids = tmp_path / "store", 120, []
    arguments = ["prior_gen", "generate", store, "--tasks", 8 * shard_count, *TINY_OPTIONS, "--slurm-jobs", 2]
    with start_process(build_cli_command(*arguments), stderr=None) as client:
        for stop_jobs in (kill_job_processes, cancel_jobs):
            target_count = count_complete_shards(store) + 10
            wait_until(lambda target=target_count: count_complete_shards(store) >= target, 240)
            job_ids = list_job_ids()
            stop_jobs(job_ids)
            wait_until(lambda ids=job_ids: not set(ids) & set(list_job_ids()), poll_interval=0.2)
            assert count_complete_shards(store) < shard_count
            cancelled_ids += job_ids
        assert client.wait(300) == 0
    assert len(set(cancelled_ids)) == 4
    wait_until(lambda: not list_job_ids(), poll_interval=0.5)
    assert read_directory_files(store) == read_directory_files(
        write_store(tmp_path / "local", TINY_CONFIG, shard_count)
    )


@pytest.mark.usefixtures("jobqueue_config")
def test_a_rejected_job_reports_slurms_error():
    with dask.config.set({"jobqueue.slurm.queue": "absent"}):
        assert "invalid partition" in assert_cli_fails(
            "prior_gen", "generate", "store", "--tasks", 8, "--slurm-jobs", 1
        )


@pytest.mark.usefixtures("jobqueue_config")
def test_jobs_whose_workers_never_start_are_not_resubmitted_forever(monkeypatch):
    monkeypatch.setattr(cluster, "SLURM_POLL_SECONDS", 0.5)
    with dask.config.set({"jobqueue.slurm.python": "/bin/false"}):
        message = assert_cli_fails("prior_gen", "generate", "store", "--tasks", 8, "--slurm-jobs", 1)
    assert "3 SLURM jobs ended while no worker was connected" in message


def submit_training_job(*arguments):
    """Submit the example script, and return its job's ID once the job has left the queue."""
    # The script's warning signal comes 120 to 150 seconds before the limit, so each allocation runs for at most 60.
    job_id = run_slurm_command("sbatch", "--parsable", "--time=3", ROOT / "examples/train.sbatch", *arguments)
    wait_until(lambda: not list_job_ids(), 540, poll_interval=1)
    return job_id


def test_the_batch_script_resumes_training_after_the_time_limit(store, tmp_path):
    job_id = submit_training_job(store, "--out", "run", "--minutes", 1.1, "--batch", 4, "--width", 16, "--depth", 1)
    log = (tmp_path / f"slurm-{job_id}.out").read_text()
    assert get_job_field(job_id, "JobState") == "COMPLETED", log
    assert int(get_job_field(job_id, "Restarts")) >= 1
    metrics = pd.read_csv(tmp_path / "run/metrics.csv")
    saved_steps = re.findall(r"saved at step (\d+)", log)
    assert re.findall(r"Resuming run at step (\d+)", log) == saved_steps
    assert 0 < int(saved_steps[-1]) < metrics["step"].iloc[-1]
    assert metrics["step"].is_monotonic_increasing
    assert metrics["seconds"].iloc[-1] >= 66


def test_the_batch_script_does_not_requeue_a_failed_run():
    job_id = submit_training_job("absent", "--out", "run")
    assert get_job_field(job_id, "JobState") == "FAILED"
    assert get_job_field(job_id, "Restarts") == "0"
