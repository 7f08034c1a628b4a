"""Runs the Mosaic GPU kernels without a GPU."""

import contextlib
import io
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src import callback, effects
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import backends
from pallas_kernels.common import mosaic, patches


def pretend_hopper():
    return backends.assuming("H200", (9, 0))


def _multiply(*sums, meanwhile=lambda: None):
    """The interpreter's wgmma takes neither a factor in registers nor an accumulator that starts from a value."""

    def product(left, right):
        left = left if isinstance(left, jax.Array) else left[...]
        return jnp.dot(left.astype(jnp.float32), right[...].astype(jnp.float32), precision="highest")

    result = meanwhile()  # First, so that a write which would race with the products spoils them.
    totals = [sum((product(*pair) for pair in products), 0 if start is None else start) for products, start in sums]
    return (*totals, result)


def _per_warp(ref):
    return jnp.repeat(ref[...], mosaic.ROWS // ref.shape[0], axis=0)


def _store_warp_sums(ref, tile):
    ref[...] = tile.reshape(patches.WARPS, -1, tile.shape[1]).sum(axis=1)


@contextlib.contextmanager
def interpreted():
    """Interprets kernels on the CPU, where memory starts as NaN, and fails if any of them has a race."""
    rematerialisable = {*effects.remat_allowed_effects._effect_types, callback.OrderedIOEffect}
    with (
        backends.assuming("an interpreted H200", (9, 0)),  # Its own name keeps these traces apart from the real ones.
        mock.patch.object(mosaic, "multiply", _multiply),
        mock.patch.object(patches, "widen", lambda tile: tile.astype(jnp.float32)),  # Inline PTX.
        mock.patch.object(patches, "reciprocal", jnp.reciprocal),
        mock.patch.object(patches, "per_warp", _per_warp),  # The interpreter has no warps.
        mock.patch.object(patches, "store_warp_sums", _store_warp_sums),
        mock.patch.object(patches, "store_last_row", lambda ref, tile: mosaic.store(ref, tile[-1])),
        mock.patch.object(patches, "overlay", lambda _, tiled: tiled),  # Nor do its unions share their bytes.
        mock.patch.object(patches, "views", lambda buffer: [buffer, buffer]),
        # The interpreter's callbacks are an effect, which `remat` would refuse to repeat.
        mock.patch.object(effects.remat_allowed_effects, "_effect_types", rematerialisable),
        jax.default_device(jax.devices("cpu")[0]),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
        contextlib.redirect_stdout(io.StringIO()) as report,
    ):
        yield
        jax.effects_barrier()
    assert "RACE DETECTED" not in report.getvalue(), report.getvalue()[:2000]
