"""What the forward kernel's consumers do at any head size: the masks' tests, and the epilogue.

`warpgroup` says which 64 of a tile's rows are a consumer's.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jflash._backends.hopper import legs, tuning, wgmma
from jflash._backends.hopper.forward_operands import ForwardInputs, ForwardShared
from jflash._backends.hopper.forward_producer import ForwardProducer
from jflash._backends.hopper.legs import Legs, Sums
from jflash._backends.mosaic import branches, ptx, tile_scheduler
from jflash._backends.mosaic.combine import OutputRows, SplitKvOutputs
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.logits import TermsReader
from jflash._backends.mosaic.masking import MaskedRows, Seen, all_seen
from jflash._backends.mosaic.partial_result import PartialResult
from jflash._backends.mosaic.query_rows import TileQueries
from jflash._backends.mosaic.softmax import OnlineSoftmax, RowStats
from jflash._backends.mosaic.staging import OutCorrection, write_out
from jflash._backends.mosaic.terms import TermsPlan
from jflash._backends.mosaic.tile import (
    CHUNK,
    Ref,
    Tile,
    along_rows,
    zeros,
)
from jflash._backends.mosaic.tile_scheduler import TileScheduler, WorkTile
from jflash._jax.numbers import Numeric
from jflash._problem.problem import Result


@dataclasses.dataclass(frozen=True)
class ForwardBlock(abc.ABC):
    config: tuning.ForwardConfig
    scheduler: TileScheduler
    counter: Ref | None
    inputs: ForwardInputs
    outputs: Result | SplitKvOutputs
    scratch: Ref | None  # If rows go in legs.
    shared: ForwardShared

    def roles(self) -> list[Role]:
        config = self.config
        producer = ForwardProducer(config, self.scheduler, self.counter, self.inputs, self.shared)

        def produce(_: jax.Array) -> None:
            if config.has_gauge:
                for tile in self.gauges():
                    ptx.fill(tile, gauge_value(self.dtype))
                ptx.fence()
            producer.run()

        converters = [Role(x.run, 1, config.converter_registers) for x in producer.converters()]
        warps = [(run, 1) for run in (produce, *producer.helpers())]
        return [*self.consumers(), *converters, Role.of_warps(config.registers[1], *warps)]

    @abc.abstractmethod
    def consumers(self) -> list[Role]: ...

    def walk(self, steps: Numeric, step: Callable[[jax.Array, Sums], Sums], sums: Sums) -> Sums:
        """All steps but the first, in legs if the row may be long."""
        if self.scratch is None or self.scheduler.leg_steps:
            return lax.fori_loop(1, steps, step, sums)
        return Legs(self.scratch, self.plan).walk(steps, step, sums)

    def no_softmax(self) -> OnlineSoftmax:
        config = self.config
        counts_kept = config.has_gauge and self.plan.dropout is not None
        return OnlineSoftmax.empty(zeros(config.keys, self.dtype), counts_kept, self.plan.finds_max)

    def run_tests(self, warpgroup: Numeric, index: jax.Array, work: WorkTile, j: Numeric) -> Seen:
        tests = self.inputs.tests
        j = self.scheduler.place(work, j, 1)
        is_masked = j < work.walk.masked
        if self.scheduler.leg_steps:
            is_masked |= j >= tile_scheduler.read_note(
                self.shared.work_tiles, index, "masked_again"
            )

        def run() -> jax.Array:
            work = tile_scheduler.read(self.shared.work_tiles, index)
            row = self.first_row(warpgroup, work)
            tile = self.scheduler.tile_at(self.inputs.tables, work, j)
            is_irregular = is_masked if self.scheduler.leg_steps else j < work.walk.irregular
            pattern = self.scheduler.pattern_at(self.inputs.tables, work, j)
            rows = MaskedRows(work.batch, work.head, row, tile, is_irregular, pattern)
            return tests.seen(rows, self.config.keys)

        return Seen(is_masked, branches.cond(is_masked, run, all_seen) if tests.can_hide else None)

    def add_gauge(self, softmax: OnlineSoftmax, out: jax.Array) -> wgmma.InFlight:
        """Starts its product, into the last eight columns, where it stands apart."""
        gauge = self.gauges()[0]._replace(columns=self.config.keys)
        return wgmma.start(softmax.weights, gauge.T, into=out[:, -8:])

    def gauged(self, out: jax.Array, stats: RowStats) -> tuple[jax.Array, RowStats]:
        """Moves the gauge's sum, whose eight columns are equal, to the statistics."""
        if not self.config.has_gauge:
            return out, stats
        return out[:, :-8], stats._replace(
            applied=out[:, -8:].max(axis=1) / gauge_value(self.dtype)
        )

    def epilogue(
        self, warpgroup: Numeric, index: Numeric, out: jax.Array, stats: RowStats, column: int = 0
    ) -> None:
        """Stores a work tile's results from a column on, or keeps a leg's for the next."""
        work_tiles = self.shared.work_tiles
        store = functools.partial(self.store, warpgroup, index, column)
        if self.scratch is None or not self.scheduler.leg_steps:
            store(out, stats)
            return
        # Hoisted out of the loop, this address would spill.
        block = lax.axis_index("block") + ptx.opaque_zero(index)
        saved = self.scratch.at[block, lax.axis_index("warpgroup")]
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

        branches.either(has_later, save, lambda: store(merged.out, merged.row_stats(self.plan)))

    def store(
        self, warpgroup: Numeric, index: Numeric, column: int, out: jax.Array, stats: RowStats
    ) -> None:
        inputs, outputs, shared = self.inputs, self.outputs, self.shared
        work = tile_scheduler.read(shared.work_tiles, index)
        note = functools.partial(tile_scheduler.read_note, shared.work_tiles, index)
        if isinstance(outputs, SplitKvOutputs):
            queries = TileQueries(note("first_query"), note("queries"))
            slot = note("slot")
            shared.work_tiles.release(index)
            at = OutputRows(work.batch, work.head, work.tile, 64 * warpgroup, queries, work.scale)
            outputs.write(inputs.epilogue, at, slot, stats, out, column)
            return
        sink = None
        if inputs.tables.head_words is not None:
            sink = lax.bitcast_convert_type(note("head_word"), np.float32)
        shared.work_tiles.release(index)
        row = self.first_row(warpgroup, work)
        per_row = stats.finalise(self.plan, work.scale, sink)
        if not column:
            per_row.store(outputs, work.batch, work.head, row)
        staging = correction = None
        if shared.staging is not None:
            staging = Tile(shared.staging.at[warpgroup], self.config.staging_columns)
        if per_row.correction_factor is not None:
            correction = OutCorrection(outputs.out_correction, per_row.correction_factor)
        out *= along_rows(per_row.out_factor, out)
        write_out(out, staging, outputs.out, work.batch, row, work.head, correction, column)

    def gauges(self) -> list[Tile]:
        """The tiles that hold nothing but `gauge_value`."""
        if self.shared.gauge is not None:
            return [Tile(self.shared.gauge.at[0], CHUNK)]
        return [self.shared.values.whole.spare(stage) for stage in range(self.config.stages)]

    def reader(self, warpgroup: Numeric, n: Numeric) -> TermsReader:
        diagonals = self.inputs.terms.diagonals
        return TermsReader(self.plan, self.shared.terms, n, n, warpgroup, diagonals)

    def first_row(self, warpgroup: Numeric, work: WorkTile) -> jax.Array:
        return work.tile * self.config.tile.queries + warpgroup * 64

    @property
    def plan(self) -> TermsPlan:
        return self.inputs.terms.plan

    @property
    def dtype(self) -> np.dtype:
        return self.inputs.query.dtype


def gauge_value(dtype: DTypeLike) -> float:
    """A constant that stands beside the values: (P @ gauge) / gauge is `RowStats.applied`.

    Tensor cores cut each addend off below the last bit of the sum. So on 4,096 keys P @ V falls
    short by 2e-5, which delta must not. The output correction divides by the weights' sum, which
    cancels that if the sum falls short alike. It does if its products use all bits, as those with
    this number do, and those with 1 would not.
    """
    return float(np.asarray(1 + 425 / 1024).astype(dtype))
