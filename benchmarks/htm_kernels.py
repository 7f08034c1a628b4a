"""Times the temporal memory, inhibition and the whole HTM branch at the `base` size, on the default device."""

import argparse
import collections
import functools
import itertools
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from hydra_jax import htm
from hydra_jax.htm.branch import learn
from pallas_kernels import inhibition, temporal_memory
from pallas_kernels.backends import UnsupportedError

ROWS, LENGTH, WIDTH, VOCABULARY = 16, 2048, 768, 65_536
Batch = collections.namedtuple("Batch", "tokens")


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
        f"  {tokens.size / elapsed / 1e6:7.2f}M timesteps/s  {elapsed * 1e3 * ROWS / rows:6.2f} ms per {ROWS} rows",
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


def time_branch():
    """What the branch adds to a step of 16 rows: the memory, the readout and its gradient, and a share of learning."""
    config = htm.HtmConfig()
    shape = (VOCABULARY, config.retina.bits)
    fingerprints = jax.device_put(np.random.default_rng(0).integers(config.retina.cells, size=shape, dtype=np.uint16))
    state = htm.initial_state(config, fingerprints)
    steps = config.regions // ROWS
    batches = [
        Batch(jax.device_put(np.pad(rows, ((0, 0), (0, 1))))) for rows in np.split(zipf_tokens(steps * ROWS), steps)
    ]

    def span():
        return [
            part for _, part, _ in htm.with_recall(batches, config, state, fingerprints, step=0, bos=VOCABULARY - 1)
        ]

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1, 2))
    def read(readout, hidden, backbone_losses, recalled, targets):
        return readout(hidden, recalled).at(targets).losses(backbone_losses).mean()

    operands = htm.Readout(WIDTH), jnp.ones((ROWS, LENGTH, WIDTH), jnp.bfloat16), jnp.ones((ROWS, LENGTH))
    update = seconds(learn, state._replace(counts=state.counts + 1), fingerprints)
    parts = {
        "recall": seconds(span) / steps,
        "readout": seconds(read, *operands, span()[0], batches[0].tokens[:, 1:]),
        f"pooler ({update * 1e3:.1f} ms every {config.period} steps)": update / config.period,
    }
    for name, elapsed in (*parts.items(), ("in all", sum(parts.values()))):
        print(f"branch           {name:<40} {elapsed * 1e3:8.3f} ms a step")
    if stats := jax.devices()[0].memory_stats():
        print(f"branch           peak memory {stats['peak_bytes_in_use'] / 2**30:.2f} GiB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--regions", type=int, nargs="+", default=[128, 256], help="regions per launch")
    parser.add_argument("--tune", action=argparse.BooleanOptionalAction, default=True, help="time Triton variants too")
    args = parser.parse_args()

    print(jax.devices()[0].device_kind)
    time_branch()  # First, so that the peak memory is its own.
    backend = temporal_memory.choose_backend(groups=32, cells=32).name
    for rows in args.regions:
        time_memory(backend, temporal_memory.temporal_memory, rows)
    if args.tune and backend == "triton":
        from pallas_kernels.temporal_memory import triton

        for (warps, prefetch), rows in itertools.product(((8, 0), (8, 2), (16, 0), (32, 2)), args.regions):
            run = functools.partial(triton.temporal_memory, warps=warps, prefetch=prefetch)
            time_memory(f"triton {warps} warps, prefetch {prefetch}", run, rows)
    time_inhibition(VOCABULARY)


if __name__ == "__main__":
    main()
