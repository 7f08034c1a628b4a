"""Stand-ins for `triton_launch.launch` that need no GPU and no torch: one interprets a kernel, one compiles it."""

import contextlib
import dataclasses
import functools
import subprocess
import tempfile
import threading
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from pallas_kernels.common import triton_launch

POINTER_TYPES = {
    "bfloat16": "*bf16",
    "float16": "*fp16",
    "float32": "*fp32",
    "int32": "*i32",
    "uint32": "*u32",
    "uint16": "*u16",
    "uint8": "*u8",
}
INSTRUCTIONS = {"cos": np.cos, "lg2": np.log2, "mov": np.copy, "sin": np.sin, "tanh": np.tanh}
INTERPRETER_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)
ONE_AT_A_TIME = threading.Lock()  # The interpreter patches Triton itself, and XLA may run callbacks side by side.


@dataclasses.dataclass
class Pointer:
    array: np.ndarray

    @property
    def dtype(self):
        return self.array.dtype.name

    def data_ptr(self):
        return self.array.ctypes.data


def _corrections(arrays):
    """What the interpreter lacks or does unlike a GPU, and a check that every access is inside one of `arrays`."""
    original = types.SimpleNamespace(**vars(interpreter.InterpreterBuilder))
    handle = interpreter.TensorHandle

    def widened(value):  # The interpreter keeps a bfloat16's bits in a uint16.
        is_narrow = value.dtype.scalar == tl.bfloat16
        return handle(value.data.view(jnp.bfloat16).astype(np.float32), tl.float32) if is_narrow else value

    def cast_impl(builder, value, target):  # Its own truncates.
        if target.scalar == tl.bfloat16:
            return handle(value.data.astype(jnp.bfloat16).view(np.uint16), tl.bfloat16)
        return original.cast_impl(builder, widened(value), target)

    def create_dot(builder, left, right, *rest):  # Its own multiplies those bits as integers.
        return original.create_dot(builder, widened(left), widened(right), *rest)

    def create_splat(_, block, scalar):  # Its own gives a comparison the dtype of its operands, which is then no mask.
        return handle(np.full(block.shape, scalar.data), scalar.dtype.scalar)

    def create_inline_asm(_, text, constraints, values, *rest):
        result = INSTRUCTIONS[text.partition(".")[0]](values[0].data)
        return types.SimpleNamespace(get_result=lambda _: handle(result, values[0].dtype))

    def check(pointers, mask):
        if (used := pointers.data[mask.data.astype(bool)]).size:
            low, high = int(used.min()), int(used.max())
            assert any(start <= low and high < end for start, end in extents), "an access is out of bounds"

    def create_masked_load(builder, pointers, mask, *rest, **options):
        check(pointers, mask)
        return original.create_masked_load(builder, pointers, mask, *rest, **options)

    def create_masked_store(builder, pointers, value, mask, *rest, **options):
        check(pointers, mask)
        return original.create_masked_store(builder, pointers, value, mask, *rest, **options)

    extents = [np.lib.array_utils.byte_bounds(array) for array in arrays]
    methods = (cast_impl, create_dot, create_splat, create_inline_asm, create_masked_load, create_masked_store)
    return {method.__name__: method for method in methods}


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _interpret(kernel, write, grid, constants, read, update):
    def call(function, *args, **kwargs):
        return _rewritten(function.fn)(*args, **kwargs)

    updated = [np.array(array, order="C") for array in update]
    written = [np.full(a.shape, np.nan if jnp.issubdtype(a.dtype, jnp.floating) else 0x5A, a.dtype) for a in write]
    arrays = [*map(np.ascontiguousarray, read), *updated, *written]
    with (
        ONE_AT_A_TIME,
        np.errstate(over="ignore"),  # A GPU gives infinity without a word, and kernels mask it.
        mock.patch.object(triton.JITFunction, "__call__", call),
        mock.patch.object(interpreter.GridExecutor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs)),
        mock.patch.object(interpreter.GridExecutor, "_restore_args_dev"),
        mock.patch.multiple(interpreter.InterpreterBuilder, **_corrections(arrays)),
        # A third of the time would go on overflow checks whose results only a debug build reads.
        mock.patch.object(interpreter.interpreter_builder, "options", INTERPRETER_OPTIONS),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)  # tl.sum and its kin call tl.core directly
        interpreter.InterpretedFunction(kernel.fn)[grid](*map(Pointer, arrays), **constants)
    return updated, written


def interpreting():
    """Runs kernels on the CPU. Outputs start as junk, so a missed store shows."""

    def launch(kernel, *, read, update=(), write, grid, warps, registers=None, **constants):
        run = functools.partial(_interpret, kernel, write, grid, constants)
        if not any(isinstance(array, jax.core.Tracer) for array in (*read, *update)):
            return run(read, update)
        # Like jax-triton's call, this one has no derivative and no batching rule.
        return jax.pure_callback(run, ([jax.ShapeDtypeStruct.like(a) for a in update], list(write)), read, update)

    return mock.patch.object(triton_launch, "launch", launch)


def compile_for(capability, function, *operands):
    """The kernels that `function` launches, compiled as jax-triton would for a GPU of this compute capability."""
    compiled = []

    def launch(kernel, *, read, update=(), write, grid, warps, registers=None, **constants):
        pointers = [POINTER_TYPES[array.dtype.name] for array in (*read, *update, *write)]
        signature = dict(zip(kernel.arg_names, pointers + ["constexpr"] * len(constants), strict=True))
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        options = {"num_warps": warps, "num_stages": 1, "maxnreg": registers, "enable_fp_fusion": True}
        compiled.append(triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options))
        return list(update), [jnp.zeros(array.shape, array.dtype) for array in write]

    with (
        tempfile.TemporaryDirectory() as cache,
        triton.knobs.cache.scope(),
        mock.patch.object(triton_launch, "launch", launch),
    ):
        triton.knobs.cache.dir = cache
        jax.eval_shape(lambda *arrays: function(*arrays), *operands)
    return compiled


def resources(kernel):
    """Registers per thread (`REG`) and bytes spilled (`STACK`), among others."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    line = next(line for line in report.splitlines() if "REG:" in line)
    return {name: int(value) for name, value in (field.split(":") for field in line.split())}
