"""Times teaching and scoring at the default capacities and at ten times those, beside sorting an exact n-gram store.

    python benchmarks/teaching.py RUN --data CORPUS

The text is read beforehand, so teaching's time is that of tokenizing and learning. Scoring reads both memories.
"""

import argparse
import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

import jax

import hydra_jax
from benchmarks.timing import milliseconds
from experiments.ngram_store import NgramStore
from hydra_jax.data.text import head
from hydra_jax.htm import long_term
from hydra_jax.inference import teaching
from hydra_jax.runtime import compilation, hardware


def seconds(work):
    return milliseconds(work, lambda _: None, launches=1, rounds=3) / 1e3


def measure(arguments, texts, capacity, scale):
    model = hydra_jax.load(arguments.run, arguments.dtype, capacity=scale * capacity)

    def teach():
        model.forget()
        model.remember(texts, scale * teaching.CAPACITY)

    teaching_seconds, scored = seconds(teach), head(texts, arguments.scored_bytes)
    cells = model.module.taught
    return {
        "capacity": {"document": scale * capacity, "taught": model.taught.capacity},
        "bytes_per_token": round(cells.nbytes / long_term.capacity_of(cells), 1),
        "teaching_tokens_per_s": round(model.taught.tokens / teaching_seconds),
        "scoring_tokens_per_s": round(model.evaluate(scored, 2).tokens / seconds(lambda: model.evaluate(scored, 2))),
        "peak_memory_gib": round(hardware.peak_memory_gib(jax.devices()[0]), 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="the run's folder")
    parser.add_argument("--data", default="sample")
    parser.add_argument("--bytes", type=int, default=6_000_000, help="of the text, to teach")
    parser.add_argument("--scored-bytes", type=int, default=200_000)
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()

    compilation.enable_cache()
    texts, model = head(teaching.documents_of(arguments.data), arguments.bytes), hydra_jax.load(arguments.run)
    tokenizer, capacity = model.tokenizer, model.module.memories.capacity
    del model
    for scale in (1, 10):
        print(json.dumps(measure(arguments, texts, capacity, scale)), flush=True)
    began, tokens = time.perf_counter(), tokenizer.encode_documents(texts)
    NgramStore(tokens, tokenizer.bos_id)
    rival = {"tokens": len(tokens), "ngram_store_tokens_per_s": round(len(tokens) / (time.perf_counter() - began))}
    print(json.dumps({"device": jax.devices()[0].device_kind, **rival}))


if __name__ == "__main__":
    main()
