"""The commands of docs/designs.md, on the public studies that it names, and the benchmark behind its figures."""

import re
import shlex

import pytest
from helpers import ROOT, assert_cli_fails, assert_cli_succeeds

from survpfn.benchmarks.designs.comparison import TruthRow
from survpfn.benchmarks.designs.tables import format_missed_targets
from survpfn.benchmarks.timing import measure_in_subprocess
from survpfn.data.datasets.examples import STUDY_TABLES


@pytest.mark.slow
def test_documented_commands_succeed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for study in STUDY_TABLES:
        assert_cli_succeeds("example", study, "-o", f"{study}.csv")
    page = (ROOT / "docs/designs.md").read_text(encoding="utf-8").replace("\\\n", "")
    commands = re.findall(r"^survpfn ((?:fit|predict|validate) .*)", page, re.MULTILINE)
    assert {command.split()[1] for command in commands} >= {f"{study}.csv" for study in STUDY_TABLES}
    for command in commands:
        assert_cli_succeeds(*shlex.split(command))


@pytest.mark.parametrize(
    ("risk", "error", "coverage", "expected"),
    [
        ("linear", 1.09, 0.86, "none"),
        ("linear", 1.11, 0.96, "error"),
        ("curved", 0.49, 0.98, "coverage"),
        ("curved", 0.51, 0.84, "error, coverage"),
    ],
)
def test_benchmark_lists_the_missed_targets(risk, error, coverage, expected):
    assert format_missed_targets(TruthRow("design", risk, "Cox", error, 1, coverage)) == expected


def test_scaled_study_is_timed_in_a_subprocess():
    assert measure_in_subprocess("designs.tables:time_at_10x_size", "interval").value > 0


def test_benchmark_rejects_an_unknown_design():
    assert "multi_state" in assert_cli_fails("benchmark", "designs", "interval", "states")


@pytest.mark.slow
@pytest.mark.peers
def test_benchmark_prints_three_tables():
    output = assert_cli_succeeds("benchmark", "designs", "interval", "--replicates", 1).stdout
    assert all(name in output for name in ("Weibull regression", "Turnbull (R)", "GiB"))
    assert "nan" not in output
