"""A run small enough to train in every test that needs one."""

import dataclasses
import json
import random
from pathlib import Path
from unittest import mock

import hydra_jax
from hydra_jax.data.batches import ReadAhead
from hydra_jax.htm import PoolerConfig, RetinaConfig
from hydra_jax.storage import checkpoints
from hydra_jax.training.step import state_shapes

MICRO_MODEL = hydra_jax.ModelConfig(vocab_size=288, width=16, layers=1, mlp_width=16, head_size=16, state_size=8)
# With 4 rows a step, it recalls 3 steps at a time, so a period is cut into spans of 3, 3 and 2.
MICRO_HTM = hydra_jax.HtmConfig(
    cells=8,
    period=8,
    regions=12,
    pooler=PoolerConfig(groups=8, columns=32),
    retina=RetinaConfig(side=12, density=0.1, snippet=8, dimensions=16, updates=2, batch=64),
)
MICRO_MEMORY = hydra_jax.MemoryConfig(table_rows=96, pointer_window=24, capacity=600)
WORDS = ["the", "state", "carries", "what", "each", "token", "wrote", "and", "slowly", "forgets", "naïve", "記憶"]


def write_corpus(folder):
    """Documents in which the words follow each other in order, from a random start."""
    rng = random.Random(0)
    for name, count in (("train", 200), ("val", 8)):
        spans = [(rng.randrange(len(WORDS)), rng.randrange(3, 30)) for _ in range(count)]
        texts = [" ".join(WORDS[(start + i) % len(WORDS)] for i in range(size)) for start, size in spans]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return folder


def micro_config(corpus, out, **changes):
    settings = {"steps": 24, "length": 32, "batch": 4, "micro_batch": 2, "loss_chunk": 32, "streams": 2}
    settings |= {"log_every": 2, "val_every": 10, "checkpoint_every": 5, "model": MICRO_MODEL}
    settings |= {"optimizer": hydra_jax.OptimizerConfig(learning_rate=0.03), "memory": MICRO_MEMORY, "htm": MICRO_HTM}
    return hydra_jax.preset("tiny", data=str(corpus), out=str(out), **settings | changes)


def as_flags(config):
    def flags(fields, prefix):
        for name, value in fields.items():
            flag = f"--{prefix}{name.replace('_', '-')}"
            if isinstance(value, dict):
                yield from flags(value, f"{prefix}{name}.")
            elif isinstance(value, bool):
                if value != (prefix == "memory."):  # The memories' switches are on by default, and all others off.
                    yield flag if value else flag.replace(".", ".no-")
            elif value is not None:
                yield f"{flag}={value}"

    return list(flags(dataclasses.asdict(config), ""))


def saved_steps(config):
    """It fails on anything else in the checkpoints' folder, such as a part of one."""
    return sorted(int(path.name) for path in Path(config.out, "checkpoints").iterdir())


def load_state(config, step):
    """A checkpoint's weights and optimizer, and its HTM."""
    state = checkpoints.load(Path(config.out), step, state_shapes(config).parts())
    return state, checkpoints.load_memory(Path(config.out), step, config)


def before_batches(action):
    """A patch that calls `action(step)` as a run takes each step's batch."""

    def take(batches, real=ReadAhead.__next__):
        batch, position, waited = real(batches)
        action(position["step"])
        return batch, position, waited

    return mock.patch.object(ReadAhead, "__next__", take)


def read_metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def exact_metrics(folder):
    """The logged values that do not depend on the clock."""
    exact = ("step", "loss", "grad_norm", "learning_rate", "gate", "anomaly", "column_usage", "val_bpb")
    return [{key: line[key] for key in exact if key in line} for line in read_metrics(folder)]
