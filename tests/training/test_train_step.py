import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from lowering_cases import assert_the_layers_share_the_fused_kernels
from micro_run import MICRO_MEMORY, micro_config

import hydra_jax
from hydra_jax import htm
from hydra_jax.data import TokenBatch
from hydra_jax.htm import lookahead
from hydra_jax.inference import generation
from hydra_jax.inference.sampling import Sampler
from hydra_jax.model.abstract import abstract_model, assemble
from hydra_jax.runtime import compilation
from hydra_jax.runtime.sharding import ONE_DEVICE
from hydra_jax.training import synthetic, validation
from hydra_jax.training.step import compile_step, initial_state, input_shapes, trace_step
from pallas_kernels import backends


def random_batch(config):
    rng, bos = np.random.default_rng(0), config.model.vocab_size - 1
    tokens = np.minimum(rng.zipf(1.3, (config.batch, config.length + 1)), bos - 1).astype(np.int32)
    tokens[rng.random(tokens.shape) < 0.02] = bos
    return TokenBatch(tokens, tokens[:, :-1] == bos, np.ones((config.batch, config.length), np.float32))


def codes_and_recall(config, batch):
    codes = htm.initial_state(config.htm, synthetic.fingerprints(config)).codes
    return codes, htm.recall(config.htm, codes, batch.inputs, batch.starts)


def test_an_accumulated_step_takes_the_clipped_gradient_of_the_whole_batchs_mean():
    compilation.enable_cache()
    config = micro_config("", "", memory=dataclasses.replace(MICRO_MEMORY, long_term=False))  # It has its own loss.
    assert config.passes == 2
    batch = random_batch(config)
    batch.weights[0, 4:] = 0  # The two passes now score different numbers of tokens.
    state = initial_state(config)
    state.weights["head"] *= 60  # Large enough for the gradient to be clipped.
    graph, scored = abstract_model(config).graph, batch.weights > 0
    codes, recalled = codes_and_recall(config, batch)

    def mean_loss(weights):
        logits = assemble(graph, weights, codes)(batch.inputs, batch.starts)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        return jnp.mean(losses, where=scored)

    loss, gradients = jax.device_get(jax.jit(jax.value_and_grad(mean_loss))(state.weights))
    norm = np.sqrt(sum(np.sum(leaf**2) for leaf in jax.tree.leaves(gradients)))
    assert norm > 1.5 * config.optimizer.clip_norm
    before = jax.tree.map(np.array, state.weights)
    model = assemble(graph, state.weights, codes)
    gate = jax.jit(lambda m: m.mixture(m.features(batch.inputs, batch.starts)[0], recalled).gate)(model)
    means = {"gate": np.asarray(gate)[scored].mean(), "anomaly": np.asarray(recalled.anomaly)[scored].mean()}

    after, metrics = compile_step(config)(state, batch, recalled, np.float32(0))

    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-5), metrics, {"loss": loss, "grad_norm": norm} | means
    )
    momentum = optax.tree.get(after.optimizer, "trace")["blocks"][0]["mlp"]
    clipped = jax.tree.map(lambda gradient: gradient / norm, gradients["blocks"][0]["mlp"])
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), momentum, clipped)
    moments = optax.tree.get(after.optimizer.inner_states["other"], "mu")["readout"]
    for name, gradient in gradients["readout"].items():
        assert np.abs(gradient).max() > 1e-5, name
        np.testing.assert_allclose(moments[name] / (1 - config.optimizer.beta1), gradient / norm, atol=1e-6)
    jax.tree.map(np.testing.assert_array_equal, after.weights, before)  # The rate was zero.


def test_a_target_of_weight_zero_gives_no_gradient():
    compilation.enable_cache()
    config = micro_config("", "")
    step, batch, start = compile_step(config), random_batch(config), jax.device_get(initial_state(config))
    _, recalled = codes_and_recall(config, batch)

    def stepped(last_target, weight):
        batch.tokens[0, -1], batch.weights[0, -1] = last_target, weight  # A row's last token is no input.
        return jax.device_get(step(jax.device_put(start), batch, recalled, np.float32(1)))

    jax.tree.map(np.testing.assert_array_equal, stepped(5, 0), stepped(6, 0))
    assert stepped(5, 1)[1]["grad_norm"] != stepped(6, 1)[1]["grad_norm"]
    batch.weights[:] = 0
    _, metrics = stepped(5, 0)
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)


