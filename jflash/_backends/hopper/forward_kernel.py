"""The forward kernel: online softmax over a stream of key tiles.

One producer warpgroup loads tiles with TMA. Each of the others owns 64 queries. Step n multiplies
the queries by a tile of keys, and takes its softmax while the tensor cores add the previous
tile's values to the output. So step n loads the values that belong to the keys of step n - 1.

The steps run on from one item into the next: an item's first step finishes the item before it.
A block's first values and its last keys only fill and drain that pipeline.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.hopper import combine, tuning
from jflash._backends.hopper.legs import Legs
from jflash._backends.hopper.softmax import Ending, Shrinkage, Softmax
from jflash._backends.mosaic import ptx, terms, tile_scheduler
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.masking import Place, Tests, everything
from jflash._backends.mosaic.pipeline import Ring, Source, Tensor
from jflash._backends.mosaic.staging import write_out
from jflash._backends.mosaic.stream_k import Pieces
from jflash._backends.mosaic.tile import (
    CHUNK,
    Ref,
    Tile,
    along_rows,
    side_by_side,
    start_packed_read,
    zeros,
)
from jflash._jax.numbers import Numeric
from jflash._problem.problem import Result


class Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    tests: Tests
    terms: terms.Operands
    tables: tile_scheduler.Tables
    sinks: Ref | None  # For pieces, with a value for each row. Otherwise they are in the tables.


class Shared(NamedTuple):
    queries: Ring
    keys: Ring
    values: Ring
    gauge: Ref | None  # Unless it stands beside the values.
    staging: Any
    terms: terms.Rings
    items: Ring
    landed: Ref


@dataclasses.dataclass(frozen=True)
class Kernel:
    config: tuning.Forward
    queue: tile_scheduler.Queue
    counter: Ref | None
    inputs: Inputs
    outputs: Result | combine.Targets
    aside: Ref | None  # `legs.room`, if rows go in legs.
    shared: Shared

    def roles(self) -> list[Role]:
        busy, idle = self.config.registers
        return [Role(self.attend, self.config.warpgroups, busy), Role(self.produce, 1, idle)]

    def produce(self, _: jax.Array) -> None:
        inputs, shared = self.inputs, self.shared
        group = np.int32(self.queue.heads // inputs.key.array.shape[2])

        def load_item(index: jax.Array, item: tile_scheduler.Item, state: Any) -> Any:
            head = lax.div(item.head, group)

            def load_step(j: Numeric, state: tuple[Numeric, Source]) -> tuple[Numeric, Source]:
                n, previous = state
                source = Source(item.batch, self.queue.tile(inputs.tables, item, j), head)
                shared.keys.load(n, inputs.key, source, shared.landed)
                shared.values.load(n, inputs.value, previous, shared.landed)
                where = terms.Where(item.batch, item.head, item.tile, source.tile)
                terms.load_words(inputs.terms, shared.terms, n, where)
                terms.load_bias(inputs.terms, shared.terms, n, where)
                return n + 1, source

            if self.config.prefetches_queries:
                self.load_queries(index, item)
            state = load_step(np.int32(0), state)
            if not self.config.prefetches_queries:
                self.load_queries(index, item)
            return lax.fori_loop(1, item.walk.count, load_step, state)

        if self.config.has_gauge:
            for tile in self.gauges():
                ptx.fill(tile, _gauge(self.dtype))
            plgpu.commit_smem()
        zero = np.int32(0)
        start = zero, Source(zero, zero, zero)
        self.queue.produce(inputs.tables, self.counter, shared.items, load_item, start)

    def load_queries(self, index: jax.Array, item: tile_scheduler.Item) -> None:
        ring, query = self.shared.queries, self.inputs.query
        members = query.array.shape[2] // self.queue.heads
        if members == 1:
            ring.load(index, query, Source(item.batch, item.tile, item.head), self.shared.landed)
            return
        ring.acquire(index)
        heads = pl.ds(item.head * members, members)
        start_packed_read(
            ring[index], query.array, item.batch, heads, ring.full.at[ring.slot(index)]
        )

    def attend(self, warpgroup: jax.Array) -> None:
        shared = self.shared
        for ring in (shared.queries, shared.keys, shared.values, shared.items, *shared.terms):
            if ring is not None:
                ring.open()
        if self.config.take_turns:
            pl.when(warpgroup == self.config.warpgroups - 1)(lambda: self.pass_turn(warpgroup))

        def one_item(carry: Any) -> Any:
            _, index, n, *previous = carry
            shared.items.wait(index)
            item = tile_scheduler.read(shared.items, index)
            query, softmax = self.first_step(warpgroup, index, item, n, *previous)
            step = functools.partial(self.step, warpgroup, index, item, query, n)
            state = lax.fori_loop(1, item.walk.count, step, (self.no_output(), softmax))
            if not self.config.query_in_registers:
                shared.queries.release(index)
            return item.walk.count, index + 1, n + item.walk.count, *state

        nothing = self.no_output(), self.no_softmax()
        shared.keys.wait(0)
        start: Any = (np.int32(1), np.int32(0), np.int32(0), *nothing)
        lax.while_loop(lambda carry: carry[0] > 0, one_item, start)
        plgpu.wait_smem_to_gmem(0)

    def first_step(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        item: tile_scheduler.Item,
        n: jax.Array,
        out: jax.Array,
        previous: Softmax,
    ) -> tuple[Tile | jax.Array, Softmax]:
        """Starts an item's softmax, and finishes the item before it."""
        shared, overlap = self.shared, self.config.prefetches_queries

        def finish_previous(out: jax.Array, end: Ending) -> None:
            shared.values.release(n)
            pl.when(index > 0)(lambda: self.finish(warpgroup, index - 1, out, end))

        if not overlap:  # The queries are still on their way, which leaves time for this.
            finish_previous(_whole(self.add_values(n, previous, out)), previous.ending())
        query = self.receive_queries(warpgroup, index)
        self.await_turn(warpgroup)
        scores = ptx.mma(query, shared.keys[n].T)
        products = self.add_values(n, previous, out) if overlap else []
        self.pass_turn(warpgroup)
        if overlap:
            ending = previous.ending()
        first = self.receive_scores(warpgroup, index, item, np.int32(0), n, scores, len(products))
        softmax, _ = self.update(warpgroup, n, self.no_softmax(), first, is_first=True)
        pl.when(item.is_real)(lambda: shared.keys.wait(n + 1))
        if overlap:
            out = _whole(products)
            if self.config.warpgroups == 3:  # As float32, the weights would spill meanwhile.
                softmax = softmax._replace(weights=ptx.pin(softmax.rounded(self.dtype).weights))
            finish_previous(out, ending)
        return query, softmax.rounded(self.dtype)

    def step(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        item: tile_scheduler.Item,
        query: Tile | jax.Array,
        first: jax.Array,
        j: jax.Array,
        state: tuple[jax.Array, Softmax],
    ) -> tuple[jax.Array, Softmax]:
        shared, n, (out, softmax) = self.shared, first + j, state
        self.await_turn(warpgroup)
        scores = ptx.mma(query, shared.keys[n].T)
        products = self.add_values(n, softmax, out)
        self.pass_turn(warpgroup)
        current = self.receive_scores(warpgroup, index, item, j, n, scores, len(products))
        softmax, shrinkage = self.update(warpgroup, n, softmax, current, is_first=False)
        # This wait's branch also keeps ptxas from moving the next wait above the softmax.
        shared.keys.wait(n + 1)
        out = _whole(products)
        shared.values.release(n)
        if self.aside is None:
            return shrinkage.applied_to(out), softmax.rounded(self.dtype)
        # As float32, the weights would spill in a leg's end.
        softmax = softmax._replace(weights=ptx.pin(softmax.rounded(self.dtype).weights))
        legs = Legs(self.aside, item.walk.count, self.inputs.terms.plan)
        return legs.after(j, out, softmax, shrinkage), softmax

    def no_output(self) -> jax.Array:
        return zeros(self.shared.values.columns + 8 * self.config.has_gauge)

    def no_softmax(self) -> Softmax:
        config = self.config
        counts_kept = config.has_gauge and self.inputs.terms.plan.dropout is not None
        # Three warpgroups that also hold the gauge's sums and a mask have no registers to spare.
        is_tight = config.warpgroups == 3 and config.has_gauge and self.inputs.tests.can_hide
        return Softmax.empty(zeros(config.keys, self.dtype), counts_kept, holds_factor=not is_tight)

    def gauges(self) -> list[Tile]:
        if self.shared.gauge is not None:
            return [Tile(self.shared.gauge.at[0], CHUNK)]
        return [self.shared.values.spare(stage) for stage in range(self.config.stages)]

    def reader(self, warpgroup: jax.Array, n: jax.Array) -> terms.Reader:
        return terms.Reader(self.inputs.terms, self.shared.terms, n, n, warpgroup)

    def receive_scores(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        item: tile_scheduler.Item,
        j: Numeric,
        n: jax.Array,
        product: ptx.InFlight,
        pending: int,
    ) -> terms.Logits:
        """Waits for the scores of an item's step j, the block's step n, and makes their logits."""
        tests, is_masked = self.inputs.tests, j < item.walk.masked

        def look() -> jax.Array:
            item = tile_scheduler.read(self.shared.items, index)
            row, tile = self.row(warpgroup, item), self.queue.tile(self.inputs.tables, item, j)
            place = Place(item.batch, item.head, row, tile, j < item.walk.irregular)
            return tests.seen(place, self.config.keys)

        seen = lax.cond(is_masked, look, everything) if tests.can_hide else None
        reader = self.reader(warpgroup, n)
        reader.wait()
        scores = ptx.wait(product, pending)
        self.shared.keys.release(n)
        logits = reader.logits(scores, item.scale)
        if seen is None:
            return logits
        values = lax.cond(is_masked, lambda: ptx.hide(logits.values, seen), lambda: logits.values)
        return logits._replace(values=values)

    def update(
        self, warpgroup: jax.Array, n: jax.Array, old: Softmax, logits: terms.Logits, is_first: bool
    ) -> tuple[Softmax, Shrinkage]:
        reader = self.reader(warpgroup, n)
        updated = old.update(
            logits, reader, self.inputs.tests.can_hide, is_first, self.config.skips_rescaling
        )
        reader.release()
        return updated

    def add_values(self, n: jax.Array, softmax: Softmax, out: jax.Array) -> list[ptx.InFlight]:
        """Starts the products that make up the next `out`."""
        values, weights = self.shared.values[n], softmax.weights
        self.shared.values.wait(n)
        if not self.config.gauge_is_apart:
            return [ptx.mma(weights, values._replace(columns=out.shape[1]), into=out)]
        gauge = self.gauges()[0]._replace(columns=self.config.keys)
        gauged = ptx.mma(weights, gauge.T, into=out[:, -8:])  # Started last, it costs 1 to 2% more.
        return [ptx.mma(weights, values, into=out[:, :-8]), gauged]

    def receive_queries(self, warpgroup: jax.Array, index: jax.Array) -> Tile | jax.Array:
        self.shared.queries.wait(index)
        tile = self.shared.queries[index].rows_of(warpgroup)
        if not self.config.query_in_registers:
            return tile
        query = ptx.load_matrix(tile)
        ptx.fence()
        self.shared.queries.release(index)
        return query

    def finish(self, warpgroup: jax.Array, index: Numeric, out: jax.Array, end: Ending) -> None:
        """Stores an item's results."""
        item, outputs = tile_scheduler.read(self.shared.items, index), self.outputs
        if self.config.has_gauge:
            applied = out[:, -8:].max(axis=1) / _gauge(self.dtype)
            out, end = out[:, :-8], end._replace(applied=applied)
        sink = None
        if self.inputs.tables.of_heads is not None:
            bits = tile_scheduler.read_word_of_head(self.shared.items, index)
            sink = lax.bitcast_convert_type(bits, np.float32)
        self.shared.items.release(index)
        if isinstance(outputs, combine.Targets):
            assert isinstance(self.queue, Pieces)
            given = combine.Given(self.inputs.tables, self.inputs.sinks, self.inputs.terms.plan)
            outputs.write(self.queue, given, item, 64 * warpgroup, combine.Partial(out, end))
            return
        batch, row, head = item.batch, self.row(warpgroup, item), item.head
        factors = end.factors(self.inputs.terms.plan, item.scale, sink)
        factors.store_per_row(outputs, batch, head, pl.ds(row, 64))
        staging = Tile(self.shared.staging.at[warpgroup], self.config.staging_columns)
        out_correction = (
            None
            if factors.out_correction is None
            else (outputs.out_correction, factors.out_correction)
        )
        out *= along_rows(factors.out, out)
        write_out(out, staging, outputs.out, batch, row, head, out_correction)

    @property
    def dtype(self) -> Any:
        return self.inputs.value.array.dtype

    def row(self, warpgroup: jax.Array, item: tile_scheduler.Item) -> jax.Array:
        return item.tile * self.config.tile.queries + warpgroup * 64

    def await_turn(self, warpgroup: jax.Array) -> None:
        if self.config.take_turns:
            ptx.await_turn(warpgroup)

    def pass_turn(self, warpgroup: jax.Array) -> None:
        if self.config.take_turns:
            ptx.give_turn(lax.rem(warpgroup + 1, np.int32(self.config.warpgroups)))


def _gauge(dtype: Any) -> float:
    """What the weights are multiplied by, on the tensor cores, to get their sum.

    Tensor cores cut each addend off below the last bit of the sum. So on 4,096 keys the weighted
    values fall short by 2e-5, which delta must not. The weights' sum falls short alike if their
    products use all bits, as those with 1 would not.
    """
    return float(np.asarray(1 + 425 / 1024).astype(dtype))


def _whole(products: list[ptx.InFlight]) -> jax.Array:
    return side_by_side([ptx.wait(product) for product in products])
