"""Holds the FP8 matmuls to the exact formulas, as closely as their formats allow, and the kernels to XLA's rounding."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scan_cases import on_cpu
from simulated_hopper import pretend_hopper
from test_matmul import formula, normal, with_gradients

from hydra_jax.runtime.compilation import REPEATABLE
from pallas_kernels import backends, matmul, rowwise
from pallas_kernels.matmul import Normed
from pallas_kernels.matmul.fp8 import head as fp8_head
from pallas_kernels.matmul.fp8 import scaled

# The root mean square of one rounding's relative error. Those of a product's factors add in quadrature.
FINE, WIDE = 0.027, 0.053
jit = functools.partial(jax.jit, compiler_options=REPEATABLE)


def cases(small, *large):
    on_gpu = [pytest.param(contextlib.nullcontext, shape, marks=pytest.mark.gpu) for shape in large]
    return pytest.mark.parametrize(("context", "shape"), [(functools.partial(on_cpu, "pallas"), small), *on_gpu])


def error(ours, right):
    ours, right = np.float64(ours), np.float64(right)
    return np.linalg.norm(ours - right) / np.linalg.norm(right)


@pytest.mark.parametrize("dtype", [scaled.FINE, scaled.WIDE])
def test_a_unit_is_the_least_power_of_two_that_holds_its_bound(dtype):
    bounds, most = np.float32([1e-9, 0.3, 448, 57_344, 1e20]), float(jnp.finfo(dtype).max)
    units = np.asarray(scaled.unit_for(jnp.asarray(bounds), dtype))
    assert (np.frexp(units)[0] == 0.5).all()
    assert ((bounds < most * units) & (most * units <= 2 * bounds)).all()
    zero, *broken = scaled.unit_for(jnp.array([0, np.inf, np.nan]), dtype)
    assert zero * zero > 0
    assert np.isnan(broken).all()


def mlp_operands(tokens, width, hidden, weight=1.0, gradient=1e-6):
    scale = np.float32(normal(width, std=0.3)) + 1
    up, down = normal(width, 2 * hidden, std=weight * width**-0.5), normal(hidden, width, std=hidden**-0.5)
    x = np.array(rowwise.rms_norm(normal(tokens, width), scale))
    return scale, x, up, down, normal(tokens, width, std=gradient)[::-1]


def mlp(backend):
    def run(scale, *operands):
        return with_gradients(functools.partial(matmul.gated_mlp, backend=backend, fp8=Normed(scale)), *operands)

    return jit(run)


exact_mlp = jit(lambda _, *operands: with_gradients(formula, *(x.astype(jnp.float32) for x in operands)))


@pytest.mark.parametrize(("weight", "gradient"), [(1.0, 1e-6), (0.02, 1e-12), (50.0, 1e6)])
def test_the_mlp_is_as_accurate_at_any_scale(weight, gradient):
    operands = mlp_operands(128, 128, 256, weight, gradient)
    errors = list(map(error, mlp("xla")(*operands), exact_mlp(*operands)))
    assert FINE < errors[0] < np.sqrt(7) * FINE
    assert max(errors) < np.sqrt(9 * FINE**2 + WIDE**2)


def test_one_outsized_channel_leaves_the_others_their_digits():
    scale, x, up, down, d_y = mlp_operands(128, 768, 256)
    up[:, [3, 259]] *= 16
    down[3] /= 256
    ours, right = (program(scale, x, up, down, d_y) for program in (mlp("xla"), exact_mlp))
    assert error(ours[0], right[0]) < np.sqrt(9 * FINE**2 + WIDE**2)
    assert all(np.isfinite(np.float32(each)).all() for each in mlp("xla")(scale, x, 0 * up, down, d_y))


def test_fp8_takes_no_flag_for_its_norm():
    with pytest.raises(ValueError, match=r"fp8 must be Normed\(scale\)"):
        matmul.matmul(jnp.ones((2, 4), jnp.bfloat16), jnp.ones((4, 4)), fp8=True)


def test_the_mlp_clips_nothing_when_a_token_lines_up_with_the_weights():
    scale, x, up, down, d_y = mlp_operands(128, 128, 256)
    x[0], up[:, 0], up[:, 256], down[0], d_y[0] = scale, 0.25 * scale, 0.25 * scale, 0.25, 1e-5
    ours, right = (program(scale, x, up, down, d_y) for program in (mlp("xla"), exact_mlp))
    assert error(ours[0][0], right[0][0]) < 0.15
    assert error(ours[1][0], right[1][0]) < 0.15


def test_a_matrix_of_zeros_takes_a_gradient():
    scale, x, up, down, d_y = mlp_operands(128, 128, 256)
    *zeros, d_down = mlp("xla")(scale, x, up, 0 * down, d_y)
    assert not any(np.any(np.float32(each)) for each in zeros)
    assert error(d_down, exact_mlp(scale, x, up, down, d_y)[-1]) < np.sqrt(7) * FINE


@cases((128, 256, 256), (16_384, 768, 1536), (2048, 2048, 4096), (256, 128, 256))
def test_the_mlps_kernels_round_as_xla_does(context, shape):
    operands = mlp_operands(*shape)
    with context():
        ours = jax.device_get(mlp("pallas")(*operands))
    assert max(map(error, ours, mlp("xla")(*operands))) < FINE / 2  # Sums that differ a little flip a few roundings.
    assert max(map(error, ours, exact_mlp(*operands))) < np.sqrt(9 * FINE**2 + WIDE**2)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_projection_rounds_only_on_the_way_forward(transposed):
    scale, x, weight, _, _ = mlp_operands(16, 64, 24)
    operands = x.reshape(2, 8, 64), weight.T if transposed else weight, normal(2, 8, 48)
    ours, plain = (
        jit(functools.partial(with_gradients, functools.partial(matmul.matmul, transposed=transposed, fp8=fp8)))(
            *operands
        )
        for fp8 in (Normed(scale), None)
    )
    assert FINE < error(ours[0], plain[0]) < 2 * FINE
    assert max(map(error, ours[1:], plain[1:])) < 1e-3


@cases((32, 256), (4096, 768))
def test_the_norm_stores_the_fp8_that_a_projection_would_make(context, shape):
    x, scale, weight = normal(*shape, std=3), np.float32(normal(shape[1])), normal(shape[1], 64)

    def project(x, scale, stored):
        fp8 = Normed(scale)
        _, normed, values = rowwise.branch_norm_with_fp8(x, scale, fp8.unit, backend="pallas")
        return matmul.matmul(normed, weight, fp8=fp8._replace(values=values) if stored else fp8)

    def both(*operands):
        return [with_gradients(functools.partial(project, stored=stored), *operands) for stored in (True, False)]

    with context():
        stored, made = jax.device_get(jit(both)(x, scale, normal(len(x), 64)))
    jax.tree.map(np.testing.assert_array_equal, stored, made)


def head_operands(chunks, tokens, vocab, width):
    """The first tokens of the vocabulary are unlikely, so that rows with larger features outgrow their guess."""
    weights, features = normal(vocab, width, std=width**-0.5), normal(chunks, tokens, width)
    weights[: max(vocab // fp8_head.SAMPLED, 256)] *= 0.1
    targets = np.random.default_rng(0).integers(vocab, size=(chunks, tokens))
    features[:, -7] *= 8  # Its sum overflows the format.
    features[:, -6] *= 64  # And this one's float32.
    targets[:, 5], features[:, 5] = vocab - 1, 20 * weights[-1]  # All but certain of its target.
    d_losses = np.float32(normal(chunks, tokens, std=1e-5))
    d_losses[:, -7], d_losses[:, -6] = 1e-5, 1e-6
    # Rounded here, or the large rows' logits would move by more than a nat, and no formula could judge them.
    weights, features = (np.array(scaled.rounded(x).widened(jnp.bfloat16)) for x in (weights, features))
    return weights, features, targets, d_losses


def head(backend):
    """A loop over chunks, as in the loss."""

    def run(weights, features, targets, d_losses):
        def losses(weights, features):
            rounded = fp8_head.Head.of(weights, backend)
            return jax.lax.map(lambda x: fp8_head.cross_entropy(rounded, *x, backend), (features, targets))

        return with_gradients(losses, weights, features, d_losses)

    return jit(run)


@jit
def exact_head(weights, features, targets, d_losses):
    def losses(weights, features):
        scores = jax.nn.log_softmax(jnp.matmul(features, weights.T, precision="highest"))
        return -jnp.take_along_axis(scores, targets[..., None], -1)[..., 0]

    return with_gradients(losses, weights.astype(jnp.float32), features.astype(jnp.float32), d_losses)


@cases((1, 256, 512, 128), (3, 512, 65_536, 768), (2, 512, 50_432, 128))
def test_the_head_gives_the_cross_entropy_however_far_its_guess_is_off(context, shape):
    operands = head_operands(*shape)
    with context():
        ours = jax.device_get(head("pallas")(*operands))
    emulated, right = jax.device_get((head("xla")(*operands), exact_head(*operands)))
    assert right[0][:, -6].min() > 90
    for losses, d_weights, d_features in (ours, emulated):
        assert 0 <= losses[:, 5].min() <= losses[:, 5].max() < 0.05
        np.testing.assert_allclose(losses, right[0], rtol=2e-3, atol=1e-3)
        assert error(d_weights, right[1]) < 1.3 * np.hypot(FINE, WIDE)
        assert error(d_features, right[2]) < FINE / 2
        assert error(d_features[:, -7:-5], right[2][:, -7:-5]) < 2 * WIDE


@pytest.mark.parametrize("backend", ["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_the_tail_of_a_peaked_softmax_keeps_its_gradient(backend):
    """The target has 98%, and 65,535 others share the rest, about 3e-7 each."""
    weights, features = normal(65_536, 128, std=0.03), normal(1, 128, 128)
    weights[:, 0], weights[0], features[..., 0] = 0, 0, 4
    weights[0, 0], weights[1:, 1], features[..., 1] = 3.75, 0.25, 0
    operands = weights, features, np.zeros((1, 128), int), np.full((1, 128), 1e-4, np.float32)
    (_, d_weights, d_features), right = jax.device_get((head(backend)(*operands), exact_head(*operands)))
    assert 0.015 < right[0].mean() < 0.03
    np.testing.assert_allclose(np.float32(d_weights[1:, 0]).sum(), right[1][1:, 0].sum(), rtol=0.03)
    np.testing.assert_allclose(np.float32(d_features[..., 1]), right[2][..., 1], rtol=0.03)


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_rounding_hides_no_broken_value(broken):
    *operands, d_y = mlp_operands(128, 128, 256)
    d_y[3, 0] = broken
    assert not np.isfinite(np.float32(mlp("xla")(*operands, d_y)[2])).all()
    weights, features, *rest = head_operands(1, 256, 512, 128)
    features[0, 3, 0] = broken
    assert not np.isfinite(head("xla")(weights, features, *rest)[0][0, 3])


@pytest.mark.gpu
@pytest.mark.parametrize(("program", "matmuls"), [(mlp, 4), (head, 3)])
def test_cublas_takes_fp8_and_launches_of_a_full_gpu_repeat_bit_for_bit(program, matmuls):
    operands = jax.device_put(
        mlp_operands(32_768, 768, 1536) if program is mlp else head_operands(2, 4096, 65_536, 768)
    )
    launch = program("pallas").lower(*operands).compile()
    calls = re.findall(r'"(__cublas[^"]*)"', launch.as_text())
    assert calls == ["__cublas$lt$matmul$f8"] * matmuls
    same = jax.jit(lambda a, b: jnp.stack(jax.tree.map(jnp.array_equal, a, b)).all())
    first = launch(*operands)
    assert all(same(first, launch(*operands)) for _ in range(50))


def test_auto_lowers_the_kernels():
    for program, operands, count in ((mlp, mlp_operands(128, 128, 256), 4), (head, head_operands(1, 128, 256, 128), 3)):
        with pretend_hopper():
            text = program("auto").trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
        assert text.count("custom_call @mosaic_gpu") == count


def test_a_wrong_operand_is_named():
    scale, x, up, down, _ = mlp_operands(128, 64, 256)
    with pretend_hopper(), pytest.raises(backends.UnsupportedError, match="FP8 gated MLP needs a width in multiples"):
        matmul.gated_mlp(x, up, down, backend="pallas", fp8=Normed(scale))
    with pytest.raises(ValueError, match="take bfloat16 activations, not float32"):
        matmul.matmul(np.float32(x), up, fp8=Normed(scale))
    with pytest.raises(ValueError, match=r"scale must have shape \(64,\)"):
        matmul.matmul(x, up, fp8=Normed(scale[:8]))
