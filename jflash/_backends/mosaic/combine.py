"""The results of a forward pass with split-KV, and the small kernel that combines the splits.

The forward kernel finishes a row that lies in one team's span. Of any other it stores each split's
unnormalised output and sums, with their reference m_i. The combine kernel then finishes it from

    m = max(m_i)      out = sum(out_i * exp(m_i - m))      total = sum(total_i * exp(m_i - m))

XLA would take three or four kernels for this, as long as the whole step on a short cache.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.base import result_shapes
from jflash._backends.gpu.pack_gqa import PackGqa
from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.internals import pl
from jflash._backends.mosaic.launch import launch_grid
from jflash._backends.mosaic.softmax import RowStats, rescale_factor
from jflash._backends.mosaic.stream_k import StreamK
from jflash._backends.mosaic.terms import TermsPlan
from jflash._backends.mosaic.tile import (
    Ref,
    along_rows,
    load_per_row,
    row_constant,
    row_numbers,
    share_of,
    zeros,
)
from jflash._backends.mosaic.tile_scheduler import SchedulerTables, WorkTile, divide
from jflash._jax.numbers import Numeric, ceil_div
from jflash._problem.problem import Problem, Result

#: A block reads up to this many splits at once,
_MOST_AT_ONCE = 9
#: and this many of their columns in all.
_MOST_COLUMNS = 64


class PartialResult(NamedTuple):
    """That of 64 rows over some of their keys, or the arrays that hold those of all splits.

    Attributes:
      out: P @ V. The array is [slots * team size * rows, Hv], with only as many rows as a tile
        can have queries.
      stats: Each array is [slots, team size, all rows of a tile].
    """

    out: Ref
    stats: RowStats


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EpilogueInputs:
    """What both kernels need to finish a row. `sinks` is [B or 1, packs, rows], or None."""

    tables: SchedulerTables
    sinks: Ref | None
    plan: TermsPlan = dataclasses.field(metadata={"static": True})


class _OutputRows(NamedTuple):
    """64 rows of the results, from `row` on within a tile."""

    batch: Numeric
    pack: Numeric
    tile: Numeric
    row: Numeric


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SplitKvOutputs:
    """Where a forward kernel writes under `StreamK`.

    Attributes:
      result: For finished rows. Outputs are [B * T * N, Hv], and the rest [B, packs, rows].
      splits: For the others.
    """

    result: Result
    splits: PartialResult
    pack_gqa: PackGqa = dataclasses.field(metadata={"static": True})

    @classmethod
    def shapes(
        cls, problem: Problem, scheduler: StreamK, pack_gqa: PackGqa, height: int
    ) -> "SplitKvOutputs":
        """For tiles of `height` queries."""
        B, T, _, N, _, _, Hv = problem.sizes
        _, packs, tiles = scheduler.shape
        slots = 2 * scheduler.teams

        def floats(*shape: int) -> Ref:
            return jax.ShapeDtypeStruct(shape, jnp.float32)

        result = result_shapes(problem).map_outputs(lambda x: x.update(shape=(B * T * N, Hv)))
        per_row = floats(slots, scheduler.team_size, height)
        applied = per_row if problem.wants_out_correction else None
        splits = PartialResult(
            floats(slots * scheduler.team_size * min(pack_gqa.rows, height), Hv),
            RowStats(per_row, per_row, applied if problem.terms.dropout else None, applied),
        )
        return cls(result.map_rows(lambda _: floats(B, packs, tiles * height)), splits, pack_gqa)

    @property
    def height(self) -> int:
        return self.splits.stats.total.shape[2]

    def write(
        self,
        scheduler: StreamK,
        inputs: EpilogueInputs,
        work: WorkTile,
        row: Numeric,
        partial: PartialResult,
    ) -> None:
        """The forward kernel's epilogue, for 64 rows of a work tile from `row` on."""
        team, member = scheduler.own_team()
        first, last = scheduler.teams_of(inputs.tables, scheduler.row_of(work))
        partial = partial._replace(out=partial.out[:, : self.splits.out.shape[1]])
        slot = _slot(team, first)

        def finish() -> None:
            rows = _OutputRows(work.batch, work.head, work.tile, row)
            self.finish(inputs, rows, np.int32(0), partial)

        def store_split() -> None:
            for target, x in zip(self.splits.stats, partial.stats, strict=True):
                if target is not None:
                    target[slot, member, pl.ds(row, 64)] = x
            ptx.store_rows(self.splits.out, self._split_rows(slot, member, row), 0, partial.out)

        branches.either(first == last, finish, store_split)

    def read_split(
        self, slot: Numeric, member: Numeric, row: Numeric, column: Numeric, width: int
    ) -> PartialResult:
        rows = self._split_rows(slot, member, row)
        stats = jax.tree.map(lambda x: load_per_row(x.at[slot, member], row), self.splits.stats)
        return PartialResult(ptx.load_rows(self.splits.out, rows, column, width), stats)

    def _split_rows(self, slot: Numeric, member: Numeric, row: Numeric) -> jax.Array:
        """The places of 64 rows in `splits.out`, or -1 for those that hold no query."""
        team_size = self.splits.stats.total.shape[1]
        used = min(self.pack_gqa.rows, self.height)
        own = row_numbers(row)
        return jnp.where(own < used, (slot * team_size + member) * used + own, -1)

    def finish(
        self, inputs: EpilogueInputs, at: _OutputRows, column: Numeric, whole: PartialResult
    ) -> None:
        """Normalises rows that have seen all their keys, and writes them from `column` on."""
        result = self.result
        pack_heads, T = self.pack_gqa
        batch, pack, tile, row = at
        row += tile * self.height
        sink = jax.tree.map(lambda x: load_per_row(share_of(x, batch, pack), row), inputs.sinks)
        per_row = whole.stats.finalise(inputs.plan, inputs.tables.scale_of(batch), sink)
        branches.when(column == 0, lambda: per_row.store(result, batch, pack, row))

        packs = result.lse.shape[1]
        query, head_in_pack = divide(row_numbers(row), pack_heads)
        rows = ((batch * T + query) * packs + pack) * pack_heads + head_in_pack
        rows = jnp.where(query < T, rows, -1)
        out = whole.out * along_rows(per_row.out_factor, whole.out)
        rounded = out.astype(result.out.dtype)
        ptx.store_rows(result.out, rows, column, rounded)
        if per_row.correction_factor is not None:
            correction = out * along_rows(per_row.correction_factor, out) - ptx.widened(rounded)
            ptx.store_rows(result.out_correction, rows, column, correction.astype(rounded.dtype))


