"""Kernels that update arrays in place inside a loop, where XLA would merge those arrays or lose their values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scan_cases import Case

from hydra_jax import HtmConfig, htm
from pallas_kernels.mamba3 import ScanLayout, ScanState, mamba3_scan
from pallas_kernels.mamba3_step import mamba3_step


def on(*backends):
    return pytest.mark.parametrize("backend", ["xla", *(pytest.param(b, marks=pytest.mark.gpu) for b in backends)])


@on("triton")
def test_rows_recall_the_same_in_several_launches_as_in_one(backend):
    random = np.random.default_rng(0)
    codes, tokens = random.integers(64, size=(50, 32), dtype=np.uint8), random.integers(50, size=(6, 128))
    several = htm.recall(HtmConfig(regions=2), codes, tokens, backend=backend)
    one = htm.recall(HtmConfig(regions=6), codes, tokens, backend=backend)
    assert np.asarray(one.levels).any(axis=(1, 2)).all()
    jax.tree.map(np.testing.assert_array_equal, several, one)


@on("triton", "pallas")
def test_a_loop_of_first_steps_keeps_the_angles_apart_from_x(backend):
    layout = ScanLayout(2, angles=64)  # As many angles as x has channels.
    (projection, weights, _), _ = Case(layout, 3, 4).inputs(jnp.float32)

    @jax.jit
    def first_step(tokens):
        y, state = mamba3_step(tokens, weights, layout, ScanState.zeros(len(tokens), layout), backend=backend)
        return y, jnp.cos(state.angle), 2 * state.x

    looped = jax.jit(lambda: jax.lax.map(first_step, projection))()
    for index, tokens in enumerate(projection):
        for ours, alone in zip(looped, first_step(tokens), strict=True):
            np.testing.assert_allclose(ours[index], alone, rtol=1e-5, atol=1e-5)


@on("triton", "pallas")
def test_a_loop_can_stack_the_states_of_its_steps(backend):
    layout = ScanLayout(2)
    (projection, weights, first), _ = Case(layout, 2, 3, states=True).inputs(jnp.float32)

    @jax.jit
    def advance(state, tokens):
        _, state = mamba3_step(tokens, weights, layout, state, backend=backend)
        return state, state

    state, (_, stacked) = first, jax.lax.scan(advance, first, projection.swapaxes(0, 1))
    for index in range(3):
        state, _ = advance(state, projection[:, index])
        for ours, alone in zip(stacked, state, strict=True):
            np.testing.assert_allclose(ours[index], alone, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
def test_the_fused_scan_keeps_every_column_of_a_mapped_gradient():
    layout = ScanLayout(8)
    (projection, weights, _), _ = Case(layout, 2, 64).inputs(jnp.bfloat16)
    gradient = jax.grad(lambda rows: mamba3_scan(rows, weights, layout, backend="pallas").astype(jnp.float32).sum())
    mapped, whole = jax.jit(jax.vmap(gradient))(projection[:, None]), jax.jit(gradient)(projection)
    np.testing.assert_array_equal(mapped[:, 0], whole)
