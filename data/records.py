"""The document in a row of a table or in a JSON object: a text, or else a conversation.

Errors here begin with a colon. They continue a sentence that names the file and the place.
"""

import json
from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import closing, suppress
from itertools import pairwise
from typing import Any, NamedTuple

from hydra_jax.base.errors import DataError

from .blocks import Block, Reader, Request, Segment, ceil, damage
from .chat import Conversation, conversation_of
from .decoding import decoded_size
from .documents import Transcript
from .text import repair
from .wording import short, some

_CONVERSATION_COLUMNS = (("messages",), ("conversations",), ("prompt", "completion"))
_SPEAKERS = {"prompt": "user", "completion": "assistant"}


class Record(NamedTuple):
    offset: int  # in the decoded file
    line: int
    fields: Mapping[str, Any]


def add_record(block: Block, record: Mapping[str, Any], column: str) -> None:
    if column not in record and (columns := conversation_columns(record, column)):
        block.add(_transcript({key: record[name] for key, name in columns.items()}))
        return
    value: Any = record
    rest = column
    while rest and isinstance(value, Mapping):
        name, rest = (rest, "") if rest in value else find_column(value, rest)
        value = value[name]
    if not rest and isinstance(value, list) and value and isinstance(value[0], Mapping):
        block.add(_transcript({"messages": value}))
    elif value is None or (isinstance(value, str) and not rest):
        clean = value and repair(value)
        block.repaired += clean is not value
        block.add(clean)
    else:
        name, expected = column.removesuffix(f".{rest}"), f"an object with the key '{rest}'" if rest else "text"
        raise DataError(f": '{name}' holds a {type(value).__name__}, not {expected}. Fix it, or set --text-column.")


def conversation_columns(names: Collection[str], column: str) -> dict[str, str]:
    """The columns that hold a conversation, by their usual names. None do if there is text, or another is asked for."""
    if _plain(column) == "text" and not _matches(names, column):
        for keys in _CONVERSATION_COLUMNS:
            if all(_matches(names, key) for key in keys):
                return {key: find_column(names, key)[0] for key in ("system", *keys) if _matches(names, key)}
    return {}


def has_documents(names: Collection[str], column: str) -> bool:
    return bool(_matches(names, column) or conversation_columns(names, column))


def find_column(names: Collection[str], wanted: str) -> tuple[str, str]:
    """The name that is meant, and what is left to find inside it: `page.body` is a name, or else `body` in `page`."""
    matches, inside = _matches(names, wanted), ""
    if not matches and "." in wanted:
        outer, _, inside = wanted.partition(".")
        matches = _matches(names, outer)
    if len(matches) != 1:
        problem = "more than one column" if matches else "no column"
        found = some([short(repr(name), 40) for name in names], 12) or "none"
        raise DataError(f": {problem} named '{short(wanted, 60)}' (found {found}). Choose one with --text-column.")
    return matches[0], inside


def from_the_start(request: Request, records: Callable[[], Generator[Record]]) -> Reader:
    """A file that can only be parsed front to back. A record belongs to the block in which it starts."""
    with damage(request.file.path):
        size = decoded_size(request.file, request.stop)
    blocks = max(1, ceil(size, request.block_bytes))

    def read(segment: int, first: int) -> Generator[Block]:
        with damage(request.file.path), closing(records()) as found:
            record = next(found, None)
            for index in range(blocks):
                block = Block()
                while record and (record.offset * blocks < (index + 1) * size or index == blocks - 1):
                    if index >= first:
                        try:
                            add_record(block, record.fields, request.column)
                        except DataError as error:
                            raise DataError(f"{request.file.path}, line {record.line}{error}") from None
                    record = next(found, None)
                if index >= first:
                    yield block

    return Reader([Segment(1, blocks)], read)


def _transcript(parts: dict[str, Any]) -> Transcript:
    system, messages = parts.pop("system", None), []
    for key, value in parts.items():
        if key in _SPEAKERS and isinstance(value, str):
            messages.append({"role": _SPEAKERS[key], "content": value})
        elif isinstance(turns := _parsed(value), list):
            messages += (_with_usual_keys(_parsed(turn)) for turn in turns)
        else:
            found = "nothing" if value is None else f"a {type(value).__name__}"
            raise DataError(
                f": '{key}' holds {found}. Give it {'a string or ' * (key in _SPEAKERS)}a list of messages."
            )
    try:
        conversation = conversation_of(messages)
        _check_replies(messages, conversation)
        if system and isinstance(system, str) and conversation[0].role != "system":
            conversation = conversation_of([{"role": "system", "content": system}, *conversation])
    except DataError as error:
        raise DataError(f": {error}") from None
    if not any(before.role != after.role == "assistant" for before, after in pairwise(conversation)):
        raise DataError(": the conversation has no reply to a prompt, so nothing to learn. Add one, or remove it.")
    return Transcript(conversation)


def _check_replies(messages: list[Any], conversation: Conversation) -> None:
    """Other keys are ignored, but these would change what is to be learnt."""
    for number, (message, (role, _)) in enumerate(zip(messages, conversation, strict=True), 1):
        if role != "assistant":
            continue
        if (weight := message.get("weight")) not in (None, 1):
            raise DataError(
                f"Message {number} has the weight {weight!r:.40}, but every reply is trained on alike. "
                "Remove the weight, or the conversation."
            )
        if message.get("tool_calls") or message.get("function_call"):
            raise DataError(f"Message {number} calls a tool. Write the call into its content, and remove that key.")


def _parsed(value: Any) -> Any:
    """A table may hold its messages as JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _with_usual_keys(message: Any) -> Any:
    """ShareGPT calls them `from` and `value`."""
    if isinstance(message, Mapping) and message.get("role") is None and "from" in message:
        return {**message, "role": message["from"], "content": message.get("value")}
    return message


def _matches(names: Collection[str], wanted: str) -> list[str]:
    close = [name for name in names if _plain(name) == _plain(wanted)]
    return [name for name in close if name == wanted] or close


def _plain(name: str) -> str:
    return name.strip().casefold()
