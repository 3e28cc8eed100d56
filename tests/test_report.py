"""End-to-end tests of `survpfn validate` and its report."""

import json
import os
import shutil
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from helpers import CLEAN_COHORT_OPTIONS, ROOT, assert_cli_fails, assert_cli_succeeds
from matplotlib.figure import Figure
from matplotlib.image import imread
from sksurv.nonparametric import kaplan_meier_estimator

from survpfn import SurvPFN, SurvPFNError, UnseenLevelWarning, plots, read_cohort, validate, write_report
from survpfn.app.report import validation
from survpfn.app.report.sections.base import ReportSection
from survpfn.app.report.sections.registry import SECTIONS
from survpfn.app.report.sections.verdict import summarize_comparison
from survpfn.eval import folds

EXAMPLE = pd.read_csv(ROOT / "examples/cohort.csv")
DEVELOPMENT, EXTERNAL = EXAMPLE[:240], EXAMPLE[240:480]
MARKUP, FORMULA = "<script>alert(1)</script>$\\x{$", "=HYPERLINK(1)"


def write_csv(table, directory, name="cohort.csv"):
    table.to_csv(directory / name, index=False)
    return directory / name


def read_as_cohort(table, directory, **options):
    return read_cohort(write_csv(table, directory), time="days", event="status", id="id", **options)


def get_score_at_horizon(report, measure):
    return [score for score in report["scores"] if score["measure"] == measure][-1]


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    """The output of one run with every option, on a file with markup and a formula as column names."""
    directory = tmp_path_factory.mktemp("report")
    table = DEVELOPMENT.rename(columns={"age": MARKUP, "arm": FORMULA}).replace({"III": MARKUP})
    table = table.assign(days=table.days.mask(table.index < 3), trial=np.where(table.index < 230, "in", "out"))
    options = ["--where", "trial=in", "--at", "365,730", "--unit", "days", "--export", directory / "files"]
    options += ["--compare", "stage", "--subgroup", FORMULA, "--subgroup", MARKUP]
    assert_cli_succeeds(
        "validate", write_csv(table, directory), *CLEAN_COHORT_OPTIONS, *options, "-o", directory / "report.html"
    )
    return directory


@pytest.fixture(scope="module")
def report(report_directory):
    return json.loads((report_directory / "report.json").read_text())


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    path = write_csv(DEVELOPMENT.assign(smoker=DEVELOPMENT.index % 2), directory)
    assert_cli_succeeds("fit", path, *CLEAN_COHORT_OPTIONS, "-o", directory / "model")
    return directory / "model"


@pytest.fixture
def external():
    return EXTERNAL.assign(smoker=(EXTERNAL.index % 9 == 0) * 1)


def test_snapshot_of_the_concordance_difference_from_kaplan_meier(report):
    assert report["scores"][0]["differences"]["Kaplan-Meier"]["low"] > 0.05


def test_concordance_is_reported_for_every_model(report):
    score, baseline_models = report["scores"][0], ["Ridge Cox", "Stepwise Cox", "Spline Cox", "Forest"]
    values = {model: estimate["value"] for model, estimate in score["models"].items()}
    assert list(values) == ["SurvPFN", "Kaplan-Meier", *baseline_models, "Score: stage"]
    assert values["Kaplan-Meier"] == 0.5
    assert score["differences"]["Forest"]["value"] == pytest.approx(values["SurvPFN"] - values["Forest"])
    assert 0.5 < values["Score: stage"] < values["SurvPFN"]


def test_report_recovers_the_simulated_effects_of_the_example(report):
    assert {record["name"] for record in report["importance"][:3]} <= {MARKUP, "stage", "marker", "bmi", FORMULA}
    low, _, high = report["risk_groups"]["groups"]
    assert low["observed"][-1] < high["observed"][-1]
    assert low["at_risk"][0] == round(227 / 3)
    age_effect = next(effect for effect in report["effects"] if effect["name"] == MARKUP)
    assert age_effect["risk"][0] < age_effect["risk"][-1]


