"""The forward kernel: online softmax over a stream of key tiles.

The producer loads tiles with TMA. Each consumer owns 64 queries, and takes a tile's softmax
while the tensor cores add the previous tile's values to the output. So step n is

    tensor cores    S[n] = Q @ K[n].T    out += P[n - 1] @ V[n - 1]
    threads         mask tests           P[n] = softmax(S[n])          rescale out

and entry n of the values' pipeline belongs to the keys of entry n - 1.

Steps run on from one work tile into the next, whose first step finishes the one before. A block's
first values and its last keys only fill and drain that overlap.

Throughout, `index` counts a block's work tiles, n its steps, and j the steps of one work tile.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jflash._backends.hopper import legs, tuning, wgmma
from jflash._backends.hopper.forward_operands import ForwardInputs, ForwardShared
from jflash._backends.hopper.forward_producer import ForwardProducer
from jflash._backends.hopper.legs import Legs
from jflash._backends.mosaic import branches, ptx, tile_scheduler
from jflash._backends.mosaic.combine import OutputRows, SplitKvOutputs
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.logits import Logits, TermsReader
from jflash._backends.mosaic.masking import MaskedRows, all_seen
from jflash._backends.mosaic.partial_result import PartialResult
from jflash._backends.mosaic.pipeline import open_all
from jflash._backends.mosaic.query_rows import TileQueries
from jflash._backends.mosaic.softmax import OnlineSoftmax, RowStats
from jflash._backends.mosaic.staging import OutCorrection, write_out
from jflash._backends.mosaic.terms import TermsPlan
from jflash._backends.mosaic.tile import (
    CHUNK,
    Ref,
    Tile,
    along_rows,
    side_by_side,
    zeros,
)
from jflash._backends.mosaic.tile_scheduler import TileScheduler, WorkTile
from jflash._jax.numbers import Numeric
from jflash._problem.problem import Result


class _ConsumerState(NamedTuple):
    """Between two work tiles. The index and n are the next one's, and the rest the last one's."""

    steps: Numeric
    work_index: Numeric
    n: Numeric
    out: jax.Array
    softmax: OnlineSoftmax


@dataclasses.dataclass(frozen=True)
class ForwardKernel:
    config: tuning.ForwardConfig
    scheduler: TileScheduler
    counter: Ref | None
    inputs: ForwardInputs
    outputs: Result | SplitKvOutputs
    scratch: Ref | None  # If rows go in legs.
    shared: ForwardShared

    def roles(self) -> list[Role]:
        config = self.config
        consumer_registers, producer_registers = config.registers
        producer = ForwardProducer(
            self.scheduler, self.counter, self.inputs, self.shared, config.prefetches_queries
        )

        def produce(_: jax.Array) -> None:
            if config.has_gauge:
                for tile in self.gauges():
                    ptx.fill(tile, _gauge(self.dtype))
                ptx.fence()
            producer.run()

        roles = [Role(self.consume, config.warpgroups, consumer_registers)]
        for converter in producer.converters(config.converters):
            roles.append(Role(converter.run, 1, config.converter_registers))
        warps: list[Callable[[jax.Array], None]] = [produce]
        if self.shared.wants_work is not None:
            warps += [producer.find_work, producer.follow_with_values]
        return [*roles, Role.of_warps(producer_registers, *((run, 1) for run in warps))]

    def consume(self, warpgroup: jax.Array) -> None:
        """Also runs the work tile that is not valid, whose first step finishes the last."""
        shared = self.shared
        open_all(shared.queries, shared.keys, shared.values, shared.work_tiles, *shared.terms)
        if self.config.ping_pong:  # The first turn is warpgroup 0's.
            branches.when(
                warpgroup == self.config.warpgroups - 1, lambda: self.pass_turn(warpgroup)
            )

        def one_work_tile(state: _ConsumerState) -> _ConsumerState:
            _, index, n, out, softmax = state
            shared.work_tiles.wait(index)
            work = tile_scheduler.read(shared.work_tiles, index)
            query, softmax = self.first_step(warpgroup, index, work, n, out, softmax)
            step = functools.partial(self.step, warpgroup, index, work, query, n)
            sums = self.no_output(), softmax
            steps = work.walk.count
            if shared.wants_work is not None and self.config.warpgroups > 1:
                steps = self.sit_out_if_idle(warpgroup, index, n, steps)
            if self.scratch is None or self.scheduler.leg_steps:
                out, softmax = lax.fori_loop(1, steps, step, sums)
            else:
                out, softmax = Legs(self.scratch, self.plan).walk(steps, step, sums)
            if not self.config.query_in_registers:
                shared.queries.release(index)
            return _ConsumerState(work.walk.count, index + 1, n + work.walk.count, out, softmax)

        zero = np.int32(0)
        start = _ConsumerState(np.int32(1), zero, zero, self.no_output(), self.no_softmax())
        shared.keys.wait(0)  # From here on, each step waits for the next one's keys.
        lax.while_loop(lambda state: state.steps > 0, one_work_tile, start)
        plgpu.wait_smem_to_gmem(0)

    def first_step(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        work: WorkTile,
        n: jax.Array,
        out: jax.Array,
        previous: OnlineSoftmax,
    ) -> tuple[Tile | jax.Array, OnlineSoftmax]:
        """Starts a work tile's softmax, and finishes the one before it. Returns the queries too."""
        shared = self.shared
        overlaps = self.config.prefetches_queries

        def finish_previous(out: jax.Array, stats: RowStats) -> None:
            shared.values.release(n)
            branches.when(index > 0, lambda: self.epilogue(warpgroup, index - 1, out, stats))

        if not overlaps:  # The queries are still on their way, which leaves time for this.
            finish_previous(_wait_for_all(self.add_values(n, previous, out)), previous.stats())
        query = self.receive_queries(warpgroup, index)
        self.await_turn(warpgroup)
        scores = wgmma.start(query, shared.keys[n].T)
        products = self.add_values(n, previous, out) if overlaps else []
        self.pass_turn(warpgroup)
        if overlaps:
            stats = previous.stats()
        logits = self.receive_scores(warpgroup, index, work, np.int32(0), n, scores, len(products))
        reader = self.reader(warpgroup, n)
        softmax = self.no_softmax().first(logits, reader)
        reader.release()
        branches.when(work.is_valid, lambda: shared.keys.wait(n + 1))
        if overlaps:
            out = _wait_for_all(products)
            # As float32, the weights would spill in the epilogue.
            if self.config.warpgroups == 3 or self.scheduler.leg_steps:
                softmax = softmax.rounded_now(self.dtype)
            finish_previous(out, stats)
        return query, softmax.rounded(self.dtype)

    def step(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        work: WorkTile,
        query: Tile | jax.Array,
        first: jax.Array,
        j: jax.Array,
        state: tuple[jax.Array, OnlineSoftmax],
    ) -> tuple[jax.Array, OnlineSoftmax]:
        """Any later step. `first` is the n of the work tile's first."""
        shared = self.shared
        n = first + j
        out, softmax = state
        self.await_turn(warpgroup)
        scores = wgmma.start(query, shared.keys[n].T)
        products = self.add_values(n, softmax, out)
        self.pass_turn(warpgroup)
        logits = self.receive_scores(warpgroup, index, work, j, n, scores, len(products))

        def wait_for_output() -> jax.Array:
            # This wait's branch also keeps ptxas from moving the next wait above the softmax.
            shared.keys.wait(n + 1)
            out = _wait_for_all(products)
            shared.values.release(n)
            return out

        reader = self.reader(warpgroup, n)
        early = min(self.config.early_keys, self.config.keys)
        softmax, out = softmax.update(logits, reader, early, wait_for_output)
        reader.release()
        return out, softmax

    def sit_out_if_idle(
        self, warpgroup: jax.Array, index: jax.Array, first: jax.Array, steps: jax.Array
    ) -> jax.Array:
        """A warpgroup without queries lets all later steps pass. Returns how many are left to do.

        That halves the power that a decoding sequence draws among prompts.
        """
        shared = self.shared
        queries = tile_scheduler.read_note(shared.work_tiles, index, "queries")
        is_idle = queries * self.inputs.epilogue.rows.rows.heads <= 64 * warpgroup

        def let_pass(j: jax.Array, _: None) -> None:
            n = first + j
            self.await_turn(warpgroup)
            self.pass_turn(warpgroup)
            shared.keys.release(n)
            shared.values.wait(n)
            shared.values.release(n)
            self.reader(warpgroup, n).wait()
            self.reader(warpgroup, n).release()
            shared.keys.wait(n + 1)

        lax.fori_loop(1, lax.select(is_idle, steps, np.int32(1)), let_pass, None)
        return lax.select(is_idle, np.int32(1), steps)

    def no_output(self) -> jax.Array:
        """With a gauge, eight more columns hold the weights' sum."""
        return zeros(self.shared.values.columns + 8 * self.config.has_gauge)

    def no_softmax(self) -> OnlineSoftmax:
        config = self.config
        counts_kept = config.has_gauge and self.plan.dropout is not None
        return OnlineSoftmax.empty(zeros(config.keys, self.dtype), counts_kept)

    def receive_queries(self, warpgroup: jax.Array, index: jax.Array) -> Tile | jax.Array:
        self.shared.queries.wait(index)
        tile = self.shared.queries[index].rows_of(warpgroup)
        if not self.config.query_in_registers:
            return tile
        query = ptx.load_matrix(tile)
        ptx.fence()  # The threads' reads must end before TMA writes there again.
        self.shared.queries.release(index)
        return query

    def receive_scores(
        self,
        warpgroup: jax.Array,
        index: jax.Array,
        work: WorkTile,
        j: Numeric,
        n: jax.Array,
        product: wgmma.InFlight,
        pending: int,
    ) -> Logits:
        """Waits for the scores, while `pending` later products run on, and makes their logits."""
        tests = self.inputs.tests
        is_masked = j < work.walk.masked
        if self.scheduler.leg_steps:
            is_masked |= j >= tile_scheduler.read_note(
                self.shared.work_tiles, index, "masked_again"
            )

        def run_tests() -> jax.Array:
            work = tile_scheduler.read(self.shared.work_tiles, index)
            row = self.first_row(warpgroup, work)
            tile = self.scheduler.tile_at(self.inputs.tables, work, j)
            is_irregular = is_masked if self.scheduler.leg_steps else j < work.walk.irregular
            rows = MaskedRows(work.batch, work.head, row, tile, is_irregular)
            return tests.seen(rows, self.config.keys)

        seen = branches.cond(is_masked, run_tests, all_seen) if tests.can_hide else None
        reader = self.reader(warpgroup, n)
        reader.wait()
        scores = wgmma.wait(product, pending)
        self.shared.keys.release(n)
        logits = reader.logits(scores, work.scale)
        if seen is None:
            return logits
        values = branches.cond(
            is_masked, lambda: ptx.hide(logits.values, seen), lambda: logits.values
        )
        return logits._replace(values=values)

    def add_values(
        self, n: jax.Array, softmax: OnlineSoftmax, out: jax.Array
    ) -> list[wgmma.InFlight]:
        """Starts out + P @ [V, gauge], as one product or as two that lie side by side."""
        values = self.shared.values[n]
        self.shared.values.wait(n)
        if not self.config.gauge_is_apart:
            # ptxas fits each instruction into the 128 registers that four warpgroups start with.
            widest = 128 if self.config.converters else 256
            return [
                wgmma.start(softmax.weights, values._replace(columns=out.shape[1]), out, widest)
            ]
        gauge = self.gauges()[0]._replace(columns=self.config.keys)
        # Started after the values' product, this one would cost 1 to 2% more.
        gauged = wgmma.start(softmax.weights, gauge.T, into=out[:, -8:])
        return [wgmma.start(softmax.weights, values, into=out[:, :-8]), gauged]

    def epilogue(
        self, warpgroup: jax.Array, index: Numeric, out: jax.Array, stats: RowStats
    ) -> None:
        """Stores a work tile's results, or keeps a leg's for the next."""
        work_tiles = self.shared.work_tiles
        if self.config.has_gauge:  # Its eight columns are equal.
            stats = stats._replace(applied=out[:, -8:].max(axis=1) / _gauge(self.dtype))
            out = out[:, :-8]
        if self.scratch is None or not self.scheduler.leg_steps:
            self.store(warpgroup, index, out, stats)
            return
        # Hoisted out of the loop, this address would spill.
        saved = self.scratch.at[lax.axis_index("block") + ptx.opaque_zero(index), warpgroup]
        own = PartialResult.of(stats, out)
        rows = self.inputs.epilogue.rows.rows.used
        has_earlier, has_later = (
            tile_scheduler.read_note(work_tiles, index, name) > 0
            for name in ("has_earlier", "has_later")
        )
        merged = branches.cond(
            has_earlier, lambda: legs.with_earlier_legs(saved, own, self.plan, rows), lambda: own
        )

        def save() -> None:
            work_tiles.release(index)
            legs.save_legs(saved, merged, rows)

        branches.either(
            has_later, save, lambda: self.store(warpgroup, index, merged.out, merged.row_stats())
        )

    def store(self, warpgroup: jax.Array, index: Numeric, out: jax.Array, stats: RowStats) -> None:
        inputs, outputs, shared = self.inputs, self.outputs, self.shared
        work = tile_scheduler.read(shared.work_tiles, index)
        note = functools.partial(tile_scheduler.read_note, shared.work_tiles, index)
        if isinstance(outputs, SplitKvOutputs):
            queries = TileQueries(note("first_query"), note("queries"))
            slot = note("slot")
            shared.work_tiles.release(index)
            at = OutputRows(work.batch, work.head, work.tile, 64 * warpgroup, queries, work.scale)
            outputs.write(inputs.epilogue, at, slot, stats, out)
            return
        sink = None
        if inputs.tables.head_words is not None:
            sink = lax.bitcast_convert_type(note("head_word"), np.float32)
        shared.work_tiles.release(index)
        row = self.first_row(warpgroup, work)
        per_row = stats.finalise(self.plan, work.scale, sink)
        per_row.store(outputs, work.batch, work.head, row)
        staging = Tile(shared.staging.at[warpgroup], self.config.staging_columns)
        correction = None
        if per_row.correction_factor is not None:
            correction = OutCorrection(outputs.out_correction, per_row.correction_factor)
        out *= along_rows(per_row.out_factor, out)
        write_out(out, staging, outputs.out, work.batch, row, work.head, correction)

    def await_turn(self, warpgroup: jax.Array) -> None:
        if self.config.ping_pong:
            ptx.await_turn(warpgroup)

    def pass_turn(self, warpgroup: jax.Array) -> None:
        if self.config.ping_pong:
            ptx.give_turn(lax.rem(warpgroup + 1, np.int32(self.config.warpgroups)))

    def gauges(self) -> list[Tile]:
        """The tiles that hold nothing but `_gauge`."""
        if self.shared.gauge is not None:
            return [Tile(self.shared.gauge.at[0], CHUNK)]
        return [self.shared.values.spare(stage) for stage in range(self.config.stages)]

    def reader(self, warpgroup: jax.Array, n: jax.Array) -> TermsReader:
        return TermsReader(self.plan, self.shared.terms, n, n, warpgroup)

    def first_row(self, warpgroup: jax.Array, work: WorkTile) -> jax.Array:
        return work.tile * self.config.tile.queries + warpgroup * 64

    @property
    def plan(self) -> TermsPlan:
        return self.inputs.terms.plan

    @property
    def dtype(self) -> np.dtype:
        return self.inputs.query.dtype


def _gauge(dtype: DTypeLike) -> float:
    """A constant that stands beside the values: (P @ gauge) / gauge is `RowStats.applied`.

    Tensor cores cut each addend off below the last bit of the sum. So on 4,096 keys P @ V falls
    short by 2e-5, which delta must not. The output correction divides by the weights' sum, which
    cancels that if the sum falls short alike. It does if its products use all bits, as those with
    this number do, and those with 1 would not.
    """
    return float(np.asarray(1 + 425 / 1024).astype(dtype))


def _wait_for_all(products: list[wgmma.InFlight]) -> jax.Array:
    return side_by_side([wgmma.wait(product) for product in products])
