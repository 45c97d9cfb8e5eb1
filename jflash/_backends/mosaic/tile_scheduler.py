"""How a persistent kernel shares its work among the GPU's multiprocessors.

A work tile is one row of tiles of one head: a tile of queries with all the keys that it visits, or
in the backward pass a tile of keys with all its queries. Work tiles are numbered so that those of
a head are neighbours, which keeps its operands in L2, and so that the longest come first.

In each block the producer takes the next number, looks the work tile up, and announces it to the
consumers through a pipeline in shared memory.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.pipeline import Pipeline
from jflash._backends.mosaic.tile import Ref, share_of
from jflash._jax.numbers import Numeric, array_module, column
from jflash._problem.problem import Problem
from jflash._problem.spoiling import Spoiled
from jflash._schedule.row_tiles import RowTiles
from jflash._schedule.walks import HEADER, Schedule, TileEncoding, Walk

State = TypeVar("State")
#: Of the loops over work tiles: a count of steps, 0 to stop; how many came before; and the rest.
_Carry: TypeAlias = tuple[Numeric, Numeric, State]

_STAGES = 4
#: The words of an announcement: a `WorkTile`'s nine, and then its `Notes`.
_RECORD_WORDS = 16
_FIRST_NOTE = 9
#: A work tile that is more than this many times as long as the mean is heavy. The closing heads
#: must last as long as any other, so by default they hold as many work tiles for each block.
_HEAVY = 3


class WorkTile(NamedTuple):
    """One row of tiles, or a split or a leg of one.

    Attributes:
      tile: Which row of tiles.
      scale: That of its batch row.
      entry: Its place in `SchedulerTables.entries`.
      walk: How many steps it takes, each on one tile.
      start: Where the walk starts, as its scheduler counts: the step of the whole row's walk, or
        with `FoldedWalks`, which end.
      slot: For the producer alone, if its scheduler finds `Notes.slot` on the way.
    """

    batch: Numeric
    head: Numeric
    tile: Numeric
    scale: Numeric
    entry: Numeric
    walk: Walk
    start: Numeric = np.int32(0)
    slot: Numeric = None

    @property
    def is_valid(self) -> Numeric:
        """One without steps tells the warpgroups to stop."""
        return self.walk.count > 0

    def part(self, start: Numeric, count: Numeric) -> "WorkTile":
        """This many of its steps, from one on."""
        walk = Walk(count, *(jnp.clip(x - start, 0, count) for x in self.walk[1:]))
        return self._replace(walk=walk, start=jnp.where(count > 0, self.start + start, 0))


class Notes(NamedTuple):
    """More words that a work tile may be announced with, each None if it is not.

    Attributes:
      head_word: Its word of `SchedulerTables.head_words`.
      masked_again: In an ordered walk, the step from which its tiles are masked again.
      has_earlier, has_later: 1 if it is a leg, and the same block runs such other legs of its row.
      slot: Where a split's results go, or -1 for a whole row.
      first_query, queries: Its `TileQueries`.
    """

    head_word: Numeric = None
    masked_again: Numeric = None
    has_earlier: Numeric = None
    has_later: Numeric = None
    slot: Numeric = None
    first_query: Numeric = None
    queries: Numeric = None


class SchedulerTables(NamedTuple):
    """The operands that describe the work.

    Attributes:
      entries: [entries, words]. `TileScheduler.entries` of each batch row and head that differs.
      scale: [B or 1, rows of tiles or 1]. Under split-KV, NaN makes a tile's output NaN.
      partition: From `TileScheduler.partition`, or None if the kernel can do without.
      head_words: int32 [B or 1, heads, 1]. A word for the kernel's own use, which is announced
        with each work tile.
      listing: The schedule's.
    """

    entries: Ref
    scale: Ref
    partition: Ref
    head_words: Ref | None = None
    listing: Ref | None = None

    def spoiling(self, spoiled: Spoiled | None, row_tiles: RowTiles) -> "SchedulerTables":
        """With NaN as the scale of spoiled queries. A tile's are all spoiled, or none is."""
        if spoiled is None:
            return self
        flags = jnp.take_along_axis(spoiled.queries, row_tiles.first, 1, mode="clip")
        return self._replace(scale=jnp.where(flags, jnp.nan, self.scale))

    def scale_of(self, batch: Numeric, tile: Numeric) -> jax.Array:
        B, tiles = self.scale.shape
        return self.scale[batch if B > 1 else 0, tile if tiles > 1 else 0]


