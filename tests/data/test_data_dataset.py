"""The Grain dataset: its weights, its state under Grain's transforms, its threads and its memory."""

import hashlib
import json
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import closing
from dataclasses import replace
from itertools import islice

import grain
import jax
import numpy as np
import pytest
from data_cases import byte_tokenizer, corpus_of, documents, take, through_json, write

from hydra_jax.data import DataError, OutageError, TokenBatch, dataset, merge_positions, readers, source, spool, stream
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


@pytest.mark.parametrize("large_blend", [False, True])
@pytest.mark.parametrize(("streams", "expected"), [(1, "f29f11bf71fc6df6"), (4, "0bf5dca284eefdea")])
def test_tokens_and_positions_are_those_of_release_18ffb11(tmp_path, monkeypatch, streams, expected, large_blend):
    monkeypatch.setattr(readers, "BLOCK_BYTES", 40_000)
    monkeypatch.setattr(source, "CHUNK_CHARS", 3000)
    if large_blend:
        monkeypatch.setattr(spool, "MEMORY_BYTES", 50_000)
        monkeypatch.setattr(stream, "_MAX_OPEN_ROW_GROUPS", 0)
    write(tmp_path / "long.jsonl", documents(8, "long", words=(200, 900)))
    write(tmp_path / "short.jsonl", documents(1000, "short"))
    (tmp_path / "mix.toml").write_text(
        "phases = [0, 0.5]\n"
        'sources.b = { path = "long.jsonl", weight = [3, 1] }\n'
        'sources.a = { path = "sample", weight = 4 }\n'
        'sources.c = { path = "short.jsonl", weight = [0, 2] }\n'
    )
    batches = take(corpus_of(tmp_path / "mix.toml", streams=streams), 100, seed=3, length=512)
    found = json.dumps([(batch.tokens.tolist(), batch.position["streams"]) for batch in batches], sort_keys=True)
    assert hashlib.sha256(found.encode()).hexdigest()[:16] == expected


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


def test_arguments_of_the_wrong_kind_are_named(corpus):
    with pytest.raises(DataError, match="needs a Corpus"):
        open_dataset("sample")
    with pytest.raises(DataError, match=r"4\.0 rows"):
        open_dataset(corpus, rows=4.0)
    with closing(iter(open_dataset(corpus))) as batches, pytest.raises(DataError, match="not a str"):
        batches.set_state(json.dumps(batches.get_state()))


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


def blend_of(folder, path, count, **settings):
    (folder / "mix.toml").write_text(
        "".join(f'sources.{i} = {{ path = "{path}", weight = 1 }}\n' for i in range(count))
    )
    return corpus_of(folder / "mix.toml", val_data=str(write(folder / "val.txt", ["held out"])), **settings)


def test_a_source_that_waits_holds_neither_its_text_nor_its_rows(tmp_path, monkeypatch):
    """Each lane has read a block of 200 kB and packed 800 kB of rows."""
    monkeypatch.setattr(spool, "MEMORY_BYTES", 300_000)
    write(tmp_path / "a.parquet", [f"{i:09} " * 100 for i in range(200)], group=200)
    batches = open_dataset(blend_of(tmp_path, "a.parquet", 12, streams=1), rows=12, length=64, steps=1)
    tracemalloc.start()
    try:
        with closing(iter(batches)) as iterator:
            next(iterator)
            deadline = time.monotonic() + 60
            while tracemalloc.get_traced_memory()[0] > 12 * 200_000:  # until the buffers are full
                assert time.monotonic() < deadline
                time.sleep(0.05)
    finally:
        tracemalloc.stop()


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 500_000)
    with closing(spool.Spool()) as waiting:
        waiting._database.execute("PRAGMA max_page_count = 20")
        texts = [["x" * 490_000], ["y" * 50_000, "z"]]  # The first fits only in memory, and the second goes to disk.
        for _ in range(50):  # The room of what was read is used again.
            assert list(map(list, [waiting.hold(part, 1) for part in texts])) == texts
        with pytest.raises(DataError, match=r"disk is full.*TMPDIR"):
            waiting.hold(["x" * 1_000_000])


def test_the_lanes_of_a_blend_do_not_wait_out_an_outage_in_turn(hub, tmp_path):
    hub.publish("owner/set", {"a.parquet": write(tmp_path / "a.parquet", documents(60))})
    batches = open_dataset(blend_of(tmp_path, "hf://datasets/owner/set", 20, streams=2, outage_seconds=1))
    hub.fault, hub.retry_after = lambda request: 429, 1000  # too long to wait for, so each lane that tries asks once
    asked = len(hub.requests)
    with pytest.raises(OutageError, match="HTTP 429"):
        read(batches, 1)
    assert len(hub.requests) - asked <= 8  # the readers, and not the 40 lanes
