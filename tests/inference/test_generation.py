import copy
import dataclasses
import itertools
import random
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from micro_run import MICRO_HTM, MICRO_MODEL

import hydra_jax
from hydra_jax import HydraError
from hydra_jax.cli import main
from hydra_jax.data import Tokenizer
from hydra_jax.inference import generation
from hydra_jax.inference.continuation import continuations
from hydra_jax.inference.sampling import Sampler, gumbel_rows
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.model import LanguageModel, decoding
from hydra_jax.model.roles import narrowed
from hydra_jax.runtime.compilation import REPEATABLE

PROMPT = "the state carries what each"


@pytest.fixture(scope="module")
def model(finished_run):
    return hydra_jax.load(finished_run[0].out)


@pytest.fixture(scope="module")
def bytewise():
    """A tokenizer whose ids are the bytes, and then BOS."""
    return Tokenizer.train(["a"], 257)


@jax.jit(compiler_options=generation.DECODING)
def stepped_logits(module, context, tokens, bos):
    """The logits after the context's newest token, and after each of `tokens` but the last."""
    module = decoding.prepared(module, len(tokens))

    def advance(context, token):
        logits, state = generation.step(module, context)
        return generation.Context(token, token == bos, state), logits

    return jax.lax.scan(advance, context, tokens.T)[1].swapaxes(0, 1)


def distances(module, tokens, bos, lengths, steps):
    """The total variation from one whole pass, after a prefill of each row's own length and at each step from there."""
    whole = np.asarray(jax.jit(LanguageModel.__call__, compiler_options=REPEATABLE)(module, tokens, tokens == bos))
    spans = [(row, slice(length - 1, length - 1 + steps)) for row, length in enumerate(lengths)]
    narrow = narrowed(module, module.dtype)
    context = generation.prefill(narrow, [row[:length] for row, length in zip(tokens, lengths, strict=True)], bos)
    stepped = stepped_logits(narrow, context, np.stack([tokens[:, 1:][span] for span in spans]), bos)
    return np.abs(jax.nn.softmax(stepped) - jax.nn.softmax(np.stack([whole[span] for span in spans]))).sum(-1) / 2


def repetitive(rows, length, bos):
    """Rows that repeat, so that the memory votes, with documents that start in a prefill and among the steps."""
    tokens = np.tile(np.random.default_rng(0).integers(0, 256, (rows, 23), np.int32), length // 23 + 1)[:, :length]
    tokens[0, 30] = tokens[1, 50] = bos
    return tokens


def test_stepping_prefilling_in_pieces_and_one_whole_pass_agree(model, monkeypatch):
    monkeypatch.setattr(generation, "PIECES", (64,))
    bos = model.tokenizer.bos_id
    assert distances(model.module, repetitive(4, 200, bos), bos, [1, 65, 66, 160], 40).max() < 1e-4


def random_bfloat16_model(backend):
    config = dataclasses.replace(MICRO_MODEL, width=128, layers=2, head_size=64, state_size=128)
    module = LanguageModel(config, MICRO_HTM, dtype="bfloat16", backend=backend, rngs=nnx.Rngs(0))
    module.codes = nnx.data(jax.random.randint(jax.random.key(0), (288, 8), 0, 32).astype(jnp.uint8))
    return module


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["xla", "triton", "pallas"])
def test_they_agree_on_every_backend_of_a_gpu(backend):
    with jax.default_device(jax.devices("cpu")[0]):  # A GPU would compile a kernel for each initialiser.
        module = random_bfloat16_model(backend)
    module = jax.device_put(module, jax.devices()[0])
    # Two pieces of 1,024 tokens share a program.
    assert distances(module, repetitive(4, 1401, 287), 287, [1, 65, 1025, 1300], 100).max() < 1e-2


