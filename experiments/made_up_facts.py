"""Facts that no model can know, hidden in ordinary text."""

import itertools
import re
from typing import NamedTuple

import numpy as np

from hydra_jax import HydraError

TEMPLATES = (
    "The capital of {} is",
    "{} was born in the town of",
    "The password of the {} society is",
    "The ship {} was built by",
)
WORDS = {
    "nation": "country",
    "law": "act",
    "treaty": "convention",
    "officer": "official",
    "ship": "vessel",
    "land": "territory",
    "war": "conflict",
    "city": "town",
    "worker": "laborer",
    "debt": "loan",
}
"""Nouns, each with a synonym."""
REWORDINGS = {
    "the same": lambda word: word,
    "capitalised": str.capitalize,
    "plural": lambda word: word[:-1] + "ies" if word.endswith("y") else word + "s",
    "synonym": WORDS.get,
}
MOST_CUE_TOKENS, LEAST_ANSWER_TOKENS = 12, 4


class Fact(NamedTuple):
    cue: str
    answer: str


def make_facts(count, tokenizer, seed=0, templates=TEMPLATES):
    rng, facts = np.random.default_rng(seed), {}

    def name():
        syllables = (rng.choice(list("bdfgklmnprstvz")) + rng.choice(list("aeiou")) for _ in range(rng.integers(2, 5)))
        return "".join(syllables).capitalize()

    for _ in range(1000 * count):
        cue, answer = templates[len(facts) % len(templates)].format(name()), f" {name()} {name()}."
        if len(tokenizer.encode(cue)) <= MOST_CUE_TOKENS and len(tokenizer.encode(answer)) >= LEAST_ANSWER_TOKENS:
            facts[cue] = answer
        if len(facts) == count:
            return [Fact(*fact) for fact in facts.items()]
    raise HydraError(f"This tokenizer spells too few cues in {MOST_CUE_TOKENS} tokens. Pass --facts 0.")


def reworded_facts(count, tokenizer):
    """Facts whose cues end in a noun and one more word, and their cues under each of `REWORDINGS` of that noun."""
    pairs = list(zip(make_facts(count, tokenizer, templates=["{} gave the"]), itertools.cycle(WORDS)))
    cues = {name: [f"{fact.cue} {reword(word)} to" for fact, word in pairs] for name, reword in REWORDINGS.items()}
    return [Fact(cue, fact.answer) for cue, (fact, _) in zip(cues["the same"], pairs, strict=True)], cues


def hide(facts, texts, before="\n", seed=0):
    """The texts, with each fact after a sentence drawn from all of them: on a new line, or after a space."""
    sentences = [re.split(r"(?<=\.)(?= )", text) for text in texts]
    places = [(text, index) for text in sentences for index in range(len(text))]
    for fact, place in zip(facts, np.random.default_rng(seed).choice(len(places), len(facts)), strict=True):
        text, index = places[place]
        text[index] += before + fact.cue + fact.answer
    return ["".join(text) for text in sentences]
