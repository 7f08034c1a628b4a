"""Beginning or resuming a run. The first host builds and checks what the folder holds, and the others read it."""

import dataclasses
import time
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from hydra_jax import compilation, htm, model
from hydra_jax.config import Config, differences, from_dict
from hydra_jax.config_checks import flag
from hydra_jax.data import Corpus, Tokenizer, make_tokenizer, open_corpus
from hydra_jax.data.files import expand
from hydra_jax.errors import HydraError
from hydra_jax.formats import model_folder
from hydra_jax.mesh.devices import in_thread
from hydra_jax.mesh.hosts import Hosts
from hydra_jax.mesh.sharding import Placement
from hydra_jax.training import budget, checkpoint_folder, checkpoints, model_path, run_folder
from hydra_jax.training.display import Display
from hydra_jax.training.run_folder import Record
from hydra_jax.training.step import TrainState, initial_state
from pallas_kernels.backends import Choice, default_device


class Run(NamedTuple):
    folder: Path
    record: Record
    corpus: Corpus
    tokenizer: Tokenizer
    retina: htm.Retina | None
    done: int
    source: Path | None
    """The checkpoint, import or export whose weights a new run starts from."""


def open_run(
    config: Config, folder: Path, placement: Placement, hosts: Hosts, display: Display, holds: ExitStack
) -> Run:
    """Every host must call it, and the first must hold the folder. `holds` keeps the checkpoint of `--init-from`."""
    config = dataclasses.replace(config, coordinator=None, hosts=None, host_index=None)  # They are no part of the run.
    if changed := differences(from_dict(hosts.from_first(lambda: dataclasses.asdict(config))), config):
        changes = "; ".join(f"{flag(name)} is {first} there and {here} here" for name, (first, here) in changed.items())
        raise HydraError(f"Every host needs the first host's settings, but {changes}.")

    run = None
    if hosts.is_first:
        done = checkpoint_folder.newest_whole(folder)
        checkpoint_folder.clear_partials(folder)
        run = _begin(config, folder, display, holds) if done is None else _resume(config, folder, done, display)
    stored, bos, done, source = hosts.exchange(
        run and [run.record.to_json(), run.tokenizer.bos_id, run.done, run.source and str(run.source)]
    )[0]
    record = Record.from_json(stored, folder)
    if not record.steps:  # The budget is new. One in seconds is timed on the whole mesh.
        record = dataclasses.replace(record, steps=budget.steps_for(record.config, bos, placement, hosts))
    if run is not None:
        run = run._replace(record=record)
        _store_resumed(run, display) if done else _store_new(run)
    hosts.meet()
    run = run or _follow(folder, record, done, source and Path(source))
    hosts.meet()
    return run


def starting_state(run: Run, placement: Placement) -> Future[tuple[TrainState, htm.HtmState | None]]:
    """The weights, the optimizer and the stored pooler, if any, before the run's next step, on the mesh.

    A thread reads or makes them. Until it is done the caller may compile, but must run nothing that needs other hosts.
    """
    return in_thread("state", lambda: _starting_state(run, placement))


def may_use_compile_cache(hosts: Hosts, display: Display) -> bool:
    """Hosts can hang if one loads a program that another compiles, so all must find the same. Each must call it."""
    if hosts.count == 1:
        return True
    if default_device().platform == "cpu":  # Each host has its own keys there, and only the first stores programs.
        return False
    if len(set(hosts.exchange(compilation.cache_digest()))) == 1:
        return True
    display.note("The hosts' compile caches differ, so none is used. Empty them, or share one XDG_CACHE_HOME.")
    return False


def new_memory(run: Run, placement: Placement) -> htm.HtmState | None:
    """An untrained pooler. The thread does not make it, since Mosaic lowers kernels with global state."""
    if run.retina is None:
        return None
    config = run.record.config
    memory: htm.HtmState = htm.initial_state(
        config.htm, run.retina.fingerprints, config.seed, backend=config.kernel_backend
    )
    return placement.put(memory)


def _starting_state(run: Run, placement: Placement) -> tuple[TrainState, htm.HtmState | None]:
    config = run.record.config
    if run.done:
        return checkpoints.load_state(run.folder, run.done, config, placement)
    state = initial_state(config, placement)
    if run.source is not None and not model_folder.is_model_folder(run.source):
        source = run.source.parents[1], int(run.source.name)
        weights, _ = checkpoints.load_model(*source, config, placement)
        return state._replace(weights=weights), checkpoints.load_memory(*source, config, placement)
    if run.source is not None:  # Its readout is kept if both it and the run have one.
        given = {name: part for name, part in model_folder.read(run.source).weights.items() if name in state.weights}
        state = state._replace(weights=state.weights | placement.put(given, placement.specs(given)))
    return state, None


def backends(config: Config) -> dict[str, Choice]:
    """What each op of the step runs on, and why. It raises if a named backend cannot run."""
    backbone = model.backends(config.model, config.backend, config.dtype)
    return backbone | ({} if config.no_htm else htm.backends(config.htm, config.kernel_backend))


def _announce_backends(config: Config, display: Display) -> None:
    for op, choice in backends(config).items():
        display.note(f"{op} backend: {choice.name} ({choice.reason})")


