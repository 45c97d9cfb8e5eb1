"""The three tests that every mask comes down to, and how they are joined and negated.

A condition is made for one kernel. Its rows are queries in the forward pass and keys in the
backward pass, and rows and columns are both filled up to whole tiles. Every array begins with a
batch axis and a head axis, each of which has size 1 if it makes no difference.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._jax.numbers import INT32_MAX, Numeric, array_module, ceil_div

#: A list of tiles grows with the square of the length. Masks that promise linear memory get one
#: only up to this many tiles a row. It is faster to read, and skips between scattered ids.
MOST_LISTED = 1024
#: XLA's scatter on a GPU reads past its operands unless they fill whole blocks of so many threads.
SCATTERED = 128
_STATIC = {"static": True}


class Grid(NamedTuple):
    """The tiles: their size, how many a row has, and how many batch rows and heads share one."""

    height: int
    width: int
    columns: int
    batch: int = 1
    heads: int = 1
    least_bits: int = 1

    @property
    def word_bits(self) -> int:
        """A bit for each 8 columns: a GPU thread's scores in a row then share words."""
        return min(max(ceil_div(self.width, 8), self.least_bits), 32)

    @property
    def is_short(self) -> bool:
        return self.columns <= MOST_LISTED

    def least(self, x: Numeric, rows: int | None = None) -> Numeric:
        """The minimum over each tile's batch rows, heads, and `rows` entries along axis 2."""
        return self.by_tile(x, rows).min((1, 3, 5))

    def most(self, x: Numeric, rows: int | None = None) -> Numeric:
        return self.by_tile(x, rows).max((1, 3, 5))

    def set_bits(self, x: jax.Array, rows: int) -> jax.Array:
        return lax.reduce_or(self.by_tile(x, rows), (1, 3, 5))

    def by_tile(self, x: Numeric, rows: int | None) -> Numeric:
        """Splits each of the first three axes in two. The second of a pair lies within a tile."""
        B, N, length, *rest = x.shape
        batch = min(self.batch, B)
        heads = min(self.heads, N)
        rows = rows or self.height
        if B % batch:
            x = array_module(x).pad(x, [(0, -B % batch)] + [(0, 0)] * (x.ndim - 1), "edge")
        return x.reshape(-1, batch, N // heads, heads, length // rows, rows, *rest)


class Cover(NamedTuple):
    """Which tiles a condition touches, and which it fills. In doubt: touched, and not filled."""

    touches: Numeric
    fills: Numeric


class TileList(NamedTuple):
    """Some tiles, row by row. Each array is [B or 1, N or 1, _], for the walks' rows and heads.

    Attributes:
      row, column: Each tile's place in the grid.
      pattern: Its place in the listed `Bits`. Pattern 0 hides all, and stands for no tile.
      bounds: Where each row of tiles starts in this list, and the last one ends.
    """

    row: Numeric
    column: Numeric
    pattern: Numeric
    bounds: Numeric

    def pick(self, x: Numeric) -> jax.Array:
        """From [B, N, rows of tiles, columns]."""
        b, n, _ = np.indices((*x.shape[:2], 1), np.int32, sparse=True)
        return Rows(b, n, None).pick(x, self.row, self.column)


#: Of which a `Cover` is wanted: a list, some columns [B, N, rows of tiles, _], or None for all.
Tiles: TypeAlias = TileList | Numeric | None


class Rows(NamedTuple):
    """Index arrays that broadcast to [batch rows, heads, rows]."""

    batch: Numeric
    head: Numeric
    row: Numeric

    def pick(self, x: Numeric, *index: Any) -> jax.Array:
        """`x[batch, head, *index]`, where an axis of size 1 serves every index."""
        whole = zip(x.shape, (self.batch, self.head, *index), strict=False)
        return jnp.asarray(x)[
            tuple(i if size > 1 else np.zeros((1,) * 3, int) for size, i in whole)
        ]


class Range(NamedTuple):
    """Row r sees the columns from `lo[..., r]` up to, but without, `hi[..., r]`.

    An empty range is [0, 0).
    """

    lo: Numeric
    hi: Numeric

    @classmethod
    def of(cls, lo: Numeric, hi: Numeric) -> "Range":
        xp = array_module(lo, hi)
        return cls(xp.where(lo < hi, lo, 0), xp.where(lo < hi, hi, 0))

    def intersect(self, other: "Range") -> "Range":
        xp = array_module(self, other)
        return Range.of(xp.maximum(self.lo, other.lo), xp.minimum(self.hi, other.hi))

    def edges(self, grid: Grid) -> tuple[Numeric, Numeric, Numeric, Numeric]:
        """For each row of tiles: where the touched tiles start and stop, and the filled ones."""
        lo, hi = self
        xp = array_module(self)
        width = grid.width
        lo, hi = xp.broadcast_arrays(lo, hi)
        first = grid.least(xp.where(lo < hi, lo, INT32_MAX))
        stop = ceil_div(grid.most(hi), width)
        lo, hi = grid.most(lo), grid.least(hi)
        return xp.minimum(first // width, stop), stop, ceil_div(lo, width), hi // width

    def cover(self, grid: Grid, tiles: Tiles) -> Cover:
        at = tiles.column if isinstance(tiles, TileList) else tiles
        at = np.arange(grid.columns, dtype=np.int32)[None, None, None] if at is None else at
        start, stop, full_start, full_stop = (_of_rows(x, tiles) for x in self.edges(grid))
        return Cover((start <= at) & (at < stop), (full_start <= at) & (at < full_stop))

    def sees(self, rows: Rows, tile: Numeric, width: int, pattern: Numeric = None) -> jax.Array:
        """Which columns of one tile these rows see, [batch rows, heads, rows, width]."""
        lo, hi = (rows.pick(x, rows.row)[..., None] for x in self)
        column = tile * width + lax.broadcasted_iota(jnp.int32, (1, 1, 1, width), 3)
        return (lo <= column) & (column < hi)


class SameId(NamedTuple):
    """A row sees the columns that have its id. It stands beside a range that holds them all.

    Attributes:
      rows, columns: The ids.
      scattered: Whether a row's range may hold other ids too. If not, the range alone decides.
    """

    rows: jax.Array
    columns: jax.Array
    scattered: Any

    def cover(self, grid: Grid, tiles: Tiles) -> Cover:
        needless = ~_of_rows(grid.most(self.scattered), tiles)
        if tiles is not None and not isinstance(tiles, TileList):
            return Cover(np.ones((1,) * 4, bool), needless)

        def summary(ids: jax.Array, size: int) -> list[jax.Array]:
            """Each tile's least and greatest id, a bit for each id modulo 31, and if all count."""
            least = grid.least(jnp.where(ids < 0, INT32_MAX, ids), size)
            residues = grid.set_bits(jnp.where(ids < 0, 0, 1 << ids % 31), size)
            return [least, grid.most(ids, size), residues, grid.least(ids, size) >= 0]

        of_rows = (_of_rows(x, tiles) for x in summary(self.rows, grid.height))
        of_columns = (
            x[:, :, None] if tiles is None else take(x, tiles.column)
            for x in summary(self.columns, grid.width)
        )
        row_least, row_most, row_residues, rows_count = of_rows
        least, most, residues, columns_count = of_columns
        may_meet = (row_least <= most) & (least <= row_most) & (row_residues & residues != 0)
        all_alike = rows_count & columns_count & (row_least == most) & (least == row_most)
        return Cover(may_meet, needless | all_alike)

    def sees(self, rows: Rows, tile: Numeric, width: int, pattern: Numeric = None) -> jax.Array:
        columns = self.columns.reshape(*self.columns.shape[:2], -1, width)
        return rows.pick(self.rows, rows.row)[..., None] == rows.pick(columns, tile)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bits:
    """A table with a bit for each class of rows and each cell of columns.

    Attributes:
      words: [B, N, classes, columns of tiles, words], from `pack_bits`.
      classes: The class of each row.
      bits: How many a word holds.
      classes_in_tile: The most classes that one sequence has in a tile. They count up. None if
        they are in no order.
      restarts: Whether a tile may hold several sequences.
      cell: How many columns share a bit. It divides a tile's width, and 8.
      known: Its cover, if that was found in a faster way than from the words. No kernel gets it.
      is_listed: Whether the words are [B, N, patterns, classes, words] instead. A flat list names
        each tile's pattern, and classes count within their tile.
    """

    words: jax.Array
    classes: Numeric
    bits: int = dataclasses.field(metadata=_STATIC)
    classes_in_tile: int | None = dataclasses.field(metadata=_STATIC)
    restarts: bool = dataclasses.field(default=False, metadata=_STATIC)
    cell: int = dataclasses.field(default=1, metadata=_STATIC)
    known: Cover | None = None
    is_listed: bool = dataclasses.field(default=False, metadata=_STATIC)

    def cover(self, grid: Grid, tiles: Tiles) -> Cover:
        if self.is_listed:
            return self.known or self._of_patterns(grid, tiles)
        cover = self.known or self._of_all_tiles(grid)
        if tiles is None:
            return cover
        assert isinstance(tiles, TileList)
        return Cover(*map(tiles.pick, cover))

    def _counts(self) -> Numeric:
        return array_module(self.words).bitwise_count(self.words).sum(-1, dtype=np.int32)

    def _of_patterns(self, grid: Grid, tiles: Tiles) -> Cover:
        """For a list in which each tile has the pattern that follows its place."""
        assert isinstance(tiles, TileList)
        counts = self._counts().mT[..., 1:]
        last = take(grid.most(self.classes), tiles.row)[:, :, None]
        is_absent = np.arange(counts.shape[2], dtype=np.int32)[None, None, :, None] > last
        any_set, all_set = grid.most(counts, 1), grid.least(counts, 1)
        is_full = (all_set == grid.width // self.cell) | is_absent
        return Cover((any_set > 0).any(2), is_full.all(2))

    def _of_all_tiles(self, grid: Grid) -> Cover:
        counts = self._counts()
        present = classes = self.classes.reshape(len(self.classes), 1, -1, grid.height)
        if self.classes_in_tile is not None:
            firsts = [classes[..., :1], *[classes.min(3, keepdims=True)] * self.restarts]
            steps = np.arange(self.classes_in_tile, dtype=np.int32)[None, None, None]
            present = jnp.concatenate([first + steps for first in firsts], 3)
            present = jnp.minimum(present, classes.max(3, keepdims=True))

        def in_any_row(is_so: Numeric) -> Numeric:
            found = take(is_so, present.reshape(len(present), 1, -1, 1), axis=2)
            return grid.most(found, present.shape[3])

        return Cover(in_any_row(counts > 0), ~in_any_row(counts < grid.width // self.cell))

    def sees(self, rows: Rows, tile: Numeric, width: int, pattern: Numeric = None) -> jax.Array:
        own = rows.pick(self.classes, rows.row)
        words = rows.pick(self.words, *((pattern, own) if self.is_listed else (own, tile)))
        shifts = lax.broadcasted_iota(words.dtype, (1, 1, 1, self.bits, 1), 3)
        # Without the barrier, XLA unpacks the bits again for each head and each use.
        is_set = lax.optimization_barrier((words[..., None, :] >> shifts) & 1 != 0)
        cells = is_set.reshape(*words.shape[:-1], -1)
        return jnp.repeat(cells[..., : width // self.cell], self.cell, axis=-1)


def _of_rows(x: Numeric, tiles: Tiles) -> Numeric:
    """From a value for each row of tiles, that of each of these tiles."""
    return take(x, tiles.row) if isinstance(tiles, TileList) else x[..., None]


def take(x: Numeric, index: Numeric, axis: int = -1) -> Numeric:
    """`take_along_axis`, by NumPy if it can."""
    if array_module(x, index) is np:
        return np.take_along_axis(x, index, axis)
    return jnp.take_along_axis(x, index, axis, mode="clip")


def pack_bits(seen: Numeric, cells: int, bits: int) -> Numeric:
    """Booleans [..., length] as unsigned words [..., tiles, n], for tiles of `cells` booleans.

    Each word holds `bits` of them. A tile's cell c is bit c // n of its word c % n.
    """

    def grouped(x: Numeric, size: int, groups: int) -> Numeric:
        x = array_module(x).pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size * groups - x.shape[-1])])
        return x.reshape(*x.shape[:-1], groups, size)

    dtype = np.min_scalar_type(2**bits - 1)
    tiles = grouped(seen, cells, ceil_div(seen.shape[-1], cells))
    ones = grouped(tiles, ceil_div(cells, bits), bits).astype(dtype)
    shifts = np.arange(bits, dtype=dtype).reshape(*[1] * (ones.ndim - 2), bits, 1)
    return (ones << shifts).sum(-2, dtype=dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Junction:
    """Holds where all of its parts do, or with `is_union` where any does."""

    parts: tuple["Condition", ...]
    is_union: bool = dataclasses.field(metadata=_STATIC)

    def join(self, results: list[Any]) -> Any:
        return functools.reduce(operator.or_ if self.is_union else operator.and_, results)

    def cover(self, grid: Grid, tiles: Tiles) -> Cover:
        covers = [part.cover(grid, tiles) for part in self.parts]
        return Cover(*(self.join(list(each)) for each in zip(*covers, strict=True)))

    def sees(self, rows: Rows, tile: Numeric, width: int, pattern: Numeric = None) -> jax.Array:
        return self.join([part.sees(rows, tile, width, pattern) for part in self.parts])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Negation:
    """Holds where its part does not."""

    part: "Condition"

    def cover(self, grid: Grid, tiles: Tiles) -> Cover:
        touches, fills = self.part.cover(grid, tiles)
        return Cover(~fills, ~touches)

    def sees(self, rows: Rows, tile: Numeric, width: int, pattern: Numeric = None) -> jax.Array:
        return ~self.part.sees(rows, tile, width, pattern)


Condition: TypeAlias = Range | SameId | Bits | Junction | Negation


def factors(*conditions: Condition) -> list[Condition]:
    """Conditions with the same intersection: none an intersection, and only the first a range."""
    flat: list[Condition] = []
    for each in conditions:
        flat += each.parts if isinstance(each, Junction) and not each.is_union else [each]
    ranges = [each for each in flat if isinstance(each, Range)]
    common = [functools.reduce(Range.intersect, ranges)] if ranges else []
    return [*common, *(each for each in flat if not isinstance(each, Range))]


def all_of(*conditions: Condition) -> Condition:
    parts = factors(*conditions)
    return parts[0] if len(parts) == 1 else Junction(tuple(parts), is_union=False)


def tests(condition: Condition) -> Iterator[Range | SameId | Bits]:
    if isinstance(condition, Junction):
        for part in condition.parts:
            yield from tests(part)
    elif isinstance(condition, Negation):
        yield from tests(condition.part)
    else:
        yield condition


def map_tests(function: Callable[[Any], Any], condition: Condition | None) -> Any:
    return jax.tree.map(function, condition, is_leaf=lambda x: isinstance(x, Range | SameId | Bits))


def with_heads(tree: Any, heads: int) -> Any:
    """Repeats the heads of each array [B, heads, ...] up to this many, unless it has only one."""

    def repeated(x: Numeric) -> Numeric:
        own = x.shape[1]
        return x if own in (1, heads) else array_module(x).repeat(x, heads // own, axis=1)

    return jax.tree.map(repeated, tree)


def heads_in(tree: Any) -> int:
    return max(x.shape[1] for x in jax.tree.leaves(tree))


def same_id(rows: jax.Array, columns: jax.Array, count: int, buckets: int) -> Condition:
    """Rows see those of the first `count` columns that have their id, unless it is negative.

    A hash table tells each row its id's first and last column. That takes linear time, where a
    sort would not. Ids that share a bucket only widen each other's ranges.
    """
    B, N, _ = columns.shape
    spare = -count % SCATTERED
    ids = jnp.pad(columns[..., :count], ((0, 0), (0, 0), (0, spare)), constant_values=-1)
    b, n, j = (lax.broadcasted_iota(jnp.int32, ids.shape, axis) for axis in range(3))
    fenced = jnp.pad(ids, ((0, 0), (0, 0), (1, 1)), constant_values=-1)
    starts = ids != fenced[..., :-2]
    ends = ids != fenced[..., 2:]
    # Only the ends of a run write, or the GPU's atomics would all queue for one address.
    bucket = jnp.where((starts | ends) & (ids >= 0), ids % buckets, buckets)
    marks = jnp.stack([count - j, jnp.where(starts, j, 0), j + 1, ids, INT32_MAX - ids], -1)
    table = jnp.zeros_like(marks, shape=(B, N, buckets, 5))
    table = table.at[b, n, bucket].max(marks, mode="drop")

    found = jnp.take_along_axis(table, (rows % buckets)[..., None], axis=2, mode="clip")
    lo = count - found[..., 0]
    last_start = found[..., 1]
    hi = found[..., 2]
    occurs = (INT32_MAX - found[..., 4] <= rows) & (rows <= found[..., 3])
    hull = Range.of(lo, jnp.where(occurs, hi, 0))
    return all_of(hull, SameId(rows, columns, occurs & (last_start > lo)))
