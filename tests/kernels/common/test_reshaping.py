"""No reshape that would go wrong on a padded tile is left where XLA could fuse it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from scan_cases import Case, backend_scan

from pallas_kernels.common.reshaping import reshape
from pallas_kernels.mamba3 import ScanLayout
from pallas_kernels.mamba3_step import mamba3_step


def survives_padding(old, new):
    def padded(shape):
        numbers = 1 + np.arange(np.prod(shape, dtype=int)).reshape(1, *shape)
        return np.pad(numbers, [(0, (1 << (size - 1).bit_length()) - size) for size in numbers.shape]).ravel()

    return np.array_equal(padded(old), padded(new))


def reshapes(jaxpr):
    """Each reshape's two shapes, and whether it has barriers on both sides."""
    barriers = [equation for equation in jaxpr.eqns if equation.primitive.name == "optimization_barrier"]
    after, before = ({id(v) for barrier in barriers for v in getattr(barrier, side)} for side in ("outvars", "invars"))
    for equation in jaxpr.eqns:
        if equation.primitive.name == "reshape":
            (old,), (new,) = equation.invars, equation.outvars
            yield old.aval.shape, new.aval.shape, id(old) in after and id(new) in before
        for inner in jaxprs_in_params(equation.params):
            yield from reshapes(inner)


def fenced_reshapes(function, *operands):
    """Counts them, and checks that they are just those which need it."""
    jaxpr = jax.make_jaxpr(function)(*operands).jaxpr
    found = list(reshapes(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]))
    assert not [(old, new, fenced) for old, new, fenced in found if fenced == survives_padding(old, new)]
    return sum(fenced for *_, fenced in found)


@pytest.mark.parametrize(
    ("old", "new", "count"),
    [((2, 2, 3), (2, 6), 1), ((6, 4), (2, 3, 4), 1), ((3, 2), (6,), 0), ((5, 1, 3), (5, 3), 0), ((3, 8), (6, 4), 0)],
)
def test_only_an_inner_axis_that_would_be_padded_gets_barriers(old, new, count):
    array = np.arange(np.prod(old), dtype=np.float32).reshape(old)
    np.testing.assert_array_equal(reshape(array, *new), array.reshape(new))
    assert fenced_reshapes(lambda array: reshape(array, *new), array) == count


@pytest.mark.parametrize(
    ("layout", "length", "is_ragged"),
    [(ScanLayout(9, 6, 10, 3, groups=3, rank=3, output_norm=True), 50, True), (ScanLayout(3, 4, 8, 2), 70, False)],
)
def test_the_step_the_scan_and_its_gradient_fence_all_such_reshapes(layout, length, is_ragged):
    operands, starts = Case(layout, 2, length, starts=(3,), states=True).inputs(jnp.bfloat16)

    def scan(*operands):
        def forward(projection, weights, state):
            return backend_scan("xla")(projection, weights, layout, starts=starts, initial_state=state)

        results, pull_back = jax.vjp(forward, *operands)
        return results, pull_back(results)

    def step(projection, weights, state):
        return mamba3_step(projection[:, 0], weights, layout, state, backend="xla")

    assert bool(fenced_reshapes(step, *operands)) == bool(fenced_reshapes(scan, *operands)) == is_ragged
