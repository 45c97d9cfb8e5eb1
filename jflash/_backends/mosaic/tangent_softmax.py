"""An online softmax with the sums for its tangent, in the terms of `gpu/tangent.py`.

To move a row's reference or its centre takes a pass over both of its sums. So the reference moves
only when a logit is well above it, and the centres only when much of some row's weight has come
since they last did.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.logits import Logits
from jflash._backends.mosaic.softmax import OnlineSoftmax
from jflash._backends.mosaic.terms import TermsPlan
from jflash._backends.mosaic.tile import (
    along_rows,
    filled_like,
    row_constant,
    strips,
    summed,
    zeros,
)
from jflash._jax.numbers import Numeric

#: By the operands' dtype, how far a logit may be above the reference. W' must fit into float16.
_LARGEST_EXPONENT = {"bfloat16": 5.0, "float16": 2.0}


class Rates(NamedTuple):
    """`values` times `factor` are the logits' tangents."""

    values: jax.Array
    factor: Numeric


class Centres(NamedTuple):
    """What a warpgroup's 64 queries keep for their tangents.

    Attributes:
      centre: c.
      anchor: The row's total weight when c was last its mean. Until one of a thread's own sums is
        larger, that weight is at least an eighth of all.
      moments: [64, 8]. Each thread sums its own.
    """

    centre: jax.Array
    anchor: jax.Array
    moments: jax.Array

    @classmethod
    def empty(cls) -> "Centres":
        return cls(row_constant(0), row_constant(0), zeros(8))

    def rescaled(self, factor: jax.Array) -> "Centres":
        centre = jnp.where(factor == 0, 0.0, self.centre)
        return Centres(centre, self.anchor * factor, rescaled(self.moments, factor))

    def moved(
        self, weights: jax.Array, rates: Rates, earlier: jax.Array, totals: jax.Array
    ) -> tuple["Centres", jax.Array]:
        """At each row's mean with this tile, and how far that is. The sums are `totals` with it."""
        own = summed(weights * rates.values) * rates.factor + self.moments
        total = totals.sum(axis=1)
        moment = (own + earlier * along_rows(self.centre, earlier)).sum(axis=1)
        centre = jnp.where(total == 0, 0.0, moment / total)
        shift = centre - self.centre
        return Centres(centre, total, self.moments - earlier * along_rows(shift, earlier)), shift

    def are_stale(self, totals: jax.Array) -> jax.Array:
        return ptx.any_in_warp(totals > along_rows(self.anchor, totals))

    def turned(self, weights: jax.Array, rates: Rates) -> tuple["Centres", jax.Array]:
        """With a tile's moment, and its W'."""
        values = rates.values
        leads = ptx.fma(values, filled_like(values, rates.factor), along_rows(-self.centre, values))
        turned = weights * leads
        return self._replace(moments=self.moments + summed(turned)), turned


def raised_references(
    softmax: OnlineSoftmax,
    centres: Centres,
    sums: tuple[jax.Array, ...],
    logits: Logits,
    plan: TermsPlan,
    dtype: DTypeLike,
) -> tuple[OnlineSoftmax, Centres, tuple[jax.Array, ...]]:
    """The same three, with references that suit a later tile."""
    largest = _LARGEST_EXPONENT[jnp.dtype(dtype).name]
    peaks = logits._replace(values=functools.reduce(lax.max, strips(logits.values)))
    exponents = softmax.exponents(peaks.values, plan)

    def raised() -> tuple[OnlineSoftmax, Centres, tuple[jax.Array, ...]]:
        moves = exponents.max(axis=1) > largest
        moved, rescale = softmax.moved_to(peaks, moves, plan)
        return moved, centres.rescaled(rescale), tuple(rescaled(x, rescale) for x in sums)

    is_too_large = ptx.any_in_warp(exponents > largest)
    return branches.cond(is_too_large, raised, lambda: (softmax, centres, sums))


def rescaled(x: jax.Array, factor: jax.Array) -> jax.Array:
    """Rows with a factor of 0 become 0. An additive mask's tangent may have overflowed them."""
    factors = along_rows(factor, x)
    return lax.select(factors != 0, x * factors, jnp.zeros_like(x))
