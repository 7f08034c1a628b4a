import csv
import io
import json

import pyarrow as pa
import pytest
from data_cases import COMPRESSORS, corpus_of, documents, read, same, take, write, write_records
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather

from hydra_jax.data import DataConfig, DataError, inspect, open_corpus, readers

TEXTS = ["NA", "007", "null", "1e3", "text", 'She said, "no; never"\n\nand left|\t.', " spaced ", *documents(120)]
NEW = ["a.arrow", "a.csv", "a.TSV", "a.json", "a.csv.gz", "a.json.xz", "a.jsonl.xz", "a.jsonl.bz2", "a.tsv.bz2"]


def records(texts=TEXTS):
    return [{"id": i, "text": text} for i, text in enumerate(texts)]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def saved(path, content, encoding="utf-8"):
    path.write_bytes(content.encode(encoding))
    return path


@pytest.mark.parametrize("name", NEW)
def test_the_new_types_read_alike_and_resume(tmp_path, small_blocks, name):
    path = write_records(tmp_path / name, records())
    assert read(path) == read(tmp_path) == read(tmp_path / "*") == TEXTS
    corpus = corpus_of(path, streams=2)
    assert sorted(corpus.sample(10**6) + corpus.validation()) == sorted(TEXTS)
    batches = take(corpus, 12, length=128)
    assert same(take(corpus, 8, length=128, position=batches[3].position), batches[4:])


@pytest.mark.parametrize("name", ["a.arrow", "a.json", "a.jsonl.xz", "a.jsonl.bz2"])
def test_a_truncated_file_is_refused(tmp_path, name):
    raw = (path := write_records(tmp_path / name, records())).read_bytes()
    for size in (len(raw) // 2 + 1, len(raw) - 12, *[0] * (name != "a.json")):
        path.write_bytes(raw[:size])
        with pytest.raises(DataError, match=f"{name}.*(damaged or cut short|not valid JSON)"):
            read(path)


@pytest.mark.parametrize("suffix", [".xz", ".bz2"])
def test_compressed_text_joined_with_cat(tmp_path, suffix):
    (tmp_path / f"a.txt{suffix}").write_bytes(COMPRESSORS[suffix](b"one ") + COMPRESSORS[suffix](b"two"))
    assert read(tmp_path) == ["one two"]
    assert read(saved(tmp_path / "b.txt", "BZh9 is how bzip2 begins")) == ["BZh9 is how bzip2 begins"]


@pytest.mark.parametrize("suffix", [".gz", ".xz", ".bz2"])
@pytest.mark.parametrize("zeros", [4, 200_000])
def test_padding_between_joined_parts_loses_nothing(tmp_path, suffix, zeros):
    texts = ["one " * 50_000, "", "".join(TEXTS)]
    parts = [COMPRESSORS[suffix](text.encode()) + bytes(zeros) for text in texts]
    (tmp_path / f"a.txt{suffix}").write_bytes(b"".join(parts))
    assert read(tmp_path) == ["".join(texts)]


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".xz", ".bz2"])
def test_damage_at_the_start_of_a_later_part_is_refused(tmp_path, suffix):
    first, second = COMPRESSORS[suffix](b"one "), COMPRESSORS[suffix](b"two")
    for later in [second[:3], *(second[:at] + bytes([second[at] ^ 64]) + second[at + 1 :] for at in range(3))]:
        (tmp_path / f"a.txt{suffix}").write_bytes(first + later)
        with pytest.raises(DataError, match="damaged or cut short"):
            read(tmp_path)


@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
def test_feather(tmp_path, small_blocks, compression):
    feather.write_feather(pa.Table.from_pylist(records()), tmp_path / "a.feather", compression, chunksize=50)
    assert read(tmp_path) == TEXTS


def test_a_wrong_byte_in_an_arrow_file_never_ends_the_process(tmp_path):
    raw = (path := write_records(tmp_path / "a.arrow", [{"page": {"body": "x" * i}} for i in range(4)])).read_bytes()
    refused = 0
    for at in range(len(raw)):
        path.write_bytes(raw[:at] + b"\xff" + raw[at + 1 :])
        try:
            read(path, text_column="page.body")
        except DataError:
            refused += 1
    assert refused > len(raw) // 3


