"""Holds every backend of the pointer to its reference in float64."""

import contextlib
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scan_cases import on_cpu
from simulated_hopper import pretend_hopper

from pallas_kernels import backends
from pallas_kernels.pointer import EMPTY, choose_backend, pointer, pointer_reference

BACKENDS = ["xla", "triton", "pallas"]
EVERY_BACKEND = pytest.mark.parametrize(
    ("backend", "on_gpu"),
    [*((name, False) for name in BACKENDS), *(pytest.param(name, True, marks=pytest.mark.gpu) for name in BACKENDS)],
)
LENGTH, WINDOW = 200, 130  # Four tiles, the last one ragged. A full window meets all four.


class Case(NamedTuple):
    queries: np.ndarray
    keys: np.ndarray
    slope: np.ndarray
    labels: np.ndarray
    targets: np.ndarray
    starts: np.ndarray | None
    cotangents: tuple[np.ndarray, np.ndarray]


def draw(rows=2, length=LENGTH, size=64, dtype=jnp.bfloat16):
    """The first row is one document. The others' begin at tiles' edges, beside them, and twice in a row."""
    random = np.random.default_rng(0)
    queries, keys = (random.normal(0, 2 * size**-0.25, (2, rows, length, size))).astype(dtype)
    labels, targets = random.integers(12, size=(2, rows, length), dtype=np.int32)
    starts = np.isin(np.arange(length), [0, 63, 64, 128, 191]) | (random.random((rows, length)) < 0.002)
    starts[0] = False
    cotangents = random.standard_normal((2, rows, length), np.float32)
    return Case(queries, keys, np.float32(-0.7), labels, targets, starts, tuple(cotangents))


@functools.cache
def program(backend, window):
    """Both results, then the gradients of the queries, the keys and the slope. Backend None is the reference."""
    function = pointer_reference if backend is None else functools.partial(pointer, backend=backend)

    def run(case):
        results, pullback = jax.vjp(lambda *floats: function(*floats, *case[3:6], window=window), *case[:3])
        return *results, *pullback(case.cotangents)

    return jax.jit(run)


def run(backend, on_gpu, case, window=WINDOW):
    if on_gpu and backend == "pallas" and backends.hopper_obstacle():
        pytest.skip("needs a Hopper GPU")
    with contextlib.nullcontext() if on_gpu else on_cpu(backend):
        return jax.device_get(program(backend, window)(case))


def check(backend, on_gpu, case, window=WINDOW):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda x: np.float64(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, case)
        truth = jax.device_get(program(None, window)(wide))
    results = run(backend, on_gpu, case, window)
    for ours, right in zip(results[:2], truth[:2], strict=True):
        np.testing.assert_allclose(ours, np.float32(right), atol=1e-4, rtol=0, strict=True)
    for ours, right in zip(results[2:4], truth[2:4], strict=True):
        assert ours.dtype == case.queries.dtype
        bound = 1e-4 if ours.dtype == np.float32 else 1e-2
        errors, sizes = (np.linalg.norm(x, axis=-1) for x in (np.float64(ours) - right, right))
        assert (errors <= bound * (sizes + sizes.mean())).all()  # Token by token, so that one wrong edge shows.
    np.testing.assert_allclose(results[4], truth[4], atol=1e-4 * math.sqrt(case.labels.size), rtol=1e-4)
    return results


def test_the_reference_on_a_worked_example():
    queries, keys = np.ones((1, 5, 1), np.float32), np.log(np.float32([2, 3, 5, 7, 11])).reshape(1, 5, 1)
    labels, targets, starts = np.array([[0, 1, 0, 1, 0]]), np.array([[0, 1, 0, 1, 1]]), np.arange(5)[None] == 4
    total, match = pointer_reference(queries, keys, -1.0, labels, targets, starts, window=2)
    np.testing.assert_allclose(np.exp(total), [[0, 2, 2 / 2 + 3, 3 / 2 + 5, 0]], rtol=1e-6)
    np.testing.assert_allclose(np.exp(match), [[0, 0, 2 / 2, 3 / 2, 0]], rtol=1e-6)


@EVERY_BACKEND
def test_packed_rows_and_matches_far_below_the_best_score(backend, on_gpu):
    case = draw()
    # Keys with label 0 score 120 less, which is past float32's smallest exponential.
    case.queries[..., 0], case.keys[..., 0] = 4, np.where(case.labels == 0, -30, 0)
    total, match, d_queries, *_ = check(backend, on_gpu, case)
    assert ((total - match > 110) & (match > EMPTY)).sum() > 10
    is_first = case.starts | (np.arange(LENGTH) == 0)
    np.testing.assert_array_equal(total == np.float32(EMPTY), is_first)
    assert not d_queries[is_first].any()


@EVERY_BACKEND
def test_a_position_sees_only_its_window_of_its_document(backend, on_gpu):
    """With equal scores the results count the keys, so one key too many or too few shows."""
    case = draw()
    case = case._replace(queries=0 * case.queries, slope=np.float32(0))
    total = check(backend, on_gpu, case)[0]
    np.testing.assert_array_equal(np.exp(total[0]).round(), np.minimum(np.arange(LENGTH), WINDOW))


@EVERY_BACKEND
def test_later_tokens_and_other_documents_change_no_bit(backend, on_gpu):
    case, changed = draw(), draw()
    for array in (changed.queries, changed.keys, changed.labels, changed.targets):
        array[0, 100:], array[1, :191] = 3, 3
    changed.keys[0, 99], changed.labels[0, 99] = 5, 5  # A position does not see its own key.
    before, after = (run(backend, on_gpu, each) for each in (case, changed))
    for old, new in zip(before[:3], after[:3], strict=True):
        np.testing.assert_array_equal(old[0, :100], new[0, :100])
        np.testing.assert_array_equal(old[1, 191:], new[1, 191:])
        assert (old[0, 100:] != new[0, 100:]).any()
    np.testing.assert_array_equal(before[3][1, 191:], after[3][1, 191:])


