"""Files written by earlier releases must load completely. Fixtures are only added, never regenerated."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import CASES_DIRECTORY, ROOT, assert_cli_fails, assert_cli_succeeds, make_survival_array

from survpfn import MultiStateSurvPFN, RecurrentSurvPFN, SurvPFN
from survpfn.common.errors import FormatError
from survpfn.common.formats import Format
from survpfn.data.designs.study_design import StudyDesign
from survpfn.data.store.manifest import STORE_FORMAT
from survpfn.eval.run import RESULT_FORMAT
from survpfn.model.archive import read_archive, write_archive
from survpfn.model.model_file import MODEL_FORMAT, STORED_DESIGNS, read_study_design
from survpfn.model.weights import WEIGHTS_FORMAT
from survpfn.prior_gen.integrity import verify_store
from survpfn.train import default_loss
from survpfn.train.checkpoint import CHECKPOINT_FORMAT, load_checkpoint

V1, V2, V3, V4 = (ROOT / f"tests/fixtures/v{version}" for version in (1, 2, 3, 4))
EXPECTED = {directory: json.loads((directory / "expected.json").read_text()) for directory in (V1, V2, V3, V4)}
TABLE = pd.read_csv(CASES_DIRECTORY / "clean.csv")
X, Y = TABLE.drop(columns=["id", "days", "status"]), make_survival_array(TABLE.status == 1, TABLE.days)


def test_released_store_opens():
    task = verify_store(V1 / "store").read_task(1)
    assert [
        task.time.sum(),
        np.nansum(task.x, dtype=float),
        task.compute_true_cumulative_hazard().sum(),
    ] == pytest.approx(EXPECTED[V1]["store"])


@pytest.mark.parametrize(
    ("directory", "name"),
    [(V1, "paper.safetensors"), *((directory, "default.safetensors") for directory in (V1, V2, V3))],
)
def test_released_weights_predict_as_recorded(directory, name):
    assert SurvPFN(directory / name).fit(X, Y).predict_survival(X[:3], 365)[:, 0] == pytest.approx(
        EXPECTED[directory][name], abs=1e-4
    )


@pytest.mark.parametrize("directory", [V1, V2])
def test_released_model_predicts_as_recorded(directory):
    model = SurvPFN.load(directory / "cohort.model")
    assert np.ravel(
        [model.predict_survival(X[:3], 365), *model.predict_survival_interval(X[:3], 365)]
    ) == pytest.approx(EXPECTED[directory]["model"], abs=1e-5)
    assert model.predict(X[:3]) == pytest.approx(EXPECTED[directory]["risk"], abs=1e-5)


def predict_all_outputs(directory, name):
    """Return a model's predictions for rows with missing values, using every stored part."""
    rows, times, path = pd.read_csv(V3 / "rows.csv"), [1.2, 2], directory / f"{name}.model"
    if name == "recurrent":
        model = RecurrentSurvPFN.load(path)
        counts = model.predict_mean_count(rows, times), model.predict_mean_count_interval(rows, times)
        return [*counts, model.predict_survival(rows, times), model.predict(rows)]
    if name == "multi-state":
        model = MultiStateSurvPFN.load(path)
        from_second_state = model.predict_state_probabilities(rows, times, model.states_[1], given=1, entered=0.5)
        return [*model.predict_state_intervals(rows, times).values(), *from_second_state.values()]
    model = SurvPFN.load(path)
    rows = model.with_history(rows, rows.index % 2, rows.index / 10)
    outputs = model.predict_outputs(rows, ["risk", "incidence", "interval", "rmst"], times, given=0.8, horizon=2)
    return list(outputs.values())


@pytest.mark.parametrize(
    ("directory", "name"), [(path, name) for path in (V3, V4) for name in EXPECTED[path]["models"]]
)
def test_released_model_of_each_design_predicts_as_recorded(directory, name):
    for actual, expected in zip(predict_all_outputs(directory, name), EXPECTED[directory]["models"][name], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_version_4_model_reports_the_recorded_effects():
    actual = SurvPFN.load(V4 / "debiased.model").effects()
    expected = pd.DataFrame(EXPECTED[V4]["effects"])
    pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False, rtol=1e-4)


@pytest.mark.parametrize(
    "path", [V1 / "cohort.model", V2 / "cohort.model", V3 / "recalibrated.model", V3 / "landmark.model"]
)
def test_ratios_of_earlier_versions_are_marked_as_shrunk(path):
    table = SurvPFN.load(path).effects()
    assert table.shrunk.all()
    assert "marked as shrunk" in table.attrs["note"]
    assert table.rows.isna().all()
    assert (
        table.query("kind != 'ratio'")
        .dropna(subset="lower")
        .description.str.contains("not allow for its selection")
        .all()
    )


