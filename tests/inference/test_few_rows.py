"""Decoding a few rows, which has kernels of its own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from micro_run import MICRO_HTM, MICRO_MEMORY, MICRO_MODEL

from hydra_jax.inference import generation
from hydra_jax.inference.sampling import Sampler
from hydra_jax.model import LanguageModel, decoding
from hydra_jax.model.abstract import Shape, abstract_model, assemble
from hydra_jax.runtime.compilation import REPEATABLE

HYBRID = dataclasses.replace(MICRO_MODEL, width=64, layers=2, pattern="AM", window=16, mlp_width=64, rank=2)


def random_model(shape, codes=None, **options):
    graph, shapes, _ = abstract_model(shape, **options)
    rng = np.random.default_rng(0)
    return assemble(graph, jax.tree.map(lambda x: jnp.asarray(np.float32(rng.normal(0, 0.3, x.shape))), shapes), codes)


@pytest.fixture
def interpreted(monkeypatch):
    with pytest.importorskip("triton_harness").interpreting(), jax.default_device(jax.devices("cpu")[0]):
        monkeypatch.setattr("pallas_kernels.matvec.op.triton_obstacle", lambda: None)
        yield


@jax.jit
def step(model, context):
    return generation.step(decoding.prepared(model, len(context.token)), context)


@pytest.mark.parametrize(
    ("changes", "launches"),
    [({}, 2 + 4 + 1), ({"pattern": "M", "layers": 1, "mlp_width": 0, "tie_embeddings": True}, 2 + 1)],
)
def test_the_kernels_give_the_logits_of_the_plain_layers(interpreted, changes, launches):
    shape = Shape(dataclasses.replace(HYBRID, **changes))
    fast, plain = (random_model(shape, backend=backend) for backend in ("auto", "xla"))
    context = generation.prefill(plain, [np.int32([5]), np.int32([9])], 0)
    assert str(step.trace(fast, context).jaxpr).count("pure_callback") == launches
    found, wanted = step(fast, context), step(plain, context)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), found, wanted)


def test_only_a_few_rows_of_a_small_model_take_the_kernel_and_the_model_is_left_as_it_was(interpreted, monkeypatch):
    model = random_model(Shape(HYBRID))
    before = jax.tree.structure(model)
    assert jax.tree.structure(decoding.prepared(model, 1)) != before == jax.tree.structure(model)
    assert not decoding.uses_matvec(model, 64)
    assert not decoding.uses_matvec(random_model(Shape(HYBRID), backend="xla"), 1)
    assert not decoding.uses_matvec(random_model(Shape(MICRO_MODEL)), 1)
    monkeypatch.setattr(decoding, "MAX_SIZE", 1000)
    assert decoding.prepared(model, 1) is model


def test_generating_with_the_kernels_gives_the_same_tokens_whatever_is_then_done_to_the_model(interpreted):
    shape = Shape(dataclasses.replace(HYBRID, pattern="M", layers=1, rank=1))
    fast, plain = (random_model(shape, backend=backend) for backend in ("auto", "xla"))
    operands = [np.int32([5])], 3, Sampler.checked(288, 1.0, None, 1.0, 0)
    blocks = generation.generate(fast, *operands, bos=0, block=1)
    first = next(blocks)
    fast.blocks = nnx.List()
    np.testing.assert_array_equal(np.hstack([first, *blocks]), *generation.generate(plain, *operands, bos=0))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "top_k"), [(1, None), (3, 4)])
def test_the_loop_on_a_gpu_samples_what_one_whole_pass_would(rows, top_k):
    """The loop's kernels run side by side, so a missing dependency would show here. Every memory is in use."""
    codes = jnp.asarray(np.random.default_rng(0).integers(32, size=(288, 8), dtype=np.uint8))
    model = random_model(Shape(HYBRID, MICRO_HTM, MICRO_MEMORY), codes)
    assert decoding.uses_matvec(model, rows)
    sampler, prompts = Sampler.checked(6, 2.0, top_k, 1.0, 0), [np.int32([287])] * rows
    first, *others = (np.hstack([*generation.generate(model, prompts, 200, sampler, bos=287)]) for _ in range(5))
    np.testing.assert_array_equal(others, [first] * 4)

    @jax.jit(compiler_options=REPEATABLE)
    def picks(model, tokens):
        return jax.vmap(sampler.pick, (1, 0), 1)(LanguageModel.__call__(model, tokens), jnp.arange(200))

    np.testing.assert_array_equal(first, picks(model, np.hstack([prompts, first[:, :-1]])))
