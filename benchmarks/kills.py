"""Kills a small mirrored run at random moments, and reports whether any bit of its result changed.

    python benchmarks/kills.py --kills 200

The yardstick is the same run, left alone. Each start gets SIGKILL a random time after a random cue: its launch, its
first step, a save, a copy to the mirror or a fetch from it. Some kills take the run's folder with them. Every line that
a start logs is compared, and at the end of a run the weights, the optimizer, the memories and the data's position, both
in its folder and in its mirror. Then the next run begins. It needs Linux, and exits with 1 if anything differs.
It trains on the CPU, unless JAX_PLATFORMS names another device.
"""

import argparse
import contextlib
import gc
import hashlib
import importlib
import json
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import numpy as np
from jax.experimental import serialize_executable

import hydra_jax
from hydra_jax.htm import PoolerConfig, RetinaConfig
from hydra_jax.storage import checkpoints, model_path, run_folder
from hydra_jax.training import trainer
from hydra_jax.training.step import compile_step, state_shapes

STEPS = 180
POLL_SECONDS = 0.002
STUCK_SECONDS = 900
MEASURED = {"tokens_per_s", "mfu", "data_wait", "peak_memory_gib", "seconds_to_first_step"}


def small_run(folder):
    """It has every kind of memory, and its saves fall inside the HTM's periods."""
    retina = RetinaConfig(side=12, density=0.1, snippet=8, dimensions=16, updates=2, batch=64)
    return hydra_jax.preset(
        "tiny",
        data=str(folder / "text.jsonl"),
        out=str(folder / "run"),
        mirror=(folder / "mirror").as_uri(),
        steps=STEPS,
        length=32,
        batch=4,
        streams=2,
        log_every=1,
        val_every=90,
        checkpoint_every=6,
        keep_checkpoints=2,
        model=hydra_jax.ModelConfig(vocab_size=288, width=16, layers=1, mlp_width=16, head_size=16, state_size=8),
        memory=hydra_jax.MemoryConfig(table_rows=96, pointer_window=24, capacity=600),
        htm=hydra_jax.HtmConfig(cells=8, period=8, pooler=PoolerConfig(groups=8, columns=32), retina=retina),
    )


def write_text(path):
    rng, words = random.Random(0), __doc__.split()
    starts = (rng.randrange(len(words)) for _ in range(400))
    path.write_text("".join(json.dumps({"text": " ".join((2 * words)[at : at + 30])}) + "\n" for at in starts))


def stored_step(path):
    """In place of `lower_step`. Tracing would take half of each start, only to find it in the compile cache."""

    def lower_step(config, placement):
        if path.exists():
            return lambda: serialize_executable.deserialize_and_load(*pickle.loads(path.read_bytes()))
        compiled = compile_step(config, placement)
        path.write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
        return lambda: compiled

    return lower_step


def digest(folder, config):
    """Of everything in the last checkpoint that the next step would depend on."""
    model_path.locate(folder / "checkpoints" / str(STEPS))  # It checks the checksums.
    state = checkpoints.load(folder, STEPS, state_shapes(config).parts())
    memory = checkpoints.memory_items(checkpoints.load_memory(folder, STEPS, config))
    found = hashlib.sha256(json.dumps(checkpoints.load_position(folder, STEPS), sort_keys=True).encode())
    for leaf in jax.tree.leaves((state, memory)):
        found.update(np.asarray(leaf).tobytes())
    return found.hexdigest()


def exact_lines(folder):
    """The whole lines of a run's metrics, without what depends on the clock."""
    path = folder / run_folder.METRICS
    lines = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else []
    return [{key: value for key, value in line.items() if key not in MEASURED} for line in lines]


