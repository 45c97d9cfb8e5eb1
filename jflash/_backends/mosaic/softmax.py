"""The online softmax of the forward pass. Logits are in `TermsPlan.log_unit`.

A row has a reference m, the logit whose weight is 1. Each tile does

    P = exp(logits - m')      total = total * exp(m - m') + rowsum(P)
                              out   = out   * exp(m - m') + P @ V

m need not be the maximum so far, as long as no weight overflows. So only a row's first tile looks
for its maximum. Later tiles try m' = m, and rowsum(P), which is needed anyway, tells whether that
was safe. If not, the warp makes the tile's weights again from the logits, which it still holds.

A call that wants the largest logit therefore finds it as m + log(the largest weight).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jflash._backends.gpu.limits import HUGE_REFERENCE
from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.internals import pl
from jflash._backends.mosaic.logits import Logits, TermsReader
from jflash._backends.mosaic.terms import TermsPlan
from jflash._backends.mosaic.tile import (
    along_rows,
    row_constant,
    side_by_side,
    strips,
    summed,
    zeros,
)
from jflash._jax.numbers import Numeric
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Result

#: A row keeps its reference until one thread's weights in a tile add up to more than this.
_LARGEST_SUM = 1024
_LOWEST = np.finfo(np.float32).min
#: For a power of two, these bits minus its own are those of its reciprocal.
_RECIPROCAL_BITS = 0x7F000000

#: All of `_Weights` but its matrix.
_Sums: TypeAlias = tuple[jax.Array, jax.Array | None, jax.Array | None]


class _Weights(NamedTuple):
    """Some columns of a tile's P, with each thread's own sums before and after dropout.

    `heaviest` covers the earlier tiles too.
    """

    matrix: jax.Array
    totals: jax.Array
    kept: jax.Array | None
    heaviest: jax.Array | None

    def pinned(self) -> "_Weights":
        return _Weights(*jax.tree.map(ptx.pin, self[:3]), self.heaviest)

    def then(self, later: "_Weights") -> "_Weights":
        """With the next columns, whose sums go on from these."""
        return later._replace(matrix=side_by_side([self.matrix, later.matrix]))


class OnlineSoftmax(NamedTuple):
    """The running state of a warpgroup's 64 queries.

    Attributes:
      weights: P of the latest tile. They are not yet in the output.
      reference: m. It is the lowest float until the row sees a key.
      factor: What turns the row's values into logits: `Logits.factor`, or from `HUGE_REFERENCE` on
        the next power of two.
      totals: [64, 8]. Each thread sums its own weights, and a row's threads meet only at the end.
      kept: Likewise for the weights that dropout keeps, if the output correction needs them.
      heaviest: Each thread's own largest weight in each row, if `TermsPlan.finds_max`.
    """

    weights: jax.Array | Any
    reference: jax.Array
    factor: jax.Array
    totals: jax.Array
    kept: jax.Array | None
    heaviest: jax.Array | None

    @classmethod
    def empty(
        cls, weights: jax.Array | None, counts_kept: bool, finds_max: bool = False
    ) -> "OnlineSoftmax":
        kept = zeros(8) if counts_kept else None
        heaviest = row_constant(0) if finds_max else None
        return cls(weights, row_constant(_LOWEST), row_constant(1), zeros(8), kept, heaviest)

    def starting_at(self, logits: Logits, plan: TermsPlan) -> "OnlineSoftmax":
        """An empty state, with the references that a row's first tile gives."""
        reference, factor = _at_peaks(logits, plan)
        return self._replace(reference=reference, factor=factor)

    def first(self, logits: Logits, reader: TermsReader) -> "OnlineSoftmax":
        """Takes a row's first tile into an empty state. Its weights stay in float32."""
        state = self.starting_at(logits, reader.plan)
        weights, totals, kept, heaviest = state._weights(logits, reader, slice(None)).pinned()
        return state._replace(weights=weights, totals=totals, kept=kept, heaviest=heaviest)

    def update(
        self, logits: Logits, reader: TermsReader, early: int, wait: Callable[[], jax.Array]
    ) -> tuple["OnlineSoftmax", jax.Array]:
        """Takes in a later tile, and returns the output so far too, rescaled as need be.

        Args:
          logits: With -inf for hidden scores.
          reader: The same step's terms.
          early: How many columns of weights to make before `wait`, in registers of their own.
          wait: Gives the output so far. Until then, the tensor cores read `self.weights`.
        """

        def rounded(state: OnlineSoftmax, columns: slice, before: _Weights | None) -> _Weights:
            found = state._weights(logits, reader, columns, before)
            return found._replace(matrix=found.matrix.astype(self.weights.dtype))

        def pinned(columns: slice, before: _Weights | None = None) -> _Weights:
            return rounded(self, columns, before).pinned()

        if early:
            tried = pinned(slice(early))
            out = wait()
            tried = tried._replace(matrix=ptx.copied(tried.matrix))
            if early < logits.values.shape[1]:
                tried = tried.then(pinned(slice(early, None), tried))
        else:
            out = wait()
            tried = pinned(slice(None))

        def with_new_references() -> tuple[OnlineSoftmax, _Sums, jax.Array]:
            # Each row decides for itself, so that its bits do not depend on its neighbours.
            moves = tried.totals.max(axis=1) > _LARGEST_SUM
            moved, rescale = self.moved_to(logits, moves, reader.plan)
            rescaled = out * along_rows(rescale, out)
            weights = rounded(moved, slice(None), None)
            return moved._replace(weights=weights.matrix), weights[1:], rescaled

        def as_tried() -> tuple[OnlineSoftmax, _Sums, jax.Array]:
            return self._replace(weights=tried.matrix), tried[1:], out

        is_too_large = ptx.any_in_warp(tried.totals > _LARGEST_SUM)
        state, sums, out = branches.cond(is_too_large, with_new_references, as_tried)
        totals, kept = jax.tree.map(lax.add, (state.totals, state.kept), sums[:2])
        return state._replace(totals=totals, kept=kept, heaviest=sums[2]), out

    def moved_to(
        self, logits: Logits, moves: jax.Array, plan: TermsPlan
    ) -> tuple["OnlineSoftmax", jax.Array]:
        """With the references of some rows at a tile's peaks, and the factor for earlier sums."""
        reference, factor = _at_peaks(logits, plan)
        reference = jnp.where(moves, reference, self.reference)
        rescale = plan.exp(self.reference - reference)
        totals, kept = jax.tree.map(lambda x: x * along_rows(rescale, x), (self.totals, self.kept))
        heaviest = jax.tree.map(lambda x: x * rescale, self.heaviest)
        factor = jnp.where(moves, factor, self.factor)
        return OnlineSoftmax(self.weights, reference, factor, totals, kept, heaviest), rescale

    def exponents(self, values: jax.Array, plan: TermsPlan) -> jax.Array:
        """The logits of these `Logits.values`, less the reference."""
        if plan.are_unbounded:
            return plan.minus(values, along_rows(self.reference, values))
        minus_reference = along_rows(-self.reference, values)
        return ptx.fma(values, along_rows(self.factor, values), minus_reference)

    def _weights(
        self, logits: Logits, reader: TermsReader, columns: slice, before: _Weights | None = None
    ) -> _Weights:
        """Sums go on from those of the columns `before`, so no bit depends on how a tile is cut."""
        plan = reader.plan
        weights = plan.exp(self.exponents(logits.values[:, columns], plan))
        totals = summed(weights, before and before.totals)
        heaviest = jax.tree.map(lambda x: ptx.own_largest(weights, x), (before or self).heaviest)
        if plan.dropout is not None:
            weights = lax.select(reader.kept()[:, columns], weights, jnp.zeros_like(weights))
        kept = None if self.kept is None else summed(weights, before and before.kept)
        return _Weights(weights, totals, kept, heaviest)

    def rounded(self, dtype: DTypeLike) -> "OnlineSoftmax":
        return self._replace(weights=self.weights.astype(dtype))

    def rounded_now(self, dtype: DTypeLike) -> "OnlineSoftmax":
        """`rounded`, before the code that follows, which needs the registers that this frees."""
        return self._replace(weights=ptx.pin(self.weights.astype(dtype)))

    def stats(self) -> "RowStats":
        sums = jax.tree.map(lambda x: x.sum(axis=1), (self.totals, self.kept))
        heaviest = jax.tree.map(lambda x: along_rows(x, self.totals).max(axis=1), self.heaviest)
        return RowStats(jnp.where(sums[0] == 0, -jnp.inf, self.reference), *sums, None, heaviest)


