import fcntl
import json
import shutil
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path

import numpy as np
import pytest
from data_cases import (
    byte_tokenizer,
    conversations,
    corpus_of,
    documents,
    read,
    same,
    take,
    write,
    write_blend,
    write_records,
)

from hydra_jax import data, preset
from hydra_jax.base import atomic
from hydra_jax.cli import main
from hydra_jax.data import DataConfig, DataError, Tokenizer, inspection, tokenizing
from hydra_jax.data.token_folder import check_fits
from hydra_jax.reporting.display import Display
from hydra_jax.training import start

STORED = Path(__file__).parent / "stored"
TEXTS, HELD = [*documents(150), "記憶🙂 " * 500], documents(10, "held")
BOS = 256


def tokenize(source, out, **options):
    return data.tokenize(source, out, **{"tokenizer": byte_tokenizer(), "progress": False} | options)


def content(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path, monkeypatch, small_blocks):
    monkeypatch.setattr(tokenizing, "SHARD_TOKENS", 3000)
    write(tmp_path / "text/a.jsonl.gz", TEXTS[:70])
    write(tmp_path / "text/b.parquet", TEXTS[70:], group=50)
    write(tmp_path / "text/val.jsonl", HELD)
    write(tmp_path / "text/test.jsonl", ["never"])
    return tmp_path / "text"


@pytest.fixture
def folder(source, tmp_path):
    tokenize(source, tmp_path / "tokens")
    return tmp_path / "tokens"


def test_stored_tokens_give_back_their_text_and_splits(source, folder):
    done = tokenize(source, folder)
    assert (done.documents, done.tokens) == (151, 151 + len("".join(TEXTS).encode())) and done.shards > 4
    assert (done.validation_documents, done.vocab_size) == (10, 257)
    assert list(inspection.training_documents(DataConfig(folder))) == TEXTS and read(folder) == HELD
    corpus = corpus_of(folder)
    assert corpus.validation() == HELD and not corpus.has_conversations
    assert sorted("".join(corpus.sample(10**6))) == sorted("".join(TEXTS))  # No cut splits a character.
    assert data.make_tokenizer(corpus, 9999).digest == byte_tokenizer().digest
    found = data.inspect(DataConfig(folder))
    assert (found.documents, found.bytes, found.left_out) == (151, len("".join(TEXTS).encode()), {})


