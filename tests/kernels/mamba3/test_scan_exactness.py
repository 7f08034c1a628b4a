"""What holds bit for bit, and what holds however a row is cut up."""

import functools
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scan_cases import Case, backend_scan, compiled, on_cpu, values_and_gradients

from pallas_kernels.mamba3 import ScanLayout, ScanState, mamba3_reference, mamba3_scan

SETUPS = [
    pytest.param("xla", ScanLayout(3, head_size=8, state_size=16, angles=4), jnp.float32, id="xla"),
    pytest.param("xla", ScanLayout(2, 8, 16, 4, groups=2, rank=4, output_norm=True), jnp.float32, id="xla-mimo"),
    pytest.param("pallas", ScanLayout(3, rank=4), jnp.bfloat16, id="pallas-mimo", marks=pytest.mark.gpu),
    pytest.param("pallas", ScanLayout(3), jnp.bfloat16, id="pallas", marks=pytest.mark.gpu),
    pytest.param("triton", ScanLayout(3), jnp.bfloat16, id="triton", marks=pytest.mark.gpu),
]
every_backend = pytest.mark.parametrize(("backend", "layout", "dtype"), SETUPS)
CUTS = (1, 37, 63, 64, 65, 150, 199)


def scan_and_pull_back(backend, layout, projection, weights, starts, d_y):
    y, pullback = jax.vjp(lambda p: mamba3_scan(p, weights, layout, starts=starts, backend=backend), projection)
    return y, pullback(d_y.astype(y.dtype))[0]


def carry_on(scan, layout, projection, weights, starts, state):
    return scan(projection, weights, layout, starts=starts, initial_state=state)


def two_texts(layout, dtype):
    (projection, weights, _), _ = Case(layout, 2, 200, "no_decay").inputs(dtype)
    (other, _, _), _ = Case(layout, 2, 200, "no_decay", seed=1).inputs(dtype)
    return projection, other, weights, np.ones((2, 200, layout.heads * layout.head_size), np.float32)


@every_backend
def test_nothing_reaches_an_earlier_token_or_another_document(backend, layout, dtype):
    """One test, because both halves run one program."""
    assert_later_tokens_leave_earlier_outputs_alone(backend, layout, dtype)
    assert_nothing_crosses_a_document_boundary(backend, layout, dtype)


def assert_later_tokens_leave_earlier_outputs_alone(backend, layout, dtype):
    projection, other, weights, d_y = two_texts(layout, dtype)
    y, _ = compiled(scan_and_pull_back)(backend, layout, projection, weights, np.zeros((2, 200), bool), d_y)
    for cut in CUTS:
        changed = np.concatenate([projection[:, :cut], other[:, cut:]], axis=1)
        starts = np.stack([np.arange(200) == cut, np.arange(200) == cut + 1])
        y_changed, _ = compiled(scan_and_pull_back)(backend, layout, changed, weights, starts, d_y)
        assert np.array_equal(np.asarray(y)[:, :cut], np.asarray(y_changed)[:, :cut]), cut
        assert not np.array_equal(np.asarray(y)[:, cut], np.asarray(y_changed)[:, cut]), cut


def assert_nothing_crosses_a_document_boundary(backend, layout, dtype):
    projection, other, weights, ones = two_texts(layout, dtype)
    run = functools.partial(compiled(scan_and_pull_back), backend, layout)
    for cut in CUTS:
        starts = np.tile(np.arange(200) == cut, (2, 1))
        d_y = ones * (np.arange(200) >= cut)[:, None]
        changed = np.concatenate([other[:, :cut], projection[:, cut:]], axis=1)
        y, gradient = jax.device_get(run(projection, weights, starts, d_y))
        y_changed, _ = jax.device_get(run(changed, weights, starts, d_y))
        assert np.array_equal(y[:, cut:], y_changed[:, cut:]), cut
        assert not gradient[:, :cut].any(), cut
        assert gradient[:, cut:].any(), cut