def test_only_the_matrices_are_narrowed():
    module = nnx.eval_shape(lambda: random_bfloat16_model("auto"))
    leaves = jax.tree.leaves_with_path(jax.eval_shape(lambda module: narrowed(module, module.dtype), module))
    narrow = [jax.tree_util.keystr(path) for path, leaf in leaves if leaf.dtype == jnp.bfloat16]
    assert len(narrow) == 2 + 2 * 4  # The embedding and the head, and each block's four.
    assert not re.search("bias|norm|readout", "".join(narrow))


def test_a_prompt_gives_the_same_greedy_tokens_alone_as_in_a_batch_of_other_lengths(model):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(0, 288, length).tolist() for length in (1, 2, 23, 65)]
    assert model.generate_tokens(prompts, 20) == [model.generate_tokens([prompt], 20)[0] for prompt in prompts]


def test_a_rows_noise_is_that_of_one_draw_for_all_rows():
    key, rows = jax.random.key(3), np.int32([40, 0, 7, 7])
    np.testing.assert_array_equal(gumbel_rows(key, rows, 288), jax.random.gumbel(key, (41, 288))[rows])
    near, far = gumbel_rows(key, np.int32([1, 1 + 2**24]), 256)  # Their flat indices differ by 2**32.
    assert (near != far).all()


def test_prompts_give_the_same_samples_in_several_batches_as_in_one(model, monkeypatch):
    texts = ["the", PROMPT, "the", "the"]
    prompts = [model.tokenizer.encode_documents([text]) for text in texts]
    sampler, bos = Sampler.checked(288, 3.0, None, 1.0, 5), model.tokenizer.bos_id
    (whole,) = generation.generate(model.module, prompts, 12, sampler, bos=bos)
    monkeypatch.setattr(generation, "batches", lambda *_: [[2], [1, 3, 3, 3], [0]])  # Other tests compile these.
    assert model.generate_tokens(prompts, 12, 3.0, seed=5) == whole.tolist()
    wanted = [model.tokenizer.decode(itertools.takewhile(bos.__ne__, ids)) for ids in whole.tolist()]
    assert model.generate(texts, 12, 3.0, seed=5) == wanted
    assert len({wanted[0], wanted[2], wanted[3]}) > 1


@pytest.mark.parametrize(
    "lengths",
    [[5] * 1000 + [50_000], [1] * 5000, [3000] * 300, list(range(1, 9000, 7)), [2**n for n in range(20)], [9, 10**6]],
)
def test_batches_are_bounded_and_their_work_follows_the_prompts(lengths):
    batches = list(generation.batches([range(length) for length in lengths]))
    assert sorted(row for batch in batches for row in set(batch)) == list(range(len(lengths)))
    shapes = [(len(batch), max(lengths[row] for row in batch)) for batch in batches]
    assert all(rows <= 128 and rows * min(longest, 1024) <= 2**16 and rows.bit_count() == 1 for rows, longest in shapes)
    assert sum(rows * longest for rows, longest in shapes) < 2 * sum(lengths)
    assert len(batches) <= len(lengths) / 64 + 10


def test_blocks_do_not_change_the_samples(model):
    prompts, sampler = [np.int32([5])], Sampler.checked(288, 2.0, None, 1.0, 3)
    short, long = (list(generation.generate(model.module, prompts, 150, sampler, bos=287, block=n)) for n in (7, 128))
    assert [block.shape[1] for block in long] == [128, 22]
    np.testing.assert_array_equal(np.hstack(short), np.hstack(long))


def test_the_loop_stops_when_the_last_row_ends(model):
    prompts, sampler = [np.int32([5])] * 4, Sampler.checked(288, 1.0, None, 1.0, 0)
    ids = np.hstack(list(generation.generate(model.module, prompts, 100, sampler, bos=287)))
    end = max(set.intersection(*map(set, ids.tolist())))
    (early,) = generation.generate(model.module, prompts, 10**9, sampler, bos=287, ends=(-1, end))
    np.testing.assert_array_equal(early, ids[:, : (ids == end).argmax(axis=1).max() + 1])


