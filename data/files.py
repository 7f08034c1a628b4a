"""Which files a path means, and which of them are for training."""

import glob
import io
import logging
import mmap
import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from threading import Event, Lock
from typing import BinaryIO

from rich.filesize import decimal

from hydra_jax.base.errors import DataError
from hydra_jax.base.paths import expand

from .legacy import role as legacy_role
from .names import COMPRESSED, NOTES, PROJECT_FILES, TOKEN_INDEX, format_of, rank, role
from .saved_datasets import stale_shards
from .tokenizer import Tokenizer
from .wording import first_few

log = logging.getLogger(__name__)

SUPPORTED = (
    "Data files are .parquet, .arrow, .jsonl, .json, .csv, .tsv or .txt, the last five also as .gz, .zst, .xz or .bz2, "
    "and .bin shards of tokens."
)
_TEXT_WHEN_NAMED = (".md", ".rst", ".raw")


@dataclass(frozen=True)
class DataFile:
    """One file, local, on the Hub or in a bucket."""

    path: str
    name: str  # relative to the folder or pattern that found it, so that moving the data changes nothing
    size: int
    open: Callable[[Event], BinaryIO] = field(compare=False, repr=False)  # setting the event abandons retries
    # Streams that share a file take turns at its costly steps, and keep what the first one learned.
    lock: Lock = field(default_factory=Lock, compare=False, repr=False)
    learned: dict[str, int] = field(default_factory=dict, compare=False, repr=False)
    inode: Hashable = field(default=None, compare=False, repr=False)
    legacy: bool = False  # read for a run whose identity has format 1
    # For a shard of tokens: its tokenizer, and if `tokenize` wrote it, the files of its folder by name.
    tokenizer: Tokenizer | None = field(default=None, compare=False, repr=False)
    folder: Mapping[str, "DataFile"] | None = field(default=None, compare=False, repr=False)

    @property
    def format(self) -> str:
        return format_of(self.name) or "text"

    @property
    def remote(self) -> bool:
        return self.path.startswith(("hf://", "s3://", "gs://"))

    @property
    def pinned(self) -> bool:
        """Whether a revision fixes its content."""
        return self.path.startswith("hf://")

    @property
    def location(self) -> Hashable:
        """The same for all the paths that lead to this file, through symbolic or hard links."""
        if self.inode and not self.legacy:
            return self.inode
        return self.path if self.remote else os.path.realpath(self.path)

    @property
    def compressed(self) -> bool:
        return self.name.lower().endswith(COMPRESSED)


@dataclass
class Listing:
    """The files found, by role."""

    train: list[DataFile] = field(default_factory=list)
    validation: list[DataFile] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # path -> why
    carve: bool = False  # whether validation text must come out of the training files


def list_local(spec: str, sort: Callable[..., Listing] | None = None) -> Listing:
    """Resolves a file, a folder or a glob. A path that exists is never read as a pattern."""
    path, sort = expand(spec), sort or sort_out
    try:
        if spec and _holds_model(path):
            raise DataError(f"{spec} holds a model, not text. A model goes to --checkpoint or --init-from.")
        if spec and path.is_dir():
            return sort(spec, [_local(found, path) for found in _walk(path)])
        if path.is_file():
            return single(_local(path, path.parent))
        if spec and path.exists():
            raise DataError(f"{spec} is not a regular file. Training reads it more than once: save it to a file.")
        root = next((parent for parent in path.parents if parent.is_dir()), path)
        pattern = path.relative_to(root).as_posix()
        matches = spec and (_glob(root, pattern) or _glob(root, pattern.replace("[", "[[]")))
        if not matches:
            where = "" if path.is_absolute() else f" in the current folder, {Path.cwd()}"
            raise DataError(
                f"No file, folder or glob match at '{spec}'{where}. Give an existing path, `sample`, `nemotron`, "
                "or hf://datasets/OWNER/NAME for a dataset on the Hub."
            )
        found = {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}
        return sort(spec, [_local(file, root) for file in found], pattern=True)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or spec}: {error.strerror}.") from error


