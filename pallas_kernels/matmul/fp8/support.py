"""Where the FP8 kernels run. Anywhere else, XLA rounds the same values to the same formats, and gains no time."""

from jax.typing import DTypeLike

from pallas_kernels import backends
from pallas_kernels.backends import Backend, Choice
from pallas_kernels.matmul.pipeline import STAGE_BYTES, Shape


def choose_backend(op: str, backend: Backend, shape: Shape, dtype: DTypeLike) -> Choice:
    """For a product of this shape, whose factors are rounded from `dtype`."""
    too_narrow = f"needs a width in multiples of {STAGE_BYTES}, not {shape.depth}"
    obstacle = shape.obstacle(dtype) or (too_narrow if shape.depth % STAGE_BYTES else None)
    return backends.choose(op, backend, {"pallas": obstacle, "xla": None})


def uses_kernels(op: str, backend: Backend, shape: Shape, dtype: DTypeLike) -> bool:
    return choose_backend(op, backend, shape, dtype).name == "pallas"
