"""The start and end tokens that a tokenizer from elsewhere declares."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from hydra_jax.base.errors import DataError

from .library_format import steps

CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")
ROLES = ("bos_token", "eos_token")


def declared(definition: dict[str, Any], beside: Callable[[str], bytes | None], name: str) -> dict[str, str]:
    """Each role's token, from the first of `CONFIG_FILES` that names one, or else from the post-processor.

    `beside` gives a file next to the tokenizer called `name`, if there is one.
    """
    found: dict[str, str] = {}
    for settings in (*(_settings(beside(file), file, name) for file in CONFIG_FILES), *_added_around(definition)):
        found = {role: token for role, token in settings.items() if token} | found
    return found


def _settings(content: bytes | None, file: str, name: str) -> dict[str, str | None]:
    try:
        settings = {} if content is None else json.loads(content)
        tokens = {role: settings.get(role) for role in ROLES}
        return {role: token if isinstance(token, str | None) else token["content"] for role, token in tokens.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(
            f"The {file} beside {name} is not a JSON object of tokens ({error}). Correct it, or remove it."
        ) from error


def _added_around(definition: dict[str, Any]) -> Iterator[dict[str, str | None]]:
    """The first and the last token that each post-processor puts around one text."""
    for step in steps(definition.get("post_processor")):
        if "cls" in step:
            yield dict(zip(ROLES, (step["cls"][0], step["sep"][0]), strict=True))
        elif step["type"] == "TemplateProcessing":
            for role, end in zip(ROLES, (0, -1), strict=True):
                if special := step["single"][end].get("SpecialToken"):
                    yield {role: step["special_tokens"][special["id"]]["tokens"][end]}
