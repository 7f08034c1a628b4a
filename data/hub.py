"""Datasets and tokenizers on the Hugging Face Hub.

Requests go through `huggingface_hub`'s session, so its endpoint, token, proxy and offline settings apply. Its listing
and file classes are not used: they wait for ever on a stalled listing, give up on an outage after 23 seconds, and take
a whole file for the range that was asked for.
"""

import io
import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from threading import Event
from typing import Any, BinaryIO, cast
from urllib.parse import quote, unquote, urlsplit

from huggingface_hub import constants, get_session
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import (  # type: ignore[attr-defined, unused-ignore]
    build_hf_headers,
    httpx,
    parse_ratelimit_headers,
    validate_repo_id,
)

from hydra_jax.base.errors import DataError, OutageError

from .files import DataFile, Listing, single, sort_out
from .names import format_of
from .text import repair

log = logging.getLogger(__name__)

FIRST_WAIT = 0.5
_LONGEST_WAIT = 30.0
_PATH = re.compile(r"hf://(?:datasets/)?+([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*?))?/*")
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


class _Transient(Exception):
    """A failure that is worth another try, after at least `wait` seconds."""

    def __init__(self, why: str, wait: float = 0.0) -> None:
        super().__init__(why)
        self.wait = wait


class Hub:
    """Requests that are retried for `outage_seconds`, or until `stop` is set."""

    def __init__(self, outage_seconds: float, stop: Event | None = None) -> None:
        self._outage_seconds, self._stop = outage_seconds, stop or Event()

    def list_dataset(self, spec: str, revisions: dict[str, str], sort: Callable[..., Listing] = sort_out) -> Listing:
        """Resolves hf://datasets/OWNER/NAME[@REVISION][/PATH]. The commit is read from `revisions`, or put there."""
        if not (match := _PATH.fullmatch(spec)) or not _is_repository(match[1]) or repair(spec) != spec:
            raise DataError(f"{spec} is not a dataset's path. Write hf://datasets/OWNER/NAME[@REVISION][/PATH].")
        repo, revision, path = match[1], unquote(match[2] or "main"), match[3] or ""
        api = f"{constants.ENDPOINT}/api/datasets/{repo}"
        if (pin := f"{repo}@{revision}") not in revisions:
            url = f"{api}/revision/{quote(revision, safe='')}"
            revisions[pin] = self.get(url, spec, partial(_parse, lambda info: str(info["sha"])))[0]
        commit = revisions[pin]

        parts = path.split("/") if path else []
        fixed = next((i for i, part in enumerate(parts) if "*" in part or "?" in part), len(parts))
        one_file = fixed == len(parts) and format_of(path) is not None
        folder, pattern = "/".join(parts[: fixed - one_file]), parts[fixed - one_file :]
        tree = f"{api}/tree/{commit}" + (f"/{quote(folder, safe='')}" if folder else "")
        files = []
        for found, size in self._tree(tree, spec, recursive=not one_file):
            name = found.removeprefix(folder).lstrip("/")
            if found == path if one_file else _matches(name.split("/"), pattern):
                shown = f"hf://datasets/{repo}/{found}"
                url = f"{constants.ENDPOINT}/datasets/{repo}/resolve/{commit}/{quote(found)}"
                files.append(DataFile(shown, name, size, partial(self._open, url, shown, size)))
        if not files:
            raise DataError(f"No file in the dataset {repo} matches '{path}'. Check the path.")
        return single(files[0]) if one_file else sort(spec, files, pattern=bool(pattern))

    def read_model_file(self, repo: str, name: str) -> bytes:
        if not _is_repository(repo):
            raise DataError(f"'{repo}' is neither an existing file nor the name of a model on the Hub.")
        url = f"{constants.ENDPOINT}/{repo}/resolve/main/{name}"
        return self.get(url, f"{name} of the Hub model '{repo}'", lambda response: response.read())

    def get[T](self, url: str, what: str, take: Callable[[httpx.Response], T], span: str | None = None) -> T:
        """`take` reads a good response, and may raise `_Transient` to ask again."""
        headers = build_hf_headers(library_name="hydra-jax")
        if span:
            headers |= {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        deadline, backoff = None, FIRST_WAIT
        while True:
            try:
                with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as r:
                    _check_status(r, what)
                    return take(r)
            except OfflineModeIsEnabled:
                raise DataError(f"Cannot read {what} while HF_HUB_OFFLINE is set. Unset it, or use files.") from None
            except (httpx.UnsupportedProtocol, httpx.InvalidURL) as error:
                raise DataError(f"Cannot read {what}: {error} Check HF_ENDPOINT.") from error
            except httpx.RequestError as error:
                failure = _Transient(f"{type(error).__name__}: {error}")
            except _Transient as error:
                failure = error
            deadline = deadline or time.monotonic() + self._outage_seconds
            left = deadline - time.monotonic()
            wait = min(left, max(backoff, failure.wait))
            hopeful = left > failure.wait and not self._stop.is_set()
            if hopeful:
                log.warning("Could not read %s (%s). Trying again in %.1f s.", what, failure, wait)
            if not hopeful or self._stop.wait(wait):
                raise OutageError(
                    f"Could not read {what} within {self._outage_seconds:g} s ({failure}). "
                    "Check the network, then run the same command again."
                )
            backoff = min(2 * backoff, _LONGEST_WAIT)

    def _tree(self, url: str, what: str, *, recursive: bool) -> Iterator[tuple[str, int]]:
        def files(entries: Any) -> list[tuple[str, int]]:
            return [(entry["path"], int(entry["size"])) for entry in entries if entry["type"] == "file"]

        query = f"recursive={str(recursive).lower()}&expand=false"
        while query:
            page, following = self.get(f"{url}?{query}", what, partial(_parse, files))
            yield from page
            query = urlsplit(following).query  # The token goes to the endpoint alone, wherever a link points.

    def _open(self, url: str, shown: str, size: int, stop: Event) -> BinaryIO:
        raw = _RemoteFile(Hub(self._outage_seconds, stop), url, shown, size, stop)
        # Parquet asks for exactly the bytes it needs, so reading ahead would only fetch other columns.
        return cast(BinaryIO, raw) if format_of(shown) == "parquet" else io.BufferedReader(raw, 2 << 20)


class _RemoteFile(io.RawIOBase):
    """A file read by range requests, each reply checked against what was asked for."""

    def __init__(self, hub: Hub, url: str, shown: str, size: int, stop: Event) -> None:
        self._hub, self._url, self._shown, self._size, self._stop = hub, url, shown, size, stop
        self._offset = 0
        self._warned = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        start, end = self._offset, min(self._size, self._offset + len(buffer))
        while self._offset < end:
            piece = self._hub.get(self._url, self._shown, partial(self._take, end), f"{self._offset}-{end - 1}")
            buffer[self._offset - start : self._offset - start + len(piece)] = piece
            self._offset += len(piece)
        return self._offset - start

    def _take(self, end: int, response: httpx.Response) -> bytearray:
        """Some bytes from the offset on. What came before a cut is kept, so a poor connection still gets there."""
        at = 0
        if response.status_code == 206:
            given = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            if not given or (at := int(given[1])) > self._offset:
                raise _Transient("the reply was not the range that was asked for")
        elif self._offset and not self._warned:
            self._warned = True
            log.warning("The server ignores range requests for %s, so reading it is slow.", self._shown)
        piece = bytearray()
        try:
            for part in response.iter_bytes():
                piece += part[max(0, self._offset - at) : end - at]
                at += len(part)
                if (at >= end and response.status_code != 206) or at > end or self._stop.is_set():
                    break
        except httpx.RequestError as error:
            if not piece:
                raise
            log.warning("The connection broke while reading %s (%s). Going on.", self._shown, type(error).__name__)
        if not piece or self._stop.is_set():
            raise _Transient("the reply ended early")
        return piece


def _check_status(response: httpx.Response, what: str) -> None:
    status, code = response.status_code, response.headers.get("X-Error-Code")
    if status in (200, 206):
        return
    if status in (408, 429) or status >= 500:
        after, limit = response.headers.get("Retry-After", ""), parse_ratelimit_headers(response.headers)
        wait = int(after) if after.isdecimal() else limit.reset_in_seconds if limit and not limit.remaining else 0
        raise _Transient(f"HTTP {status}" + (f", asked to wait {wait} s" if wait else ""), wait)
    if code == "GatedRepo":
        raise DataError(f"{what} is gated. Accept its terms on the Hub, and {_LOG_IN}.")
    if code == "RevisionNotFound":
        raise DataError(f"The Hub does not have that revision of {what}. Check the part after @.")
    if code == "EntryNotFound":
        raise DataError(f"{what} was not found in its repository. Check the path.")
    if status in (401, 403, 404):
        raise DataError(f"{what} was not found, or is private (HTTP {status}). Check the name, or {_LOG_IN}.")
    raise DataError(f"The Hub refused {what}: HTTP {status} {response.headers.get('X-Error-Message', '')}".strip())


def _parse[T](extract: Callable[[Any], T], response: httpx.Response) -> tuple[T, str]:
    """What `extract` finds in a JSON reply, and the link to the next page."""
    try:
        return extract(json.loads(response.read())), response.links.get("next", {}).get("url", "")
    except (ValueError, KeyError, TypeError):
        raise _Transient("the reply was not the expected JSON") from None


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether a path, or a folder above it, matches a glob."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _is_repository(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True
