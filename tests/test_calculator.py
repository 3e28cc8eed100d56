"""`survpfn serve`: predictions, error messages, privacy, the page in Chromium, and nginx as a proxy."""

import http.client
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager

import numpy as np
import pandas as pd
import psutil
import pytest
from bs4 import BeautifulSoup
from helpers import (
    CLEAN_COHORT_OPTIONS,
    ROOT,
    assert_cli_fails,
    assert_cli_succeeds,
    build_cli_command,
    find_free_port,
    simulate_cohort,
    start_process,
    wait_until,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from survpfn import SurvPFN
from survpfn.app.calculator.calculator import Calculator
from survpfn.app.calculator.fields import FormField, get_field_key, split_times
from survpfn.app.calculator.levels import sort_levels
from survpfn.app.calculator.page import CalculatorPage
from survpfn.app.calculator.server import create_app
from survpfn.app.calculator.time_scale import ModelTimeScale
from survpfn.app.prediction.request import PredictionRequest
from survpfn.data.schema import Column

MARKUP = '"><script>alert(1)</script>{{7*7}}'
PATIENT = {"age": 71, "stage": "III", MARKUP: MARKUP, "smoker": True, "seen": "2015-06-01", "bmi": None}
FORM_VALUES = {**PATIENT, "smoker": "true", "bmi": ""}
CAUSES = ["--event-is", "Dead", "--competing", MARKUP, "--censored-is", "Alive"]


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    directory, table = tmp_path_factory.mktemp("serve"), pd.read_csv(ROOT / "examples/cohort.csv")[:300]
    table[MARKUP] = table.arm.replace("treated", MARKUP)
    table["smoker"] = table.sex == "male"
    table["seen"] = np.datetime64("2015-01-01") + table.index.values % 41 * np.timedelta64(9, "D")
    table["status"] = table.status.mask((table.status == "Dead") & (table.index % 3 == 0), MARKUP)
    table[["id", "days", "status", *PATIENT]].to_csv(directory / "cohort.csv", index=False)
    options = [*CLEAN_COHORT_OPTIONS, *CAUSES, "--missing", "age=999", "--missing", "-9", "--missing", "bmi=refused"]
    assert_cli_succeeds("fit", directory / "cohort.csv", *options, "-o", directory / "model")
    return directory / "model"


@pytest.fixture(scope="module")
def client(model_file):
    page = CalculatorPage(Calculator(SurvPFN.load(model_file), PredictionRequest((365, 730))), MARKUP, "days")
    return create_app(page, ["risk.example"]).test_client()


@pytest.fixture(scope="module")
def age_model_file(tmp_path_factory):
    """A model with age as the time scale, whose hazard doubles about every eight years."""
    directory, rng = tmp_path_factory.mktemp("age"), np.random.default_rng(0)
    age, is_male = rng.uniform(50, 80, 400).round(), rng.random(400) < 0.5
    hazard = 0.02 * np.exp(0.09 * (age - 65) + 0.4 * is_male)
    years = np.log1p(0.09 * rng.exponential(size=400) / hazard) / 0.09
    table = {"age": age, "exit": age + years.clip(0.01, 15).round(2), "died": years < 15}
    pd.DataFrame(table | {"sex": np.where(is_male, "M", "F")}).to_csv(directory / "cohort.csv", index=False)
    options = ["--entry", "age", "--time", "exit", "--event", "died"]
    assert_cli_succeeds("fit", directory / "cohort.csv", *options, "-o", directory / "model")
    return directory / "model"


def create_client(model, request):
    return create_app(CalculatorPage(Calculator(model, request), "Risk", "")).test_client()


def post_form(client, form):
    return BeautifulSoup(client.post("/", data=form).text, "html.parser")


def submit_form(client, at="365, 730", previous_page=None, **overrides):
    form = {get_field_key(name): value for name, value in (FORM_VALUES | overrides).items()} | {"given": "0", "at": at}
    hidden_inputs = previous_page.select("[type=hidden]") if previous_page else []
    return post_form(client, form | {tag["name"]: tag["value"] for tag in hidden_inputs})


def predict_json(client, **overrides):
    return client.post("/api/predict", json={"patient": PATIENT | overrides}).json


def get_field_description(page, key):
    return page.find(id=page.find(id=key)["aria-describedby"]).get_text()


def test_calculator_matches_the_predict_command(client, model_file, tmp_path):
    pd.DataFrame([PATIENT]).to_csv(tmp_path / "new.csv", index=False)
    arguments = [model_file, "--new", tmp_path / "new.csv", "--explain", "-o", tmp_path / "out.parquet"]
    assert_cli_succeeds("predict", *arguments, "--given", 100, "--within", 600)
    row = pd.read_parquet(tmp_path / "out.parquet").iloc[0]
    response = client.post("/api/predict", json={"patient": PATIENT, "given": 100, "within": [600]}).json
    actual = {name: response[name][0] for name in ("survival", "lower", "upper")}
    actual |= {f"incidence_{cause}": values[0] for cause, values in response["incidence"].items()}
    actual |= {f"share_{name}": attribution for name, attribution in response["explanation"]["shares"].items()}
    assert len(actual) == 11
    assert actual == pytest.approx({name: row[f"{name}_within_600"] for name in actual}, abs=1e-6)
    assert (response["curve"]["at"][-1], response["curve"]["survival"][-1]) == (700, pytest.approx(actual["survival"]))

    assert_cli_succeeds("predict", *arguments, "--at", 730)
    page, row = submit_form(client), pd.read_parquet(tmp_path / "out.parquet").iloc[0]
    assert page.select_one(".headline strong").text == f"{1 - row.survival_730:.1%}"
    assert f"{1 - row.upper_730:.1%} to {1 - row.lower_730:.1%}" in page.select_one(".headline").text
    assert page.select(".total td")[-1].text == f"{row.filter(like='incidence').iloc[0]:.1%}"


def test_each_invalid_value_gets_a_field_error_and_no_result(client):
    page = submit_form(client, at="99999", age="6O", bmi="1,234", stage="IV", seen="1/2/2015")
    expected = {"age": "Enter a number", "bmi": "could be", "stage": "Choose one of", "seen": "Enter a date"}
    for name, message in expected.items():
        assert message in get_field_description(page, get_field_key(name))
    assert "follow-up ends" in get_field_description(page, "at")
    assert not page.find(id="result")
    assert page.find(autofocus=True)["value"] == "6O"
    assert len(page.select("[aria-invalid]")) == 5


def test_missing_and_out_of_range_values_get_a_result_with_notes(client):
    page = submit_form(client, age="120", stage="")
    assert "Above the cohort's range" in get_field_description(page, get_field_key("age"))
    assert "not known: stage, bmi" in page.select_one("#result .notes").text
    assert "2015-06-01" in [detail.text for detail in page.select("#explanation small")]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("1,826", "Enter 1826 or 1.826 for one time, or 1; 826 for 2 times."),
        ("1\N{FULLWIDTH COMMA}826", "Enter 1826 or 1.826 for one time"),
        ("2,5", "Enter 2.5 for one time, or 2; 5 for 2 times."),
        ("365; 1\N{NARROW NO-BREAK SPACE}826", "Enter 1826 for one time"),
        ("1,5,2,5", "Enter 1; 5; 2; 5 for 4 times."),
        ("1; ,5", "Enter 0.5 for one time."),
    ],
)
def test_ambiguous_times_get_an_error_and_no_result(client, text, expected_message):
    page = submit_form(client, at=text)
    assert expected_message in get_field_description(page, "at")
    assert not page.find(id="result")


