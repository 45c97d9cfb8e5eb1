"""The online softmax of the forward pass, with logits in `Plan.log_unit`."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.gpu.rules import HUGE_REFERENCE, LOG2_E
from jflash._backends.hopper import ptx, terms
from jflash._backends.hopper.tile import along_rows, row_constant, strips, zeros
from jflash._normaliser import Normaliser
from jflash._problem import Result
from jflash._static import Numeric

#: A row keeps its reference until a weight would pass 2 to this power, so that few tiles have to
#: rescale the output.
_SLACK = 6


class Shrinkage(NamedTuple):
    """How far each row's earlier weights shrink, and whether that is not 1 in any of a warp's.

    `is_needed` is None where the kernel always rescales.
    """

    factor: jax.Array
    is_needed: Any

    def applied_to(self, out: jax.Array) -> jax.Array:
        def shrunk() -> jax.Array:
            return out * along_rows(self.factor, out)

        return shrunk() if self.is_needed is None else lax.cond(self.is_needed, shrunk, lambda: out)


class Softmax(NamedTuple):
    """Of a warpgroup's 64 queries.

    Attributes:
      weights: Of the latest tile. They are not yet in the output.
      reference: The logit whose weight is 1. It is -inf until the row sees a key. If it is a
        `HUGE_REFERENCE`, the row's logits have the larger factor of `_row_factor`.
      totals: [64, 8]. Each thread sums its own weights, and they meet once, at the end.
      applied: Likewise for the rounded weights in the output, if the remainder needs them.
    """

    weights: jax.Array
    reference: jax.Array
    totals: jax.Array
    applied: jax.Array | None

    @classmethod
    def empty(cls, weights: jax.Array, counts_applied: bool) -> "Softmax":
        return cls(weights, row_constant(-math.inf), zeros(8), zeros(8) if counts_applied else None)

    def update(
        self,
        logits: terms.Logits,
        reader: terms.Reader,
        can_hide: bool,
        is_first: bool,
        skips: bool,
    ) -> tuple["Softmax", Shrinkage]:
        """Takes in a tile's logits. `skips` is `tuning.Forward.skips_rescaling`."""
        plan, (values, factor, _) = reader.plan, logits
        peaks = functools.reduce(lax.max, strips(values))
        limit = self.reference + _SLACK / LOG2_E * plan.log_unit

        def finite(reference: jax.Array) -> jax.Array:
            return _finite(reference) if can_hide or plan.are_unbounded else reference

        def largest_logit() -> jax.Array:
            peak = peaks.max(axis=1)
            return peak * _row_factor(peak * factor, factor, plan)

        def moved() -> Any:
            # Each row decides for itself, so that its bits do not depend on its neighbours.
            largest = largest_logit()
            reference = jnp.where(largest > limit, largest, self.reference)
            shrink = plan.exp(self.reference - finite(reference))
            totals, applied = jax.tree.map(lambda x: x * along_rows(shrink, x), self[2:])
            return reference, shrink, totals, applied

        def kept() -> Any:
            return self.reference, row_constant(1), self.totals, self.applied

        moves = None
        if is_first:
            reference, (_, shrink, totals, applied) = largest_logit(), kept()
        elif not skips:
            reference, shrink, totals, applied = moved()
        else:
            factors = along_rows(_row_factor(self.reference, factor, plan), peaks)
            moves = ptx.any_in_warp(peaks * factors > along_rows(limit, peaks))
            reference, shrink, totals, applied = lax.cond(moves, moved, kept)
        if plan.are_unbounded:
            exponents = plan.minus(values, along_rows(finite(reference), values))
        else:
            factors = along_rows(_row_factor(reference, factor, plan), values)
            exponents = ptx.fma(values, factors, along_rows(-finite(reference), values))
        weights = plan.exp(exponents)
        totals += functools.reduce(lax.add, strips(weights))
        if plan.dropout is not None:  # `applied` counts dropped weights too. Their sign marks them.
            dropped = jnp.zeros_like(weights) if applied is None else -weights
            weights = lax.select(reader.kept(), weights, dropped)
        new = Softmax(ptx.pin(weights), reference, ptx.pin(totals), applied)
        return new, Shrinkage(shrink, moves)

    def rounded(self, dtype: Any) -> "Softmax":
        return self._replace(weights=self.weights.astype(dtype))

    def for_product(self, plan: terms.Plan) -> "Softmax":
        """Counts the rounded weights as applied, and zeroes the dropped ones."""
        if self.applied is None:
            return self
        counted = weights = self.weights
        if plan.dropout is not None:
            counted, weights = jnp.abs(weights), jnp.maximum(weights, 0)
        applied = ptx.pin(functools.reduce(lax.add, strips(ptx.widened(counted)), self.applied))
        return self._replace(weights=weights, applied=applied)

    def ending(self) -> "Ending":
        return Ending(self.reference, *jax.tree.map(lambda x: x.sum(axis=1), self[2:]))


