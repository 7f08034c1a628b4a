"""The largest settings that a run takes, whatever its devices. `training/capacity.py` has what depends on them."""

from typing import TYPE_CHECKING

from hydra_jax.base.errors import HydraError
from hydra_jax.config.checks import check
from hydra_jax.config.mesh import MAX_DEVICES

if TYPE_CHECKING:
    from hydra_jax.config.settings import Config

MAX_STEPS = 10**18  # The steps are a Python range, whose length must fit 64 bits.
# The device counts tokens and positions in 32 bits, and each token looks up a row in each of four tables.
MAX_STEP_TOKENS, MAX_WINDOW = 5 * 10**8, 2**31 - 1
MAX_SIMULATED = 4096  # XLA starts threads for each simulated device.
# Each device holds whole matrices, and each layer is traced and compiled by itself.
_MODEL = {"vocab_size": 2**26, "layers": 4096, "width": 2**20, "mlp_width": 2**24, "state_size": 2**20}
_MODEL |= {"expand": 2**16, "rank": 2**16}


def check_limits(config: "Config") -> None:
    """Refuses a setting past its limit. Caps and intervals, such as `micro_batch` and `val_every`, need none."""
    if config.tokens_per_step > MAX_STEP_TOKENS:
        raise HydraError(
            f"--batch times --length must be at most {MAX_STEP_TOKENS:,} tokens, not {config.batch} x {config.length}"
        )
    tokens = MAX_STEPS * config.tokens_per_step
    _at_most(config, "", steps=MAX_STEPS, tokens=tokens, seconds=MAX_STEPS, hosts=MAX_DEVICES)
    _at_most(config.model, "model.", **_MODEL)
    if "A" in config.model.pattern:
        _at_most(config.model, "model.", window=MAX_WINDOW)
    if (request := config.mesh_request) and request.is_cpu:
        check(config, "", "mesh", request.devices <= MAX_SIMULATED, f"at most {MAX_SIMULATED}xcpu")
    if config.coordinator is not None:
        port = int(config.coordinator.rpartition(":")[2])
        check(config, "", "coordinator", port < 2**16, "HOST:PORT, with a port of at most 65535")


def _at_most(config: object, prefix: str, **limits: int) -> None:
    for name, most in limits.items():
        check(config, prefix, name, (getattr(config, name) or 0) <= most, f"at most {most:,}")
