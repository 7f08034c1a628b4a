import functools

import jax
import numpy as np
import pytest

from pallas_kernels.backends import UnsupportedError, compute_capability
from pallas_kernels.inhibition import inhibit, pallas, reference

# Rows, groups, columns per group and winners: the grouped rule, the classical one, and every column a winner.
SHAPES = [(3, 32, 64, 1), (6, 1, 2048, 40), (7, 3, 96, 96)]
RAGGED = (5, 2, 50, 7)


def scores_for(rows, groups, width):
    """A row of ties, one of the extremes of int32, and rows over its whole range."""
    rng = np.random.default_rng(0)
    scores = rng.integers(-(2**31), 2**31, (rows, groups * width))
    scores[0] = rng.integers(-2, 3, groups * width)
    scores[1] = rng.choice([-(2**31), 2**31 - 1], groups * width, p=[0.99, 0.01])
    return scores.astype(np.int32)


def check(top_k, rows, groups, width, k):
    scores = scores_for(rows, groups, width)
    got = np.reshape(top_k(scores.reshape(-1, width), k), (rows, groups, k))
    np.testing.assert_array_equal(got, reference.inhibit(scores, groups=groups, k=k), strict=True)


def test_the_oracle_on_a_worked_example():
    assert reference.inhibit([1, 5, 5, 2, 0, 0, -1, 9], groups=2, k=2).tolist() == [[1, 2], [3, 0]]


@pytest.mark.parametrize(("rows", "groups", "width", "k"), [*SHAPES, RAGGED])
def test_the_default_backend_equals_the_oracle(rows, groups, width, k):
    scores = scores_for(rows, groups, width)
    expected = reference.inhibit(scores, groups=groups, k=k)
    np.testing.assert_array_equal(inhibit(scores, groups=groups, k=k), expected, strict=True)


@pytest.mark.parametrize("shape", [*SHAPES[:2], (7, 3, 96, 5)])
def test_interpreted_pallas_equals_the_oracle(shape):
    check(functools.partial(pallas.top_k, interpret=True), *shape)


@pytest.mark.parametrize(("rows", "groups", "width", "k"), SHAPES)
def test_pallas_lowers_for_cuda(rows, groups, width, k):
    traced = jax.jit(pallas.top_k, static_argnums=1).trace(np.zeros((rows * groups, width), np.int32), k)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("shape", [*SHAPES, RAGGED])
def test_interpreted_triton_equals_the_oracle(shape):
    harness = pytest.importorskip("triton_harness")
    from pallas_kernels.inhibition import triton

    with harness.interpreting():
        check(triton.top_k, *shape)


@pytest.mark.parametrize(("width", "k"), [(64, 1), (2048, 40)])
def test_triton_compiles_without_spills(width, k):
    harness = pytest.importorskip("triton_harness")
    from pallas_kernels.inhibition import triton

    (kernel,) = harness.compile_for(90, functools.partial(triton.top_k, k=k), np.zeros((100, width), np.int32))
    assert harness.resources(kernel)["STACK"] == 0


def test_bad_operands_are_named():
    scores = np.zeros((2, 12), np.int32)
    with pytest.raises(TypeError, match="int32"):
        inhibit(scores.astype(np.float32), groups=1, k=1)
    with pytest.raises(ValueError, match="5 equal groups"):
        inhibit(scores, groups=5, k=1)
    with pytest.raises(ValueError, match="from 1 to 6 winners"):
        inhibit(scores, groups=2, k=7)
    with pytest.raises(UnsupportedError, match="pallas backend of inhibition"):
        inhibit(scores, groups=2, k=1, backend="pallas")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["pallas", "triton", "xla"])
@pytest.mark.parametrize(("rows", "groups", "width", "k"), [(512, 32, 64, 1), (509, 1, 2048, 40)])
def test_every_backend_equals_the_oracle_on_the_gpu(backend, rows, groups, width, k):
    if backend == "pallas" and compute_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    scores = scores_for(rows, groups, width)
    expected = reference.inhibit(scores, groups=groups, k=k)
    np.testing.assert_array_equal(inhibit(scores, groups=groups, k=k, backend=backend), expected, strict=True)
