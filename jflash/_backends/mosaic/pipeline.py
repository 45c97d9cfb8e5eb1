"""Pipelines in shared memory, between the warpgroups that fill them and those that read them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile, chunk_columns, share_of, start_read
from jflash._jax.numbers import Numeric, ceil_div, round_up
from jflash._schedule.conditions import pack_bits
from jflash._schedule.idle_tokens import ActiveRun, Idle

#: In two tiles of the largest head size.
_MOST_CHUNKS = 8


class TensorTile(NamedTuple):
    """Which tile of a `Tensor` to load. `row` is the tile of queries, if that decides its keys."""

    batch: Numeric
    tile: Numeric
    head: Numeric
    row: Numeric = None


class IdleRows(NamedTuple):
    """Whether a tile has any idle tokens, and a function that zeroes their rows."""

    exist: jax.Array
    zero: Callable[[], None]


class StoredRow(NamedTuple):
    """Where a token lies: its batch row and its place, or its page and slot. And if it is read."""

    outer: Numeric
    inner: Numeric
    is_used: jax.Array


class Tensor(Protocol):
    """Tokens in global memory that a producer loads in tiles."""

    @property
    def array(self) -> Ref: ...

    def pieces(self, rows: int) -> int:
        """How many copies bring each chunk of a tile with this many rows."""

    def reader(self, tile: Tile, index: TensorTile) -> Callable[[Ref], None]:
        """A function that starts the copies. Each arrives once on the barrier that it is given."""

    def idle_rows(self, tile: Tile, index: TensorTile) -> IdleRows | None:
        """Those of the tile at `index`, once it is in `tile`. None if no tile can have any."""

    def stored_row(self, index: TensorTile, rows: int, row: jax.Array) -> StoredRow:
        """For each thread's own row of a tile with this many."""

    def run(self, index: TensorTile) -> tuple[Numeric, Numeric]:
        """The start and the end of a run outside which all tokens are idle."""


class GlobalTensor(NamedTuple):
    """[B, tokens, heads, size] in global memory, and at most one way to tell its idle tokens.

    Attributes:
      idle_bits: [B or 1, tiles, words]. A bit for each token, as `pack_bits` lays them out.
      active: All tokens outside it are idle.
      beside: A second array with the same tokens, whose chunks follow the first one's in a tile.
    """

    array: Ref
    idle_bits: Ref | None = None
    active: ActiveRun | None = None
    beside: Ref | None = None

    @classmethod
    def of(cls, array: jax.Array, idle: Idle, rows: int) -> "GlobalTensor":
        """For tiles of this many tokens."""
        if idle is None or isinstance(idle, ActiveRun):
            return cls(array, active=idle)
        return cls(array, idle_bits_of(idle, rows))

    def parts(self, tile: Tile) -> list[Tile]:
        """Where `array` and `beside` lie in a tile."""
        if self.beside is None:
            return [tile]
        first, second = (x.shape[3] for x in (self.array, self.beside))
        return [tile.part(0, first), tile.part(ceil_div(first, CHUNK), second)]

    def start_read(self, tile: Tile, index: TensorTile, barrier: Ref) -> None:
        row = index.tile * tile.shape[0]
        for part, array in zip(self.parts(tile), (self.array, self.beside), strict=False):
            start_read(part, array, index.batch, row, index.head, barrier)

    def pieces(self, rows: int) -> int:
        return 1

    def reader(self, tile: Tile, index: TensorTile) -> Callable[[Ref], None]:
        return functools.partial(self.start_read, tile, index)

    def idle_rows(self, tile: Tile, index: TensorTile) -> IdleRows | None:
        if self.idle_bits is not None:
            return rows_with_bits(tile, share_of(self.idle_bits, index.batch, index.tile))
        if self.active is None:
            return None
        first = index.tile * tile.shape[0]
        start, stop = self._run(index)
        # TMA has already zeroed what lies past the array's end.
        at_end = (stop - first < tile.shape[0]) & (stop < self.array.shape[1])
        exist = at_end if start is None else at_end | (start > first)
        # The run is read again, as the producer has no registers to hold it.
        return IdleRows(exist, lambda: zero_outside(tile, first, *self._run(index)))

    def stored_row(self, index: TensorTile, rows: int, row: jax.Array) -> StoredRow:
        token = index.tile * rows + row
        is_used = token < self.array.shape[1]
        if self.idle_bits is not None:
            is_used &= ~has_bit(share_of(self.idle_bits, index.batch, index.tile), row)
        if self.active is not None:
            start, stop = self._run(index)
            is_used &= token < stop if start is None else (start <= token) & (token < stop)
        return StoredRow(index.batch, token, is_used)

    def run(self, index: TensorTile) -> tuple[Numeric, Numeric]:
        if self.active is None:
            return 0, self.array.shape[1]
        start, stop = self._run(index)
        return 0 if start is None else start, stop

    def _run(self, index: TensorTile) -> ActiveRun:
        return jax.tree.map(lambda x: share_of(x, index.batch, 0)[0], self.active)


