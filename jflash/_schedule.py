"""The tile schedule: which tiles of the score matrix a kernel visits, and which it must mask.

Every back end runs one forward and one backward kernel for all masks. Only the schedule differs.
Its rows are queries in the forward pass and keys in the backward pass.
"""

from typing import NamedTuple

import numpy as np

from jflash._masks import Range, Visibility
from jflash._static import INT32_MAX, Numeric, array_module


class TileShape(NamedTuple):
    """How many queries and keys one tile of scores has, and how many batch rows share a walk."""

    queries: int
    keys: int
    batch: int = 1


class Walk(NamedTuple):
    """The tiles that one row of tiles visits: `count` of them, ending before `stop`.

    The walk begins at `first` and wraps around. That puts the `masked` tiles, which lie at the
    two ends of the range, before all the full ones, so a kernel runs two plain loops.
    """

    first: Numeric
    stop: Numeric
    count: Numeric
    masked: Numeric

    def tile(self, step: Numeric) -> Numeric:
        """The column of tiles that the walk visits at this step."""
        tile = self.first + step
        return array_module(tile).where(tile < self.stop, tile, tile - self.count)


class Schedule(NamedTuple):
    """The walks of a kernel. A leading axis has size 1 if all batch rows are alike.

    Attributes:
      tile: The shape of the tiles.
      ranges: The columns of each row, [B, rows], with both rounded up to whole tiles.
      walks: The tiles of each row of tiles, [B / tile.batch, rows of tiles].
      tests_lo: Whether a masked tile must test `ranges.lo`.
      tests_hi: Whether a masked tile must test `ranges.hi`.
    """

    tile: TileShape
    ranges: Range
    walks: Walk
    tests_lo: bool
    tests_hi: bool

    @property
    def has_masked_tiles(self) -> bool:
        return self.tests_lo or self.tests_hi

    @property
    def has_full_tiles(self) -> bool:
        walks = self.walks
        return array_module(walks) is not np or bool((walks.masked < walks.count).any())


def ceil_div(a: Numeric, b: int) -> Numeric:
    return (a + (b - 1)) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def by_query(visibility: Visibility, T: int, S: int, tile: TileShape) -> Schedule:
    """The forward schedule: the key tiles of each tile of queries."""
    # Results past the last query are dropped. Repeating its range there keeps full tiles full.
    ranges = _extend(visibility.key_ranges(T, S), 1, tile.queries, "edge")
    return _schedule(tile, ranges, tile.queries, tile.keys, S)


def by_key(visibility: Visibility, T: int, S: int, tile: TileShape) -> Schedule:
    """The backward schedule: the query tiles of each tile of keys."""
    # Rows past the last key would add to dQ, so their ranges are empty.
    ranges = _extend(visibility.query_ranges(T, S), 1, tile.keys, "constant")
    return _schedule(tile, ranges, tile.keys, tile.queries, T)


def _extend(ranges: Range, axis: int, multiple: int, mode: str) -> Range:
    widths = [(0, 0), (0, 0)]
    widths[axis] = (0, -ranges.lo.shape[axis] % multiple)
    return Range(*(array_module(x).pad(x, widths, mode) for x in ranges))


def _schedule(tile: TileShape, ranges: Range, height: int, width: int, columns: int) -> Schedule:
    batch = tile.batch if len(ranges.lo) > 1 else 1
    ranges = _extend(ranges, 0, batch, "edge")
    lo, hi = (x.reshape(len(x) // batch, batch, -1, height) for x in ranges)
    xp, within = array_module(ranges), (1, 3)
    stop = ceil_div(hi.max(within), width)
    start = xp.minimum(xp.where(lo < hi, lo, INT32_MAX).min(within) // width, stop)
    full_stop = hi.min(within) // width
    full = xp.maximum(full_stop - ceil_div(lo.max(within), width), 0)
    walks = Walk(xp.where(full > 0, full_stop, start), stop, stop - start, stop - start - full)
    if xp is not np:
        return Schedule(tile, ranges, walks, tests_lo=True, tests_hi=True)
    return Schedule(tile, ranges, walks, bool(lo.any()), bool(hi.min() < round_up(columns, width)))
