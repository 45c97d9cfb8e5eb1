"""The backward kernel: five products a tile, shared among three warpgroups and a producer.

An item holds a tile of keys and values while tiles of queries and of dO stream past, for each
query head of its group. Scores are transposed, with keys as rows, so that the weights and dS are
in registers just as the products for dV and dK need them. dS also goes through shared memory to a
warpgroup that only makes dQ, so the other two never wait for each other or for global memory.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.hopper import tuning
from jflash._backends.mosaic import ptx, terms, tile_scheduler
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.masking import Place, Tests
from jflash._backends.mosaic.pipeline import Ring, Source, Tensor
from jflash._backends.mosaic.staging import write_out
from jflash._backends.mosaic.tile import CHUNK, PER_COLUMN, Ref, Tile, along_columns, zeros
from jflash._jax.numbers import Numeric

_LOG_SUM, _DELTA = 0, 1
#: ptxas refuses a wider instruction in a block of four warpgroups.
_WIDEST = 128


class _Weights(NamedTuple):
    """One tile's, in float32.

    dS is made from those. Each rounding on its way makes its rows miss their sum, and dQ gets that
    times whatever the keys have in common.

    Attributes:
      applied: P after dropout, for dV.
      sloped: P times the logits' derivative by the scores, for dS. None if that is `applied`.
      kept: `Reader.kept_bits`.
    """

    applied: jax.Array
    sloped: jax.Array | None
    kept: jax.Array | None

    @property
    def for_d_scores(self) -> jax.Array:
        return self.applied if self.sloped is None else self.sloped


#: Waits for the scores of step n, while some later products run on, and turns them into weights.
_Softmax: TypeAlias = Callable[[ptx.InFlight, int], _Weights]


class Outputs(NamedTuple):
    query: Ref  # None if the kernel makes no dQ.
    key: Ref
    value: Ref


class Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    d_out: Tensor
    log_sum: Ref  # In `Plan.log_unit`, and lowered to give the tuning's `weight_factor`.
    peak: Ref | None
    minus_delta: Ref  # Over dropout's gain, which only the finished gradients get.
    tests: Tests
    terms: terms.Operands
    tables: tile_scheduler.Tables  # An item's word is 0 if all peaks of its query heads are.


class Shared(NamedTuple):
    keys: Ring
    values: Ring
    queries: Ring
    d_outs: Ring
    per_query: Ref  # The log-sum, which arrives with the queries, and delta, which does with dO.
    weights: Any  # A ring from dV's warpgroup to dK's, where those differ.
    d_scores: Any  # A ring to dQ's warpgroup, if there is one.
    terms: terms.Rings
    d_query: Ref  # Where pieces of dQ wait for TMA to add or store them, if it does.
    staging: Ref
    items: Ring
    landed: Ref


@dataclasses.dataclass(frozen=True)
class Kernel:
    config: tuning.Backward
    queue: tile_scheduler.Queue
    counter: Ref | None
    inputs: Inputs
    outputs: Outputs
    shared: Shared

    def roles(self) -> list[Role]:
        busy, dq, idle = self.config.registers
        if self.config.keys == 128:
            makers = [Role(self.make_dk_and_dv, 2, busy)]
        else:
            makers = [Role(self.make_dv, 1, busy), Role(self.make_dk, 1, busy)]
        if self.config.makes_dq:
            makers.append(Role(self.make_dq, 1, dq))
        return [*makers, Role(self.produce, 1, idle)]

    def produce(self, _: jax.Array) -> None:
        inputs, shared = self.inputs, self.shared
        parts = np.int32(self.queue.heads // inputs.key.array.shape[2])
        streams = {
            _LOG_SUM: (shared.queries, inputs.query, inputs.log_sum),
            _DELTA: (shared.d_outs, inputs.d_out, inputs.minus_delta),
        }

        def load_item(index: jax.Array, item: tile_scheduler.Item, n: Numeric) -> Numeric:
            def load_keys_and_values() -> None:
                source = Source(item.batch, item.tile, lax.div(item.head, parts))
                shared.values.load(index, inputs.value, source, shared.landed)
                shared.keys.load(index, inputs.key, source, shared.landed)

            def load_step(j: jax.Array, _: None) -> None:
                tile, head = self.place(item, j)
                for which, (ring, tensor, per_query) in streams.items():
                    slot = ring.slot(n + j)
                    ring.load(n + j, tensor, Source(item.batch, tile, head), shared.landed)
                    plgpu.copy_gmem_to_smem(
                        per_query.at[item.batch, head, pl.ds(tile * 64, 64)],
                        shared.per_query.at[which, slot],
                        ring.full.at[slot],
                        oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
                    )
                where = terms.Where(item.batch, head, item.tile, tile)
                terms.load_words(inputs.terms, shared.terms, n + j, where)
                terms.load_bias(inputs.terms, shared.terms, n + j, where)
                # These wait for the previous item to end, so the first queries go ahead of them.
                pl.when(j == 0)(load_keys_and_values)

            lax.fori_loop(0, self.steps(item), load_step, None)
            return n + self.steps(item)

        self.queue.produce(inputs.tables, self.counter, shared.items, load_item, np.int32(0))

    def make_dk_and_dv(self, half: jax.Array) -> None:
        shared = self.shared

        def one_item(index: jax.Array, item: tile_scheduler.Item, first: jax.Array) -> None:
            def mine(ring: Ring, n: jax.Array) -> Tile:
                # n >> 30 is 0, but it keeps LLVM from hoisting addresses that would then spill.
                return ring[index].rows_of(half + (n >> 30))

            def step(n: jax.Array, softmax: _Softmax, state: Any) -> Any:
                d_key, d_value = state
                key, value = held or (mine(shared.keys, n), mine(shared.values, n))
                make = self.overlapped if self.config.overlaps else self.one_at_a_time
                d_scores, for_value = make(n, key, value, softmax, d_value)
                for_key = self.add_to_dk(n, d_scores, d_key, half + (n >> 30))
                d_value = ptx.wait(for_value, pending=1)
                shared.d_outs.release(n)
                d_key = ptx.wait(for_key)
                shared.queries.release(n)
                return d_key, d_value

            held = []
            for ring in (shared.keys, shared.values):
                ring.wait(index)
                if self.config.holds_keys:
                    held.append(ptx.load_matrix(ring[index].rows_of(half)))
            sums = zeros(shared.keys.columns), zeros(shared.values.columns)
            d_key, d_value = self.sweep(index, half, first, step, sums)
            shared.values.release(index)
            shared.keys.release(index)
            self.store(index, half, half, d_value * self.gain, self.outputs.value)
            self.store(index, half, half, d_key * (item.scale * self.gain), self.outputs.key)

        rings = shared.keys, shared.values, shared.queries, shared.d_outs
        self.consume(one_item, *rings, *shared.terms)

    def add_to_dk(
        self, n: jax.Array, d_scores: jax.Array, d_key: jax.Array, half: Numeric
    ) -> ptx.InFlight:
        """Starts dK's product, and hands dS to dQ's warpgroup."""
        ring, widest = self.shared.d_scores, _WIDEST
        if ring is None:
            return ptx.mma(d_scores, self.shared.queries[n], into=d_key, widest=widest)
        if not self.sends_remainder:  # Otherwise `send_weights` has.
            ring.acquire(n)
        # `ptx.store_matrix` holds more addresses, for which ptxas would serialise all products.
        ring[n].rows_of(half).ref[0] = d_scores
        product = ptx.mma(d_scores, self.shared.queries[n], into=d_key, widest=widest)
        ptx.fence()
        ring.publish(n)
        return product

    def overlapped(
        self, n: jax.Array, key: Any, value: Any, softmax: _Softmax, d_value: jax.Array
    ) -> tuple[jax.Array, ptx.InFlight]:
        """Makes dS and starts dV's product, with the scores and dP in registers together."""
        shared, dtype = self.shared, self.dtype
        shared.queries.wait(n)
        scores = ptx.mma(key, shared.queries[n].T)
        shared.d_outs.wait(n)
        d_weights = self.start_d_weights(n, value)
        applied, sloped, kept = softmax(scores, 1)
        if sloped is None:
            d_scores = self.d_scores(n, ptx.pin(applied), ptx.wait(d_weights), kept)
        else:
            applied = ptx.pin(applied.astype(dtype))
            d_scores = self.d_scores(n, ptx.pin(sloped), ptx.wait(d_weights), kept)
        return d_scores, ptx.mma(applied.astype(dtype), shared.d_outs[n], into=d_value)

    def one_at_a_time(
        self, n: jax.Array, key: Any, value: Any, softmax: _Softmax, d_value: jax.Array
    ) -> tuple[jax.Array, ptx.InFlight]:
        """The same in fewer registers: the softmax has ended before dP begins."""
        shared, dtype = self.shared, self.dtype
        shared.queries.wait(n)
        applied, sloped, kept = softmax(ptx.mma(key, shared.queries[n].T), 0)
        shared.d_outs.wait(n)
        if sloped is None:
            applied = ptx.pin(applied)
            d_scores = self.d_scores(n, applied, ptx.wait(self.start_d_weights(n, value)), None)
            return d_scores, ptx.mma(applied.astype(dtype), shared.d_outs[n], into=d_value)
        # Both kinds of weights do not fit beside dP.
        applied, sloped = applied.astype(dtype), ptx.pin(sloped)
        d_value = ptx.wait(ptx.mma(applied, shared.d_outs[n], into=d_value))
        d_weights = self.start_d_weights(n, value)
        return self.d_scores(n, sloped, ptx.wait(d_weights), kept), ptx.InFlight(d_value)

    def make_dv(self, _: jax.Array) -> None:
        shared, dtype = self.shared, self.dtype

        def one_item(index: jax.Array, item: tile_scheduler.Item, first: jax.Array) -> None:
            def step(n: jax.Array, softmax: _Softmax, d_value: jax.Array) -> jax.Array:
                shared.queries.wait(n)
                scores = ptx.mma(shared.keys[index], shared.queries[n].T)
                weights = softmax(scores, 0)
                applied = ptx.pin(weights.applied.astype(dtype))
                self.send_weights(n, weights.for_d_scores)
                shared.queries.release(n)
                shared.d_outs.wait(n)
                product = ptx.mma(applied, shared.d_outs[n], into=d_value, widest=_WIDEST)
                d_value = ptx.wait(product)
                shared.d_outs.release(n)
                return d_value

            shared.keys.wait(index)
            d_value = self.sweep(index, 0, first, step, zeros(shared.values.columns))
            shared.keys.release(index)
            self.store(index, 0, 0, d_value * self.gain, self.outputs.value)

        self.consume(one_item, shared.keys, shared.queries, shared.d_outs, *shared.terms)

    def send_weights(self, n: jax.Array, weights: jax.Array) -> None:
        """To dK's warpgroup. For dQ's sake, they go more exactly than in the inputs' dtype."""
        shared, rounded = self.shared, weights.astype(self.dtype)
        parts = [(shared.weights, rounded)]
        if self.config.sends_float16:
            parts = [(shared.weights, weights.astype(jnp.float16))]
        elif self.sends_remainder:
            parts.append((shared.d_scores, (weights - ptx.widened(rounded)).astype(self.dtype)))
        # Unpinned, the float32 weights would stay in registers during the waits.
        for ring, part in [(ring, ptx.pin(part)) for ring, part in parts]:
            ring.acquire(n)
            ptx.store_matrix(ring[n], part)
        shared.weights.publish(n)

    def make_dk(self, _: jax.Array) -> None:
        shared, drops = self.shared, self.inputs.terms.plan.dropout is not None

        def one_item(index: jax.Array, item: tile_scheduler.Item, first: jax.Array) -> None:
            def step(n: jax.Array, d_key: jax.Array) -> jax.Array:
                reader = self.reader(n, 0)
                reader.wait(words=drops, bias=False)
                kept = reader.kept_bits()
                reader.release(words=drops, bias=False)
                shared.d_outs.wait(n)
                product = self.start_d_weights(n, shared.values[index])
                shared.weights.wait(n)
                weights = ptx.load_matrix(shared.weights[n])
                d_weights = ptx.wait(product)
                if self.sends_remainder:
                    lost = ptx.load_matrix(shared.d_scores[n])
                    weights = ptx.widened(weights) + ptx.widened(lost)
                d_scores = self.d_scores(n, weights, d_weights, kept)
                shared.queries.wait(n)
                for_key = self.add_to_dk(n, d_scores, d_key, 0)
                shared.weights.release(n)
                shared.d_outs.release(n)
                d_key = ptx.wait(for_key)
                shared.queries.release(n)
                return d_key

            shared.values.wait(index)
            d_key = lax.fori_loop(first, first + self.steps(item), step, zeros(shared.keys.columns))
            # The values have served, and no other warpgroup reads them.
            d_key *= item.scale * self.gain
            self.store(index, 0, 0, d_key, self.outputs.key, staging=shared.values[index])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            shared.values.release(index)

        rings = shared.values, shared.queries, shared.d_outs, shared.weights
        self.consume(one_item, *rings, shared.terms.words if drops else None)

    def make_dq(self, _: jax.Array) -> None:
        shared, columns = self.shared, self.config.dq_columns
        chunks = columns // CHUNK
        pieces = shared.keys[0].chunks // chunks

        def one_item(index: jax.Array, item: tile_scheduler.Item, first: jax.Array) -> None:
            steps = self.steps(item)

            def one_piece(j: jax.Array, piece: jax.Array, _: None) -> None:
                n, is_last = first + j, piece == pieces - 1
                key = Tile(shared.keys[index].ref.at[pl.ds(piece * chunks, chunks)], columns)
                product = ptx.mma(shared.d_scores[n].T, key)
                here = tile_scheduler.read(shared.items, index)
                place, d_query = self.place(here, j), ptx.wait(product)
                shared.d_scores.release(n, when=is_last)
                shared.keys.release(index, when=is_last & (j == steps - 1))
                self.send_dq(d_query, here, place, piece, n * pieces + piece)

            def step(j: jax.Array, _: None) -> None:
                shared.d_scores.wait(first + j)
                # j >> 30 is 0. Unrolled, ptxas would hold two pieces at once and spill.
                lax.fori_loop(0, pieces + (j >> 30), functools.partial(one_piece, j), None)

            shared.keys.wait(index)
            lax.fori_loop(0, steps, step, None)

        self.consume(one_item, shared.keys, shared.d_scores)

    def send_dq(
        self,
        x: jax.Array,
        item: tile_scheduler.Item,
        place: Any,
        piece: jax.Array,
        number: jax.Array,
    ) -> None:
        """Adds a block's piece number `number` of dQ to the accumulator, or stores it as it is."""
        target, stages, (tile, head) = self.outputs.query, self.shared.d_query, place
        columns, count = x.shape[1], self.config.dq_stages
        if target.dtype == jnp.float32:
            stage = None if stages is None else stages.at[number & (count - 1)]
            T = self.inputs.query.array.shape[1]
            rows = T - 64 * tile if T % 64 else 64
            ptx.accumulate(
                target.at[item.batch, head, tile], rows, piece * (columns // 8), x, stage, count - 1
            )
        else:
            x, staging = x * (item.scale * self.gain), Tile(stages.at[0], columns)
            write_out(x, staging, target, item.batch, 64 * tile, head, column=piece * columns)

    def consume(
        self, one_item: Callable[[Any, tile_scheduler.Item, Any], None], *rings: Ring | None
    ) -> None:
        """Calls `one_item(index, item, its first step)` on each item, as a reader of `rings`."""

        def counting_steps(index: jax.Array, n: Numeric) -> Numeric:
            item = tile_scheduler.read(self.shared.items, index)
            one_item(index, item, n)
            return n + self.steps(tile_scheduler.read(self.shared.items, index))

        for ring in filter(None, rings):
            ring.open()
        tile_scheduler.consume(self.shared.items, counting_steps, np.int32(0))
        plgpu.wait_smem_to_gmem(0)

    def sweep(
        self,
        index: jax.Array,
        half: Numeric,
        first: jax.Array,
        step: Callable[..., Any],
        state: Any,
    ) -> Any:
        """Calls `step(n, softmax, state)` on each of an item's tiles, the masked ones first.

        Only the loop over those subtracts peaks. An item that has any takes it for all its tiles.
        """

        def place(j: Numeric) -> Place:
            item = tile_scheduler.read(self.shared.items, index)
            is_irregular = j < item.walk.irregular * self.group
            return Place(
                item.batch, item.head, self.row(item, half), self.place(item, j)[0], is_irregular
            )

        item, tests = tile_scheduler.read(self.shared.items, index), self.inputs.tests
        may_have_peaks = self.inputs.peak is not None

        def has_peaks() -> jax.Array:
            return tile_scheduler.read_word_of_head(self.shared.items, index) != 0

        def one(masked: bool, n: jax.Array, state: Any) -> Any:
            def softmax(product: ptx.InFlight, pending: int) -> _Weights:
                seen = tests.seen(place(n - first), 64) if masked and tests.can_hide else None
                subtracts = has_peaks() if masked and may_have_peaks else None
                reader = self.reader(n, half)
                reader.wait()
                kept = reader.kept_bits()
                scores = ptx.wait(product, pending)
                values, factor, slopes = reader.logits(scores, item.scale, [terms.SCORE])
                if subtracts is not None:  # Without a branch, ptxas would load early and spill.
                    without_peaks = functools.partial(self.minus_peaks, index, n - first)
                    values = lax.cond(subtracts, without_peaks, lambda x: x, values)
                if seen is not None:
                    values = ptx.hide(values, seen)
                weights = reader.plan.exp(values * factor - self.per_query(_LOG_SUM, n))
                reader.release()
                if kept is None and slopes[terms.SCORE] is None:
                    return _Weights(weights, None, None)
                sloped = reader.chained(weights, slopes[terms.SCORE])
                return _Weights(reader.dropped(weights, kept), sloped, kept)

            return step(n, softmax, state)

        masked = item.walk.masked * int(tests.can_hide)
        if may_have_peaks:
            masked = lax.select(has_peaks(), item.walk.count, masked)
        start = first + masked * self.group
        if may_have_peaks or tests.can_hide:
            state = lax.fori_loop(first, start, functools.partial(one, True), state)
        return lax.fori_loop(start, first + self.steps(item), functools.partial(one, False), state)

    def minus_peaks(self, index: jax.Array, j: Numeric, values: jax.Array) -> jax.Array:
        """Few items need this, so it reads global memory and leaves the producer alone."""
        assert self.inputs.peak is not None
        item = tile_scheduler.read(self.shared.items, index)
        tile, head = self.place(item, j)
        own = self.inputs.peak.at[item.batch, head, pl.ds(tile * 64, 64)]
        peaks = plgpu.load(own, layout=PER_COLUMN, optimized=False)
        return self.inputs.terms.plan.minus(values, along_columns(peaks, values))

    def reader(self, n: jax.Array, half: Numeric) -> terms.Reader:
        return terms.Reader(self.inputs.terms, self.shared.terms, n, n, half)

    def d_scores(
        self, n: jax.Array, weights: jax.Array, d_weights: jax.Array, kept: jax.Array | None
    ) -> jax.Array:
        """From the product that `start_d_weights` began."""
        if not self.starts_from_delta:
            d_weights = self.reader(n, 0).dropped(d_weights, kept, again=True)
            d_weights += self.per_query(_DELTA, n)
        return (ptx.widened(weights) * d_weights).astype(self.dtype)

    def start_d_weights(self, n: jax.Array, value: Any) -> ptx.InFlight:
        start = self.per_query(_DELTA, n) if self.starts_from_delta else None
        return ptx.mma(value, self.shared.d_outs[n].T, into=start)

    def per_query(self, which: int, n: jax.Array) -> jax.Array:
        values = self.shared.per_query.at[which, self.shared.queries.slot(n)]
        return along_columns(plgpu.load(values, layout=PER_COLUMN), zeros(64))

    def store(
        self,
        index: Any,
        warpgroup: Any,
        half: Any,
        x: jax.Array,
        target: Ref,
        staging: Tile | None = None,
    ) -> None:
        item = tile_scheduler.read(self.shared.items, index)
        staging = staging or Tile(self.shared.staging.at[warpgroup], self.config.staging_columns)
        batch, row, head = self.queue.destination(item, self.config.keys)
        write_out(x, staging, target, batch, row + 64 * half, head)

    @property
    def dtype(self) -> Any:
        return self.inputs.key.array.dtype

    @property
    def sends_remainder(self) -> bool:
        """Whether what the sent weights' rounding loses goes too, in the place of dS."""
        return self.config.keys == 64 and self.config.makes_dq and not self.config.sends_float16

    @property
    def starts_from_delta(self) -> bool:
        """Whether dP's product adds to -delta. That delays it, and leaves no place for dropout."""
        return self.inputs.terms.plan.dropout is None and not self.config.overlaps

    @property
    def gain(self) -> float:
        return self.inputs.terms.plan.gain / self.config.weight_factor

    @property
    def group(self) -> np.int32:
        """How many query heads an item serves."""
        return np.int32(self.inputs.query.array.shape[2] // self.queue.heads)

    def steps(self, item: tile_scheduler.Item) -> Numeric:
        return item.walk.count * self.group

    def place(self, item: tile_scheduler.Item, j: Numeric) -> tuple[Numeric, Numeric]:
        """The tile of queries and the query head of an item's step j."""
        step, member = lax.div(j, self.group), lax.rem(j, self.group)
        return self.queue.tile(self.inputs.tables, item, step), item.head * self.group + member

    def row(self, item: tile_scheduler.Item, half: Numeric) -> Numeric:
        return item.tile * self.config.keys + half * 64
