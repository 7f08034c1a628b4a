"""The one-token step on every backend. Without a GPU, the kernels are interpreted and compiled."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scan_cases import REGIMES, Case, on_cpu, relative_errors

from pallas_kernels import backends
from pallas_kernels.backends import UnsupportedError
from pallas_kernels.mamba3 import ScanLayout, ScanState, mamba3_reference, mamba3_scan
from pallas_kernels.mamba3_step import choose_backend, mamba3_step
from pallas_kernels.mamba3_step.scalars import coefficients

EVERY_OPTION = {"groups": 2, "rank": 2, "decay": "softplus", "output_norm": True}
SISO = ScanLayout(1, state_size=96, angles=32)
MIMO = ScanLayout(4, state_size=64, angles=32, **EVERY_OPTION)
RAGGED = ScanLayout(3, head_size=5, state_size=11, angles=3)
STILL = ScanLayout(4, head_size=3, state_size=4, angles=0, **EVERY_OPTION)
gpu = pytest.mark.gpu


def pretend(capability):
    return backends.assuming("a GPU", capability)


@jax.jit(static_argnums=(0, 1))
def steps(backend, layout, projection, weights, state, starts):
    """A loop over the tokens, with the results of `mamba3_reference`."""

    def advance(state, token):
        return mamba3_step(token[0], weights, layout, state, starts=token[1], backend=backend)[::-1]

    state, y = jax.lax.scan(advance, state, (projection.swapaxes(0, 1), starts.T))
    return y.swapaxes(0, 1), state


def named(y, state):
    """An angle near zero may come back near 2 pi, so it is compared as a point on the circle."""
    y, state = jax.tree.map(lambda value: np.asarray(value, np.float64), (y, state))
    return {"y": y, **state._replace(angle=np.exp(1j * state.angle))._asdict()}


reference = jax.jit(mamba3_reference, static_argnums=2)


@functools.cache
def operands_and_truth(case):
    (projection, weights, state), starts = case.inputs(np.float32)
    for part in state:
        part[starts[:, 0]] = np.nan  # A start must drop the state, not multiply it by zero.
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        truth = reference(np.float64(projection), weights, case.layout, starts=starts, initial_state=state)
        return (projection, weights, state, starts), named(*truth)


def check(backend, case, dtype=jnp.float32):
    (projection, *operands), truth = operands_and_truth(case)
    y, state = steps(backend, case.layout, projection.astype(dtype), *operands)
    assert y.dtype == dtype
    errors = relative_errors(named(y, state), truth)
    assert errors.pop("y") < (1e-4 if dtype == jnp.float32 else 4e-3)  # Only y is rounded.
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


def short(layout, regime="typical"):
    """The first row starts a document at its first token, and the second one token later."""
    return Case(layout, 3, 2, regime, starts=(0,), states=True)


@pytest.mark.parametrize(
    ("backend", "layout", "dtype"),
    [
        ("xla", SISO, jnp.bfloat16),
        ("xla", MIMO, jnp.float32),
        ("xla", STILL, jnp.float32),
        ("triton", RAGGED, jnp.bfloat16),
        ("triton", MIMO, jnp.float32),
        ("triton", STILL, jnp.float32),
        ("pallas", SISO, jnp.bfloat16),
        ("pallas", MIMO, jnp.float32),
    ],
)
def test_steps_follow_the_float64_recurrence(backend, layout, dtype):
    with on_cpu(backend):
        check(backend, short(layout), dtype)


@pytest.mark.parametrize("regime", ["tiny_dt", "no_decay", "wild"])
def test_triton_keeps_its_precision_at_the_extremes(regime):
    with on_cpu("triton"):
        check("triton", short(RAGGED, regime))


def test_the_other_backends_coefficients_keep_their_precision_at_the_extremes():
    raw = np.float32(np.linspace(-40, 40, 801))
    dt = np.logaddexp(np.float64(raw), 0)
    decay, mix = np.exp(-np.maximum(dt[::-1], 1e-4) * dt), 1 / (1 + np.exp(-np.float64(raw)))
    results = jax.jit(coefficients, static_argnums=3)(raw, raw[::-1], raw, "softplus")
    np.testing.assert_allclose(results, [dt, decay, decay * dt * mix[::-1], dt * mix], rtol=1e-5)


def shapes_of(layout, rows, length=2):
    (_, weights, _), _ = Case(layout, 1, 1).inputs(jnp.bfloat16)
    projection = jax.ShapeDtypeStruct((rows, length, layout.width), jnp.bfloat16)
    state = jax.eval_shape(lambda: ScanState.zeros(rows, layout))
    return projection, weights, state, jax.ShapeDtypeStruct((rows, length), bool)


@pytest.mark.parametrize("layout", [ScanLayout(3), MIMO])
def test_pallas_lowers_to_one_kernel_that_updates_the_state_in_place(layout):
    with pretend((9, 0)):
        traced = steps.trace("pallas", layout, *shapes_of(layout, 128))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    before, call, after = re.split("(.*custom_call @mosaic_gpu.*)", text)
    assert call.count("output_operand_alias<") == len(ScanState._fields)
    # Without a barrier on each side, XLA can lose the update: see `common.in_place`.
    assert "optimization_barrier" in before.rpartition("func.func")[2]
    assert "optimization_barrier" in after.partition("func.func")[0]


@pytest.mark.parametrize(
    ("capability", "layout"), [(80, ScanLayout(24)), (89, RAGGED), (90, MIMO), (100, ScanLayout(24))]
)
def test_triton_compiles_to_one_kernel_that_fits(capability, layout):
    harness = pytest.importorskip("triton_harness")
    with pretend(divmod(capability, 10)):
        (kernel,) = harness.compile_for(
            capability, functools.partial(steps.__wrapped__, "triton", layout), *shapes_of(layout, 128)
        )
    assert kernel.metadata.shared <= 48 * 1024
    assert harness.resources(kernel)["STACK"] <= 256


@pytest.mark.parametrize(
    ("backend", "capability", "layout", "dtype", "message"),
    [
        ("pallas", (8, 0), SISO, jnp.bfloat16, "needs a Hopper GPU"),
        ("pallas", (9, 0), ScanLayout(2, angles=16), jnp.bfloat16, r"angles in \(32, 64\)"),
        ("pallas", (9, 0), ScanLayout(2, head_size=128), jnp.bfloat16, "needs head_size 64"),
        ("pallas", (9, 0), SISO, np.float64, "not float64"),
        ("triton", (7, 5), SISO, jnp.bfloat16, "from Ampere on"),
        ("triton", (8, 0), ScanLayout(2, head_size=128, state_size=257), jnp.bfloat16, "at most 32768|jax-triton"),
    ],
)
def test_a_named_backend_says_what_it_cannot_take(backend, capability, layout, dtype, message):
    with pretend(capability), pytest.raises(UnsupportedError, match=message):
        choose_backend(backend, layout, dtype)


def test_pallas_refuses_rows_that_it_would_read_misaligned():
    with pretend((9, 0)), pytest.raises(UnsupportedError, match="even width, not 355"):
        choose_backend("pallas", SISO, jnp.bfloat16, (2, 355))


def test_operands_that_do_not_fit_are_named():
    (projection, weights, state), starts = short(SISO).inputs(np.float32)
    good = {"projection": projection[:, 0], "weights": weights, "layout": SISO, "state": state}
    for change, message in [
        ({"projection": projection}, r"must be \[rows, width\]"),
        ({"projection": projection[:, 0, :9]}, "has 9 columns"),
        ({"starts": starts}, r"starts must have shape \(3,\)"),
        ({"starts": [True] * 3}, "starts must be an array, not of type list"),
        ({"state": None}, "ScanState.zeros"),
        ({"starts": np.zeros(3)}, "starts must be boolean"),
        ({"state": state._replace(x=state.x[:1])}, "state.x must have shape"),
        ({"state": state._replace(ssm=np.float16(state.ssm))}, "state.ssm must be float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            mamba3_step(**good | change)


@gpu
@pytest.mark.parametrize("backend", ["xla", "triton", "pallas"])
@pytest.mark.parametrize("layout", [ScanLayout(3), ScanLayout(6, angles=64, **EVERY_OPTION | {"rank": 4})], ids=str)
def test_steps_follow_the_float64_recurrence_on_a_gpu(backend, layout):
    for regime in REGIMES:
        check(backend, short(layout, regime))
    check(backend, Case(layout, 2, 500, starts=(0, 77), states=True), jnp.bfloat16)


@gpu
@pytest.mark.parametrize("layout", [RAGGED, STILL, ScanLayout(2, head_size=128, state_size=256, angles=64)], ids=str)
def test_triton_takes_other_sizes_on_a_gpu(layout):
    check("triton", short(layout), jnp.bfloat16)


@gpu
@pytest.mark.parametrize("backend", ["triton", "pallas"])
def test_a_full_gpu_steps_in_place_repeats_every_bit_and_agrees_with_the_scan(backend):
    """A missing barrier would show here, with thousands of blocks at once."""
    layout = ScanLayout(64)
    (projection, weights, state), starts = Case(layout, 32, 50, starts=(3,), states=True).inputs(jnp.bfloat16)
    run = jax.jit(functools.partial(steps, backend, layout), donate_argnums=2)
    run = run.lower(projection, weights, state, starts).compile()
    assert not re.search(r"f32\[32,64,(64,128|32|128|64)\]\S* copy\(", run.as_text())
    first, *others = (run(projection, weights, jax.tree.map(jnp.array, state), starts) for _ in range(10))
    assert all(jax.tree.all(jax.tree.map(jnp.array_equal, first, other)) for other in others)
    scan = jax.jit(functools.partial(mamba3_scan, layout=layout, return_state=True))
    whole = scan(np.float32(projection), weights, starts=starts, initial_state=state)
    assert all(error < 4e-3 for error in relative_errors(named(*first), named(*whole)).values())


def test_the_kernel_can_be_mapped_and_differentiated():
    layout = ScanLayout(1)
    (projection, weights, state), _ = Case(layout, 1, 2, states=True).inputs(np.float32)

    def both(backend):
        def read(token):
            return mamba3_step(token, weights, layout, state, backend=backend)[0]

        return jax.vmap(read)(projection.swapaxes(0, 1)), jax.grad(lambda token: read(token).sum())(projection[:, 0])

    with pretend((9, 0)):
        program = jax.jit(both, static_argnums=0).trace("auto").lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @mosaic_gpu" in program
    with on_cpu("pallas"):
        ours, plain = (jax.device_get(jax.jit(both, static_argnums=0)(backend)) for backend in ("pallas", "xla"))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), ours, plain)
