"""The kernels that normalise B and C and take their overlap, as `terms.make_terms` does, and its derivative."""

import math

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ...common import mosaic
from ...common.mosaic import Ref, Sum, bf16, f32
from ..operands import NORM_EPSILON, Projection, ScanLayout, ScanWeights
from ..tables import CHUNK, Vectors
from ..terms import KEY, QUERY
from . import tiles
from .tiles import STATE, Overlap

PARTS = 64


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
) -> tuple[Float[Array, "2 128"], Float[Array, "heads 2 128"]]:
    """Writes the columns of B and C. Returns the gradients of their norms' scales and, by the overlap, their biases."""
    rows, chunks, _, heads = d_overlap.shape

    def mamba3_vector_gradients(inputs: tuple[Ref, ...], d_scales: Ref, **smem: Ref) -> None:
        projection, scales, biases, vectors, d_vectors, d_overlap = inputs
        row, chunk, side = (lax.axis_index(name) for name in ("row", "chunk", "side"))
        mosaic.fetch(
            smem["loaded"],
            (_raw(projection, row, chunk, side, layout), smem["raw_s"]),
            (tiles.shared_vectors(d_vectors, row, chunk, side), smem["d_vectors_s"]),
            (tiles.shared_vectors(vectors, row, chunk, 1 - side), smem["other_s"]),
            (biases.at[1 - side], smem["other_biases_s"]),
        )
        by_head = mosaic.load_direct(d_overlap.at[row, chunk])
        plgpu.barrier_wait(smem["loaded"])
        start = mosaic.load_wide(smem["other_s"]) * mosaic.broadcast_per_row(by_head.sum(axis=1), STATE)
        start += mosaic.load_wide(smem["d_vectors_s"])
        d_scaled, _ = mosaic.multiply(Sum([(tiles.padded(by_head, CHUNK).astype(bf16), smem["other_biases_s"])], start))
        unit, factor = _unit(smem["raw_s"])
        d_scales[row, chunk, side] = (d_scaled * unit).sum(axis=0)
        d_unit = d_scaled * mosaic.per_column(scales.at[side])
        along = mosaic.broadcast_per_row((d_unit * unit).sum(axis=1) / STATE, STATE)
        smem["raw_s"][...] = (factor * (d_unit - unit * along)).astype(bf16)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem["raw_s"], _raw(d_projection, row, chunk, side, layout))
        plgpu.wait_smem_to_gmem(0)

    scales = jnp.stack([weights.B_norm, weights.C_norm])
    by_side = jnp.pad(biases.astype(bf16).swapaxes(0, 1), ((0, 0), (0, CHUNK - heads), (0, 0)))
    d_scales = mosaic.kernel(
        mamba3_vector_gradients,
        write=((rows, chunks, 2, STATE), f32),
        scratch_types={
            **dict.fromkeys(("raw_s", "d_vectors_s", "other_s", "other_biases_s"), mosaic.operand_buffer(CHUNK, STATE)),
            "loaded": plgpu.Barrier(num_arrivals=4),
        },
        grid={"row": rows, "chunk": chunks, "side": 2},
        params=mosaic.PRECISE_PARAMS,
    )((projection, scales, by_side, vectors, d_vectors, d_overlap))
    # In parts, since cuBLAS would leave so long a sum with so small a result to a few multiprocessors.
    parts = (x.reshape(math.gcd(rows * chunks, PARTS), -1, x.shape[-1]) for x in (d_overlap.astype(bf16), vectors))
    with_vectors = lax.optimization_barrier(jnp.einsum("pth,ptn->phn", *parts, preferred_element_type=f32)).sum(axis=0)
    of_other = with_vectors.reshape(biases.shape) + d_overlap.sum(axis=(0, 1, 2))[:, None, None] * biases
    return jnp.stack([d_scales[:, :, side].sum(axis=(0, 1)) for side in (KEY, QUERY)]), of_other[:, ::-1]


def _raw(projection: Ref, row: Array, chunk: Array, side: Array | int, layout: ScanLayout) -> Ref:
    """A chunk of B or C. They follow z and x, which are as wide together as a state for each head."""
    return tiles.wide_window(projection, row, chunk, layout.heads + side)


def _unit(raw: Ref) -> tuple[Array, Array]:
    """The vectors at a mean square of one, and the factor that took them there."""
    wide = mosaic.load_wide(raw)
    factor = mosaic.broadcast_per_row(lax.rsqrt((wide * wide).sum(axis=1) / STATE + NORM_EPSILON), STATE)
    return wide * factor, factor
