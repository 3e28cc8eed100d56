"""The layout and rules that docs/architecture.md describes."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter

import pytest
from helpers import ROOT, find_ast_nodes, iterate_imports

from survpfn.data.designs.study_design import StudyDesign

BASE_LAYERS = ("data", "stats", "common")
ALLOWED_IMPORTS = {
    "common": (),
    "stats": ("common",),
    "data": BASE_LAYERS,
    "model": BASE_LAYERS,
    "prior_gen": ("model.additive_cox.time_transform", "model.paper.time_transform", *BASE_LAYERS),
    "train": ("model", *BASE_LAYERS),
    "eval": ("model", *BASE_LAYERS),
    "app": ("eval", "model", *BASE_LAYERS),
    "benchmarks": ("app", "eval", "train", "prior_gen", "model", *BASE_LAYERS),
}
RECIPES = ("model/additive_cox", "model/paper")
LIBRARY_IMPORTERS = {
    "dask": ("common/cluster.py", "common/slurm.py"),
    "distributed": ("common/cluster.py", "common/slurm.py"),
    "filelock": ("common/lock.py",),
    "zarr": ("data/store/",),
    "matplotlib": ("common/figures.py", "prior_gen/", "eval/", "app/"),
    "typer": ("common/commands.py", "prior_gen/cli.py", "train/cli.py", "eval/cli.py", "app/", "benchmarks/cli.py"),
}
ESTIMATOR_CLASSES = {"SurvPFN", "RecurrentSurvPFN", "MultiStateSurvPFN"}


def find_sources(*directories):
    paths = [path for directory in directories for path in (ROOT / directory).rglob("*.py")]
    assert paths
    return {path.relative_to(ROOT).as_posix(): path for path in paths}


def is_within(name, *packages):
    return f"{name}.".startswith(tuple(f"survpfn.{package.replace('/', '.')}." for package in packages))


def collect_names(node):
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def is_design(node):
    """Return whether `node` is a study design: an enum member, or a variable or attribute named for one."""
    return bool(re.fullmatch(r"StudyDesign\.\w+|(.*[._])?design", ast.unparse(node)))


def is_design_constant(node):
    values = [child.value for child in ast.walk(node) if isinstance(child, ast.Constant)]
    is_named_constant = isinstance(node, ast.Name) and node.id.isupper()
    return "StudyDesign" in collect_names(node) or is_named_constant or any(isinstance(v, str) for v in values)


def is_design_branch(node):
    match node:
        case ast.Compare(left=left, comparators=[right, *_]):
            return any(is_design(a) and is_design_constant(b) for a, b in ((left, right), (right, left)))
        case ast.Match(subject=subject):
            return is_design(subject) or bool(collect_names(node) & {"StudyDesign"})
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]):
            return bool(collect_names(classes) & ESTIMATOR_CLASSES)
    return False


@pytest.mark.parametrize("layer", ALLOWED_IMPORTS)
def test_a_layer_imports_only_lower_layers(layer):
    names = [
        name for path in find_sources(layer).values() for _, name in iterate_imports(path) if name.startswith("survpfn")
    ]
    assert names
    assert [name for name in names if not is_within(name, layer, *ALLOWED_IMPORTS[layer])] == []


def test_modules_have_no_import_cycle_even_inside_functions():
    paths = {f"survpfn.{file[:-3].replace('/', '.')}": path for file, path in find_sources(*ALLOWED_IMPORTS).items()}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for _, name in iterate_imports(path)} & paths.keys()
        for module, path in paths.items()
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(paths)


def test_only_designs_directories_branch_on_the_study_design():
    branches = [
        f"{file}:{node.lineno}"
        for file, path in find_sources(*ALLOWED_IMPORTS).items()
        if "/designs/" not in file
        for node in find_ast_nodes(path, ast.Compare, ast.Match, ast.Call)
        if is_design_branch(node)
    ]
    assert branches == []


@pytest.mark.parametrize(
    "source",
    [
        "options.design == 'recurrent'",
        "model.study_design is StudyDesign.VISITS",
        "design in SEVERAL_ROWS",
        "source.design not in ('standard', 'interval')",
        "isinstance(model, RecurrentSurvPFN | MultiStateSurvPFN)",
        "match plan.design:\n    case 'interval': pass",
    ],
)
def test_the_design_rule_detects_a_branch(source):
    assert any(map(is_design_branch, ast.walk(ast.parse(source))))


@pytest.mark.parametrize("layer", ["data", "app"])
@pytest.mark.parametrize("design", StudyDesign)
def test_each_design_has_one_module_or_package_in_the_layer(layer, design):
    assert len(list((ROOT / layer / "designs").glob(f"{design.name.lower()}*"))) == 1


def test_class_names_are_unique():
    counts = Counter(
        node.name for path in find_sources(*ALLOWED_IMPORTS).values() for node in find_ast_nodes(path, ast.ClassDef)
    )
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("library", LIBRARY_IMPORTERS)
def test_an_infrastructure_library_is_imported_only_by_its_modules(library):
    importers = [
        file
        for file, path in find_sources(*ALLOWED_IMPORTS).items()
        if any(name.partition(".")[0] == library for _, name in iterate_imports(path))
    ]
    assert importers
    assert [file for file in importers if not file.startswith(LIBRARY_IMPORTERS[library])] == []


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_is_imported_by_neither_the_other_nor_the_estimators_callers(recipe):
    sources = find_sources("app", "eval", "benchmarks", *(set(RECIPES) - {recipe}))
    assert [
        file for file, path in sources.items() if any(is_within(name, recipe) for _, name in iterate_imports(path))
    ] == []


def test_nothing_outside_a_recipe_tests_for_its_classes():
    checks = []
    for file, path in find_sources(*ALLOWED_IMPORTS).items():
        classes = {
            alias for alias, name in iterate_imports(path) if is_within(name, *RECIPES) and not file.startswith(RECIPES)
        }
        for call in find_ast_nodes(path, ast.Call):
            if ast.unparse(call.func) == "isinstance" and collect_names(call) & classes:
                checks.append(f"{file}:{call.lineno}")
    assert checks == []


def test_commands_and_evaluation_use_only_the_estimators_public_interface():
    accesses = [
        f"{file}:{node.lineno}"
        for file, path in find_sources("app", "eval", "benchmarks").items()
        for node in find_ast_nodes(path, ast.Attribute)
        if node.attr == "fitted_"
    ]
    assert accesses == []
