"""The online softmax of the forward pass, with logits in `Plan.log_unit`."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.gpu.limits import HUGE_REFERENCE, LOG2_E
from jflash._backends.mosaic import ptx, terms
from jflash._backends.mosaic.tile import along_rows, row_constant, strips, zeros
from jflash._jax.numbers import Numeric
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Result

#: A row keeps its reference until a weight would pass 2 to this power, so that few tiles have to
#: rescale the output.
_SLACK = 6


class Shrinkage(NamedTuple):
    """How far each row's earlier weights shrink, and whether that is not 1 in any of a warp's.

    `is_needed` is None where the kernel always rescales.
    """

    factor: jax.Array
    is_needed: Any

    def times(self, out: jax.Array) -> jax.Array:
        return out * along_rows(self.factor, out)

    def applied_to(self, out: jax.Array) -> jax.Array:
        """`times`, behind a branch where the kernel has one."""
        if self.is_needed is None:
            return self.times(out)
        return lax.cond(self.is_needed, lambda: self.times(out), lambda: out)


class Softmax(NamedTuple):
    """Of a warpgroup's 64 queries.

    Attributes:
      weights: Of the latest tile. They are not yet in the output.
      reference: The logit whose weight is 1. It is -inf until the row sees a key.
      factor: What turns the row's values into logits. See `rules.HUGE_REFERENCE`. Where registers
        are short it is None, and each tile derives it from the reference.
      totals: [64, 8]. Each thread sums its own weights, and they meet once, at the end.
      kept: Likewise for the weights that dropout keeps, if the remainder needs them.
    """

    weights: jax.Array
    reference: jax.Array
    factor: jax.Array | None
    totals: jax.Array
    kept: jax.Array | None

    @classmethod
    def empty(cls, weights: jax.Array, counts_kept: bool, holds_factor: bool) -> "Softmax":
        factor = row_constant(1) if holds_factor else None
        kept = zeros(8) if counts_kept else None
        return cls(weights, row_constant(-math.inf), factor, zeros(8), kept)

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

        power, own = _float_of(_bits_of_next_power(factor)), self.factor
        own = jnp.where(_is_huge(self.reference), power, factor) if own is None else own

        def finite(reference: jax.Array) -> jax.Array:
            return _finite(reference) if can_hide or plan.are_unbounded else reference

        def as_logits(x: jax.Array, factors: jax.Array) -> jax.Array:
            return x if plan.are_unbounded else x * factors

        def from_peak(peak: jax.Array) -> tuple[jax.Array, jax.Array]:
            """A reference and its factor. Both products are made, which is the shorter chain."""
            if plan.are_unbounded:
                return peak, own
            logit = peak * factor
            huge = _is_huge(logit)
            return jnp.where(huge, peak * power, logit), jnp.where(huge, power, factor)

        def moved() -> Any:
            # Each row decides for itself, so that its bits do not depend on its neighbours.
            peak = peaks.max(axis=1)
            moves, (reference, factors) = as_logits(peak, own) > limit, from_peak(peak)
            reference = jnp.where(moves, reference, self.reference)
            shrink = plan.exp(self.reference - finite(reference))
            sums = jax.tree.map(lambda x: x * along_rows(shrink, x), self[3:])
            return reference, jnp.where(moves, factors, own), shrink, *sums

        def unmoved() -> Any:
            return self.reference, own, row_constant(1), self.totals, self.kept

        moves = None
        if is_first:
            (reference, factors), (*_, shrink, totals, kept) = from_peak(peaks.max(1)), unmoved()
        elif not skips:
            reference, factors, shrink, totals, kept = moved()
        else:
            logits_of_peaks = as_logits(peaks, along_rows(own, peaks))
            moves = ptx.any_in_warp(logits_of_peaks > along_rows(limit, peaks))
            reference, factors, shrink, totals, kept = lax.cond(moves, moved, unmoved)
        if plan.are_unbounded:
            exponents = plan.minus(values, along_rows(finite(reference), values))
        else:
            minus_reference = along_rows(-finite(reference), values)
            exponents = ptx.fma(values, along_rows(factors, values), minus_reference)
        weights = plan.exp(exponents)
        totals += functools.reduce(lax.add, strips(weights))
        if plan.dropout is not None:
            weights = lax.select(reader.kept(), weights, jnp.zeros_like(weights))
        if kept is not None:
            kept = ptx.pin(functools.reduce(lax.add, strips(weights), kept))
        held = None if self.factor is None else factors
        new = Softmax(ptx.pin(weights), reference, held, ptx.pin(totals), kept)
        return new, Shrinkage(shrink, moves)

    def rounded(self, dtype: Any) -> "Softmax":
        return self._replace(weights=self.weights.astype(dtype))

    def ending(self) -> "Ending":
        return Ending(self.reference, *jax.tree.map(lambda x: x.sum(axis=1), self[3:]))


class Ending(NamedTuple):
    """A finished softmax, with one value for each row.

    Attributes:
      reference, total, kept: As in `Softmax`.
      applied: For the remainder, the kept weights' sum as the product with the values saw them.
    """

    reference: Any
    total: Any
    kept: Any
    applied: Any = None

    def factors(self, plan: terms.Plan, scale: Numeric, sink: jax.Array | None) -> "Factors":
        logit, total, kept, applied = self
        out_correction = None
        if applied is not None:
            # All that dropout keeps may round to nothing, and the ratio must not overflow then.
            out_correction = jnp.where(
                applied < 1e-30, 1.0, (total if kept is None else kept) / applied
            )
        gain: Numeric = plan.gain
        # The reference as a value, and what that leaves of it.
        peak, excess = jnp.where(logit == -jnp.inf, 0.0, logit), row_constant(0)
        if not plan.are_unbounded:
            factor, reference = plan.factor(scale), peak
            is_huge = _is_huge(reference)
            exact = reference * _float_of(0x7F000000 - _bits_of_next_power(factor))
            logit = jnp.where(is_huge, exact * factor, logit)
            peak = jnp.where(is_huge, exact, reference * (1 / factor))
            excess = jnp.where(is_huge, 0.0, ptx.fma(-peak, row_constant(factor), reference))
        if sink is not None:
            lead = jnp.where(total == 0, jnp.inf, sink - logit)
            shrink, weight = plan.exp(-jnp.maximum(lead, 0.0)), plan.exp(jnp.minimum(lead, 0.0))
            total = total * shrink + weight
            peak, excess = jnp.where(lead > 0, 0.0, peak), jnp.where(lead > 0, sink, excess)
            logit, gain = jnp.maximum(logit, sink), gain * shrink
        logarithm = jnp.log(total)
        return Factors(
            jnp.where(total == 0, 0.0, 1 / total * gain),
            logit * (1 / plan.log_unit) + logarithm,
            out_correction,
            Normaliser(peak, excess * (1 / plan.log_unit) + logarithm),
        )


class Factors(NamedTuple):
    """What the results need of each row.

    Attributes:
      out: Turns the sum of the weighted values into the output.
      lse, normaliser: As in `Result`.
      out_correction: Makes the output the one whose rounded weights have the true weights' sum.
    """

    out: Numeric
    lse: Numeric
    out_correction: Numeric | None
    normaliser: Normaliser

    def store_per_row(self, result: Result, *place: Any) -> None:
        """Writes lse, and the normaliser if `result` has one."""
        result.lse[place] = self.lse
        for target, x in zip(result.normaliser or (), self.normaliser, strict=False):
            target[place] = x


def shrinkage(before: jax.Array, after: jax.Array, plan: terms.Plan) -> jax.Array:
    """How far weights shrink from one reference to another that is no lower."""
    return plan.exp(before - _finite(after))


def _is_huge(logit: jax.Array) -> jax.Array:
    return jnp.abs(logit) >= HUGE_REFERENCE


def _bits_of_next_power(x: Numeric) -> jax.Array:
    return (lax.bitcast_convert_type(x, jnp.int32) + 0x7FFFFF) & 0x7F800000


def _float_of(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _finite(reference: jax.Array) -> jax.Array:
    return lax.max(reference, np.finfo(np.float32).min)
