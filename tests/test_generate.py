"""Generation over real Dask processes, on loopback."""

import os
import resource
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask
import psutil
import pytest
from distributed import Client
from helpers import (
    TINY_CONFIG,
    TINY_OPTIONS,
    assert_cli_fails,
    assert_cli_succeeds,
    build_cli_command,
    find_free_port,
    kill_process_tree,
    read_directory_files,
    start_process,
    wait_until,
    write_store,
)

import survpfn
from survpfn.common.cluster import connect_client, submit_jobs
from survpfn.common.errors import RunError

DASK_COMMAND = [sys.executable, "-m", "dask"]
LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def start_scheduler():
    port = find_free_port()
    with start_process([*DASK_COMMAND, "scheduler", "--port", port, *LOOPBACK_OPTIONS]):
        with Client(f"tcp://127.0.0.1:{port}", timeout=60):
            pass
        yield f"tcp://127.0.0.1:{port}"


def start_worker(address, **options):
    return start_process(
        [*DASK_COMMAND, "worker", address, "--nthreads", 1, "--no-nanny", *LOOPBACK_OPTIONS], **options
    )


@pytest.fixture(scope="module")
def address():
    with start_scheduler() as address, start_worker(address):
        yield address


def build_generate_arguments(directory, task_count, *options):
    return ["prior_gen", "generate", directory, "--tasks", task_count, *TINY_OPTIONS, *options]


def count_complete_shards(directory):
    return len(list(directory.glob("shards/*/manifest.json")))


def test_any_number_of_workers_gives_the_same_bytes(store, tmp_path, address):
    assert_cli_succeeds(*build_generate_arguments(tmp_path / "two", 48, "--workers", 2))
    assert_cli_succeeds(*build_generate_arguments(tmp_path / "one", 48, "--scheduler", address))
    assert read_directory_files(tmp_path / "two") == read_directory_files(store)
    assert read_directory_files(tmp_path / "one") == read_directory_files(store)


def test_extending_gives_the_bytes_of_a_fresh_store_and_keeps_the_bin_edges(store, tmp_path, address):
    assert_cli_succeeds(*build_generate_arguments(tmp_path, 3, "--scheduler", address))
    bin_edges = (tmp_path / "borders/c/0").read_bytes()
    assert (
        "5 shards written, 2 already"
        in assert_cli_succeeds(*build_generate_arguments(tmp_path, 48, "--scheduler", address)).stdout
    )
    assert (
        "48 training tasks"
        in assert_cli_succeeds(*build_generate_arguments(tmp_path, 8, "--scheduler", address)).stdout
    )
    assert read_directory_files(tmp_path) == read_directory_files(store)
    assert (tmp_path / "borders/c/0").read_bytes() == bin_edges


@pytest.mark.parametrize(
    "name", ["shards/000002/x/c/0", "shards/000004/manifest.json", "borders/c/0", "manifest.json", "zarr.json"]
)
def test_a_rerun_rewrites_only_the_corrupt_file(store, writable_store, address, name):
    (writable_store / name).write_bytes(b"broken")
    modification_times = {
        path: path.stat().st_mtime_ns for path in writable_store.glob("shards/*/**/*") if path.is_file()
    }
    assert_cli_succeeds(*build_generate_arguments(writable_store, 48, "--scheduler", address))
    assert read_directory_files(writable_store) == read_directory_files(store)
    assert {path for path, time_ns in modification_times.items() if path.stat().st_mtime_ns != time_ns} <= {
        writable_store / name
    }


@pytest.mark.parametrize("deleted_name", [None, "manifest.json"])
def test_other_settings_are_rejected(writable_store, deleted_name):
    if deleted_name:
        (writable_store / deleted_name).unlink()
    original_files = read_directory_files(writable_store)
    assert "seed was 0, now 1" in assert_cli_fails(*build_generate_arguments(writable_store, 48, "--seed", 1))
    assert read_directory_files(writable_store) == original_files


def test_a_directory_of_other_files_is_not_modified(tmp_path):
    (tmp_path / "manifest.json").write_text("user data")
    assert "not a store" in assert_cli_fails(*build_generate_arguments(tmp_path, 8))
    assert read_directory_files(tmp_path) == {"manifest.json": b"user data"}


