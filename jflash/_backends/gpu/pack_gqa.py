"""GQA packing: how many heads of a group share a tile, so that they read their keys once.

In decoding, a head has too few queries for a tile, and each head of a group would read the same
cache again. Packed sequences may be decoding too. `RowTiles` lays the packs' rows out.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jflash._backends.gpu import tables
from jflash._backends.gpu.score_mod import KEY
from jflash._problem.problem import Problem
from jflash._schedule.row_tiles import TileRows
from jflash._sizes import Side

MOST_ROWS = 128
#: With fewer keys for each query, moving the queries and outputs costs more than packing saves.
_KEYS_A_QUERY = 8
#: A bias may always grow to this many elements.
_SMALL_BIAS = 2**20
#: The share of a tile's rows that must hold queries, where sequences may be long.
_FILLED = 15 / 16


class PackGqa(NamedTuple):
    """How all queries of a batch row, or of a sequence, fill one tile.

    Attributes:
      heads: In a pack. It divides the number of query heads that share a key/value head.
      queries: Of each head.
    """

    heads: int
    queries: int

    @classmethod
    def of(cls, problem: Problem, most_rows: int = MOST_ROWS) -> "PackGqa | None":
        """The largest pack that serves, or None unless the queries are known to be few."""
        _, T, S, *_ = problem.sizes
        visibility = problem.visibility
        if visibility.has_single_queries:
            T = 1
        elif visibility.boundaries is not None:
            heads = _sizes_of_packs(problem, most_rows)[0]
            return cls(heads, T) if heads * T <= most_rows // 2 else None
        elif min(most_rows // 2, S // _KEYS_A_QUERY) < T:
            return None
        packs = (cls(heads, T) for heads in _sizes_of_packs(problem, most_rows // T))
        return next(pack for pack in packs if pack._has_room_for_bias(problem))

    @property
    def rows(self) -> int:
        return self.heads * self.queries

    def with_packed_bias(self, problem: Problem) -> Problem:
        """A bias that differs along the keys and among a pack's rows gets those rows."""
        bias = problem.terms.bias
        if not self._must_pack(bias):
            return problem
        return dataclasses.replace(
            problem, terms=problem.terms.with_arrays({"bias": self._packed(bias)})
        )

    def _must_pack(self, bias: jax.Array | None) -> bool:
        differs = bias is not None and bias.shape[3] > 1 and bias.shape[1:3] != (1, 1)
        return differs and self.heads > 1

    def _has_room_for_bias(self, problem: Problem) -> bool:
        """Packing repeats a bias. As float32, it may grow to half the size of the cache."""
        bias = problem.terms.bias
        if not self._must_pack(bias):
            return True
        stored = sum(x.size for x in jax.tree.leaves((problem.key, problem.value)))
        room = max(bias.size, stored // 4, _SMALL_BIAS)
        return jax.eval_shape(self._packed, bias).size <= room

    def _packed(self, bias: jax.Array) -> jax.Array:
        """[B, N or 1, T or 1, S] as [B, packs or 1, rows, S]."""
        B, N, _, S = bias.shape
        bias = jnp.broadcast_to(bias, (B, max(N, self.heads), self.queries, S))
        bias = bias.reshape(B, -1, self.heads, self.queries, S).swapaxes(2, 3)
        return bias.reshape(B, -1, self.rows, S)


def tile_rows(problem: Problem, pack: PackGqa | None, height: int) -> TileRows:
    """For tiles of this height. `pack` is the problem's own."""
    if pack is not None:
        return TileRows(*pack, height)
    heads = 1
    if problem.visibility.boundaries is not None:
        sizes = _sizes_of_packs(problem, height)
        heads = next(size for size in sizes if height // size * size >= _FILLED * height)
    return TileRows(heads, height // heads, height)


def _sizes_of_packs(problem: Problem, most: int) -> list[int]:
    """The numbers of heads that a pack can have, the largest first.

    A tile's rows share whatever is given for each key. So where that differs between the heads, a
    pack has only one.
    """
    *_, N, K, _, _ = problem.sizes
    if problem.visibility.varies_in_groups(K) or _has_key_tables_by_head(problem):
        return [1]
    return [heads for heads in range(most, 0, -1) if N // K % heads == 0]


def _has_key_tables_by_head(problem: Problem) -> bool:
    names = [x.name for x in tables.of(problem.terms) if x.kind == KEY and x.name != "bias"]
    if not names:
        return False
    values = jax.eval_shape(lambda x: tables.values(x, Side.QUERY, problem.sizes.lengths), problem)
    return any(values[name].shape[1] > 1 for name in names)
