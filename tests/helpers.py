"""Data builders, CLI runners and process utilities that the tests share."""

import ast
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from typer.testing import CliRunner

from survpfn.cli import app
from survpfn.data.outcome import Outcome
from survpfn.data.store.store import StoreLocation
from survpfn.prior_gen.bin_edges import POOLED_SHARD_COUNT, compute_bin_edges
from survpfn.prior_gen.config import PriorConfig
from survpfn.prior_gen.shards import ShardJob, ensure_shard

ROOT = Path(__file__).parent.parent
CASES_DIRECTORY = ROOT / "tests/cases"
CLEAN_COHORT_OPTIONS = [
    "--time",
    "days",
    "--event",
    "status",
    "--id",
    "id",
]  # the cohort options of tests/cases/clean.csv
TINY_CONFIG = PriorConfig(shard_tasks=8, group_tasks=4, max_rows=64, columns=5)
TINY_OPTIONS = ["--shard-tasks", 8, "--group-tasks", 4, "--max-rows", 64, "--columns", 5]
TINY_PAPER_CONFIG = PriorConfig("paper", shard_tasks=8, group_tasks=4, max_rows=100)


def write_store(path, config, shard_count):
    """Generate a store in this process, without a cluster, and return `path`."""
    results = [
        ensure_shard(ShardJob(str(path), config, index, index <= shard_count, index < POOLED_SHARD_COUNT))
        for index in range(max(shard_count + 1, POOLED_SHARD_COUNT))
    ]
    event_times = np.concatenate([result.event_times for result in results[:POOLED_SHARD_COUNT]])
    StoreLocation(path).write_root(config.to_record(), shard_count, compute_bin_edges(config.prior, event_times))
    return path


def read_directory_files(directory):
    """Return the bytes of every file under `directory` but the lock file, by relative path."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


@cache
def find_ast_nodes(path, *node_types):
    """Return the syntax tree nodes of the Python file at `path` that are instances of `node_types`."""
    return [node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, node_types)]


def iterate_imports(path):
    """Yield (bound name, fully qualified name) for each import of the Python file at `path`."""
    for node in find_ast_nodes(path, ast.Import, ast.ImportFrom):
        assert not getattr(node, "level", 0), f"{path} has a relative import"
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((alias.asname or alias.name, prefix + alias.name) for alias in node.names)


def make_survival_array(event, times):
    """Return `y` in scikit-survival's format: a record array with the fields event and time."""
    return np.rec.fromarrays([np.asarray(event), np.asarray(times, float)], names="event,time")


def make_outcome(event, times, entry=0):
    return Outcome(np.zeros(len(times)) + entry, np.asarray(times, float), np.asarray(event, int))


def simulate_cohort(row_count, seed=0):
    """Return (x, y) from an exponential model in which age, stage III and the arm affect the hazard."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(
        {
            "age": rng.normal(60, 10, row_count).round(),
            "marker": np.where(rng.random(row_count) < 0.1, np.nan, rng.lognormal(size=row_count)),
            "stage": rng.choice(["I", "II", "III"], row_count),
            "arm": rng.choice(["control", "treated"], row_count),
        }
    )
    risk = 0.06 * (x.age - 60) + 0.9 * (x.stage == "III") - 0.6 * (x.arm == "treated")
    event_time, censoring_time = rng.exponential(500 * np.exp(-risk)), rng.uniform(100, 1500, row_count)
    return x, make_survival_array(event_time <= censoring_time, np.ceil(np.minimum(event_time, censoring_time)))


def invoke_cli(*arguments):
    """Run `survpfn ARGUMENTS` in this process. An unhandled exception fails the test."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def assert_cli_succeeds(*arguments):
    """Assert that `survpfn ARGUMENTS` exits with 0, and return the result."""
    result = invoke_cli(*arguments)
    assert result.exit_code == 0, result.output
    return result


def assert_cli_fails(*arguments):
    """Assert that `survpfn ARGUMENTS` exits with an error, and return its standard error."""
    result = invoke_cli(*arguments)
    assert result.exit_code != 0, result.output
    return result.stderr


def build_cli_command(*arguments):
    """Return the argument list that runs `survpfn ARGUMENTS` in a subprocess."""
    return [sys.executable, "-m", "survpfn", *map(str, arguments)]


@contextmanager
def start_process(arguments, **options):
    """Start a subprocess, and kill it and its descendants on exit."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    with subprocess.Popen([str(argument) for argument in arguments], **options) as process:
        try:
            yield process
        finally:
            kill_process_tree(process)


def kill_process_tree(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def wait_until(condition, timeout=120, poll_interval=0.02):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} seconds"
        time.sleep(poll_interval)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
