"""Which queries stand in the rows of each tile, where those are not just one head's next ones.

There are two reasons for that.

- A tile holds queries of only one packed sequence. Its keys then count from that sequence's first,
  so they can come from its pages, and no other sequence's NaN is among them.
- GQA packing fills a tile with the queries of G heads that share their keys, which are then read
  once. Row t * G + g is query t of head g, as in memory. To a kernel, such a pack is one head.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflash._jax.numbers import Numeric, array_module, ceil_div, count_at_most, is_symbolic
from jflash._problem.problem import Problem
from jflash._schedule.conditions import take
from jflash._sizes import Side


class TileRows(NamedTuple):
    """The rows of a tile: `queries` of each of `heads`, and then spare ones up to `height`."""

    heads: int
    queries: int
    height: int

    @property
    def used(self) -> int:
        return self.heads * self.queries


class RowTiles(NamedTuple):
    """The tiles of queries. Each array is [B or 1, tiles].

    Attributes:
      rows: What a tile can hold.
      first: Each tile's first query.
      count: How many it has. Shapes only bound the number of tiles, so the last may have none.
      sequence: The packed sequence that they belong to, or -1 for padding. None without sequences.
    """

    rows: TileRows
    first: Numeric
    count: Numeric
    sequence: Numeric | None = None

    @classmethod
    def of(cls, problem: Problem, rows: TileRows) -> "RowTiles":
        T = problem.sizes.T
        visibility = problem.visibility
        if visibility.boundaries is None:
            first = np.arange(0, T, rows.queries, dtype=np.int32)[None]
            return cls(rows, first, np.minimum(T - first, rows.queries))
        if visibility.has_single_queries:
            first = np.arange(T, dtype=np.int32)[None]
            return cls(rows, first, np.ones_like(first), first)
        return cls._of_packed(visibility.sorted_boundaries(Side.QUERY, T), T, rows)

    @classmethod
    def _of_packed(cls, boundaries: jax.Array, T: int, rows: TileRows) -> "RowTiles":
        """Padding, before the first sequence or after the last, needs results and so tiles too."""
        ends = jnp.pad(boundaries, ((0, 0), (1, 1)), constant_values=((0, 0), (0, T)))
        runs = ends.shape[1] - 1
        most = T if is_symbolic(runs) else min(T, (T + runs * (rows.queries - 1)) // rows.queries)
        tiles = ceil_div(jnp.diff(ends, axis=1), rows.queries)
        before = jnp.cumsum(tiles, axis=1, dtype=jnp.int32) - tiles
        tile = np.arange(most, dtype=np.int32)
        run = count_at_most(before, tile) - 1

        def at(x: jax.Array) -> jax.Array:
            return jnp.take_along_axis(x, run, axis=1, mode="clip")

        first = jnp.minimum(at(ends) + jnp.minimum(tile[None] - at(before), T) * rows.queries, T)
        count = jnp.clip(at(ends[:, 1:]) - first, 0, rows.queries)
        return cls(rows, first, count, jnp.where(run < runs - 1, run - 1, -1))

    @property
    def tiles(self) -> int:
        return self.first.shape[1]

    def spread(self, x: Numeric) -> Numeric:
        """[B or 1, N or 1, T or 1] as [B or 1, packs or 1, tiles * height].

        A row without a query repeats the tile's last one, which keeps full tiles full.
        """
        xp = array_module(x, self.first)
        heads, _, height = self.rows
        _, N, T = x.shape
        query, head = np.divmod(np.arange(height, dtype=np.int32), heads)
        token = self.first[..., None] + xp.minimum(query[None, None], self.count[..., None] - 1)
        index = token.clip(0, T - 1)
        if N > 1:
            x = x.reshape(len(x), N // heads, heads * T)
            index = index + head[None, None] * T
        return take(x, index.reshape(len(index), 1, -1))

    def collect(self, x: jax.Array, T: int) -> jax.Array:
        """The inverse of `spread`, for an array with all packs."""
        heads, _, height = self.rows
        rows = (
            self.places(T, height, heads)[:, None] + np.arange(heads, dtype=np.int32)[None, :, None]
        )
        return take(x, rows.reshape(len(rows), 1, -1)).reshape(len(x), -1, T)

    def places(self, T: int, tile_stride: int, query_stride: int) -> Numeric:
        """For each query, [B or 1, T]: its tile and its place in that, times these strides."""
        token = np.arange(T, dtype=np.int32)
        tile: Numeric
        if isinstance(self.first, np.ndarray):
            tile = np.searchsorted(self.first[0], token, "right").astype(np.int32)[None] - 1
        else:
            tile = count_at_most(self.first, token) - 1
        return tile * tile_stride + (token[None] - take(self.first, tile)) * query_stride

    def of_sequence(self, x: Numeric) -> Numeric:
        """From [B or 1, sequences], the value of each tile's sequence. Padding gets 0."""
        assert self.sequence is not None
        if isinstance(self.sequence, np.ndarray):
            return x
        return jnp.where(self.sequence < 0, 0, take(jnp.pad(x, ((0, 0), (0, 1))), self.sequence))
