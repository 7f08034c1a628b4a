"""Where the FP8 kernels run. Anywhere else, XLA rounds the same values to the same formats."""

from jax import Array
from jax.typing import DTypeLike

from pallas_kernels import backends
from pallas_kernels.matmul.pipeline import STAGE_BYTES, Shape


def obstacle(shape: Shape, *dtypes: DTypeLike) -> str | None:
    """What stops the kernels from taking a product of this shape, from operands of these dtypes, or None."""
    too_narrow = f"needs a width in multiples of {STAGE_BYTES}, not {shape.depth}"
    return shape.obstacle(*dtypes) or (too_narrow if shape.depth % STAGE_BYTES else None)


def uses_kernels(op: str, backend: backends.Backend, shape: Shape, *operands: Array) -> bool:
    found = obstacle(shape, *(operand.dtype for operand in operands))
    return backends.choose(op, backend, {"pallas": found, "xla": None}).name == "pallas"
