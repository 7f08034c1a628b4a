"""Holds the matmuls, plain and with fused endings, to their formulas."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scan_cases import on_cpu
from simulated_hopper import pretend_hopper
from test_rowwise import worst_row

from pallas_kernels import backends, matmul
from pallas_kernels.matmul import pipeline


def cases(small, *large):
    """The small shape on the CPU, and the others on a GPU."""
    on_gpu = [pytest.param("pallas", contextlib.nullcontext, shape, marks=pytest.mark.gpu) for shape in large]
    on_host = [(backend, functools.partial(on_cpu, backend), small) for backend in ("xla", "pallas")]
    return pytest.mark.parametrize(("backend", "context", "shape"), on_host + on_gpu)


def normal(*shape, std=1.0):
    return (std * np.random.default_rng(shape).standard_normal(shape, np.float32)).astype(jnp.bfloat16)


def mlp_operands(tokens, width, hidden):
    up, down = normal(width, 2 * hidden, std=2 * width**-0.5), normal(hidden, width, std=hidden**-0.5)
    return normal(2, tokens // 2, width), up, down, normal(tokens, width).reshape(2, -1, width)


def with_gradients(function, *operands):
    y, pullback = jax.vjp(function, *operands[:-1])
    return y, *pullback(operands[-1])


def formula(x, up, down):
    value, gate = jnp.split(jnp.matmul(x, up, precision="highest"), 2, axis=-1)
    return jnp.matmul(value * gate / (1 + jnp.exp(-gate)), down, precision="highest")


def mlp(backend):
    return jax.jit(functools.partial(with_gradients, functools.partial(matmul.gated_mlp, backend=backend)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "precision"), [("float32", "HIGHEST"), ("bfloat16", "DEFAULT")])
def test_the_activations_set_the_precision_of_a_matmul_and_of_its_gradients(dtype, precision, transposed):
    x, weight = normal(2, 3, 16).astype(dtype), np.random.default_rng(0).standard_normal((16, 8), np.float32)
    stored, multiply = weight.T if transposed else weight, functools.partial(matmul.matmul, transposed=transposed)
    wide = multiply(x, stored, dtype=jnp.float32)
    np.testing.assert_allclose(wide, np.float64(x) @ np.float64(weight.astype(dtype)), atol=1e-5)
    assert multiply(x, stored).dtype == dtype
    traced = jax.jit(functools.partial(with_gradients, multiply)).trace(x, stored, wide.astype(dtype))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("dot_general") == text.count(f"precision = [{precision}, {precision}]") == 3


@cases((128, 128, 512), (256, 64, 256), (16_384, 768, 1536), (2048, 2048, 4096))
def test_the_mlp_and_its_gradients(backend, context, shape):
    operands = mlp_operands(*shape)
    truth = jax.device_get(jax.jit(functools.partial(with_gradients, formula))(*map(np.float32, operands)))
    with context():
        results = jax.device_get(mlp(backend)(*operands))
    for ours, right in zip(results, truth, strict=True):
        assert worst_row(ours, right) < 1e-2


def head_operands(chunks, tokens, vocab, width):
    """In the last 128 tokens of a chunk, one has logits in the hundreds, and so a target far below its peak."""
    features = normal(chunks, tokens, width)
    features[:, -7] *= 100
    targets = np.random.default_rng(0).integers(vocab, size=(chunks, tokens))
    return features, normal(vocab, width, std=width**-0.5), targets


def head(backend):
    """A loop over chunks, as in the loss."""

    def run(features, weights, targets):
        return jax.lax.map(lambda x: matmul.head_exp_logits(x[0], weights, x[1], backend=backend), (features, targets))

    return jax.jit(run)


@cases((1, 256, 512, 64), (3, 512, 65_536, 768), (2, 512, 50_432, 64))
def test_the_head_gives_the_softmax_however_far_a_target_is_from_the_peak(backend, context, shape):
    features, weights, targets = head_operands(*shape)
    with context():
        exp_logits, chosen, total = jax.device_get(head(backend)(features, weights, targets))
    scores = np.float32(features) @ np.float32(weights).T
    if backend == "xla":
        scores = np.float32(scores.astype(jnp.bfloat16))
    scores -= scores.max(axis=-1, keepdims=True)
    scores -= np.log(np.exp(scores).sum(axis=-1, keepdims=True))
    losses = -np.take_along_axis(scores, targets[..., None], -1)[..., 0]
    assert losses[:, -7].min() > 50
    np.testing.assert_allclose(np.log(total) - chosen, losses, rtol=1e-4)
    assert worst_row(exp_logits / total[..., None], np.exp(scores)) < 1e-2


def test_a_broken_token_shows_in_its_own_loss(monkeypatch):
    monkeypatch.setattr(pipeline, "MOST_TILES", 1)  # So that two blocks share each row.
    features, weights, targets = normal(128, 64), normal(512, 64, std=0.1), np.zeros(128, int)
    features[3, 0], features[4, 0], targets[5] = np.nan, np.inf, 512
    with on_cpu("pallas"):
        _, chosen, total = jax.device_get(jax.jit(matmul.head_exp_logits)(features, weights, targets))
    losses, scores = np.log(total) - chosen, np.float32(features[6:]) @ np.float32(weights).T
    assert np.flatnonzero(~np.isfinite(losses)).tolist() == [3, 4, 5]
    np.testing.assert_allclose(losses[6:], np.log(np.exp(scores).sum(axis=1)) - scores[:, 0], rtol=1e-4)


@pytest.mark.gpu
def test_launches_of_a_full_gpu_repeat_bit_for_bit():
    same = jax.jit(lambda a, b: jnp.stack(jax.tree.map(jnp.array_equal, a, b)).all())
    for program, operands in ((mlp, mlp_operands(32_768, 768, 1536)), (head, head_operands(2, 4096, 65_536, 768))):
        launch = functools.partial(program("pallas"), *jax.device_put(operands))
        first = launch()
        assert all(same(first, launch()) for _ in range(50))


@pytest.mark.parametrize("transform", [lambda program: program, jax.vmap], ids=["jit", "vmap"])
def test_auto_lowers_the_kernels(transform):
    for program, operands in ((mlp, mlp_operands(256, 64, 256)), (head, head_operands(1, 256, 256, 64))):
        operands = [np.stack([x, x]) if transform is jax.vmap else x for x in operands]
        with pretend_hopper():
            text = jax.jit(transform(program("auto"))).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
        assert text.count("custom_call @mosaic_gpu") == 2
        assert program is mlp or "reduce_precision" in text  # Or XLA may skip a rounding that the kernel does.


@pytest.mark.parametrize(("backend", "dtype"), [("xla", "bfloat16"), ("auto", "float32")])
def test_xla_and_float32_lower_no_kernel(backend, dtype):
    operands = [x.astype(dtype) for x in mlp_operands(256, 64, 256)]
    with pretend_hopper():
        text = mlp(backend).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" not in text
    assert text.count("dot_general") == 6


def test_a_wrong_operand_is_named():
    with pretend_hopper(), pytest.raises(backends.UnsupportedError, match=r"gated MLP needs .* not \(100, 256, 64\)"):
        mlp("pallas").trace(*mlp_operands(100, 64, 256))
    with pretend_hopper(), pytest.raises(backends.UnsupportedError, match="output head needs bfloat16, not float32"):
        matmul.head_exp_logits(normal(256, 64), np.float32(normal(256, 64)), np.zeros(256, int), backend="pallas")
    with pytest.raises(ValueError, match=r"x, up and down must be .* not \(4, 8\), \(8, 16\) and \(16, 8\)"):
        matmul.gated_mlp(normal(4, 8), normal(8, 16), normal(16, 8))
    with pytest.raises(ValueError, match="features, head and targets must be"):
        matmul.head_exp_logits(normal(4, 8), normal(16, 8), np.zeros(5, int))
