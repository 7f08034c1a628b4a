"""A folder in a bucket, on the Hub or on another disk, through fsspec. Each client finds its own credentials."""

import contextlib
import errno
import importlib.util
import io
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any

import fsspec

from hydra_jax.base import atomic, urls
from hydra_jax.base.errors import DataError, HydraError, OutageError, redacted

log = logging.getLogger(__name__)

FIRST_WAIT = 0.5
LONGEST_WAIT = 30.0
_THREADS = 4
_HUB_SECONDS = 120.0
_LIBRARIES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
# Those of a profile or a role are in no variable, so they are known by their form or by the word before them.
_QUOTED_KEY = re.compile(r"(?i:((?:credential|signature|token|bearer)[=: ]+)[\w+/.=-]{12,})|\bA[KS]IA\w{16}")
_LOGIN_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "DefaultCredentialsError")

type Content = Path | bytes


class Remote:
    """Files by their names below a URL. Nothing is cached, and a file appears whole or not at all.

    A missing file raises `FileNotFoundError`, a refusal `DataError`, and every other failure `OutageError`.
    """

    def __init__(self, url: str, root: str, **options: Any) -> None:
        self.url, self._root, self._scheme = url.rstrip("/"), root.rstrip("/"), str(urls.scheme(url))
        self._options, self._client = options, None

    @property
    def _fs(self) -> Any:
        if self._client is None:  # Not sooner, since a client may go to the network for its credentials.
            self._client = fsspec.filesystem(self._scheme, skip_instance_cache=True, **self._options)
        return self._client

    def entries(self) -> set[str]:
        """The names of the files and the folders at the top."""
        with contextlib.suppress(FileNotFoundError), self._asking("list"):
            self._fs.invalidate_cache()
            paths = self._fs.ls(self._root, detail=False)
            return {path.rstrip("/").rpartition("/")[2] for path in paths if path != f"{self._root}/"}
        return set()

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Each file below a folder, by its name there. If `folder` is a file, that name is empty."""
        with contextlib.suppress(FileNotFoundError), self._asking("list"):
            self._fs.invalidate_cache()
            found = self._find(top := self._path(folder))
            return {path[len(top) + 1 :]: info["size"] for path, info in found.items() if not path.endswith("/")}
        return {}

    def size(self, name: str) -> int:
        with self._asking("read"):
            self._fs.invalidate_cache()
            return int(self._fs.size(self._path(name)))

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._asking("read"):
            return bytes(self._fs.cat_file(self._path(name), start=start, end=end))

    def get(self, files: Mapping[str, Path]) -> None:
        """Downloads each file to its path."""
        for path in files.values():
            path.parent.mkdir(parents=True, exist_ok=True)
        with self._asking("read"):
            _each(lambda name: self._fs.get_file(self._path(name), str(files[name])), files)

    def put(self, files: Mapping[str, Content], done: Callable[[str], object] = lambda name: None) -> None:
        """Uploads the files in any order, and calls `done` with each that has arrived."""

        def send(name: str) -> None:
            self._put(self._path(name), files[name])
            done(name)

        with self._asking("write to", missing_is_refusal=True):
            _each(send, files)

    def create(self, name: str, content: bytes) -> None:
        """Uploads a file, and raises `OutageError` if it exists. Most stores check and write in one step."""
        with self._asking("write to", missing_is_refusal=True):
            try:
                self._create(name, content)
            except FileExistsError:
                raise OutageError(f"Cannot create {self.url}/{name}, since it exists.") from None

    def remove(self, names: Collection[str]) -> None:
        def remove(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._remove(self._path(name))

        with self._asking("delete from"):
            _each(remove, names)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _find(self, path: str) -> Any:
        return self._fs.find(path, detail=True)

    def _put(self, path: str, content: Content) -> None:
        self._fs.pipe_file(path, content) if isinstance(content, bytes) else self._fs.put_file(str(content), path)

    def _create(self, name: str, content: bytes) -> None:
        try:
            self._fs.pipe_file(self._path(name), content, mode="create")
        except OSError as error:
            if error.errno != errno.ENOSYS:  # Some stores speak S3 without its conditional writes.
                raise
            self._put(self._path(name), content)

    def _remove(self, path: str) -> None:
        self._fs.rm_file(path)

    @contextlib.contextmanager
    def _asking(self, verb: str, *, missing_is_refusal: bool = False) -> Iterator[None]:
        """Sorts the clients' many errors. None is kept as a cause, since a traceback would show it unredacted."""
        try:
            yield
        except HydraError:
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError) and not missing_is_refusal:
                raise FileNotFoundError(errno.ENOENT, _words(error)) from None
            if verb == "read" and getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):  # The disk here.
                raise
            failure = f"Cannot {verb} {self.url} ({_words(error)})"
            if isinstance(error, FileNotFoundError | NotADirectoryError | FileExistsError):
                raise DataError(f"{failure}. Check the name. A bucket must exist already.") from None
            if type(error).__name__ == "OfflineModeIsEnabled":
                raise DataError(f"Cannot {verb} {self.url} while HF_HUB_OFFLINE is set. Unset it.") from None
            if _is_refusal(error):
                fix = urls.LOG_IN.get(self._scheme, "check its permissions")
                raise DataError(f"{failure}. To get access, {fix}.") from None
            raise OutageError(f"{failure}.") from None


