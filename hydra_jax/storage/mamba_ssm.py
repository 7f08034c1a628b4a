"""Weights in the layout of the official `mamba_ssm` package. Converting only moves entries about, and adds zeros."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from numpy.typing import NDArray

from hydra_jax.base.errors import HydraError
from hydra_jax.config import ModelConfig
from hydra_jax.model import Weights
from hydra_jax.model.abstract import Shape, abstract_model
from hydra_jax.model.block import scan_layout
from hydra_jax.storage.mamba_config import MLP_MULTIPLE, round_up
from hydra_jax.storage.tensors import Tensors, check_shapes
from pallas_kernels.mamba3 import ScanLayout

EMBEDDING, HEAD = "backbone.embedding.weight", "lm_head.weight"

type _Move = Callable[[NDArray[Any]], NDArray[Any]]


class _Link(NamedTuple):
    """One weight: its place in our tree, its official name and shape, and how to get each form from the other."""

    keys: tuple[str | int, ...]
    name: str
    shape: tuple[int, ...]
    to_ours: _Move = np.asarray
    to_theirs: _Move = np.asarray


def from_state_dict(tensors: Tensors, config: ModelConfig, origin: object = "the state dict") -> Weights:
    """Our float32 weights from the state dict of an official language model."""
    if config.tie_embeddings:
        tensors = _without_tied_head(tensors, origin)
    links = list(_links(config))
    check_shapes(tensors, {link.name: link.shape for link in links}, origin)
    flat = {}
    for link in links:
        if not jnp.issubdtype(dtype := tensors[link.name].dtype, jnp.floating):
            raise HydraError(f"{link.name} in {origin} is {dtype}, not floating point. Import an unquantized copy.")
        flat[link.keys] = np.asarray(link.to_ours(tensors[link.name]), np.float32, order="C")
        if not np.isfinite(flat[link.keys]).all():
            raise HydraError(f"{link.name} in {origin} is not finite. Import a checkpoint from before it diverged.")
    weights: Weights = traverse_util.unflatten_dict(flat)
    return weights


def to_state_dict(weights: Weights, config: ModelConfig, matrices: str = "float32") -> Tensors:
    """The official state dict of a backbone, with its matrices in the dtype `matrices`."""
    flat, large = map(traverse_util.flatten_dict, (weights, abstract_model(Shape(config)).large))
    tensors = {
        link.name: link.to_theirs(np.asarray(flat[link.keys], matrices if large[link.keys] else np.float32))
        for link in _links(config)
    }
    return {HEAD: tensors[EMBEDDING]} | tensors


def _without_tied_head(tensors: Tensors, origin: object) -> Tensors:
    """A file may hold a tied matrix under either name, or both."""
    if HEAD not in tensors:
        return tensors
    others = {name: tensor for name, tensor in tensors.items() if name != HEAD}
    if not np.array_equal(others.setdefault(EMBEDDING, tensors[HEAD]), tensors[HEAD], equal_nan=True):
        raise HydraError(f"{HEAD} differs from {EMBEDDING} in {origin}. Set tie_embeddings to false in its config.")
    return others


def _links(config: ModelConfig) -> Iterator[_Link]:
    table = (config.vocab_size, config.width)
    yield _Link(("embedding",), EMBEDDING, table)
    block = [_Link(("mixer_norm", "scale"), "norm.weight", (config.width,))]
    block += (link._replace(keys=("mixer", *link.keys), name=f"mixer.{link.name}") for link in _mixer_links(config))
    block += _mlp_links(config) if config.mlp_width else []
    for layer in range(config.layers):
        for link in block:
            yield link._replace(keys=("blocks", layer, *link.keys), name=f"backbone.layers.{layer}.{link.name}")
    yield _Link(("final_norm", "scale"), "backbone.norm_f.weight", (config.width,))
    if not config.tie_embeddings:
        yield _Link(("head",), HEAD, table)


def _mixer_links(config: ModelConfig) -> Iterator[_Link]:
    layout = scan_layout(config)
    channels, columns, shapes = _channel_order(layout), _column_order(layout), layout.weight_shapes
    inner, back = layout.heads * layout.head_size, np.argsort(channels)
    yield _Link(
        ("in_proj", "kernel"),
        "in_proj.weight",
        (len(columns), config.width),
        lambda weight: np.pad(weight[columns], ((0, layout.width - len(columns)), (0, 0))).T,
        lambda kernel: kernel.T[np.argsort(columns)],
    )
    yield _Link(("out_proj", "kernel"), "out_proj.weight", (config.width, inner), np.transpose, np.transpose)
    for field in "BC":
        yield _Link(
            (f"{field}_bias",),
            f"{field}_bias",
            (layout.heads, layout.rank, layout.state_size),
            lambda bias: bias[..., channels].reshape(shapes["B_bias"]),
            lambda bias: bias[..., back].reshape(layout.heads, layout.rank, -1),
        )
        yield _Link((f"{field}_norm",), f"{field}_norm.weight", back.shape, lambda x: x[channels], lambda x: x[back])
    for name in ("dt_bias", "D", "mimo_x", "mimo_z", "mimo_o", "out_norm"):
        if name in shapes:
            yield _Link((name,), "norm.weight" if name == "out_norm" else name, shapes[name])


def _mlp_links(config: ModelConfig) -> list[_Link]:
    """The official MLP is a multiple of 128 wide, so ours may need further channels. Zeros there change nothing."""
    width, hidden = config.width, config.mlp_width
    spare = ((0, 0), (0, round_up(hidden, MLP_MULTIPLE) - hidden))

    def up(kernel: NDArray[Any]) -> NDArray[Any]:
        return np.pad(kernel.reshape(2 * width, hidden), spare).reshape(width, -1).T

    return [
        _Link(("mlp_norm", "scale"), "norm2.weight", (width,)),
        _Link(("mlp", "up", "kernel"), "mlp.fc1.weight", (2 * hidden, width), np.transpose, up),
        _Link(("mlp", "down", "kernel"), "mlp.fc2.weight", (width, hidden), np.transpose, lambda x: np.pad(x.T, spare)),
    ]


def _channel_order(layout: ScanLayout) -> NDArray[np.int64]:
    """The official channel of B or C behind each of ours.

    We turn channel i with i + angles. The official SISO turns 2i with 2i + 1, and MIMO i with i + state_size / 2.
    """
    pairs = np.arange(layout.angles)
    turning = np.concatenate(
        [2 * pairs, 2 * pairs + 1] if layout.rank == 1 else [pairs, pairs + layout.state_size // 2]
    )
    return np.concatenate([turning, np.setdiff1d(np.arange(layout.state_size), turning)])


def _column_order(layout: ScanLayout) -> NDArray[np.int64]:
    order = np.arange(layout.columns["angle"].stop)
    for span in (layout.columns["B"], layout.columns["C"]):
        order[span] = order[span].reshape(-1, layout.state_size)[:, _channel_order(layout)].ravel()
    return order
