"""Walks a long row of the forward pass in legs, each of which sums P @ V from zero.

Tensor cores cut each addend off below the sum's last bit. What they lose grows with the length of
the sum, and the forward kernel's gauge cancels only most of it. So every few thousand keys the
threads add the leg's sum to that of the earlier legs, which rounds to nearest. They have no
registers for a second sum, so that waits in global memory.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.softmax import OnlineSoftmax, Rescaling, rescale_factor
from jflash._backends.mosaic.terms import TermsPlan
from jflash._backends.mosaic.tile import Ref, along_rows, side_by_side, zeros
from jflash._jax.numbers import Numeric, power_of_two
from jflash._problem.problem import Problem

#: The most keys in a leg. Each further leg costs up to two steps, and bfloat16 needs fewer legs.
KEYS = {"float16": 2048, "bfloat16": 8192}
#: The registers hold this many columns of the earlier sum beside the leg's own.
_COLUMNS_AT_ONCE = 72


def scratch_shape(
    problem: Problem, blocks: int, warpgroups: int, columns: int
) -> jax.ShapeDtypeStruct | None:
    """For each warpgroup's sum, and one more strip for its reference. None if one leg will do."""
    most = KEYS[problem.query.dtype.name]
    if not problem.wants_out_correction or most >= problem.sizes.S:
        return None
    return jax.ShapeDtypeStruct((blocks, warpgroups, columns // 8 + 1, 512), jnp.float32)


class Legs(NamedTuple):
    """Those of a work tile of this many steps."""

    scratch: Ref
    steps: Numeric
    plan: TermsPlan

    def after_step(
        self, j: Numeric, out: jax.Array, softmax: OnlineSoftmax, rescaling: Rescaling
    ) -> jax.Array:
        """Rescales the sum after step j, and ends a leg if that is due.

        Both are rare. They share a branch, as a second one would slow every step.
        """
        assert rescaling.is_needed is not None
        leg_steps = KEYS[softmax.weights.dtype.name] // power_of_two(softmax.weights.shape[1])
        is_last = j == self.steps - 1
        ends_leg = (j & (leg_steps - 1) == 0) | is_last

        def rescale_or_end_leg() -> jax.Array:
            # Hoisted out of the loop, this address would spill.
            block = lax.axis_index("block") + ptx.opaque_zero(j)
            saved = self.scratch.at[block, lax.axis_index("warpgroup")]
            own = rescaling.times(out)
            has_earlier = ends_leg & (j > leg_steps)
            whole = lax.cond(has_earlier, lambda: self._add(own, softmax, saved), lambda: own)
            goes_on = ends_leg & ~is_last
            return lax.cond(goes_on, lambda: _save(whole, softmax, saved), lambda: whole)

        return lax.cond(rescaling.is_needed | ends_leg, rescale_or_end_leg, lambda: out)

    def _add(self, out: jax.Array, softmax: OnlineSoftmax, saved: Ref) -> jax.Array:
        """`out` plus the earlier legs' sum, rescaled to the present reference."""
        reference = ptx.load_strips(saved.at[out.shape[1] // 8 :]).max(axis=1)
        factor = rescale_factor(reference, softmax.reference, self.plan)
        sums = []
        for start in range(0, out.shape[1], _COLUMNS_AT_ONCE):
            stop = min(start + _COLUMNS_AT_ONCE, out.shape[1])
            earlier = ptx.load_strips(saved.at[start // 8 : stop // 8])
            sums.append(ptx.pin(out[:, start:stop] + earlier * along_rows(factor, earlier)))
        return side_by_side(sums)


def _save(out: jax.Array, softmax: OnlineSoftmax, saved: Ref) -> jax.Array:
    """Stores the sum with its reference, and returns zeros for the next leg."""
    ptx.store_strips(saved, side_by_side([out, along_rows(softmax.reference, zeros(8))]))
    return zeros(out.shape[1])
