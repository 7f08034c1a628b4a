import numpy as np
import pytest

from hydra_jax.base.errors import HydraError
from hydra_jax.htm import PoolerConfig, SpatialPooler, TemporalMemory


def test_pooled_sdrs_tell_abcd_from_xbcy():
    sdrs = np.random.default_rng(0).random((6, 2048)).argsort(1)[:, :40]
    codes = np.asarray(SpatialPooler.create(PoolerConfig(), inputs=2048)(sdrs))[..., 0]
    labels = np.array([["ABCDXY".index(letter) for letter in "ABCDXBCY"]])
    starts = np.array([[True, False, False, False] * 2])

    memory, first = TemporalMemory.create()(codes[labels], labels=labels, starts=starts)
    # After a surprising B, C is expected and then D, which may share a column with Y.
    assert first.anomaly[0].tolist() == [1, 1, 1, 1, 1, 1, 0, (codes[3] != codes[5]).mean()]
    _, second = memory(codes[labels], labels=labels, starts=starts)
    assert not second.anomaly[~starts].any()
    assert (second.winners[0, 2] != second.winners[0, 6]).all()
    for step, expected in ((2, "D"), (6, "Y")):
        levels = second.levels[0, step]
        assert {"ABCDXY"[label] for label in second.successors[0, step][levels == levels.max()]} == {expected}

    _, crossed = memory(codes[labels[:, [0, 1, 2, 7]]], starts=starts[:, :4])
    assert crossed.anomaly[0, -1] > 0.9


def test_a_full_region_recalls_recent_transitions_and_not_old_ones():
    codes = np.random.default_rng(0).integers(16, size=(1000, 16))
    labels = np.arange(1000)[None]
    memory, _ = TemporalMemory.create(groups=16, columns=16, cells=8)(codes[labels], labels=labels)
    assert (memory.regions.stamps > 0).all()

    def recalled(span):
        _, activity = memory(codes[span], labels=span)
        return (activity.successors == span[..., None] + 1).any(-1).mean()

    assert recalled(labels[:, -21:-1]) == 1
    assert recalled(labels[:, 1:21]) == 0


def test_bad_columns_are_named():
    memory = TemporalMemory.create(groups=8, columns=4, cells=2)
    with pytest.raises(HydraError, match="from 0 to 3"):
        memory(np.full((1, 2, 8), 4))
    for shape in [(2, 8), (2, 3, 8), (1, 3, 4)]:
        with pytest.raises(HydraError, match="1 streams, length, 8 groups"):
            memory(np.zeros(shape, int))
    worn = TemporalMemory(memory.regions._replace(clock=np.array([2**31 - 2], np.int32)), memory.rule)
    with pytest.raises(HydraError, match="create a new one"):
        worn(np.zeros((1, 2, 8), int))
