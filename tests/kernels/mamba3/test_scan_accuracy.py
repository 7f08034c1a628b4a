"""Holds every backend to the float64 recurrence, in each output and each gradient."""

import dataclasses
import itertools

import jax.numpy as jnp
import pytest
from scan_cases import REGIMES, Case, check, check_each

from pallas_kernels.mamba3 import ScanLayout

SMALL = ScanLayout(heads=5, head_size=8, state_size=16, angles=4)
FULL, MIMO = ScanLayout(heads=5), ScanLayout(heads=5, rank=4)
OPTIONS = {"groups": 2, "decay": "softplus", "output_norm": True}
KERNELS = ("pallas", "triton")
# One-token documents, and documents that start just before, at and just after the edge of a chunk.
STARTS = (0, 5, 6, 7, 63, 130, 191, 192)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("regime", REGIMES)
def test_xla_on_a_long_row(regime, dtype):
    check("xla", Case(SMALL, 1, 16_384, regime), dtype)


@pytest.mark.parametrize("regime", REGIMES)
def test_xla_mimo_on_a_long_row(regime):
    check("xla", Case(dataclasses.replace(SMALL, rank=4), 1, 4096, regime), jnp.float32)


@pytest.mark.parametrize(
    "case",
    [
        Case(SMALL, 3, 270, starts=STARTS, states=True),
        Case(SMALL, 3, 270, "no_decay", starts=(100,), states=True),
        Case(ScanLayout(6, head_size=4, state_size=6, angles=3, rank=3, **OPTIONS), 3, 200, starts=STARTS, states=True),
        Case(ScanLayout(3, head_size=4, state_size=6, angles=0), 2, 63),
    ],
    ids=str,
)
def test_xla_with_documents_and_states(case):
    check("xla", case, jnp.float32)


@pytest.mark.parametrize(
    "case",
    [
        Case(ScanLayout(3, rank=4), 1, 55, starts=(15, 16, 20), states=True),
        Case(ScanLayout(6, rank=2, **OPTIONS), 1, 33, "wild", starts=(9,)),
    ],
    ids=str,
)
def test_pallas_mimo_interpreted(case):
    check("pallas", case, jnp.bfloat16, interpreted=True)


# With their states or their number of heads, all of these take Pallas's general path. test_scan_fused.py has the other.
@pytest.mark.gpu
@pytest.mark.parametrize("regimes", list(itertools.batched(REGIMES, 2)), ids="+".join)
def test_kernels_on_a_long_row(regimes):
    check_each(KERNELS, Case(FULL, 1, 16_384), regimes)


@pytest.mark.gpu
def test_kernels_in_every_regime():
    check_each(KERNELS, Case(FULL, 3, 270, starts=STARTS, states=True), REGIMES)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(ScanLayout(6, groups=2), 3, 270, starts=STARTS, states=True),
        Case(ScanLayout(6, **OPTIONS), 3, 270, starts=STARTS, states=True),
        Case(FULL, 2, 1, states=True),
        Case(ScanLayout(24), 2, 1024, starts=(0, 400, 777), states=True),
    ],
    ids=str,
)
def test_kernels(case):
    check_each(KERNELS, case)


@pytest.mark.gpu
def test_kernels_with_one_head():
    """A head's gradient of D is a single number, which may be near zero, so several draws are judged together."""
    check_each(KERNELS, Case(ScanLayout(1), 2, 200, starts=(90,)), draws=8)


@pytest.mark.gpu
def test_mimo_kernels_in_every_regime():
    check_each(["pallas"], Case(MIMO, 3, 270, starts=STARTS, states=True), REGIMES)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *(Case(MIMO, 1, 16_384, regime) for regime in ("typical", "no_decay", "wild")),
        Case(ScanLayout(6, rank=2, **OPTIONS), 3, 270, starts=STARTS, states=True),
    ],
    ids=str,
)
def test_mimo_kernels(case):
    check("pallas", case, jnp.bfloat16)
