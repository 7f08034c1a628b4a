import functools

import jax
import numpy as np
import pytest

from pallas_kernels.segment_store import Segments, Visits, empty_store, look, reference, visit


def case(lanes, count, buckets, *, epochs=3):
    """Few tags and labels, so that segments are reinforced, evicted and rewired. Keys and labels use their top bits."""
    rng, shape = np.random.default_rng(0), (lanes, count)
    tags = rng.integers(-(2**19), 2**19, 4)[np.minimum(rng.geometric(0.6, shape), 4) - 1]
    labels = np.array([0, -1, 2**26 - 1, *range(1, 9)])[np.minimum(rng.geometric(0.35, shape), 11) - 1]
    fields = rng.integers(buckets, size=shape), tags << 12 | rng.integers(4096, size=shape), labels
    visits = Visits._make(x.astype(np.int32) for x in (*fields, np.sort(rng.integers(epochs, size=shape))))
    return empty_store(lanes, buckets), visits


def assert_equals_the_reference(run, store, visits):
    wanted_store, wanted = reference.visit(store, visits)
    store, first = run(store, Visits._make(field[:, :37] for field in visits))
    store, second = run(store, Visits._make(field[:, 37:] for field in visits))
    np.testing.assert_array_equal(store, wanted_store)
    np.testing.assert_array_equal(np.concatenate([first, second], axis=2), wanted)
    return wanted


def test_xla_equals_the_reference():
    found = assert_equals_the_reference(functools.partial(visit, backend="xla"), *case(3, 900, 3))
    assert (found.permanences.max(), found.permanences.all(-1).any(), found.labels.max()) == (7, True, 2**26 - 1)


def test_interpreted_triton_equals_the_reference():
    harness = pytest.importorskip("triton_harness")
    from pallas_kernels.segment_store import triton

    def run(store, visits):
        store, found = triton.visit(store, jax.device_put(visits), True)
        return store, Segments.unpack(found)

    with harness.interpreting():
        found = assert_equals_the_reference(run, *case(2, 150, 2, epochs=2))
        assert_equals_the_reference(run, *(sparse := case(2, 50, 40)))
        np.testing.assert_array_equal(triton.visit(*jax.device_put(sparse), False)[0], reference.visit(*sparse)[0])
    assert found.permanences.all(-1).any()


@pytest.mark.parametrize(("capability", "report"), [(80, False), (90, True)])
def test_triton_compiles_without_spills(capability, report):
    harness = pytest.importorskip("triton_harness")
    from pallas_kernels.segment_store import triton

    (kernel,) = harness.compile_for(capability, functools.partial(triton.visit, report=report), *case(6, 1000, 64))
    assert harness.resources(kernel)["STACK"] == 0


def after(labels):
    zeros = np.zeros((1, len(labels)), np.int32)
    found = look(visit(empty_store(1, 1), Visits(zeros, zeros, np.array([labels]), zeros))[0], zeros[:, 0])
    return {int(label): int(strength) for label, strength in zip(found.labels[0], found.permanences[0], strict=True)}


def test_the_weakest_and_then_the_oldest_segment_goes_and_the_others_fade():
    full = [0, 0, 0, 1, 2, 3, 4, 5, 6, 7]
    assert after(full) == {0: 3} | dict.fromkeys(range(1, 8), 1)
    assert after([*full, 8]) == {0: 2} | dict.fromkeys(range(2, 9), 1)
    assert after([*full, 8, 9, 10]) == dict.fromkeys(range(3, 11), 1)


def test_visits_of_the_wrong_shape_are_refused():
    store, visits = case(2, 5, 3)
    with pytest.raises(ValueError, match=r"must be \[2 lanes, visits\]"):
        visit(store, visits._replace(labels=visits.labels[:, :4]))


@pytest.mark.parametrize("backend", ["xla", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_loop_carries_a_donated_store_as_decoding_does(backend):
    store, visits = case(6, 200, 5)
    wanted_store, wanted = reference.visit(store, visits)
    loop = jax.jit(functools.partial(jax.lax.scan, functools.partial(visit, backend=backend)), donate_argnums=0)
    store, found = loop(store, Visits._make(field.reshape(6, 100, 2).swapaxes(0, 1) for field in visits))
    np.testing.assert_array_equal(store, wanted_store)
    np.testing.assert_array_equal(np.swapaxes(found, 1, 2).reshape(np.shape(wanted)), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "xla"])
@pytest.mark.parametrize("buckets", [1, 50, 100_000])
def test_the_gpu_equals_the_reference(backend, buckets):
    store, visits = case(6, 5000, buckets)
    assert_equals_the_reference(functools.partial(visit, backend=backend), store, visits)
    np.testing.assert_array_equal(visit(store, visits, report=False, backend=backend)[0], visit(store, visits)[0])