def scales_of_rows(
    tensor: Tensor, scale: Ref, index: TensorTile, rows: int, row: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The scale of each thread's own row of a tile, and whether that row is in use.

    `scale` has the two axes of a `StoredRow` and then the heads, each whole or of size 1.
    """
    *place, is_used = tensor.stored_row(index, rows, row)
    at = (jnp.where(is_used, x, 0) for x in (*place, index.head))
    inside = (x if size > 1 else 0 * x for x, size in zip(at, scale.shape, strict=True))
    return ptx.take(scale, *inside), is_used


def idle_bits_of(idle: jax.Array, rows: int) -> jax.Array:
    """`GlobalTensor.idle_bits` from booleans, for tiles of this many tokens."""
    words = 2 if rows <= 64 else 4
    return pack_bits(idle, rows, bits=rows // words).astype(np.uint32)


def rows_with_bits(tile: Tile, bits: Ref) -> IdleRows:
    words = (bits[i] for i in range(bits.shape[0]))
    return IdleRows(functools.reduce(lax.bitwise_or, words) != 0, lambda: ptx.zero_rows(tile, bits))


def has_bit(bits: Ref, row: jax.Array) -> jax.Array:
    """Whether each thread's own row is among a tile's idle ones."""
    words = bits.shape[0]
    word = ptx.take(bits, row & (words - 1)).astype(jnp.int32)
    return (word >> (row >> (words.bit_length() - 1))) & 1 != 0


def zero_outside(tile: Tile, first: Numeric, start: Numeric | None, stop: Numeric) -> None:
    """Zeroes the tokens outside [start, stop), in a tile that begins with the token `first`."""
    rows = np.int32(tile.shape[0])
    ptx.zero_rows_between(tile, lax.max(stop - first, np.int32(0)), rows)
    if start is not None:
        ptx.zero_rows_between(tile, 0, jnp.clip(start - first, 0, rows))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A circular buffer of `stages` slots, each with a barrier for "full" and one for "free".

    Entry n, counted from the start of the kernel, lives in slot n % stages.

        a writer              acquire(n), fill the slot, publish(n)
        a reader   open(),    wait(n), read the slot, release(n)

    Attributes:
      arrivals: How many make a slot full: one for each writer, or for each TMA copy.
      columns: Of an entry that is a `Tile`.
    """

    data: Ref
    full: Ref
    free: Ref
    stages: int = dataclasses.field(metadata={"static": True})
    arrivals: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, data: Ref, stages: int, *, arrivals: int, readers: int, columns: int = 0
    ) -> "Pipeline":
        """What `launch` is to allocate. `data` has the stages as its first axis."""
        full = plgpu.Barrier(num_arrivals=arrivals, num_barriers=stages)
        free = plgpu.Barrier(num_arrivals=readers, num_barriers=stages)
        return cls(data, full, free, stages, arrivals, columns)

    @classmethod
    def of_loads(
        cls,
        stages: int,
        rows: int,
        columns: int,
        dtype: DTypeLike,
        *,
        readers: int,
        extra_copies: int = 0,
        has_spare: bool = False,
        pieces: int = 1,
    ) -> "Pipeline":
        """A pipeline of tiles for `load`.

        An entry is full once `extra_copies` of the writer's own have arrived too. With
        `has_spare`, a chunk that `load` leaves alone follows each tile. `pieces` is the tensor's.
        """
        columns = round_up(columns, 16)  # The depth of one instruction. TMA fills up with zeros.
        data = Tile.buffer(stages, rows, columns + CHUNK * has_spare, dtype)
        arrivals = ceil_div(columns, chunk_columns(dtype)) * pieces + extra_copies
        return cls.of(data, stages, arrivals=arrivals, readers=readers, columns=columns)

    def slot(self, n: Numeric) -> Numeric:
        if self.stages.bit_count() > 1:
            return lax.rem(jnp.asarray(n, jnp.int32), np.int32(self.stages))
        return n & (self.stages - 1) if self.stages > 1 else 0

    def __getitem__(self, n: Numeric) -> Tile:
        return Tile(self.data.at[self.slot(n)], self.columns)

    def spare(self, n: Numeric) -> Tile:
        """The chunk that follows entry n, in a pipeline that has one."""
        return Tile(self[n].ref.at[pl.ds(self[n].chunks, 1)], CHUNK)

    def open(self) -> None:
        """Each reader starts by releasing all slots, so that the first entries can be acquired."""
        for slot in range(self.stages):
            plgpu.barrier_arrive(self.free.at[slot])

    def wait(self, n: Numeric) -> None:
        plgpu.barrier_wait(self.full.at[self.slot(n)])

    def release(self, n: Numeric, when: jax.Array | None = None) -> None:
        plgpu.barrier_arrive(self.free.at[self.slot(n)], predicate=when)

    def acquire(self, n: Numeric) -> None:
        plgpu.barrier_wait(self.free.at[self.slot(n)])

    def publish(self, n: Numeric) -> None:
        plgpu.barrier_arrive(self.full.at[self.slot(n)])

    def load(self, n: Numeric, tensor: Tensor, index: TensorTile, landed: Ref) -> None:
        """Acquires entry n, and starts the copies that fill and publish it.

        Readers find the rows of idle tokens zeroed: their weight is zero, but they may hold NaN,
        which a product would spread. For a tile that has any, the writer itself waits for the
        copies, on `landed`, its own `landing_barrier`. With None, idle tokens stay as they are.
        """
        tile = self[n]
        full = self.full.at[self.slot(n)]
        pieces = tensor.pieces(tile.shape[0])
        read = tensor.reader(tile, index)

        def read_and_zero(idle: IdleRows) -> None:
            read(landed)
            _arrive(landed, _MOST_CHUNKS - tile.chunks, pieces)  # It serves tiles of any width.
            plgpu.barrier_wait(landed)
            idle.zero()
            ptx.fence()
            _arrive(full, tile.chunks, pieces)  # In place of the copies' arrivals.

        idle = None if landed is None else tensor.idle_rows(tile, index)
        self.acquire(n)
        if idle is None:
            read(full)
        else:
            branches.either_in_a_warp(idle.exist, lambda: read_and_zero(idle), lambda: read(full))


def open_all(*pipelines: Pipeline | None) -> None:
    """`Pipeline.open`, for those that exist."""
    for pipeline in pipelines:
        if pipeline is not None:
            pipeline.open()


def landing_barrier(pieces: int = 1) -> Ref:
    """See `Pipeline.load`. `pieces` is that of the tensors that use it."""
    return plgpu.Barrier(num_arrivals=_MOST_CHUNKS * pieces)


def _arrive(barrier: Ref, chunks: int, pieces: int) -> None:
    """As the copies of this many chunks would."""

    def for_a_piece(*_: object) -> None:
        for _chunk in range(chunks):
            plgpu.barrier_arrive(barrier)

    if pieces == 1:
        for_a_piece()
    else:
        lax.fori_loop(0, pieces, for_a_piece, None)
