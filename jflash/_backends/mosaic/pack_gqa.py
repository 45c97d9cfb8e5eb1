"""Fills a tile's rows with the few queries of several heads that share their keys.

The kernel then sees each pack of heads as one head, whose row t * G + g is query t of member g.
"""

import dataclasses
from typing import Any, NamedTuple

import jax

from jflash._backends.gpu import tables
from jflash._backends.gpu.score_mod import KEY
from jflash._jax.numbers import Numeric, array_module
from jflash._problem.problem import Problem
from jflash._schedule.conditions import Bits, Range, SameId
from jflash._schedule.walks import Schedule, TileShape, by_query

_MOST_ROWS = 128
#: With fewer keys for each query, moving the queries and outputs costs more than packing saves.
_KEYS_A_QUERY = 8
#: A bias may always grow to this many elements.
_SMALL_BIAS = 2**20


class Packing(NamedTuple):
    """How a problem's queries fill a tile.

    Attributes:
      heads: In a pack.
      queries: Of each head.
    """

    heads: int
    queries: int

    @classmethod
    def of(cls, problem: Problem) -> "Packing | None":
        """None unless the queries are few. Heads that differ along the keys stay apart."""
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

    def problem(self, problem: Problem) -> Problem:
        """With a bias that differs along the keys as the packs' matrices, if it must be one."""
        bias = problem.terms.bias
        if not self._needs_matrices(bias):
            return problem
        return dataclasses.replace(
            problem, terms=problem.terms.with_arrays({"bias": self._packed(bias)})
        )

    def table(self, x: Numeric, height: int) -> Numeric:
        """[B, N or 1, T or 1] as [B, packs or 1, height]."""
        x = self._packed(x)
        return array_module(x).pad(x, ((0, 0), (0, 0), (0, height - self.rows)), "edge")

    def by_head(self, x: jax.Array) -> jax.Array:
        """The inverse of `table`."""
        x = x[..., : self.rows].reshape(len(x), -1, self.queries, self.heads)
        return x.swapaxes(2, 3).reshape(len(x), -1, self.queries)

    def schedule(self, problem: Problem, tile: TileShape) -> Schedule:
        def packed(test: Any) -> Any:
            fields = {Range: ("lo", "hi"), SameId: ("rows", "scattered"), Bits: ("classes",)}
            tables = {x: self.table(getattr(test, x), tile.queries) for x in fields[type(test)]}
            return (
                dataclasses.replace(test, **tables)
                if isinstance(test, Bits)
                else test._replace(**tables)
            )

        schedule = by_query(problem, tile._replace(queries=self.queries))
        ranges, rest = jax.tree.map(
            packed,
            (schedule.ranges, schedule.rest),
            is_leaf=lambda x: isinstance(x, Range | SameId | Bits),
        )
        return schedule._replace(tile=tile, ranges=ranges, rest=rest)

    def _needs_matrices(self, bias: Any) -> bool:
        differs = bias is not None and bias.shape[3] > 1 and bias.shape[1:3] != (1, 1)
        return differs and self.heads > 1

    def _has_room_for_bias(self, problem: Problem) -> bool:
        """Packing repeats a bias. As float32, it may grow to half the size of the cache."""
        bias = problem.terms.bias
        if not self._needs_matrices(bias):
            return True
        room = max(bias.size, (problem.key.size + problem.value.size) // 4, _SMALL_BIAS)
        return jax.eval_shape(self._packed, bias).size <= room

    def _packed(self, x: Numeric) -> Numeric:
        B, N, _, *rest = x.shape
        x = array_module(x).broadcast_to(x, (B, max(N, self.heads), self.queries, *rest))
        x = x.reshape(B, -1, self.heads, self.queries, *rest).swapaxes(2, 3)
        return x.reshape(B, -1, self.rows, *rest)


def _has_key_tables_by_head(problem: Problem) -> bool:
    names = [x.name for x in tables.of(problem.terms) if x.kind == KEY and x.name != "bias"]
    if not names:
        return False
    values = jax.eval_shape(lambda x: tables.values(x, 0, problem.sizes[1:3]), problem)
    return any(values[name].shape[1] > 1 for name in names)