def test_an_epoch_has_every_token_once_and_only_real_ends_are_targets(folder):
    corpus, targets = corpus_of(folder, streams=1), []
    size = len("".join(TEXTS).encode())
    with closing(iter(data.dataset(corpus, corpus.tokenizer, rows=1, length=1000, steps=1))) as batches:
        for batch in islice(batches, size // 1000 + 2):
            targets += batch.targets[batch.weights > 0].tolist()
    epoch = targets[: size + len(TEXTS)]  # with the BOS that follows the last, and without the first
    assert sorted(epoch) == sorted([*"".join(TEXTS).encode(), *[BOS] * len(TEXTS)])


def test_resume_is_exact_after_a_move_and_on_other_hosts(folder, tmp_path):
    corpus = corpus_of(folder, streams=2)
    batches = take(corpus, 30, length=128)
    moved = data.open_corpus(DataConfig(folder.rename(tmp_path / "moved"), streams=2), corpus.identity)
    for step in range(1, 29, 3):
        assert same(take(moved, 2, length=128, position=batches[step - 1].position), batches[step : step + 2])
    (half,) = take(moved, 1, length=128, position=batches[4].position, host=(1, 2))
    assert half.tokens.tolist() == batches[5].tokens[4:].tolist()


@pytest.mark.parametrize("blend", [False, True])
def test_a_kill_at_any_write_loses_nothing(source, tmp_path, monkeypatch, blend):
    spec = write_blend(tmp_path / "mix.toml", "text/val.jsonl", "text/a.jsonl.gz") if blend else source
    monkeypatch.setattr(atomic.os, "fsync", lambda _: None)
    expected, out, original, written = tokenize(spec, tmp_path / "whole"), tmp_path / "out", atomic.replacing, []

    def replacing(path, **options):
        if len(written) == kill_at:
            raise KeyboardInterrupt
        written.append(Path(path).name)
        return original(path, **options)

    monkeypatch.setattr(atomic, "replacing", replacing)
    for kill in range(2 * expected.shards + (5 if blend else 2)):
        kill_at, written[:] = kill, []
        with pytest.raises(KeyboardInterrupt):
            tokenize(spec, out)
        with pytest.raises(DataError):
            corpus_of(out)
        kill_at = None
        assert tokenize(spec, out) == replace(expected, out=str(out))
        assert content(out) == content(tmp_path / "whole")
        assert sum(name.endswith(".bin") for name in written) <= expected.shards + 1
        shutil.rmtree(out)


def test_tokenize_refuses_what_would_mix_or_destroy(source, folder, tmp_path):
    before = content(tmp_path)
    for why, arguments, options in [
        ("in use for something else", (source, source), {}),
        ("in use for something else", (source, source / "val.jsonl"), {}),
        ("Cannot write .*Not a directory", (source, source / "val.jsonl/out"), {}),
        ("is a URL", (source, f"file://{tmp_path}/out"), {}),
        ("tokens of other data", (source / "b.parquet", folder), {}),
        ("another tokenizer", (source, folder), {"tokenizer": Tokenizer.train([], 258)}),
        ("begun with --vocab-size 257", (source, folder), {"tokenizer": None, "vocab_size": 300}),
        ("leave it out with --tokenizer", (source, folder), {"vocab_size": 300}),
        ("holds tokens already", (folder, tmp_path / "again"), {}),
    ]:
        with pytest.raises(DataError, match=why):
            tokenize(*arguments, **options)
    with atomic.locking(folder, fcntl.LOCK_EX), pytest.raises(DataError, match="Another process"):
        tokenize(source, folder)
    assert content(tmp_path) == before


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("harm", "why"),
    [
        (lambda at: (at / "train-00001.bin").unlink(), "lacks train-00001.bin"),
        (lambda at: rewrite(at / "train-00001.bin", lambda raw: raw[:-2]), "00001.bin is damaged or cut short"),
        (lambda at: rewrite(at / "train-00001.bin", lambda raw: b""), "00001.bin is damaged or cut short"),
        (lambda at: rewrite(at / "train-00001.bin", lambda raw: raw[:-2] + b"\1\1"), "holds the id 257"),
        (lambda at: shutil.copy(at / "train-00001.bin", at / "train-00009.bin"), "train-00009.bin, which"),
        (lambda at: Tokenizer.train([], 300).save(at / "tokenizer.json"), "not the tokenizer that made"),
        (lambda at: rewrite(at / "hydra-tokens.json", lambda raw: raw[:50]), "hydra-tokens.json is damaged"),
        (lambda at: (at / "hydra-tokens.json").write_text('{"format": 2}'), "format version 2"),
    ],
    ids=range(8),
)
def test_a_damaged_folder_is_refused(folder, harm, why):
    harm(folder)
    with pytest.raises(DataError, match=why):
        data.inspect(DataConfig(folder))


def test_a_run_needs_the_same_ids_but_may_have_gained_roles(folder):
    corpus = corpus_of(folder)
    assert take(corpus, 1, byte_tokenizer().with_roles())[0].tokens.tolist() == take(corpus, 1)[0].tokens.tolist()
    with pytest.raises(DataError, match="tokens of another tokenizer"):
        take(corpus, 1, Tokenizer.train(TEXTS, 300))
    with pytest.raises(DataError, match="role markers that this run's tokenizer lacks"):
        check_fits(byte_tokenizer().with_roles(), byte_tokenizer(), "tokens")


