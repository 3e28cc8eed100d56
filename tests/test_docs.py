"""The docs' examples and links. Blocks marked `sh` or `python` are run; `bash` blocks need more than a test has."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT

TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DECIMAL_PATTERN = r"\d+\.\d+"


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_examples(page, directory):
    """Run the examples of `page` in `directory`, assert that they succeed without a warning, and return the output."""
    shutil.copytree(ROOT / "examples", directory / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    output = ""
    for interpreter, language in ((["bash", "-euc"], "sh"), ([sys.executable, "-c"], "python")):
        script = "\n".join(extract_code_blocks(page, language))
        result = subprocess.run([*interpreter, script], cwd=directory, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert not re.search(r"(Deprecation|Future|Runtime|Syntax)Warning|nanobind", result.stderr), result.stderr
        output += result.stdout + result.stderr
    return output


def parse_decimals(text):
    """Return the decimals in `text`, each to one unit of its last digit, as rounding differs between processors."""
    return [
        pytest.approx(float(number), abs=1.001 * 10 ** -len(number.partition(".")[2]))
        for number in re.findall(DECIMAL_PATTERN, text)
    ]


def mask_decimals(line):
    return " ".join(re.sub(DECIMAL_PATTERN, "#", line).split())


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL and extract_code_blocks(page, "(?:sh|python)")],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


def test_the_tutorial_shows_the_numbers_that_its_commands_produce(tmp_path):
    output = run_examples(TUTORIAL, tmp_path)
    output_lines = {mask_decimals(line): line for line in output.splitlines()}
    shown_lines = [line for block in extract_code_blocks(TUTORIAL, "text") for line in block.splitlines()]
    assert len(shown_lines) >= 8
    for line in shown_lines:
        if line.strip() != "...":
            assert mask_decimals(line) in output_lines, output
            actual_numbers = re.findall(DECIMAL_PATTERN, output_lines[mask_decimals(line)])
            assert list(map(float, actual_numbers)) == parse_decimals(line), line

    text = TUTORIAL.read_text(encoding="utf-8")
    scores = pd.read_csv(tmp_path / "figures/external-scores.csv").set_index(["measure", "time", "model"])
    for measure, label in {"C": "Concordance", "O/E": "Observed over expected", "Slope": "Calibration slope"}.items():
        cells = re.search(rf"^\| {label}[^|]*\|([^|]+\|[^|]+)\|", text, re.MULTILINE)[1]
        assert [scores.at[(measure, 1826, "SurvPFN"), name] for name in ("value", "low", "high")] == parse_decimals(
            cells
        )
    out_of_range_percentage = re.search(r"(\d+%) of `gbsg`", text)[1]
    assert f"{out_of_range_percentage} of its values" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken_links = []
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{name}#{anchor}")
    assert broken_links == []


def test_the_api_reference_is_complete_and_matches_the_docstrings():
    builder = runpy.run_path(str(ROOT / "docs/build_api.py"))
    page = builder["build_page"]()
    entries = re.split(r"^#+ ", page, flags=re.MULTILINE)
    assert any(entry.startswith("`SurvPFN.predict_survival`") for entry in entries)
    assert [entry.splitlines()[0] for entry in entries if builder["UNDOCUMENTED"] in entry] == []
    assert builder["PAGE"].read_text(encoding="utf-8") == page, "Run `python docs/build_api.py`."
