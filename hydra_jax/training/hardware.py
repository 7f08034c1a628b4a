"""What the model asks of the device and what the device can give: FLOPs and memory."""

import resource
import sys
import timeit

import jax
import numpy as np

from hydra_jax.config import ModelConfig
from hydra_jax.htm_config import HtmConfig
from hydra_jax.model.language_model import outline, scan_layout

# Dense bfloat16 FLOP/s from NVIDIA's data sheets. The first name found in the device's kind counts.
PEAK_FLOPS = {
    "H200 NVL": 835e12,
    "H200": 989e12,
    "H100 NVL": 835e12,
    "H100 PCIe": 756e12,
    "H100": 989e12,
    "A100": 312e12,
}


def parameter_count(config: ModelConfig, branch: HtmConfig | None = None) -> int:
    """The model's parameters, leaving out the spare columns that align each in-projection."""
    layout = scan_layout(config)
    spare = config.layers * config.width * (layout.width - layout.columns["angle"].stop)
    return int(sum(leaf.size for leaf in jax.tree.leaves(outline(config, branch)[1])) - spare)


def flops_per_token(config: ModelConfig) -> int:
    """Six FLOPs per matmul weight, and twelve per element of the recurrent state: one write and one read of it."""
    layout = scan_layout(config)
    inner = layout.heads * layout.head_size
    per_layer = config.width * (layout.columns["angle"].stop + inner + 3 * config.mlp_width)
    matmul_weights = config.layers * per_layer + config.width * config.vocab_size
    return int(6 * matmul_weights + 12 * config.layers * inner * layout.state_size)


def peak_flops(device: jax.Device) -> float:
    """The data sheet's peak, or for any other device the best rate of a large matmul, measured now."""
    for name, flops in PEAK_FLOPS.items():
        if name in device.device_kind:
            return flops
    size, dtype = (1024, "float32") if device.platform == "cpu" else (8192, "bfloat16")
    matrix = jax.device_put(np.ones((size, size), dtype), device)
    square = jax.jit(lambda x: x @ x)
    return 2 * size**3 / min(timeit.repeat(lambda: square(matrix).block_until_ready(), number=1, repeat=8))


def peak_memory_gib(device: jax.Device) -> float:
    """The most memory that arrays and temporaries have held on the device; on a CPU, the process's resident peak."""
    if device.platform != "cpu" and (stats := device.memory_stats()):
        return float(stats["peak_bytes_in_use"] / 2**30)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
