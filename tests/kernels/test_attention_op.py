"""Holds every backend of attention to its reference in float64."""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from scan_cases import on_cpu
from simulated_hopper import pretend_hopper

from pallas_kernels import backends
from pallas_kernels.attention import attention, attention_reference, choose_backend
from pallas_kernels.common import mosaic, sight

BACKENDS = ["xla", "pallas"]
EVERY_BACKEND = pytest.mark.parametrize(
    ("backend", "on_gpu"),
    [*((name, False) for name in BACKENDS), pytest.param("pallas", True, marks=pytest.mark.gpu)],
)
LENGTH, WINDOW = 300, 200  # Five tiles, the last one ragged. The window cuts two tiles and leaves two whole.


class Case(NamedTuple):
    projection: np.ndarray
    starts: np.ndarray | None
    cotangent: np.ndarray


def draw(rows=1, length=LENGTH, heads=2, size=64, dtype=jnp.bfloat16):
    """The first row is one document. The others' begin at tiles' edges, beside them, and twice in a row."""
    random = np.random.default_rng(0)
    projection, cotangent = (random.normal(0, 1.3, (rows, length, n * heads * size)).astype(dtype) for n in (3, 1))
    starts = np.isin(np.arange(length), [0, 63, 64, 128, 191]) | (random.random((rows, length)) < 0.002)
    starts[0] = False
    return Case(projection, starts, cotangent)


@functools.cache
def program(backend, heads=2, window=WINDOW):
    """The result, then the gradients of the queries, the keys and the values. Backend None is the reference."""
    function = attention_reference if backend is None else functools.partial(attention, backend=backend)

    def run(case):
        mixed, pullback = jax.vjp(lambda x: function(x, case.starts, heads=heads, window=window), case.projection)
        return mixed, *jnp.split(pullback(case.cotangent)[0], 3, axis=2)

    return jax.jit(run)


@contextlib.contextmanager
def running(backend, on_gpu):
    if on_gpu:
        if backends.hopper_obstacle():
            pytest.skip("needs a Hopper GPU")
        yield
        return
    with on_cpu(backend):
        simulated = mosaic.multiply

        def multiply(*sums, **options):
            """The simulation's plain loads need a fence before a copy overwrites their source, and `wgmma` does not."""
            results = simulated(*sums, **options)
            plgpu.commit_smem()
            return results

        with mock.patch.object(mosaic, "multiply", multiply):
            yield


def run(backend, on_gpu, case, **options):
    with running(backend, on_gpu):
        return jax.device_get(program(backend, **options)(case))


def check(backend, on_gpu, case, **options):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = Case(np.float64(case.projection), case.starts, np.float64(case.cotangent))
        truth = jax.device_get(program(None, **options)(wide))
    results = run(backend, on_gpu, case, **options)
    bound = 1e-4 if case.projection.dtype == np.float32 else 1e-2
    for ours, right in zip(results, truth, strict=True):
        assert (ours.shape, ours.dtype) == (right.shape, case.projection.dtype)
        errors, sizes = (np.linalg.norm(x, axis=-1) for x in (np.float64(ours) - right, right))
        assert np.linalg.norm(errors) <= bound * np.linalg.norm(sizes) + 1e-4
        # Token by token too, so that one wrong edge shows. A query with few keys has a gradient of terms that cancel.
        assert (errors <= 3 * bound * (sizes + sizes.mean()) + 1e-4).all()
    return results


def test_the_reference_on_a_worked_example():
    """With one pair of channels, a token turns by one radian. Queries and keys alike then score cos(age)."""
    vectors, values = np.tile([2**0.25, 0], (4, 1)), np.array([[1, 0], [0, 1], [0, 0], [5, 7]])
    projection, starts = np.float32(np.hstack([vectors, vectors, values]))[None], np.arange(4)[None] == 3
    older = np.exp(np.cos(1)) / (np.exp(np.cos(1)) + np.e)
    wanted = [[1, 0], [older, 1 - older], [0, older], [5, 7]]
    np.testing.assert_allclose(attention_reference(projection, starts, heads=1, window=2)[0], wanted, rtol=1e-5)


@pytest.mark.parametrize("window", [1, 3, 4, 5, 9, 100])
def test_the_tables_of_tiles_are_those_of_the_dense_mask(window):
    starts, index = np.random.default_rng(window).random((8, 32)) < 0.1, np.arange(32)
    reach = np.asarray(sight.reaches(starts, (8, 32), window - 1))
    document = starts.cumsum(axis=1)
    recent = (index[:, None] - index < window) & (document[:, :, None] <= document[:, None, :])
    tiles = recent.reshape(8, 8, 4, 8, 4)
    for table, reduce in ((sight.first_seen, np.any), (sight.first_seen_whole, np.all)):
        meet, first = reduce(tiles, axis=(2, 4)), table(reach.reshape(8, 8, 4))
        np.testing.assert_array_equal(first, 8 - meet.sum(axis=2))
        np.testing.assert_array_equal(sight.last_seeing(first), meet.sum(axis=1) - 1)


@EVERY_BACKEND
def test_a_window_and_packed_documents(backend, on_gpu):
    check(backend, on_gpu, draw(2))


