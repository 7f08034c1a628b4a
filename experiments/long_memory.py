"""What a run's long-term memory recalls, beside an exact n-gram store under the same readout: docs/teaching.md.

python experiments/long_memory.py RUN --text CORPUS --chapters NOVEL --unrelated OTHER
"""

import argparse
import itertools
import json
import math
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

import jax
import numpy as np

import hydra_jax
from experiments import made_up_facts, recall_tasks
from experiments.ngram_store import NgramStore
from experiments.recall_tasks import SPAN
from experiments.results import print_or_exit
from hydra_jax.inference.teaching import documents_of
from hydra_jax.model.language_model import LanguageModel, prompt

PIECE = 512
HELD_OUT = 5  # One chapter in this many.


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="the run's folder")
    parser.add_argument("--text", default="sample", help="the ordinary text around what is to be recalled")
    parser.add_argument(
        "--distances", type=int, nargs="*", default=[131_072], help="of the copying and key-value tasks"
    )
    parser.add_argument("--rows", type=int, default=16, help="documents for each task and distance")
    parser.add_argument("--facts", type=int, default=100)
    parser.add_argument("--reworded", type=int, default=0, help="facts to ask for with one word of the cue changed")
    parser.add_argument("--tokens", type=int, default=1_000_000, help="of --text, to hide the facts in")
    parser.add_argument("--chapters", help="a source whose documents are one book's chapters")
    parser.add_argument("--unrelated", nargs="*", default=[], help="sources to teach in place of those chapters")
    parser.add_argument("--capacity", type=int, help="of a document's memory; by default the run's")
    return parser.parse_args(argv)


@jax.jit(donate_argnames="state")
def _read(module, state, tokens, bos):
    output = module.forward(prompt(tokens, tokens == bos), state)
    return output.features, output.mixture, output.state


@jax.jit
def _log_probabilities(module, features, mixture, rival):
    """With the `rival`'s votes in place of the last source's, which is the taught text if there is any."""
    if rival is not None:
        mixture = mixture._replace(long_term=module.long_readout(features, rival))
    return jax.nn.log_softmax(module.logits(features, mixture))


_recall = jax.jit(LanguageModel.recall_long_term)


def pieces(model, tokens):
    """The features and the mixture for each `PIECE` of one row, which is padded on the right."""
    bos, state = model.tokenizer.bos_id, model.module.initial_state(1)
    for piece in np.pad(tokens, (0, -len(tokens) % PIECE), constant_values=bos).reshape(-1, 1, PIECE):
        *output, state = _read(model.module, state, piece, bos)
        yield output


def first_tokens(model, source, count):
    """The source's first documents, up to the one that reaches `count` tokens."""
    texts = []
    for text in documents_of(source):
        texts.append(text)
        if (count := count - len(model.tokenizer.encode(text))) <= 0:
            break
    return texts


def recall_at(model, text, distance, rows):
    """The share of right guesses in each task."""
    bos, ordinary = model.tokenizer.bos_id, np.flatnonzero(model.tokenizer.token_bytes)
    probes, guesses = recall_tasks.make_probes(text, ordinary, bos, [distance], rows), []
    for row in probes.tokens.reshape(-1, probes.tokens.shape[-1]):
        row = np.pad(row, (-(len(row) - 1) % PIECE, 0), constant_values=bos)
        *_, last = pieces(model, row[:-1])
        votes = NgramStore(row[: -model.module.memories.pointer_window], bos).votes(row[-1 - PIECE : -1])
        without = last[0], last[1]._replace(long_term=None), None
        arms = (*last, None), (*last, [votes]), without
        guesses.append([_log_probabilities(model.module, *arm)[0, -SPAN:].argmax(-1) for arm in arms])
    arms = zip(("htm", "n-gram store", "neither"), np.swapaxes(guesses, 0, 1), strict=True)
    return {arm: {task: x for task, (x,) in recall_tasks.accuracies(probes, each).items()} for arm, each in arms}


