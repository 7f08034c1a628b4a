import json
import pickle
import random
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import islice, pairwise, takewhile
from threading import Event

import numpy as np
import pytest
from data_cases import (
    byte_tokenizer,
    conversations,
    corpus_of,
    documents,
    read,
    through_json,
    write,
    write_blend,
    write_records,
)

from hydra_jax import data
from hydra_jax.cli import main
from hydra_jax.data import DataError, TokenBatch, Transcript, conversation_of, spool
from hydra_jax.data.batches import expected_use
from hydra_jax.data.packing import fit_rows, pack, training_batch
from hydra_jax.data.source import Chunk, Cursor
from hydra_jax.data.validation import scored_digest

ROLES = byte_tokenizer().with_roles()
BOS, END = ROLES.bos_id, ROLES.special_ids["<|turn:end|>"]
CHATS = conversations(60)
PAIR = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]


def write_chats(path, chats=CHATS):
    return write_records(path, [{"messages": messages} for messages in chats])


def batches_of(corpus, length=96, rows=4):
    return closing(iter(data.dataset(corpus, ROLES, rows=rows, length=length, steps=1)))


def size_of(messages):
    return sum(len(message["content"].encode()) + 2 for message in messages)


def chats_in(batch):
    """Each whole conversation, with the tokens of it that are targets. Any other target must be text."""
    for tokens, weights in zip(batch.tokens.tolist(), batch.weights.tolist(), strict=True):
        edges = [0, *(i for i, token in enumerate(tokens) if token == BOS and i), len(tokens)]
        for low, high in pairwise(edges):
            if END in tokens[low:high]:
                assert tokens[low] == BOS and weights[high - 1 : high] in ([], [0])
                targets = [tokens[i] for i in range(low + 1, high) if weights[i - 1]]
                yield data.chat.decode_conversation(ROLES, tokens[low + 1 : high]), targets


def replies_of(conversation):
    return [i for role, content in conversation if role == "assistant" for i in [*content.encode(), END]]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".arrow"])
@pytest.mark.parametrize(
    "record",
    [
        {"id": 1, "messages": PAIR, "prompt": "Hi"},
        {"Conversations": SHAREGPT},
        {"conversations": PAIR},
        {"messages": json.dumps(PAIR)},
        {"prompt": "Hi", "completion": "Hello"},
        {"prompt": PAIR[:1], "completion": PAIR[1:]},
    ],
    ids=range(6),
)
def test_every_layout_gives_the_same_conversation(tmp_path, record, suffix):
    found = read(write_records(tmp_path / f"a{suffix}", [record] * 2))
    assert found == ["Hi\n\nHello"] * 2 and found[0].conversation == conversation_of(PAIR)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_which_column_counts(tmp_path, suffix):
    path = write_records(tmp_path / f"a{suffix}", [{"text": "plain", "messages": PAIR, "pair": {"chosen": PAIR}}])
    assert [type(text) for text in read(path)] == [str] and read(path) == ["plain"]
    for column in ("messages", "pair.chosen"):
        assert read(path, text_column=column)[0].conversation == conversation_of(PAIR)
    path = write_records(path, [{"system": "Be brief", "conversations": SHAREGPT}])
    assert read(path)[0].conversation == (("system", "Be brief"), *conversation_of(PAIR))
    with pytest.raises(DataError, match="no column named 'body'"):
        read(path, text_column="body")


@pytest.mark.parametrize(
    ("name", "place"), [("a.jsonl", "line 41"), ("a.json", r"line \d{3}"), ("a.parquet", "row 41")]
)
@pytest.mark.parametrize(
    ("messages", "why"),
    [
        ([PAIR[0], {"role": "robot", "content": "x"}], "Message 2 has the role 'robot'"),
        ([PAIR[0], {"role": "assistant", "content": None}], "content of message 2"),
        (PAIR[:1], "no reply to a prompt"),
        (PAIR[::-1], "no reply to a prompt"),
        ([], "no messages"),
        (None, "'messages' holds nothing"),
    ],
    ids=range(6),
)
def test_a_malformed_conversation_is_named(tmp_path, small_blocks, name, place, messages, why):
    with pytest.raises(DataError, match=f"{name}, {place}: .*{why}"):
        read(write_chats(tmp_path / name, [*CHATS[:40], messages, *CHATS[40:]]))


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_key_that_would_change_the_targets_is_refused(tmp_path, suffix):
    def read_with(prompt, reply):
        turns = [SHAREGPT[0] | prompt, SHAREGPT[1] | reply]
        return read(write_records(tmp_path / f"a{suffix}", [{"conversations": turns}]))

    assert read_with({"weight": 0.0}, {"weight": 1.0, "tool_calls": None})[0].conversation == conversation_of(PAIR)
    with pytest.raises(DataError, match="1: Message 2 has the weight 0"):
        read_with({}, {"weight": 0})
    with pytest.raises(DataError, match="1: Message 2 calls a tool"):
        read_with({}, {"tool_calls": [{"name": "add"}]})


