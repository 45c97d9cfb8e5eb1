"""Walks along the diagonals of tiles, for a kernel that adds up the scores of equal t - s.

Here t is a query's row and s a key's. Tiles whose first scores have the same t - s lie on one
diagonal, and their sum, element by element, keeps each t - s apart.

The walks are lists, and those of a whole call would grow with the square of its length. So a launch
serves only a *band* of rows of tiles.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._jax.numbers import Numeric, array_module, ceil_div
from jflash._jax.opaque import opaque
from jflash._schedule.conditions import Grid, Range
from jflash._schedule.tile_lists import placed
from jflash._schedule.walks import (
    FULL,
    IRREGULAR,
    MASKED,
    SKIPPED,
    Schedule,
    TileEncoding,
    walks_of,
)

#: The most rows of tiles in a band.
MOST_ROWS = 256
#: Static walks with up to this many steps in all become a constant, which saves XLA 17 launches.
_MOST_STATIC_STEPS = 2**17


class Bands(NamedTuple):
    """A `by_query_on_grid` schedule, cut into bands.

    Attributes:
      schedule: The whole.
      columns: The tiles in a row of tiles.
      rows: Of tiles in a band.
      lowest: The t - s of the lowest diagonal that shapes do not rule out.
      diagonals: How many a band's launch walks.
    """

    schedule: Schedule
    columns: int
    rows: int
    lowest: int
    diagonals: int

    @classmethod
    def of(cls, schedule: Schedule, S: int) -> "Bands":
        height, width = schedule.tile[:2]
        step = math.gcd(height, width)
        columns = ceil_div(S, width)
        all_rows = schedule.walks.count.shape[2]
        rows = ceil_div(all_rows, ceil_div(all_rows, MOST_ROWS))
        lowest = (1 - columns) * width
        highest = (all_rows - 1) * height
        if array_module(schedule.ranges) is np:
            start, stop, *_ = schedule.ranges.edges(Grid(height, width, columns))
            first = np.arange(all_rows)[None, None] * height
            lowest = int(np.where(start < stop, first - (stop - 1) * width, highest).min())
            highest = int(np.where(start < stop, first - start * width, lowest).max())
        span = min(highest - lowest, (rows - 1) * height + (columns - 1) * width)
        return cls(schedule, columns, rows, lowest, span // step + 1)

    @property
    def how_many(self) -> int:
        return ceil_div(self._all_rows, self.rows)

    def walks(self, band: Numeric, counted: Numeric, batch: int, parts: int | None) -> Schedule:
        """A walk for each diagonal of a band, along the tiles that are visible.

        The first half of a walk's words are b * (all rows of tiles) + row, and the second half
        are the columns. An empty walk names tiles that may be visible, so drop its sum.

        Args:
          band: Its number.
          counted: Booleans, [B or 1, 1, queries in whole tiles]. The other queries see nothing.
          batch: B.
          parts: If None, each batch row has its own walks. Otherwise all share the walks of this
            many rows, which take turns with a diagonal's tiles.
        """
        schedule = self.schedule
        height, width = schedule.tile[:2]
        steps = self.rows * max(batch * self.diagonals, self.columns)
        is_small = self.how_many == 1 and steps <= _MOST_STATIC_STEPS
        xp = array_module(band, counted, schedule.walks, schedule.words) if is_small else jnp
        rows = band * self.rows + xp.arange(self.rows, dtype=np.int32)
        origins = self._first(band) + self._step * xp.arange(self.diagonals, dtype=np.int32)

        # Each is [B or 1, N or 1, diagonals, rows of the band].
        first_keys = opaque((rows[None] * height - origins[:, None])[None, None])
        exists = (first_keys % width == 0) & (first_keys >= 0) & (first_keys < self.columns * width)
        columns = xp.where(exists, first_keys // width, 0)
        kinds = xp.take_along_axis(self._kinds(rows, counted).swapaxes(2, 3), columns, 2)
        kinds = xp.where(exists, kinds, SKIPPED)
        first_rows = xp.arange(batch, dtype=np.int32).reshape(-1, 1, 1, 1) * self._all_rows
        members = first_rows + xp.minimum(rows, self._all_rows - 1)[None, None, None]

        lists = list(xp.broadcast_arrays(kinds, members, columns))
        if parts is not None:
            fills = SKIPPED, 0, 0
            lists = [_dealt(x, parts, fill) for x, fill in zip(lists, fills, strict=True)]
        kinds, *words = lists
        order = xp.argsort(kinds, axis=3, stable=True)
        listed = schedule._replace(
            walks=walks_of(kinds, 1),
            words=xp.concatenate([xp.take_along_axis(x, order, 3) for x in words], 3),
            encoding=TileEncoding(None),
        )
        if isinstance(counted, np.ndarray) and counted.all():
            return listed
        xp = array_module(counted, schedule.ranges)
        ranges = Range(*(xp.where(counted, x, 0) for x in schedule.ranges))
        return listed._replace(ranges=ranges, tests_hi=True)

    def by_distance(self, band: Numeric, sums: jax.Array) -> tuple[Numeric, jax.Array]:
        """Adds up the tiles' `toeplitz.diagonal_sums`, [..., diagonals, _], for each t - s.

        Returns:
          The least t - s, and the sums from there on, in the last axis.
        """
        *batch, _, _ = sums.shape
        width = self.schedule.tile.keys
        sums = sums[..., ::-1]
        # Neighbouring diagonals of tiles overlap, by all but one step.
        steps = ceil_div(sums.shape[-1], self._step)
        whole = [(0, 0)] * len(batch)
        sums = jnp.pad(sums, [*whole, (0, 0), (0, -sums.shape[-1] % self._step)])
        parts = enumerate(jnp.split(sums, steps, -1))
        total = sum(jnp.pad(x, [*whole, (i, steps - 1 - i), (0, 0)]) for i, x in parts)
        return self._first(band) - (width - 1), jnp.reshape(total, (*batch, -1))

    def _kinds(self, rows: Numeric, counted: Numeric) -> Numeric:
        """Those of these rows' tiles, [B or 1, N or 1, rows, columns], as their walks tell them."""
        schedule = self.schedule
        xp = array_module(rows)

        def of_rows(x: Numeric) -> Numeric:
            """Zeros for the rows past the last."""
            if xp is np:  # There is only one band.
                return x
            # XLA would take long to fold what follows from a constant.
            x = lax.optimization_barrier(jnp.asarray(x))
            return jnp.take(x, rows, 2, mode="fill", fill_value=0)

        count, masked, irregular = (of_rows(x)[..., None] for x in schedule.walks)
        words = of_rows(schedule.words)
        shape = *words.shape[:3], self.columns
        step = xp.broadcast_to(xp.arange(self.columns, dtype=np.int32), shape)

        def word(place: Numeric) -> Numeric:
            return xp.take_along_axis(words, xp.broadcast_to(place, shape), 3)

        row = xp.broadcast_to(xp.arange(self.rows, dtype=np.int32)[:, None], shape)
        places = tuple(x.reshape(*shape[:2], -1) for x in (row, schedule.encoding.tile(word, step)))
        by_step = xp.where(step < irregular, IRREGULAR, xp.where(step < masked, MASKED, FULL))
        by_step, is_taken = (x.reshape(*shape[:2], -1) for x in (by_step, step < count))
        kinds = placed(xp.full(shape, SKIPPED), places, by_step, is_taken)

        counted = of_rows(counted.reshape(len(counted), 1, -1, schedule.tile.queries))
        kinds = xp.where((kinds == FULL) & ~counted.all(3, keepdims=True), MASKED, kinds)
        return xp.where(counted.any(3, keepdims=True), kinds, SKIPPED)

    def _first(self, band: Numeric) -> Numeric:
        """The t - s of a band's first diagonal."""
        height, width = self.schedule.tile[:2]
        corner = band * self.rows * height - (self.columns - 1) * width
        return array_module(band).maximum(corner, self.lowest).astype(np.int32)

    @property
    def _step(self) -> int:
        """How far t - s moves from one diagonal to the next."""
        return math.gcd(*self.schedule.tile[:2])

    @property
    def _all_rows(self) -> int:
        return int(self.schedule.walks.count.shape[2])


def _dealt(x: Numeric, parts: int, fill: Numeric) -> Numeric:
    """From [B, N, diagonals, rows] to [parts, N, diagonals, places], as one deals out cards."""
    xp = array_module(x)
    x = xp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1)
    x = xp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % parts)), constant_values=fill)
    return xp.moveaxis(x.reshape(*x.shape[:2], -1, parts), 3, 0)
