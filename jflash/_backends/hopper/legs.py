"""Walks a long row of the forward pass in legs, each of which sums P @ V from zero.

Tensor cores cut each addend off below the sum's last bit. What they lose grows with the length of
the sum, and the forward kernel's gauge cancels only most of it. So every few thousand keys the
threads add the leg's sum to that of the earlier legs, which rounds to nearest. They have no
registers for a second sum, so that waits in global memory.

A batch-invariant call has legs of its own, at fixed keys. Each is a work tile with its own softmax,
so that it has the same result whichever block makes it. Their merged results wait in the same way.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.partial_result import PartialResult, merged_stats, stats_columns
from jflash._backends.mosaic.softmax import OnlineSoftmax, rescale_factor
from jflash._backends.mosaic.terms import TermsPlan
from jflash._backends.mosaic.tile import Ref, along_rows, side_by_side, zeros
from jflash._jax.numbers import Numeric
from jflash._problem.problem import Problem
from jflash._schedule.splits import LEG_KEYS

#: The most keys in a leg. Each further leg costs up to two steps, and bfloat16 needs fewer legs.
KEYS = {"float16": 2048, "bfloat16": 8192}
#: The registers hold this many columns of the earlier sum beside the leg's own.
_COLUMNS_AT_ONCE = 72

#: The output so far, and its softmax.
Sums: TypeAlias = tuple[jax.Array, OnlineSoftmax]
Sum = TypeVar("Sum")
State = TypeVar("State")


def scratch_shape(
    problem: Problem, blocks: int, warpgroups: int, columns: int
) -> jax.ShapeDtypeStruct | None:
    """For each warpgroup's sums of this many columns. None if one leg will do."""
    if problem.batch_invariant:
        has_legs = problem.sizes.S > LEG_KEYS
        columns += stats_columns(problem)
    else:
        has_legs = problem.wants_out_correction and KEYS[problem.query.dtype.name] < problem.sizes.S
        columns += 16  # The gauge's sum, and the reference.
    shape = blocks, warpgroups, columns // 8, 512
    return jax.ShapeDtypeStruct(shape, jnp.float32) if has_legs else None


def with_earlier_legs(saved: Ref, own: PartialResult, plan: TermsPlan, rows: int) -> PartialResult:
    """For a batch-invariant call: merges a leg into what `save_legs` has kept of those before."""
    first = own.stats.shape[1] // 8
    width = own.out.shape[1]
    at_once = 128 if width <= 128 else 32
    earlier = ptx.load_strips(saved.at[: first + min(at_once, width) // 8], rows)
    stats, add = merged_stats(earlier[:, : 8 * first], own.stats, plan)
    parts = [ptx.pin(add(earlier[:, 8 * first :], own.out[:, :at_once]))]
    for start in range(at_once, width, at_once):
        stop = min(start + at_once, width)
        earlier = ptx.load_strips(saved.at[first + start // 8 : first + stop // 8], rows)
        parts.append(ptx.pin(add(earlier, own.out[:, start:stop])))
    return PartialResult(stats, side_by_side(parts))


def save_legs(saved: Ref, merged: PartialResult, rows: int) -> None:
    """Only so many `rows` can hold queries. In decoding, all 64 would add 7% to the traffic."""
    both = side_by_side([*merged])
    ptx.store_strips(saved.at[: both.shape[1] // 8], both, rows)


def walk(
    scratch: Ref,
    leg_steps: int,
    steps: Numeric,
    step: Callable[[jax.Array, tuple[Sum, State]], tuple[Sum, State]],
    carry: tuple[Sum, State],
    add: Callable[[Sum, State, Ref], Sum],
    save: Callable[[Sum, State, Ref], Sum],
) -> tuple[Sum, State]:
    """`lax.fori_loop(1, steps, step, carry)`, in legs.

    After each leg, `add` adds the earlier ones' sum from this warpgroup's scratch. Before the next,
    `save` stores the whole there, and returns zeros.
    """

    def one_leg(before: tuple[Numeric, tuple[Sum, State]]) -> tuple[Numeric, tuple[Sum, State]]:
        start, carry = before
        stop = lax.min(start + leg_steps, steps)
        own, state = lax.fori_loop(start, stop, step, carry)
        # Hoisted out of the loop, this address would spill.
        block = lax.axis_index("block") + ptx.opaque_zero(start)
        saved = scratch.at[block, lax.axis_index("warpgroup")]
        whole = branches.cond(start > 1, lambda: add(own, state, saved), lambda: own)
        left = branches.cond(stop < steps, lambda: save(whole, state, saved), lambda: whole)
        return stop, (left, state)

    return lax.while_loop(lambda before: before[0] < steps, one_leg, (np.int32(1), carry))[1]


class Legs(NamedTuple):
    scratch: Ref
    plan: TermsPlan

    def walk(self, steps: Numeric, step: Callable[[jax.Array, Sums], Sums], sums: Sums) -> Sums:
        """`lax.fori_loop(1, steps, step, sums)`, in legs."""
        weights = sums[1].weights
        leg_steps = KEYS[weights.dtype.name] // weights.shape[1]
        return walk(self.scratch, leg_steps, steps, step, sums, self._add, _save)

    def _add(self, out: jax.Array, softmax: OnlineSoftmax, saved: Ref) -> jax.Array:
        """`out` plus the earlier legs' sum, rescaled to the present reference."""
        strips = out.shape[1] // 8
        reference = ptx.load_strips(saved.at[strips : strips + 1]).max(axis=1)
        factor = rescale_factor(reference, softmax.reference, self.plan)
        sums = []
        for start in range(0, out.shape[1], _COLUMNS_AT_ONCE):
            stop = min(start + _COLUMNS_AT_ONCE, out.shape[1])
            earlier = ptx.load_strips(saved.at[start // 8 : stop // 8])
            sums.append(ptx.pin(out[:, start:stop] + earlier * along_rows(factor, earlier)))
        return side_by_side(sums)


def _save(out: jax.Array, softmax: OnlineSoftmax, saved: Ref) -> jax.Array:
    """Stores the sum with its reference, and returns zeros for the next leg."""
    both = side_by_side([out, along_rows(softmax.reference, zeros(8))])
    ptx.store_strips(saved.at[: both.shape[1] // 8], both)
    return zeros(out.shape[1])
