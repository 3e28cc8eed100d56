import os

# Set before torch is imported: two test processes share two cores, and bitwise comparisons need a fixed thread count.
os.environ["OMP_NUM_THREADS"] = "1"

import shutil

import pytest
from helpers import TINY_CONFIG, TINY_PAPER_CONFIG, simulate_cohort, write_store
from hypothesis import settings

from survpfn import SurvPFN

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Report a skipped test as a failure.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome = "failed"
        report.longrepr = f"--fail-on-skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("store"), TINY_CONFIG, shard_count=6)


@pytest.fixture(scope="session")
def paper_store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("paper"), TINY_PAPER_CONFIG, shard_count=2)


@pytest.fixture
def writable_store(store, tmp_path):
    """Return a copy of `store` that the test may modify."""
    return shutil.copytree(store, tmp_path / "store")


@pytest.fixture(scope="session")
def cohort():
    return simulate_cohort(300)


@pytest.fixture(scope="session")
def model(cohort):
    return SurvPFN().fit(*cohort)