def test_new_lengths_and_settings_compile_nothing(model, caplog):
    model.generate([PROMPT])
    with jax.log_compiles():
        model.generate([""], 200, 0.5, seed=np.int64(4))
        model.generate_tokens([[7] * 60], np.int32(3), np.float32(2))
        list(model.stream("the", 20, 1, stop=["x"]))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "wanted"),
    [
        (1, None, 1, [1, 4, 2, 3]),
        (0.5, None, 1, [1, 16, 4, 9]),
        (1e300, None, 1, [1, 1, 1, 1]),
        (1e-300, None, 1, [0, 1, 0, 0]),
        (0, 3, 0.9, [0, 1, 0, 0]),
        (1, 2, 1, [0, 4, 0, 3]),
        (1, 10**12, 0.75, [0, 4, 2, 3]),
        (1, None, 0.65, [0, 4, 0, 3]),
        (1, None, 1e-50, [0, 1, 0, 0]),
        (0.5, None, 0.75, [0, 16, 0, 9]),  # Top-p comes after the temperature,
        (1, 3, 0.75, [0, 4, 0, 3]),  # and after top-k.
    ],
)
def test_the_sampler_draws_from_the_distribution_that_its_settings_leave(temperature, top_k, top_p, wanted):
    logits = np.tile(np.log(np.float32([1, 4, 2, 3, 1000])), (20_000, 1))  # The last id is not in the vocabulary.
    picks = jax.jit(Sampler.pick)(Sampler.checked(4, temperature, top_k, top_p, 0), logits, 0)
    shares = np.bincount(picks, minlength=4) / len(picks)
    np.testing.assert_array_equal(shares > 0, np.array(wanted) > 0)
    np.testing.assert_allclose(shares, np.divide(wanted, sum(wanted)), atol=0.015)


def test_text_has_no_id_past_a_smaller_tokenizer(model, bytewise):
    padded = TrainedModel(model.module, bytewise, model.length)
    assert max(padded.generate_tokens([[256]], 50, 1.0)[0]) > 256
    assert padded.generate([""], 50, 1.0)[0]  # Decoding such an id would raise.


def test_text_is_the_same_however_its_bytes_arrive(bytewise):
    """It is held to a search that grows the whole text by a character at a time."""
    rng = random.Random(0)
    letters = [b"a", b"b", "é".encode(), "記".encode(), "🙂".encode(), b"\xf0\x9f"]
    for _ in range(2000):
        ids = list(b"".join(rng.choices(letters, k=rng.randrange(12))))
        ids.insert(rng.randrange(len(ids) + 1), rng.choice([256, 97, 97]))
        stop = ["".join(rng.choices("aab記🙂", k=rng.randint(1, 4))) for _ in range(rng.randrange(4))]
        whole = bytewise.decode(itertools.takewhile(lambda token: token != 256, ids))
        prefixes = (whole[:size] for size in range(len(whole) + 1))
        cuts = (text[: -len(s)] for text in prefixes for s in sorted(stop, key=len, reverse=True) if text.endswith(s))
        blocks = np.array_split(np.int32([ids]), rng.randint(1, len(ids)), axis=1)
        assert "".join(piece for (piece,) in continuations(blocks, 1, bytewise, stop)) == next(cuts, whole)


def test_text_waits_only_for_a_characters_end_or_a_possible_stop(bytewise):
    blocks = iter(np.int32(list("aé<e<end>z".encode())).reshape(-1, 1, 1))
    pieces = [piece for (piece,) in continuations(blocks, 1, bytewise, ["<end>"])]
    assert pieces == ["a", "", "é", "", "", "<e", "", "", "", ""]
    assert next(blocks) == ord("z")


