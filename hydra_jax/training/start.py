"""Beginning or resuming a run. The first host builds and checks what the folder holds, and the others read it."""

import dataclasses
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hydra_jax import htm, model
from hydra_jax.base.errors import HydraError
from hydra_jax.config import Config, differences, from_dict
from hydra_jax.config.checks import flag
from hydra_jax.config.earlier import DEFAULTS, with_defaults_of
from hydra_jax.data import Corpus, Tokenizer, make_tokenizer, open_corpus
from hydra_jax.data.chat import markup_of
from hydra_jax.data.validation import scored_digest
from hydra_jax.htm.switch import htm_of
from hydra_jax.reporting.display import Display, backend_lines
from hydra_jax.runtime.hosts import Hosts
from hydra_jax.runtime.sharding import Placement
from hydra_jax.storage import checkpoint_folder, checkpoints, run_folder
from hydra_jax.storage.run_folder import Record
from hydra_jax.training import budget, fine_tuning, growth, init_from, own_parts, precision
from hydra_jax.training.step import TrainState, initial_state, state_shapes
from pallas_kernels.backends import Choice

if TYPE_CHECKING:
    from hydra_jax.inference.tasks import Suite


class Run(NamedTuple):
    folder: Path
    record: Record
    corpus: Corpus
    tokenizer: Tokenizer
    retina: htm.Retina | None
    done: int
    source: Path | None
    """The checkpoint, import or export whose weights a new run starts from."""
    tasks: "Suite | None" = None
    """Those of `--tasks`, on the first host."""

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def is_fine_tuning(self) -> bool:
        return fine_tuning.applies(self.config, self.corpus)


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
        tasks = _load_tasks(config, display)
        done = checkpoint_folder.newest_whole(folder)
        checkpoint_folder.clear_partials(folder)
        if done is None:
            run = _begin(config, folder, placement.devices, display, holds)
        else:
            run = _resume(config, folder, done, placement.devices, display)
        run = own_parts.checked(run)
        if config.apply_chat_template:
            markup_of(run.tokenizer)
    stored, done, source = hosts.exchange(run and [run.record.to_json(), run.done, run.source and str(run.source)])[0]
    record = own_parts.with_code(Record.from_json(stored, folder), config)
    if not record.steps:  # The budget is new. One in seconds is timed on the whole mesh.
        record = dataclasses.replace(record, steps=budget.steps_for(record.config, placement, hosts))
    if run is not None:
        run = run._replace(record=record, tasks=tasks)
        _store_resumed(run, display) if done else _store_new(run)
        if not run.is_fine_tuning:  # Its tables come with the model, and it repeats its data by design.
            budget.warn_if_tables_see_repeats(run.config, run.corpus, run.tokenizer, record.steps)
    hosts.barrier()
    run = run or _follow(folder, record, done, source and Path(source))
    hosts.barrier()
    return run


def starting_state(run: Run, placement: Placement) -> tuple[TrainState, htm.HtmState | None]:
    """The weights, the optimizer and the stored pooler, if any, before the run's next step, on the mesh."""
    config = run.config
    if run.done:
        state = TrainState(**checkpoints.load(run.folder, run.done, state_shapes(config, placement).parts()))
        return state, checkpoints.load_memory(run.folder, run.done, config, placement)
    state = initial_state(config, placement, silent_memories=run.source is not None)
    if run.source is None:
        return state, None
    weights, memory = init_from.load(run.source, config, state.weights, run.retina, placement)
    return state._replace(weights=weights), memory


def new_memory(run: Run, placement: Placement) -> htm.HtmState | None:
    """An untrained pooler. Fine-tuning begins with an export's own codes, so that it predicts as the export does."""
    memory = htm_of(run.config).initial_state(run.retina and run.retina.fingerprints, run.config.seed)
    if memory and run.retina and run.source and run.is_fine_tuning:
        codes = init_from.read_model_folder(run.source, run.config).codes
        memory = memory if codes is None else growth.grown_memory(memory, codes, run.retina)
    return placement.put(memory)


def backends(config: Config, devices: int = 1) -> dict[str, Choice]:
    """What each op of the step runs on, and why. It raises if a named backend cannot run."""
    choices = model.backends(config.model, config.backend, config.dtype, config.memories)
    return choices | htm_of(config).backends(training=True) | precision.fp8_backends(config, devices)


def _announce_backends(config: Config, devices: int, display: Display, said: Sequence[str] = ()) -> list[str]:
    lines = [line for line in backend_lines(backends(config, devices)) if line not in said]
    for line in lines:
        display.note(line)
    return lines


def _load_tasks(config: Config, display: Display) -> "Suite | None":
    """Comes first, so that a wrong name or data that is out of reach costs nothing."""
    if not config.task_names:
        return None
    from hydra_jax.inference.tasks import Suite

    display.note(f"tasks: loading {', '.join(config.task_names)}")
    with redirect_stdout(sys.stderr):
        return Suite(config.task_names, include_path=config.include_path, limit=config.task_limit)


