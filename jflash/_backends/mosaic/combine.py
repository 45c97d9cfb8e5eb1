"""The results of a forward pass with split-KV, and the small kernel that combines the splits.

The forward kernel finishes a row of tiles that it walks whole. Of any other it stores each split's
`PartialResult`, and the combine kernel merges those in order. XLA would take three or four kernels
for this, as long as the whole step on a short cache.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.base import result_shapes
from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.internals import pl
from jflash._backends.mosaic.launch import launch_grid
from jflash._backends.mosaic.partial_result import PartialResult, stats_columns
from jflash._backends.mosaic.query_rows import QueryRows, TileQueries
from jflash._backends.mosaic.softmax import RowStats
from jflash._backends.mosaic.terms import TermsPlan
from jflash._backends.mosaic.tile import (
    Ref,
    along_rows,
    load_per_row,
    row_numbers,
    share_of,
    side_by_side,
)
from jflash._backends.mosaic.tile_scheduler import SchedulerTables, SplitRow, SplitScheduler, divide
from jflash._jax.numbers import Numeric, ceil_div
from jflash._problem.problem import Problem, Result

#: A block reads up to this many splits at once,
_MOST_AT_ONCE = 9
#: and this many of their columns in all.
_MOST_COLUMNS = 128
_BLOCKS_A_CORE = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EpilogueInputs:
    """What both kernels need to finish a row.

    Attributes:
      rows: Which queries the tiles hold.
      sinks: [B or 1, packs, rows of all tiles], or None.
    """

    rows: QueryRows
    sinks: Ref | None
    plan: TermsPlan = dataclasses.field(metadata={"static": True})


class OutputRows(NamedTuple):
    """64 rows of the results, from `row` on within a tile."""

    batch: Numeric
    pack: Numeric
    tile: Numeric
    row: Numeric
    queries: TileQueries
    scale: Numeric


class SplitKvOutputs(NamedTuple):
    """Where a forward kernel writes under a `SplitScheduler`.

    Attributes:
      result: For finished rows. Outputs are [B * T * N, Hv], and the rest [B, packs, rows].
      splits: For the others, [rows of all slots, columns of a `PartialResult`]. None if no row can
        be split.
    """

    result: Result
    splits: Ref | None

    @classmethod
    def shapes(cls, problem: Problem, scheduler: SplitScheduler, height: int) -> "SplitKvOutputs":
        """For tiles of this height."""
        B, T, _, N, _, _, Hv = problem.sizes
        _, packs, tiles = scheduler.shape
        per_row = jax.ShapeDtypeStruct((B, packs, tiles * height), jnp.float32)
        result = result_shapes(problem).map_outputs(lambda x: x.update(shape=(B * T * N, Hv)))
        splits = per_row.update(shape=(scheduler.partial_rows, stats_columns(problem) + Hv))
        return cls(result.map_rows(lambda _: per_row), splits if splits.size else None)

    def write(
        self,
        inputs: EpilogueInputs,
        at: OutputRows,
        slot: Numeric,
        stats: RowStats,
        out: jax.Array,
        column: int,
    ) -> None:
        """The forward kernel's epilogue, from a column on. The slot is negative for a whole row."""
        if (left := self.result.out.shape[1] - column) <= 0:
            return
        out = out[:, :left]

        def finish() -> None:
            self.finish(inputs, at, np.int32(column), stats, out)

        def store_split() -> None:
            rows = _rows_in_slot(inputs, at, slot)
            own = PartialResult.of(stats, out)
            if column:
                ptx.store_rows(self.splits, rows, own.stats.shape[1] + column, out)
            else:
                ptx.store_rows(self.splits, rows, 0, side_by_side([*own]))

        if self.splits is None:
            finish()
        else:
            branches.either(slot < 0, finish, store_split)

    def merged(
        self,
        inputs: EpilogueInputs,
        at: OutputRows,
        row: SplitRow,
        column: Numeric,
        width: int,
        at_once: int,
    ) -> PartialResult:
        """Some columns of a row's splits, of which it reads several at once."""
        assert self.splits is not None
        of_stats = self.splits.shape[1] - self.result.out.shape[1]
        used = at.queries.number * inputs.rows.rows.heads

        def split(i: jax.Array) -> PartialResult:
            """Past the last, one of no keys."""
            is_past = (row.splits - 1 - i) >> 31  # All bits or none.
            rows = _rows_in_slot(inputs, at, row.slot(i, used)) | is_past
            stats = ptx.load_rows(self.splits, rows, 0, of_stats)
            reference = stats[:, :8] + jnp.where(i < row.splits, 0.0, -jnp.inf)
            out = ptx.load_rows(self.splits, rows, of_stats + column, width)
            return PartialResult(side_by_side([reference, stats[:, 8:]]), out)

        def add_some(i: jax.Array, so_far: PartialResult) -> PartialResult:
            for later in [split(i * at_once + j) for j in range(at_once)]:
                so_far = so_far.then(later, inputs.plan)
            return so_far

        rounds, _ = divide(row.splits + (at_once - 1), at_once)
        return lax.fori_loop(0, rounds, add_some, PartialResult.empty(of_stats, width))

    def finish(
        self,
        inputs: EpilogueInputs,
        at: OutputRows,
        column: Numeric,
        stats: RowStats,
        out: jax.Array,
    ) -> None:
        """Normalises rows that have seen all their keys, and writes them from `column` on."""
        result = self.result
        row = at.tile * inputs.rows.rows.height + at.row
        sink = jax.tree.map(
            lambda x: load_per_row(share_of(x, at.batch, at.pack), row), inputs.sinks
        )
        per_row = stats.finalise(inputs.plan, at.scale, sink)
        branches.when(column == 0, lambda: per_row.store(result, at.batch, at.pack, row))

        rows = inputs.rows.places(
            at.batch, at.pack, at.queries, row_numbers(at.row), result.lse.shape[1]
        )
        out *= along_rows(per_row.out_factor + 0 * at.scale, out)  # NaN, even without any key.
        rounded = out.astype(result.out.dtype)
        ptx.store_rows(result.out, rows, column, rounded)
        if per_row.correction_factor is not None:
            correction = out * along_rows(per_row.correction_factor, out) - ptx.widened(rounded)
            ptx.store_rows(result.out_correction, rows, column, correction.astype(rounded.dtype))


