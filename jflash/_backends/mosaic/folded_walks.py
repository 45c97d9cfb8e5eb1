"""A tile scheduler that keeps the blocks at the same tokens, under a causal mask.

Blocks share a tile of queries through the L2 cache only if they come to it within a few steps. So
the work tiles go in rounds of one for each block. A round of long walks starts together at the last
query, and goes down. As each ends, its block starts a short walk, and goes up:

    time ->
    block 0    7 6 5 4 3 2 1 0 | 7
    block 1    7 6 5 4 3 2 1 | 6 7
    block 2    7 6 5 4 3 2 | 5 6 7
    block 3    7 6 5 4 3 | 4 5 6 7

All blocks then end together, and the next heads begin. Walks over keys do the same from the first
key. The cache holds those anyway, but it serves requests that come together at twice the rate.
"""

import dataclasses
import math

import jax
import numpy as np
from jax import lax

from jflash import _masks
from jflash._backends.mosaic.tile_scheduler import SchedulerTables, TileScheduler, WorkTile, divide
from jflash._jax.numbers import Numeric
from jflash._problem.problem import Problem
from jflash._schedule.walks import Schedule
from jflash._sizes import Side


@dataclasses.dataclass(frozen=True)
class FoldedWalks(TileScheduler):
    """For static walks that share one end. `WorkTile.start` is 0 for those that go down.

    Attributes:
      side: Whose tokens the rows are.
    """

    side: Side = Side.KEY

    @classmethod
    def in_two_rounds(cls, schedule: Schedule, batch: int, heads: int, cores: int) -> "FoldedWalks":
        """As many heads go together as have two work tiles for each block."""
        together = max(round(2 * cores / schedule.walks.count.shape[2]), 1)
        scheduler = cls.of(
            schedule, batch, heads, cores, heads_together=together, side=schedule.side
        )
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
        goes_up = (rounds if self.side is Side.KEY else ~rounds) & 1
        return super().look_up(tables, number)._replace(start=goes_up)

    def place(self, work: WorkTile, j: Numeric, repeats: Numeric) -> Numeric:
        return lax.select(work.start == 0, work.walk.count * repeats - 1 - j, j)


def has_band(mask: _masks.Mask) -> bool:
    """Whether any part of it is causal, or a window."""
    return any(min(x.reach()) < math.inf for x in _masks.atoms(mask))


def is_triangle(problem: Problem, schedule: Schedule) -> bool:
    """Whether the walks are known to shorten evenly, as under a causal mask."""
    counts = schedule.walks.count
    mask = problem.visibility.mask
    if not (has_band(mask) and mask.reach()[0] == math.inf and isinstance(counts, np.ndarray)):
        return False
    growth = np.diff(counts) if schedule.side is Side.QUERY else -np.diff(counts)
    return bool((growth >= 0).all() and counts.max() <= 2 * counts.mean() + 2)


def for_wide_heads(problem: Problem, schedule: Schedule, heads: int, cores: int) -> TileScheduler:
    """Their tiles have few rows, so the L2 cache bounds any blocks that drift apart."""
    kind = FoldedWalks.in_two_rounds if is_triangle(problem, schedule) else TileScheduler.of
    return kind(schedule, problem.sizes.B, heads, cores)
