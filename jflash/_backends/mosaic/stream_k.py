"""Stream-K: splits rows of tiles, where whole rows are too few or too unequal to fill the GPU.

The steps of all rows are laid end to end, and each team of blocks takes an equal span of them:

    rows    |0        |1       |2                              |3       |
    spans   |team 0        |team 1        |team 2        |team 3        |

Rows 0 and 3 stay whole, row 1 has two splits, and row 2 has three. The time follows the sum of the
rows' lengths. In the forward pass this is split-KV, and `combine` merges a row's splits. In the
backward pass the queries are split, and `StreamK.add_up` sums the splits' dK and dV.

A team has a block for each of a few neighbouring heads, whose tokens are neighbours in memory. So
here a row stands for the same row of tiles in all heads of a team.
"""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.mosaic import branches
from jflash._backends.mosaic.tile import Ref
from jflash._backends.mosaic.tile_scheduler import (
    SchedulerTables,
    SplitRow,
    SplitScheduler,
    WorkTile,
    divide,
)
from jflash._jax.numbers import Numeric, array_module, ceil_div
from jflash._problem.problem import Problem
from jflash._schedule.walks import Schedule

_LARGEST_TEAM = 4
#: `add_up` reads up to this many tiles for each block.
_MOST_ADDED = 8


