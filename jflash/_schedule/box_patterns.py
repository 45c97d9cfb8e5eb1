"""The tiles that a neighbourhood touches in `Boxes`, and their bits. NumPy computes all of it.

Away from the edges, every box has the same neighbours. So the tiles have few distinct patterns,
and the table of bits holds each only once.
"""

import functools
import operator
from typing import NamedTuple

import numpy as np

from jflash._jax.numbers import ceil_div
from jflash._schedule.boxes import BOX, Boxes
from jflash._schedule.conditions import SCATTERED, Bits, Cover, Grid, TileList, pack_bits
from jflash._sizes import Side

#: Beyond every coordinate, also after one is subtracted from it.
_FAR = 2**40


class AlongAxis(NamedTuple):
    """Row r sees the columns whose `Boxes.unrolled` coordinate lies from `first[r]` to `last[r]`.

    A zero that fills up a box sees nothing and is not seen.
    """

    first: np.ndarray
    last: np.ndarray
    column: np.ndarray

    @classmethod
    def of(cls, boxes: Boxes, index: int, side: Side, grid: Grid) -> "AlongAxis":
        """As [tiles, tokens in a tile], with this side's tokens as the rows."""
        axis = boxes.axes[index]

        def in_tiles(places: np.ndarray, size: int) -> np.ndarray:
            places = np.pad(places, (0, -len(places) % size), constant_values=-1)
            return places.reshape(-1, size).astype(np.int64)

        rows = in_tiles(boxes.places(side), grid.height)
        columns = in_tiles(boxes.places(side.other), grid.width)
        coordinates = *axis.partners(axis.coordinate(rows), side), axis.coordinate(columns)
        first, last, column = (boxes.unrolled(index, x, side.other) for x in coordinates)
        return cls(
            np.where(rows < 0, _FAR, first),
            np.where(rows < 0, -_FAR, last),
            np.where(columns < 0, -_FAR, column),
        )

    def patterns(self, row: np.ndarray, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For these tiles: the distinct booleans [_, height, width], and each one's among them."""
        row_origin, column_origin = self.first.min(1), self.column.max(1)
        first, last = (_from(row_origin, x) for x in (self.first, self.last))
        columns = _from(column_origin, self.column)
        _, row_kind = _distinct(np.concatenate([first, last], 1))
        _, column_kind = _distinct(columns)
        distance = column_origin[column] - row_origin[row]
        is_full = self.first.max(1)[row] <= self.column.min(1)[column]
        is_full &= column_origin[column] <= self.last.min(1)[row]
        kinds = np.stack([row_kind[row], column_kind[column], distance], 1)
        example, kind = _distinct(np.where(is_full[:, None], -1, kinds))

        own = columns[column[example], None] + distance[example, None, None]
        seen = (first[row[example], :, None] <= own) & (own <= last[row[example], :, None])
        example, merged = _distinct(np.packbits(seen.reshape(len(seen), -1), 1))
        return seen[example], merged[kind]


@functools.lru_cache(maxsize=8)
def listed(boxes: Boxes, side: Side, grid: Grid) -> tuple[TileList, Bits]:
    """For a kernel whose rows are this side's tokens."""
    along = [AlongAxis.of(boxes, index, side, grid) for index in range(len(boxes.axes))]
    row, column = _candidates(boxes, along, side, grid)
    tables, kinds = zip(*(each.patterns(row, column) for each in along), strict=True)
    example, kind = _distinct(np.stack(kinds, 1))
    of_axes = (table[own[example]] for table, own in zip(tables, kinds, strict=True))
    seen = functools.reduce(operator.and_, of_axes)

    is_touched = seen.any((1, 2))
    row, column, kind = (x[is_touched[kind]] for x in (row, column, kind))
    pattern = np.cumsum(is_touched)[kind]
    is_full = seen.all((1, 2))[kind]
    seen = np.pad(seen[is_touched], ((1, 0), (0, 0), (0, 0)))
    words = pack_bits(seen, grid.width, grid.word_bits)[None, None, :, :, 0]

    def filled(x: np.ndarray) -> np.ndarray:
        return np.pad(x, (0, -len(x) % SCATTERED))[None, None]

    rows = len(along[0].first)
    bounds = np.searchsorted(row, np.arange(rows + 1)).astype(np.int32)[None, None]
    row, column, pattern = (filled(x.astype(np.int32)) for x in (row, column, pattern))
    tiles = TileList(row, column, pattern, bounds)
    classes = np.tile(np.arange(grid.height, dtype=np.int32), rows)[None, None]
    known = Cover(tiles.pattern > 0, filled(is_full))
    return tiles, Bits(words, classes, grid.word_bits, grid.height, known=known, is_listed=True)


def _candidates(
    boxes: Boxes, along: list[AlongAxis], side: Side, grid: Grid
) -> tuple[np.ndarray, np.ndarray]:
    """The tiles, in order, of the boxes that lie within each row of tiles' reach along all axes."""
    row = np.arange(len(along[0].first))
    box: list[np.ndarray] = []
    for each, edge in zip(along, boxes.edges, strict=True):
        source, own = _runs(each.first.min(1)[row] // edge, each.last.max(1)[row] // edge + 1)
        row = row[source]
        box = [*(x[source] for x in box), own]
    start = boxes.number(box, side.other) * BOX
    source, column = _runs(start // grid.width, ceil_div(start + BOX, grid.width))
    return np.divmod(np.unique(row[source] * grid.columns + column), grid.columns)


def _runs(start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For all numbers in these runs: which run each belongs to, and the number."""
    lengths = np.maximum(stop - start, 0)
    source = np.repeat(np.arange(len(lengths)), lengths)
    return source, np.arange(len(source)) + (stop - np.cumsum(lengths))[source]


def _from(origin: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Each tile's coordinates, counted from its own origin."""
    return np.where(abs(x) == _FAR, x, x - origin[:, None])


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The place of one of each kind of row, and each row's kind."""
    whole = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}")[:, 0]
    _, example, kind = np.unique(whole, return_index=True, return_inverse=True)
    return example, kind
