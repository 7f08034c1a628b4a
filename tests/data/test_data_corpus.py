import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from data_cases import corpus_of, documents, read, take, through_json, write

from hydra_jax.data import DataConfig, DataError, inspect, open_corpus, read_documents, source


def size(texts):
    return len("".join(texts).encode())


def test_the_sample():
    found = inspect(DataConfig())
    assert (found.documents, found.bytes) == (203, 4_202_432)
    assert (found.validation.documents, found.validation.bytes) == (16, 318_997)
    corpus = open_corpus(DataConfig())
    assert corpus.validation() == read("sample")
    assert size(corpus.sample(10**9)) == 4_202_432


def test_a_folder_by_role(tmp_path):
    root = tmp_path / "test" / "val"  # folders above the one that is named do not count
    train = ["a.txt", "license_plates.jsonl", "sub/b.parquet"]
    validation = ["Val.jsonl", "validation/0.txt"]
    left_out = ["README", "Readme.txt", "notes.md", "test-0.jsonl", "test/0.txt", "plot.png", "info.json"]
    for name in [*train, *validation, *left_out, ".hidden.txt", ".git/x.txt", "__MACOSX/x.txt"]:
        write(root / name, [name])
    (root / "sub" / "loop").symlink_to(root)
    found = inspect(DataConfig(data=str(root)))
    assert found.files == [str(root / name) for name in train]
    assert found.validation.files == [str(root / name) for name in validation]
    assert set(found.left_out) == {str(root / name) for name in left_out}
    corpus = corpus_of(root)
    assert (sorted(corpus.sample(1000)), corpus.validation()) == (train, validation)
    assert f"left out (not a known type): {root / 'plot.png'}" in corpus.describe()


def test_globs_and_named_files(tmp_path, monkeypatch):
    for name in ["a [1].txt", "d/b.txt", "d/c.md", "test.jsonl", "val.jsonl"]:
        write(tmp_path / name, [name])
    monkeypatch.chdir(tmp_path)
    assert read("**/*.txt") == ["a [1].txt", "d/b.txt"]
    assert read("a [1]*") == ["a [1].txt"]
    assert read("d/*.md") == read("d/c.md") == ["d/c.md"]
    assert read("test*") == read("test.jsonl") == ["test.jsonl"]
    assert read(".") == ["val.jsonl"]


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        ("missing.txt", "No file, folder or glob match"),
        ("", "No file, folder or glob match"),
        ("owner/name", "hf://datasets/OWNER/NAME"),
        ("s3://bucket/x", "Download it"),
        ("notes", "No data files in notes. Left out notes/README.md"),
        ("table.csv", "not of a known type"),
        ("empty.jsonl", "holds no text"),
        ("empty.parquet", "holds no text"),
        ("empty.txt", "holds no text"),
        ("only", "only validation files"),
        ("short.txt", "too little distinct text"),
        ("broken", "Cannot read broken/a.txt"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, spec, why):
    monkeypatch.chdir(tmp_path)
    for name in ["notes/README.md", "table.csv", "only/val.txt", "short.txt", "broken/b.txt"]:
        write(tmp_path / name, ["some text"])
    for name in ["empty.jsonl", "empty.parquet", "empty.txt"]:
        write(tmp_path / name, [])
    (tmp_path / "broken/a.txt").symlink_to("nowhere")
    with pytest.raises(DataError, match=why):
        corpus_of(spec)


def test_carved_documents_and_their_duplicates_are_never_trained_on(tmp_path):
    texts = documents(300)
    write(tmp_path / "a.parquet", texts)
    write(tmp_path / "b.jsonl", texts[:150])
    corpus = corpus_of(tmp_path)
    held = corpus.validation()
    assert held == corpus_of(tmp_path, streams=3).validation()
    assert 0.02 < size(held) / size(texts) < 0.08
    assert set(corpus.sample(10**9)) == set(texts) - set(held)
    rows = [bytes(row[row < 256].tolist()) for batch in take(corpus, 12, length=1024) for row in batch.tokens]
    seen = {text for text in texts if any(text.split(" ")[0].encode() + b" " in row for row in rows)}
    assert seen == set(texts) - set(held)