class Start:
    """One start of the run. It is forked, which spares it the imports: this process never starts JAX's backend."""

    def __init__(self, folder):
        self.folder, self.run, self.mirror = folder, folder / "run", folder / "mirror"
        fork = multiprocessing.get_context("fork")
        self._logged, self._process = fork.RawValue("i", 0), fork.Process(target=self._train)
        self._leftovers = self._partials() | self._half_copies()
        self._process.start()
        self.began = time.perf_counter()

    def _train(self):
        os.dup2(os.open(self.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        config = small_run(self.folder)
        trainer.lower_step = stored_step(self.folder / "step")
        trainer.train(config, None, lambda line: setattr(self._logged, "value", line["step"]))
        self._logged.value = -1
        (self.folder / "digests").write_text(json.dumps([digest(place, config) for place in (self.run, self.mirror)]))

    def _partials(self):
        return set(self.run.glob("checkpoints/.partial-*"))

    def _half_copies(self):
        return {copy for copy in self.mirror.glob("checkpoints/*") if not (copy / "checksums.json").exists()}

    def is_in(self, phase):
        """By what is on the disk. A save includes its pruning, and so does a copy."""
        if phase == "starting":
            return self._logged.value == 0
        if phase == "stepping":
            return self._logged.value > 0
        if phase == "mirroring":
            return bool(self._half_copies() - self._leftovers)
        names = [path.name for path in self._partials() - self._leftovers]
        return any(name.endswith("-0") == (phase == "fetching") for name in names)

    def wait_until(self, is_reached):
        """False if the training ends first."""
        while self._process.is_alive() and self._logged.value >= 0:
            if is_reached():
                return True
            if time.perf_counter() - self.began > STUCK_SECONDS:
                self._process.kill()
            time.sleep(POLL_SECONDS)
        return False

    def kill(self, *, with_worker):
        """Returns the phases that the kill cut short."""
        workers = []
        for task in Path(f"/proc/{self._process.pid}/task").iterdir() if with_worker else ():
            with contextlib.suppress(OSError):
                workers += map(int, (task / "children").read_text().split())
        for process in (self._process.pid, *workers):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        phases = [phase for phase in ("fetching", "saving", "mirroring") if self.is_in(phase)]
        self._process.join()
        return " and ".join(phases) or ("starting" if self.is_in("starting") else "stepping")

    def result(self):
        self._process.join(STUCK_SECONDS)
        if self._process.exitcode != 0:
            self._process.kill()
            sys.exit(f"A start failed that was not killed:\n{(self.folder / 'log').read_text()}")
        found = json.loads((self.folder / "digests").read_text()), exact_lines(self.run), exact_lines(self.mirror)
        for place in (self.run, self.mirror):
            shutil.rmtree(place)
        return found


def time_phases(start):
    """The median seconds of each phase, in a run that is left alone."""
    since, spans = {}, {phase: [] for phase in ("starting", "saving", "mirroring")}

    def watch():
        for phase, found in spans.items():
            if start.is_in(phase):
                since.setdefault(phase, time.perf_counter())
            elif phase in since:
                found.append(time.perf_counter() - since.pop(phase))

    start.wait_until(watch)
    usual = {phase: float(np.median(found or [0])) for phase, found in spans.items()}
    return usual | {"stepping": 4 * usual["saving"], "fetching": usual["mirroring"]}


def kill_often(folder, kills, rng):
    write_text(folder / "text.jsonl")
    wanted = Start(folder).result()  # It also fills the compile cache.
    seconds = time_phases(again := Start(folder))
    changed, phases, counts = int(again.result() != wanted), Counter(), Counter()
    while True:
        fetches = not (folder / "run").exists() and any(folder.glob("mirror/checkpoints/*/checksums.json"))
        odds = {"starting": 1, "stepping": 2, "saving": 3, "mirroring": 4, "fetching": 6 * fetches}
        (cue,), start = rng.choices(list(odds), list(odds.values())), Start(folder)
        # The wait for a fetch ends at the first step, in case it was too quick to be seen.
        is_cued = phases.total() < kills and start.wait_until(
            lambda cue=cue, start=start: start.is_in(cue) or (cue == "fetching" and start.is_in("stepping"))
        )
        moment = time.perf_counter() + rng.uniform(0, 1.3 * seconds[cue])
        if is_cued and start.wait_until(lambda moment=moment: time.perf_counter() >= moment):
            loss = rng.choice(["the run's process", "every process", "every process and the folder"])
            phases[phase := start.kill(with_worker=loss != "the run's process")] += 1
            counts[f"kills of {loss}"] += 1
            lines = exact_lines(start.run)
            is_same = lines == wanted[1][: len(lines)]
            if loss.endswith("folder"):
                shutil.rmtree(start.run, ignore_errors=True)
            event = f"kill {phases.total()}: {loss}, while {phase}, with {len(lines)} lines logged"
        else:
            is_same, event = start.result() == wanted, "a run has finished"
            counts["runs finished"] += 1
        changed += not is_same
        print(event, "" if is_same else "CHANGED", file=sys.stderr, flush=True)
        if phases.total() == kills and not start.mirror.exists():
            totals = {"kills": kills, **dict(sorted(counts.items()))}
            return totals | {f"while {phase}": count for phase, count in phases.most_common()} | {"changed": changed}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the cues and the delays")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for late in ("grain", "matplotlib.figure", "pandas"):  # Each start would import them.
        with contextlib.suppress(ImportError):
            importlib.import_module(late)
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = str(Path(folder, "cache"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        report = kill_often(Path(folder), options.kills, random.Random(options.seed))
    report["CPU seconds of the starts"] = round(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))
    verdict = "Bits changed." if report["changed"] else "No bit changed."
    print(json.dumps(report) if options.json else "\n".join([*(f"{k:<40}{v:>6}" for k, v in report.items()), verdict]))
    sys.exit(bool(report["changed"]))


if __name__ == "__main__":
    main()
