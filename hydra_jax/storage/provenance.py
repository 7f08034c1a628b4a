"""What an export says of its training: training.json, from which the model card is made. It names no local folder."""

import dataclasses
import json
import logging
import os
from pathlib import Path
from typing import Any, Self

from hydra_jax.base import hub
from hydra_jax.base.errors import HydraError, check_format
from hydra_jax.base.paths import expand
from hydra_jax.config import Config
from hydra_jax.data import progress
from hydra_jax.data.blend import SAMPLE, Blend, Entry, read_blend
from hydra_jax.data.licences import licences
from hydra_jax.data.names import TOKEN_INDEX
from hydra_jax.data.token_folder import Index
from hydra_jax.storage import checkpoint_folder, checkpoints, model_folder, model_path, run_folder
from hydra_jax.storage.export_folder import PROVENANCE

log = logging.getLogger(__name__)

FORMAT = 1
# Settings are published only if they are named here, since others hold paths, hosts and accounts.
_SETTINGS = ("preset", "seed", "init", "length", "batch", "dtype", "matmul")
_SAMPLE = "US State of the Union addresses (HYDRA's sample)", "Public domain, as works of the US government"


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    tokens: int
    licence: str | None = None
    dataset: str | None = None
    """Its repository, if it is on the Hub."""
    commit: str | None = None


@dataclasses.dataclass(frozen=True)
class Stage:
    """One run, up to a checkpoint."""

    step: int
    steps: int
    settings: dict[str, Any]
    sources: list[Source]
    scores: dict[str, float]
    """The last validation up to `step`, with its own `step`."""
    is_first: bool
    """Whether it began from random weights."""
    origin: str | None = None
    """The model that it began from, if that is on the Hub."""


@dataclasses.dataclass(frozen=True)
class Provenance:
    stages: list[Stage] = dataclasses.field(default_factory=list)
    """The run that made the model, then the one that it started from, and so on, as far as they are known."""
    lacks_memories: bool = False
    """Whether an export left out memories that the scores were measured with."""

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=2) + "\n"

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            check_format(path, stored["format"], FORMAT)
            stages = [Stage(**s | {"sources": [Source(**each) for each in s["sources"]]}) for s in stored["stages"]]
            return cls(stages, stored["lacks_memories"])
        except (ValueError, KeyError, TypeError) as error:
            raise HydraError(f"Cannot read {path} ({error}). Copy the folder again.") from error


def of(path: Path, step: int | None = None, later: tuple[Path, ...] = ()) -> Provenance:
    """Of whatever `load` opens. `step` picks a run's checkpoint, and `later` has the runs that started from this."""
    if model_folder.is_model_folder(path):
        return Provenance.load(path / PROVENANCE) if (path / PROVENANCE).is_file() else Provenance()
    path = path.resolve()
    if model_path.is_step(path):
        path, step = path.parent.parent, int(path.name)
    step = step or max(checkpoint_folder.steps_in(path), default=0)
    record = checkpoints.load_record(path, step)
    config, later = record.config, (*later, path)
    settings = {name: getattr(config, name) for name in _SETTINGS}
    if config.own.optimizer is None:
        settings |= {f"optimizer.{name}": value for name, value in dataclasses.asdict(config.optimizer).items()}
    # The name of the user's own code ends in its keywords, which may be paths.
    settings |= {
        f"own.{name}": value.partition("(")[0] for name, value in dataclasses.asdict(config.own).items() if value
    }
    if config.own.dataset is None:
        sources = _sources(config, record.data, progress(checkpoints.load_position(path, step)))
    else:
        sources = [Source("A dataset that was given from Python", step * config.batch * config.length)]
    scores = _scores(path / run_folder.METRICS, step)
    origin = config.init_from or ""
    on_hub = origin if origin.startswith("hf://") else None
    stages = [Stage(step, record.steps, settings, sources, scores, is_first=not origin, origin=on_hub)]
    if origin and "://" not in origin and expand(origin).resolve() not in later:
        try:
            stages += of(expand(origin), later=later).stages
        except (HydraError, OSError):
            log.warning("The model card lacks the data of %s, which the run started from: it is not there.", origin)
    return Provenance(stages)


def _sources(config: Config, identity: dict[str, Any], read: dict[str, dict[str, float]]) -> list[Source]:
    """The record has each source's name, and the blend, if it is still there, where that source is."""
    try:
        entries = {entry.name: entry for entry in read_blend(config.data, config.text_column).entries}
    except HydraError as error:
        log.warning("The model card lacks the licences of the data. %s", error)
        entries = {}
    tokens = {name: int(done["tokens"]) for name, done in read.items()}
    return [_source(entries[name], n, identity) if name in entries else Source(name, n) for name, n in tokens.items()]


def _source(entry: Entry, tokens: int, identity: dict[str, Any]) -> Source:
    path = entry.path
    if os.access(file := Path(path, TOKEN_INDEX), os.R_OK):  # Stored tokens have the licence of their text.
        index = Index.parse(file.read_bytes(), file)
        path, identity = index.origin or path, index.data
    if path in ("sample", SAMPLE):
        return Source(_SAMPLE[0], tokens, _SAMPLE[1])
    place = path.removeprefix("hf://").removeprefix("datasets/")
    repo = "/".join(place.split("/")[:2]).partition("@")[0]
    commits = {pin.partition("@")[0]: commit for pin, commit in identity["revisions"].items()}
    if not (path.startswith("hf://") and repo in commits):
        return Source(Path(path).name if entry.name == "data" else entry.name, tokens)
    known = "; ".join(dict.fromkeys(licences(Blend((dataclasses.replace(entry, path=path),))).values()))
    return Source(place, tokens, known or _licence(repo, commits[repo]), repo, commits[repo])


def _licence(repo: str, commit: str) -> str | None:
    """What the dataset's own card says, at the revision that the run read."""
    try:
        card = hub.Hub(0).dataset_info(repo, commit, repo, lambda info: dict(dict(info).get("cardData") or {}))
    except HydraError as error:
        log.warning("The model card lacks the licence of %s. %s", repo, error)
        return None
    found = card.get("license")
    return ", ".join(map(str, found)) if isinstance(found, list) else found and str(found)


def _scores(path: Path, step: int) -> dict[str, float]:
    scores: dict[str, float] = {}
    if path.is_file():
        with path.open("rb") as file:
            for text in (text for text in file if b'"val_bpb"' in text):
                try:
                    if (line := json.loads(text))["step"] <= step:
                        scores = {name: value for name, value in line.items() if isinstance(value, int | float)}
                except (ValueError, KeyError, TypeError):  # A power cut can garble a line.
                    continue
    return scores