def test_a_text_ends_at_the_end_of_text_token_of_a_tokenizer_from_elsewhere(model):
    (ids,) = model.generate_tokens([[model.tokenizer.bos_id, *model.tokenizer.encode(PROMPT)]], 12)
    other = copy.copy(model.tokenizer)
    other.eos_id = ids[4]
    wanted = other.decode(ids[: ids.index(ids[4])])
    assert wanted != model.generate([PROMPT], 12)[0]
    assert TrainedModel(model.module, other, model.length).generate([PROMPT], 12) == [wanted]


def test_a_text_ends_at_bos_and_the_device_stops_there(model):
    """Any token that the model does write can play BOS."""
    other = copy.copy(model.tokenizer)
    (ids,) = model.generate_tokens([[other.bos_id, *other.encode(PROMPT)]], 12)
    other.bos_id = next(token for token in ids[2:] if token not in other.encode(PROMPT))
    ending = TrainedModel(model.module, other, model.length)
    (ids,) = ending.generate_tokens([[other.bos_id, *other.encode(PROMPT)]], 12)
    assert other.eos_id not in ids
    assert ending.generate([PROMPT], 10**9) == [other.decode(ids[: ids.index(other.bos_id)])]


def test_each_row_ends_at_its_own_stop(model):
    prompts = [PROMPT, "the state", "what each token", "wrote and slowly"]
    stop = ["ote a", "naï", "each"]
    whole = model.generate(prompts, 40)
    wanted = [re.split("|".join(stop), text)[0] for text in whole]
    assert wanted != whole
    assert model.generate(prompts, 40, stop=stop) == wanted


def test_a_stream_is_lazy_and_adds_up_to_the_whole_text(model):
    assert next(model.stream(PROMPT, 10**9)).startswith(" token")
    pieces = list(model.stream(PROMPT, 60, 5.0))
    assert len(pieces) > 1
    assert "".join(pieces) == model.generate([PROMPT], 60, 5.0)[0]


def test_the_command_takes_every_setting(model, finished_run, capsys):
    settings = {"max_tokens": 40, "temperature": 5.0, "top_k": 30, "top_p": 0.8, "seed": 2}
    (text,) = model.generate([PROMPT], **settings)
    for name, other in (("top_k", None), ("top_p", 1.0), ("seed", 0)):
        assert model.generate([PROMPT], **settings | {name: other})[0][:20] != text[:20]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += ["--prompt", PROMPT, f"--stop={text[20:40]}", "--stop", "never seen"]
    assert main(["generate", "--checkpoint", finished_run[0].out, *flags]) == 0
    assert capsys.readouterr().out == text[:20] + "\n"


@pytest.mark.parametrize(("terminal", "wanted"), [(True, "a\\x1b[2J\n\tb\n"), (False, "a\x1b[2J\n\tb\n")])
def test_the_command_spells_out_control_codes_only_in_a_terminal(finished_run, capsys, monkeypatch, terminal, wanted):
    monkeypatch.setattr(TrainedModel, "stream", lambda *_, **__: ["a\x1b", "[2J\n\tb"])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert main(["generate", "--checkpoint", finished_run[0].out]) == 0
    assert capsys.readouterr().out == wanted


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_k": 0}, "top_k must be an integer, one or more"),
        ({"top_k": 0.5}, "top_k must be an integer"),
        ({"top_p": 0}, "top_p must be a number above 0"),
        ({"top_p": 90}, "top_p .* at most 1"),
        ({"top_p": float("nan")}, "top_p"),
        ({"stop": "\n"}, "stop must be a list of strings. Put the one string in a list"),
        ({"stop": None}, "stop must be a list of strings, not None"),
        ({"stop": [13]}, "item 0 is of type int"),
        ({"stop": [""]}, "must not be empty"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"prompt": ["text"]}, "prompt must be one string"),
    ],
)
def test_a_stream_names_bad_input_before_it_is_read(model, settings, message):
    with pytest.raises(HydraError, match=message):
        model.stream(**{"prompt": "text"} | settings)
