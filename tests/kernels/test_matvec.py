"""Without a GPU, the kernel is interpreted and compiled."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels import backends
from pallas_kernels.backends import UnsupportedError
from pallas_kernels.matvec import choose_backend, matvec

USES = ["", "scale", "residual", "scale gated", "scale gated residual"]
BOUNDS = {"bfloat16": 1e-2, "float32": 1e-5}


@pytest.fixture
def harness():
    pytest.importorskip("jax_triton")
    with backends.assuming("a GPU", (9, 0)):
        yield pytest.importorskip("triton_harness")


def operands(use, dtype, rows=2, inputs=192, outputs=32):
    rng = np.random.default_rng(0)
    x, residual = (rng.normal(0, 3, (rows, size)).astype(dtype) for size in (inputs, outputs))
    weight = rng.normal(0, inputs**-0.5, (outputs * (1 + ("gated" in use)), inputs)).astype(dtype)
    options = {"scale": np.float32(rng.normal(1, 0.5, inputs)), "residual": residual}
    return {"x": x, "weight": weight} | {name: value for name, value in options.items() if name in use}


def truth(gated, x, weight, scale=None, residual=0.0):
    x = np.float64(x)
    y = (x if scale is None else x / np.sqrt(np.mean(x * x, 1, keepdims=True) + 1e-5) * scale) @ np.float64(weight).T
    value, gate = np.split(y, 2, axis=1)
    return (value * gate / (1 + np.exp(-gate)) if gated else y) + np.float64(residual)


def check(backend, use, dtype, repeats=0, **sizes):
    arrays = operands(use, dtype, **sizes)
    run = jax.jit(functools.partial(matvec, gated="gated" in use, backend=backend))
    upcoming = arrays["weight"]
    found, wanted = run(**arrays, upcoming=upcoming), truth("gated" in use, **arrays)
    assert found.dtype == dtype
    assert np.linalg.norm(np.float64(found) - wanted) < BOUNDS[dtype] * np.linalg.norm(wanted)
    for _ in range(repeats):
        np.testing.assert_array_equal(run(**arrays, upcoming=upcoming), found)


@pytest.mark.parametrize("use", USES)
def test_xla_is_the_definition(use):
    check("xla", use, "float32")


@pytest.mark.parametrize(("use", "dtype"), [*((use, "float32") for use in USES), (USES[-1], "bfloat16")])
def test_the_interpreted_kernel_is_too(harness, use, dtype):
    with harness.interpreting():
        check("triton", use, dtype)


def test_blocks_take_turns_at_a_large_matrix(harness, monkeypatch):
    monkeypatch.setattr("pallas_kernels.matvec.triton.BLOCKS", 2)
    with harness.interpreting():
        check("triton", USES[-1], "float32", rows=1, inputs=64, outputs=144)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernel_compiles_without_spills(harness, capability):
    def run(arrays):
        return matvec(**arrays, gated=True, upcoming=arrays["weight"], backend="triton")

    (kernel,) = harness.compile_for(capability, run, operands(USES[-1], "bfloat16", rows=1, inputs=768))
    assert harness.resources(kernel)["STACK"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("use", "dtype", "rows", "inputs", "outputs"),
    [
        ("scale", "bfloat16", 1, 768, 3456),
        ("scale gated", "bfloat16", 4, 768, 1536),
        ("residual", "bfloat16", 3, 1536, 768),
        ("", "bfloat16", 2, 64, 50304),
        (USES[-1], "float32", 2, 2048, 48),
    ],
)
def test_the_kernel_is_accurate_and_repeats(use, dtype, rows, inputs, outputs):
    check("triton", use, dtype, repeats=100, rows=rows, inputs=inputs, outputs=outputs)


@pytest.mark.parametrize(
    ("dtype", "sizes", "reason"),
    [
        ("float16", {}, "not float16"),
        ("float32", {"rows": 64}, "rows, not 64"),
        ("float32", {"inputs": 96}, "inputs .* not 96"),
        ("float32", {"outputs": 12}, "outputs .* not 12"),
    ],
)
def test_other_operands_go_to_xla_unless_the_kernel_is_named(harness, dtype, sizes, reason):
    sizes = {"rows": 1, "inputs": 64, "outputs": 16} | sizes
    assert choose_backend("auto", dtype=dtype, **sizes).name == "xla"
    with pytest.raises(UnsupportedError, match=reason):
        matvec(**operands("", dtype, **sizes), backend="triton")


@pytest.mark.parametrize("name", ["x", "scale", "residual"])
def test_an_operand_of_the_wrong_shape_is_named(name):
    arrays = operands("scale residual", "float32")
    with pytest.raises(ValueError, match=f"^{name} "):
        matvec(**arrays | {name: arrays[name][..., 1:]})