def test_killed_workers_and_clients_do_not_change_the_bytes(tmp_path):
    directory, shard_count = tmp_path / "store", 120
    with start_scheduler() as address, ExitStack() as stack:
        arguments = build_generate_arguments(directory, 8 * shard_count, "--scheduler", address)
        first_worker = stack.enter_context(start_worker(address))
        client = stack.enter_context(start_process(build_cli_command(*arguments)))
        wait_until(lambda: count_complete_shards(directory) >= 3)
        while True:  # suspend the worker repeatedly, until it stops with a shard partly written
            psutil.Process(first_worker.pid).suspend()
            if len(list(directory.glob("shards/0*"))) > count_complete_shards(directory):
                break
            psutil.Process(first_worker.pid).resume()
            assert client.poll() is None
        kill_process_tree(first_worker)
        assert "Another generator" in assert_cli_fails(*arguments)
        stack.enter_context(start_worker(address))  # joins late
        complete_count = count_complete_shards(directory)
        wait_until(lambda: count_complete_shards(directory) > complete_count + 3)
        kill_process_tree(client)
        assert "unfinished" in assert_cli_fails("prior_gen", "verify", directory)
        assert_cli_succeeds(*arguments)
    assert read_directory_files(directory) == read_directory_files(
        write_store(tmp_path / "uninterrupted", TINY_CONFIG, shard_count)
    )


@pytest.mark.parametrize("crash_count", [2, 3])
def test_a_job_that_kills_its_worker_is_attempted_three_times(tmp_path, crash_count):
    def exit_on_first_attempts(directory):
        attempt_count = len(list(directory.iterdir()))
        (directory / str(attempt_count)).touch()
        if attempt_count < crash_count:
            os._exit(1)
        return attempt_count

    with dask.config.set({"distributed.scheduler.allowed-failures": 0}), connect_client(1, None) as client:
        results = submit_jobs(client, exit_on_first_attempts, [tmp_path], "survpfn.prior_gen")
        if crash_count == 2:
            assert list(results) == [2]
        else:
            with pytest.raises(RunError, match="Workers died in all 3 attempts"):
                list(results)


@pytest.mark.timeout(180)
def test_a_worker_with_other_code_is_rejected(tmp_path):
    # Copied from the imported package, so that this works for a wheel as for a checkout.
    package_directory = tmp_path / "other/survpfn"
    shutil.copytree(Path(survpfn.__file__).parent, package_directory, ignore=shutil.ignore_patterns("__pycache__"))
    with (package_directory / "prior_gen/sampler.py").open("a") as source:
        source.write("# another version\n")
    environment = os.environ | {"PYTHONPATH": str(package_directory.parent)}
    with start_scheduler() as address, start_worker(address, env=environment):
        assert "another version" in assert_cli_fails(
            *build_generate_arguments(tmp_path / "store", 8, "--scheduler", address)
        )
    assert count_complete_shards(tmp_path / "store") == 0


def test_a_failed_write_is_reported_and_can_be_resumed(store, tmp_path, address):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    with start_scheduler() as limited_address, start_worker(limited_address, preexec_fn=limit_file_size):
        assert "File too large" in assert_cli_fails(
            *build_generate_arguments(tmp_path, 48, "--scheduler", limited_address)
        )
    assert_cli_succeeds(*build_generate_arguments(tmp_path, 48, "--scheduler", address))
    assert read_directory_files(tmp_path) == read_directory_files(store)


@pytest.mark.slow
def test_a_full_disk_is_reported_and_can_be_resumed(store, tmp_path, address):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=300k", "tmpfs", tmp_path], check=False).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    try:
        arguments = build_generate_arguments(tmp_path / "store", 48, "--scheduler", address)
        message = assert_cli_fails(*arguments)
        assert "No space left" in message
        assert "run the same command again" in message
        subprocess.run(["mount", "-o", "remount,size=20m", tmp_path], check=True)
        assert_cli_succeeds(*arguments)
        assert read_directory_files(tmp_path / "store") == read_directory_files(store)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_the_local_cluster_listens_on_loopback_only():
    with connect_client(1, None) as client:
        processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
        listening_addresses = [
            connection.laddr.ip
            for process in processes
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        ]
    assert len(listening_addresses) >= 3
    assert set(listening_addresses) == {"127.0.0.1"}
