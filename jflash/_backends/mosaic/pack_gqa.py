"""GQA packing: fills a tile's rows with the few queries of several heads that share their keys.

In decoding, a head has too few queries for a tile, and each head of a group would read the same
cache again. So the kernel sees a pack of G heads as one head, whose row t * G + g is query t of
the pack's head g. That is their order in memory, so one TMA box gathers them.
"""

import dataclasses
from typing import NamedTuple

import jax

from jflash._backends.gpu import tables
from jflash._backends.gpu.score_mod import KEY
from jflash._jax.numbers import Numeric, array_module
from jflash._problem.problem import Problem
from jflash._schedule.conditions import Bits, Range, SameId
from jflash._schedule.walks import Schedule, TileShape, by_query
from jflash._sizes import Side

_MOST_ROWS = 128
#: With fewer keys for each query, moving the queries and outputs costs more than packing saves.
_KEYS_A_QUERY = 8
#: A bias may always grow to this many elements.
_SMALL_BIAS = 2**20


class PackGqa(NamedTuple):
    """How the queries of a group's heads fill a tile.

    Attributes:
      heads: In a pack. It divides the number of query heads that share a key/value head.
      queries: Of each head.
    """

    heads: int
    queries: int

    @classmethod
    def of(cls, problem: Problem) -> "PackGqa | None":
        """The largest pack that serves, or None unless the queries are few.

        A tile's rows share whatever is given for each key. So where that differs between the
        heads, a pack has only one.
        """
        _, T, S, N, K, *_ = problem.sizes
        if min(_MOST_ROWS // 2, S // _KEYS_A_QUERY) < T:
            return None
        if problem.visibility.varies()[1] or _has_key_tables_by_head(problem):
            return cls(1, T)
        packs = (cls(x, T) for x in range(_MOST_ROWS // T, 0, -1) if N // K % x == 0)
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

    def pack_table(self, x: Numeric, height: int) -> Numeric:
        """[B, N or 1, T or 1] as [B, packs or 1, height]."""
        x = self._packed(x)
        return array_module(x).pad(x, ((0, 0), (0, 0), (0, height - self.rows)), "edge")

    def unpack_table(self, x: jax.Array) -> jax.Array:
        """[B, packs, height] as [B, N, T]."""
        x = x[..., : self.rows].reshape(len(x), -1, self.queries, self.heads)
        return x.swapaxes(2, 3).reshape(len(x), -1, self.queries)

    def schedule(self, problem: Problem, tile: TileShape) -> Schedule:
        """That of one head, with the mask's values for each query repeated for a pack's rows."""

        def packed(test: Range | SameId | Bits) -> Range | SameId | Bits:
            per_query = {Range: ("lo", "hi"), SameId: ("rows", "scattered"), Bits: ("classes",)}
            fields = {
                name: self.pack_table(getattr(test, name), tile.queries)
                for name in per_query[type(test)]
            }
            if isinstance(test, Bits):
                return dataclasses.replace(test, **fields)
            return test._replace(**fields)

        schedule = by_query(problem, tile._replace(queries=self.queries))
        ranges, rest = jax.tree.map(
            packed,
            (schedule.ranges, schedule.rest),
            is_leaf=lambda x: isinstance(x, Range | SameId | Bits),
        )
        return schedule._replace(tile=tile, ranges=ranges, rest=rest)

    def _must_pack(self, bias: jax.Array | None) -> bool:
        differs = bias is not None and bias.shape[3] > 1 and bias.shape[1:3] != (1, 1)
        return differs and self.heads > 1

    def _has_room_for_bias(self, problem: Problem) -> bool:
        """Packing repeats a bias. As float32, it may grow to half the size of the cache."""
        bias = problem.terms.bias
        if not self._must_pack(bias):
            return True
        room = max(bias.size, (problem.key.size + problem.value.size) // 4, _SMALL_BIAS)
        return jax.eval_shape(self._packed, bias).size <= room

    def _packed(self, x: Numeric) -> Numeric:
        """[B, N or 1, T or 1, ...] as [B, packs or 1, rows, ...]."""
        B, N, _, *rest = x.shape
        x = array_module(x).broadcast_to(x, (B, max(N, self.heads), self.queries, *rest))
        x = x.reshape(B, -1, self.heads, self.queries, *rest).swapaxes(2, 3)
        return x.reshape(B, -1, self.rows, *rest)


def _has_key_tables_by_head(problem: Problem) -> bool:
    names = [x.name for x in tables.of(problem.terms) if x.kind == KEY and x.name != "bias"]
    if not names:
        return False
    values = jax.eval_shape(lambda x: tables.values(x, Side.QUERY, problem.sizes.lengths), problem)
    return any(values[name].shape[1] > 1 for name in names)
