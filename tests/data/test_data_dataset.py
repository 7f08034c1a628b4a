"""The Grain dataset: its weights, its state under Grain's transforms, and its threads."""

import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from itertools import islice

import grain
import jax
import numpy as np
import pytest
from data_cases import byte_tokenizer, corpus_of, documents, through_json, write

from hydra_jax.data import DataError, TokenBatch, dataset, merge_positions
from hydra_jax.data.batches import read_ahead

BOS = 256


def open_dataset(corpus, **options):
    return dataset(corpus, byte_tokenizer(), **{"rows": 4, "length": 16, "steps": 10} | options)


def read(batches, count, state=None):
    """Some batches, as lists, and the state after them."""
    with closing(iter(batches)) as iterator:
        if state is not None:
            iterator.set_state(state)
        found = [jax.tree.map(lambda array: array.tolist(), batch) for batch in islice(iterator, count)]
        return found, through_json(iterator.get_state())


@pytest.fixture
def corpus(tmp_path, small_blocks):
    write(tmp_path / "a.parquet", documents(60))
    write(tmp_path / "val.txt", ["held out"])
    return corpus_of(tmp_path, streams=2)


@pytest.mark.parametrize("array", [np.array, jax.numpy.array])
def test_a_batch_of_text_weights_all_but_bos(array):
    tokens = array(np.int32([[9, 1, 2, 9, 3], [3, 4, 9, 9, 9]]))
    batch = TokenBatch.of_text(tokens, 9)
    assert batch.inputs.tolist() == [[9, 1, 2, 9], [3, 4, 9, 9]]
    assert batch.targets.tolist() == [[1, 2, 9, 3], [4, 9, 9, 9]]
    assert batch.starts.tolist() == [[True, False, False, True], [False, False, True, True]]
    assert batch.weights.tolist() == [[1, 1, 0, 1], [1, 0, 0, 0]]
    assert [(type(part), part.dtype) for part in batch] == [(type(tokens), kind) for kind in ("int32", bool, "float32")]


@pytest.mark.parametrize("length", [1, 7, 300])
@pytest.mark.parametrize("cut_by", ["length", "carving"])
def test_a_bos_counts_only_where_a_document_ended(tmp_path, small_blocks, cut_by, length):
    """Documents have a full stop at their end alone, so the input before a BOS says what its weight must be."""
    write(tmp_path / "a.jsonl", [text + "." for text in documents(12, words=(1, 150))])
    if cut_by == "length":
        write(tmp_path / "val.txt", ["held out"])
    corpus = corpus_of(tmp_path, streams=2)
    if cut_by == "length":
        corpus._sources[0] = replace(corpus._sources[0], passage_chars=100)
    options, seen, state = {"rows": 2 * (600 // length), "length": length}, set(), None
    whole, _ = read(open_dataset(corpus, **options), 10)
    for expected in whole:
        halves = [read(open_dataset(corpus, host=(index, 2), **options), 1, state) for index in range(2)]
        state = merge_positions(position for _, position in halves)
        assert [a + b for a, b in zip(*(found[0] for found, _ in halves), strict=True)] == list(expected)
        batch = TokenBatch(*map(np.array, expected))
        np.testing.assert_array_equal(batch.weights, (batch.targets != BOS) | (batch.inputs == ord(".")))
        np.testing.assert_array_equal(batch.starts, batch.inputs == BOS)
        seen |= set(batch.weights[batch.targets == BOS].tolist())
    assert seen == {0, 1}


TRANSFORMS = {
    "none": lambda batches: batches,
    "map": lambda batches: batches.map(lambda batch: batch._replace(weights=batch.weights / 2)),
    "random map": lambda batches: batches.random_map(lambda batch, rng: rng.permutation(batch.tokens), seed=0),
    "filter": lambda batches: batches.filter(lambda batch: batch.tokens.sum() % 2),
    "batch": lambda batches: batches.batch(2),
    "prefetch": lambda batches: grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=3),
    "device": lambda batches: grain.experimental.device_put(batches, jax.devices()[0]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_state_stays_exact_under_grains_transforms(corpus, transform):
    before = set(threading.enumerate())
    batches = TRANSFORMS[transform](open_dataset(corpus))
    assert isinstance(batches, grain.IterDataset)
    whole, last = read(batches, 20)
    found, state = [], None
    for count in (0, 1, 7, 0, 12):
        more, state = read(batches, count, state)
        found += more
    assert (found, state) == (whole, last)
    with read_ahead(
        batches, read(batches, 19)[1], lambda batch: jax.tree.map(np.ndarray.tolist, jax.device_get(batch))
    ) as ahead:
        assert next(ahead)[:2] == (whole[19], last)
    assert set(threading.enumerate()) <= before


def test_a_running_iterator_goes_back_and_a_closed_one_refuses(corpus):
    with closing(iter(open_dataset(corpus))) as batches:
        next(batches)
        state, second = batches.get_state(), next(batches)
        with pytest.raises(DataError, match="seed was 1, is 0"):
            batches.set_state(read(open_dataset(corpus, seed=1), 0)[1])
        batches.set_state(state)
        np.testing.assert_equal(next(batches), second)
    assert [part.dtype for part in second] == ["int32", bool, "float32"]
    with pytest.raises(ValueError, match="closed"):
        next(batches)


def test_asking_again_after_an_error_loses_no_batch(corpus, tmp_path):
    whole, _ = read(open_dataset(corpus), 300)
    file, found = tmp_path / "a.parquet", []
    with closing(iter(open_dataset(corpus))) as batches:
        found.append(next(batches))
        file.rename(tmp_path / "away")
        for _ in range(2):
            with pytest.raises(DataError, match=r"a\.parquet"):
                found.extend(batches)
        (tmp_path / "away").rename(file)
        found += islice(batches, 300 - len(found))
    assert [batch.tokens.tolist() for batch in found] == [batch.tokens for batch in whole]


def test_reading_ahead_takes_any_dataset_and_never_skips_a_failed_batch():
    batches = grain.MapDataset.range(3).map(lambda i: TokenBatch.of_text(np.full((1, 2), i), 9)).to_iter_dataset()
    with read_ahead(batches, None, lambda batch: batch.inputs.item(), 2) as ahead:
        found = list(ahead)
    assert [batch for batch, _, _ in found] == [0, 1, 2]
    with read_ahead(batches, found[0][1], lambda batch: 1 / (batch.inputs.item() - 1), 2) as ahead:
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                next(ahead)


def test_grain_loads_late_and_a_program_that_closes_nothing_exits_quietly(corpus, tmp_path):
    program = f"""
import sys
from hydra_jax import data
assert not {{"jax", "grain"}} & set(sys.modules)
corpus = data.open_corpus(data.DataConfig(data={str(tmp_path)!r}))
batches = data.dataset(corpus, data.Tokenizer.train([], 257), rows=2, length=8, steps=1)
plain, ahead = iter(batches), data.batches.read_ahead(batches, None, len, 1000)
print(next(plain).tokens.shape, next(ahead)[0])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120, check=True)
    assert (result.stdout, result.stderr) == ("(2, 9) 3\n", "")
