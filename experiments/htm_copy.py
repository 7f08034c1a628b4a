"""A run's loss on random tokens, and on the same tokens straight after: `python experiments/htm_copy.py RUN`."""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

import numpy as np
import optax

import hydra_jax


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the run's folder")
    parser.add_argument("--tokens", type=int, default=64, help="random tokens in each pass")
    parser.add_argument("--rows", type=int, default=32, help="documents to average over")
    arguments = parser.parse_args()

    model = hydra_jax.load(arguments.run)
    ordinary = np.flatnonzero(model.tokenizer.token_bytes)
    passage = np.random.default_rng(0).choice(ordinary, (arguments.rows, arguments.tokens))
    rows = np.hstack([np.full((arguments.rows, 1), model.tokenizer.bos_id), passage, passage])
    losses = optax.softmax_cross_entropy_with_integer_labels(model.logits(rows[:, :-1]), rows[:, 1:])
    first, repeat = (float(half.mean()) for half in np.hsplit(np.asarray(losses), 2))
    print(json.dumps({"first_pass": round(first, 3), "repeat": round(repeat, 3), "ratio": round(repeat / first, 3)}))


if __name__ == "__main__":
    main()
