"""Every use of JAX's and Triton's private parts. `tests/kernels/common/test_patches.py` fails when they change."""

import functools
import importlib
import sys
import types
from typing import Any

import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.interpreters import partial_eval
from jaxlib.mlir.dialects import arith, llvm, vector

TILE, WARPS = plgpu.Layout.WGMMA, 4


@functools.cache
def jax_triton() -> Any:
    """The module, patched for the versions of Triton and JAX that its 0.4.1 does not know."""
    # jax-triton takes Triton 3.6 for a build without NVIDIA support, because 3.6 lacks this tensor-map type code.
    vars(importlib.import_module("triton.backends.nvidia.driver")).setdefault("TMA_TF32", 11)
    module = importlib.import_module("jax_triton")
    # JAX 0.12 passes a third argument to dead-code rules, which jax-triton's rule refuses. Both keep the whole call.
    call = module.triton_lib.triton_kernel_call_p
    partial_eval.dce_rules[call] = lambda *arguments: ([True] * len(arguments[-1].invars), arguments[-1])
    if "torch" not in sys.modules:
        _keep_torch_out()
    return module


def _keep_torch_out() -> None:
    """Triton 3.6 imports PyTorch for the first argument that it sees, which takes seconds. So it sees a fake first."""
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.compiler import BaseBackend

    sys.modules["torch"] = fake = types.ModuleType("torch")
    vars(fake)["Tensor"] = type("Tensor", (), {})  # Triton still knows a real tensor by its `data_ptr`.
    try:
        native_specialize_impl(BaseBackend, 0, False, False, False)
    finally:
        del sys.modules["torch"]


def widen(tile: Array) -> Array:
    """bfloat16 to float32, in two instructions a pair where `astype` takes three. It sets raw registers."""
    result = plgpu.ShapeDtypeStruct(tile.shape, np.dtype(np.float32), layout=TILE)

    @plgpu.inline_mgpu(arg_types=(TILE,), return_type=result)
    def unpack(_: Any, packed: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        word, pair = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), ir.F32Type.get())
        registers = np.empty_like(packed.registers)
        for i, register in np.ndenumerate(packed.registers):
            bits = mgpu.utils.bitcast(register, word)
            parts = [
                llvm.inline_asm(pair.element_type, [bits], ptx, "=f,r")
                for ptx in ("shl.b32 $0, $1, 16;", "and.b32 $0, $1, 0xffff0000;")
            ]
            registers[i] = vector.from_elements(pair, parts)
        return mgpu.FragmentedArray(_registers=registers, _layout=packed.layout, _is_signed=None)

    return unpack(tile)


def reciprocal(tile: Array) -> Array:
    """Of float32 numbers that are not subnormal, in one instruction where a division takes five."""

    @plgpu.inline_mgpu(arg_types=(TILE,), return_type=plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=TILE))
    def invert(_: Any, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.empty_like(values.registers)
        for i, pair in np.ndenumerate(values.registers):
            parts = vector.extract(pair, [], [0]), vector.extract(pair, [], [1])
            inverses = [llvm.inline_asm(x.type, [x], "rcp.approx.ftz.f32 $0, $1;", "=f,f") for x in parts]
            registers[i] = vector.from_elements(pair.type, inverses)
        return mgpu.FragmentedArray(_registers=registers, _layout=values.layout, _is_signed=None)

    return invert(tile)


def per_warp(ref: Any) -> Array:
    """A tile of `ref`'s 2 or 4 rows, each repeated. A warp holds 16 adjacent rows of a tile, so it needs just one.

    Pallas cannot index by the warp. Loading every row and selecting makes the forward kernel half as long again.
    """
    rows, columns = ref.shape
    result = plgpu.ShapeDtypeStruct((64, columns), ref.dtype, layout=TILE)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
    def load_row(_: Any, table: Any) -> mgpu.FragmentedArray:
        warp = mgpu.utils.warp_idx(sync=False)
        row = arith.divui(arith.remui(warp, mgpu.c(WARPS, warp.type)), mgpu.c(WARPS // rows, warp.type))
        values = mgpu.memref_slice(table, arith.index_castui(ir.IndexType.get(), row))
        loaded = mgpu.FragmentedArray.load_untiled(values, layout=mgpu.WGMMA_COL_LAYOUT, optimized=False)
        return loaded.broadcast_in_dim(result.shape, (1,), mgpu.WGMMA_LAYOUT)

    return load_row(ref)


def store_warp_sums(ref: Any, tile: Array) -> None:
    """Stores each warp's sums over its 16 rows of a 64 x 64 tile, as that warp's row of `ref`.

    Each shuffle hands half of a lane's sums to another lane, which takes 14 shuffles where `sum` takes 48.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), TILE))
    def store(_: Any, table: Any, values: mgpu.FragmentedArray) -> None:
        thread = mgpu.utils.thread_idx()

        def bits(mask: int) -> Any:
            return arith.andi(thread, mgpu.c(mask, thread.type))

        sums = [arith.addf(upper, lower) for upper, lower in values.registers.reshape(-1, 2)]
        for distance in (16, 8, 4):
            is_right = arith.cmpi(arith.CmpIPredicate.ne, bits(distance), mgpu.c(0, thread.type))
            sums = [
                arith.addf(
                    arith.select(is_right, right, left),
                    mgpu.utils.shfl_bfly(arith.select(is_right, left, right), distance),
                )
                for left, right in zip(sums[: len(sums) // 2], sums[len(sums) // 2 :], strict=True)
            ]
        place = arith.shrui(bits(96), mgpu.c(5, thread.type)), arith.addi(bits(31), bits(31))
        vector.store(sums[0], table, [arith.index_castui(ir.IndexType.get(), part) for part in place], alignment=8)

    store(ref, tile)


def store_last_row(ref: Any, tile: Array) -> None:
    """The last four threads hold that row. Pallas could only store the whole tile, and load the row again."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), TILE))
    def store(_: Any, row: Any, values: mgpu.FragmentedArray) -> None:
        thread = mgpu.utils.thread_idx()
        lane = arith.subi(arith.remui(thread, mgpu.c(128, thread.type)), mgpu.c(124, thread.type))
        with mgpu.utils.when(arith.cmpi(arith.CmpIPredicate.sge, lane, mgpu.c(0, thread.type))):
            for group, (_, lower) in enumerate(values.registers.reshape(-1, 2)):
                column = arith.addi(arith.addi(lane, lane), mgpu.c(8 * group, thread.type))
                vector.store(lower, row, [arith.index_castui(ir.IndexType.get(), column)], alignment=8)

    store(ref, tile)


def overlay(untiled: Any, tiled: Any) -> Any:
    """One buffer of 64 16-bit columns under two layouts, which at that width put every byte in the same place.

    The copy engine fills the first from an array of any shape, and `wgmma` reads the second. Pallas does not promise
    that a union's members start together, but they do.
    """
    return plgpu.RefUnion(untiled, tiled)


def views(buffer: Any) -> list[Any]:
    """In a kernel, the two sides of an `overlay`."""
    return list(buffer)
