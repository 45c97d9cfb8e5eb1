"""Makes a problem of a run of a call's queries, for devices that share them.

`jflash._jax` cuts the arrays whose axes are named for the queries. The rest is cut here.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jflash import _masks
from jflash._jax.kernel_call import Cut
from jflash._jax.named import QueryRun
from jflash._jax.numbers import Numeric, as_int32, ceil_div, round_up, saturating_add
from jflash._jax.opaque import opaque
from jflash._masks import Mask
from jflash._problem.problem import Problem


def cut_of(problem: Problem) -> Cut | None:
    """None where a run of the queries is no problem of its own.

    Packed sequences and trees of drafts align their last query with their last key. The blocks of
    a block-sparse matrix do not lie in order.
    """
    visibility = problem.visibility
    if visibility.boundaries is not None:
        return None
    for part in _masks.atoms(visibility.mask):
        if part.parents_of_drafts() is not None or not part.lies_in_order:
            return None
    return functools.partial(_for_run, problem.sizes.T)


def _for_run(T: int, run: QueryRun, problem: Problem) -> Problem:
    """For a call of T queries. Its gradients are left unrounded."""
    whole = problem.visibility
    queries = _TokenRange(run.position, run.size, T)
    ones = (1,) * len(problem.batch_shape)

    def cut(part: Mask) -> Mask:
        grain = part.grain()
        if grain is None or run.alignment % grain[0]:
            return part.at_step(queries)
        S = round_up(problem.sizes.S, grain[1])
        return part.in_chunks(queries, _TokenRange(0, S, S))

    offset = opaque(as_int32(whole.query_offset))
    length, key_length = whole.lengths
    if length is not None:
        length = opaque(as_int32(length)).clip(0, T)
        length = opaque(length.reshape(length.shape or ones) - run.position).clip(0, run.size)
    visibility = dataclasses.replace(
        whole,
        mask=_masks.map_atoms(cut, whole.mask),
        query_offset=saturating_add(offset.reshape(offset.shape or ones), run.position),
        lengths=(length, key_length),
    )
    spoiled = problem.spoiled
    if spoiled is not None and queries.covers(spoiled.queries, -1):
        spoiled = dataclasses.replace(spoiled, queries=queries.of(spoiled.queries, -1))
    return dataclasses.replace(problem, visibility=visibility, spoiled=spoiled, is_unrounded=True)


class _TokenRange(NamedTuple):
    """`size` of `total` tokens. A mask takes them as a `RingChunk` or as a `DecodingStep`."""

    position: Numeric
    size: int
    total: int

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.position, self.size, x.ndim + axis)

    def covers(self, x: Any, axis: int, block: int = 1) -> bool:
        return x.shape[axis] == ceil_div(self.total, block)

    def rows(self, x: Any, axes: int, axis: int, block: int = 1) -> jax.Array:
        if block == 1:
            return self.of(x, axis)
        index = self.position + jnp.arange(self.size, dtype=jnp.int32)
        return jnp.take(x, index // int(block), axis, mode="clip")
