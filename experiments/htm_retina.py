"""Builds a retina from --data, and reports how long that took and how much related words overlap."""

import argparse
import itertools
import sys
import time
from pathlib import Path

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from hydra_jax.data import DataConfig, make_tokenizer, open_corpus
from hydra_jax.htm import HtmConfig, Retina

# Model-labelled sets of related words. Words that are not one token are left out.
RELATED = [
    "army navy troops soldiers military",
    "tax taxes income revenue budget",
    "school schools education students teachers",
    "court courts judge justice judicial",
    "oil gas energy fuel coal",
    "bank banks currency gold silver",
    "ship ships vessels sea port",
    "mother father children family parents",
    "health medical hospital doctors disease",
    "treaty treaties minister negotiations convention",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="sample", help="a folder of parquet files, or any other source")
    parser.add_argument("--preset", choices=["tiny", "base"], default="base")
    args = parser.parse_args()
    config, vocabulary = (HtmConfig.tiny().retina, 4096) if args.preset == "tiny" else (HtmConfig().retina, 65_536)

    corpus = open_corpus(DataConfig(data=args.data))
    tokenizer = make_tokenizer(corpus, vocabulary)
    start = time.perf_counter()
    tokens = tokenizer.encode_documents(corpus.sample(config.sample_bytes))
    read = time.perf_counter() - start
    retina = Retina.build(tokens, vocab_size=vocabulary, bos=tokenizer.bos_id, config=config)
    elapsed = time.perf_counter() - start
    print(f"{jax.devices()[0].device_kind}: {len(tokens):,} tokens in {elapsed:.1f} s, {read:.1f} s of it reading")

    encoded = [[tokenizer.encode(f" {word}") for word in words.split()] for words in RELATED]
    words = [(topic, ids[0]) for topic, group in enumerate(encoded) for ids in group if len(ids) == 1]
    overlaps = {"related words": [], "the same words across sets": []}
    for (topic, token), (other_topic, other) in itertools.combinations(words, 2):
        overlaps["related words" if topic == other_topic else "the same words across sets"].append((token, other))
    overlaps["random tokens"] = np.random.default_rng(0).permutation(vocabulary).reshape(-1, 2)
    for name, pairs in overlaps.items():
        mean = np.mean([retina.overlap(*pair) for pair in pairs])
        print(f"{name}: {mean:.1f} of {config.bits} cells shared, over {len(pairs)} pairs")
    for _, token in words[::10]:
        print(f"{tokenizer.decode([token])!r}:", [tokenizer.decode([other]) for other, _ in retina.nearest(token, 6)])


if __name__ == "__main__":
    main()
