"""Imported float32 models against values from the official Mamba-3 modules (fixtures/README.md)."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hydra_jax
from hydra_jax.model.abstract import abstract_model
from hydra_jax.storage import model_folder
from hydra_jax.storage.mamba_ssm import to_state_dict

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(("name", "mixer_weights"), [("mamba3_siso", 8), ("mamba3_mimo", 11)])
def test_logits_loss_and_gradients_match_the_official_model(name, mixer_weights, tmp_path):
    expected = np.load(FIXTURES / name / "expected.npz")
    tokens = expected["tokens"]
    imports = []
    for left_out in ("*.bin", "*.safetensors"):
        source = shutil.copytree(FIXTURES / name, tmp_path / left_out[2:], ignore=shutil.ignore_patterns(left_out))
        imports.append(hydra_jax.import_checkpoint(source, source / "import"))
    assert len({(folder / "checksums.json").read_text() for folder in imports}) == 1
    stored = model_folder.read(imports[0])
    graph = abstract_model(stored).graph

    def loss_and_logits(weights):
        model = nnx.merge(graph, weights)
        features, _ = model.features(tokens, None)
        shares = jnp.full(tokens[:, 1:].shape, 1 / tokens[:, 1:].size)
        return model.loss(features[:, :-1], None, tokens[:, 1:], shares, chunk=100), model.logits(features, None)

    (loss, logits), gradients = jax.jit(jax.value_and_grad(loss_and_logits, has_aux=True))(stored.weights)

    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(loss, expected["loss"], rtol=1e-6)
    # The conversion only moves entries about, so it converts gradients too.
    found = to_state_dict(gradients, stored.model)
    wanted = {key.removeprefix("grad/"): expected[key] for key in expected if key.startswith("grad/")}
    errors = {key: float(np.abs(found[key] - value).max() / np.abs(value).max()) for key, value in wanted.items()}
    assert len(errors) == mixer_weights
    assert max(errors.values()) < 1e-4, errors
