"""Streams for the temporal memory, and the comparison that holds a backend to the oracle."""

import jax
import numpy as np

from pallas_kernels.temporal_memory import empty_regions


def stream(seed, *, rows, length, groups, columns, vocabulary=12, starts=0.02, padding=0.05):
    """Phrases that recur, with noisy columns, so that segments are matched, reinforced, rewired and evicted."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(columns, size=(vocabulary, groups))
    phrases = rng.integers(vocabulary, size=(4, 6))
    picks = rng.integers(len(phrases), size=(rows, length // 6 + 1))
    labels = phrases[picks].reshape(rows, -1)[:, :length]
    labels = np.where(rng.random(labels.shape) < 0.1, rng.integers(vocabulary, size=labels.shape), labels)
    noisy = rng.random((rows, length, groups)) < 0.1
    active = np.where(noisy, rng.integers(columns, size=noisy.shape), codes[labels])
    labels = np.where(rng.random(labels.shape) < padding, -1, labels + 128_000)
    starts = rng.random(labels.shape) < starts
    # The first row opens with one token whose last column soon changes for good, which starves a synapse.
    active[0, :14], labels[0, :14], starts[0, :14] = 0, 5, False
    active[0, :2, -1] = 1
    return active.astype(np.uint8), labels.astype(np.int32), starts


def regions_for(operands, **shape):
    rows, _, groups = operands[0].shape
    return empty_regions(rows, groups=groups, **shape)


def assert_identical(got, expected):
    for (path, left), right in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(left, right, err_msg=jax.tree_util.keystr(path), strict=True)