def _begin(config: Config, folder: Path, display: Display, holds: ExitStack) -> Run:
    source = tokenizer = retina = given = None
    if config.init_from is not None:
        asked, source = config, expand(config.init_from)
        if model_folder.is_model_folder(source):
            given = model_folder.read(source)
            shape = dataclasses.replace(config, model=given.model, htm=given.branch or config.htm)
            config = run_folder.inherit(shape, config, source)
            if given.tokenizer is None and config.tokenizer is None:
                raise HydraError(f"{source} has no tokenizer. Name the one that it was trained with in --tokenizer.")
        else:
            if config.tokenizer is not None:
                raise HydraError("--init-from brings that run's tokenizer, so leave out --tokenizer")
            origin, step = model_path.locate(source, ["optimizer"], holds)
            source, earlier = checkpoint_folder.path_of(origin, step), checkpoints.load_record(origin, step)
            config = run_folder.inherit(earlier.config, config, origin)
            tokenizer = checkpoints.load_tokenizer(origin, step)
            retina = _stored_retina(origin, earlier, tokenizer)
        display.note(f"starting from {source}, with its model shape and tokenizer")
        if taken := [f"{flag(name)} {value}" for name, (_, value) in differences(asked, config).items()]:
            display.note(f"in place of the preset's values, it brings {', '.join(taken)}")
    _announce_backends(config, display)
    corpus = open_corpus(config)
    display.note("\n".join(corpus.describe()))
    if given is not None:
        named = config.tokenizer is not None
        tokenizer = (given.with_tokenizer(make_tokenizer(corpus, given.model.vocab_size)) if named else given).tokenizer
    if tokenizer is None:
        display.note(f"tokenizer: {config.tokenizer or f'learning {config.model.vocab_size:,} ids from the data'}")
        tokenizer = make_tokenizer(corpus, config.model.vocab_size)
        config = _with_vocabulary(config, tokenizer.vocab_size)
    retina = retina or _retina(config, corpus, tokenizer, display)
    record = Record(config, 0, corpus.identity, None if retina is None else retina.digest)
    return Run(folder, record, corpus, tokenizer, retina, 0, source)


def _store_new(run: Run) -> None:
    run_folder.write_json(run.folder / run_folder.RECORD, run.record.to_json())  # First: it marks the folder as a run.
    run.tokenizer.save(run.folder / run_folder.TOKENIZER)
    if run.retina is not None:
        run.retina.save(run.folder / run_folder.RETINA)


def _resume(config: Config, folder: Path, done: int, display: Display) -> Run:
    stored = run_folder.read_record(folder)
    tokenizer = checkpoints.load_tokenizer(folder, done)
    config = _with_vocabulary(config, stored.config.model.vocab_size)  # An import's may be padded past its tokenizer's.
    if config.init_from is not None and stored.config.init_from is not None:
        config = run_folder.inherit(stored.config, config, folder)
    run_folder.check_resumable(stored.config, config, folder)
    _announce_backends(config, display)
    corpus = open_corpus(config, stored.data)
    display.note("\n".join([*corpus.describe(), f"resuming after step {done:,}"]))
    if not (path := folder / run_folder.RETINA).exists():
        rebuilt = _retina(config, corpus, tokenizer, display)
        if rebuilt is not None and rebuilt.digest == stored.retina:  # Another device may round its way to another.
            rebuilt.save(path)
    steps = 0 if run_folder.BUDGET.intersection(differences(stored.config, config)) else stored.steps
    record = Record(config, steps, corpus.identity, stored.retina)
    return Run(folder, record, corpus, tokenizer, _stored_retina(folder, stored, tokenizer), done, None)


def _store_resumed(run: Run, display: Display) -> None:
    before, steps = run_folder.read_record(run.folder).steps, run.record.steps
    if steps != before:
        # An extension that has saved nothing yet can be taken back.
        if steps <= run.done and not steps == run.done == checkpoints.load_record(run.folder, run.done).steps:
            raise HydraError(
                f"The run in {run.folder} is at step {run.done:,}, so it cannot be given a budget of {steps:,} steps. "
                "Give a larger one, or another --out."
            )
        display.note(f"the budget was {before:,} steps; the schedule now spans {steps:,}")
    run_folder.write_json(run.folder / run_folder.RECORD, run.record.to_json())
    for moved in checkpoint_folder.set_aside_after(run.folder, run.done):
        display.note(f"set aside as {moved}")


def _follow(folder: Path, record: Record, done: int, source: Path | None) -> Run:
    if not (folder / run_folder.RECORD).is_file() or run_folder.read_record(folder) != record:
        raise HydraError(f"This host does not see the first host's {folder}. Give --out a folder that all hosts share.")
    tokenizer = Tokenizer.load(folder / run_folder.TOKENIZER)
    corpus = open_corpus(record.config, record.data)
    return Run(folder, record, corpus, tokenizer, _stored_retina(folder, record, tokenizer), done, source)


def _stored_retina(folder: Path, record: Record, tokenizer: Tokenizer) -> htm.Retina | None:
    if record.config.no_htm:
        return None
    path = folder / run_folder.RETINA
    retina = htm.Retina.load(path, tokenizer=tokenizer) if path.exists() else None
    if retina is None or retina.digest != record.retina:
        raise HydraError(f"{path} is missing, or is not the retina that this run learnt from. Restore the run's own.")
    return retina


def _with_vocabulary(config: Config, size: int) -> Config:
    """A named tokenizer overrules `--model.vocab-size`."""
    if config.tokenizer is None:
        return config
    return dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=size))


def _retina(config: Config, corpus: Corpus, tokenizer: Tokenizer, display: Display) -> htm.Retina | None:
    if config.no_htm:
        return None
    began = time.perf_counter()
    retina = htm.retina_for(corpus, tokenizer, config.htm.retina, vocab_size=config.model.vocab_size)
    display.note(f"retina: {len(retina.fingerprints):,} fingerprints, ready in {time.perf_counter() - began:.1f} s")
    return retina
