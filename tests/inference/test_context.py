import base64
import copy
import dataclasses
import random
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest
import rustbpe
from flax import nnx

import hydra_jax
from hydra_jax import HydraError
from hydra_jax.data import Tokenizer
from hydra_jax.inference import context as context_module
from hydra_jax.inference import generation
from hydra_jax.inference.settling import MAX_TAIL, settle
from hydra_jax.model import LanguageModel
from hydra_jax.storage import sealed_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPORT = FIXTURES / "export_format_2" / "safetensors"
STORED = "the state carries 記憶 the state carries what each token leaves,\n\nand the state carr"
SAMPLED = {"max_tokens": 12, "temperature": 1.0, "seed": 3}  # Greedy text from random weights says little.
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
PARTS = ["the", " the", " of", "state", " ", "  ", "\n", "\n\n", "\r\n", "\t", "'s", "'", ".", "12", "記憶", "é", "🙂"]


@pytest.fixture(scope="module")
def model():
    return hydra_jax.load(EXPORT)


@pytest.fixture
def context(model):
    context = model.context()
    context.read(STORED)
    return context


@pytest.fixture
def saved(context, tmp_path):
    context.save(tmp_path / "saved")
    return tmp_path / "saved"


def next_logits(model, context):
    settled, tail = context._document
    whole = generation.extended(model.module, settled, model.tokenizer.encode(tail), model.tokenizer.bos_id)
    return step(model.module, whole)[0][0]


step = jax.jit(generation.step)


def assert_holds(model, context, text):
    """The context predicts what one pass over the text does."""
    ids = model.tokenizer.encode_documents([text])
    whole = model.logits([np.pad(ids, (0, 256 - len(ids)))])[0, len(ids) - 1]
    assert np.abs(jax.nn.softmax(next_logits(model, context)) - jax.nn.softmax(whole)).sum() / 2 < 1e-4


def changed(model):
    module = copy.deepcopy(model.module)
    module.embedding[...] = -module.embedding[...]
    return module


def library_tokenizer(text, pattern, folder):
    """A BPE that splits by other rules, run by the `tokenizers` library."""
    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(iter([text]), 329, pattern=pattern)
    tokens = [base64.b64encode(bytes(token)).decode() for token, _ in trainer.get_mergeable_ranks()]
    stored = {"format": 1, "kind": "tiktoken", "size": 330, "pattern": pattern, "tokens": tokens}
    Tokenizer(stored).save_for_library(folder / "tokenizer.json")
    return Tokenizer.load(folder / "tokenizer.json")


@pytest.mark.parametrize("pattern", [None, GPT2, r"[\s\S]+"], ids=["ours", "gpt2", "tokens span spaces"])
def test_text_that_comes_in_pieces_gets_the_ids_of_the_whole_and_a_bounded_tail(pattern, tmp_path):
    rng = random.Random(0)
    mixed = "".join(rng.choices(PARTS, k=2000))
    unbroken = ["".join(rng.choices(parts, k=600)) for parts in (["the", "state"], ["記憶", "🙂"], "12", " ", "\n")]
    tokenizer = library_tokenizer(mixed, pattern, tmp_path) if pattern else Tokenizer.train([mixed], 330)
    for text in [mixed, *unbroken, "a \ud83d\ude42 \ud83d" * 50]:
        for size in (1, 7, 300):
            ids, tail = [], ""
            for start in range(0, len(text), size):
                new, tail = settle(tokenizer, tail + text[start : start + size])
                ids += new
                assert len(tail) <= MAX_TAIL
            assert ids + tokenizer.encode(tail) == tokenizer.encode(text)


def test_tokens_longer_than_the_tail_lose_no_text():
    tokenizer, text = Tokenizer.train(["a" * 1024], 267), "a" * 2048
    ids, tail = settle(tokenizer, text)
    assert (tokenizer.decode(ids) + tail, len(tail)) == (text, MAX_TAIL)


def test_any_split_continues_as_the_whole_text_does(model):
    greedy, sampled = model.generate([STORED], 6)[0], model.generate([STORED], **SAMPLED)[0]
    for place in range(len(STORED) + 1):
        context = model.context()
        context.read(STORED[:place])
        twin = copy.copy(context)
        assert context.generate(STORED[place:], 6) == greedy
        assert twin.generate(STORED[place:], **SAMPLED) == sampled


