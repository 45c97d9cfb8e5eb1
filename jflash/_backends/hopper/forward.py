"""The forward kernel: online softmax over a stream of key tiles.

One producer warpgroup loads tiles with TMA. Each of the others owns 64 queries. Step n multiplies
the queries by a tile of keys, and takes its softmax while the tensor cores add the previous
tile's values to the output. So step n loads the values that belong to the keys of step n - 1.

The steps run on from one item into the next: an item's first step finishes the item before it.
A block's first values and its last keys only fill and drain that pipeline.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.base import Device, result_shapes
from jflash._backends.hopper import ptx, terms, tuning, work
from jflash._backends.hopper.launch import Role, launch
from jflash._backends.hopper.masking import Place, Tests, everything
from jflash._backends.hopper.ring import Ring, Source, Tensor, landing_barrier
from jflash._backends.hopper.tile import (
    Ref,
    Tile,
    along_rows,
    row_constant,
    strips,
    write_out,
    zeros,
)
from jflash._problem import Problem, Result
from jflash._schedule import by_query
from jflash._static import Numeric, round_up


class _Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    tests: Tests
    terms: terms.Operands
    tables: work.Tables


class _Shared(NamedTuple):
    queries: Ring
    keys: Ring
    values: Ring
    staging: Ref
    terms: terms.Rings
    items: Ring
    landed: Ref


class _Softmax(NamedTuple):
    """The running softmax of 64 queries, with logits in `Plan.log_unit`."""

    weights: jax.Array  # Of the latest tile, relative to `maximum`. Not yet in the output.
    maximum: jax.Array
    totals: jax.Array  # [64, 8]. Each thread sums its own weights, and they meet once, at the end.
    applied: jax.Array | None  # Likewise for the rounded weights in the output, for the remainder.


class _Ending(NamedTuple):
    """A finished softmax, in fewer registers: its sums are whole rows'."""

    maximum: jax.Array
    total: jax.Array
    applied: jax.Array | None

    @classmethod
    def of(cls, end: _Softmax) -> "_Ending":
        return cls(end.maximum, *jax.tree.map(lambda x: x.sum(axis=1), (end.totals, end.applied)))


def forward(problem: Problem, device: Device) -> Result:
    B, T, _, N, _, H, Hv = problem.sizes
    config, dtype = tuning.forward(problem), problem.query.dtype
    tile, readers = config.tile, config.warpgroups
    schedule = by_query(problem, tile)
    queue = work.Queue.of(schedule, B, N, device.cores)
    operands, tables = terms.Operands.of(problem, tile, side=0), queue.tables(problem, schedule)
    if (sinks := problem.terms.sinks) is not None:
        sinks = sinks[..., None].astype(jnp.float32) * operands.plan.log_unit
        tables = tables._replace(sinks=lax.bitcast_convert_type(sinks, jnp.int32))

    def roles(inputs: _Inputs, outputs: Result, shared: _Shared, counter: Ref) -> list[Role]:
        kernel = _Kernel(config, queue, counter, inputs, outputs, shared)
        busy, idle = config.registers
        return [Role(kernel.attend, readers, busy), Role(kernel.produce, 1, idle)]

    per_row = jax.ShapeDtypeStruct((B, N, round_up(T, tile.queries)), jnp.float32)
    result, _ = launch(
        "jflash_forward",
        roles,
        _Inputs(
            # Padding among queries and keys gives scores that the mask replaces. Values need care.
            Tensor(problem.query, None),
            Tensor(problem.key, None),
            Tensor.of(problem.value, problem.padding()[1], tile.keys),
            Tests.of(schedule),
            operands,
            tables,
        ),
        result_shapes(problem).map_rows(lambda _: per_row),
        _Shared(
            Ring.of_loads(config.query_stages, tile.queries, H, dtype, readers=readers),
            Ring.of_loads(config.stages, tile.keys, H, dtype, readers=readers),
            Ring.of_loads(config.stages, tile.keys, Hv, dtype, readers=readers),
            Tile.buffer(readers, 64, config.staging_columns, dtype),
            operands.rings(config.stages, config.bias_stages, readers, readers),
            work.announcements(readers),
            landing_barrier(),
        ),
        updated=queue.new_counter(),
        warpgroups=readers + 1,
        blocks=queue.blocks,
    )
    return result.map_rows(lambda x: x[..., :T])


