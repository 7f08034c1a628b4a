"""Reading a source from end to end, to count it or to evaluate on it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from hydra_jax.base.errors import DataError

from .config import DataConfig
from .files import DataFile, left_out_lines
from .locate import choose, to_score
from .readers import read_blocks

log = logging.getLogger(__name__)


@dataclass
class Inspection:
    """What would be read. The first five fields count the training files, before any validation text is carved out."""

    documents: int = 0
    bytes: int = 0
    """The UTF-8 size of the text."""
    skipped: int = 0
    """Null and empty texts."""
    repaired: int = 0
    """Texts in which lone surrogates were replaced by U+FFFD."""
    files: list[str] = field(default_factory=list)
    validation: "Inspection | None" = None
    """The same counts for the validation files, if there are any."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Each file that would not be read, and why."""

    def _add(self, files: list[DataFile], column: str) -> None:
        self.files += (file.path for file in files)
        for block in (block for file in files for block in read_blocks(file, column)):
            self.documents += len(block.texts)
            self.bytes += sum(len(text.encode()) for text in block.texts)
            self.skipped += block.skipped
            self.repaired += block.repaired


def inspect(config: DataConfig) -> Inspection:
    """Reads all the text, so that the counts are exact and any bad file is found. For a Hub dataset that takes long."""
    blend, listings, given, left_out = choose(config, {})
    train, validation = Inspection(left_out=left_out), Inspection()
    for entry, listing in zip(blend.entries, listings, strict=True):
        train._add(listing.train, entry.column)
        validation._add(listing.validation, entry.column)
    for entry, files in given:
        validation._add(files, entry.column)
    train.validation = validation if validation.files else None
    return train


def read_documents(config: DataConfig) -> Iterator[str]:
    """Whole documents to evaluate on, in order: the validation files of `config.data`, or all of it if it has none."""
    return documents_in(evaluation_files(config.data, config), config.data)  # A wrong path is refused at once.


def training_documents(config: DataConfig) -> Iterator[str]:
    """Whole documents of every training file, once each and in order. The files left out are logged."""
    blend, listings, _, left_out = choose(config, {})
    files = [(file, entry.column) for entry, found in zip(blend.entries, listings, strict=True) for file in found.train]
    left_out |= {file.path: "it is validation text" for found in listings for file in found.validation}
    if not files:
        raise DataError(f"{config.data} has only files named as validation or test text. Give one of them by its path.")
    for line in left_out_lines(left_out):
        log.warning("%s", line)
    return documents_in(files, config.data)


def documents_in(files: list[tuple[DataFile, str]], spec: str) -> Iterator[str]:
    """The texts of what `evaluation_files` found for `spec`."""
    empty = True
    for file, column in files:
        for block in read_blocks(file, column):
            empty &= not block.texts
            yield from block.texts
    if empty:
        raise DataError(f"{spec} holds no text: it has no documents, or all are empty. Check --text-column.")


def evaluation_files(
    spec: str, config: DataConfig, left_out: dict[str, str] | None = None
) -> list[tuple[DataFile, str]]:
    """The validation files, or else the training files, with their text columns. `left_out` gains those of neither."""
    chosen = to_score(spec, config, {}, {} if left_out is None else left_out)
    return [(file, entry.column) for entry, files in chosen for file in files]
