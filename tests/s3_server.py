"""Moto's S3 server on loopback, which can be made to fail. A test module imports the fixtures that it needs."""

import functools
import logging
import threading
import uuid

import fsspec
import pytest


class S3:
    """`fault(method, path)` may answer a request with an HTTP status."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self.fault, self.requests = create_backend_app("s3"), None, []
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _answer(self, request, respond):
        self.requests.append(asked := (request["REQUEST_METHOD"], request["PATH_INFO"]))
        if not (status := self.fault and self.fault(*asked)):
            return self._app(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond(f"{status} Failed", [("Content-Type", "application/xml")])
        code = {403: "AccessDenied", 501: "NotImplemented"}.get(status, "InternalError")
        # S3 quotes a request's key back in some of its errors.
        return [f"<Error><Code>{code}</Code><Message>{request['HTTP_AUTHORIZATION']}</Message></Error>".encode()]

    def new_bucket(self):
        name = uuid.uuid4().hex
        assert self._app.test_client().put(f"/{name}").status_code == 200
        return f"s3://{name}"


@functools.cache
def _server():
    return S3()


def _shared_client(scheme, **options):
    """Making one takes half a second."""
    return fsspec.get_filesystem_class(scheme)(**options | {"skip_instance_cache": False})


@pytest.fixture
def s3(monkeypatch):
    """The server, with `url` for a new bucket. It lasts as long as the process."""
    server = _server()
    server.fault, server.requests, server.url = None, [], server.new_bucket()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    monkeypatch.setattr("hydra_jax.base.remote.FIRST_WAIT", 0.01)
    monkeypatch.setattr(fsspec, "filesystem", _shared_client)
    return server