@pytest.mark.parametrize(("backend", "on_gpu"), [("xla", False), pytest.param("pallas", True, marks=pytest.mark.gpu)])
def test_later_tokens_and_other_documents_change_no_bit(backend, on_gpu):
    changed = draw(2)
    before = run(backend, on_gpu, draw(2))
    changed.projection[0, 100:], changed.projection[1, :191] = 3, 3
    if backend == "pallas":  # A tile that is only masked would still spread its NaN, through a product with zero.
        changed.projection[0, 128:], changed.projection[1, :128] = np.nan, np.nan
    after = run(backend, on_gpu, changed)
    for old, new in zip(before[:2], after[:2], strict=True):
        np.testing.assert_array_equal(old[0, :100], new[0, :100])
        assert (old[0, 100:128] != new[0, 100:128]).any()
    for old, new in zip(before, after, strict=True):
        np.testing.assert_array_equal(old[1, 191:], new[1, 191:])


@EVERY_BACKEND
def test_a_head_that_needs_padding_and_no_starts(backend, on_gpu):
    check(backend, on_gpu, draw(1, 70, 1, 80)._replace(starts=None), heads=1, window=2**40)


def test_xla_in_float32():
    check("xla", False, draw(2, 600, 3, 8, np.float32), heads=3, window=257)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 2048, 2, 64), 2048),
        ((2, 1501, 2, 128), 1000),
        ((3, 700, 12, 64), 65),
        ((2, 449, 3, 32), 2),
        ((1, 1, 1, 64), 1),
    ],
)
def test_long_rows_and_other_heads(shape, window):
    check("pallas", True, draw(*shape), heads=shape[2], window=window)


@pytest.mark.gpu
def test_far_into_a_document_the_kernels_turn_as_xla_does():
    case = draw(1, 131_072, 1)
    for ours, right in zip(*(run(name, True, case, heads=1) for name in ("pallas", "xla")), strict=True):
        ours, right = np.float32(ours[:, -1024:]), np.float32(right[:, -1024:])
        assert np.linalg.norm(ours - right) < 1e-2 * np.linalg.norm(right)


@pytest.mark.gpu
def test_launches_of_a_full_gpu_repeat_bit_for_bit():
    case, launch = jax.device_put(draw(8, 2048, 12)), program("pallas", 12, 2048)
    with running("pallas", True):
        first = launch(case)
        assert all(jnp.array_equal(old, new) for _ in range(100) for old, new in zip(first, launch(case), strict=True))


@pytest.mark.gpu
def test_vmap_remat_and_a_loop_give_the_same_bits():
    case = draw(2)
    whole, rows = run("pallas", True, case), jax.tree.map(lambda x: x[:, None], case)

    def gradient(case):
        mix = jax.checkpoint(lambda x: attention(x, case.starts, heads=2, window=WINDOW, backend="pallas"))
        return jax.vjp(mix, case.projection)[1](case.cotangent)[0]

    for mapped in (jax.vmap(gradient), functools.partial(jax.lax.map, gradient)):
        np.testing.assert_array_equal(jax.jit(mapped)(rows)[:, 0], np.concatenate(whole[1:], axis=2))


@pytest.mark.gpu
def test_the_callers_projection_is_left_as_it_was():
    case = draw()
    with running("pallas", True):
        projection = jnp.asarray(case.projection)
        attention(projection, heads=2, window=WINDOW, backend="pallas").block_until_ready()
    np.testing.assert_array_equal(projection, case.projection)


def test_pallas_lowers_for_hopper_under_vmap():
    case = jax.tree.map(lambda x: np.stack([x, x]), draw(size=128))
    with pretend_hopper():
        text = jax.jit(jax.vmap(program("pallas"))).trace(case).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 4


def test_no_rows_or_no_tokens():
    for shape in ((0, 5), (2, 0)):
        assert attention(np.zeros((*shape, 12), np.float32), heads=2, window=4).shape == (*shape, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"projection": np.zeros((2, 5, 18), np.float32)}, r"3 \* 2 heads \* an even size\], not float32\[2, 5, 18\]"),
        ({"projection": np.zeros((2, 5, 12), np.int32)}, "projection must be floats"),
        ({"starts": np.zeros((2, 5), np.int32)}, r"starts must be bool\[2, 5\]"),
        ({"heads": 0}, "heads must be at least 1"),
        ({"window": 0}, "window must be at least 1"),
    ],
)
def test_a_wrong_operand_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        attention(**{"projection": np.zeros((2, 5, 12), np.float32), "heads": 2, "window": 4} | change)


def test_a_named_kernel_refuses_what_it_cannot_take():
    with pretend_hopper():
        assert [choose_backend(size=64, dtype=dtype).name for dtype in (jnp.bfloat16, jnp.float32)] == ["pallas", "xla"]
        with pytest.raises(backends.UnsupportedError, match="needs bfloat16, not float32"):
            choose_backend(size=64, dtype=jnp.float32, backend="pallas")
        with pytest.raises(backends.UnsupportedError, match="head size up to 128, not 256"):
            choose_backend(size=256, dtype=jnp.bfloat16, backend="pallas")