@pytest.mark.parametrize("text", ["2.5, 365, 1826", "2.5;365;1826", " 2.5 365  1826,"])
def test_unambiguous_times_are_split(text):
    assert split_times(text) == ["2.5", "365", "1826"]


@pytest.mark.parametrize(
    ("name", "code"), [("age", 999), ("age", "9.99e2"), ("bmi", -9.0), ("bmi", "Refused"), ("stage", -9)]
)
def test_missing_code_of_the_model_equals_a_blank_value(client, name, code):
    assert predict_json(client, **{name: code}) == predict_json(client, **{name: None})


def test_missing_code_applies_only_to_its_column_and_matches_predict(client, model_file, tmp_path):
    pd.DataFrame([PATIENT | {"age": 999, "bmi": 999}]).to_csv(tmp_path / "new.csv", index=False)
    assert_cli_succeeds("predict", model_file, "--new", tmp_path / "new.csv", "--at", 730, "-o", tmp_path / "out.csv")
    page = submit_form(client, age="999", bmi="999")
    assert page.select_one(".headline strong").text == f"{1 - pd.read_csv(tmp_path / 'out.csv').survival_730[0]:.1%}"
    assert "code for not known" in get_field_description(page, get_field_key("age"))
    assert "Above the cohort's range" in get_field_description(page, get_field_key("bmi"))


