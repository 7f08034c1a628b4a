import json
import pickle
import random
from pathlib import Path

import jinja2.sandbox
import pytest
import tokenizers

from hydra_jax.data import DataError, Tokenizer
from hydra_jax.data.chat import Message, conversation_of, decode_conversation, encode_conversation, encode_prompt
from hydra_jax.data.chat_template import chat_template, with_template_support
from hydra_jax.data.library_format import with_special
from hydra_jax.data.roles import OWN

OURS = Tokenizer.train(["user\n\n\nassistant says hello\n\n" * 9], 300)  # It leaves some ids unused.
MARKERS = {
    "chatml": ["<|im_start|>", "<|im_end|>"],
    "llama": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    "gemma": ["<start_of_turn>", "<end_of_turn>"],
    "phi": ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"],
    "none": [],
}
TALK = conversation_of([Message("system", "Be brief."), Message("user", "Hi"), Message("assistant", "says hello")])


def definition_of(tokenizer, folder):
    tokenizer.save_for_library(folder / "saved.json")
    return json.loads((folder / "saved.json").read_text())


def from_elsewhere(folder, markers, special=True, **declared):
    definition = with_special(definition_of(OURS, folder), {marker: i for i, marker in enumerate(markers, 300)})
    for token in definition["added_tokens"]:
        token["special"] = special
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(declared))
    return Tokenizer.from_pretrained(folder)


@pytest.fixture(params=["ours", *MARKERS])
def tokenizer(request, tmp_path):
    return (OURS if request.param == "ours" else from_elsewhere(tmp_path, MARKERS[request.param])).with_roles()


def test_only_replies_and_their_ends_are_targets(tokenizer):
    greeted = (Message("assistant", "Unasked."), *TALK, Message("user", "Again"), Message("assistant", ""))
    ids, is_target = encode_conversation(tokenizer, greeted)
    end = tokenizer.special_ids[tokenizer.markup.end]
    assert ids[is_target].tolist() == [*tokenizer.encode("says hello"), end, end]
    assert tokenizer.bos_id not in ids
    ids, is_target = encode_conversation(tokenizer, TALK)
    assert encode_prompt(tokenizer, TALK[:2]) == ids[: is_target.argmax()].tolist()
    with pytest.raises(DataError, match="no whole turn"):
        decode_conversation(tokenizer, ids[:-2])


def test_the_template_gives_the_same_ids_and_no_text_spells_a_marker(tokenizer, tmp_path):
    definition = with_template_support(definition_of(tokenizer, tmp_path), tokenizer)
    library = tokenizers.Tokenizer.from_str(json.dumps(definition))
    library = library.compile() if hasattr(library, "compile") else library
    template = jinja2.sandbox.ImmutableSandboxedEnvironment().from_string(chat_template(tokenizer))
    rng, words = random.Random(0), [*tokenizer.special_ids, "\n", " ", "hello", "<", "\ufdd0", "{{ 1 }}", "記"]
    plain = encode_prompt(tokenizer, TALK)
    for _ in range(40):
        talk = tuple(Message(role, "".join(rng.choices(words, k=rng.randrange(6)))) for role, _ in TALK)
        text = template.render(messages=[m._asdict() for m in talk], bos_token="", add_generation_prompt=True)
        assert decode_conversation(tokenizer, encode_conversation(tokenizer, talk)[0]) == talk
        ids = encode_prompt(tokenizer, talk)
        assert list(library.encode(text, add_special_tokens=False).ids) == ids
        assert [i for i in ids if not tokenizer.pieces[i]] == [i for i in plain if not tokenizer.pieces[i]]


def test_markers_change_no_other_id_and_survive_storing(tokenizer, tmp_path):
    changed = [i for i, piece in enumerate(OURS.pieces) if tokenizer.pieces[i] != piece]
    assert changed == ([0xF5, 0xF6, 0xF7, 0xF8] if tokenizer.markup == OWN else [])
    assert tokenizer.bos_id == OURS.bos_id
    assert tokenizer.with_roles() is tokenizer
    tokenizer.save(tmp_path / "own.json")
    tokenizer.save_for_library(tmp_path / "library.json")
    copies = [Tokenizer.load(tmp_path / name) for name in ("own.json", "library.json")]
    for copy in (*copies, pickle.loads(pickle.dumps(tokenizer))):
        assert encode_prompt(copy, TALK) == encode_prompt(tokenizer, TALK)
        assert copy.spells_like(tokenizer)


@pytest.mark.parametrize("special", [True, False])
def test_a_tokenizer_keeps_its_own_markers(tmp_path, special):
    tokenizer = from_elsewhere(tmp_path, MARKERS["chatml"], special).with_roles()
    user, assistant, gap = map(OURS.encode, ("user\nHi", "assistant\n", "\n"))
    assert encode_prompt(tokenizer, TALK[1:2]) == [300, *user, 301, *gap, 300, *assistant]
    assert tokenizer.vocab_size == 302
    assert tokenizer.encode("<|im_end|>") == OURS.encode("<|im_end|>")


def test_a_marker_that_is_also_bos_is_not_used(tmp_path):
    tokenizer = from_elsewhere(tmp_path, MARKERS["chatml"], bos_token="<|im_start|>").with_roles()
    assert (tokenizer.bos_id, tokenizer.markup) == (300, OWN)


def test_a_stored_tokenizer_with_markers_opens_with_its_ids_and_digest():
    path = Path(__file__).with_name("stored") / "tokenizer-3.json"
    tokenizer = Tokenizer.load(path)
    assert tokenizer.digest == json.loads(path.read_text())["digest"]
    assert encode_prompt(tokenizer, TALK[:2]) == [0xF5, *b"Be brief.", 0xF8, 0xF6, *b"Hi", 0xF8, 0xF7]


def test_messages_as_other_tools_write_them():
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    given = [{"role": "Human", "content": parts, "name": "x"}, {"role": "gpt", "content": "\ud800"}]
    assert conversation_of(given) == (("user", "Hi"), ("assistant", "\ufffd"))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hello", "must be a list of messages"),
        ({"role": "user", "content": "Hello"}, "must be a list of messages"),
        ([], "no messages"),
        (["Hello"], "Message 1 must be an object"),
        ([{"content": "Hello"}], "Message 1 has no role"),
        ([*TALK, {"role": "tool", "content": "3"}], "Message 4 has the role 'tool'"),
        ([{"role": "user"}], "content of message 1 is nothing"),
        ([{"role": "user", "content": [{"type": "image"}]}], "content of message 1 is a value of type list"),
    ],
)
def test_a_malformed_conversation_is_refused(messages, cause):
    with pytest.raises(DataError, match=cause):
        conversation_of(messages)


def test_a_tokenizer_without_markers_says_how_to_get_them():
    with pytest.raises(DataError, match="Fine-tune"):
        encode_conversation(OURS, TALK)
