"""Schedules that follow a list of tiles, where a value for each tile would take too much memory.

A mask of listed blocks names all tiles that may be visible. One sort puts them in the order of the
kernel's rows, which for the backward pass is the list's transpose. The conditions are then asked
about these tiles alone, and all walks lie end to end in one flat list.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflash._jax.numbers import Numeric, array_module
from jflash._schedule.conditions import SCATTERED, Grid, TileList, heads_in, take, with_heads
from jflash._schedule.sorted_tuples import SortedTuples

#: A grid of up to this many tiles needs no list, which would take more launches.
FEW_TILES = 2**14
#: Nor does one with at most this many times as many tiles as the list.
DENSE_SHARE = 4


class Candidates(NamedTuple):
    """Tiles in any order, with repeats. Each array is [B or 1, heads or 1, _]. Row -1 is none."""

    row: Numeric
    column: Numeric

    @property
    def size(self) -> int:
        return self.row.shape[2]

    @classmethod
    def of_runs(cls, start: Numeric, stop: Numeric, most: int) -> "Candidates":
        """Each row of tiles in [B, heads, rows] has a run of at most so many."""
        column = start[..., None] + jnp.arange(most, dtype=jnp.int32)[None, None, None]
        is_inside = column < stop[..., None]
        row = jnp.where(is_inside, jax.lax.broadcasted_iota(jnp.int32, is_inside.shape, 2), -1)
        flat = *row.shape[:2], -1
        return cls(row.reshape(flat), jnp.where(is_inside, column, 0).reshape(flat))

    @classmethod
    def joined(cls, parts: list["Candidates"]) -> "Candidates":
        parts = with_heads(parts, heads_in(parts))
        whole = np.broadcast_shapes(*(x.row.shape[:2] for x in parts))
        each = (jax.tree.map(lambda x: jnp.broadcast_to(x, (*whole, x.shape[2])), x) for x in parts)
        return jax.tree.map(lambda *x: jnp.concatenate(x, 2), *each)

    def shared(self, grid: Grid) -> "Candidates":
        """With those of all batch rows and heads that share a walk."""

        def together(x: Numeric) -> Numeric:
            x = grid.by_tile(x, rows=1).swapaxes(1, 2)
            return x.reshape(*x.shape[:2], -1)

        return jax.tree.map(together, self)


@dataclasses.dataclass(frozen=True)
class SortedTiles:
    """Candidates in order. A tile's pattern is one more than the place where it first stands."""

    tuples: SortedTuples
    batch: int
    rows: int
    grid: Grid

    @classmethod
    def if_few(cls, candidates: Candidates, rows: int, grid: Grid) -> "SortedTiles | None":
        """None unless a list is better than the grid, which has this many rows of tiles."""
        batch = len(candidates.row)
        candidates = candidates.shared(grid)
        if rows * grid.columns <= max(FEW_TILES, DENSE_SHARE * candidates.size):
            return None
        spare = (0, 0), (0, 0), (0, -candidates.size % SCATTERED)
        row = jnp.pad(
            jnp.where(candidates.row < 0, rows, candidates.row), spare, constant_values=rows
        )
        fields = row, jnp.pad(candidates.column, spare)
        return cls(SortedTuples.of(fields, (rows + 1, grid.columns)), batch, rows, grid)

    @property
    def patterns(self) -> int:
        return 1 + self.tuples.keys[0].shape[2]

    def tiles(self) -> TileList:
        row, column = self.tuples.fields()
        place = jnp.arange(row.shape[2], dtype=jnp.int32)[None, None]
        is_new = (row != jnp.roll(row, 1, 2)) | (column != jnp.roll(column, 1, 2)) | (place == 0)
        each_row = np.arange(self.rows + 1, dtype=np.int32)[None, None]
        return TileList(
            jnp.minimum(row, self.rows - 1),
            column,
            jnp.where(is_new & (row < self.rows), place + 1, 0),
            self.tuples.count_below(each_row, 0 * each_row),
        )

    def find(self, row: jax.Array, column: jax.Array) -> jax.Array:
        """The patterns of each batch row's and head's own candidates, or 0 if they are not here."""
        keys = self.tuples.keys
        if len(keys[0]) > 1:
            keys = [x.repeat(self.grid.batch, 0)[: self.batch] for x in keys]
        heads = heads_in((keys, row))
        keys, row, column = with_heads((keys, row, column), heads)
        tuples = self.tuples._replace(keys=keys)
        place, (found_row, found_column) = tuples.first_from(jnp.maximum(row, 0), column)
        return jnp.where((found_row == row) & (found_column == column), place + 1, 0)


def laid_end_to_end(tiles: TileList, kinds: Numeric, visited: int) -> tuple[Numeric, ...]:
    """Orders each row's tiles by their kinds, of which the first `visited` make its walk.

    Returns:
      How many of each kind a row has, [B, heads, kinds, rows]. Then where each row starts in the
      flat list, and that list, as in `Schedule.listing`. Its first place, which is for empty walks,
      and its last are tile 0 with pattern 0.
    """
    xp = array_module(tiles, kinds)
    B, N, count = kinds.shape
    each = np.arange(visited, dtype=np.int32)[None, None, :, None]
    so_far = xp.cumsum(kinds[:, :, None] == each, axis=3, dtype=np.int32)
    before = xp.pad(so_far, ((0, 0), (0, 0), (0, 0), (1, 0)))
    before_row = take(before, tiles.bounds[:, :, None])
    counts = xp.diff(before_row, axis=3)
    starts = 1 + before_row[..., :-1].sum(2, dtype=np.int32)
    earlier_kinds = sum(xp.where(each > i, counts[:, :, i, None], 0) for i in range(visited))
    shifts = starts[:, :, None] + earlier_kinds - before_row[..., :-1]
    places = take(shifts, tiles.row[:, :, None]) + before[..., :-1]
    place = take(places.swapaxes(2, 3), xp.minimum(kinds, visited - 1)[..., None])[..., 0]
    entries = xp.stack(xp.broadcast_arrays(tiles.column, tiles.pattern, kinds)[:2], -1)
    nothing = xp.zeros((B, N, count + 2, 2), np.int32)
    return counts, starts, placed(nothing, (place,), entries, kinds < visited)


def placed(table: Numeric, index: tuple[Numeric, ...], values: Numeric, where: Numeric) -> Numeric:
    """`table` [B, heads, ...] with some of the `values` [B, heads, _, ...] at distinct indices."""
    b, n, _ = np.indices((*table.shape[:2], 1), np.int32, sparse=True)
    if array_module(table, index, values, where) is np:
        table = table.copy()
        chosen = (np.broadcast_to(x, where.shape)[where] for x in (b, n, *index))
        table[*chosen] = np.broadcast_to(values, where.shape + values.shape[3:])[where]
        return table
    first = jnp.where(where, index[0], table.shape[2])
    return jnp.asarray(table).at[b, n, first, *index[1:]].set(values, mode="drop")
