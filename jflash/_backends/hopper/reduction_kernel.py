"""The reduction kernel: recomputes dS and adds it up in registers, so in a fixed order.

It makes what the backward kernel cannot, or not reproducibly. One producer warpgroup loads, and
each of two consumers owns 64 of a tile's 128 rows.

    A work tile is        Its steps are                    It sums
    a tile of queries     tiles of keys                    dQ, and tables of heads and queries
    a tile of keys        tiles of queries                 tables of keys
    a tile of the bias    the heads that share that tile   dBias
    a diagonal of tiles   the tiles along it               a table along diagonals

The last two sum whole tiles, `by_tile`, and load the rows' tensors at each step. The others load
them once. So does a tile of the bias load that. `reduction_wide` has the consumers for wide heads.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from jax import lax

from jflash._backends.gpu.backward import SCORE, TOTAL, VALUE, WEIGHTED
from jflash._backends.hopper import tuning, wgmma
from jflash._backends.hopper.walking import WalkingBlock
from jflash._backends.mosaic import branches, ptx, tile_scheduler
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.logits import Derivatives, TermsReader
from jflash._backends.mosaic.pipeline import Pipeline, open_all
from jflash._backends.mosaic.staging import write_out
from jflash._backends.mosaic.terms import ScoreTile
from jflash._backends.mosaic.tile import Ref, strips, zeros
from jflash._backends.mosaic.tile_scheduler import WorkTile, divide
from jflash._jax.numbers import Numeric, ceil_div
from jflash._schedule.walks import HEADER

#: By the names of the kernel's outputs.
NamedSums: TypeAlias = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class ReductionKernel(WalkingBlock):
    """One side's tensors are (Q, dO) and the other's (K, V), so the second ones give dP.

    The terms have the tables "peak", "minus log_sum" (base 2) and "delta". `outputs` are as
    `BackwardPass.reduction` describes them. That of a table along diagonals has
    `ptx.store_diagonal_sums` for each diagonal of tiles.
    """

    config: tuning.ReductionConfig
    outputs: dict[str, Ref]

    def roles(self) -> list[Role]:
        return [Role(self.consume, 2, registers=232), Role.of_warps(40, (self.produce, 1))]

    def load_step(self, index: jax.Array, j: jax.Array, n: Numeric, at: ScoreTile) -> None:
        if not self.config.by_tile:
            super().load_step(index, j, n, at)
            return
        self.load_columns(at, n)
        self.load_rows(at, n)
        self.load_bias(index, j, n, at)

    def load_bias(self, index: jax.Array, j: jax.Array, n: Numeric, at: ScoreTile) -> None:
        load = functools.partial(self.inputs.terms.load_bias, self.shared.terms, at=at)
        if self.holds_bias:
            branches.when_in_a_warp(j == 0, lambda: load(index))
        else:
            load(n)

    @property
    def loaded_once(self) -> tuple[Pipeline, ...]:
        """For each work tile."""
        if not self.config.by_tile:
            return self.shared.rows
        bias = self.shared.terms.bias
        return (bias,) if bias is not None and self.holds_bias else ()

    @property
    def holds_bias(self) -> bool:
        """Whether a work tile is a tile of the bias."""
        return self.config.by_tile and "bias" in self.outputs

    def reader(self, warpgroup: Numeric, index: jax.Array, n: Numeric) -> TermsReader:
        return super().reader(warpgroup, index, n)._replace(bias_n=index if self.holds_bias else n)

    def consume(self, warpgroup: jax.Array) -> None:
        shared = self.shared
        loaded_once = self.loaded_once

        def one_work_tile(index: jax.Array, first: Numeric) -> Numeric:
            walk = tile_scheduler.read(shared.work_tiles, index).walk
            for pipeline in loaded_once:
                pipeline.wait(index)
            step = functools.partial(self.step, warpgroup, index, first)
            sums = {name: zeros(self.width(name)) for name in self.outputs}
            first_full = 0
            if self.inputs.tests.can_hide:
                first_full = walk.masked
                sums = lax.fori_loop(0, first_full, functools.partial(step, True), sums)
            sums = lax.fori_loop(first_full, walk.count, functools.partial(step, False), sums)
            self.store(warpgroup, index, sums)
            for pipeline in loaded_once:
                pipeline.release(index)
            return first + walk.count

        open_all(*shared.rows, *shared.columns, *shared.terms)
        tile_scheduler.consume(shared.work_tiles, one_work_tile, np.int32(0))
        plgpu.wait_smem_to_gmem(0)

    def step(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        first: Numeric,
        is_masked: bool,
        j: jax.Array,
        sums: NamedSums,
    ) -> NamedSums:
        shared = self.shared
        by_tile = self.config.by_tile
        makes_dq = SCORE in sums
        n = first + j
        reader = self.reader(warpgroup, index, n)
        scores, d_weights = (
            self.start_on_arrival(warpgroup, index, n, rows, columns)
            for rows, columns in zip(shared.rows, shared.columns, strict=True)
        )
        seen = self.seen(warpgroup, index, j) if is_masked else None
        reader.wait(bias=not self.holds_bias)
        kept_bits = reader.kept_bits()

        weights, derivatives = self.weights(
            reader,
            wgmma.wait(scores, pending=1),
            sums,
            lambda x: x if seen is None else ptx.hide(x, seen),
        )
        d_kept = reader.dropped(wgmma.wait(d_weights), kept_bits)
        used_up = shared.columns[1:] if makes_dq else shared.columns  # dQ still needs the keys.
        for pipeline in (*shared.rows, *used_up) if by_tile else used_up:
            pipeline.release(n)
        sums, d_scores = self.summed(reader, sums, weights, derivatives, d_kept)
        keys = shared.columns[0]
        if d_scores is not None:
            d_query = wgmma.start(d_scores, keys[n], into=sums[SCORE])
        reader.release(bias=not self.holds_bias)
        if makes_dq:
            sums = sums | {SCORE: wgmma.wait(d_query)}
            keys.release(n)
        return sums

    def weights(
        self,
        reader: TermsReader,
        scores: jax.Array,
        sums: NamedSums,
        hide: Callable[[jax.Array], jax.Array],
    ) -> tuple[jax.Array, Derivatives]:
        """P, and the logits' derivatives that these sums need."""
        wanted = [x for x in sums if x not in (TOTAL, VALUE) and not x.startswith(WEIGHTED)]
        values, factor, derivatives = reader.logits(scores, None, wanted)
        return self.weights_again(reader, hide(values), factor), derivatives

    def summed(
        self,
        reader: TermsReader,
        sums: NamedSums,
        weights: jax.Array,
        derivatives: Derivatives,
        d_kept: jax.Array,
    ) -> tuple[NamedSums, jax.Array | None]:
        """With a step's share of all sums but `SCORE`, and the dS for that one's product."""
        d_logits = weights * (d_kept - reader.table("delta"))
        added = {name: reader.chained(d_logits, x) for name, x in derivatives.items()}
        if TOTAL in sums:
            added[TOTAL] = d_logits
            added |= {WEIGHTED + k: reader.chained(weights, x) for k, x in derivatives.items()}
        for name in sorted(sums.keys() - {SCORE}):
            parts = [added[name]] if self.config.by_tile else strips(added[name])
            sums = sums | {name: ptx.pin(functools.reduce(lax.add, parts, sums[name]))}
        return sums, added[SCORE].astype(self.dtype) if SCORE in sums else None

    def start_on_arrival(
        self, warpgroup: jax.Array, index: jax.Array, n: Numeric, rows: Pipeline, columns: Pipeline
    ) -> wgmma.InFlight:
        if self.config.by_tile:
            rows.wait(n)
        columns.wait(n)
        return self.start_product(warpgroup, n if self.config.by_tile else index, n, rows, columns)

    def store(self, warpgroup: Numeric, index: jax.Array, sums: NamedSums) -> None:
        work = tile_scheduler.read(self.shared.work_tiles, index)
        gain = self.inputs.terms.plan.gain
        width = self.config.columns
        tile, column = self.in_bias(work) if self.holds_bias else (work.tile, 0)
        row = self.config.rows * tile + 64 * warpgroup
        for name, x in sums.items():
            target = self.outputs[name]
            if name == SCORE:  # This warpgroup's queries have served, so their slot can stage dQ.
                staging = self.shared.rows[0][index].rows_of(warpgroup)
                write_out(x * (work.scale * gain), staging, target, work.batch, row, work.head)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            elif self.holds_bias:
                place = work.batch, work.head, pl.ds(row, 64), pl.ds(column * width, width)
                ptx.store(target.at[place], (x * gain).astype(target.dtype))
            elif self.config.by_tile:
                warps = pl.ds(4 * warpgroup, 4)
                ptx.store_diagonal_sums(target.at[work.batch, work.head, tile, warps], x * gain)
            else:
                target[work.batch, work.head, pl.ds(row, 64)] = x.sum(axis=1) * gain

    def width(self, name: str) -> int:
        """The columns of a sum. A table's is one strip, whose columns meet only in `store`."""
        if name == SCORE:
            return self.shared.columns[0].columns
        return self.config.columns if self.config.by_tile else 8

    @property
    def members(self) -> int:
        return 1 if self.config.by_tile else super().members

    def score_tile(self, work: WorkTile, j: Numeric) -> ScoreTile:
        """A tile of the bias lists b * N + n, and a diagonal what `Bands.walks` says."""
        if not self.config.by_tile:
            return super().score_tile(work, j)
        place, head = self.visit(work, j)
        visited = self.scheduler.tile_at(self.inputs.tables, work, place)
        if self.holds_bias:
            return ScoreTile(*divide(visited, self.query_heads), *self.in_bias(work))
        tables = self.inputs.tables
        column = self.scheduler.tile_at(
            tables, work, place + (tables.entries.shape[1] - HEADER) // 2
        )
        batch, row = divide(visited, ceil_div(self.inputs.rows[0].array.shape[1], self.config.rows))
        return ScoreTile(batch, head, row, column)

    def in_bias(self, work: WorkTile) -> tuple[Numeric, Numeric]:
        """The row and the column of a work tile of the bias. They count row by row."""
        return divide(work.tile, self.outputs["bias"].shape[3] // self.config.columns)
