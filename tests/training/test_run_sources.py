"""Whole runs from the command line, on each kind of data. The Hub is the stand-in on loopback."""

import dataclasses
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from micro_run import MICRO_MODEL, WORDS, as_flags, exact_metrics, micro_config, read_metrics

import hydra_jax
from benchmarks.hub_stand_in import NEMOTRON, SUBSETS, as_nemotron
from hydra_jax.cli import main
from hydra_jax.data.library_format import byte_alphabet
from hydra_jax.storage.run_folder import read_record


def prose(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def publish_nemotron(hub, folder, documents):
    rng, files = random.Random(documents), [folder / f"{documents}-{subset}.parquet" for subset in SUBSETS]
    for file in files:
        pq.write_table(pa.table({"text": [prose(rng, 12) for _ in range(documents)]}), file, row_group_size=16)
    return hub.publish(NEMOTRON, as_nemotron(files))


def summary_of(config):
    return json.loads(Path(config.out, "summary.json").read_text())


@pytest.mark.slow
def test_nemotron_survives_an_outage_at_its_pinned_revision(hub, small_blocks, tmp_path, capsys, caplog):
    commit = publish_nemotron(hub, tmp_path, 400)
    settings = {"steps": 100, "checkpoint_every": 100, "val_every": 100, "outage_seconds": 0.2}
    unbroken, config = (micro_config("nemotron", tmp_path / name, **settings) for name in ("unbroken", "run"))
    assert main(as_flags(unbroken)) == 0
    assert "will repeat" not in caplog.text
    printed, sources = capsys.readouterr().out, summary_of(unbroken)["sources"]
    assert all(name in printed for name in SUBSETS)
    assert sum(source["tokens"] for source in sources.values()) == 100 * 4 * 32
    assert sources["Multiple-Choice"]["tokens"] / (100 * 4 * 32) == pytest.approx(0.383, abs=0.01)
    assert 0 < sources["Unconditional-Algorithmic"]["epochs"] < sources["Multiple-Choice"]["epochs"] < 1

    metrics = Path(config.out, "metrics.jsonl")
    hub.fault = lambda request: 503 if metrics.exists() and metrics.stat().st_size else None
    assert main(as_flags(config)) == 1
    (saved,) = (int(path.name) for path in Path(config.out, "checkpoints").iterdir())
    assert 0 < saved < 100
    said = capsys.readouterr().err
    assert f"Saving step {saved}, from which the same command resumes" in said
    assert "HTTP 503" in said.partition("error: ")[2]
    assert "Trying again" in caplog.text

    hub.fault = lambda request: None
    assert publish_nemotron(hub, tmp_path, 50) != commit
    assert main(as_flags(config)) == 0
    assert read_record(Path(config.out)).data["revisions"] == {f"{NEMOTRON}@main": commit}
    assert exact_metrics(config.out) == exact_metrics(unbroken.out)
    assert summary_of(config)["sources"] == sources


def test_a_budget_that_repeats_a_subset_is_warned_of_before_the_first_step(hub, tmp_path, caplog, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    publish_nemotron(hub, tmp_path, 60)
    monkeypatch.setattr("hydra_jax.training.trainer.lower_step", interrupt)
    assert main(as_flags(micro_config("nemotron", tmp_path / "run", steps=250))) == 130
    warned = [name for name in SUBSETS if any(name in line and "will repeat" in line for line in caplog.messages)]
    assert "Multiple-Choice" in warned
    assert "Unconditional-Algorithmic" not in warned
    assert "--memory.no-tables" in caplog.text


@pytest.mark.parametrize("where", ["file", "hub"])
def test_an_existing_tokenizer_sets_the_vocabulary_and_is_kept(hub, micro_corpus, tmp_path, where):
    # It has as many ids as the other tests' model, whose compiled programs then serve again.
    tokens = sorted(byte_alphabet())
    merges = [["t", letter] for letter in "abcdefghijklmnopqrstuvwxyzABCDE"]
    vocabulary = {token: index for index, token in enumerate(tokens + ["".join(pair) for pair in merges])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps({"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "model": model}))
    hub.publish("owner/model", {"tokenizer.json": file})
    config = micro_config(
        micro_corpus,
        tmp_path / "run",
        steps=2,
        tokenizer=str(file) if where == "file" else "owner/model",
        model=dataclasses.replace(MICRO_MODEL, vocab_size=1000),
    )
    assert main(as_flags(config)) == 0
    file.unlink()
    hub.fault = lambda request: 404
    assert main(as_flags(dataclasses.replace(config, steps=3))) == 0
    trained = hydra_jax.load(config.out)
    assert trained.module.config.vocab_size == len(vocabulary) + 1 == 288
    assert trained.tokenizer.encode("the") == [vocabulary["th"], vocabulary["e"]]


def test_one_large_text_file_trains_and_validates(tmp_path, capsys):
    rng, book = random.Random(0), tmp_path / "book.txt"
    book.write_text("\n\n".join(prose(rng, 60) for _ in range(600)))
    config = micro_config(book, tmp_path / "run", steps=10)
    assert main(as_flags(config)) == 0
    assert "carved from the data" in capsys.readouterr().err
    assert 0 < read_metrics(config.out)[-1]["val_loss"] < 0.8 * read_metrics(config.out)[0]["loss"]
