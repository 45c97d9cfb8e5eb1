"""`RowTiles` inside a kernel: which queries a tile holds."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.mosaic.tile import Ref, share_of
from jflash._jax.numbers import Numeric
from jflash._schedule.row_tiles import RowTiles, TileRows


class TileQueries(NamedTuple):
    """The first query of a tile, and how many it has."""

    first: Numeric
    number: Numeric


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QueryRows:
    """An operand.

    Attributes:
      words: [B or 1, tiles, 2]. Each tile's `TileQueries`, or None if all but the last are full.
      rows: What a tile can hold.
      T: The number of queries.
    """

    words: Ref | None
    rows: TileRows = dataclasses.field(metadata={"static": True})
    T: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, row_tiles: RowTiles, T: int) -> "QueryRows":
        is_regular = isinstance(row_tiles.first, np.ndarray)
        words = None if is_regular else jnp.stack([row_tiles.first, row_tiles.count], -1)
        return cls(words, row_tiles.rows, T)

    def queries_of(self, batch: Numeric, tile: Numeric) -> TileQueries:
        if self.words is None:
            first = tile * self.rows.queries
            return TileQueries(first, lax.min(self.T - first, np.int32(self.rows.queries)))
        own = share_of(self.words, batch, tile)
        return TileQueries(own[0], own[1])

    def places(
        self, batch: Numeric, pack: Numeric, queries: TileQueries, rows: jax.Array, packs: int
    ) -> jax.Array:
        """Where these rows of a tile stand among all B * T * N, or -1 if they hold no query."""
        heads = self.rows.heads
        query = lax.div(rows, np.int32(heads))
        token = batch * self.T + queries.first + query
        places = (token * packs + pack) * heads + (rows - query * heads)
        return jnp.where(query < queries.number, places, -1)
