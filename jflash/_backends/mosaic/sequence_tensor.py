"""Loads the keys or values of a packed or paged sequence, in tiles that count from its first.

A tile arrives in pieces that each lie in one page. A piece that no query sees, or whose page is not
in the pool, is read from past the array's end. TMA then writes zeros, and touches no memory.

A copy takes the warp as long whatever its size. So where pieces would be only a few tokens, the
lanes gather the tile themselves, and with that zero exactly the idle rows.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.gpu import limits
from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.internals import pl
from jflash._backends.mosaic.tensor import (
    IdleRows,
    Reader,
    StoredRow,
    TensorTile,
    has_bit,
    idle_bits_of,
    rows_with_bits,
    zero_outside,
)
from jflash._backends.mosaic.tile import Ref, Tile, share_of, start_read
from jflash._jax.numbers import Numeric, as_int32
from jflash._problem.problem import Problem
from jflash._schedule.row_tiles import RowTiles
from jflash._schedule.sequence_keys import KeyTiles, SequenceKeys

_LANES = 32
#: With the copies of more pieces in a row, the producer's registers spill.
_MOST_UNROLLED = 8


class SequenceWords(NamedTuple):
    """What a kernel knows of the sequence that a tile of queries belongs to.

    Attributes:
      start, stop: As in `SequenceKeys`.
      owner: With pages, the sequence. Otherwise its first key among the packed ones.
      first_tile: Where its keys start in the tables of packed keys, which `KeyTiles` lays out.
    """

    start: Numeric
    stop: Numeric
    owner: Numeric
    first_tile: Numeric


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SequenceTensor:
    """Like a `GlobalTensor`, for a `TensorTile` with a row. Tile -1 is all zeros.

    Attributes:
      array: [B, tokens, heads, columns]. A pool has B = 1, and its slots as tokens.
      words: [B or 1, tiles of queries, 4]. Their `SequenceWords`.
      table: The page table, [sequences, most pages], or None.
      idle_bits: As in `GlobalTensor`, by sequence for pages and in `KeyTiles` for packed keys.
      page_size: None without pages.
      column: The first of `array`'s columns that is this tensor's.
    """

    array: Ref
    words: Ref
    table: Ref | None
    idle_bits: Ref | None
    page_size: int | None = dataclasses.field(metadata={"static": True})
    column: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def both(
        cls, problem: Problem, row_tiles: RowTiles, key_tiles: KeyTiles | None, width: int
    ) -> tuple["SequenceTensor", "SequenceTensor"]:
        """The keys and the values, for tiles of this width. Only packed keys have `key_tiles`."""
        kv = problem.kv
        start, stop, first, idle = SequenceKeys.of(problem, row_tiles)
        assert row_tiles.sequence is not None
        if key_tiles is None:
            words = SequenceWords(start, stop, jnp.maximum(row_tiles.sequence, 0), 0 * start)
        else:
            words = SequenceWords(start, stop, first, row_tiles.of_sequence(key_tiles.first_tile))
            idle = None if idle is None else key_tiles.spread_idle(idle)

        def tensor(x: jax.Array, column: int) -> SequenceTensor:
            return cls(
                x.reshape(len(x), -1, *x.shape[-2:]),
                jnp.stack(jnp.broadcast_arrays(*words), -1),
                as_int32(kv.table[0]) if kv.is_paged else None,
                None if idle is None else idle_bits_of(idle, width),
                kv.page_size if kv.is_paged else None,
                column,
            )

        if kv.value is None:
            return tensor(kv.key, 0), tensor(kv.key, 0 if kv.is_latent else problem.sizes.H)
        return tensor(kv.key, 0), tensor(kv.value, 0)

    def pieces(self, rows: int) -> int:
        """In a tile of this many rows, which must be a power of two."""
        assert rows.bit_count() == 1
        if self.page_size is None or self.is_gathered:
            return 1
        return rows // math.gcd(rows, self.page_size)

    @property
    def is_gathered(self) -> bool:
        return self.page_size is not None and limits.are_gathered(self.page_size)

    def reader(self, rows: int, index: TensorTile) -> Reader:
        """Each of the warp's lanes looks up one piece, and does so before the slot is free."""
        if self.is_gathered:
            return self._gatherer(rows, index)
        pieces = self.pieces(rows)
        size = rows // pieces
        batch = index.batch if self.page_size is None else 0 * index.batch

        def token_of(piece: Numeric) -> jax.Array:
            first, token, is_used = self._find(index, index.tile * rows + piece * size, size)
            if self.page_size is not None:
                token += first * self.page_size
            return jnp.where(is_used, token, np.int32(self.array.shape[1]))

        def read_piece(
            piece: Numeric, token: jax.Array, tile: Tile, column: int, barrier: Ref
        ) -> None:
            part = tile._replace(ref=tile.ref.at[:, pl.ds(piece * size, size)])
            start_read(part, self.array, batch, token, index.head, barrier, self.column + column)

        if pieces == 1:
            return functools.partial(read_piece, 0, token_of(0))

        keep_rolled = ptx.opaque_zero(index.head) if pieces > _MOST_UNROLLED else 0

        tokens = token_of(ptx.lane() & (pieces - 1))

        def read(tile: Tile, column: int, barrier: Ref) -> None:
            def one(lane: jax.Array, _: None) -> None:
                read_piece(lane, ptx.from_lane(tokens, lane), tile, column, barrier)

            lax.fori_loop(0, pieces + keep_rolled, one, None)

        return read

    def _gatherer(self, rows: int, index: TensorTile) -> Reader:
        def tokens_from(first: int) -> jax.Array:
            page, slot, is_used = self.stored_row(index, rows, first + ptx.lane())
            return jnp.where(is_used, page * self.page_size + slot, -1)

        tokens = [tokens_from(first) for first in range(0, rows, _LANES)]
        return lambda tile, column, _: ptx.start_gather(
            tile, self.array, tokens, index.head, self.column + column
        )

    def idle_rows(self, rows: int, index: TensorTile) -> IdleRows:
        if self.idle_bits is not None:
            return rows_with_bits(self._bits(index))
        size = rows // self.pieces(rows)
        first = index.tile * rows

        def cuts_a_piece(end: jax.Array) -> jax.Array:
            return (first < end) & (end < first + rows) & (end & (size - 1) != 0)

        start, stop = self.run(index)
        exist = cuts_a_piece(start) | cuts_a_piece(stop)
        return IdleRows(exist, lambda tile: zero_outside(tile, first, *self.run(index)))

    def stored_row(self, index: TensorTile, rows: int, row: jax.Array) -> StoredRow:
        found = self._find(index, index.tile * rows + row, 1)
        if self.idle_bits is None:
            return found
        return found._replace(is_used=found.is_used & ~has_bit(self._bits(index), row))

    def run(self, index: TensorTile) -> tuple[Numeric, Numeric]:
        return self.words_of(index)[:2]

    def words_of(self, index: TensorTile) -> SequenceWords:
        own = share_of(self.words, index.batch, index.row)
        return SequenceWords(*(own[i] for i in range(len(SequenceWords._fields))))

    def in_tables(self, index: TensorTile) -> tuple[Numeric, Numeric]:
        """This tile's first and last index in the tables for keys."""
        words = self.words_of(index)
        tile = lax.max(index.tile, np.int32(0))
        return (index.batch, words.first_tile + tile) if self.table is None else (words.owner, tile)

    def _bits(self, index: TensorTile) -> Ref:
        return share_of(self.idle_bits, *self.in_tables(index))

    def _find(self, index: TensorTile, key: Numeric, keys: int) -> StoredRow:
        """Where a run of keys within one page starts, and whether any of them is to be read."""
        start, stop, owner, _ = self.words_of(index)
        is_used = (key + keys > start) & (key < stop)
        if self.table is None or self.page_size is None:
            return StoredRow(index.batch, owner + key, is_used)
        column = jnp.clip(lax.div(key, np.int32(self.page_size)), 0, self.table.shape[1] - 1)
        page = ptx.take(self.table, owner, column)
        is_in_pool = (page >= 0) & (page < self.array.shape[1] // self.page_size)
        return StoredRow(page, key - column * self.page_size, is_used & is_in_pool)