def test_the_digest_of_validation_follows_what_is_scored(tmp_path):
    documents = [*read(write_chats(tmp_path / "a.jsonl")), "a text " * 50]
    fitting = [each for each, messages in zip(documents, CHATS, strict=False) if size_of(messages) <= 96]
    found = scored_digest(documents, ROLES, 96)
    assert found == scored_digest([documents[-1], *reversed(fitting)], ROLES, 4096)
    assert found not in (scored_digest(documents, ROLES, 4096), scored_digest(fitting, ROLES, 96))


def test_only_replies_are_targets_and_each_conversation_is_whole_once_an_epoch(tmp_path, small_blocks):
    corpus = corpus_of(write_chats(tmp_path / "a.jsonl"), val_data=write(tmp_path / "v.txt", ["v"]), streams=1)
    fitting = [conversation_of(messages) for messages in CHATS if size_of(messages) <= 96]
    assert 30 < len(fitting) < 55
    seen = []
    with batches_of(corpus, rows=1) as batches:
        for batch in batches:
            if batches.get_state()["streams"]["0"]["data"]["cursor"][0] == 2:
                break
            assert (batch.starts == (batch.inputs == BOS)).all()
            found = list(chats_in(batch))
            assert batch.weights.sum() == sum(len(targets) for _, targets in found) > 0
            seen += found
        assert data.progress(batches.get_state())["data"]["too_long"] == 60 - len(fitting)
    assert all(targets == replies_of(conversation) for conversation, targets in seen)
    assert Counter(conversation for conversation, _ in seen) == Counter(fitting * 2)


def test_those_that_do_not_fit_are_announced_at_the_start(tmp_path, caplog):
    batches_of(corpus_of(write_chats(tmp_path / "a.jsonl"), val_data=write(tmp_path / "v.txt", ["v"])))
    assert f"Left out {sum(size_of(messages) > 96 for messages in CHATS)} of the 60 conversations in" in caplog.text


def test_a_conversation_may_fill_its_row_exactly(tmp_path):
    corpus = corpus_of(write_chats(tmp_path / "a.jsonl", [PAIR]), val_data=write(tmp_path / "v.txt", ["v"]))
    with batches_of(corpus, length=size_of(PAIR)) as batches:
        assert next(batches).weights.tolist() == [[0] * 5 + [1] * 6] * 4
    with pytest.raises(DataError, match=r"None of the 1 conversations .* fits a row of 10 tokens.*--length"):
        batches_of(corpus, length=size_of(PAIR) - 1)
    with pytest.raises(DataError, match="no role markers"):
        data.dataset(corpus, byte_tokenizer(), rows=1, length=64, steps=1)


