import json
import random
import threading
from collections import Counter
from itertools import pairwise, takewhile
from pathlib import Path

import jax
import numpy as np
import pytest
from data_cases import byte_tokenizer, corpus_of, documents, same, take, through_json, write
from hypothesis import given, settings
from hypothesis import strategies as st

from hydra_jax.data import (
    Batches,
    DataConfig,
    DataError,
    Tokenizer,
    merge_positions,
    open_corpus,
    progress,
    validation_batches,
)
from hydra_jax.data.packing import pack
from hydra_jax.data.source import Chunk, Cursor

BOS = 256
STORED = Path(__file__).parent / "stored"
LAYOUTS = {
    "row groups": ["a.parquet"],
    "lines": ["a.jsonl"],
    "compressed": ["a.jsonl.zst"],
    "mixed": ["a.parquet", "b.jsonl", "c.jsonl.gz", "d.parquet", "e.jsonl"],
}


def lay_out(folder, layout, texts):
    names = LAYOUTS[layout]
    for index, name in enumerate(names):
        write(folder / name, texts[index :: len(names)], group=50)
    write(folder / "val.txt", ["held out"])
    return folder


@pytest.fixture
def blend(tmp_path):
    """Three sources whose texts are all a, all b and all c, of very different lengths."""
    write(tmp_path / "a.parquet", ["a" * n for n in range(1, 60)])
    write(tmp_path / "b.jsonl", ["b" * n for n in range(300, 330)])
    write(tmp_path / "c.jsonl.gz", ["c" * n for n in range(20, 60)])
    (tmp_path / "mix.toml").write_text(
        "phases = [0, 0.5]\n"
        'sources.b = { path = "b.jsonl", weight = [3, 1] }\n'
        'sources.a = { path = "a.parquet", weight = 1 }\n'
        'sources.c = { path = "c.jsonl.gz", weight = [0, 2] }\n',
        encoding="utf-8-sig",
    )
    return corpus_of(tmp_path / "mix.toml")


@pytest.mark.parametrize("streams", [1, 3, 8, 200])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_epoch_has_each_document_once_in_a_new_order(tmp_path, small_blocks, layout, streams):
    texts = documents(130)
    (source,) = corpus_of(lay_out(tmp_path, layout, texts))._sources
    epochs = [[], []]
    for stream in range(streams):
        chunks = source.chunks((5,), stream, streams, Cursor(), threading.Event())
        for chunk in takewhile(lambda chunk: chunk.cursor.epoch < 2, chunks):
            epochs[chunk.cursor.epoch] += chunk.texts
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(texts)
    assert len(set(pairwise(epochs[0])) & set(pairwise(epochs[1]))) < 40


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.lists(st.text("ab", min_size=1), min_size=1, max_size=4), min_size=1, max_size=8), st.integers(1, 9))
def test_packing_makes_each_token_a_target_once_and_restarts_at_any_pool(groups, length):
    chunks = [Chunk(Cursor(chunk=index), texts, 1.0) for index, texts in enumerate(groups)]
    encode = byte_tokenizer().encode_documents
    stream = [token for texts in groups for text in texts for token in [BOS, *text.encode()]]
    pools = list(pack(chunks, encode, length, (0,), 0))
    expected = [stream[i : i + length + 1] for i in range(0, len(stream) - length, length)]
    assert sorted(row for pool in pools for row in pool.rows.tolist()) == sorted(expected)
    for index, pool in enumerate(pools):
        again = pack(chunks[pool.cursor.chunk :], encode, length, (0,), pool.offset)
        assert [p.rows.tolist() for p in again] == [p.rows.tolist() for p in pools[index:]]


def test_batches_cover_the_data_evenly(tmp_path):
    texts = [f"<{i:04}>" + "x" * (i % 50) for i in range(2000)]
    corpus = corpus_of(lay_out(tmp_path, "row groups", texts))
    per_epoch = sum(len(text) + 1 for text in texts)
    batches = take(corpus, round(0.9 * per_epoch / 8 / 64), length=64)
    rows = [bytes(row[row < BOS].tolist()).decode() for batch in batches for row in batch.tokens]
    seen = Counter(part[:4] for row in rows for part in row.split("<")[1:] if len(part) > 4)
    assert max(seen.values()) == 1
    assert len(seen) > 0.8 * len(texts)
    assert progress(batches[-1].position) == {
        "data": {"tokens": len(batches) * 8 * 64, "epochs": pytest.approx(0.9, abs=0.02)}
    }
    assert not same(take(corpus, 1), take(corpus, 1, seed=1))


def hop(corpus, steps, hops):
    """Stops at random steps, and resumes each time from JSON on another number of hosts."""
    whole, rng = take(corpus, steps, rows=12), random.Random(0)
    position = None
    for start, end in pairwise([0, *sorted(rng.sample(range(1, steps), hops)), steps]):
        hosts = rng.choice([1, 1, 1, 2, 3, 6])
        options = {"rows": 12, "steps": steps, "position": position}
        parts = [take(corpus, end - start, host=(index, hosts), **options) for index in range(hosts)]
        for expected, *batches in zip(whole[start:end], *parts, strict=True):
            np.testing.assert_array_equal(np.concatenate([batch.tokens for batch in batches]), expected.tokens)
            position = through_json(merge_positions(batch.position for batch in batches))
            assert position == expected.position
    return progress(position)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_resumes_across_epochs_and_host_counts(tmp_path, small_blocks, layout):
    corpus = corpus_of(lay_out(tmp_path, layout, documents(110)))
    assert hop(corpus, steps=100, hops=50)["data"]["epochs"] > 3


