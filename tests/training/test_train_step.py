import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from micro_run import micro_config

import hydra_jax
from hydra_jax import htm
from hydra_jax.htm import lookahead
from hydra_jax.inference import generation
from hydra_jax.inference.sampling import Sampler
from hydra_jax.model.language_model import assemble, outline
from hydra_jax.runtime import compilation
from hydra_jax.runtime.sharding import ONE_DEVICE
from hydra_jax.training import synthetic, validation
from hydra_jax.training.step import compile_step, initial_state, trace_step
from pallas_kernels import backends


def random_batch(config, bos):
    rng = np.random.default_rng(0)
    tokens = np.minimum(rng.zipf(1.3, (config.batch, config.length + 1)), bos - 1).astype(np.int32)
    tokens[rng.random(tokens.shape) < 0.02] = bos
    return tokens


def codes_and_recall(config, tokens, bos):
    codes = htm.initial_state(config.htm, synthetic.fingerprints(config)).codes
    return codes, htm.recall(config.htm, codes, tokens[:, :-1], tokens[:, :-1] == bos)


def test_an_accumulated_step_takes_the_clipped_gradient_of_the_whole_batchs_mean():
    compilation.enable_cache()
    config = micro_config("", "")
    assert config.passes == 2
    bos = config.model.vocab_size - 1
    tokens = random_batch(config, bos)
    tokens[0, 5:] = bos  # The two passes now score different numbers of tokens.
    state = initial_state(config)
    state.weights["head"] *= 60  # Large enough for the gradient to be clipped.
    graph, _ = outline(config.model, config.htm)
    codes, recalled = codes_and_recall(config, tokens, bos)

    def mean_loss(weights):
        logits = assemble(graph, weights, codes)(tokens[:, :-1], tokens[:, :-1] == bos)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return jnp.mean(losses, where=tokens[:, 1:] != bos)

    loss, gradients = jax.device_get(jax.jit(jax.value_and_grad(mean_loss))(state.weights))
    norm = np.sqrt(sum(np.sum(leaf**2) for leaf in jax.tree.leaves(gradients)))
    assert norm > 1.5 * config.optimizer.clip_norm
    before = jax.tree.map(np.array, state.weights)
    model, scored = assemble(graph, state.weights, codes), tokens[:, 1:] != bos
    gate = jax.jit(lambda m: m.mixture(m.features(tokens[:, :-1], tokens[:, :-1] == bos)[0], recalled).gate)(model)
    means = [np.asarray(values)[scored].mean() for values in (gate, recalled.anomaly)]

    after, metrics = compile_step(config, bos)(state, tokens, recalled, np.float32(0))

    np.testing.assert_allclose(metrics, (loss, norm, *means), rtol=1e-5)
    momentum = optax.tree.get(after.optimizer, "trace")["blocks"][0]["mlp"]
    clipped = jax.tree.map(lambda gradient: gradient / norm, gradients["blocks"][0]["mlp"])
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), momentum, clipped)
    moments = optax.tree.get(after.optimizer.inner_states["other"], "mu")["readout"]
    for name, gradient in gradients["readout"].items():
        assert np.abs(gradient).max() > 1e-5, name
        np.testing.assert_allclose(moments[name] / (1 - config.optimizer.beta1), gradient / norm, atol=1e-6)
    jax.tree.map(np.testing.assert_array_equal, after.weights, before)  # The rate was zero.


@pytest.mark.parametrize(("scale", "loss_is_finite"), [(np.nan, False), (1e25, True)])
def test_a_step_that_is_not_finite_changes_nothing(scale, loss_is_finite):
    compilation.enable_cache()
    config = micro_config("", "")
    bos = config.model.vocab_size - 1
    step, tokens = compile_step(config, bos), random_batch(config, bos)
    inputs = tokens, codes_and_recall(config, tokens, bos)[1], np.float32(1)
    state, _ = step(initial_state(config), *inputs)  # So that the moments have something to lose.
    state.weights["head"] *= scale
    before = jax.tree.map(np.array, state)
    after, metrics = step(state, *inputs)
    assert (np.isfinite(metrics.loss), np.isfinite(metrics.grad_norm)) == (loss_is_finite, False)
    jax.tree.map(np.testing.assert_array_equal, after, before)


