import codecs
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_cases import corpus_of, documents, json_lines, read, take, write

from hydra_jax.data import DataConfig, DataError, inspect, readers

TEXTS = documents(120)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]


def counts(path, **settings):
    found = inspect(DataConfig(data=str(path), **settings))
    return found.documents, found.bytes, found.skipped, found.repaired


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "A [1] b.JSONL.GZ", "A.PARQUET"])
def test_formats_read_alike(tmp_path, small_blocks, name):
    path = write(tmp_path / "my [data]" / name, TEXTS, group=70)
    assert read(path) == read(path.parent) == read(path.parent / "*") == TEXTS
    assert counts(path) == (120, len("".join(TEXTS).encode()), 0, 0)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r\n\r\n  \r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_json_lines_as_people_save_them(tmp_path, small_blocks, encoding, newline):
    raw = json_lines(TEXTS, key="Text").rstrip().replace("\n", newline).encode(encoding)
    (tmp_path / "a.jsonl").write_bytes(raw)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(raw))
    assert read(tmp_path / "a.jsonl") == read(tmp_path / "a.jsonl.gz") == TEXTS


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_text_file_is_one_document(tmp_path, encoding, newline):
    text = "Chapter one, in which all begins.\n\nIt was naïve, 記憶 🙂.\n"
    (tmp_path / "a.TXT").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read(tmp_path / "a.TXT") == [text]


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_files_joined_with_cat(tmp_path, suffix):
    parts = [
        write(tmp_path / f"{i}.jsonl{suffix}", texts).read_bytes() for i, texts in enumerate([TEXTS[:9], TEXTS[9:]])
    ]
    (path := tmp_path / f"all.jsonl{suffix}").write_bytes(b"".join(parts))
    assert read(path) == TEXTS


def test_a_mark_in_the_middle_and_unicode_line_separators(tmp_path):
    texts = ["a\u2028b\x85c\x0c", "d\r\ne"]
    (tmp_path / "a.jsonl").write_bytes(b"".join(codecs.BOM_UTF8 + json_lines([t]).encode() for t in texts))
    assert read(tmp_path / "a.jsonl") == texts


