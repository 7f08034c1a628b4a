"""`--matmul fp8`, from the flag to a resumed run."""

import dataclasses
import re
import shutil

import jax
import numpy as np
import pytest
from micro_run import MICRO_MODEL, exact_metrics, load_state, micro_config
from test_train_step import random_batch

import hydra_jax
from hydra_jax.base.errors import HydraError
from hydra_jax.config import from_dict
from hydra_jax.data import open_corpus
from hydra_jax.model.abstract import weights_of
from hydra_jax.runtime.sharding import Placement
from hydra_jax.storage import run_folder
from hydra_jax.training import dry_run, precision
from hydra_jax.training.step import compile_step, initial_state, trace_step
from hydra_jax.training.validation import validate
from pallas_kernels import backends


def test_fp8_needs_bfloat16_and_no_earlier_run_has_it():
    with pytest.raises(HydraError, match="--matmul fp8 needs --dtype bfloat16, not float32"):
        hydra_jax.preset("tiny", matmul="fp8")
    stored = dataclasses.asdict(hydra_jax.preset("base", matmul="fp8"))
    assert from_dict(stored).matmul == "fp8"
    del stored["matmul"]
    assert from_dict(stored).matmul == "bfloat16"


def test_a_resume_must_keep_the_format(tmp_path):
    with pytest.raises(HydraError, match="--matmul was fp8, is bfloat16"):
        run_folder.check_resumable(hydra_jax.preset("base", matmul="fp8"), hydra_jax.preset("base"), tmp_path)


@pytest.mark.gpu
def test_a_run_learns_resumes_bit_for_bit_and_validates_in_bfloat16(micro_corpus, tmp_path):
    config = micro_config(micro_corpus, tmp_path, dtype="bfloat16", matmul="fp8", no_htm=True, steps=10)
    summary = hydra_jax.train(config)
    unbroken, metrics = load_state(config, 10), exact_metrics(tmp_path)
    losses = [line["loss"] for line in metrics if "loss" in line]
    assert losses[-1] < 0.7 * losses[0]

    shutil.rmtree(tmp_path / "checkpoints/10")
    plain = dataclasses.replace(config, matmul="bfloat16")
    with pytest.raises(HydraError, match="--matmul was fp8, is bfloat16"):
        hydra_jax.train(plain)
    hydra_jax.train(config)
    jax.tree.map(np.testing.assert_array_equal, load_state(config, 10), unbroken)
    assert exact_metrics(tmp_path) == metrics

    model, texts = hydra_jax.load(tmp_path), open_corpus(config).validation(config.val_bytes)
    assert validate(plain, weights_of(model.module), None, model.tokenizer, texts).bpb == summary.val_bpb


def hybrid(**changes):
    """The least model that the FP8 kernels take, with every memory, and with passes and chunks to add up."""
    model = dataclasses.replace(MICRO_MODEL, vocab_size=512, width=128, mlp_width=256, layers=2, pattern="MA")
    settings = {"length": 64, "batch": 16, "loss_chunk": 128, "remat": "block", "dtype": "bfloat16", "matmul": "fp8"}
    return micro_config("", "", model=model, **settings | changes)


@pytest.mark.gpu
def test_steps_on_the_kernels_repeat_bit_for_bit_and_learn():
    config = hybrid(micro_batch=4, no_htm=True)
    step, batch, start = compile_step(config), random_batch(config), jax.device_get(initial_state(config))

    def train(state, steps):
        state, losses = jax.device_put(state), []
        for _ in range(steps):
            state, metrics = step(state, batch, None, np.float32(0.3))
            losses.append(metrics["loss"])
        return jax.device_get((state, losses))

    unbroken, losses = train(start, 12)
    assert losses[-1] < 0.7 * losses[0]
    jax.tree.map(np.testing.assert_array_equal, train(train(start, 5)[0], 7)[0], unbroken)


def test_a_hybrid_with_its_memories_takes_the_fp8_kernels_on_a_mesh():
    config = hybrid()
    with backends.assuming("H200", (9, 0)):
        program = str(trace_step(config, Placement.abstract((2, 2))).jaxpr)
        assert {choice.name for choice in precision.fp8_backends(config, 4).values()} == {"pallas"}
        assert {choice.name for choice in precision.fp8_backends(config, 16).values()} == {"xla"}  # 64 tokens each.
    for kernel in ("fp8_head", "fp8_head_again", "fp8_up_swiglu", "fp8_gate_gradient", "round_both_ways"):
        assert re.search(rf"{kernel}\b", program)


def test_a_dry_run_names_the_emulation_and_counts_less_memory_kept():
    config = micro_config("", "", dtype="bfloat16", no_htm=True, mesh="1xH100", backend="xla", length=256)
    plain, fp8 = (dry_run.plan(dataclasses.replace(config, matmul=matmul)) for matmul in ("bfloat16", "fp8"))
    assert fp8.backends == plain.backends | {"FP8 head": "xla", "FP8 MLP": "xla"}
    assert fp8.memory_per_device_gib["activations"] < plain.memory_per_device_gib["activations"]
