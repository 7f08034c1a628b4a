import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hydra_jax.htm import TargetTerms
from hydra_jax.model import sampled_softmax

VOCAB, CLASSES = 53, 12
COUNTS = np.random.default_rng(0).poisson(1.0, VOCAB)


def test_every_token_weighs_one_on_average_and_the_commonest_are_always_there():
    steps = 11 * 12  # The runs have 11 or 12 tokens.
    drawn = jax.vmap(lambda step: sampled_softmax.draw(jnp.asarray(COUNTS), CLASSES, step))(jnp.arange(steps))
    assert all(len(set(ids)) == CLASSES for ids in drawn.ids.tolist())
    np.testing.assert_array_equal(np.bincount(drawn.ids.ravel(), drawn.weights.ravel()), np.full(VOCAB, steps))
    kept = np.asarray(drawn.ids[:, :8])
    assert (kept == kept[0]).all()
    assert COUNTS[kept[0]].min() >= np.delete(COUNTS, kept[0]).max()


def case(tokens, vocab, width, size, scale, dtype):
    keys = jax.random.split(jax.random.key(0), 5)
    head, features = (
        jax.random.normal(k, (n, width)).astype(dtype) for k, n in zip(keys, (vocab, tokens), strict=False)
    )
    targets = jax.random.randint(keys[2], (tokens,), 0, vocab)
    gate = jax.random.uniform(keys[3], (tokens,), minval=0.01, maxval=0.5)
    classes = sampled_softmax.draw(jnp.bincount(targets, length=vocab), size, 3)
    inputs = scale * features, [TargetTerms(jnp.log1p(-gate), jnp.log(gate) - 4)]
    return classes, head, inputs, targets, jax.random.uniform(keys[4], (tokens,))


def plainly(classes, head, inputs, targets, shares):
    features, (memory,) = inputs
    logits = jnp.matmul(features.astype(float), head.T.astype(float), precision="highest")
    is_target = jax.nn.one_hot(targets, len(head), dtype=bool)
    weights = jnp.where(is_target, 1, jnp.zeros((1, len(head))).at[0, classes.ids].set(classes.weights))
    losses = jax.nn.logsumexp(logits + jnp.log(weights), axis=1) - jnp.where(is_target, logits, 0).sum(1)
    return jnp.sum(shares * memory.losses(losses))


def errors(operands, chunk, backend):
    def ours(*operands):
        return sampled_softmax.total_loss(*operands, chunk=chunk, backend=backend)

    results = (jax.tree.leaves(jax.jit(jax.value_and_grad(each, (1, 2)))(*operands)) for each in (ours, plainly))
    return [
        float(jnp.linalg.norm(a.astype(float) - b) / jnp.linalg.norm(b.astype(float)))
        for a, b in zip(*results, strict=True)
    ]


@pytest.mark.parametrize("scale", [0.3, 30])
def test_the_loss_and_its_gradients_follow_the_formula(scale):
    classes, _, _, targets, _ = operands = case(100, VOCAB, 8, CLASSES, scale, jnp.float32)
    kept, drawn = (np.isin(targets, ids) for ids in np.split(classes.ids, [8]))
    assert (kept.any(), drawn.any(), (kept | drawn).all()) == (True, True, False)
    assert max(errors(operands, 32, "auto")) < 1e-5


@pytest.mark.gpu
def test_the_kernel_follows_it_in_bfloat16():
    assert max(errors(case(4096, 65_536, 768, 12_288, 0.1, jnp.bfloat16), 2048, "pallas")) < 1e-2
