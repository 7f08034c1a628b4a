"""Times a training step without the HTM branch and with it: by default `base`, with 16 x 2048 tokens and AdamW.

python benchmarks/train_step.py --backend pallas --kernels 30
python benchmarks/train_step.py --official mamba_ssm-2.3.2.post1

A round is one period of the spatial pooler, so the branch's time includes its look-ahead and its learning. The tokens
follow Zipf's law. Each result is printed as soon as it is known. official_step.py says what the official step covers.
"""

import argparse
import dataclasses
import itertools
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

import jax
import numpy as np

import hydra_jax
from benchmarks.timing import print_kernels
from hydra_jax import htm
from hydra_jax.model.language_model import scan_layout
from hydra_jax.model.size import flops_per_token, parameter_count
from hydra_jax.runtime import compilation, hardware
from hydra_jax.training import synthetic
from hydra_jax.training.feed import feed
from hydra_jax.training.step import compile_step, initial_state, state_shapes
from pallas_kernels.mamba3 import choose_backend

BOS = 0
RATE = np.float32(0.01)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--official", type=Path, metavar="DIR", help="the unpacked source distribution of mamba-ssm")
    parser.add_argument("--preset", default="base")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--optimizer", default="adamw", choices=["adamw", "muon"])
    parser.add_argument("--batch", type=int, help="rows per step (default: one micro-batch)")
    parser.add_argument("--loss-chunk", type=int, help="tokens per chunk of the loss (default: the preset's)")
    parser.add_argument("--autotune", action="store_true", help="let XLA and the official code tune their kernels")
    parser.add_argument("--no-htm", action="store_true", help="time only the step without the branch")
    parser.add_argument("--rounds", type=int, default=2, help="timed periods, without the branch and with it")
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


def without_readout(state, config):
    """The state of the backbone alone, which saves compiling a second initialisation."""
    leaves = [leaf for path, leaf in jax.tree.leaves_with_path(state) if "readout" not in jax.tree_util.keystr(path)]
    return jax.tree.unflatten(jax.tree.structure(state_shapes(config)), leaves)


def with_readout(state, first):
    """The backbone's state, with the readout's part of the first state put back."""
    rest = iter(jax.tree.leaves(state))
    return jax.tree.map_with_path(lambda path, x: x if "readout" in jax.tree_util.keystr(path) else next(rest), first)


def measure_official(config, arguments):
    """Prints and returns the official step's figures, or None if it fails. Its process leaves the GPU empty again."""
    command = [sys.executable, Path(__file__).with_name("official_step.py"), arguments.official]
    command += ["--preset", arguments.preset, "--batch", str(config.batch), *["--autotune"] * arguments.autotune]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(process.stdout, end="", flush=True)
    return None if process.returncode else json.loads(process.stdout.splitlines()[-1])


def measure(config, state, arguments, official):
    """Prints one line of figures, and returns them with the state."""
    device, batch, period = jax.devices()[0], synthetic.batch(config, BOS), config.htm.period
    backends = {"scan": choose_backend(config.kernel_backend, scan_layout(config.model), config.dtype)}
    began = time.perf_counter()
    step, memory, fingerprints = compile_step(config, BOS), None, None
    if not config.no_htm:
        backends |= htm.backends(config.htm, config.kernel_backend)
        fingerprints = synthetic.fingerprints(config)
        memory = htm.initial_state(config.htm, fingerprints, 0, backend=config.kernel_backend)

    def seconds_per_step(count):
        """Runs the last steps of a period as the training loop does, one step ahead of the device."""
        nonlocal state, memory
        began, metrics, steps = time.perf_counter(), None, range(period - count + 1, period + 1)
        for fed in feed(itertools.repeat((batch, {}, 0.0)), config, memory, fingerprints, steps=steps, bos=BOS):
            before, memory = metrics, fed.memory
            state, metrics = step(state, batch, fed.recalled, RATE)
            jax.block_until_ready(before)
        jax.block_until_ready((state, memory))
        elapsed = time.perf_counter() - began
        if not np.isfinite(jax.tree.leaves(jax.device_get(metrics))).all():
            sys.exit(f"the step is broken: {metrics}")
        return elapsed / count

    seconds_per_step(min(3, period))
    compile_seconds = time.perf_counter() - began
    rounds = [seconds_per_step(period) for _ in range(arguments.rounds)]
    tokens_per_s = config.tokens_per_step / statistics.median(rounds)
    result = {
        "htm": not config.no_htm,
        "device": device.device_kind,
        "backends": {op: choice.name for op, choice in backends.items()},
        "optimizer": config.optimizer.name,
        "parameters": parameter_count(config.model, config.branch),
        "tokens_per_step": config.tokens_per_step,
        "step_ms": round(1e3 * statistics.median(rounds), 2),
        "rounds_ms": [round(1e3 * seconds, 2) for seconds in rounds],
        "tokens_per_s": round(tokens_per_s),
        "peak_memory_gib": round(hardware.peak_memory_gib(device), 2),
        "mfu": round(tokens_per_s * flops_per_token(config.model, config.length) / hardware.peak_flops(device), 4),
        "compile_s": round(compile_seconds, 1),
    }
    if official:
        result["speed_over_official"] = round(tokens_per_s / official["tokens_per_s"], 3)
        result["memory_over_official"] = round(result["peak_memory_gib"] / official["peak_memory_gib"], 3)
    print(json.dumps(result), flush=True)
    if arguments.kernels:
        count = 1 if config.no_htm else config.htm.steps_ahead(config.batch)
        learning = "" if config.no_htm else f", their recall, and the update that the pooler has every {period} steps"
        print(f"Kernels of {count} step(s){learning}:", file=sys.stderr)
        print_kernels(lambda: seconds_per_step(count), arguments.kernels, launches=1)
    return result, state


def main() -> None:
    arguments = parse_arguments()
    config = make_config(arguments)
    backbone = dataclasses.replace(config, no_htm=True)
    official = measure_official(config, arguments) if arguments.official else None  # Before JAX takes the memory.
    compilation.enable_cache()
    first = initial_state(config)
    # The backbone goes first, since a peak of memory cannot be reset.
    off, state = measure(backbone, without_readout(first, backbone), arguments, official)
    if not arguments.no_htm:
        on, _ = measure(config, with_readout(state, first), arguments, official)
        added = {
            "htm_added_percent": round(100 * (on["step_ms"] / off["step_ms"] - 1), 2),
            "htm_added_gib": round(on["peak_memory_gib"] - off["peak_memory_gib"], 2),
        }
        print(json.dumps(added))
    if arguments.official and not official:
        sys.exit("the official step failed with the error above, so nothing is compared with it")


if __name__ == "__main__":
    main()
