"""The idle keys under a `score_mod` that may hide some distances, as any table by i - j may.

A search of all scores would take several times as long as the attention. But the `score_mod` needs
only one look at each distance, and as a rule it hides none.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jflash import _masks
from jflash._functions.closures import over_axes
from jflash._functions.distances import goes_by_distance, positions_at
from jflash._functions.hiding import shown_by
from jflash._jax.numbers import INT32_MAX
from jflash._jax.opaque import opaque
from jflash._masks import Mask, function
from jflash._problem.problem import Problem
from jflash._problem.visibility import per_row
from jflash._schedule import partners
from jflash._schedule.conditions import Grid, Range
from jflash._schedule.from_mask import Translator
from jflash._sizes import Side

#: The usual search for a problem's idle keys. It gives booleans, or None if there are none.
Search = Callable[[Problem], jax.Array | None]


class HiddenDistances(NamedTuple):
    """What a `score_mod` hides, if it goes by i - j.

    Attributes:
      problem: The call.
      first: The least i - j, less `query_offset`.
      distance: All i - j from there on, [B or 1, 1, distances].
      shown: Whether the `score_mod` leaves their scores visible, [B or 1, N or 1, distances].
    """

    problem: Problem
    first: int
    distance: jax.Array
    shown: jax.Array

    @classmethod
    def of(cls, problem: Problem) -> "HiddenDistances | None":
        """None unless the problem has such a `score_mod`, which packed sequences share."""
        score_mod = problem.terms.score_mod
        shown = score_mod and shown_by(score_mod)
        if not shown or not goes_by_distance(shown.program.jaxpr):
            return None
        T, S = problem.sizes.lengths
        is_packed = problem.visibility.boundaries is not None
        if is_packed and shown.reads(function.ROW):
            return None
        first = -T if is_packed else -S
        distance = jnp.arange(first, first + T + S, dtype=jnp.int32)[None, None]
        distance += per_row(problem.visibility.query_offset)
        b, n = (
            x if shown.reads(argument) else x[:1, :1]
            for x, argument in [
                (per_row(problem.batch_ids), function.ROW),
                (problem.head_ids[..., None], function.HEAD),
            ]
        )
        at_each = over_axes(lambda fn, *at: fn(*at), 3, shared=1)
        return cls(problem, first, distance, at_each(shown, b, n, *positions_at(opaque(distance))))

    def idle_keys(self, search: Search) -> jax.Array:
        """What `search` gives for the problem."""
        problem = self.problem
        parts = _masks.factors(problem.visibility.mask)
        is_simple = all(x.is_range or _hides_whole_keys(x) for x in parts)
        if problem.kv.is_paged or problem.terms.bias is not None or not is_simple:
            return self._unless_all_are_shown(search)
        idle = ~self._in_reach(_masks.Intersection(tuple(x for x in parts if x.is_range)))[:, 0]
        by_masks = search(self._without_score_mod)
        return idle if by_masks is None else idle | by_masks

    def _in_reach(self, ranges: Mask) -> jax.Array:
        """Which keys have a query within their range whose distance some head shows."""
        T, S = counts = self.problem.sizes.lengths
        visibility = self.problem.visibility
        queries, keys = (visibility.tokens(side, counts, counts[side]) for side in Side)
        reach = Translator(keys, queries, True, Grid(S, T, 1), None, None).whole(ranges)
        assert isinstance(reach, Range)
        surplus = 0 if keys.sequence is None else keys.surplus
        shift = opaque(jnp.asarray(surplus - keys.origin - keys.index - self.first))
        places = Range(reach.lo + shift, reach.hi + shift)
        return partners.any_set(self.shown.any(1)[:, None, None], 0, places)

    def _unless_all_are_shown(self, search: Search) -> jax.Array:
        """Searches with the `score_mod` only if it hides a distance that the mask lets through."""
        left, right = (min(x, INT32_MAX) for x in self.problem.visibility.mask.reach())
        distance = opaque(self.distance)
        is_reached = (-int(right) <= distance) & (distance <= int(left))
        like = jax.eval_shape(lambda: search(self.problem))

        def searched(problem: Problem) -> jax.Array:
            idle = search(problem)
            return jnp.zeros_like(self.shown, shape=like.shape) | (False if idle is None else idle)

        return lax.cond(
            (is_reached & ~self.shown).any(),
            lambda: searched(self.problem),
            lambda: searched(self._without_score_mod),
        )

    @property
    def _without_score_mod(self) -> Problem:
        terms = dataclasses.replace(self.problem.terms, score_mod=None)
        return dataclasses.replace(self.problem, terms=terms)


def _hides_whole_keys(mask: Mask) -> bool:
    """From all heads and queries alike, as padding does."""
    return isinstance(mask, _masks.Booleans) and mask.array.shape[1:3] == (1, 1)