@pytest.mark.parametrize("names", [["stage"], ["age"], ["age", "stage", "smoker"]], ids="+".join)
def test_range_of_blank_values_equals_an_exhaustive_search(client, model_file, names):
    model, patient = SurvPFN.load(model_file), PATIENT | {"bmi": 25}
    (age,) = (column for column in model.schema_.describe_columns() if column.name == "age")
    values = {"age": np.arange(age.low, age.high + 1), "stage": ["I", "II", "III"], "smoker": [False, True]}
    combinations = itertools.product(*(values[name] for name in names))
    rows = pd.DataFrame([patient | dict(zip(names, combination, strict=True)) for combination in combinations])
    survival = model.predict_survival(rows, [365, 730])
    lower, upper = model.predict_survival_interval(rows, [365, 730])
    expected = {"minimum": survival.min(0), "maximum": survival.max(0), "lower": lower.min(0), "upper": upper.max(0)}
    actual = predict_json(client, **patient | dict.fromkeys(names))["range"]
    assert actual["columns"].keys() == set(names)
    for key, bounds in expected.items():
        assert actual[key] == pytest.approx(bounds, abs=5e-4), key  # half of the page's last digit


@pytest.mark.parametrize("name", PATIENT)
def test_blank_field_never_narrows_the_displayed_bounds(client, name):
    complete, blank = (submit_form(client, **{"bmi": "25"} | overrides) for overrides in ({}, {name: ""}))
    assert not complete.find(id="range")
    assert blank.find(id="range")
    (low, high), (blank_low, blank_high) = (
        map(float, re.findall(r"[\d.]+", page.select("#risks tbody tr")[-1].select("td")[1].text))
        for page in (complete, blank)
    )
    assert blank_low <= low
    assert blank_high >= high
    assert blank.find(id="bounds").text == f"Possible range {blank_low}% to {blank_high}%"


def test_range_varies_the_strongest_columns_if_too_many_are_blank(monkeypatch):
    monkeypatch.setattr("survpfn.app.calculator.risk_range.MAX_VARIED_COLUMNS", 2)
    x, y = simulate_cohort(400)
    client = create_client(SurvPFN().fit(x.drop(columns="arm"), y), PredictionRequest((365,)))
    response = client.post("/api/predict", json={"patient": {}}).json
    assert response["range"]["columns"].keys() == {"age", "stage"}  # marker has no true effect
    form = dict.fromkeys([*map(get_field_key, ["age", "marker", "stage"]), "given", "at"], "")
    assert "the 2 strongest of the unknown values" in post_form(client, form).find(id="range").text


def test_age_scale_has_a_required_age_field(age_model_file):
    model = SurvPFN.load(age_model_file)
    client = create_client(model, PredictionRequest((5,), elapsed=True))
    empty_page = BeautifulSoup(client.get("/").text, "html.parser")
    assert empty_page.label.text == "Current age"
    assert empty_page.find(id=empty_page.label["for"], required=True)["value"] == ""
    form = {get_field_key("sex"): "M", "within": "5"}
    page = post_form(client, form | {"given": " "})
    assert "Enter the patient's current age" in get_field_description(page, "given")
    assert not page.find(id="result")
    page = post_form(client, form | {"given": "70"})
    assert "within 5, if event-free at age 70" in page.find(id="headline").text
    expected = 1 - model.predict_survival({"sex": "M"}, [75], given=70).item()
    assert page.select_one(".headline strong").text == f"{expected:.1%}"


