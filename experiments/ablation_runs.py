"""Trains and scores one run of the ablation at a time."""

import contextlib
import dataclasses
import math
from unittest import mock

import jax
import numpy as np

from experiments import ngram_cache, recall_tasks, timed_run
from experiments.ablation_arms import NGRAM_CACHE
from hydra_jax import data
from hydra_jax.model.abstract import abstract_model, assemble
from hydra_jax.runtime.compilation import REPEATABLE
from hydra_jax.training import feed
from hydra_jax.training.validation import LOSS_CHUNK


class Runner:
    """Call it with an arm's name, a learning rate, a seed, a share of one pass and whether to test recall."""

    def __init__(self, setup, arms, corpus):
        config, self.arms, self.source = setup.config, arms, corpus.config.data
        self.tokenizer = data.make_tokenizer(corpus, config.model.vocab_size)
        self.tokens = timed_run.count_tokens(corpus, config.model.vocab_size, setup.train_bytes)
        documents, shape = corpus.validation(config.val_bytes), {"rows": config.batch, "length": config.length}
        self.validation = np.concatenate(list(data.validation_batches(documents, self.tokenizer, **shape)))
        text, ordinary = self.validation[:, 1:].ravel(), np.flatnonzero(self.tokenizer.token_bytes)
        self.probes = recall_tasks.make_probes(text, ordinary, self.tokenizer.bos_id, setup.distances, setup.probe_rows)

    def __call__(self, name, learning_rate, seed, share, probe):
        config = timed_run.for_tokens(dataclasses.replace(self.arms[name], data=self.source), share * self.tokens, seed)
        cache = name == NGRAM_CACHE and ngram_cache.NgramCache(config.htm.voters * config.htm.cells)
        # The cache replaces the HTM in the feed. If its votes only replaced the HTM's, both would take time.
        with mock.patch.object(feed, "htm_of", lambda _: cache) if cache else contextlib.nullcontext():
            trained = timed_run.train(config, learning_rate / config.optimizer.learning_rate)
        graph, bos = abstract_model(config, config.dtype, config.backend).graph, self.tokenizer.bos_id
        model = assemble(graph, *jax.device_put((trained.weights, trained.codes), jax.devices()[0]))

        def apply(program, rows):
            parts = np.array_split(rows, math.ceil(len(rows) / config.batch))
            batches = [data.TokenBatch.of_text(part, bos) for part in parts]
            recalls = (ngram_cache.recall(batch, cache.votes) if cache else None for batch in batches)
            return np.concatenate([program(model, *inputs) for inputs in zip(batches, recalls, strict=True)])

        losses, targets = apply(_losses, self.validation), self.validation[:, 1:]
        scored, sizes = targets != bos, self.tokenizer.token_bytes[targets]
        repeats = repeated_bigrams(self.validation, bos) & scored
        subsets = {"bpb": scored, "bpb_repeated": repeats, "bpb_new": scored & ~repeats}
        probe_rows = self.probes.tokens.reshape(-1, self.probes.tokens.shape[-1])
        return {
            **trained.figures,
            **{key: losses[part].sum(dtype=float) / math.log(2) / sizes[part].sum() for key, part in subsets.items()},
            "repeated_share": repeats.sum() / scored.sum(),
            **(recall_tasks.accuracies(self.probes, apply(_guesses, probe_rows)) if probe else {}),
        }


@jax.jit(compiler_options=REPEATABLE)
def _losses(model, batch, recalled):
    output = model.forward(batch, recalled=recalled)
    return model.token_losses(output.features, output.mixture, batch.targets, chunk=LOSS_CHUNK)


@jax.jit(compiler_options=REPEATABLE)
def _guesses(model, batch, recalled):
    """The most likely tokens at the end of each row."""
    output = model.forward(batch, recalled=recalled)
    ends = jax.tree.map(lambda x: x[:, -recall_tasks.SPAN :], (output.features, output.mixture))
    return model.logits(*ends).argmax(-1)


def repeated_bigrams(rows, bos):
    """Whether each target has already followed the same token, in its document and row."""
    inputs, targets = rows[:, :-1], rows[:, 1:]
    documents = np.cumsum((inputs == bos) | (np.arange(inputs.shape[1]) == 0))
    _, firsts = np.unique(np.stack([documents, inputs.ravel(), targets.ravel()], 1), axis=0, return_index=True)
    return np.isin(np.arange(inputs.size), firsts, invert=True).reshape(inputs.shape)