def test_every_value_lies_inside_its_interval(report):
    scores = report["scores"] + [score for group in report["subgroups"] for score in group["scores"]]
    estimates = [estimate for score in scores for key in ("models", "differences") for estimate in score[key].values()]
    defined = [estimate for estimate in estimates if estimate["low"] is not None]
    assert len(defined) > 100
    assert all(estimate["low"] <= estimate["value"] <= estimate["high"] for estimate in defined)


def test_flow_accounts_for_every_row(report):
    signed_counts = [-step["rows"] if step["excluded"] else step["rows"] for step in report["flow"]]
    assert signed_counts == [240, -10, -3, 227, 227]


def test_subgroups_partition_the_tested_subjects(report):
    groups = pd.DataFrame(report["subgroups"])
    totals = groups.groupby("column")[["subjects", "events"]].sum()
    assert totals.drop_duplicates().to_numpy().tolist() == [[227, report["cohort"]["tested_events"]]]
    assert groups["level"][:2].tolist() == ["control", "treated"]
    assert len(groups) == 5


def test_page_is_self_contained_and_escapes_markup(report_directory, report):
    page = BeautifulSoup((report_directory / "report.html").read_text(), "html.parser")
    text = page.get_text()
    assert not page.find_all(["script", "link", "a"])
    assert MARKUP in text
    assert [image["src"][:10] for image in page.find_all("img")] == ["data:image"] * 5
    assert "not treatment effects" in text
    assert "S0001" not in str(page)
    assert "AUC at 730 days" in text
    assert "time 730" not in text
    assert "II" in [cell.get_text() for cell in page.find(id="table-one").find_all("td")]
    assert plots.plot_risk_groups(report).axes[0].get_xlabel() == "Time (days)"


def test_exported_files_match_the_report_and_escape_formulas(report_directory, report):
    directory = report_directory / "files"
    table = pd.read_csv(directory / "report-scores.csv").set_index(["measure", "time", "model"]).sort_index()
    expected = get_score_at_horizon(report, "AUC")["models"]["Forest"]["high"]
    assert table.loc["AUC", 730, "Forest"]["high"] == pytest.approx(expected)
    for name, column in (("table-one", "characteristic"), ("subgroups", "column"), ("importance", "name")):
        assert f"'{FORMULA}" in pd.read_csv(directory / f"report-{name}.csv")[column].tolist()
    assert imread(directory / "report-risk-groups.png").shape[1] == 7 * 300
    pdfs = [path.read_bytes() for path in directory.glob("*.pdf")]
    assert len(pdfs) == 5
    assert all(pdf.startswith(b"%PDF") for pdf in pdfs)
    assert not any(b"/Type3" in pdf for pdf in pdfs)


def test_export_removes_stale_files_and_never_overwrites_an_input(report, tmp_path):
    (tmp_path / "r-subgroups.csv").write_text("stale")
    minimal_report = report | {"subgroups": [], "importance": [], "effects": [], "decision_curves": None}
    write_report(minimal_report, tmp_path / "r.html", tmp_path)
    assert (tmp_path / "r-scores.csv").exists()
    assert not (tmp_path / "r-subgroups.csv").exists()
    path = write_csv(DEVELOPMENT, tmp_path, "r-flow.csv")
    assert "also an input" in assert_cli_fails(
        "validate", path, *CLEAN_COHORT_OPTIONS, "--export", tmp_path, "-o", tmp_path / "r.html"
    )


def test_labels_without_glyphs_in_the_font_render_without_a_warning(report, tmp_path, caplog):
    label = "年齢"
    importance = [report["importance"][0] | {"name": label}]
    effects = [{"name": label, "kind": "factor", "values": ["男", "女"], "risk": [0.1, 0.2]}]
    changes = {"unit": "日", "importance": importance, "effects": effects}
    with warnings.catch_warnings(action="error"):
        write_report(report | changes, tmp_path / "r.html", tmp_path)
    assert (tmp_path / "r-effects.pdf").exists()
    assert "findfont" not in caplog.text


def test_concurrent_writes_restore_matplotlib_settings(report, tmp_path):
    settings = {name: matplotlib.rcParams[name] for name in ("pdf.fonttype", "svg.fonttype")}
    minimal_report = report | {"importance": [], "effects": [], "decision_curves": None}
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda index: write_report(minimal_report, tmp_path / f"{index}.html"), range(3)))
    assert {name: matplotlib.rcParams[name] for name in settings} == settings


