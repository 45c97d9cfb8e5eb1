"""A tile scheduler that takes its work tiles from the list that `_schedule.splits` makes.

Unlike stream-K, it leaves the rows of a prompt whole and runs them side by side, and it can cut a
row just where a batch-invariant call needs.
"""

import dataclasses
import math

import jax
from jax import lax

from jflash._backends.mosaic import branches
from jflash._backends.mosaic.tile_scheduler import (
    SchedulerTables,
    SplitRow,
    SplitScheduler,
    WorkTile,
    divide,
)
from jflash._jax.numbers import Numeric, ceil_div
from jflash._schedule.splits import SplitLimits
from jflash._schedule.walks import Schedule


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitQueue(SplitScheduler):
    """Its `SchedulerTables.partition` is the `Splits`."""

    limits: SplitLimits

    lists_split_rows = True

    @classmethod
    def within(
        cls, limits: SplitLimits, schedule: Schedule, batch: int, heads: int
    ) -> "SplitQueue":
        distinct = schedule.walks.count.shape
        most = limits.parts * limits.copies
        return cls(
            (batch, heads, distinct[2]),
            distinct,
            schedule.encoding,
            blocks=min(limits.workers, most),
            is_dynamic=most > limits.workers,
            heavy=0,
            limits=limits,
        )

    @property
    def partial_rows(self) -> int:
        return self.limits.copies * self.limits.partial_rows

    @property
    def combine_grid(self) -> tuple[int, int]:
        return self.limits.split_rows, self.limits.copies

    @property
    def usual_splits(self) -> int:
        return max(ceil_div(4 * self.blocks, self.limits.rows * self.limits.copies), 4)

    def look_up(self, tables: SchedulerTables, number: jax.Array) -> WorkTile:
        """The heads go one by one, which keeps their keys in L2, and the closing ones together."""
        splits = tables.partition
        total, closing = splits.total[0], splits.closing[0]
        alone = self.limits.copies - closing
        is_alone = number < alone * total
        major, minor = divide(
            lax.select(is_alone, number, number - alone * total),
            lax.select(is_alone, total, closing),
        )
        part = lax.select(is_alone, minor, major)
        copy = lax.select(is_alone, major, alone + minor)
        row, start, count, slot = (splits.parts[lax.min(part, total - 1), i] for i in range(4))
        work = self.whole_row(tables, *self._coordinates(row, copy))
        work = work.part(start, count * branches.as_integer(part < total))
        first_slot = slot + copy * self.limits.partial_rows
        return work._replace(slot=lax.select(slot < 0, slot, first_slot))

    def slot_of(self, tables: SchedulerTables, work: WorkTile) -> jax.Array:
        return work.slot

    def split_row(self, tables: SchedulerTables, number: jax.Array, member: jax.Array) -> SplitRow:
        row, slot, splits = (tables.partition.split_rows[number, i] for i in range(3))
        first_slot = slot + member * self.limits.partial_rows
        return SplitRow(
            *self._coordinates(row, member), splits, lambda i, used: first_slot + i * used
        )

    def _coordinates(self, row: jax.Array, copy: Numeric) -> tuple[Numeric, Numeric, Numeric]:
        """The batch row, the head and the row of tiles."""
        batch, within = divide(row, math.prod(self.distinct[1:]))
        head, tile = divide(within, self.shape[2])
        return batch, head + copy, tile
