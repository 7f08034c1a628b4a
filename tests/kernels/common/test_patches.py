"""Each test fails if a library changes the private part that `patches` relies on."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import partial_eval

from pallas_kernels.common import mosaic, patches

WITH_TRITON_3_6 = """
import sys
from triton.backends.nvidia import driver
from pallas_kernels.common import patches

assert vars(driver).pop("TMA_TF32", 11) == 11
library = patches.jax_triton().triton_lib
assert library._TMA_TF32 == 11, "jax-triton found no NVIDIA support"

from triton.backends.compiler import BaseBackend
library._triton.native_specialize_impl(BaseBackend, 1, False, True, True)
assert "torch" not in sys.modules
import torch
assert torch.IS_REAL
"""


def test_jax_triton_takes_triton_3_6_and_leaves_torch_unimported(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "torch.py").write_text("IS_REAL = True\nclass Tensor: ...")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run([sys.executable, "-c", WITH_TRITON_3_6], env=os.environ | {"PYTHONPATH": path}, check=True)


def test_dead_code_elimination_keeps_a_triton_call():
    pytest.importorskip("triton")
    from pallas_kernels.inhibition import triton

    jaxpr = jax.make_jaxpr(lambda scores: triton.top_k(scores, 2))(jnp.zeros((4, 64), jnp.int32)).jaxpr
    pruned, used = partial_eval.dce_jaxpr(jaxpr, [True])
    assert used == [True]
    assert "triton_kernel_call" in str(pruned)


def test_the_inline_steps_lower():
    def body(out, table, sums):
        out[...] = tile = patches.reciprocal(patches.widen(patches.per_warp(table)))
        patches.store_warp_sums(sums, tile)
        patches.store_last_row(out.at[0], tile)

    tables = [plgpu.SMEM((4, 64), dtype) for dtype in (jnp.bfloat16, jnp.float32)]
    kernel = mosaic.kernel(body, ((64, 64), jnp.float32), {"block": 1}, scratch_types=tables)
    text = jax.jit(kernel).trace().lower(lowering_platforms=("cuda",)).as_text()
    assert all(step in text for step in ("shl.b32", "rcp.approx", "shfl.sync"))


def test_an_overlay_is_no_larger_than_a_view_so_both_start_together():
    buffer = patches.overlay(plgpu.SMEM((2, 64, 64), jnp.bfloat16), mosaic.operand_buffer(2, 64, 64))
    assert (buffer.shape, buffer.dtype) == ((2 * 64 * 64 * 2,), jnp.int8)
