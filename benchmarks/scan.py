"""Times the Mamba-3 scan on a GPU, beside the official kernels and on the same inputs.

    python benchmarks/scan.py --official mamba_ssm-2.3.2.post1 --packed
    python benchmarks/scan.py --official mamba_ssm-2.3.2.post1 --rank 4 --shapes 16x2048x24

Our times cover the whole op, from the raw projection to its gradient. The official kernels get their operands ready
made, so the B and C norms, the activations and the copies out of the projection cost them nothing here. Nor does
Python: their time is the lesser of the elapsed time and the sum of their kernels' times. For packed
documents they get the rows joined into one, in their variable-length mode. Their MIMO kernels need TileLang.
"""

import argparse
import functools
import itertools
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
DOCUMENT_TOKENS = 400
SHAPES = ["16x2048x24", "2x16384x32", "1x32768x24"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--official", type=Path, metavar="DIR", help="the unpacked source distribution of mamba-ssm")
    parser.add_argument("--autotune", action="store_true", help="tune the official kernels here, which takes minutes")
    parser.add_argument("--backends", nargs="+", default=["pallas"], choices=["pallas", "triton", "xla"])
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="ROWSxLENGTHxHEADS")
    parser.add_argument("--packed", action="store_true", help=f"also pack documents of about {DOCUMENT_TOKENS} tokens")
    parser.add_argument("--rank", type=int, default=1, choices=[1, 2, 4], help="above 1, time MIMO of this rank")
    parser.add_argument(
        "--kernels", type=int, nargs="?", const=10, metavar="N", help="also print the N costliest kernels"
    )
    return parser.parse_args()


def make_inputs(rows, length, layout, packed=False):
    random = np.random.default_rng(0)
    weights = {
        name: np.float32(random.normal(-3 if name == "dt_bias" else 1, 0.1, shape))
        for name, shape in layout.weight_shapes.items()
    }
    starts = packed & (np.random.default_rng(1).random((rows, length)) < 1 / DOCUMENT_TOKENS)
    starts[:, 0] = packed
    projection = jax.random.normal(jax.random.key(0), (rows, length, layout.width), jnp.bfloat16)
    d_y = jax.random.normal(jax.random.key(1), (rows, length, layout.heads * layout.head_size), jnp.bfloat16)
    return jax.device_put((projection, ScanWeights(**weights), starts, d_y))


def our_scan(backend, layout):
    return lambda projection, weights, starts: mamba3_scan(projection, weights, layout, starts=starts, backend=backend)


def compile_both(forward, inputs):
    """The forward pass alone, and with the backward one."""

    def both(projection, weights, starts, d_y):
        y, pullback = jax.vjp(lambda *operands: forward(*operands, starts), projection, weights)
        return y, pullback(d_y)

    return jax.jit(forward).lower(*inputs[:3]).compile(), jax.jit(both).lower(*inputs).compile()


def time_programs(forward, both, inputs, *, is_slow):
    """Returns y, the two times, and the memory beyond the inputs."""
    timed = functools.partial(milliseconds, launches=5) if is_slow else milliseconds
    times = timed(lambda: forward(*inputs[:3])), timed(lambda: both(*inputs))
    memory = both.memory_analysis()
    return np.asarray(forward(*inputs[:3]), np.float32), *times, memory.temp_size_in_bytes + memory.output_size_in_bytes


def time_ours(backend, layout, inputs, kernels):
    forward, both = compile_both(our_scan(backend, layout), inputs)
    result = time_programs(forward, both, inputs, is_slow=backend == "xla")
    if kernels:
        print_kernels(lambda: both(*inputs), kernels, label=f"{backend}, with backward")
    return result


def time_official(scan, layout, inputs, kernels=None):
    import official
    import torch

    projection, weights, _, d_y = jax.tree.map(torch.from_dlpack, jax.block_until_ready(inputs))
    starts = np.asarray(inputs[2])
    if starts.any():
        projection = projection.flatten(0, 1)[None]
        bounds = torch.tensor([*np.flatnonzero(starts).tolist(), starts.size], dtype=torch.int32, device=d_y.device)
        scan = functools.partial(scan, cu_seqlens=bounds)
    operands = official.operands(projection, weights, layout)

    detached = {name: operand.detach() for name, operand in operands.items()}  # So that it saves nothing for backward.

    def forward():
        return scan(**detached)

    def both():
        y = scan(**operands)
        return y, torch.autograd.grad(y, list(operands.values()), d_y.reshape(y.shape))

    times = [official.least_milliseconds(launch) for launch in (forward, both)]
    if kernels:
        print_kernels(both, kernels, official.wait, label="official, with backward")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    both()
    memory = torch.cuda.max_memory_allocated() - before
    return forward().reshape(d_y.shape).float().cpu().numpy(), *times, memory


def print_rows(label, results):
    """Each row is compared with the first."""
    first_y, first_forward, first_both, _ = next(iter(results.values()))
    for name, (y, forward, both, memory) in results.items():
        print(
            f"| {label} | {name} | {forward:.3f} ms ({first_forward / forward:.2f}x) "
            f"| {both:.3f} ms ({first_both / both:.2f}x) | {memory / MIB:,.0f} MiB "
            f"| {np.linalg.norm(y - first_y) / np.linalg.norm(first_y):.1e} |",
            flush=True,
        )


def compare(arguments, official_scan, rows, length, heads, packed):
    label = f"{rows} x {length} x {heads}" + ", packed" * packed + f", rank {arguments.rank}" * (arguments.rank > 1)
    layout = ScanLayout(heads, rank=arguments.rank)
    inputs = make_inputs(rows, length, layout, packed)
    results = {"official": time_official(official_scan, layout, inputs, arguments.kernels)} if official_scan else {}
    results |= {backend: time_ours(backend, layout, inputs, arguments.kernels) for backend in arguments.backends}
    print_rows(label, results)


def main():
    arguments = parse_arguments()
    if jax.default_backend() != "gpu":
        sys.exit("this benchmark needs an NVIDIA GPU, and JAX finds none")
    official_scan = None
    if arguments.official:
        import official

        official_scan = official.load(arguments.official, autotune=arguments.autotune)
        official_scan = official.load_mimo(arguments.rank) if arguments.rank > 1 else official_scan
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    print("| Rows x length x heads | Kernels | Forward | With backward | Extra memory | y differs by |")
    print("|---|---|--:|--:|--:|--:|")
    for shape, packed in itertools.product(arguments.shapes, [False, True] if arguments.packed else [False]):
        compare(arguments, official_scan, *map(int, shape.split("x")), packed)


if __name__ == "__main__":
    main()
