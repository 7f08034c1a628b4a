"""Times a training step on random tokens: by default `base` on one device, with 16 x 2048 tokens and an AdamW update.

python benchmarks/train_step.py --backend pallas --kernels 30
"""

import argparse
import collections
import dataclasses
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

import jax
import numpy as np

import hydra_jax
from hydra_jax import compilation
from hydra_jax.model.language_model import scan_layout
from hydra_jax.training import hardware
from hydra_jax.training.step import compile_step, initial_state
from pallas_kernels.mamba3 import choose_backend

BOS = 0
MEAN_DOCUMENT = 400
PROFILED_STEPS = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="base")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--optimizer", default="adamw", choices=["adamw", "muon"])
    parser.add_argument("--batch", type=int, help="rows per step (default: one micro-batch)")
    parser.add_argument("--loss-chunk", type=int, help="tokens per chunk of the loss (default: the preset's)")
    parser.add_argument("--autotune", action="store_true", help="let XLA pick GPU kernels by timing them")
    parser.add_argument("--steps", type=int, default=10, help="steps in each of the five timed rounds")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="also print the N costliest kernels")
    return parser.parse_args()


def make_config(arguments: argparse.Namespace) -> hydra_jax.Config:
    config = hydra_jax.preset(arguments.preset, backend=arguments.backend, autotune=arguments.autotune)
    return dataclasses.replace(
        config,
        batch=arguments.batch or config.batch // config.passes,
        loss_chunk=arguments.loss_chunk or config.loss_chunk,
        optimizer=dataclasses.replace(config.optimizer, name=arguments.optimizer),
    )


def print_kernels(trace: Path, count: int) -> None:
    """Lists kernels by their time per step."""
    milliseconds, calls = collections.Counter(), collections.Counter()
    on_gpu = jax.default_backend() == "gpu"
    for plane in jax.profiler.ProfileData.from_file(str(next(trace.rglob("*.xplane.pb")))).planes:
        for line in plane.lines:
            for event in line.events:
                if on_gpu:
                    is_kernel = plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
                else:
                    is_kernel = "hlo_op" in dict(event.stats) and not event.name.startswith("while")
                if is_kernel:
                    milliseconds[event.name] += event.duration_ns / 1e6 / PROFILED_STEPS
                    calls[event.name] += 1 / PROFILED_STEPS
    print(f"{'ms/step':>8} {'calls':>6}  kernel", file=sys.stderr)
    for name, cost in milliseconds.most_common(count):
        print(f"{cost:8.2f} {calls[name]:6.0f}  {name[:100]}", file=sys.stderr)
    print(f"{milliseconds.total():8.2f} {calls.total():6.0f}  all", file=sys.stderr)


def main() -> None:
    arguments = parse_arguments()
    config = make_config(arguments)
    compilation.enable_cache()
    device = jax.devices()[0]
    backend = choose_backend(config.backend, scan_layout(config.model), config.dtype)

    random = np.random.default_rng(0)
    tokens = random.integers(1, config.model.vocab_size, (config.batch, config.length + 1), dtype=np.int32)
    tokens[random.random(tokens.shape) < 1 / MEAN_DOCUMENT] = BOS
    tokens, rate = jax.device_put((tokens, np.float32(0.01)))

    began = time.perf_counter()
    step = compile_step(config, BOS)
    compile_seconds = time.perf_counter() - began
    state = initial_state(config)

    def seconds_per_step(steps: int) -> float:
        nonlocal state
        began = time.perf_counter()
        for _ in range(steps):
            state, metrics = step(state, tokens, rate)
        jax.block_until_ready(state)
        elapsed = time.perf_counter() - began
        if not np.isfinite(jax.device_get(metrics)).all():
            sys.exit(f"the step is broken: {metrics}")
        return elapsed / steps

    seconds_per_step(3)
    seconds = statistics.median(seconds_per_step(arguments.steps) for _ in range(5))
    tokens_per_s = config.tokens_per_step / seconds
    result = {
        "device": device.device_kind,
        "backend": backend.name,
        "optimizer": config.optimizer.name,
        "tokens_per_step": config.tokens_per_step,
        "step_ms": round(1e3 * seconds, 2),
        "tokens_per_s": round(tokens_per_s),
        "peak_memory_gib": round(hardware.peak_memory_gib(device), 2),
        "mfu": round(tokens_per_s * hardware.flops_per_token(config.model) / hardware.peak_flops(device), 4),
        "compile_s": round(compile_seconds, 1),
    }
    print(json.dumps(result), flush=True)

    if arguments.kernels:
        with tempfile.TemporaryDirectory() as trace:
            with jax.profiler.trace(trace):
                seconds_per_step(PROFILED_STEPS)
            print_kernels(Path(trace), arguments.kernels)


if __name__ == "__main__":
    main()