def test_a_folder_from_save_to_disk(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": TEXTS[:100], "validation": TEXTS[100:110], "test": TEXTS[110:]}
    parts = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()}
    datasets.DatasetDict(parts).save_to_disk(tmp_path, num_shards={"train": 3})
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"text": "cached"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    corpus = corpus_of(tmp_path)
    assert (sorted(corpus.sample(10**6)), corpus.validation()) == (sorted(splits["train"]), splits["validation"])


def test_only_the_last_save_to_disk_is_read_and_it_must_be_whole(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    datasets.DatasetDict({"train": rows, "extra": rows}).save_to_disk(tmp_path, num_shards={"train": 3})
    datasets.DatasetDict({"train": rows.select(range(20))}).save_to_disk(tmp_path, num_shards={"train": 2})
    assert len(list(tmp_path.rglob("*.arrow"))) == 6
    assert read(tmp_path) == read(tmp_path / "train") == read(tmp_path / "*") == TEXTS[:20]
    assert "left out (not part of the last save_to_disk): " in "\n".join(corpus_of(tmp_path).describe())
    (tmp_path / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match=r"state.json lists data-00001-of-00002.arrow, which is missing"):
        read(tmp_path)
    assert read(tmp_path / "train/*-of-00002.arrow") == TEXTS[:10]
    (tmp_path / "train/state.json").write_text('{"_data_files": [')
    with pytest.raises(DataError, match=r"state.json is damaged"):
        read(tmp_path)


def test_another_programs_state_changes_nothing(tmp_path):
    write_records(tmp_path / "a.arrow", records())
    (tmp_path / "state.json").write_text('{"step": 3}')
    assert read(tmp_path) == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.arrow"])
def test_nested_keys(tmp_path, name):
    pages = [{"Body": {"raw": "one"}, "n": 1}, None, {"Body": None, "n": 2}, {"Body": {"raw": "two"}, "n": 3}]
    path = write_records(tmp_path / name, [{"page": page, "x.y": "dotted"} for page in pages])
    assert read(path, text_column="page.body.raw") == ["one", "two"]
    assert inspect(DataConfig(path, text_column="page.body.raw")).skipped == 2
    assert read(path, text_column="x.y") == ["dotted"] * 4
    for column, why in {
        "page.title": r"no column named 'title' \(found 'Body', 'n'\)",
        "page.n": "'page.n' holds .*int.*, not text",
        "page.n.deeper": "'page.n' holds .*int.*, not .* 'deeper'",
        "page": "'page' holds .*, not text",
    }.items():
        with pytest.raises(DataError, match=f"{name}.*{why}"):
            read(path, text_column=column)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.text(min_size=1), min_size=1), st.sampled_from([None, 0, 2]), st.booleans(), st.integers(8, 200))
