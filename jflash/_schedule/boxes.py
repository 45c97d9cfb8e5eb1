"""An order of a grid's tokens in which each tile is a box, and so has few neighbours.

In row-major order, 128 tokens are a line, whose windows reach far more keys than a square's do.
The order here goes through the residue classes of a dilation, then through each one's boxes, then
through a box's two halves, and then through a half's tokens. A tile of 128 is a box, and one of 64
is a half. Zeros fill up the boxes at the grid's edges.

The keys' boxes may be shifted against the queries'. With boxes of 16 and a window of 13, a box of
queries sees 28 keys along an axis. Those lie in three boxes, or if these are shifted, in two.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jflash._jax.numbers import Numeric, array_module, ceil_div
from jflash._masks.neighborhood import GridAxis
from jflash._sizes import Side

#: The tokens in a box.
BOX = 128
#: Moving a token's arrays there and back takes as long as about this many scores.
_MOVE = 400
#: How much longer a score takes in a tile that is not full.
_MASKING = 0.15
#: The queries and keys in a tile of a backward kernel, and what a score costs there.
_BACKWARD_TILE = 64, 128
_BACKWARD_SCORE = 2.5


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Boxes:
    """The order of both sides' tokens.

    Attributes:
      axes: The grid's.
      edges: A box's length along each axis, within a residue class.
      halved: The axis along which it has two halves.
      shifts: Along each axis, how far before the grid the keys' first box starts.
    """

    axes: tuple[GridAxis, ...]
    edges: tuple[int, ...]
    halved: int
    shifts: tuple[int, ...]

    def counts(self, side: Side) -> list[int]:
        """How many boxes a residue class has along each axis."""
        each = zip(self.axes, self._shifts(side), self.edges, strict=True)
        return [ceil_div(ceil_div(x.length, x.dilation) + shift, edge) for x, shift, edge in each]

    def tokens(self, side: Side) -> int:
        """With the zeros."""
        return math.prod(self._filled(side))

    def arranged(self, x: Numeric, side: Side, axis: int, filler: Any = 0) -> Numeric:
        """From row-major tokens along this axis. XLA makes it one copy."""
        xp = array_module(x)
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        x = x.reshape(*before, *(each.length for each in self.axes), *after)
        margins = [(0, 0)] * len(before) + self._margins(side) + [(0, 0)] * len(after)
        x = xp.pad(x, margins, constant_values=filler)
        x = x.reshape(*before, *self._digits(side), *after)
        return x.transpose(self._order(axis, x.ndim)).reshape(*before, -1, *after)

    def restored(self, x: jax.Array, side: Side, axis: int) -> jax.Array:
        """The inverse of `arranged`."""
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        shape = *before, *self._digits(side), *after
        order = self._order(axis, len(shape))
        x = x.reshape([shape[i] for i in order]).transpose(np.argsort(order).tolist())
        x = x.reshape(*before, *self._filled(side), *after)
        each = zip(self._margins(side), self.axes, strict=True)
        kept = [slice(start, start + own.length) for (start, _), own in each]
        return x[*[slice(None)] * axis, *kept].reshape(*before, -1, *after)

    def places(self, side: Side) -> np.ndarray:
        """Each token's index in row-major order, or -1 for a zero."""
        count = math.prod(x.length for x in self.axes)
        return self.arranged(np.arange(count, dtype=np.int32), side, 0, filler=-1)

    def unrolled(self, index: int, coordinate: np.ndarray, side: Side) -> np.ndarray:
        """A coordinate along an axis whose residue classes lie end to end, each in whole boxes."""
        place, residue = np.divmod(coordinate, self.axes[index].dilation)
        length = self.counts(side)[index] * self.edges[index]
        return residue * length + place + self._shifts(side)[index]

    def number(self, box: list[np.ndarray], side: Side) -> np.ndarray:
        """A box's place in the order, from its places along the `unrolled` axes."""
        counts = self.counts(side)
        residues, places = zip(*map(np.divmod, box, counts), strict=True)
        return np.ravel_multi_index(residues + places, [x.dilation for x in self.axes] + counts)

    def _shifts(self, side: Side) -> tuple[int, ...]:
        return self.shifts if side == Side.KEY else (0,) * len(self.axes)

    def _filled(self, side: Side) -> list[int]:
        each = zip(self.counts(side), self.edges, self.axes, strict=True)
        return [count * edge * x.dilation for count, edge, x in each]

    def _margins(self, side: Side) -> list[tuple[int, int]]:
        each = zip(self.axes, self._shifts(side), self._filled(side), strict=True)
        return [(n * x.dilation, filled - n * x.dilation - x.length) for x, n, filled in each]

    def _digits(self, side: Side) -> Iterator[int]:
        """Each axis splits into the box, the half, the place in that, and the residue."""
        for index, count in enumerate(self.counts(side)):
            halves = 1 + (index == self.halved)
            yield from (count, halves, self.edges[index] // halves, self.axes[index].dilation)

    def _order(self, axis: int, rank: int) -> list[int]:
        """Of all axes of an array whose `_digits` start at this one."""
        digits = [axis + 4 * i + kind for kind in (3, 0, 1, 2) for i in range(len(self.axes))]
        return [*range(axis), *digits, *range(axis + len(digits), rank)]

    def cost(self, tile: tuple[int, int]) -> float:
        """Of a pass with tiles of this many queries and keys, in scores."""
        queries, keys = (_edges_of_tile(self.edges, self.halved, size) for size in tile)
        along = map(_visited, self.axes, queries, keys, self.shifts)
        visited, full = map(math.prod, zip(*along, strict=True))
        return visited + _MASKING * (visited - full) + _MOVE * sum(map(self.tokens, Side))


@functools.lru_cache(maxsize=256)
def choose(axes: tuple[GridAxis, ...], tile: tuple[int, int], is_training: bool) -> Boxes | None:
    """The best boxes for a forward kernel with these tiles, or None if row-major order is better.

    Both passes of training get the same ones, so that XLA can share their copies. To time other
    boxes, replace this function.
    """

    def cost(boxes: Boxes) -> float:
        return boxes.cost(tile) + is_training * _BACKWARD_SCORE * boxes.cost(_BACKWARD_TILE)

    best = min(_options(axes, tile), key=cost)
    return best if cost(best) < _row_major(axes) * (1 + is_training * _BACKWARD_SCORE) else None


def _options(axes: tuple[GridAxis, ...], tile: tuple[int, int]) -> Iterator[Boxes]:
    """Each shape of box and of half, with and without the best shift along each axis."""
    powers = [2**i for i in range(BOX.bit_length())]
    for edges in itertools.product(powers, repeat=len(axes)):
        for halved in (i for i, edge in enumerate(edges) if edge > 1 and math.prod(edges) == BOX):
            queries, keys = (_edges_of_tile(edges, halved, size) for size in tile)
            each = ({0, _best_shift(*x)} for x in zip(axes, queries, keys, strict=True))
            for shifts in itertools.product(*map(sorted, each)):
                yield Boxes(axes, edges, halved, shifts)


def _edges_of_tile(edges: tuple[int, ...], halved: int, tokens: int) -> list[int]:
    return [edge // 2 if i == halved and tokens < BOX else edge for i, edge in enumerate(edges)]


def _best_shift(axis: GridAxis, queries: int, keys: int) -> int:
    return min(range(keys), key=lambda shift: _visited(axis, queries, keys, shift)[0])


@functools.lru_cache(maxsize=4096)
def _visited(axis: GridAxis, queries: int, keys: int, shift: int) -> tuple[int, int]:
    """The pairs of coordinates in the visited tiles, and in the full ones, for these edges."""
    one_class = GridAxis(ceil_div(axis.length, axis.dilation), axis.size, 1, 1)
    starts = np.arange(0, one_class.length, queries)
    lasts = np.minimum(starts + queries, one_class.length) - 1
    earliest, latest = (one_class.partners(x, Side.QUERY)[0] + shift for x in (starts, lasts))
    visited = ceil_div(latest + axis.size, keys) - earliest // keys
    full = np.maximum((earliest + axis.size) // keys - ceil_div(latest, keys), 0)
    pairs = queries * keys * axis.dilation
    return int(visited.sum()) * pairs, int(full.sum()) * pairs


def _row_major(axes: tuple[GridAxis, ...]) -> float:
    """About how many scores a pass visits without boxes."""
    keys = 1.0
    for axis in axes:
        edge = BOX / axis.stride
        reached = (axis.size - 1) * axis.dilation + 2 * edge
        keys *= axis.size if edge <= 1 else min(reached, axis.length)
    return (1 + _MASKING) * keys * math.prod(axis.length for axis in axes)
