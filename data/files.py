"""Which files a path means, and which of them are for training."""

import glob
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from threading import Event, Lock
from typing import BinaryIO

from .errors import DataError

FORMATS = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".txt", ".text"), "text"),
}
COMPRESSED = (".gz", ".zst", ".zstd")
SUPPORTED = "Data files are .parquet, .jsonl or .txt, the last two also as .gz or .zst."
_TEXT_WHEN_NAMED = (".md", ".rst", ".raw")
_NOTES = re.compile(r"(readme|licen[cs]e|copying|notice|changelog)(\.txt)?|readme[._ -].*txt|.*\.md")


@dataclass(frozen=True)
class DataFile:
    """One file, local or on the Hub."""

    path: str  # as messages show it
    name: str  # relative to the folder or pattern that found it, so that moving the data changes nothing
    size: int
    open: Callable[[Event], BinaryIO] = field(compare=False, repr=False)  # setting the event abandons retries
    # Streams that share a file take turns at its costly steps, and keep what the first one learned.
    lock: Lock = field(default_factory=Lock, compare=False, repr=False)
    learned: dict[str, int] = field(default_factory=dict, compare=False, repr=False)

    @property
    def format(self) -> str:
        return format_of(self.name) or "text"

    @property
    def remote(self) -> bool:
        return self.path.startswith("hf://")

    @property
    def location(self) -> str:
        """The same for all the paths that lead to this file."""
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


def format_of(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    return FORMATS.get(path.with_suffix("").suffix if path.suffix in COMPRESSED else path.suffix)


def expand(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"Expected the path of a file or a folder, not a {type(path).__name__}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises for an unknown user)


def list_local(spec: str) -> Listing:
    """Resolves a file, a folder or a glob. A path that exists is never read as a pattern."""
    path = expand(spec)
    try:
        if spec and _holds_model(path):
            raise DataError(f"{spec} holds a model, not text. A model goes to --checkpoint or --init-from.")
        if spec and path.is_dir():
            return sort_out(spec, [_local(found, path) for found in _walk(path)])
        if path.is_file():
            return single(_local(path, path.parent))
        if spec and path.exists():
            raise DataError(f"{spec} is not a regular file. Training reads its data more than once: save it to a file.")
        root = next((parent for parent in path.parents if parent.is_dir()), path)
        pattern = path.relative_to(root).as_posix()
        matches = spec and (_glob(root, pattern) or _glob(root, pattern.replace("[", "[[]")))
        if not matches:
            raise DataError(
                f"No file, folder or glob match at '{spec}'. Give an existing path, `sample`, `nemotron`, "
                "or hf://datasets/OWNER/NAME for a dataset on the Hub."
            )
        found = {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}
        return sort_out(spec, [_local(file, root) for file in found], pattern=True)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or spec}: {error.strerror}.") from error


def single(file: DataFile) -> Listing:
    """A file that the user named is taken whatever its role would be in a folder."""
    if not format_of(file.name) and PurePosixPath(file.name).suffix.lower() not in ("", *_TEXT_WHEN_NAMED):
        raise DataError(f"{file.path} is not of a known type. {SUPPORTED} Convert or rename it.")
    return Listing(train=[file])


def sort_out(spec: str, files: list[DataFile], *, pattern: bool = False) -> Listing:
    """Gives each file of a folder or a glob its role. A glob that asks for *.md, or only for test files, gets them."""
    listing, tests = Listing(), []
    files = [file for file in files if not re.search(r"(^|/)(\.|__MACOSX/)", file.name)]
    runs = _run_folders(files)
    named = pattern and spec.lower().endswith(_TEXT_WHEN_NAMED)
    for file in sorted(files, key=lambda file: file.name):
        *folders, name = file.name.lower().split("/")
        if file.name.startswith(runs):
            listing.left_out[file.path] = "part of a run"
        elif not named and _NOTES.fullmatch(name):
            listing.left_out[file.path] = "a note"
        elif not named and not format_of(name):
            listing.left_out[file.path] = "not a known type"
        elif name.startswith("test") or "test" in folders:
            tests.append(file)
        elif name.startswith("val") or {"val", "valid", "validation"}.intersection(folders):
            listing.validation.append(file)
        else:
            listing.train.append(file)
    if pattern and not listing.train and not listing.validation:
        listing.train, tests = tests, []
    listing.left_out |= {file.path: "named test*" for file in tests}
    for role in (listing.train, listing.validation):
        if others := [file for file in role if not file.name.lower().endswith(".json")]:
            listing.left_out |= {file.path: "a .json beside other data files" for file in set(role) - set(others)}
            role[:] = others
    listing.left_out = dict(sorted(listing.left_out.items()))
    if not listing.train and not listing.validation:
        found = "".join(f" Left out {path}: {why}." for path, why in list(listing.left_out.items())[:3])
        raise DataError(f"No data files in {spec}.{found} {SUPPORTED} To read a file that was left out, name it.")
    return listing


def summary(files: Sequence[DataFile]) -> str:
    size = sum(file.size for file in files)
    return f"{first_few([file.path for file in files])} ({size / 1e6:,.1f} MB)"


def first_few(paths: list[str]) -> str:
    return ", ".join(paths) if len(paths) <= 3 else f"{paths[0]} ... {paths[-1]}, {len(paths):,} files"


def left_out_lines(left_out: dict[str, str]) -> list[str]:
    """For the log: a line for each reason, with the files that it kept out."""
    return [
        f"left out ({why}): {first_few([path for path in left_out if left_out[path] == why])}"
        for why in dict.fromkeys(left_out.values())
    ]


def _run_folders(files: list[DataFile]) -> tuple[str, ...]:
    """The subfolders that hold a run, as prefixes of names. Training on `.` must not read its own metrics."""
    return tuple(
        file.name.removesuffix("metrics.jsonl")
        for file in files
        if file.name.endswith("/metrics.jsonl") and Path(file.path).with_name("tokenizer.json").is_file()
    )


def _holds_model(folder: Path) -> bool:
    """Whether it is a run, an import or an export, with nothing in it that looks like text."""
    names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
    is_ours = {"metrics.jsonl", "tokenizer.json"} <= names or {"model.safetensors", "checksums.json"} <= names
    return is_ours and not any(format_of(name) and not name.endswith(".json") for name in names - {"metrics.jsonl"})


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
    size = path.stat().st_size if format_of(path.name) or path.exists() else 0
    return DataFile(str(path), path.relative_to(root).as_posix(), size, partial(_open, path.absolute(), size))


def _open(path: Path, size: int, stop: Event) -> BinaryIO:
    try:
        if path.stat().st_size != size:
            raise DataError(f"{path} changed while it was in use. Put the original back, or start a new run.")
        return io.BufferedReader(io.FileIO(path))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
