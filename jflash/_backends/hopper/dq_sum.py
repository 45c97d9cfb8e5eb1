"""How the work tiles' parts of dQ become one sum.

Each step makes a part of dQ for 64 queries. With `DqSum.ON_ARRIVAL` and `IN_ORDER`, the parts for
those queries take turns. The first is stored in a float32 accumulator, and the next are added to
it. The last one takes the sum back, and stores the finished dQ. So nothing zeroes the accumulator
or reads it afterwards, and as a rule it never leaves the L2 cache.

The producer announces each step's turn, and the other warps of its warpgroup do the rest. A *clerk*
for each of dQ's buffers waits for the turn, and moves the buffer to or from global memory. A
*signer* then counts the part as arrived. That needs a fence, which takes half as long as a step.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jflash._backends.base import gradient_shapes
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.pipeline import Pipeline
from jflash._backends.mosaic.tile import Ref
from jflash._jax.numbers import Numeric, ceil_div
from jflash._problem.problem import Problem

#: The places in `DqArrays.counters`.
TICKETS, ARRIVED = range(2)
#: How many steps may lie between the producer and the signer.
TURNS = 8


class DqSum(enum.Enum):
    #: The reduction kernel makes dQ, and the backward kernel leaves it out.
    ELSEWHERE = enum.auto()
    #: One tile has all keys, so a part is the whole.
    NEEDLESS = enum.auto()
    #: The parts are added to zeros, and a further kernel finishes dQ.
    ZEROED = enum.auto()
    #: They take turns in the order in which they come.
    ON_ARRIVAL = enum.auto()
    #: They take turns in the order of their work tiles' numbers, so the sum is reproducible.
    IN_ORDER = enum.auto()

    @property
    def takes_turns(self) -> bool:
        return self in (DqSum.ON_ARRIVAL, DqSum.IN_ORDER)


class DqArrays(NamedTuple):
    """What the kernel writes for dQ. Each is None where `DqSum` has no use for it.

    Attributes:
      finished: dQ.
      accumulator: [B, N, tiles of queries, strips, 512].
      counters: [B, N, tiles of queries, 2], from 0. They count the turns that were given out, and
        the parts that have reached the accumulator.
    """

    finished: Ref = None
    accumulator: Ref = None
    counters: Ref = None

    @classmethod
    def shapes(cls, problem: Problem, dq_sum: DqSum) -> "DqArrays":
        B, T, _, N, _, H, _ = problem.sizes
        tiles = B, N, ceil_div(T, 64)
        finished = gradient_shapes(problem)["query"]
        accumulator = jax.ShapeDtypeStruct((*tiles, H // 8, 512), jnp.float32)
        if dq_sum.takes_turns:
            return cls(finished, accumulator, jax.ShapeDtypeStruct((*tiles, 2), jnp.int32))
        if dq_sum is DqSum.ZEROED:
            return cls(accumulator=accumulator)
        return cls(finished if dq_sum is DqSum.NEEDLESS else None)

    def completed_by(self, other: "DqArrays") -> "DqArrays":
        return DqArrays(*(y if x is None else x for x, y in zip(self, other, strict=True)))

    def without(self, other: "DqArrays") -> "DqArrays":
        return DqArrays(*(x if y is None else None for x, y in zip(self, other, strict=True)))


class Turn(NamedTuple):
    """Where a step's part of dQ goes, how many parts go there before it, and how many in all."""

    batch: Numeric
    head: Numeric
    tile: Numeric
    earlier: Numeric
    total: Numeric

    @property
    def is_last(self) -> Numeric:
        return self.earlier == self.total - 1


def turns(readers: int) -> Pipeline:
    """The pipeline on which the producer announces each step's `Turn`."""
    records = plgpu.SMEM((TURNS, len(Turn._fields) + 3), jnp.int32)
    return Pipeline.of(records, TURNS, arrivals=1, readers=readers)
