"""Holds the row-wise kernels to their formulas in float64."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scan_cases import on_cpu
from simulated_hopper import pretend_hopper

from hydra_jax import ModelConfig
from hydra_jax.model.abstract import Shape, abstract_model, assemble
from pallas_kernels import backends, rowwise


def with_gradients(function, *operands):
    """Every result, and the gradients for cotangents that differ everywhere and that bfloat16 holds."""
    results, pullback = jax.vjp(function, *operands)
    leaves, tree = jax.tree.flatten(results)
    cotangents = [(jnp.arange(y.size).reshape(y.shape) % (13 + i) - 6).astype(y.dtype) for i, y in enumerate(leaves)]
    return *leaves, *pullback(tree.unflatten(cotangents))


def swiglu(x):
    value, gate = jnp.split(x, 2, axis=-1)
    return value * gate / (1 + jnp.exp(-gate))


def branch_norm(x, scale):
    return x, scale * x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-5)


def softmax_exp_logits(scores):
    exp_logits = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return exp_logits, scores.max(axis=-1), exp_logits.sum(axis=-1)


def program(formula, backend=None):
    function = formula if backend is None else functools.partial(getattr(rowwise, formula.__name__), backend=backend)
    return jax.jit(function if formula is softmax_exp_logits else functools.partial(with_gradients, function))


def inputs(formula, shape):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape, np.float32) * np.geomspace(1e-3, 30, shape[-2])[:, None]
    scale = [np.float32(random.normal(1, 0.3, shape[-1]))] if formula is branch_norm else []
    return x.astype(jnp.bfloat16), *scale


def worst_row(ours, right):
    return (np.linalg.norm(ours.astype(right.dtype) - right, axis=-1) / np.linalg.norm(right, axis=-1)).max()


def check(formula, shape, backend, context=contextlib.nullcontext):
    operands = inputs(formula, shape)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        truth = jax.device_get(program(formula)(*(np.float64(operand) for operand in operands)))
    with context():
        results = jax.device_get(program(formula, backend)(*operands))
    for ours, right in zip(results, truth, strict=True):
        assert worst_row(ours, right) < (1e-2 if ours.dtype == jnp.bfloat16 else 1e-4)


SMALL = [(swiglu, (2, 16, 1024)), (branch_norm, (2, 64, 256)), (softmax_exp_logits, (3, 16_384))]
LARGE = [(swiglu, (4, 2048, 3072)), (branch_norm, (8, 2048, 768)), (softmax_exp_logits, (500, 65_536))]
WIDEST = [(branch_norm, (2, 64, 1024)), (softmax_exp_logits, (4, 114_688))]


@pytest.mark.parametrize(("formula", "shape"), SMALL)
@pytest.mark.parametrize("backend", ["pallas", "xla"])
def test_on_a_cpu(backend, formula, shape):
    check(formula, shape, backend, functools.partial(on_cpu, backend))


@pytest.mark.gpu
@pytest.mark.parametrize(("formula", "shape"), LARGE + WIDEST)
def test_on_a_gpu(formula, shape):
    check(formula, shape, "pallas")


@pytest.mark.parametrize("shape", [(2, 32, 256), pytest.param((8, 2048, 768), marks=pytest.mark.gpu)])
def test_a_norm_that_keeps_its_output_frees_its_input_and_takes_any_scale(shape):
    x, scale = inputs(branch_norm, shape)
    scale[:4] = 0, -1e-30, -1e-8, 300
    norm = functools.partial(rowwise.branch_norm, backend="pallas", keep_output=True)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        truth = jax.device_get(program(branch_norm)(np.float64(x), np.float64(scale)))
    with on_cpu("pallas") if jax.default_backend() == "cpu" else contextlib.nullcontext():
        results = jax.device_get(jax.jit(functools.partial(with_gradients, norm))(x, scale))
        (_, normed), pullback = jax.jit(functools.partial(jax.vjp, norm))(x, scale)
    (kept,) = (array for array in jax.tree.leaves(pullback) if array.size == x.size)
    np.testing.assert_array_equal(kept.reshape(shape), normed)
    for ours, right in zip(results, truth, strict=True):
        assert worst_row(ours, right) < 1e-2
    np.testing.assert_allclose(results[-1][:4], truth[-1][:4], atol=1e-2 * np.std(truth[-1]))


@pytest.mark.parametrize(("formula", "shape"), SMALL)
def test_auto_lowers_the_kernels(formula, shape):
    with pretend_hopper():
        text = program(formula, "auto").trace(*inputs(formula, shape)).lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @mosaic_gpu" in text


@pytest.mark.parametrize(
    ("formula", "shape", "message"),
    [
        (swiglu, (15, 512), "rows in multiples of 16"),
        (branch_norm, (64, 2048), "up to 1024"),
        (softmax_exp_logits, (2, 50_257), "columns in multiples of 8192"),
    ],
)
def test_a_named_kernel_refuses_other_shapes(formula, shape, message):
    with pretend_hopper(), pytest.raises(backends.UnsupportedError, match=message):
        program(formula, "pallas").trace(*inputs(formula, shape))


@pytest.mark.parametrize("backend", ["pallas", "xla"])
def test_a_broken_logit_shows_in_its_own_row(backend):
    scores = np.zeros((3, 8192), jnp.bfloat16)
    scores[:, 77] = np.nan, np.inf, -np.inf
    with on_cpu(backend):
        total = np.asarray(program(softmax_exp_logits, backend)(scores)[2])
    np.testing.assert_array_equal(total, [np.nan, np.nan, 8191])


def test_a_wrong_operand_is_named():
    with pytest.raises(ValueError, match=r"scores must be \[tokens, vocab\]"):
        rowwise.softmax_exp_logits(jnp.ones((2, 2, 8)))
    with pytest.raises(ValueError, match=r"scale must have shape \(8,\)"):
        rowwise.branch_norm(jnp.ones((2, 8)), jnp.ones(1))
    with pytest.raises(ValueError, match="swiglu takes an array of rows"):
        rowwise.swiglu(jnp.ones(()))


def test_a_model_keeps_its_gradients_and_xla_still_means_xla():
    config = ModelConfig(width=256, layers=1, mlp_width=256, vocab_size=8192, pattern="A")
    tokens = np.random.default_rng(0).integers(8192, size=(1, 33))

    def loss(weights, backend):
        model = assemble(abstract_model(Shape(config), "bfloat16", backend).graph, weights)
        features, _ = model.features(tokens[:, :-1], None)
        return model.loss(features[:, -2:], None, tokens[:, -2:], jnp.ones((1, 2)), chunk=2)

    random = np.random.default_rng(1)
    shapes = abstract_model(Shape(config)).shapes
    weights = jax.tree.map(lambda w: np.float32(random.normal(w.ndim == 1, 0.1, w.shape)), shapes)
    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    with on_cpu("pallas"):
        ours, plain = (str(gradient.trace(weights, backend).jaxpr) for backend in ("auto", "xla"))
        results = jax.device_get([gradient(weights, backend) for backend in ("auto", "xla")])
    for kernel in ("swiglu_gradient", "branch_norm_gradients", "softmax_exp_logits"):
        assert kernel in ours
        assert kernel not in plain
    errors = jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), *results)
    assert max(jax.tree.leaves(errors)) < 2e-2
