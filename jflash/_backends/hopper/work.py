"""How a persistent kernel shares its work among the GPU's multiprocessors.

An item of work is one row of tiles of one head. Items are numbered so that a head's items are
neighbours, which keeps its operands in L2, and so that the longest come first. In each block the
producer warpgroup takes the next number, looks the item up, and announces it to the others.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.hopper import ptx
from jflash._backends.hopper.ring import Ring
from jflash._backends.hopper.tile import Ref
from jflash._problem import Problem
from jflash._schedule import Schedule, Walk, ceil_div
from jflash._static import Numeric, array_module, column

State = TypeVar("State")

_STAGES = 4
_RECORD_WORDS = 16
#: The last heads are served together, longest item first, so that all blocks end at about the
#: same time. This is how many items per block those heads hold.
_CLOSING_ITEMS = 3


class Item(NamedTuple):
    """One row of tiles. An item that visits no tile tells the warpgroups to stop."""

    batch: Numeric
    head: Numeric
    tile: Numeric
    scale: Numeric
    walk: Walk

    @property
    def is_real(self) -> Numeric:
        return self.walk.count > 0


class Tables(NamedTuple):
    """The operands that describe the work, each with a leading axis of B or of 1."""

    items: Ref  # [_, rows of tiles, 5]: the tile and its walk, longest first.
    scale: Ref
    query_lengths: Ref | None
    key_lengths: Ref | None

    @classmethod
    def of(cls, problem: Problem, schedule: Schedule) -> "Tables":
        walks, sizes, visibility = schedule.walks, problem.sizes, problem.visibility
        xp = array_module(walks)
        # An empty row of tiles still has results to write. It visits tile 0, which hides all.
        empty = (walks.count == 0).astype(np.int32)
        walks = Walk(walks.first, walks.stop + empty, walks.count + empty, walks.masked + empty)
        order = xp.argsort(-walks.count, axis=1, stable=True).astype(np.int32)
        items = xp.take_along_axis(xp.stack(walks, -1), order[..., None], axis=1)
        query_lengths, key_lengths = visibility.lengths(sizes.T, sizes.S)
        return cls(
            xp.concatenate([order[..., None], items], -1),
            column(problem.scale, np.float32),
            None if visibility.query_lengths is None else query_lengths,
            None if visibility.key_lengths is None else key_lengths,
        )


def of_row(table: Ref | None, batch: Numeric) -> Numeric | None:
    """A batch row's entry in a [1 or B, 1] table."""
    return None if table is None else table[batch if table.shape[0] > 1 else 0, 0]


@dataclasses.dataclass(frozen=True)
class Queue:
    """The items of one launch.

    Attributes:
      blocks: How many blocks share them.
      on_demand: Whether a counter hands out the items as blocks become free. Where all items
        are equally long, or are no more than the blocks, they simply go round.
    """

    batch: int
    heads: int
    tiles: int
    blocks: int
    on_demand: bool

    @classmethod
    def of(cls, schedule: Schedule, batch: int, heads: int, multiprocessors: int) -> "Queue":
        counts = schedule.walks.count
        tiles = counts.shape[1]
        items = batch * heads * tiles
        even = isinstance(counts, np.ndarray) and counts.min() == counts.max()
        on_demand = not even and items > multiprocessors
        return cls(batch, heads, tiles, min(multiprocessors, items), on_demand)

    def new_counter(self) -> jax.Array | None:
        return jnp.zeros(1, jnp.int32) if self.on_demand else None

    def produce(
        self,
        tables: Tables,
        counter: Ref | None,
        ring: Ring,
        load: Callable[[jax.Array, Item, State], State],
        state: State,
    ) -> None:
        """Announces this block's items on `ring`, and calls `load(n, item, state)` on each.

        The last item is the one that is not real. Its other fields are those of a real one.
        """
        items = np.int32(self.batch * self.heads * self.tiles)

        def step(carry: tuple[Any, Any, Any, State]) -> tuple[Any, Any, Any, State]:
            _, n, number, state = carry
            item = self._look_up(tables, lax.min(number, items - 1), is_real=number < items)
            record = ring.data.at[ring.slot(n)]
            ring.acquire(n)
            words = item._replace(scale=lax.bitcast_convert_type(item.scale, jnp.int32))
            for place, word in enumerate(jax.tree.leaves(words)):
                record[place] = word
            ring.publish(n)
            state = load(n, item, state)
            if self.on_demand:
                number = ptx.take_ticket(counter, record.at[pl.ds(_RECORD_WORDS - 1, 1)])
            return item.walk.count, n + 1, number + self.blocks, state

        start = (np.int32(1), np.int32(0), lax.axis_index("block"), state)
        lax.while_loop(lambda carry: carry[0] > 0, step, start)

    def _look_up(self, tables: Tables, number: jax.Array, is_real: jax.Array) -> Item:
        head, rank = self._locate(number)
        batch, head = _divide(head, self.heads)
        row = batch if tables.items.shape[0] > 1 else 0
        tile, first, stop, count, masked = (tables.items[row, rank, i] for i in range(5))
        walk = Walk(first, stop, count * is_real.astype(jnp.int32), masked)
        return Item(batch, head, tile, of_row(tables.scale, batch), walk)

    def _locate(self, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An item's head, counted over the whole batch, and its rank in that head."""
        head, rank = _divide(number, self.tiles)
        if not self.on_demand:
            return head, rank
        closing = min(ceil_div(_CLOSING_ITEMS * self.blocks, self.tiles), self.batch * self.heads)
        opening = self.batch * self.heads - closing
        late_rank, late_head = _divide(number - opening * self.tiles, closing)
        is_late = head >= opening
        return lax.select(is_late, opening + late_head, head), lax.select(is_late, late_rank, rank)


def _divide(a: jax.Array, b: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(a, np.int32(b)), lax.rem(a, np.int32(b))


def announcements(readers: int) -> Ring:
    """The ring on which `Queue.produce` announces items."""
    records = plgpu.SMEM((_STAGES, _RECORD_WORDS), jnp.int32)
    return Ring.of(records, _STAGES, arrivals=1, readers=readers)


def read(ring: Ring, n: Numeric) -> Item:
    """Announcement n. Reading a field again where it is needed costs less than a register."""
    batch, head, tile, scale, *walk = (ring.data[ring.slot(n), place] for place in range(8))
    return Item(batch, head, tile, lax.bitcast_convert_type(scale, jnp.float32), Walk(*walk))


def consume(ring: Ring, work: Callable[[jax.Array, State], State], state: State) -> None:
    """Calls `work(n, state)` on every real announcement."""

    def receive(n: Numeric) -> jax.Array:
        ring.wait(n)
        return read(ring, n).walk.count

    def step(carry: tuple[Any, Any, State]) -> tuple[Any, Any, State]:
        _, n, state = carry
        state = work(n, state)
        ring.release(n)
        return receive(n + 1), n + 1, state

    ring.open()
    lax.while_loop(lambda carry: carry[0] > 0, step, (receive(0), np.int32(0), state))
