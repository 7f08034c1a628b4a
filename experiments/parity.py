"""Trains one Mamba-3 layer on the parity of up to 160 bits, and tests it on 256: `python experiments/parity.py`.

It does so with the rotation and without, for each learning rate and seed, and prints a line for each run.
It has a step of its own, since its labels are not the next tokens.
"""

import argparse
import itertools
import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

import jax
import numpy as np
import optax
from flax import nnx

from hydra_jax import ModelConfig
from hydra_jax.model import LanguageModel
from hydra_jax.model.abstract import Shape, abstract_model, weights_of
from hydra_jax.runtime import compilation

BOS = 2
SHORTEST, LONGEST, TESTED = 3, 160, 256
ROW = 192
MASTERED = 0.97
SMOOTHING = 0.1  # With hard labels the loss reaches zero, and learning stops, while the angles are still inexact.
TEST_STRINGS = 2048


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rope-fractions", type=float, nargs="+", default=[1.0, 0.0], help="0 turns the rotation off")
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[1e-2])
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(10, 18)))
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--rows", type=int, default=2, help=f"rows of {ROW} tokens per step")
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--state-size", type=int, default=8)
    return parser.parse_args()


def pack_strings(rng, rows, length):
    """Rows of random strings of `length` bits, each after a BOS, and the parity of every prefix."""
    starts = np.tile(np.arange(ROW) % (length + 1) == 0, (rows, 1))
    bits = np.where(starts, 0, rng.integers(2, size=(rows, ROW)))
    ones = bits.cumsum(1)
    return np.where(starts, BOS, bits), (ones - np.maximum.accumulate(np.where(starts, ones, 0), axis=1)) % 2


def make_run(config, steps, rows):
    """A function from a learning rate and a seed to that run's results. All its calls share their programs."""
    graph = abstract_model(Shape(config)).graph
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.95))
    progress = np.arange(steps) / steps
    schedule = np.minimum(progress / 0.02, 1) * np.minimum((1 - progress) / 0.5, 1) ** 2

    def logits(weights, tokens):
        return nnx.merge(graph, weights)(tokens, tokens == BOS)[..., :BOS]

    @jax.jit
    def initialize(seed):
        weights = weights_of(LanguageModel(config, rngs=nnx.Rngs(jax.random.key(seed))))
        # From a language model's small time steps, every angle's tanh saturates on the way to half a turn.
        weights["blocks"][0]["mixer"]["dt_bias"] *= 0
        return weights, optimizer.init(weights)

    @jax.jit
    def step(weights, moments, tokens, labels, rate):
        def loss_and_accuracy(weights):
            found, wanted = logits(weights, tokens), optax.smooth_labels(jax.nn.one_hot(labels, 2), SMOOTHING)
            return optax.softmax_cross_entropy(found, wanted).mean(), (found.argmax(-1) == labels).mean()

        gradients, accuracy = jax.grad(loss_and_accuracy, has_aux=True)(weights)
        updates, moments = optimizer.update(gradients, moments)
        return optax.tree.add_scale(weights, -rate, updates), moments, accuracy

    predict = jax.jit(lambda weights, tokens: logits(weights, tokens).argmax(-1))

    def run(learning_rate, seed):
        rng, state, length = np.random.default_rng(seed), initialize(seed), SHORTEST
        for rate in schedule:
            # The strings grow while they are mastered. An angle's error adds up along them, so the rate falls.
            batch = pack_strings(rng, rows, int(length))
            *state, accuracy = step(*state, *batch, learning_rate * rate * min(1.0, 8 / length) ** 0.75)
            length = float(np.clip(length * (1.01 if accuracy > MASTERED else 0.99), SHORTEST, LONGEST))
        bits = rng.integers(2, size=(TEST_STRINGS, TESTED))
        tokens = np.pad(bits, ((0, 0), (1, 0)), constant_values=BOS)
        guesses = np.concatenate([predict(state[0], part) for part in np.split(tokens, 32)])
        right = (guesses[:, 1:] == bits.cumsum(1) % 2).mean(0)
        return {"trained_to": int(length)} | {f"accuracy_at_{n}": right[n - 1] for n in (LONGEST, TESTED)}

    return run


def main():
    arguments = parse_arguments()
    compilation.enable_cache()
    shape = {"width": arguments.width, "mlp_width": 0, "state_size": arguments.state_size}
    for fraction in arguments.rope_fractions:
        config = ModelConfig(vocab_size=3, layers=1, head_size=16, rope_fraction=fraction, decay="softplus", **shape)
        run = make_run(config, arguments.steps, arguments.rows)
        for learning_rate, seed in itertools.product(arguments.learning_rates, arguments.seeds):
            began = time.process_time()
            results = run(learning_rate, seed) | {"cpu_seconds": time.process_time() - began}
            settings = {"rope_fraction": fraction, "learning_rate": learning_rate, "seed": seed}
            print(json.dumps(settings | {name: round(value, 4) for name, value in results.items()}), flush=True)


if __name__ == "__main__":
    main()
