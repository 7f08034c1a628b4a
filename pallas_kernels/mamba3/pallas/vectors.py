"""The kernels that normalise B and C and take their overlap, as `terms.make_terms` does, and its derivative."""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ...common import mosaic
from ...common.mosaic import Ref, Sum, bf16, f32
from ..operands import NORM_EPSILON, Projection, ScanLayout, ScanWeights
from ..tables import CHUNK, Vectors
from ..terms import KEY, QUERY
from . import tiles
from .tiles import STATE, Overlap


def make_vectors(
    projection: Projection, weights: ScanWeights, biases: Float[Array, "heads 2 128"], layout: ScanLayout
) -> tuple[Vectors, Overlap]:
    """Returns `Tables.vectors`, and each head's (C + C_bias) . (B + B_bias)."""
    rows, chunks, heads = len(projection), projection.shape[1] // CHUNK, layout.heads

    def mamba3_vectors(
        projection: Ref, scales: tuple[Ref, Ref], biases: Ref, constant: Ref, vectors: Ref, overlap: Ref, **smem: Ref
    ) -> None:
        row, chunk = lax.axis_index("row"), lax.axis_index("chunk")
        vectors_s, biases_s = smem["vectors_s"], smem["biases_s"]
        for side in (KEY, QUERY):
            mosaic.fetch(
                smem["loaded"],
                (_raw(projection, row, chunk, side, layout), vectors_s.at[side]),
                (biases.at[:, side * STATE : (side + 1) * STATE], biases_s.at[side]),
            )
        plgpu.barrier_wait(smem["loaded"])
        for side in (KEY, QUERY):
            vectors_s[side] = (_unit(vectors_s.at[side])[0] * mosaic.per_column(scales[side])).astype(bf16)
        plgpu.commit_smem()
        for side in (KEY, QUERY):
            plgpu.copy_smem_to_gmem(vectors_s.at[side], tiles.shared_vectors(vectors, row, chunk, side))
        with_biases, shared = mosaic.multiply(
            Sum([(vectors_s.at[side], mosaic.transposed(biases_s.at[1 - side])) for side in (KEY, QUERY)]),
            meanwhile=lambda: (mosaic.load_wide(vectors_s.at[KEY]) * mosaic.load_wide(vectors_s.at[QUERY])).sum(axis=1),
        )
        overlap[row, chunk] = with_biases + mosaic.broadcast_per_row(shared, heads) + mosaic.per_column(constant)
        plgpu.wait_smem_to_gmem(0)

    joined, constant = biases.astype(bf16).reshape(heads, -1), jnp.sum(weights.B_bias * weights.C_bias, axis=-1)
    vectors, overlap = mosaic.kernel(
        mamba3_vectors,
        write=[((rows, chunks, CHUNK, 2 * STATE), bf16), ((rows, chunks, CHUNK, heads), f32)],
        scratch_types={
            "vectors_s": mosaic.operand_buffer(2, CHUNK, STATE),
            "biases_s": mosaic.operand_buffer(2, heads, STATE),
            "loaded": plgpu.Barrier(num_arrivals=4),
        },
        grid={"row": rows, "chunk": chunks},
        params=mosaic.PRECISE_PARAMS,
    )(projection, (weights.B_norm, weights.C_norm), joined, constant)
    return vectors, overlap


