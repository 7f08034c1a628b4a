"""Times the pointer on each backend, and measures its errors against the reference. It fails if one is too large."""

import argparse
import functools
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.timing import milliseconds, print_kernels
from pallas_kernels.backends import UnsupportedError
from pallas_kernels.pointer import choose_backend, pointer, pointer_reference

# The results' largest absolute error, and the gradients' relative errors.
BOUNDS = {"log_total": 1e-4, "log_match": 1e-4, "d_queries": 1e-2, "d_keys": 1e-2, "d_slope": 1e-3}


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--document", type=int, help="the mean length of packed documents; by default a row is one")
    parser.add_argument("--backends", nargs="+", default=["pallas", "triton", "xla"])
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the costliest kernels")
    return parser.parse_args()


def draw(arguments):
    random, shape = np.random.default_rng(0), (arguments.rows, arguments.length)
    queries, keys = random.normal(0, 2 * arguments.size**-0.25, (2, *shape, arguments.size)).astype(jnp.bfloat16)
    tokens = np.minimum(random.zipf(1.2, shape), 65_535).astype(np.int32)
    starts = random.random(shape) < (1 / arguments.document if arguments.document else 0)
    return jax.device_put((queries, keys, np.float32(-0.5), tokens, tokens, starts))


def with_gradients(function, *operands):
    """The loss is that of a mixture with a sentinel, as in a model."""

    def loss(*floats):
        total, match = function(*floats, *operands[3:])
        return jnp.sum(jnp.logaddexp(total, 8.0) - jnp.logaddexp(match, 4.0)), (total, match)

    gradients, results = jax.grad(loss, (0, 1, 2), has_aux=True)(*operands[:3])
    return *results, *gradients


def errors(results, truth):
    for name, ours, right in zip(BOUNDS, results, truth, strict=True):
        ours, right = (np.asarray(x).astype(np.float64) for x in (ours, right))
        is_log = name.startswith("log")
        yield name, np.abs(ours - right).max() if is_log else np.linalg.norm(ours - right) / np.linalg.norm(right)


def main():
    arguments = parse()
    operands, failed = draw(arguments), False
    reference = functools.partial(pointer_reference, window=arguments.window)
    wide = [array.astype(jnp.float32) for array in operands[:2]]
    truth = jax.jit(functools.partial(with_gradients, reference))(*wide, *operands[2:])
    print(json.dumps({"device": jax.devices()[0].device_kind, **vars(arguments)}))
    for backend in arguments.backends:
        try:
            choose_backend(size=arguments.size, dtype=jnp.bfloat16, backend=backend)
        except UnsupportedError as error:
            print(json.dumps({"backend": backend, "skipped": str(error)}))
            continue
        function = functools.partial(pointer, window=arguments.window, backend=backend)
        forward = functools.partial(jax.jit(function), *operands)
        both = functools.partial(jax.jit(functools.partial(with_gradients, function)), *operands)
        found = dict(errors(both(), truth))
        is_right = all(found[name] <= bound for name, bound in BOUNDS.items())
        times = {"forward_ms": milliseconds(forward), "forward_backward_ms": milliseconds(both)}
        figures = {name: float(f"{value:.3g}") for name, value in (times | found).items()}
        print(json.dumps({"backend": backend, **figures, "within_bounds": is_right}), flush=True)
        if arguments.kernels:
            print_kernels(both, arguments.kernels)
        failed |= not is_right
    sys.exit(failed)


if __name__ == "__main__":
    main()
