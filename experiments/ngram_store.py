"""An exact n-gram store that stands in the long-term memory's place: the same votes, with nothing lost or confused."""

import numpy as np

from hydra_jax.htm.long_term import HISTORY, ORDERS, Votes
from pallas_kernels.segment_store.layout import MAX_PERMANENCE, SLOTS

DEPTH = HISTORY + 1


class NgramStore:
    """Every position's context, newest token first, in sorted order. It takes 60 bytes a token."""

    def __init__(self, tokens, bos):
        keys = _keys(_contexts(tokens, bos)[:-1])
        order = np.argsort(keys, kind="stable")
        self._keys, self._successors, self._bos = keys[order], tokens[1:][order], bos

    def votes(self, tokens):
        """`Votes` for each of `tokens`, as one row: at each order, the commonest successors."""
        contexts, spans = _contexts(tokens, self._bos), {}
        for depth in range(min(ORDERS), DEPTH + 1):
            low, high = (_keys(np.where(np.arange(DEPTH) < depth, contexts, fill)) for fill in (0, 2**31 - 1))
            span = np.searchsorted(self._keys, low), np.searchsorted(self._keys, high, "right")
            spans[depth] = np.stack(span, 1) * (contexts[:, [depth - 1]] > 0)
        votes = np.zeros((3, len(tokens), len(ORDERS), SLOTS), np.int32)
        votes[0] = -1
        for index, order in enumerate(ORDERS):
            for at in np.flatnonzero(np.diff(spans[order])):
                found, *deeper = (self._successors[slice(*spans[order + more][at])] for more in range(3))
                successors, counts = np.unique(found, return_counts=True)
                best = np.argsort(-counts, kind="stable")[:SLOTS]
                depths = order + sum((successors[best, None] == each).any(1) for each in deeper)
                votes[:, at, index, : len(best)] = successors[best], depths, counts[best].clip(max=MAX_PERMANENCE)
        return Votes(*votes.reshape(3, 1, len(tokens), -1))


def _contexts(tokens, bos):
    """Each token plus one and those before it, with zeros before its document's start."""
    index = np.arange(len(tokens))
    earlier = index[:, None] - np.arange(DEPTH)
    return np.where(earlier >= np.maximum.accumulate(index * (tokens == bos))[:, None], tokens[earlier.clip(0)] + 1, 0)


def _keys(contexts):
    return np.ascontiguousarray(contexts, ">u4").view(f"S{4 * DEPTH}")[:, 0]