def test_a_json_array_is_read_whatever_its_layout(tmp_path_factory, texts, indent, escaped, block_bytes):
    path = tmp_path_factory.getbasetemp() / "array.json"
    items = [text if i % 3 else {"n": [1.5e-7, True, None], "text": text} for i, text in enumerate(texts)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "BLOCK_BYTES", block_bytes)
        assert read(saved(path, " \n" + json.dumps(items, indent=indent, ensure_ascii=escaped), "utf-8-sig")) == texts


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ('[\n{"text": "a"},\n{"text": "b",}\n]', "line 3: not valid JSON"),
        ('[\n{"text": "a"}\n{"text": "b"}]', "line 3: not valid JSON .a comma"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "line 2: not valid JSON .there is more"),
        ('[{"text": "a"},\n\n{"body": "b"}]', "line 3: no column named 'text'"),
        ('["a",\n7]', "line 2: an item of the array is a int"),
        ('["a",\n"café"]', "line 2: not UTF-8"),
        ("[" * 100_000, "line 1: not valid JSON"),
        ("[ ]", "holds no text"),
    ],
    ids=range(8),
)
def test_a_bad_array_is_named(tmp_path, content, why):
    with pytest.raises(DataError, match=rf"a\.json.*{why}"):
        read(saved(tmp_path / "a.json", content, "latin-1"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("above", [[], [["Speeches, 2024; all"], []], [["Text", "", ""], ["", "", ""]]], ids=range(3))
def test_csv_as_a_spreadsheet_saves_it(tmp_path, small_blocks, encoding, separator, above):
    rows = [row for i, text in enumerate(TEXTS) for row in ([i, text.replace("\n", "\r\n"), ""], ["", "", ""], [])]
    content = table([*above, ["id", " Text", ""], *rows], delimiter=separator)
    path = saved(tmp_path / "a.csv", content, encoding)
    assert read(path) == TEXTS and inspect(DataConfig(path)).skipped == 0


@pytest.mark.parametrize(
    "content",
    [
        'text\n"a, b"\nc; d\n',
        'text\ra, b\r"c; d"',
        'My texts\n\ntext\na, b\n""\nc; d\n',
        'sep=;\nid;text\n1;a, b\n2;"c; d"\n',
        ',text\n0,"a, b"\n1,c; d\n',
        'id, text\n1, "a, b"\n2, c; d\n',
        'id,text\n1,"a, b"\n\ufeffid,text\n2,c; d,,\nTotal,\n',
        'id,text,,\r\n1,"a, b"\n2,c; d\r\n',
        "text\r\na, b\r\nc; d\n",
        'id,by,text\n1, me,"a, b"\n1b, you,c; d\n',
    ],
    ids=range(10),
)
def test_more_shapes_of_csv(tmp_path, content):
    assert read(saved(tmp_path / "a.csv", content)) == ["a, b", "c; d"]


@pytest.mark.parametrize("above", ["", "Sound, text, images\n", "Text;\n;\nBy me;\n"], ids=range(3))
@pytest.mark.parametrize("texts", [["Sound, text, images", "a, b, c"], ["a,text,b", "c|text|d"]], ids=range(2))
def test_a_title_or_a_text_that_names_the_column_is_no_header(tmp_path, above, texts):
    content = above + table([["id", "text"], *enumerate(texts)], delimiter=";")
    assert read(saved(tmp_path / "a.csv", content)) == texts


def test_a_single_column_keeps_its_unquoted_commas(tmp_path):
    assert read(saved(tmp_path / "a.csv", "text\nSound, text\na, b\n")) == ["Sound, text", "a, b"]


def test_a_quoted_line_break_may_differ_from_the_rows_endings(tmp_path):
    assert read(saved(tmp_path / "a.csv", 'text\r\n"a\nb"\r\n"c\rd"\r\ne\r\n')) == ["a\nb", "c\nd", "e"]


def test_csv_of_prompts_and_completions(tmp_path):
    (found,) = read(saved(tmp_path / "a.csv", "Prompt;Completion\n2+5;007\n"))
    assert found.conversation == (("user", "2+5"), ("assistant", "007"))


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ('id,text\n1,"a\nb"\n2,c, d\n', "line 4: 3 cells, but the header has 2"),
        ("id,text\n1,a\n\nb\n2,c\n", "line 4 .* 1 of the header's 2 cells. Put each cell that holds a line break"),
        ("id,text\n1,a\nb", "line 3 .* 1 of the header's 2 cells"),
        ("text,id\na\nb,1\n", "line 2 .* 1 of the header's 2 cells"),
        ("id,text,by\n1,a\nb,me\n", "line 2 .* 2 of the header's 3 cells"),
        ("id,text\n1,a\nb, and c\n2,d\n", "line 3 .* begins with text, and the rows above it with a number"),
        ("id,text\r\n1,a\nabout 1,000 men\r\n2,d\r\n", "line 3 .* with a number; the line above it has another ending"),
        ("prompt,completion\r\nHi,Dear Ann\nthanks, Bob\r\n", "line 3 .* as in a sentence; the line above"),
        ("text\r\na\r\nb\nc\r\n", "line 3 .* another line ending"),
        ('id,text\n1,a\n2,"cut\nshort', "line 3: a cell begins with a double quote"),
        ('id\ttext\n1\t"So," he said\n', "line 2: a cell begins with a double quote"),
        ("id,text\n1,a\n2,café\n", "line 3: not UTF-8"),
        ("Title\nkind;body\ntext;a\ntext;b\n", r"line 2: no column named 'text' \(found 'kind', 'body'\)"),
        ("id;body\n1;Sound, text, images\n2;a, b, c\n", r"line 1: no column named 'text' \(found 'id', 'body'\)"),
        ("Report;2024\n\nid;text\n1;a\n", "line 1: no column .* If line 3 is the header, delete the lines above"),
        ("prompt,completion\nHi,Hello\nUnanswered,\n", "line 3: 'completion' holds nothing"),
        ("text,text\na,b\n", "line 1: more than one column"),
        ("id,text\n", "holds no text"),
        ("", "holds no text"),
    ],
    ids=range(19),
)
def test_a_bad_csv_is_named(tmp_path, content, why):
    with pytest.raises(DataError, match=rf"a\.csv.*{why}"):
        read(saved(tmp_path / "a.csv", content, "latin-1"))


