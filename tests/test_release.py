"""The package as users install it: the wheel, the declared dependencies and the lock files."""

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from functools import cache
from importlib.metadata import distributions, packages_distributions

import pytest
from helpers import CASES_DIRECTORY, CLEAN_COHORT_OPTIONS, ROOT, TINY_OPTIONS, iterate_imports
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCE_DIRECTORIES = tuple(PYPROJECT["tool"]["setuptools"]["package-dir"].values())
DIRECTORIES_WITHOUT_EXTRAS = ("stats", "model", "data/cells", "data/cohort", "app/commands", "app/report")
EXTRAS = PYPROJECT["project"]["optional-dependencies"] | {"peers group": PYPROJECT["dependency-groups"]["peers"]}
ALL_EXTRAS = sorted(EXTRAS.keys() - {"all"})
UV_COMMAND = [sys.executable, "-m", "uv", "--quiet"]
get_distributions_by_module = cache(packages_distributions)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Return a copy of the working tree as a git repository, so that building does not modify the checkout."""
    directory = tmp_path_factory.mktemp("source")
    for name in SOURCE_DIRECTORIES:
        links = [path.name for path in (ROOT / name).iterdir() if path.is_symlink()]  # made by ./setup
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__", *links))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory)
    script = "git init -q && git add . && git -c user.name=test -c user.email=test@example.invalid commit -qm test"
    subprocess.run(script, shell=True, cwd=directory, check=True)
    return directory


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", directory, repository], check=True)
    return next(directory.glob("*.whl"))


def list_requirements(extras):
    lines = PYPROJECT["project"]["dependencies"] + [line for extra in extras for line in EXTRAS[extra]]
    return {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}


def read_locked_versions(lock_name):
    pins = re.findall(r"^([\w.-]+)==(\S+)", (ROOT / f"requirements/{lock_name}.txt").read_text(), re.MULTILINE)
    return {name: Version(version) for name, version in pins}


def test_the_wheel_contains_every_source_file_under_one_package(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        sizes = {entry.filename: entry.file_size for entry in archive.infolist() if ".dist-info/" not in entry.filename}
    tracked_names = subprocess.check_output(["git", "ls-files", "*/*"], cwd=repository, text=True).split()
    assert sizes.keys() == {f"survpfn/{name.removeprefix('src/survpfn/')}" for name in tracked_names}
    assert sizes["survpfn/model/weights.safetensors"] < 16 * 2**20


def test_the_wheel_contains_the_license(wheel):
    (package,) = distributions(path=[str(wheel)])
    assert package.metadata["License-Expression"] == "BSD-3-Clause"
    assert package.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()


@pytest.mark.parametrize(
    ("directories", "extras"),
    [(DIRECTORIES_WITHOUT_EXTRAS, ()), (SOURCE_DIRECTORIES, set(ALL_EXTRAS) - {"dev"}), (["tests"], ALL_EXTRAS)],
    ids=["prediction", "source", "tests"],
)
def test_every_imported_library_is_declared(directories, extras):
    paths = [path for directory in directories for path in (ROOT / directory).rglob("*.py")]
    local_modules = {"survpfn", *(path.stem for path in (ROOT / "tests").rglob("*"))}
    modules = {name.partition(".")[0] for path in paths for _, name in iterate_imports(path)}
    libraries = modules - sys.stdlib_module_names - local_modules
    assert "numpy" in libraries
    declared_names = list_requirements(extras).keys()
    undeclared_libraries = [
        name
        for name in libraries
        # The peers group is not installed here; its distributions have the names of their modules.
        if declared_names.isdisjoint(map(canonicalize_name, get_distributions_by_module().get(name, [name])))
    ]
    assert undeclared_libraries == []


def test_every_lower_bound_is_the_locked_minor_version():
    locked_versions = read_locked_versions("peers")
    for name, requirement in list_requirements(ALL_EXTRAS).items():
        assert name in locked_versions, "Run `just lock`."
        assert locked_versions[name] in requirement.specifier, f"{requirement}: run `just lock`."
        (lower_bound,) = (Version(bound.version) for bound in requirement.specifier if bound.operator == ">=")
        assert lower_bound.release[:2] == locked_versions[name].release[:2], f"{requirement} allows untested versions."


def test_the_peers_lock_file_only_adds_to_the_main_one():
    assert read_locked_versions("main").items() < read_locked_versions("peers").items()
    assert "lifelines" not in read_locked_versions("main")


@pytest.mark.parametrize("lock_name", ["main", "peers"])
def test_a_lock_file_names_no_registry(lock_name):
    assert "://" not in (ROOT / f"requirements/{lock_name}.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_runs_outside_the_checkout_among_conflicting_module_names(
    source, wheel, repository, tmp_path, monkeypatch
):
    def run_commands(*commands):
        for program, *arguments in commands:
            result = subprocess.run(
                [environment / "bin" / program, *map(str, arguments)], capture_output=True, text=True
            )
            assert result.returncode == 0, result.stderr
            assert not re.search(r"Warning|leaked", result.stderr), result.stderr

    def install_package(extras):
        url = wheel.as_uri() if source == "wheel" else f"git+{repository.as_uri()}"
        options = ["--python", environment, "--constraints", ROOT / "requirements/main.txt"]
        subprocess.run([*UV_COMMAND, "pip", "install", *options, f"survpfn{extras} @ {url}"], check=True)

    environment = tmp_path / "environment"
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or every command would recompile torch
    subprocess.run([*UV_COMMAND, "venv", "--python", sys.executable, environment], check=True)
    (tmp_path / "data").mkdir()
    for name in ("train.py", "data/__init__.py", "model.py"):
        (tmp_path / name).write_text("raise SystemExit('imported from the working directory')")

    install_package("")
    run_commands(
        ["survpfn", "predict", CASES_DIRECTORY / "clean.csv", *CLEAN_COHORT_OPTIONS, "-o", "out.csv"],
        ["survpfn", "validate", CASES_DIRECTORY / "clean.csv", *CLEAN_COHORT_OPTIONS, "-o", "out.html"],
    )
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 81
    install_package("[pipeline]")
    run_commands(
        ["prior_gen", "generate", "store", "--tasks", 16, *TINY_OPTIONS],
        ["train", "run", "store", "--out", "run", "--steps", 2, "--batch", 4],
        ["survpfn", "eval", "run", "--out", "scores", "--cohort", "glioma", "--model", "run", "cox"],
    )
    shutil.rmtree(environment)
