"""The choice of backend, the errors, and what the Pallas backend compiles to."""

import functools
import importlib.util
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scan_cases import Case, backend_scan, values_and_gradients
from simulated_hopper import pretend_hopper

from pallas_kernels import backends
from pallas_kernels.backends import UnsupportedError
from pallas_kernels.mamba3 import ScanLayout, choose_backend, mamba3_scan

LAYOUT = ScanLayout(2)


def test_the_layout_is_the_official_one():
    layout = ScanLayout(24)
    starts = {name: span.start for name, span in layout.columns.items()}
    assert starts == {"z": 0, "x": 1536, "B": 3072, "C": 3200, "dt": 3328, "A": 3352, "trap": 3376, "angle": 3400}
    assert (layout.columns["angle"].stop, layout.width) == (3432, 3456)
    assert ScanLayout(24, rank=4).columns["angle"].stop == 4200


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"heads": 0}, "heads"),
        ({"heads": 1, "angles": 65}, "angles"),
        ({"heads": 1, "angles": 32.0}, "angles must be an integer"),
        ({"heads": 1, "rank": 0}, "rank"),
        ({"heads": 4, "groups": 3}, "groups must divide heads"),
        ({"heads": 1, "decay": "relu"}, "heavy_tail or softplus"),
    ],
)
def test_impossible_sizes_are_named(sizes, message):
    with pytest.raises(ValueError, match=message):
        ScanLayout(**sizes)


def test_auto_picks_pallas_only_where_it_runs(monkeypatch):
    with pretend_hopper():
        assert choose_backend("auto", LAYOUT, jnp.bfloat16).name == "pallas"
        assert choose_backend("xla", LAYOUT, jnp.bfloat16).name == "xla"
        name, reason = choose_backend("auto", LAYOUT, jnp.float32)
        assert name == "xla"
        assert reason.startswith("pallas needs the projection in bfloat16, not float32; triton needs")
    monkeypatch.setattr(backends, "compute_capability", lambda: (8, 0))
    name, reason = choose_backend("auto", LAYOUT, jnp.bfloat16)
    assert name != "pallas"
    assert "Hopper" in reason
    with pytest.raises(UnsupportedError, match="Hopper"):
        choose_backend("pallas", LAYOUT, jnp.bfloat16)


@pytest.mark.parametrize(
    ("capability", "missing", "layout", "dtype", "message"),
    [
        ((7, 5), None, LAYOUT, jnp.bfloat16, "needs an NVIDIA GPU from Ampere on"),  # It has no bfloat16.
        ((8, 0), "triton", LAYOUT, jnp.bfloat16, "needs jax-triton"),
        ((8, 0), "jax_triton", LAYOUT, jnp.bfloat16, "needs jax-triton"),
        ((8, 0), None, LAYOUT, jnp.float32, "needs the projection in bfloat16, not float32"),
        ((8, 0), None, ScanLayout(2, head_size=67), jnp.bfloat16, "2 must divide head_size"),
        ((8, 0), None, ScanLayout(2, rank=4), jnp.bfloat16, "needs rank 1, not 4"),
    ],
)
def test_auto_says_why_it_uses_xla(monkeypatch, capability, missing, layout, dtype, message):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != missing)
    with backends.assuming("a GPU", capability):
        name, reason = choose_backend("auto", layout, dtype)
        assert name == "xla"
        assert re.search(f"triton .*{message}", reason)
        with pytest.raises(UnsupportedError, match=message):
            choose_backend("triton", layout, dtype)


@pytest.mark.parametrize("option", [{"rank": 4}, {"groups": 2}, {"output_norm": True}], ids=str)
def test_auto_picks_pallas_with_every_option(option):
    with pretend_hopper():
        assert choose_backend("auto", ScanLayout(2, **option), jnp.bfloat16).name == "pallas"


def test_a_new_op_can_keep_a_backend_for_those_who_name_it():
    obstacles = {"pallas": None, "xla": None}
    assert backends.choose("an op", "auto", obstacles, unproven=["pallas"]).name == "xla"
    assert backends.choose("an op", "pallas", obstacles, unproven=["pallas"]).name == "pallas"


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="unknown backend 'cuda'"):
        choose_backend("cuda", LAYOUT, jnp.bfloat16)


@pytest.mark.parametrize(
    ("layout", "shape", "dtype", "message"),
    [
        (LAYOUT, (1, 64, 550), jnp.bfloat16, "projection's width to be a multiple of 8, not 550"),
        (LAYOUT, (1, 64, 576), jnp.float16, "projection in bfloat16, not float16"),
        (LAYOUT, (65_536, 1, 576), jnp.bfloat16, "projection of at most 65535 rows"),
        (ScanLayout(2, head_size=32), (1, 64, 576), jnp.bfloat16, "layout with head_size 64"),
        (ScanLayout(2, rank=3), (1, 64, 1088), jnp.bfloat16, "rank of 1, 2 or 4, not 3"),
    ],
)
def test_pallas_refuses_what_it_cannot_read_in_place(layout, shape, dtype, message):
    (_, weights, _), _ = Case(layout, 1, 1).inputs(dtype)
    with pretend_hopper(), pytest.raises(UnsupportedError, match=message):
        jax.eval_shape(lambda p: mamba3_scan(p, weights, layout, backend="pallas"), jax.ShapeDtypeStruct(shape, dtype))