def test_the_document_holds_the_prompts_and_the_returned_texts_through_saving(model, tmp_path):
    context, text = model.context(), ""
    for seed, prompt in enumerate(["", "the sta", "", "te carries ", " 記"]):
        options = SAMPLED | {"seed": seed, "max_tokens": 7}
        new = context.generate(prompt, **options)
        assert new == model.generate([text + prompt], **options)[0]
        text += prompt + new
        assert_holds(model, context, text)
        context.save(tmp_path / "new" / "context")
        context = model.context(tmp_path / "new" / "context")
    assert "\ufffd" in text  # Bytes that were no character are held as they were returned.


def test_nothing_past_a_stop_string_is_kept(model, context):
    whole = model.generate([STORED], **SAMPLED)[0]
    stop = whole[4:6]
    assert context.generate(**SAMPLED, stop=[stop]) == whole[: whole.index(stop)]
    assert context.generate(" the", 0) == ""
    assert_holds(model, context, STORED + whole[: whole.index(stop)] + " the")


def test_a_document_that_the_model_ends_goes_on(model, context):
    ids = [[model.tokenizer.bos_id, *model.tokenizer.encode(STORED)]]
    ends = (s for s in range(200) if ids[0][0] in model.generate_tokens(ids, 20, 100.0, seed=s)[0])
    text = context.generate("", 20, 100.0, seed=next(ends))
    assert_holds(model, context, STORED + text)


def test_attention_carries_on_too(model, tmp_path):
    config = dataclasses.replace(model.module.config, width=64, head_size=32, pattern="A", window=16)
    hybrid = dataclasses.replace(model, module=LanguageModel(config, rngs=nnx.Rngs(0)))
    context = hybrid.context()
    context.read(STORED[:45])
    context.save(tmp_path / "context")
    context = hybrid.context(tmp_path / "context")
    context.read(STORED[45:])
    assert_holds(hybrid, context, STORED)


def test_a_turn_reads_only_its_own_tokens_in_pieces_of_fixed_sizes(model, monkeypatch):
    context, sizes, read = model.context(), [], generation._read
    monkeypatch.setattr(generation, "_read", lambda *args: sizes.append(args[2].size) or read(*args))
    turns = []
    for _ in range(8):
        context.read(STORED * 3)
        turns.append(sum(sizes) - sum(turns))
    assert set(turns[1:]) == {len(model.tokenizer.encode(STORED * 6)) - len(model.tokenizer.encode(STORED * 3))}
    assert set(sizes) <= {1, 8, 64}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": ["a"]}, "prompt must be one string"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"stop": "."}, "list of strings"),
        ({"stop": [""]}, "must not be empty"),
    ],
)
def test_a_bad_argument_changes_nothing(model, context, options, cause):
    with pytest.raises(HydraError, match=cause):
        context.generate(**{"prompt": STORED} | options)
    with pytest.raises(HydraError, match="text must be one string"):
        context.read(b"bytes")
    assert_holds(model, context, STORED)


def test_an_interrupt_after_any_program_changes_nothing(model, context, monkeypatch):
    calls, limit = [], 0

    def interrupted(program):
        def run(*args):
            result = program(*args)  # Its operands are donated by now.
            calls.append(program)
            if len(calls) == limit:
                raise KeyboardInterrupt
            return result

        return run

    expected = model.generate([STORED * 2], **SAMPLED)[0]
    for name in ("_read", "_decode"):
        monkeypatch.setattr(generation, name, interrupted(getattr(generation, name)))
    copy.copy(context).generate(STORED, **SAMPLED)
    for limit in range(1, len(calls) + 1):  # noqa: B007
        calls.clear()
        with pytest.raises(KeyboardInterrupt):
            context.generate(STORED, **SAMPLED)
    assert context.generate(STORED, **SAMPLED) == expected


@pytest.mark.parametrize("in_place", [False, True])
def test_a_context_uses_the_module_as_it_is_at_each_call(model, in_place):
    own = dataclasses.replace(model, module=copy.deepcopy(model.module))
    context = own.context()
    if in_place:
        own.module.embedding[...] = -own.module.embedding[...]
    else:
        own.module = changed(model)
    context.read(STORED)
    assert_holds(own, context, STORED)