def test_json_request_needs_given_on_the_age_scale_unless_the_server_has_a_default(age_model_file):
    model, body = SurvPFN.load(age_model_file), {"patient": {"sex": "M"}}
    client = create_client(model, PredictionRequest((5,), elapsed=True))
    assert client.get("/api/model").json["given_required"]
    assert client.post("/api/predict", json=body).json["fields"].keys() == {"given"}
    expected = client.post("/api/predict", json=body | {"given": 70}).json
    client = create_client(model, PredictionRequest((5,), 70.0, elapsed=True))
    assert client.post("/api/predict", json=body).json == expected


def test_other_delayed_entry_requires_the_form_field_and_keeps_the_json_default(age_model_file):
    model = SurvPFN.load(age_model_file)
    model.notes_ = {}  # as after a fit in Python
    client = create_client(model, PredictionRequest((5,), elapsed=True))
    assert client.post("/", data={get_field_key("sex"): "M", "within": "5", "given": ""}).status_code == 422
    response = client.post("/api/predict", json={"patient": {"sex": "M"}}).json
    assert response["given"] == model.start_
    assert '"given" was not sent' in response["notes"][0]


@pytest.mark.parametrize(
    ("outcome", "start", "expected_label", "is_required"),
    [
        ({"entry": "ageMonths", "time": "exit"}, 0, "Current age (ageMonths)", True),
        ({"entry": "enrolled", "start": "birth_date"}, 9000, "Current age (days since birth_date)", True),
        ({"entry": "alter", "time": "ende"}, 50, "Event-free at (alter)", True),
        ({"entry": "stage_start", "time": "stop"}, 0, "Event-free at", False),
    ],
)
def test_conditioning_field_is_labelled_from_the_model(outcome, start, expected_label, is_required):
    model = SurvPFN()
    model.notes_, model.start_, model.end_ = {"outcome": outcome}, start, 30000
    field = ModelTimeScale.from_model(model).given_field
    assert (field.label, field.is_required) == (expected_label, is_required)


def test_previous_result_is_shown_and_survives_an_invalid_submission(client):
    first_page = submit_form(client)
    assert not first_page.find(id="previous")
    invalid_page = submit_form(client, previous_page=first_page, age="6O")
    previous = submit_form(client, at="365", previous_page=invalid_page, age="50").find(id="previous")
    assert f"{first_page.select_one('.headline strong').text} by 730 days" in previous.text
    assert [item.text for item in previous("li")] == ["age: from 71 to 50", "Risk by: from 365, 730 to 365"]


@pytest.mark.parametrize(
    "expected",
    [
        ["up to 20 mm", "21 to 50 mm", "over 50 mm"],
        ["<=20", "20-50", ">50"],
        ["<5", "5-9", "10-14", "15+"],
        ["(-inf, -1.5]", "(-1.5, 2.0]", "(2.0, 10.0]", "(10.0, inf]"],
        ["Stage 0", "Stage I", "Stage IIA", "Stage IIB", "Stage IV", "Stage V", "Stage IX"],
        ["T1", "T2a", "T2b", "T10"],
        ["none", "mild", "moderate", "severe", "other"],
        ["Very low", "Low", "Medium", "High"],
        ["never smoked", "former smoker", "current smoker"],
        ["well differentiated", "moderately differentiated", "poorly differentiated"],
        ["east", "North", "west"],
        ["F", "M", "X"],
    ],
    ids=lambda levels: levels[0],
)
def test_levels_are_listed_in_their_natural_order(expected):
    assert sort_levels(expected[::-1]) == expected
    assert FormField.from_column(Column("x", "factor", tuple(sorted(expected)))).levels == tuple(expected)