def test_the_survey_for_carving_is_capped(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_SURVEY_CHARS", 5000)
    texts = documents(3000)
    corpus = corpus_of(write(tmp_path / "a.parquet", texts))
    assert 100 < size(corpus.validation()) < 600
    assert sorted(corpus.sample(10**9) + corpus.validation()) == sorted(texts)


@pytest.mark.parametrize("book", [" ".join(documents(3000)), "a" * 1_000_000, "same line\n" * 5000], ids=range(3))
def test_one_document_is_carved_from_within(tmp_path, book):
    corpus = corpus_of(write(tmp_path / "book.txt", [book]))
    held, train = corpus.validation(), corpus.sample(10**9)
    assert size(held) + size(train) == size([book])
    assert 0 < size(held) < 0.06 * size([book])
    assert len(take(corpus, 2)) == 2


def test_val_data_is_taken_out_of_the_training_files(tmp_path):
    write(tmp_path / "a.jsonl", documents(9, "a"))
    write(tmp_path / "val.jsonl", documents(9, "v"))
    held = write(tmp_path / "b.jsonl", documents(9, "b"))
    corpus = corpus_of(tmp_path, val_data=str(held))
    assert (sorted(corpus.sample(10**6)), corpus.validation()) == (documents(9, "a"), documents(9, "b"))
    found = inspect(corpus.config)
    assert (found.files, found.validation.files) == ([str(tmp_path / "a.jsonl")], [str(held)])


def test_caps_are_kept_filled_and_repeatable(tmp_path):
    for i in range(4):
        write(tmp_path / f"{i}.parquet", documents(200, f"f{i}-"))
    write(tmp_path / "val.txt", ["記憶" * 5000])
    corpus = corpus_of(tmp_path)
    assert corpus.sample(4000) == corpus_of(tmp_path).sample(4000)
    assert 3700 < size(corpus.sample(4000)) <= 4000
    assert {text[:2] for text in corpus.sample(4000)} == {"f0", "f1", "f2", "f3"}
    assert corpus.validation(1000) == [("記憶" * 5000)[:333]]


def test_identity_survives_a_move_but_not_an_edit(tmp_path):
    path = write(tmp_path / "a" / "x.jsonl", documents(50))
    identity = through_json(corpus_of(path.parent).identity)
    moved = DataConfig(data=str(shutil.copytree(path.parent, tmp_path / "b")))
    assert open_corpus(moved, identity).identity == identity
    path.write_bytes(path.read_bytes().replace(b"doc7", b"DOC7"))
    with pytest.raises(DataError, match=r"sources\.data\.digest was"):
        open_corpus(DataConfig(data=str(path.parent)), identity)
    with pytest.raises(DataError, match="format version 2"):
        open_corpus(moved, identity | {"format": 2})


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("[sources", "not valid"),
        ("", r"\[sources.NAME\]"),
        ('[sources.a]\npath = "sample"\nwieght = 1', "unknown key 'wieght'"),
        ('[sources.a]\npath = "sample"', "weight of source 'a'"),
        ('[sources.a]\npath = "sample"\nweight = -1', "weight of source 'a'"),
        ('[sources.a]\npath = "sample"\nweight = nan', "weight of source 'a'"),
        ('[sources.a]\npath = "sample"\nweight = [1, 2]', "2 weights for 1 phases"),
        ("[sources.a]\nweight = 1", "needs a path"),
        ('phases = [0.5]\n[sources.a]\npath = "sample"\nweight = 1', "phases must start at 0"),
        ('phases = [0, 0.5]\n[sources.a]\npath = "sample"\nweight = [1, 0]', "every phase needs"),
    ],
)
def test_bad_blends(tmp_path, text, why):
    (tmp_path / "mix.toml").write_text(text)
    with pytest.raises(DataError, match=f"mix.toml.*{why}"):
        corpus_of(tmp_path / "mix.toml")


def test_importing_is_light():
    code = "import sys, hydra_jax.data; print({'jax', 'grain', 'huggingface_hub', 'tokenizers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).strip() == b"set()"


@pytest.mark.parametrize("other", ["docs/LICENSE.txt", "test.txt", "val.jsonl"])
def test_json_files_are_data_unless_their_own_set_has_another_type(tmp_path, other):
    for name in ["train.json", other]:
        write(tmp_path / name, [name])
    assert inspect(DataConfig(data=str(tmp_path))).files == [str(tmp_path / "train.json")]


def test_training_on_what_looks_like_another_split_is_announced(tmp_path, caplog):
    for name in ["wiki.train.jsonl", "latest.jsonl", "wiki.valid.jsonl"]:
        write(tmp_path / name, documents(30, name))
    corpus_of(tmp_path / "wiki.valid.jsonl")
    corpus_of(tmp_path, val_data=str(tmp_path / "wiki.valid.jsonl"))
    assert not caplog.text
    corpus_of(tmp_path)
    assert f"Training on {tmp_path / 'wiki.valid.jsonl'}:" in caplog.text


def test_settings_take_paths_and_name_anything_else():
    paths = DataConfig(data=Path("a"), val_data=Path("b"), tokenizer=Path("c"))
    assert paths == DataConfig(data="a", val_data="b", tokenizer="c")
    with pytest.raises(DataError, match="data must be one path or name"):
        DataConfig(data=["a", "b"])


@pytest.mark.parametrize("pattern", ["", "**/*.json*"])
def test_a_run_inside_its_data_folder_is_not_data(tmp_path, pattern):
    for name in ["a.jsonl", "logs/metrics.jsonl", "runs/a.jsonl"]:
        write(tmp_path / name, documents(30, name))
    before = corpus_of(tmp_path / pattern)
    shutil.copytree(Path(__file__).parents[1] / "fixtures/run_format_1/run", tmp_path / "runs/first")
    assert corpus_of(tmp_path / pattern).identity == before.identity


def test_a_wrong_path_to_evaluate_on_is_refused_before_the_first_read(tmp_path):
    with pytest.raises(DataError, match="No file, folder or glob match"):
        read_documents(DataConfig(data=str(tmp_path / "missing")))
