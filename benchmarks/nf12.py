"""NF12's size and speed, on the matrices of a model.

    python benchmarks/nf12.py                        # freshly initialised `base` weights
    python benchmarks/nf12.py --checkpoint RUN       # trained ones

Speed is in megabytes of bfloat16 per CPU-second, on one thread. A kernel is packed from its transpose, as in an export.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from flax import nnx, traverse_util

sys.path.insert(0, str(Path(__file__).parents[1]))

import hydra_jax
from hydra_jax.model import Role
from hydra_jax.model.abstract import abstract_model, new_model, weights_of
from hydra_jax.storage import nf12, reading
from hydra_jax.storage.tensors import BFLOAT16

LEAST_BYTES = 8_000_000  # A smaller matrix is timed several times over.


def timed[T](repeats: int, function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """The result, and the mean CPU seconds of a call."""
    began = time.thread_time()
    for _ in range(repeats):
        result = function(*arguments)
    return result, (time.thread_time() - began) / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, help="a run, an import or an export")
    args = parser.parse_args()
    if args.checkpoint:
        source = reading.read(args.checkpoint)
        weights = source.weights
    else:
        source = hydra_jax.preset("base", no_htm=True)
        weights = weights_of(new_model(source, nnx.Rngs(0)))
    roles = traverse_util.flatten_dict(abstract_model(source).roles)

    totals: dict[str, np.ndarray] = {}
    for keys, weight in traverse_util.flatten_dict(weights).items():
        if not roles[keys].is_large:
            continue
        bits = np.asarray(weight).astype(BFLOAT16).view(np.uint16)
        name, bits = (keys[-2], bits.T) if roles[keys] is Role.MATRIX else (keys[-1], bits)
        repeats = -(-LEAST_BYTES // bits.nbytes)
        packed, packing = timed(repeats, nf12.pack, bits)
        unpacked, unpacking = timed(repeats, nf12.unpack, packed, bits.shape)
        np.testing.assert_array_equal(unpacked, bits)
        size = min(packed.nbytes, bits.nbytes)  # An export keeps a matrix that would not shrink as it is.
        totals[name] = totals.get(name, 0) + np.array([bits.nbytes, size, packing, unpacking])

    print(f"{'matrices':<10} {'bf16 MB':>8} {'NF12':>7} {'pack MB/s':>10} {'unpack MB/s':>12}")
    for name, (plain, size, packing, unpacking) in (totals | {"all": sum(totals.values())}).items():
        megabytes = plain / 1e6
        print(
            f"{name:<10} {megabytes:8.1f} {size / plain:7.2%} {megabytes / packing:10.0f} {megabytes / unpacking:12.0f}"
        )


if __name__ == "__main__":
    main()