def combine(
    written: SplitKvOutputs,
    scheduler: SplitScheduler,
    tables: SchedulerTables,
    inputs: EpilogueInputs,
) -> Result:
    """Finishes the rows that were split. A block serves a few columns of 64 rows of one head."""
    if written.splits is None:
        return written.result
    Hv = written.result.out.shape[1]
    at_once = max(min(scheduler.usual_splits, _MOST_AT_ONCE), 2)
    if Hv > 2 * _MOST_COLUMNS:  # Narrow blocks would be too many, and all read the statistics.
        at_once = min(at_once, 4)
    widest = _MOST_COLUMNS // max(at_once, 4)
    width = max(x for x in range(8, widest + 1, 8) if Hv % x == 0)
    split_rows, members = scheduler.combine_grid
    rest = members, ceil_div(inputs.rows.rows.used, 64), Hv // width
    # As a rule few rows are split, and a block that finds none still takes time to start.
    stride = split_rows
    if scheduler.lists_split_rows:
        stride = min(split_rows, ceil_div(_BLOCKS_A_CORE * scheduler.blocks, math.prod(rest)))

    def one_block(
        index: list[jax.Array],
        operands: tuple[Ref, SchedulerTables, EpilogueInputs],
        _: None,
        __: None,
        result: Result,
    ) -> None:
        first, member, warpgroup, column_group = index
        splits, tables, inputs = operands
        outputs = SplitKvOutputs(result, splits)

        def one_row(number: jax.Array) -> jax.Array:
            """Returns the next number, or one past all if this row has no splits."""
            row = scheduler.split_row(tables, number, member)
            queries = inputs.rows.queries_of(row.batch, row.tile)
            scale = tables.scale_of(row.batch, row.tile)
            at = OutputRows(row.batch, row.head, row.tile, 64 * warpgroup, queries, scale)

            @pl.when((row.splits > 1) & (at.row < queries.number * inputs.rows.rows.heads))
            def combine_row() -> None:
                whole = outputs.merged(inputs, at, row, column_group * width, width, at_once)
                stats = whole.row_stats(inputs.plan)
                outputs.finish(inputs, at, column_group * width, stats, whole.out)

            return lax.select(row.splits > 1, number + stride, np.int32(split_rows))

        if stride == split_rows:
            one_row(first)
        else:
            lax.while_loop(lambda number: number < split_rows, one_row, first)

    _, result = launch_grid(
        "jflash_combine",
        one_block,
        (stride, *rest),
        inputs=(written.splits, tables, inputs),
        outputs=None,
        shared=None,
        updated=written.result,
    )
    return result


def _rows_in_slot(inputs: EpilogueInputs, at: OutputRows, slot: Numeric) -> jax.Array:
    """The places of 64 rows among the splits' results, or -1 for those that hold no query."""
    own = row_numbers(at.row)
    return jnp.where(own < at.queries.number * inputs.rows.rows.heads, slot + own, -1)