@dataclasses.dataclass(frozen=True)
class _Kernel:
    config: tuning.Forward
    queue: work.Queue
    counter: Ref | None
    inputs: _Inputs
    outputs: Result
    shared: _Shared

    def produce(self, _: jax.Array) -> None:
        inputs, shared = self.inputs, self.shared
        group = np.int32(self.queue.heads // inputs.key.array.shape[2])

        def load_item(index: jax.Array, item: work.Item, state: Any) -> Any:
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

            queries = Source(item.batch, item.tile, item.head)
            if self.config.prefetches_queries:
                shared.queries.load(index, inputs.query, queries, shared.landed)
            state = load_step(np.int32(0), state)
            if not self.config.prefetches_queries:
                shared.queries.load(index, inputs.query, queries, shared.landed)
            return lax.fori_loop(1, item.walk.count, load_step, state)

        zero = np.int32(0)
        start = zero, Source(zero, zero, zero)
        self.queue.produce(inputs.tables, self.counter, shared.items, load_item, start)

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
            item = work.read(shared.items, index)
            query, softmax = self.first_step(warpgroup, index, item, n, *previous)
            step = functools.partial(self.step, warpgroup, index, item, query, n)
            state = lax.fori_loop(1, item.walk.count, step, (zeros(shared.values.columns), softmax))
            if not self.config.query_in_registers:
                shared.queries.release(index)
            return item.walk.count, index + 1, n + item.walk.count, *state

        weights = zeros(self.config.keys, self.outputs.out.dtype)
        nothing = zeros(shared.values.columns), self.empty_softmax(weights, 0.0)
        shared.keys.wait(0)
        start: Any = (np.int32(1), np.int32(0), np.int32(0), *nothing)
        lax.while_loop(lambda carry: carry[0] > 0, one_item, start)
        plgpu.wait_smem_to_gmem(0)

    def first_step(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        item: work.Item,
        n: jax.Array,
        out: jax.Array,
        previous: _Softmax,
    ) -> tuple[Tile | jax.Array, _Softmax]:
        """Starts an item's softmax, and finishes the item before it."""
        shared, overlap = self.shared, self.config.prefetches_queries

        def finish_previous(product: ptx.InFlight, end: _Ending) -> None:
            out = ptx.wait(product)
            shared.values.release(n)
            pl.when(index > 0)(lambda: self.finish(warpgroup, index - 1, out, end))

        if not overlap:  # The queries are still on their way, which leaves time for this.
            product, end = self.add_values(n, previous, out)
            finish_previous(product, _Ending.of(end))
        query = self.receive_queries(warpgroup, index)
        self.await_turn(warpgroup)
        scores = ptx.mma(query, shared.keys[n].T)
        if overlap:
            product, end = self.add_values(n, previous, out)
        self.pass_turn(warpgroup)
        if overlap:
            ending = _Ending.of(end)
        first = self.receive_scores(warpgroup, index, item, np.int32(0), n, scores, int(overlap))
        start = self.empty_softmax(previous.weights, -math.inf)
        softmax, _ = self.update(start, first, self.reader(warpgroup, n))
        pl.when(item.is_real)(lambda: shared.keys.wait(n + 1))
        if overlap:
            finish_previous(product, ending)
        return query, self.rounded(softmax)

    def step(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        item: work.Item,
        query: Tile | jax.Array,
        first: jax.Array,
        j: jax.Array,
        state: tuple[jax.Array, _Softmax],
    ) -> tuple[jax.Array, _Softmax]:
        shared, n, (out, softmax) = self.shared, first + j, state
        self.await_turn(warpgroup)
        scores = ptx.mma(query, shared.keys[n].T)
        product, softmax = self.add_values(n, softmax, out)
        self.pass_turn(warpgroup)
        current = self.receive_scores(warpgroup, index, item, j, n, scores, pending=1)
        softmax, shrink = self.update(softmax, current, self.reader(warpgroup, n))
        # This wait's branch also keeps ptxas from moving the next wait above the softmax.
        shared.keys.wait(n + 1)
        out = ptx.wait(product)
        shared.values.release(n)
        return out * along_rows(shrink, out), self.rounded(softmax)

    def reader(self, warpgroup: jax.Array, n: jax.Array) -> terms.Reader:
        return terms.Reader(self.inputs.terms, self.shared.terms, n, n, warpgroup)

    def empty_softmax(self, weights: jax.Array, maximum: float) -> _Softmax:
        applied = None if self.outputs.remainder is None else zeros(8)
        return _Softmax(weights, row_constant(maximum), zeros(8), applied)

    def receive_scores(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        item: work.Item,
        j: Numeric,
        n: jax.Array,
        product: ptx.InFlight,
        pending: int,
    ) -> terms.Logits:
        """Waits for the scores of an item's step j, the block's step n, and makes their logits."""
        tests, is_masked = self.inputs.tests, j < item.walk.masked

        def look() -> jax.Array:
            item = work.read(self.shared.items, index)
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
        self, old: _Softmax, logits: terms.Logits, reader: terms.Reader
    ) -> tuple[_Softmax, jax.Array]:
        """Takes in a tile's logits. Also returns how far earlier weights shrink."""
        plan, (values, factor, _) = reader.plan, logits
        maximum = base = jnp.maximum(old.maximum, values.max(axis=1) * factor)
        if self.inputs.tests.can_hide or plan.are_unbounded:
            base = jnp.where(maximum == -jnp.inf, 0.0, maximum)
        shrink = plan.exp(old.maximum - base)
        weights = plan.exp(values * factor - along_rows(base, values))
        totals = old.totals * along_rows(shrink, old.totals)
        totals += functools.reduce(lax.add, strips(weights))
        applied = jax.tree.map(lambda x: x * along_rows(shrink, x), old.applied)
        if plan.dropout is not None:  # `applied` counts dropped weights too. Their sign marks them.
            dropped = jnp.zeros_like(weights) if applied is None else -weights
            weights = lax.select(reader.kept(), weights, dropped)
        new = _Softmax(ptx.pin(weights), maximum, ptx.pin(totals), applied)
        reader.release()
        return new, shrink

    def rounded(self, softmax: _Softmax) -> _Softmax:
        return softmax._replace(weights=softmax.weights.astype(self.outputs.out.dtype))

    def add_values(
        self, n: jax.Array, softmax: _Softmax, out: jax.Array
    ) -> tuple[ptx.InFlight, _Softmax]:
        weights = softmax.weights
        if softmax.applied is not None:
            rounded = weights.astype(jnp.float32)
            if self.inputs.terms.plan.dropout is not None:
                rounded, weights = jnp.abs(rounded), jnp.maximum(weights, 0)
            added = functools.reduce(lax.add, strips(rounded))
            softmax = softmax._replace(applied=ptx.pin(softmax.applied + added))
        self.shared.values.wait(n)
        return ptx.mma(weights, self.shared.values[n], into=out), softmax

    def receive_queries(self, warpgroup: jax.Array, index: jax.Array) -> Tile | jax.Array:
        self.shared.queries.wait(index)
        tile = self.shared.queries[index].rows_of(warpgroup)
        if not self.config.query_in_registers:
            return tile
        query = lax.optimization_barrier(tile.load())
        ptx.fence()
        self.shared.queries.release(index)
        return query

    def finish(self, warpgroup: jax.Array, index: Numeric, out: jax.Array, end: _Ending) -> None:
        """Normalises and stores an item's output, with its lse."""
        item, plan = work.read(self.shared.items, index), self.inputs.terms.plan
        gain: Numeric = plan.gain
        if self.inputs.tables.sinks is not None:
            end, shrink = self.with_sink(end, work.read_sink(self.shared.items, index))
            gain *= shrink
        self.shared.items.release(index)
        row, total = self.row(warpgroup, item), end.total
        lse = end.maximum * (1 / plan.log_unit) + jnp.log(total)
        rows = item.batch, item.head, pl.ds(row, 64)
        self.outputs.lse[rows] = lse
        if self.outputs.rescale is not None:
            rescale = plan.exp(lse - end.maximum) / total
            self.outputs.rescale[rows] = jnp.where(total == 0, 1.0, rescale)
        out *= along_rows(jnp.where(total == 0, 0.0, 1 / total * gain), out)
        staging = Tile(self.shared.staging.at[warpgroup], self.config.staging_columns)
        remainder = None
        if end.applied is not None:
            correction = jnp.where(total == 0, 0.0, total / end.applied)
            remainder = self.outputs.remainder, correction
        write_out(out, staging, self.outputs.out, item.batch, row, item.head, remainder)

    def with_sink(self, end: _Ending, sink: jax.Array) -> tuple[_Ending, jax.Array]:
        """Also returns how far the keys' weights shrink."""
        maximum, exp = jnp.maximum(end.maximum, sink), self.inputs.terms.plan.exp
        base = jnp.where(maximum == -jnp.inf, 0.0, maximum)
        shrink, weight = exp(end.maximum - base), exp(sink - base)
        sums = jax.tree.map(lambda x: x * shrink + weight, (end.total, end.applied))
        return _Ending(maximum, *sums), shrink

    def row(self, warpgroup: jax.Array, item: work.Item) -> jax.Array:
        return item.tile * self.config.tile.queries + warpgroup * 64

    def await_turn(self, warpgroup: jax.Array) -> None:
        if self.config.take_turns:
            ptx.await_turn(warpgroup)

    def pass_turn(self, warpgroup: jax.Array) -> None:
        if self.config.take_turns:
            ptx.give_turn(lax.rem(warpgroup + 1, np.int32(self.config.warpgroups)))
