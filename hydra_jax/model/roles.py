"""What each weight is. Its optimizer, sharding, precision and export follow from that, and never from its name."""

import enum
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array


class Role(enum.Enum):
    """A plain `nnx.Param` is a `SCALAR`, and `weight` declares the others."""

    MATRIX = enum.auto()
    """Maps activations to activations, as [inputs, outputs]."""
    EMBEDDING = enum.auto()
    """A row for each token, which is looked up."""
    HEAD = enum.auto()
    """A row for each token, which gives its logit. A tied embedding is one."""
    TABLE = enum.auto()
    """Rows that are looked up, most of them rarely."""
    SCALAR = enum.auto()
    """Gains, biases and other small weights of any shape."""

    @property
    def is_large(self) -> bool:
        """Whether it is split over a mesh, and rounded to the model's dtype for use and in exports."""
        return self is not Role.SCALAR


def weight(value: Array, role: Role) -> nnx.Param[Array]:
    """A parameter that knows its role."""
    return nnx.Param(value, role=role)


def role_of(parameter: nnx.Variable[Any]) -> Role:
    role: Role = parameter.get_metadata().get("role", Role.SCALAR)
    return role


def roles_of(module: nnx.Module) -> dict[str, Any]:
    """Each weight's role, in nested dicts like the weights."""
    return nnx.to_pure_dict(nnx.state(module, nnx.Param), role_of)


def narrowed[Model: nnx.Module](model: Model, dtype: str) -> Model:
    """The model with its large weights in `dtype`, to which decoding would otherwise round them at every token."""

    def narrow(node: Any) -> Any:
        is_large = isinstance(node, nnx.Param) and role_of(node).is_large
        return jax.tree.map(lambda array: array.astype(dtype), node) if is_large else node

    narrow_model: Model = jax.tree.map(narrow, model, is_leaf=lambda node: isinstance(node, nnx.Param))
    return narrow_model