@every_backend
def test_a_row_in_pieces_equals_the_whole(backend, layout, dtype):
    (projection, weights, _), starts = Case(layout, 2, 140, "no_decay", starts=(69,)).inputs(dtype)
    state, pieces = ScanState.zeros(2, layout), []
    for piece in (slice(0, 69), slice(69, 70), slice(70, 139), slice(139, 140)):
        y, state = compiled(carry_on)(
            backend_scan(backend), layout, projection[:, piece], weights, starts[:, piece], state
        )
        pieces.append(np.asarray(y, np.float32))
    with on_cpu("xla"):
        whole, _ = compiled(carry_on)(mamba3_reference, layout, projection, weights, starts, None)
    error = np.linalg.norm(np.concatenate(pieces, axis=1) - whole) / np.linalg.norm(whole)
    assert error < (1e-4 if dtype == jnp.float32 else 1e-2)


@pytest.mark.parametrize("place", [pytest.param(on_cpu), pytest.param(nullcontext, marks=pytest.mark.gpu)])
def test_the_gate_has_a_gradient_where_it_is_shut(place):
    """The Pallas kernels divide y by the gate. Channels have a z of 0, of next to nothing, and far to either side."""
    layout = ScanLayout(1)
    (projection, weights, _), _ = Case(layout, 1, 32).inputs(jnp.bfloat16)
    projection[..., :8] = [0.0, -0.0, -2e-20, 1e-30, -1.28, -200, 200, 1e-3]
    operands = layout, projection, weights, None, np.ones((1, 32, 64), np.float32)
    with place("pallas"):
        ours = np.float32(compiled(scan_and_pull_back)("pallas", *operands)[1][0, :, :8])
    truth = np.float32(compiled(scan_and_pull_back)("xla", *operands)[1][0, :, :8])
    assert np.abs(truth[:, 0]).max() > 1
    assert np.abs(ours - truth).max() < 2e-2 * np.abs(truth[:, 0]).max()


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "rank"), [("xla", 1), ("pallas", 1), ("triton", 1), ("pallas", 4)])
def test_launches_repeat_bit_for_bit(backend, rank):
    """Enough blocks to fill the GPU several times over, which is where a race would show."""
    case = Case(ScanLayout(24, rank=rank), 16, 1000, starts=(0, 300, 640), states=True)
    operands, starts = jax.device_put(case.inputs(jnp.bfloat16))
    launch = functools.partial(compiled(values_and_gradients), backend_scan(backend), case.layout, starts, operands)
    same = jax.jit(lambda a, b: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all())
    first = launch()
    assert all(same(first, launch()) for _ in range(100))


def first_and_last_rows(backend, layout, row, weights, starts):
    """Of the outputs and of the gradients, when `row` is repeated for each row of `starts`."""
    projection, d_y = (jnp.tile(part, (len(starts), 1, 1)) for part in (row, row[..., : layout.heads * 64]))
    results = scan_and_pull_back(backend, layout, projection, weights, starts, d_y)
    return [(result[0], result[-1]) for result in results]


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    """Equal rows give equal results, when the saved states and SISO's projection or MIMO's outputs pass 2**31.

    The cases share one process's memory, largest first. SISO on Pallas is fused at length 2048, and not at 2047.
    """
    siso = [("triton", 1, 352, 2048), ("pallas", 1, 352, 2048), ("pallas", 1, 352, 2047)]
    for backend, rank, rows, length in [("pallas", 4, 176, 2048), *siso]:
        case = Case(ScanLayout(24, rank=rank), 1, length, starts=(700,))
        (row, weights, _), starts = case.inputs(jnp.bfloat16)
        assert rows * max(row.size, length * rank * 24 * 64) > 2**31
        ends = compiled(first_and_last_rows)(backend, case.layout, row, weights, np.tile(starts, (rows, 1)))
        for first, last in jax.device_get(ends):
            assert first.any(), f"{backend} {case}"
            assert np.array_equal(first, last), f"{backend} {case}"