def test_a_blend_keeps_its_weights_and_conversations_their_targets(source, tmp_path):
    chats = [*conversations(40), [{"role": "user", "content": "x"}, {"role": "assistant", "content": "long " * 300}]]
    path = write_records(tmp_path / "chat.jsonl", [{"messages": messages} for messages in chats])
    blend = 'phases = [0, 0.5]\nsources."a/ \\"test\\"" = {path = "chat.jsonl", weight = [0, 1]}\n'
    (tmp_path / "mix.toml").write_text(blend + 'sources.web = {path = "text", weight = [1, 0]}')
    out = tmp_path / "out"
    assert tokenize(tmp_path / "mix.toml", out).vocab_size == 257
    stored = [text.conversation for text in inspection.training_documents(DataConfig(out)) if type(text) is not str]
    assert stored == [text.conversation for text in read(path)]
    corpus = corpus_of(out)
    assert corpus.has_conversations and list(corpus.validation_by_source()) == ['a/ "test"', "web"]
    with closing(iter(data.dataset(corpus, corpus.tokenizer, rows=8, length=200, steps=2))) as batches:
        text, chat = islice(batches, 2)
    assert text.tokens.max() == BOS and text.weights.mean() > 0.99
    user, assistant, end = (corpus.tokenizer.special_ids[f"<|turn:{name}|>"] for name in ("user", "assistant", "end"))
    for inputs, weights in zip(chat.inputs.tolist(), chat.weights.tolist(), strict=True):
        markers = list(accumulate(inputs, lambda last, token: last if corpus.tokenizer.pieces[token] else token))
        assert weights == [marker == assistant for marker in markers] and {user, end} <= {*inputs}


def llm_c(tokens, magic=20240520, version=1, dtype="<u2"):
    return np.pad(np.int32([magic, version, len(tokens)]), (0, 253)).tobytes() + np.array(tokens, dtype).tobytes()


@pytest.mark.parametrize(
    "shard",
    [llm_c, lambda tokens: llm_c(tokens, 20240801, 7, "<u4"), lambda ids: np.uint16([*ids[1:], BOS]).tobytes()],
    ids=["llm.c", "llm.c with 32 bits", "nanoGPT"],
)
def test_shards_from_elsewhere(tmp_path, small_blocks, shard):
    byte_tokenizer().save(tokenizer := tmp_path / "tokenizer.json")
    for name, texts in {"web_train_000001.bin": TEXTS, "web_val_000000.bin": HELD}.items():
        (tmp_path / name).write_bytes(shard(byte_tokenizer().encode_documents(texts).tolist()))
    assert list(inspection.training_documents(DataConfig(tmp_path, tokenizer=tokenizer))) == TEXTS
    corpus = corpus_of(tmp_path, tokenizer=tokenizer)
    assert corpus.validation() == HELD
    assert same(take(data.open_corpus(DataConfig(tmp_path), corpus.identity, byte_tokenizer()), 2), take(corpus, 2))
    with pytest.raises(DataError, match=r"need their tokenizer.*--tokenizer"):
        corpus_of(tmp_path)


def test_the_same_documents_are_carved_as_from_the_text(tmp_path):
    tokenize(path := write(tmp_path / "a.jsonl", TEXTS), tmp_path / "out", tokenizer=Tokenizer.train(TEXTS, 300))
    assert corpus_of(tmp_path / "out").validation() == corpus_of(path).validation()


def test_validation_is_carved_from_one_long_shard_without_splitting_a_character(tmp_path, small_blocks):
    book = "".join(TEXTS[:-1])
    (path := tmp_path / "train.bin").write_bytes(np.uint16([*book.encode()]).tobytes())
    corpus = data.open_corpus(DataConfig(path), tokenizer=byte_tokenizer())
    held, trained = corpus.validation(), corpus.sample(10**6)
    assert 0.02 < len("".join(held)) / len(book) < 0.08
    assert sorted("".join(held + trained)) == sorted(book)


def test_the_command_learns_the_tokenizer_that_a_run_would(source, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["tokenize", "--data", str(source), "--out", str(out), "--vocab-size", "280", "--json"]) == 0
    learnt = data.make_tokenizer(corpus_of(source), 280)
    assert json.loads(capsys.readouterr().out)["tokens"] == len(learnt.encode_documents(TEXTS))
    assert corpus_of(out).tokenizer.digest == learnt.digest


def test_a_run_takes_up_the_stored_tokenizer(folder, tmp_path):
    config = preset("tiny", data=str(folder), no_htm=True)
    run = start._begin(config, tmp_path / "run", 1, Display(quiet=True), ExitStack())
    assert (run.config.model.vocab_size, run.tokenizer.digest) == (257, byte_tokenizer().digest)


def test_format_1_still_opens():
    config = DataConfig(STORED / "tokens-1")
    text, chat = inspection.training_documents(config)
    assert (text, chat.conversation) == ("A naïve text.", (("user", "Hi"), ("assistant", "Hello")))
    assert read(config.data) == ["Held out."]