def test_newest_fixtures_cover_every_design_and_optional_part():
    files = [read_archive(V4 / f"{name}.model", MODEL_FORMAT) for name in EXPECTED[V4]["models"]]
    prefixes = {directory for tensors, _ in files for name in tensors for directory in name.split("/")[:-1]}
    assert MODEL_FORMAT.version == 4
    assert WEIGHTS_FORMAT.version == CHECKPOINT_FORMAT.version == 3
    assert {record["design"] for _, record in files} == {name for name, _ in STORED_DESIGNS.values()}
    assert {"design", "imputer", "coarsening", "levels", "terms", "recalibration", "debiasing", "cause2"} <= prefixes


def test_model_saved_by_the_command_predicts_the_same_in_python():
    """Version 2 stored that command's levels in lower case, and its booleans as text."""
    model, rows = SurvPFN.load(V2 / "command.model"), pd.read_csv(V2 / "command.csv")
    for table in (rows, rows.astype({"stage": "category", "smoker": "boolean", "born": "datetime64[ns]"})):
        assert model.predict_survival(table, 730)[:, 0] == pytest.approx(rows.survival_730.to_numpy(), abs=1e-5)


@pytest.mark.parametrize(("directory", "rarity_power"), [(V1, 0), (V2, 0.75), (V3, 0.75)])
def test_released_checkpoint_resumes(tmp_path, monkeypatch, directory, rarity_power):
    monkeypatch.setattr(default_loss, "RARITY_POWER", rarity_power)  # the loss under which the value was recorded
    shutil.copy(directory / "checkpoint.safetensors", tmp_path)
    assert load_checkpoint(tmp_path)[0].step == 3
    assert_cli_succeeds(
        "train", "run", V1 / "store", "--out", tmp_path, "--steps", 16, "--batch", 2, "--width", 16, "--depth", 2
    )
    state = load_checkpoint(tmp_path)[0]
    assert state.step == 16
    assert state.log[-1]["held_out_loss"] == pytest.approx(EXPECTED[directory]["resumed_loss"], rel=1e-2)


def test_released_evaluation_result_opens():
    assert RESULT_FORMAT.loads((V1 / "result.json").read_text(), "result")["folds"][0]["c"] == EXPECTED[V1]["result"]


@pytest.mark.parametrize(
    ("name", "file_format"),
    [
        ("default.safetensors", WEIGHTS_FORMAT),
        ("cohort.model", MODEL_FORMAT),
        ("checkpoint.safetensors", CHECKPOINT_FORMAT),
    ],
)
def test_newer_corrupt_and_foreign_files_raise_with_their_name(tmp_path, name, file_format):
    path, content = tmp_path / name, (V1 / name).read_bytes()
    write_archive(path, Format(file_format.name, file_format.version + 1), *read_archive(V1 / name, file_format))
    with pytest.raises(FormatError, match=f"{name} has .* Upgrade"):
        read_archive(path, file_format)
    flipped = [
        content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :] for offset in (3, 200, len(content) - 1)
    ]
    for damaged in (b"", content[:-1], *flipped):
        path.write_bytes(damaged)
        with pytest.raises(FormatError, match=f"{name} is damaged"):
            read_archive(path, file_format)
    with pytest.raises(FormatError, match="not a survpfn-store"):
        read_archive(V1 / name, STORE_FORMAT)


def test_newer_store_is_neither_read_nor_repaired(tmp_path):
    store = shutil.copytree(V1 / "store", tmp_path / "store")
    body = STORE_FORMAT.loads((store / "manifest.json").read_text(), store)
    (store / "manifest.json").write_text(Format(STORE_FORMAT.name, STORE_FORMAT.version + 1).dumps(body))
    assert "Upgrade" in assert_cli_fails("prior_gen", "verify", store)
    assert "Upgrade" in assert_cli_fails("prior_gen", "generate", store, "--tasks", 1)


def test_version_2_model_with_tied_causes_predicts_as_recorded():
    model = SurvPFN.load(V2 / "tied-causes.model")
    np.testing.assert_allclose(model.predict_survival([[0.0]], [1, 2, 3]), [[0.657973, 0.416366, 0.264227]], atol=1e-5)


def test_released_models_load_with_their_study_design():
    estimators = {StudyDesign.RECURRENT: RecurrentSurvPFN, StudyDesign.MULTI_STATE: MultiStateSurvPFN}
    designs = {path: read_study_design(path) for path in V3.glob("*.model")}
    assert set(designs.values()) == set(StudyDesign)
    for path, design in designs.items():
        assert estimators.get(design, SurvPFN).load(path).study_design is design


def test_model_of_an_unknown_design_raises(tmp_path):
    tensors, record = read_archive(V3 / "recurrent.model", MODEL_FORMAT)
    write_archive(tmp_path / "model", MODEL_FORMAT, tensors, record | {"design": "future"})
    with pytest.raises(FormatError, match="has the design 'future'"):
        SurvPFN.load(tmp_path / "model")