class Ending(NamedTuple):
    """A finished softmax, with one value for each row."""

    reference: Any
    total: Any
    applied: Any

    def shrinkage(self, reference: jax.Array, plan: terms.Plan) -> jax.Array:
        """How far the weights shrink under a reference that is no lower."""
        return plan.exp(self.reference - _finite(reference))

    def factors(self, plan: terms.Plan, scale: Numeric, sink: jax.Array | None) -> "Factors":
        (_, total, applied), reference = self, _finite(self.reference)
        factor, gain = plan.factor(scale), plan.gain
        # The reference as a value, and what that leaves of it. `factor` makes them a true logit.
        peak, excess = reference, row_constant(0)
        if not plan.are_unbounded:
            inverse_power = _float_of(0x7F000000 - _bits_of_next_power(factor))
            peak *= jnp.where(jnp.abs(reference) >= HUGE_REFERENCE, inverse_power, 1 / factor)
            excess = ptx.fma(-peak, _row_factor(reference, factor, plan), reference)
        if sink is not None:
            lead = jnp.where(total == 0, jnp.inf, sink - (peak * factor + excess))
            shrink, weight = plan.exp(-jnp.maximum(lead, 0.0)), plan.exp(jnp.minimum(lead, 0.0))
            total, applied = jax.tree.map(lambda x: x * shrink + weight, (total, applied))
            peak, excess = jnp.where(lead > 0, 0.0, peak), jnp.where(lead > 0, sink, excess)
            gain *= shrink
        normaliser = Normaliser(peak, excess * (1 / plan.log_unit) + jnp.log(total))
        is_empty = total == 0
        return Factors(
            jnp.where(is_empty, 0.0, 1 / total * gain),
            normaliser.lse(factor * (1 / plan.log_unit)),
            None if applied is None else jnp.where(is_empty, 0.0, total / applied),
            normaliser,
        )


class Factors(NamedTuple):
    """What the results need of each row.

    Attributes:
      out: Turns the sum of the weighted values into the output.
      lse, normaliser: As in `Result`.
      remainder: Turns the output into the one whose rounded weights add up to 1.
    """

    out: Numeric
    lse: Numeric
    remainder: Numeric | None
    normaliser: Normaliser

    def store_per_row(self, result: Result, *place: Any) -> None:
        """Writes lse, and the normaliser if `result` has one."""
        result.lse[place] = self.lse
        for target, x in zip(result.normaliser or (), self.normaliser, strict=False):
            target[place] = x


def _row_factor(reference: jax.Array, factor: Numeric, plan: terms.Plan) -> jax.Array:
    """`factor`, or for a row with a `HUGE_REFERENCE` the next power of two."""
    if plan.are_unbounded:
        return row_constant(1)
    power = _float_of(_bits_of_next_power(factor))
    return jnp.where(jnp.abs(reference) >= HUGE_REFERENCE, power, factor)


def _bits_of_next_power(x: Numeric) -> jax.Array:
    return (lax.bitcast_convert_type(x, jnp.int32) + 0x7FFFFF) & 0x7F800000


def _float_of(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _finite(reference: jax.Array) -> jax.Array:
    return jnp.where(reference == -jnp.inf, 0.0, reference)