@dataclasses.dataclass(frozen=True)
class StreamK(SplitScheduler):
    """A tile scheduler whose work tiles are the splits of rows.

    Attributes:
      team_size: The blocks of a team, each a member that serves one head.
      most_splits: How many a row may have, if there is a bound.
      slot_rows: In the forward pass, the most rows of a tile that hold a query.
      slack: A span may grow by this many steps, so that equal rows have fewer splits.
    """

    team_size: int = 1
    most_splits: int | None = None
    slot_rows: int = 0
    slack: int = 0

    @classmethod
    def of(cls, schedule: Schedule, batch: int, heads: int, cores: int, **fields: Any) -> Self:
        distinct = schedule.walks.count.shape
        shape = batch, heads, distinct[2]
        heads_walk_alike = distinct[1] == 1
        team_size = math.gcd(heads, cores, _LARGEST_TEAM) if heads_walk_alike else 1
        fields |= {"is_dynamic": False, "team_size": team_size}
        return cls(shape, distinct, schedule.encoding, cores, **fields)

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.team_size

    @property
    def teams(self) -> int:
        return self.blocks // self.team_size

    @property
    def partial_rows(self) -> int:
        return 2 * self.blocks * self.slot_rows

    @property
    def combine_grid(self) -> tuple[int, int]:
        return min(self.rows, self.teams), self.team_size

    @property
    def usual_splits(self) -> int:
        return ceil_div(self.teams, self.rows)

    # Before and after the launch.

    def for_adding_up(self, schedule: Schedule) -> "StreamK | None":
        """With a bound on a row's splits, or None if `add_up` would cost more than they save.

        A traced row may have as many splits as equal rows would.
        """
        most = ceil_div(self.teams, self.rows) + 1
        if isinstance(counts := schedule.walks.count, np.ndarray):
            first, last = _teams_of_every_row(self.partition(counts))
            most = int((last - first).max()) + 1
        is_cheap = most * self.rows <= _MOST_ADDED * self.teams
        return dataclasses.replace(self, most_splits=most) if is_cheap else None

    def tables(self, problem: Problem, schedule: Schedule) -> SchedulerTables:
        """Where all rows are alike, the kernel works the partition out itself."""
        are_alike = math.prod(self.distinct) == 1 and not self.slack
        partition = None if are_alike else self.partition(schedule.walks.count)
        return super().tables(problem, schedule)._replace(partition=partition)

    def partition(self, counts: Numeric) -> Numeric:
        """The first step of each row, then the end of the last, then the length of a span."""
        xp = array_module(counts)
        batch, heads, tiles = self.shape
        counts = xp.maximum(counts, 1)
        every = xp.broadcast_to(counts, (batch, heads // self.team_size, tiles)).reshape(-1)
        starts = xp.pad(xp.cumsum(every, dtype=np.int32), (1, 0))
        span = ceil_div(starts[-1:], self.teams)
        if self.slack:
            span = self._aligned(span, counts)
        if xp is not np and self.most_splits is not None:
            span = xp.maximum(span, ceil_div(counts.max() - 1, self.most_splits - 1))
        return xp.concatenate([starts, span])

    def _aligned(self, span: Numeric, counts: Numeric) -> Numeric:
        """The span that holds whole rows, or an even part of one, if that is within the slack."""
        xp = array_module(counts)
        longest = counts.max()
        if self.rows > self.teams:
            aligned = longest * ceil_div(self.rows, self.teams)
        else:
            aligned = ceil_div(longest, self.teams // self.rows)
        fits = (counts.min() == longest) & (aligned <= span + self.slack)
        return xp.where(fits, aligned, span)

    def add_up(self, splits: jax.Array, schedule: Schedule) -> jax.Array:
        """In XLA: sums [slots, tokens, team size, size] into [B, tokens, heads, size].

        The split of row r that team t made is in slot r + t, which no other split has.
        """
        assert self.most_splits is not None
        batch, heads, tiles = self.shape
        first, last = _teams_of_every_row(self.partition(schedule.walks.count))
        teams = first[None] + np.arange(self.most_splits, dtype=np.int32)[:, None]
        slots = np.arange(self.rows, dtype=np.int32)[None] + jnp.minimum(teams, last[None])
        every = splits.at[slots].get(mode="promise_in_bounds")
        exists = (teams <= last[None])[..., None, None, None]
        sums = jnp.where(exists, every, 0).sum(0)
        sums = sums.reshape(batch, -1, tiles * splits.shape[1], *splits.shape[2:])
        return sums.swapaxes(1, 2).reshape(batch, -1, heads, splits.shape[3])

    # Inside a kernel. A work tile's number is its row.

    def first_number(self, tables: SchedulerTables, counter: Ref | None) -> jax.Array:
        team, _ = self.own_team()
        return self.row_at(tables, team * self.span(tables))

    @property
    def stride(self) -> int:
        return 1

    def look_up(self, tables: SchedulerTables, number: jax.Array) -> WorkTile:
        """The part of a row that lies in this team's span."""
        team, member = self.own_team()
        row = lax.min(number, np.int32(self.rows - 1))
        work = self.whole_row(tables, *self.coordinates(row, member))
        row_start = self._start(tables, row)
        span_ends = ((team + i) * self.span(tables) for i in range(2))
        start, stop = (jnp.clip(x - row_start, 0, work.walk.count) for x in span_ends)
        return work.part(start, (stop - start) * branches.as_integer(number < self.rows))

    def slot_of(self, tables: SchedulerTables, work: WorkTile) -> jax.Array:
        team, member = self.own_team()
        first, last = self.teams_of(tables, self.row_of(work))
        return lax.select(first == last, np.int32(-1), self.slot(team, first, member))

    def split_row(self, tables: SchedulerTables, number: jax.Array, member: jax.Array) -> SplitRow:
        # At most one row starts in a team's span and runs past it. So where rows outnumber teams,
        # `number` counts teams, and this looks for that row.
        counts_teams = self.rows > self.teams
        row = self.row_at(tables, (number + 1) * self.span(tables)) if counts_teams else number
        first, last = self.teams_of(tables, row)
        splits = (last - first + 1) * (branches.as_integer(first == number) if counts_teams else 1)
        place = self.coordinates(row, member)
        return SplitRow(*place, splits, lambda i, _: self.slot(first + i, first, member))

    def slot(self, team: jax.Array, first_team: jax.Array, member: Numeric) -> jax.Array:
        """A block has two: for the row that runs into its span, and for the one that runs out."""
        slot = 2 * team + branches.as_integer(team == first_team)
        return (slot * self.team_size + member) * self.slot_rows

    def destination(self, work: WorkTile, height: int) -> tuple[Numeric, Numeric, Numeric]:
        """The slot, first row and member in the array that `add_up` takes."""
        team, member = self.own_team()
        # JAX 0.12 refuses a static start for a box that overhangs the array, so this 0 is traced.
        return self.row_of(work) + team, 0 * team, member

    def own_team(self) -> tuple[jax.Array, jax.Array]:
        """This block's team, and which of its members the block is."""
        return divide(lax.axis_index("block"), self.team_size)

    def coordinates(
        self, row: jax.Array, member: Numeric
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The batch row, the head and the row of tiles that a member serves in this row."""
        neighbours, tile = divide(row, self.shape[2])
        return *divide(neighbours * self.team_size + member, self.heads), tile

    def row_of(self, work: WorkTile) -> jax.Array:
        neighbours, _ = divide(work.batch * self.heads + work.head, self.team_size)
        return neighbours * self.shape[2] + work.tile

    def row_at(self, tables: SchedulerTables, step: jax.Array) -> jax.Array:
        """The row that has this step, or else the last, by binary search."""
        row = jnp.int32(0)
        left = self.rows
        while left > 1:
            later = row + left // 2
            row = lax.select(self._start(tables, later) <= step, later, row)
            left -= left // 2
        return row

    def teams_of(self, tables: SchedulerTables, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first and the last that have a split of this row."""
        first, stop = (self._start(tables, row + i) for i in range(2))
        return lax.div(first, self.span(tables)), lax.div(stop - 1, self.span(tables))

    def span(self, tables: SchedulerTables) -> jax.Array:
        """How many steps each team takes."""
        if tables.partition is None:
            return divide(self._start(tables, self.rows) + self.teams - 1, self.teams)[0]
        return tables.partition[self.rows + 1]

    def _start(self, tables: SchedulerTables, row: Numeric) -> jax.Array:
        """The steps before a row."""
        if tables.partition is None:
            return row * tables.entries[0, 1]  # The only entry's `Walk.count`.
        return tables.partition[row]


def _teams_of_every_row(partition: Numeric) -> tuple[Numeric, Numeric]:
    """`StreamK.teams_of`, outside a kernel."""
    return partition[:-2] // partition[-1], (partition[1:-1] - 1) // partition[-1]
