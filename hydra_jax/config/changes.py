"""Settings by their dotted names, and changes to them, as `preset`, config files and flags all give them."""

import dataclasses
import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hydra_jax.base.errors import HydraError
from hydra_jax.config.checks import flag

ALIASES = {"lr": "optimizer.learning_rate"}
BUDGETS = "steps", "tokens", "seconds"
COMMAND_FLAGS = "config", "dry_run", "json", "help", "help_all", "version"


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """Each setting's dotted name, the config that holds it, and its field. A part comes before its own settings."""
    for field in dataclasses.fields(config):
        yield prefix + field.name, config, field
        if dataclasses.is_dataclass(part := getattr(config, field.name)):
            yield from walk(part, f"{prefix}{field.name}.")


def flattened(config: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The changes by dotted name. It refuses a name that `config` does not have, and one that is given twice."""
    known, flat = [*(name for name, *_ in walk(config)), *ALIASES], {}

    def add(changes: Mapping[str, Any], prefix: str) -> None:
        for key, value in changes.items():
            name = prefix + str(key).replace("-", "_")
            if (word := name.rpartition(".")[2].lower().lstrip("_")) in COMMAND_FLAGS:
                raise HydraError(
                    f"{key!r} is a flag of the command, and no setting of the run. Remove it, and put {flag(word)} on "
                    "the command line."
                )
            if name not in known:
                meant = nearest(name, known)
                meant = ALIASES.get(meant, meant)
                is_astray = prefix and not meant.startswith(prefix)  # As is a line added at the end of a file.
                where = f" It does not go under [{prefix[:-1]}]." if is_astray else ""
                raise HydraError(f"There is no setting {prefix + str(key)!r}. Did you mean {meant!r}?{where}")
            if isinstance(value, Mapping) and any(other.startswith(f"{name}.") for other in known):
                add(value, f"{name}.")
            elif (name := ALIASES.get(name, name)) in flat:
                raise HydraError(f"The setting {name!r} is given twice. Keep one.")
            else:
                flat[name] = value

    add(changes, "")
    return flat


def merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Two sets of flattened changes as one. A budget above replaces the one below, whatever their units."""
    replaces_budget = any(above.get(name) is not None for name in (*BUDGETS, "tokens_per_parameter"))
    return {**below, **dict.fromkeys(BUDGETS if replaces_budget else ()), **above}


def changed[Part](config: Part, changes: Mapping[str, Any]) -> Part:
    """`config` with the changes. A mapping or a dotted name changes some of a part, and a config replaces all of it."""
    replaced: Part = _replaced(config, merged({}, flattened(config, changes)))
    return replaced


def nearest(name: str, known: Collection[str]) -> str:
    """The last word counts most, so a setting that is only in the wrong part is found."""

    def likeness(other: str) -> float:
        pairs = (name, other), (name.rpartition(".")[2], other.rpartition(".")[2])
        whole, last = (difflib.SequenceMatcher(None, ours[:100].lower(), theirs).ratio() for ours, theirs in pairs)
        return whole + 2 * last

    return max(known, key=likeness)


def _replaced(config: Any, flat: Mapping[str, Any]) -> Any:
    """Each part is checked once, with all its changes, since one of them alone may not be valid."""
    direct = {name: value for name, value in flat.items() if "." not in name}
    for part in dict.fromkeys(name.partition(".")[0] for name in flat if "." in name):
        inner = {name.removeprefix(f"{part}."): value for name, value in flat.items() if name.startswith(f"{part}.")}
        whole = direct.get(part, getattr(config, part))
        direct[part] = _replaced(whole, inner) if dataclasses.is_dataclass(whole) else whole
    return dataclasses.replace(config, **direct)
