"""The transformers export. What needs PyTorch is in in_torch.py, which runs in the environment of `make test`."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from format_cases import EXPORTS, FIXTURES, assert_same_weights, change_json
from micro_run import MICRO_HTM, MICRO_MODEL, WORDS

import hydra_jax
from benchmarks.hub_stand_in import StandIn
from hydra_jax import HydraError, MemoryConfig
from hydra_jax.config.memory import HTM_ONLY
from hydra_jax.data import Tokenizer
from hydra_jax.data.chat import conversation_of, encode_prompt
from hydra_jax.htm.branch import empty_regions
from hydra_jax.model.abstract import Shape, abstract_model
from hydra_jax.storage import model_folder, transformers_folder, transformers_layout
from hydra_jax.storage.model_folder import StoredModel, TaughtMemory
from pallas_kernels.temporal_memory import reference

IN_TORCH = Path(__file__).with_name("in_torch.py")
TORCH = os.environ.get("HYDRA_TORCH", "")
needs_torch = pytest.mark.skipif(not TORCH, reason="needs HYDRA_TORCH, an environment that `make test` sets up")

# Each window and memory is far smaller than the text, and the few columns make contexts overlap in part.
SHAPES = {
    "siso": Shape(
        dataclasses.replace(MICRO_MODEL, vocab_size=320, width=18, head_size=12),
        dataclasses.replace(MICRO_HTM, pooler=dataclasses.replace(MICRO_HTM.pooler, columns=3)),
        MemoryConfig(table_rows=96, pointer_window=24, capacity=60),
    ),
    "mimo": Shape(
        dataclasses.replace(
            MICRO_MODEL, head_size=8, rank=2, groups=2, decay="softplus", output_norm=True, mlp_width=0, rope_fraction=1
        )
    ),
    "hybrid": Shape(
        dataclasses.replace(MICRO_MODEL, layers=5, pattern="AAMAA", window=20, head_size=8, tie_embeddings=True),
        memories=dataclasses.replace(HTM_ONLY, shortcuts=True, tables=True, table_rows=50),
    ),
}
TEXT, SPELT = " The naïve state ,\r\n\t記憶  123 's", "a <|bos|> and <|turn:end|>"
MESSAGES = [{"role": role, "content": text} for role, text in (("system", TEXT), ("user", SPELT))]


def random_model(shape, tokenizer, rng):
    """Every weight is far from zero, so that every part counts."""

    def draw(keys, like):
        scale = like.shape[0] ** -0.5 if keys[-1].key == "kernel" else 0.5
        return rng.normal(0.5 * (like.ndim == 1), scale, like.shape).astype(np.float32)

    weights, codes = jax.tree.map_with_path(draw, abstract_model(shape).shapes), None
    if shape.branch is not None:
        codes = rng.integers(3, size=(shape.model.vocab_size, 8), dtype=np.uint8)
        weights["readout"]["gate_signals"][0] = weights["long_readout"]["gate_signals"][0] = -3.5
    return StoredModel(shape.model, shape.branch, weights, codes, tokenizer, 32, memories=shape.memories)


def phrases(rng, count):
    """Runs of words in order, so that contexts of every length come again, with more than one successor."""
    starts = rng.integers(len(WORDS), size=count)
    return " ".join(WORDS[(start + i) % len(WORDS)] for start in starts for i in range(rng.integers(1, 7)))


def noisy_cycle(config):
    """Tokens with similar columns, at random and then in repeated pairs, so that segments tie and adapt."""
    rng = np.random.default_rng(0)
    near = np.where(rng.random((16, 8)) < 0.15, rng.integers(3, size=(16, 8)), np.arange(16)[:, None] % 2)
    mixed = rng.integers(16, size=300)
    codes = np.vstack([near, np.where(rng.random((16, 8)) < 0.35, rng.integers(3, size=(16, 8)), near)])
    pairs = 2 * np.repeat(rng.integers(8, 16, size=(50, 2)), rng.integers(1, 9, size=50), 0) + [0, 1]
    tokens = np.concatenate([mixed, pairs.ravel()])[None]
    _, activity = reference.temporal_memory(empty_regions(config, 1), codes[tokens], tokens, tokens < 0, config.rule)
    return codes, tokens, activity.levels, activity.anomaly


def mean_loss(model, tokens, bos):
    logits = model(tokens, tokens == bos)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean(), logits


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """A folder with an export of each shape, and the models that they came from."""
    folder, rng, models = tmp_path_factory.mktemp("transformers"), np.random.default_rng(0), {}
    plain = Tokenizer.load(EXPORTS / "nf12" / "hydra_tokenizer.json")
    tokenizers = {
        "siso": plain.with_roles(),
        "mimo": None,
        "hybrid": Tokenizer.load(EXPORTS / "nf12" / "tokenizer.json"),
    }
    for name, shape in SHAPES.items():
        model_folder.write(random_model(shape, tokenizers[name], rng), folder / f"our-{name}", "float32")
        models[name], memory = hydra_jax.load(folder / f"our-{name}"), None
        if shape.branch is not None:
            models[name].remember([phrases(rng, 20)], capacity=600)
            models[name].save_memory(memory := folder / "memory")
        hydra_jax.export(folder / f"our-{name}", folder / name, "transformers", memory=memory)
    return folder, models


@pytest.fixture(scope="module")
def outcomes(exports):
    (folder, models), rng = exports, np.random.default_rng(1)
    siso = models["siso"]
    tokens = np.array([siso.tokenizer.encode_documents([phrases(rng, 100)])[:290] for _ in range(2)], np.int64)
    tokens[1, [128, 150, 151]] = siso.tokenizer.bos_id
    gradients, logits = nnx.jit(nnx.grad(mean_loss, has_aux=True))(siso.module, tokens, siso.tokenizer.bos_id)
    for name, model in models.items():
        np.savez(folder / f"{name}.npz", tokens, logits if model is siso else model.logits(tokens))
    np.savez(folder / "htm.npz", *noisy_cycle(SHAPES["siso"].branch))
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(gradients))
    named = {jax.tree_util.keystr(keys, simple=True, separator="."): leaf for keys, leaf in leaves}
    np.savez(folder / "gradients.npz", **transformers_layout.to_state_dict(named))

    def ids(tokenizer):
        chats = tokenizer.markup is not None
        return {
            "text": tokenizer.encode_documents([TEXT]).tolist(),
            "spelt": tokenizer.encode_documents([SPELT]).tolist(),
            "end": tokenizer.special_ids[tokenizer.markup.end] if chats else tokenizer.eos_id,
            "chat": [tokenizer.bos_id, *encode_prompt(tokenizer, conversation_of(MESSAGES))] if chats else None,
        }

    ours = {"text": TEXT, "spelt": SPELT, "messages": MESSAGES}
    ours["tokenizers"] = {name: ids(models[name].tokenizer) for name in ("siso", "hybrid")}
    (folder / "ours.json").write_text(json.dumps(ours))
    with StandIn() as hub:
        hub.publish("owner/hybrid", {file.name: file for file in (folder / "hybrid").iterdir()})
        settings = {"HF_HOME": str(folder / "hub"), "HF_ENDPOINT": hub.endpoint, "HF_HUB_DISABLE_XET": "1"}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        subprocess.run([f"{TORCH}/bin/python", IN_TORCH], cwd=folder, env=settings, check=True)
    return json.loads((folder / "outcomes.json").read_text())


@needs_torch
@pytest.mark.parametrize("check", re.findall(r"^def check_(\w+)", IN_TORCH.read_text(), re.MULTILINE))
def test_in_torch(outcomes, check):
    if failure := outcomes[f"check_{check}"]:
        pytest.fail(failure, pytrace=False)


def assert_same_model(found, wanted):
    assert_same_weights((found.weights, found.codes), (wanted.weights, wanted.codes))
    assert (found.model, found.branch, found.memories) == (wanted.model, wanted.branch, wanted.memories)


@needs_torch
def test_we_open_what_save_pretrained_wrote(exports, outcomes):
    folder, models = exports
    assert not (folder / "saved" / "model.safetensors").exists()
    saved = model_folder.read(folder / "saved")
    assert_same_model(saved, model_folder.read(folder / "our-siso"))
    np.testing.assert_array_equal(saved.taught.cells, models["siso"].module.taught)
    assert saved.tokenizer.spells_like(models["siso"].tokenizer)
    assert saved.tokenizer.markup == models["siso"].tokenizer.markup
    assert saved.tokenizer.eos_id == models["siso"].tokenizer.eos_id


def test_a_chat_models_library_tokenizer_ends_a_text_where_ours_does(exports):
    folder, models = exports
    ours, found = models["siso"].tokenizer, Tokenizer.from_pretrained(folder / "siso")
    assert found.eos_id == ours.eos_id != ours.special_ids[ours.markup.end]


def test_we_open_an_export_with_all_that_it_holds(exports):
    folder, models = exports
    for name in SHAPES:
        assert_same_model(model_folder.read(folder / name), model_folder.read(folder / f"our-{name}"))
    opened = hydra_jax.load(folder / "siso")
    assert (opened.taught, opened.tokenizer.digest) == (models["siso"].taught, models["siso"].tokenizer.digest)
    np.testing.assert_array_equal(opened.module.taught, models["siso"].module.taught)


def test_generation_stops_at_any_role_marker_as_our_chat_does(exports):
    folder, models = exports
    tokenizer, settings = models["siso"].tokenizer, json.loads((folder / "siso/generation_config.json").read_text())
    assert sorted(settings["eos_token_id"]) == [0xF5, 0xF6, 0xF7, 0xF8, tokenizer.bos_id]


def test_a_taught_memory_with_no_bucket_is_left_out(exports, tmp_path):
    stored = model_folder.read(exports[0] / "siso")
    empty = dataclasses.replace(stored, taught=TaughtMemory(np.zeros_like(stored.taught.cells), 1))
    transformers_folder.write(empty, tmp_path / "out", "float32")
    assert model_folder.read(tmp_path / "out").taught is None


def test_format_1_opens():
    stored, taught = FIXTURES / "transformers_format_1", FIXTURES / "long_term_format_1" / "memory.safetensors"
    source = FIXTURES / "export_format_3" / "safetensors"
    found = model_folder.read(stored)
    assert_same_model(found, model_folder.read(source))
    np.testing.assert_array_equal(found.taught.cells, hydra_jax.load(source, memory=taught).module.taught)


def test_a_taught_memory_goes_only_where_it_fits(exports, tmp_path, caplog):
    folder, _ = exports
    for source, options, message in [
        (folder / "our-siso", {"format": "nf12"}, "Only --format transformers"),
        (folder / "our-siso", {"no_htm": True}, "Leave out --no-htm"),
        (FIXTURES / "export_format_3" / "nf12", {}, "made for another"),
    ]:
        with pytest.raises(HydraError, match=message):
            hydra_jax.export(source, tmp_path / "out", **{"format": "transformers"} | options, memory=folder / "memory")
    assert not any(tmp_path.iterdir())
    assert "taught text" in (folder / "siso" / "README.md").read_text()
    assert "taught text" not in (hydra_jax.export(folder / "siso", tmp_path / "out") / "README.md").read_text()
    assert "taught memory is left out" in caplog.text


def test_a_mixer_of_ones_own_is_refused(tmp_path):
    with pytest.raises(HydraError, match="no PyTorch code"):
        hydra_jax.export(EXPORTS / "import", tmp_path / "out", "transformers", mixer=nnx.Linear)


def test_a_damaged_or_newer_export_is_refused_by_name(exports, tmp_path):
    export = shutil.copytree(exports[0] / "mimo", tmp_path / "export")
    change_json(export / "config.json", layers=2)
    with pytest.raises(HydraError, match=r"config\.json does not match"):
        hydra_jax.load(export)
    (export / "checksums.json").unlink()
    with pytest.raises(HydraError, match=r"blocks\.1\..* is missing"):
        hydra_jax.load(export)
    (export / "model.safetensors").unlink()
    with pytest.raises(HydraError, match=r"lacks its model\.safetensors"):
        hydra_jax.load(export)
    change_json(export / "config.json", hydra_format=transformers_layout.FORMAT + 1)
    with pytest.raises(HydraError, match="Upgrade hydra-jax"):
        hydra_jax.load(export)
