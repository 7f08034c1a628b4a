"""Times causal attention, forward and backward in bfloat16: the model's, and the flash kernels of JAX and PyTorch.

The model has two: `ours` is the attention op, whose time includes the rotary positions, and `ours cudnn` is cuDNN with
a mask. Only these keep documents apart. The others do less work, so a rival that is timed on them is flattered.
"""

import argparse
import functools
import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # It shares the GPU with torch.

import jax
import jax.numpy as jnp
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import milliseconds
from hydra_jax.model.attend import attend_cudnn
from pallas_kernels.attention import attention

TORCH_KERNELS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def time_jax(attend, shape, *more):
    *operands, cotangent = jax.random.normal(jax.random.key(0), (4, *shape), jnp.bfloat16)

    @jax.jit
    def both(operands, cotangent, more):
        output, backward = jax.vjp(lambda *operands: attend(*operands, *more), *operands)
        return output, backward(cotangent)

    return milliseconds(functools.partial(both, operands, cotangent, more))


def time_op(shape):
    rows, length, heads, size = shape
    projection = jax.random.normal(jax.random.key(0), (rows, length, 3 * heads * size), jnp.bfloat16)
    starts, cotangent = jnp.zeros((rows, length), bool), projection[:, :, : heads * size]

    # The op turns its projection in place. As in a model, it gets one to use up: the one that it turned last time.
    @functools.partial(jax.jit, donate_argnums=0)
    def both(projection, starts, cotangent):
        op = functools.partial(attention, starts=starts, heads=heads, window=length)
        output, backward = jax.vjp(op, projection)
        turned = next((kept for kept in jax.tree.leaves(backward) if kept.shape == projection.shape), projection)
        return turned, output, backward(cotangent)

    def launch():
        nonlocal projection
        projection, *results = both(projection, starts, cotangent)
        return results

    return milliseconds(launch)


def time_torch(kernel, shape):
    *operands, cotangent = (torch.randn(shape, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for _ in range(4))
    operands = [operand.requires_grad_() for operand in operands]

    def both():
        return torch.autograd.grad(
            functional.scaled_dot_product_attention(*operands, is_causal=True), operands, cotangent
        )

    with sdpa_kernel(kernel):
        return milliseconds(both, lambda _: torch.cuda.synchronize())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("rows", 16), ("length", 2048), ("heads", 12), ("size", 64)):
        parser.add_argument(f"--{name}", type=int, default=default)
    shape = tuple(vars(parser.parse_args()).values())
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an NVIDIA GPU, and torch finds none")
    reach = jnp.broadcast_to(jnp.arange(shape[1]), shape[:2])
    unmasked = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    timers = {"ours": lambda: time_op(shape), "ours cudnn": lambda: time_jax(attend_cudnn, shape, reach)}
    timers["jax cudnn"] = lambda: time_jax(unmasked, shape)
    timers |= {f"torch {kernel.name.lower()}": functools.partial(time_torch, kernel, shape) for kernel in TORCH_KERNELS}
    for name, timer in timers.items():
        try:
            print(json.dumps({"kernel": name, "ms": round(timer(), 4)}), flush=True)
        except RuntimeError as error:
            if name.startswith("ours"):
                raise
            print(json.dumps({"kernel": name, "skipped": str(error)}), flush=True)


if __name__ == "__main__":
    main()
