"""The segment store in plain Python, a visit at a time. Every backend equals it bit for bit."""

import dataclasses
from typing import Any

import numpy as np

from pallas_kernels.segment_store import layout
from pallas_kernels.segment_store.layout import SLOTS, Segments, Store, Visits


@dataclasses.dataclass
class _Segment:
    key: int
    label: int
    permanence: int
    age: int


def visit(store: Store, visits: Visits) -> tuple[Any, Segments]:
    """The op's definition. It returns NumPy arrays."""
    words, fields = np.array(store), np.stack(visits, axis=-1)
    found: Any = np.zeros((*fields.shape[:2], 2 * SLOTS), np.int32)
    for lane, time in np.ndindex(fields.shape[:2]):
        bucket, key, label, epoch = fields[lane, time].tolist()
        if words[lane, bucket, -1] == epoch:
            found[lane, time] = words[lane, bucket, :-1]
        if label >= 0:
            segments = _unpack(found[lane, time])
            _learn(segments, key, label)
            words[lane, bucket] = np.array([*_pack(segments), epoch]).astype(np.int32)
    return words, Segments.unpack(found)


def _learn(segments: list[_Segment], key: int, label: int) -> None:
    used = [each for each in segments if each.permanence]
    same = (each for each in used if (each.key ^ key) >> layout.SYNAPSE_BITS == 0 and each.label == label)
    known = next(same, None)
    learner = known or min(segments, key=lambda each: (each.permanence, -each.age))
    for each in used:
        if each is not learner:
            each.age += each.age < learner.age or not learner.permanence
            if not known and learner.permanence:
                each.permanence = max(each.permanence - 1, 1)
    learner.permanence = min(known.permanence + 1, layout.MAX_PERMANENCE) if known else 1
    learner.key, learner.label, learner.age = key, label, 0


def _unpack(words: Any) -> list[_Segment]:
    fields = *Segments.unpack(words), words[SLOTS:] & layout.AGE_MASK
    return [_Segment(*each) for each in np.stack(fields, axis=-1).tolist()]


def _pack(segments: list[_Segment]) -> list[int]:
    values = (s.label << layout.LABEL_SHIFT | s.permanence << layout.PERMANENCE_SHIFT | s.age for s in segments)
    return [*(each.key for each in segments), *values]
