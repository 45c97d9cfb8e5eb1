"""The tests that a masked tile runs on its scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.hopper.tile import MMA, PER_ROW, Ref, along_rows, side_by_side, strips
from jflash._masks import Range
from jflash._schedule import Schedule
from jflash._static import Numeric


def tested_ranges(schedule: Schedule) -> Range:
    """The schedule's ranges as kernel operands. A side that hides nothing is None."""
    lo, hi = schedule.ranges
    return Range(lo if schedule.tests_lo else None, hi if schedule.tests_hi else None)


class RowRanges(NamedTuple):
    """The columns that a warpgroup's 64 rows see. A side that needs no test is None."""

    lo: jax.Array | None
    hi: jax.Array | None

    @classmethod
    def load(cls, refs: Range, batch: Numeric, row: Numeric) -> "RowRanges":
        def side(ref: Ref) -> jax.Array:
            mine = ref.at[batch if ref.shape[0] > 1 else 0, pl.ds(row, 64)]
            return plgpu.load(mine, layout=PER_ROW, optimized=False)

        return cls(*(None if ref is None else side(ref) for ref in refs))

    @property
    def can_hide(self) -> bool:
        return self.lo is not None or self.hi is not None

    def mask(self, scores: jax.Array, first_column: Numeric) -> jax.Array:
        """Sets to -inf the scores outside each row's range."""
        # With the bounds relative to a thread's columns in a strip, each test is against a literal.
        column = plgpu.broadcasted_iota(jnp.int32, (64, 8), 1, layout=MMA) + first_column
        lo, hi = (None if side is None else along_rows(side, column) - column for side in self)
        hidden = plgpu.layout_cast(jnp.full((64, 8), -jnp.inf, jnp.float32), MMA)
        masked = []
        for index, strip in enumerate(strips(scores)):
            if lo is not None:
                strip = lax.select(lax.le(lo, np.int32(8 * index)), strip, hidden)
            if hi is not None:
                strip = lax.select(lax.gt(hi, np.int32(8 * index)), strip, hidden)
            masked.append(strip)
        return side_by_side(masked)
