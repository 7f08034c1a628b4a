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


def profile_kernels(launch, wait=jax.block_until_ready, *, launches):
    """Each kernel's milliseconds and calls per launch, copies included.

    JAX's profiler sees every kernel of the process, so it serves for torch too. torch's own must not run: CUPTI takes
    one subscriber, and once torch is that one, JAX's traces are empty.
    """
    costs, calls = collections.Counter(), collections.Counter()
    on_gpu = jax.default_backend() == "gpu"
    with tempfile.TemporaryDirectory() as trace:
        with jax.profiler.trace(trace):
            for _ in range(launches):
                result = launch()
            wait(result)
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
    if not costs:
        sys.exit("the profiler saw no kernels: check that CUPTI is installed, and that no other profiler is using it")
    return costs, calls


def print_kernels(launch, count, wait=jax.block_until_ready, *, launches=3, label=""):
    """Lists the costliest kernels of a launch."""
    costs, calls = profile_kernels(launch, wait, launches=launches)
    print(f"{'ms':>8} {'calls':>6}  kernel{label and f' ({label})'}", file=sys.stderr)
    for name, cost in costs.most_common(count):
        print(f"{cost:8.3f} {calls[name]:6.0f}  {name[:100]}", file=sys.stderr)
    print(f"{costs.total():8.3f} {calls.total():6.0f}  all", file=sys.stderr)
