"""Times the Mamba-3 scan on a GPU, beside the official kernels and on the same inputs.

    python benchmarks/scan.py --official mamba_ssm-2.3.2.post1

Our times cover the whole op, from the raw projection to its gradient. The official kernels get their operands ready
made, so the B and C norms, the activations and the copies out of the projection cost them nothing here. Nor does
Python: their time is the lesser of the elapsed time and the sum of their kernels' times.
"""

import argparse
import os
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

import jax
import jax.numpy as jnp
import numpy as np
from timing import milliseconds, print_kernels

from pallas_kernels.mamba3 import ScanLayout, ScanWeights, mamba3_scan

MIB = 2**20


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--official", type=Path, metavar="DIR", help="the unpacked source distribution of mamba-ssm")
    parser.add_argument("--autotune", action="store_true", help="tune the official kernels here, which takes minutes")
    parser.add_argument("--backends", nargs="+", default=["pallas"], choices=["pallas", "triton", "xla"])
    parser.add_argument("--shapes", nargs="+", default=["16x2048x24", "2x16384x32"], metavar="ROWSxLENGTHxHEADS")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="also print our N costliest kernels")
    return parser.parse_args()


def make_inputs(rows, length, layout):
    random = np.random.default_rng(0)
    heads, size = layout.heads, layout.state_size
    means = {"dt_bias": -3, "D": 1, "B_bias": 1, "C_bias": 1, "B_norm": 1, "C_norm": 1}
    shapes = [heads, heads, (heads, size), (heads, size), size, size]
    weights = [np.float32(random.normal(mean, 0.1, shape)) for mean, shape in zip(means.values(), shapes, strict=True)]
    projection = jax.random.normal(jax.random.key(0), (rows, length, layout.width), jnp.bfloat16)
    d_y = jax.random.normal(jax.random.key(1), (rows, length, heads * layout.head_size), jnp.bfloat16)
    return jax.device_put((projection, ScanWeights(*weights), np.zeros((rows, length), bool), d_y))


def time_ours(backend, layout, inputs, kernels):
    """Returns y, the two times, and the memory beyond the inputs."""

    @jax.jit
    def forward(projection, weights, starts):
        return mamba3_scan(projection, weights, layout, starts=starts, backend=backend)

    def both(projection, weights, starts, d_y):
        y, pullback = jax.vjp(lambda *operands: forward(*operands, starts), projection, weights)
        return y, pullback(d_y)

    compiled = jax.jit(both).lower(*inputs).compile()
    memory = compiled.memory_analysis()
    times = milliseconds(lambda: forward(*inputs[:3])), milliseconds(lambda: compiled(*inputs))
    if kernels:
        print_kernels(lambda: compiled(*inputs), kernels)
    return np.asarray(forward(*inputs[:3]), np.float32), *times, memory.temp_size_in_bytes + memory.output_size_in_bytes


def time_official(scan, layout, inputs):
    import official
    import torch

    projection, weights, _, d_y = jax.tree.map(torch.from_dlpack, jax.block_until_ready(inputs))
    operands = official.operands(projection, weights, layout)

    detached = {name: operand.detach() for name, operand in operands.items()}  # So that it saves nothing for backward.

    def forward():
        return scan(**detached)

    def both():
        y = scan(**operands)
        return y, torch.autograd.grad(y, list(operands.values()), d_y.reshape(y.shape))

    times = [
        min(milliseconds(launch, lambda _: torch.cuda.synchronize()), official.busy_milliseconds(launch))
        for launch in (forward, both)
    ]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    both()
    memory = torch.cuda.max_memory_allocated() - before
    return forward().flatten(2).float().cpu().numpy(), *times, memory


def main():
    arguments = parse_arguments()
    if jax.default_backend() != "gpu":
        sys.exit("this benchmark needs an NVIDIA GPU, and JAX finds none")
    if arguments.official:
        import official

        official_scan = official.load(arguments.official, autotune=arguments.autotune)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    print("| Rows x length x heads | Kernels | Forward | With backward | Extra memory | y differs by |")
    print("|---|---|--:|--:|--:|--:|")
    for shape in arguments.shapes:
        rows, length, heads = map(int, shape.split("x"))
        layout = ScanLayout(heads)
        inputs = make_inputs(rows, length, layout)
        results = {"official": time_official(official_scan, layout, inputs)} if arguments.official else {}
        results |= {backend: time_ours(backend, layout, inputs, arguments.kernels) for backend in arguments.backends}
        first_y, first_forward, first_both, _ = next(iter(results.values()))
        for name, (y, forward, both, memory) in results.items():
            print(
                f"| {rows} x {length} x {heads} | {name} | {forward:.3f} ms ({first_forward / forward:.2f}x) "
                f"| {both:.3f} ms ({first_both / both:.2f}x) | {memory / MIB:,.0f} MiB "
                f"| {np.linalg.norm(y - first_y) / np.linalg.norm(first_y):.1e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