def test_declared_level_order_reaches_the_form(tmp_path):
    x, y = simulate_cohort(100)
    expected = ["III", "I", "II"]
    table = pd.DataFrame({"stage": pd.Categorical(x.stage, expected, ordered=True), "days": y.time, "died": y.event})
    table.to_parquet(tmp_path / "cohort.parquet")
    assert_cli_succeeds(
        "fit", tmp_path / "cohort.parquet", "--time", "days", "--event", "died", "-o", tmp_path / "model"
    )
    page = create_client(SurvPFN.load(tmp_path / "model"), PredictionRequest()).get("/").text
    assert [option["value"] for option in BeautifulSoup(page, "html.parser")("option")] == ["", *expected]


def test_cohort_text_is_escaped_and_no_external_resource_is_loaded(client):
    page = submit_form(client)
    assert [script["src"] for script in page("script")] == ["static/page.js"]
    assert all(MARKUP in [tag.text for tag in page(name)] for name in ("h1", "label", "option"))
    assert [tag["href"] for tag in page(href=True)] == ["data:,", "static/page.css", "./"]
    headers = client.get("/").headers
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:8000", 200), ("[::1]:80", 200), ("Risk.example", 200), ("localhost.other.example", 400)],
)
def test_host_header_must_be_an_allowed_name(client, host, status):
    assert client.get("/api/model", headers={"Host": host}).status_code == status


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ('{"patient": {"agee": 50}}', 422, '"patient.agee"'),
        ('{"patient": {"age": NaN}}', 422, '"patient.age"'),
        ('{"patient": {"age": true}}', 422, '"patient.age"'),
        ('{"patient": {}, "given": 365, "at": [100]}', 422, "after 365"),
        ('{"patient": {}, "times": [100]}', 422, "Send"),
        ("{", 400, "error"),
        ("[" * 9000, 400, "error"),
        (" " * 10**5, 413, "error"),
        (r'{"patient": {"\ud800": 1}}', 422, "surrogate"),
        (r'{"patient": {"stage": "I\udfff"}}', 422, "surrogate"),
        (r'{"patient": {}, "at": ["\ud800"]}', 422, "surrogate"),
        ('{"patient": {}, "at": ["1,826"]}', 422, "could be"),
    ],
    ids=range(12),
)
def test_invalid_request_gets_an_error_status_and_message(client, body, status, message):
    response = client.post("/api/predict", data=body, content_type="application/json")
    assert response.status_code == status
    assert message in response.text
    assert response.json["error"]


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/api", 404), ("GET", "/api/other", 404), ("GET", "/api/predict", 405), ("POST", "/api/predict", 415)],
)
def test_routing_errors_of_the_endpoint_are_json(client, method, path, status):
    response = client.open(path, method=method)
    assert response.status_code == status
    assert response.json["error"]
    assert ("POST" in response.allow) == (status == 405)


@settings(max_examples=40)
@given(
    st.dictionaries(
        st.sampled_from(list(PATIENT)), st.one_of(st.text(max_size=4), st.floats(), st.integers()), max_size=2
    )
)
def test_arbitrary_values_give_status_422_or_ordered_probabilities(client, patient):
    response = client.post("/api/predict", json={"patient": patient})
    assert response.status_code in (200, 422)
    if response.status_code == 200:
        assert 0 <= response.json["lower"][0] <= response.json["survival"][0] <= response.json["upper"][0] <= 1


def test_unexpected_error_logs_no_patient_value(client, monkeypatch):
    log_records = []
    monkeypatch.setattr("survpfn.app.calculator.server.logger.error", lambda *parts: log_records.append(str(parts)))
    monkeypatch.setattr(SurvPFN, "unfamiliar", lambda model, patient: {}[patient.age[0]])
    assert client.post("/api/predict", json={"patient": {"age": 71.625}}).status_code == 500
    assert "KeyError" in log_records[0]
    assert "71.625" not in log_records[0]


def test_invalid_defaults_fail_at_startup(model_file):
    assert "follow-up ends" in assert_cli_fails("serve", model_file, "--at", 99999)


