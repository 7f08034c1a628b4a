"""Holds every backend to the float64 recurrence, in each output and each gradient."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scan_cases import REGIMES, Case, backend_scan, evaluate, expected, relative_errors
from simulated_hopper import interpreted

from pallas_kernels.mamba3 import ScanLayout

SMALL = ScanLayout(heads=5, head_size=8, state_size=16, angles=4)
FULL = ScanLayout(heads=5)
# One-token documents, and documents that start just before, at and just after the edge of a chunk.
STARTS = (0, 5, 6, 7, 63, 130, 191, 192)


def check(backend, case, dtype, draws=1):
    cases = [dataclasses.replace(case, seed=seed) for seed in range(draws)]
    pairs = [(evaluate(backend_scan(backend), draw, dtype), expected(draw)) for draw in cases]
    errors = relative_errors(*jax.tree.map(lambda *values: np.stack(values), *pairs))
    gradients = {name: error for name, error in errors.items() if name.startswith("grad")}
    outputs = {name: error for name, error in errors.items() if name not in gradients}
    bounds = (1e-4, 1e-4) if dtype == jnp.float32 else (1e-2, 2e-2)
    for group, bound in zip((outputs, gradients), bounds, strict=True):
        worst = max(group, key=group.get)
        print(f"{backend} {np.dtype(dtype)} {case}: {worst} {group[worst]:.1e}")
        assert {name: error for name, error in group.items() if not error < bound} == {}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("regime", REGIMES)
def test_xla_on_a_long_row(regime, dtype):
    check("xla", Case(SMALL, 1, 16_384, regime), dtype)


@pytest.mark.parametrize(
    "case",
    [
        Case(SMALL, 3, 270, starts=STARTS, states=True),
        Case(SMALL, 3, 270, "no_decay", starts=(100,), states=True),
        Case(SMALL, 2, 1, starts=(0,), states=True),
        Case(ScanLayout(3, head_size=4, state_size=6, angles=3), 2, 65, states=True),
        Case(ScanLayout(3, head_size=4, state_size=6, angles=0), 2, 63),
    ],
    ids=str,
)
def test_xla_with_documents_and_states(case):
    check("xla", case, jnp.float32)


@pytest.mark.parametrize(
    "case",
    [
        Case(ScanLayout(3), 1, 333, "no_decay", starts=(70, 71, 127, 128), states=True),
        Case(ScanLayout(3), 2, 128, "wild", starts=(0, 100)),
    ],
    ids=str,
)
def test_pallas_interpreted(case):
    with interpreted():
        check("pallas", case, jnp.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *(Case(FULL, 1, 16_384, regime) for regime in REGIMES),
        *(Case(FULL, 3, 270, regime, starts=STARTS, states=True) for regime in REGIMES),
        *(Case(FULL, 2, length, states=True) for length in (1, 63, 65)),
        Case(ScanLayout(24), 2, 1024, starts=(0, 400, 777)),
    ],
    ids=str,
)
def test_pallas(case):
    check("pallas", case, jnp.bfloat16)


@pytest.mark.gpu
def test_pallas_with_one_head():
    """A head's gradient of D is a single number, which may be near zero, so several draws are judged together."""
    check("pallas", Case(ScanLayout(1), 2, 200, starts=(90,)), jnp.bfloat16, draws=8)
