"""Holds every backend to the float64 recurrence, in each output and each gradient."""

import jax.numpy as jnp
import pytest
from scan_cases import REGIMES, Case, check
from simulated_hopper import interpreted

from pallas_kernels.mamba3 import ScanLayout

SMALL = ScanLayout(heads=5, head_size=8, state_size=16, angles=4)
FULL = ScanLayout(heads=5)
# One-token documents, and documents that start just before, at and just after the edge of a chunk.
STARTS = (0, 5, 6, 7, 63, 130, 191, 192)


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
@pytest.mark.parametrize("backend", ["pallas", "triton"])
def test_kernels(backend, case):
    check(backend, case, jnp.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["pallas", "triton"])
def test_kernels_with_one_head(backend):
    """A head's gradient of D is a single number, which may be near zero, so several draws are judged together."""
    check(backend, Case(ScanLayout(1), 2, 200, starts=(90,)), jnp.bfloat16, draws=8)
