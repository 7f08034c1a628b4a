"""Trains and scores one run of the ablation at a time, from data and programs that are prepared once."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import ablation_ngram, recall_tasks
from benchmarks.ablation_programs import RECIPE, Programs, lower_programs
from hydra_jax import data, htm
from hydra_jax.runtime.compilation import REPEATABLE
from hydra_jax.training.optimizer import schedule


class Batch(NamedTuple):
    tokens: jax.Array


class Runner:
    """Call it with an arm's name, a learning rate, a seed, a share of one pass and whether to test recall."""

    def __init__(self, setup, arms, corpus):
        self.setup, self.arms = setup, arms
        self.tokenizer = data.make_tokenizer(corpus, setup.model.vocab_size)
        self.bos = self.tokenizer.bos_id
        self.validation = self._pack(corpus.validation(setup.val_bytes))
        self.repeats = repeated_bigrams(self.validation, self.bos)
        ordinary = np.flatnonzero(self.tokenizer.token_bytes)
        text = self.validation[:, 1:].ravel()
        self.probes = recall_tasks.make_probes(text, ordinary, self.bos, setup.distances, setup.probe_rows)
        self.probe_rows = self.probes.tokens.reshape(-1, self.probes.tokens.shape[-1])
        # Other processes stretch a CPU run's wall time, but not its own CPU time.
        self.clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter

        # XLA compiles outside the interpreter's lock, so the programs, the text and the retinas are made side by side.
        with ThreadPoolExecutor() as pool:
            training = pool.submit(lambda: self._pack(corpus.sample(setup.train_bytes)))
            retinas = {
                name: pool.submit(htm.retina_for, corpus, self.tokenizer, arm.memory.retina, progress=False)
                for name, arm in arms.items()
                if arm.memory and not arm.ngram
            }
            programs = {}
            for model, branch in dict.fromkeys(map(self._shape, arms.values())):
                lowered = lower_programs(setup, model, branch, self.bos, self.validation, self.probe_rows)
                programs[model, branch] = [pool.submit(program.compile, REPEATABLE) for program in lowered]
        self.training = training.result()
        self.fingerprints = {name: jax.device_put(retina.result().fingerprints) for name, retina in retinas.items()}
        self.programs = {shape: Programs(*(job.result() for job in jobs)) for shape, jobs in programs.items()}

    def __call__(self, name, learning_rate, seed, share, probe):
        programs = self.programs[self._shape(self.arms[name])]
        shuffled = np.random.default_rng(seed).permutation(self.training)
        batches = shuffled.reshape(-1, self.setup.rows, self.setup.length + 1)
        batches = jax.device_put(list(batches[: max(1, round(share * len(batches)))]))
        # Two steps across the end of a pooler's period compile and load all that the timed ones use.
        self._train(name, programs, batches[:1] * 2, learning_rate, seed, self.setup.htm.period - 1)
        weights, memory, seconds = self._train(name, programs, batches, learning_rate, seed, 0)

        def apply(program, rows):
            return np.asarray(program(weights, rows, self._recall(self.arms[name], memory, rows)))

        losses = apply(programs.score, self.validation)
        targets = self.validation[:, 1:]
        scored, sizes = targets != self.bos, self.tokenizer.token_bytes[targets]
        subsets = {"bpb": scored, "bpb_repeated": self.repeats, "bpb_new": scored & ~self.repeats}
        return {
            "tokens": len(batches) * self.setup.rows * self.setup.length,
            "seconds": seconds,
            **{key: losses[part].sum(dtype=float) / math.log(2) / sizes[part].sum() for key, part in subsets.items()},
            "repeated_share": self.repeats.sum() / scored.sum(),
            **(recall_tasks.accuracies(self.probes, apply(programs.guess, self.probe_rows)) if probe else {}),
        }

    def _train(self, name, programs, batches, learning_rate, seed, first_step):
        """The final weights and pooler, and the seconds that the steps and their votes took."""
        arm, state, memory = self.arms[name], programs.initialize(np.int32(seed)), None
        if name in self.fingerprints:
            operands = arm.memory, htm.initial_state(arm.memory, self.fingerprints[name], seed), self.fingerprints[name]
            fed = htm.with_recall(map(Batch, batches), *operands, step=first_step, bos=self.bos)
            jax.block_until_ready(operands)
        else:
            fed = ((Batch(tokens), self._recall(arm, None, tokens), None) for tokens in batches)
        jax.block_until_ready((state, batches))
        began = self.clock()
        for step, (batch, recalled, memory) in enumerate(fed, 1):  # noqa: B007
            rate = np.float32(learning_rate * schedule(RECIPE, step, len(batches)))
            state = programs.step(state, batch.tokens, recalled, rate)
        jax.block_until_ready((state, memory))
        return state[0], memory, self.clock() - began

    def _recall(self, arm, memory, rows):
        if arm.memory is None:
            return None
        if arm.ngram:
            return ablation_ngram.recall(rows, self.bos, arm.memory.voters * arm.memory.cells)
        return htm.recall(arm.memory, memory.codes, rows[:, :-1], rows[:, :-1] == self.bos)

    def _shape(self, arm):
        """Every memory has the same readout, and so the same programs."""
        return arm.model, arm.memory and self.setup.htm

    def _pack(self, documents):
        shape = {"rows": self.setup.rows, "length": self.setup.length}
        return np.concatenate(list(data.validation_batches(documents, self.tokenizer, **shape)))


def repeated_bigrams(rows, bos):
    """Whether each target has already followed the same token, in its document and row."""
    inputs, targets = rows[:, :-1], rows[:, 1:]
    documents = np.cumsum((inputs == bos) | (np.arange(inputs.shape[1]) == 0))
    _, firsts = np.unique(np.stack([documents, inputs.ravel(), targets.ravel()], 1), axis=0, return_index=True)
    return np.isin(np.arange(inputs.size), firsts, invert=True).reshape(inputs.shape)