@pytest.mark.parametrize("name", ["a.arrow", "a.csv", "a.json"])
@pytest.mark.parametrize("unit", ["x", "x\n"])
def test_the_size_limit(tmp_path, monkeypatch, small_blocks, name, unit):
    monkeypatch.setattr(readers, "MAX_DOCUMENT_BYTES", 5000)
    assert read(write_records(tmp_path / name, records([unit * 1500]))) == [unit * 1500]
    with pytest.raises(DataError, match=f"{name}.* over the limit"):
        read(write_records(tmp_path / name, records([unit * 5001])))


@pytest.mark.parametrize("stored_format", [1, 2])
def test_new_types_change_no_corpus_that_has_older_ones(tmp_path, stored_format):
    write(tmp_path / "book.txt", TEXTS)
    before = corpus_of(tmp_path).identity
    added = ["metadata.csv", "val.tsv", "dev/a.arrow", "more.jsonl.xz", "val.txt.bz2", "val.bin", "t/hydra-tokens.json"]
    for name in added[: 7 if stored_format == 2 else 6]:
        write(tmp_path / name, ["x"])
    (tmp_path / "gone.csv").symlink_to("nowhere")
    corpus = open_corpus(DataConfig(tmp_path), before | {"format": stored_format})
    assert "left out (other types of file come first): " in "\n".join(corpus.describe())


@pytest.mark.parametrize("name", ["train.csv", "train.arrow", "train.jsonl.xz"])
def test_data_that_a_stray_file_outranks_is_named_before_that_file_fails(tmp_path, caplog, name):
    write_records(tmp_path / name, records())
    saved(tmp_path / "info.json", '{"rows": 3}')
    with pytest.raises(DataError, match=r"info\.json"):
        corpus_of(tmp_path)
    assert f"not the larger {tmp_path / name}" in caplog.text


def test_a_glob_that_takes_a_test_file_names_the_training_file_that_it_outranks(tmp_path, caplog):
    write_records(tmp_path / "train.csv", records())
    write(tmp_path / "test.txt", ["x"])
    inspect(DataConfig(tmp_path / "*"))
    assert f"not the larger {tmp_path / 'train.csv'}" in caplog.text


@pytest.mark.parametrize(
    ("data", "other", "copies"),
    [("a.jsonl.gz", "metadata.csv", 9), ("a.json", "val.csv", 9), ("a.json", "test.csv", 9), ("a.json", "b.csv", 0)],
)
def test_a_table_beside_the_data_causes_no_warning(tmp_path, caplog, data, other, copies):
    write_records(tmp_path / data, records())
    write_records(tmp_path / other, records(["x", *TEXTS * copies]))
    inspect(DataConfig(tmp_path / "*"))
    assert not caplog.records


def test_new_types_count_where_older_ones_are_only_left_out(tmp_path):
    write_records(tmp_path / "train.csv", records())
    write_records(tmp_path / "dev.jsonl.xz", records(["held"]))
    for name in ["README.txt", "requirements.txt", "test.jsonl", "model.bin"]:
        write(tmp_path / name, ["x"])
    corpus = corpus_of(tmp_path)
    assert (sorted(corpus.sample(10**6)), corpus.validation()) == (sorted(TEXTS), ["held"])