@contextmanager
def start_server(model_file, directory, *options):
    """Run `survpfn serve`, and yield its process and port."""
    arguments = build_cli_command("serve", model_file, "--port", 0, *options)
    with start_process(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=directory
    ) as process:
        yield process, int(re.search(r"http://127\.0\.0\.1:(\d+)/", process.stdout.readline())[1])


def send_request(port, method, path, body=None, headers=()):
    """Return the status, headers and body of the response from the loopback `port`."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json", **dict(headers)})
        response = connection.getresponse()
        return response.status, response.headers, response.read()


@pytest.fixture
def server(model_file, tmp_path):
    with start_server(model_file, tmp_path, "--at", "365,730") as process_and_port:
        yield process_and_port


def test_server_listens_on_loopback_and_writes_no_log_or_file(server, tmp_path):
    process, port = server
    assert json.loads(send_request(port, "POST", "/api/predict", json.dumps({"patient": PATIENT}))[2])["at"] == [
        365,
        730,
    ]
    # Waitress rejects these before it calls the application.
    for content_length, expected_status in ((str(10**9), 413), ("ten", 400)):
        status, headers, body = send_request(port, "POST", "/api/predict", headers={"Content-Length": content_length})
        assert (status, headers["Content-Type"]) == (expected_status, "application/json")
        assert json.loads(body)["error"]
    assert {connection.laddr.ip for connection in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}
    process.terminate()
    assert process.stdout.read() == ""
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def server_port(model_file):
    with start_server(model_file, model_file.parent, "--at", "365,730", "--allow-host", "risk.example") as (_, port):
        yield port


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture(params=["/", "/risk/"])
def proxy(request, server_port, tmp_path):
    """Run nginx with the documented configuration, and yield its port and the calculator's path prefix."""
    if not (nginx := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("needs nginx")
    location = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/calculator.md").read_text(), re.DOTALL)[1]
    location, port = location.replace(":8000", f":{server_port}").replace("/risk/", request.param), find_free_port()
    temp_paths = "".join(f"{name}_temp_path {name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}"
        f"http {{ access_log access.log; {temp_paths} server {{ listen 127.0.0.1:{port}; {location} }} }}"
    )
    with start_process([nginx, "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"], stderr=None) as process:

        def is_listening():
            assert process.poll() is None, "nginx exited"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(is_listening)
        yield port, request.param


def calculate_risk(page, age):
    """Submit the form with `age`, and return the headline risk."""
    page.get_by_label("age", exact=True).fill(age)
    page.get_by_role("button", name="Calculate").click()
    page.locator("#explanation small").get_by_text(age, exact=True).wait_for()
    return page.locator(".headline strong").inner_text()


@pytest.mark.slow
def test_page_works_by_keyboard_at_phone_width(browser, server_port):
    from playwright.sync_api import expect

    base_url, requested_urls = f"http://127.0.0.1:{server_port}/", []
    with browser.new_page(viewport={"width": 320, "height": 640}) as page:
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(base_url)
        for text in ("6O", "III"):
            page.keyboard.press("Tab")
            page.keyboard.type(text)
        page.keyboard.press("Shift+Tab")
        page.keyboard.press("Enter")
        expect(page.locator("[aria-invalid]")).to_be_focused()
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.type("60\n")
        expect(page.locator("#result")).to_be_focused()
        expect(page.locator(".headline strong")).to_be_in_viewport()
        assert {"60", "III"} <= set(page.locator("#explanation small").all_inner_texts())
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        cells = page.locator("#risks td").all()
        assert len(cells) == 10  # two times: any event, its bounds, two causes, and event-free
        for cell in cells:
            cell.evaluate("cell => scrollBy(0, cell.getBoundingClientRect().top - 100)")
            expect(cell).to_be_in_viewport(ratio=0.99)
        page.get_by_label("age", exact=True).press("1")
        expect(page.locator("#result")).to_be_hidden()
    assert all(url.startswith(base_url) and "?" not in url for url in requested_urls)


@pytest.mark.slow
def test_back_and_forward_restore_results_behind_nginx(browser, proxy, tmp_path):
    from playwright.sync_api import expect

    base_url = "http://127.0.0.1:{}{}".format(*proxy)
    with browser.new_page() as page:
        page.goto(base_url)
        age_input, headline = page.get_by_label("age", exact=True), page.locator(".headline strong")
        first_risk, second_risk = calculate_risk(page, "51.125"), calculate_risk(page, "78.125")
        assert first_risk != second_risk
        expect(page.locator("#previous")).to_contain_text(first_risk)
        assert (page.url, page.evaluate("typeof history.state")) == (base_url, "number")
        page.go_back()
        expect(headline).to_have_text(first_risk)
        expect(age_input).to_have_value("51.125")
        page.go_forward()
        expect(headline).to_have_text(second_risk)
        expect(age_input).to_have_value("78.125")
        page.get_by_role("link", name="New patient").click()
        expect(age_input).to_have_value("")
        page.go_back()
        expect(page.get_by_role("button", name="Calculate")).to_be_visible()
    requests = re.findall(r'"(\w+) (\S+) HTTP/1.1" (\d+)', (tmp_path / "access.log").read_text())
    assert {path.removeprefix(proxy[1]) for _, path, _ in requests} == {"", "static/page.css", "static/page.js"}
    assert {status for *_, status in requests} <= {"200", "304"}


@pytest.mark.slow
def test_json_endpoint_works_behind_nginx(client, proxy):
    (port, prefix), body = proxy, json.dumps({"patient": PATIENT})
    status, headers, text = send_request(port, "POST", f"{prefix}api/predict", body, {"Host": "risk.example"})
    assert (status, headers["Cache-Control"]) == (200, "no-store")
    assert json.loads(text)["survival"] == pytest.approx(predict_json(client)["survival"], abs=1e-6)
    for host, invalid_body, expected_status in [
        ("other.example", body, 400),
        ("risk.example", r'{"patient": {"\ud800": 1}}', 422),
        ("risk.example", " " * 70_000, 413),
    ]:
        status, _, text = send_request(port, "POST", f"{prefix}api/predict", invalid_body, {"Host": host})
        assert status == expected_status
        assert json.loads(text)["error"]


@pytest.mark.slow
def test_page_works_without_javascript_behind_nginx(browser, proxy):
    with browser.new_page(java_script_enabled=False) as page:
        page.goto("http://127.0.0.1:{}{}".format(*proxy))
        first_risk = calculate_risk(page, "51")
        calculate_risk(page, "78")
        assert first_risk in page.locator("#previous").inner_text()


@pytest.mark.slow
def test_failed_request_hides_the_result_and_keeps_the_form(browser, server_port):
    from playwright.sync_api import expect

    with browser.new_page() as page:
        page.goto(f"http://127.0.0.1:{server_port}/")
        calculate_risk(page, "51")
        page.route("**/", lambda route: route.fulfill(status=502))
        page.get_by_role("button", name="Calculate").click()
        expect(page.get_by_role("status")).to_contain_text("No risk was calculated (HTTP status 502)")
        expect(page.locator("#result")).to_be_hidden()
        expect(page.get_by_label("age", exact=True)).to_have_value("51")


@pytest.mark.slow
@pytest.mark.parametrize("width", [390, 1100])
def test_page_has_no_accessibility_violation(browser, server_port, width):
    from axe_playwright_python.sync_playwright import Axe

    def list_violations(page):
        violations = Axe().run(page).response["violations"]
        return [(violation["id"], node["html"]) for violation in violations for node in violation["nodes"]]

    with browser.new_page(viewport={"width": width, "height": 800}) as page:
        page.goto(f"http://127.0.0.1:{server_port}/")
        assert list_violations(page) == []
        calculate_risk(page, "51")
        calculate_risk(page, "120")  # with a field note, a range and a previous result
        assert list_violations(page) == []
        page.get_by_label("age", exact=True).fill("6O")
        page.keyboard.press("Enter")
        page.locator("[aria-invalid]").wait_for()
        assert list_violations(page) == []
        page.locator("label").first.evaluate("label => label.remove()")
        assert "label" in dict(list_violations(page))
