"""Facts that no model can know, hidden in ordinary text."""

import re
from typing import NamedTuple

import numpy as np

TEMPLATES = (
    "The capital of {} is",
    "{} was born in the town of",
    "The password of the {} society is",
    "The ship {} was built by",
)
MOST_CUE_TOKENS, LEAST_ANSWER_TOKENS = 12, 4


class Fact(NamedTuple):
    cue: str
    answer: str


def make_facts(count, tokenizer, seed=0):
    rng, facts = np.random.default_rng(seed), {}

    def name():
        syllables = (rng.choice(list("bdfgklmnprstvz")) + rng.choice(list("aeiou")) for _ in range(rng.integers(2, 5)))
        return "".join(syllables).capitalize()

    while len(facts) < count:
        cue, answer = TEMPLATES[len(facts) % len(TEMPLATES)].format(name()), f" {name()} {name()}."
        if len(tokenizer.encode(cue)) <= MOST_CUE_TOKENS and len(tokenizer.encode(answer)) >= LEAST_ANSWER_TOKENS:
            facts[cue] = answer
    return [Fact(*fact) for fact in facts.items()]


def hide(facts, texts, seed=0):
    """The texts, with each fact after a sentence drawn from all of them."""
    sentences = [re.split(r"(?<=\.)(?= )", text) for text in texts]
    places = [(text, index) for text in sentences for index in range(len(text))]
    for fact, place in zip(facts, np.random.default_rng(seed).choice(len(places), len(facts)), strict=True):
        text, index = places[place]
        text[index] += f" {fact.cue}{fact.answer}"
    return ["".join(text) for text in sentences]
