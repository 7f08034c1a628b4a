"""A stand-in for the Hugging Face Hub on loopback, which serves local files with a chosen latency.

    python benchmarks/hub_stand_in.py --folder CORPUS --latency 0.1 -- python run.py --preset base --data nemotron

It serves the folder as hf://datasets/stand-in/corpus, and deals the folder's parquet files out to the five subsets of
`nemotron`. A command after `--` runs with HF_ENDPOINT set; with none, it prints the endpoint and serves until Ctrl-C.
The tests use it too, and make it fail in the ways that the Hub can.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import parse_qs, unquote, urlsplit

NEMOTRON = "nvidia/Nemotron-Pretraining-Specialized-v1.1"
SUBSETS = ("Code-Concepts", "Multiple-Choice", "Unconditional-Algorithmic", "Formal-Logic", "Economics")
_ROUTE = re.compile(r"(?:/api)?(?:/datasets)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


class Request(NamedTuple):
    route: str  # revision, tree or resolve
    path: str  # within the repository
    range: str | None
    authorization: str | None


class StandIn(ThreadingHTTPServer):
    """Serves inside a `with`. `fault` may answer a request with an HTTP status, "cut", "stall" or "ignore-range"."""

    request_queue_size = 256

    def __init__(self, latency: float = 0.0, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.latency = latency
        self.page_size = 1000
        self.retry_after = 1
        self.fault: Callable[[Request], int | str | None] = lambda request: None
        self.gated: dict[str, str] = {}  # repository -> the token that opens it
        self.commits: dict[str, dict[str, dict[str, Path]]] = {}  # repository -> commit -> path -> file
        self.requests: list[Request] = []
        self.sent: list[int] = []  # the size of each body of file content
        self.closing = threading.Event()

    def publish(self, repo: str, files: dict[str, Path]) -> str:
        """Makes these files the repository's newest commit, and returns its hash."""
        commit = hashlib.sha1(repr(sorted((name, f.stat().st_size) for name, f in files.items())).encode()).hexdigest()
        self.commits.setdefault(repo, {})[commit] = files
        return commit

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: StandIn
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # a client may hang up once it has what it wants
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_GET(self) -> None:
        hub, url = self.server, urlsplit(self.path)
        hub.closing.wait(hub.latency)
        if not (match := _ROUTE.fullmatch(url.path)):
            return self._reply(404)
        repo, route, revision, path = map(unquote, match.groups())
        request = Request(route, path, self.headers["Range"], self.headers["Authorization"])
        hub.requests.append(request)
        fault = hub.fault(request)
        if isinstance(fault, int):
            return self._reply(fault, headers={"Retry-After": str(hub.retry_after)} if fault == 429 else {})
        if repo not in hub.commits:
            return self._reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if route == "resolve" and repo in hub.gated and request.authorization != f"Bearer {hub.gated[repo]}":
            return self._reply(401, headers={"X-Error-Code": "GatedRepo"})
        commit = list(hub.commits[repo])[-1] if revision == "main" else revision
        if (files := hub.commits[repo].get(commit)) is None:
            return self._reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if route == "revision":
            return self._reply(200, json.dumps({"id": repo, "sha": commit}).encode(), fault=fault)
        if route == "tree":
            return self._tree(files, path, fault)
        if path not in files:
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
        return self._content(files[path], None if fault == "ignore-range" else request.range, fault)

    def _tree(self, files: dict[str, Path], folder: str, fault: str | None) -> None:
        url, prefix = urlsplit(self.path), f"{folder}/".lstrip("/")
        query = parse_qs(url.query)
        recursive, first = query.get("recursive", ["false"])[0].lower(), int(query.get("cursor", ["0"])[0])
        entries = {}
        for name, file in sorted(files.items()):
            if name.startswith(prefix):
                top, nested, _ = name.removeprefix(prefix).partition("/")
                if nested:
                    entries[prefix + top] = {"type": "directory", "path": prefix + top, "size": 0, "oid": "0"}
                if recursive == "true" or not nested:
                    entries[name] = {"type": "file", "path": name, "size": file.stat().st_size, "oid": "0"}
        if not entries:
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
        last = first + self.server.page_size
        link = f'<{self.server.endpoint}{url.path}?recursive={recursive}&cursor={last}>; rel="next"'
        body = json.dumps(list(entries.values())[first:last]).encode()
        return self._reply(200, body, {"Link": link} if last < len(entries) else {}, fault)

    def _content(self, file: Path, span: str | None, fault: str | None) -> None:
        size = file.stat().st_size
        first, last = map(int, span.removeprefix("bytes=").split("-")) if span else (0, size - 1)
        with file.open("rb") as stream:
            stream.seek(first)
            body = stream.read(last + 1 - first)
        self.server.sent.append(len(body))
        headers = {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{size}"} if span else {}
        self._reply(206 if span else 200, body, headers, fault)

    def _reply(
        self, status: int, body: bytes = b"", headers: dict[str, str] | None = None, fault: str | None = None
    ) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection |= fault in ("cut", "stall")
        self.wfile.write(body[: len(body) // 2] if fault in ("cut", "stall") else body)
        if fault == "stall":
            self.server.closing.wait()


def as_nemotron(files: list[Path]) -> dict[str, Path]:
    """Deals parquet files out to the subsets, in the dataset's layout. They share files only if there are too few."""
    dealt = (files * len(SUBSETS))[: max(len(files), len(SUBSETS))]
    return {
        f"Nemotron-Pretraining-{subset}/part_{part:06d}.parquet": file
        for index, subset in enumerate(SUBSETS)
        for part, file in enumerate(dealt[index :: len(SUBSETS)])
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, required=True, help="the data files to serve")
    parser.add_argument("--latency", type=float, default=0.1, help="seconds before each reply")
    parser.add_argument("--port", type=int, default=0, help="by default any free one")
    parser.add_argument("command", nargs="*", help="run this against the stand-in, and exit with its status")
    args = parser.parse_args()
    files = {path.relative_to(args.folder).as_posix(): path for path in args.folder.rglob("*") if path.is_file()}
    train = sorted(f for f in files.values() if f.suffix == ".parquet" and not f.name.startswith(("val", "test")))
    if not train:
        parser.error(f"{args.folder} holds no parquet files to train on")
    with StandIn(args.latency, args.port) as hub, suppress(KeyboardInterrupt):
        hub.publish("stand-in/corpus", files)
        hub.publish(NEMOTRON, as_nemotron(train))
        print(f"HF_ENDPOINT={hub.endpoint}", flush=True)
        if not args.command:
            hub.closing.wait()
        environment = {**os.environ, "HF_ENDPOINT": hub.endpoint, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        status = subprocess.call(args.command, env=environment | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
        print(f"The stand-in answered {len(hub.requests):,} requests with {sum(hub.sent) / 1e6:,.1f} MB.")
        sys.exit(status)


if __name__ == "__main__":
    main()
