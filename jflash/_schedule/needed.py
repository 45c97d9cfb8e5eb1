"""Factors of a mask that tell which scores a bias leaves any weight. `negligible` makes them.

They change no result, so a kernel may compute more scores than they show.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jflash._jax.numbers import Numeric, ceil_div
from jflash._masks.rules import with_axes
from jflash._problem.visibility import Tokens
from jflash._schedule.conditions import Bits, Cover, Grid, Range, pack_bits
from jflash._schedule.evaluated import Evaluated
from jflash._sizes import Side

#: The queries and the keys in a cell of a matrix of bias.
CELL = 64


@dataclasses.dataclass(frozen=True, repr=False)
class Needed(Evaluated):
    """It makes no token idle. `idle_keys`, [B or 1, S], are those of the call without it."""

    idle_keys: jax.Array

    def axes(self) -> Self:
        return with_axes("_", self)


@dataclasses.dataclass(frozen=True, repr=False)
class NeededCells(Needed):
    """For a matrix of bias. `cells` is [B or 1, 1, rows of cells, columns of cells]."""

    cells: jax.Array

    def starts_at_zero(self, side: Side) -> bool:
        return True  # It narrows no range.

    def condition(self, rows: Tokens, columns: Tokens, rows_are_keys: bool, grid: Grid) -> Bits:
        """A tile is skipped or shown whole, so none runs a test: the bias does the rest."""
        cells = self.cells.mT if rows_are_keys else self.cells
        tiles = _any_in_tiles(cells, 2, grid.height, rows.count)
        tiles = _any_in_tiles(tiles, 3, grid.width, columns.count)
        known = Cover(grid.most(tiles, 1), np.ones((1,) * 4, bool))
        everything = jnp.ones((1, 1, 1, grid.columns * grid.width), bool)
        words = pack_bits(everything, grid.width, grid.word_bits)
        return Bits(words, 0 * rows.index, grid.word_bits, classes_in_tile=1, known=known)


@dataclasses.dataclass(frozen=True, repr=False)
class NeededKeys(Needed):
    """For a bias of keys alone. It makes a range, and so takes linear time.

    Attributes:
      shown: The keys whose bias is not -inf, [B or 1, 1, S].
      weighty: Those of them that a query needs even if it has an anchor.
      unanchored: The queries that need all the shown keys, [B or 1, 1, T].
    """

    shown: jax.Array
    weighty: jax.Array
    unanchored: jax.Array

    def condition(self, rows: Tokens, columns: Tokens, rows_are_keys: bool, grid: Grid) -> Range:
        shown = _hull(self.shown)
        weighty = _hull(self.weighty)
        if not rows_are_keys:
            return _either(rows.fill(self.unanchored), shown, weighty)
        queries = _either(_holds(shown, rows.index), _hull(self.unanchored), Range(0, 0))
        return _either(_holds(weighty, rows.index), Range(0, columns.count), queries)


def _any_in_tiles(cells: jax.Array, axis: int, size: int, count: int) -> jax.Array:
    """Along an axis of `count` tokens: which tiles of this size overlap a cell that is set."""
    starts = np.arange(0, count, size, dtype=np.int32)[:, None]
    first = starts // CELL
    last = ceil_div(np.minimum(starts + size, count), CELL) - 1
    overlapped = np.minimum(first + np.arange((last - first).max() + 1, dtype=np.int32), last)
    return jnp.take(cells, overlapped, axis, mode="clip").any(axis + 1)


def _hull(flags: jax.Array) -> Range:
    """From the first that is set to the last, along the last axis."""
    count = flags.shape[2]
    index = jnp.arange(count, dtype=jnp.int32)[None, None]
    lo = jnp.where(flags, index, count).min(2, keepdims=True)
    return Range.of(lo, jnp.where(flags, index + 1, 0).max(2, keepdims=True))


def _holds(run: Range, index: Numeric) -> jax.Array:
    return (run.lo <= index) & (index < run.hi)


def _either(condition: jax.Array, if_so: Range, if_not: Range) -> Range:
    ends = zip(if_so, if_not, strict=True)
    return Range(*(jnp.where(condition, *both).astype(jnp.int32) for both in ends))
