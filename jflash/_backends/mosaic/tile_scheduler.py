"""How a persistent kernel shares its work among the GPU's multiprocessors.

An item of work is one row of tiles of one head. Items are numbered so that a head's items are
neighbours, which keeps its operands in L2, and so that the longest come first. In each block the
producer warpgroup takes the next number, looks the item up, and announces it to the others.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.pipeline import Ring
from jflash._backends.mosaic.tile import Ref, share_of
from jflash._jax.numbers import Numeric, array_module, ceil_div, column
from jflash._problem.problem import Problem
from jflash._schedule.walks import HEADER, Schedule, TileEncoding, Walk

State = TypeVar("State")

_STAGES = 4
#: An announcement is an item, then its head's word, and at the end a place for the next ticket.
_RECORD_WORDS, _OF_HEAD = 16, 9
#: The last heads are served together, longest item first, so that all blocks end at about the
#: same time. This is how many items per block those heads hold.
_CLOSING_ITEMS = 3


class Item(NamedTuple):
    """One row of tiles, or a piece of one. One that visits no tile tells the warpgroups to stop.

    Attributes:
      tile: Which row of tiles.
      entry: Its place in `Tables.items`.
      start: The step of the whole row's walk at which `walk` starts.
    """

    batch: Numeric
    head: Numeric
    tile: Numeric
    scale: Numeric
    entry: Numeric
    walk: Walk
    start: Numeric = np.int32(0)

    @property
    def is_real(self) -> Numeric:
        return self.walk.count > 0


class Tables(NamedTuple):
    """The operands that describe the work."""

    items: Ref  # [entries, _]. For each batch row and head that differs, its items, longest first.
    scale: Ref  # [B or 1, 1].
    plan: Ref  # What the queue's `plan` gives, or None if the kernel can do without.
    of_heads: Ref | None = None  # int32 [B or 1, heads, 1]. A word for the kernel's own use.

    def scale_of(self, batch: Numeric) -> jax.Array:
        return self.scale[batch if self.scale.shape[0] > 1 else 0, 0]


@dataclasses.dataclass(frozen=True)
class Queue:
    """The items of one launch.

    Attributes:
      shape: The batch rows, heads and rows of tiles.
      distinct: The same for the schedule, which has size 1 along an axis that makes no difference.
      encoding: The schedule's.
      blocks: How many blocks share the items.
      on_demand: Whether a counter hands out the items as blocks become free. Where all items
        are equally long, or are no more than the blocks, they simply go round.
      phases: See `locate`. None if a traced mask decides them.
    """

    shape: tuple[int, int, int]
    distinct: tuple[int, int, int]
    encoding: TileEncoding
    blocks: int
    on_demand: bool
    phases: Sequence[int] | None = None

    @classmethod
    def of(cls, schedule: Schedule, batch: int, heads: int, multiprocessors: int) -> "Queue":
        counts = schedule.walks.count
        shape = batch, heads, counts.shape[2]
        items = math.prod(shape)
        even = isinstance(counts, np.ndarray) and counts.min() == counts.max()
        on_demand = not even and items > multiprocessors
        queue = cls(shape, counts.shape, schedule.encoding, min(multiprocessors, items), on_demand)
        is_static = on_demand and isinstance(counts, np.ndarray)
        return (
            dataclasses.replace(queue, phases=queue.plan(counts).tolist()) if is_static else queue
        )

    @property
    def heads(self) -> int:
        return self.shape[1]

    def tables(self, problem: Problem, schedule: Schedule) -> Tables:
        # An empty row of tiles still has results to write. It visits tile 0, which hides all.
        empty = (schedule.walks.count == 0).astype(np.int32)
        walks = Walk(*(x + empty for x in schedule.walks))
        items = self.entries(schedule._replace(walks=walks))
        return Tables(
            items.reshape(-1, items.shape[-1]),
            column(problem.scale, np.float32),
            self.plan(walks.count) if self.on_demand and self.phases is None else None,
        )

    def entries(self, schedule: Schedule) -> Numeric:
        return schedule.longest_first()

    def plan(self, counts: Numeric) -> Numeric:
        """How many of a head's items are heavy, and how many heads close each phase."""
        xp, (batch, heads, tiles) = array_module(counts), self.shape
        lengths = counts.astype(np.float32)
        heavy = (lengths > _CLOSING_ITEMS * lengths.mean()).sum(2, dtype=np.int32).max()
        sizes = xp.maximum(xp.stack([heavy, tiles - heavy]), 1)
        closing = xp.minimum(ceil_div(_CLOSING_ITEMS * self.blocks, sizes), batch * heads)
        return xp.concatenate([heavy[None], closing])

    def locate(self, phases: Ref, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An item's head, counted over the whole batch, and its rank in that head.

        A heavy item would outlast the closing heads' other items. So all heads' heavy items make a
        first phase, and the rest a second.
        """
        heads, tiles = self.shape[0] * self.heads, self.shape[2]
        if not self.on_demand:
            return divide(number, tiles)
        heavy, *closing = self.phases or [phases[i] for i in range(3)]
        is_light = number >= heavy * heads

        def by_phase(first: Numeric, second: Numeric) -> Numeric:
            has_first = self.phases is None or heavy > 0  # Without, all divisors are literals.
            return jnp.where(is_light, second, first) if has_first else second

        before, ranks, last = by_phase(0, heavy), by_phase(heavy, tiles - heavy), by_phase(*closing)
        number -= before * heads
        head, rank = divide(number, ranks)
        late_rank, late_head = divide(number - (heads - last) * ranks, last)
        is_late = head >= heads - last
        head = lax.select(is_late, heads - last + late_head, head)
        return head, before + lax.select(is_late, late_rank, rank)

    def tile(self, tables: Tables, item: Item, step: Numeric) -> jax.Array:
        """The column of tiles that an item visits at this step."""
        return self.encoding.tile(lambda word: tables.items[item.entry, HEADER + word], step)

    def destination(self, item: Item, height: int) -> tuple[Numeric, Numeric, Numeric]:
        """The batch row, first row and head of an item's results, for tiles of this height."""
        return item.batch, item.tile * height, item.head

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

        def step(carry: tuple[Any, Any, Any, State]) -> tuple[Any, Any, Any, State]:
            _, n, number, state = carry
            item = self.look_up(tables, number)
            record = ring.data.at[ring.slot(n)]
            ring.acquire(n)
            words = item._replace(scale=lax.bitcast_convert_type(item.scale, jnp.int32))
            for place, word in enumerate(jax.tree.leaves(words)):
                record[place] = word
            if tables.of_heads is not None:
                record[_OF_HEAD] = share_of(tables.of_heads, item.batch, item.head)[0]
            ring.publish(n)
            state = load(n, item, state)
            if self.on_demand:
                number = ptx.take_ticket(counter, record.at[pl.ds(_RECORD_WORDS - 1, 1)])
            return item.walk.count, n + 1, number + self.stride, state

        start = (np.int32(1), np.int32(0), self.first_number(tables), state)
        lax.while_loop(lambda carry: carry[0] > 0, step, start)

    @property
    def stride(self) -> int:
        """From the number of a block's item, or from its ticket, to the next one's."""
        return self.blocks

    def first_number(self, tables: Tables) -> jax.Array:
        return lax.axis_index("block")

    def look_up(self, tables: Tables, number: jax.Array) -> Item:
        items = np.int32(math.prod(self.shape))
        head, rank = self.locate(tables.plan, lax.min(number, items - 1))
        item = self.whole_row(tables, *divide(head, self.heads), rank)
        count = item.walk.count * (number < items).astype(jnp.int32)
        return item._replace(walk=item.walk._replace(count=count))

    def whole_row(self, tables: Tables, batch: Numeric, head: Numeric, rank: Numeric) -> Item:
        rows, heads, tiles = self.distinct
        entry = ((batch if rows > 1 else 0) * heads + (head if heads > 1 else 0)) * tiles + rank
        tile, *walk = (tables.items[entry, i] for i in range(HEADER))
        return Item(batch, head, tile, tables.scale_of(batch), entry, Walk(*walk))


def divide(a: jax.Array, b: Numeric) -> tuple[jax.Array, jax.Array]:
    quotient = lax.div(a, jnp.asarray(b, jnp.int32))
    return quotient, a - quotient * b


def announcements(readers: int) -> Ring:
    """The ring on which `Queue.produce` announces items."""
    records = plgpu.SMEM((_STAGES, _RECORD_WORDS), jnp.int32)
    return Ring.of(records, _STAGES, arrivals=1, readers=readers)


def read(ring: Ring, n: Numeric) -> Item:
    """Announcement n. Reading a field again where it is needed costs less than a register."""
    batch, head, tile, bits, entry, *rest = ptx.load_words(ring.data.at[ring.slot(n)], _OF_HEAD)
    scale = lax.bitcast_convert_type(bits, jnp.float32)
    return Item(batch, head, tile, scale, entry, Walk(*rest[:3]), rest[3])


def read_word_of_head(ring: Ring, n: Numeric) -> jax.Array:
    return ring.data[ring.slot(n), _OF_HEAD]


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
