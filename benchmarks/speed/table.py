"""The speed table: each workload, its size, and the reference that it is compared with."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from survpfn.benchmarks.designs.workloads import DESIGN_OPTIONS
from survpfn.benchmarks.timing import ProcessMeasurement, measure_in_subprocess
from survpfn.common.errors import InputError, SurvPFNError
from survpfn.data.cohort.options import format_option_name

COLUMN_COUNT = 20  # of the workloads in which only the row count varies
OUTCOME_ARGUMENTS = ("--time", "time", "--event", "event")
REFERENCE_FUNCTIONS = {
    "scikit-survival's Cox": f"{__package__}.reference_libraries:run_sksurv_cox",
    "scikit-survival's forest": f"{__package__}.reference_libraries:run_sksurv_forest",
    "lifelines' Cox": f"{__package__}.reference_libraries:run_lifelines_cox",
    "XGBoost": f"{__package__}.reference_libraries:run_xgboost_cox",
}
OPTIONAL_LIBRARIES = ("lifelines", "xgboost")
MAX_FOREST_ROWS = 5000  # each node stores a curve, so the forest's memory is quadratic in the row count
REFERENCE_SHAPES = ((200, 5), (2000, 30), (50_000, 20))
DEFAULT_PARTS = ("commands", "fit", "memory", "peers")


class SpeedRow(NamedTuple):
    workload: str
    result: str
    peak_memory: str = ""
    comparison: str = ""


HEADER = SpeedRow("Workload", "SurvPFN", "Peak memory", "Comparison")
FAILED = "failed"


def generate_speed_rows(part_names: Sequence[str], extra_function_path: str | None = None) -> Iterator[SpeedRow]:
    """Yield the header, then each row as it is measured. A workload that fails has the result `FAILED`.

    `extra_function_path` is a `module:function` to time in addition to `REFERENCE_FUNCTIONS`.
    """
    extra_functions = {extra_function_path: extra_function_path} if extra_function_path else {}
    parts = _build_parts(REFERENCE_FUNCTIONS | extra_functions)
    if unknown := set(part_names) - {*parts, "all"}:
        raise InputError(f"Unknown part {min(unknown)!r}. Choose from {', '.join(parts)} or all.")
    selected = list(parts) if "all" in part_names else part_names or DEFAULT_PARTS
    if {"fit", "peers"} & set(selected):  # report a missing extra before the first measurement
        for library in OPTIONAL_LIBRARIES:
            import_module(library)
    yield from (HEADER, SpeedRow(*["---"] * len(HEADER)))
    for name in selected:
        for benchmark in parts[name]:
            try:
                yield from benchmark()
            except SurvPFNError as error:
                yield SpeedRow(f"{name}: {', '.join(map(str, benchmark.args))}", FAILED, comparison=str(error))


def _build_parts(reference_functions: dict[str, str]) -> dict[str, list[partial[Iterator[SpeedRow]]]]:
    return {
        "commands": [
            partial(measure_command, "validate", 1000),
            partial(measure_command, "validate", 20_000),
            partial(measure_command, "predict", 500_000),
            partial(measure_saved_model, 500_000),
        ],
        "fit": [partial(compare_fit_with_xgboost, row_count) for row_count in (700, 5000, 40_000, 300_000)],
        "memory": [
            partial(measure_fit_memory, 250_000, 100),
            partial(measure_fit_memory, 1000, 25_000),
            partial(measure_fit_memory, 1_000_000, 30, level_count=600),
        ],
        "peers": [
            partial(compare_with_references, *shape, functions=reference_functions) for shape in REFERENCE_SHAPES
        ],
        "large": [
            partial(measure_fit_memory, *shape)
            for shape in ((500_000, 500), (11_000, 20_000), (1000, 60_660), (500, 450_000))
        ],
        "designs": [partial(measure_design, name, 20_000) for name in DESIGN_OPTIONS],
        "patient": [partial(measure_single_row, 200), partial(measure_single_row, 100_000)],
        "suites": [partial(compare_suite_with_forest, suite) for suite in ("paper", "small", "large", "wide")],
        "generation": [partial(measure_pipeline, "generation"), partial(measure_pipeline, "worker_scaling")],
        "scheduling": [partial(measure_pipeline, "scheduling")],
        "training": [
            *(partial(measure_pipeline, "loading", task_count) for task_count in (4096, 20_480)),
            partial(measure_pipeline, "training"),
        ],
    }


def measure_command(command: str, row_count: int) -> Iterator[SpeedRow]:
    """Compare a command with the lower bound for any such program: importing torch and pandas and reading the file."""
    with TemporaryDirectory() as directory:
        cohort_path = _write_cohort_file(directory, row_count)
        output_path = Path(directory, "out.html" if command == "validate" else "out.csv")
        measurement = _measure_survpfn(command, cohort_path, *OUTCOME_ARGUMENTS, "-o", output_path)
        lower_bound = _measure_python("-c", "import sys, pandas, torch; pandas.read_csv(sys.argv[1])", cohort_path)
    comparison = (
        f"starting torch and reading the file, {_format_seconds(lower_bound)}: "
        f"SurvPFN takes {measurement.value / lower_bound.value:.1f}x as long"
    )
    yield _create_row(f"`survpfn {command}`, {_format_shape(row_count)}", measurement, comparison)


def measure_saved_model(row_count: int) -> Iterator[SpeedRow]:
    with TemporaryDirectory() as directory:
        model_path = Path(directory, "cohort.model")
        _measure_survpfn("fit", _write_cohort_file(directory, 1000), *OUTCOME_ARGUMENTS, "-o", model_path)
        query_path = _write_cohort_file(directory, row_count)
        measurement = _measure_survpfn("predict", model_path, "--new", query_path, "-o", Path(directory, "out.csv"))
    yield _create_row(f"`survpfn predict MODEL --new`, {_format_shape(row_count)}", measurement)


def measure_design(name: str, row_count: int) -> Iterator[SpeedRow]:
    options = [
        argument
        for field, value in DESIGN_OPTIONS[name].items()
        for argument in (format_option_name(field), value)
        if argument is not True
    ]
    with TemporaryDirectory() as directory:
        cohort_path, query_path = Path(directory, "cohort.csv"), Path(directory, "new.csv")
        model_path, output_path = Path(directory, "cohort.model"), Path(directory, "out.csv")
        measure_in_subprocess("designs.workloads:write_design_files", name, row_count, cohort_path, query_path)
        python_api = measure_in_subprocess("designs.workloads:time_python_api", name, cohort_path, query_path)
        commands = [
            _measure_survpfn("fit", cohort_path, *options, "-o", model_path),
            _measure_survpfn("predict", model_path, "--new", query_path, "-o", output_path),
        ]
    fit_seconds, predict_seconds = python_api.value
    yield SpeedRow(
        f"{name}, {row_count:,} rows: fit, and predict as many",
        " and ".join(map(_format_seconds, commands)),
        _format_memory(max(commands, key=lambda measurement: measurement.peak_bytes)),
        f"in Python, {fit_seconds:.2g} s and {predict_seconds:.2g} s",
    )


def compare_fit_with_xgboost(row_count: int) -> Iterator[SpeedRow]:
    measurement = measure_in_subprocess("speed.estimator:time_fit", row_count, COLUMN_COUNT)
    reference = measure_in_subprocess("speed.reference_libraries:time_xgboost_fit", row_count, COLUMN_COUNT)
    comparison = _format_comparison("XGBoost", reference, measurement)
    yield _create_row(f"`fit`, {_format_shape(row_count)}", measurement, comparison)


def measure_fit_memory(row_count: int, column_count: int, level_count: int = 0) -> Iterator[SpeedRow]:
    measurement = measure_in_subprocess("speed.estimator:measure_large_fit", row_count, column_count, level_count)
    seconds, bytes_per_cell = measurement.value
    factor_note = f" with a {level_count}-level factor" if level_count else ""
    workload = f"`fit`, {_format_shape(row_count, column_count)}{factor_note}"
    memory = f"{_format_memory(measurement)}, {bytes_per_cell:.0f} bytes per cell"
    yield SpeedRow(workload, f"{seconds:.3g} s", memory)


def compare_with_references(row_count: int, column_count: int, functions: dict[str, str]) -> Iterator[SpeedRow]:
    shape = row_count, column_count
    measurement = measure_in_subprocess("speed.estimator:time_fit_and_predict", *shape)
    comparisons = []
    for name, function_path in functions.items():
        if row_count <= MAX_FOREST_ROWS or not function_path.endswith(":run_sksurv_forest"):
            reference = measure_in_subprocess("speed.reference_libraries:time_fit_and_predict", function_path, *shape)
            comparisons.append(_format_comparison(name, reference, measurement))
    yield _create_row(f"fit and predict, {_format_shape(*shape)}", measurement, "<br>".join(comparisons))


def measure_single_row(row_count: int) -> Iterator[SpeedRow]:
    measurement = measure_in_subprocess("speed.estimator:time_single_row_prediction", row_count, COLUMN_COUNT)
    workload = f"one patient, from a cohort of {_format_shape(row_count)}"
    yield SpeedRow(workload, f"{1000 * measurement.value:.1f} ms", _format_memory(measurement))


def compare_suite_with_forest(suite: str) -> Iterator[SpeedRow]:
    measurement = measure_in_subprocess("speed.estimator:cross_validate_suite", suite, "survpfn")
    forest_seconds, c, ibs = measure_in_subprocess("speed.estimator:cross_validate_suite", suite, "forest").value
    seconds = measurement.value[0]
    comparison = (
        f"tuned forest (C {c:.3f}, IBS {ibs:.3f}), {forest_seconds:.0f} s: "
        f"SurvPFN is {forest_seconds / seconds:.0f}x as fast"
    )
    workload = f"cross-validate the {suite} suite, CPU time"
    yield SpeedRow(workload, f"{seconds:.3g} s", _format_memory(measurement), comparison)


def measure_pipeline(stage: str, *arguments: object) -> Iterator[SpeedRow]:
    measurement = measure_in_subprocess(f"speed.pipeline:measure_{stage}", *arguments)
    for workload, result, comparison in measurement.value:
        yield SpeedRow(workload, result, _format_memory(measurement), comparison)


def _write_cohort_file(directory: str, row_count: int) -> Path:
    path = Path(directory, f"{row_count}.csv")
    measure_in_subprocess("simulations.workload:write_cohort_csv", path, row_count, COLUMN_COUNT)
    return path


def _measure_python(*arguments: object) -> ProcessMeasurement:
    return measure_in_subprocess("timing:time_python_process", arguments)


def _measure_survpfn(*arguments: object) -> ProcessMeasurement:
    return _measure_python("-m", "survpfn", *arguments)


def _create_row(workload: str, measurement: ProcessMeasurement, comparison: str = "") -> SpeedRow:
    return SpeedRow(workload, _format_seconds(measurement), _format_memory(measurement), comparison)


def _format_comparison(name: str, reference: ProcessMeasurement, measurement: ProcessMeasurement) -> str:
    speedup = reference.value / measurement.value
    return f"{name}, {_format_seconds(reference)} in {_format_memory(reference)}: SurvPFN is {speedup:.1f}x as fast"


def _format_shape(row_count: int, column_count: int = COLUMN_COUNT) -> str:
    return f"{row_count:,} x {column_count:,}"


def _format_seconds(measurement: ProcessMeasurement) -> str:
    return f"{measurement.value:.3g} s"


def _format_memory(measurement: ProcessMeasurement) -> str:
    return f"{measurement.peak_bytes / 2**30:.2f} GiB"
