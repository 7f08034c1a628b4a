"""One token's way through a block."""

from typing import TYPE_CHECKING, Any

from jaxtyping import Array, Bool, Float

if TYPE_CHECKING:
    from hydra_jax.model.block import Block


def step(
    block: "Block", x: Float[Array, "rows width"], starts: Bool[Array, " rows"], state: Any
) -> tuple[Float[Array, "rows width"], Any]:
    mixed, state = block.mixer.step(block.mixer_norm(x), starts, state)
    x += mixed
    if hasattr(block, "mlp"):
        x, normed = block.mlp_norm.branch(x, block.backend)
        x += block.mlp(normed)
    return x, state
