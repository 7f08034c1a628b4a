"""Times the temporal memory and inhibition on the default device: python benchmarks/htm_kernels.py [--tune]"""

import argparse
import functools
import itertools
import statistics
import sys
import time
from pathlib import Path

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from pallas_kernels import inhibition, temporal_memory
from pallas_kernels.backends import UnsupportedError

LENGTH, VOCABULARY = 2048, 65_536


def seconds(function, *operands, repeats=5):
    """The median time of a call, after one that compiles it."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(function(*operands))
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def zipf_tokens(rows):
    """Tokens with the frequencies of text."""
    weights = 1 / np.arange(3, VOCABULARY + 3)
    return np.random.default_rng(0).choice(VOCABULARY, (rows, LENGTH), p=weights / weights.sum()).astype(np.int32)


def time_memory(name, run, rows):
    """Each row is one document, so its region fills up. The time includes clearing the regions."""
    tokens = zipf_tokens(rows)
    codes = np.random.default_rng(1).integers(64, size=(VOCABULARY, 32), dtype=np.uint8)
    operands = jax.device_put((codes[tokens], tokens, np.zeros(tokens.shape, bool)))
    launch = jax.jit(lambda *inputs: run(temporal_memory.empty_regions(rows), *inputs, temporal_memory.Rule())[1])
    elapsed = seconds(launch, *operands)
    print(
        f"temporal memory  {name:<28} {rows:>3} regions  {elapsed * 1e3:8.2f} ms"
        f"  {tokens.size / elapsed / 1e6:7.2f}M timesteps/s  {elapsed * 1e3 * 16 / rows:6.2f} ms per 16 rows",
        flush=True,
    )


def time_inhibition(rows):
    scores = jax.random.randint(jax.random.key(0), (rows, 2048), 0, 50_000)
    for (groups, k), backend in itertools.product(((32, 1), (1, 40)), ("pallas", "triton", "xla")):
        label = f"inhibition       {backend:<6} {rows} x 2048, {k:>2} of {2048 // groups:<4}"
        try:
            inhibition.choose_backend(width=2048 // groups, backend=backend)
        except UnsupportedError as error:
            print(label, error)
            continue
        elapsed = seconds(functools.partial(inhibition.inhibit, groups=groups, k=k, backend=backend), scores)
        print(f"{label} {elapsed * 1e3:8.3f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--regions", type=int, nargs="+", default=[128, 256], help="regions per launch")
    parser.add_argument("--tune", action=argparse.BooleanOptionalAction, default=True, help="time Triton variants too")
    args = parser.parse_args()

    print(jax.devices()[0].device_kind)
    backend = temporal_memory.choose_backend(groups=32, cells=32).name
    for rows in args.regions:
        time_memory(backend, temporal_memory.temporal_memory, rows)
    if args.tune and backend == "triton":
        from pallas_kernels.temporal_memory import triton

        for (warps, prefetch), rows in itertools.product(((8, 0), (8, 2), (16, 0), (16, 1), (32, 2)), args.regions):
            run = functools.partial(triton.temporal_memory, warps=warps, prefetch=prefetch)
            time_memory(f"triton {warps} warps, prefetch {prefetch}", run, rows)
    time_inhibition(VOCABULARY)


if __name__ == "__main__":
    main()