@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """Hands out the work tiles of one launch.

    Attributes:
      shape: The batch rows, heads and rows of tiles.
      distinct: The same for the schedule, which has size 1 along an axis that makes no difference.
      encoding: The schedule's.
      blocks: How many blocks share the work.
      is_dynamic: Whether an atomic counter hands out work tiles as blocks become free. Where all
        are equally long, or are no more than the blocks, they go round-robin.
      heavy: `partition`, if it is dynamic and no traced mask decides that.
      closing: The last heads are served together, longest work tile first, so that all blocks end
        at about the same time. They hold this many work tiles for each block.
      heads_together: How many heads before the closing ones go rank by rank too.
      leg_steps: For ordered walks, the tiles in a leg. Each leg is a work tile of its own.
    """

    shape: tuple[int, int, int]
    distinct: tuple[int, int, int]
    encoding: TileEncoding
    blocks: int
    is_dynamic: bool
    heavy: int | None = None
    closing: float = _HEAVY
    heads_together: int = 1
    leg_steps: int | None = None

    #: If not, the longest of each head come first.
    has_entries_in_order: ClassVar[bool] = False

    @classmethod
    def of(cls, schedule: Schedule, batch: int, heads: int, cores: int, **fields: Any) -> Self:
        counts = schedule.walks.count
        shape = batch, heads, counts.shape[2]
        total = math.prod(shape)
        fields = {"is_dynamic": not schedule.walks.are_equal and total > cores} | fields
        scheduler = cls(shape, counts.shape, schedule.encoding, min(cores, total), **fields)
        if scheduler.is_dynamic and isinstance(counts, np.ndarray):
            return dataclasses.replace(scheduler, heavy=scheduler.partition(counts).item())
        return scheduler

    @property
    def heads(self) -> int:
        return self.shape[1]

    # Before the launch.

    def tables(self, problem: Problem, schedule: Schedule) -> SchedulerTables:
        # An empty row of tiles still has results to write. It visits tile 0, which hides all.
        empty = (schedule.walks.count == 0).astype(np.int32)
        walks = Walk(*(x + empty for x in schedule.walks))
        entries = self.entries(schedule._replace(walks=walks))
        return SchedulerTables(
            entries.reshape(-1, entries.shape[-1]),
            column(problem.scale, np.float32),
            self.partition(walks.count) if self.is_dynamic and self.heavy is None else None,
            listing=schedule.listing,
        )

    def entries(self, schedule: Schedule) -> Numeric:
        return schedule.in_order() if self.has_entries_in_order else schedule.longest_first()

    def partition(self, counts: Numeric) -> Numeric:
        """For `locate`: the most heavy work tiles that a head has, as [1]."""
        lengths = counts.astype(np.float32)
        is_heavy = lengths > _HEAVY * lengths.mean()
        return is_heavy.sum(2, dtype=np.int32).max().reshape(1)

    def new_counter(self) -> jax.Array | None:
        """For the kernel to update, and to pass to `produce`."""
        return jnp.zeros(1, jnp.int32) if self.is_dynamic else None

    # Inside the kernel.

    def produce(
        self,
        tables: SchedulerTables,
        counter: Ref | None,
        pipeline: Pipeline,
        load: Callable[[jax.Array, WorkTile, State], State],
        state: State,
        notes_of: Callable[[WorkTile], Notes] = lambda _: Notes(),
    ) -> None:
        """Announces this block's work tiles, and calls `load(index, work, state)` on each.

        That includes the last, which is not valid. Its other fields are those of a valid one.
        """

        def next_number(number: jax.Array) -> jax.Array:
            return (ptx.take_ticket(counter) if self.is_dynamic else number) + self.stride

        def step(carry: _Carry[tuple[Any, ...]]) -> _Carry[tuple[Any, ...]]:
            _, index, (number, done, state) = carry
            work = self.look_up(tables, number)
            notes = notes_of(work)
            if self.leg_steps:
                work, notes = self._next_leg(tables, work, notes, done)
            pipeline.acquire(index)
            if tables.head_words is not None:
                word = share_of(tables.head_words, work.batch, work.head)[0]
                notes = notes._replace(head_word=word)
            _announce(pipeline.data.at[pipeline.slot(index)], work, notes)
            pipeline.publish(index)
            state = load(index, work, state)
            if self.leg_steps:  # A loop is the only branch with a result that a lone warp has.
                number = lax.fori_loop(notes.has_later, 1, lambda _, x: next_number(x), number)
                done = (done + work.walk.count) * notes.has_later
            else:
                number = next_number(number)
            return work.walk.count, index + 1, (number, done, state)

        done = np.int32(0) if self.leg_steps else None
        start = np.int32(1), np.int32(0), (self.first_number(tables, counter), done, state)
        lax.while_loop(lambda carry: carry[0] > 0, step, start)

    def _next_leg(
        self, tables: SchedulerTables, work: WorkTile, notes: Notes, done: jax.Array
    ) -> tuple[WorkTile, Notes]:
        """The leg that follows the steps of `work` that are `done`."""
        assert self.leg_steps
        _, skipped = divide(self.tile_at(tables, work, done), self.leg_steps)
        leg = work.part(done, lax.min(work.walk.count - done, self.leg_steps - skipped))
        return leg, notes._replace(
            masked_again=tables.entries[work.entry, HEADER] - leg.start,
            has_earlier=branches.as_integer(done > 0),
            has_later=branches.as_integer(done + leg.walk.count < work.walk.count),
        )

    def first_number(self, tables: SchedulerTables, counter: Ref | None) -> jax.Array:
        return lax.axis_index("block")

    @property
    def stride(self) -> int:
        """A block's next number is its last one plus this, or if dynamic, its ticket plus this."""
        return self.blocks

    def look_up(self, tables: SchedulerTables, number: jax.Array) -> WorkTile:
        total = np.int32(math.prod(self.shape))
        head, rank = self.locate(tables.partition, lax.min(number, total - 1))
        work = self.whole_row(tables, *divide(head, self.heads), rank)
        count = work.walk.count * branches.as_integer(number < total)
        return work._replace(walk=work.walk._replace(count=count))

    def locate(self, partition: Ref, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A work tile's head, counted over the whole batch, and its rank by length in that head.

        Numbers go head by head, but through the closing heads rank by rank. With two of those:

                      rank 0   1   2
            head 0         0   1   2
            head 1         3   4   5
            head 2         6   8  10
            head 3         7   9  11

        A heavy work tile, far longer than the mean, would still end after all others. So the heavy
        ranks of all heads are numbered in this way first, and the rest in a second phase.
        """
        heads = self.shape[0] * self.heads
        tiles = self.shape[2]
        if not self.is_dynamic:
            return divide(number, tiles)
        heavy = partition[0] if self.heavy is None else self.heavy
        is_light = number >= heavy * heads

        def by_phase(first: Numeric, second: Numeric) -> Numeric:
            # Known to have no first phase, the kernel divides by constants only.
            return second if self.heavy == 0 else jnp.where(is_light, second, first)

        first_rank = by_phase(0, heavy)
        ranks = by_phase(heavy, tiles - heavy)
        closing = self._closing_heads(ranks)
        number -= first_rank * heads
        group, within = divide(number, ranks * self.heads_together)
        rank, member = divide(within, self.heads_together)
        head = group * self.heads_together + member
        closing_rank, closing_head = divide(number - (heads - closing) * ranks, closing)
        is_closing = head >= heads - closing
        head = lax.select(is_closing, heads - closing + closing_head, head)
        return head, first_rank + lax.select(is_closing, closing_rank, rank)

    def _closing_heads(self, ranks: Numeric) -> Numeric:
        """In a phase with this many work tiles for each head. The other heads make whole groups."""
        heads = self.shape[0] * self.heads
        wanted, _ = divide(math.ceil(self.closing * self.blocks) + ranks - 1, ranks)
        groups, _ = divide(array_module(wanted).maximum(heads - wanted, 0), self.heads_together)
        return heads - groups * self.heads_together

    def whole_row(
        self, tables: SchedulerTables, batch: Numeric, head: Numeric, rank: Numeric
    ) -> WorkTile:
        rows, heads, tiles = self.distinct
        entry = ((batch if rows > 1 else 0) * heads + (head if heads > 1 else 0)) * tiles + rank
        tile, *walk = (tables.entries[entry, i] for i in range(HEADER))
        if self.has_entries_in_order:  # Then loads by the tile need not wait for the entry.
            tile = rank
        return WorkTile(batch, head, tile, tables.scale_of(batch, tile), entry, Walk(*walk))

    def place(self, work: WorkTile, j: Numeric, repeats: Numeric) -> Numeric:
        """Where in its walk a work tile's j-th step lies, if each tile takes `repeats` steps."""
        return j

    def tile_at(self, tables: SchedulerTables, work: WorkTile, step: Numeric) -> jax.Array:
        """The column of tiles that a work tile visits at this step."""
        return self.walker(tables, work)(step)

    def walker(self, tables: SchedulerTables, work: WorkTile) -> Callable[[Numeric], jax.Array]:
        """`tile_at` for all steps. It reads the words of a single range only once."""

        def word(place: Numeric) -> jax.Array:
            return tables.entries[work.entry, HEADER + place]

        if self.encoding.is_flat:
            listing, first = self._listed(tables, work)
            return lambda step: listing[first + step, 0]
        read: Callable[[Numeric], jax.Array] = word
        if self.encoding.runs == 2:
            read = {place: word(place) for place in range(1, 4)}.__getitem__
        if self.cuts_walks:
            return lambda step: self.encoding.tile(read, work.start + step)
        return functools.partial(self.encoding.tile, read)

    def pattern_at(self, tables: SchedulerTables, work: WorkTile, step: Numeric) -> Numeric:
        """Which of the listed bits belong to this step's tile. None unless the list is flat."""
        if not self.encoding.is_flat:
            return None
        listing, first = self._listed(tables, work)
        return listing[first + step, 1]

    def _listed(self, tables: SchedulerTables, work: WorkTile) -> tuple[Ref, jax.Array]:
        """The flat list that holds a work tile's steps, and the place of the first."""
        first = tables.entries[work.entry, HEADER]
        listing = share_of(tables.listing, work.batch, work.head)
        return listing, first + work.start if self.cuts_walks else first

    @property
    def cuts_walks(self) -> bool:
        """Whether a work tile may start in the middle of its row's walk."""
        return self.leg_steps is not None

    def destination(self, work: WorkTile, height: int) -> tuple[Numeric, Numeric, Numeric]:
        """The batch row, first row and head of a work tile's results, for tiles of this height."""
        return work.batch, work.tile * height, work.head


class SplitRow(NamedTuple):
    """A row of tiles for the combine kernel. It has nothing to do with fewer than two splits.

    `slot(i, used)` is where the results of split i start, if the tile has this many rows in use.
    """

    batch: Numeric
    head: Numeric
    tile: Numeric
    splits: Numeric
    slot: Callable[[Numeric, Numeric], Numeric]


class SplitScheduler(TileScheduler, abc.ABC):
    """A tile scheduler that may share a row among several blocks."""

    has_entries_in_order = True
    #: Whether the numbers for which `split_row` finds a row come before all others.
    lists_split_rows: ClassVar[bool] = False

    @property
    def cuts_walks(self) -> bool:
        return True

    # For the forward pass, whose splits write their results to slots.

    @property
    @abc.abstractmethod
    def partial_rows(self) -> int:
        """The rows of all slots."""

    @property
    @abc.abstractmethod
    def combine_grid(self) -> tuple[int, int]:
        """The ranges of the two indices of `split_row`."""

    @property
    @abc.abstractmethod
    def usual_splits(self) -> int:
        """How many splits a row is likely to have, if it has several."""

    @abc.abstractmethod
    def slot_of(self, tables: SchedulerTables, work: WorkTile) -> jax.Array:
        """`Notes.slot`."""

    @abc.abstractmethod
    def split_row(self, tables: SchedulerTables, number: jax.Array, member: jax.Array) -> SplitRow:
        """Each row that has several splits is found for just one pair of indices."""


def divide(a: Numeric, b: Numeric) -> tuple[Numeric, Numeric]:
    """`divmod` for numbers that are not negative, without its corrections for signs."""
    if array_module(a, b) is np:
        return divmod(int(a), int(b))
    quotient = lax.div(a, jnp.asarray(b, jnp.int32))
    return quotient, a - quotient * b


def announcements(readers: int) -> Pipeline:
    """The pipeline on which `TileScheduler.produce` announces work tiles."""
    records = plgpu.SMEM((_STAGES, _RECORD_WORDS), jnp.int32)
    return Pipeline.of(records, _STAGES, arrivals=1, readers=readers)


def read(pipeline: Pipeline, index: Numeric) -> WorkTile:
    """The block's work tile of this index.

    Consumers call this again wherever they need a field, which costs less than a register would.
    """
    words = ptx.load_words(pipeline.data.at[pipeline.slot(index)], _FIRST_NOTE)
    batch, head, tile, scale_bits, entry, *walk, start = words
    scale = ptx.bitcast(scale_bits, jnp.float32)
    return WorkTile(batch, head, tile, scale, entry, Walk(*walk), start)


def read_note(pipeline: Pipeline, index: Numeric, name: str) -> jax.Array:
    """One of its `Notes`."""
    return pipeline.data[pipeline.slot(index), _FIRST_NOTE + Notes._fields.index(name)]


def _announce(record: Ref, work: WorkTile, notes: Notes) -> None:
    words = jax.tree.leaves(work._replace(scale=ptx.bitcast(work.scale, jnp.int32), slot=None))
    for place, word in enumerate([*words, *notes]):
        if word is not None:
            record[place] = word


def follow(
    pipeline: Pipeline, run: Callable[[jax.Array, WorkTile, State], State], state: State
) -> None:
    """Calls `run(index, work, state)` on each work tile, also the last, which is not valid."""

    def step(carry: _Carry[State]) -> _Carry[State]:
        _, index, state = carry
        pipeline.wait(index)
        work = read(pipeline, index)
        pipeline.release(index, when=work.is_valid)  # No reader releases the last.
        return work.walk.count, index + 1, run(index, work, state)

    pipeline.open()
    lax.while_loop(lambda carry: carry[0] > 0, step, (np.int32(1), np.int32(0), state))


def consume(
    pipeline: Pipeline,
    run: Callable[[jax.Array, State], State],
    state: State,
    releases: bool = True,
) -> None:
    """Calls `run(index, state)` on each of the block's valid work tiles.

    Unless this `releases` their announcements, `run` must.
    """

    def receive(index: Numeric) -> jax.Array:
        pipeline.wait(index)
        return read(pipeline, index).walk.count

    def step(carry: _Carry[State]) -> _Carry[State]:
        _, index, state = carry
        state = run(index, state)
        if releases:
            pipeline.release(index)
        return receive(index + 1), index + 1, state

    pipeline.open()
    lax.while_loop(lambda carry: carry[0] > 0, step, (receive(0), np.int32(0), state))
