"""Tokenizers from elsewhere: their spelling, their special tokens, and what is stored of them."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from data_cases import byte_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st

from hydra_jax.base.errors import OutageError
from hydra_jax.data import DataError, Tokenizer
from hydra_jax.data.library_format import byte_alphabet

STORED = Path(__file__).parent / "stored"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
START, STOP, OTHER = 286, 287, 288
OWN_NAMES = {"[START]": True, "[STOP]": True, "[OTHER]": True}
DECLARED = {"bos_token": "[START]", "eos_token": "[STOP]"}


def added_tokens(tokens, added):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    return [
        {"id": tokens.index(text), "content": text, "special": special, "normalized": not special, **flags}
        for text, special in added.items()
    ]


def fallback(added, *, unigram=False, merges=(), space="▁", **parts):
    """A file with byte fallback. `added` says of each added token whether it is special. New ones start at 286."""
    tokens = list(dict.fromkeys([*BYTES, space, *"<>/abcdefghijklmnopqrstuvwxyz", *added, *map("".join, merges)]))
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": list(merges)}
    if unigram:
        model = {"type": "Unigram", "unk_id": 0, "vocab": [[token, -1.0] for token in tokens]}
    return {
        "version": "1.0",
        "added_tokens": added_tokens(tokens, added),
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": space},
        "model": model | {"byte_fallback": True},
        **parts,
    }


def byte_level(added, known=(), merges=()):
    """`known` are the added tokens that the model's vocabulary has too."""
    tokens = list(dict.fromkeys([*byte_alphabet(), *map("".join, merges), *known]))
    return {
        "version": "1.0",
        "added_tokens": added_tokens([*tokens, *added], added),
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": list(merges)},
    }


def write(folder, definition, **beside):
    files = {folder / f"{name}.json": content for name, content in {"tokenizer": definition, **beside}.items()}
    for file, content in files.items():
        file.write_text(json.dumps(content), encoding="utf-8-sig")
    return {file.name: file for file in files}


def load(folder, definition, **beside):
    write(folder, definition, **beside)
    return Tokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("definition", "text", "count"),
    [
        (fallback({"▁▁▁▁": False}), "if a:\n    b", 8),
        (fallback({"␣␣": False}, space="␣"), "a  b c▁", 8),
        (fallback(dict.fromkeys(BYTES, True)), "É", 2),
        (fallback(dict.fromkeys(BYTES, False)), "É", 2),
        (byte_level({"    ": False, "café": False}), "    café", 2),
        (byte_level({"café": False}, known=["café"]), "café", 1),
        (byte_level({"Ġa": False}, merges=[["Ġ", "a"]]), "b a", 2),
        (byte_level({"!": True}), "a!", 2),
    ],
)
def test_added_tokens_spell_their_text(tmp_path, caplog, definition, text, count):
    tokenizer = load(tmp_path, definition)
    ids = tokenizer.encode(text)
    assert (tokenizer.decode(ids), len(ids), tokenizer.token_bytes[ids].sum()) == (text, count, len(text.encode()))
    assert not caplog.text


@pytest.fixture(
    scope="module",
    params=[
        (fallback({"<s>": True, "</s>": True, "<pad>": True}, unigram=True), {}),
        (fallback({"<s>": True}, merges=[["<", "s"], ["<s", ">"]]), {}),
        (fallback({"<s>": False, "</s>": False}), {"bos_token": "<s>", "eos_token": "</s>"}),
        (byte_level({"<s>": True}, merges=[["<", "s"], ["<s", ">"]]), {}),
    ],
    ids=["unigram", "merges", "not marked special", "byte-level"],
)
def leaky(request, tmp_path_factory):
    """One in which the library finds a special token in the text, as a run reopens it."""
    folder, (definition, config) = tmp_path_factory.mktemp("leaky"), request.param
    load(folder, definition, tokenizer_config=config).save(folder / "saved.json")
    return Tokenizer.load(folder / "saved.json")


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.sampled_from(["<s>", "</s>", "<pad>", "<", "s>", " ", "a", "é"]), max_size=8).map("".join))
def test_text_never_becomes_a_special_token(leaky, text):
    ids = leaky.encode(f"a <s> b{text}")
    assert leaky.decode(ids) == f"a <s> b{text}"
    assert leaky.token_bytes[ids].all() and not leaky.token_bytes[[leaky.bos_id, leaky.eos_id]].any()