@EVERY_BACKEND
def test_tiles_out_of_sight_are_never_read(backend, on_gpu):
    """A tile that is only masked would still spread its NaN, through a product with zero."""
    case = draw()
    case.starts[:, 128] = True
    case.queries[:, :128] = case.keys[:, :128] = np.nan
    assert all(np.isfinite(result[:, 128:]).all() for result in run(backend, on_gpu, case)[:4])


@EVERY_BACKEND
def test_wide_vectors_and_a_short_window(backend, on_gpu):
    check(backend, on_gpu, draw(1, 130, 128)._replace(starts=None), window=64)


@pytest.mark.parametrize(("length", "window"), [(1, 5), (65, 1), (600, 257), (70, 2**40)])
def test_xla_in_float32(length, window):
    check("xla", False, draw(2, length, 8, np.float32), window)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("shape", "window"), [((3, 2048, 64), 2048), ((2, 3001, 128), 1000), ((5, 700, 64), 65), ((1, 1, 64), 1)]
)
def test_long_rows(backend, shape, window):
    check(backend, True, draw(*shape), window)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_launches_of_a_full_gpu_repeat_bit_for_bit(backend):
    case = jax.device_put(draw(16, 2048))
    first = run(backend, True, case, 2048)
    for _ in range(30):
        jax.tree.map(np.testing.assert_array_equal, run(backend, True, case, 2048), first)


def test_empty_results_pass_no_gradient_whatever_their_cotangent():
    case = draw()
    total, match, *gradients = run("xla", False, case)
    cotangents = [
        np.where(x == np.float32(EMPTY), 1e30, d) for x, d in zip((total, match), case.cotangents, strict=True)
    ]
    jax.tree.map(
        np.testing.assert_array_equal,
        list(run("xla", False, case._replace(cotangents=tuple(cotangents)))[2:]),
        gradients,
    )


@pytest.mark.parametrize("backend", ["xla", "triton"])
def test_vmap_gives_each_row_its_own_result(backend):
    case = draw(2, 70, 16)
    rows = jax.tree.map(lambda x: x[:, None] if x.ndim else np.stack([x, x]), case)
    with on_cpu(backend):
        mapped = jax.device_get(jax.vmap(program(backend, WINDOW))(rows))
    whole = run(backend, False, case)
    for ours, right in zip(mapped[:4], whole, strict=False):
        np.testing.assert_allclose(np.float32(ours[:, 0]), np.float32(right), rtol=1e-2, atol=1e-5)
    np.testing.assert_allclose(mapped[4].sum(), whole[4], rtol=1e-4)


@pytest.mark.parametrize(("size", "mapped"), [(64, False), (128, True)])
def test_pallas_lowers_for_hopper(size, mapped):
    function, case = program("pallas", WINDOW), draw(size=size)
    if mapped:
        function, case = jax.jit(jax.vmap(function)), jax.tree.map(lambda x: np.stack([x, x]), case)
    with pretend_hopper():
        text = function.trace(case).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 3


@pytest.mark.parametrize(("capability", "size"), [(90, 64), (80, 128)])
def test_triton_compiles(capability, size):
    harness = pytest.importorskip("triton_harness")
    with backends.assuming("a GPU to compile for", divmod(capability, 10)):
        kernels = harness.compile_for(capability, program("triton", WINDOW), draw(size=size))
    assert len(kernels) == 3
    for kernel in kernels:
        assert kernel.metadata.shared <= 48 * 1024
        assert not any(name in kernel.asm["ptx"] for name in ("atom.", "\tred."))
        assert size > 64 or harness.resources(kernel)["STACK"] == 0


def test_xla_takes_memory_in_proportion_to_the_length():
    with on_cpu("xla"):
        compiled = program("xla", 8192).lower(draw(1, 8192)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8192**2 // 4


def test_no_rows_or_no_tokens():
    for shape in ((0, 5), (2, 0)):
        vectors, tokens = np.zeros((*shape, 64), np.float32), np.zeros(shape, np.int32)
        assert [result.shape for result in pointer(vectors, vectors, 0.0, tokens, tokens, window=4)] == [shape, shape]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": np.zeros((2, 5, 64), np.float16)}, "queries must be bfloat16 or float32"),
        ({"keys": np.zeros((2, 5, 64), np.float32)}, r"keys must be bfloat16\[2, 5, 64\] like the queries"),
        ({"labels": np.zeros((2, 4), np.int32)}, r"labels must be int\[2, 5\], not int32\[2, 4\]"),
        ({"starts": np.zeros((2, 5), np.int32)}, r"starts must be bool\[2, 5\]"),
        ({"slope": np.zeros(2)}, "slope must be a scalar"),
        ({"window": 0}, "window must be at least 1"),
    ],
)
def test_a_wrong_operand_is_named(change, message):
    operands = dict(zip(Case._fields[:6], draw(2, 5), strict=False)) | {"window": 4}
    with pytest.raises(ValueError, match=message):
        pointer(**operands | change)


def test_a_named_kernel_refuses_what_it_cannot_take():
    with pretend_hopper():
        assert choose_backend(size=64, dtype=jnp.float32).name == "xla"
        with pytest.raises(backends.UnsupportedError, match="in bfloat16, not float32"):
            choose_backend(size=64, dtype=jnp.float32, backend="pallas")
        with pytest.raises(backends.UnsupportedError, match=r"size in \(64, 128\), not 48"):
            choose_backend(size=48, dtype=jnp.bfloat16, backend="pallas")
