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

Throughout, `index` counts a block's work tiles, n its steps, and j the steps of one work tile.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.gpu.backward import SCORE, TOTAL, VALUE, WEIGHTED
from jflash._backends.hopper import tuning, wgmma
from jflash._backends.mosaic import branches, ptx, tile_scheduler
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.logits import Derivatives, TermsReader
from jflash._backends.mosaic.masking import MaskedRows, MaskTests
from jflash._backends.mosaic.pipeline import Pipeline, open_all
from jflash._backends.mosaic.relay import Relay
from jflash._backends.mosaic.slices import SliceRing
from jflash._backends.mosaic.staging import write_out
from jflash._backends.mosaic.tensor import GlobalTensor, TensorTile
from jflash._backends.mosaic.terms import ScoreTile, TermOperands, TermPipelines
from jflash._backends.mosaic.tile import Ref, strips, zeros
from jflash._backends.mosaic.tile_scheduler import SchedulerTables, TileScheduler, WorkTile, divide
from jflash._jax.numbers import Numeric, ceil_div
from jflash._schedule.walks import HEADER

#: By the names of the kernel's outputs.
NamedSums: TypeAlias = dict[str, jax.Array]


class ReductionInputs(NamedTuple):
    """Of `rows` and `columns`, one is (Q, dO) and the other (K, V).

    So their first tensors give the scores, and their second ones dP.
    """

    rows: tuple[GlobalTensor, ...]
    columns: tuple[GlobalTensor, ...]
    tests: MaskTests
    terms: TermOperands  # With the tables "peak", "minus log_sum" (base 2) and "delta".
    tables: SchedulerTables


class ReductionShared(NamedTuple):
    """A block's shared memory. Wide heads have a ring and a relay, and no `columns`."""

    rows: tuple[Pipeline, ...]
    columns: tuple[Pipeline, ...]
    ring: SliceRing | None
    relay: Relay | None
    terms: TermPipelines
    work_tiles: Pipeline
    landed: Ref


@dataclasses.dataclass(frozen=True)
class ReductionKernel:
    """`outputs` are as `BackwardPass.reduction` describes them.

    That of a table along diagonals has `ptx.store_diagonal_sums` for each diagonal of tiles.
    """

    config: tuning.ReductionConfig
    scheduler: TileScheduler
    counter: Ref | None
    inputs: ReductionInputs
    outputs: dict[str, Ref]
    shared: ReductionShared

    def roles(self) -> list[Role]:
        return [Role(self.consume, 2, registers=232), Role.of_warps(40, (self.produce, 1))]

    def produce(self, _: jax.Array) -> None:
        def load_work(index: jax.Array, work: WorkTile, first: Numeric) -> Numeric:
            def load_step(j: jax.Array, _: None) -> None:
                self.load_step(index, j, first + j, self.score_tile(work, j))

            lax.fori_loop(0, self.steps(work), load_step, None)
            return first + self.steps(work)

        self.scheduler.produce(
            self.inputs.tables, self.counter, self.shared.work_tiles, load_work, np.int32(0)
        )

    def load_step(self, index: jax.Array, j: jax.Array, n: Numeric, at: ScoreTile) -> None:
        inputs, shared = self.inputs, self.shared
        for pipeline, tensor in zip(shared.columns, inputs.columns, strict=True):
            pipeline.load(n, tensor, self.tile_of(tensor, at, at.column), shared.landed)
        inputs.terms.load_words(shared.terms, n, at)
        if self.config.by_tile:
            self.load_rows(at, n)
        self.load_bias(index, j, n, at)
        if not self.config.by_tile:
            branches.when_in_a_warp(j == 0, lambda: self.load_rows(at, index))

    def load_bias(self, index: jax.Array, j: jax.Array, n: Numeric, at: ScoreTile) -> None:
        load = functools.partial(self.inputs.terms.load_bias, self.shared.terms, at=at)
        if self.holds_bias:
            branches.when_in_a_warp(j == 0, lambda: load(index))
        else:
            load(n)

    def load_rows(self, at: ScoreTile, n: Numeric) -> None:
        for pipeline, tensor in zip(self.shared.rows, self.inputs.rows, strict=True):
            pipeline.load(n, tensor, self.tile_of(tensor, at, at.row), self.shared.landed)

    def tile_of(self, tensor: GlobalTensor, at: ScoreTile, tile: Numeric) -> TensorTile:
        head = lax.div(at.head, np.int32(self.query_heads // tensor.array.shape[2]))
        return TensorTile(at.batch, tile, head)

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
        terms = self.inputs.terms
        bias_n = index if self.holds_bias else n
        return TermsReader(terms.plan, self.shared.terms, n, bias_n, warpgroup, terms.diagonals)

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
            self.start_product(warpgroup, index, n, rows, columns)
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
        values = reader.plan.minus(hide(values), reader.table("peak"))
        exponents = reader.plan.exponents(values, factor, reader.table("minus log_sum"))
        return ptx.pin(jnp.exp2(exponents)), derivatives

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

    def start_product(
        self, warpgroup: jax.Array, index: jax.Array, n: Numeric, rows: Pipeline, columns: Pipeline
    ) -> wgmma.InFlight:
        if self.config.by_tile:
            rows.wait(n)
        columns.wait(n)
        tile = rows[n if self.config.by_tile else index]
        # Hoisted out of the loop, the addresses of this warpgroup's rows would spill.
        return wgmma.start(tile.rows_of(warpgroup + ptx.opaque_zero(n)), columns[n].T)

    def seen(self, warpgroup: Numeric, index: jax.Array, j: jax.Array) -> jax.Array:
        work = tile_scheduler.read(self.shared.work_tiles, index)
        batch, head, row, column, _ = self.score_tile(work, j)
        place, _ = self.visit(work, j)
        pattern = self.scheduler.pattern_at(self.inputs.tables, work, place)
        first_row = self.config.rows * row + 64 * warpgroup
        rows = MaskedRows(batch, head, first_row, column, place < work.walk.irregular, pattern)
        return self.inputs.tests.seen(rows, self.config.columns)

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
    def query_heads(self) -> int:
        return max(pair[0].array.shape[2] for pair in (self.inputs.rows, self.inputs.columns))

    @property
    def members(self) -> int:
        """How many query heads of a group a work tile serves. Each takes a step on every tile."""
        return 1 if self.config.by_tile else self.query_heads // self.scheduler.heads

    @property
    def dtype(self) -> np.dtype:
        return self.inputs.rows[0].array.dtype

    def steps(self, work: WorkTile) -> Numeric:
        return work.walk.count * self.members

    def visit(self, work: WorkTile, j: Numeric) -> tuple[Numeric, Numeric]:
        """Step j's place in the walk, and its query head."""
        place, member = divide(self.scheduler.place(work, j, self.members), self.members)
        return place, work.head * self.members + member

    def score_tile(self, work: WorkTile, j: Numeric) -> ScoreTile:
        """A tile of the bias lists b * N + n, and a diagonal what `Bands.walks` says."""
        place, head = self.visit(work, j)
        visited = self.scheduler.tile_at(self.inputs.tables, work, place)
        if not self.config.by_tile:
            return ScoreTile(work.batch, head, work.tile, visited)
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
