"""Times a training step without the memories and with them: by default `base`, with 16 x 2048 tokens and AdamW.

python benchmarks/train_step.py --backend pallas --kernels 30
python benchmarks/train_step.py --official mamba_ssm-2.3.2.post1

A round is one period of the spatial pooler, so the HTM's time includes its look-ahead and its learning. The tokens
follow Zipf's law. Each result is printed as soon as it is known. official_step.py says what the official step covers.
"""

import argparse
import dataclasses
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
from benchmarks import model_flags
from benchmarks.timing import print_kernels
from hydra_jax.htm.switch import htm_of
from hydra_jax.model.size import flops_per_token, parameter_count
from hydra_jax.runtime import compilation, hardware
from hydra_jax.training import start, synthetic
from hydra_jax.training.feed import feed
from hydra_jax.training.step import compile_step, initial_state

RATE = np.float32(0.01)
PARTS = [field.name for field in dataclasses.fields(hydra_jax.MemoryConfig) if isinstance(field.default, bool)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--official", type=Path, metavar="DIR", help="the unpacked source distribution of mamba-ssm")
    model_flags.add(parser)
    parser.add_argument("--backend", default="auto")
    parser.add_argument(
        "--matmul", default="bfloat16", choices=["bfloat16", "fp8"], help="the official step stays bfloat16"
    )
    parser.add_argument("--optimizer", default="adamw", choices=["adamw", "muon", "normuon"])
    parser.add_argument("--batch", type=int, help="rows per step (default: one micro-batch)")
    parser.add_argument("--length", type=int, help="tokens per row (default: the preset's)")
    parser.add_argument("--pattern", default="M", help="the layers' mixers: MMMA has attention in every fourth")
    parser.add_argument("--without", nargs="+", default=[], choices=PARTS, help="memories to leave out")
    parser.add_argument("--loss-chunk", type=int, help="tokens per chunk of the loss (default: the preset's)")
    parser.add_argument("--autotune", action="store_true", help="let XLA and the official code tune their kernels")
    parser.add_argument("--no-htm", action="store_true", help="time only the step without the memories")
    parser.add_argument("--rounds", type=int, default=2, help="timed periods, without the memories and with them")
    parser.add_argument(
        "--kernels", type=int, nargs="?", const=10, metavar="N", help="also print the N costliest kernels"
    )
    arguments = parser.parse_args()
    if arguments.official and (arguments.length or arguments.pattern != "M"):
        parser.error("the official step has the preset's length, and no attention")
    return arguments


def make_config(arguments: argparse.Namespace) -> hydra_jax.Config:
    config = model_flags.config(arguments)
    return dataclasses.replace(
        config,
        model=dataclasses.replace(config.model, pattern=arguments.pattern),
        memory=dataclasses.replace(config.memory, **dict.fromkeys(arguments.without, False)),
        length=arguments.length or config.length,
        backend=arguments.backend,
        matmul=arguments.matmul,
        autotune=arguments.autotune,
        batch=arguments.batch or config.batch // config.passes,
        loss_chunk=arguments.loss_chunk or config.loss_chunk,
        optimizer=dataclasses.replace(config.optimizer, name=arguments.optimizer),
    )


def measure_official(config, arguments):
    """Prints and returns the official step's figures, or None if it fails. Its process leaves the GPU empty again."""
    command = [sys.executable, Path(__file__).with_name("official_step.py"), arguments.official]
    command += [*model_flags.given(arguments), "--batch", str(config.batch), *["--autotune"] * arguments.autotune]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(process.stdout, end="", flush=True)
    return None if process.returncode else json.loads(process.stdout.splitlines()[-1])


def measure(config, arguments, official):
    """Prints and returns one line of figures."""
    device, batches, period = jax.devices()[0], synthetic.batches(config), config.htm.period
    state, backends = initial_state(config), start.backends(config)
    began = time.perf_counter()
    step, fingerprints = compile_step(config), synthetic.fingerprints(config)
    memory = htm_of(config).initial_state(fingerprints, 0)

    def seconds_per_step(count):
        """Runs the last steps of a period as the training loop does, one step ahead of the device."""
        nonlocal state, memory
        began, metrics, steps = time.perf_counter(), None, range(period - count + 1, period + 1)
        for inputs in feed(batches, config, memory, fingerprints, steps):
            before, memory = metrics, inputs.memory
            state, metrics = step(state, inputs.batch, inputs.recalled, RATE)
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
        "matmul": config.matmul,
        "optimizer": config.optimizer.name,
        "parameters": parameter_count(config),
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
        count = htm_of(config).steps_ahead(config.batch)
        learning = "" if config.no_htm else f", their recall, and the update that the pooler has every {period} steps"
        print(f"Kernels of {count} step(s){learning}:", file=sys.stderr)
        print_kernels(lambda: seconds_per_step(count), arguments.kernels, launches=1)
    return result


def main() -> None:
    arguments = parse_arguments()
    config = make_config(arguments)
    official = measure_official(config, arguments) if arguments.official else None  # Before JAX takes the memory.
    compilation.enable_cache()
    # The backbone goes first, since a peak of memory cannot be reset.
    off = measure(dataclasses.replace(config, no_htm=True), arguments, official)
    if not arguments.no_htm:
        on = measure(config, arguments, official)
        added = {
            "htm_added_percent": round(100 * (on["step_ms"] / off["step_ms"] - 1), 2),
            "htm_added_gib": round(on["peak_memory_gib"] - off["peak_memory_gib"], 2),
        }
        print(json.dumps(added))
    if arguments.official and not official:
        sys.exit("the official step failed with the error above, so nothing is compared with it")


if __name__ == "__main__":
    main()
