import numpy as np
import pytest
from format_cases import FIXTURES
from hypothesis import given, settings
from hypothesis import strategies as st

from hydra_jax.model import Role
from hydra_jax.storage import model_folder, nf12
from hydra_jax.storage.tensors import BFLOAT16


def gaussian(shape, std=0.02):
    return np.random.default_rng(0).normal(0, std, shape).astype(BFLOAT16).view(np.uint16)


@pytest.mark.parametrize("strip", [1, 1 << 18])
def test_the_bytes_are_the_golden_ones(strip, monkeypatch):
    monkeypatch.setattr(nf12, "_STRIP_VALUES", strip)
    golden = np.load(FIXTURES / "nf12_golden.npz")
    cases = {key.partition(".")[0] for key in golden}
    assert len(cases) == 10
    for case in cases:
        bits = golden[f"{case}.input"]
        wanted = nf12.Packed(*(golden[f"{case}.nf12_{field}"] for field in nf12.Packed._fields))
        for found, part in zip(nf12.pack(bits), wanted, strict=True):
            np.testing.assert_array_equal(found, part, case, strict=True)
        np.testing.assert_array_equal(nf12.unpack(wanted, bits.shape), golden[f"{case}.decoded"], case, strict=True)


def test_every_bit_pattern_comes_back_both_packed_and_as_an_escape():
    every = np.arange(1 << 16, dtype=np.uint16)
    assert np.array_equal(nf12.unpack(nf12.pack(every.reshape(256, 256)), (256, 256)).ravel(), every)
    rng = np.random.default_rng(0)
    for base in range(0, 128, 8):
        window = rng.permutation(every[(every >> 8 & 120) == base]).reshape(64, 64)
        packed = nf12.pack(window)
        assert (packed.exp_base.item(), len(packed.escapes)) == (base, 0)
        assert np.array_equal(nf12.unpack(packed, window.shape), window)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.integers(1, 50), st.integers(1, 140), st.floats(-38, 37), st.floats(0, 1))
def test_any_shape_comes_back(rows, columns, scale, noise):
    rng = np.random.default_rng(rows)
    bits = gaussian((columns, rows), 10**scale).T
    bits = np.where(rng.random(bits.shape) < noise**4, rng.integers(0, 1 << 16, bits.shape, np.uint16), bits)
    np.testing.assert_array_equal(nf12.unpack(nf12.pack(bits), bits.shape), bits, strict=True)


def test_padding_adds_no_escapes():
    packed = nf12.pack(gaussian((200, 200)))
    assert packed.packed.shape == (208, 384)
    assert packed.nbytes < 1.01 * packed.packed.nbytes


def test_a_kernel_is_packed_as_outputs_by_inputs_unless_it_would_grow():
    bits = gaussian((64, 32))
    found = model_folder.to_tensors("up.kernel", bits.view(BFLOAT16).astype(np.float32), Role.MATRIX, "nf12")
    assert list(found) == ["up.nf12_packed", "up.nf12_escapes", "up.nf12_exp_base"]
    assert np.array_equal(found["up.nf12_packed"], nf12.pack(bits.T).packed)
    for kernel in (np.zeros((64, 64), np.float32), np.ones((8, 8), np.float32)):
        found = model_folder.to_tensors("up.kernel", kernel, Role.MATRIX, "nf12")
        assert {name: tensor.dtype for name, tensor in found.items()} == {"up.kernel": BFLOAT16}


def test_data_that_does_not_fit_is_refused():
    packed = nf12.pack(np.zeros((16, 64), np.uint16))
    with pytest.raises(ValueError, match="does not hold a matrix"):
        nf12.unpack(packed, (17, 64))
    with pytest.raises(ValueError, match="beyond its 127 escapes"):
        nf12.unpack(packed._replace(escapes=packed.escapes[1:]), (16, 64))