def template(*single):
    parts = [{"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}} for name in single]
    special = {name: {"id": name, "ids": [0], "tokens": [f"[{name}]"]} for name in single if name != "A"}
    return {"type": "TemplateProcessing", "single": parts, "pair": parts, "special_tokens": special}


@pytest.mark.parametrize(
    ("beside", "processor", "wanted"),
    [
        ({"tokenizer_config": DECLARED}, template("OTHER", "A"), (START, STOP)),
        ({"special_tokens_map": {role: {"content": name} for role, name in DECLARED.items()}}, None, (START, STOP)),
        (
            {"tokenizer_config": {"bos_token": None, "eos_token": "[OTHER]"}, "special_tokens_map": DECLARED},
            None,
            (START, OTHER),
        ),
        ({"tokenizer_config": {"eos_token": "[STOP]"}}, None, (STOP, STOP)),
        ({}, template("START", "A", "STOP"), (START, STOP)),
        ({}, {"type": "Sequence", "processors": [{"type": "ByteLevel"}, template("START", "A")]}, (START, START)),
        ({}, {"type": "RobertaProcessing", "cls": ["[START]", START], "sep": ["[STOP]", STOP]}, (START, STOP)),
        ({}, template("A"), (289, 289)),
    ],
)
def test_a_tokenizers_own_start_and_end_are_found_and_kept(tmp_path, beside, processor, wanted):
    found = load(tmp_path, fallback(OWN_NAMES, post_processor=processor), **beside)
    found.save(tmp_path / "run" / "tokenizer.json")
    found.save_for_library(tmp_path / "export" / "tokenizer.json")
    others = [Tokenizer.from_pretrained(tmp_path / name) for name in ("tokenizer.json", "run", "export")]
    for tokenizer in (found, pickle.loads(pickle.dumps(found)), *others):
        assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.vocab_size) == (*wanted, max(289, wanted[0] + 1))


def test_they_are_found_on_the_hub_and_an_outage_does_not_hide_them(tmp_path, hub):
    hub.publish("owner/model", write(tmp_path, fallback(OWN_NAMES), special_tokens_map=DECLARED))
    tokenizer = Tokenizer.from_pretrained("owner/model")
    assert (tokenizer.bos_id, tokenizer.eos_id) == (START, STOP)
    hub.fault = lambda request: 503 if request.path == "special_tokens_map.json" else None
    with pytest.raises(OutageError):
        Tokenizer.from_pretrained("owner/model", outage_seconds=0)


def test_settings_that_cannot_be_used_are_named(tmp_path, caplog):
    tokenizer = load(tmp_path, byte_level({"<s>": True}), tokenizer_config={"bos_token": "[LOST]", "eos_token": "a"})
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.encode("a")) == (256, 256, [97])
    assert "bos_token, '[LOST]'" in caplog.text and "eos_token, 'a'" in caplog.text
    for content in ("", "[]", '{"bos_token": 1}', '{"bos_token": {}}'):
        (tmp_path / "tokenizer_config.json").write_text(content)
        with pytest.raises(DataError, match=r"The tokenizer_config\.json beside .* Correct it, or remove it"):
            Tokenizer.from_pretrained(tmp_path)


def test_each_stored_format_keeps_its_ids_and_digest(tmp_path):
    """Both hold the same Unigram file. Format 1 knew nothing of its own names, and found them in text."""
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(DECLARED))
    opened = []
    for name, ends, ids in [
        ("tokenizer-1-library.json", (289, 289), [260, STOP]),
        ("tokenizer-2.json", (START, STOP), [260, *b"[STOP]"]),
    ]:
        (tmp_path / name).write_bytes(content := (STORED / name).read_bytes())
        opened.append(tokenizer := Tokenizer.load(tmp_path / name))
        assert ((tokenizer.bos_id, tokenizer.eos_id), tokenizer.encode("a[STOP]")) == (ends, ids)
        assert tokenizer.digest == json.loads(content)["digest"]
    assert opened[0].spells_like(opened[1])


def test_a_file_that_format_1_reads_rightly_keeps_its_digest(tmp_path):
    definition = fallback({"<s>": True, "</s>": True})
    tokenizer = load(tmp_path, definition, tokenizer_config={"bos_token": "<s>", "eos_token": "</s>"})
    assert tokenizer.digest == Tokenizer({"format": 1, "kind": "tokenizers", "tokenizer": definition}).digest


@pytest.mark.parametrize(
    ("method", "values", "message"),
    [
        ("encode", [["a"], b"a", None, 5], "encode takes one string"),
        ("encode_documents", ["ab", b"ab", None, [b"a"], ["a", None], [["a"]]], "must be a list of strings"),
        ("decode", ["ab", "12", None, 5, [[1]], np.ones((1, 1), int), [1.5], [None], [np.inf]], "list of integers"),
        ("from_pretrained", [None, 5], "a string or a path"),
    ],
)
def test_arguments_of_the_wrong_type_are_named(method, values, message):
    for value in values:
        with pytest.raises(DataError, match=message):
            getattr(byte_tokenizer(), method)(value)


def test_ids_may_come_in_any_sequence():
    for ids in ((97, 98), iter([97, 98]), np.int32([97, 98]), list(np.uint8([97, 98])), [97.0, 98.0]):
        assert byte_tokenizer().decode(ids) == "ab"


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        (fallback({"<s>": True}), [287, 288, 289, 290]),  # The library refuses byte fallback that lacks a byte.
        (fallback({"<s>": True}, unigram=True), [287, 288, 289, 290]),
        (byte_level({"<s>": True}), [0xF5, 0xF6, 0xF7, 0xF8]),
        (byte_level({}, merges=[["õ", "ö"], ["÷", "ø"], ["ù", "ú"], ["û", "ü"]]), [0xFD, 0xFE, 0xFF, 261]),
    ],
)
def test_role_markers_take_the_ids_of_bytes_that_no_text_or_merge_has(tmp_path, content, ids):
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    plain = Tokenizer.from_pretrained(tmp_path)
    tokenizer, text = plain.with_roles(), "a õ÷ÿ \U0010ffff <|turn:end|>"
    assert [tokenizer.special_ids[marker] for marker in tokenizer.markup.markers] == ids
    assert (tokenizer.bos_id, tokenizer.encode(text)) == (plain.bos_id, plain.encode(text))
