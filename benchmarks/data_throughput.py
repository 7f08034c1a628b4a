"""Packed tokens per second, from files to NumPy batches of the `base` preset's shape.

    python benchmarks/data_throughput.py --data CORPUS                 # on one core, then on all
    python benchmarks/data_throughput.py --data CORPUS --stored        # from its stored tokens, in a temporary folder
    python benchmarks/data_throughput.py --data SRC --pace 600000      # the time that a consumer at this rate waits

Timing starts once the buffers, which fill while the first batch is made, have been used up.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from hydra_jax.data import Batches, Corpus, DataConfig, Tokenizer, open_corpus, tokenize

ROWS, LENGTH, VOCABULARY = 128, 2048, 65_536


def use_cores(cores: list[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):  # It has ended since it was listed.
            os.sched_setaffinity(int(thread.name), cores)


def measure(corpus: Corpus, tokenizer: Tokenizer, seconds: float, pace: float | None) -> str:
    began = time.perf_counter()
    with Batches(corpus, tokenizer, rows=ROWS, length=LENGTH, steps=1, place=lambda rows: rows) as batches:
        next(batches)
        first = time.perf_counter() - began
        for _ in range(0 if pace else corpus.config.streams):
            next(batches)
        tokens, waited, began, cpu = 0, 0.0, time.perf_counter(), time.process_time()
        while (wall := time.perf_counter() - began) < seconds:
            time.sleep(ROWS * LENGTH / pace if pace else 0)
            waited += next(batches).waited
            tokens += ROWS * LENGTH
        cpu = time.process_time() - cpu
    return (
        f"{tokens / wall / 1e6:5.2f}M tokens/s, {tokens / cpu / 1e6:.2f}M per CPU-second, {cpu / wall:.1f} cores busy, "
        f"waited {waited / wall:.2%}, first batch after {first:.1f} s"
    )


def main() -> None:
    available = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a folder of parquet, or any other source")
    parser.add_argument("--cores", type=int, nargs="+", help="the core counts to try; by default 1 and all")
    parser.add_argument("--streams", type=int, default=DataConfig.streams)
    parser.add_argument("--seconds", type=float, default=4.0, help="for each measurement")
    parser.add_argument("--pace", type=float, help="consume this many tokens/s, as a device would")
    parser.add_argument("--tokenizer", help="a tokenizer.json; by default the stored one, or one trained on 16 MB")
    parser.add_argument("--stored", action="store_true", help="tokenize the data first, and read the tokens")
    args = parser.parse_args()

    corpus = open_corpus(DataConfig(data=args.data, tokenizer=args.tokenizer, streams=args.streams))
    if args.tokenizer:
        tokenizer = Tokenizer.load(args.tokenizer)
    else:
        tokenizer = corpus.tokenizer or Tokenizer.train(corpus.sample(16_000_000), VOCABULARY)
    if args.stored:
        folder = tempfile.TemporaryDirectory()  # It is deleted at exit.
        began, cpu = time.perf_counter(), time.process_time()
        tokens = tokenize(args.data, folder.name, tokenizer=tokenizer, progress=False).tokens
        wall, cpu = time.perf_counter() - began, time.process_time() - cpu
        print(
            f"stored {tokens / 1e6:.1f}M tokens: {tokens / wall / 1e6:.2f}M/s, {tokens / cpu / 1e6:.2f}M per CPU-second"
        )
        corpus = open_corpus(DataConfig(data=folder.name, streams=args.streams))
    Batches(corpus, tokenizer, rows=1, length=1, steps=1, place=lambda rows: rows).close()  # imports Grain, untimed
    print(f"{args.streams} streams, batches of {ROWS} x {LENGTH}, vocabulary {tokenizer.vocab_size:,}")
    for count in args.cores or ([len(available)] if args.pace else sorted({1, len(available)})):
        use_cores(cores := available[:count])
        print(f"{len(cores):3} cores: {measure(corpus, tokenizer, args.seconds, args.pace)}", flush=True)


if __name__ == "__main__":
    main()
