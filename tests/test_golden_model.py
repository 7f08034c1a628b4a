"""The float32 model against values from the official Mamba-3 modules (fixtures/README.md)."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors.numpy import load_file

from hydra_jax import ModelConfig
from hydra_jax.formats.mamba_ssm import from_state_dict
from hydra_jax.model.language_model import outline

FOLDER = Path(__file__).parent / "fixtures" / "mamba3_siso"
CONFIG = ModelConfig(vocab_size=256, width=64, layers=2, mlp_width=128, tie_embeddings=True)


def test_logits_loss_and_gradients_match_the_official_model():
    tensors, expected = load_file(FOLDER / "model.safetensors"), np.load(FOLDER / "expected.npz")
    graph, shapes = outline(CONFIG)
    weights = from_state_dict(tensors, CONFIG)
    assert jax.tree.map(np.shape, weights) == jax.tree.map(np.shape, shapes)
    tokens = expected["tokens"]

    def loss_and_logits(weights):
        model = nnx.merge(graph, weights)
        features, _ = model.features(tokens, None)
        shares = jnp.full(tokens[:, 1:].shape, 1 / tokens[:, 1:].size)
        return model.loss(features[:, :-1], None, tokens[:, 1:], shares, chunk=100), model.logits(features, None)

    (loss, logits), gradients = jax.jit(jax.value_and_grad(loss_and_logits, has_aux=True))(weights)

    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(loss, expected["loss"], rtol=1e-6)
    # The conversion only moves entries about, so it converts gradients too.
    official = {name.removeprefix("grad/"): expected[name] for name in expected if name.startswith("grad/")}
    wanted = from_state_dict(tensors | official, CONFIG)["blocks"][0]["mixer"]
    found = gradients["blocks"][0]["mixer"]
    errors = jax.tree.map(lambda a, b: float(np.abs(a - b).max() / np.abs(b).max()), found, wanted)
    assert len(jax.tree.leaves(errors)) == len(official) == 8
    assert max(jax.tree.leaves(errors)) < 1e-4, errors
