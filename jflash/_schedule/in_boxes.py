"""The mask of a call whose tokens stand in `Boxes`, and which calls can have that order."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _masks
from jflash._masks import Mask
from jflash._masks.function import KEY, QUERY
from jflash._masks.neighborhood import GridAxis
from jflash._masks.rules import Strip
from jflash._problem.problem import Problem
from jflash._problem.visibility import per_row
from jflash._schedule.boxes import BOX, Boxes
from jflash._sizes import Side


@dataclasses.dataclass(frozen=True, repr=False)
class InBoxes(Mask):
    """A whole call's mask. Its idle tokens hold zeros already, so nothing searches for them.

    Attributes:
      boxes: The order, and with it the neighbourhood.
      rest: The mask's other factors and the call's lengths, in that order.
    """

    boxes: Boxes
    rest: tuple[Mask, ...] = ()

    @classmethod
    def of(cls, problem: Problem, boxes: Boxes) -> Self:
        """For a problem that has `movable_axes`."""
        return cls(boxes, tuple(_moved(problem, boxes)))

    def axes(self) -> Self:
        return type(self)(self.boxes, tuple(part.axes() for part in self.rest))

    def sees(self, strip: Strip) -> jax.Array:
        i, j = (strip.along(self.boxes.places(side)[None, None], side) for side in Side)
        along = [x.joins(x.coordinate(i), x.coordinate(j)) for x in self.boxes.axes]
        others = [part.sees(strip) for part in self.rest]
        return functools.reduce(operator.and_, along + others, (i >= 0) & (j >= 0))

    def places(self, side: Side) -> np.ndarray:
        return self.boxes.places(side).clip(0)

    def grain(self) -> tuple[int, int]:
        return BOX, BOX


def movable_axes(problem: Problem) -> tuple[GridAxis, ...] | None:
    """The axes of a problem's neighbourhood, if all else can follow its tokens into boxes."""
    visibility, terms = problem.visibility, problem.terms
    parts = _masks.factors(visibility.mask)
    found = [part for part in parts if isinstance(part, _masks.Neighborhood)]
    if len(found) != 1 or found[0].is_one_run or sum(map(_is_by_token, parts)) != len(parts) - 1:
        return None
    offsets = visibility.query_offset, visibility.key_offset
    is_whole_grid = (
        problem.sizes.lengths == (found[0].tokens,) * 2
        and visibility.boundaries is None
        and all(isinstance(x, int) and x == 0 for x in offsets)
    )
    # A table along the diagonals takes a tile's positions to be consecutive.
    score_mod = terms.score_mod
    reads_pairs = score_mod is not None and all(score_mod.reads(1 + x) for x in (QUERY, KEY))
    must_stay = problem.batch_invariant or problem.kv.is_latent or problem.is_quantised
    if not is_whole_grid or must_stay or reads_pairs or terms.has_matrix_bias:
        return None
    return found[0].grid_axes()


def for_idle_search(problem: Problem, side: Side) -> Problem:
    """For one that has `movable_axes`: a problem with the same idle tokens on this side.

    Beside a neighbourhood, ids or a mask of keys would make the search look at every score.
    """
    visibility = problem.visibility
    parts = _masks.factors(visibility.mask)
    (neighborhood,) = (x for x in parts if isinstance(x, _masks.Neighborhood))
    others = [x for x in parts if x is not neighborhood]
    query_lengths, key_lengths = lengths = visibility.lengths
    arrays = [x.array for x in others if isinstance(x, _masks.Booleans)]
    of_keys = [x for x in arrays if x.shape[3] > 1]
    is_symmetric = all(isinstance(x, _masks.Segments) and x.key_ids is None for x in others)
    if is_symmetric and query_lengths is key_lengths is None and not problem.terms.may_hide:
        mask = _masks.Intersection(tuple(others))  # A token that has an id sees itself.
    elif side == Side.QUERY and of_keys and len(arrays) == len(others):
        if key_lengths is not None:
            key = jnp.arange(neighborhood.tokens, dtype=jnp.int32)[None, None]
            of_keys.append((key < per_row(key_lengths))[:, :, None])
        sees_any = _any_in_window(functools.reduce(operator.and_, of_keys), neighborhood)
        of_queries = [sees_any, *(x for x in arrays if x.shape[3] == 1)]
        mask = _masks.Intersection(tuple(map(_masks.Booleans, of_queries)))
        lengths = query_lengths, None
    else:
        return problem
    visibility = dataclasses.replace(visibility, mask=mask, lengths=lengths)
    return dataclasses.replace(problem, visibility=visibility)


def _any_in_window(of_keys: jax.Array, neighborhood: _masks.Neighborhood) -> jax.Array:
    """From booleans [B, N, 1, S], whether each query's window holds a True, [B, N, T, 1]."""
    found = of_keys.reshape(*of_keys.shape[:2], *neighborhood.shape)
    for place, axis in enumerate(neighborhood.grid_axes(), 2):
        size, dilation = ([x if i == place else 1 for i in range(found.ndim)] for x in axis[1:3])
        by_start = lax.reduce_window(found, False, lax.bitwise_or, size, window_dilation=dilation)
        first, _ = axis.partners(np.arange(axis.length, dtype=np.int32), Side.QUERY)
        found = jnp.take(by_start, first, place, mode="clip")
    return found.reshape(*found.shape[:2], -1, 1)


def _is_by_token(mask: Mask) -> bool:
    is_one_sided = isinstance(mask, _masks.Booleans) and 1 in mask.array.shape[2:]
    return is_one_sided or isinstance(mask, _masks.Segments)


def _moved(problem: Problem, boxes: Boxes) -> Iterator[Mask]:
    visibility = problem.visibility
    for part in _masks.factors(visibility.mask):
        if isinstance(part, _masks.Segments):
            ids = part.as_int32(ranked=False)
            yield _masks.Segments(*(boxes.arranged(ids[side], side, 1, -1) for side in Side))
        elif isinstance(part, _masks.Booleans):
            yield _masks.Booleans(moved_vector(part.array, boxes))
    for side, length in zip(Side, visibility.lengths, strict=True):
        if length is not None:
            is_there = jnp.asarray(boxes.places(side))[None, None] < per_row(length)
            yield _masks.Booleans(jnp.expand_dims(is_there, 2 + side.other))


def moved_vector(x: jax.Array, boxes: Boxes) -> jax.Array:
    """For [B, N, T or 1, S or 1]."""
    for side in Side:
        x = x if x.shape[2 + side] == 1 else boxes.arranged(x, side, 2 + side)
    return x
