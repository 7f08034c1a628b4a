"""The folders that `datasets` writes with `save_to_disk`. Saving into one again leaves the earlier shards there."""

import json
import posixpath
from collections.abc import Callable, Iterator, Mapping
from threading import Event
from typing import TYPE_CHECKING, Any

from hydra_jax.base.errors import DataError

if TYPE_CHECKING:
    from .files import DataFile

_INDEXES: dict[str, tuple[str, Callable[[Any], str]]] = {  # The key that lists the parts, and a part's name.
    "state.json": ("_data_files", lambda shard: shard["filename"]),
    "dataset_dict.json": ("splits", str),
}


def stale_shards(shards: list["DataFile"], files: Mapping[str, "DataFile"], *, is_whole: bool) -> Iterator["DataFile"]:
    """Those that their folder's index does not list. With `is_whole`, `files` must hold every shard that it lists."""
    parts: dict[str, dict[str, list[DataFile]]] = {}
    for shard in shards:
        folder, name = posixpath.split(shard.name)
        above, split = posixpath.split(folder)
        parts.setdefault(posixpath.join(folder, "state.json"), {}).setdefault(name, []).append(shard)
        if split:
            parts.setdefault(posixpath.join(above, "dataset_dict.json"), {}).setdefault(split, []).append(shard)
    for index, found in parts.items():
        if index in files and (listed := _listed(files[index])) is not None:
            if is_whole and index.endswith("state.json") and (missing := sorted(listed - found.keys())):
                raise DataError(f"{files[index].path} lists {missing[0]}, which is missing. Copy the folder again.")
            yield from (shard for name in found.keys() - listed for shard in found[name])


def _listed(index: "DataFile") -> set[str] | None:
    """None for some other program's file of that name."""
    key, name_of = _INDEXES[posixpath.basename(index.name)]
    with index.open(Event()) as stream:
        try:
            content = json.load(stream)
            return set(map(name_of, content[key])) if isinstance(content, dict) and key in content else None
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise DataError(f"{index.path} is damaged, so the folder's shards are not known. Copy it again.") from error