def combine(written: SplitKvOutputs, scheduler: StreamK, inputs: EpilogueInputs) -> Result:
    """Finishes the rows that were split. A block serves a few columns of 64 rows of one head."""
    pack_gqa = written.pack_gqa
    Hv = written.result.out.shape[1]
    at_once = max(min(ceil_div(scheduler.teams, scheduler.rows), _MOST_AT_ONCE), 2)
    widest = max(_MOST_COLUMNS // at_once, 8)
    width = max(x for x in range(8, widest + 1, 8) if Hv % x == 0)
    # At most one row starts in a team's span and runs past it. So where rows outnumber teams, the
    # grid counts teams, and each block looks for that row.
    counts_teams = scheduler.rows > scheduler.teams

    def one_block(
        index: list[jax.Array],
        operands: tuple[PartialResult, EpilogueInputs],
        _: None,
        __: None,
        result: Result,
    ) -> None:
        number, member, warpgroup, column_group = index
        splits, inputs = operands
        tables = inputs.tables
        outputs = SplitKvOutputs(result, splits, pack_gqa)
        column = column_group * width
        row = number
        if counts_teams:
            row = scheduler.row_at(tables, (number + 1) * scheduler.span(tables))
        first, last = scheduler.teams_of(tables, row)

        def split_of(team: jax.Array) -> PartialResult:
            """Past the last team, that one's again, with a reference that gives it no weight."""
            slot = _slot(lax.min(team, last), first)
            out, stats = outputs.read_split(slot, member, 64 * warpgroup, column, width)
            reference = stats.reference + jnp.where(team <= last, 0.0, -math.inf)
            return PartialResult(out, stats._replace(reference=reference))

        def add_some(i: jax.Array, so_far: PartialResult) -> PartialResult:
            more = [split_of(first + i * at_once + j) for j in range(at_once)]
            return _combined([so_far, *more], inputs.plan)

        @pl.when((first < last) & (first == number if counts_teams else True))
        def combine_row() -> None:
            sums = jax.tree.map(lambda _: row_constant(0), splits.stats.sums)
            nothing = PartialResult(zeros(width), RowStats(row_constant(-math.inf), *sums))
            whole = lax.fori_loop(0, divide(last - first, at_once)[0] + 1, add_some, nothing)
            rows = _OutputRows(*scheduler.coordinates(row, member), 64 * warpgroup)
            outputs.finish(inputs, rows, column, whole)

    warpgroups = ceil_div(min(pack_gqa.rows, written.height), 64)
    _, result = launch_grid(
        "jflash_combine",
        one_block,
        (min(scheduler.rows, scheduler.teams), scheduler.team_size, warpgroups, Hv // width),
        inputs=(written.splits, inputs),
        outputs=None,
        shared=None,
        updated=written.result,
    )
    shape = scheduler.shape[0], pack_gqa.queries, -1, Hv
    return result.map_outputs(lambda x: x.reshape(shape)).map_rows(pack_gqa.unpack_table)


def _slot(team: jax.Array, first_team: jax.Array) -> jax.Array:
    """A team has two: for the row that runs into its span, and for the one that runs out of it."""
    return 2 * team + (team == first_team).astype(jnp.int32)


def _combined(parts: list[PartialResult], plan: TermsPlan) -> PartialResult:
    reference = functools.reduce(lax.max, (x.stats.reference for x in parts))

    def rescaled(part: PartialResult) -> tuple[jax.Array | None, ...]:
        factor = rescale_factor(part.stats.reference, reference, plan)
        sums = jax.tree.map(lambda x: x * factor, part.stats.sums)
        return part.out * along_rows(factor, part.out), *sums

    out, *sums = jax.tree.map(lambda *x: functools.reduce(lax.add, x), *map(rescaled, parts))
    return PartialResult(out, RowStats(reference, *sums))