def test_resuming_where_rows_end_with_documents(tmp_path, small_blocks):
    corpus = corpus_of(lay_out(tmp_path, "lines", [f"{i:015}" for i in range(100)]))
    assert hop(corpus, steps=30, hops=29)["data"]["epochs"] > 3


def test_resuming_a_blend_across_its_phases(small_blocks, blend):
    assert all(source["epochs"] > 1 for source in hop(blend, steps=80, hops=30).values())


def test_a_blend_mixes_by_tokens_and_reports_it(blend, caplog):
    batches = take(blend, 200)
    for phase, shares in [(batches[:100], [0.25, 0.75, 0]), (batches[100:], [0.25, 0.25, 0.5])]:
        letters = Counter(chr(row[row < BOS][0]) for batch in phase for row in batch.tokens)
        assert [letters[letter] / 800 for letter in "abc"] == pytest.approx(shares, abs=0.01)
    tokens = {name: source["tokens"] / (200 * 8 * 32) for name, source in progress(batches[-1].position).items()}
    assert tokens == pytest.approx({"a": 0.25, "b": 0.5, "c": 0.25}, abs=0.01)
    assert "a.parquet (about" in caplog.text
    assert "c.jsonl.gz (about" in caplog.text
    assert "b.jsonl" not in caplog.text  # repeated under three times


def test_a_resume_and_a_host_read_only_their_part(tmp_path, monkeypatch):
    for index in range(160):
        write(tmp_path / f"{index}.txt", [f"{index:03}" * 100])
    write(tmp_path / "val.txt", ["held out"])
    corpus = corpus_of(tmp_path, streams=2)
    position = take(corpus, 150)[-1].position
    opened, original = [], Path.stat
    monkeypatch.setattr(Path, "stat", lambda path, **options: opened.append(path) or original(path, **options))
    take(corpus, 1, position=position, host=(0, 2))
    assert 0 < len(opened) < 15


def test_a_position_from_another_run_is_refused(blend):
    position = take(blend, 1)[0].position
    with pytest.raises(DataError, match="length was 32, is 16; seed was 0, is 1"):
        take(blend, 1, position=position, length=16, seed=1)
    with pytest.raises(DataError, match="tokenizer was"):
        take(blend, 1, Tokenizer.train(["aaaa"], 258), position=position)
    with pytest.raises(DataError, match="format version 2"):
        take(blend, 1, position=position | {"format": 2})
    with pytest.raises(DataError, match=r"lacks streams \[4, 5, 6, 7\]"):
        take(blend, 1, position=take(blend, 1, host=(0, 2))[0].position)
    with pytest.raises(DataError, match="different steps"):
        merge_positions([position, take(blend, 2)[1].position])
    with pytest.raises(DataError, match="equal part of 8 rows"):
        take(blend, 1, host=(0, 3))


def test_a_stored_run_goes_on_with_the_same_batch():
    stored = json.loads((STORED / "run-1.json").read_text())
    corpus = open_corpus(DataConfig(data=str(Path(__file__).parents[2] / "data/sample/train.parquet")), stored["data"])
    tokenizer = Tokenizer.load(STORED / "tokenizer-1.json")
    (batch,) = take(corpus, 1, tokenizer, rows=2, length=8, position=stored["position"])
    assert batch.tokens.tolist() == stored["next"]


def test_data_smaller_than_a_batch_repeats_and_smaller_than_a_row_is_refused(tmp_path):
    corpus = corpus_of(lay_out(tmp_path, "lines", ["0123456789" * 4]))
    (batch,) = take(corpus, 1, rows=16)
    endless = [BOS, *b"0123456789" * 4] * 3
    assert all(any(endless[i : i + 33] == row for i in range(41)) for row in batch.tokens.tolist())
    with pytest.raises(DataError, match="41 tokens to train on, less than one row of 64"):
        take(corpus, 1, length=64)


def test_an_error_never_looks_like_the_end_and_threads_end(tmp_path):
    corpus = corpus_of(lay_out(tmp_path, "mixed", documents(200)))
    (tmp_path / "b.jsonl").write_text("")
    before = set(threading.enumerate())
    with Batches(corpus, byte_tokenizer(), rows=8, length=32, steps=1) as batches:
        for _ in range(2):
            with pytest.raises(DataError, match=r"b\.jsonl changed while it was in use"):
                list(batches)
    assert set(threading.enumerate()) <= before


def test_batches_arrive_on_the_device(blend):
    (batch,) = take(blend, 1, place=None)
    assert isinstance(batch.tokens, jax.Array)
    assert (batch.tokens.shape, batch.tokens.dtype) == ((8, 33), np.int32)
    assert batch.waited > 0


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.text(min_size=1), max_size=6), st.integers(1, 5), st.integers(1, 9))
def test_validation_scores_each_byte_once_whatever_the_batch(texts, rows, length):
    batches = list(validation_batches(texts, byte_tokenizer(), rows=rows, length=length))
    assert all(batch.shape == (rows, length + 1) and batch.dtype == np.int32 for batch in batches)
    found = [row for batch in batches for row in batch.tolist()]
    assert bytes(token for row in found for token in row[1:] if token != BOS) == "".join(texts).encode()
    single = [batch[0].tolist() for batch in validation_batches(texts, byte_tokenizer(), rows=1, length=length)]
    assert found[: len(single)] == single
    assert all(before[-1] == after[0] for before, after in pairwise(single))
