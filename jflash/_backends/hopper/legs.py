"""Walks a long row of the forward pass in legs, each of which sums its values from zero.

What tensor cores lose of a sum grows with its length, and the gauge cancels only most of that.
Between legs the threads add, which rounds to nearest. They have no registers for a second sum, so
that waits in global memory.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.hopper.softmax import Shrinkage, Softmax, shrinkage
from jflash._backends.mosaic import ptx, terms
from jflash._backends.mosaic.tile import Ref, along_rows, side_by_side, zeros
from jflash._jax.numbers import Numeric, power_of_two
from jflash._problem.problem import Problem

#: The most keys in a leg. Each further leg costs up to two steps, and bfloat16 needs fewer.
KEYS = {"float16": 2048, "bfloat16": 8192}
#: The registers hold this many columns of the earlier sum beside the leg's own.
_COLUMNS_AT_ONCE = 72


def room(problem: Problem, blocks: int, warpgroups: int, columns: int) -> Any:
    """For each warpgroup's sum, and one more strip for its reference. None if one leg will do."""
    most = KEYS[problem.query.dtype.name]
    if not problem.wants_out_correction or most >= problem.sizes.S:
        return None
    return jax.ShapeDtypeStruct((blocks, warpgroups, columns // 8 + 1, 512), jnp.float32)


class Legs(NamedTuple):
    """Of a row of `count` steps."""

    room: Ref
    count: Numeric
    plan: terms.Plan

    def after(self, j: Numeric, out: jax.Array, softmax: Softmax, shrink: Shrinkage) -> jax.Array:
        """Shrinks the sum after step j, and ends a leg if that is due.

        Both are rare. They share a branch, as a second one would slow every step.
        """
        steps = KEYS[softmax.weights.dtype.name] // power_of_two(softmax.weights.shape[1])
        is_last = j == self.count - 1
        ends_leg = (j & (steps - 1) == 0) | is_last

        def rarely() -> jax.Array:
            # j >> 30 is 0, but it keeps LLVM from hoisting an address that would then spill.
            aside = self.room.at[lax.axis_index("block") + (j >> 30), lax.axis_index("warpgroup")]
            own = shrink.times(out)
            whole = lax.cond(
                ends_leg & (j > steps), lambda: self._with_earlier(own, softmax, aside), lambda: own
            )
            return lax.cond(
                ends_leg & ~is_last, lambda: _put_aside(whole, softmax, aside), lambda: whole
            )

        return lax.cond(shrink.is_needed | ends_leg, rarely, lambda: out)

    def _with_earlier(self, out: jax.Array, softmax: Softmax, aside: Ref) -> jax.Array:
        reference = ptx.load_strips(aside.at[out.shape[1] // 8 :]).max(axis=1)
        factor, sums = shrinkage(reference, softmax.reference, self.plan), []
        for start in range(0, out.shape[1], _COLUMNS_AT_ONCE):
            stop = min(start + _COLUMNS_AT_ONCE, out.shape[1])
            earlier = ptx.load_strips(aside.at[start // 8 : stop // 8])
            sums.append(ptx.pin(out[:, start:stop] + earlier * along_rows(factor, earlier)))
        return side_by_side(sums)


def _put_aside(out: jax.Array, softmax: Softmax, aside: Ref) -> jax.Array:
    ptx.store_strips(aside, side_by_side([out, along_rows(softmax.reference, zeros(8))]))
    return zeros(out.shape[1])
