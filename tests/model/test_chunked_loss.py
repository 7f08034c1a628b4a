import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hydra_jax.model.loss import cross_entropy, token_losses, total_loss

TOKENS, WIDTH, VOCAB = 37, 8, 50
rng = np.random.default_rng(0)
HEAD, FEATURES = rng.normal(size=(VOCAB, WIDTH)).astype("f4"), rng.normal(size=(TOKENS, WIDTH)).astype("f4")
TARGETS, SHARES = rng.integers(VOCAB, size=TOKENS), rng.random(TOKENS).astype("f4")


def whole_cross_entropy(head, features, targets):
    logits = jnp.matmul(features, head.T, precision="highest")
    return -jax.nn.log_softmax(logits)[jnp.arange(len(targets)), targets]


def by_total(loss_fn, shared, inputs, labels, chunk):
    return 3 * total_loss(loss_fn, shared, inputs, labels, SHARES, chunk=chunk)


def by_token(loss_fn, shared, inputs, labels, chunk):
    return 3 * jnp.sum(SHARES * token_losses(loss_fn, shared, inputs, labels, chunk=chunk))


def assert_agree(chunked, whole, *arguments):
    found = jax.jit(jax.value_and_grad(chunked, (0, 1)))(*arguments)
    wanted = jax.jit(jax.value_and_grad(lambda *a: 3 * jnp.sum(SHARES * whole(*a)), (0, 1)))(*arguments)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), found, wanted)
    np.testing.assert_allclose(jax.jit(chunked)(*arguments), wanted[0], rtol=1e-5)


@pytest.mark.parametrize("route", [by_total, by_token])
@pytest.mark.parametrize("chunk", [1, 10, 100])
def test_values_and_gradients_equal_those_of_the_whole_softmax(route, chunk):
    assert_agree(functools.partial(route, cross_entropy, chunk=chunk), whole_cross_entropy, HEAD, FEATURES, TARGETS)


@pytest.mark.parametrize("route", [by_total, by_token])
def test_any_per_token_function_can_be_chunked(route):
    def mixture(entropy, shared, inputs, labels):
        gate = jax.nn.sigmoid(inputs["features"] @ shared["gate"] + inputs["bias"])
        model = jnp.exp(-entropy(shared["head"], inputs["features"], labels[0]))
        return -jnp.log((1 - gate) * model + gate * labels[1])

    assert_agree(
        functools.partial(route, functools.partial(mixture, cross_entropy), chunk=10),
        functools.partial(mixture, whole_cross_entropy),
        {"head": HEAD, "gate": HEAD[0]},
        {"features": FEATURES, "bias": SHARES},
        (TARGETS, SHARES[::-1]),
    )


def test_large_logits_do_not_overflow():
    found = token_losses(cross_entropy, HEAD, 1000 * FEATURES, TARGETS, chunk=10)
    np.testing.assert_allclose(found, whole_cross_entropy(HEAD, 1000 * FEATURES, TARGETS), rtol=1e-5, atol=1e-2)


@pytest.mark.parametrize("per_token", [False, True])
def test_the_logits_of_all_tokens_never_exist_at_once(per_token):
    tokens, vocab = 8192, 4096

    def loss(head, features, targets):
        if per_token:
            return token_losses(cross_entropy, head, features, targets, chunk=128).sum()
        return total_loss(cross_entropy, head, features, targets, jnp.ones(tokens), chunk=128)

    shapes = [((vocab, WIDTH), "f4"), ((tokens, WIDTH), "f4"), ((tokens,), "i4")]
    program = jax.jit(jax.grad(loss, (0, 1))).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    assert program.memory_analysis().temp_size_in_bytes < tokens * vocab * 4 / 2


def test_the_total_and_its_gradients_take_three_matmuls():
    loss = functools.partial(by_total, cross_entropy, chunk=10)
    assert jax.jit(jax.value_and_grad(loss, (0, 1))).lower(HEAD, FEATURES, TARGETS).as_text().count("dot_general") == 3
