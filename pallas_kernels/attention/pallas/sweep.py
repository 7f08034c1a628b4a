"""How a block of the attention kernels walks over tiles."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.pallas.operands import TILE, Sizes, Tables, divide
from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, bf16, f32

FIELDS = 3


class Plan(NamedTuple):
    workers: int
    stages: int
    heads: int = 1
    registers: int = 0
    producer: int = 0
    lag: int = 1
    section: int = 4


def launch(body: Callable[..., None], write: Any, sizes: Sizes, plan: Plan, kept: int, of_keys: bool = False) -> Any:
    scratch = {
        "own_s": mosaic.operand_buffer(plan.workers, kept, TILE, sizes.size),
        "out_s": mosaic.operand_buffer(plan.workers, 1 + of_keys, TILE, sizes.size) if plan.heads > 1 else None,
        "ring_s": mosaic.operand_buffer(plan.stages, 2, TILE, sizes.size),
        "fields_s": plgpu.SMEM((plan.stages, FIELDS, TILE), f32) if of_keys else None,
        "own_loaded": plgpu.Barrier(num_arrivals=kept, num_barriers=plan.workers),
        "loaded": plgpu.Barrier(num_arrivals=2 + of_keys, num_barriers=plan.stages),
        "released": plgpu.Barrier(num_arrivals=plan.workers, num_barriers=plan.stages),
    }
    blocks = sizes.rows * (sizes.heads // plan.heads) * pl.cdiv(sizes.tiles, plan.workers)
    return mosaic.kernel(
        body, write, {"block": blocks}, scratch_types=scratch, num_threads=plan.workers + plan.producer, thread_name="worker"
    )


class Block:
    def __init__(
        self, sizes: Sizes, plan: Plan, sight: Tables, smem: dict[str, Ref], kept: Sequence[Ref], passing: Sequence[Ref], fields: Ref = None
    ) -> None:
        self._sizes, self._plan, self._smem, self._kept, self._passing, self._fields = sizes, plan, smem, kept, passing, fields
        self._of_keys, self._worker = fields is not None, lax.axis_index("worker")
        bands, groups, end = pl.cdiv(sizes.tiles, plan.workers), sizes.heads // plan.heads, sizes.tiles - 1
        block = lax.axis_index("block")
        together = max(n for n in range(1, 12 * plan.section // plan.heads + 1) if sizes.rows * groups % n == 0)
        rest, member = divide(block, together)
        section, band = divide(rest, bands)
        self.row, group = divide(section * together + member, groups)
        self._head = group * plan.heads
        nearest = band * plan.workers
        self._has_tile = nearest + self._worker <= end
        places = nearest, jnp.minimum(nearest + self._worker, end), jnp.minimum(nearest + plan.workers - 1, end)
        if self._of_keys:
            self._low, self.tile, highest = places
            self._first, self._last = self.tile, sight.last[self.row, self.tile]
            self._whole, high = sight.last_whole[self.row, self.tile], sight.last[self.row, highest]
        else:
            high, self.tile, lowest = (end - place for place in places)
            self._first, self._last = sight.first[self.row, self.tile], self.tile
            self._whole, self._low = sight.first_whole[self.row, self.tile], sight.first[self.row, lowest]
        self._count = high + 1 - self._low

    def vectors(self, array: Any, head: Array, tile: Array | None = None) -> Ref:
        return self._sizes.piece(*array, self.row, self.tile if tile is None else tile, head)

    def run(self, one_head: Callable[[Array, list[Any]], None]) -> None:
        plan, smem = self._plan, self._smem
        total = self._count * plan.heads

        def head(index: Array) -> None:
            if plan.heads > 1:
                @pl.when(index + 1 < plan.heads)
                def _() -> None:
                    for array in self._kept:
                        plgpu.async_prefetch(self.vectors(array, self._head + index + 1))

            plgpu.barrier_wait(smem["own_loaded"].at[self._worker])
            own = [smem["own_s"].at[self._worker, i] for i in range(len(self._kept))]
            one_head(self._head + index, [mosaic.load(ref) if i < plan.registers else ref for i, ref in enumerate(own)])

        def work() -> None:
            @pl.when(self._has_tile)
            def _() -> None:
                self._fetch_own(self._head)
                head(jnp.int32(0)) if plan.heads == 1 else pl.loop(0, plan.heads)(head)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)

            if self._sizes.tiles % plan.workers:
                pl.when(~self._has_tile)(lambda: self._skip(0, total))

        def drain() -> None:
            @pl.loop(jnp.maximum(total - plan.stages, 0), total)
            def _(step: Array) -> None:
                plgpu.barrier_wait(smem["released"].at[lax.rem(step, plan.stages)])

        if plan.producer:
            @pl.when(self._worker == plan.workers)
            def _() -> None:
                plgpu.set_max_registers(32 if plan.workers > 2 else 40, action="decrease")

                @pl.loop(0, total)
                def _(step: Array) -> None:
                    pl.when(step >= plan.stages)(lambda: plgpu.barrier_wait(smem["released"].at[lax.rem(step, plan.stages)]))
                    self._fetch(step)

                drain()

            @pl.when(self._worker < plan.workers)
            def _() -> None:
                plgpu.set_max_registers({2: 232, 3: 160, 4: 112}[plan.workers], action="increase")
                work()
        else:
            pl.when(self._worker == 0)(lambda: pl.loop(0, jnp.minimum(plan.stages, total))(self._fetch))
            work()
            pl.when(self._worker == 0)(drain)

    def sweep[T](self, head: Array, visit: Callable[[T, Array, Array], T], start: T, finish: Any) -> None:
        base = (head - self._head) * self._count
        self._skip(base, base + self._first - self._low)

        def one_tile(tile: Array, carry: T) -> T:
            return self._step(base + tile - self._low, lambda slot: visit(carry, tile, slot))

        result: T = lax.fori_loop(self._first, self._last + 1, one_tile, start)
        if self._plan.heads > 1:
            plgpu.commit_smem()
            pl.when(head + 1 < self._head + self._plan.heads)(lambda: self._fetch_own(head + 1))
        finish(result)
        self._skip(base + self._last + 1 - self._low, base + self._count)

    def masked(self, scores: Array, tile: Array, reach: Callable[[], Array]) -> Array:
        def mask() -> Array:
            ahead = mosaic.index(0, (TILE, 8)) - mosaic.index(1, (TILE, 8)) + (self.tile - tile) * TILE
            age = jnp.concatenate([i - ahead if self._of_keys else ahead - i for i in range(0, TILE, 8)], axis=1)
            return jnp.where(_unsigned(age) <= _unsigned(reach()), scores, -jnp.inf)

        is_cut = tile > self._whole if self._of_keys else tile < self._whole
        result: Array = lax.cond(is_cut | (tile == self.tile), mask, lambda: scores)
        return result

    def store(self, head: Array, *results: tuple[Ref, Array]) -> None:
        buffers = self._smem["out_s" if self._plan.heads > 1 else "own_s"].at[self._worker]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for i, (_, values) in enumerate(results):
            buffers[i] = values.astype(bf16)
        plgpu.commit_smem()
        for i, (target, _) in enumerate(results):
            plgpu.copy_smem_to_gmem(buffers.at[i], self.vectors(target, head))

    def _fetch_own(self, head: Array) -> None:
        copies = [(self.vectors(array, head), self._smem["own_s"].at[self._worker, i]) for i, array in enumerate(self._kept)]
        mosaic.fetch(self._smem["own_loaded"].at[self._worker], *copies)

    def _fetch(self, step: Array) -> None:
        index, place = divide(step, self._count) if self._plan.heads > 1 else (0, step)
        head, tile, slot = self._head + index, self._low + place, lax.rem(step, self._plan.stages)
        copies = [(self.vectors(array, head, tile), self._smem["ring_s"].at[slot, i]) for i, array in enumerate(self._passing)]
        if self._of_keys:
            copies.append((self._fields.at[self.row, head, tile], self._smem["fields_s"].at[slot]))
        mosaic.fetch(self._smem["loaded"].at[slot], *copies)

    def _step[T](self, step: Array, use: Callable[[Array], T]) -> T:
        plan, smem = self._plan, self._smem
        slot, old = lax.rem(step, plan.stages), step - plan.lag

        def refill() -> None:
            plgpu.barrier_wait(smem["released"].at[lax.rem(old, plan.stages)])
            self._fetch(old + plan.stages)

        if not plan.producer:
            pl.when((self._worker == 0) & (old >= 0) & (old + plan.stages < self._count * plan.heads))(refill)

        plgpu.barrier_wait(smem["loaded"].at[slot])
        result = use(slot)
        plgpu.barrier_arrive(smem["released"].at[slot])
        return result

    def _skip(self, start: Array | int, stop: Array) -> None:
        if self._plan.workers > 1:
            pl.loop(start, stop)(lambda step: self._step(step, lambda _: None))


def _unsigned(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.uint32)