@pytest.mark.parametrize(("scale", "loss_is_finite"), [(np.nan, False), (1e25, True)])
def test_a_step_that_is_not_finite_changes_nothing(scale, loss_is_finite):
    compilation.enable_cache()
    config = micro_config("", "")
    step, batch = compile_step(config), random_batch(config)
    inputs = batch, codes_and_recall(config, batch)[1], np.float32(1)
    state, _ = step(initial_state(config), *inputs)  # So that the moments have something to lose.
    state.weights["head"] *= scale
    before = jax.tree.map(np.array, state)
    after, metrics = step(state, *inputs)
    assert (np.isfinite(metrics["loss"]), np.isfinite(metrics["grad_norm"])) == (loss_is_finite, False)
    jax.tree.map(np.testing.assert_array_equal, after[:2], before[:2])


def test_the_base_step_lowers_for_cuda_on_the_pallas_kernels(monkeypatch):
    monkeypatch.setattr(backends, "compute_capability", lambda: (9, 0))
    config = hydra_jax.preset("base", backend="pallas")
    with jax.transfer_guard("disallow_explicit"):  # A start would wait here for the device to claim its memory.
        traced = trace_step(config)
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert_the_layers_share_the_fused_kernels(program)
    assert program.count("tf.aliasing_output") == len(jax.tree.leaves(traced.out_info[0]))


def test_the_base_branch_lowers_for_cuda(monkeypatch):
    monkeypatch.setattr(backends, "compute_capability", lambda: (9, 0))
    config = hydra_jax.preset("base")
    vocab, bits = config.model.vocab_size, config.htm.retina.bits

    sharding = jax.device_put(0).sharding
    recall, learn, _ = lookahead._programs(config.htm, "pallas", sharding)
    memory, (batch, _) = htm.state_shapes(config.htm, vocab), input_shapes(config, config.batch)
    span = [(batch.tokens, batch.starts)] * 2

    def period(memory, fingerprints, span):
        (recalled, _), (_, counts) = recall(memory.codes, memory.counts, span)
        return recalled, learn(memory._replace(counts=counts), fingerprints)

    traced = jax.jit(period).trace(memory, jax.ShapeDtypeStruct((vocab, bits), "u2"), span)
    assert "custom_call @mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_validating_and_sampling_lower_for_cuda_on_the_pallas_kernels(monkeypatch):
    monkeypatch.setattr(backends, "compute_capability", lambda: (9, 0))
    config = hydra_jax.preset("base")
    codes = htm.state_shapes(config.htm, config.model.vocab_size).codes
    graph, weights, _ = abstract_model(config, dtype="bfloat16", backend="pallas")
    model = assemble(graph, weights, codes)
    rows, token, flag = np.zeros((16, 2049), np.int32), np.zeros(1, np.int32), np.zeros(1, bool)
    context = generation._begin.eval_shape(model, token, flag)
    for traced in (
        validation.token_losses.trace(graph, weights, codes, TokenBatch.of_text(rows, 0), ONE_DEVICE),
        generation._decode.trace(model, context, Sampler(9, 0.8, (5, 0.9), 0), flag, 0, (0, 0), 0, 64),
    ):
        assert "custom_call @mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_steps_repeat_bit_for_bit_on_a_gpu(backend):
    compilation.enable_cache()  # Each `initial_state` is a new program.
    config = hydra_jax.preset("base", batch=8, micro_batch=4, backend=backend)
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, layers=2))
    step, batch = compile_step(config), random_batch(config)
    _, recalled = codes_and_recall(config, batch)

    def three_steps():
        state = initial_state(config)
        for _ in range(3):
            state, metrics = step(state, batch, recalled, np.float32(1))
        assert metrics["loss"] < np.log(config.model.vocab_size)
        return jax.device_get(state.weights)

    jax.tree.map(np.testing.assert_array_equal, three_steps(), three_steps())
