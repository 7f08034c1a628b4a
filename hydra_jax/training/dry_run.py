"""What a run would take, from tracing its step. It needs neither the devices nor the data."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
from flax import traverse_util
from jax.extend.core import Jaxpr, jaxprs_in_params

from hydra_jax.base.errors import HydraError
from hydra_jax.config import Config, own
from hydra_jax.config.mesh import CARDS, Card, Request, card_of, mesh_shape
from hydra_jax.htm.switch import htm_of
from hydra_jax.model.abstract import abstract_model, assemble
from hydra_jax.model.roles import Role
from hydra_jax.model.size import parameter_count, table_parameters
from hydra_jax.runtime.sharding import DATA, FSDP, ONE_DEVICE, Placement, split_axis
from hydra_jax.training import budget, precision, start
from hydra_jax.training.gradients import BY_ROW, Routes
from hydra_jax.training.step import input_shapes, state_shapes, trace_step, weighted_loss
from pallas_kernels import backends
from pallas_kernels.matmul.pipeline import Shape

GIB = 2**30
JAX_MEMORY_SHARE = 0.75  # What JAX takes of a GPU, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """An estimate of a run. docs/meshes.md says how each figure is made."""

    preset: str
    data: str
    mesh: str
    backends: dict[str, str]
    parameters: int
    table_parameters: int = 0
    steps: int | None
    """None for a budget in seconds, which has to be timed."""
    tokens_per_step: int
    passes: str
    sharding: dict[str, str]
    memory_per_device_gib: dict[str, float]
    sent_per_device_and_step_mib: dict[str, float]
    warning: str | None


def plan(config: Config) -> Plan:
    if config.init_from is not None:
        raise HydraError(
            f"--dry-run opens no model, and this run starts from {config.init_from}. Give that model's shape as flags "
            "instead of --init-from, with no --out."
        )
    request = config.mesh_request or Request(jax.device_count(), backends.default_device().device_kind)
    card = card_of(request.kind)
    if card is None and config.mesh is not None and not request.is_cpu:
        raise HydraError(f"--dry-run knows these kinds of device: cpu, {', '.join(CARDS)}. It has no {request.kind}.")
    shape = mesh_shape(request.devices, config.fsdp, config.batch)
    placement = ONE_DEVICE if config.mesh is None and request.devices == 1 else Placement.abstract(shape)
    passes = config.passes_on(request.devices)
    rows = config.batch // request.devices // passes
    capability = backends.compute_capability() if config.mesh is None else card and card.capability
    with backends.assuming(request.kind, capability):
        chosen = {op: choice.name for op, choice in start.backends(config, request.devices).items()}
        memory = _memory(config, placement, rows, passes)
        sent = _sent(trace_step(config, placement).jaxpr.jaxpr, dict(zip((DATA, FSDP), shape, strict=True)))
    return Plan(
        preset=config.preset,
        data=config.data,
        mesh=f"{request.devices} x {request.kind}, as data {shape[0]} x fsdp {shape[1]}",
        backends=dict(chosen),
        parameters=parameter_count(config),
        table_parameters=table_parameters(config),
        steps=budget.counted_steps(config) if config.seconds is None else None,
        tokens_per_step=config.tokens_per_step,
        passes=f"{passes} per step, of {rows} x {config.length} tokens on each device",
        sharding=_sharding(config, placement),
        memory_per_device_gib={part: size / GIB for part, size in {"total": sum(memory.values()), **memory}.items()},
        sent_per_device_and_step_mib={part: size / 2**20 for part, size in {"total": sent.total(), **sent}.items()},
        warning=_warning(sum(memory.values()) / GIB, card),
    )


def _sharding(config: Config, placement: Placement) -> dict[str, str]:
    """A line for each matrix, with those of all layers together."""
    lines = {"rows": f"{config.batch} -> {config.batch // placement.devices}"}
    for path, weight in jax.tree.leaves_with_path(state_shapes(config, placement).weights):
        if weight.sharding is not None and split_axis(weight.sharding.spec) is not None:
            name = ".".join(key.key for key in path if isinstance(key.key, str) and key.key not in ("blocks", "kernel"))
            lines[name] = f"{list(weight.shape)} -> {list(_part(weight))}"
    return lines | {"other weights": "whole on each device"}


def _memory(config: Config, placement: Placement, rows: int, passes: int) -> dict[str, int]:
    """Bytes at the peak, which is at the end of a forward pass."""
    graph, whole, _ = model = abstract_model(config, config.dtype, config.backend, config.remat, config.matmul)
    state = state_shapes(config, placement, model)
    item = jax.numpy.dtype(config.dtype).itemsize

    def kept(weights: Any, batch: Any, recalled: Any) -> Any:
        loss = functools.partial(weighted_loss, extra_loss=own.code_of(config.own.extra_loss))
        return jax.vjp(lambda w: loss(assemble(graph, w), batch, recalled, config.loss_chunk)[0], weights)[1]

    # The backward pass keeps some of the float32 weights themselves, which are counted already.
    is_weight = {(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(whole)}
    saved = jax.tree.leaves(jax.eval_shape(kept, whole, *input_shapes(config, rows)))
    # On a mesh, a hidden matrix among them stands for its gathered copy. What is looked up is kept only for its shape.
    looked_up = {x.shape for x, role in zip(*map(jax.tree.leaves, model[1:]), strict=True) if role is not Role.MATRIX}
    split = {leaf.shape for leaf in jax.tree.leaves(state.weights) if _part(leaf) != leaf.shape}
    copies = [leaf for leaf in saved if (leaf.shape, leaf.dtype) in is_weight and leaf.shape in split]
    gathered = item * sum(leaf.size for leaf in copies if leaf.shape not in looked_up)
    head = Shape(min(config.loss_chunk, rows * config.length), config.model.vocab_size, config.model.width)
    stores_logits = config.backend == "xla" or head.obstacle(config.dtype) is not None  # Beside their exponentials.
    per_logit, head_copies = (1 + stores_logits) * item, 2.0
    if fp8 := precision.fp8_backends(config, placement.devices):  # Two copies of a byte each, and float32 logits.
        per_logit, head_copies = 2 + 4 * (fp8[precision.HEAD].name == "xla"), 2.5
    memory = {
        "weights": _bytes(state.weights),
        "optimizer": _bytes(state.optimizer),
        # Otherwise they take the place of the activations, as those are freed.
        "gradients": _bytes(state.weights) if passes > 1 or config.remat == "block" else 0,
        "activations": gathered + _bytes([leaf for leaf in saved if (leaf.shape, leaf.dtype) not in is_weight]),
        "loss": per_logit * head.rows * head.columns + int(head_copies * _bytes(whole["embedding"])),
    }
    if placement.mesh is not None and passes > 1 and (routes := Routes.of(config, placement, model)).once:
        wholes = [leaf for path, leaf in traverse_util.flatten_dict(whole).items() if path in routes.gathered]
        memory["gradients"] += 4 * sum(leaf.size for leaf in wholes)
        memory["weights"] += item * sum(leaf.size for leaf in wholes if leaf.shape in looked_up)
    if pooler := htm_of(config).state_shapes():
        each = config.batch // placement.devices
        memory["memory branch"] = _bytes(
            [pooler, state.stream, input_shapes(config, each * config.htm.steps_ahead(each))]
        )
    return memory


def _part(array: Any) -> tuple[int, ...]:
    shape: tuple[int, ...] = array.shape if array.sharding is None else array.sharding.shard_shape(array.shape)
    return shape


def _bytes(arrays: Any) -> int:
    return sum(math.prod(_part(array)) * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def _sent(jaxpr: Jaxpr, sizes: dict[str, int]) -> collections.Counter[str]:
    """Bytes that a device sends, by what for. A ring of n sends (n - 1) / n of an array, and twice that to sum it."""
    purposes = {
        "all_gather": ("gathering weights", 1),
        "reduce_scatter": ("summing gradients", 1),
        "psum": ("summing gradients", 2),
        "all_to_all": ("dealing out Muon's matrices", 1),
    }
    sent: collections.Counter[str] = collections.Counter()
    for equation, repeats in _equations(jaxpr):
        if equation.primitive.name in purposes:
            purpose, rounds = purposes[equation.primitive.name]
            if equation.primitive.name == "all_gather" and equation.invars[0].aval.dtype == "int32":
                purpose = "gathering tokens"
            elif BY_ROW in str(equation.source_info.name_stack):
                purpose = "tables' rows and their gradients"
            axes = equation.params.get("axes") or equation.params["axis_name"]
            ring = math.prod(sizes[axis] for axis in jax.tree.leaves(axes))
            sides = equation.invars, equation.outvars
            size = max(sum(var.aval.size * var.aval.dtype.itemsize for var in side) for side in sides)
            sent[purpose] += repeats * rounds * size * (ring - 1) // ring
    return +sent


def _equations(jaxpr: Jaxpr, repeats: int = 1) -> Iterator[tuple[Any, int]]:
    for equation in jaxpr.eqns:
        yield equation, repeats
        turns = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner, repeats * turns)


def _warning(gib: float, card: Card | None) -> str | None:
    if card is None or gib <= JAX_MEMORY_SHARE * card.memory_gib:
        return None
    return (
        f"{gib:.0f} GiB is more than the {JAX_MEMORY_SHARE * card.memory_gib:.0f} that JAX takes of this device. Lower "
        "--micro-batch, or give --remat mlp or --remat block."
    )