def single(file: DataFile) -> Listing:
    """A file that the user named is taken whatever its role would be in a folder."""
    suffix = PurePosixPath(file.name).suffix.lower()
    if not format_of(file.name) and suffix not in ("", *_TEXT_WHEN_NAMED):
        raise DataError(f"{file.path} is not of a known type. {SUPPORTED} Convert or rename it.")
    return Listing(train=[file])


def sort_out(
    spec: str, files: list[DataFile], *, pattern: bool = False, scoring: bool = False, legacy: bool = False
) -> Listing:
    """Gives each file of a folder or a glob its role.

    A glob that asks for *.md gets them. Test files are taken if they are all that a glob, or text to score, has.
    """
    left_out, candidates = {}, list[DataFile]()
    files = [file for file in files if not re.search(r"(^|/)(\.|__MACOSX/)", file.name)]
    runs, by_name = _run_folders(files), {file.name: file for file in files}
    named = pattern and spec.lower().endswith(_TEXT_WHEN_NAMED)
    for file in sorted(files, key=lambda file: file.name):
        name = file.name.lower().rpartition("/")[2]
        if TOKEN_INDEX in by_name:
            if file.format == "tokens" and "/" not in file.name:
                candidates.append(replace(file, folder=by_name))
            elif file.name not in (TOKEN_INDEX, "tokenizer.json"):
                left_out[file.path] = "in a folder of stored tokens"
        elif file.name.startswith(runs):
            left_out[file.path] = "part of a run"
        elif not named and NOTES.fullmatch(name):
            left_out[file.path] = "a note"
        elif not named and not format_of(name):
            left_out[file.path] = "not a known type"
        elif (not legacy or rank(name)) and PROJECT_FILES.search(file.name):
            left_out[file.path] = "a project file"
        else:
            candidates.append(file)
    if TOKEN_INDEX in by_name and not candidates:
        raise DataError(f"{spec} holds no tokens yet. Run the same `tokenize` command to go on.")
    roles: dict[str, list[DataFile]] = {"train": [], "validation": [], "test": []}
    role_of = legacy_role if legacy else role
    counted = [file for file in candidates if pattern or scoring or role_of(file.name) != "test"]
    lowest = min((rank(file.name) or 0 for file in counted), default=2)
    shards = [file for file in candidates if file.format == "arrow" and lowest > 0]
    stale = set(stale_shards(shards, by_name, is_whole=not pattern))
    for file in candidates:
        if (rank(file.name) or 0) > lowest:
            left_out[file.path] = "other types of file come first"
        elif file in stale:
            left_out[file.path] = "not part of the last save_to_disk"
        else:
            roles[role_of(file.name)].append(file)
    train, validation, tests = roles.values()
    if (pattern or scoring) and not train and not validation:
        train, tests = tests, []
    for file in tests:
        left_out[file.path] = "named test*" if legacy_role(file.name) == "test" else "named as a test split"
    for group in (train, validation):
        if others := [file for file in group if not file.name.lower().endswith(".json")]:
            left_out |= {file.path: "a .json beside other data files" for file in set(group) - set(others)}
            group[:] = others
    if not legacy:
        validation = _once_each(validation, [], left_out)
        train = _once_each(train, roles["validation"] + tests, left_out)
    is_doubtful = all(file.name.lower().endswith(".json") or role(file.name) == "test" for file in train)
    if lowest == 0 and train and is_doubtful:
        _warn_of_larger(train, [file for file in candidates if rank(file.name) == 1 and role(file.name) == "train"])
    listing = Listing(train, validation, dict(sorted(left_out.items())))
    if not train and not validation:
        raise DataError(f"No data files in {spec}.{why_none(listing)}")
    return listing


def why_none(listing: Listing) -> str:
    """The end of a message about a listing that has nothing to train on."""
    found = "".join(f" Left out {path}: {why}." for path, why in list(listing.left_out.items())[:3])
    return f"{found} {SUPPORTED} To read a file that was held or left out, name it."


