"""A kernel that recomputes dS and adds it up in registers, so in a fixed order.

It makes what the backward kernel cannot, or not reproducibly. One producer warpgroup loads, and
each of two others owns 64 rows.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.gpu.backward import SCORE, TOTAL, WEIGHTED
from jflash._backends.hopper import tuning
from jflash._backends.mosaic import ptx, terms, tile_scheduler
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.masking import Place, Tests
from jflash._backends.mosaic.pipeline import Ring, Source, Tensor
from jflash._backends.mosaic.staging import write_out
from jflash._backends.mosaic.terms import Where
from jflash._backends.mosaic.tile import Ref, strips, zeros
from jflash._jax.numbers import Numeric


class Inputs(NamedTuple):
    """The pairs are the queries and dO, and the keys and the values."""

    rows: tuple[Tensor, Tensor]
    columns: tuple[Tensor, Tensor]
    tests: Tests
    terms: terms.Operands  # With the tables "peak", "log_sum" and "delta".
    tables: tile_scheduler.Tables


class Shared(NamedTuple):
    rows: tuple[Ring, ...]
    columns: tuple[Ring, ...]
    terms: terms.Rings
    items: Ring
    landed: Ref


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`outputs` are as `Backward.sweep` describes them."""

    config: tuning.Sweep
    queue: tile_scheduler.Queue
    counter: Ref | None
    inputs: Inputs
    outputs: dict[str, Ref]
    shared: Shared

    def roles(self) -> list[Role]:
        return [Role(self.add_up, 2, 232), Role(self.produce, 1, 40)]

    def produce(self, _: jax.Array) -> None:
        inputs, shared, by_tile = self.inputs, self.shared, self.config.by_tile

        def load(rings: Any, tensors: Any, n: Numeric, where: Where, tile: Numeric) -> None:
            for ring, tensor in zip(rings, tensors, strict=True):
                head = lax.div(where.head, np.int32(self.heads // tensor.array.shape[2]))
                ring.load(n, tensor, Source(where.batch, tile, head), shared.landed)

        def load_item(index: jax.Array, item: tile_scheduler.Item, first: Numeric) -> Numeric:
            def load_step(j: jax.Array, _: None) -> None:
                n, where = first + j, self.where(item, j)
                rows = functools.partial(
                    load, shared.rows, inputs.rows, where=where, tile=where.row
                )
                bias = functools.partial(terms.load_bias, inputs.terms, shared.terms, where=where)
                each_step, once = (rows, bias) if by_tile else (bias, rows)
                load(shared.columns, inputs.columns, n, where, where.column)
                terms.load_words(inputs.terms, shared.terms, n, where)
                each_step(n=n)
                pl.when(j == 0)(lambda: once(n=index))

            lax.fori_loop(0, item.walk.count, load_step, None)
            return first + item.walk.count

        self.queue.produce(inputs.tables, self.counter, shared.items, load_item, np.int32(0))

    def add_up(self, warpgroup: jax.Array) -> None:
        shared, by_tile = self.shared, self.config.by_tile

        def one_item(index: jax.Array, first: Numeric) -> Numeric:
            walk = tile_scheduler.read(shared.items, index).walk
            once: Any = [shared.terms.bias] if by_tile else shared.rows
            for ring in once:
                ring.wait(index)
            step = functools.partial(self.step, warpgroup, index, first)
            sums, start = {name: zeros(self.width(name)) for name in self.outputs}, 0
            if self.inputs.tests.can_hide:
                start = walk.masked
                sums = lax.fori_loop(0, start, functools.partial(step, True), sums)
            sums = lax.fori_loop(start, walk.count, functools.partial(step, False), sums)
            self.store(warpgroup, index, sums)
            for ring in once:
                ring.release(index)
            return first + walk.count

        for ring in (*shared.rows, *shared.columns, *shared.terms):
            if ring is not None:
                ring.open()
        tile_scheduler.consume(shared.items, one_item, np.int32(0))
        plgpu.wait_smem_to_gmem(0)

    def step(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        first: Numeric,
        masked: bool,
        j: jax.Array,
        sums: dict[str, jax.Array],
    ) -> dict[str, jax.Array]:
        shared, by_tile, n = self.shared, self.config.by_tile, first + j
        reader = terms.Reader(
            self.inputs.terms, shared.terms, n, index if by_tile else n, warpgroup
        )
        products = []
        for rows, columns in zip(shared.rows, shared.columns, strict=True):
            if by_tile:
                rows.wait(n)
            columns.wait(n)
            # n >> 30 is 0, but it keeps LLVM from hoisting addresses that would then spill.
            mine = rows[n if by_tile else index].rows_of(warpgroup + (n >> 30))
            products.append(ptx.mma(mine, columns[n].T))
        seen = self.seen(warpgroup, index, j) if masked else None
        reader.wait(bias=not by_tile)
        kept = reader.kept_bits()

        wanted = [name for name in sums if name != TOTAL and not name.startswith(WEIGHTED)]
        values, factor, slopes = reader.logits(ptx.wait(products[0], 1), None, wanted)
        values = values if seen is None else ptx.hide(values, seen)
        values = reader.plan.minus(values, reader.table("peak"))
        weights = ptx.pin(reader.plan.exp(values * factor - reader.table("log_sum")))
        d_weights = reader.dropped(ptx.wait(products[1]), kept)
        for ring in (*shared.rows * by_tile, *shared.columns[SCORE in sums :]):
            ring.release(n)
        d_logits = weights * (d_weights - reader.table("delta"))

        added = {name: reader.chained(d_logits, slope) for name, slope in slopes.items()}
        if TOTAL in sums:
            added[TOTAL] = d_logits
            added |= {WEIGHTED + name: reader.chained(weights, x) for name, x in slopes.items()}
        for name in sorted(sums.keys() - {SCORE}):
            parts = [added[name]] if by_tile else strips(added[name])
            sums = sums | {name: ptx.pin(functools.reduce(lax.add, parts, sums[name]))}
        if SCORE in sums:
            d_scores = added[SCORE].astype(self.inputs.rows[0].array.dtype)
            product = ptx.mma(d_scores, shared.columns[0][n], into=sums[SCORE])
        reader.release(bias=not by_tile)
        if SCORE in sums:
            sums = sums | {SCORE: ptx.wait(product)}
            shared.columns[0].release(n)
        return sums

    def seen(self, warpgroup: jax.Array, index: jax.Array, j: jax.Array) -> jax.Array:
        item = tile_scheduler.read(self.shared.items, index)
        batch, head, row, column = self.where(item, j)
        place = Place(batch, head, 128 * row + 64 * warpgroup, column, j < item.walk.irregular)
        return self.inputs.tests.seen(place, self.config.columns)

    def store(self, warpgroup: jax.Array, index: jax.Array, sums: dict[str, jax.Array]) -> None:
        item, gain = tile_scheduler.read(self.shared.items, index), self.inputs.terms.plan.gain
        _, _, row, column = self.where(item, np.int32(0))
        row, width = 128 * row + 64 * warpgroup, self.config.columns
        for name, x in sums.items():
            target = self.outputs[name]
            if name == SCORE:  # This warpgroup's queries have served, and their place is free.
                staging = self.shared.rows[0][index].rows_of(warpgroup)
                write_out(x * (item.scale * gain), staging, target, item.batch, row, item.head)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            elif self.config.by_tile:
                place = item.batch, item.head, pl.ds(row, 64), pl.ds(column * width, width)
                ptx.store(target.at[place], (x * gain).astype(target.dtype))
            else:
                target[item.batch, item.head, pl.ds(row, 64)] = x.sum(axis=1) * gain

    def width(self, name: str) -> int:
        """The columns of a sum."""
        if name == SCORE:
            return self.shared.columns[0].columns
        return self.config.columns if self.config.by_tile else 8

    @property
    def heads(self) -> int:
        return max(pair[0].array.shape[2] for pair in (self.inputs.rows, self.inputs.columns))

    def where(self, item: tile_scheduler.Item, j: Numeric) -> Where:
        word = self.queue.tile(self.inputs.tables, item, j)
        if not self.config.by_tile:
            return Where(item.batch, item.head, item.tile, word)
        columns = self.outputs["bias"].shape[3] // self.config.columns
        return Where(
            *tile_scheduler.divide(word, self.heads), *tile_scheduler.divide(item.tile, columns)
        )