def rival_predictions(model, store, text):
    """Each token of the text, and its distribution when `store` stands for the taught memory."""
    ids, module = model.tokenizer.encode_documents([text]), model.module
    padded = np.pad(ids, (0, -len(ids) % PIECE), constant_values=model.tokenizer.bos_id)
    own, _ = _recall(module, padded[None], np.arange(len(padded))[None], None)
    votes = [*own, store.votes(padded)]
    for index, piece in enumerate(pieces(model, ids)):
        part = jax.tree.map(lambda x, index=index: x[:, index * PIECE :][:, :PIECE], votes)
        yield from zip(ids[index * PIECE + 1 :], np.asarray(_log_probabilities(module, *piece, part)[0]), strict=False)


def store_of(model, texts):
    return NgramStore(model.tokenizer.encode_documents([*texts, ""]), model.tokenizer.bos_id)


def facts_recalled(model, texts, facts, cues):
    """How many of the facts that `texts` hold are completed from `cues`."""
    longest = max(len(model.tokenizer.encode(fact.answer)) for fact in facts)

    def completed():
        answers = model.generate(cues, longest)
        return sum(answer.startswith(fact.answer) for answer, fact in zip(answers, facts, strict=True))

    def is_greedy(fact, cue):
        answer = list(rival_predictions(model, store, cue + fact.answer))[len(model.tokenizer.encode(cue)) :]
        return all(distribution.argmax() == token for token, distribution in answer)

    store = store_of(model, texts)
    figures = {"neither": completed(), "n-gram store": sum(map(is_greedy, facts, cues))}
    figures |= {"tokens": model.remember(texts).tokens, "htm": completed()}
    model.forget()
    return figures


def bits_per_byte(model, taught, held_out):
    store = store_of(model, taught)
    scored = itertools.chain.from_iterable(rival_predictions(model, store, text) for text in held_out)
    nats, tokens = -sum(float(distribution[token]) for token, distribution in scored), model.remember(taught).tokens
    ours = model.evaluate(held_out)
    model.forget()
    return {"tokens": tokens, "htm": ours.bpb, "n-gram store": nats / math.log(2) / ours.bytes}


def measures(arguments):
    model = hydra_jax.load(arguments.run, capacity=arguments.capacity)
    model.require_long_term()
    texts = first_tokens(model, arguments.text, arguments.tokens)
    if arguments.facts:
        facts = made_up_facts.make_facts(arguments.facts, model.tokenizer)
        for name, before in {"facts that begin a line": "\n", "facts within a line": " "}.items():
            yield name, facts_recalled(model, made_up_facts.hide(facts, texts, before), facts, [f.cue for f in facts])
    if arguments.reworded:
        facts, reworded = made_up_facts.reworded_facts(arguments.reworded, model.tokenizer)
        for name, cues in reworded.items():
            yield f"reworded: {name}", facts_recalled(model, made_up_facts.hide(facts, texts), facts, cues)
    if arguments.chapters:
        taught = list(documents_of(arguments.chapters))
        held_out = taught[HELD_OUT // 2 :: HELD_OUT]
        del taught[HELD_OUT // 2 :: HELD_OUT]
        yield "held-out chapters", {"neither": model.evaluate(held_out).bpb}
        yield "after the others", bits_per_byte(model, taught, held_out)
        for source in arguments.unrelated:
            yield f"after {source}", bits_per_byte(model, first_tokens(model, source, arguments.tokens), held_out)
    for distance in arguments.distances:
        yield f"at {distance}", recall_at(model, model.tokenizer.encode_documents(texts), distance, arguments.rows)


def measure(arguments):
    figures = {}
    for name, result in measures(arguments):
        print(name, result, file=sys.stderr, flush=True)
        figures[name] = result
    return json.dumps(figures, indent=1)


def main(argv=None):
    print_or_exit(measure, parse_arguments(argv))


if __name__ == "__main__":
    main()