class RowStats(NamedTuple):
    """A softmax after its last tile, with one value for each row.

    Attributes:
      reference, total, kept, heaviest: As in `OnlineSoftmax`.
      applied: For the output correction, the sum of the kept weights as the product with the
        values saw them, which is after rounding.
    """

    reference: jax.Array
    total: jax.Array
    kept: jax.Array | None
    applied: jax.Array | None = None
    heaviest: jax.Array | None = None

    def finalise(self, plan: TermsPlan, scale: Numeric, sink: jax.Array | None) -> "RowResults":
        """`sink` is one more logit, which takes a share of the weights and has no value."""
        logit, total, kept, applied, heaviest = self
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

        max_logits = jax.tree.map(lambda x: logit * (1 / plan.log_unit) + jnp.log(x), heaviest)
        gain: Numeric = plan.gain
        sink_share = None
        if sink is not None:  # Where it leads, it becomes the reference.
            lead = jnp.where(total == 0, jnp.inf, sink - logit)
            rescale = plan.exp(-jnp.maximum(lead, 0.0))
            sink_weight = plan.exp(jnp.minimum(lead, 0.0))
            total = ptx.fma(total, rescale, sink_weight)
            peak = jnp.where(lead > 0, 0.0, peak)
            excess = jnp.where(lead > 0, sink, excess)
            logit = jnp.maximum(logit, sink)
            gain = gain * rescale
            sink_share = jnp.where(total == 0, 0.0, sink_weight / total)
        log_total = jnp.log(total)
        return RowResults(
            out_factor=jnp.where(total == 0, 0.0, 1 / total * gain),
            lse=ptx.fma(logit, row_constant(1 / plan.log_unit), log_total),
            correction_factor=correction_factor,
            normaliser=Normaliser(peak, excess * (1 / plan.log_unit) + log_total),
            sink_weight=sink_share,
            max_logits=max_logits,
        )


