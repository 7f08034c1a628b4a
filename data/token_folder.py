"""A folder of stored tokens: its shards, its tokenizer, and an index that says whether it is finished."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from threading import Event
from typing import Any, Self

from hydra_jax.base import atomic
from hydra_jax.base.errors import DataError, check_format

from .config import DataConfig
from .files import DataFile
from .names import TOKEN_INDEX
from .tokenizer import Tokenizer
from .wording import first_few

FORMAT = 1
TOKENIZER = "tokenizer.json"


@dataclass
class Shard:
    split: str
    documents: int
    tokens: int
    bytes: int


@dataclass
class Index:
    data: dict[str, Any]
    """The identity of the corpus that it was made from."""
    tokenizer: str
    """The digest."""
    shards: dict[str, Shard] = field(default_factory=dict)
    next: list[int] | None = field(default_factory=lambda: [0, 0, 0])
    """The file, segment and block that are to be tokenized next. None when all are done."""
    origin: str | None = None
    """The path of the text, if that is public: `sample` or hf://. A model card takes the licence from it."""

    @classmethod
    def parse(cls, content: bytes, path: object) -> Self:
        try:
            stored = json.loads(content)
            check_format(path, stored.pop("format", None), FORMAT)
            return cls(**stored | {"shards": {name: Shard(**shard) for name, shard in stored["shards"].items()}})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{path} is damaged. Restore it, or tokenize into a new folder.") from error

    def save(self, folder: Path) -> None:
        atomic.write(folder / TOKEN_INDEX, json.dumps({"format": FORMAT} | asdict(self), indent=1).encode() + b"\n")


def given_tokenizer(config: DataConfig, tokenizer: Tokenizer | None = None) -> Callable[[], Tokenizer | None]:
    """`tokenizer`, or else the config's, which is loaded only if it is asked for."""

    @cache
    def load() -> Tokenizer | None:
        if tokenizer is not None or config.tokenizer is None:
            return tokenizer
        return Tokenizer.from_pretrained(config.tokenizer, outage_seconds=config.outage_seconds)

    return load


def with_tokenizer(files: list[DataFile], given: Callable[[], Tokenizer | None]) -> list[DataFile]:
    """One source's files, ready to be read. Shards get the tokenizer of their folder, or else the one that is given."""
    if not files or files[0].format != "tokens":
        return files
    tokenizer = _open_folder(files[0].folder) if files[0].folder else given()
    if tokenizer is None:
        raise DataError(
            f"Token shards need their tokenizer: {first_few([file.path for file in files])}. Name it in --tokenizer, "
            "such as openai-community/gpt2. If `tokenize` wrote them, give their own folder as the data."
        )
    return [replace(file, tokenizer=tokenizer) for file in files]


def check_fits(stored: Tokenizer, tokenizer: Tokenizer, name: str) -> None:
    """Stored ids must mean the same to the tokenizer of a run, which may have gained role markers since."""

    def is_within(part: Tokenizer) -> bool:
        return tokenizer.bos_id == part.bos_id and tokenizer.pieces[: part.vocab_size] == part.pieces

    if not (is_within(stored) or is_within(stored.with_roles())):
        if stored.spells_like(tokenizer.with_roles()):
            raise DataError(
                f"{name} was stored beside conversations, with role markers that this run's tokenizer lacks. Give "
                "the conversations too, or store this text again by itself."
            )
        raise DataError(
            f"{name} holds the tokens of another tokenizer than this run's. Use the tokenizer stored there, or "
            "store the text again with `tokenize --tokenizer`, which also takes a run's folder."
        )


def _open_folder(files: Mapping[str, DataFile]) -> Tokenizer:
    """Checks that the folder is whole, and returns its tokenizer."""

    def read(name: str) -> bytes:
        with files[name].open(Event()) as stream:
            return stream.read()

    folder = files[TOKEN_INDEX].path.removesuffix(TOKEN_INDEX) or "./"
    index = Index.parse(read(TOKEN_INDEX), files[TOKEN_INDEX].path)
    if index.next is not None:
        raise DataError(f"Tokenizing into {folder} has not finished. Run the same `tokenize` command to go on.")
    if missing := sorted({TOKENIZER, *index.shards} - files.keys()):
        raise DataError(f"{folder} lacks {first_few(missing)}. Copy the whole folder, or tokenize into a new one.")
    for name, file in files.items():
        if name in index.shards and file.size != index.shards[name].bytes:
            raise DataError(f"{file.path} is damaged or cut short. Copy it again, or tokenize into a new folder.")
        if name not in index.shards and file.format == "tokens" and "/" not in name:
            raise DataError(f"{folder} holds {name}, which `tokenize` did not write there. Move it elsewhere.")
    tokenizer = Tokenizer._parse(read(TOKENIZER), files[TOKENIZER].path, lambda _: None)
    if tokenizer.digest != index.tokenizer:
        raise DataError(f"{files[TOKENIZER].path} is not the tokenizer that made these tokens. Put that one back.")
    return tokenizer
