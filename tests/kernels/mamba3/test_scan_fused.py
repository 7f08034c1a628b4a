"""The Pallas path that also does the small fields' work in kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scan_cases import REGIMES, Case, backend_scan, check, check_each, compiled, on_cpu, values_and_gradients
from simulated_hopper import pretend_hopper
from test_scan_exactness import scan_and_pull_back
from test_scan_transforms import vmap_and_remat

from pallas_kernels.mamba3 import ScanLayout, chunks
from pallas_kernels.mamba3.fields import split_fields
from pallas_kernels.mamba3.pallas import backward_chunks, fused, scalars, tiles, totals, vectors
from pallas_kernels.mamba3.pallas.backward_chunks.block import PAIRS, Outputs
from pallas_kernels.mamba3.pallas.bounds import make_bounds
from pallas_kernels.mamba3.tables import DT, make_tables
from pallas_kernels.mamba3.terms import KEY, make_terms

LAYOUT = ScanLayout(8)
STARTS = (5, 6, 7, 40, 63, 128, 191)


def test_values_and_gradients_interpreted():
    check("pallas", Case(LAYOUT, 1, 128, "no_decay", starts=(5, 6)), jnp.bfloat16, interpreted=True)


def scalars_both_ways(_, layout, projection, weights, starts, sums, d_speed):
    """The tables and the small fields' gradients, from XLA and from the kernels. The overlap is the biases' alone."""
    documents = chunks.document_numbers(starts, 64)

    def by_xla(rest):
        raw = split_fields(projection, layout, in_place=False)[1]
        tables = make_tables(make_terms(0 * raw, rest, weights, layout, starts)[0], documents)
        return tables.speed, tables.scalars

    first = layout.columns["dt"].start
    tables, pullback = jax.vjp(by_xla, projection[..., first:].astype(jnp.float32))
    d_tables = backward_chunks.table_gradients(Outputs(None, None, sums, d_speed, sums), rank=1)
    overlap = jnp.broadcast_to((weights.B_bias * weights.C_bias).sum(-1), (*documents.shape, layout.heads))
    operands, d_projection = (projection, weights, make_bounds(documents), overlap), jax.new_ref(projection)
    made = scalars.make_scalars(*operands, layout)
    scalars.scalar_gradients(d_projection, *operands, *made[1:], sums, d_speed, layout)
    return (*tables, *pullback((d_tables.speed, d_tables.scalars))), (*made[:2], jax.freeze(d_projection)[..., first:])


@pytest.mark.parametrize("layout", [LAYOUT, ScanLayout(40, decay="softplus")], ids=["8", "40-softplus"])
def test_scalars_equal_those_of_xla_from_tiny_to_huge_steps(layout):
    regimes = ("tiny_dt", "wild")
    inputs = [Case(layout, 1, 128, regime).inputs(jnp.bfloat16)[0] for regime in regimes]
    projection, weights = np.concatenate([operands[0] for operands in inputs]), inputs[-1][1]
    projection[0, 20:22, layout.columns["dt"]] = -200  # A weight of zero.
    starts = np.stack([np.isin(np.arange(128), row) for row in ((5, 6, 40, 127), (0, 63, 64))])
    random = np.random.default_rng(0)
    sums = random.standard_normal((8, 2, 2, layout.heads, 64), np.float32)
    sums[PAIRS + KEY, ..., -1] = 0  # No token of a chunk comes after its last.
    d_speed = random.standard_normal((2, 2, 2, 64, 32), np.float32)
    with on_cpu("pallas"):
        results = compiled(scalars_both_ways)(None, layout, projection, weights, starts, sums, d_speed)
        (speed, table, gradient), (our_speed, our_table, our_gradient) = jax.device_get(results)
    np.testing.assert_allclose(our_speed, speed, rtol=1e-6)
    np.testing.assert_allclose(our_table[:, :, :, DT], table[:, :, :, DT], rtol=1e-6)
    np.testing.assert_allclose(our_table, table, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(our_gradient.astype(np.float32), gradient, rtol=2**-8 + 1e-4, atol=1e-5)


def vectors_both_ways(_, layout, projection, weights, d_vectors, d_overlap):
    """The normalised vectors, the overlap and their gradients, from their definition and from the kernels."""
    columns = slice(layout.columns["B"].start, layout.columns["C"].stop)
    scales, biases = jnp.stack([weights.B_norm, weights.C_norm]), jnp.stack([weights.B_bias, weights.C_bias], axis=1)

    def defined(raw, scales, biases):
        raw = raw.reshape(-1, 1, 64, 2, 128)
        normed = raw / jnp.sqrt(jnp.mean(raw**2, axis=-1, keepdims=True) + 1e-5) * scales
        return normed.reshape(d_vectors.shape), jnp.prod(normed[:, :, :, None] + biases, axis=-2).sum(axis=-1)

    values, pullback = jax.vjp(defined, projection[..., columns].astype(jnp.float32), scales, biases)
    made, d_projection = vectors.make_vectors(projection, weights, biases, layout), jax.new_ref(projection)
    small = vectors.vector_gradients(d_projection, projection, weights, biases, made[0], d_vectors, d_overlap, layout)
    truth = *values, *pullback((d_vectors.astype(jnp.float32), d_overlap))
    return truth, (
        *made,
        jax.freeze(d_projection)[..., columns],
        *(parts.sum(axis=(0, 1), dtype=jnp.float32) for parts in small),
    )


def test_vectors_follow_their_definition_in_every_row():
    (projection, weights, _), _ = Case(LAYOUT, 2, 64).inputs(jnp.bfloat16)
    projection[0, 9, LAYOUT.columns["B"]] = 0
    random = np.random.default_rng(0)
    d_vectors, d_overlap = (random.standard_normal((2, 1, 64, size), np.float32) for size in (256, LAYOUT.heads))
    with on_cpu("pallas"):
        run = compiled(vectors_both_ways)
        results = jax.device_get(run(None, LAYOUT, projection, weights, d_vectors.astype(jnp.bfloat16), d_overlap))
    for truth, ours in zip(*results, strict=True):
        errors = np.linalg.norm(ours.astype(np.float32) - truth, axis=-1) / np.linalg.norm(truth, axis=-1)
        assert errors.max() < 1e-2


def test_totals_sum_every_chunk_of_every_part():
    random = np.random.default_rng(0)
    small, *large = (random.integers(-9, 9, (2, 65, *shape)) for shape in [(2, 32), (2, 2, 64), (2, 2, 64)])
    with on_cpu("pallas"):
        pairs = [np.float32(small)], [np.float32(large[0]), large[1].astype(jnp.bfloat16)]
        results = jax.device_get(jax.jit(totals.totals)(*pairs))
    truths = *small.sum(axis=(0, 1)), *sum(large).sum(axis=(0, 1)).swapaxes(0, 1)
    assert all(np.array_equal(*pair) for pair in zip(results, truths, strict=True))


@pytest.mark.parametrize("heads", fused.HEADS)
def test_no_parked_gradient_is_overwritten_before_it_is_read(heads):
    owners = np.full(ScanLayout(heads).width, -1)
    for head in range(heads):
        start = 128 * tiles.parking_place(head, heads)
        assert owners[start : start + 128].tolist() == [-1] * 128
        owners[start : start + 128] = head
    of_z, of_x = owners[: 2 * heads * 64].reshape(2, heads, 64).max(axis=2)
    assert (of_x <= np.arange(heads)).all()
    assert (of_z <= np.maximum(np.arange(heads) - 2, -1)).all()


@pytest.mark.parametrize(
    ("layout", "length", "spare"),
    [
        (ScanLayout(12), 64, 0),
        (ScanLayout(72), 64, 0),
        (ScanLayout(8, groups=2), 64, 0),
        (ScanLayout(8, rank=2), 64, 0),
        (LAYOUT, 65, 0),
        (LAYOUT, 64, 8),
    ],
)
def test_other_shapes_take_the_general_path(layout, length, spare):
    assert not fused.applies(layout, (1, length, layout.width + spare))


@pytest.mark.parametrize("states", [False, True])
def test_only_a_call_without_states_is_fused(states):
    operands, _ = Case(LAYOUT, 1, 64, states=states).inputs(jnp.bfloat16)
    with pretend_hopper():
        program = jax.make_jaxpr(lambda p, w, state: backend_scan("auto")(p, w, LAYOUT, initial_state=state))(*operands)
    assert "mamba3_forward" in str(program)
    assert ("mamba3_scalars" in str(program)) != states


@pytest.mark.parametrize("length", [128, 120])
def test_y_is_kept_once_with_the_projection_after_it(length):
    (projection, weights, _), _ = Case(LAYOUT, 1, length).inputs(jnp.bfloat16)
    layer = jax.jit(lambda projection, matrix: backend_scan("pallas")(projection, weights, LAYOUT)[0] @ matrix)
    with pretend_hopper():
        kept = jax.eval_shape(lambda: jax.vjp(layer, projection, jnp.ones((512, 8), jnp.bfloat16))[1])
    assert [leaf.shape for leaf in jax.tree.leaves(kept)].count((1, length, 512)) == 1


def test_it_lowers_for_hopper_under_vmap_and_remat():
    operands, starts = Case(LAYOUT, 2, 128, starts=(9,)).inputs(jnp.bfloat16)
    program = jax.jit(values_and_gradients, static_argnums=(0, 1))
    with pretend_hopper():
        traced = program.trace(vmap_and_remat(backend_scan("pallas")), LAYOUT, starts, operands)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mamba3_scalar_gradients" in text


@pytest.mark.gpu
def test_values_and_gradients_in_every_regime():
    assert fused.applies(LAYOUT, (3, 320, LAYOUT.width))
    check_each(["pallas"], Case(LAYOUT, 3, 320, starts=STARTS), REGIMES)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *(Case(LAYOUT, 1, 16_384, regime) for regime in ("no_decay", "huge_dt_weak_decay", "wild")),
        Case(ScanLayout(24), 2, 512, starts=(0, 400)),
        Case(ScanLayout(64, decay="softplus"), 2, 64),
    ],
    ids=str,
)
def test_values_and_gradients(case):
    assert fused.applies(case.layout, (case.rows, case.length, case.layout.width))
    check("pallas", case, jnp.bfloat16)


@pytest.mark.gpu
def test_launches_repeat_and_nothing_leaks():
    """Enough blocks to fill the GPU several times over, which is where a race would show."""
    layout, cut = ScanLayout(24), 640
    (projection, weights, _), starts = Case(layout, 16, 1024, "no_decay", starts=(300, cut)).inputs(jnp.bfloat16)
    d_y = np.broadcast_to(np.arange(1024)[:, None] >= cut + 16, (16, 1024, 24 * 64))
    launch = functools.partial(compiled(scan_and_pull_back), "pallas", layout)
    operands = jax.device_put((projection, weights, starts, d_y))
    first = launch(*operands)
    assert all(all(map(jnp.array_equal, first, launch(*operands))) for _ in range(100))
    y, gradient = jax.device_get(first)
    assert gradient[:, cut:].any()
    assert not gradient[:, :cut].any()
    for changed, kept in [(slice(65, 300), slice(65)), (slice(300), slice(316, None))]:
        other = projection.copy()
        other[:, changed] = projection[::-1, changed]
        other_y = np.asarray(launch(other, *operands[1:])[0])
        assert np.array_equal(other_y[:, kept], y[:, kept])
        assert not np.array_equal(other_y[:, changed], y[:, changed])