def assert_the_layers_share_the_fused_kernels(program):
    """Then depth costs no lowering time."""
    kernels = re.findall(r"custom_call @mosaic_gpu.*?((?:mamba3|up|down|branch|head)_\w+)_mosaic_gpu", program)
    assert {"mamba3_scalar_gradients", "down_swiglu_gradient", "branch_norm_gradients", "head_odds"} <= set(kernels)
    assert max(map(kernels.count, kernels)) <= 2


def test_the_base_step_lowers_for_cuda_on_the_pallas_kernels(monkeypatch):
    monkeypatch.setattr(backends, "compute_capability", lambda: (9, 0))
    config = hydra_jax.preset("base", backend="pallas")
    with jax.transfer_guard("disallow_explicit"):  # A start would wait here for the device to claim its memory.
        traced = trace_step(config, config.model.vocab_size - 1)
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert_the_layers_share_the_fused_kernels(program)
    assert program.count("tf.aliasing_output") == len(jax.tree.leaves(traced.out_info[0]))


def test_the_base_branch_lowers_for_cuda(monkeypatch):
    monkeypatch.setattr(backends, "compute_capability", lambda: (9, 0))
    config = hydra_jax.preset("base")
    vocab, bits = config.model.vocab_size, config.htm.retina.bits

    sharding = jax.device_put(0).sharding
    recall, learn, _ = lookahead._programs(config.htm, vocab - 1, "pallas", sharding)
    memory, tokens = htm.state_shapes(config.htm, vocab), jax.ShapeDtypeStruct((config.batch, config.length + 1), "i4")

    def period(memory, fingerprints, span):
        (recalled, _), (_, counts) = recall(memory.codes, memory.counts, span)
        return recalled, learn(memory._replace(counts=counts), fingerprints)

    traced = jax.jit(period).trace(memory, jax.ShapeDtypeStruct((vocab, bits), "u2"), [tokens, tokens])
    assert "custom_call @mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_validating_and_sampling_lower_for_cuda_on_the_pallas_kernels(monkeypatch):
    monkeypatch.setattr(backends, "compute_capability", lambda: (9, 0))
    config = hydra_jax.preset("base")
    codes = htm.state_shapes(config.htm, config.model.vocab_size).codes
    graph, weights = outline(config.model, config.htm, dtype="bfloat16", backend="pallas")
    model = assemble(graph, weights, codes)
    rows, token, flag = np.zeros((16, 2049), np.int32), np.zeros(1, np.int32), np.zeros(1, bool)
    context = generation._begin.eval_shape(model, token, flag)
    for traced in (
        validation.token_losses.trace(graph, weights, codes, rows, 0, ONE_DEVICE),
        generation._decode.trace(model, context, Sampler(9, 0.8, (5, 0.9), 0), flag, 0, (0, 0), 0, 64),
    ):
        assert "custom_call @mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_steps_repeat_bit_for_bit_on_a_gpu(backend):
    compilation.enable_cache()  # Each `initial_state` is a new program.
    config = hydra_jax.preset("base", batch=8, micro_batch=4, backend=backend)
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, layers=2))
    bos = config.model.vocab_size - 1
    step, tokens = compile_step(config, bos), random_batch(config, bos)
    _, recalled = codes_and_recall(config, tokens, bos)

    def three_steps():
        state = initial_state(config)
        for _ in range(3):
            state, metrics = step(state, tokens, recalled, np.float32(1))
        assert metrics.loss < np.log(config.model.vocab_size)
        return jax.device_get(state.weights)

    jax.tree.map(np.testing.assert_array_equal, three_steps(), three_steps())
