from pathlib import Path

import numpy as np
import pytest
from memory_cases import assert_identical, stream

from hydra_jax.base.errors import HydraError
from hydra_jax.htm import PoolerConfig, Retina, SpatialPooler, TemporalMemory, storage

STORED = Path(__file__).parent / "stored"


def test_a_saved_memory_carries_on(tmp_path):
    columns, labels, _ = stream(0, rows=2, length=60, groups=8, columns=4)
    memory, _ = TemporalMemory.create(streams=2, groups=8, columns=4, cells=8)(columns, labels=labels)
    memory.save(tmp_path / "memory")
    loaded = TemporalMemory.load(tmp_path / "memory")
    assert loaded.rule == memory.rule
    assert_identical(loaded(columns, labels=labels)[1], memory(columns, labels=labels)[1])


def test_a_saved_pooler_carries_on(tmp_path):
    sdrs = np.arange(40).reshape(10, 4)
    pooler = SpatialPooler.create(PoolerConfig(groups=2, columns=4, boost=1), inputs=40)
    pooler = pooler.learn(sdrs, pooler(sdrs))
    pooler.save(tmp_path / "pooler")
    loaded = SpatialPooler.load(tmp_path / "pooler")
    assert_identical(loaded.learn(sdrs, loaded(sdrs)), pooler.learn(sdrs, pooler(sdrs)))


def test_files_of_format_1_still_open():
    assert Retina.load(STORED / "retina-1.npz").nearest(0, 2) == [(1, 5), (5, 1)]
    assert SpatialPooler.load(STORED / "pooler-1.npz")(np.arange(12).reshape(3, 4)).ravel().tolist() == [
        2,
        0,
        0,
        0,
        2,
        3,
    ]
    # This memory has seen the labels 0, 1, 2 and 3, each with that column in both groups.
    _, activity = TemporalMemory.load(STORED / "memory-1.npz")([[[1, 1], [2, 2]]], labels=[[1, 2]])
    assert activity.successors.max(-1).tolist() == [[2, 3]]
    assert activity.anomaly.tolist() == [[1, 0]]


def test_unusable_files_are_named(tmp_path, monkeypatch):
    path = tmp_path / "file"
    with pytest.raises(HydraError, match="cannot read the retina"):
        Retina.load(path)
    with pytest.raises(HydraError, match="holds a spatial pooler, not a retina"):
        Retina.load(STORED / "pooler-1.npz")

    retina, whole = Retina.load(STORED / "retina-1.npz"), (STORED / "retina-1.npz").read_bytes()
    at = whole.index(retina.fingerprints.tobytes())
    for content in (b"", b"text", whole[:-40], whole[:at] + b"\xff" + whole[at + 1 :]):
        path.write_bytes(content)
        with pytest.raises(HydraError, match="damaged"):
            Retina.load(path)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", 2)
        retina.save(path)
    with pytest.raises(HydraError, match="has format version 2, and this release reads up to 1"):
        Retina.load(path)