class _Disk(Remote):
    """fsspec would write in place, leave empty folders, and list a folder that it cannot read as empty."""

    def _find(self, path: str) -> Any:
        def unless_gone(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        return self._fs.find(path, detail=True, on_error=unless_gone)

    def _put(self, path: str, content: Content) -> None:
        source = io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
        with source, atomic.replacing(path) as file:
            shutil.copyfileobj(source, file)
        for folder in self._folders_of(path):
            atomic.sync(folder)

    def _create(self, name: str, content: bytes) -> None:
        atomic.create(path := Path(self._path(name)), content)
        atomic.sync(path.parent)

    def _remove(self, path: str) -> None:
        super()._remove(path)
        with contextlib.suppress(OSError):
            for folder in self._folders_of(path)[:-1]:
                folder.rmdir()

    def _folders_of(self, path: str) -> list[Path]:
        return [folder for folder in Path(path).parents if folder.is_relative_to(self._root)]


class _Repository(Remote):
    """fsspec would make a commit of each file, and the Hub allows few commits an hour. A new repository is private."""

    def put(self, files: Mapping[str, Content], done: Callable[[str], object] = lambda name: None) -> None:
        from huggingface_hub import CommitOperationAdd

        with self._asking("write to", missing_is_refusal=True):
            self._commit(files, lambda path, name: CommitOperationAdd(path, files[name]), "Add")
        for name in files:
            done(name)

    def remove(self, names: Collection[str]) -> None:
        from huggingface_hub import CommitOperationDelete

        with self._asking("delete from"):
            self._commit(names, lambda path, name: CommitOperationDelete(path), "Delete")

    def _create(self, name: str, content: bytes) -> None:
        from huggingface_hub import CommitOperationAdd

        self._commit([name], lambda path, _: CommitOperationAdd(path, content), "Add", only_new=True)

    def _commit(
        self, names: Collection[str], change: Callable[[str, str], Any], verb: str, *, only_new: bool = False
    ) -> None:
        from huggingface_hub import HfApi

        if not names:
            return
        try:
            place = self._fs.resolve_path(self._root)
        except FileNotFoundError:
            repository = self._root.removeprefix("datasets/").partition("@")[0].split("/")[:2]
            kind = "dataset" if self._root.startswith("datasets/") else "model"
            HfApi().create_repo("/".join(repository), repo_type=kind, private=True, exist_ok=True)
            self._fs.invalidate_cache()
            place = self._fs.resolve_path(self._root)
        changes = [change(f"{place.path_in_repo}/{name}".lstrip("/"), name) for name in names]
        message = f"{verb} {os.path.commonpath(list(names)) or 'files of the run'}"
        where = {"repo_type": place.repo_type, "revision": place.revision}
        # The Hub refuses the commit if any other has come since this one.
        parent = HfApi().repo_info(place.repo_id, **where).sha if only_new else None
        if only_new and self.entries() & {*names}:
            raise FileExistsError
        HfApi().create_commit(place.repo_id, changes, commit_message=message, parent_commit=parent, **where)
        self._fs.invalidate_cache()


def connect(url: str) -> Remote:
    """Checks the URL, and that its client is installed. It asks nothing of the network."""
    urls.refuse_credentials(url)
    kind, root = urls.scheme(url), url.partition("://")[2]
    if kind == "file":
        return _Disk(url, str(urls.local_path(url)))
    form = r"(?:buckets/|datasets/)?+\w[\w.-]*/\w[\w.-]*(@[^/]+)?" if kind == "hf" else r"[\w.-]+"
    if kind not in urls.LOG_IN or not re.fullmatch(rf"{form}(/[^/]+)*/?", root) or {".", ".."} & {*root.split("/")}:
        raise DataError(f"{url} is not a URL that HYDRA opens. Write {urls.FORMS}.")
    if kind == "hf":
        from huggingface_hub import get_session

        if get_session().timeout.read is None:  # Its listings and uploads would wait for ever on a dead connection.
            get_session().timeout = _HUB_SECONDS
        return (Remote if root.startswith("buckets/") else _Repository)(url, root)
    library, extra = _LIBRARIES[kind]
    if importlib.util.find_spec(library) is None:
        raise DataError(f'{kind}:// needs {library}, which is missing. In the checkout, run: pip install ".[{extra}]"')
    if kind == "gs":
        return Remote(url, root)
    # s3fs tries five times. Botocore's own five tries within each would put the first warning off by a minute.
    settings = {"retries": {"total_max_attempts": 1}, **fsspec.config.conf.get("s3", {}).get("config_kwargs", {})}
    return Remote(url, root, config_kwargs=settings)


def patiently[T](work: Callable[[], T], seconds: float, stop: Event | None = None) -> T:
    """`work`, tried again through an outage of up to `seconds`, or until `stop` is set."""
    deadline, wait, stop = None, FIRST_WAIT, stop or Event()
    while True:
        try:
            return work()
        except OutageError as error:
            deadline = deadline or time.monotonic() + seconds
            wait = min(wait, deadline - time.monotonic())
            if wait > 0 and not stop.is_set():
                log.warning("%s Trying again in %.1f s.", error, wait)
            if wait <= 0 or stop.wait(wait):
                raise OutageError(f"{error} Check the network, then run the same command again.") from None
            wait = min(2 * wait, LONGEST_WAIT)


def _each(work: Callable[[str], object], names: Collection[str]) -> None:
    """The first failure drops what has not begun."""
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, names))


def _is_refusal(error: Exception) -> bool:
    """Whether waiting would not help. Each client says so in its own way."""
    if (response := getattr(error, "response", None)) is not None and hasattr(response, "url"):
        from huggingface_hub import constants

        # From anywhere but the Hub itself it is a signed link that has expired, and the next try gets a new one.
        return response.status_code in (401, 403) and str(response.url).startswith(f"{constants.ENDPOINT}/")
    is_denied = isinstance(error, PermissionError) or type(error).__name__ in _LOGIN_ERRORS
    return is_denied or getattr(error, "code", None) in (401, 403) or str(error).startswith("Forbidden")


def _words(error: Exception) -> str:
    """The start of an error's text, without the keys that a server may quote back."""
    text = " ".join(str(error).split()) or type(error).__name__
    for secret in (os.environ.get(name, "") for name in _SECRETS):
        text = text.replace(secret, "***") if len(secret) >= 8 else text
    return redacted(_QUOTED_KEY.sub(r"\1***", text))[:300].rstrip(".")
