"""A tile scheduler that keeps the blocks of a causal backward pass at the same queries.

Blocks share a tile of queries through the L2 cache only if they come to it within a few steps. So
the work tiles go in rounds of one for each block. A round of long walks starts together at the last
query, and goes down. As each ends, its block starts a short walk, and goes up:

    time ->
    block 0    7 6 5 4 3 2 1 0 | 7
    block 1    7 6 5 4 3 2 1 | 6 7
    block 2    7 6 5 4 3 2 | 5 6 7
    block 3    7 6 5 4 3 | 4 5 6 7

All blocks then end together, and the next heads begin.
"""

import dataclasses

import jax
import numpy as np
from jax import lax

from jflash._backends.mosaic.tile_scheduler import SchedulerTables, TileScheduler, WorkTile, divide
from jflash._jax.numbers import Numeric
from jflash._schedule.walks import Schedule


@dataclasses.dataclass(frozen=True)
class FoldedWalks(TileScheduler):
    """For static walks that end at one tile. `WorkTile.start` is 0 for those that go down."""

    @classmethod
    def in_two_rounds(cls, schedule: Schedule, batch: int, heads: int, cores: int) -> "FoldedWalks":
        """As many heads go together as have two work tiles for each block."""
        together = max(round(2 * cores / schedule.walks.count.shape[2]), 1)
        scheduler = cls.of(schedule, batch, heads, cores, heads_together=together)
        return dataclasses.replace(scheduler, heavy=0)

    @property
    def _whole_groups(self) -> int:
        """The last group of heads also takes those that are left over."""
        return max(self.shape[0] * self.heads // self.heads_together - 1, 0)

    def _closing_heads(self, ranks: Numeric) -> Numeric:
        return self.shape[0] * self.heads - self._whole_groups * self.heads_together

    def look_up(self, tables: SchedulerTables, number: jax.Array) -> WorkTile:
        size = self.heads_together * self.shape[2]
        group = lax.min(divide(number, size)[0], np.int32(self._whole_groups))
        rounds, _ = divide(number - group * size, self.blocks)
        return super().look_up(tables, number)._replace(start=rounds & 1)

    def place(self, work: WorkTile, j: Numeric, repeats: Numeric) -> Numeric:
        return lax.select(work.start == 0, work.walk.count * repeats - 1 - j, j)