def test_validate_draws_no_progress_bar_without_a_terminal(model_path, external, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(validation, "PROGRESS_DELAY", 0)
    monkeypatch.setattr(folds, "PROGRESS_DELAY", 0)
    validate(model_path, [365], external=write_csv(external, tmp_path))
    assert capsys.readouterr().err == ""


def test_validate_leaves_the_warning_filters_of_other_threads_unchanged(model_path, external, tmp_path, monkeypatch):
    class FilterProbeSection(ReportSection[list]):
        key = "filters"

        def compute_result(self, context):
            with ThreadPoolExecutor(1) as executor:
                return executor.submit(lambda: list(warnings.filters)).result()

    monkeypatch.setitem(SECTIONS, FilterProbeSection.key, FilterProbeSection())
    path = write_csv(external.assign(site="Elsewhere"), tmp_path)
    report = validate(model_path, [365], external=path, new_levels=["site"])
    assert UnseenLevelWarning not in [category for _, _, category, _, _ in report["filters"]]


def test_one_registry_entry_adds_a_section_to_json_page_and_export(model_path, external, tmp_path, monkeypatch):
    class SubjectCountSection(ReportSection[int]):
        key = "subject_count"
        template = '<div id="count"><p>{{ subject_count }}</p>{{ embed_figure("subject_count", "Count") }}</div>'
        table_names = figure_names = (key,)

        def compute_result(self, context):
            return len(context.assessment.rows)

        def build_tables(self, report):
            return [[{"subjects": report[self.key]}]]

        def build_figures(self, report):
            figure = Figure()
            figure.subplots().bar(["subjects"], [report[self.key]])
            return [figure]

    monkeypatch.setitem(SECTIONS, SubjectCountSection.key, SubjectCountSection())
    report = validate(model_path, [365], external=write_csv(external, tmp_path))
    write_report(report, tmp_path / "r.html", tmp_path)
    section = BeautifulSoup((tmp_path / "r.html").read_text(), "html.parser").find(id="count")
    assert json.loads((tmp_path / "r.json").read_text())["subject_count"] == 240
    assert section.p.get_text() == "240"
    assert section.img["src"].startswith("data:image/svg+xml")
    assert pd.read_csv(tmp_path / "r-subject-count.csv")["subjects"].tolist() == [240]
    assert (tmp_path / "r-subject-count.png").exists()


@pytest.mark.slow
def test_page_renders_in_a_browser(report_directory, report, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    flags = "--headless --disable-gpu --no-first-run --dump-dom"
    flags += " --disable-background-networking --disable-component-update --disable-sync"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    arguments = [browser, *flags.split(), f"--user-data-dir={tmp_path}", (report_directory / "report.html").as_uri()]
    page = BeautifulSoup(subprocess.run(arguments, capture_output=True, check=True, timeout=120).stdout, "html.parser")
    assert report["verdict"][0] in page.find(id="verdict").get_text()
    assert not page.find("script")


# SurvPFN's advantage over a baseline model: (value, lower bound, upper bound).
BETTER, WORSE = (0.03, 0.02, 0.04), (-0.03, -0.04, -0.02)
INCONCLUSIVE, BELOW_MARGIN = (0.03, -0.01, 0.07), (0.001, 0.0005, 0.002)


@pytest.mark.parametrize(
    ("concordance", "brier", "expected"),
    [
        (BETTER, INCONCLUSIVE, "better than every rival"),
        (INCONCLUSIVE, BETTER, "better than every rival"),
        (INCONCLUSIVE, INCONCLUSIVE, "not clearly better or worse than the best rival here, Spline Cox"),
        (BELOW_MARGIN, BELOW_MARGIN, "not clearly better or worse"),
        (INCONCLUSIVE, WORSE, "Spline Cox predicts better"),
        (BETTER, WORSE, "each lead on one score"),
        (BETTER, (-0.03, -0.07, 0.01), "each lead on one score"),
    ],
)
def test_verdict_compares_with_the_best_baseline_model(concordance, brier, expected):
    def build_score(measure, advantage, sign):
        advantages = {"Kaplan-Meier": BETTER, "Ridge Cox": BETTER, "Spline Cox": advantage}
        differences = {
            name: {"value": sign * value, "low": min(sign * np.array(bounds)), "high": max(sign * np.array(bounds))}
            for name, (value, *bounds) in advantages.items()
        }
        models = {name: {"value": 0.3 - difference["value"]} for name, difference in differences.items()}
        labels = {"measure": measure, "overall": True, "higher_is_better": sign > 0}
        return labels | {"models": {"SurvPFN": {"value": 0.3}} | models, "differences": differences}

    scores = [build_score("C", concordance, 1), build_score("Integrated Brier", brier, -1)]
    assert expected in summarize_comparison(scores)[0]


def test_grouped_folds_and_absent_covariates_are_reported(tmp_path):
    report = validate(read_as_cohort(DEVELOPMENT[["id", "days", "status", "site"]], tmp_path, group="site"), at=[365])
    assert "each value of 'site'" in report["methods"][0]
    assert report["cohort"]["tested_rows"] == 240
    assert "does not clearly beat Kaplan-Meier" in report["verdict"][0]
    assert report["importance"] == []


def test_table_one_describes_both_sets_of_a_temporal_split(tmp_path):
    table = DEVELOPMENT.assign(year=2010 + DEVELOPMENT.index // 24)
    report = validate(read_as_cohort(table, tmp_path, drop=["year"]), at=[365], temporal="year")
    assert "'year' up to 2016" in report["methods"][0]
    assert report["cohort"]["tested_rows"] == 72
    rows = {row["name"]: row for row in report["table_one"]["characteristics"]}
    training, days_to_split = table[:168], (2017 - table.year[:168]) * 365.25
    status = training.status.where(training.days <= days_to_split, "Alive")
    subsets = training.assign(days=training.days.clip(upper=days_to_split), status=status), table[168:]
    for index, (summary, subset) in enumerate(zip(report["table_one"]["sets"], subsets, strict=True)):
        times, uncensored_probability = kaplan_meier_estimator(subset.status != "Dead", subset.days)
        assert summary["subjects"] == len(subset)
        assert summary["events"] == (subset.status == "Dead").sum()
        assert summary["median_follow_up"] == times[uncensored_probability <= 0.5][0]
        assert {name: row["missing"][index] for name, row in rows.items()} == subset[list(rows)].isna().sum().to_dict()
        lower, median, upper = subset.age.quantile([0.25, 0.5, 0.75])
        assert rows["age"]["summaries"]["median (quartiles)"][index] == f"{median:g} ({lower:g} to {upper:g})"
        count, fraction = (subset.stage == "III").sum(), (subset.stage.dropna() == "III").mean()
        assert rows["stage"]["summaries"]["III"][index] == f"{count} ({fraction:.1%})"


def test_saved_model_is_tested_without_refitting(model_path, external, tmp_path):
    path, page_path = write_csv(external, tmp_path), tmp_path / "r.html"
    assert_cli_succeeds("validate", model_path, "--external", path, "--at", 730, "--subgroup", "arm", "-o", page_path)
    report = json.loads((tmp_path / "r.json").read_text())
    risk = 1 - SurvPFN.load(model_path).predict_survival(external, 730)[:, 0]

    def compute_observed_over_expected(mask):
        times, survival = kaplan_meier_estimator(external.status[mask] == "Dead", external.days[mask])
        return (1 - survival[times <= 730][-1]) / risk[mask].mean()

    assert list(get_score_at_horizon(report, "C")["models"]) == ["SurvPFN", "Kaplan-Meier"]
    expected = compute_observed_over_expected(risk > 0)
    assert get_score_at_horizon(report, "O/E")["models"]["SurvPFN"]["value"] == pytest.approx(expected, 1e-4)
    for group in report["subgroups"]:
        expected = compute_observed_over_expected((external.arm == group["level"]).to_numpy())
        assert get_score_at_horizon(group, "O/E")["models"]["SurvPFN"]["value"] == pytest.approx(expected, 1e-4)
    expected_ratios = SurvPFN.load(model_path).effects()["hazard_ratio"].tolist()
    assert [row["value"] for row in report["hazard_ratios"]] == pytest.approx(expected_ratios)
    assert "--external FILE" in assert_cli_fails("validate", model_path, "-o", page_path)
    assert "own design" in assert_cli_fails(
        "validate", model_path, "--external", path, *CLEAN_COHORT_OPTIONS, "--recurrent", "-o", page_path
    )


def test_verdict_reports_miscalibration_and_a_time_unit_mismatch(model_path, external, tmp_path):
    path = write_csv(external.assign(months=external.days / 30.4).drop(columns="days"), tmp_path)
    verdict = " ".join(validate(model_path, external=path, time="months", event="status")["verdict"])
    assert "too low for these patients" in verdict
    assert "same unit" in verdict


def test_verdict_reports_external_rows_that_duplicate_training_rows(tmp_path):
    source, path = read_as_cohort(DEVELOPMENT, tmp_path), write_csv(EXAMPLE[200:300], tmp_path, "other.csv")
    assert "40 external rows equal a development row" in " ".join(validate(source, [365], external=path)["verdict"])


def test_invalid_horizon_score_or_subgroup_is_rejected(model_path, external, tmp_path):
    options = [model_path, "--external", write_csv(external.assign(one=1), tmp_path), "-o", tmp_path / "r.html"]
    assert "Choose a later time" in assert_cli_fails("validate", *options, "--at", 0.01)
    assert "a score that varies" in assert_cli_fails("validate", *options, "--compare", "one")
    assert "no column 'sez'" in assert_cli_fails("validate", *options, "--subgroup", "sez")


def test_censoring_at_the_horizon_does_not_change_the_scores(model_path, external, tmp_path):
    status = external.status.mask(external.days > 730, "Alive")
    censored = external.assign(days=external.days.clip(upper=730), status=status)
    full_report, censored_report = (
        validate(model_path, [730], external=write_csv(table, tmp_path)) for table in (external, censored)
    )
    for measure in ("C", "AUC", "Brier", "O/E", "Slope"):
        expected = get_score_at_horizon(full_report, measure)["models"]["SurvPFN"]["value"]
        actual = get_score_at_horizon(censored_report, measure)["models"]["SurvPFN"]["value"]
        assert actual == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("column", "recode"),
    [
        ("stage", lambda values: values.map({"I": 1, "II": 2, "III": 3})),
        ("stage", lambda values: values.replace("III", "3")),
        ("smoker", lambda values: values + 1),
        ("age", lambda values: values * 12),
        ("marker", lambda values: values * np.nan),
    ],
)
def test_recoded_external_column_is_rejected(model_path, external, tmp_path, column, recode):
    path = write_csv(external.assign(**{column: recode(external[column])}), tmp_path)
    for source in ([model_path], [model_path.parent / "cohort.csv", *CLEAN_COHORT_OPTIONS]):
        message = assert_cli_fails("validate", *source, "--external", path, "-o", tmp_path / "r.html")
        assert message.endswith(f"pass --new-levels {column}\n")
    assert not (tmp_path / "r.html").exists()


def test_declared_new_levels_are_accepted_and_reported(external, tmp_path):
    source = read_as_cohort(DEVELOPMENT, tmp_path, drop=["stage"])
    table = external.assign(site="Elsewhere", sex=external.sex.mask(external.index == 300, "X"))
    report = validate(source, [365], external=write_csv(table, tmp_path, "other.csv"), new_levels=["site"])
    findings = " ".join(report["cohort"]["findings"])
    assert "'Elsewhere' in 240 rows" in findings
    assert "'X' in 1 rows" in findings
    assert "tested on other.csv" in report["methods"][0]
    assert report["cohort"]["tested_rows"] == 240
    path = write_csv(external.assign(stage="2"), tmp_path, "other.csv")
    with pytest.raises(SurvPFNError, match="--new-levels stage"):  # recoding would also bias an existing score
        validate(source, external=path, compare=["stage"])
