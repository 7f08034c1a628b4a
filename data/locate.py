"""From the sources' names to the files to train and to validate on, wherever they are."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hydra_jax.base.errors import DataError

from .blend import Blend, Entry, read_blend
from .config import DataConfig
from .files import DataFile, Listing, list_local, refuse_pointer, sort_out


class Choice(NamedTuple):
    blend: Blend
    listings: list[Listing]  # one for each entry of the blend
    given: list[tuple[Entry, list[DataFile]]]  # the files of --val-data
    left_out: dict[str, str]


def locate(
    blend: Blend, outage_seconds: float, revisions: dict[str, str], *, scoring: bool = False, legacy: bool = False
) -> list[Listing]:
    """Lists every entry of a blend. Hub datasets are read at the commit in `revisions`, which gains those it lacks."""
    listings, sort = [], partial(sort_out, scoring=scoring, legacy=legacy)
    for entry in blend.entries:
        if entry.path.startswith("hf://"):
            from .hub import Hub

            listing = Hub(outage_seconds).list_dataset(entry.path, revisions, sort)
        elif "://" in entry.path:
            raise DataError(f"Cannot read {entry.path}. Download it, or give hf://datasets/OWNER/NAME for the Hub.")
        else:
            listing = list_local(entry.path, sort)
        if legacy:
            for files in (listing.train, listing.validation):
                files[:] = [replace(file, legacy=True) for file in files]
        listings.append(listing)
    return listings


def choose(config: DataConfig, revisions: dict[str, str], *, legacy: bool = False) -> Choice:
    """The files of `--data` and `--val-data`. None that validates is trained on, in any source or by any name."""
    blend, left_out = read_blend(config.data, config.text_column), dict[str, str]()
    listings = locate(blend, config.outage_seconds, revisions, legacy=legacy)
    given = [] if config.val_data is None else to_score(config.val_data, config, revisions, left_out, legacy=legacy)
    reserved = {file.location for _, files in given for file in files}
    seen: set[Hashable] = set()
    for listing in listings:
        left_out |= listing.left_out
        if given:
            unused = (file for file in listing.validation if file.location not in reserved)
            left_out |= {file.path: "--val-data replaces it" for file in unused}
        elif not legacy:
            reserved |= {file.location for file in listing.validation}
    for entry, listing in zip(blend.entries, listings, strict=True):
        train = [file for file in listing.train if file.location not in reserved]
        if listing.train and not train and not legacy:
            fix = "Give --val-data other text, or leave it out" if given else "Take that source out of the blend"
            raise DataError(f"All of {entry.path} is also validation text, so none is left to train on. {fix}.")
        left_out |= {file.path: "it is validation text" for file in listing.train if file.location in reserved}
        listing.train = train or listing.train
        listing.carve = not given and not listing.validation
        listing.validation = [] if given else _unseen(listing.validation, entry, seen)
        _refuse_pointers(listing.train + listing.validation)
    used = [files for _, files in given] + [listing.train + listing.validation for listing in listings]
    for file in (file for files in used for file in files):
        left_out.pop(file.path, None)
    return Choice(blend, listings, given, left_out)


def to_score(
    spec: str, config: DataConfig, revisions: dict[str, str], left_out: dict[str, str], *, legacy: bool = False
) -> list[tuple[Entry, list[DataFile]]]:
    """Each entry's validation files, or else its training files. `left_out` gains those of neither."""
    blend, chosen = read_blend(spec, config.text_column), []
    listings = locate(blend, config.outage_seconds, revisions, scoring=True, legacy=legacy)
    seen: set[Hashable] = set()
    for entry, listing in zip(blend.entries, listings, strict=True):
        left_out |= listing.left_out
        if files := _unseen(listing.validation or listing.train, entry, seen):
            _refuse_pointers(files)
            chosen.append((entry, files))
    return chosen


def _unseen(files: list[DataFile], entry: Entry, seen: set[Hashable]) -> list[DataFile]:
    """Sources may overlap, and a text that two of them share is scored once."""
    fresh = [file for file in files if file.legacy or (file.location, entry.column) not in seen]
    seen.update((file.location, entry.column) for file in fresh)
    return fresh


def _refuse_pointers(files: list[DataFile]) -> None:
    """Finds them before the first step. A Hub file would cost a request, so it waits until it is read."""
    for file in files:
        if not file.remote:
            refuse_pointer(file)