def _begin(config: Config, folder: Path, devices: int, display: Display, holds: ExitStack) -> Run:
    source = None if config.init_from is None else init_from.open_source(config, folder, holds)
    if source is not None:
        shown = config.init_from if "://" in str(config.init_from) else source.path
        display.note(f"starting from {shown}, with its model shape and tokenizer")
        if taken := _changes(config, source.config):
            display.note(f"in place of the preset's values, it brings {taken}")
        config = source.config
    said = _announce_backends(config, devices, display)
    corpus = open_corpus(config, None, source.tokenizer if source else None)
    display.note("\n".join(corpus.describe()))
    tokenizer, retina = (source.tokenizer_for(corpus), source.retina) if source else (None, None)
    if tokenizer is None:
        tokenizer = _new_tokenizer(config, corpus, display)
        if _has_own_tokenizer(config, corpus):
            config = growth.with_vocabulary(config, tokenizer.vocab_size)
    if corpus.has_conversations and tokenizer.markup is None:
        tokenizer = tokenizer.with_roles()
        config = growth.with_vocabulary(config, max(config.model.vocab_size, tokenizer.vocab_size))
        retina = retina and growth.grown_retina(retina, config.model.vocab_size, tokenizer)
        display.note("the tokenizer gains role markers")
    _announce_backends(config, devices, display, said)  # The head's depends on the size that the vocabulary now has.
    if fine_tuning.applies(config, corpus):
        asked, config = config, fine_tuning.with_defaults(config, corpus, tokenizer)
        if chosen := _changes(asked, config):
            display.note(f"for fine-tuning, it takes {chosen}")
    retina = retina or _retina(config, corpus, tokenizer, display)
    scored = scored_digest(corpus.validation(config.val_bytes), tokenizer, config.length)
    record = Record(config, 0, corpus.identity, retina.digest if retina else None, scored=scored)
    return Run(folder, record, corpus, tokenizer, retina, 0, source.path if source else None)


def _new_tokenizer(config: Config, corpus: Corpus, display: Display) -> Tokenizer:
    size = config.model.vocab_size
    origin = "stored with the data" if corpus.tokenizer is not None else f"learning {size:,} ids from the data"
    display.note(f"tokenizer: {config.tokenizer or origin}")
    return make_tokenizer(corpus, size)


def _store_new(run: Run) -> None:
    run_folder.write_json(run.folder / run_folder.RECORD, run.record.to_json())  # First: it marks the folder as a run.
    run.tokenizer.save(run.folder / run_folder.TOKENIZER)
    if run.retina is not None:
        run.retina.save(run.folder / run_folder.RETINA)


def check_resumes(config: Config, stored: Record, tokenizer: Tokenizer | None, least_steps: int = 0) -> None:
    """Refuses settings, data or a budget with which a mirror's run cannot go on. One in seconds is timed only later."""
    config = _resuming(config, stored, open_corpus(config, stored.data, tokenizer), None, Display(quiet=True))
    is_new = config.seconds is None and run_folder.BUDGET.intersection(differences(stored.config, config))
    if is_new and (steps := budget.counted_steps(config)) < least_steps:
        raise HydraError(f"That run has gone further: give a budget of at least {least_steps:,} steps, not {steps:,}.")


def _resuming(config: Config, stored: Record, corpus: Corpus, folder: Path | None, display: Display) -> Config:
    """`config` with what the stored run has settled since it began."""
    size, is_tuning = stored.config.model.vocab_size, fine_tuning.applies(stored.config, corpus)
    if _has_own_tokenizer(config, corpus) or (is_tuning and growth.can_grow_to(config, size)):
        config = growth.with_vocabulary(config, size)  # It may be padded past the tokenizer's.
    if is_tuning:
        config = fine_tuning.with_stored_defaults(config, stored.config)
    if stored.defaults < DEFAULTS:
        asked, config = config, with_defaults_of(stored.defaults, config, stored.config)
        if kept := _changes(asked, config):
            display.note(f"the run keeps the defaults that it began with: {kept}")
    if config.init_from is not None and stored.config.init_from is not None:
        config = run_folder.inherit(stored.config, config, folder or Path("it"))
    run_folder.check_resumable(stored.config, config, folder)
    return config


def _changes(asked: Config, config: Config) -> str:
    return ", ".join(f"{flag(name)} {value}" for name, (_, value) in differences(asked, config).items())


def _resume(config: Config, folder: Path, done: int, devices: int, display: Display) -> Run:
    stored = run_folder.read_record(folder)
    tokenizer = checkpoints.load_tokenizer(folder, done)
    corpus = open_corpus(config, stored.data, tokenizer)
    config = _resuming(config, stored, corpus, folder, display)
    _announce_backends(config, devices, display)
    display.note("\n".join([*corpus.describe(), f"resuming after step {done:,}"]))
    if not (path := folder / run_folder.RETINA).exists():
        rebuilt = _retina(config, corpus, tokenizer, display)
        if rebuilt is not None and rebuilt.digest == stored.retina:  # Another device may round its way to another.
            rebuilt.save(path)
    steps = 0 if run_folder.BUDGET.intersection(differences(stored.config, config)) else stored.steps
    record = Record(config, steps, corpus.identity, stored.retina, stored.defaults, scored=stored.scored)
    return Run(folder, record, corpus, tokenizer, init_from.stored_retina(folder, stored, tokenizer), done, None)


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
    corpus = open_corpus(record.config, record.data, tokenizer)
    return Run(folder, record, corpus, tokenizer, init_from.stored_retina(folder, record, tokenizer), done, source)


def _has_own_tokenizer(config: Config, corpus: Corpus) -> bool:
    """Whether one is named or stored with the data. Its size then overrules `--model.vocab-size`."""
    return config.tokenizer is not None or corpus.tokenizer is not None


def _retina(config: Config, corpus: Corpus, tokenizer: Tokenizer, display: Display) -> htm.Retina | None:
    began = time.perf_counter()
    if retina := htm_of(config).make_retina(corpus, tokenizer):
        display.note(f"retina: {len(retina.fingerprints):,} fingerprints, ready in {time.perf_counter() - began:.1f} s")
    return retina
