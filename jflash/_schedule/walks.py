"""The tile schedule: which tiles of the score matrix a kernel visits, and which it must mask.

Every back end runs one forward and one backward kernel for all masks. Only the schedule differs.
Its rows are queries in the forward pass and keys in the backward pass.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _masks
from jflash._jax.numbers import INT32_MAX, Numeric, array_module, ceil_div, is_symbolic, round_up
from jflash._problem.problem import Problem
from jflash._problem.visibility import Tokens, per_row
from jflash._schedule.conditions import (
    Bits,
    Condition,
    Grid,
    Range,
    Rows,
    SameId,
    TileList,
    Tiles,
    all_of,
    factors,
    heads_in,
    map_tests,
    tests,
    with_heads,
)
from jflash._schedule.from_mask import Translator
from jflash._schedule.row_tiles import RowTiles
from jflash._schedule.tile_lists import laid_end_to_end, placed
from jflash._sizes import Side

#: The kinds of tile, in the order of a walk.
IRREGULAR, MASKED, FULL, SKIPPED = map(np.int32, range(4))
#: How many words come before the encoding's in an entry of `Schedule.in_order`.
HEADER = 4


class TileShape(NamedTuple):
    """A tile's queries and keys, and how many batch rows and heads share a walk.

    A word in a table of bits holds at least `word_bits`, however narrow the tile is.
    """

    queries: int
    keys: int
    batch: int = 1
    heads: int = 1
    word_bits: int = 1


class Walk(NamedTuple):
    """How many tiles one row of tiles visits.

    The `masked` ones come first, so one comparison tells a step's kind. Of those, the `irregular`
    ones come first: they need more tests than the schedule's ranges.
    """

    count: Numeric
    masked: Numeric
    irregular: Numeric

    @property
    def are_equal(self) -> bool:
        """Whether the walks of a schedule are known to be equally long."""
        return isinstance(self.count, np.ndarray) and bool(self.count.min() == self.count.max())

    def longest(self, columns: int) -> int:
        """The most steps that a schedule's walks can take, in rows of so many tiles."""
        return int(self.count.max()) if isinstance(self.count, np.ndarray) else columns