@pytest.mark.parametrize(
    "kind", [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())], ids=str
)
def test_parquet_column_types(tmp_path, kind):
    column = pa.array(["a", None, "é", "", "a"]).cast(kind)
    pq.write_table(pa.table({"meta": [{"text": 1, "x": 2}] * 5, " Text": column}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == ["a", "é", "a"]
    assert counts(tmp_path / "a.parquet") == (3, 4, 2, 0)


def test_a_dictionary_column_that_outgrows_its_dictionary(tmp_path, small_blocks):
    table = pa.table({"text": pa.array(TEXTS).dictionary_encode()})
    pq.write_table(table, tmp_path / "a.parquet", dictionary_pagesize_limit=500, data_page_size=500, write_batch_size=7)
    corpus = corpus_of(tmp_path / "a.parquet")
    assert sorted(corpus.sample(10**6) + corpus.validation()) == sorted(TEXTS)


def test_awkward_texts_are_counted_and_announced(tmp_path, caplog):
    texts = [None, "", " ", "nul\0", "half \ud83d pair", *TEXTS]
    (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"body": text}) for text in texts))
    assert read(path, text_column="body")[:3] == [" ", "nul\0", "half \ufffd pair"]
    assert counts(path, text_column="body") == (123, 1 + 4 + 13 + len("".join(TEXTS).encode()), 2, 1)
    take(corpus_of(path, text_column="body"), 1)
    assert caplog.text.count("skipped 2 null or empty texts, and replaced lone surrogates by U+FFFD in 1") == 1


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize(
    ("line", "why"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'["text"]', "not a JSON object.*one JSON array"),
        (b"[", "one JSON array"),
        (b'{"body": "x"}', r"no column named 'text' \(found 'body'\)"),
        (b'{"text": 7}', "not text"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_named(tmp_path, small_blocks, name, line, why):
    raw = json_lines(TEXTS).encode() + b"\n" + line + b"\n" + json_lines(TEXTS).encode()
    (tmp_path / name).write_bytes(gzip.compress(raw) if name.endswith("gz") else raw)
    with pytest.raises(DataError, match=f"{name}, line 122: .*{why}"):
        read(tmp_path / name)


@pytest.mark.parametrize("keep", [0.5, 0.999])
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz", "a.jsonl.zst", "a.txt.gz"])
def test_a_truncated_file_is_refused(tmp_path, name, keep):
    raw = (path := write(tmp_path / name, TEXTS)).read_bytes()
    path.write_bytes(raw[: int(len(raw) * keep)])
    with pytest.raises(DataError, match=f"{name}.* damaged or cut short"):
        read(path)


def test_a_damaged_row_group_is_named(tmp_path):
    raw = bytearray((path := write(tmp_path / "a.parquet", TEXTS)).read_bytes())
    start = pq.read_metadata(path).row_group(3).column(1).dictionary_page_offset
    raw[start : start + 60] = b"\xff" * 60
    path.write_bytes(raw)
    with pytest.raises(DataError, match=r"a\.parquet, row group 3, is damaged"):
        read(path)


def test_wrong_columns_and_encodings_are_named(tmp_path):
    path = write(tmp_path / "a.parquet", TEXTS)
    with pytest.raises(DataError, match=r"a\.parquet: no column named 'body' \(found 'id', 'text'\).*--text-column"):
        read(path, text_column="body")
    with pytest.raises(DataError, match="'id' holds int64, not text"):
        read(path, text_column="id")
    (tmp_path / "a.txt").write_bytes("one\ntwo\ncafé".encode("cp1252"))
    with pytest.raises(DataError, match=r"a\.txt, line 3: not UTF-8"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.jsonl.zst", "a.txt", "a.txt.gz"])
def test_the_size_limit(tmp_path, monkeypatch, small_blocks, name):
    monkeypatch.setattr(readers, "MAX_DOCUMENT_BYTES", 5000)
    assert read(write(tmp_path / name, ["x" * 4900])) == ["x" * 4900]
    with pytest.raises(DataError, match=f"{name}.* over the limit"):
        read(write(tmp_path / name, ["x" * 5001]))


def test_a_huge_text_file_is_refused_by_its_size(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(100 << 30)
    with pytest.raises(DataError, match="limit of 256 MiB"):
        corpus_of(tmp_path / "a.txt")


@pytest.mark.parametrize("order", ["le", "be"])
@pytest.mark.parametrize(
    "text",
    ["привет мир\n", "привет", "مرحبا بكم\n", "नमस्ते दुनिया", "記憶の話\n", "一二三\n", "“So,” he said."],
    ids=range(7),
)
def test_utf16_that_begins_outside_ascii_needs_its_mark(tmp_path, order, text):
    (path := tmp_path / "a.txt").write_bytes(f"\ufeff{text}".encode(f"utf-16-{order}"))
    assert read(path) == [text]
    path.write_bytes(text.encode(f"utf-16-{order}"))
    with pytest.raises(DataError, match=r"a\.txt, line 1: .*UTF-16 with no byte-order mark"):
        read(path)


@pytest.mark.parametrize("raw", [bytes(400), b"text\n" + "more".encode("utf-16-le"), b"a\0 stray NUL."], ids=range(3))
def test_nuls_are_not_text(tmp_path, raw):
    (tmp_path / "a.txt").write_bytes(raw + bytes(2))
    with pytest.raises(DataError, match="NUL"):
        read(tmp_path)


@pytest.mark.parametrize("text", ["a", "\ta\nb\t", "\x0cpage", "\x1b[1mbold\x1b[0m\x07", "привет"], ids=range(5))
def test_utf8_with_ordinary_control_codes_is_text(tmp_path, text):
    assert read(write(tmp_path / "a.txt", [text])) == [text]


@pytest.mark.parametrize("padding", [1, 512, 100_000])
def test_gzip_padded_with_zeros(tmp_path, small_blocks, padding):
    members = [gzip.compress(json_lines(texts).encode()) + bytes(padding) for texts in ([], TEXTS[:9], TEXTS[9:])]
    (tmp_path / "a.jsonl.gz").write_bytes(b"".join(members))
    assert read(tmp_path) == TEXTS


@pytest.mark.parametrize("at", [40, -6], ids=["data", "checksum"])
def test_gzip_with_a_wrong_byte_is_refused(tmp_path, at):
    raw = bytearray((path := write(tmp_path / "a.jsonl.gz", TEXTS)).read_bytes())
    raw[at] ^= 0xFF
    path.write_bytes(raw)
    with pytest.raises(DataError, match="damaged or cut short"):
        read(path)


@pytest.mark.parametrize("magic", [0x184D2A50, 0x184D2A5E])
def test_zstd_with_skippable_frames(tmp_path, magic):
    skipped = magic.to_bytes(4, "little") + b"\3\0\0\0abc"
    frame = write(tmp_path / "a.jsonl.zst", TEXTS).read_bytes()
    (tmp_path / "a.jsonl.zst").write_bytes(skipped + frame + skipped + frame + skipped)
    assert read(tmp_path) == TEXTS * 2


def test_zstd_with_a_long_window(tmp_path):
    body = json_lines(TEXTS).encode()
    header = b"\x28\xb5\x2f\xfd\0" + bytes([(31 - 10) << 3])  # a window of 2 GiB, as from `zstd --long=31`
    (tmp_path / "a.jsonl.zst").write_bytes(header + (len(body) << 3 | 1).to_bytes(3, "little") + body)
    assert read(tmp_path) == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.txt.zst"])
@pytest.mark.parametrize("content", [b"", bytes(500)], ids=["empty", "zeros"])
def test_a_failed_download_is_not_read_as_text(tmp_path, name, content):
    write(tmp_path / "b.txt", ["text"])
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name} is damaged"):
        read(tmp_path)
