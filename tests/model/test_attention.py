import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from hydra_jax import ModelConfig, preset
from hydra_jax.model import attend, backends
from hydra_jax.model.attention import Attention
from hydra_jax.runtime.sharding import Placement
from hydra_jax.training import start
from hydra_jax.training.step import trace_step
from pallas_kernels.attention import pallas, xla
from pallas_kernels.backends import UnsupportedError

HYBRID = ModelConfig(pattern="MMMA")


def make_layer(width, head_size, window, backend="auto"):
    """Its matrices are large enough for the softmax to be far from uniform."""
    graph, shapes = nnx.split(
        nnx.eval_shape(lambda: Attention(width, head_size, window, backend=backend, rngs=nnx.Rngs(0)))
    )
    rng = np.random.default_rng(0)
    return nnx.merge(graph, jax.tree.map(lambda x: rng.normal(0, width**-0.5, x.shape).astype(x.dtype), shapes))


def make_inputs(length, width):
    starts = np.zeros((2, length), bool)
    starts[1, [3, 4, length // 2, length - 1]] = True
    return np.random.default_rng(1).normal(size=(2, length, width)).astype(np.float32), starts


def reference(layer, x, starts):
    """One query at a time in float64. A key is turned back by its age, so absolute positions appear nowhere."""
    size = layer.head_size
    q, k, v = (
        (x.astype(float) @ np.asarray(matrix.kernel[...])).reshape(*starts.shape, -1, size)
        for matrix in (layer.query, layer.key, layer.value)
    )
    q, k = (part[..., : size // 2] + 1j * part[..., size // 2 :] for part in (q, k))
    mixed = np.zeros_like(v)
    for row, t in np.ndindex(starts.shape):
        seen = np.arange(max(0, t - layer.window + 1, *np.flatnonzero(starts[row, : t + 1])), t + 1)
        turn = np.exp(-1j * (t - seen)[:, None, None] * 10_000.0 ** (-np.arange(0, size, 2) / size))
        shares = np.exp((q[row, t].conj() * k[row, seen] * turn).real.sum(-1) / np.sqrt(size))
        mixed[row, t] = np.einsum("kh,khc->hc", shares / shares.sum(0), v[row, seen])
    return mixed.reshape(x.shape) @ np.asarray(layer.out_proj.kernel[...])


@pytest.mark.parametrize("window", [1, 5, 100])
def test_it_equals_the_definition_across_blocks_documents_and_pieces(window, monkeypatch):
    monkeypatch.setattr(xla, "BLOCK", 4)
    layer, (x, starts) = make_layer(16, 8, window), make_inputs(33, 16)
    wanted = reference(layer, x, starts)
    run = jax.jit(lambda *operands: layer(*operands))
    np.testing.assert_allclose(run(x, starts)[0], wanted, atol=1e-5)
    cache = layer.initial_state(2, np.float32)
    for piece in np.split(np.arange(33), 3):
        found, cache = run(x[:, piece], starts[:, piece], cache)
        np.testing.assert_allclose(found, wanted[:, piece], atol=1e-5)


def test_no_scores_are_kept_for_the_backward_pass():
    layer, x = make_layer(16, 8, 4096), jax.ShapeDtypeStruct((1, 4096, 16), jnp.bfloat16)
    saved = jax.eval_shape(lambda x: jax.vjp(lambda x: layer(x)[0], x)[1], x)
    assert max(leaf.size for leaf in jax.tree.leaves(saved)) == x.size


def assert_equals_xla(backend, x, starts, window, tolerance):
    def values_and_gradients(layer, x):
        y, pull = jax.vjp(lambda layer, x: layer(x, starts)[0], layer, x)
        return jax.tree.leaves((y, pull(x)))

    layers = (make_layer(x.shape[-1], x.shape[-1] // 2, window, name) for name in (backend, "xla"))
    # Tuning the matmuls would take most of the time.
    untuned = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    run = jax.jit(values_and_gradients, compiler_options=untuned)
    for found, wanted in zip(*(run(layer, x) for layer in layers), strict=True):
        found, wanted = np.asarray(found, np.float32), np.asarray(wanted, np.float32)
        assert np.linalg.norm(found - wanted) < tolerance * np.linalg.norm(wanted)


def test_the_mask_for_cudnn_gives_the_same_values_and_gradients(monkeypatch):
    """JAX's plain implementation stands in for the kernel behind the same call."""
    plain, masks = functools.partial(jax.nn.dot_product_attention, implementation="xla"), []

    def stand_in(*operands, mask, implementation, **options):
        masks.append((implementation, mask.shape))
        with jax.default_matmul_precision("highest"):
            return plain(*operands, mask=mask, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(attend, "_cudnn_obstacle", lambda *_: None)
    monkeypatch.setattr(xla, "BLOCK", 4)
    assert_equals_xla("cudnn", *make_inputs(22, 16), window=5, tolerance=1e-5)
    assert masks == [("cudnn", (2, 1, 22, 22))]
    with pytest.raises(UnsupportedError, match="needs an even length, not 21"):
        jax.eval_shape(lambda x: make_layer(16, 8, 5, "cudnn")(x), make_inputs(21, 16)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("window", [100, 2048])
@pytest.mark.parametrize("backend", ["pallas", "cudnn"])
def test_a_kernel_equals_xla(backend, window):
    if backend == "pallas" and attend.backends.hopper_obstacle():
        pytest.skip("needs a Hopper GPU")
    x, starts = make_inputs(1024, 128)
    assert_equals_xla(backend, x.astype(jnp.bfloat16), starts, window, tolerance=2e-2)


def test_cudnn_runs_only_when_named_and_then_never_falls_back(monkeypatch):
    def on(capability):
        monkeypatch.setattr(attend.backends, "compute_capability", lambda: capability)

    transformer = ModelConfig(pattern="A")
    on((9, 0))
    assert backends(transformer, "cudnn", "bfloat16") == {"attention": ("cudnn", "asked for by name")}
    with pytest.raises(UnsupportedError, match="needs bfloat16, not float32"):
        backends(transformer, "cudnn", "float32")
    with pytest.raises(UnsupportedError, match="head size that is a multiple of 8 up to 128, not 12"):
        backends(ModelConfig(pattern="A", head_size=12), "cudnn", "bfloat16")
    with pytest.raises(UnsupportedError, match="this model has none"):
        backends(ModelConfig(), "cudnn", "bfloat16")
    with pytest.raises(ValueError, match="unknown backend 'flash'"):
        backends(transformer, "flash", "bfloat16")
    on((8, 0))
    (choice,) = backends(transformer, "auto", "bfloat16").values()
    assert choice.name == "xla"
    assert choice.reason.endswith("cudnn does not repeat bit for bit, so it runs only when named")
    on((7, 5))
    with pytest.raises(UnsupportedError, match="needs an NVIDIA GPU from Ampere on"):
        backends(HYBRID, "cudnn", "bfloat16")


def test_hopper_gets_the_kernel_unless_xla_is_named():
    def chosen(backend, dtype="bfloat16"):
        return backends(ModelConfig(pattern="A"), backend, dtype)["attention"].name

    with attend.backends.assuming("H200", (9, 0)):
        assert [chosen(name) for name in ("auto", "pallas", "triton", "xla")] == ["pallas", "pallas", "pallas", "xla"]
        assert chosen("auto", "float32") == "xla"
        assert chosen("pallas", "float32") == "xla"


def test_the_layer_gives_the_op_its_three_projections_in_order(monkeypatch):
    """The op's `xla` backend stands in for the kernels."""
    monkeypatch.setattr(pallas, "obstacle", lambda *_: None)
    monkeypatch.setattr(pallas, "mix", stand_in := mock.Mock(side_effect=xla.mix))
    layer, (x, starts) = make_layer(16, 8, 5), make_inputs(33, 16)
    np.testing.assert_allclose(jax.jit(lambda x: layer(x, starts)[0])(x), reference(layer, x, starts), atol=1e-5)
    stand_in.assert_called_once()


def test_a_rematerialised_step_lowers_with_the_kernels_for_a_mesh():
    model = ModelConfig(pattern="A", layers=1, width=128, mlp_width=0, vocab_size=512)
    config = preset("base", model=model, no_htm=True, remat="block", length=100)
    with attend.backends.assuming("H200", (9, 0)):
        program = trace_step(config, Placement.abstract((2, 2))).lower(lowering_platforms=("cuda",)).as_text()
    assert "mhlo.num_partitions = 4" in program
    assert all(f"attention_{name}" in program for name in ("rotation", "forward", "query_gradients", "key_gradients"))


def test_a_run_can_name_cudnn_and_its_other_ops_then_choose_for_themselves():
    with attend.backends.assuming("H200", (9, 0)):
        named, auto = (start.backends(preset("base", model=HYBRID, backend=name)) for name in ("cudnn", "auto"))
    assert named == auto | {"attention": ("cudnn", "asked for by name")}


def test_backends_lists_the_ops_that_the_model_has():
    assert list(backends(ModelConfig(), "xla", "float32")) == ["scan"]
    assert list(backends(HYBRID, "xla", "float32")) == ["scan", "attention"]