class TileEncoding(NamedTuple):
    """How to read the words that say which tiles a walk visits.

    They list each step's tile, or else describe `runs` of neighbouring tiles: first the step at
    which each run starts, then what each adds to a step to get its tile.

    A single run is an *ordered* walk, whose tiles ascend whatever their kind. Its first word is
    the step from which they are masked again, after the walk's first masked ones and its full ones.
    If the mask has more tests than a range, all of its masked tiles are irregular.

    With no runs, all walks lie in one flat list, `Schedule.listing`. A walk's only word is where it
    starts there.
    """

    runs: int | None

    @property
    def is_flat(self) -> bool:
        return self.runs == 0

    @property
    def is_ordered(self) -> bool:
        return self.runs == 1

    def tile(self, word: Callable[[Numeric], Numeric], step: Numeric) -> Numeric:
        if self.runs is None:
            return word(step)
        xp = np if isinstance(step, np.ndarray) else jnp
        if self.runs == 2:  # Three reads at once take less time than two in a row.
            return step + xp.where(step >= word(1), word(3), word(2))
        run: Numeric = np.int32(0)
        left = self.runs
        while left > 1:  # A binary search.
            later = run + np.int32(left // 2)
            run = xp.where(step >= word(later), later, run)
            left -= left // 2
        return step + word(run + np.int32(self.runs))


FLAT = TileEncoding(0)


class Schedule(NamedTuple):
    """The walks of a kernel. Arrays begin with [B, N], of size 1 where that makes no difference.

    Attributes:
      tile: The shape of the tiles.
      side: Whose tokens the rows are.
      ranges: The columns of each row, which every masked tile tests.
      rest: What irregular tiles test besides. None if there are none.
      walks: [B / tile.batch, N / tile.heads, rows of tiles].
      words: For each walk, the words that name its tiles. An empty walk's first step is tile 0.
      encoding: How to read them.
      tests_lo: Whether a masked tile must test `ranges.lo`.
      tests_hi: Whether a masked tile must test `ranges.hi`.
      listing: For a flat encoding, [B / tile.batch, N / tile.heads, places, 2]: each step's tile,
        and its pattern in the listed `Bits`.
      listed: For a flat encoding, the tiles that it was made from, and their kinds.
    """

    tile: TileShape
    side: Side
    ranges: Range
    rest: Condition | None
    walks: Walk
    words: Numeric
    encoding: TileEncoding
    tests_lo: bool
    tests_hi: bool
    listing: Numeric = None
    listed: tuple[TileList, Numeric] | None = None

    @property
    def has_masked_tiles(self) -> bool:
        return self.tests_lo or self.tests_hi or self.rest is not None

    @property
    def has_full_tiles(self) -> bool:
        walks = self.walks
        return array_module(walks) is not np or bool((walks.masked < walks.count).any())

    def for_heads(self, heads: int) -> "Schedule":
        """With the walks and the tests of each key/value head repeated, up to this many heads."""
        tested: Any = with_heads({"ranges": self.ranges, "rest": self.rest}, heads)
        return self._replace(**with_heads(self._of_walks, heads // self.tile.heads), **tested)

    def in_groups(self, groups: int) -> "Schedule":
        """With one walk for each of this many groups of heads, which must walk alike.

        The tests are still those of each head.
        """
        size = max(self.walks.count.shape[1] // groups, 1)
        return self._replace(**jax.tree.map(lambda x: x[:, ::size], self._of_walks))

    @property
    def _of_walks(self) -> dict[str, Any]:
        return {"walks": self.walks, "words": self.words, "listing": self.listing}

    def in_order(self) -> Numeric:
        """[B, N, rows of tiles, _]. An entry is a row, its walk, and then its encoding's words."""
        xp = array_module(self.walks, self.words)
        shape = self.walks.count.shape
        rows = xp.broadcast_to(xp.arange(shape[2], dtype=np.int32), shape)
        return xp.concatenate([xp.stack([rows, *self.walks], -1), self.words], -1)

    def longest_first(self) -> Numeric:
        """The same entries, sorted within each batch row and head."""
        xp = array_module(self.walks, self.words)
        return xp.take_along_axis(self.in_order(), by_length(self.walks.count)[..., None], axis=2)

    def kinds(self, columns: int) -> Numeric:
        """The kind of each tile, [B, N, rows of tiles, columns], in a schedule of this many."""
        if self.listed is not None:
            return self.on_grid(self.listed[1].astype(np.int8), SKIPPED, columns)
        height, width = self.tile[self.side], self.tile[self.side.other]
        rest = self.ranges if self.rest is None else self.rest
        return _kinds(self.ranges, rest, Grid(height, width, columns, *self.tile[2:]), None)

    def on_grid(self, x: Numeric, elsewhere: int | np.int32, columns: int) -> Numeric:
        """From a value for each of the `listed` tiles, [B, N, rows of tiles, columns]."""
        assert self.listed is not None
        tiles, kinds = self.listed
        xp = array_module(x, self.listed)
        grid = xp.full((*kinds.shape[:2], self.walks.count.shape[2], columns), elsewhere, x.dtype)
        grid = placed(grid, (tiles.row, tiles.column), x, kinds < SKIPPED)
        return with_heads(grid, heads_in(self.rest))

    def sees(self, rows: Rows, tile: Numeric, width: int, pattern: Numeric = None) -> jax.Array:
        """Which columns of one tile these rows see, [batch rows, heads, rows, width]."""
        seen = self.ranges.sees(rows, tile, width)
        return seen if self.rest is None else seen & self.rest.sees(rows, tile, width, pattern)


def by_length(counts: Numeric) -> Numeric:
    """The rows of tiles in [B, N, rows], longest walk first, and equal ones in their order.

    One key sorts in half the time of a pair. Past millions of tokens, the longest count as equal.
    """
    xp = array_module(counts)
    rows = counts.shape[2]
    most = INT32_MAX // rows - 1
    keys = (most - xp.minimum(counts, most)) * rows + xp.arange(rows, dtype=np.int32)[None, None]
    return xp.sort(keys, axis=2, stable=False) % rows


def by_query(problem: Problem, tile: TileShape) -> Schedule:
    """The forward schedule: the key tiles of each tile of queries."""
    return _schedule(problem, tile, Side.QUERY).for_heads(problem.sizes.N)


def by_query_on_grid(problem: Problem, tile: TileShape) -> Schedule:
    """The same, but never with a flat list. Its tests serve any tile, in any other walk too."""
    return _schedule(problem, tile, Side.QUERY, may_list=False).for_heads(problem.sizes.N)


def by_key(problem: Problem, tile: TileShape) -> Schedule:
    """The backward schedule: the query tiles of each tile of keys."""
    return _schedule(problem, tile, Side.KEY).for_heads(problem.sizes.N)


def by_tile(problem: Problem, tile: TileShape, groups: np.ndarray) -> Schedule:
    """A walk for each group of heads and each tile, along the heads in which the tile is visible.

    `groups` is [_, _, members]. A member is b * N + n, or else -1, and so are the encoding's words.
    """
    schedule = by_query_on_grid(problem, tile)
    B, _, S, N, *_ = problem.sizes
    kinds = jnp.asarray(schedule.kinds(ceil_div(S, tile.keys)))
    kinds = kinds.reshape(*kinds.shape[:2], -1)
    members = jnp.asarray(groups)[:, :, None]
    rows = Rows(members // N, members % N, jnp.arange(kinds.shape[2])[None, None, :, None])
    index = (i.clip(0, size - 1) for i, size in zip(rows, kinds.shape, strict=True))
    kinds = jnp.where(members < 0, SKIPPED + 1, kinds[tuple(index)])
    words = jnp.sort(kinds * (B * N) + members.clip(0), axis=-1, stable=False) % (B * N)
    return schedule._replace(walks=walks_of(kinds, 1), words=words, encoding=TileEncoding(None))


def by_row_tiles(problem: Problem, row_tiles: RowTiles, tile: TileShape) -> Schedule:
    """The forward schedule for these tiles of queries, whose height is `tile.queries`.

    A packed sequence's columns count from its first key. The walks of a `batch_invariant` problem
    are ordered.
    """
    visibility = problem.visibility
    T, S = counts = problem.sizes.lengths
    rows = visibility.tokens(Side.QUERY, counts, T)
    if rows.sequence is None:
        columns = visibility.tokens(Side.KEY, counts, round_up(S, tile.keys))
    else:
        rows = dataclasses.replace(rows, origin=per_row(0))
        columns = visibility.keys_of_any_sequence(S, round_up(S, tile.keys))
    grid = Grid(tile.queries, tile.keys, ceil_div(S, tile.keys), *tile[2:])

    def spread(test: Range | SameId | Bits) -> Range | SameId | Bits:
        per_query = {Range: ("lo", "hi"), SameId: ("rows", "scattered"), Bits: ("classes",)}
        (names,) = (x for kind, x in per_query.items() if isinstance(test, kind))
        fields = {name: row_tiles.spread(getattr(test, name)) for name in names}
        if isinstance(test, Bits):
            return dataclasses.replace(test, **fields, restarts=False)
        return test._replace(**fields)

    translator = _translator(problem, rows, columns, grid._replace(height=row_tiles.rows.queries))
    of_queries = _condition(translator, _mask_of(problem))
    condition = map_tests(spread, of_queries)
    is_from_zero = all(part.starts_at_zero(Side.QUERY) for part in _masks.atoms(visibility.mask))
    schedule = _walked(condition, grid, tile, Side.QUERY, is_from_zero, problem.batch_invariant)
    return schedule.for_heads(problem.sizes.N // row_tiles.rows.heads)


def _schedule(problem: Problem, tile: TileShape, side: Side, may_list: bool = True) -> Schedule:
    """Its rows are the tokens of this side."""
    visibility = problem.visibility
    counts = problem.sizes.lengths
    rows, columns = (
        visibility.tokens(i, counts, round_up(counts[i], tile[i])) for i in (side, side.other)
    )
    width = tile[side.other]
    grid = Grid(tile[side], width, ceil_div(columns.count, width), *tile[2:])
    translator = _translator(problem, rows, columns, grid, side)
    mask = _mask_of(problem)
    tiles = None
    if may_list and rows.sequence is None:
        translator, tiles = translator.with_a_list(mask)
    condition = _condition(translator, mask)
    return _walked(condition, grid, tile, side, visibility.starts_at_zero(side), False, tiles)


def _translator(
    problem: Problem, rows: Tokens, columns: Tokens, grid: Grid, side: Side = Side.QUERY
) -> Translator:
    ids = problem.batch_ids, problem.head_ids
    sequences = problem.visibility.sequences
    sequences = None if is_symbolic(sequences) else sequences or 1
    return Translator(rows, columns, side == Side.KEY, grid, *ids, sequences=sequences)


def _mask_of(problem: Problem) -> _masks.Mask:
    # XLA would take minutes to fold the schedule of a large mask that is a constant.
    return lax.optimization_barrier(problem.visibility.mask)


def _condition(translator: Translator, mask: _masks.Mask) -> Condition:
    condition = translator.whole(mask)
    return with_heads(condition, heads_in(condition))


def _walked(
    condition: Condition,
    grid: Grid,
    tile: TileShape,
    side: Side,
    is_from_zero: bool,
    is_ordered: bool,
    tiles: TileList | None = None,
) -> Schedule:
    """`is_from_zero` says whether all ranges are known to start at column 0."""
    ranges, *others = factors(condition)
    assert isinstance(ranges, Range)
    rest = all_of(*others) if others else None

    listing = listed = None
    if tiles is not None:
        assert rest is not None
        tiles = with_heads(tiles, heads_in((tiles, condition)))
        listed = tiles, _kinds(ranges, rest, grid, tiles)
        walks, words, listing = _flat(*listed)
        encoding = FLAT
    elif is_ordered:
        walks, words, encoding = _ascending(ranges, rest, grid)
    elif rest is None:
        walks, words, encoding = _one_range(ranges, grid)
    elif _may_list_tiles(rest, grid):
        walks, words, encoding = _listed(ranges, rest, grid)
    else:
        walks, words, encoding = _runs(ranges, rest, grid)
    xp = array_module(walks, words)
    words = xp.where(walks.count[..., None] > 0, words, 0)
    tested = not is_from_zero, True
    if array_module(ranges) is np:
        tested = bool(ranges.lo.any()), bool(ranges.hi.min() < grid.columns * grid.width)
    return Schedule(tile, side, ranges, rest, walks, words, encoding, *tested, listing, listed)


def _may_list_tiles(rest: Condition, grid: Grid) -> bool:
    """Whether the walks may be made from a value for each tile."""
    return grid.is_short or any(isinstance(test, Bits) for test in tests(rest))


def _ascending(
    ranges: Range, rest: Condition | None, grid: Grid
) -> tuple[Walk, Numeric, TileEncoding]:
    """An ordered walk: all tiles from the first that is touched to the last."""
    if rest is None:
        xp = array_module(ranges)
        start, stop, full_start, full_stop = ranges.edges(grid)
    elif _may_list_tiles(rest, grid):
        kinds = _kinds(ranges, rest, grid, None)
        xp = array_module(kinds)
        column = xp.arange(grid.columns, dtype=np.int32)[None, None, None]

        def first(is_so: Numeric) -> Numeric:
            return xp.where(is_so, column, grid.columns).min(-1)

        stop = xp.where(kinds != SKIPPED, column + 1, 0).max(-1)
        start = xp.minimum(first(kinds != SKIPPED), stop)
        full_start = first(kinds == FULL)
        full_stop = first((kinds != FULL) & (column > full_start[..., None]))
    else:  # Nothing may grow with the square of the length, so no tile counts as full.
        xp = array_module(ranges)
        start, stop, *_ = ranges.edges(grid)
        full_start = full_stop = stop
    count = stop - start
    masked = xp.clip(full_start - start, 0, count)
    masked_again = xp.clip(full_stop - start, masked, count)
    zero = xp.zeros_like(count)
    walks = Walk(count, masked, zero if rest is None else masked)
    return walks, xp.stack([masked_again, start], -1), TileEncoding(1)


def _one_range(ranges: Range, grid: Grid) -> tuple[Walk, Numeric, TileEncoding]:
    """Starts after the last full tile and wraps around, which puts both masked ends first."""
    xp = array_module(ranges)
    start, stop, full_start, full_stop = ranges.edges(grid)
    count = stop - start
    full = xp.maximum(full_stop - full_start, 0)
    first = xp.where(full > 0, full_stop, start)
    zero = xp.zeros_like(count)
    words = xp.stack([zero, stop - first, first, first - count], -1)
    return Walk(count, count - full, zero), words, TileEncoding(2)


def _runs(ranges: Range, rest: Condition, grid: Grid) -> tuple[Walk, Numeric, TileEncoding]:
    """Cuts each row of tiles at the edges of all ranges. Between two cuts, tiles are of a kind."""
    xp = array_module(ranges, rest)
    every = [ranges, *(test for test in tests(rest) if isinstance(test, Range))]
    edges = xp.broadcast_arrays(*(edge for each in every for edge in each.edges(grid)))
    cuts = xp.sort(xp.stack(edges, -1), axis=-1)
    starts = cuts[..., :-1]
    lengths = xp.diff(cuts, axis=-1)
    kinds = _kinds(ranges, rest, grid, starts)
    order = xp.argsort(kinds, axis=-1, stable=True)
    kinds, starts, lengths = (xp.take_along_axis(x, order, -1) for x in (kinds, starts, lengths))
    steps = xp.cumsum(lengths, axis=-1, dtype=np.int32) - lengths
    words = xp.concatenate([steps, starts - steps], -1)
    return walks_of(kinds, lengths), words, TileEncoding(steps.shape[-1])


def _listed(ranges: Range, rest: Condition, grid: Grid) -> tuple[Walk, Numeric, TileEncoding]:
    kinds = _kinds(ranges, rest, grid, None)
    xp = array_module(kinds)
    keys = kinds * grid.columns + xp.arange(grid.columns, dtype=np.int32)[None, None, None]
    return (
        walks_of(kinds, 1),
        xp.sort(keys, axis=-1, stable=False) % grid.columns,
        TileEncoding(None),
    )


def _flat(tiles: TileList, kinds: Numeric) -> tuple[Walk, Numeric, Numeric]:
    """The walks, their words, and `Schedule.listing`."""
    counts, starts, listing = laid_end_to_end(tiles, kinds, visited=int(SKIPPED))
    irregular, masked, full = (counts[:, :, kind] for kind in (IRREGULAR, MASKED, FULL))
    return (
        Walk(irregular + masked + full, irregular + masked, irregular),
        starts[..., None],
        listing,
    )


def _kinds(ranges: Range, rest: Condition, grid: Grid, tiles: Tiles) -> Numeric:
    by_range, by_rest = ranges.cover(grid, tiles), rest.cover(grid, tiles)
    xp = array_module(by_range, by_rest)
    kinds = xp.where(by_rest.fills, xp.where(by_range.fills, FULL, MASKED), IRREGULAR)
    is_touched = by_range.touches & by_rest.touches
    if isinstance(tiles, TileList):
        is_touched = is_touched & (tiles.pattern > 0)
    return xp.where(is_touched, kinds, SKIPPED)


def walks_of(kinds: Numeric, lengths: Numeric) -> Walk:
    """Counts the tiles of each kind along the last axis, where each entry stands for `lengths`."""
    xp = array_module(kinds, lengths)
    counted = (xp.where(kinds <= last, lengths, 0) for last in (FULL, MASKED, IRREGULAR))
    return Walk(*(x.sum(-1, dtype=np.int32) for x in counted))
