"""Cuts rows of tiles into pieces, where whole rows are too few or too unequal to fill the GPU.

The steps of all rows are laid end to end, and each lane of blocks takes an equal stretch of them.
A lane has a block for each of a few neighbouring heads, which read neighbouring bytes together.
So here a row stands for that many rows of tiles.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.mosaic.tile_scheduler import Item, Queue, Tables, divide
from jflash._jax.numbers import Numeric, array_module, ceil_div
from jflash._problem.problem import Problem
from jflash._schedule.walks import Schedule, Walk

_LANE_HEADS = 4
#: `add_up` reads up to this many tiles for each block.
_MOST_ADDED = 8
#: What it costs to join pieces, in steps: once, and for each row of tiles that a block serves.
_JOINING, _JOINING_A_ROW = 6, 3


@dataclasses.dataclass(frozen=True)
class Pieces(Queue):
    """`Tables.plan` has the first step of each row, then the end of the last, then a stretch.

    Where the schedule has only one row, all are alike, and the kernel works those out itself.

    Attributes:
      width: The heads of a lane.
      most: How many pieces a row may have, if there is a bound.
    """

    width: int = 1
    most: int | None = None

    @classmethod
    def cut(cls, schedule: Schedule, batch: int, heads: int, cores: int) -> "Pieces":
        distinct = schedule.walks.count.shape
        width = math.gcd(heads, cores, _LANE_HEADS) if distinct[1] == 1 else 1
        return cls(
            (batch, heads, distinct[2]), distinct, schedule.encoding, cores, False, width=width
        )

    def for_adding_up(self, schedule: Schedule) -> "Pieces | None":
        """With a bound on a row's pieces, or None if `add_up` would cost more than cutting saves.

        A traced row may have as many pieces as equal rows would.
        """
        most = ceil_div(self.lanes, self.rows) + 1
        if isinstance(counts := schedule.walks.count, np.ndarray):
            first, last = _lanes(self.plan(counts))
            most = int((last - first).max()) + 1
        is_cheap = most * self.rows <= _MOST_ADDED * self.lanes
        return dataclasses.replace(self, most=most) if is_cheap else None

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.width

    @property
    def lanes(self) -> int:
        return self.blocks // self.width

    def tables(self, problem: Problem, schedule: Schedule) -> Tables:
        plan = None if math.prod(self.distinct) == 1 else self.plan(schedule.walks.count)
        return super().tables(problem, schedule)._replace(plan=plan)

    def entries(self, schedule: Schedule) -> Numeric:
        return schedule.in_order()

    def plan(self, counts: Numeric) -> Numeric:
        xp, (batch, heads, tiles) = array_module(counts), self.shape
        counts = xp.maximum(counts, 1)
        every = xp.broadcast_to(counts, (batch, heads // self.width, tiles)).reshape(-1)
        starts = xp.pad(xp.cumsum(every, dtype=np.int32), (1, 0))
        stretch = ceil_div(starts[-1:], self.lanes)
        if xp is not np and self.most is not None:
            stretch = xp.maximum(stretch, ceil_div(counts.max() - 1, self.most - 1))
        return xp.concatenate([starts, stretch])

    def add_up(self, parts: jax.Array, schedule: Schedule) -> jax.Array:
        """In XLA: sums [slots, tokens, width, size] into [B, tokens, heads, size]."""
        assert self.most is not None
        (batch, heads, tiles), (first, last) = self.shape, _lanes(self.plan(schedule.walks.count))
        lanes = first[None] + np.arange(self.most, dtype=np.int32)[:, None]
        slots = np.arange(self.rows, dtype=np.int32)[None] + jnp.minimum(lanes, last[None])
        every = parts.at[slots].get(mode="promise_in_bounds")
        exists = (lanes <= last[None])[..., None, None, None]
        sums = jnp.where(exists, every, 0).sum(0)
        sums = sums.reshape(batch, -1, tiles * parts.shape[1], *parts.shape[2:])
        return sums.swapaxes(1, 2).reshape(batch, -1, heads, parts.shape[3])

    def destination(self, item: Item, height: int) -> tuple[Numeric, Numeric, Numeric]:
        """For `add_up`, the piece of row r in lane l goes to slot r + l."""
        lane, member = self.own_lane()
        # JAX 0.12 refuses a static start for a box that overhangs the array.
        return self.row_of(item) + lane, 0 * lane, member

    @property
    def stride(self) -> int:
        return 1

    def first_number(self, tables: Tables) -> jax.Array:
        return self.row_at(tables, self.own_lane()[0] * self.stretch(tables))

    def look_up(self, tables: Tables, number: jax.Array) -> Item:
        (lane, member), row = self.own_lane(), lax.min(number, np.int32(self.rows - 1))
        item, before = self.whole_row(tables, *self.place(row, member)), self._start(tables, row)
        ends = ((lane + i) * self.stretch(tables) for i in range(2))
        start, stop = (jnp.clip(x - before, 0, item.walk.count) for x in ends)
        count = (stop - start) * (number < self.rows).astype(jnp.int32)
        walk = Walk(count, *(jnp.clip(x - start, 0, count) for x in item.walk[1:]))
        return item._replace(walk=walk, start=jnp.where(count > 0, start, 0))

    def tile(self, tables: Tables, item: Item, step: Numeric) -> jax.Array:
        return super().tile(tables, item, item.start + step)

    def own_lane(self) -> tuple[jax.Array, jax.Array]:
        """This block's lane, and which of its members the block is."""
        return divide(lax.axis_index("block"), self.width)

    def place(self, row: jax.Array, member: Numeric) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The batch row, the head and the row of tiles."""
        neighbours, tile = divide(row, self.shape[2])
        return *divide(neighbours * self.width + member, self.heads), tile

    def row_of(self, item: Item) -> jax.Array:
        neighbours, _ = divide(item.batch * self.heads + item.head, self.width)
        return neighbours * self.shape[2] + item.tile

    def row_at(self, tables: Tables, step: jax.Array) -> jax.Array:
        """The row that has this step, or else the last, by binary search."""
        row, left = jnp.int32(0), self.rows
        while left > 1:
            later = row + left // 2
            row = lax.select(self._start(tables, later) <= step, later, row)
            left -= left // 2
        return row

    def lanes_of(self, tables: Tables, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first and the last that have a piece of this row."""
        first, stop = (self._start(tables, row + i) for i in range(2))
        return lax.div(first, self.stretch(tables)), lax.div(stop - 1, self.stretch(tables))

    def _start(self, tables: Tables, row: Numeric) -> jax.Array:
        return row * tables.items[0, 1] if tables.plan is None else tables.plan[row]

    def stretch(self, tables: Tables) -> jax.Array:
        if tables.plan is None:
            return divide(self._start(tables, self.rows) + self.lanes - 1, self.lanes)[0]
        return tables.plan[self.rows + 1]


def _lanes(plan: Numeric) -> tuple[Numeric, Numeric]:
    """`Pieces.lanes_of` every row, outside a kernel."""
    return plan[:-2] // plan[-1], (plan[1:-1] - 1) // plan[-1]


def pays(schedule: Schedule, batch: int, heads: int, cores: int, tiles: int) -> bool:
    """Whether pieces are faster than whole rows. A traced walk counts as all `tiles`."""
    counts = schedule.walks.count
    if not isinstance(counts, np.ndarray):
        counts = np.full(counts.shape, tiles)
    rows = batch * heads * counts.shape[2] / cores
    fair = rows * counts.mean()
    whole = max(counts.max(), math.ceil(rows) * counts.min(), fair)
    return bool(fair + _JOINING + _JOINING_A_ROW * rows < 0.9 * whole)
