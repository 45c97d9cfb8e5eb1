"""Walks a long row of the forward pass in legs, each of which sums its values from zero.

What tensor cores lose of a sum grows with its length, and the gauge cancels only most of that.
Between legs the threads add, which rounds to nearest. They have no registers for a second sum, so
that waits in global memory.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.hopper import ptx, terms
from jflash._backends.hopper.softmax import Softmax, shrinkage
from jflash._backends.hopper.tile import Ref, along_rows, side_by_side, zeros
from jflash._static import Numeric, power_of_two

#: The most keys in a leg. Each further leg costs up to two steps, and bfloat16 needs fewer.
KEYS = {"float16": 2048, "bfloat16": 8192}
#: The registers hold this many columns of the earlier sum beside the leg's own.
_COLUMNS_AT_ONCE = 72

#: The sum of the weighted values, and the softmax under whose reference that stands.
State: TypeAlias = tuple[jax.Array, Softmax]


def room(blocks: int, warpgroups: int, columns: int) -> Any:
    """For each warpgroup's sum. Its reference takes one more strip."""
    return jax.ShapeDtypeStruct((blocks, warpgroups, columns // 8 + 1, 512), jnp.float32)


def walk(
    count: Numeric,
    step: Callable[[jax.Array, State], State],
    state: State,
    aside: Ref,
    plan: terms.Plan,
) -> State:
    """Takes the steps from 1 up to `count`. `aside` is `room`."""
    weights = state[1].weights
    steps = np.int32(KEYS[weights.dtype.name] // power_of_two(weights.shape[1]))

    def one(j: jax.Array, state: State) -> State:
        out, softmax = step(j, state)
        # Unpinned, the weights would stay float32 across the branch, and spill.
        softmax = softmax._replace(weights=ptx.pin(softmax.weights))

        def end_leg() -> jax.Array:
            # j >> 30 is 0, but it keeps LLVM from hoisting an address that would then spill.
            own = aside.at[lax.axis_index("block") + (j >> 30), lax.axis_index("warpgroup")]
            total = lax.cond(j > steps, lambda: _with_earlier(out, softmax, own, plan), lambda: out)
            return lax.cond(j < count - 1, lambda: _put_aside(total, softmax, own), lambda: total)

        ends = (j & (steps - 1) == 0) | (j == count - 1)
        return lax.cond(ends, end_leg, lambda: out), softmax

    return lax.fori_loop(1, count, one, state)


def _put_aside(out: jax.Array, softmax: Softmax, aside: Ref) -> jax.Array:
    ptx.store_strips(aside, side_by_side([out, along_rows(softmax.reference, zeros(8))]))
    return zeros(out.shape[1])


def _with_earlier(out: jax.Array, softmax: Softmax, aside: Ref, plan: terms.Plan) -> jax.Array:
    last, sums = out.shape[1] // 8, []
    reference = ptx.load_strips(aside.at[last:]).max(axis=1)
    factor = shrinkage(reference, softmax.reference, plan)
    for start in range(0, out.shape[1], _COLUMNS_AT_ONCE):
        stop = min(start + _COLUMNS_AT_ONCE, out.shape[1])
        earlier = ptx.load_strips(aside.at[start // 8 : stop // 8])
        sums.append(ptx.pin(out[:, start:stop] + earlier * along_rows(factor, earlier)))
    return side_by_side(sums)