def vector_gradients(
    d_projection: Ref,
    projection: Projection,
    weights: ScanWeights,
    biases: Float[Array, "heads 2 128"],
    vectors: Vectors,
    d_vectors: Vectors,
    d_overlap: Overlap,
    layout: ScanLayout,
) -> tuple[Float[Array, "rows chunks 2 128"], Float[Array, "rows chunks heads 2 128"]]:
    """Writes the columns of B and C. Returns each chunk's gradients of their scales and, by the overlap, biases."""
    rows, chunks, _, heads = d_overlap.shape

    def mamba3_vector_gradients(inputs: tuple[Ref, ...], d_scales: Ref, d_biases: Ref, **smem: Ref) -> None:
        projection, scales, biases, vectors, d_vectors, d_overlap = inputs
        row, chunk, side = (lax.axis_index(name) for name in ("row", "chunk", "side"))
        other_s, other_biases_s = smem["other_s"], smem["other_biases_s"]
        mosaic.fetch(
            smem["loaded"],
            (_raw(projection, row, chunk, side, layout), smem["raw_s"]),
            (tiles.shared_vectors(d_vectors, row, chunk, side), smem["d_vectors_s"]),
            (tiles.shared_vectors(vectors, row, chunk, 1 - side), other_s),
        )
        other_biases_s[...] = mosaic.zeros(CHUNK, STATE).astype(bf16)
        plgpu.commit_smem()
        mosaic.fetch(smem["loaded"], (biases.at[:, pl.ds((1 - side) * STATE, STATE)], other_biases_s.at[:heads]))
        by_head = tiles.padded(mosaic.load_direct(d_overlap.at[row, chunk]), CHUNK)
        plgpu.barrier_wait(smem["loaded"])
        start = mosaic.load_wide(other_s) * mosaic.broadcast_per_row(by_head.sum(axis=1), STATE)
        start += mosaic.load_wide(smem["d_vectors_s"])
        by_head_s = smem["d_vectors_s"].at[:, :CHUNK]
        by_head_s[...] = by_head.astype(bf16)
        plgpu.commit_smem()
        d_scaled, _ = mosaic.multiply(Sum([(by_head_s, other_biases_s)], start))
        unit, factor = _unit(smem["raw_s"])
        d_scales[row, chunk, side] = (d_scaled * unit).sum(axis=0)
        d_unit = d_scaled * jnp.where(side == KEY, *map(mosaic.per_column, scales))
        along = mosaic.broadcast_per_row((d_unit * unit).sum(axis=1) / STATE, STATE)
        smem["raw_s"][...] = (factor * (d_unit - unit * along)).astype(bf16)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem["raw_s"], _raw(d_projection, row, chunk, side, layout))

        # These tiles have a row for each head.
        of_head = mosaic.load_wide(mosaic.transposed(by_head_s)).sum(axis=1)
        start = mosaic.load_wide(other_biases_s) * mosaic.broadcast_per_row(of_head, STATE)
        other_biases_s[...] = mosaic.multiply(Sum([(mosaic.transposed(by_head_s), other_s)], start))[0].astype(bf16)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(other_biases_s.at[:heads], tiles.shared_vectors(d_biases, row, chunk, side))
        plgpu.wait_smem_to_gmem(0)

    scales, joined = (weights.B_norm, weights.C_norm), biases.astype(bf16).reshape(heads, -1)
    d_scales, d_biases = mosaic.kernel(
        mamba3_vector_gradients,
        write=[((rows, chunks, 2, STATE), f32), ((rows, chunks, *joined.shape), bf16)],
        scratch_types={
            **dict.fromkeys(("raw_s", "d_vectors_s", "other_s", "other_biases_s"), mosaic.operand_buffer(CHUNK, STATE)),
            "loaded": plgpu.Barrier(num_arrivals=4),
        },
        grid={"row": rows, "chunk": chunks, "side": 2},
        params=mosaic.PRECISE_PARAMS,
    )((projection, scales, joined, vectors, d_vectors, d_overlap))
    return d_scales, d_biases.reshape(rows, chunks, *biases.shape)


def _raw(projection: Ref, row: Array, chunk: Array, side: Array | int, layout: ScanLayout) -> Ref:
    """A chunk of B or C. They follow z and x, which are as wide together as a state for each head."""
    return tiles.wide_window(projection, row, chunk, layout.heads + side)


def _unit(raw: Ref) -> tuple[Array, Array]:
    """The vectors at a mean square of one, and the factor that took them there."""
    wide = mosaic.load_wide(raw)
    factor = mosaic.broadcast_per_row(lax.rsqrt((wide * wide).sum(axis=1) / STATE + NORM_EPSILON), STATE)
    return wide * factor, factor
