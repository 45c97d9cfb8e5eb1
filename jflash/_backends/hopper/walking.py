"""A block that holds the tensors of a tile's rows, while those of the columns stream past.

One warp loads, and each consumer owns 64 of the rows. The kernels that add up along a row of tiles
are built on it, whichever side their rows are.

Throughout, `index` counts a block's work tiles, n its steps, and j the steps of one work tile.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.hopper import wgmma
from jflash._backends.mosaic import branches, ptx, tile_scheduler
from jflash._backends.mosaic.logits import TermsReader
from jflash._backends.mosaic.masking import MaskedRows, MaskTests
from jflash._backends.mosaic.pipeline import Pipeline
from jflash._backends.mosaic.relay import Relay
from jflash._backends.mosaic.slices import SliceRing
from jflash._backends.mosaic.tensor import GlobalTensor, TensorTile
from jflash._backends.mosaic.terms import ScoreTile, TermOperands, TermPipelines, TermsPlan
from jflash._backends.mosaic.tile import Ref
from jflash._backends.mosaic.tile_scheduler import SchedulerTables, TileScheduler, WorkTile, divide
from jflash._jax.numbers import Numeric


class WalkInputs(NamedTuple):
    """In global memory. The first tensors of `rows` and of `columns` give the scores."""

    rows: tuple[GlobalTensor, ...]
    columns: tuple[GlobalTensor, ...]
    tests: MaskTests
    terms: TermOperands
    tables: SchedulerTables


class WalkShared(NamedTuple):
    """A pipeline for each tensor. Wide heads have a ring and a relay, and no `columns`."""

    rows: tuple[Pipeline, ...]
    columns: tuple[Pipeline, ...]
    ring: SliceRing | None
    relay: Relay | None
    terms: TermPipelines
    work_tiles: Pipeline
    landed: Ref


@dataclasses.dataclass(frozen=True)
class WalkingBlock:
    scheduler: TileScheduler
    counter: Ref | None
    inputs: WalkInputs
    shared: WalkShared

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
        """The rows come last, as their slots are the last to become free."""
        self.load_columns(at, n)
        self.load_bias(index, j, n, at)
        branches.when_in_a_warp(j == 0, lambda: self.load_rows(at, index))

    def load_columns(self, at: ScoreTile, n: Numeric) -> None:
        inputs, shared = self.inputs, self.shared
        for pipeline, tensor in zip(shared.columns, inputs.columns, strict=True):
            pipeline.load(n, tensor, self.tile_of(tensor, at, at.column), shared.landed)
        inputs.terms.load_words(shared.terms, n, at)

    def load_bias(self, index: jax.Array, j: jax.Array, n: Numeric, at: ScoreTile) -> None:
        self.inputs.terms.load_bias(self.shared.terms, n, at)

    def load_rows(self, at: ScoreTile, n: Numeric) -> None:
        for pipeline, tensor in zip(self.shared.rows, self.inputs.rows, strict=True):
            pipeline.load(n, tensor, self.tile_of(tensor, at, at.row), self.shared.landed)

    def tile_of(self, tensor: GlobalTensor, at: ScoreTile, tile: Numeric) -> TensorTile:
        head = lax.div(at.head, np.int32(self.query_heads // tensor.array.shape[2]))
        return TensorTile(at.batch, tile, head)

    def reader(self, warpgroup: Numeric, index: jax.Array, n: Numeric) -> TermsReader:
        diagonals = self.inputs.terms.diagonals
        return TermsReader(self.plan, self.shared.terms, n, n, warpgroup, diagonals)

    def start_product(
        self,
        warpgroup: jax.Array,
        index: Numeric,
        n: Numeric,
        rows: Pipeline,
        columns: Pipeline,
        into: wgmma.InFlight | None = None,
    ) -> wgmma.InFlight:
        """Starts rows @ columns.T, for entry `index` of the one and entry n of the other."""
        # Hoisted out of the loop, the addresses of this warpgroup's rows would spill.
        return wgmma.start(rows[index].rows_of(warpgroup + ptx.opaque_zero(n)), columns[n].T, into)

    def weights_again(self, reader: TermsReader, values: jax.Array, factor: Numeric) -> jax.Array:
        """P of masked `Logits`, from the tables "peak" and "minus log_sum" (base 2)."""
        values = self.plan.minus(values, reader.table("peak"))
        return ptx.pin(jnp.exp2(self.plan.exponents(values, factor, reader.table("minus log_sum"))))

    def seen(self, warpgroup: Numeric, index: jax.Array, j: Numeric) -> jax.Array:
        work = tile_scheduler.read(self.shared.work_tiles, index)
        batch, head, row, column, _ = self.score_tile(work, j)
        place, _ = self.visit(work, j)
        pattern = self.scheduler.pattern_at(self.inputs.tables, work, place)
        first_row = self.plan.rows.tokens * row + 64 * warpgroup
        rows = MaskedRows(batch, head, first_row, column, place < work.walk.irregular, pattern)
        return self.inputs.tests.seen(rows, self.plan.columns.tokens)

    @property
    def plan(self) -> TermsPlan:
        return self.inputs.terms.plan

    @property
    def query_heads(self) -> int:
        return max(pair[0].array.shape[2] for pair in (self.inputs.rows, self.inputs.columns))

    @property
    def members(self) -> int:
        """How many query heads of a group a work tile serves. Each takes a step on every tile."""
        return self.query_heads // self.scheduler.heads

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
        place, head = self.visit(work, j)
        column = self.scheduler.tile_at(self.inputs.tables, work, place)
        return ScoreTile(work.batch, head, work.tile, column)