def test_rows_are_well_filled_and_the_estimate_counts_their_padding(tmp_path):
    corpus = corpus_of(write_chats(tmp_path / "a.jsonl", conversations(400)), streams=1)
    with batches_of(corpus, length=512, rows=1) as batches:
        (use,) = expected_use(corpus, ROLES, 512, 1, 512)
        rows = np.concatenate([batch.tokens for batch in islice(batches, use.tokens // 512)])
        assert data.progress(batches.get_state())["data"]["epochs"] == pytest.approx(1, abs=0.03)
    assert use.has_conversations and (rows != BOS).mean() > 0.95


@pytest.mark.parametrize("layout", ["alone", "blend", "one file"])
def test_resume_is_exact_at_every_batch(tmp_path, monkeypatch, small_blocks, layout):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 2000)
    records = [{"messages": messages} for messages in CHATS[:30]]
    if layout == "one file":
        records += [{"text": text} for text in documents(30)]
        random.Random(0).shuffle(records)
    path = write_records(tmp_path / "a.jsonl", records)
    if layout == "blend":
        path = write_blend(tmp_path / "mix.toml", path, write(tmp_path / "b.jsonl", documents(30)))
    with batches_of(corpus_of(path, streams=2)) as batches:
        run = [(batch, through_json(batches.get_state())) for batch in islice(batches, 24)]
        for (_, position), (expected, after) in pairwise(run):
            batches.set_state(position)
            np.testing.assert_equal(next(batches), expected)
            assert batches.get_state() == after
    found = [chat for batch, _ in run for chat in chats_in(batch)]
    assert found and all(targets == replies_of(conversation) for conversation, targets in found)
    text_targets = sum(batch.weights.sum() for batch, _ in run) - sum(len(targets) for _, targets in found)
    assert (text_targets > 1000) if layout != "alone" else (text_targets == 0)


def test_text_among_conversations_loses_no_token(tmp_path, small_blocks):
    texts = documents(40)
    records = [*({"text": text} for text in texts), *({"messages": messages} for messages in CHATS[:6])]
    corpus = corpus_of(write_records(tmp_path / "a.jsonl", records), val_data=write(tmp_path / "v.txt", ["v"]))
    source, counts = corpus._sources[0], Counter()
    chunks = takewhile(lambda chunk: not chunk.cursor.epoch, source.chunks((0,), 0, 1, Cursor(), Event()))
    chunks = [*chunks, Chunk(Cursor(1), [Transcript(conversation_of(PAIR))], 0)]  # This one ends the last row.
    fit = partial(fit_rows, tokenizer=ROLES, length=300)
    for pool in pack(chunks, ROLES.encode_documents, 300, (0,), 0, fit=fit):
        batch = training_batch(pool.rows, BOS)
        counts.update(batch.targets[(batch.weights > 0) & (batch.targets != BOS)].tolist())
    replies = [i for messages in [*CHATS[:6], PAIR] for i in replies_of(conversation_of(messages))]
    assert counts == Counter([*"".join(texts).encode(), *replies])


@pytest.mark.parametrize("name", ["z.jsonl.gz", "z.json", "z.parquet", "val.jsonl"])
def test_one_file_of_conversations_among_texts_is_noticed(tmp_path, small_blocks, name):
    for i in range(9):
        write(tmp_path / f"{i}.{'json' if name == 'z.json' else 'jsonl'}", documents(30, f"{i}"))
    assert not corpus_of(tmp_path).has_conversations
    write_chats(tmp_path / name, CHATS[:1])
    assert corpus_of(tmp_path).has_conversations


def test_validation_scores_what_training_would_by_source(tmp_path, caplog):
    for name in ("chat", "web", "books"):
        write(tmp_path / name / "train.jsonl", documents(5, name))
    write_chats(tmp_path / "chat/val.jsonl")
    texts = {name: read(write(tmp_path / name / "val.jsonl", documents(9, name))) for name in ("web", "books")}
    corpus = corpus_of(write_blend(tmp_path / "mix.toml", "web", "chat", "books"))
    found = data.validation_set(corpus.validation_by_source(), ROLES, rows=3, length=96)

    fitting = [conversation_of(messages) for messages in CHATS if size_of(messages) <= 96]
    replies = [i for conversation in fitting for i in replies_of(conversation)]
    web, books = ([*"".join(each).encode()] for each in texts.values())
    scored = (len(fitting), len(replies) - replies.count(END), 60 - len(fitting))
    assert found.sources == {"s0": (9, len(web), 0), "s1": scored, "s2": (9, len(books), 0)}
    assert f"leaves out {60 - len(fitting)} of its conversations" in caplog.text
    whole, origins = TokenBatch(*map(np.concatenate, zip(*found.batches, strict=True))), np.concatenate(found.origins)
    for index, expected in enumerate([web, replies, books]):
        assert sorted(whole.targets[(whole.weights > 0) & (origins == index)]) == sorted(expected)
    assert {batch.tokens.shape for batch in found.batches} == {(3, 97)}
    alone = list(data.validation_batches(texts["web"] + texts["books"], ROLES, rows=3, length=96))
    np.testing.assert_equal([batch.tokens for batch in found.batches[: len(alone)]], alone)


def test_carving_and_caps_never_cut_a_conversation(tmp_path):
    chats = [[PAIR[0], {"role": "assistant", "content": f"{i} " * 400}] for i in range(5)]
    corpus = corpus_of(write_chats(tmp_path / "a.jsonl", chats))
    held, trained = corpus.validation(), corpus.sample(10**6)
    assert len(held) == 1 and sorted(each.conversation for each in held + trained) == [*map(conversation_of, chats)]
    assert pickle.loads(pickle.dumps(held[0])).conversation == held[0].conversation
    with pytest.raises(DataError, match="no room for one conversation"):
        corpus.validation(100)


def test_inspect_data_counts_conversations(tmp_path, capsys):
    path = write_chats(tmp_path / "a.jsonl")
    byte_tokenizer().save(tmp_path / "tokenizer.json")
    assert main(["inspect-data", "--data", str(path), "--length", "96", "--tokenizer", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    replies = "".join(message["content"] for chat in CHATS for message in chat if message["role"] == "assistant")
    assert (found["conversations"], found["reply_bytes"]) == (60, len(replies.encode()))
    assert found["too_long"] == sum(size_of(messages) > 96 for messages in CHATS)
    assert main(["inspect-data", "--data", str(path), "--length", "96"]) == 1
    assert "needs --tokenizer" in capsys.readouterr().err
