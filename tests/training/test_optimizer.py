import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from micro_run import MICRO_MODEL

from hydra_jax import OptimizerConfig, preset
from hydra_jax.model import Role
from hydra_jax.model.abstract import Shape, abstract_model, weights_of
from hydra_jax.model.roles import roles_of, weight
from hydra_jax.training.optimizer import GROUPS, make_optimizer, orthogonalize, schedule


def random_like(shapes, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f4"), shapes)


def groups(model):
    return jax.tree.map(GROUPS.get, abstract_model(Shape(model)).roles)


def test_only_hidden_matrices_go_to_muon():
    found = groups(MICRO_MODEL)
    named = {jax.tree_util.keystr(p, simple=True, separator="."): role for p, role in jax.tree.leaves_with_path(found)}
    hidden = ("mixer.in_proj", "mixer.out_proj", "mlp.up", "mlp.down")
    wanted = {f"blocks.0.{name}.kernel": "hidden" for name in hidden} | {"embedding": "embedding", "head": "head"}
    assert {name: role for name, role in named.items() if role != "other"} == wanted
    assert groups(dataclasses.replace(MICRO_MODEL, tie_embeddings=True))["embedding"] == "head"


def test_a_weights_update_follows_its_role_and_not_its_name():
    config, roles = preset("tiny", optimizer=OptimizerConfig(name="muon")), list(Role)
    values, gradient = (random_like(np.empty((8, 24)), seed) for seed in (0, 1))

    def updates_by_role(names):
        module = nnx.Dict({name: weight(values, role) for name, role in zip(names, roles, strict=True)})
        optimizer, weights = make_optimizer(config, roles_of(module)), weights_of(module)
        updates, _ = jax.jit(optimizer.update)(dict.fromkeys(names, gradient), optimizer.init(weights), weights)
        return {role: np.asarray(updates[name]) for name, role in zip(names, roles, strict=True)}

    found = updates_by_role(["embedding", "head", "scale", "kernel", "vectors"])
    np.testing.assert_equal(found, updates_by_role(["vectors", "embedding", "head", "scale", "kernel"]))
    options, sign = config.optimizer, np.sign(gradient)  # Adam's first direction is the gradient's sign.
    rate, decay = options.learning_rate, options.weight_decay * values
    np.testing.assert_allclose(found[Role.EMBEDDING], -options.embedding_learning_rate * sign, atol=1e-5)
    np.testing.assert_allclose(found[Role.HEAD], -rate * (sign + decay), atol=1e-6)
    np.testing.assert_allclose(found[Role.SCALAR], -options.scalar_rate_factor * rate * sign, atol=1e-6)
    by_row = gradient / np.sqrt(np.mean(gradient**2, axis=1, keepdims=True))
    np.testing.assert_allclose(found[Role.TABLE], -2 * options.embedding_learning_rate * by_row, atol=1e-5)
    muon = 0.2 * 24**0.5 * orthogonalize(gradient[None], config.dtype)[0]
    np.testing.assert_allclose(found[Role.MATRIX], -rate * (muon + decay), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(2, 16, 48), (2, 48, 16)])
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_the_values(shape, dtype):
    matrices = 1e-6 * np.random.default_rng(0).normal(size=shape).astype("f4")
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ np.asarray(jax.jit(orthogonalize, static_argnums=1)(matrices, dtype), "f4") @ right.mT
    values = np.diagonal(core, axis1=1, axis2=2)
    assert 0.6 < values.min() < values.max() < 1.3
    assert np.abs(core * (1 - np.eye(16))).max() < 0.1


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_hidden_matrices_follow_the_rule_of_optax(name):
    options = OptimizerConfig(name=name, learning_rate=1.0)
    weights = random_like({i: {"kernel": np.empty(s)} for i, s in enumerate([(8, 24), (24, 8), (8, 24)])}, 0)
    # Optax's own momentum has a bias correction that the published Muon lacks, so it is switched off here.
    orthogonal = optax.contrib.muon(1.0, beta=0.0, weight_decay=0.1, consistent_rms=0.2)
    muon = optax.chain(optax.trace(0.95, nesterov=True), orthogonal)
    reference = muon if name == "muon" else optax.adamw(1.0, options.beta1, options.beta2, weight_decay=0.1)

    def second_update(optimizer):
        _, state = optimizer.update(random_like(weights, 1), optimizer.init(weights), weights)
        return optimizer.update(random_like(weights, 2), state, weights)[0]

    roles = jax.tree.map(lambda _: Role.MATRIX, weights)
    with jax.default_matmul_precision("highest"):
        found = jax.jit(lambda: second_update(make_optimizer(preset("tiny", optimizer=options), roles)))()
        wanted = jax.jit(lambda: second_update(reference))()
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), found, wanted)


def test_normuon_moves_every_output_as_far_and_a_table_only_the_rows_that_were_read():
    config = preset("tiny", optimizer=OptimizerConfig(learning_rate=1.0, weight_decay=0.0))
    weights = random_like({"matrix": np.empty((8, 24)), "table": np.empty((6, 4))}, 0)
    gradients, unread = random_like(weights, 1), np.arange(6) >= 2
    gradients["matrix"] *= np.geomspace(0.1, 1, 24, dtype="f4")
    optimizer = make_optimizer(config, {"matrix": Role.MATRIX, "table": Role.TABLE})
    update = jax.jit(optimizer.update)
    first, state = update(gradients, optimizer.init(weights), weights)
    sizes = np.sqrt(np.mean(np.square(first["matrix"]), axis=0))
    np.testing.assert_allclose(sizes, sizes.mean(), rtol=1e-4)
    assert sizes.mean() == pytest.approx(0.2, rel=0.15)

    gradients["table"][unread] = 0
    second, _ = update(gradients, state, weights)
    np.testing.assert_array_equal(second["table"][unread], 0)
    np.testing.assert_allclose(second["table"][:2], first["table"][:2] / 1.99**0.5, rtol=1e-5)


def test_the_schedule_warms_up_holds_and_decays():
    assert schedule(OptimizerConfig(decay=0.4, final_rate=0.2), 10, 10) == pytest.approx(0.4)
    options = OptimizerConfig(warmup=0.2, decay=0.4, final_rate=0)
    assert [schedule(options, step, 10) for step in range(1, 11)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert schedule(options, 1, 1) == 1
    assert [schedule(OptimizerConfig(warmup=0, decay=0), step, 3) for step in (1, 2, 3)] == [1, 1, 1]
