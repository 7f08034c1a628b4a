"""Which of a run's FP8 matmuls have kernels, and which XLA only emulates."""

from hydra_jax.config import Config
from hydra_jax.model.block import rowwise_backend
from pallas_kernels.backends import Choice
from pallas_kernels.matmul.fp8.support import choose_backend
from pallas_kernels.matmul.pipeline import Shape

HEAD, MLP = "FP8 head", "FP8 MLP"


def fp8_backends(config: Config, devices: int) -> dict[str, Choice]:
    """Nothing, for a run that asks for no FP8."""
    if config.matmul != "fp8":
        return {}
    model, tokens = config.model, config.tokens_per_step // devices // config.passes_on(devices)
    chunks = -(-tokens // config.loss_chunk)
    shapes = {HEAD: Shape(-(-tokens // chunks), model.vocab_size, model.width)}
    if model.mlp_width:
        shapes[MLP] = Shape(tokens, model.mlp_width, model.width)

    def choose(op: str) -> Choice:
        name, reason = choose_backend(op, rowwise_backend(config.backend), shapes[op], config.dtype)
        return Choice(name, f"{reason}; it rounds alike, but is slower than bfloat16" if name == "xla" else reason)

    return {op: choose(op) for op in shapes}
