import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hydra_jax.model.embedding import embed

VOCAB = 40
rng = np.random.default_rng(0)
TOKENS = {
    "one token": np.array([[7]]),
    "a run over many blocks": np.full((3, 200), VOCAB - 1),
    "runs that end where blocks do": np.repeat([5, 0, 9, 9], 128).reshape(2, -1),
    "skewed": np.minimum(rng.zipf(1.5, (4, 333)) - 1, VOCAB - 1),
}


def table_gradient(tokens, cotangent):
    _, pull = jax.vjp(lambda table: embed(table, tokens, cotangent.dtype), jnp.zeros((VOCAB, 6)))
    return pull(cotangent)[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", TOKENS)
def test_the_gradient_is_each_tokens_sum_in_float32(case, dtype):
    tokens = TOKENS[case]
    # Small integers are exact in bfloat16, and their sums only in float32.
    cotangent = np.random.default_rng(1).integers(-100, 128, (*tokens.shape, 6))
    wanted = np.zeros((VOCAB, 6))
    np.add.at(wanted, tokens, cotangent)
    np.testing.assert_array_equal(jax.jit(table_gradient)(tokens, jnp.asarray(cotangent, dtype)), wanted)


def test_the_gradient_has_no_scatter_add():
    assert "scatter-add" not in str(jax.make_jaxpr(table_gradient)(TOKENS["skewed"], jnp.zeros((4, 333, 6))))