def refuse_pointer(file: DataFile, stop: Event | None = None) -> None:
    """A clone made without Git LFS has, in place of each large file, three lines of about 130 bytes."""
    if 100 < file.size < 400 and not file.legacy:
        with file.open(stop or Event()) as stream:
            if re.match(rb"version https://git-lfs\.github\.com/spec/v1\s", stream.read(64)):
                raise DataError(f"{file.path} is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.")


def memory_map(stream: BinaryIO) -> memoryview:
    """The bytes of an open local file that is not empty. They stay mapped while anything refers to them."""
    return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


def summary(files: Sequence[DataFile]) -> str:
    packed = [file.compressed or file.format == "parquet" for file in files]
    label = "" if not any(packed) else " compressed" if all(packed) else ", partly compressed"
    return f"{first_few([file.path for file in files])} ({decimal(sum(file.size for file in files))}{label})"


def left_out_lines(left_out: dict[str, str]) -> list[str]:
    """For the log: a line for each reason, with the files that it kept out."""
    return [
        f"left out ({why}): {first_few([path for path in left_out if left_out[path] == why])}"
        for why in dict.fromkeys(left_out.values())
    ]


def _warn_of_larger(taken: list[DataFile], outranked: list[DataFile]) -> None:
    """Before any file is read, since an error in a stray info.json would say nothing of the train.csv beside it."""
    size = sum(file.size for file in taken)
    if larger := [file for file in outranked if file.size > size]:
        message = "Reading %s, whose type comes first, and not the larger %s. To read that, give it alone."
        log.warning(message, summary(taken), summary(larger))


def _once_each(files: list[DataFile], held_out: list[DataFile], left_out: dict[str, str]) -> list[DataFile]:
    """Each file by the first of its names, unless one of them is held out. `left_out` gains the other names."""
    held, kept = {file.location for file in held_out}, dict[Hashable, DataFile]()
    for file in files:
        if file.location in held:
            left_out[file.path] = "the same file as a held-out one"
        elif kept.setdefault(file.location, file) is not file:
            left_out[file.path] = "the same file as another"
    return list(kept.values())


def _run_folders(files: list[DataFile]) -> tuple[str, ...]:
    """The subfolders that hold a run, as prefixes of names. Training on `.` must not read its own metrics."""
    in_buckets = {file.path for file in files if file.remote and not file.pinned}

    def has_tokenizer(folder: str) -> bool:
        return f"{folder}tokenizer.json" in in_buckets or Path(folder, "tokenizer.json").is_file()

    return tuple(
        file.name.removesuffix("metrics.jsonl")
        for file in files
        if file.name.endswith("/metrics.jsonl") and has_tokenizer(file.path.removesuffix("metrics.jsonl"))
    )


def _holds_model(folder: Path) -> bool:
    """Whether it is a run, an import or an export, with nothing in it that looks like text."""
    names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
    is_ours = {"metrics.jsonl", "tokenizer.json"} <= names or {"model.safetensors", "checksums.json"} <= names
    return is_ours and not any(rank(name) == 0 and not name.endswith(".json") for name in names - {"metrics.jsonl"})


def _glob(root: Path, pattern: str) -> list[Path]:
    return [root / match for match in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207  (skips hidden)


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Follows links, which download caches are made of, but never into a folder that it is already inside."""
    if (real := folder.resolve()) in above:
        return
    for entry in folder.iterdir():
        if not entry.name.startswith("."):
            yield from _walk(entry, above | {real}) if entry.is_dir() else [entry]


def _local(path: Path, root: Path) -> DataFile:
    status = path.stat() if rank(path.name) == 0 or path.exists() else None
    size = status.st_size if status else 0
    inode = (status.st_dev, status.st_ino, size) if status and status.st_ino else None  # Some mounts number no files.
    name = path.relative_to(root).as_posix()
    return DataFile(str(path), name, size, partial(_open, path.absolute(), size), inode=inode)


def _open(path: Path, size: int, stop: Event) -> BinaryIO:
    try:
        if path.stat().st_size != size:
            raise DataError(f"{path} changed while it was in use. Put the original back, or start a new run.")
        return io.BufferedReader(io.FileIO(path))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
