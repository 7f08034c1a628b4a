"""Times device work, as a whole and kernel by kernel."""

import collections
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax


def milliseconds(launch, wait=jax.block_until_ready, *, launches=40, rounds=7):
    """The median over rounds of the time per launch, after one round that warms up."""
    times = []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        for _ in range(launches):
            result = launch()
        wait(result)
        times.append(1e3 * (time.perf_counter() - began) / launches)
    return statistics.median(times[1:])


def print_kernels(launch, count, *, launches=3):
    """Lists the costliest kernels of a launch, from a profiler trace."""
    costs, calls = collections.Counter(), collections.Counter()
    on_gpu = jax.default_backend() == "gpu"
    with tempfile.TemporaryDirectory() as trace:
        with jax.profiler.trace(trace):
            for _ in range(launches):
                jax.block_until_ready(launch())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(trace).rglob("*.xplane.pb"))))
    for plane in profile.planes:
        for line in plane.lines:
            for event in line.events:
                if on_gpu:
                    is_kernel = plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
                else:
                    is_kernel = "hlo_op" in dict(event.stats) and not event.name.startswith("while")
                if is_kernel:
                    costs[event.name] += event.duration_ns / 1e6 / launches
                    calls[event.name] += 1 / launches
    print(f"{'ms':>8} {'calls':>6}  kernel", file=sys.stderr)
    for name, cost in costs.most_common(count):
        print(f"{cost:8.3f} {calls[name]:6.0f}  {name[:100]}", file=sys.stderr)
    print(f"{costs.total():8.3f} {calls.total():6.0f}  all", file=sys.stderr)
