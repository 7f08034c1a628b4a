"""The Triton backend without a GPU: its choice, its compilation and its arithmetic. Also `vmap` and `remat`."""

import contextlib
import dataclasses
import functools
import importlib.util
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scan_cases import REGIMES, Case, backend_scan, check, evaluate, expected, relative_errors, values_and_gradients

from pallas_kernels import backends, triton_launch
from pallas_kernels.backends import UnsupportedError
from pallas_kernels.mamba3 import ScanLayout, choose_backend, mamba3_scan

harness = pytest.importorskip("triton_harness")

# Most tests share these shapes, and so their compiled programs. The middle chunk of the first row is one document.
SMALL = Case(ScanLayout(3, head_size=16, state_size=32, angles=8), 2, 140, starts=(5, 6, 63), states=True)


@contextlib.contextmanager
def pretend(capability):
    with (
        mock.patch.object(backends, "compute_capability", lambda: capability),
        mock.patch.object(triton_launch, "compute_capability", lambda: capability),
    ):
        yield


@contextlib.contextmanager
def interpreted():
    with pretend((8, 0)), harness.interpreting(), jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize(
    ("capability", "layout", "name"),
    [
        ((8, 0), ScanLayout(2), "triton"),
        ((10, 0), ScanLayout(2), "triton"),
        ((9, 0), ScanLayout(2), "pallas"),
        ((9, 0), ScanLayout(2, head_size=128), "triton"),
    ],
)
def test_auto_picks_triton_where_pallas_cannot_run(capability, layout, name):
    with pretend(capability):
        assert choose_backend("auto", layout, jnp.bfloat16).name == name


@pytest.mark.parametrize(
    ("capability", "missing", "layout", "dtype", "message"),
    [
        ((7, 5), None, ScanLayout(2), jnp.bfloat16, "needs an NVIDIA GPU from Ampere on"),
        ((8, 0), "triton", ScanLayout(2), jnp.bfloat16, "needs jax-triton"),
        ((8, 0), "jax_triton", ScanLayout(2), jnp.bfloat16, "needs jax-triton"),
        ((8, 0), None, ScanLayout(2), jnp.float32, "needs the projection in bfloat16, not float32"),
        ((8, 0), None, ScanLayout(2, head_size=67), jnp.bfloat16, "2 must divide head_size"),
    ],
)
def test_auto_says_why_it_falls_back(monkeypatch, capability, missing, layout, dtype, message):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == missing else find(name, *rest))
    with pretend(capability):
        name, reason = choose_backend("auto", layout, dtype)
        assert name == "xla"
        assert re.search(f"triton .*{message}", reason)
        with pytest.raises(UnsupportedError, match=message):
            choose_backend("triton", layout, dtype)


@pytest.mark.parametrize(
    ("capability", "shared_kib", "layout"),
    [
        (80, 163, SMALL.layout),
        (89, 99, ScanLayout(12, head_size=128, state_size=256, angles=64)),
        (90, 227, ScanLayout(24)),
        (100, 227, ScanLayout(24)),
    ],
)
def test_the_kernels_compile_and_fit(capability, shared_kib, layout):
    """Every head of 64 channels or more has the same tiles, and they are the largest."""
    (_, weights, _), _ = Case(layout, 1, 1).inputs(jnp.bfloat16)

    def both_passes(projection):
        y, pullback = jax.vjp(lambda p: mamba3_scan(p, weights, layout, backend="triton"), projection)
        return pullback(y)

    with pretend(divmod(capability, 10)):
        projection = jax.ShapeDtypeStruct((512, 2000, layout.width), jnp.bfloat16)
        kernels = harness.compile_for(capability, both_passes, projection)
    assert len(kernels) == 6
    for kernel in kernels:
        assert kernel.metadata.shared <= shared_kib * 1024, kernel.name
        assert kernel.metadata.tmem_size <= 512, kernel.name  # Columns of Blackwell's tensor memory.
        assert harness.resources(kernel)["STACK"] <= 512, kernel.name
        assert not re.search(r"\b(atom|red)\.|cp\.async", kernel.asm["ptx"]), f"{kernel.name} has atomics or a pipeline"


@pytest.mark.parametrize(
    "case",
    [
        *(dataclasses.replace(SMALL, regime=regime) for regime in REGIMES),
        # A head in two padded parts, and blocks that turn wholly, partly and not at all.
        Case(ScanLayout(3, head_size=80, state_size=150, angles=40), 1, 65, "no_decay", states=True),
        Case(ScanLayout(3, head_size=32, state_size=16, angles=0), 2, 1),
    ],
    ids=str,
)
def test_interpreted(case):
    with interpreted():
        check("triton", case, jnp.bfloat16)


def test_interpreted_documents_keep_every_bit():
    (projection, *rest), starts = SMALL.inputs(jnp.bfloat16)
    (other, _, _), _ = dataclasses.replace(SMALL, regime="wild", seed=1).inputs(jnp.bfloat16)
    starts[:, 100] = True

    def run(*pieces):
        operands = np.concatenate(pieces, axis=1), *rest
        with interpreted():
            values, gradients = values_and_gradients(backend_scan("triton"), SMALL.layout, starts, operands)
            return np.concatenate(jax.device_get([values["y"], gradients[0]]), axis=2)

    whole = run(projection)
    new_past, new_future = run(other[:, :100], projection[:, 100:]), run(projection[:, :100], other[:, 100:])
    assert np.array_equal(whole[:, 100:], new_past[:, 100:])
    assert np.array_equal(whole[:, :100], new_future[:, :100])
    assert not np.array_equal(whole[:, :100], new_past[:, :100])


@pytest.mark.parametrize(
    ("backend", "context"),
    [
        pytest.param("xla", contextlib.nullcontext, id="xla"),
        pytest.param("triton", interpreted, id="triton-interpreted"),
        pytest.param("triton", contextlib.nullcontext, id="triton", marks=pytest.mark.gpu),
    ],
)
def test_under_vmap_and_remat(backend, context):
    @functools.partial(jax.checkpoint, static_argnums=(2,))
    def one_row(projection, weights, layout, starts, state):
        projection, starts, state = jax.tree.map(lambda part: part[None], (projection, starts, state))
        results = backend_scan(backend)(projection, weights, layout, starts=starts, initial_state=state)
        return jax.tree.map(lambda part: part[0], results)

    def scan(projection, weights, layout, *, starts, initial_state):
        return jax.vmap(lambda p, *rest: one_row(p, weights, layout, *rest))(projection, starts, initial_state)

    with context():
        errors = relative_errors(evaluate(scan, SMALL, jnp.bfloat16), expected(SMALL))
    assert {name: error for name, error in errors.items() if not error < (2e-2 if "grad" in name else 1e-2)} == {}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [(16, 16, 4), (32, 64, 32), (24, 48, 0), (80, 150, 40), (128, 128, 64), (128, 256, 64)], ids=str
)
def test_other_sizes(sizes):
    check("triton", Case(ScanLayout(5, *sizes), 3, 270, starts=(63, 64, 130), states=True), jnp.bfloat16)
