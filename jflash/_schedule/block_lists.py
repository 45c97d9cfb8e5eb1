"""Lists of blocks, as the tiles that they touch and as bits. Both take time linear in the list."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflash._jax.numbers import Numeric, ceil_div, round_up
from jflash._masks import ListedBlocks
from jflash._schedule.conditions import SCATTERED, Bits, Grid, with_heads
from jflash._schedule.tile_lists import SortedTiles
from jflash._sizes import Side


class Span(NamedTuple):
    """Where blocks lie along the rows, or along the columns.

    Attributes:
      block: Each one's number, [B, heads, blocks].
      size: The tokens in a block.
      tile: The tokens in a tile.
      tokens: How many there are in all.
    """

    block: jax.Array
    size: int
    tile: int
    tokens: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.tokens, self.size)

    @property
    def tiles(self) -> int:
        return ceil_div(self.tokens, self.tile)

    def touched(self) -> tuple[jax.Array, jax.Array]:
        """The tiles that each block may touch, along a new axis, and whether it does."""
        first = self.block[..., None] * self.size
        steps = np.arange(min(overlapped(self.size, self.tile), self.tiles), dtype=np.int32)
        tile = first // self.tile + steps[None, None, None]
        is_block = ((self.block >= 0) & (self.block < self.blocks))[..., None]
        return tile, is_block & (tile * self.tile < jnp.minimum(first + self.size, self.tokens))


def overlapped(size: int, other: int) -> int:
    """If tokens are cut into parts of both sizes: the most of the other parts that one meets."""
    return (size - math.gcd(size, other) + other - 1) // other + 1


@dataclasses.dataclass(frozen=True)
class BlockList:
    """The blocks of a mask as one kernel sees them, in a call without packed sequences.

    Attributes:
      rows, columns: Their places. No block comes twice.
      elements: Booleans [B, heads, blocks, height, width], or None if each block is shown whole.
      grid: The kernel's tiles.
    """

    rows: Span
    columns: Span
    elements: jax.Array | None
    grid: Grid

    @classmethod
    def of(cls, mask: ListedBlocks, side: Side, counts: tuple[int, int], grid: Grid) -> "BlockList":
        """`counts` are the rows and the columns."""
        pairs = mask.pairs()
        spans = (
            Span(pairs[each][:, 0], min(mask.grain()[each], round_up(count, tile)), tile, count)
            for each, tile, count in zip((side, side.other), grid[:2], counts, strict=True)
        )
        elements = mask.within_blocks()
        if elements is not None and side == Side.KEY:
            elements = elements.mT
        rows, columns = spans
        return cls(rows, columns, elements, grid)

    def tiles(self) -> tuple[jax.Array, jax.Array]:
        """The row and the column of each tile that a block touches, or else a row of -1."""
        (row, has_row), (column, has_column) = self.rows.touched(), self.columns.touched()
        is_touched = has_row[..., None] & has_column[..., None, :]
        row = jnp.where(is_touched, row[..., None], -1)
        column = jnp.where(is_touched, column[..., None, :], 0)
        return row.reshape(*row.shape[:2], -1), column.reshape(*row.shape[:2], -1)

    def bits(self, index: Numeric) -> Bits:
        """With an entry for every tile. `index` has the tokens in the kernel's rows."""
        blocks = self._by_token()
        height, tile = blocks.rows.size, self.grid.height
        column, is_touched = blocks.columns.touched()
        row = blocks.rows.block[..., None]
        is_touched &= (row >= 0) & (row < blocks.rows.blocks)
        shape = blocks.rows.blocks, self.grid.columns
        words = blocks._words(column, (row, column), is_touched, shape)
        classes = index // height
        return Bits(words, classes, self.grid.word_bits, overlapped(tile, height), cell=self._cell)

    def listed_bits(self, listed: SortedTiles) -> Bits:
        """With a pattern for each of these tiles."""
        blocks = self._by_token()
        height, tile = blocks.rows.size, self.grid.height
        pattern = self._patterns(listed)
        blocks = blocks._for_heads(pattern.shape[1])
        row, _ = blocks.rows.touched()
        column, _ = blocks.columns.touched()
        own = blocks.rows.block[..., None] - row * tile // height
        shape = listed.patterns, overlapped(tile, height)
        words = blocks._words(column[..., None, :], (pattern, own[..., None]), pattern > 0, shape)

        token = np.arange(blocks.rows.tiles * tile, dtype=np.int32)[None, None]
        classes = np.minimum(token, self.rows.tokens - 1) // height - token // tile * tile // height
        return Bits(words, classes, self.grid.word_bits, shape[1], cell=self._cell, is_listed=True)

    def _patterns(self, listed: SortedTiles) -> jax.Array:
        """Of the tiles that the blocks of `_by_token` touch, [B, heads, blocks, rows, columns]."""
        row, _ = self.rows.touched()
        pattern = listed.find(*self.tiles())
        pattern = pattern.reshape(*pattern.shape[:2], *row.shape[2:], -1)
        if self.elements is None:
            return pattern
        token_row, is_token = self._by_token().rows.touched()
        step = token_row.reshape(*row.shape[:3], -1) - row[..., :1]
        pattern = jnp.take_along_axis(pattern, step[..., None], 3, mode="clip")
        pattern = pattern.reshape(*pattern.shape[:2], -1, 1, pattern.shape[4])
        return jnp.where(is_token[..., None], pattern, 0)

    @property
    def _cell(self) -> int:
        """As in `Bits`."""
        width = self.columns.size if self.elements is None else 1
        return math.gcd(width, self.grid.width, 8)

    def _by_token(self) -> "BlockList":
        """If blocks have elements, each of their rows becomes a block."""
        if self.elements is None:
            return self
        B, N, _, height, width = self.elements.shape
        token = (
            self.rows.block[..., None] * height
            + np.arange(height, dtype=np.int32)[None, None, None]
        )
        rows = self.rows._replace(block=token.reshape(*token.shape[:2], -1), size=1)
        columns = self.columns._replace(block=jnp.repeat(self.columns.block, height, axis=2))
        return BlockList(rows, columns, self.elements.reshape(B, N, -1, 1, width), self.grid)

    def _for_heads(self, heads: int) -> "BlockList":
        rows, columns = (
            x._replace(block=with_heads(x.block, heads)) for x in (self.rows, self.columns)
        )
        return BlockList(rows, columns, with_heads(self.elements, heads), self.grid)

    def _words(
        self,
        column: jax.Array,
        index: tuple[jax.Array, jax.Array],
        is_kept: jax.Array,
        shape: tuple[int, int],
    ) -> jax.Array:
        """Words [B, heads, *shape, n], as `pack_bits` makes them.

        The arrays broadcast to [B, heads, blocks, ...]. Each element says that the part of a block
        in this `column` of tiles belongs at this `index`.
        """
        cell = self._cell
        cells = self.grid.width // cell
        n = ceil_div(cells, self.grid.word_bits)
        size = self.columns.size // cell
        rank = is_kept.ndim
        block = jnp.expand_dims(self.columns.block, range(3, rank))
        first = (block * size - column * cells)[..., None]
        steps = np.arange(min(n, size), dtype=np.int32).reshape(*[1] * rank, -1)
        word = (first + steps) % n
        # Cell c is bit c // n of word c % n.
        start, stop = (ceil_div(x.clip(0, cells) - word, n) for x in (first, first + size))
        one = np.uint32(1)
        bits = ((one << (stop - start).astype(np.uint32)) - one) << start.astype(np.uint32)
        if self.elements is not None:
            bits &= self._shown(start, word - first, n)
        major = jnp.where(is_kept, index[0], shape[0])[..., None]
        table = _added_up(bits, (major, index[1][..., None], word), (*shape, n))
        return table.astype(np.min_scalar_type(2**self.grid.word_bits - 1))

    def _shown(self, start: jax.Array, origin: jax.Array, n: int) -> jax.Array:
        """Words whose bit t, from `start` on, is a block's element `origin + t * n`."""
        assert self.elements is not None
        elements = self.elements[..., 0, :]
        count = min(ceil_div(elements.shape[3], n), self.grid.word_bits)
        bit = start[..., None] + np.arange(count, dtype=np.int32).reshape(*[1] * start.ndim, -1)
        index = (origin[..., None] + bit * n).reshape(*bit.shape[:3], -1)
        is_set = jnp.take_along_axis(elements, index, 3, mode="clip")
        is_set = is_set.reshape(*is_set.shape[:2], *bit.shape[2:])
        return (is_set.astype(np.uint32) << bit.astype(np.uint32)).sum(-1, dtype=np.uint32)


def _added_up(bits: jax.Array, index: tuple[jax.Array, ...], shape: tuple[int, ...]) -> jax.Array:
    """A table [B, heads, *shape]. No bit comes twice, so a sum is an "or"."""
    arrays = [x.reshape(*x.shape[:2], -1) for x in jnp.broadcast_arrays(bits, *index)]
    spare = (0, 0), (0, 0), (0, -arrays[0].shape[2] % SCATTERED)

    @jax.vmap
    @jax.vmap
    def one(bits: jax.Array, *index: jax.Array) -> jax.Array:
        table = jnp.zeros_like(bits, shape=shape)
        return table.at[index].add(bits, mode="drop", wrap_negative_indices=False)

    return one(*(jnp.pad(x, spare) for x in arrays))
