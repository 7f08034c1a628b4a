"""The derivative that joins the kernels."""

import functools

import jax
from jaxtyping import Array

from ..chunks import Documents
from ..operands import Projection
from ..tables import DT, Operands, Tables, TiledSsm
from .angles import running_angles
from .outputs import outputs
from .sizes import Sizes
from .states import chunk_states, state_gradients
from .value_gradients import value_gradients
from .vector_gradients import vector_gradients

type Results = tuple[Array, Array, Array]
type Residuals = tuple[Operands, Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scan(sizes: Sizes, projection: Projection, tables: Tables, documents: Documents, initial: TiledSsm) -> Results:
    """Returns y, the final state, and the last token's angles in turns.

    The caller must turn the final state back by those angles. It then acts as one more query after the last token,
    which the angle steps' gradients already count, so the angles' own cotangent is dropped.
    """
    return _forward(sizes, projection, tables, documents, initial)[0]


def _forward(
    sizes: Sizes, projection: Array, tables: Tables, documents: Array, initial: Array
) -> tuple[Results, Residuals]:
    angles, turns = running_angles(sizes, tables, documents)
    operands = Operands(projection, tables, documents, angles)
    entering, final = chunk_states(sizes, operands, initial)
    return (outputs(sizes, operands, entering), final, turns), (operands, entering)


def _backward(sizes: Sizes, residuals: Residuals, cotangents: Results) -> tuple[Array, Tables, None, Array]:
    (operands, entering), (d_y, d_final, _) = residuals, cotangents
    d_leaving, d_initial = state_gradients(sizes, operands, d_y, d_final)
    shared = sizes, operands, d_y, entering, d_leaving
    d_projection, d_scalars, d_scores, spanning = value_gradients(*shared)
    d_vectors, d_biases, d_speed, d_dt = vector_gradients(*shared, d_scores, spanning)
    return d_projection, Tables(d_vectors, d_biases, d_speed, d_scalars.at[:, :, :, DT].set(d_dt)), None, d_initial


scan.defvjp(_forward, _backward)
