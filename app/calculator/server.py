"""The calculator's HTTP routes and server, which never log, cache or store patient data."""

import json
import logging
import traceback
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import urlsplit

from flask import Flask, Response, abort, request
from flask.typing import ResponseReturnValue
from waitress.channel import HTTPChannel
from waitress.server import BaseWSGIServer, create_server
from waitress.task import ErrorTask
from werkzeug.exceptions import HTTPException

from survpfn.app.calculator import api
from survpfn.app.calculator.page import PREVIOUS_PREFIX, CalculatorPage
from survpfn.common.errors import InputError

logger = logging.getLogger(__name__)

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
BASE_REQUEST_BYTES, BYTES_PER_VALUE = 2**16, 64
# Waitress spools a larger request or response to a temporary file, which would store patient data.
SPOOL_THRESHOLD_BYTES = 2**40
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src data:; form-action 'self'; "
        "connect-src 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class JsonErrorTask(ErrorTask):
    """Sends as JSON the errors that waitress raises before it calls the application, such as 413."""

    def execute(self) -> None:
        error = self.request.error  # type: ignore[attr-defined]  # the stubs mistake the request for its error
        body = json.dumps({"error": f"{error.reason}."}).encode()  # error.body may quote the request
        self.status = f"{error.code} {error.reason}"
        self.response_headers = [
            *self.response_headers,
            ("Content-Type", "application/json"),
            *SECURITY_HEADERS.items(),
        ]
        self.set_close_on_finish()
        self.content_length = len(body)
        self.write(body)


class JsonErrorChannel(HTTPChannel):
    error_task_class = JsonErrorTask


def create_app(page: CalculatorPage, hosts: Collection[str] = ()) -> Flask:
    """Return the WSGI application. It accepts a Host header that is a loopback name or is in `hosts`."""
    app, calculator = Flask(__name__), page.calculator
    field_keys = set(page.field_keys)
    previous_keys = {PREVIOUS_PREFIX + key for key in field_keys}
    max_request_bytes = BASE_REQUEST_BYTES + sum(len(key) + BYTES_PER_VALUE for key in field_keys | previous_keys)
    app.config.update(MAX_CONTENT_LENGTH=max_request_bytes, MAX_FORM_MEMORY_SIZE=max_request_bytes)
    allowed_hosts = {name.casefold().strip("[]") for name in (*LOOPBACK_NAMES, *hosts)}

    @app.before_request
    def validate_host() -> None:
        """Prevent DNS rebinding. Flask's TRUSTED_HOSTS setting cannot allow [::1]."""
        if urlsplit(f"//{request.host}").hostname not in allowed_hosts:
            abort(400, "The Host header is not an allowed name. Start the server with --allow-host NAME.")

    @app.get("/")
    def show_form() -> str:
        return page.render_empty_form()

    @app.post("/")
    def submit_form() -> ResponseReturnValue:
        if request.mimetype != "application/x-www-form-urlencoded":
            abort(415)
        if request.form.keys() - previous_keys != field_keys:
            abort(409, "This form belongs to another model. Open the calculator's address again.")
        html, is_valid = page.render_submission(request.form)
        return html, 200 if is_valid else 422

    @app.get("/api/model")
    def describe_model() -> ResponseReturnValue:
        return api.describe_model(calculator)

    @app.post("/api/predict")
    def predict_patient() -> ResponseReturnValue:
        try:
            return api.predict_patient(calculator, request.get_json())
        except InputError as error:
            return api.serialize_error(error), 422
        except RecursionError:
            abort(400, "The JSON is nested too deeply.")

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> ResponseReturnValue:
        if not f"{request.path}/".startswith("/api/"):
            return error
        headers = [(name, value) for name, value in error.get_headers() if name != "Content-Type"]  # such as Allow
        return {"error": error.description}, error.code or 500, headers

    @app.errorhandler(Exception)
    def handle_unexpected_error(error: Exception) -> ResponseReturnValue:
        """Log the exception's type and traceback, but not its message, which may contain patient data."""
        logger.error("%s in\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        return {"error": "The calculator failed. Please report it as a bug."}, 500

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(SECURITY_HEADERS)
        return response

    return app


def run_server(app: Flask, host: str, port: int, on_listening: Callable[[str], None]) -> None:
    """Serve `app` until interrupted. `on_listening` is called with the URL once the socket is bound."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    dispatchers: dict[int, Any] = {}
    try:
        server = create_server(
            app,
            map=dispatchers,
            host=host,
            port=port,
            threads=1,  # a request is short, and Python's warning filters are shared by all threads
            max_request_body_size=app.config["MAX_CONTENT_LENGTH"],
            max_request_header_size=BASE_REQUEST_BYTES,
            inbuf_overflow=SPOOL_THRESHOLD_BYTES,
            outbuf_overflow=SPOOL_THRESHOLD_BYTES,
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    # A name such as localhost can resolve to several addresses, each of which gets a socket.
    for dispatcher in dispatchers.values():
        if isinstance(dispatcher, BaseWSGIServer):
            dispatcher.channel_class = JsonErrorChannel
    _, bound_port = getattr(server, "effective_listen", [(host, getattr(server, "effective_port", port))])[0]
    on_listening(f"http://{f'[{host}]' if ':' in host else host}:{bound_port}/")
    server.run()
