import functools

import jax
import numpy as np
import pytest
from htm.memory_cases import assert_identical, regions_for, stream

from pallas_kernels.backends import UnsupportedError
from pallas_kernels.temporal_memory import LEVEL_UNIT, Rule, empty_regions, reference, temporal_memory

BASE = {"groups": 32, "columns": 64, "cells": 32, "voters": 2}
CASES = {
    "base": (BASE, Rule()),
    "crowded": ({"groups": 8, "columns": 4, "cells": 8, "voters": 3}, Rule(4, 3)),
    "lasting": ({"groups": 16, "columns": 8, "cells": 8, "voters": 1}, Rule(8, 6, forget=False)),
}


def case(name, rows, length):
    shape, rule = CASES[name]
    operands = stream(0, rows=rows, length=length, groups=shape["groups"], columns=shape["columns"])
    return empty_regions(rows, **shape), *operands, rule


def in_two_calls(run, regions, columns, labels, starts, rule):
    halves = []
    for half in np.array_split(np.arange(labels.shape[1]), 2):
        regions, activity = run(regions, columns[:, half], labels[:, half], starts[:, half], rule)
        halves.append(activity)
    return regions, jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *halves)


@pytest.mark.parametrize("name", CASES)
def test_xla_equals_the_oracle(name):
    operands = case(name, rows=3, length=200)
    run = functools.partial(temporal_memory, backend="xla")
    assert_identical(in_two_calls(run, *operands), reference.temporal_memory(*operands))


def test_xla_takes_shapes_that_are_not_powers_of_two():
    operands = stream(1, rows=2, length=100, groups=5, columns=7)
    operands = regions_for(operands, columns=7, cells=3), *operands, Rule(3, 2)
    assert_identical(temporal_memory(*operands), reference.temporal_memory(*operands))


def test_the_cases_reach_every_rule():
    regions, activity = reference.temporal_memory(*case("lasting", rows=2, length=90))
    assert (regions.synapses >> 11).max() == 31
    assert (regions.stamps > 0).all(-1).any()
    assert 0.1 < activity.bursting.mean() < 0.9
    assert activity.levels.max() > 3 * LEVEL_UNIT


@pytest.mark.parametrize("name", CASES)
def test_interpreted_triton_equals_the_oracle(name):
    harness = pytest.importorskip("triton_harness")
    from pallas_kernels.temporal_memory import triton

    operands = case(name, rows=2, length=24 if name == "base" else 90)
    with harness.interpreting():
        got = in_two_calls(functools.partial(triton.temporal_memory, prefetch=0), *operands)
    assert_identical(got, reference.temporal_memory(*operands))


@pytest.mark.parametrize(("name", "capability"), [("base", 90), ("base", 80), ("crowded", 90)])
def test_triton_compiles_without_spills(name, capability):
    harness = pytest.importorskip("triton_harness")
    from pallas_kernels.temporal_memory import triton

    *operands, rule = case(name, rows=1, length=2048)
    (kernel,) = harness.compile_for(capability, functools.partial(triton.temporal_memory, rule=rule), *operands)
    assert harness.resources(kernel)["STACK"] == 0


def test_a_starved_synapse_is_rewired():
    regions, columns, labels, starts, rule = case("lasting", rows=1, length=90)
    history = []
    for end in range(2, 12):
        now, _ = reference.temporal_memory(regions, columns[:, :end], labels[:, :end], starts[:, :end], rule)
        synapse = int(now.synapses[0, 0, 0, 0, -1])
        history.append((synapse >> 11, synapse >> 5 & 63))
    assert history == [*((permanence, 1) for permanence in (16, 19, 16, 13, 10, 7, 4, 1)), (16, 0), (19, 0)]


def test_padding_is_skipped():
    regions, columns, labels, starts, rule = case("crowded", rows=1, length=120)
    live = labels[0] >= 0
    padded_regions, padded = temporal_memory(regions, columns, labels, starts, rule)
    expected = temporal_memory(regions, columns[:, live], labels[:, live], starts[:, live], rule)
    assert_identical((padded_regions, jax.tree.map(lambda array: array[:, live], padded)), expected)
    assert not live.all() and not padded.levels[:, ~live].any()


def test_a_level_is_the_length_of_the_matching_context():
    labels = np.array([[0, 1, 2, 3, 4, 10, 5, 3, 4, 11, 6, 4, 12, 7, 1, 2, 3, 4]])
    columns = np.repeat(labels[..., None], 32, axis=-1)
    _, activity = temporal_memory(empty_regions(1, voters=1), columns, labels, labels == 0, Rule())
    votes = dict(zip(activity.successors[0, -1].tolist(), activity.levels[0, -1].tolist(), strict=True))
    assert votes == {10: 1 + 3 * LEVEL_UNIT, 11: 1 + LEVEL_UNIT, 12: 1, -1: 0}


def test_bad_operands_are_named():
    regions, columns, labels, starts, rule = case("crowded", rows=2, length=6)
    with pytest.raises(ValueError, match="one for each group"):
        temporal_memory(regions, columns[..., :4], labels, starts, rule)
    with pytest.raises(ValueError, match="2 rows"):
        temporal_memory(regions, columns[:1], labels[:1], starts[:1], rule)
    with pytest.raises(TypeError, match="integers"):
        temporal_memory(regions, columns * 1.0, labels, starts, rule)
    with pytest.raises(ValueError, match="activation <= 8 groups"):
        temporal_memory(regions, columns, labels, starts, Rule())
    with pytest.raises(UnsupportedError, match="no pallas backend"):
        temporal_memory(regions, columns, labels, starts, rule, backend="pallas")
    with pytest.raises(ValueError, match="2 to 32 cells"):
        empty_regions(1, cells=33)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_triton_equals_the_oracle_on_the_gpu(name):
    operands = case(name, rows=3, length=256)
    run = functools.partial(temporal_memory, backend="triton")
    assert_identical(in_two_calls(run, *operands), reference.temporal_memory(*operands))


@pytest.mark.gpu
def test_a_hundred_launches_of_a_full_gpu_agree_with_the_oracle():
    """A race between timesteps would show where columns recur, so a row holds one token throughout."""
    columns, labels, starts = stream(2, rows=2, length=1024, groups=32, columns=64, starts=0.001)
    columns[0], labels[0], starts[0] = columns[0, 0], 7, False
    expected = jax.device_put(reference.temporal_memory(empty_regions(2), columns, labels, starts, Rule()))
    operands = jax.device_put([np.concatenate([array] * 128) for array in (columns, labels, starts)])

    @jax.jit
    def mismatches(operands, expected):
        got = temporal_memory(empty_regions(256), *operands, Rule(), backend="triton")
        return jax.tree.map(lambda left, right: (left.reshape(128, *right.shape) != right[None]).sum(), got, expected)

    for launch in range(100):
        counts = jax.device_get(mismatches(operands, expected))
        assert not any(jax.tree.leaves(counts)), f"launch {launch}: {counts}"
