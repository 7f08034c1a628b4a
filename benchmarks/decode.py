"""Times decoding on a GPU: the Mamba-3 step beside a copy and the official Triton step, then a whole model's tokens.

    python benchmarks/decode.py --official mamba_ssm-2.3.2.post1

Our step's time covers the whole op, from the raw projection. The official one gets its norms and activations ready
made, is autotuned, and is not charged for Python. A step's bandwidth counts one read and one write of the float32
matrix state and nothing else. The model has random weights and its memories, and its time covers `generate_tokens`.
"""

import argparse
import functools
import importlib
import itertools
import os
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scan import make_inputs
from timing import milliseconds, print_kernels

import hydra_jax
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.model import LanguageModel
from pallas_kernels.mamba3 import ScanLayout, ScanState
from pallas_kernels.mamba3_step import choose_backend, mamba3_step

STEPS = 16  # In one program, so that Python's time to launch it does not count.


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--official", type=Path, metavar="DIR", help="the unpacked source distribution of mamba-ssm")
    backends = ["auto", "pallas", "triton"]
    parser.add_argument("--backends", nargs="+", default=backends, choices=[*backends, "xla"])
    parser.add_argument("--shapes", nargs="*", default=["128x64"], metavar="ROWSxHEADS", help="of the step")
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 128], help="of the model")
    parser.add_argument("--preset", default="base")
    parser.add_argument("--tokens", type=int, default=256, help="new tokens per row")
    parser.add_argument(
        "--kernels", type=int, nargs="?", const=10, metavar="N", help="print the N costliest of a one-token call"
    )
    return parser.parse_args()


def time_copy(array):
    """The faster of the driver's copy and an elementwise kernel."""
    return min(milliseconds(lambda copy=copy: copy(array)) for copy in (jax.jit(jnp.copy), jax.jit(jnp.negative)))


def time_ours(backend, layout, projection, weights):
    """Returns the last y of `STEPS` tokens, and the time of one."""

    @jax.jit(donate_argnames="state")
    def run(tokens, weights, state):
        outputs = []
        for token in tokens:  # The barrier keeps XLA from fusing steps, which a model's other layers would.
            y, state = jax.lax.optimization_barrier(mamba3_step(token, weights, layout, state, backend=backend))
            outputs.append(y)
        return outputs, state

    def launch():
        nonlocal state
        outputs, state = run(tokens, weights, state)
        return outputs[-1]

    tokens, state = jnp.unstack(projection, axis=1), ScanState.zeros(len(projection), layout)
    return np.asarray(launch(), np.float32), milliseconds(launch) / STEPS


def time_official(source, layout, projection, weights):
    import official
    import torch

    official.load(source, autotune=True)
    step = importlib.import_module("mamba_ssm.ops.triton.mamba3.mamba3_siso_step").mamba3_siso_step
    zeros = ScanState.zeros(len(projection), layout)
    projection, weights, zeros = jax.tree.map(torch.from_dlpack, jax.block_until_ready((projection, weights, zeros)))
    state = zeros.angle, zeros.ssm, zeros.key, zeros.x.bfloat16()
    for index in range(STEPS):
        operands = official.operands(projection[:, index : index + 1], weights, layout)
        for name, operand in operands.items():
            if name not in ("Q_bias", "K_bias", "D"):
                operand = operand.squeeze(2 if name in ("ADT", "DT", "Trap") else 1)  # The axis of time.
            operands[name] = operand.detach()
        y, state = step(**operands, Input_States=state)

    def launch():
        return step(**operands, Input_States=state)

    return y.flatten(1).float().cpu().numpy(), official.least_milliseconds(launch)


def time_steps(arguments, layout, rows):
    """Yields the name, the y and the time of each step."""
    inputs = layout, *make_inputs(rows, STEPS, layout)[:2]
    if arguments.official:
        yield "official", *time_official(arguments.official, *inputs)
    for name in dict.fromkeys(choose_backend(backend, layout, jnp.bfloat16).name for backend in arguments.backends):
        yield name, *time_ours(name, *inputs)


def print_steps(arguments):
    print("| Rows x heads | Step | Time | Bandwidth | Of a copy's | y differs by |")
    print("|---|---|--:|--:|--:|--:|")
    for shape in arguments.shapes:
        rows, heads = map(int, shape.split("x"))
        layout = ScanLayout(heads)
        ssm = ScanState.zeros(rows, layout).ssm
        copy, first = time_copy(ssm), None
        for name, y, time in itertools.chain([("copy", None, copy)], time_steps(arguments, layout, rows)):
            first = y if first is None else first
            difference = "" if y is None else f"{np.linalg.norm(y - first) / np.linalg.norm(first):.1e}"
            print(
                f"| {rows} x {heads} | {name} | {time:.4f} ms | {2 * ssm.nbytes / time / 1e6:,.0f} GB/s "
                f"| {copy / time:.0%} | {difference} |",
                flush=True,
            )


def random_model(config, backend):
    module = LanguageModel(
        config.model, config.branch, dtype="bfloat16", backend=backend, memories=config.memories, rngs=nnx.Rngs(0)
    )
    pooler = config.branch.pooler
    codes = np.random.default_rng(0).integers(pooler.columns, size=(config.model.vocab_size, pooler.groups))
    module.codes = nnx.data(jnp.asarray(codes, jnp.uint8))
    return TrainedModel(module, None, config.length)


def print_tokens(arguments):
    print(f"\n| `{arguments.preset}`, batch | Backend | Per token | Tokens/s |")
    print("|--:|---|--:|--:|")
    for backend in arguments.backends if arguments.batches else []:
        model = random_model(hydra_jax.preset(arguments.preset), backend)
        for rows in arguments.batches:

            def launch(tokens=arguments.tokens, model=model, rows=rows):
                return model.generate_tokens([[0]] * rows, tokens, temperature=1.0)

            time = milliseconds(launch, lambda _: None, launches=1, rounds=3) / arguments.tokens
            print(f"| {rows} | {backend} | {time:.3f} ms | {1e3 * rows / time:,.0f} |", flush=True)
            if arguments.kernels:
                # The profiler sees only one turn of a loop that is a CUDA graph.
                print_kernels(functools.partial(launch, 1), arguments.kernels, launches=1)


def main():
    arguments = parse_arguments()
    if jax.default_backend() != "gpu":
        sys.exit("this benchmark needs an NVIDIA GPU, and JAX finds none")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    print_steps(arguments)
    print_tokens(arguments)


if __name__ == "__main__":
    main()
