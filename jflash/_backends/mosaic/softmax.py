"""The online softmax of the forward pass. Logits are in `TermsPlan.log_unit`.

A row has a reference m, the logit whose weight is 1. Each tile does

    P = exp(logits - m')      total = total * exp(m - m') + rowsum(P)
                              out   = out   * exp(m - m') + P @ V

m need not be the maximum so far, as long as no weight overflows. So, as in FlashAttention-4, it
moves only when a logit passes it by a margin, and most tiles need not rescale the output.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jflash._backends.gpu.limits import HUGE_REFERENCE, LOG2_E
from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.internals import pl
from jflash._backends.mosaic.logits import Logits, TermsReader
from jflash._backends.mosaic.terms import TermsPlan
from jflash._backends.mosaic.tile import along_rows, row_constant, strips, zeros
from jflash._jax.numbers import Numeric
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Result

#: A row keeps its reference until a weight would pass 2 to this power.
_MARGIN = 6
#: For a power of two, these bits minus its own are those of its reciprocal.
_RECIPROCAL_BITS = 0x7F000000


class Rescaling(NamedTuple):
    """What a tile's new references do to the output so far.

    Attributes:
      factor: exp(m - m') for each row.
      is_needed: Whether that is not 1 in any of a warp's rows. None if the kernel always rescales.
    """

    factor: jax.Array
    is_needed: jax.Array | None

    def times(self, out: jax.Array) -> jax.Array:
        return out * along_rows(self.factor, out)

    def applied_to(self, out: jax.Array) -> jax.Array:
        """`times`, behind a branch where the kernel has one."""
        if self.is_needed is None:
            return self.times(out)
        return lax.cond(self.is_needed, lambda: self.times(out), lambda: out)


class _Rebased(NamedTuple):
    """An `OnlineSoftmax`'s fields for a tile's references, and `Rescaling.factor`."""

    reference: jax.Array
    factor: jax.Array
    rescale: jax.Array
    totals: jax.Array
    kept: jax.Array | None


class OnlineSoftmax(NamedTuple):
    """The running state of a warpgroup's 64 queries.

    Attributes:
      weights: P of the latest tile. They are not yet in the output.
      reference: m. It is -inf until the row sees a key.
      factor: What turns the row's values into logits: `Logits.factor`, or from `HUGE_REFERENCE` on
        the next power of two. Where registers are short it is None, and each tile derives it.
      totals: [64, 8]. Each thread sums its own weights, and a row's threads meet only at the end.
      kept: Likewise for the weights that dropout keeps, if the output correction needs them.
    """

    weights: jax.Array
    reference: jax.Array
    factor: jax.Array | None
    totals: jax.Array
    kept: jax.Array | None

    @classmethod
    def empty(cls, weights: jax.Array, counts_kept: bool, holds_factor: bool) -> "OnlineSoftmax":
        factor = row_constant(1) if holds_factor else None
        kept = zeros(8) if counts_kept else None
        return cls(weights, row_constant(-math.inf), factor, zeros(8), kept)

    def update(
        self,
        logits: Logits,
        reader: TermsReader,
        *,
        can_hide: bool,
        is_first: bool,
        skips_rescaling: bool,
    ) -> tuple["OnlineSoftmax", Rescaling]:
        """Takes in a tile's logits.

        Args:
          logits: With -inf for hidden scores.
          reader: The same step's terms.
          can_hide: Whether a mask may leave a row without any key so far.
          is_first: Whether the state is empty.
          skips_rescaling: Whether a warp branches around the rescaling where no reference moves.
        """
        plan = reader.plan
        values, factor, _ = logits
        peaks = functools.reduce(lax.max, strips(values))  # Each thread's own.
        limit = self.reference + _MARGIN / LOG2_E * plan.log_unit
        power_of_two = _float_of(_bits_of_next_power(factor))
        if self.factor is None:
            row_factor = jnp.where(_is_huge(self.reference), power_of_two, factor)
        else:
            row_factor = self.factor

        def finite(reference: jax.Array) -> jax.Array:
            return _finite(reference) if can_hide or plan.are_unbounded else reference

        def as_logits(x: jax.Array, factors: jax.Array) -> jax.Array:
            return x if plan.are_unbounded else x * factors

        def from_peak(peak: jax.Array) -> tuple[jax.Array, jax.Array]:
            """A reference and its factor."""
            if plan.are_unbounded:
                return peak, row_factor
            logit = peak * factor
            is_huge = _is_huge(logit)
            # Choosing between two products has less latency than multiplying by the chosen factor.
            reference = jnp.where(is_huge, peak * power_of_two, logit)
            return reference, jnp.where(is_huge, power_of_two, factor)

        def moved() -> _Rebased:
            # Each row decides for itself, so that its bits do not depend on its neighbours.
            peak = peaks.max(axis=1)
            moves = as_logits(peak, row_factor) > limit
            reference, new_factor = from_peak(peak)
            reference = jnp.where(moves, reference, self.reference)
            rescale = plan.exp(self.reference - finite(reference))
            sums = jax.tree.map(lambda x: x * along_rows(rescale, x), (self.totals, self.kept))
            return _Rebased(reference, jnp.where(moves, new_factor, row_factor), rescale, *sums)

        def unmoved() -> _Rebased:
            return _Rebased(self.reference, row_factor, row_constant(1), self.totals, self.kept)

        any_moves = None
        if is_first:
            reference, first_factor = from_peak(peaks.max(axis=1))
            rows = unmoved()._replace(reference=reference, factor=first_factor)
        elif skips_rescaling:
            peak_logits = as_logits(peaks, along_rows(row_factor, peaks))
            any_moves = ptx.any_in_warp(peak_logits > along_rows(limit, peaks))
            rows = lax.cond(any_moves, moved, unmoved)
        else:
            rows = moved()

        if plan.are_unbounded:
            exponents = plan.minus(values, along_rows(finite(rows.reference), values))
        else:
            minus_reference = along_rows(-finite(rows.reference), values)
            exponents = ptx.fma(values, along_rows(rows.factor, values), minus_reference)
        weights = plan.exp(exponents)
        totals = rows.totals + functools.reduce(lax.add, strips(weights))
        if plan.dropout is not None:
            weights = lax.select(reader.kept(), weights, jnp.zeros_like(weights))
        kept = rows.kept
        if kept is not None:
            kept = ptx.pin(functools.reduce(lax.add, strips(weights), kept))
        held_factor = None if self.factor is None else rows.factor
        new = OnlineSoftmax(ptx.pin(weights), rows.reference, held_factor, ptx.pin(totals), kept)
        return new, Rescaling(rows.rescale, any_moves)

    def rounded(self, dtype: DTypeLike) -> "OnlineSoftmax":
        return self._replace(weights=self.weights.astype(dtype))

    def rounded_now(self, dtype: DTypeLike) -> "OnlineSoftmax":
        """`rounded`, before the code that follows, which needs the registers that this frees."""
        return self._replace(weights=ptx.pin(self.weights.astype(dtype)))

    def stats(self) -> "RowStats":
        sums = jax.tree.map(lambda x: x.sum(axis=1), (self.totals, self.kept))
        return RowStats(self.reference, *sums)


class RowStats(NamedTuple):
    """A softmax after its last tile, with one value for each row.

    Attributes:
      reference, total, kept: As in `OnlineSoftmax`.
      applied: For the output correction, the sum of the kept weights as the product with the
        values saw them, which is after rounding.
    """

    reference: jax.Array
    total: jax.Array
    kept: jax.Array | None
    applied: jax.Array | None = None

    @property
    def sums(self) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
        """The fields that a new reference rescales."""
        return self.total, self.kept, self.applied

    def finalise(self, plan: TermsPlan, scale: Numeric, sink: jax.Array | None) -> "RowResults":
        """`sink` is one more logit, which takes a share of the weights and has no value."""
        logit, total, kept, applied = self
        correction_factor = None
        if applied is not None:
            # All that dropout keeps may round to nothing, and the ratio must not overflow then.
            unrounded = total if kept is None else kept
            correction_factor = jnp.where(applied < 1e-30, 1.0, unrounded / applied)

        # The normaliser wants the reference in two parts: logit = peak * factor + excess.
        peak = jnp.where(logit == -jnp.inf, 0.0, logit)
        excess = row_constant(0)
        if not plan.are_unbounded:
            factor = plan.factor(scale)
            reference = peak
            is_huge = _is_huge(reference)
            # A huge reference is the peak times a power of two, which comes out without rounding.
            exact = reference * _float_of(_RECIPROCAL_BITS - _bits_of_next_power(factor))
            logit = jnp.where(is_huge, exact * factor, logit)
            peak = jnp.where(is_huge, exact, reference * (1 / factor))
            excess = jnp.where(is_huge, 0.0, ptx.fma(-peak, row_constant(factor), reference))

        gain: Numeric = plan.gain
        if sink is not None:  # Where it leads, it becomes the reference.
            lead = jnp.where(total == 0, jnp.inf, sink - logit)
            rescale = plan.exp(-jnp.maximum(lead, 0.0))
            sink_weight = plan.exp(jnp.minimum(lead, 0.0))
            total = total * rescale + sink_weight
            peak = jnp.where(lead > 0, 0.0, peak)
            excess = jnp.where(lead > 0, sink, excess)
            logit = jnp.maximum(logit, sink)
            gain = gain * rescale
        log_total = jnp.log(total)
        return RowResults(
            out_factor=jnp.where(total == 0, 0.0, 1 / total * gain),
            lse=logit * (1 / plan.log_unit) + log_total,
            correction_factor=correction_factor,
            normaliser=Normaliser(peak, excess * (1 / plan.log_unit) + log_total),
        )


class RowResults(NamedTuple):
    """What the epilogue needs of each row.

    Attributes:
      out_factor: out = (P @ V) * out_factor.
      lse, normaliser: As in `Result`.
      correction_factor: sum(P) / sum(round(P)), if the output correction is wanted. That is
        out * correction_factor - round(out).
    """

    out_factor: jax.Array
    lse: jax.Array
    correction_factor: jax.Array | None
    normaliser: Normaliser

    def store(self, result: Result, batch: Numeric, head: Numeric, row: Numeric) -> None:
        """Writes lse, and the normaliser if `result` has one, from `row` on."""
        place = batch, head, pl.ds(row, 64)
        result.lse[place] = self.lse
        for target, x in zip(result.normaliser or (), self.normaliser, strict=False):
            target[place] = x


def rescale_factor(before: jax.Array, after: jax.Array, plan: TermsPlan) -> jax.Array:
    """What takes weights from one reference to another that is no lower."""
    return plan.exp(before - _finite(after))


def _is_huge(logit: jax.Array) -> jax.Array:
    return jnp.abs(logit) >= HUGE_REFERENCE


def _bits_of_next_power(x: Numeric) -> jax.Array:
    """Of the least power of two that is at least `x`: any mantissa carries into the exponent."""
    return (lax.bitcast_convert_type(x, jnp.int32) + 0x7FFFFF) & 0x7F800000


def _float_of(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _finite(reference: jax.Array) -> jax.Array:
    """For a row without keys, whose exponents would be -inf - -inf."""
    return lax.max(reference, np.finfo(np.float32).min)
