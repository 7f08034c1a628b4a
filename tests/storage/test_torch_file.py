import os
import pickle
import zipfile

import numpy as np
import pytest
from format_cases import FIXTURES

from hydra_jax import HydraError
from hydra_jax.storage import torch_file
from hydra_jax.storage.tensors import BFLOAT16

VIEWS = FIXTURES / "torch_views.bin"
BASE = np.arange(24, dtype=np.float32).reshape(4, 6)


def rewritten(folder, changes):
    with zipfile.ZipFile(VIEWS) as old, zipfile.ZipFile(folder / "changed.bin", "w") as new:
        for name in old.namelist():
            new.writestr(name, changes.get(name.partition("/")[2], old.read(name)))
    return folder / "changed.bin"


def assert_equal(found, wanted):
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        np.testing.assert_array_equal(found[name], tensor, name, strict=True)


def test_what_pytorch_saved_is_read_and_can_be_saved_again(tmp_path):
    wanted = dict.fromkeys(("weight", "tied"), BASE[:2, :2])
    wanted |= {"whole": BASE, "transposed": BASE.T, "part": BASE[1:, 2::2], "parameter": BASE.astype(BFLOAT16)}
    wanted |= {"half": BASE.astype(np.float16), "double": BASE.astype(np.float64)}
    assert_equal(torch_file.load(VIEWS), wanted)
    torch_file.save(tmp_path / "again.bin", wanted)
    assert_equal(torch_file.load(tmp_path / "again.bin"), wanted)
    with zipfile.ZipFile(tmp_path / "again.bin") as archive:
        assert sum("/data/" in name for name in archive.namelist()) == len(wanted) - 1


def test_code_in_a_pickle_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(HydraError, match=r"asks for \w+\.mkdir"):
        torch_file.load(rewritten(tmp_path, {"data.pkl": pickle.dumps({"weight": MakesAFolder()})}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.pkl": pickle.dumps({"model": {}, "step": 5})}, "more than named tensors"),
        ({"data.pkl": b"\x80\x02}"}, "Cannot read"),
        ({"data/1": bytes(92)}, "reaches outside storage 1"),
        ({"byteorder": b"big"}, "big-endian"),
    ],
)
def test_other_contents_are_refused(tmp_path, changes, message):
    with pytest.raises(HydraError, match=message):
        torch_file.load(rewritten(tmp_path, changes))


def test_a_damaged_file_is_refused_or_reads_the_same(tmp_path):
    whole, wanted, refused = VIEWS.read_bytes(), torch_file.load(VIEWS), 0
    for at in range(0, len(whole), 23):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            (tmp_path / "damaged.bin").write_bytes(content)
            try:
                assert_equal(torch_file.load(tmp_path / "damaged.bin"), wanted)
            except HydraError:
                refused += 1
    assert refused > len(whole) // 23