def test_a_wrong_operand_is_named():
    (projection, weights, state), starts = Case(LAYOUT, 2, 9, starts=(0,), states=True).inputs(jnp.float32)
    right = {"projection": projection, "weights": weights, "starts": starts, "initial_state": state}
    for name, wrong, message in [
        ("projection", projection[0], r"projection must be \[rows, length, width\]"),
        ("projection", projection[:, :0], "not empty"),
        ("projection", projection[..., :549], "projection has 549 columns, but .* needs 550"),
        ("projection", projection.astype(np.int32), "projection must be floating point"),
        ("weights", weights._replace(B_bias=weights.B_norm), r"weights.B_bias must have shape \(2, 128\)"),
        ("weights", weights._asdict(), "weights must be a ScanWeights, not of type dict"),
        ("initial_state", tuple(state), "state must be a ScanState, not of type tuple"),
        ("weights", weights._replace(D=None), r"weights.D is missing: .* shape \(2,\)"),
        ("weights", weights._replace(out_norm=weights.B_norm), "weights.out_norm must be None"),
        ("starts", starts.astype(np.int32), "starts must be boolean"),
        ("starts", starts[:1], r"starts must have shape \(2, 9\)"),
        ("initial_state", state._replace(x=state.key), "initial_state.x must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            mamba3_scan(layout=LAYOUT, **right | {name: wrong})


def test_an_explicit_mesh_gets_advice_that_works():
    layout, rows = ScanLayout(2, head_size=4, state_size=8, angles=2), jax.P("data")
    (projection, weights, _), _ = Case(layout, 2, 9).inputs(jnp.float32)
    scan = functools.partial(mamba3_scan, layout=layout)
    plain = jax.jit(scan)(projection, weights)
    with jax.set_mesh(jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Explicit,))):
        projection = jax.device_put(projection, rows)
        with pytest.raises(ValueError, match=r"Explicit axes: .* under jax\.shard_map"):
            scan(projection, weights)
        mapped = jax.shard_map(scan, in_specs=(rows, jax.P()), out_specs=rows, check_vma=False)
        np.testing.assert_allclose(jax.jit(mapped)(projection, weights), plain, rtol=1e-5, atol=1e-6)


def traced(case, width):
    (projection, *rest), starts = case.inputs(jnp.bfloat16)
    program = jax.jit(values_and_gradients, static_argnums=(0, 1))
    return program.trace(backend_scan("pallas"), case.layout, starts, (projection[..., :width], *rest))


@pytest.mark.parametrize(
    ("case", "width"),
    [
        (Case(ScanLayout(24), 2, 333, starts=(9,)), 3432),
        (Case(ScanLayout(1), 1, 1, states=True), 448),
    ],
    ids=str,
)
def test_the_kernels_lower_for_hopper(case, width):
    with pretend_hopper():
        text = traced(case, width).lower(lowering_platforms=("cuda",)).as_text()
    assert len(re.findall(r"custom_call @mosaic_gpu", text)) == 4


@pytest.mark.gpu
def test_x_and_z_are_never_copied():
    """Apart from the kernels, all that writes a large array is two updates in place."""
    rows, length, layout = 4, 1001, ScanLayout(24)
    (projection, weights, _), _ = Case(layout, rows, length).inputs(jnp.bfloat16)

    @jax.jit
    def both(d_y, *operands):
        y, pullback = jax.vjp(lambda *operands: mamba3_scan(*operands, layout, backend="pallas"), *operands)
        return y, pullback(d_y)

    text = both.lower(projection[..., : 24 * 64], projection[..., :3432], weights).compile().as_text()
    writers = []
    instruction = re.compile(r"^ *(?:ROOT )?(\S+) = \w+\[([\d,]+)\]\S* ([\w-]+)\(", re.MULTILINE)
    for name, shape, op in instruction.findall(text[text.index("ENTRY") :]):
        is_large = math.prod(map(int, shape.split(","))) >= rows * length * 24 * 64
        if is_large and op not in ("parameter", "get-tuple-element", "bitcast", "custom-call"):
            writers.append((shape, name))
    shapes, names = zip(*sorted(writers), strict=True)
    assert shapes == ("4,1001,3432", "4,1001,3432")
    assert all("dynamic_update_slice" in name for name in names)
