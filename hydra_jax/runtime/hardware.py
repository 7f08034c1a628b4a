"""What a device can give, in FLOPs, and what it has given, in memory."""

import resource
import sys
import timeit

import jax
import numpy as np

from hydra_jax.config.mesh import card_of


def peak_flops(device: jax.Device) -> float:
    """The data sheet's peak, or for any other device the best rate of a large matmul, measured now."""
    if card := card_of(device.device_kind):
        return card.peak_flops
    size, dtype = (1024, "float32") if device.platform == "cpu" else (8192, "bfloat16")
    matrix = jax.device_put(np.ones((size, size), dtype), device)
    square = jax.jit(lambda x: x @ x)
    return 2 * size**3 / min(timeit.repeat(lambda: square(matrix).block_until_ready(), number=1, repeat=8))


def peak_memory_gib(device: jax.Device) -> float:
    """The most memory that arrays and temporaries have held on the device; on a CPU, the process's resident peak."""
    if device.platform != "cpu" and (stats := device.memory_stats()):
        return float(stats["peak_bytes_in_use"] / 2**30)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
