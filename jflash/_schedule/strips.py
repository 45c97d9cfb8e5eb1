"""Evaluates a mask on a call's scores, a strip at a time, which bounds XLA's temporaries."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jflash._jax.numbers import Numeric
from jflash._masks import Mask
from jflash._problem.problem import Problem
from jflash._problem.visibility import Visibility, per_row
from jflash._schedule.conditions import Grid, Range
from jflash._schedule.from_mask import SCORES_AT_ONCE, Translator
from jflash._sizes import Side

#: A GPU gets this many scores at once, where XLA needs no temporary for each.
FUSED_AT_ONCE = 8 * SCORES_AT_ONCE


class ScoreMatrix:
    """Where the tokens of a call with one batch axis stand. The ids are those of a `Problem`."""

    def __init__(
        self,
        visibility: Visibility,
        counts: tuple[int, int],
        batch_ids: Numeric,
        head_ids: Numeric,
    ) -> None:
        self.tokens = [visibility.tokens(side, counts, counts[side]) for side in Side]
        self.batch_ids = batch_ids
        self.head_ids = head_ids

    @classmethod
    def of(cls, problem: Problem) -> Self:
        return cls(problem.visibility, problem.sizes.lengths, problem.batch_ids, problem.head_ids)

    def range_of(self, mask: Mask, side: Side) -> Range:
        """The partners of each token of this side, under an intersection of ranges."""
        rows = self.tokens[side]
        columns = self.tokens[side.other]
        grid = Grid(rows.count, columns.count, 1)
        found = Translator(rows, columns, side == Side.KEY, grid, None, None).whole(mask)
        assert isinstance(found, Range)
        return found


@dataclasses.dataclass(frozen=True)
class ScoreStrip:
    """A `Strip` with all tokens of one side, and `width` of the others from `start` on."""

    scores: ScoreMatrix
    side: Side
    start: Numeric
    width: int

    def along(self, x: Numeric, side: Side) -> jax.Array:
        x = x if side == self.side else self._slice(jnp.asarray(x), 2)
        return jnp.expand_dims(x, axis_of(side.other))

    def cut(self, x: jax.Array) -> jax.Array:
        return self._slice(x, axis_of(self.side.other))

    def indices(self, side: Side, block: int = 1) -> jax.Array:
        return self.along(self.scores.tokens[side].index // block, side)

    def coordinates(self, by_row: bool, by_head: bool) -> tuple[jax.Array, ...]:
        queries, keys = self.scores.tokens
        b = per_row(self.scores.batch_ids) if queries.sequence is None else queries.sequence
        n = self.scores.head_ids[..., None]
        i = queries.positions(Side.QUERY)
        of_queries = b if by_row else b[:1, :1, :1], n if by_head else n[:1, :1, :1], i
        places = [self.along(x, Side.QUERY) for x in of_queries]
        return *places, self.along(keys.positions(Side.KEY), Side.KEY)

    def sequences(self) -> tuple[jax.Array | None, jax.Array]:
        queries = self.scores.tokens[Side.QUERY]
        return jax.tree.map(
            lambda x: self.along(x, Side.QUERY), (queries.sequence, queries.surplus)
        )

    def in_range(self, mask: Mask) -> jax.Array:
        side = self.side
        lo, hi = (self.along(x, side) for x in self.scores.range_of(mask, side))
        others = jnp.arange(self.scores.tokens[side.other].count, dtype=jnp.int32)[None, None]
        place = self.along(others, side.other)
        return (lo <= place) & (place < hi)

    def _slice(self, x: jax.Array, axis: int) -> jax.Array:
        if x.shape[axis] == 1:
            return x
        return lax.dynamic_slice_in_dim(x, self.start, self.width, axis)


class ChosenStrip(ScoreStrip):
    """The others are any `width` tokens. `start` has their indices, [B or 1, width]."""

    def _slice(self, x: jax.Array, axis: int) -> jax.Array:
        return chosen(x, self.start, axis)


def chosen(x: jax.Array, tokens: jax.Array, axis: int) -> jax.Array:
    """The entries along an axis for `tokens`, which has x's batch axes and one more.

    An axis of size 1 serves all tokens, and stays as it is.
    """
    if x.shape[axis] == 1:
        return x
    others = [i for i in range(tokens.ndim - 1, x.ndim) if i != axis]
    return jnp.take_along_axis(x, jnp.expand_dims(tokens, others), axis, mode="clip")


def axis_of(side: Side) -> int:
    """In [B, N, T, S]."""
    return 2 + side
