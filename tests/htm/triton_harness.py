"""Stand-ins for `triton_launch.launch` that need no GPU and no torch: one interprets a kernel, one compiles it."""

import contextlib
import dataclasses
import subprocess
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from pallas_kernels import triton_launch

POINTER_TYPES = {"int32": "*i32", "uint32": "*u32", "uint16": "*u16", "uint8": "*u8"}


@dataclasses.dataclass
class Pointer:
    array: np.ndarray

    @property
    def dtype(self):
        return self.array.dtype.name

    def data_ptr(self):
        return self.array.ctypes.data


@contextlib.contextmanager
def interpreting():
    """Runs kernels on NumPy arrays, outside `jit`. Outputs start as junk, so a missed store shows."""

    def call(function, *args, **kwargs):
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

    def splat(_, block, scalar):
        """The interpreter's own gives a scalar comparison the dtype of its operands, which is then no mask."""
        return interpreter.TensorHandle(np.full(block.shape, scalar.data), scalar.dtype.scalar)

    def launch(kernel, *, read, update=(), write, grid, warps, **constants):
        updated = [np.array(array, order="C") for array in update]
        written = [np.full(array.shape, 0x5A, array.dtype) for array in write]
        pointers = [Pointer(array) for array in (*map(np.ascontiguousarray, read), *updated, *written)]
        with (
            mock.patch.object(triton.JITFunction, "__call__", call),
            mock.patch.object(interpreter.GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs)),
            mock.patch.object(interpreter.GridExecutor, "_restore_args_dev"),
            mock.patch.object(interpreter.InterpreterBuilder, "create_splat", splat),
            contextlib.ExitStack() as stack,
        ):
            stack.callback(interpreter._patch_lang(tl.sum.fn).restore)  # tl.sum and its kin call tl.core directly
            interpreter.InterpretedFunction(kernel.fn)[grid](*pointers, **constants)
        return updated, written

    with mock.patch.object(triton_launch, "launch", launch):
        yield


def compile_for(capability, function, *operands):
    """The kernel that `function` launches, compiled as jax-triton would for a GPU of this compute capability."""
    compiled = []

    def launch(kernel, *, read, update=(), write, grid, warps, **constants):
        types = [POINTER_TYPES[array.dtype.name] for array in (*read, *update, *write)]
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        options = {"num_warps": warps, "num_stages": 1}
        compiled.append(triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options))
        return list(update), [jnp.zeros(array.shape, array.dtype) for array in write]

    with (
        tempfile.TemporaryDirectory() as cache,
        triton.knobs.cache.scope(),
        mock.patch.object(triton_launch, "launch", launch),
    ):
        triton.knobs.cache.dir = cache
        jax.eval_shape(lambda *arrays: function(*arrays), *operands)
    return compiled[0]


def resources(kernel):
    """Registers per thread (`REG`) and bytes spilled (`STACK`), among others."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    line = next(line for line in report.splitlines() if "REG:" in line)
    return {name: int(value) for name, value in (field.split(":") for field in line.split())}