def test_contexts_share_one_pass_over_the_weights_and_free_it(model, monkeypatch, tmp_path):
    passes = []
    for name in ("narrowed", "weights_of"):
        real = getattr(context_module, name)
        monkeypatch.setattr(context_module, name, lambda *args, n=name, f=real: passes.append(n) or f(*args))
    own = dataclasses.replace(model)
    contexts = [own.context(), own.context()]
    for index in (0, 1, 0):
        contexts[index].generate(STORED, 2)
        contexts[index].save(tmp_path / "context")
    assert passes == ["narrowed", "weights_of"]
    held = weakref.ref(contexts[0]._held)
    contexts.clear()
    assert held() is None


def test_the_stored_context_opens(model):
    context = model.context(FIXTURES / "context_format_1.safetensors")
    assert_holds(model, context, STORED)
    assert context.generate("ies", **SAMPLED) == model.generate([STORED + "ies"], **SAMPLED)[0]


def test_a_bfloat16_state_comes_back_bit_for_bit(tmp_path):
    narrow = hydra_jax.load(EXPORT, "bfloat16")
    context = narrow.context()
    context.read(STORED[:26])
    context.save(tmp_path / "first")
    narrow.context(tmp_path / "first").save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert sealed_file.CONTEXT.read(tmp_path / "second")[1]["state.pointer.keys"].any()


def test_only_the_same_weights_codes_tokenizer_and_dtype_open_a_context(model, saved):
    recoded, taught = copy.deepcopy(model.module), copy.deepcopy(model.module)
    recoded.codes = nnx.data(recoded.codes[::-1])
    for other, cause in [
        (dataclasses.replace(model, module=changed(model)), "another model: it differs in its weights"),
        (dataclasses.replace(model, module=recoded), "another model: it differs in its weights"),
        (dataclasses.replace(model, tokenizer=Tokenizer.train(["a"], 257)), "differs in its tokenizer"),
        (hydra_jax.load(EXPORT, "bfloat16"), "saved in float32"),
        (dataclasses.replace(model, tokenizer=None), "no tokenizer"),
    ]:
        with pytest.raises(HydraError, match=cause):
            other.context(saved)
    taught.notes = nnx.data(np.ones(3))
    for same in (hydra_jax.load(EXPORT.with_name("nf12")), dataclasses.replace(model, module=taught)):
        assert_holds(model, same.context(saved), STORED)


def test_a_state_of_another_shape_is_refused(model, saved):
    header, tensors = sealed_file.CONTEXT.read(saved)
    sealed_file.CONTEXT.write(saved, header, tensors | {"state.seen": np.zeros(2, np.int32)})
    with pytest.raises(HydraError, match="differs in its state"):
        model.context(saved)


def test_a_damaged_file_is_refused(saved):
    whole = saved.read_bytes()
    header = whole.index(b'{"format"')
    places = [*range(0, 1500, 13), *range(header, header + 300, 3), *range(0, len(whole), 997), len(whole) - 1]
    flipped = (whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in places)
    for content in [b"", whole[:100], whole[:-1], whole + b"\0", (EXPORT / "model.safetensors").read_bytes(), *flipped]:
        saved.write_bytes(content)
        with pytest.raises(HydraError, match="cut short, altered or not a context"):
            sealed_file.CONTEXT.read(saved)


def test_a_newer_file_and_a_wrong_path_are_named(model, context, saved, tmp_path):
    saved.write_bytes(saved.read_bytes().replace(b'"format": 1', b'"format": 2'))
    for call, path, cause in [
        (model.context, saved, "format version 2"),
        (model.context, tmp_path, "is a folder"),
        (model.context, tmp_path / "missing", "No such file"),
        (model.context, 3, "Expected the path"),
        (context.save, tmp_path, "is a folder"),
        (context.save, saved / "below", "Cannot write the context"),
    ]:
        with pytest.raises(HydraError, match=cause):
            call(path)


def test_a_failed_save_keeps_the_old_file(context, saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    context.read(STORED)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(HydraError, match="No space left"):
        context.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])