class RowResults(NamedTuple):
    """What the epilogue needs of each row.

    Attributes:
      out_factor: out = (P @ V) * out_factor.
      lse, normaliser, max_logits: As in `Result`.
      correction_factor: sum(P) / sum(round(P)), if the output correction is wanted. That is
        out * correction_factor - round(out).
      sink_weight: The share of the softmax that a sink takes.
    """

    out_factor: jax.Array
    lse: jax.Array
    correction_factor: jax.Array | None
    normaliser: Normaliser
    sink_weight: jax.Array | None
    max_logits: jax.Array | None

    def store(self, result: Result, batch: Numeric, head: Numeric, row: Numeric) -> None:
        """Writes lse, and whatever else `result` has for each row, from `row` on."""
        place = batch, head, pl.ds(row, 64)
        result.lse[place] = self.lse
        for target, x in zip(result.normaliser or (), self.normaliser, strict=False):
            target[place] = x
        if result.max_logits is not None:
            result.max_logits[place] = self.max_logits


def rescale_factor(before: jax.Array, after: jax.Array, plan: TermsPlan) -> jax.Array:
    """What takes weights from one reference to another that is no lower."""
    return plan.exp(before - _finite(after))


def _at_peaks(logits: Logits, plan: TermsPlan) -> tuple[jax.Array, jax.Array]:
    """`OnlineSoftmax.reference` and `factor` that give each row's largest logit the weight 1."""
    peak = functools.reduce(lax.max, strips(logits.values)).max(axis=1)
    if plan.are_unbounded:
        return _finite(peak), row_constant(1)
    power_of_two = _float_of(_bits_of_next_power(logits.factor))
    logit = peak * logits.factor
    is_huge = _is_huge(logit)
    # Choosing between two products has less latency than multiplying by the chosen factor.
    reference = jnp.where(is_huge, peak * power_of_two, logit)
    return _finite(reference), jnp.where(is_huge, power_of_two, logits.factor)


def _is_huge(logit: jax.Array) -> jax.Array:
    return jnp.abs(logit) >= HUGE_REFERENCE


def _bits_of_next_power(x: Numeric) -> jax.Array:
    """Of the least power of two that is at least `x`: any mantissa carries into the exponent."""
    return (lax.bitcast_convert_type(x, jnp.int32) + 0x7FFFFF) & 0x7F800000


def _float_of(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _finite(reference: jax.Array) -> jax.Array:
    """For a row without keys, whose exponents would be -inf - -inf."""
    return lax.max(reference, _LOWEST)
