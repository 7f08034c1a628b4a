"""Trains and scores the race's runs. Each arm has a process of its own, so that all can compile at once."""

import contextlib
import dataclasses
import io
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from experiments import timed_run
from experiments.race_arms import BACKBONE_EXPORT
from experiments.results import Results
from hydra_jax import Config
from hydra_jax.model.abstract import abstract_model
from hydra_jax.runtime import compilation
from hydra_jax.training.validation import validate


class Runs(contextlib.ExitStack):
    """The runs of `arms`, of which only those missing from `results` are trained. A pass has `tokens`."""

    def __init__(self, arms: dict[str, Config], tokens: int, results: Results) -> None:
        super().__init__()
        self.arms, self._tokens, self._results = arms, tokens, results
        self._workers, self._ready, self._adding = {}, set(), threading.Lock()
        for name in arms:
            spawn = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
            self._workers[name] = self.enter_context(ProcessPoolExecutor(1, spawn, compilation.enable_cache))

    def together(self, work) -> dict:
        """`work(name)` for all arms at once. They share the device, so their seconds mean nothing."""
        with ThreadPoolExecutor(len(self.arms)) as threads:
            return dict(zip(self.arms, threads.map(work, self.arms), strict=True))

    def __call__(self, phase: str, name: str, learning_rate: float, seed: int, share: float) -> dict:
        """A whole schedule on `share` of a pass. Outside tuning, the device and the cores do nothing else."""
        key = {"phase": phase, "arm": name, "learning_rate": learning_rate, "seed": seed, "share": share}
        if not self._results.find(**key):
            if phase != "tuning":
                self.together(self._compile)
            figures = self._train(name, learning_rate, seed, share)
            with self._adding:
                self._results.add(key | figures)
        return self._results.find(**key)[0]

    def _compile(self, name: str) -> None:
        if name not in self._ready:
            self._train(name, self.arms[name].optimizer.learning_rate, 0, 0.0)

    def _train(self, name: str, learning_rate: float, seed: int, share: float) -> dict[str, float]:
        config = timed_run.for_tokens(self.arms[name], share * self._tokens, seed)
        figures = self._workers[name].submit(train_and_score, config, learning_rate, name == BACKBONE_EXPORT).result()
        self._ready.add(name)
        return figures


def train_and_score(config: Config, learning_rate: float, backbone_only: bool) -> dict[str, float]:
    """The figures of `timed_run.train`, and the validation text's `bpb`."""
    with contextlib.redirect_stderr(io.StringIO()):  # The arms' progress would be interleaved.
        job, weights, codes, figures = timed_run.train(config, learning_rate / config.optimizer.learning_rate)
    if backbone_only:
        config, codes = dataclasses.replace(config, no_htm=True), None
        weights = {name: weights[name] for name in abstract_model(config).shapes}
    documents = job.run.corpus.validation(config.val_bytes)
    return figures | {"bpb": validate(config, weights, codes, job.run.tokenizer, documents, job.placement).bpb}
