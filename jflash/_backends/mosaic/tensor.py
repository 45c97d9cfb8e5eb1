"""Tokens in global memory, as a producer loads them in tiles."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile, share_of, start_read
from jflash._jax.numbers import Numeric, ceil_div
from jflash._schedule.conditions import pack_bits
from jflash._schedule.idle_tokens import ActiveRun, Idle

#: `read(tile, column, barrier)` is `start_read` for the tokens of one tile.
Reader: TypeAlias = Callable[[Tile, int, Ref], None]


class TensorTile(NamedTuple):
    """Which tile of a `Tensor` to load. `row` is the tile of queries, if that decides its keys."""

    batch: Numeric
    tile: Numeric
    head: Numeric
    row: Numeric = None


class IdleRows(NamedTuple):
    """Whether a tile has any idle tokens, and a function that zeroes their rows in a copy."""

    exist: jax.Array
    zero: Callable[[Tile], None]


class StoredRow(NamedTuple):
    """Where a token lies: its batch row and its place, or its page and slot. And if it is read."""

    outer: Numeric
    inner: Numeric
    is_used: jax.Array


class Tensor(Protocol):
    """Tokens in global memory that a producer loads in tiles."""

    @property
    def array(self) -> Ref: ...

    @property
    def is_gathered(self) -> bool:
        """Whether its reader is `ptx.start_gather`, which zeroes idle rows and takes no barrier."""

    def pieces(self, rows: int) -> int:
        """How many copies bring each chunk of a tile with this many rows."""

    def reader(self, rows: int, index: TensorTile) -> Reader:
        """Finds the tile at `index`."""

    def idle_rows(self, rows: int, index: TensorTile) -> IdleRows | None:
        """Those of that tile. None if no tile can have any."""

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

    @property
    def is_gathered(self) -> bool:
        return False

    def pieces(self, rows: int) -> int:
        return 1

    def reader(self, rows: int, index: TensorTile) -> Reader:
        def read(tile: Tile, column: int, barrier: Ref) -> None:
            row = index.tile * rows
            for part, array in zip(self.parts(tile), (self.array, self.beside), strict=False):
                start_read(part, array, index.batch, row, index.head, barrier, column)

        return read

    def idle_rows(self, rows: int, index: TensorTile) -> IdleRows | None:
        if self.idle_bits is not None:
            return rows_with_bits(share_of(self.idle_bits, index.batch, index.tile))
        if self.active is None:
            return None
        first = index.tile * rows
        start, stop = self._run(index)
        # TMA has already zeroed what lies past the array's end.
        at_end = (stop - first < rows) & (stop < self.array.shape[1])
        exist = at_end if start is None else at_end | (start > first)
        # The run is read again, as the producer has no registers to hold it.
        return IdleRows(exist, lambda tile: zero_outside(tile, first, *self._run(index)))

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


def rows_with_bits(bits: Ref) -> IdleRows:
    words = (bits[i] for i in range(bits.shape[0]))
    exist = functools.reduce(lax.bitwise_or, words) != 0
    return IdleRows(exist, lambda tile: ptx.zero_rows(tile, bits))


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
